"""A reply of the wrong shape, or one that never ends, is an outage and never an answer."""

import copy
import subprocess
import sys
import time

import pytest

from tests.core.loopback_servers import answering
from tests.support.scenes import EVERY_SETTING, ZONE, calls, session
from tpu_tui.cloud.changes import Change
from tpu_tui.cloud.shapes import WrongShape
from tpu_tui.cloud.tpu_api import replies
from tpu_tui.cloud.tpu_api.source import SshAccess
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Ref, Tpu, Worker

HERE = f"projects/p/locations/{ZONE}"
REF = Ref(ZONE, "a")
KEY = "ssh-ed25519 AAAA"
CALLS = {
    "node": lambda cloud: cloud.node(REF),
    "queued": lambda cloud: cloud.read("queued_resource", REF),
    "alpha": lambda cloud: cloud.alpha_view("node", REF),
    "send": lambda cloud: cloud.send(Change(verb="delete", kind="node", ref=REF)),
    "operation": lambda cloud: cloud.poll(f"{HERE}/operations/1", creating=False),
    "nodes": lambda cloud: cloud.listing("node", ZONE),
    "requests": lambda cloud: cloud.listing("queued_resource", "-"),
    "zones": lambda cloud: cloud.zones(),
    "types": lambda cloud: cloud.accelerator_types(ZONE),
    "versions": lambda cloud: cloud.runtime_versions(ZONE),
    "identities": lambda cloud: cloud.identities(Tpu("p", *REF, workers=(Worker(0),))),
}
LISTS = ("nodes", "queuedResources", "locations", "acceleratorTypes", "runtimeVersions", "guestAttributes")


@pytest.fixture
def canned(monkeypatch):
    """A Cloud whose every request gets `cloud.answer(request)`."""
    with answering(lambda request: cloud.answer(request)) as port:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", f"http://127.0.0.1:{port}/")
        monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", "p")
        cloud = session().cloud
        yield cloud


def failure_of(call, *args):
    try:
        return call(*args)
    except CloudError as error:
        return error.kind


@pytest.mark.parametrize(
    "reply",
    [
        *[(200, body) for body in ("<html>", "", "[]", "null", '"nodes"', {"status": "ok"}, '{"nodes": [')],
        (200, {"error": {"code": 500, "message": "in a 200"}}),
        (200, {"name": 7} | dict.fromkeys(LISTS, "x")),
        (200, {"name": ""} | {key: [7] for key in LISTS}),
        (200, {key: {} for key in LISTS}),
        pytest.param((200, "[" * 100_000), id="deep"),
        (302, {}),
        (404, "<html>"),
        (404, {"error": {"message": "no route"}}),
        (404, {"error": {"code": 404, "message": "no route"}}),
        (403, {"error": "blocked"}),
        (403, []),
    ],
)
def test_a_wrong_shape_is_an_outage_on_every_call(canned, reply):
    canned.answer = lambda _: reply
    assert {name: failure_of(call, canned) for name, call in CALLS.items()} == dict.fromkeys(CALLS, "outage")


@pytest.mark.parametrize(
    ("call", "body"),
    [
        *[(call, {}) for call in ("node", "queued", "alpha", "send", "operation")],
        ("node", {"name": f"{HERE}/nodes/b"}),
        ("node", {"name": f"{HERE}/queuedResources/a"}),
        ("node", {"name": "projects/p/locations/us-east1-d/nodes/a"}),
        ("node", {"name": f"projects/other/locations/{ZONE}/nodes/a"}),
        ("node", {"name": f"{HERE}/nodes/a", "metadata": {"k": 1}}),
        ("queued", {"name": f"{HERE}/queuedResources/a", "state": "ACTIVE"}),
        ("send", {"done": True}),
        ("send", {"name": f"{HERE}/nodes/a"}),
        ("send", {"name": f"{HERE}/operations/1", "metadata": {"target": f"{HERE}/nodes/b"}}),
        ("operation", {"name": f"{HERE}/operations/2", "done": True}),
        ("operation", {"name": f"{HERE}/operations/1", "done": "false"}),
        ("operation", {"name": f"{HERE}/operations/1", "done": True, "error": {}}),
        ("nodes", {"nodes": [{}]}),
        ("nodes", {"nodes": [{"name": "projects/p/locations/us-east1-d/nodes/a"}]}),
        ("nodes", {"queuedResources": [{"name": f"{HERE}/queuedResources/a"}]}),
        ("types", {"acceleratorTypes": [{}]}),
        *[(call, {"nextPageToken": "again"}) for call in ("nodes", "requests", "zones", "types")],
    ],
)
def test_an_answer_to_another_question_is_an_outage(canned, call, body):
    canned.answer = lambda _: (200, body)
    assert failure_of(CALLS[call], canned) is Failure.OUTAGE


def test_ever_new_page_tokens_end_too(canned):
    canned.answer = lambda _: (200, {"nextPageToken": str(time.monotonic_ns())})
    assert failure_of(canned.zones) is Failure.OUTAGE


def test_what_google_really_sends_is_an_answer(canned):
    canned.answer = lambda _: (200, {})
    assert canned.listing("node", "-") == ([], [])
    canned.answer = lambda _: (
        200,
        {"name": f"projects/123/locations/{ZONE}/nodes/a", "state": "NEW", "x": 1},
    )
    assert canned.node(REF).tpu.state == "NEW"
    canned.answer = lambda _: (
        404,
        {"error": {"code": 404, "status": "NOT_FOUND", "message": "was not found"}},
    )
    assert canned.node(REF) is None


def test_a_repeated_listing_never_stands_in_for_another_reply(canned):
    def listed(status, state, zone=ZONE):
        body = {"nodes": [{"name": f"{HERE}/nodes/a", "state": state}]}
        canned.answer = lambda _: (status, body)
        return [tpu.state for tpu in canned.listing("node", zone)[0]]

    for state in ("READY", "READY", "PREEMPTED", "PREEMPTED", "READY"):
        assert listed(200, state) == [state]
    assert failure_of(listed, 500, "READY") is Failure.OUTAGE
    assert failure_of(listed, 200, "READY", "us-east1-d") is Failure.OUTAGE
    for _ in range(2):
        assert failure_of(listed, 200, {"not": "a state"}) is Failure.OUTAGE
    assert listed(200, "READY") == ["READY"]


ODD_VALUES = (None, True, -1, 10**30, 1.5, "", "x", "9999-99-99T99:99:99Z", [], [None], [[]], {}, {"k": None})


def with_one_odd_value(shape):
    """Each odd value, at each place in the shape."""
    yield from ODD_VALUES
    if isinstance(shape, list):
        yield from ([item] for item in with_one_odd_value(shape[0]))
    elif isinstance(shape, dict):
        yield from ({key: value} for key, inner in shape.items() for value in with_one_odd_value(inner))


@pytest.mark.parametrize("kind", replies.RESOURCES)
def test_any_value_converts_or_is_a_wrong_shape(kind):
    outcomes = set()
    for raw in with_one_odd_value(replies.RESOURCES[kind]):
        if isinstance(raw, dict):
            try:
                outcomes.add(type(replies.from_json(kind, copy.deepcopy(raw), "p").state))
            except WrongShape:
                outcomes.add(WrongShape)
    assert outcomes == {str, WrongShape}


def test_a_read_and_a_listing_agree(sim):
    sim.add_node("full", type="v4-32", **EVERY_SETTING)
    sim.add_node("old", id=None, health=None, apiVersion="V1", createTime="2026-01-02T03:04:05.678+01:00")
    sim.add_queued("slices", node_count=2, spot=True)
    for state in ("FAILED", "SUSPENDED"):
        sim.add_queued(state.lower(), state=state)
    cloud = session().cloud
    tpus = cloud.listing("node", "-")[0] + cloud.listing("queued_resource", "-")[0]
    assert len(tpus) == 7
    assert [cloud.read(tpu.kind, tpu.ref).tpu for tpu in tpus] == tpus


def test_our_enum_numbers_are_the_librarys():
    from google.cloud.tpu_v2 import Node, QueuedResourceState

    for ours, theirs in (
        (replies.NODE_STATES, Node.State),
        (replies.HEALTHS, Node.Health),
        (replies.API_VERSIONS, Node.ApiVersion),
        (replies.QUEUE_STATES, QueuedResourceState.State),
        (replies.INITIATORS, QueuedResourceState.StateInitiator),
    ):
        assert ours == {member.value: member.name for member in theirs if member.value}


@pytest.mark.slow
def test_300_threads_share_few_sockets_and_load_no_library(sim):
    sim.add_node("a")
    script = f"""
import resource, sys, threading
from concurrent.futures import ThreadPoolExecutor
from tpu_tui.model import Ref
from tpu_tui.ops import detached
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
cloud, together = Session(load_settings()).cloud, threading.Barrier(300)
def read(_):
    together.wait()
    return cloud.node(Ref("{ZONE}", "a")).tpu
tpus = list(ThreadPoolExecutor(300).map(read, range(300)))
cloud.identities(tpus[0]), cloud.accelerator_types("{ZONE}"), cloud.zones()
print(len(tpus), *sys.modules.keys() & {{"grpc", "google.protobuf", "google.cloud.tpu_v2", "cryptography"}})
"""
    sim.on_request = lambda *_: time.sleep(0.001)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "300\n", result.stderr


@pytest.mark.parametrize("fault", ["trickle", "trickle_headers"])
@pytest.mark.parametrize(("verb", "call"), [("get", "node"), ("list", "nodes"), ("token", "node")])
def test_the_timeout_covers_the_whole_reply(sim, monkeypatch, fault, verb, call):
    if verb == "token":
        monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(sim.user_file()))
    sim.add_node("a")
    monkeypatch.setenv("TPU_TUI_REQUEST_TIMEOUT", "0.7")  # longer than the gap between two bytes
    sim.fail(fault, verb)
    with pytest.raises(CloudError, match="timed out") as raised:
        CALLS[call](session().cloud)
    assert raised.value.kind is Failure.OUTAGE


@pytest.mark.parametrize("verb", ["get", "project", "oslogin", "token", "impersonate"])
def test_letting_a_key_in_takes_no_odd_reply_for_an_answer(sim, monkeypatch, verb):
    sim.add_node("a", metadata={"enable-oslogin": "true"})
    tpu = session().cloud.node(REF).tpu
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(sim.ca_file))
    login = sim.impersonation_file("bot@example.com", sim.user_file())
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(login))

    def authorize():
        return SshAccess(session().cloud).authorize(tpu, "me", KEY, add=True)

    for fault in ["foreign", *["misshapen"] * 6]:
        sim.fail(fault, verb)
        assert failure_of(authorize) is Failure.OUTAGE
    assert authorize() == "bot_example_com"


def test_an_operation_that_never_ends_yields_to_the_node(sim):
    sim.add_node("a")
    cloud = session().cloud
    sim.fail("stuck", "patch")
    sim.fail("foreign", "operation")
    assert SshAccess(cloud).authorize(cloud.node(REF).tpu, "me", KEY, add=True) == "me"
    assert (sim.node("a")["metadata"]["ssh-keys"], len(calls(sim, "patch"))) == (f"me:{KEY} me", 1)


def test_time_that_ran_out_during_a_look_is_followed_by_another(canned, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "0.2")
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.001")
    operation = {"name": f"{HERE}/operations/1"}
    states = [operation, operation | {"done": True}]

    def slowly(_):
        time.sleep(0.25)
        return 200, states.pop(0) if states else operation

    canned.answer = slowly
    session().cloud.finish(operation, lambda: False)
    assert not states
    with pytest.raises(TpuTuiError, match="not finished"):
        session().cloud.finish(operation, lambda: False)
