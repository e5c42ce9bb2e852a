"""Keys that arrive together, as they do over a slow link, act in the order in which they were typed.

Textual sends each key to whatever has the focus on its arrival, and runs a binding only after the key has
bubbled up to the app. Left alone, a later key would overtake the one that moves the focus.
"""

import asyncio
from contextlib import suppress

from textual import events

from tpu_tui.ui.boundary import GuardedApp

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
