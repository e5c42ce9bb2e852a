"""Cloud Logging's `entries:list`, as strict as the service."""

import json
import subprocess

import pytest
import requests

from tests.sim.compute_client import ZONE, ComputeClient
from tests.support.helpers import need, until


def search(sim, **body):
    url = f"{sim.env['CLOUDSDK_API_ENDPOINT_OVERRIDES_LOGGING']}v2/entries:list"
    body = {"resourceNames": ["projects/demo-project"]} | body
    return requests.post(
        url, json=body, headers={"Authorization": f"Bearer {sim.token()}"}, timeout=30
    ).json()


def methods(entries):
    return [entry["protoPayload"]["methodName"].rpartition(".")[2] for entry in entries]


@pytest.fixture
def story(sim, api):
    api.finish(api.create("pod", schedulingConfig={"spot": True}))
    sim.preempt("pod")
    api.call("DELETE", "nodes/pod-2")


@pytest.mark.slow
def test_gcloud_reads_it(sim, story):
    wanted = 'protoPayload.serviceName="tpu.googleapis.com" AND NOT protoPayload.resourceName:"pod-2"'
    command = [need("gcloud"), "logging", "read", wanted, "--freshness=1h", "--format=json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    ended, last, first = json.loads(result.stdout)
    assert methods([ended, last, first]) == ["terminate", "CreateNode", "CreateNode"]
    assert ended["logName"].endswith("%2Fsystem_event")
    assert first["protoPayload"]["authenticationInfo"] == {"principalEmail": "owner@example.com"}
    assert (last["operation"]["id"], last["operation"]["last"]) == (first["operation"]["id"], True)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("severity>=ERROR", ["DeleteNode"]),
        ('"tpu.nodes.terminate" OR "tpu.nodes.restart"', ["terminate"]),
        ('operation.last=true protoPayload.methodName:("Create" OR "Stop")', ["CreateNode"]),
        ("severity=INFO OR severity=ERROR AND operation.id:*", ["DeleteNode"]),
        ('timestamp<"2020-01-01T00:00:00Z"', []),
        ('timestamp>="yesterday"', None),
        ('methodName="x"', None),
        ("severity=ERROR AND", None),
        ("(severity=ERROR", None),
        ("severity=ERROR)", None),
    ],
)
def test_filters(sim, story, text, found):
    reply = search(sim, filter=text)
    assert (None if "error" in reply else methods(reply.get("entries", ()))) == found


def test_a_slices_vms_are_logged_under_google_and_its_group_under_the_person(sim):
    client = ComputeClient(sim)
    with sim.hold("queue"):
        client.finish(client.create_slice("pod"))
    until(lambda: [vm["status"] for vm in sim.compute.members("pod")] == ["RUNNING"] * 4)
    sim.preempt("pod")
    client.finish(client.call("DELETE", f"{ZONE}/instanceGroupManagers/pod"))
    payloads = [entry["protoPayload"] for entry in search(sim, filter="operation.last=true")["entries"]]
    domains = [each["authenticationInfo"]["principalEmail"].partition("@")[2] for each in payloads]
    assert list(zip((each["methodName"] for each in payloads), domains, strict=True)) == [
        ("v1.compute.instanceGroupManagers.insert", "example.com"),
        *[("v1.compute.instances.insert", "cloudservices.gserviceaccount.com")] * 4,
        *[("compute.instances.preempted", "google.com")] * 4,
        *[("v1.compute.instances.delete", "cloudservices.gserviceaccount.com")] * 4,
        ("v1.compute.instanceGroupManagers.delete", "example.com"),
    ]


def test_pages_of_fifty_come_oldest_first(sim, api):
    for number in range(30):
        api.call("DELETE", f"nodes/n{number}")
    first = search(sim)
    second = search(sim, pageToken=first["nextPageToken"])
    assert (len(first["entries"]), len(second["entries"]), "nextPageToken" in second) == (50, 10, False)
    assert first["entries"][0]["protoPayload"]["resourceName"].endswith("/n0")
    assert "error" in search(sim, pageToken=first["nextPageToken"], orderBy="timestamp desc")


def test_the_sixty_first_call_in_a_minute_is_refused(sim):
    assert [search(sim) for _ in range(60)] == [{}] * 60
    assert search(sim)["error"]["code"] == 429


def test_entries_can_arrive_late(sim, story):
    sim.audit.delay = 600
    assert search(sim) == {}
    sim.audit.delay = 0.01
    assert until(lambda: search(sim))["entries"]
