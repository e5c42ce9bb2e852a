import pytest
import requests

from tests.support.helpers import until


def names(page):
    return [node["name"].rpartition("/")[2] for node in page["nodes"]]


def queued_state(sim, name="q"):
    return sim.queued(name)["state"]["state"]


def test_a_delete_between_pages_skips_nothing_and_unreachable_zones_are_named(sim, api):
    for name in "abc":
        sim.add_node(name)
    sim.add_node("hidden", zone="us-east1-d")
    sim.unreachable.add("us-east1-d")
    first = api.call("GET", "nodes", zone="-", pageSize=2)
    sim.remove_node("a")
    second = api.call("GET", "nodes", zone="-", pageToken=first["nextPageToken"])
    assert (names(first), names(second), second["unreachable"]) == (["a", "b"], ["c"], ["us-east1-d"])
    assert api.call("GET", "nodes", zone="us-east1-d")["error"]["code"] == 503
    sim.wildcard = False
    assert api.call("GET", "nodes", zone="-")["error"]["code"] == 400
    api.token = "other"
    assert api.call("GET", "nodes")["error"]["code"] == 401


def test_each_view_shows_its_own_fields_and_enum_form(sim, api):
    sim.add_node("a", state=99, health="TIMEOUT", novel=False, bootDiskConfig={"diskSizeGb": "200"})
    node = api.call("GET", "nodes/a", **{"$alt": "json;enum-encoding=int"})
    assert (node["state"], node["health"], node["novel"], node["bootDiskConfig"]) == (99, 3, False, {})
    alpha = api.call("GET", "nodes/a", version="v2alpha1")
    assert (alpha["health"], alpha["bootDiskConfig"]) == ("TIMEOUT", {"diskSizeGb": "200"})
    sim.update_node("a", health=None)
    assert "health" not in api.call("GET", "nodes/a", version="v2alpha1")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"colour": "red"}, "Unknown name"),
        ({"bootDiskConfig": {"diskSizeGb": 200}}, "Unknown name"),
        ({"state": "READY"}, "output only"),
        ({"labels": {"k": 1}}, "Invalid value"),
        ({"acceleratorType": "v6e-8"}, "not available"),
        ({"runtimeVersion": "nope"}, "not available"),
        ({"acceleratorConfig": {"type": "V4", "topology": "2x2x1"}}, "Exactly one"),
        ({"cidrBlock": "10.0.0.0/20"}, "/29"),
        ({"networkConfig": {}, "networkConfigs": [{}]}, "Only one"),
        ({"schedulingConfig": {"spot": True, "reserved": True}}, "Only one"),
    ],
)
def test_a_bad_create_is_refused(sim, api, fields, words):
    assert words in api.create("a", **fields)["error"]["message"]
    assert sim.nodes() == sim.events == []


def test_a_created_node_gains_the_servers_fields_and_keeps_its_topology(sim, api):
    with sim.hold("create"):
        operation = api.create("a", acceleratorType=None, acceleratorConfig={"type": 7, "topology": "2x2x8"})
        assert "done" not in operation
        assert api.create("a")["error"]["status"] == "ALREADY_EXISTS"
        assert api.call("PATCH", "nodes/a", {}, updateMask="labels")["error"]["status"] == "ABORTED"
    node = api.finish(operation)["response"]
    assert (node["acceleratorType"], node["acceleratorConfig"]["topology"]) == ("v4-64", "2x2x8")
    assert node["networkConfig"]["network"] == "projects/demo-project/global/networks/default"
    assert [endpoint["accessConfig"] for endpoint in node["networkEndpoints"]] == [{}] * 8
    assert "pod nodes" in api.call("POST", "nodes/a:stop", {})["error"]["message"]
    change = {"networkConfig": {"enableExternalIps": True}, "description": "not in the mask"}
    api.finish(api.call("PATCH", "nodes/a", change, updateMask="network_config.enable_external_ips"))
    assert sim.node("a")["networkEndpoints"][0]["accessConfig"] and "description" not in sim.node("a")


@pytest.mark.parametrize(
    ("fault", "code", "left"),
    [("stockout", 8, None), ("quota_zero", 8, None), ("preempted_during_create", 3, "PREEMPTED")],
)
def test_a_fault_in_the_operation_strikes_once(sim, api, fault, code, left):
    sim.fail(fault, in_operation=True)
    assert api.finish(api.create("a"))["error"]["code"] == code
    assert (sim.node("a") or {}).get("state") == left
    assert api.finish(api.create("b"))["response"]["state"] == "READY"


@pytest.mark.parametrize(("fault", "created"), [("lost_reply", True), ("lost_request", False)])
def test_a_lost_call_closes_the_connection(sim, api, fault, created):
    seen = []
    sim.on_request = lambda request, phase: seen.append((phase, sim.node("a") is not None))
    sim.fail(fault, "create", name="a")
    with pytest.raises(requests.ConnectionError):
        api.create("a")
    assert seen == [("before", False), ("after", created)]


def test_a_queued_resource_is_deleted_only_in_the_states_that_allow_it(sim, api):
    with sim.hold("create"):
        api.queue("q", {"multisliceParams": {"nodeCount": 2}})
        until(lambda: queued_state(sim) == "PROVISIONING")
        assert api.finish(api.call("DELETE", "queuedResources/q", force="true"))["error"]["code"] == 9
    until(lambda: queued_state(sim) == "ACTIVE")
    assert sim.node("q-0")["queuedResource"].split("/")[1].isdigit()
    assert api.finish(api.call("DELETE", "queuedResources/q"))["error"]["code"] == 9
    assert "error" not in api.finish(api.call("DELETE", "nodes/q-0"))
    until(lambda: sim.queued("q")["state"] == {"state": "SUSPENDED", "stateInitiator": "USER"})
    assert sim.nodes() == []
    api.finish(api.call("DELETE", "queuedResources/q"))
    assert sim.queued("q") is None


def test_a_queued_resource_expires_fails_or_is_preempted(sim, api):
    with sim.hold("queue"):
        api.queue("late", queueingPolicy={"validUntilDuration": "0.05s"})
        until(lambda: queued_state(sim, "late") == "FAILED")
    sim.fail("stockout")
    api.queue("unlucky")
    until(lambda: queued_state(sim, "unlucky") == "FAILED")
    assert sim.queued("unlucky")["state"]["failedData"]["error"]["code"] == 8
    sim.add_queued("q", spot=True)
    with sim.hold("delete"):
        sim.preempt("q")
        assert (queued_state(sim), sim.node("q")["state"]) == ("SUSPENDING", "DELETING")
    until(lambda: sim.queued("q")["state"] == {"state": "SUSPENDED", "stateInitiator": "SERVICE"})
    assert sim.nodes() == []
