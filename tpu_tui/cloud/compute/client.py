"""Calls to Compute Engine, as plain JSON: its library takes two seconds to import.

A reply of the wrong shape, or about something other than what was asked for, is an outage.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote

from tpu_tui.clock import Clock
from tpu_tui.cloud import failures
from tpu_tui.cloud.compute import replies
from tpu_tui.cloud.compute.vms import last, local, scope_of
from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import Shape, map_of, parse
from tpu_tui.cloud.source import Operation, Waits
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import Json
from tpu_tui.settings import Settings

T = TypeVar("T")
U = TypeVar("U")
_PAGE_SIZE = 500
_MOST_PAGES = 2000
_AT_ONCE = 16
# The general hints name the Cloud TPU API's service, role and queue.
_OWN_WORDS = {
    "tpu.googleapis.com": "compute.googleapis.com",
    "roles/tpu.admin": "roles/compute.instanceAdmin.v1",
    "--queued": "--flex-start",
    "free dead requests with: tpu-tui sweep": "ask for Compute Engine quota, which is separate.",
}


class Client:
    def __init__(self, settings: Settings, http: Http, clock: Clock) -> None:
        self.settings = settings
        self.project = settings.require_project()
        self.http = http
        self.waits = Waits(settings, clock)

    def call(
        self, method: str, path: str, params: Mapping[str, str] | None = None, body: Json | None = None
    ) -> Json:
        """`path` is in our project, unless it names one."""
        full = path if path.startswith("projects/") else f"projects/{self.project}/{path}"
        try:
            return self.http.request(
                method, self.settings.endpoints.compute + quote(full, "/:"), params, body
            )
        except CloudError as error:
            raise _in_own_words(error) from error.__cause__

    def checked(self, reply: Json, shape: Shape, *, may_be_empty: bool = False) -> Any:
        with self.http.translating():
            return parse(reply, shape, may_be_empty=may_be_empty)

    def get(self, path: str, shape: Shape) -> Json | None:
        """None means that the API said there is no such resource, never that the read failed."""
        try:
            reply = self.call("GET", path)
        except CloudError as error:
            if error.kind is Failure.NOT_FOUND:
                return None
            raise
        if local(self.checked(reply, shape).self_link) != local(path) and "/family/" not in path:
            raise self.unreadable("it is about something else")
        return reply

    def surely(self, path: str, shape: Shape) -> Json | None:
        """For what ought to be there. One reply that says otherwise is not believed."""
        with failures.unless_refused():
            if found := self.get(path, shape):
                return found
        return self.get(path, shape)

    def items(
        self, path: str, params: Json | None = None, key: str = "items", method: str = "GET"
    ) -> list[Json]:
        found = []
        for page in self._pages(method, path, params or {}):
            self.checked(
                page, {"kind": str, "selfLink": str, "nextPageToken": str, key: [{}]}, may_be_empty=True
            )
            found += page.get(key, [])
        return found

    def everywhere(self, collection: str, fields: str = "", only: str = "") -> tuple[list[Json], set[str]]:
        """A collection in all zones and regions, and the names of those that did not answer."""
        wanted = f"{collection}({fields})" if fields else collection
        mask = f"kind,nextPageToken,unreachables,items/*/warning/code,items/*/{wanted}"
        scopes = map_of({collection: [{}], "warning": {"code": str}})
        shape = {"kind": str, "nextPageToken": str, "unreachables": [str], "items": scopes}
        params = {"returnPartialSuccess": "true", "fields": mask} | ({"filter": only} if only else {})
        found, unreachable = [], set()
        for page in self._pages("GET", f"aggregated/{collection}", params):
            checked = self.checked(page, shape)
            unreachable |= set(map(last, checked.unreachables))
            for scope, part in checked.items.items():
                found += page["items"][scope].get(collection, [])
                if part.warning.code == "UNREACHABLE":
                    unreachable.add(last(scope))
        return found, unreachable

    def send(
        self, method: str, path: str, token: str = "", params: Json | None = None, body: Json | None = None
    ) -> str:
        """Start a change, and return its operation's path. With one `token`, Google does it only once."""
        request_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{token} {method} {path}") if token else uuid.uuid4()
        reply = self.call(method, path, {**(params or {}), "requestId": str(request_id)}, body)
        operation = self.checked(reply, replies.OPERATION)
        target = f"{path}/{body['name']}" if body and "name" in body else path
        if "/operations/" not in operation.self_link or not f"{target}/".startswith(
            f"{local(operation.target_link)}/"
        ):
            raise self.unreadable("it is about something else")
        return f"{scope_of(operation.self_link)}/operations/{operation.name}"

    def poll(self, operation: str, *, creating: bool) -> Operation:
        reply = self.call("GET", operation)
        state = self.checked(reply, replies.OPERATION)
        if state.name != last(operation):
            raise self.unreadable("it is about another operation")
        if state.error.errors:
            errors, status = reply["error"]["errors"], state.http_error_status_code
            error = failures.from_codes(errors, status, self.project, creating=creating)
            return Operation(error=_in_own_words(error))
        return Operation(state.status == "DONE", created_id=str(state.target_id or ""), result=reply)

    def finish(self, operation: str, shows: Callable[[], bool]) -> None:
        patience = self.settings.request_timeout * 4
        self.waits.finish(lambda: self.poll(operation, creating=False), shows, patience)

    def recognised(self, errors: list[Json]) -> CloudError | None:
        """What a group's errors mean. None if we know none of them."""
        found = failures.recognised(errors, self.project, creating=True)
        return found and _in_own_words(found)

    def unreadable(self, why: str) -> CloudError:
        return failures.failure(Failure.OUTAGE, f"unreadable reply: {why}", self.project)

    def _pages(self, method: str, path: str, params: Json) -> Iterator[Json]:
        tokens: list[str] = []
        while len(tokens) < _MOST_PAGES and len(set(tokens)) == len(tokens):
            onward = {"pageToken": tokens[-1]} if tokens else {}
            page = self.call(method, path, {"maxResults": str(_PAGE_SIZE), **params, **onward})
            yield page
            if not page.get("nextPageToken"):
                return
            tokens.append(page["nextPageToken"])
        raise self.unreadable("its pages never end")


def side_by_side(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(work, items))


def _in_own_words(error: CloudError) -> CloudError:
    hint = error.hint
    for general, own in _OWN_WORDS.items():
        hint = hint.replace(general, own)
    return CloudError(error.kind, error.message.replace("Google's API", "Compute Engine"), hint)
