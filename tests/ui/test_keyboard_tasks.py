"""Whole tasks, by keyboard alone."""

import subprocess
from pathlib import Path

import pytest

from tests.support.helpers import run_cli, until
from tests.support.openssh import openssh  # noqa: F401
from tests.support.pilot import running_app, running_demo
from tests.support.scenes import (
    EVERY_SETTING,
    SPOT,
    ZONE,
    calls,
    happened,
    kill_runner,
    settings_of,
    start_job,
)

pytestmark = pytest.mark.slow


def project(run, setup="echo set up"):
    Path("code").mkdir()
    Path("code/data.txt").write_text("hello from the laptop\n")
    Path("tpu-tui.toml").write_text(
        f"[recipes.train]\nsource = 'code'\nsetup = '''{setup}'''\nrun = '''{run}'''\n"
    )


async def deploy(user):
    await user.press("p")
    await user.sees("only differences are sent", "gcloud compute tpus tpu-vm ssh")
    await user.press("y")


async def watch_has_its_run(user):
    """A row says "watched" before the job has had its first look."""
    await user.until(
        lambda: any(progress.facts.get("run", {}).get("started") for _, progress in user.main.state.watches)
    )


async def test_create_deploy_read_lock_reimage_recreate_delete(ssh_sim, monkeypatch):
    sim = ssh_sim
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", ZONE)
    project("cat data.txt; sleep 600")
    async with running_app() as user:
        await user.sees("Press n to create one")
        await user.press("n")
        await user.sees("--accelerator-type=v4-8")
        await user.type("story")
        await user.press("tab", "tab", "enter", "down", "enter")
        await user.sees("create story", "--accelerator-type=v4-16")
        await user.press("ctrl+s")
        await user.confirm()
        await user.sees_row("story", "READY", "v4-16")
        await user.toasted("Create story: done")

        await deploy(user)
        await user.sees("[0] set up", "[0] hello from the laptop", "[1] hello from the laptop")
        await user.sees_row("story", "running 2/2")

        await user.press("L", "tab", *"ablation", "enter")
        await user.sees_row("story", "◆")
        await user.press("4")
        await user.sees("ablation", "● held", "in 3h 5")
        await user.press("e", "enter")
        await user.sees("in 4h 5")
        await user.press("escape", "i")
        await user.sees("Runtime for story")
        await user.press("down", "enter")
        await user.sees("no reimage call", "The boot disks")
        await user.confirm("story")
        await user.toasted("Reimage story: done")
        reimaged = sim.node("story")
        assert reimaged["runtimeVersion"] != "tpu-ubuntu2204-base"

        await user.until(lambda: user.main.fleet.current.id == reimaged["id"])
        await user.press("r")
        await user.confirm("story")
        await user.toasted("Recreate story: done")
        await user.until(lambda: user.main.fleet.current.id == sim.node("story")["id"])
        assert settings_of(sim.node("story")) == settings_of(reimaged)
        assert "◆" in user.row("story")

        await user.press("ctrl+d")
        await user.confirm("story")
        await user.toasted("Press u to restore it.")
        await user.sees("Press n to create one")
        await user.press("u")
        await user.sees("Restore", "story")
        await user.press("enter")
        await user.confirm()
        await user.sees_row("story", "READY")
    assert happened(sim, "deleted") == ["story"] * 3


async def test_in_the_demo_a_preempted_run_comes_back_by_itself():
    async with running_demo(babysit_interval="0.1") as (user, demo):
        await user.go_to("llama-pretrain")
        await deploy(user)
        await user.sees("[3] step")
        await user.press("b")
        await user.sees("After each recovery")
        await user.press("enter")
        await user.confirm()
        await user.sees_row("llama-pretrain", "watched")
        await watch_has_its_run(user)
        (demo.project_dir / "train.py").write_text("raise SystemExit('a half-made edit')")
        await user.press("1", "z", "w", "0", "enter")
        demo.sim.preempt("llama-pretrain")
        await user.toasted("bringing it back")
        await user.toasted("llama-pretrain is back")
        await user.until(lambda: "[0] step" in user.screen.partition("llama-pretrain is back")[2])
        await user.press("z", "escape")
        await user.sees("watched ↻1 · running 4/4")

        await user.press("2")
        await user.sees("DUTY % BY CHIP", "GiB", "train.py")
        await user.press("K", "y")
        await user.toasted("it was killed")
        await user.sees("no workload", "idle")


async def test_a_deploy_to_real_openssh(openssh):  # noqa: F811
    project("cat data.txt")
    async with running_app() as user:
        await user.sees_row("pod")
        await deploy(user)
        await user.sees(*(f"[{worker}] hello from the laptop" for worker in range(8)), "finished 8/8")


async def test_host_entries_are_those_of_the_command(sim, openssh):  # noqa: F811
    sim.add_node("stopped", state="STOPPED")
    async with running_app() as user:
        await user.go_to("stopped")
        await user.press("H")
        await user.toasted("it is STOPPED")
        await user.go_to("pod")
        await user.press("H")
        await user.sees("Host pod-w0 pod", "StrictHostKeyChecking yes")
        await user.press("c")
        assert user.app.clipboard == run_cli("ssh-config", "pod").stdout

        await user.press("escape", "space")
        await user.go_to("stopped")
        await user.press("space", "H")
        await user.sees("✗ stopped is STOPPED", "Host pod-w0 pod")


async def test_a_deploy_to_a_tpu_that_is_still_coming_up_shows_its_log(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_REFRESH_INTERVAL", "600")  # the row never learns that it is ready
    ssh_sim.add_node("one", state="CREATING")
    project("cat data.txt; sleep 600")
    async with running_app() as user:
        await user.sees_row("one", "CREATING")
        await deploy(user)
        await user.sees("waiting for one")
        ssh_sim.update_node("one", state="READY")
        await user.sees("[0] hello from the laptop")
        await user.sees_row("one", "READY", "running 1/1")


async def test_finding_the_worker_that_crashed(ssh_sim):
    ssh_sim.add_node("pod", type="v4-32")
    crash = '[ "$TPU_WORKER_ID" != 2 ] || { printf "cannot open [/data/x] \\033[2J\\377\\n"; exit 3; }'
    project(f"echo same everywhere; seq 100; {crash}; printf '10%%\\r99%%'; sleep 600")
    async with running_app() as user:
        await user.sees_row("pod")
        await deploy(user)
        await user.sees(
            "✗ worker 2 exited with code 3  cannot open [/data/x]", "[0] 99%", "running 3/4, failed 1"
        )
        assert "10%" not in user.screen
        await user.press("l", "f", "g")
        await user.sees("x4 same everywhere", "paused", "folded")
        await user.press("f", "slash", *"77", "enter")
        await user.sees("[3] 77", "/77")
        assert "[3] 78" not in user.screen
        await user.press("escape", "e")
        await user.sees("workers 2", "[2] cannot open")
        await user.press("ctrl+s", *"saved.log", "enter")
        await user.toasted("Saved")
        assert Path("saved.log").read_text().count("same everywhere") == 4

        await user.press("w", "enter", "exclamation_mark", *"printf %0200dEND 1; exit 7", "tab", "1", "enter")
        await user.sees("exit codes: [1] 7")
        assert "1END" not in user.screen
        await user.press("W")
        await user.sees("1END")
    async with running_app() as user:
        await user.sees("running 3/4, failed 1")
        await user.press("l", "f")
        await user.sees("x4 100")  # or the lines would arrive after the key, and be followed to their end
        await user.press("g")
        await user.sees("x4 same everywhere")


async def test_a_failed_setup_names_its_worker_and_only_that_one_is_retried(ssh_sim):
    ssh_sim.add_node("pod", type="v4-16")
    project("sleep 600", setup="echo x >> ~/setups; test ! -e ~/apt-lock")
    lock = ssh_sim.worker_home("pod", 1) / "apt-lock"
    lock.touch()
    async with running_app() as user:
        await user.sees_row("pod")
        await deploy(user)
        await user.sees("setup failed on worker 1", "[1] ✗ failed")
        await user.toasted("Deploy to pod")
        lock.unlink()
        await user.press("P")
        await user.sees_row("pod", "running 2/2")
    assert [(ssh_sim.worker_home("pod", n) / "setups").read_text() for n in (0, 1)] == ["x\n", "x\nx\n"]


async def test_freeing_the_chips(ssh_sim):
    ssh_sim.add_node("one")
    project("exec sleep 600 3< ~/dev/accel0")
    async with running_app() as user:
        await user.sees_row("one")
        await deploy(user)
        await user.sees_row("one", "running 1/1")
        await user.press("2")
        await user.sees("sleep 600", "DUTY")
        await user.press("F")
        await user.sees("End these")
        await user.press("y")
        await user.toasted("are free")
        await user.sees("no workload", "nobody")


async def test_a_stockout_keeps_the_row_with_a_countdown_and_a_failure_stays_readable(sim):
    before = sim.add_node("n1", state="PREEMPTED", **EVERY_SETTING)
    sim.fail("stockout")
    async with running_app() as user:
        await user.sees_row("n1")
        await user.press("r")
        await user.confirm()
        await user.sees("○ ABSENT", "no capacity, retry in")
        await user.press("x", "y")
        await user.toasted("tpu-tui restore")
        sim.fail("quota_zero", times=None)
        await user.press("3", "R")
        await user.confirm()
        await user.sees("recreate failed. This project has no quota")
        await user.press("enter")
        await user.sees("✓ Delete n1", "✗ Create n1", "The delete was already sent")
        await user.sees("tpu-vm create n1 \\", "    --accelerator-type=v4-8 \\")
        sim.clear_faults()
        await user.press("escape", "R")
        await user.confirm()
        await user.sees_row("n1", "READY")
    assert settings_of(sim.node("n1")) == settings_of(before)


async def test_an_interrupted_job_is_pointed_out_at_the_start(sim):
    sim.add_node("n1")
    with sim.hold("delete"):
        kill_runner(start_job("recreate", "n1"))
    until(lambda: sim.node("n1") is None)
    async with running_app() as user:
        await user.sees("Interrupted: Recreate n1")
        await user.press("3", "R")
        await user.confirm("n1")
        await user.sees_row("n1", "READY")


async def test_a_reservation_takes_a_second_confirmation(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    sim.add_node("box-0")
    holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    run_cli("reserve", holder.pid)
    async with running_app() as user:
        await user.sees_row("box-0", "◆")
        for answer in ("enter", "y"):
            assert not calls(sim, "stop")
            await user.press("t")
            await user.confirm()
            await user.sees("all the same?", f"pid {holder.pid}")
            await user.press(answer)
            await user.at_main()
        await user.sees_row("box-0", "STOPPED")
        await user.press("4")
        await user.sees("● alive", "cat")
        holder.communicate()
        await user.sees("✗ dead")
        await user.press("C")
        await user.sees("Nothing is reserved")


async def test_the_form_follows_the_type_validates_and_takes_a_preset(sim, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", "europe-west4-a")
    model = sim.add_node("model", type="v4-32", **EVERY_SETTING | {"networkConfig": {"network": "net1"}})
    async with running_app() as user:
        await user.sees_row("model")
        await user.press("ctrl+s", "enter")
        await user.toasted("Saved preset model")
        await user.press("n")
        await user.sees("--version=tpu-ubuntu2204-base")
        await user.press("tab", "tab", "tab", "enter", "end", "enter")
        await user.sees("--accelerator-type=v6e-", "--version=v2-alpha-tpuv6e")
        await user.press("shift+tab", "shift+tab", "shift+tab", *"[B", "enter")
        await user.sees("'[B' cannot be a TPU's name")
        await user.press("ctrl+u", *"copy", "tab", "enter", "down", "enter")
        await user.sees("--accelerator-type=v4-32", "--spot", "--version=tpu-ubuntu2204-base")
        await user.press("ctrl+s")
        await user.confirm()
        await user.sees_row("copy", "READY")
    assert settings_of(sim.node("copy") | {"name": ""}) == settings_of(model | {"name": ""})


async def test_a_preemption_raises_a_toast_and_runs_the_notify_command(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", 'echo "$TPU_EVENT $TPU_NAME" > tmp && mv tmp notified')
    sim.add_node("n1", schedulingConfig=SPOT)
    async with running_app() as user:
        await user.sees_row("n1", "READY")
        sim.preempt("n1")
        await user.toasted("n1 is PREEMPTED")
        await user.until(Path("notified").exists)
    assert Path("notified").read_text() == "preempted n1\n"
