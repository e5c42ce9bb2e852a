"""The Cloud TPU API. Every call blocks, has a timeout, and fails with a CloudError."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from google.api_core.exceptions import GoogleAPICallError
from google.cloud import tpu_v2
from google.protobuf.json_format import ParseError

from tpu_tui.cloud import failures
from tpu_tui.cloud.http import Http
from tpu_tui.cloud.tpu_api import convert
from tpu_tui.cloud.tpu_api.changes import Change
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Kind, Ref, Tpu, WorkerIdentity
from tpu_tui.settings import Settings
from tpu_tui.text import natural_key, printable

_COLLECTIONS = {"node": "nodes", "queued_resource": "queuedResources"}
_PAGE_SIZE = 500


class Reading(NamedTuple):
    tpu: Tpu
    raw: Json  # the API's own JSON, with every field


class Cloud:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.project = settings.require_project()
        self.http = Http(settings)

    def account(self) -> str:
        """The email of whoever is logged in, where that is known."""
        return self.http.login.account

    def listing(self, kind: Kind, zone: str) -> tuple[list[Tpu], list[str]]:
        """What is in a zone, or in all of them (`-`), and the zones that did not answer."""
        found: list[Tpu] = []
        unreachable: list[str] = []
        method = self._library.list_nodes if kind == "node" else self._library.list_queued_resources
        for page in self._pages(method, zone):
            if kind == "node":
                found += [convert.from_node(node, self.project) for node in page.nodes]
            else:
                found += [convert.from_queued(queued, self.project) for queued in page.queued_resources]
            unreachable += [entry.rpartition("/")[2] for entry in page.unreachable]
        return found, unreachable

    def zones(self) -> list[str]:
        zones: list[str] = []
        params: dict[str, str] = {}
        while True:
            page = self.call("GET", f"projects/{self.project}/locations", params)
            zones += [_last_part(location["name"]) for location in page.get("locations", [])]
            if not page.get("nextPageToken"):
                return sorted(zones)
            params = {"pageToken": page["nextPageToken"]}

    def accelerator_types(self, zone: str) -> list[str]:
        pages = self._pages(self._library.list_accelerator_types, zone)
        return sorted((_last_part(t.name) for page in pages for t in page.accelerator_types), key=natural_key)

    def runtime_versions(self, zone: str) -> list[str]:
        pages = self._pages(self._library.list_runtime_versions, zone)
        return sorted((_last_part(v.name) for page in pages for v in page.runtime_versions), key=natural_key)

    def read(self, kind: Kind, ref: Ref) -> Reading | None:
        """None means that the API confirmed there is no such resource, never that the read failed."""
        try:
            raw = self.call("GET", self._path(kind, ref))
        except CloudError as error:
            if error.kind is Failure.NOT_FOUND:
                return None
            raise
        try:
            return Reading(convert.from_json(kind, raw, self.project), raw)
        except ParseError as error:
            raise failures.failure(Failure.OUTAGE, f"unreadable reply: {error}", self.project) from error

    def node(self, ref: Ref) -> Reading | None:
        return self.read("node", ref)

    def queued(self, ref: Ref) -> Reading | None:
        return self.read("queued_resource", ref)

    def alpha_view(self, kind: Kind, ref: Ref) -> Json:
        """The resource as v2alpha1 shows it, with the settings that v2 hides."""
        return self.http.request("GET", f"{self.settings.endpoints.tpu}v2alpha1/{self._path(kind, ref)}")

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        """Each worker's host name and keys. The reply identifies workers by position alone."""
        body = {"workerIds": [str(worker.number) for worker in tpu.workers]}
        entries = self.call("POST", f"{self.node_path(tpu.ref)}:getGuestAttributes", body=body)
        identities = []
        for entry in entries.get("guestAttributes", []):
            items = entry.get("queryValue", {}).get("items", [])
            values = {(i.get("namespace"), i.get("key")): printable(i.get("value", "")) for i in items}
            keys = tuple(f"{key} {value}" for (space, key), value in values.items() if space == "hostkeys")
            identities.append(WorkerIdentity(values.get(("deviceInfo", "hostname"), ""), keys))
        return identities if len(identities) == len(tpu.workers) else [WorkerIdentity()] * len(tpu.workers)

    def send(self, change: Change) -> Json:
        """Start a change, and return its operation."""
        path = self._path(change.kind, change.ref)
        if change.verb == "create":
            id_parameter = "nodeId" if change.kind == "node" else "queuedResourceId"
            return self.call("POST", path.rpartition("/")[0], {id_parameter: change.ref.name}, change.body)
        if change.verb == "delete":
            return self.call("DELETE", path, {"force": "true"} if change.force else None)
        return self.call("POST", f"{path}:{change.verb}", body={})

    def operation(self, name: str) -> Json:
        return self.call("GET", name)

    def wait(self, operation: Json) -> None:
        """Block until an operation has ended, and raise its error. Jobs have their own, durable, wait."""
        deadline = time.monotonic() + self.settings.wait_timeout
        while not operation.get("done"):
            if time.monotonic() > deadline:
                raise TpuTuiError("Google has not finished the change.", "Try again in a few minutes.")
            time.sleep(min(1.0, self.settings.poll_interval))
            operation = self.operation(operation["name"])
        if "error" in operation:
            raise failures.from_operation(operation["error"], self.project, creating=False)

    def call(
        self, method: str, path: str, params: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        return self.http.request(method, f"{self.settings.endpoints.tpu}v2/{path}", params, body)

    def node_path(self, ref: Ref) -> str:
        return self._path("node", ref)

    def _path(self, kind: Kind, ref: Ref) -> str:
        zone, name = (quote(part, safe="") for part in ref)
        return f"projects/{self.project}/locations/{zone}/{_COLLECTIONS[kind]}/{name}"

    @cached_property
    def _library(self) -> tpu_v2.TpuClient:
        options = {"api_endpoint": self.settings.endpoints.tpu.rstrip("/")}
        return tpu_v2.TpuClient(transport="rest", credentials=self.http.login, client_options=options)

    def _pages(self, method: Callable[..., Any], zone: str) -> Iterator[Any]:
        request = {"parent": f"projects/{self.project}/locations/{zone}", "page_size": _PAGE_SIZE}
        try:
            with self.http.translating():
                for page in method(request=request, timeout=self.settings.request_timeout).pages:
                    yield type(page).pb(page)
        except GoogleAPICallError as error:
            raise self.http.refusal(error.response) from error
        except ParseError as error:
            raise failures.failure(Failure.OUTAGE, f"unreadable reply: {error}", self.project) from error


def _last_part(path: str) -> str:
    return printable(path.rpartition("/")[2])
