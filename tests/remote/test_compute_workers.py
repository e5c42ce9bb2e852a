"""Logging in to the VMs of Compute Engine's TPUs."""

import pytest

from tests.remote.support import find, printed, workbench
from tests.support.compute import create, members
from tests.support.helpers import eventually
from tests.support.openssh import make_key
from tests.support.scenes import calls
from tpu_tui.errors import Refused
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.ssh.routes import route_to
from tpu_tui.settings import load_settings


@pytest.fixture(autouse=True)
def unknown_key(ssh_sim, tmp_path, monkeypatch):
    """One that a worker refuses until it has been added."""
    monkeypatch.setenv("TPU_TUI_SSH_KEY", str(make_key(tmp_path / "own")))
    monkeypatch.setenv("TPU_TUI_SSH_USER", "ada")


def keys_on(vm):
    return [item["value"] for item in vm["metadata"]["items"] if item["key"] == "ssh-keys"]


@pytest.mark.parametrize(("size", "count"), [("v6e-4", 1), ("v6e-16", 4)])
async def test_a_deploy_reaches_every_vm_with_a_key_that_opens_no_other(ssh_sim, project, log, size, count):
    create("pod", accelerator_type=size)
    async with workbench() as bench:
        assert (await bench.deploy(find(), Recipe(source=project, run="echo $TPU_WORKER_ID >~/me"))).ok
        await bench.follow(find(), log, forever=False)
    told = [(ssh_sim.worker_home("pod", number) / "me").read_text() for number in range(count)]
    assert told == [f"{number}\n" for number in range(count)]
    assert [len(keys_on(vm)) for vm in members(ssh_sim, "pod")] == [1] * count
    assert (calls(ssh_sim, "set_project_metadata"), "ssh-keys" in ssh_sim.project_metadata) == ([], False)
    assert len(calls(ssh_sim, "instance_attributes")) >= count


async def test_os_login_takes_the_key_in_place_of_metadata(ssh_sim, log, monkeypatch):
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "ada@example.com")
    ssh_sim.compute.add_instance("pod", metadata={"enable-oslogin": "TRUE"})
    async with workbench() as bench:
        assert await bench.run(find(), "echo $USER", log=log) == {0: 0}
    assert (printed(log), calls(ssh_sim, "set_metadata")) == (["ada_example_com"], [])
    assert calls(ssh_sim, "oslogin")[-1].query["regions"] == "us-east1"


async def test_nothing_is_run_on_a_gke_tpu(ssh_sim, log):
    ssh_sim.compute.add_gke("pod", "us-east1-d", "v6e-4", cluster="prod")
    async with workbench() as bench:
        with pytest.raises(Refused, match="GKE"):
            await bench.run(find("*"), "true", log=log)
        assert (await bench.status(find("*"))).workers[0].state == "unknown"
    assert not calls(ssh_sim, "set_metadata")


def test_iap_goes_to_each_vm_by_its_own_name(ssh_sim):
    ssh_sim.compute.add_slice("pod")
    tpu, settings = find(), load_settings(ssh_route="iap")
    tunnels = [route_to(settings, tpu, worker, "").proxy.split()[3] for worker in tpu.workers]
    assert tunnels == [vm["name"] for vm in members(ssh_sim, "pod")]


async def test_a_tpu7x_has_four_chips_though_it_reports_eight_cores(ssh_sim, project):
    create("pod", accelerator_type="tpu7x-8", zone="us-central1-c")
    async with workbench() as bench:
        hold = Recipe(source=project, run="exec 3<~/dev/accel0; touch ~/held; exec sleep 600")
        assert (await bench.deploy(find(), hold)).ok
        await eventually((ssh_sim.worker_home("pod", 0) / "held").exists)
        [worker] = await bench.chips(find())
    assert [(chip.duty > 50, 180 < chip.hbm.total / 2**30 <= 192) for chip in worker.chips] == [
        (True, True)
    ] * 4
