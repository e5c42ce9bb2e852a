"""Answers the calls that change nothing."""

import hashlib
import json
from collections.abc import Callable, Mapping

from tpu_tui.sim.catalog import RUNTIMES, offered
from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.records import Json, Request, invalid, merged, not_found
from tpu_tui.sim.tpu import schema
from tpu_tui.sim.tpu.resources import Operation, Resource

_TPU_METADATA = "type.googleapis.com/google.cloud.tpu.v2.OperationMetadata"


class Reads:
    """Its public attributes may be changed at any time. Most choose between forms that the service has."""

    def __init__(self, cloud: Cloud) -> None:
        self.page_size = 100
        self.max_page_size = 1000
        self.unreachable: set[str] = set()
        self.unreachable_as_paths = False  # else as zone ids
        self.done_false = False  # else a running operation has no `done`
        self.tpu_operation_metadata = False  # else of the google.cloud.common type
        self.hide_health = False  # READY without HEALTHY
        self.hide_metadata_on_nodes = False  # a queued request's labels and metadata
        self.hide_metadata_on_requests = False  # the same, on the request as well as on its nodes
        self.publish_host_keys = True
        self.project_metadata: dict[str, str] = {}
        self._cloud = cloud

    @property
    def project_fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.project_metadata).encode()).hexdigest()[:12]

    def _resources(self, collection: str, stale: bool) -> Mapping[tuple[str, str], Resource]:
        if stale:
            return self._cloud.earlier(collection)
        return self._cloud.nodes if collection == "nodes" else self._cloud.queued

    def _path(self, request: Request, collection: str) -> str:
        return f"{self._cloud.location(request.zone or '')}/{collection}/{request.name}"

    def _get(self, request: Request, collection: str, stale: bool) -> str:
        resource = self._resources(collection, stale).get((request.zone or "", request.name or ""))
        if resource is None:
            raise not_found(self._path(request, collection))
        return self._encoded(resource, request)

    def _list(self, request: Request, collection: str, stale: bool) -> str:
        found = {
            f"{zone}/{name}": resource
            for (zone, name), resource in self._resources(collection, stale).items()
            if request.zone in ("-", zone) and zone not in self.unreachable
        }
        silent = sorted(self.unreachable) if request.zone == "-" else []
        if self.unreachable_as_paths:
            silent = [self._cloud.location(zone) for zone in silent]
        return self._page(
            request, collection, sorted(found), lambda key: self._encoded(found[key], request), silent
        )

    def _operation(self, operation: Operation, stale: bool = False) -> Json:
        data = operation.running if stale or operation.stuck else operation.data
        if self.done_false:
            data = {"done": False} | data
        if self.tpu_operation_metadata:
            data = data | {"metadata": data["metadata"] | {"@type": _TPU_METADATA}}
        if "response" in data:
            data = data | {"response": self._without_hidden(data["response"])}
        return data

    def _encoded(self, resource: Resource, request: Request) -> str:
        if self.hide_health or self.hide_metadata_on_nodes or self.hide_metadata_on_requests:
            resource = resource.showing(self._without_hidden(resource.data))
        return resource.encoded(*_view(request))

    def _without_hidden(self, data: Json) -> Json:
        if self.hide_health and data.get("health") == "HEALTHY":
            data = merged(data, {"health": None})
        if "queuedResource" in data and (self.hide_metadata_on_nodes or self.hide_metadata_on_requests):
            data = _without_metadata(data)
        if "tpu" in data and self.hide_metadata_on_requests:
            specs = [spec | {"node": _without_metadata(spec["node"])} for spec in data["tpu"]["nodeSpec"]]
            data = data | {"tpu": {"nodeSpec": specs}}
        return data

    def _project(self) -> Json:
        items = [{"key": key, "value": value} for key, value in self.project_metadata.items()]
        metadata = merged(
            {"kind": "compute#metadata", "fingerprint": self.project_fingerprint}, {"items": items or None}
        )
        return {"kind": "compute#project", "name": self._cloud.project, "commonInstanceMetadata": metadata}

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
    return "enum-encoding=int" in request.query.get("$alt", ""), request.alpha


def _without_metadata(node: Json) -> Json:
    """SSH keys stay: they are written to the node itself, after the request."""
    keys = {key: value for key, value in node.get("metadata", {}).items() if key == "ssh-keys"}
    return merged(node, {"labels": None, "metadata": keys or None})
