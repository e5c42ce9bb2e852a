"""The look of the main screens. After a deliberate change: UPDATE_SNAPSHOTS=1 make test ARGS=tests/ui"""

import os
import re
from pathlib import Path

import pytest

from tests.support.pilot import running_demo

pytestmark = pytest.mark.slow

SCENES = {  # the keys that lead there, what then shows, and the keys that lead back
    "fleet": ([], "llama-pretrain", []),
    "confirm": (["r"], "The same with gcloud", ["escape"]),
    "create": (["n"], "--version=", ["escape"]),
    "describe": (["j", "j", "d"], "Symptoms", ["escape"]),
    "help": (["question_mark"], "Reimage", ["escape"]),
    "logs": (["exclamation_mark", *"seq 3", "tab", "2", "enter"], "exit codes: [2] 0", []),
    "reservations": (["4"], "Nothing is reserved", []),
}


def steady(screen):
    """Without what depends on the clock."""
    screen = re.sub(r"[ \d]\ds ago", "  … ago", screen)
    screen = re.sub(r"3h [23]\dm", "3h …0m", screen)
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", lambda time: "…".ljust(len(time[0])), screen) + "\n"


@pytest.mark.parametrize("size", [(80, 24), (160, 45)], ids=["80x24", "160x45"])
async def test_screens(size, monkeypatch):
    for module in ("state.past", "panes.overview"):
        monkeypatch.setattr(f"tpu_tui.ui.{module}.clock_time", lambda _: "12:00")
    async with running_demo(size, sample_use="false") as (user, _):
        await user.sees("preempted: ", "TPUs (15)")
        for scene, (keys, drawn, back) in SCENES.items():
            await user.go_to("llama-pretrain")
            await user.press(*keys)
            await user.sees(drawn)
            await looks_like(user, Path(__file__).parent / "snapshots" / f"{scene}-{size[0]}x{size[1]}.txt")
            await user.press(*back)
            await user.at_main()


async def looks_like(user, path):
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await user.pilot.pause()
        path.write_text(steady(user.screen))
    expected = path.read_text()
    try:
        await user.until(lambda: steady(user.screen) == expected)
    finally:
        assert steady(user.screen) == expected, path.name


async def test_the_form_points_at_the_field_that_has_the_focus():
    async with running_demo() as (user, _):
        await user.press("n")
        await user.sees("--version=")
        await user.press("tab", "tab")

        def bold():
            parts = (part for strip in user.app.screen._compositor.render_strips() for part in strip)
            return {part.text.strip() for part in parts if part.style.bold} & {"Name", "Zone", "Type"}

        await user.until(lambda: bold() == {"Type"})


async def test_states_have_their_own_colours():
    async with running_demo() as (user, _):
        await user.sees("PREEMPTED")
        strips = user.app.screen._compositor.render_strips()
        inks = {
            part.text: part.style.color.triplet for strip in strips for part in strip if part.text.strip()
        }
        ready, dead, stopped = (inks[word] for word in ("● READY", "✗ PREEMPTED", "■ STOPPED"))
        assert (max(ready), max(dead)) == (ready.green, dead.red)
        assert len({ready, dead, stopped, inks["◐ REPAIRING"]}) == 4
