"""The command that sees a run through, from getting its TPU to bringing its results home."""

import sys
from typing import Any

import click

from tpu_tui import codec
from tpu_tui.cli.common import (
    GLOBAL_FLAGS,
    FlagGroups,
    GroupedCommand,
    command,
    confirm,
    dry_run_option,
    force_option,
    on_option,
    say,
    yes_option,
)
from tpu_tui.cli.create_flags import RARE_FLAGS, TPU_FLAGS, create_flags, create_options_from
from tpu_tui.cli.deploy_flags import deploy_flags, recipe_from
from tpu_tui.cli.following import carry_out
from tpu_tui.cli.lifecycle import planner_for, retry_options
from tpu_tui.cli.on_host import chosen_host, connected_to, relay_output
from tpu_tui.cli.policy_flags import policy_flags
from tpu_tui.ops.hosting.channel import errand
from tpu_tui.ops.hosting.handover import request_for, send_code
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.terms import LAUNCH_TERMS
from tpu_tui.ops.records.steps import RunPolicy
from tpu_tui.ops.session import Session
from tpu_tui.text import shell_line

# fmt: off
_GROUPS: FlagGroups = {
    "Most used": ("--accelerator-type", "--zone", "--spot", "--queued", "--setup", "--run", "--pull",
                  "--when-done", "--restarts", "--detach"),
    "The code": ("--recipe", "--source", "--dest", "--env", "--env-file", "--secret"),
    "More about the run": ("--max-time", "--to", ...),
    "More about the TPU": TPU_FLAGS,
    "General": ("--dry-run", "--yes", "--force", *GLOBAL_FLAGS),
    "gcloud's rarer flags": RARE_FLAGS,
}
# fmt: on


@command("launch", cls=GroupedCommand, groups=_GROUPS)
@click.argument("name")
@create_flags
@deploy_flags
@click.option("--each", multiple=True, metavar="VAR=A,B", help="A sweep: one TPU for each value; repeatable.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="A sweep of this many TPUs.")
@click.option(
    "--replace", "--follow", "-f", is_flag=True, hidden=True, expose_value=False
)  # it does both anyway
@retry_options
@force_option
@yes_option
@dry_run_option
@policy_flags(LAUNCH_TERMS)
def launch(
    session: Session,
    name: str,
    each: tuple[str, ...],
    count: int | None,
    policy: RunPolicy,
    interval: float | None,
    yes: bool,
    dry_run: bool,
    detach: bool,
    **flags: Any,
) -> None:
    """Get a TPU, run the code on it through preemptions, and bring the results home."""
    planner, recipe = planner_for(session, flags), recipe_from(flags)
    asked = Launch(name, recipe, create_options_from(session.settings, flags), policy, interval, each, count)
    if (host := chosen_host(click.get_current_context())) is not None:
        _launch_on(host, planner, asked, yes=yes, dry_run=dry_run, detach=detach)
        return
    plan = plan_launch(planner, asked)
    carry_out(
        session,
        plan,
        yes=yes,
        dry_run=dry_run,
        detach=detach,
        start=lambda: start_launch(session, plan, asked),
    )


launch.params.append(on_option("Hand the job to tpu-tui on this SSH host, which stays up."))


def _launch_on(
    host: str, planner: Planner, launch: Launch, *, yes: bool, dry_run: bool, detach: bool
) -> None:
    session, request = planner.session, request_for(planner, launch)
    if not dry_run:
        session.require_writable()
    with connected_to(errand(host, session.settings, dry_run=dry_run, detach=detach)) as channel:
        channel.send(codec.encode(request))
        if dry_run:
            relay_output(channel)
            return
        plan = channel.receive()
        say(f"{plan['description']}\n")
        say(f"{host} runs this job and watches it, with its own Google login.")
        if results := plan["results"]:
            fetch = shell_line(["scp", "-r", f"{host}:{results}", "."])
            say(f"Results go to {results} on {host}. To fetch them from there: {fetch}")
        confirm(f"\n{plan['title']}, on {host}?", yes, typed=plan["typed"])
        send_code(session.settings, launch.recipe, channel)
        follow = f"tpu-tui jobs follow {channel.receive()['job']} --on {host}"
        say(f"{host} has the job, so this machine may sleep. To look at it: {follow}")
        try:
            relay_output(channel)
        except KeyboardInterrupt:
            say(f"\nThe job goes on. See it with: {follow}, or cancel it the same way.")
            sys.exit(1)
