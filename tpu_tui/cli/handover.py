"""`--on HOST`: the host's end."""

import os
import signal
import sys
import threading
from contextlib import suppress

import click

from tpu_tui import codec
from tpu_tui.cli.common import HandedOver
from tpu_tui.cli.following import see_through
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json
from tpu_tui.ops.hosting.channel import GREETING, Channel, read_errand
from tpu_tui.ops.hosting.handover import ReceivedLaunch
from tpu_tui.settings import load_settings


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
