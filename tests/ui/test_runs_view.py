"""The table of runs, by keyboard."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.support.helpers import run_cli
from tests.support.pilot import running_app
from tests.support.scenes import ZONE, session
from tests.support.stored_runs import store_run, store_sweep
from tests.ui.test_keyboard_tasks import project

pytestmark = pytest.mark.slow

ENDS = {"1e-3": 2.5, "3e-4": 2.25, "1e-2": "worker 0 ran out of [/memory]", "1e-4": 3.0}


def names(user):
    return [entry.of.name for entry in user.main.runs.rows]


def line_of(user, name):
    return next(line for line in user.screen.splitlines() if re.match(rf"│[▌ ✓▸▾]+{name} ", line))


@pytest.mark.parametrize("size", [(80, 24), (160, 45)], ids=["80x24", "160x45"])
async def test_a_sweep_is_one_row_that_unfolds_sorts_filters_and_sums(sim, size):
    settings = session().settings
    store_sweep(settings, "lr", ENDS)
    store_run(settings, "older", hours_ago=30)
    async with running_app(size) as user:
        await user.sees("1 failed run", "3 runs finished", "1 run failed")
        await user.press("R")
        await user.sees("Runs (5) · $64.40 in all")
        assert names(user) == ["lr", "older"]
        assert re.search(r"lr ×4 +✗ failed +LR=3e-4 +★ 2.250 +\$51.52", line_of(user, "lr"))

        await user.press("enter")
        assert names(user) == ["lr", "lr-0", "lr-1", "lr-2", "lr-3", "older"]
        assert re.search(r"✓ finished +LR=1e-3 +2.500 +\$12.88", line_of(user, "lr-0"))
        await user.press(*"oooo")
        assert names(user)[1:5] == ["lr-3", "lr-1", "lr-0", "lr-2"]  # by the variable, as a number
        await user.press("o")
        assert names(user) == ["lr", "lr-1", "lr-0", "lr-3", "lr-2", "older"]
        await user.press("O")
        assert names(user) == ["lr", "lr-2", "lr-3", "lr-0", "lr-1", "older"]
        await user.press("j", "left")
        assert (names(user), user.main.runs.current.of.name) == (["lr", "older"], "lr")

        await user.press("slash", *"failed", "enter", "j")
        await user.sees("Runs (1 of 5) · $12.88 in all", "worker 0 ran out of [/memory]")
        assert names(user) == ["lr", "lr-2"]
        await user.press("slash", "x")
        await user.sees("No run fits this filter.")
        await user.press("backspace", "escape")
        assert user.main.runs.run.name == "lr-2"
        await user.press("escape")
        await user.sees("TPUs (0)")


async def test_marked_runs_are_drawn_together_and_one_run_has_its_whole_story(sim):
    settings = session().settings
    twice = [{0: 9, 100: 5, 200: 4.5}, {150: 4.6, 400: 3.125}]
    store_run(settings, "a", losses=twice, env={"LR": "1", "SEED": "7"}, commit="abc1234def99", dirty=True)
    store_run(settings, "b", hours_ago=3, losses=[{0: 9, 800: 2.5}], env={"LR": "2", "SEED": "7"})
    store_run(settings, "c", hours_ago=4, losses=[{0: 9, 5000: 1}], command="other")
    async with running_app() as user:
        await user.press("R")
        await user.sees("abc1234def · dirty", "↻ preempted", "loss 3.125", "─↻─", " 400")
        assert "LR=1 " in line_of(user, "a") and "SEED" not in line_of(user, "a")
        await user.press("enter")
        await user.sees("a · run ", "LR=1 SEED=7", "$12.88", "✓ finished")
        await user.press("escape", "a", "k", "enter")
        await user.sees("Attempt 1 of 2", "The log of attempt 1 of run")
        await user.press("0", "space", "space")
        await user.sees("2 marked", "loss · 2 runs · $25.76", "─ 800")
        assert re.findall(r"━ (LR=\d) +([\d.]+)", user.screen) == [("LR=2", "2.500"), ("LR=1", "3.125")]
        await user.press("v")
        await user.sees("Curves · 2 runs", "─ 800")
        await user.press("escape", "t")
        await user.toasted("it has no TPU now")


async def test_with_no_runs_it_says_how_to_get_one_and_no_key_reaches_a_hidden_tpu(sim):
    sim.add_node("pod")
    async with running_app((80, 24)) as user:
        await user.sees_row("pod")
        await user.press("space", "R")
        await user.sees("No runs yet.", "Press N to launch one")
        await user.press("ctrl+d", "1", "K")
        await user.toasted("Cannot kill: the cursor's run is not going on a TPU")
        await user.press("escape", "question_mark")
        await user.sees("Rerun with the same code")


async def test_a_run_is_read_repeated_followed_to_its_tpu_and_cancelled(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0.2")
    ssh_sim.add_node("pod")
    project('echo "step 1 loss 2.5 at $LR"; [ "$LR" = 2 ] && exec sleep 600; exit 3')
    await asyncio.to_thread(run_cli, "launch", f"{ZONE}/pod", "--env", "LR=1", "--yes", "--detach")
    async with running_app() as user:
        await user.press("R")
        await user.sees("✗ failed")
        await user.until(lambda: not user.main.state.watches)
        await user.press("l")
        await user.sees("Attempt 1 of 1", "loss 2.5 at 1")
        Path("tpu-tui.toml").unlink()  # a rerun has the code and the command that were frozen
        await user.press("0", "e", *"LR=2", "enter")
        await user.sees("the copy that was frozen then")
        await user.confirm()
        await user.sees("Runs (2)", "● running", "a rerun")
        await user.until(lambda: "1 failed run" not in user.screen)
        await user.press("g", "l")
        await user.sees("loss 2.5 at 2")
        assert "not live" not in user.screen
        await user.press("0", "t")
        await user.sees_row("pod", "running 1/1")
        await user.press("R", "x")
        await user.sees("Cancel pod", "Leaves the TPU up")
        await user.press("y")
        await user.sees("■ cancelled")
        await user.until(lambda: not user.main.state.watches)

        await user.press("3")
        assert [job.plan.action for job in user.main.jobs.rows] == ["launch", "launch"]
        await user.press("g", "right")
        assert user.main.jobs.rows[1].plan.parent == user.main.jobs.rows[0].id


async def test_a_sweep_is_given_in_the_form_and_its_plan_is_one_table(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    sim.set_quota("tpu-v4s-pod", 8, ZONE)
    project("true")
    async with running_app((80, 60)) as user:
        await user.sees("Press n to create one")
        await user.press("N")
        await user.sees("Launch a run")
        assert user.app.focused.id == "run"
        await user.press(*["tab"] * 4, "enter", "tab", "tab", "2")
        await user.sees("Parallel is for a sweep")
        await user.press("shift+tab", *"LR=1,2,3")
        await user.sees("describe the 2 TPUs")
        await user.press("ctrl+s", *"hp")
        await user.sees("create hp")
        await user.press("ctrl+s")
        await user.sees("3 runs on 2 TPUs", "about $25.76 an hour for 2 TPUs", "room for about 1 of the 2")
        assert re.findall(r"(hp-\d) +(\d) +the next free v4-8", user.screen) == [
            ("hp-0", "1"),
            ("hp-1", "2"),
            ("hp-2", "3"),
        ]
