import json

import pytest

from tests.sidecar.support import reads, serve_metadata
from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops.scripting.members import cluster
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings

ZONE = "us-central2-b"
ENDPOINTS = [
    {"ipAddress": "127.0.1.1", "port": 8470, "accessConfig": {"externalIp": "127.0.2.1"}},
    {"ipAddress": "127.0.1.2", "port": 8470},
]


@pytest.fixture
def pod(sim):
    sim.add_node("pod", type="v4-16", networkEndpoints=ENDPOINTS)
    return sim


def members(*patterns, warn=pytest.fail, **flags):
    return cluster(Session(load_settings(**flags)), patterns, warn)


def tpu_vm(project, worker=1, ip="127.0.1.2", name="pod"):
    env = f"CONSUMER_PROJECT_ID: '{project}'\nNODE_ID: '{name}'\nWORKER_ID: '{worker}'\nZONE: '{ZONE}'\n"
    return {"attributes/tpu-env": f"ACCELERATOR_TYPE: 'v4-16'\n{env}", "network-interfaces/0/ip": ip}


@pytest.mark.slow
def test_json_describes_every_worker_in_the_order_asked(pod):
    pod.add_node("another", type="v4-16")
    records = json.loads(run_cli("workers", "pod", "another", "--format", "json").stdout)
    order = [(record["rank"], record["tpu"], record["index"]) for record in records]
    assert order == [(0, "pod", 0), (1, "pod", 1), (2, "another", 0), (3, "another", 1)]
    assert [record.pop("hostname")[-4:] for record in records] == ["-w-0", "-w-1"] * 2
    assert records[1]["external_ip"] is None
    assert records[0] == {
        "rank": 0,
        "tpu": "pod",
        "index": 0,
        "internal_ip": "127.0.1.1",
        "external_ip": "127.0.2.1",
        "port": 8470,
        "accelerator_type": "v4-16",
        "zone": ZONE,
        "runtime_version": "tpu-ubuntu2204-base",
        "architecture": "tpu-vm",
        "this_machine": False,
        "machine_role": "coordinator",
    }


@pytest.mark.slow
def test_text_is_a_table_and_says_where_this_machine_stands(pod):
    result = run_cli("workers", "pod")
    assert result.stdout.splitlines()[2].split()[:5] == ["pod", "1", "127.0.1.2", "-", "8470"]
    assert result.stderr == "This machine is a remote coordinator.\n"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"type": "v4-16", "state": "CREATING"}, "Not ready: odd is CREATING"),
        ({"type": "v4-16", "health": "TIMEOUT"}, "Not ready: odd is READY, TIMEOUT"),
        ({"type": "v4-16", "networkEndpoints": None}, "odd is READY.*lists no workers"),
        ({"type": "v4-8"}, "differ.*pod is v4-16.*odd is v4-8"),
        ({"type": "v4-16", "runtimeVersion": "tpu-vm-v4-base"}, "differ.*odd is v4-16 with tpu-vm-v4-base"),
    ],
)
def test_a_tpu_that_is_unready_or_unlike_the_rest_is_named(pod, fields, words):
    pod.add_node("odd", **fields)
    with pytest.raises(TpuTuiError, match=words):
        members("pod", "odd")


def test_a_legacy_node_has_no_vm_to_ask(sim):
    sim.add_node("old", type="v3-8", apiVersion="V1")
    [member] = members("old")
    assert (member.architecture, member.hostname, reads(sim, "guest_attributes")) == ("tpu-node", None, 0)


def test_unknown_host_names_are_a_warning(pod):
    pod.fail("permission", "guest_attributes", times=None)
    warnings = []
    assert [member.hostname for member in members("pod", warn=warnings.append)] == [None, None]
    assert "host names of pod" in warnings[0]


@pytest.mark.slow
def test_on_a_tpu_vm_no_name_means_this_tpu_in_its_own_project(pod, monkeypatch):
    pod.add_node("pod", zone="europe-west4-a")
    monkeypatch.delenv("CLOUDSDK_CORE_PROJECT")
    with serve_metadata(monkeypatch, tpu_vm(pod.project)):
        records = json.loads(run_cli("workers", "--format", "json").stdout)
    assert [(record["this_machine"], record["machine_role"]) for record in records] == [
        (False, "worker"),
        (True, "worker"),
    ]


def test_the_plain_attributes_do_when_there_is_no_tpu_env(pod, monkeypatch):
    plain = {"attributes/instance-id": "pod", "attributes/agent-worker-number": "1", "zone": f"zones/{ZONE}"}
    with serve_metadata(monkeypatch, plain):
        assert [member.this_machine for member in members()] == [False, True]


def test_the_listing_decides_which_worker_this_is(pod, monkeypatch):
    with serve_metadata(monkeypatch, tpu_vm(pod.project, worker=1, ip="127.0.1.1")):
        assert [member.this_machine for member in members()] == [True, False]


@pytest.mark.parametrize("other", [{"ip": "127.0.9.9"}, {"project": "other-project"}])
def test_a_vm_that_the_listing_does_not_know_is_no_worker(pod, monkeypatch, other):
    with serve_metadata(monkeypatch, tpu_vm(**{"project": pod.project} | other)):
        assert not any(member.this_machine for member in members("pod"))
        with pytest.raises(TpuTuiError, match="not among its workers"):
            members(project=pod.project)


def test_a_worker_of_one_tpu_coordinates_another(pod, monkeypatch):
    with serve_metadata(monkeypatch, tpu_vm(pod.project, name="elsewhere")):
        assert not any(member.this_machine for member in members("pod"))


def test_elsewhere_a_name_is_needed(pod, monkeypatch):
    with (
        serve_metadata(monkeypatch, {"name": "an-ordinary-vm"}),
        pytest.raises(BadInput, match="not a TPU VM"),
    ):
        members()
