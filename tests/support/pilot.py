"""Driving the app by keyboard, and reading its screen."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, chdir
from unittest.mock import patch

from tests.support.scenes import session
from tpu_tui.sim.demo import Demo
from tpu_tui.ui.app import TpuApp


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.main = app, pilot, app.main

    @property
    def screen(self):
        """The text on the terminal."""
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    def row(self, name):
        lines = (line for line in self.screen.splitlines() if line[3:].startswith(f"{name} "))
        return next(lines, "")

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        await self.pilot.press(*text)

    async def until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.app.is_running
            assert time.monotonic() < deadline, f"the condition never held:\n{self.screen}"
            await asyncio.sleep(0.03)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen for text in texts))

    async def sees_row(self, name, *texts):
        await self.until(lambda: self.row(name) and all(text in self.row(name) for text in texts))

    async def at_main(self):
        await self.until(lambda: self.app.screen is self.main)

    async def toasted(self, text):
        await self.until(lambda: any(text in toast.message for toast in self.app._notifications))

    async def go_to(self, name):
        await self.sees_row(name)
        await self.press("g")
        while self.main.fleet.current.name != name:
            await self.press("j")

    async def confirm(self, typed=""):
        await self.until(lambda: getattr(self.app.screen, "plan", None))
        await self.press("y", *([*typed, "enter"] if typed else []))


@asynccontextmanager
async def running_demo(size=(160, 45), **settings):
    """The app on the demo, with no random preemptions and no waiting for simulated changes."""
    with Demo(pace=0, preempt_every=None, seed=1) as demo, chdir(demo.project_dir):
        environment = demo.environment(os.environ) | {f"TPU_TUI_{k.upper()}": v for k, v in settings.items()}
        with patch.dict(os.environ, environment, clear=True):
            async with running_app(size, badge="DEMO") as user:
                await user.until(lambda: user.main.fleet.rows)
                yield user, demo


@asynccontextmanager
async def running_app(size=(160, 45), tpus=(), badge="", toasts=False):
    app = TpuApp(session, tpus, badge)
    async with app.run_test(size=size, notifications=toasts) as pilot:
        yield User(app, pilot)
