"""Receiving a pull's files, which wait until their folder is whole."""

import os
import posixpath
import shutil
import stat
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.landing import DISK_FULL, Draft, Landing, reason
from tpu_tui.remote.worker.listing import Entry
from tpu_tui.remote.worker.wire import Problem

# Where a pull's files wait, so that a folder gets its name only once it is whole. Everything blocks.


def folders_above(name: str) -> list[str]:
    """From the top down."""
    return [name[:end] for end, character in enumerate(name) if character == "/"]


class Staging:
    """One worker's files. Each waits in a hidden folder, inside the nearest of its own that is here already.

    That keeps it on the disk where it will stay. What an interrupted pull left there is not sent again.
    """

    def __init__(self, to: Path, prefix: str, hidden: str) -> None:
        self.landing, self.prefix = Landing(str(to)), prefix
        self._to, self._hidden = to, hidden
        self._is_here: dict[str, bool] = {}  # of each folder that was ever listed
        self._tops: set[str] = set()  # the names that wait directly in a hidden folder

    def waiting(self, name: str) -> str:
        """Its name under the destination until it is published."""
        top = self._top(name)
        folder, leaf = posixpath.split(self.prefix + top)
        return posixpath.join(folder, self._hidden, leaf) + name[len(top) :]

    def expect(self, entries: Mapping[str, Entry]) -> None:
        """Clear away whatever waits and is not among these."""
        for name, entry in entries.items():
            if entry.kind == "folder" and name not in self._is_here:
                self._is_here[name] = self._is_folder(self.prefix + name)
        self._tops.update(map(self._top, entries))
        kinds = {self.waiting(name): entry.kind for name, entry in entries.items()}
        pending = [self.waiting(top) for top in self._tops if posixpath.dirname(top) not in self._is_here]
        for hidden in self._hidden_in_folders():
            kinds[hidden] = "folder"
            pending.append(hidden)
        while pending:
            if (status := self.landing.status(name := pending.pop())) is None:
                continue
            if not stat.S_ISDIR(status.st_mode):
                if kinds.get(name) != "file":
                    os.unlink(self._to / name)
            elif kinds.get(name) == "folder":
                pending += [f"{name}/{child}" for child in os.listdir(self._to / name)]
            else:
                shutil.rmtree(self._to / name)
        self.landing.forget_folders()

    def lacks(self, entry: Entry) -> bool:
        """Whether it looks as if it will take room."""
        found = map(self.landing.status, (self.waiting(entry.name), self.prefix + entry.name))
        return not any(
            here and here.st_size == entry.size and abs(here.st_mtime_ns - entry.mtime_ns) <= 2e9
            for here in found
        )

    def publish(self, entries: Mapping[str, Entry], waiting: Collection[str]) -> dict[str, str]:
        """Give the files in `waiting` their names. Returns the reason for each name that failed."""
        self.expect({name: e for name, e in entries.items() if e.kind == "folder" or name in waiting})
        self.landing.sync_names()
        problems = {}
        for top in dict.fromkeys(self._top(name) for name in entries if name in waiting):
            try:
                self.landing.move(self.waiting(top), self.prefix + top)
            except (OSError, Problem) as error:
                if isinstance(error, OSError) and error.errno in DISK_FULL:
                    raise
                problems[top] = reason(error)
        self.expect({})
        self.tidy()
        others = [
            entry._replace(name=self.prefix + entry.name, source=self.prefix + entry.source)
            for entry in entries.values()
            if entry.kind in ("folder", "link")
        ]
        failed = self.landing.finish(others)
        return problems | {name.removeprefix(self.prefix): problem for name, problem in failed.items()}

    def tidy(self) -> None:
        """Remove the hidden folders that are empty."""
        for hidden in {*self._hidden_in_folders(), *(posixpath.dirname(self.waiting(t)) for t in self._tops)}:
            if self._is_folder(hidden):
                with suppress(OSError):
                    os.rmdir(self._to / hidden)

    def _hidden_in_folders(self) -> list[str]:
        return [f"{self.prefix}{name}/{self._hidden}" for name, here in self._is_here.items() if here]

    def _top(self, name: str) -> str:
        """What must be renamed for `name` to appear."""
        return next((folder for folder in folders_above(name) if not self._is_here.get(folder, True)), name)

    def _is_folder(self, name: str) -> bool:
        status = self.landing.status(name)
        return status is not None and stat.S_ISDIR(status.st_mode)


# Turns the frames of one `send_files` call into files.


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
