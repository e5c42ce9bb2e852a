"""The error boundary: whatever raises, the app says so and goes on.

Textual ends the app at any exception, and has no public way to do otherwise. It hands those of
workers, timers and drawing to one method of the app; one in a message handler also ends its widget.
"""

import time
import traceback
from typing import Any, cast

from textual.app import App
from textual.await_complete import AwaitComplete
from textual.message import Message
from textual.message_pump import MessagePump
from textual.screen import Screen
from textual.worker import WorkerFailed

from tpu_tui.text import printable
from tpu_tui.ui.failures import explained

_REPEAT_SECONDS = 60


class Guarded(MessagePump):
    """Mixed into a widget or screen, so that it outlives a handler that raises."""

    async def _dispatch_message(self, message: Message) -> None:
        try:
            await super()._dispatch_message(message)
        except Exception as error:
            cast(GuardedApp, self.app).report(error)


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
