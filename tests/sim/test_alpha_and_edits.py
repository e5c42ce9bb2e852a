from datetime import UTC, datetime, timedelta

import pytest

from tests.support.helpers import until

ZONE = "us-east1-d"
FLEX = {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "14400s"}}
DISKS = "projects/demo-project/zones/us-central2-b/disks"


def queue(api, version="v2alpha1", naming=None, **fields):
    node = {"acceleratorType": "v6e-4", "runtimeVersion": "v2-alpha-tpuv6e"}
    spec = {"parent": f"projects/demo-project/locations/{ZONE}", "node": node} | (naming or {"nodeId": "n"})
    body = {"tpu": {"nodeSpec": [spec]}} | fields
    return api.call("POST", "queuedResources", body, ZONE, version, queuedResourceId="q")


def test_a_flex_start_shows_only_through_alpha_and_ends_suspended(sim, api):
    assert "Unknown name" in queue(api, "v2", **FLEX)["error"]["message"]
    operation = "operations/" + queue(api, **FLEX)["name"].rpartition("/")[2]
    done = until(lambda: api.call("GET", operation, zone=ZONE, version="v2alpha1").get("response"))
    assert done["runDuration"] == FLEX["runDuration"] and ".v2alpha1." in done["@type"]
    until(lambda: sim.queued("q")["state"]["state"] == "ACTIVE")
    assert api.call("GET", "nodes/n", zone=ZONE)["schedulingConfig"] == {}
    ends = api.call("GET", "nodes/n", zone=ZONE, version="v2alpha1")["schedulingConfig"][
        "terminationTimestamp"
    ]
    assert timedelta(hours=3.9) < datetime.fromisoformat(ends) - datetime.now(UTC) <= timedelta(hours=4)
    sim.end_flex_start("n")
    until(lambda: sim.queued("q")["state"]["state"] == "SUSPENDED")
    assert sim.nodes() == []


@pytest.mark.parametrize(
    "fields",
    [
        FLEX | {"runDuration": {"maxRunDuration": "604801s"}},
        FLEX | {"runDuration": {"maxRunDuration": "4h"}},
        FLEX | {"spot": {}},
        {"runDuration": FLEX["runDuration"]},
        {"spot": {}, "provisioningModel": "STANDARD"},
        {"naming": {"multisliceParams": {"nodeCount": 2}}},
    ],
)
def test_alpha_refuses(api, fields):
    assert queue(api, **fields)["error"]["status"] == "INVALID_ARGUMENT"


def test_alpha_takes_slices_a_named_reservation_and_a_boot_disk_size(sim, api):
    queue(api, naming={"multiNodeParams": {"nodeCount": 2}}, reservationName="r")
    assert until(lambda: sim.node("q-1"))["schedulingConfig"] == {"reserved": True, "reservationName": "r"}
    body = api.node(bootDiskConfig={"diskSizeGb": 200})
    assert api.call("POST", "nodes", body, nodeId="a")["error"]["code"] == 400
    api.finish(api.call("POST", "nodes", body, version="v2alpha1", nodeId="a"))
    assert api.call("GET", "nodes/a", version="v2alpha1")["bootDiskConfig"] == {"diskSizeGb": "200"}


def read_only(*sources):
    return {"dataDisks": [{"sourceDisk": source, "mode": "READ_ONLY"} for source in sources]}


@pytest.mark.parametrize(
    "body",
    [
        {"labels": {"owner": "Bob@x.com"}},
        {"labels": {"1st": "a"}},
        {"labels": {"k": "v" * 64}},
        {"labels": {f"k{number}": "" for number in range(65)}},
        read_only("d"),
        read_only(f"{DISKS}/d", f"{DISKS}/d"),
        read_only("projects/demo-project/zones/us-east1-d/disks/d"),
        read_only(f"{DISKS}/hyper"),
        {"dataDisks": [{"sourceDisk": f"{DISKS}/d", "mode": "READ_WRITE"}]},
    ],
)
def test_a_bad_edit_of_a_pod_is_refused(sim, api, body):
    sim.add_node("pod", type="v4-32")
    sim.compute.add_disk("hyper", "us-central2-b", "hyperdisk-ml")
    assert api.call("PATCH", "nodes/pod", body, updateMask=next(iter(body)))["error"]["code"] == 400


def test_an_edit_waits_its_turn_and_can_empty_a_field(sim, api):
    sim.add_node("pod", type="v4-32", labels={"k": "v"})
    with sim.hold("patch"):
        first = api.call("PATCH", "nodes/pod", read_only(f"{DISKS}/d"), updateMask="data_disks")
        assert api.call("PATCH", "nodes/pod", {"labels": {}}, updateMask="labels")["error"]["code"] == 409
    assert len(api.finish(first)["response"]["dataDisks"]) == 1
    api.finish(api.call("PATCH", "nodes/pod", {"labels": {}}, updateMask="labels,data_disks"))
    assert not {"labels", "dataDisks"} & set(sim.node("pod"))
