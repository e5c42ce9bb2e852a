"""The log pane's way back: older lines, the previous run, and copies."""

from pathlib import Path

import pytest

from tests.remote.support import find, status_when, workbench, write
from tests.support.pilot import running_app
from tpu_tui.ops.workers.log_copies import copy_logs
from tpu_tui.remote.deploys.recipes import Recipe


@pytest.fixture
def run(ssh_sim, tmp_path):
    async def to_end(command, summary="finished 2/2"):
        async with workbench() as bench:
            assert (await bench.deploy(find(), Recipe(source=project, run=command))).ok
            await status_when(bench, find(), summary)
            await copy_logs(bench, find(), follow=False)

    project = write(tmp_path / "project", {"train.py": ""})
    ssh_sim.add_node("pod", type="v4-16")
    return to_end


async def test_a_log_opens_at_its_end_and_older_lines_load_in_place(run, tmp_path):
    await run("[ $TPU_WORKER_ID = 1 ] || seq -f 'step %g.' 9000")
    async with running_app() as user:
        await user.go_to("pod")
        await user.press("l")
        await user.sees("step 9000.", "more above")
        await user.press("slash", *"step 17.", "enter")
        await user.sees("Found 0 lines in the last 1,00")
        await user.press("escape", "ctrl+s", *str(tmp_path / "all.log"), "enter")
        await user.toasted("with the run's whole log")
        assert Path(tmp_path / "all.log").read_text().count("step") == 9000

        await user.press("g")
        await user.sees("step 8000.", "step 8010.", "paused")
        await user.press("slash", *"step 17.", "enter", "m")
        await user.sees("[0] step 17.")
        assert "more above" not in user.screen
        await user.press("escape", "G")
        await user.sees("step 9000.", "more above")
        assert "paused" not in user.screen


async def test_the_previous_run_and_the_copies_of_a_preempted_and_a_deleted_tpu(ssh_sim, run):
    await run("echo the first")
    await run("echo the second")
    ssh_sim.preempt("pod")
    async with running_app() as user:
        await user.sees_row("pod", "PREEMPTED")
        await user.press("l")
        await user.sees("the second", "This is a copy")
        await user.press("v")
        await user.sees("the first", "previous run")
        await user.press("v")
        await user.sees("the second")
        ssh_sim.remove_node("pod")
        await user.press("ctrl+r")
        await user.until(lambda: "the second" not in user.screen)
        await user.press("c")
        await user.sees("Logs copied home")
        await user.press("j", "enter")
        await user.sees("the first", "Copy from pod, not live")
        await user.press("c")
        await user.until(lambda: "the first" not in user.screen)


async def test_going_to_a_failure_does_not_filter_the_next_run(run):
    await run("echo before; exit $TPU_WORKER_ID", "failed 1/2, finished 1")
    async with running_app() as user:
        await user.go_to("pod")
        await user.press("l")
        await user.sees("worker 1 exited with code 1")
        await user.press("e")
        await user.sees("workers 1")
        await run("echo after")
        await user.sees("[0] after", "[1] after")
        await user.until(lambda: "workers 1" not in user.screen)
