"""Work behind the screen, and its failures in words."""

import asyncio
import os
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.storage import cache_dir, private_dir, state_dir

# Work behind the screen: blocking calls, kept off the event loop, and loops that poll.


T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """Unlike asyncio.to_thread, a call that is stuck on the network does not hold up quitting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)


class Wakeup:
    """A wait between two polls that can be cut short."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self) -> None:
        self._event.set()

    async def wait_at_most(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()
        self._event.clear()


async def repeat(
    look: Callable[[], Awaitable[None]],
    due: Wakeup,
    pause: Callable[[], float],
    report: Callable[[Exception], None],
) -> None:
    """Looks never pile up, and one that fails does not end the loop."""
    while True:
        try:
            await look()
        except Exception as error:
            report(error)
        await due.wait_at_most(pause())


# What the user is told about any exception. One that we did not expect is a bug, and is logged.


_LOG_BYTES = 1_000_000


def explained(error: Exception) -> TpuTuiError:
    if isinstance(error, TpuTuiError):
        return error
    if isinstance(error, OSError):
        return _local_trouble(error)
    path = _log(error)
    where = f"The details are in {path}" if path else "No log could be written."
    return TpuTuiError(
        f"This is a bug in tpu-tui: {type(error).__name__}: {str(error)[:200]}",
        f"The app goes on. Please report it. {where}",
    )


def bug_logs() -> list[Path]:
    """The first that can be written is used."""
    return [folder / "bugs.log" for folder in (state_dir(), cache_dir())]


def _local_trouble(error: OSError) -> TpuTuiError:
    if error.filename:
        return TpuTuiError(f"{error.filename}: {error.strerror}.", "Put that right, and try again.")
    try:
        os.getcwd()
    except FileNotFoundError:
        return TpuTuiError("The folder that tpu-tui was started in is gone.", "Start it in another.")
    return TpuTuiError(f"{error.strerror or error}.", "Put that right, and try again.")


def _log(error: Exception) -> Path | None:
    """With no local variables in it, since they could hold secrets."""
    entry = f"{time.strftime('%Y-%m-%d %H:%M:%S')}\n{''.join(traceback.format_exception(error))}\n"
    for path in bug_logs():
        with suppress(OSError):
            private_dir(path.parent)
            if path.exists() and path.stat().st_size > _LOG_BYTES:
                path.replace(path.with_suffix(".old"))
            with path.open("a", errors="replace") as log:
                log.write(entry)
            return path
    return None
