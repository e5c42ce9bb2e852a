"""Commands that change TPUs that exist, or once did."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import click

from tpu_tui.cli.common import (
    DURATION,
    Callback,
    command,
    dry_run_option,
    force_option,
    say,
    tpus_argument,
    yes_option,
)
from tpu_tui.cli.following import carry_out, plan_options
from tpu_tui.cli.policy_flags import policy_flags
from tpu_tui.errors import BadInput
from tpu_tui.model import Kind
from tpu_tui.ops.planning.deletion import find_for_delete, plan_delete
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.policies import plan_babysit
from tpu_tui.ops.planning.terms import TERMS
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.steps import RunPolicy
from tpu_tui.ops.session import Session

version_option = click.option("--version", default="", metavar="RUNTIME", help="The runtime it gets.")
command_option = click.option(
    "--command", "commands", multiple=True, metavar="CMD", help="Run here once the TPU is ready; repeatable."
)
drop_option = click.option(
    "--drop-unsupported", is_flag=True, help="Go on without settings that cannot be carried over."
)


def retry_options(function: Callback) -> Callback:
    retry = click.option("--retry", type=DURATION, metavar="S", help="Try again this often in a stockout.")
    randomness = click.option(
        "--retry-randomness",
        type=float,
        default=Options.retry_randomness,
        metavar="F",
        help="Multiply each wait by a random number between 1 and F.",
    )
    return retry(randomness(function))


def planner_for(session: Session, arguments: dict[str, Any]) -> Planner:
    """Takes the planner's options out of a command's arguments."""
    chosen = {name: arguments.pop(name) for name in Options.__dataclass_fields__ if name in arguments}
    if not 0 < chosen.get("retry_randomness", 1) <= 100:
        raise BadInput("--retry-randomness must be above 0, and at most 100.", "1 means no randomness.")
    return Planner(session, Options(**chosen))


def planning(function: Callable[..., Plan | None]) -> Callback:
    """For a command that makes a plan. It gets a Planner and its own arguments; the plan is carried out."""

    @functools.wraps(function)
    def plan_and_carry_out(
        session: Session, yes: bool, dry_run: bool, detach: bool, **arguments: Any
    ) -> None:
        planner = planner_for(session, arguments)
        if plan := function(planner, **arguments):
            carry_out(session, plan, yes=yes, dry_run=dry_run, detach=detach)

    return plan_and_carry_out


@command("delete")
@tpus_argument
@force_option
@plan_options
@planning
def delete(planner: Planner, tpus: tuple[str, ...]) -> Plan:
    """Delete TPUs, after saving their settings."""
    return plan_delete(planner, find_for_delete(planner.session, tpus))


@command("start")
@tpus_argument
@plan_options
@planning
def start(planner: Planner, tpus: tuple[str, ...]) -> Plan:
    """Start stopped TPUs."""
    return planner.power(planner.session.find(tpus, certain=True), on=True)


@command("stop")
@tpus_argument
@force_option
@plan_options
@planning
def stop(planner: Planner, tpus: tuple[str, ...]) -> Plan:
    """Stop single-host TPUs, keeping their disks."""
    return planner.power(planner.session.find(tpus, certain=True), on=False)


@command("recreate")
@tpus_argument
@version_option
@click.option("--preempted", "only_preempted", is_flag=True, help="Act only on those that were preempted.")
@command_option
@retry_options
@drop_option
@force_option
@plan_options
@planning
def recreate(planner: Planner, tpus: tuple[str, ...]) -> Plan | None:
    """Delete TPUs and create them again with the same settings."""
    plan = planner.recreate(planner.session.find(tpus, certain=True))
    if not plan.tasks:
        say("None of them is preempted, so there is nothing to do.")
    return plan if plan.tasks else None


@command("reimage")
@tpus_argument
@version_option
@retry_options
@drop_option
@force_option
@plan_options
@planning
def reimage(planner: Planner, tpus: tuple[str, ...]) -> Plan:
    """Recreate TPUs with a fresh boot disk and a chosen runtime."""
    return planner.recreate(planner.session.find(tpus, certain=True), "reimage")


@command("restore")
@tpus_argument
@click.option("--kind", type=click.Choice(get_args(Kind)), help="Which, if several were saved by one name.")
@version_option
@retry_options
@drop_option
@plan_options
@planning
def restore(planner: Planner, tpus: tuple[str, ...], kind: str | None) -> Plan:
    """Create deleted TPUs again from their saved settings."""
    for error in planner.session.saved.unreadable():
        say(f"Some saved settings are left out. {error.message} {error.hint}")
    return planner.restore(planner.session.saved.matching(tpus, kind))


@command("sweep")
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@plan_options
def sweep(session: Session, tpus: tuple[str, ...], yes: bool, dry_run: bool, detach: bool) -> None:
    """Delete SUSPENDED and FAILED queued resources, which hold quota."""
    snapshot = session.fleet()
    plan = Planner(session).sweep(snapshot, tpus)
    for skip in plan.skipped:
        say(f"Skipped {skip.ref}: {skip.message}")
    if plan.tasks:
        carry_out(session, replace(plan, skipped=()), yes=yes, dry_run=dry_run, detach=detach)
    else:
        say("There is nothing to sweep.")
    if problem := snapshot.within("tpu").problem():
        raise problem


@command("babysit")
@tpus_argument
@command_option
@click.option(
    "--deploy", is_flag=False, flag_value="", metavar="[RECIPE]", help="Repeat the last deploy afterwards."
)
@yes_option
@dry_run_option
@policy_flags(TERMS)
@planning
def babysit(planner: Planner, tpus: tuple[str, ...], policy: RunPolicy, interval: float | None) -> Plan:
    """Watch TPUs, and bring each back when it dies."""
    return plan_babysit(planner, planner.session.find(tpus, certain=True), interval, policy)
