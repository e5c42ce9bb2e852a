import json
import subprocess

import pytest
from google.auth.exceptions import RefreshError
from google.auth.transport.requests import AuthorizedSession
from google.cloud import tpu_v2
from google.oauth2 import credentials, service_account

from tests.support.helpers import need, until

LOCATION = "projects/demo-project/locations/us-central2-b"


def gcloud(*args):
    command = [need("gcloud"), "compute", "tpus", *args, "--zone=us-central2-b", "--quiet", "--format=json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout or "null")


@pytest.mark.slow
def test_gcloud_takes_a_node_through_its_life(sim):
    gcloud("tpu-vm", "create", "a", "--accelerator-type=v4-8", "--version=tpu-vm-v4-base", "--labels=k=v")
    (listed,) = gcloud("tpu-vm", "list")
    assert (listed["state"], listed["labels"]) == ("READY", {"k": "v"})
    gcloud("tpu-vm", "stop", "a")
    assert sim.node("a")["state"] == "STOPPED"
    gcloud("tpu-vm", "start", "a")
    assert sim.node("a")["state"] == "READY"
    gcloud("tpu-vm", "delete", "a")
    assert sim.nodes() == []
    assert [(event.what, event.id) for event in sim.events] == [
        ("created", listed["id"]),
        ("deleted", listed["id"]),
    ]


@pytest.mark.slow
def test_gcloud_queues_slices_and_deletes_them_by_force(sim):
    spec = ["--accelerator-type=v4-16", "--runtime-version=tpu-ubuntu2204-base", "--node-count=2", "--spot"]
    gcloud("queued-resources", "create", "q", *spec, "--valid-until-duration=6h", "--async")
    until(lambda: sim.queued("q")["state"]["state"] == "ACTIVE")
    assert sim.node("q-1")["schedulingConfig"] == {"spot": True}
    gcloud("queued-resources", "delete", "q", "--force")
    assert (sim.nodes(), sim.queued("q")) == ([], None)


def test_the_library_reads_pages_enums_and_catalogues(sim):
    sim.page_size = 1
    sim.add_node("a", type="v4-32", state="PREEMPTED", protectionTier="STANDARD")
    sim.add_node("b", zone="europe-west4-a", type="v6e-8")
    sim.add_queued("q", state="WAITING_FOR_RESOURCES")
    token = credentials.Credentials(sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"])
    options = {"api_endpoint": sim.url.rstrip("/")}
    client = tpu_v2.TpuClient(transport="rest", credentials=token, client_options=options)
    nodes = client.list_nodes(parent="projects/demo-project/locations/-")
    assert [(n.state.name, n.accelerator_config.type_.name, len(n.network_endpoints)) for n in nodes] == [
        ("READY", "V6E", 1),
        ("PREEMPTED", "V4", 4),
    ]
    assert [request.verb for request in sim.requests] == ["list", "list"]
    (queued,) = client.list_queued_resources(parent=LOCATION)
    assert queued.state.state.name == "WAITING_FOR_RESOURCES"
    offered = {
        t.type_: t.accelerator_configs[0].topology for t in client.list_accelerator_types(parent=LOCATION)
    }
    assert [offered[f"v4-{cores}"] for cores in (8, 16, 32, 64, 128, 256, 512)] == [
        *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8")
    ]


def test_issued_tokens_expire_and_are_refreshed(sim):
    account = service_account.Credentials.from_service_account_file(sim.service_account_file(), scopes=["s"])
    session, url = AuthorizedSession(account), f"{sim.url}v2/{LOCATION}/nodes"
    assert session.get(url).ok
    sim.expire_tokens()
    assert session.get(url).ok
    assert [request.verb for request in sim.requests] == ["token", "list", "list", "token", "list"]
    sim.expire_tokens()
    sim.fail("unauthenticated", "token")
    with pytest.raises(RefreshError, match="invalid_grant"):
        session.get(url)
