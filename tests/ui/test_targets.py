"""Which TPUs a key acts on."""

import asyncio
from pathlib import Path

import pytest
from textual.events import Key

from tests.support.helpers import run_cli
from tests.support.pilot import running_app
from tests.support.scenes import SPOT, session, start_job
from tpu_tui.ops.planning.planner import Planner

pytestmark = pytest.mark.slow


async def test_keys_for_workers_act_on_the_marks_and_never_on_the_cursors_row(ssh_sim):
    for name in ("a", "b", "unmarked"):
        ssh_sim.add_node(name)
    ssh_sim.add_node("c", state="STOPPED")
    Path("code").mkdir()
    Path("code/data.txt").touch()
    run = "exec sleep 600 3< ~/dev/accel0"
    await asyncio.to_thread(run_cli, "deploy", "a", "b", "unmarked", "--source=code", f"--run={run}")

    async def press(key):
        await user.go_to("unmarked")
        await user.press(key)

    async with running_app() as user:
        await user.mark("a", "b", "c")
        await press("exclamation_mark")
        await user.sees("Run on a, b")
        await user.toasted("Skipped c: it is STOPPED")
        await user.press(*"touch ~/x", "enter")
        await user.toasted("succeeded on 2 TPUs")
        assert user.main.viewed.name == "a"

        for key, shown in (
            ("s", "b worker 0"),
            ("ctrl+s", "Save which"),
            ("H", "Host b-w0"),
            ("p", "to a, b"),
        ):
            await press(key)
            await user.sees(shown)
            assert "unmarked" not in user.app.screen.heading
            await user.press("escape")

        await press("K")
        await user.sees("all workers of a, b,")
        await user.press("y")
        await user.toasted("Killed the run on 2 workers")
        await user.sees_row("a", "killed")
        await user.sees_row("b", "killed")
        await press("P")
        await user.sees_row("a", "running 1/1")
        await user.sees_row("b", "running 1/1")
        await user.until(lambda: all(user.main.state.use_of(tpu).duty for tpu in user.main.targets[:2]))
        await press("F")
        await user.sees("a worker 0", "b worker 0")
        await user.press("y")
        await user.toasted("The chips of a, b are free")
        user.main.refresh_soon()
        await user.until(lambda: "running" not in user.row("a") + user.row("b"))
        await user.sees_row("unmarked", "running 1/1")
    assert [(ssh_sim.worker_home(n, 0) / "x").exists() for n in ("a", "b", "unmarked")] == [True, True, False]


async def test_cancelling_obeys_the_marks_and_is_allowed_in_read_only_mode(sim, monkeypatch):
    for name in ("a", "b", "unmarked"):
        sim.add_node(name, state="PREEMPTED", schedulingConfig=SPOT)
    sim.add_node("watched", schedulingConfig=SPOT)
    run_cli("babysit", "watched", "--yes", "--detach")
    with sim.hold("delete"):
        job = start_job("recreate", "a", "b", "unmarked")
        monkeypatch.setenv("TPU_TUI_READ_ONLY", "true")
        async with running_app() as user:
            await user.sees_row("unmarked", "deleting")
            await user.go_to("watched")
            await user.press("b")
            await user.sees("Leave watched unwatched?")
            await user.press("y")
            await user.until(lambda: user.row("watched") and "◉" not in user.row("watched"))
            await user.press("b")
            await user.toasted("read-only")

            await user.mark("a", "b")
            await user.go_to("unmarked")
            await user.press("x")
            await user.sees("Recreate a stops", "Recreate b stops")
            await user.press("y")
            await user.until(lambda: statuses(job) == ["cancelled", "cancelled", "running"])
            await user.press("3", "x")
            await user.sees("Recreate 3 TPUs stops")
            await user.press("y")
            await user.until(lambda: statuses(job) == ["cancelled"] * 3)


def statuses(job):
    return [progress.status for progress in job.refresh().tasks]


@pytest.mark.parametrize("setup", ["true", "false"], ids=["after a success", "after a failure"])
async def test_deploying_again_repeats_a_deploy_made_from_a_shell_since(ssh_sim, setup):
    ssh_sim.add_node("one")
    Path("code").mkdir()
    Path("code/data.txt").touch()
    Path("tpu-tui.toml").write_text(f"[recipes.old]\nsource = 'code'\nsetup = '{setup}'\nrun = 'true'\n")
    count = ssh_sim.worker_home("one", 0) / "count"
    async with running_app() as user:
        await user.sees_row("one")
        await user.press("p")
        await user.sees("only differences")
        await user.press("y")
        await user.sees_row("one", "finished" if setup == "true" else "failed")
        await user.until(lambda: not user.main.worker_feeds.deploying)
        await asyncio.to_thread(run_cli, "deploy", "one", "--setup=echo x >> ~/count")
        await user.sees_row("one", "finished")
        await user.press("P")
        await user.until(lambda: count.read_text() == "x\nx\n")


async def test_a_request_does_not_show_the_run_or_the_watch_of_a_node_of_its_name(ssh_sim):
    ssh_sim.add_queued("c", state="SUSPENDED")
    ssh_sim.add_node("c", schedulingConfig=SPOT)
    own = session()
    own.jobs.start(Planner(own).babysit(own.fleet().nodes))
    async with running_app() as user:
        await user.sees_row("c", "READY", "watched")
        await user.press("g", "exclamation_mark")
        await user.sees("Run on c")
        await user.press(*"seq 77 77", "enter")
        await user.sees("[0] 77")
        await user.press("j")
        await user.sees("c is SUSPENDED, so it has no workers")
        assert user.screen.count("watched") == 1
        await user.press("k")
        await user.sees("[0] 77")


async def test_locking_and_unlocking_obey_the_marks_and_take_a_request_whole(sim):
    sim.add_queued("ms", state="WAITING_FOR_RESOURCES", node_count=2)
    for name in ("a", "unmarked"):
        sim.add_node(name)

    def locked():
        return {held.name for held in user.main.state.reservations}

    async with running_app() as user:
        await user.mark("a", "ms")
        await user.go_to("unmarked")
        await user.press("L", "enter")
        await user.until(lambda: locked() == {"a", "ms", "ms-0", "ms-1"})
        await user.press("L")
        await user.until(lambda: not locked())


async def test_a_key_acts_on_the_row_that_it_was_pressed_on_whatever_follows_in_its_packet(sim):
    for name in ("a", "b"):
        sim.add_node(name)
    async with running_app() as user:
        await user.go_to("a")
        for key in ("K", "j"):
            user.app.post_message(Key(key, key))
        await user.sees("End the run")
        assert "all workers of a," in user.screen
