"""Commands that change TPUs that exist, or once did."""

from dataclasses import replace
from typing import Any

import click

from tpu_tui.cli.common import (
    Callback,
    Duration,
    command,
    dry_run_option,
    force_option,
    say,
    tpus_argument,
    yes_option,
)
from tpu_tui.cli.following import carry_out, plan_options
from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import NoSuchTpu, select
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.session import Session

version_option = click.option("--version", default="", metavar="RUNTIME", help="The runtime it gets.")
command_option = click.option(
    "--command", "commands", multiple=True, metavar="CMD", help="Run here once the TPU is ready; repeatable."
)
drop_option = click.option(
    "--drop-unsupported", is_flag=True, help="Go on without settings that cannot be carried over."
)


def retry_options(function: Callback) -> Callback:
    retry = click.option("--retry", type=Duration(), metavar="S", help="Try again this often in a stockout.")
    randomness = click.option(
        "--retry-randomness",
        type=float,
        default=Options.retry_randomness,
        metavar="F",
        help="Multiply each wait by a random number between 1 and F.",
    )
    return retry(randomness(function))


def planner_for(session: Session, arguments: dict[str, Any]) -> Planner:
    """Takes the planner's options out of a command's arguments, which leaves those of `carry_out`."""
    chosen = {name: arguments.pop(name) for name in Options.__dataclass_fields__ if name in arguments}
    if not 0 < chosen.get("retry_randomness", 1) <= 100:
        raise BadInput("--retry-randomness must be above 0, and at most 100.", "1 means no randomness.")
    return Planner(session, Options(**chosen))


@command("delete")
@tpus_argument
@force_option
@plan_options
def delete(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Delete TPUs, after saving their settings."""
    carry_out(session, planner_for(session, how).delete(session.find(tpus, certain=True)), **how)


@command("start")
@tpus_argument
@plan_options
def start(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Start stopped TPUs."""
    carry_out(session, planner_for(session, how).power(session.find(tpus, certain=True), on=True), **how)


@command("stop")
@tpus_argument
@force_option
@plan_options
def stop(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Stop single-host TPUs, keeping their disks."""
    carry_out(session, planner_for(session, how).power(session.find(tpus, certain=True), on=False), **how)


@command("recreate")
@tpus_argument
@version_option
@click.option("--preempted", is_flag=True, help="Act only on those that were preempted.")
@command_option
@retry_options
@drop_option
@force_option
@plan_options
def recreate(session: Session, tpus: tuple[str, ...], preempted: bool, **how: Any) -> None:
    """Delete TPUs and create them again with the same settings."""
    rows = session.find(tpus, certain=True)
    if preempted:
        rows = [tpu for tpu in rows if tpu.preempted]
        if not rows:
            say("None of them is preempted, so there is nothing to do.")
            return
    carry_out(session, planner_for(session, how).recreate(rows), **how)


@command("reimage")
@tpus_argument
@version_option
@retry_options
@drop_option
@force_option
@plan_options
def reimage(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Recreate TPUs with a fresh boot disk and a chosen runtime."""
    carry_out(session, planner_for(session, how).recreate(session.find(tpus, certain=True), "reimage"), **how)


@command("restore")
@tpus_argument
@version_option
@retry_options
@drop_option
@plan_options
def restore(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Create deleted TPUs again from their saved settings."""
    zones, project = session.settings.zones, session.settings.require_project()
    saved = {
        each.as_tpu(project): each for each in session.saved.all() if not zones or each.spec.zone in zones
    }
    try:
        chosen = select(Snapshot(tuple(saved)), tpus)
    except NoSuchTpu as error:
        names = ", ".join(str(tpu.ref) for tpu in list(saved)[:20]) or "none"
        raise BadInput(f"No saved settings match {' '.join(tpus)}.", f"Those saved: {names}.") from error
    carry_out(session, planner_for(session, how).restore([saved[tpu] for tpu in chosen]), **how)


@command("sweep")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@plan_options
def sweep(session: Session, tpus: tuple[str, ...], **how: Any) -> None:
    """Delete SUSPENDED and FAILED queued resources, which hold quota."""
    snapshot = session.fleet()
    chosen = select(Snapshot(queued=snapshot.queued), tpus) if tpus else snapshot.queued
    plan = Planner(session).delete([queued for queued in chosen if queued.dead], "sweep")
    for skip in plan.skipped:
        say(f"Skipped {skip.ref}: {skip.message}")
    if plan.tasks:
        carry_out(session, replace(plan, skipped=()), **how)
    else:
        say("There is nothing to sweep.")
    if problem := snapshot.problem():
        raise problem


@command("babysit")
@tpus_argument
@click.option("--interval", type=Duration(), metavar="S", help="Seconds between looks.")
@command_option
@click.option(
    "--deploy", is_flag=False, flag_value="", metavar="[RECIPE]", help="Repeat the last deploy afterwards."
)
@click.option("--detach", "--async", "detach", is_flag=True, help="Print the job's id, and go on unattended.")
@yes_option
@dry_run_option
def babysit(session: Session, tpus: tuple[str, ...], interval: float | None, **how: Any) -> None:
    """Watch TPUs, and bring each back when it dies."""
    if interval == 0:
        raise BadInput("--interval must be above 0.", "Try --interval 30.")
    carry_out(session, planner_for(session, how).babysit(session.find(tpus, certain=True), interval), **how)


COMMANDS = [start, stop, delete, recreate, reimage, restore, sweep, babysit]
