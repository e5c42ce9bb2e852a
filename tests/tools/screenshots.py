"""Draws screenshots/ from the demo: make screenshots."""

import asyncio
import os
import subprocess
from pathlib import Path

from tests.support.helpers import run_cli
from tests.support.isolation import isolation
from tests.support.pilot import running_demo
from tests.tools.gallery import sweep_is_drawn
from tests.tools.pictures import capture, picture, save_animation

FOLDER = Path(__file__).parents[2] / "screenshots"
STILL, ANIMATED = (160, 45), (140, 42)
MOST_ANIMATION_BYTES = 1_500_000
captured = {}  # drawn after the app has ended, since drawing would hold up its loop until samples time out


async def shoot(user, name):
    await user.pilot.pause(0.3)
    captured[name] = capture(user.app)


async def tour(user):
    """The morning: what ran, what broke and why, which run was best, what is idle, and what is dead."""
    frames = []

    async def film(seconds, *keys, sees=()):
        await user.press(*keys)
        await user.sees(*sees)
        await user.pilot.pause(0.2)
        frames.append((capture(user.app), seconds))

    await film(3.5, "g")
    await film(0.4, "j")
    await film(3, "j", sees=["Last lines"])
    await film(1.5, "R", "G", sees=["─↻─"])
    await film(4, "enter")
    await film(2.5, "j", "j", "j", sees=["Attempts"])
    await film(0.4, "f", "R", "slash")
    for key in "idl":
        await film(0.15, key)
    await film(2, "e", "enter")
    await film(0.6, "escape")
    await user.go_to("diffusion-xl")
    await film(0.6)
    await film(0.5, "l", sees=["[3] step"])
    for _ in range(4):
        await asyncio.sleep(1)
        await film(0.5)
    await film(2.5, "2", sees=["HELD BY"])
    await user.press("0")
    await user.go_to("vit-sweep")
    await film(1.5)
    await film(3.5, "r", sees=["gcloud"])
    await user.press("escape")
    return frames


async def stills(user):
    await user.press("R", "G", "enter")
    await user.sees("─↻─")
    await shoot(user, "runs")
    await user.press("R")
    await user.go_to("diffusion-xl")
    await user.press("n")
    await user.sees("--version=")
    await shoot(user, "create")
    await user.press("escape", "r")
    await user.sees("gcloud")
    await shoot(user, "confirm")
    await user.press("escape")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        await asyncio.to_thread(run_cli, "reserve", holder.pid)
        await user.press("1", "f", "z")
        await shoot(user, "logs")
        await user.press("z", "2")
        await user.until(lambda: user.main.chips.rows and len(user.main.chips.rows[0].duties) >= 5)
        await shoot(user, "chips")
        await user.press("h")
        await shoot(user, "history")
        await user.press("4", "T")
        await shoot(user, "reservations")


async def main():
    async with running_demo(STILL, told=True, refresh_interval="1") as (user, _):
        await user.sees("running 4/4", "3 failed runs", "% busy", "┤")
        await user.until(lambda: sweep_is_drawn(user))
        await user.until(lambda: all(user.main.state.activity_of(t) for t in sampled(user)))
        await asyncio.to_thread(run_cli, "babysit", "diffusion-xl", "--yes", "--detach")
        await user.sees_row("diffusion-xl", "watched")
        await shoot(user, "fleet")
        await user.pilot.resize_terminal(*ANIMATED)
        frames = await tour(user)
        await user.pilot.resize_terminal(*STILL)
        await stills(user)
    for name, strips in captured.items():
        picture(strips, scale=2).quantize(255).save(FOLDER / f"{name}.png")
    save_animation(FOLDER / "demo.gif", frames)
    assert (FOLDER / "demo.gif").stat().st_size < MOST_ANIMATION_BYTES


def sampled(user):
    return [tpu for tpu in user.main.fleet.rows if tpu.state == "READY" and not tpu.managed_by]


if __name__ == "__main__":
    with isolation():
        os.environ["COLORTERM"] = "truecolor"
        asyncio.run(main())
