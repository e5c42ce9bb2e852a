"""The audit log, and searches of it."""

import operator
import re
import secrets
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any

from tpu_tui.sim.records import LOOPBACK, PROJECT_NUMBER, ApiError, Json, Request, invalid, merged, timestamp

# The part of Cloud Logging's query language that searches of the audit log use. The rest is refused.


Test = Callable[[Json], bool]
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[<>!]=|[=:<>()]|[^\s"=:<>!()]+|\S')
_ORDERS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_ORDERS |= {">": operator.gt, ">=": operator.ge}
_FILTER_FIELDS = ("protoPayload", "resource", "operation", "logName", "severity", "timestamp", "insertId")
_SEVERITIES = ("DEFAULT", "DEBUG", "INFO", "NOTICE", "WARNING", "ERROR", "CRITICAL", "ALERT", "EMERGENCY")
_LONGEST = 20_000


def parse_filter(text: str) -> Test:
    if len(text) > _LONGEST:
        raise invalid(f"The filter is longer than {_LONGEST} characters.")
    tokens = ["(", *_TOKEN.findall(text), ")"][::-1]
    try:
        test = _term(tokens, None) if text.strip() else lambda entry: True
    except (IndexError, RecursionError):
        raise _unparseable("the end") from None
    if tokens and text.strip():
        raise _unparseable(tokens[-1])
    return test


def _term(tokens: list[str], comparing: tuple[str, str] | None) -> Test:
    """`comparing` is the field and the operator before a bracket, as in `a=("b" OR "c")`."""
    token = tokens.pop()
    if token == "NOT":
        negated = _term(tokens, comparing)
        return lambda entry: not negated(entry)
    if token == "(":
        clauses = [[_term(tokens, comparing)]]
        while tokens[-1] != ")":  # OR binds tighter than AND, which may be left out
            joint = tokens.pop() if tokens[-1] in ("AND", "OR") else "AND"
            if joint == "AND":
                clauses.append([])
            clauses[-1].append(_term(tokens, comparing))
        tokens.pop()
        return lambda entry: all(any(test(entry) for test in clause) for clause in clauses)
    if token in ("AND", "OR") or not re.fullmatch(r'".*"|[\w.*-]+', token):
        raise _unparseable(token)
    if comparing is None and tokens[-1] in (":", *_ORDERS):
        return _term(tokens, (token, tokens.pop()))
    value = re.sub(r"\\(.)", r"\1", token[1:-1]) if token.startswith('"') else token
    if comparing is None:
        return lambda entry: value.lower() in str(entry).lower()
    return _comparison(*comparing, "" if token == "*" else value)


def _comparison(path: str, sign: str, value: str) -> Test:
    if path.partition(".")[0] not in _FILTER_FIELDS:
        raise invalid(f"Field not found: '{path}'.")
    keys: dict[str, Callable[[str], Any]] = {"timestamp": _instant, "severity": _SEVERITIES.index}
    key = str.lower if sign == ":" else keys.get(path, str.lower)
    try:
        wanted = key(value)
    except ValueError:
        raise invalid(f"Invalid value for {path}: '{value}'.") from None

    def test(entry: Json) -> bool:
        found: Any = entry
        for name in path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found is not None and bool(_ORDERS.get(sign, operator.contains)(key(str(found)), wanted))

    return test


def _instant(text: str) -> datetime:
    instant = datetime.fromisoformat(text if "T" in text else f"{text}T00:00:00Z")
    if instant.tzinfo is None:
        raise ValueError(text)
    return instant


def _unparseable(near: str) -> ApiError:
    return invalid(f"Unparseable filter: syntax error at {near}")


# The project's audit log, and Cloud Logging's `entries:list`. Callers hold the cloud's lock.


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
        self.enabled = True  # the Cloud Logging API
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
        fits = parse_filter(body.get("filter", ""))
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
        if not self.enabled:
            raise ApiError(
                "PERMISSION_DENIED",
                f"Cloud Logging API has not been used in project {self._project} before or it is disabled.",
                ErrorInfo={"reason": "SERVICE_DISABLED", "domain": "googleapis.com"},
            )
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
