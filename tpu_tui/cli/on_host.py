"""`--on HOST`: this machine's end."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import click

from tpu_tui.cli.common import confirm, on_option, open_session, say
from tpu_tui.errors import BadInput
from tpu_tui.text import shell_line

if TYPE_CHECKING:
    from tpu_tui.model import Json
    from tpu_tui.ops.hosting.channel import Channel
    from tpu_tui.ops.planning.launch import Launch
    from tpu_tui.ops.planning.planner import Planner

SHOWING = ("top", "jobs", "logs", "status", "history")  # with --on, they run there as they were typed


def chosen_host(context: click.Context) -> str | None:
    host: str | None = context.meta.get("tpu_tui.on")
    return host


def refuse_elsewhere(context: click.Context) -> None:
    """Any other command would quietly act from this machine."""
    name, host = context.invoked_subcommand, chosen_host(context)
    if host is not None and name not in (None, "launch", *SHOWING):
        raise BadInput(
            f"{name} does not take --on.", "It works with launch, jobs, logs, status, history and the app."
        )


def offer_on(command: click.Command) -> None:
    """Give a command, and those under it, an --on that runs it on that host."""
    if any(parameter.name == "on" for parameter in command.params):
        return
    run_here = command.callback
    assert run_here

    @functools.wraps(run_here)
    def run(**arguments: Any) -> Any:
        context = click.get_current_context()
        if (host := chosen_host(context)) is None or context.invoked_subcommand:
            return run_here(**arguments)
        show_on(context, host)

    command.callback = run
    command.params.append(on_option())
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            offer_on(subcommand)


def show_on(context: click.Context, host: str) -> NoReturn:
    from tpu_tui.ops.hosting.channel import errand, run_on_terminal

    on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    asked = errand(host, open_session(context).settings, arguments=sys.argv[1:], terminal=on_terminal)
    if on_terminal:
        sys.exit(run_on_terminal(asked))
    with _connected(asked) as channel:
        _relay_output(channel)
    sys.exit(0)


def launch_on(
    host: str, planner: "Planner", launch: "Launch", *, yes: bool, dry_run: bool, detach: bool
) -> None:
    from tpu_tui import codec
    from tpu_tui.ops.hosting.channel import errand
    from tpu_tui.ops.hosting.handover import request_for, send_code

    session, request = planner.session, request_for(planner, launch)
    if not dry_run:
        session.require_writable()
    with _connected(errand(host, session.settings, dry_run=dry_run, detach=detach)) as channel:
        channel.send(codec.encode(request))
        if dry_run:
            _relay_output(channel)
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
            _relay_output(channel)
        except KeyboardInterrupt:
            say(f"\nThe job goes on. See it with: {follow}, or cancel it the same way.")
            sys.exit(1)


@contextmanager
def _connected(asked: "Json") -> Iterator["Channel"]:
    from tpu_tui.ops.hosting.channel import Ended, connected

    try:
        with connected(asked) as channel:
            yield channel
    except Ended as ending:
        sys.exit(ending.code)


def _relay_output(channel: "Channel") -> None:
    for line in channel.lines():
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
