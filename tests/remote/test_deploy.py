"""Deploys to eight real OpenSSH workers."""

import asyncio
import os
import random
import shutil
import stat
import subprocess
import tracemalloc

import pytest

from tests.remote.support import (
    agents,
    alive,
    find,
    listing,
    notes,
    pids_in,
    printed,
    redeploy,
    running,
    status_when,
    workbench,
    write,
)
from tests.support.helpers import TPU_TUI, eventually, run_cli
from tpu_tui.ops.workers.deployer import Part
from tpu_tui.remote.deploys.recipes import ExtraFile, Recipe


def sent(result):
    assert result.ok, result.error
    return [worker.sent for worker in result.workers]


async def test_only_differences_are_sent_and_only_our_own_files_removed(openssh, pod, bench, project, log):
    recipe = Recipe(source=write(project, {"old/a.py": "a", "old/b.py": "b", "edited.py": "c"}))
    assert sent(await bench.deploy(pod, recipe)) == [5] * 8
    assert sent(await bench.deploy(pod, recipe)) == [0] * 8

    write(openssh.home(1) / "project", {"old/checkpoint": "weights", "edited.py": "mine"})
    write(openssh.home(2) / "project", {"lib/model.py": "owt"})
    (openssh.home(3) / "project/lib/model.py").unlink()
    for name in ("old/a.py", "old/b.py", "edited.py"):
        (project / name).unlink()
    write(project, {"train.py": "new"})

    assert sent(await bench.deploy(pod, recipe, log=log)) == [1, 1, 2, 2, 1, 1, 1, 1]
    for worker, home in enumerate(openssh.homes):
        kept = {"old/checkpoint": "weights", "edited.py": "mine"} if worker == 1 else {}
        assert listing(home / "project") == listing(project) | kept
    assert not (openssh.home(0) / "project/old").exists()
    assert any("kept edited.py" in note for note in notes(log))


async def test_modes_links_any_name_and_changes_of_kind(openssh, pod, bench, project):
    names = ["sp ace", "new\nline", "$(touch x)'\"", "-rf", "ünï", os.fsdecode(b"\xff\xfe"), "x" * 255, "*"]
    write(project, dict.fromkeys(names, "odd") | {"empty": "", "turns": "file"})
    (project / "train.py").chmod(0o751)
    (project / "link").symlink_to("lib")
    (project / "dangling").symlink_to("/no/such/file")
    recipe = Recipe(source=project, dest="~/a b/it's")
    assert (await bench.deploy(pod, recipe)).ok
    there = openssh.home(7) / "a b/it's"
    assert listing(there) == listing(project)
    assert stat.S_IMODE((there / "train.py").stat().st_mode) == 0o751
    assert [os.readlink(there / name) for name in ("link", "dangling")] == ["lib", "/no/such/file"]

    for name in ("turns", "link", "lib/model.py"):
        (project / name).unlink()
    (project / "lib").rmdir()
    write(project, {"turns/inner": "folder", "link/inner": "folder", "lib": "file"})
    (project / "train.py").chmod(0o600)
    assert (await bench.deploy(pod, recipe)).ok
    assert listing(there) == listing(project)
    assert not (there / "link").is_symlink()
    assert stat.S_IMODE((there / "train.py").stat().st_mode) == 0o600


async def test_the_order_is_sync_stop_setup_extra_files_then_run(openssh, pod, bench, project, tmp_path, log):
    assert (await bench.deploy(pod, Recipe(source=project, run="echo $$ >~/old; exec sleep 600"))).ok
    await eventually(lambda: all(pids_in(home / "old") for home in openssh.homes))
    script = """#!/bin/sh
        for home in ~/../*; do cat $home/project/new.py; kill -0 $(cat $home/old) 2>/dev/null && exit 9; done
        echo " $(cat ~/early.txt) $GREETING"
        mkdir -p ~/site; echo original >~/site/patch.py
    """
    local = write(tmp_path / "local", {"setup.sh": script, "early.txt": "early", "patch.py": "patched"})
    recipe = Recipe(
        source=write(project, {"new.py": "n"}),
        files=(ExtraFile(local / "early.txt", "~/"), ExtraFile(local / "patch.py", "~/site/patch.py", True)),
        env={"GREETING": "it's $HOME"},
        setup_script=local / "setup.sh",
        run="cat ~/../*/site/patch.py",
    )
    phases = []
    result = await bench.deploy(pod, recipe, log=log, on_progress=lambda now: phases.append(now.phase))
    assert result.summary == "running on 8 workers"
    assert list(dict.fromkeys(phases)) == ["connect", "sync", "stop", "setup", "files", "start", "done"]
    await bench.follow(pod, log, forever=False)
    assert printed(log, 5) == ["nnnnnnnn early it's $HOME", "patched" * 8]

    assert (await bench.deploy(pod, Recipe(source=project))).ok
    assert (openssh.home(0) / "site/patch.py").read_text() == "patched"


async def test_a_failed_setup_starts_nothing_and_a_retry_redoes_only_those(openssh, pod, bench, project, log):
    for worker in (2, 5):
        (openssh.home(worker) / "apt-lock").touch()
    setup = "echo x >>~/setups; if [ -e ~/apt-lock ]; then echo 'E: Could not get lock'; exit 100; fi"
    recipe = Recipe(source=project, setup=setup, run="true")
    failed = await bench.deploy(pod, recipe, log=log)
    assert (failed.ok, failed.failed, failed.summary) == (False, [2, 5], "setup failed on workers 2,5")
    assert "workers 2,5: Setup exited with code 100" in failed.error.message
    assert log.first_failure.text == "E: Could not get lock"
    assert (await bench.status(pod)).counts == {"none": 8}

    for worker in (2, 5):
        (openssh.home(worker) / "apt-lock").unlink()
    assert (await bench.deploy_together([Part(pod)], recipe, retry_failed=True))[0].ok
    assert [len(pids_in(home / "setups")) for home in openssh.homes] == [1, 1, 2, 1, 1, 2, 1, 1]
    await status_when(bench, pod, "finished 8/8")

    assert (await bench.deploy(pod, recipe, retry=failed)).ok  # out of date by now
    assert len(pids_in(openssh.home(0) / "setups")) == 2


async def test_a_retry_after_an_edit_redoes_every_worker(openssh, pod, bench, project):
    recipe = Recipe(source=project, setup="grep -q fixed train.py || test $TPU_WORKER_ID != 3")
    failed = await bench.deploy(pod, recipe)
    assert failed.failed == [3]
    write(project, {"train.py": "fixed"})
    assert sent(await bench.deploy(pod, recipe, retry=failed)) == [1] * 8


async def test_a_worker_that_cannot_write_fails_the_deploy_and_keeps_its_files(openssh, pod, bench, project):
    write(openssh.home(4), {".sshrc": "ulimit -f 100"})
    assert (await bench.deploy(pod, Recipe(source=project, run="sleep 600"))).ok
    before = listing(project)
    write(project, {"a.py": "small", "train.py": "x" * 1_000_000})
    result = await bench.deploy(pod, Recipe(source=project, run="true"))
    assert result.failed == [4]
    assert "File too large: train.py" in result.error.message
    assert listing(openssh.home(4) / "project") == before
    assert (await bench.status(pod)).summary == "running 8/8"


async def test_a_folder_of_checkpoints_is_never_replaced_by_a_file(openssh, pod, bench, project):
    write(openssh.home(0), {"project/train.py/checkpoint": "weights"})
    result = await bench.deploy(pod, Recipe(source=project))
    assert result.failed == [0]
    assert (openssh.home(0) / "project/train.py/checkpoint").read_text() == "weights"


async def test_an_interrupted_upload_leaves_no_partial_file(openssh, pod, bench, project):
    recipe = Recipe(source=project)
    assert (await bench.deploy(pod, recipe)).ok
    before = listing(project)
    (project / "train.py").write_bytes(data := random.Random(0).randbytes(6_000_000))

    def interrupt(result):
        if any(worker.phase == "sync" and 0.2 < worker.progress < 0.5 for worker in result.workers):
            task.cancel()

    async with running(bench.deploy(pod, recipe, on_progress=interrupt)) as task:
        await asyncio.wait([task])
    assert task.cancelled()
    assert all(listing(home / "project") == before for home in openssh.homes)
    assert sent(await bench.deploy(pod, recipe)) == [1] * 8
    assert all((home / "project/train.py").read_bytes() == data for home in openssh.homes)
    await eventually(lambda: not any(list(home.glob(".tpu-tui/files/staging*")) for home in openssh.homes))


async def test_if_one_worker_cannot_start_the_others_are_stopped(openssh, pod, bench, project):
    write(openssh.home(6), {".tpu-tui/runs/.draft": "in the way"})
    result = await bench.deploy(pod, Recipe(source=project, run="echo $$ >~/pid; exec sleep 600"))
    assert (result.failed, result.started) == ([6], False)
    assert not any(alive(pid) for home in openssh.homes for pid in pids_in(home / "pid"))
    assert not (await bench.status(pod)).ended


async def test_a_deploy_waits_for_the_tpu_and_then_for_its_sshd(sim, openssh, project):
    sim.update_node("pod", state="CREATING")
    openssh.stop()
    seen = []
    async with workbench() as bench:
        deploy = bench.deploy(
            find(), Recipe(source=project), on_progress=lambda now: seen.append(now.summary)
        )
        async with running(deploy) as task:
            await eventually(lambda: "waiting for pod, which is CREATING" in seen)
            sim.update_node("pod", state="READY")
            await eventually(lambda: any(request.verb == "guest_attributes" for request in sim.requests))
            await asyncio.to_thread(openssh.start)
            assert (await task).ok


async def test_a_file_that_is_no_longer_sent_stays_on_the_workers(ssh_sim, pair, bench, project, log):
    recipe = Recipe(source=write(project, {"data/shard": "rows", "data/old": "", "notes.md": ""}))
    assert (await bench.deploy(pair, recipe)).ok
    (write(project, {".gitignore": "data/"}) / "data/old").unlink()
    assert (await bench.deploy(pair, Recipe(source=project, exclude=("*.md",)), log=log)).ok
    assert "No longer sent, but left on the workers: data/shard, notes.md" in notes(log)
    assert (await redeploy(bench, pair)).ok
    assert listing(ssh_sim.worker_home("pod", 1) / "project") == listing(project)


@pytest.mark.parametrize("kind", ["link", "file", "nothing"])
async def test_a_package_that_was_imported_can_become_something_else(ssh_sim, pair, bench, project, kind):
    recipe = Recipe(source=write(project, {"lib/deep/a.py": "", "moved/model.py": "two"}))
    assert (await bench.deploy(pair, recipe)).ok
    there = ssh_sim.worker_home("pod", 0) / "project"
    write(there, {"lib/__pycache__/model.pyc": "", "lib/deep/__pycache__/a.pyc": ""})
    write(ssh_sim.worker_home("pod", 1), {"project/lib/older/__pycache__/b.pyc": ""})
    shutil.rmtree(project / "lib")
    if kind == "link":
        (project / "lib").symlink_to("moved")
    elif kind == "file":
        write(project, {"lib": "file"})
    assert (await bench.deploy(pair, recipe)).ok
    assert listing(there) == listing(project)
    assert (there / "lib").is_symlink() == (kind == "link")
    assert (there / "lib").exists() == (kind != "nothing")


async def test_a_large_file_is_never_held_whole(openssh, pod, bench, project):
    recipe = Recipe(source=project)
    assert (await bench.deploy(pod, recipe)).ok
    agent = agents(openssh.home(0))[0]
    with (project / "weights").open("wb") as file:
        file.write(random.Random(0).randbytes(1_000_000))
        file.truncate(40_000_000)
    tracemalloc.start()
    try:
        assert sent(await bench.deploy(pod, recipe)) == [1] * 8
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()
    assert (openssh.home(0) / "project/weights").read_bytes() == (project / "weights").read_bytes()
    if os.path.exists(status := f"/proc/{agent.pid}/status"):
        with open(status) as lines:
            assert next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) < 40_000


async def test_the_first_run_sees_what_setup_changed_about_the_login(openssh, pod, bench, project, log):
    setup = "echo 'export AT_LOGIN=new' >>~/.sshrc; echo 'export IN_RC=new' >>~/.bashrc"
    assert (await bench.deploy(pod, Recipe(source=project, setup=setup, run="echo $AT_LOGIN $IN_RC"))).ok
    await bench.follow(pod, log, forever=False)
    assert printed(log) == ["new new"] * 8


async def test_a_deploy_with_no_run_command_says_that_it_ends_the_run(pair, bench, project):
    def on_a_terminal(typed):
        ours, theirs = os.openpty()
        with open(ours, "wb", buffering=0) as keys, open(theirs) as terminal:
            keys.write(typed)
            argv = [*TPU_TUI, "deploy", "pod"]
            return subprocess.run(argv, cwd=project, stdin=terminal, capture_output=True, text=True)

    assert (await bench.deploy(pair, Recipe(source=project, run="exec sleep 600"))).ok
    declined = await asyncio.to_thread(on_a_terminal, b"n\n")
    assert "ends the run on pod and starts nothing.\nGo ahead?" in declined.stderr
    assert declined.returncode
    assert (await bench.status(pair)).summary == "running 2/2"

    scripted = await asyncio.to_thread(run_cli, "deploy", "pod", cwd=project)
    assert "ends the run on workers 0" in scripted.stderr
    assert (await bench.status(pair)).counts == {"killed": 2}
    idle = await asyncio.to_thread(on_a_terminal, b"n\n")
    assert (idle.returncode, "ends the run" in idle.stderr) == (0, False)
