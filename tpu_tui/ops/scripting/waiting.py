"""Waiting for a TPU to be ready, or for a reason to stop."""

import json
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_tui.errors import BadInput, CloudError, Failure, TpuTuiError
from tpu_tui.fleet.select import NoSuchTpu, fits, split_pattern
from tpu_tui.model import Json, Phase, Ref, Tpu
from tpu_tui.ops.records.jobs import awaited
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import is_running, require_process
from tpu_tui.text import one_line, short_duration

# A container in a Kubernetes pod, as the work that `monitor` watches.


_ANNOTATION = "name.cloud-tpus.google.com/"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class WatchedContainer:
    def __init__(self, pod: str, namespace: str | None, container: str | None, timeout: float) -> None:
        self._api, usual_namespace = _connect()
        self._pod, self._namespace, self._container = pod, namespace or usual_namespace, container
        self._timeout = timeout
        self._first: Json | None = None

    def __str__(self) -> str:
        return f"Container {self._container} of pod {self._namespace}/{self._pod}"

    def ended(self) -> bool:
        pod = self._read()
        if pod is None or pod["metadata"].get("uid") != (self._first or pod)["metadata"].get("uid"):
            return True
        status = pod.get("status", {})
        if status.get("phase") in ("Succeeded", "Failed"):
            return True
        for container in status.get("containerStatuses", []) + status.get("initContainerStatuses", []):
            end = container.get("state", {}).get("terminated")
            if container["name"] == self._container and end is not None:
                return not (end.get("exitCode") and pod["spec"].get("restartPolicy") == "OnFailure")
        return False

    def tpu(self) -> str:
        """The TPU that the pod's annotation gives to the container, as NAME or ZONE/NAME."""
        pod = self._read() or {"metadata": {}}
        key = f"{_ANNOTATION}{self._container}"
        if not (value := one_line(pod["metadata"].get("annotations", {}).get(key, ""))):
            raise BadInput(
                f"Pod {self._pod} has no annotation {key}.", "Name the TPU: tpu-tui monitor TPU --pod ..."
            )
        parts = value.split("/")  # it may be a resource name: projects/P/locations/ZONE/nodes/NAME
        return f"{parts[-3]}/{parts[-1]}" if parts[-4::2] == ["locations", "nodes"] else "/".join(parts[-2:])

    def _read(self) -> Json | None:
        """None once the pod has been deleted."""
        pod = self._fetch()
        if self._first is None:
            if pod is None:
                raise BadInput(
                    f"There is no pod {self._pod} in the namespace {self._namespace}.",
                    "Check --pod and --namespace.",
                )
            self._container = _chosen(pod, self._container)
            self._first = pod
        return pod

    def _fetch(self) -> Json | None:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        failed = f"Cannot read pod {self._namespace}/{self._pod}"
        try:
            # Plain JSON: the client's models reject a whole pod over one field that we do not need.
            reply = self._api.read_namespaced_pod(
                self._pod, self._namespace, _preload_content=False, _request_timeout=(self._timeout,) * 2
            )
            status = reply.status
            if status == 200:
                pod = json.loads(reply.data)
                return {"metadata": pod["metadata"], "spec": pod["spec"], "status": pod.get("status", {})}
        except ApiException as error:
            status = error.status
        except (HTTPError, OSError, ValueError, KeyError, TypeError) as error:
            raise CloudError(Failure.OUTAGE, f"{failed}: {one_line(str(error))}") from error
        if status == 404:
            return None
        if status in (401, 403):
            hint = "Log in to the cluster, or let this pod's service account `get` pods."
            raise CloudError(Failure.PERMISSION, f"{failed}: access is denied (HTTP {status}).", hint)
        raise CloudError(Failure.OUTAGE, f"{failed}: HTTP {status}.")


def _chosen(pod: Json, container: str | None) -> str:
    spec, annotations = pod["spec"], pod["metadata"].get("annotations", {})
    names: list[str] = [each["name"] for each in spec.get("containers", []) + spec.get("initContainers", [])]
    if container is None:
        fitting = [name for name in names if _ANNOTATION + name in annotations] or names
    else:
        fitting = [name for name in names if name == container]
    if len(fitting) != 1:
        problem = f"has no container {container}" if container else "has several containers"
        raise BadInput(f"The pod {problem}.", f"Give --container one of: {one_line(', '.join(names))}")
    return fitting[0]


def _connect() -> tuple[Any, str]:
    """The API and default namespace that kubectl would use: a kubeconfig, else the cluster we run in."""
    try:
        from kubernetes import client, config
    except ImportError as error:
        raise TpuTuiError(
            "Watching a pod needs the kubernetes package, which is not installed.",
            "Run: pip install kubernetes, or with pipx: pipx inject tpu-tui kubernetes",
        ) from error
    library: Any = config  # only some releases have type annotations
    settings = client.Configuration()
    settings.retries = 0  # the monitor asks again at its next interval
    try:
        paths = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
        if any(map(os.path.exists, paths.split(os.pathsep))):
            library.load_kube_config(paths, client_configuration=settings)
            namespace = library.list_kube_config_contexts(paths)[1]["context"].get("namespace")
        else:
            library.load_incluster_config(client_configuration=settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
    except Exception as error:  # the loaders pass on whatever YAML, a file or a login plugin raises
        raise BadInput(
            f"Cannot find the Kubernetes cluster: {one_line(str(error))}",
            "Run inside a pod, or set KUBECONFIG to a working configuration.",
        ) from error
    return client.CoreV1Api(client.ApiClient(settings)), namespace or "default"


# Watching TPUs for scripts: waiting until they are ready, and monitoring one.


Say = Callable[[str], None]
_GONE = "GONE"  # our word for a confirmed 404
_SECOND_LOOK = 1.0
_REMINDER = 60.0
_SHORTEST_REQUEST = 2.0


class _Hopeless(TpuTuiError):
    def __init__(self, row: Tpu, hint: str) -> None:
        super().__init__(f"{status(row).rstrip('.')}. It will not become ready by itself.", hint)
        self.row = row


def may_pass(error: TpuTuiError, answered_before: bool) -> bool:
    """Whether to ask again. A login that has never worked is not going to start."""
    if not isinstance(error, CloudError):
        return False
    return error.transient and (answered_before or error.kind is not Failure.LOGIN)


def status(tpu: Tpu) -> str:
    words = f"{tpu.name} is {tpu.state}" + (f", {tpu.health}" if tpu.health else "")
    if tpu.phase is Phase.QUEUED and tpu.created:
        words += f", queued for {short_duration(time.time() - tpu.created)}"
    return f"{words}: {one_line(tpu.detail)}" if tpu.detail else words


def wait_until_ready(session: Session, patterns: Sequence[str], timeout: float | None, say: Say) -> None:
    """With no timeout given, the setting's applies, and time in a queue for capacity does not count."""
    settings, clock = session.settings, session.clock
    limit = settings.wait_timeout if timeout is None else timeout
    deadline = clock.awake() + limit
    request_timeout = min(settings.request_timeout, max(limit, _SHORTEST_REQUEST))
    session = Session(replace(settings, request_timeout=request_timeout), clock)
    targets: list[Tpu] = []
    said: dict[object, float] = {}
    while True:
        news: dict[object, str]
        try:
            targets = targets or _targets(session, patterns)
            rows = [row for target in targets for row in _read(session, target)]
            _require_hope(rows)
        except TpuTuiError as error:
            if isinstance(error, NoSuchTpu | _Hopeless) and (reason := _on_its_way(session, patterns, error)):
                targets, pending, news = [], [reason], {reason: reason}  # it may come back in another zone
                deadline = clock.awake() + limit if timeout is None else deadline
            elif may_pass(error, bool(targets)):
                pending, news = [error.message], {error.message: f"Still trying. {error.message}"}
            else:
                raise
        else:
            pending = [f"{status(row)}." for row in rows if not row.ready]
            news = {(row.ref, row.state, row.health): status(row) for row in rows}
            if timeout is None and any(row.phase is Phase.QUEUED for row in rows):
                deadline = clock.awake() + limit
        now = clock.awake()
        for key, line in news.items():
            if key not in said or now - said[key] > _REMINDER:
                say(line)
                said[key] = now
        if not pending:
            return
        if now >= deadline:
            raise TpuTuiError(
                f"Timed out after {limit:g} seconds. {' '.join(pending)}", "Allow more time with --timeout."
            )
        clock.sleep(min(settings.poll_interval, deadline - now))


def _on_its_way(session: Session, patterns: Sequence[str], error: TpuTuiError) -> str:
    """Words for a TPU that is missing or dead, if a running job is bringing it up; else nothing."""
    if isinstance(error, _Hopeless):
        if error.row.phase is Phase.STOPPED:
            return ""
        lacking = [str(error.row.ref)]
    else:
        rows = session.fleet().tpus
        lacking = [pattern for pattern in patterns if not any(fits(row, pattern) for row in rows)]
    jobs = [
        next((each.job for each in awaited(session.jobs, [name]) if each.progress.status == "running"), None)
        for name in lacking
    ]
    if None in jobs:
        return ""
    return f"A job is bringing up {', '.join(lacking)}." if lacking else "It has just appeared."


class WatchedProcess:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._started: float | None = None
        try:
            self._started = require_process(pid)
        except BadInput:
            if pid <= 0:  # any other may be a short job that ended before we came up
                raise

    def __str__(self) -> str:
        return f"Process {self._pid}"

    def ended(self) -> bool:
        return self._started is None or not is_running(self._pid, self._started)


def monitor(
    session: Session,
    pattern: str | None,
    work: WatchedProcess | WatchedContainer | None,
    interval: float,
    log: Say,
) -> None:
    """Return when the work ends; raise when the TPU cannot recover."""
    targets: list[Tpu] = []
    pod_answered = False
    while True:
        ended, rows = False, []
        try:
            ended = work is not None and work.ended()
            if pattern is None and isinstance(work, WatchedContainer):
                pattern = work.tpu()
            pod_answered = True
        except CloudError as error:
            if not (pod_answered or error.transient):
                raise
            log(error.message)
        try:
            if pattern is not None:
                targets = targets or _targets(session, [pattern])
                rows = [row for target in targets for row in _read(session, target)]
        except TpuTuiError as error:
            if not (targets or may_pass(error, answered_before=False)):
                raise
            log(f"Health is unknown. {error.message}")
        for row in rows:
            log(status(row))
        # Work that ends on a dead TPU was cut short; one that is stopped or deleted was tidied away.
        _require_hope([row for row in rows if not ended or (row.dead and not row.ended_by_user)])
        if ended:
            log(f"{work} has ended.")
            return
        session.clock.sleep(interval, work.ended if isinstance(work, WatchedProcess) else None)


def _targets(session: Session, patterns: Sequence[str]) -> list[Tpu]:
    """A queued resource's name stands for all of its slices, also those that have no node yet."""
    names = [split_pattern(pattern)[1] for pattern in patterns]
    named = session.find(patterns)
    found = (_owner(tpu) if tpu.queued_resource and tpu.queued_resource in names else tpu for tpu in named)
    return list({(tpu.kind, tpu.ref): tpu for tpu in found}.values())


def _owner(node: Tpu) -> Tpu:
    return Tpu(node.project, node.zone, node.queued_resource, kind="queued_resource")


def _read(session: Session, target: Tpu) -> list[Tpu]:
    """A reply that would end the watch is confirmed by a later one."""
    try:
        rows = _read_once(session, target)
        if not any(map(_hopeless, rows)):
            return rows
    except CloudError as error:
        if error.transient:
            raise
    session.clock.sleep(min(session.settings.poll_interval, _SECOND_LOOK))
    return _read_once(session, target)


def _hopeless(row: Tpu) -> bool:
    return row.state == _GONE or row.hopeless


def _read_once(session: Session, target: Tpu) -> list[Tpu]:
    """What stands for the target now: its nodes where it has them, else its queued resource."""
    reading = session.read(target.kind, target.ref)
    if reading is None and target.queued_resource:
        reading = session.read("queued_resource", _owner(target).ref)
        if reading:
            return [reading.tpu]
    if reading is None:
        return [Tpu(target.project, target.zone, target.name, state=_GONE)]
    tpu = reading.tpu
    if not tpu.is_request or tpu.phase is not Phase.READY:
        return [tpu]
    nodes = [session.read("node", Ref(tpu.zone, name)) for name in tpu.node_names]
    return [node.tpu if node else tpu for node in nodes] or [tpu]


def _require_hope(rows: Sequence[Tpu]) -> None:
    for row in rows:
        if _hopeless(row):
            if row.dead or (row.state == "STOPPED" and row.why_not_power):
                hint = f"Bring it back with: tpu-tui recreate {row.ref}"
            elif row.phase is Phase.STOPPED:
                hint = f"Start it with: tpu-tui start {row.ref}"
            else:
                hint = "See what exists: tpu-tui list"
            raise _Hopeless(row, hint)
