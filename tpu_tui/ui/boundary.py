"""Errors never end the app, and keys act in the order in which they were pressed."""

import asyncio
import time
import traceback
from contextlib import suppress
from typing import Any, cast

from textual import events
from textual.app import App
from textual.await_complete import AwaitComplete
from textual.dom import DOMNode
from textual.message import Message
from textual.message_pump import MessagePump
from textual.screen import Screen
from textual.worker import WorkerFailed

from tpu_tui.text import printable
from tpu_tui.ui.background import explained

# The error boundary: whatever raises, the app says so and goes on.
#
# Textual ends the app at any exception, and has no public way to do otherwise. It hands those of
# workers, timers and drawing to one method of the app; one in a message handler also ends its widget.


_REPEAT_SECONDS = 60


class Guarded(MessagePump):
    """Mixed into a widget or screen, so that it outlives a handler that raises, and no work outlives it."""

    async def _dispatch_message(self, message: Message) -> None:
        try:
            await super()._dispatch_message(message)
        except Exception as error:
            self.report(error)

    def report(self, error: Exception) -> None:
        cast(GuardedApp, self.app).report(error)

    async def _message_loop_exit(self) -> None:
        """Textual cancels workers only once the children have gone, so a late answer would find none."""
        for worker in self.app.workers:
            if cast(DOMNode, self) in worker.node.ancestors_with_self:
                worker.cancel()
        await super()._message_loop_exit()


class GuardedDialog(Guarded):
    """Mixed into a modal screen. It is no screen itself, since styles are inherited from only one."""

    def dismiss(self, result: Any = None) -> AwaitComplete:
        """Textual closes whichever screen is on top, so a repeated key or click would close two."""
        screen = cast(Screen[Any], self)
        return Screen.dismiss(screen, result) if screen.is_active else AwaitComplete()


class GuardedApp(Guarded, App[None]):
    def __init__(self) -> None:
        super().__init__()
        self._reported: dict[object, float] = {}

    def report(self, error: Exception) -> None:
        """A poll or a frame can fail again and again, so the same error is shown once in a while."""
        places = tuple((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        same, now = (places, type(error), getattr(error, "message", "")), time.monotonic()
        self._reported = {each: at for each, at in self._reported.items() if now - at < _REPEAT_SECONDS}
        if same not in self._reported:
            self._reported[same] = now
            self.notify(printable(str(explained(error))), severity="error", markup=False, timeout=30)

    def _handle_exception(self, error: Exception) -> None:
        if not self.screen_stack:  # with nothing to show it on, it is printed as the app ends
            super()._handle_exception(error)
        elif isinstance(error, WorkerFailed) and isinstance(error.error, Exception):
            self.report(error.error)
        else:
            self.report(error)


# Keys that arrive together, as they do over a slow link, act in the order in which they were typed.
#
# Textual sends each key to whatever has the focus on its arrival, and runs a binding only after the key has
# bubbled up to the app. Left alone, a later key would overtake the one that moves the focus.


_PASSES = 3  # for the key, for the message that its binding posts, and for a screen that this opens
_STUCK_SECONDS = 5  # a widget that does not answer must not take the keyboard with it


class OrderedKeysApp(GuardedApp):
    def __init__(self) -> None:
        super().__init__()
        self.typed: asyncio.Queue[events.Event] = asyncio.Queue()

    @property
    def preparing(self) -> bool:
        """Whether a key's dialog is yet to open. What is typed meanwhile is meant for that dialog."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self.run_worker(self._hand_out())

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            self.typed.put_nowait(event)
        else:
            await super().on_event(event)

    async def _hand_out(self) -> None:
        while True:
            event = await self.typed.get()
            try:
                await super().on_event(event)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_STUCK_SECONDS):
                        await self._until_handled()
            except Exception as error:
                self.report(error)
            finally:
                self.typed.task_done()

    async def _until_handled(self) -> None:
        for _ in range(_PASSES):
            while self.preparing:
                await asyncio.sleep(0.005)
            for node in (self.focused or self.screen).ancestors_with_self:
                reached = asyncio.Event()
                if node.call_later(reached.set):
                    await reached.wait()
