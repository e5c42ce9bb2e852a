"""The project's audit log, and Cloud Logging's `entries:list`. Callers hold the cloud's lock."""

import secrets
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable

from tpu_tui.sim import log_filter
from tpu_tui.sim.errors import ApiError, invalid
from tpu_tui.sim.records import LOOPBACK, PROJECT_NUMBER, Json, Request, merged, timestamp

GOOGLE = "system@google.com"
_TPU = "tpu.googleapis.com"
_COMPUTE = "compute.googleapis.com"
_METHODS = {
    "create": "CreateNode",
    "delete": "DeleteNode",
    "start": "StartNode",
    "stop": "StopNode",
    "patch": "UpdateNode",
    "create_queued": "CreateQueuedResource",
    "delete_queued": "DeleteQueuedResource",
}
_FIELDS = {"resourceNames": list, "filter": str, "orderBy": str, "pageSize": int, "pageToken": str}
_KEPT = 100_000
Outcome = Callable[[Json | None], None]  # writes a call's last entry, given its error if it had one


class AuditLog:
    """Its public attributes may be changed at any time."""

    def __init__(self, project: str) -> None:
        self.readable = True  # else the caller lacks roles/logging.viewer
        self.delay = 0.0  # seconds until an entry can be read
        self.empty_pages = 0  # how many a search gives, each with a token, before its first entries
        self.calls_a_minute = 60
        self._project = project
        self._entries: deque[tuple[float, Json]] = deque(maxlen=_KEPT)
        self._calls: deque[float] = deque()

    def add(self, entry: Json) -> None:
        self._entries.append((time.monotonic(), entry))

    def tpu_call(self, request: Request, path: str) -> Outcome:
        method = f"google.cloud.tpu.{'v2alpha1' if request.alpha else 'v2'}.Tpu.{_METHODS[request.verb]}"
        return self._call(_TPU, method, path, request.account or "", request.headers.get("User-Agent", ""))

    def compute_call(self, verb: str, path: str, id: str, account: str, agent: str) -> Outcome:
        collection = "regionInstanceGroupManagers" if "/regions/" in path else path.split("/")[4]
        return self._call(_COMPUTE, f"v1.compute.{collection}.{verb}", path, account, agent, id)

    def group_call(self, verb: str, path: str, id: str) -> None:
        """What a group does to one of its VMs is not logged under the person who told it to."""
        account = f"{PROJECT_NUMBER}@cloudservices.gserviceaccount.com"
        self.compute_call(verb, path, id, account, "GCE Managed Instance Group")(None)

    def _call(self, service: str, method: str, path: str, account: str, agent: str, id: str = "") -> Outcome:
        """Writes the first of a call's two entries."""
        operation = {"id": f"operation-{uuid.uuid4()}", "producer": service}
        caller = {
            "authenticationInfo": {"principalEmail": account},
            "requestMetadata": {"callerIp": LOOPBACK, "callerSuppliedUserAgent": agent},
        }

        def write(place: str, error: Json | None) -> None:
            entry = self._entry("activity", service, method, path, id, merged(caller, {"status": error}))
            self.add(
                entry | {"severity": "ERROR" if error else "NOTICE", "operation": operation | {place: True}}
            )

        write("first", None)
        return lambda error: write("last", error)

    def tpu_event(self, what: str, path: str) -> None:
        """Google's own act: `what` is "terminate" or "restart"."""
        reason = {"metadata": {"terminateReason": "UNKNOWN"}} if what == "terminate" else {}
        self.add(self._entry("system_event", _TPU, f"tpu.nodes.{what}", path, "", reason))

    def compute_event(self, what: str, path: str, id: str) -> None:
        status = {"message": "Instance was preempted."} if what == "preempted" else None
        payload = merged({"authenticationInfo": {"principalEmail": GOOGLE}}, {"status": status})
        operation = {"id": f"systemevent-{uuid.uuid4()}", "producer": _COMPUTE, "first": True, "last": True}
        entry = self._entry("system_event", _COMPUTE, f"compute.instances.{what}", path, id, payload)
        self.add(entry | {"operation": operation})

    def page(self, body: Json) -> Json:
        for name, value in body.items():
            if type(value) is not _FIELDS.get(name):
                raise invalid(f"Invalid JSON payload received. Unknown name or invalid value at '{name}'.")
        self._admit(body.get("resourceNames"))
        order, size = body.get("orderBy") or "timestamp asc", body.get("pageSize") or 50
        if order not in ("timestamp asc", "timestamp desc"):
            raise invalid('order_by must be "timestamp asc" or "timestamp desc".')
        if not 0 < size <= 1000:
            raise invalid("page_size must be from 0 to 1000.")
        fits = log_filter.parse_filter(body.get("filter", ""))
        search = str(zlib.crc32(f"{order}{body.get('filter')}".encode(errors="replace")))
        token = body.get("pageToken") or f"{search}/{time.monotonic() - self.delay}/{-self.empty_pages}"
        try:  # it names the search, what had arrived when that began, and how far it has come
            arrived, position = token.removeprefix(f"{search}/").split("/")
            until, start = float(arrived), int(position)
        except ValueError:
            raise invalid("page_token doesn't match arguments from the request.") from None
        if start < 0:
            return {"nextPageToken": f"{search}/{until}/{start + 1}"}
        found = [entry for written, entry in self._entries if written <= until and fits(entry)]
        found.sort(key=lambda entry: str(entry.get("timestamp")), reverse=order.endswith("desc"))
        following = f"{search}/{until}/{start + size}" if start + size < len(found) else None
        return merged({}, {"entries": found[start : start + size] or None, "nextPageToken": following})

    def _admit(self, resources: list[object] | None) -> None:
        if not resources:
            raise invalid("At least one resource name is required.")
        ours = (f"projects/{self._project}", f"projects/{PROJECT_NUMBER}")
        if not self.readable or any(resource not in ours for resource in resources):
            raise ApiError("PERMISSION_DENIED", "Permission denied for all log views.")
        while self._calls and self._calls[0] < time.monotonic() - 60:
            self._calls.popleft()
        if len(self._calls) >= self.calls_a_minute:
            raise ApiError(
                "RESOURCE_EXHAUSTED",
                "Quota exceeded for quota metric 'Read requests' and limit 'Read requests per minute' of "
                f"service 'logging.googleapis.com' for consumer 'project_number:{PROJECT_NUMBER}'.",
            )
        self._calls.append(time.monotonic())

    def _entry(self, log: str, service: str, method: str, path: str, id: str, payload: Json) -> Json:
        labels = {"project_id": self._project}
        _, _, _, place, collection, *_ = path.split("/")
        if service == _TPU:
            resource = {"type": "audited_resource", "labels": labels | {"service": service, "method": method}}
        elif collection == "instances":
            resource = {"type": "gce_instance", "labels": labels | {"instance_id": id, "zone": place}}
        else:
            labels |= {"instance_group_manager_id": id, "location": place}
            resource = {"type": "gce_instance_group_manager", "labels": labels}
        about = {"serviceName": service, "methodName": method, "resourceName": path}
        return {
            "protoPayload": {"@type": "type.googleapis.com/google.cloud.audit.AuditLog"} | about | payload,
            "insertId": secrets.token_hex(6),
            "resource": resource,
            "timestamp": timestamp(),
            "severity": "INFO",
            "logName": f"projects/{self._project}/logs/cloudaudit.googleapis.com%2F{log}",
        }
