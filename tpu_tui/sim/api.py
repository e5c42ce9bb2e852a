"""Answers one request: faults, credentials, then the read or the change."""

import json
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from email.message import Message

from tpu_tui.sim import node_calls, queued_calls, routes, schema
from tpu_tui.sim.catalog import RUNTIMES, offered
from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.errors import ApiError, invalid, not_found
from tpu_tui.sim.faults import error_for
from tpu_tui.sim.identity import Identity
from tpu_tui.sim.records import PROJECT_NUMBER, Json, Request
from tpu_tui.sim.resources import Resource

Reply = tuple[int, str]
_KEPT_REQUESTS = 100_000
_CHANGES = {
    "create": node_calls.create,
    "delete": node_calls.delete,
    "start": node_calls.start,
    "stop": node_calls.stop,
    "patch": node_calls.patch,
    "create_queued": queued_calls.create,
    "delete_queued": queued_calls.delete,
}


class Api:
    """Its public attributes may be changed at any time."""

    def __init__(self, cloud: Cloud) -> None:
        self.requests: list[Request] = []
        self.on_request: Callable[[Request, str], object] | None = None
        self.latency = 0.0
        self.page_size = 100
        self.max_page_size = 1000
        self.unreachable: set[str] = set()
        self.wildcard = True
        self.publish_host_keys = True
        self.project_metadata: dict[str, str] = {}
        self._cloud = cloud
        self._lock = cloud.clock.lock
        self._identity = Identity()

    def _respond(self, method: str, target: str, headers: Message, payload: bytes) -> Reply | None:
        """None means that the connection closes with no reply."""
        request, project = routes.parse(method, target, headers, payload)
        with self._lock:
            if request.verb == "operation" and (operation := self._cloud.operations.get(request.name or "")):
                request = replace(request, name=operation.target_name)
            self.requests.append(request)
            del self.requests[:-_KEPT_REQUESTS]
        if hook := self.on_request:
            hook(request, "before")
        time.sleep(self.latency)
        with self._lock:
            fault = self._cloud.faults.take(request, in_operation=False)
            lost = fault in ("lost_request", "lost_reply")
            reply = (
                None if fault == "lost_request" else self._reply(request, project, None if lost else fault)
            )
        if hook := self.on_request:
            hook(request, "after")
        return None if lost else reply

    def _reply(self, request: Request, project: str | None, fault: str | None) -> Reply:
        if request.verb == "token" and fault == "unauthenticated":
            refusal = {"error": "invalid_grant", "error_description": "Token has been expired or revoked."}
            return 400, json.dumps(refusal)
        try:
            if fault := fault or self._obstacle(request, project):
                raise error_for(fault, project or self._cloud.project, request.zone, request.verb)
            answer = self._answer(request, request.zone or "", request.name or "")
        except ApiError as error:
            return error.http_code, json.dumps(error.on_call())
        return 200, answer if isinstance(answer, str) else json.dumps(answer)

    def _obstacle(self, request: Request, project: str | None) -> str | None:
        if request.verb != "token" and not self._identity.accepts(request.headers.get("Authorization", "")):
            return "unauthenticated"
        if project not in (None, self._cloud.project, PROJECT_NUMBER):
            return "permission"
        if request.zone == "-":
            if not (self.wildcard and request.verb in ("list", "list_queued")):
                raise invalid("Invalid location '-': this call needs a zone.")
        elif request.zone in self.unreachable:
            return "outage"
        elif request.zone and request.zone not in self._cloud.zones:
            return "zone_unavailable"
        return None

    def _answer(self, request: Request, zone: str, name: str) -> Json | str:
        cloud = self._cloud
        match request.verb:
            case verb if verb in _CHANGES:
                return _CHANGES[verb](cloud, request, zone, name).data
            case "list":
                return self._list(request, "nodes", cloud.nodes)
            case "list_queued":
                return self._list(request, "queuedResources", cloud.queued)
            case "get":
                return cloud.node(zone, name).encoded(*_view(request))
            case "get_queued":
                return cloud.queued_resource(zone, name).encoded(*_view(request))
            case "operation" if operation := cloud.operations.get(request.path.rpartition("/")[2]):
                return operation.data
            case "guest_attributes":
                return self._guest_attributes(request.body or {}, zone, name)
            case "catalog":
                return self._catalog(request, zone, name)
            case "project":
                items = [{"key": key, "value": value} for key, value in self.project_metadata.items()]
                metadata = {"kind": "compute#metadata"} | ({"items": items} if items else {})
                return {"kind": "compute#project", "name": cloud.project, "commonInstanceMetadata": metadata}
            case "oslogin" if request.method == "GET":
                return self._identity.login_profile(name)
            case "oslogin":
                return self._identity.import_key(name, request.body or {})
            case "token":
                return self._identity.issue_token()
        raise not_found(request.path.removeprefix("/v2/"))

    def _list(self, request: Request, field: str, resources: Mapping[tuple[str, str], Resource]) -> str:
        found = {
            f"{zone}/{name}": resource
            for (zone, name), resource in resources.items()
            if request.zone in ("-", zone) and zone not in self.unreachable
        }
        view = _view(request)
        unreachable = sorted(self.unreachable) if request.zone == "-" else []
        return self._page(request, field, sorted(found), lambda key: found[key].encoded(*view), unreachable)

    def _page(
        self, request: Request, field: str, keys: list[str], encode: Callable[[str], str], missing: list[str]
    ) -> str:
        """A token holds the last key served, so a change between pages neither skips nor repeats a row."""
        try:
            size = int(request.query.get("pageSize", 0))
            last = bytes.fromhex(request.query.get("pageToken", "")).decode()
        except ValueError:
            raise invalid("Invalid page size or page token.") from None
        size = min(size if size > 0 else self.page_size, self.max_page_size)
        rest = [key for key in keys if key > last]
        parts = [f'"{field}": [{", ".join(map(encode, rest[:size]))}]'] if rest else []
        if len(rest) > size:
            parts.append(f'"nextPageToken": "{rest[size - 1].encode().hex()}"')
        if missing:
            parts.append(f'"unreachable": {json.dumps(missing)}')
        return f"{{{', '.join(parts)}}}"

    def _catalog(self, request: Request, zone: str, name: str) -> Json | str:
        location = self._cloud.location
        entries: dict[str, Json]
        if not zone:
            field = "locations"
            entries = {each: {"name": location(each), "locationId": each} for each in self._cloud.zones}
        elif "/runtimeVersions" in request.path:
            field = "runtimeVersions"
            entries = {
                each: {"name": f"{location(zone)}/{field}/{each}", "version": each} for each in RUNTIMES
            }
        else:
            field = "acceleratorTypes"
            entries = {
                shape.type: {"name": f"{location(zone)}/{field}/{shape.type}", "type": shape.type}
                | schema.shown(
                    {"acceleratorConfigs": [shape.config]}, schema.ACCELERATOR_TYPE, *_view(request)
                )
                for shape in offered(self._cloud.zones[zone])
            }
        if not name:
            return self._page(request, field, sorted(entries), lambda key: json.dumps(entries[key]), [])
        if name not in entries:
            raise not_found(f"{location(zone)}/{field}/{name}")
        return entries[name]

    def _guest_attributes(self, body: Json, zone: str, name: str) -> Json:
        schema.check(body, schema.GUEST_QUERY, "request")
        node, workers = self._cloud.node(zone, name), self._cloud.workers
        every = [str(index) for index in range(node.shape.workers)]
        asked = [worker for worker in body.get("workerIds") or () if worker] or every
        if not set(asked) <= set(every):
            raise invalid(f"The node has no worker among {asked}.")
        path = body.get("queryPath") or ""
        replies = []
        for index in map(int, asked):
            values = {("deviceInfo", "hostname"): node.hostname(index)}
            if workers and self.publish_host_keys:
                values["hostkeys", "ssh-ed25519"] = workers.of(node)[index].published_key
            items = [
                {"namespace": namespace, "key": key, "value": value}
                for (namespace, key), value in values.items()
                if f"{namespace}/{key}".startswith(path)
            ]
            replies.append({"queryValue": {"items": items} if items else {}})
        return {"guestAttributes": replies}


def _view(request: Request) -> tuple[bool, bool]:
    """Whether enums go out as numbers, and whether alpha-only fields show."""
    return "enum-encoding=int" in request.query.get("$alt", ""), request.path.startswith("/v2alpha1/")
