"""A project's folder in the team's bucket: small records, each kept whole in one object's metadata.

So a listing is the only read. It shows many records at once, it downloads nothing that someone else has put
there, and unlike a get it tells a missing record from a missing bucket.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import quote

from tpu_tui import clock, codec
from tpu_tui.cloud.shapes import Message, WrongShape, integer, parse, timestamp
from tpu_tui.errors import CloudError, Failure
from tpu_tui.settings import Settings

if TYPE_CHECKING:
    import requests

    from tpu_tui.cloud.http import Http

T = TypeVar("T")

ROLE = "roles/storage.objectUser"
LONGEST_RECORD = 8000  # bytes; an object's metadata may have 8 KiB
QUICK_SECONDS = 5.0
_KEY = "tpu-tui"
_PAGE = 1000
_OBJECT = {"name": str, "generation": integer, "updated": timestamp, "metadata": {_KEY: str}}
_LISTING = {"kind": str, "items": [_OBJECT], "nextPageToken": str}


class Outraced(Exception):
    """The object is no longer of the generation that was read."""


class Entry(NamedTuple):
    name: str  # within the project's folder
    generation: int
    updated: float  # by Google's clock
    text: str

    def read(self, wanted: type[T], version: int) -> T | None:
        """Its text is made safe to print. None if it is damaged, too large, or of a later format."""
        with suppress(ValueError, RecursionError):
            record = json.loads(self.text) if len(self.text) <= LONGEST_RECORD else None
            if isinstance(record, dict) and record.pop("format", None) in range(1, version + 1):
                return codec.decode(wanted, codec.harmless(record))
        return None


class Listing(NamedTuple):
    entries: list[Entry]  # in the order of their names
    now: float  # by Google's clock, and cut to a whole second
    complete: bool


def record_text(record: Any, version: int) -> str:
    """Of a dataclass. It is ASCII, and must not be longer than LONGEST_RECORD."""
    return json.dumps({"format": version, **codec.encode(record)}, separators=(",", ":"), allow_nan=False)


class TeamBucket:
    """Each call is made once. After an outage, a write may or may not have happened."""

    def __init__(self, url: str, settings: Settings, http: "Http") -> None:
        self._name, _, folder = url.removeprefix("gs://").partition("/")
        self.project = settings.require_project()
        self._prefix = f"{folder}/{self.project}/".lstrip("/")
        self._objects = f"{settings.endpoints.storage}b/{self._name}/o"
        self._uploads = re.sub(r"/storage/v1/b/[^/]+/o$", r"/upload\g<0>", self._objects)
        self._http, self._patient = http, http.new_session()
        self._quick = http.new_session(timeout=min(QUICK_SECONDS, settings.request_timeout))

    def list(self, start: str, *, most: int, before: str = "", patient: bool = False) -> Listing:
        """The records whose names begin with `start`, and sort before `before`. One call for each 1,000."""
        query = {"prefix": self._prefix + start, "maxResults": str(_PAGE)}
        query["fields"] = f"kind,nextPageToken,items({','.join(_OBJECT)})"
        if before:
            query["endOffset"] = self._prefix + before
        entries: list[Entry] = []
        times: list[float] = []
        with self._explained():
            while True:
                reply = (self._patient if patient else self._quick).get(self._objects, params=query)
                page = parse(self._http.answer(reply), _LISTING)
                if page.kind != "storage#objects":  # or any stray reply would say that nothing is held
                    raise WrongShape("it is not a listing")
                entries += map(self._entry, page.items)
                times.append(_date_of(reply))
                if not page.next_page_token or len(entries) >= most or len(times) >= most:
                    return Listing(entries, times[0], not page.next_page_token)
                query["pageToken"] = page.next_page_token

    def put(self, name: str, text: str, generation: int | None) -> Entry:
        """Only over that generation, where 0 means only if it is absent. With None, whatever is there."""
        boundary, about = secrets.token_hex(16), {"name": self._prefix + name, "metadata": {_KEY: text}}
        parts = (f"application/json\r\n\r\n{json.dumps(about)}", "text/plain\r\n\r\n")
        body = "".join(f"--{boundary}\r\nContent-Type: {part}\r\n" for part in parts) + f"--{boundary}--"
        with self._explained():
            reply = self._quick.post(
                self._uploads,
                params={"uploadType": "multipart", "ifGenerationMatch": generation},
                data=body.encode(),
                headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            )
            if reply.status_code == 412 and generation is not None and not _is_policy(reply):
                raise Outraced
            written = self._entry(parse(self._http.answer(reply), _OBJECT))
            if (written.name, written.text) != (name, text):
                raise WrongShape("it is about another object")
            return written

    def remove(self, name: str, generation: int) -> None:
        url = f"{self._objects}/{quote(self._prefix + name, safe='')}"
        with self._explained():
            reply = self._quick.delete(url, params={"ifGenerationMatch": generation})
            if reply.status_code in (404, 412) and not _is_policy(reply):
                raise Outraced
            if reply.status_code != 204:
                raise self._http.refusal(reply)

    def _entry(self, found: Message) -> Entry:
        if not (found.name.startswith(self._prefix) and found.generation > 0 and found.updated.seconds):
            raise WrongShape("an object has no name, generation or time")
        updated = found.updated.seconds + found.updated.nanos / 1e9
        return Entry(
            found.name.removeprefix(self._prefix), found.generation, updated, getattr(found.metadata, _KEY)
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._http.translating():
                yield
        except CloudError as error:
            bucket, said, hint = f"gs://{self._name}", error.message, error.hint
            if error.kind is Failure.NOT_FOUND:
                said, hint = "It does not exist.", "Check its name: tpu-tui config get team_bucket"
            elif error.kind is Failure.PERMISSION:
                hint = f"Ask its owner for {ROLE} on {bucket}. A new role takes about a minute to count."
            elif error.kind is Failure.BAD_SPEC:
                hint = "Check the bucket: tpu-tui doctor"
            raise CloudError(error.kind, f"Cannot use the team's bucket, {bucket}. {said}", hint) from error


def _is_policy(reply: "requests.Response") -> bool:
    """An organization's policy also refuses with 412."""
    return "constraints/" in reply.text


def _date_of(reply: "requests.Response") -> float:
    try:
        return clock.from_header(reply.headers.get("Date", ""))
    except ValueError as error:
        raise WrongShape("it has no date") from error
