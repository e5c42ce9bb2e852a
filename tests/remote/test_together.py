"""Frozen code, and deploys to slices that all start or none."""

import re

import pytest

from tests.remote.support import find, pids_in, redeploy, running, status_when, workbench, write
from tests.support.helpers import eventually, run_cli
from tpu_tui.model import Group, Ref
from tpu_tui.ops.records import history
from tpu_tui.ops.workers.deployer import is_deploying
from tpu_tui.remote.deploys.preview import gcloud_ssh, preview
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.deploys.tree import select
from tpu_tui.settings import load_settings

ZONE = "us-central2-b"
NAMES = ("ms-0", "ms-1")


@pytest.fixture
def homes(ssh_sim):
    for name in NAMES:
        ssh_sim.add_node(name, queuedResource=f"projects/demo-project/locations/{ZONE}/queuedResources/ms")
    return [ssh_sim.worker_home(name, 0) for name in NAMES]


def frozen_group(recipe):
    for name in NAMES:
        store = DeployStore(load_settings(), Ref(ZONE, name))
        own = recipe.override(env={"INDEX": name[-1]})
        store.remember(store.capture(own, select(own, load_settings())))
    return Group(tuple(map(find, NAMES)))


async def test_each_slice_gets_what_was_frozen_and_a_restart_only_starts(homes, bench, project, log):
    run = "echo $INDEX$(cat train.py) >>~/ran; sleep 600"
    group = frozen_group(Recipe(source=project, setup="echo x >>~/set-up", run=run))
    write(project, {"train.py": "edited"})
    assert all(result.started for result in await redeploy(bench, *group.members, log=log))
    await eventually(lambda: [pids_in(home / "ran") for home in homes] == [["0one"], ["1one"]])
    assert len({(await bench.status(tpu)).workers[0].run for tpu in group.members}) == 1
    assert [(event.event, event.name) for event in history.read(load_settings())] == [
        ("deployed", name) for name in NAMES
    ]

    write(homes[1], {"project/train.py": "there"})
    assert all(result.started for result in await redeploy(bench, *group.members, log=log, start_only=True))
    await eventually(lambda: pids_in(homes[1] / "ran") == ["1one", "1there"])
    assert pids_in(homes[1] / "set-up") == ["x"]


async def test_a_slice_that_cannot_start_stops_the_rest(homes, bench, log):
    spoil = "[ $INDEX = 0 ] || mkdir -p ~/.tpu-tui/runs.lock"
    held, failed = await redeploy(bench, *frozen_group(Recipe(setup=spoil, run="sleep 600")).members, log=log)
    assert (held.summary, failed.summary) == ("held back by ms-1", "start failed on worker 0")
    assert not any((held.ok, held.started, held.transient, failed.transient))
    assert (await bench.status(find("ms-0"))).summary == "replaced 1/1"


async def test_a_slice_out_of_reach_is_passing_trouble_and_ends_no_run(ssh_sim, homes, log):
    group = frozen_group(Recipe(run="sleep 600"))
    async with workbench() as bench:
        await redeploy(bench, *group.members, log=log)
    async with workbench(ssh_wait=0, ssh_proxy_command="false") as cut_off:
        results = await redeploy(cut_off, *group.members, log=log)
    assert [(result.ok, result.transient) for result in results] == [(False, True)] * 2
    async with workbench() as bench:
        await status_when(bench, group.members[0], "running 1/1")


def test_deploying_to_a_request_starts_no_slice_if_one_fails(homes, project):
    flags = ["--source", project, "--setup", "test $TPU_NAME = ms-0", "--run", "true"]
    refusal = run_cli("deploy", "ms", *flags, code=1).stderr
    assert "ms-0: No run was started, as the deploy to ms-1 failed." in refusal
    assert not (homes[0] / ".tpu-tui/runs").exists()


async def test_a_deploy_under_way_shows_to_others(ssh_sim, pair, bench):
    assert not is_deploying(load_settings(), [pair])
    async with running(bench.deploy(pair, Recipe(setup="touch ~/began; sleep 600"))):
        await eventually((ssh_sim.worker_home("pod", 0) / "began").exists)
        assert is_deploying(load_settings(), [pair])
    assert not is_deploying(load_settings(), [pair])


def test_a_preview_for_compute_engine_names_each_vm(sim, project):
    sim.compute.add_slice("pod")
    vms = [worker.name for worker in find().workers]
    script = preview(load_settings(), [find()], Recipe(source=project, run="true")).script
    assert len(vms) > 1
    assert re.findall(r"gcloud compute ssh (\S+)", script) == vms * 2
    assert "--worker" not in script
    assert gcloud_ssh(load_settings(), find(), "true", "1").startswith(f"gcloud compute ssh {vms[1]} ")
