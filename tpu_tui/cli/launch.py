"""The command that sees a run through, here or for another machine."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

import click

from tpu_tui import codec
from tpu_tui.cli.common import (
    GLOBAL_FLAGS,
    FlagGroups,
    GroupedCommand,
    HandedOver,
    chosen_host,
    command,
    confirm,
    connected_to,
    dry_run_option,
    force_option,
    on_option,
    relay_output,
    say,
    yes_option,
)
from tpu_tui.cli.create import RARE_FLAGS, TPU_FLAGS, create_flags, create_options_from
from tpu_tui.cli.deploy import deploy_flags, recipe_from
from tpu_tui.cli.jobs import carry_out, see_through
from tpu_tui.cli.lifecycle import planner_for, policy_flags, retry_options
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json
from tpu_tui.ops.hosting.channel import GREETING, Channel, errand, read_errand
from tpu_tui.ops.hosting.remote_launch import ReceivedLaunch, request_for, send_code
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.terms import LAUNCH_TERMS
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.text import shell_line

# The command that sees a run through, from getting its TPU to bringing its results home.


# fmt: off
_GROUPS: FlagGroups = {
    "Most used": ("--accelerator-type", "--zone", "--spot", "--queued", "--setup", "--run", "--pull",
                  "--when-done", "--restarts", "--detach"),
    "The code": ("--recipe", "--source", "--dest", "--env", "--env-file", "--secret"),
    "More about the run": ("--max-time", "--to", "--checkpoints", "--cross-region", ...),
    "More about the TPU": TPU_FLAGS,
    "General": ("--dry-run", "--yes", "--force", *GLOBAL_FLAGS),
    "gcloud's rarer flags": RARE_FLAGS,
}
# fmt: on


@command("launch", cls=GroupedCommand, groups=_GROUPS)
@click.argument("name")
@create_flags
@deploy_flags
@click.option("--each", multiple=True, metavar="VAR=A,B", help="A sweep: one run for each value; repeatable.")
@click.option("--count", type=click.IntRange(1), metavar="N", help="A sweep of this many runs.")
@click.option("--parallel", type=click.IntRange(1), metavar="N", help="A sweep's runs take turns on N TPUs.")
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
    parallel: int | None,
    policy: RunPolicy,
    interval: float | None,
    yes: bool,
    dry_run: bool,
    detach: bool,
    **flags: Any,
) -> None:
    """Get a TPU, run the code on it through preemptions, and bring the results home."""
    planner, recipe = planner_for(session, flags), recipe_from(flags)
    wanted = create_options_from(session.settings, flags)
    asked = Launch(name, recipe, wanted, policy, interval, each, count, parallel=parallel)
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


# `--on HOST`: the host's end.


@click.command("handover", hidden=True)
@click.argument("errand")
@click.pass_context
def handover(context: click.Context, errand: str) -> None:
    """Do what --on asks for from another machine."""
    asked = read_errand(errand)
    if asked["project"]:
        os.environ["TPU_TUI_PROJECT"] = asked["project"]
    channel = Channel(sys.stdin.buffer, sys.stdout.buffer)
    if not asked.get("terminal"):
        channel.write(GREETING)
    try:
        if "arguments" in asked:
            _show(context, asked)
        else:
            _launch(asked, channel)
    except EOFError:  # the user did not confirm
        sys.exit(1)
    except codec.Misshapen:  # its text could quote a secret
        message = f"tpu-tui on {asked['host']} cannot read this launch."
        raise TpuTuiError(message, "Install the same version on both machines.") from None
    except TpuTuiError as error:
        error.message = f"On {asked['host']}: {error.message}"
        if error.hint:
            error.hint += f"\nAny login, setting or job that this names is on {asked['host']}, not here."
        raise


def _show(context: click.Context, asked: Json) -> None:
    if not asked["terminal"]:
        _exit_with_caller()
    arguments = ["--read-only"] * bool(asked["read_only"]) + asked["arguments"]
    context.find_root().command.main(arguments, prog_name="tpu-tui", obj=HandedOver(asked["host"]))


def _launch(asked: Json, channel: Channel) -> None:
    reception = ReceivedLaunch(load_settings(), channel)
    session, plan = reception.session, reception.plan
    if asked["dry_run"]:
        click.echo(plan.script())
        sys.exit(bool(plan.skipped))
    session.require_writable()
    shown = {"description": plan.describe(), "title": plan.title, "typed": plan.typed_confirmation}
    channel.send({**shown, "results": reception.results})
    job = reception.start()
    channel.send({"job": job.id})
    _exit_with_caller()
    sys.exit(not see_through(session, job, detach=asked["detach"]) or bool(plan.skipped))


def _exit_with_caller() -> None:
    """With no terminal, nothing else would end a command that follows a quiet log."""

    def wait() -> None:
        with suppress(OSError):
            while os.read(0, 1024):
                pass
        os.kill(os.getpid(), signal.SIGHUP)

    threading.Thread(target=wait, daemon=True).start()
