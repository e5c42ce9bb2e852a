"""Who ended a TPU, read from the simulator's audit log; and who we are."""

import json
import os
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from tests.sim.conftest import Client
from tests.support.helpers import until
from tpu_tui import codec
from tpu_tui.cloud.audit import related_names
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Ref
from tpu_tui.ops.session import Session
from tpu_tui.settings import Endpoints, load_settings

POD = Ref("us-central2-b", "pod")
COLLEAGUE = "colleague@example.com"
SPOT = {"schedulingConfig": {"spot": True}}


@pytest.fixture
def session(sim):
    return Session(load_settings())


@pytest.fixture
def theirs(sim):
    client = Client(sim)
    client.token = sim.token(COLLEAGUE)
    return client


def create(client, session, name="pod"):
    client.finish(client.create(name, **SPOT))
    return session.read("node", POD._replace(name=name)).tpu


def delete(client, path="nodes/pod", **query):
    return client.finish(client.call("DELETE", path, **query))


def end_of(session, tpu):
    end = session.how_it_ended(tpu.kind, tpu.ref, tpu.created, related_names(tpu))
    return end and (end.cause, end.by)


def entry(method, time, by=None, **fields):
    payload = {
        "serviceName": "tpu.googleapis.com",
        "methodName": method,
        "resourceName": "projects/1/locations/us-central2-b/nodes/pod",
        "authenticationInfo": by and {"principalEmail": by},
    }
    log = "projects/demo-project/logs/cloudaudit.googleapis.com%2Factivity"
    return {"logName": log, "timestamp": f"2001-09-09T01:{time}Z", "protoPayload": payload} | fields


def test_a_persons_delete_names_them_in_one_call(sim, session, theirs):
    tpu = create(theirs, session)
    assert end_of(session, tpu) is None
    delete(theirs)
    sim.requests.clear()
    assert end_of(session, tpu) == ("deleted", COLLEAGUE)
    assert [request.verb for request in sim.requests] == ["audit"]


def test_the_first_end_counts_when_a_preempted_tpu_is_cleared_away(sim, session, theirs):
    tpu = create(theirs, session)
    sim.preempt("pod")
    delete(theirs)
    assert end_of(session, tpu) == ("taken", "")


def test_maintenance_that_it_came_back_from_is_no_end(sim, session, theirs):
    tpu = create(theirs, session)
    sim.reboot("pod")
    until(lambda: sim.node("pod")["state"] == "READY")
    delete(theirs)
    assert end_of(session, tpu) == ("deleted", COLLEAGUE)


def test_failed_deletes_and_those_of_other_tpus_are_no_evidence(sim, session, theirs):
    create(theirs, session)
    delete(theirs)
    tpu = create(theirs, session)
    create(theirs, session, "pod-2")
    delete(theirs, "nodes/pod-2")
    sim.fail("outage", "delete", in_operation=True)
    assert "error" in delete(theirs)
    sim.remove_node("pod")
    assert theirs.call("DELETE", "nodes/pod")["error"]["code"] == 404
    assert end_of(session, tpu) is None
    assert session.how_it_ended("node", POD, None) is None


@pytest.mark.parametrize("kind", ["node", "queued_resource"])
@pytest.mark.parametrize("preempted", [False, True])
def test_a_request_and_its_node_share_their_end(sim, session, theirs, kind, preempted):
    theirs.queue("request", {"nodeId": "pod"}, spot={})
    until(lambda: sim.queued("request")["state"]["state"] == "ACTIVE")
    tpu = session.read(kind, POD._replace(name="pod" if kind == "node" else "request")).tpu
    if preempted:
        sim.preempt("pod")
        until(lambda: sim.queued("request")["state"]["state"] == "SUSPENDED")
    delete(theirs, "queuedResources/request", force="true")
    assert end_of(session, tpu) == (("taken", "") if preempted else ("deleted", COLLEAGUE))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        # It was created at 46:40, a billion seconds into the epoch.
        ([entry("Tpu.DeleteNode", "46:39")], None),
        ([entry("Tpu.DeleteNode", "50:00")], ("deleted", "")),
        ([entry("Tpu.CreateNode", "46:42"), entry("Tpu.DeleteNode", "50:00")], ("deleted", "")),
        ([entry("Tpu.CreateNode", "48:00"), entry("Tpu.DeleteNode", "50:00")], None),
        ([entry("Tpu.DeleteNode", "50:00", "system@google.com")], ("taken", "system@google.com")),
        ([entry("Tpu.DeleteNode", "50:00", "a\x1b[2J\nb")], ("deleted", "a\ufffd[2J b")),
        ([entry("Tpu.DeleteNode", "50:00", [1], operation=7), entry(3, "51:00")], ("deleted", "")),
    ],
)
def test_entries_with_few_or_odd_fields(sim, session, entries, expected):
    for each in entries:
        sim.audit.add(each)
    end = session.how_it_ended("node", POD, 1e9)
    assert (end and (end.cause, end.by)) == expected


def test_an_empty_page_is_not_the_end_and_an_endless_search_is_no_answer(sim, session, theirs):
    tpu = create(theirs, session)
    delete(theirs)
    sim.audit.empty_pages = 2
    assert session.how_it_ended("node", POD, None).by == COLLEAGUE
    sim.audit.empty_pages = 100
    with pytest.raises(CloudError, match="did not finish"):
        end_of(session, tpu)


def test_a_missing_role_is_named(sim, session):
    sim.audit.readable = False
    with pytest.raises(CloudError, match=r"needs roles/logging\.viewer") as refusal:
        session.how_it_ended("node", POD, None)
    assert refusal.value.kind is Failure.PERMISSION
    assert refusal.value.hint.endswith("--role=roles/logging.viewer")


def test_a_loopback_job_from_an_older_release_does_not_ask_google(sim):
    stored = codec.decode(Endpoints, {"type": "Endpoints", "tpu": sim.url})
    with pytest.raises(CloudError, match="audit log is off"):
        Session(replace(load_settings(), endpoints=stored)).how_it_ended("node", POD, None)


def test_the_owner_is_the_account_or_else_this_user_and_host(monkeypatch):
    local = Session(load_settings()).owner
    assert local.endswith(f"@{socket.gethostname().partition('.')[0].lower()}")
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "Me@example.com")
    session = Session(load_settings())
    assert session.owner == "me@example.com"
    assert [session.is_me(name) for name in ("ME@example.com", local, COLLEAGUE, "")] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("login", "owner"),
    [
        ({"client_email": "bot@example.com"}, "bot@example.com"),
        ({"account": "adc@example.com"}, "adc@example.com"),
        ({"service_account_impersonation_url": "/serviceAccounts/as@example.com:go"}, "as@example.com"),
        ({"account": ""}, "me@example.com"),
        ([], "me@example.com"),
    ],
)
def test_the_owner_is_read_from_the_credentials_with_no_network(monkeypatch, login, owner):
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("CLOUDSDK_CORE_ACCOUNT", "me@example.com")
    folder = Path(os.environ["CLOUDSDK_CONFIG"])
    folder.mkdir()
    (folder / "application_default_credentials.json").write_text(json.dumps(login))
    assert Session(load_settings()).owner == owner
