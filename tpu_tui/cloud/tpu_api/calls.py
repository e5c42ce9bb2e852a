"""The Cloud TPU API's calls. Each blocks, has a timeout, and fails with a CloudError.

A reply of the wrong shape, or about something other than what was asked for, is an outage.
"""

import re
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from tpu_tui.clock import Clock
from tpu_tui.cloud import failures
from tpu_tui.cloud.changes import Change
from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import Reading, WrongShape, parse, snake_case
from tpu_tui.cloud.source import Operation, Waits
from tpu_tui.cloud.tpu_api import alpha, replies, specs
from tpu_tui.errors import CloudError, Failure
from tpu_tui.loading import bulk_import
from tpu_tui.model import Json, Kind, Ref, Tpu, WorkerIdentity
from tpu_tui.settings import Settings
from tpu_tui.text import natural_key, printable

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.library import Library

_COLLECTIONS = {"node": "nodes", "queued_resource": "queuedResources"}
_PAGE_SIZE = 500
_MOST_FRUITLESS_PAGES = 100
_NAME = re.compile(r"projects/([^/]+)/locations/([^/]+)/([^/]+)/([^/]+)")
_IMPORTING = threading.Lock()  # two threads that import one package at once can each see half of it


class Calls:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self.settings = settings
        self.project = settings.require_project()
        self.http = Http(settings)
        self.waits = Waits(settings, clock)
        self._library: Library | None = None

    def account(self) -> str:
        """The email of whoever is logged in, where that is known."""
        return self.http.account()

    def listing(self, kind: Kind, zone: str) -> tuple[list[Tpu], list[str]]:
        """What is in a zone, or in all of them (`-`), and the zones that did not answer."""
        library, collection = self._loaded_library(), _COLLECTIONS[kind]
        request = {"parent": self._location(zone), "page_size": _PAGE_SIZE}
        with self.http.translating():
            entries, unreachable = _every_page(
                lambda token: library.page(kind, request | {"page_token": token}), collection
            )
            for entry in entries:
                self._require_name(entry.name, zone, collection)
            return [replies.from_message(kind, entry, self.project) for entry in entries], unreachable

    def zones(self) -> list[str]:
        return sorted(self._names(f"projects/{self.project}", "locations"))

    def accelerator_types(self, zone: str) -> list[str]:
        return sorted(self._names(self._location(zone), "acceleratorTypes"), key=natural_key)

    def runtime_versions(self, zone: str) -> list[str]:
        return sorted(self._names(self._location(zone), "runtimeVersions"), key=natural_key)

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        """None means that the API confirmed there is no such resource, never that the read failed."""
        try:
            raw, message = self._get("v2", kind, ref)
            with self.http.translating():
                return Reading(replies.from_message(kind, message, self.project), raw)
        except CloudError as error:
            if error.kind is Failure.NOT_FOUND:
                return None
            raise

    def node(self, ref: Ref) -> Reading | None:
        return self.read("node", ref)

    def alpha_view(self, kind: Kind, ref: Ref) -> Json:
        """The resource as v2alpha1 shows it, with the settings that v2 hides."""
        return self._get("v2alpha1", kind, ref)[0]

    def alpha_message(self, kind: Kind, ref: Ref) -> Any:
        return self._get("v2alpha1", kind, ref)[1]

    def alpha_listing(self, kind: Kind, zone: str) -> list[Any]:
        """As plain JSON, since the library has none of the fields that this is read for."""
        collection = _COLLECTIONS[kind]
        url = self._url("v2alpha1", f"{self._location(zone)}/{collection}")
        shape = replies.page(collection, replies.ALPHA_RESOURCES[kind])

        def fetch(token: str) -> Any:
            return parse(self.http.request("GET", url, _page_params(token)), shape, may_be_empty=True)

        with self.http.translating():
            return _every_page(fetch, collection)[0]

    def disk_type(self, path: str) -> str:
        """Such as `pd-balanced`. Compute Engine keeps the disks."""
        reply = self.http.request("GET", f"{self.settings.endpoints.compute}{quote(path)}")
        with self.http.translating():
            return _last_part(parse(reply, replies.DISK).type)

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        """Each worker's host name and keys. The reply identifies workers by position alone."""
        body = {"workerIds": [str(worker.number) for worker in tpu.workers]}
        reply = self.call("POST", f"{self.node_path(tpu.ref)}:getGuestAttributes", body=body)
        with self.http.translating():
            entries = parse(reply, replies.GUEST_ATTRIBUTES, may_be_empty=True).guest_attributes
        if len(entries) != len(tpu.workers):
            return [WorkerIdentity()] * len(tpu.workers)
        return [_identity(entry.query_value.items) for entry in entries]

    def send(self, change: Change) -> Json:
        """Start a change, and return its operation."""
        path = self._path(change.kind, change.ref)
        if change.verb == "create":
            id_parameter = "nodeId" if change.kind == "node" else "queuedResourceId"
            url = self._url("v2alpha1" if change.alpha else "v2", path.rpartition("/")[0])
            body = alpha.as_sent(change.body) if change.alpha else change.body
            reply = self.http.request("POST", url, {id_parameter: change.ref.name}, body)
        elif change.verb == "update":
            reply = self._patch(change)
        elif change.verb == "delete":
            reply = self.call("DELETE", path, {"force": "true"} if change.force else None)
        else:
            reply = self.call("POST", f"{path}:{change.verb}", body={})
        collection = _COLLECTIONS[change.kind]
        with self.http.translating():
            target = self._parse_operation(reply).metadata.target
            if f"/{collection}/" in target:  # the field is optional, and its form is not promised
                self._require_name(
                    target[target.find("projects/") :], change.ref.zone, collection, change.ref.name
                )
        return reply

    def poll(self, operation: str, *, creating: bool) -> Operation:
        reply = self.call("GET", operation)
        with self.http.translating():
            if _last_part(self._parse_operation(reply).name) != _last_part(operation):
                raise WrongShape("it is about another operation")
        return self._state(reply, creating=creating)

    def finish(self, operation: Json, shows: Callable[[], bool]) -> None:
        with self.http.translating():
            name = self._parse_operation(operation).name

        def poll() -> Operation:
            if operation.get("done"):  # then Google need not have kept it
                return self._state(operation, creating=False)
            return self.poll(name, creating=False)

        self.waits.finish(poll, shows, self.settings.wait_timeout)

    def call(
        self, method: str, path: str, params: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        return self.http.request(method, self._url("v2", path), params, body)

    def node_path(self, ref: Ref) -> str:
        return self._path("node", ref)

    def _location(self, zone: str) -> str:
        return f"projects/{self.project}/locations/{quote(zone, safe='')}"

    def _path(self, kind: Kind, ref: Ref) -> str:
        return f"{self._location(ref.zone)}/{_COLLECTIONS[kind]}/{quote(ref.name, safe='')}"

    def _url(self, version: str, path: str) -> str:
        return f"{self.settings.endpoints.tpu}{version}/{path}"

    def _get(self, version: str, kind: Kind, ref: Ref) -> tuple[Json, Any]:
        """A resource's JSON, and the same as a checked message."""
        raw = self.http.request("GET", self._url(version, self._path(kind, ref)))
        shapes = replies.RESOURCES if version == "v2" else replies.ALPHA_RESOURCES
        with self.http.translating():
            resource = parse(raw, shapes[kind])
            self._require_name(resource.name, ref.zone, _COLLECTIONS[kind], ref.name)
        return raw, resource

    def _patch(self, change: Change) -> Json:
        """A node has no etag, so it is read at the last moment: an SSH key may just have been added."""
        node = Calls.read(self, change.kind, change.ref)
        if node is None or node.tpu.id != change.target_id:  # the next look settles what has happened
            raise failures.failure(Failure.BUSY, f"{change.ref.name} has just changed.", self.project)
        patch = specs.patch_of(node.raw, change.edit)
        mask = ",".join(map(snake_case, patch))
        return self.call("PATCH", self.node_path(change.ref), {"updateMask": mask}, patch)

    def _names(self, parent: str, collection: str) -> list[str]:
        def fetch(token: str) -> Any:
            reply = self.call("GET", f"{parent}/{collection}", _page_params(token))
            return parse(reply, replies.page(collection), may_be_empty=True)

        with self.http.translating():
            entries, unreachable = _every_page(fetch, collection)
            if unreachable and not entries:
                raise WrongShape(f"Google could not reach {unreachable[0]}")
            if not all(_last_part(entry.name) for entry in entries):
                raise WrongShape("an entry has no name")
        return [_last_part(entry.name) for entry in entries]

    def _parse_operation(self, reply: Json) -> Any:
        operation = parse(reply, replies.OPERATION)
        self._require_name(operation.name, "-", "operations")
        if operation.HasField("error") and not (operation.error.code or operation.error.message):
            raise WrongShape("its error is empty")
        return operation

    def _state(self, operation: Json, *, creating: bool) -> Operation:
        if "error" in operation:
            return Operation(
                error=failures.from_operation(operation["error"], self.project, creating=creating)
            )
        result = dict(operation.get("response", {}))
        return Operation(bool(operation.get("done")), created_id=str(result.get("id", "")), result=result)

    def _require_name(self, path: str, zone: str, collection: str, name: str | None = None) -> None:
        found = _NAME.fullmatch(path)
        if not found or found[3] != collection:
            raise WrongShape(f"it does not name one of the {collection}")
        # A project has an id and a number, and we know only one of them.
        same_project = found[1] == self.project or found[1].isdigit() != self.project.isdigit()
        if not (same_project and zone in ("-", found[2]) and name in (None, found[4])):
            raise WrongShape("it is about something else")

    def _loaded_library(self) -> "Library":
        with _IMPORTING:
            if self._library is None:
                with bulk_import():
                    from tpu_tui.cloud.tpu_api.library import Library
                self._library = Library(self.http, self.settings.endpoints.tpu)
            return self._library


def _page_params(token: str) -> dict[str, str]:
    return {"pageSize": str(_PAGE_SIZE)} | ({"pageToken": token} if token else {})


def _every_page(fetch: Callable[[str], Any], collection: str) -> tuple[list[Any], list[str]]:
    """The entries of all pages, and the zones that did not answer. `fetch` takes a page token."""
    entries: dict[str, Any] = {}
    unreachable: list[str] = []
    tokens: set[str] = set()
    token, fruitless = "", 0
    while True:
        page, known = fetch(token), len(entries)
        entries.update((entry.name, entry) for entry in getattr(page, snake_case(collection)))
        unreachable += map(_last_part, page.unreachable)
        token = page.next_page_token
        if not token:
            return list(entries.values()), unreachable
        fruitless = 0 if len(entries) > known else fruitless + 1
        if token in tokens or fruitless > _MOST_FRUITLESS_PAGES:
            raise WrongShape("its pages never end")
        tokens.add(token)


def _identity(attributes: list[Any]) -> WorkerIdentity:
    values = {(each.namespace, each.key): printable(each.value) for each in attributes}
    keys = tuple(f"{key} {value}" for (space, key), value in values.items() if space == "hostkeys")
    return WorkerIdentity(values.get(("deviceInfo", "hostname"), ""), keys)


def _last_part(path: str) -> str:
    return printable(path.rpartition("/")[2])
