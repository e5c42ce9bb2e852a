"""Who or what ended a TPU, from the audit log. A whole project may ask 60 times a minute, so never poll."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tpu_tui.cloud.shapes import WrongShape, timestamp
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json, Kind, Ref, Tpu, api_of
from tpu_tui.settings import Settings, region_of
from tpu_tui.text import iso_time, one_line

if TYPE_CHECKING:
    from tpu_tui.cloud.http import Http

ROLE = "roles/logging.viewer"
_LOGS = 'logName:("cloudaudit.googleapis.com%2Factivity" OR "cloudaudit.googleapis.com%2Fsystem_event")'
_MOST_PAGES = 5
_MOST_NAMES = 128  # a filter may have 20,000 characters
_CREATE_SECONDS = 10  # how far a create's entry may be from the create time of what it made
_Act = Literal["created", "deleted", "taken", "revived"]
# By the last word of a method's name, which is the same in every version of an API.
_ACTS: dict[str, _Act] = {
    **dict.fromkeys(("CreateNode", "CreateQueuedResource", "insert"), "created"),
    **dict.fromkeys(("DeleteNode", "DeleteQueuedResource", "delete"), "deleted"),
    **dict.fromkeys(("terminate", "preempted", "hostError", "terminateOnHostMaintenance"), "taken"),
    **dict.fromkeys(("restart", "StartNode", "automaticRestart", "start"), "revived"),
}
_GOOGLE = re.compile(
    r"system@google\.com|service-\d+@(cloud-tpu|compute-system|gcp-sa-tpu)\.iam\.gserviceaccount\.com"
)
_GROUP = re.compile(r"\d+@cloudservices\.gserviceaccount\.com")


@dataclass(frozen=True)
class End:
    cause: Literal["deleted", "taken"]  # by a person or their tool; by Google
    by: str  # the account, which an entry may leave out
    time: float


class _Deed(NamedTuple):
    time: float
    act: _Act
    by: str


class AuditLog:
    def __init__(self, settings: Settings, http: "Http") -> None:
        self._settings, self._http = settings, http

    def check(self) -> None:
        """Raises unless the log can be read."""
        self._page({"filter": _LOGS, "pageSize": 1})

    def how_it_ended(self, kind: Kind, ref: Ref, created: float | None, related: Sequence[str]) -> End | None:
        own, others = _paths(kind, ref, related)
        listed = others if len(others) <= _MOST_NAMES else [others[0].rpartition("/")[0]]
        wanted = " OR ".join(json.dumps(path.removesuffix("*")) for path in own + listed)
        terms = [_LOGS, f'protoPayload.serviceName="{api_of(kind)}.googleapis.com"']
        terms.append(f"protoPayload.resourceName:({wanted})")
        if created is not None:
            terms.append(f'timestamp>="{iso_time(created - _CREATE_SECONDS)}"')
        query = {"filter": " AND ".join(terms), "pageSize": 1000}
        entries: list[Any] = []
        for _ in range(_MOST_PAGES):  # an empty page with a token is not the end
            page = self._page(query)
            entries += page.get("entries") or ()
            deeds = sorted(_deeds(entries, own, others))
            born = created is None and any(deed.act == "created" for deed in deeds)
            if born or not page.get("nextPageToken"):
                return _first_end(_in_its_life(deeds, created))
            query["pageToken"] = page["nextPageToken"]
        raise CloudError(Failure.OUTAGE, "The audit log's search did not finish.", "Try again later.")

    def _page(self, query: Json) -> Json:
        project = self._settings.project
        body = {"resourceNames": [f"projects/{project}"], "orderBy": "timestamp desc", **query}
        try:
            with self._http.translating():
                page = self._http.request(
                    "POST", f"{self._settings.endpoints.logging}v2/entries:list", body=body
                )
                if page.keys() and not page.keys() & {"entries", "nextPageToken"}:
                    raise WrongShape("it has none of the fields that are due")
                if not isinstance(page.get("entries") or [], list):
                    raise WrongShape("entries is of the wrong type")
                return page
        except CloudError as error:
            if error.kind is Failure.PERMISSION and "roles/tpu.admin" in error.hint:
                message = f"Reading the audit log needs {ROLE}. {error.message}"
                raise CloudError(error.kind, message, error.hint.replace("roles/tpu.admin", ROLE)) from error
            raise


def related_names(tpu: Tpu) -> tuple[str, ...]:
    """What else its end may be logged under: a node's queued resource, a request's nodes, a slice's VMs."""
    if tpu.kind == "slice":
        return tuple(worker.name for worker in tpu.workers)
    return (tpu.queued_resource,) if tpu.queued_resource else tpu.node_names


def _paths(kind: Kind, ref: Ref, related: Sequence[str]) -> tuple[list[str], list[str]]:
    """How the resource's names end, and those of its parts. A `*` is the four letters that a group adds."""
    location, vms = f"/locations/{ref.zone}", f"/zones/{ref.zone}/instances"
    match kind:
        case "node":  # a queued resource creates and deletes its nodes with no entry of their own
            return [f"{location}/nodes/{ref.name}", *(f"{location}/queuedResources/{q}" for q in related)], []
        case "queued_resource":
            nodes = [f"{location}/nodes/{name}" for name in related or [ref.name]]
            return [f"{location}/queuedResources/{ref.name}"], nodes
        case "instance":
            return [f"{vms}/{ref.name}"], []
        case "slice":
            scopes = (f"/zones/{ref.zone}", f"/regions/{region_of(ref.zone)}")
            members = [f"{vms}/{name}" for name in related or [f"{ref.name}-*"]]
            return [f"{scope}/instanceGroupManagers/{ref.name}" for scope in scopes], members


def _deeds(entries: list[Any], own: list[str], parts: list[str]) -> Iterator[_Deed]:
    """What was done and has not failed, dated by when it was asked for."""
    calls: dict[tuple[_Act, str, str], list[tuple[float, Any]]] = {}
    for number, entry in enumerate(entries):
        act = _ACTS.get(_text(entry, "protoPayload.methodName").rpartition(".")[2])
        name = _text(entry, "protoPayload.resourceName")
        if act and (time := _time(entry)) and _is_about(name, act, own, parts):
            operation = _text(entry, "operation.id") or str(number)
            calls.setdefault((act, name.rpartition("/")[2], operation), []).append((time, entry))
    for (act, _, _), call in calls.items():
        if act != "taken" and any(_failed(entry) for _, entry in call):
            continue
        by = max(_text(entry, "protoPayload.authenticationInfo.principalEmail") for _, entry in call)
        if act == "deleted" and _GROUP.fullmatch(by):
            continue  # whoever told the group to is on the group's own entry
        cause = "taken" if act == "deleted" and _GOOGLE.fullmatch(by) else act
        yield _Deed(min(time for time, _ in call), cause, one_line(by)[:320])


def _is_about(name: str, act: _Act, own: list[str], parts: list[str]) -> bool:
    """The filter matches any part of a name, so `pod` also finds `pod-2`."""
    if name.endswith(tuple(own)):
        return True
    guessed = act != "deleted" and re.sub(r"-[a-z0-9]{4}$", "-*", name).endswith(tuple(parts))
    return act != "created" and (guessed or name.endswith(tuple(parts)))


def _in_its_life(deeds: list[_Deed], created: float | None) -> list[_Deed]:
    """Without what befell earlier and later namesakes. `created` is cut to a whole second."""
    creates = [deed.time for deed in deeds if deed.act == "created"]
    if created is None:
        return [deed for deed in deeds if deed.time > max(creates, default=math.inf)]
    before = [time for time in creates if time < created + 1]
    later = creates[len(before) :]
    if not before and later and later[0] < created + _CREATE_SECONDS:
        del later[0]  # its own, written a moment after the fact
    return [deed for deed in deeds if max([created, *before]) <= deed.time < min(later, default=math.inf)]


def _first_end(deeds: list[_Deed]) -> End | None:
    """Maintenance also reads as an end, until the TPU is brought back."""
    end = None
    for time, act, by in deeds:
        if act == "revived" and end and end.cause == "taken":
            end = None
        elif end is None and (act == "deleted" or act == "taken"):
            end = End(act, by, time)
    return end


def _failed(entry: Any) -> bool:
    return _text(entry, "severity") == "ERROR" or bool(_field(entry, "protoPayload.status.code"))


def _time(entry: Any) -> float:
    try:
        time = timestamp(_field(entry, "timestamp"))
    except WrongShape:
        return 0
    return float(time.seconds + time.nanos / 1e9)


def _text(entry: Any, path: str) -> str:
    value = _field(entry, path)
    return value if isinstance(value, str) else ""


def _field(value: Any, path: str) -> Any:
    """No entry of the Cloud TPU API is published whole, so any field may be absent or of another type."""
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
