"""Turns the frames of one `send_files` call into files."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tui.remote.transfer.staging import Staging
from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.landing import DISK_FULL, Draft, reason
from tpu_tui.remote.worker.listing import Entry

CHANGING = "it kept changing while it was read"


@dataclass(frozen=True)
class Arrival:
    entry: Entry  # with the size and time that it had when it was read
    problem: str = ""
    digest: str = ""
    waits: bool = False  # else the file that has its name is right as it is


class _Closed(Exception):
    """Ends work that a thread is still doing for a transfer that was cancelled."""


class Receiver:
    """`wanted` and `take` block, and run in a thread. `close` may come at any moment."""

    def __init__(self, staging: Staging, entries: Sequence[Entry]) -> None:
        self.arrivals: list[Arrival] = []
        self._landing, self._staging = staging.landing, staging
        self._awaited = deque(entries)
        self._held: dict[str, tuple[str, str]] = {}  # where we have a copy of each, and its digest
        self._draft: Draft | None = None
        self._problem = ""  # with the file that is coming in
        self._working = threading.Lock()
        self._closed = False
        self._ended_bytes = 0

    @property
    def done(self) -> int:
        """The bytes that are dealt with."""
        draft = self._draft
        return self._ended_bytes + (draft.size if draft else 0)

    @property
    def complete(self) -> bool:
        return not self._awaited

    def wanted(self) -> list[tuple[str, str]]:
        """Each file's path on the worker, and the digest of what we have under its name."""
        for entry in self._awaited:
            for place in (self._staging.waiting(entry.name), self._staging.prefix + entry.name):
                if digest := self._landing.digest(place, entry.size, self._check):
                    break
            self._held[entry.name] = place, digest
        return [(entry.source, self._held[entry.name][1]) for entry in self._awaited]

    def take(self, output: bytes) -> None:
        """Raises OSError only for a full disk, which every other file would meet too."""
        with self._working:
            for message, data in wire.frames(output):
                self._check()
                try:
                    self._take(self._awaited[0], message, data)
                except (OSError, wire.Problem) as error:
                    if isinstance(error, OSError) and error.errno in DISK_FULL:
                        raise
                    self._problem = reason(error)
                if message:
                    self._next(message)

    def close(self) -> None:
        self._closed = True
        with self._working:
            self._drop_draft()

    def _take(self, entry: Entry, message: dict[str, Any], data: memoryview) -> None:
        name, end = self._staging.waiting(entry.name), message.get("end")
        held, digest = self._held[entry.name]
        if self._problem:
            return
        if end == "changed":
            raise wire.Problem(CHANGING)
        if end == "failed":
            raise wire.Problem(message["reason"])
        if end == "same" and digest == message["digest"] != "":
            self._landing.keep(held, message["mode"], message["mtime_ns"])
            return
        self._draft = self._draft or self._landing.draft(name)
        if not message:
            self._draft.write(data)
        elif (self._draft.size, self._draft.digest) == (message["size"], message["digest"]):
            self._landing.place(self._draft, name, message["mode"], message["mtime_ns"])
        else:
            raise wire.Problem("it was damaged on the way")

    def _next(self, ending: dict[str, Any]) -> None:
        entry = self._awaited.popleft()
        self._drop_draft()
        self._ended_bytes += entry.size
        if not self._problem:
            entry = entry._replace(size=ending["size"], mtime_ns=ending["mtime_ns"])
        waits = ending["end"] == "sent" or self._held[entry.name][0] != self._staging.prefix + entry.name
        self.arrivals.append(Arrival(entry, self._problem, ending.get("digest", ""), waits))
        self._problem = ""

    def _drop_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()

    def _check(self) -> None:
        if self._closed:
            raise _Closed
