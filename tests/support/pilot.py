"""Driving the app by keyboard, and reading its screen."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, chdir, contextmanager, nullcontext
from unittest.mock import patch

from textual import events
from textual.keys import _character_to_key, key_to_character
from textual.notifications import Notification

from tests.support.scenes import session
from tpu_tui.cli.demo_story import story
from tpu_tui.sim.demo import Demo
from tpu_tui.ui.app import TpuApp
from tpu_tui.ui.background import bug_logs


def bugs():
    """The app outlives an exception that it did not expect, so only its log tells of one."""
    return "".join(path.read_text() for path in bug_logs() if os.path.isfile(path))


def require_no_bugs():
    if logged := take_bugs():
        raise AssertionError(logged)


def take_bugs():
    logged = bugs()
    for path in bug_logs():
        if os.path.isfile(path):
            path.unlink()
    return logged


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot = app, pilot
        self._at_rest = None  # the screen that was last seen so

    @property
    def main(self):
        return self.app.main

    @property
    def screen(self):
        """The text on the terminal."""
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    def row(self, name):
        lines = (line for line in self.screen.splitlines() if line[3:].startswith(f"{name} "))
        return next(lines, "")

    async def press(self, *keys):
        """Textual's own waits for the whole process to idle, which the simulator in it seldom does."""
        for key in keys:
            if self.app.screen is not self._at_rest:  # it has opened since, and may have no focus yet
                await self._settle()
            if len(key) == 1:
                event = events.Key(key if key.isalnum() else _character_to_key(key), key)
            else:
                event = events.Key(key, key_to_character(key))
            event.set_sender(self.app)
            self.app.post_message(event)
            await self._drained(self.app)
            handled = asyncio.ensure_future(self.app.typed.join())
            while not (handled.done() or self.app._exit):
                await asyncio.wait([handled], timeout=0.05)
            handled.cancel()
            await self._settle()

    async def type(self, text):
        await self.press(*text)

    async def _drained(self, node):
        reached = asyncio.Event()
        if node.call_later(reached.set):
            while not reached.is_set() and node.is_running and not self.app._exit:
                await asyncio.sleep(0.001)

    async def _settle(self):
        """Until the messages that a key led to have been handled."""
        quiet, deadline = 0, time.monotonic() + 60
        while quiet < 2 and not self.app._exit:
            assert time.monotonic() < deadline, f"the screen never came to rest:\n{self.screen}"
            screen = self.app.screen
            await self.pilot.pause(0)
            busy = any(node.message_queue_size for node in (self.app, screen, *screen.walk_children()))
            quiet = 0 if busy or screen is not self.app.screen else quiet + 1
            self._at_rest = screen

    async def until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.app.is_running
            require_no_bugs()
            assert time.monotonic() < deadline, f"the condition never held:\n{self.screen}"
            await asyncio.sleep(0.05)

    async def sees(self, *texts):
        await self.until(lambda: _has_all(self.screen, texts))

    async def sees_row(self, name, *texts):
        await self.until(lambda: _has_all(self.row(name), [name, *texts]))

    async def loaded(self):
        """Until the dialog has had all its answers, and is laid out with them."""
        dialog = self.app.screen
        await self._settle()
        await self.until(
            lambda: all(dialog not in each.node.ancestors_with_self for each in self.app.workers)
        )
        await self._settle()

    async def at_main(self):
        await self.until(lambda: self.app.screen is self.main)

    async def toasted(self, text):
        await self.until(lambda: any(text in toast.message for toast in self.app._notifications))

    async def go_to(self, name):
        await self.sees_row(name)
        fleet = self.main.fleet
        for key in ["g", *"j" * len(fleet.rows)] * 3:  # rows can come and go on the way
            await self.press(key)
            if fleet.current and fleet.current.name == name:
                return
        raise AssertionError(f"the cursor never reached {name}:\n{self.screen}")

    async def mark(self, *names):
        for name in names:
            await self.go_to(name)
            await self.press("space")

    async def confirm(self, typed=""):
        await self.until(lambda: getattr(self.app.screen, "plan", None))
        await self.press("y", *([*typed, "enter"] if typed else []))


@asynccontextmanager
async def running_demo(size=(160, 45), told=False, toasts=False, **settings):
    """The app on the demo, with no random preemptions and no waiting for simulated changes.

    With `told`, it has the story that the demo command opens on.
    """
    with Demo(pace=0, preempt_every=None, seed=1) as demo, chdir(demo.project_dir):
        environment = demo.environment(os.environ) | {f"TPU_TUI_{k.upper()}": v for k, v in settings.items()}
        with patch.dict(os.environ, environment, clear=True), story(demo) if told else nullcontext():
            async with running_app(size, badge="DEMO", toasts=toasts) as user:
                await user.until(lambda: user.main.fleet.rows)
                yield user, demo


@asynccontextmanager
async def running_app(size=(160, 45), tpus=(), badge="", toasts=False):
    app = TpuApp(session, tpus, badge)
    with _unhurried(toasts):
        async with app.run_test(size=size, notifications=toasts) as pilot:
            yield User(app, pilot)
    require_no_bugs()


@contextmanager
def _unhurried(toasts):
    """Keys wait for their dialog on a slow machine too, and a toast that is not drawn stays to be read."""
    with (
        patch("tpu_tui.ui.main._HOLD_SECONDS", 60),
        patch("tpu_tui.ui.boundary._STUCK_SECONDS", 60),
        nullcontext() if toasts else patch.object(Notification, "has_expired", False),
    ):
        yield


def _has_all(shown, texts):
    return all(text in shown for text in texts)
