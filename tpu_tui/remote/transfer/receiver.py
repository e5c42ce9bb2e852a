"""Turns the frames of one `send_files` call into files."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.landing import DISK_FULL, Draft, Landing, reason
from tpu_tui.remote.worker.listing import Entry

CHANGING = "it kept changing while it was read"


@dataclass(frozen=True)
class Arrival:
    entry: Entry  # with the size and time that it had when it was read
    problem: str = ""
    copied: bool = False


class _Closed(Exception):
    """Ends work that a thread is still doing for a transfer that was cancelled."""


class Receiver:
    """`wanted` and `take` block, and run in a thread. `close` may come at any moment."""

    def __init__(self, landing: Landing, prefix: str, entries: Sequence[Entry]) -> None:
        self.arrivals: list[Arrival] = []
        self._landing, self._prefix = landing, prefix
        self._awaited = deque(entries)
        self._held: dict[str, str] = {}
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
            self._held[entry.name] = self._landing.digest(self._prefix + entry.name, entry.size, self._check)
        return [(entry.source, self._held[entry.name]) for entry in self._awaited]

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
        name, end = self._prefix + entry.name, message.get("end")
        if self._problem:
            return
        if end == "changed":
            raise wire.Problem(CHANGING)
        if end == "failed":
            raise wire.Problem(message["reason"])
        if end == "same" and self._held[entry.name] == message["digest"] != "":
            self._landing.keep(name, message["mode"], message["mtime_ns"])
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
        self.arrivals.append(Arrival(entry, self._problem, copied=ending["end"] == "sent"))
        self._problem = ""

    def _drop_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()

    def _check(self) -> None:
        if self._closed:
            raise _Closed
