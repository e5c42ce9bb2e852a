"""Work behind the screen: blocking calls, kept off the event loop, and loops that poll."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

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
