"""Who did what to a TPU, from the audit log. A whole project may ask 60 times a minute, so never poll."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tpu_tui.cloud.shapes import WrongShape, timestamp
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Kind, Ref, Tpu, api_of
from tpu_tui.settings import Settings, region_of
from tpu_tui.text import iso_time, one_line

if TYPE_CHECKING:
    from tpu_tui.cloud.http import Http

ROLE = "roles/logging.viewer"
_LOGS = 'logName:("cloudaudit.googleapis.com%2Factivity" OR "cloudaudit.googleapis.com%2Fsystem_event")'
MOST_PAGES = 5
_MOST_NAMES = 128  # a filter may have 20,000 characters
_LONGEST_NAMES = 15_000  # characters of those
_LONGEST_TEXT = 320
_KINDS: dict[str, Kind] = {
    "nodes": "node",
    "queuedResources": "queued_resource",
    "instances": "instance",
    "instanceGroupManagers": "slice",
}
_RESOURCE = re.compile(rf"/(?:locations|zones|regions)/([^/]+)/({'|'.join(_KINDS)})/([^/]+)\Z")
_TPU_MACHINE = re.compile(r"(?:^|/)(?:ct[0-9]|tpu)[^/]*\Z")
_CREATE_SECONDS = 10  # how far a create's entry may be from the create time of what it made
# By the last word of a method's name, which is the same in every version of an API.
_EVENTS = {
    **dict.fromkeys(("CreateNode", "CreateQueuedResource", "insert"), "created"),
    **dict.fromkeys(("DeleteNode", "DeleteQueuedResource", "delete"), "deleted"),
    **dict.fromkeys(("StopNode", "stop", "guestTerminate"), "stopped"),
    **dict.fromkeys(("StartNode", "start"), "started"),
    **dict.fromkeys(("UpdateNode", "setLabels", "setMetadata", "attachDisk", "detachDisk"), "updated"),
    **dict.fromkeys(("setDeletionProtection", "resize"), "updated"),
    **dict.fromkeys(("ResetQueuedResource", "reset"), "reset"),
    **dict.fromkeys(("terminate", "hostError", "terminateOnHostMaintenance"), "terminated"),
    **dict.fromkeys(("restart", "automaticRestart", "recreateInstance"), "restarted"),
    **dict.fromkeys(("deferredDelete", "deferredStop"), "expired"),
    "preempted": "preempted",
}
_GOOGLES_OWN = ("terminated", "preempted", "expired", "restarted")
_Act = Literal["created", "deleted", "taken", "revived"]
_ACTS: dict[str, _Act] = {
    "created": "created",
    "deleted": "deleted",
    **dict.fromkeys(("terminated", "preempted"), "taken"),
    **dict.fromkeys(("restarted", "started"), "revived"),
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


@dataclass(frozen=True)
class Call:
    """One thing that someone asked for, or that Google did."""

    time: float  # when it was asked for
    ended: float
    path: str
    kind: Kind
    ref: Ref  # a regional group has its region for a zone
    method: str
    event: str  # as the history calls it
    by: str  # the account, which an entry may leave out
    by_google: bool
    operation: str
    outcome: Literal["done", "failed", "open"]
    detail: str  # why it failed, or why Google ended it
    makes_tpu: bool  # Compute Engine's other entries do not tell a TPU from any other VM


@dataclass(frozen=True)
class Found:
    calls: Sequence[Call] = ()  # oldest first
    pages: int = 0  # how many of the project's calls it took
    problem: TpuTuiError | None = None  # why there may be more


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
        for _ in range(MOST_PAGES):  # an empty page with a token is not the end
            page = self._page(query)
            entries += page.get("entries") or ()
            deeds = sorted(_deeds(entries, own, others))
            born = created is None and any(deed.act == "created" for deed in deeds)
            if born or not page.get("nextPageToken"):
                return _first_end(_in_its_life(deeds, created))
            query["pageToken"] = page["nextPageToken"]
        raise CloudError(Failure.OUTAGE, "The audit log's search did not finish.", "Try again later.")

    def search(self, names: Sequence[str], zones: Sequence[str], since: float) -> Found:
        """The newest calls, at least about what begins with one of `names`; a leading `*` is any beginning.

        Trouble ends the search, and what it has found by then is kept.
        """
        query = {"filter": " AND ".join(_search_terms(names, zones, since)), "pageSize": 1000}
        entries: list[Any] = []
        pages, problem = 0, None
        try:
            while not pages or query["pageToken"]:  # an empty page with a token is not the end
                if pages == MOST_PAGES:
                    message = f"The search of the audit log was cut after {MOST_PAGES} calls."
                    raise TpuTuiError(message, "Narrow it: tpu-tui history --audit TPU --since 12h")
                pages += 1
                page = self._page(query)
                entries += page.get("entries") or ()
                query["pageToken"] = page.get("nextPageToken")
        except TpuTuiError as error:
            problem = error
        calls = (call for call in _calls(entries) if not (call.kind == "instance" and _by_a_group(call)))
        return Found(sorted(calls, key=lambda call: call.time), pages, problem)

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
            if error.kind is Failure.RATE_LIMIT:
                error.hint = "The whole project may read its logs 60 times a minute. Try again in a minute."
            elif error.kind is Failure.API_DISABLED:  # for a reply that names no service
                error.hint = error.hint.replace("enable tpu.", "enable logging.")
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


def _search_terms(names: Sequence[str], zones: Sequence[str], since: float) -> Iterator[str]:
    def any_of(field: str, values: Iterable[str]) -> str:
        return f"protoPayload.{field}:({' OR '.join(map(json.dumps, values))})"

    yield from (_LOGS, f'timestamp>="{iso_time(since)}"', any_of("methodName", _EVENTS))
    yield 'protoPayload.serviceName=("tpu.googleapis.com" OR "compute.googleapis.com")'
    yield any_of("resourceName", (f"/{collection}/" for collection in _KINDS))
    # What groups do to their VMs would fill the pages, in a project that has a cluster.
    by_group = any_of("authenticationInfo.principalEmail", ["@cloudservices.gserviceaccount.com"])
    yield f"NOT ({by_group} AND {any_of('resourceName', ['/instances/'])})"
    if zones:
        places = dict.fromkeys(place for zone in zones for place in (zone, region_of(zone)))
        yield any_of("resourceName", (f"/{place}/" for place in places))
    pieces = [name[1:] for name in names if name.startswith("*")]
    starts = [f"/{each}/{name}" for name in names if not name.startswith("*") for each in _KINDS]
    if names and all(pieces) and len(named := any_of("resourceName", pieces + starts)) < _LONGEST_NAMES:
        yield named


def _calls(entries: list[Any]) -> Iterator[Call]:
    """A call usually has two entries, of which the last has its outcome."""
    joined: dict[tuple[str, ...], list[Any]] = {}
    for number, entry in enumerate(entries):
        method = _text(entry, "protoPayload.methodName").rpartition(".")[2]
        resource = _RESOURCE.search(_text(entry, "protoPayload.resourceName"))
        if method in _EVENTS and resource and _time(entry):
            operation = _text(entry, "operation.id") or str(number)
            joined.setdefault((method, resource[0], operation), []).append(entry)
    for (method, path, _), parts in joined.items():
        yield _call(method, path, parts)


def _call(method: str, path: str, entries: list[Any]) -> Call:
    def said(field: str) -> str:
        return _short(max(_text(entry, field) for entry in entries))

    def marked(place: str) -> bool:
        return any(_field(entry, f"operation.{place}") is True for entry in entries)

    *_, zone, collection, name = path.split("/")
    event, by = _EVENTS[method], said("protoPayload.authenticationInfo.principalEmail")
    googles = event in _GOOGLES_OWN
    failed = not googles and any(map(_failed, entries))
    if event == "deleted" and _GOOGLE.fullmatch(by) and not failed:
        event = "terminated"
    times = [_time(entry) for entry in entries]
    return Call(
        time=min(times),
        ended=max(times),
        path=path,
        kind=_KINDS[collection],
        ref=Ref(_short(zone), _short(name)),
        method=method,
        event=event,
        by=by,
        by_google=googles or bool(_GOOGLE.fullmatch(by)),
        operation=said("operation.id"),
        outcome="failed" if failed else "open" if marked("first") and not marked("last") else "done",
        detail=said("protoPayload.status.message" if failed else "protoPayload.metadata.terminateReason"),
        makes_tpu=bool(_TPU_MACHINE.search(said("protoPayload.request.machineType"))),
    )


def _by_a_group(call: Call) -> bool:
    """Whoever told the group to is on the group's own entry."""
    return bool(_GROUP.fullmatch(call.by))


def _deeds(entries: list[Any], own: list[str], parts: list[str]) -> Iterator[_Deed]:
    """What was done and has not failed, dated by when it was asked for."""
    for call in _calls(entries):
        act = _ACTS.get(call.event)
        if not act or call.outcome == "failed" or (act == "deleted" and _by_a_group(call)):
            continue
        if _is_about(call.path, act, own, parts):
            yield _Deed(call.time, act, call.by)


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
    return float(time.seconds + time.nanos / 1e9) if 0 < time.seconds < 1e11 else 0


def _short(text: str) -> str:
    return one_line(text)[:_LONGEST_TEXT]


def _text(entry: Any, path: str) -> str:
    value = _field(entry, path)
    return value if isinstance(value, str) else ""


def _field(value: Any, path: str) -> Any:
    """No entry of the Cloud TPU API is published whole, so any field may be absent or of another type."""
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
