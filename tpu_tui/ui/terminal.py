"""Lending the terminal to another program."""

import signal
import subprocess
from collections.abc import Sequence

from textual.app import App, SuspendNotSupported

from tpu_tui.ui.background import in_thread


async def lend(app: App[None], argv: Sequence[str]) -> int | None:
    """The event loop goes on, and draws nothing. Returns the exit code; None if the app cannot step aside."""
    try:
        # A frame drawn meanwhile would fill a queue that nothing empties, and block the loop.
        with app.batch_update(), app.suspend():
            outcome = await _run(argv)
    except SuspendNotSupported:
        return None
    if isinstance(outcome, OSError):
        raise outcome
    return outcome


async def _run(argv: Sequence[str]) -> int | OSError:
    """An error is returned, since Textual does not take the terminal back after one that is raised."""
    before = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the program alone
    try:
        return await in_thread(lambda: subprocess.call(argv))
    except OSError as error:
        return error
    finally:
        signal.signal(signal.SIGINT, before)
