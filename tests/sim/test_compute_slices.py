import pytest

from tests.sim.compute_client import REGION, ZONE, names, reason
from tests.support.helpers import until

S = f"{ZONE}/instanceGroupManagers/s"


def state(sim):
    return sim.compute.group("s")["status"]["appliedAcceleratorTopologies"][0]["state"]


def statuses(sim):
    return [member["status"] for member in sim.compute.members("s")]


def test_without_capacity_the_create_succeeds_and_the_slice_waits(sim, gce):
    sim.fail("stockout", "create_group")
    assert "error" not in gce.finish(gce.create_slice("s"))
    status = gce.call("GET", S)["status"]
    assert status["appliedAcceleratorTopologies"] == [{"state": "ACTIVATING"}]
    assert (status["currentInstanceStatuses"], sim.compute.instances()) == ({"pending": 4}, [])
    summary, error = status["bulkInstanceOperation"]["lastProgressCheck"]["error"]["errors"]
    assert summary["code"] == "VM_MIN_COUNT_NOT_REACHED"
    assert error["code"] == "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"
    members = gce.call("POST", f"{S}/listManagedInstances")["managedInstances"]
    assert [member["lastAttempt"]["errors"]["errors"] for member in members] == [[summary, error]] * 4
    sim.compute.grant("s")
    until(lambda: state(sim) == "ACTIVE")
    assert sorted(names(sim.compute.instances())) == names(members)


def test_a_lack_of_quota_shows_in_the_groups_errors_or_in_its_operation(sim, gce):
    sim.fail("quota", "create_group")
    assert "error" not in gce.finish(gce.create_slice("s"))
    assert gce.call("GET", f"{S}/listErrors")["items"][0]["error"]["code"] == "QUOTA_EXCEEDED"
    sim.fail("quota_exhausted", "create_group")
    assert gce.finish(gce.create_slice("s2"))["error"]["errors"][0]["code"] == "QUOTA_EXCEEDED"
    assert names(sim.compute.groups()) == ["s"]


@pytest.mark.parametrize(
    "fields",
    [
        {"targetSize": 2},
        {"targetSizePolicy": {}},
        {"instanceLifecyclePolicy": {}},
        {"resourcePolicies": {"workloadPolicy": "w"}},
        {"status": {}},
    ],
)
def test_a_group_that_cannot_be_a_slice_is_refused(sim, gce, fields):
    assert reason(gce.create_slice("s", **fields)) == (400, "invalid")
    assert sim.compute.groups() == []


def test_a_preempted_slice_stays_failed_until_it_is_emptied_and_filled(sim, gce):
    sim.compute.add_slice("s", model="SPOT")
    sim.preempt(sim.compute.members("s")[2]["name"])
    assert (state(sim), statuses(sim)) == ("FAILED", ["TERMINATED"] * 4)
    assert reason(gce.call("POST", f"{S}/resize", size=3)) == (400, "invalid")
    with sim.hold("delete"):
        gce.finish(gce.call("POST", f"{S}/resize", size=0))
        assert reason(gce.call("POST", f"{S}/resize", size=4)) == (400, "resourceNotReady")
    until(lambda: state(sim) == "INCOMPLETE")
    gce.finish(gce.call("POST", f"{S}/resize", size=4))
    until(lambda: statuses(sim) == ["RUNNING"] * 4)
    assert len(sim.compute.disks()) == 4


def test_losing_one_vm_fails_a_slice_but_independent_hosts_heal(sim, gce):
    sim.compute.add_slice("s")
    gce.finish(gce.call("DELETE", f"{ZONE}/instances/{sim.compute.members('s')[0]['name']}"))
    assert (state(sim), statuses(sim)) == ("FAILED", ["RUNNING"] * 3)
    sim.compute.add_hosts("hosts", model="SPOT")
    lost = sim.compute.members("hosts")[0]
    sim.preempt(lost["name"])
    until(lambda: sim.compute.instance(lost["name"])["status"] == "RUNNING")
    assert sim.compute.instance(lost["name"])["id"] != lost["id"]


@pytest.mark.parametrize("state", ["ACTIVE", "ACTIVATING"])
def test_the_template_and_policy_can_go_only_after_the_group(sim, gce, state):
    sim.compute.waiting_members_exist = True
    sim.compute.add_slice("s", regional=True, state=state)
    assert len(sim.compute.instances()) == 4
    listed = gce.call("GET", "aggregated/instanceGroupManagers")["items"][REGION]["instanceGroupManagers"]
    assert listed[0]["selfLink"].startswith("https://www.googleapis.com/") and "zone" not in listed[0]
    parts = ("global/instanceTemplates/s-template", f"{REGION}/resourcePolicies/s-policy")
    for part in parts:
        assert reason(gce.call("DELETE", part)) == (400, "resourceInUseByAnotherResource")
    for path in (f"{REGION}/instanceGroupManagers/s", *parts):
        gce.finish(gce.call("DELETE", path))
    assert sim.compute.resources == {}


def test_a_reboot_keeps_the_vms(sim):
    sim.compute.add_slice("s", "us-central1-c", "tpu7x-16")
    ids = [member["id"] for member in sim.compute.members("s")]
    with sim.hold("reboot"):
        sim.reboot("s")
        assert (state(sim), statuses(sim)) == ("REACTIVATING", ["REPAIRING"] * 2)
    until(lambda: state(sim) == "ACTIVE")
    assert [member["id"] for member in sim.compute.members("s")] == ids
