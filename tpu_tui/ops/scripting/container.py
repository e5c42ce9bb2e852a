"""A container in a Kubernetes pod, as the work that `monitor` watches."""

import json
import os
from pathlib import Path
from typing import Any

from tpu_tui.errors import BadInput, CloudError, Failure, TpuTuiError
from tpu_tui.model import Json
from tpu_tui.text import one_line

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
