"""Starting the full-screen app, on Google's API or on the simulator."""

import errno
import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TextIO

import click

from tpu_tui.cli.common import HandedOver, global_options, open_session, say
from tpu_tui.cli.fleet import print_fleet
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.ops.session import Session
from tpu_tui.settings import full_zones
from tpu_tui.text import shell_word

_ENDINGS = (signal.SIGHUP, signal.SIGTERM, signal.SIGINT)


def show(open_: Callable[[], Session], tpus: tuple[str, ...] = (), badge: str = "") -> int:
    if not _can_draw():
        print_fleet(open_(), tpus)
        return 0
    _prepare_terminal()
    with bulk_import():
        from tpu_tui.ui.app import TpuApp

        app = TpuApp(open_, tpus, badge)
    app.run()
    return app.return_code or 0


def leave(code: int) -> None:
    """Python's own exit would first wait for any request that is stuck on the network."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):  # the terminal, or the pipe's reader, has gone
            stream.flush()
    os._exit(code)


@click.command("top", params=[*global_options()])
@click.argument("tpus", nargs=-1, metavar="[TPU]...")
@click.pass_context
def top(context: click.Context, tpus: tuple[str, ...]) -> None:
    """Open the app, for all TPUs or just these."""
    badge = f"on {context.obj.host}" if isinstance(context.obj, HandedOver) else ""
    leave(show(lambda: open_session(context), tpus, badge))


@click.command("demo", params=[*global_options()])
@click.pass_context
def demo(context: click.Context) -> None:
    """Open the app on a bundled simulator, with no account or network."""
    from tpu_tui.cli.demo_story import story
    from tpu_tui.sim.demo import Demo

    if any(context.meta.get(f"tpu_tui.{name}") for name in ("project", "configuration")):
        raise BadInput("The demo has its own project.", "Drop --project and --configuration.")
    _exit_on_signals()
    with ExitStack() as started:
        running = started.enter_context(Demo())
        environment = running.environment(os.environ)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(running.project_dir)
        if _can_draw():
            started.enter_context(story(running))

        def hang_up(_number: int, _frame: object) -> None:
            """Textual cannot be unwound on a dead terminal: it waits for ever to draw, or for its threads."""
            _ignore_signals()
            try:
                started.close()
            finally:
                os._exit(0)

        signal.signal(signal.SIGHUP, hang_up)
        if _is_terminal(sys.stdout):
            threading.Thread(target=_notice_hang_up, args=[sys.stdout.fileno()], daemon=True).start()
        code = show(lambda: open_session(context), badge="DEMO")
        _ignore_signals()
    leave(code)


@click.group("sim", params=[*global_options()], invoke_without_command=True)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any free one.")
@click.pass_context
def sim(context: click.Context, port: int) -> None:
    """Serve the simulator, and print the lines that point tpu-tui or gcloud at it."""
    if context.invoked_subcommand is None:
        _serve(port)


@sim.command("preempt", params=[*global_options()])
@click.argument("name")
@click.option("--graceful", is_flag=True, help="Send SIGTERM to the workers' processes a moment before.")
def sim_preempt(name: str, graceful: bool) -> None:
    """Preempt a simulated TPU. Run it in a shell that has the simulator's lines."""
    tpu = _order("preempt", _in_its_zone(name), graceful=graceful)
    say(f"Sent SIGTERM on {tpu}, which will be preempted in a moment." if graceful else f"Preempted {tpu}.")


@sim.command("reboot", params=[*global_options()])
@click.argument("name")
def sim_reboot(name: str) -> None:
    """Restart a simulated TPU, as maintenance does. Its disks stay and its processes end."""
    say(f"Rebooting {_order('reboot', _in_its_zone(name))}.")


@sim.command("stockout", params=[*global_options()])
@click.argument("where", metavar="ZONE")
@click.option("--accelerator-type", default="", help="Only this type, or a family such as v6e.")
@click.option("--end", is_flag=True, help="Bring the capacity back.")
def sim_stockout(where: str, accelerator_type: str, end: bool) -> None:
    """Take a simulated zone's capacity away: creates fail, and requests wait. Its TPUs go on running."""
    if not (zones := full_zones(where)):
        raise BadInput("Name a zone.", "See them with: tpu-tui zones")
    for zone in zones:
        lacking = _order("stockout", zone=zone, type=accelerator_type, over=end)
    say(f"No capacity for {lacking}. To bring it back, add --end." if lacking else "Every zone has capacity.")


def _serve(port: int) -> None:
    from tpu_tui.sim.demo import Demo

    _exit_on_signals()
    try:
        with Demo(port=port) as running:
            colleague = str(running.colleagues_shell())
            click.echo("\n".join(f"export {name}={shell_word(value)}" for name, value in running.env.items()))
            say(f"# Paste those into another shell; Ctrl-C ends this. Sample code: {running.project_dir}")
            say("# Rehearse trouble there with: tpu-tui sim preempt NAME, reboot NAME or stockout ZONE")
            say(f"# To be a second person, in a shell for just that: source {shell_word(colleague)}")
            while True:
                signal.pause()
    except OSError as error:
        if error.filename or error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise  # the port is not to blame
        raise TpuTuiError(f"Cannot serve the simulator: {error.strerror}.", "Try another --port.") from error


def _in_its_zone(name: str) -> str:
    zones = click.get_current_context().meta.get("tpu_tui.zone")
    if zones and "/" not in name:
        zone, *others = full_zones(zones)
        if others:
            raise BadInput("A TPU is in one zone.", f"Name it as ZONE/{name}.")
        return f"{zone}/{name}"
    return name


def _order(action: str, tpu: str = "", **order: object) -> str:
    from tpu_tui.sim import control

    try:
        return control.send(os.environ, action, tpu, **order)
    except control.NoSimulator as error:
        raise TpuTuiError(str(error), "Run tpu-tui sim, and paste the lines that it prints here.") from error
    except control.OrderRefused as error:
        listing = "zones" if action == "stockout" else "list"
        raise TpuTuiError(str(error), f"See what it has: tpu-tui {listing}") from error


def _can_draw() -> bool:
    """The app needs keys to read, and a screen whose cursor moves."""
    return _is_terminal(sys.stdin) and _is_terminal(sys.stdout) and os.environ.get("TERM") != "dumb"


def _prepare_terminal() -> None:
    screen = sys.stdout.fileno()
    if not _is_terminal(sys.stderr):  # which is where Textual draws
        sys.__stderr__ = open(screen, "w", errors="replace", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    if 0 in termios.tcgetwinsize(screen):  # as on a serial console; the app would freeze on its first frame
        termios.tcsetwinsize(screen, (24, 80))


def _is_terminal(stream: TextIO | None) -> bool:
    """A stream is None if the process was started with it closed."""
    return stream is not None and stream.isatty()


def _exit_on_signals() -> None:
    """Unwind, so that the simulator cleans up after itself."""

    def leave(_number: int, _frame: object) -> None:
        _ignore_signals()
        sys.exit(0)

    for ending in _ENDINGS:
        signal.signal(ending, leave)


def _notice_hang_up(terminal: int) -> None:
    """Only the terminal's own process is told that it has closed, and make does not pass that on."""
    watcher = select.poll()
    watcher.register(terminal, select.POLLHUP)
    if any(events & select.POLLHUP for _, events in watcher.poll()):
        os.kill(os.getpid(), signal.SIGHUP)


def _ignore_signals() -> None:
    """So that a second one does not cut the cleaning up short."""
    for ending in _ENDINGS:
        signal.signal(ending, signal.SIG_IGN)
