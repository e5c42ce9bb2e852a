"""Draws screenshots/ from the demo: make screenshots. It needs the DejaVu Sans Mono font."""

import asyncio
import os
import subprocess
from pathlib import Path

import resvg_py

from tests.support.helpers import run_cli
from tests.support.isolation import isolation
from tests.support.pilot import running_demo

FOLDER = Path(__file__).parents[2] / "screenshots"


async def shoot(user, name):
    await user.pilot.pause(0.3)
    svg = user.app.export_screenshot(title="tpu-tui demo").replace("Fira Code", "DejaVu Sans Mono")
    (FOLDER / f"{name}.png").write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg, width=1800)))


async def main():
    async with running_demo((160, 36), refresh_interval="1") as (user, demo):
        await user.go_to("llama-pretrain")
        await user.press("n")
        await user.sees("--version=")
        await shoot(user, "create")
        await user.press("escape", "r")
        await user.sees("The same with gcloud")
        await shoot(user, "confirm")
        await user.press("escape", "p")
        await user.sees("only differences")
        await user.press("y")
        await user.sees("running 4/4")

        holder = subprocess.Popen(["sleep", "600"])
        for args in (
            ["lock", "llama-pretrain", "--for=12h", "--note=baseline on the new data mix"],
            ["lock", "gemma-finetune", "--note=do not touch before the deadline"],
            ["reserve", holder.pid],
            ["babysit", "diffusion-xl", "--yes", "--detach"],
        ):
            await asyncio.to_thread(run_cli, *args)
        demo.sim.preempt("diffusion-xl")
        await user.sees("watched ↻1")
        with demo.sim.hold("create"):
            await asyncio.to_thread(run_cli, "recreate", "vit-sweep", "--yes", "--async")
            await user.sees("CREATING", "4/5 creating")
            await user.press("1", "f", "escape")
            await user.sees("step   100")
            await shoot(user, "fleet")
        await user.press("1", "f", "z")
        await shoot(user, "logs")
        await user.press("z", "2")
        await user.until(lambda: user.main.chips.rows and len(user.main.chips.rows[0].duties) >= 12)
        await shoot(user, "chips")
        await user.press("4", "T")
        await shoot(user, "reservations")
        holder.kill()


if __name__ == "__main__":
    with isolation():
        os.environ["COLORTERM"] = "truecolor"
        asyncio.run(main())
