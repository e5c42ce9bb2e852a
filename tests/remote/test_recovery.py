"""What a deploy remembers, and what happens around a preemption or a reservation."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.remote.support import find, listing, notes, pids_in, printed, redeploy, running, workbench, write
from tests.support.helpers import eventually, run_cli
from tests.support.scenes import session
from tpu_tui.errors import Refused, Reserved, TpuTuiError
from tpu_tui.ops.records.runs import all_runs_folder
from tpu_tui.ops.workers.frozen import KEPT_SECONDS, prune
from tpu_tui.remote.deploys.recipes import ExtraFile, Recipe
from tpu_tui.remote.deploys.store import Blobs, DeployStore, last_deploy, latest_recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.ssh.login import Pins
from tpu_tui.remote.worker.files import digest
from tpu_tui.settings import Endpoints, load_settings

SAMPLES = Path(__file__).with_name("samples")


def recreate(sim):
    sim.remove_node("pod")
    sim.add_node("pod", type="v4-16")


async def test_the_code_as_last_deployed_comes_back_with_its_log(
    ssh_sim, pair, bench, project, log, tmp_path
):
    extra = ExtraFile(write(tmp_path, {"patch": "three"}) / "patch", "patch", after_setup=True)
    recipe = Recipe("train", project, files=(extra,), run="cat train.py patch; echo; exec sleep 600")
    assert (await bench.deploy(pair, recipe)).ok
    async with running(bench.follow(pair, first_log := LogBuffer(keep_file=False))):
        await eventually(lambda: len(printed(first_log)) == 2)  # or the run might read the next deploy's file
    write(project, {"train.py": "broken"})
    assert not (await bench.deploy(pair, replace(recipe, setup="false"))).ok
    assert not (await bench.status(pair)).ended
    shutil.rmtree(project)
    extra.source.unlink()

    settings = load_settings()
    assert last_deploy(settings, pair.ref) == DeployStore(settings, pair.ref).last("train").recipe == recipe
    assert latest_recipe(settings, pair.ref).setup == "false"
    assert DeployStore(settings, pair.ref).last("other") is None
    assert last_deploy(replace(settings, project="another"), pair.ref) is None
    assert last_deploy(replace(settings, endpoints=Endpoints()), pair.ref) is None

    async with running(bench.follow(pair, log)), workbench() as babysitter:
        await eventually(lambda: len(printed(log)) == 2)
        await asyncio.to_thread(ssh_sim.preempt, "pod")
        assert not (await babysitter.status(pair)).ended
        await asyncio.to_thread(recreate, ssh_sim)
        assert (await redeploy(babysitter, find())).ok
        await eventually(lambda: len(printed(log)) == 4)
    assert printed(log) == ["onethree"] * 4
    assert "pod is back" in notes(log)


async def test_following_to_the_end_fails_when_the_tpu_is_preempted(ssh_sim, pair, bench, project, log):
    assert (await bench.deploy(pair, Recipe(source=project, run="echo up; exec sleep 600"))).ok
    following = asyncio.create_task(bench.follow(pair, log, forever=False))
    await eventually(lambda: len(printed(log)) == 2)
    await asyncio.to_thread(ssh_sim.preempt, "pod")
    with pytest.raises(TpuTuiError, match="pod is PREEMPTED"):
        await following
    with pytest.raises(Refused, match="tpu-tui recreate pod"):
        await bench.deploy(find(), Recipe(source=project))


async def test_waiting_has_a_deadline_and_works_through_a_queue(ssh_sim, project):
    ssh_sim.add_node("pod", state="CREATING")
    async with workbench(wait_timeout=0.1) as bench:
        with pytest.raises(TpuTuiError, match="still CREATING"):
            await bench.deploy(find(), Recipe(source=project))
    ssh_sim.add_queued("later", state="WAITING_FOR_RESOURCES", node_id="slice")
    queued, seen = find("later"), []
    ssh_sim.fail("outage", "get")
    async with workbench() as bench:
        task = asyncio.create_task(bench.deploy(queued, Recipe(source=project), on_progress=seen.append))
        await eventually(lambda: len(seen) > 2)
        await asyncio.to_thread(ssh_sim.add_node, "slice")
        assert (await task).tpu.name == "slice"


async def test_two_deploys_to_one_tpu_take_turns(ssh_sim, pair, bench, project):
    home, seen = ssh_sim.worker_home("pod", 0), []
    slow = Recipe(source=project, setup=f"echo first >>~/order; until [ -e {home}/go ]; do sleep 0.05; done")
    async with running(bench.deploy(pair, slow)) as first, workbench() as other:
        await eventually(lambda: pids_in(home / "order"))
        second = other.deploy(pair, replace(slow, setup="echo second >>~/order"), on_progress=seen.append)
        async with running(second) as task:
            await eventually(lambda: any("another deploy" in result.waiting for result in seen))
            assert pids_in(home / "order") == ["first"]
            (home / "go").touch()
            assert (await first).ok
            assert (await task).ok


async def test_a_reservation_guards_everything_but_bringing_the_run_back(ssh_sim, project, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    ssh_sim.add_node("box-0")
    tpu, recipe = find("box-0"), Recipe(source=project)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as holder:
        run_cli("reserve", holder.pid)
        async with workbench() as bench:
            for action in (bench.deploy(tpu, recipe), bench.kill(tpu), bench.free(tpu, [])):
                with pytest.raises(Reserved, match=str(holder.pid)):
                    await action
            assert (await bench.deploy(tpu, recipe, force=True)).ok
            assert (await redeploy(bench, tpu)).ok


async def test_old_copies_are_dropped_and_a_damaged_one_is_never_sent(ssh_sim, pair, bench, project):
    with pytest.raises(TpuTuiError, match="Nothing has been deployed"):
        await redeploy(bench, pair)
    for text in ("a", "b", "c"):
        assert (await bench.deploy(pair, Recipe(source=write(project, {"train.py": text})))).ok
    blobs = Blobs().folder
    for folder in all_runs_folder().glob("*/*"):
        os.utime(folder, (0, time.time() - KEPT_SECONDS - 1))
    prune(session().jobs, at_once=True)
    assert set(os.listdir(blobs)) == {digest(b"c"), digest(b"two")}

    (blobs / digest(b"c")).write_bytes(b"")
    await asyncio.to_thread(recreate, ssh_sim)
    assert "saved copy of the code is damaged" in (await redeploy(bench, find())).error.message
    assert (await bench.deploy(find(), Recipe(source=project))).ok


@pytest.mark.parametrize("text", ['{"format": 1, "at"', '{"format": 1, "at": 1, "recipe": []}'])
async def test_a_damaged_record_is_named_and_blocks_nothing_else(pair, bench, project, log, text):
    settings, first, second = load_settings(), Recipe("first", project), Recipe("second", project)
    store = DeployStore(settings, pair.ref)
    assert (await bench.deploy(pair, first)).ok
    [record] = store.folder.glob("recipe-*.json")
    write(store.folder, dict.fromkeys([record.name, "attempt.json", "unfinished.json"], text))
    with pytest.raises(TpuTuiError, match=f"{record.name} is damaged"):
        await redeploy(bench, pair)

    assert (await bench.deploy(pair, second, log=log)).ok
    assert any(f"{record} is damaged" in note for note in notes(log))
    assert last_deploy(settings, pair.ref) == latest_recipe(settings, pair.ref) == second
    assert (await bench.deploy(pair, first)).ok
    assert DeployStore(settings, pair.ref).last("first").recipe == first


async def test_stored_files_of_format_1_still_open(ssh_sim, pair, bench, project):
    settings, home = load_settings(), ssh_sim.worker_home("pod", 0)
    store, pins = DeployStore(settings, pair.ref), Pins(settings, pair)
    shutil.copytree(SAMPLES / "deploy", store.folder)
    assert store.last_failure().set_up == {0, 2}
    assert last_deploy(settings, pair.ref).env == {"STEPS": "100"}
    pins.path(0).parent.mkdir(parents=True)
    shutil.copy(SAMPLES / "pin.json", pins.path(0))
    assert pins.get(0).user == "ada"

    shutil.copytree(SAMPLES / "worker", home / ".tpu-tui")
    write(home, {"project/old.py": "old"})
    run = (await bench.status(pair)).workers[0]
    assert (run.state, run.code) == ("failed", 3)
    assert (await redeploy(bench, pair)).ok
    assert listing(home / "project") == {"train.py": "one"}

    manifest = next((home / ".tpu-tui/files").glob("*.json"))
    manifest.write_text(json.dumps({"format": 2}))
    assert "newer tpu-tui" in (await redeploy(bench, pair)).error.message
    next(store.folder.glob("recipe-*.json")).write_text(json.dumps({"format": 99}))
    with pytest.raises(TpuTuiError, match="newer tpu-tui"):
        last_deploy(settings, pair.ref)
