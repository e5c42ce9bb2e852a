"""`--on HOST`: this machine's end."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from tpu_tui.cli.common import on_option, open_session
from tpu_tui.errors import BadInput
from tpu_tui.model import Json
from tpu_tui.ops.hosting.channel import Channel, Ended, connected, errand, run_on_terminal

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
    on_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    asked = errand(host, open_session(context).settings, arguments=sys.argv[1:], terminal=on_terminal)
    if on_terminal:
        sys.exit(run_on_terminal(asked))
    with connected_to(asked) as channel:
        relay_output(channel)
    sys.exit(0)


@contextmanager
def connected_to(asked: Json) -> Iterator[Channel]:
    try:
        with connected(asked) as channel:
            yield channel
    except Ended as ending:
        sys.exit(ending.code)


def relay_output(channel: Channel) -> None:
    for line in channel.lines():
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
