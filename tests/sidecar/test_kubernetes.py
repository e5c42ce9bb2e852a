"""The official client, against a Kubernetes API on loopback."""

import json
import os
from types import SimpleNamespace

import pytest

from tests.sidecar.support import Running, serve
from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput, CloudError
from tpu_tui.ops.scripting.waiting import WatchedContainer

ANNOTATION = "name.cloud-tpus.google.com/train"


@pytest.fixture
def kube(tmp_path, monkeypatch):
    """One pod, lab/job. Set `fault` to an HTTP status, or to "hang up" or "garble"."""
    pod = {
        "metadata": {"name": "job", "uid": "1", "annotations": {ANNOTATION: "us-central2-b/a"}},
        "spec": {"restartPolicy": "Never", "containers": [{"name": "monitor"}, {"name": "train"}]},
        "status": {"phase": "Pending"},
    }
    state = SimpleNamespace(pod=pod, fault=None)

    def answer(request):
        if request.headers["Authorization"] != "Bearer dummy":
            return 401, "{}"
        if request.path.rstrip("?") != "/api/v1/namespaces/lab/pods/job":
            return 404, "{}"
        special = {None: (200, json.dumps(state.pod)), "hang up": None, "garble": (200, "<html>")}
        return special.get(state.fault, (state.fault, "{}"))

    with serve(answer) as address:
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "lab"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://{address}"}}],
            "users": [{"name": "u", "user": {"token": "dummy"}}],
        }
        (tmp_path / "home/.kube").mkdir()
        (tmp_path / "home/.kube/config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "home/.kube/config"))
        yield state


def work(pod="job", namespace=None, container=None):
    return WatchedContainer(pod, namespace, container, timeout=30)


def running_with(**states):
    statuses = [{"name": name, "state": state} for name, state in states.items()]
    return {"phase": "Running", "containerStatuses": statuses}


@pytest.mark.smoke
def test_monitor_follows_the_annotated_tpu_through_errors_until_the_container_ends(sim, kube):
    sim.add_node("a")
    kube.fault = 503
    running = Running(
        "monitor", "--pod", "job", "--namespace", "lab", "--container", "train", "--interval", 0.02
    )
    running.shows("HTTP 503")
    kube.fault = None
    running.shows("a is READY")
    kube.fault = 403
    running.shows("access is denied", times=2)
    kube.pod["status"] = running_with(train={"terminated": {"exitCode": 0}})
    kube.fault = None
    assert "Container train of pod lab/job has ended" in running.ends(0)


@pytest.mark.slow
def test_a_named_tpu_outranks_the_annotation_and_its_death_exits_1(sim, kube):
    sim.add_node("b", state="PREEMPTED")
    assert "b is PREEMPTED" in run_cli("monitor", "b", "--pod", "job", code=1).stderr


@pytest.mark.parametrize(
    ("status", "restart", "ended"),
    [
        (running_with(train={"waiting": {}}), "Never", False),
        (running_with(train={"running": {}}, monitor={"terminated": {"exitCode": 0}}), "Never", False),
        (running_with(train={"terminated": {"exitCode": 1}}), "Never", True),
        (running_with(train={"terminated": {"exitCode": 1}}), "OnFailure", False),
        (running_with(train={"terminated": {"exitCode": 0}}), "OnFailure", True),
        ({"phase": "Failed", "reason": "Evicted"}, "Never", True),
    ],
)
def test_when_the_container_has_ended(kube, status, restart, ended):
    kube.pod["status"], kube.pod["spec"]["restartPolicy"] = status, restart
    assert work().ended() is ended


def test_a_deleted_or_replaced_pod_has_ended(kube):
    watched = work()
    assert not watched.ended()
    kube.pod["metadata"]["uid"] = "2"
    assert watched.ended()
    kube.fault = 404
    assert watched.ended()


@pytest.mark.parametrize("fault", [500, 429, 401, "hang up", "garble"])
def test_a_failed_read_is_not_an_end(kube, fault):
    watched = work()
    assert not watched.ended()
    kube.fault = fault
    with pytest.raises(CloudError, match="Cannot read pod lab/job"):
        watched.ended()


@pytest.mark.parametrize(
    ("value", "pattern"),
    [("a", "a"), ("z/a", "z/a"), ("projects/p/locations/us-central2-b/nodes/a", "us-central2-b/a")],
)
def test_forms_of_the_annotation(kube, value, pattern):
    kube.pod["metadata"]["annotations"][ANNOTATION] = value
    assert work().tpu() == pattern


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pod": "other"}, "no pod other in the namespace lab"),
        ({"namespace": "default"}, "no pod job in the namespace default"),
        ({"container": "other"}, "(?s)no container other.*monitor, train"),
        ({"container": "monitor"}, "no annotation name.cloud-tpus.google.com/monitor"),
    ],
)
def test_a_wrong_pod_or_container_is_explained(kube, options, words):
    with pytest.raises(BadInput, match=words):
        work(**options).tpu()


def test_several_containers_and_no_annotation_need_a_choice(kube):
    del kube.pod["metadata"]["annotations"]
    with pytest.raises(BadInput, match="several containers"):
        work().ended()


def test_no_cluster_is_explained(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="Cannot find the Kubernetes cluster"):
        work()
    (tmp_path / "broken").write_text("{ not: [yaml")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "broken"))
    with pytest.raises(BadInput, match="Cannot find the Kubernetes cluster"):
        work()


@pytest.mark.slow
def test_a_missing_extra_is_explained(tmp_path, monkeypatch):
    (tmp_path / "kubernetes.py").write_text("raise ModuleNotFoundError('kubernetes')")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert "pip install kubernetes" in run_cli("monitor", "--pod", "job", "--project", "lab", code=1).stderr
