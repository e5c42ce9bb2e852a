import http.client
import json

import pytest
import requests

from tests.support.helpers import until
from tpu_tui.sim import Simulator

NODES = "v2/projects/demo-project/locations/us-central2-b/nodes"


def connect(sim, method="GET", path=NODES, timeout=30):
    connection = http.client.HTTPConnection(sim.url.split("/")[2], timeout=timeout)
    headers = {"Authorization": f"Bearer {sim.env['CLOUDSDK_AUTH_ACCESS_TOKEN']}"}
    connection.request(method, f"/{path}", headers=headers)
    return connection


def stale(api, path, verb="get"):
    api.sim.fail("stale", verb)
    return api.call("GET", path)


def test_a_stale_read_shows_the_time_before_the_latest_change(sim, api):
    first = api.finish(api.create("a"))["response"]
    assert stale(api, "nodes/a")["error"]["code"] == 404
    assert stale(api, "nodes", "list") == {}
    sim.preempt("a")
    assert stale(api, "nodes/a")["state"] == "READY"
    deleted = api.finish(api.call("DELETE", "nodes/a"))
    assert stale(api, "nodes/a")["state"] == "PREEMPTED"
    assert "done" not in stale(api, f"operations/{deleted['name'].rpartition('/')[2]}", "operation")
    second = api.finish(api.create("a"))["response"]
    assert [node["id"] for node in stale(api, "nodes", "list")["nodes"]] == [first["id"]]
    assert api.call("GET", "nodes/a")["id"] == second["id"] != first["id"]


def test_a_stale_read_of_a_deleted_request_still_finds_it(sim, api):
    sim.add_queued("q", state="WAITING_FOR_RESOURCES")
    api.finish(api.call("DELETE", "queuedResources/q"))
    assert stale(api, "queuedResources/q", "get_queued")["state"]["state"] == "WAITING_FOR_RESOURCES"
    assert stale(api, "nodes", "list") == {}


@pytest.mark.parametrize(
    ("fault", "status", "begins", "deleted"),
    [
        ("missing", 404, b'{"error"', False),
        ("foreign", 200, b"<!DOCTYPE html>", False),
        ("misshapen", 200, b"[]", True),
        ("stale", 200, b'{"name"', True),
        ("other_resource", 200, b'{"name"', True),
    ],
)
def test_a_hook_can_order_an_odd_reply_to_any_call(sim, fault, status, begins, deleted):
    sim.add_node("a")
    sim.on_request = lambda request, phase: phase == "before" and sim.fail(fault, request.verb)
    reply = connect(sim, "DELETE", f"{NODES}/a").getresponse()
    assert reply.status == status and reply.read().startswith(begins)
    assert bool(sim.events) == deleted


def test_misshapen_replies_differ(sim, api):
    sim.fail("misshapen", times=None)
    assert len({json.dumps(api.call("GET", "nodes")) for _ in range(6)}) == 6


def test_a_get_is_answered_with_another_resource(sim, api):
    sim.add_node("a")
    sim.fail("other_resource", times=None)
    assert api.call("GET", "nodes/a")["name"].endswith("/nodes/someone-elses")
    other = sim.add_node("b")
    assert api.call("GET", "nodes/a")["id"] == other["id"]


@pytest.mark.parametrize("verb", ["create", "operation"])
def test_a_stuck_operation_never_ends_though_its_change_does(sim, api, verb):
    sim.fail("stuck", verb)
    path = "operations/" + api.create("a")["name"].rpartition("/")[2]
    until(lambda: sim.node("a")["state"] == "READY")
    assert [api.call("GET", path).get("done") for _ in range(2)] == [None, None]


def test_a_hang_lasts_until_the_client_gives_up_or_the_simulator_stops(tmp_path):
    with Simulator(tmp_path / "own") as sim:
        sim.fail("hang", times=None)
        with pytest.raises(TimeoutError):
            connect(sim, timeout=0.1).getresponse()
        patient = connect(sim)
        until(lambda: len(sim.requests) == 2)
    with pytest.raises(ConnectionError):
        patient.getresponse()


@pytest.mark.parametrize(("fault", "ends"), [("trickle", b"\r\n\r\n{"), ("trickle_headers", b"H")])
def test_a_trickle_pauses_after_its_first_byte(sim, fault, ends):
    sim.add_node("a")
    sim.fail(fault)
    connection, received = connect(sim), b""
    while not received.endswith(ends):
        received += connection.sock.recv(1)
    assert len(connection.sock.recv(4096)) < 20


def test_a_stranger_uses_up_no_fault(sim, api):
    sim.fail("foreign")
    assert requests.get(sim.url + NODES, timeout=30).status_code == 401
    assert connect(sim).getresponse().read().startswith(b"<!DOCTYPE")
