"""Deploying, launching and babysitting, by keyboard."""

import asyncio
import os
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import ZONE, session
from tests.ui.test_keyboard_tasks import deploy, project, watch_has_its_run
from tpu_tui.cli.demo_story import story
from tpu_tui.sim.demo import Demo


@pytest.fixture(autouse=True)
def soon_settled(brisk, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0.2")
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "0.5")


@pytest.mark.slow
async def test_the_demo_opens_mid_story_and_the_deploy_dialog_leads_with_what_will_happen():
    with (
        Demo(pace=0, preempt_every=None) as demo,
        chdir(demo.project_dir),
        patch.dict(os.environ, demo.environment(os.environ), clear=True),
        story(demo) as told,
    ):
        await asyncio.wrap_future(told)
        async with running_app() as user:
            await user.sees_row("diffusion-xl", "running 4/4")
            await user.sees_row("gemma-finetune", "failed 1/1", "◆")
            await user.sees_row("llama-pretrain", "idle")
            await user.sees_row("t5-distill", "@colleague", "watched by colleague")
            await user.sees_row("moe-ablation", "◆")
            await user.sees("recovered", "loss", "8 runs finished: lr-sweep ×7", "3 runs failed")
            await user.press("R", "G")
            await user.sees("2 running · 1 waiting · 2 failed · 7 finished", "LR=1e-3 WD=0.1  ★", "─↻─")
            await user.press("enter", *"jjjjj", "l")
            await user.sees("Attempt 1 of 1", "step   840/3000  loss nan")
            await user.press("0", "R")
            await user.go_to("t5-distill")
            await user.sees("A run of colleague@example.com's")
            await user.go_to("lr-sweep-0")
            await user.sees("Run      lr-sweep-", "s old", "/3,000")
            await user.go_to("diffusion-xl")
            await user.press("Y")
            await user.sees("Stacks · diffusion-xl", "main  train.py:")
            await user.press("escape")
            Path("prepare.py").unlink()
            Path("new.py").touch()
            Path("train.py").write_text("pass")
            await user.press("p")
            await user.sees("the run on diffusion-xl, running 4/4", "~train.py  +new.py  -prepare.py")
            assert "--worker=all" not in user.screen
            await user.press("s")
            await user.sees("--worker=all \\")


async def test_secrets_in_the_environment_field_reach_the_run_and_never_the_screen(ssh_sim, monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "here")
    ssh_sim.add_node("one")
    project("echo $MY_TOKEN $FROM_SHELL $N >> ~/seen")
    seen = ssh_sim.worker_home("one", 0) / "seen"
    async with running_app() as user:
        await user.sees_row("one")
        for typed, lines in (("MY_TOKEN=hush FROM_SHELL", 1), (" N=2", 2)):
            await user.press("p")
            await user.sees("only differences are sent")
            await user.press("s", "shift+tab", "shift+tab", "end", *typed)
            await user.sees("MY_TOKEN=•••", "Secret, so not set")
            assert "hush" not in user.screen
            await user.press("enter")
            await user.until(lambda n=lines: seen.exists() and seen.read_text().count("\n") == n)
            await user.until(lambda: not user.main.worker_feeds.deploying)
    assert seen.read_text() == "hush here\nhush here 2\n"


async def test_a_launch_gets_a_tpu_brings_the_results_home_and_deletes_it(ssh_sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    project("echo result > out")
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("N")
        await user.sees("Next you describe the TPU")
        await user.press(*["tab"] * 2, *"out", "tab", "enter", "end", "enter", "ctrl+s", *"hp")
        await user.sees("create hp")
        await user.press("ctrl+s")
        await user.sees("about $12.88 an hour", "deletes")
        await user.confirm()
        await user.until(
            lambda: any(j.plan.watches and j.tasks[0].status == "done" for j in user.main.state.jobs)
        )
        await user.press("3", "enter")
        await user.sees("Launch hp", "recoveries: 0", "Fetched out", "echo result > out")
    assert [path.read_text() for path in Path().rglob("out")] == ["result\n"]
    assert not ssh_sim.nodes()


async def test_b_stops_a_launch_takes_policies_and_is_offered_again_after_a_deploy(ssh_sim):
    def policies():
        jobs = [job for job in session().jobs.all() if job.plan.watches and job.tasks[0].unfinished]
        return [job.plan.tasks[0].steps[-1].policy for job in jobs]

    ssh_sim.add_node("one")
    project("sleep 600")
    async with running_app() as user:
        await user.sees_row("one")
        await user.press("N")
        await user.sees("Launch a run")
        await user.press("shift+tab", "shift+tab", "enter", "down", "enter", "ctrl+s")
        await user.sees("It already exists")
        await user.confirm()
        await user.sees_row("one", "watched", "running 1/1")
        await watch_has_its_run(user)

        async def stop_watching(words):
            await user.press("b")
            await user.sees(words)
            await user.press("y")
            await user.until(lambda: not user.main.state.watches)

        await stop_watching("The launch ends here")
        await user.press("b")
        await user.sees("After each recovery")
        await user.press("end", "enter", "x")
        await user.sees("'x' is not a number of restarts")
        await user.press("backspace", "2", "enter")
        await user.confirm()
        await user.sees_row("one", "watched")
        assert [policy.restarts for policy in policies()] == [2]
        await stop_watching("Leave one unwatched?")

        await deploy(user)
        await user.sees("Watch it again?")
        await user.press("y")
        await user.sees("after 2 restarts")
        await user.confirm()
        await user.sees_row("one", "watched")


async def test_marked_slices_all_start_or_none_does(ssh_sim):
    ssh_sim.add_queued("pair", node_count=2)
    project("touch ~/ran; sleep 600", setup="test ! -e ~/broken")
    homes = [ssh_sim.worker_home(f"pair-{n}", 0) for n in (0, 1)]
    (homes[1] / "broken").touch()
    async with running_app() as user:
        await user.mark("pair-0", "pair-1")
        await deploy(user)
        await user.toasted("Deploy to pair-1")
        assert not any((home / "ran").exists() for home in homes)
        (homes[1] / "broken").unlink()
        await user.press("P")
        await user.until(lambda: all((home / "ran").exists() for home in homes))


@pytest.mark.parametrize("leaving", ["quit", "switch"])
async def test_leaving_during_a_deploy_still_starts_the_run(ssh_sim, leaving):
    ssh_sim.add_node("one")
    project("touch ~/ran", setup="touch ~/began; until test -e ~/go; do sleep 0.1; done")
    home = ssh_sim.worker_home("one", 0)
    async with running_app() as user:
        await user.sees_row("one")
        await deploy(user)
        await user.until((home / "began").exists)
        await user.press(*(["q"] if leaving == "quit" else ["ctrl+o", "end", "enter", "x", "enter"]))
        await user.sees("A deploy is under way")
        await user.press("y")
        if leaving == "switch":
            await user.toasted("Now in x")
    (home / "go").touch()
    await asyncio.to_thread(until, (home / "ran").exists)


async def test_the_table_says_what_holds_the_chips_when_no_run_does(ssh_sim):
    ssh_sim.add_node("one")
    await asyncio.to_thread(run_cli, "run", "one", "--", "nohup sleep 600 9<~/dev/accel0 &")
    async with running_app() as user:
        await user.sees_row("one", "held by", "sleep 600", "free")
