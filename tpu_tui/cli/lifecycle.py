"""Commands that change or watch TPUs that exist, or once did."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import click

from tpu_tui.cli.common import (
    DURATION,
    Callback,
    Parsed,
    command,
    dry_run_option,
    force_option,
    say,
    tpus_argument,
    yes_option,
)
from tpu_tui.cli.jobs import carry_out, plan_options
from tpu_tui.errors import BadInput, Refused
from tpu_tui.model import Kind
from tpu_tui.ops.planning.delete import find_for_delete, plan_delete
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.terms import BABYSIT_TERMS, Term
from tpu_tui.ops.planning.update import UpdateOptions, edit_of, plan_update
from tpu_tui.ops.planning.watch import plan_babysit
from tpu_tui.ops.records.plan import Plan, RunPolicy
from tpu_tui.ops.session import Session

# The flags that say how a run is seen through, for `launch` and `babysit` alike.


_OPTIONS = (
    click.option("--interval", type=DURATION, metavar="S", help="Seconds between looks."),
    click.option(
        "--detach", "--async", "detach", is_flag=True, help="Print the job's id, and go on unattended."
    ),
)


def policy_flags(terms: Sequence[Term]) -> Callable[[Callback], Callback]:
    """The command gets `policy`, `interval` and `detach`."""

    def decorate(function: Callback) -> Callback:
        @functools.wraps(function)
        def with_policy(*given: Any, **flags: Any) -> Any:
            if flags["interval"] == 0:
                raise BadInput("--interval must be above 0.", "Try --interval 30.")
            chosen = {term.key: value for term in terms if (value := flags.pop(term.key)) is not None}
            return function(*given, policy=RunPolicy(**chosen), **flags)

        decorated: Callback = with_policy
        for option in reversed([*map(_option, terms), *_OPTIONS]):
            decorated = option(decorated)
        return decorated

    return decorate


def _option(term: Term) -> Callable[[Callback], Callback]:
    if True in term.choices:
        return click.option(term.flag, is_flag=True, help=term.help)
    kind = click.Choice(list(term.choices), case_sensitive=False) if term.choices else Parsed(term.parse)
    return click.option(
        term.flag, type=kind, multiple=term.repeated, metavar=term.shape or None, help=term.help
    )


# Commands that change TPUs that exist, or once did.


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
@force_option
@yes_option
@dry_run_option
@policy_flags(BABYSIT_TERMS)
@planning
def babysit(planner: Planner, tpus: tuple[str, ...], policy: RunPolicy, interval: float | None) -> Plan:
    """Watch TPUs, and bring each back when it dies."""
    return plan_babysit(planner, planner.session.find(tpus, certain=True), interval, policy)


# Editing TPUs that are up. The flags are gcloud's.


@command("update")
@tpus_argument
@click.option("--update-labels", multiple=True, metavar="K=V,...", help="Add or change labels.")
@click.option("--remove-labels", multiple=True, metavar="K,...", help="Remove labels.")
@click.option(
    "--update-metadata",
    multiple=True,
    metavar="K=V,...",
    help="Add or change metadata. Start with ^;^ to split on ; instead.",
)
@click.option("--remove-metadata", multiple=True, metavar="K,...", help="Remove metadata.")
@click.option("--description", metavar="TEXT", help="A new description.")
@click.option("--attach-disk", multiple=True, metavar="source=D[,mode=M]", help="Repeatable.")
@click.option("--detach-disk", multiple=True, metavar="DISK", help="Repeatable.")
@force_option
@plan_options
@planning
def update(planner: Planner, tpus: tuple[str, ...], **flags: Any) -> Plan | None:
    """Change the labels, metadata, description or data disks of TPUs."""
    edit = edit_of(UpdateOptions(**flags))
    plan = plan_update(planner, planner.session.find(tpus, certain=True), edit)
    if plan.tasks:
        return plan
    if plan.skipped:
        raise Refused("\n".join(skip.message for skip in plan.skipped), plan.skipped[0].hint)
    say("That is how it is already, so there is nothing to do.")
    return None
