import uuid
from datetime import UTC, datetime, timedelta

import asyncssh
import pytest
import requests

from tests.sim.compute_client import BOOT, ZONE, ComputeClient, names, reason
from tests.support.helpers import until
from tpu_tui.sim import Simulator, control

A = f"{ZONE}/instances/a"
FLEX = {
    "onHostMaintenance": "TERMINATE",
    "provisioningModel": "FLEX_START",
    "instanceTerminationAction": "DELETE",
    "maxRunDuration": {"seconds": 3600},
}


def test_a_masked_list_pages_and_a_mask_without_the_token_hides_the_rest(sim, gce):
    sim.compute.page_size = 1
    sim.compute.add_instance("a")
    sim.compute.add_vm("b", "us-west4-a")
    mask = "items/*/warning/code,items/*/instances(name,scheduling/preemptible)"
    first = gce.call("GET", "aggregated/instances", fields=f"nextPageToken,{mask}")
    assert first["items"][ZONE] == {"instances": [{"name": "a", "scheduling": {"preemptible": False}}]}
    assert first["items"]["zones/us-west4-a"] == {"warning": {"code": "NO_RESULTS_ON_PAGE"}}
    second = gce.call("GET", "aggregated/instances", pageToken=first["nextPageToken"])
    assert names(second["items"]["zones/us-west4-a"]["instances"]) == ["b"] and "nextPageToken" not in second
    assert set(gce.call("GET", "aggregated/instances", fields=mask)) == {"items"}
    assert reason(gce.call("GET", "aggregated/instances", fields="items(name")) == (400, "invalidParameter")


def test_one_bad_zone_fails_a_list_unless_partial_results_are_on(sim, gce):
    sim.compute.add_instance("a")
    sim.unreachable.add("us-east1-d")
    dated = {"X-Goog-Api-Version": "2026-09-01"}
    assert reason(gce.call("GET", "aggregated/instances"))[0] == 503
    assert (
        reason(gce.call("GET", "aggregated/instances", headers=dated, returnPartialSuccess="true"))[0] == 400
    )
    for asked in ({"headers": dated}, {"returnPartialSuccess": "true"}):
        reply = gce.call("GET", "aggregated/instances", **asked)
        assert (reply["items"][ZONE]["warning"]["code"], reply["unreachables"]) == ("UNREACHABLE", [ZONE])


def test_faults_strike_one_api_only(sim, gce, api):
    sim.fail("outage")
    assert "error" not in gce.call("GET", f"{ZONE}/instances")
    assert api.call("GET", "nodes")["error"]["status"] == "UNAVAILABLE"
    sim.fail("rate_limit", "compute")
    assert api.call("GET", "nodes") == {}
    refusal = gce.call("GET", f"{ZONE}/instances")
    assert reason(refusal) == (403, "rateLimitExceeded") and "status" not in refusal["error"]
    assert reason(gce.call("GET", "global/nothing")) == (404, "notFound")


def test_a_request_id_makes_a_repeat_harmless_and_replays_a_failure(sim, gce):
    once, other = ({"requestId": str(uuid.uuid4())} for _ in range(2))
    sim.fail("lost_reply", "create_instance")
    with pytest.raises(requests.ConnectionError):
        gce.create("a", once)
    assert gce.finish(gce.create("a", once))["clientOperationId"] == once["requestId"]
    assert reason(gce.create("a")) == (409, "alreadyExists") and len(sim.events) == 1
    sim.fail("quota", "create_instance")
    for _ in range(2):
        assert gce.finish(gce.create("b", other))["error"]["errors"][0]["code"] == "QUOTA_EXCEEDED"
    assert names(sim.compute.instances()) == names(sim.compute.disks()) == ["a"]


@pytest.mark.parametrize(
    "fields",
    [
        {"id": "1"},
        {"status": "RUNNING"},
        {"labelFingerprint": "x"},
        {"metadata": {"fingerprint": "x"}},
        {"labels": {"owner": "Bob@x.com"}},
        {"disks": [BOOT | {"index": 0}]},
        {"disks": "none"},
        {"networkInterfaces": [{"accessConfigs": [{"natIP": "127.0.0.1"}]}]},
        {"scheduling": {}},
        {"scheduling": FLEX | {"maxRunDuration": {"seconds": 8 * 86400}}},
        {"machineType": "ct6e-standard-4t"},
        {"machineType": f"{ZONE}/machineTypes/ct6e-standard-8t"},
        {"machineType": f"{ZONE}/machineTypes/tpu7x-standard-4t"},
        {"disks": [BOOT, {"initializeParams": {"diskType": f"{ZONE}/diskTypes/pd-balanced"}}]},
    ],
)
def test_a_bad_body_is_refused_and_leaves_nothing(sim, gce, fields):
    assert reason(gce.create("a", **fields)) == (400, "invalid")
    assert sim.compute.instances() == sim.compute.disks() == []


def test_a_static_address_may_be_asked_for_and_outlasts_a_halt(sim, gce):
    address = sim.compute.add_address("fixed")["address"]
    assert gce.call("GET", "regions/us-east1/addresses")["items"][0]["address"] == address
    gce.finish(gce.create("a", networkInterfaces=[{"accessConfigs": [{"natIP": address}]}]))
    sim.compute.halt("a")
    assert gce.call("GET", A)["networkInterfaces"][0]["accessConfigs"][0]["natIP"] == address


def test_disks_go_with_the_instance_only_with_auto_delete(sim, gce):
    data = {"source": sim.compute.add_disk("data")["selfLink"], "autoDelete": True}
    gce.finish(gce.create("a", disks=[BOOT | {"autoDelete": False}, data]))
    assert reason(gce.create("b", disks=[BOOT, data])) == (400, "resourceInUseByAnotherResource")
    assert gce.call("GET", f"{ZONE}/disks/a")["sourceImage"].endswith("-v20261001")
    gce.finish(gce.call("DELETE", A))
    assert names(sim.compute.disks()) == ["a"]
    assert reason(gce.create("a")) == (409, "alreadyExists")


def test_protection_and_fingerprints_are_enforced_and_a_tpu_cannot_stop(sim, gce):
    read = sim.compute.add_instance("a", deletionProtection=True)
    assert reason(gce.call("DELETE", A))[0] == reason(gce.call("POST", f"{A}/stop"))[0] == 400
    labels = {"labels": {"k": "v"}, "labelFingerprint": read["labelFingerprint"]}
    metadata = read["metadata"] | {"items": [{"key": "k", "value": "v"}]}
    for method, body in (("setLabels", labels), ("setMetadata", metadata)):
        gce.finish(gce.call("POST", f"{A}/{method}", body))
        assert reason(gce.call("POST", f"{A}/{method}", body)) == (412, "conditionNotMet")
    now = gce.call("GET", A)
    assert (now["labels"], now["metadata"]["items"]) == ({"k": "v"}, metadata["items"])


def test_only_an_operation_tells_a_preemption_from_a_halt(sim, gce):
    stays = sim.compute.add_instance("stays", model="SPOT")
    goes = sim.compute.add_instance("goes", model="SPOT", scheduling={"instanceTerminationAction": "DELETE"})
    sim.compute.add_instance("halted", model="SPOT")
    assert control.send(sim.env, "preempt", "stays") == "us-east1-d/stays"
    sim.preempt("goes")
    sim.compute.halt("halted")
    assert {each["name"]: each["status"] for each in sim.compute.instances()} == {
        "stays": "TERMINATED",
        "halted": "TERMINATED",
    }
    preempted = 'operationType eq "compute.instances.preempted"'
    found = gce.call("GET", f"{ZONE}/operations", filter=preempted)["items"]
    assert {each["targetId"] for each in found} == {stays["id"], goes["id"]}
    both = f'({preempted}) (targetId eq "{goes["id"]}")'
    assert len(gce.call("GET", f"{ZONE}/operations", filter=both)["items"]) == 1


def test_a_flex_start_waits_runs_for_its_time_and_vanishes(sim, gce):
    sim.fail("stockout", "create_instance")
    operation = gce.create("a", scheduling=FLEX, params={"requestValidForDuration": {"seconds": 7200}})
    assert gce.call("GET", A)["status"] == "PENDING"
    sim.compute.grant("a")
    assert "error" not in gce.finish(operation)
    read = gce.call("GET", A)
    ends = datetime.fromisoformat(read["resourceStatus"]["scheduling"]["terminationTimestamp"])
    assert timedelta(minutes=55) < ends - datetime.now(UTC) <= timedelta(hours=1) and "params" not in read
    sim.end_flex_start("a")
    assert sim.compute.instances() == sim.compute.disks() == []


def test_stale_reads_lag_by_one_change_and_a_stuck_operation_never_ends(sim, gce):
    sim.fail("stuck", "create_instance")
    operation = gce.create("a")
    until(lambda: sim.compute.instance("a")["status"] == "RUNNING")
    assert gce.call("GET", f"{ZONE}/operations/{operation['name']}")["status"] == "RUNNING"
    assert reason(gce.call("GET", f"global/operations/{operation['name']}")) == (404, "notFound")
    sim.fail("stale", "get_instance", times=2)
    assert reason(gce.call("GET", A)) == (404, "notFound")
    gce.finish(gce.call("DELETE", A))
    assert gce.call("GET", A)["status"] == "RUNNING"
    assert reason(gce.call("GET", A)) == (404, "notFound")


async def test_an_instance_admits_the_keys_in_its_metadata(tmp_path):
    key = asyncssh.generate_private_key("ssh-ed25519")
    line = f"me:{key.export_public_key().decode().strip()}"
    with Simulator(tmp_path / "sim", ssh=True) as sim:
        gce = ComputeClient(sim)
        sim.project_metadata["ssh-keys"] = line
        sim.compute.add_instance("a", metadata={"block-project-ssh-keys": "TRUE"})
        metadata = gce.call("GET", A)["metadata"]
        (port,) = (int(item["value"]) for item in metadata["items"] if item["key"] == "ssh-port")
        options = {"username": "me", "client_keys": [key], "known_hosts": None, "config": None}
        with pytest.raises(asyncssh.PermissionDenied):
            await asyncssh.connect("127.0.0.1", port, **options)
        assert "error" in gce.call("GET", f"{A}/getGuestAttributes", queryPath="hostkeys/")
        metadata["items"] += [
            {"key": "ssh-keys", "value": line},
            {"key": "enable-guest-attributes", "value": "TRUE"},
        ]
        gce.call("POST", f"{A}/setMetadata", metadata)
        (published,) = gce.call("GET", f"{A}/getGuestAttributes", queryPath="hostkeys/")["queryValue"][
            "items"
        ]
        async with asyncssh.connect("127.0.0.1", port, **options) as ssh:
            assert published["value"] in ssh.get_server_host_key().export_public_key().decode()
            assert (await ssh.run("pwd")).stdout.strip() == str(sim.worker_home("a", 0))
