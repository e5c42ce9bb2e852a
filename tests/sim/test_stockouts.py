"""A stockout that lasts until it is ended."""

import pytest

from tests.sim.compute_client import ComputeClient
from tests.support.helpers import run_cli, until

ZONE = "us-central2-b"


def state(sim, name):
    return sim.queued(name)["state"]["state"]


@pytest.mark.slow
def test_creates_fail_and_requests_wait_until_it_ends(sim, api):
    sim.add_node("off", state="STOPPED")
    said = run_cli("sim", "stockout", "usc2b", "--accelerator-type", "v4-8").stderr
    assert f"No capacity for v4-8 in {ZONE}" in said
    api.queue("waits")
    assert "no more capacity" in api.finish(api.create("a"))["error"]["message"]
    assert "error" in api.finish(api.call("POST", "nodes/off:start"))
    assert "error" not in api.finish(api.create("other", acceleratorType="v4-16"))
    assert (sim.node("a"), state(sim, "waits")) == (None, "WAITING_FOR_RESOURCES")
    assert "Every zone has capacity" in run_cli("sim", "stockout", ZONE, "--end").stderr
    until(lambda: state(sim, "waits") == "ACTIVE")


@pytest.mark.parametrize("code", ["ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS", "QUOTA_EXCEEDED"])
def test_in_compute_engine_a_vm_fails_while_a_slice_and_a_flex_start_wait(sim, code):
    client = ComputeClient(sim)
    sim.compute.add_instance("old")
    if code == "QUOTA_EXCEEDED":
        sim.compute.set_quota("v6e", 7, "us-east1")
    else:
        sim.stockout("us-east1-d", "v6e")
    client.create_slice("pod")
    flex = {"provisioningModel": "FLEX_START", "instanceTerminationAction": "DELETE"}
    flex |= {"onHostMaintenance": "TERMINATE", "maxRunDuration": {"seconds": "600"}}
    waiting = client.create("flex", scheduling=flex, params={"requestValidForDuration": {"seconds": "600"}})
    assert client.finish(client.create("vm"))["error"]["errors"][0]["code"] == code
    listed = client.call("GET", "zones/us-east1-d/instanceGroupManagers/pod/listErrors")["items"]
    assert [each["error"]["code"] for each in listed] == [code, "VM_MIN_COUNT_NOT_REACHED"]
    assert (sim.compute.members("pod"), sim.compute.instance("flex")["status"]) == ([], "PENDING")
    sim.compute.set_quota("v6e", 24, "us-east1")
    sim.stockout("us-east1-d", over=True)
    assert "error" not in client.finish(waiting)
    until(lambda: [vm["status"] for vm in sim.compute.members("pod")] == ["RUNNING"] * 4)


@pytest.mark.slow
def test_a_misspelt_zone_or_type_is_refused(sim):
    assert "no zone us-east9-z" in run_cli("sim", "stockout", "us-east9-z", code=1).stderr
    assert "neither a type" in run_cli("sim", "stockout", ZONE, "--accelerator-type", "v6", code=1).stderr
    assert "Name a zone" in run_cli("sim", "stockout", "", code=2).stderr
