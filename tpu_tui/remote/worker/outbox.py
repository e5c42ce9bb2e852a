"""A worker's side of a pull. Its output is frames, gathered so that small files cost little."""

from __future__ import annotations

import os
import stat
import time
from typing import Any, BinaryIO, Callable, Iterator

from . import files, listing, removals, state, wire, written

Emit = Callable[[bytes], None]
_RECENT_SECONDS = 2  # a write this recent may be unfinished, and the file's times would not show it


class _Output:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._gathered: list[bytes] = []
        self._size = 0
        self._flushed_at = time.monotonic()

    def add(self, message: dict[str, Any], data: bytes = b"") -> None:
        head = wire.head(message, len(data))
        self._gathered += [head, data]
        self._size += len(head) + len(data)
        self.keep_going()

    def keep_going(self) -> None:
        """Also while there is nothing to say, since silence reads as a lost connection."""
        if self._size >= 4 * wire.PIECE or time.monotonic() - self._flushed_at > 0.5:
            self.flush()

    def flush(self) -> None:
        self._emit(b"".join(self._gathered))
        self._gathered, self._size, self._flushed_at = [], 0, time.monotonic()


def list_files(emit: Emit, wanted: list[Any], run: str) -> list[int]:
    """Each item is a name and the paths to try for it. Returns the positions of those that match nothing.

    Each file says who wrote it: the `run`, a deploy, or another.
    """
    output, walk, missing = _Output(emit), listing.Walk(), []
    authors, started, folders = written.Authors(run), time.time_ns(), []
    output.add({"now": started})
    for position, (name, paths) in enumerate(wanted):
        try:
            found = _first_matches(name, paths)
        except OSError as error:
            output.add({"entry": listing.Entry("problem", name, str(error.strerror))})
            continue
        if not found:
            missing.append(position)
        for match, path in found.items():
            output.add({"match": [position, match]})
            for entry in walk.entries(match, path):
                author = authors.of(entry.source, [entry.size, entry.mtime_ns, entry.ctime_ns])
                output.add({"entry": entry._replace(author=author)})
                if entry.kind == "folder":
                    folders.append(entry)
    for folder in folders:
        if removals.may_be_going(folder, started):
            output.add({"doubt": folder.name})
        output.keep_going()
    output.flush()
    return missing


def gone_folders(emit: Emit, folders: list[Any]) -> list[str]:
    """The names of those listed folders that turn out to be removed, renamed or replaced."""
    output, entries = _Output(emit), [listing.Entry(*fields) for fields in folders]
    return [entry.name for entry in entries if removals.goes(entry, output.keep_going)]


def _first_matches(name: str, paths: list[str]) -> dict[str, str]:
    refusal = None
    for path in paths:
        try:
            found = listing.matches(state.at_home(path), name)
        except PermissionError as error:
            refusal = error
            continue
        if found:
            return found
    if refusal:
        raise refusal
    return {}


def send_files(emit: Emit, wanted: list[Any]) -> None:
    """Each item is a path, and the digest of the copy that the client has, or nothing.

    For each, in order: its bytes, unless that copy is right, and then a frame that says how it ended.
    """
    output = _Output(emit)
    for path, held in wanted:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                ending = _send(output, file, held)
        except BrokenPipeError:
            raise
        except listing.ABSENT:
            ending = {"end": "changed"}
        except OSError as error:
            ending = {"end": "failed", "reason": error.strerror}
        output.add(ending)
    output.flush()


def _send(output: _Output, file: BinaryIO, held: str) -> dict[str, Any]:
    before = os.fstat(file.fileno())
    if not stat.S_ISREG(before.st_mode):
        return {"end": "changed"}
    recent = time.time() - before.st_ctime < _RECENT_SECONDS

    def measure() -> str:
        return files.digest_of(_pieces(file, before.st_size), lambda piece: output.keep_going())

    if held and measure() == held:
        end, digest = "same", held
    else:
        end = "sent"
        digest = files.digest_of(_pieces(file, before.st_size), lambda piece: output.add({}, piece))
    if (recent and measure() != digest) or _stamp(os.fstat(file.fileno())) != _stamp(before):
        return {"end": "changed"}
    return {
        "end": end,
        "digest": digest,
        "size": before.st_size,
        "mode": stat.S_IMODE(before.st_mode),
        "mtime_ns": before.st_mtime_ns,
    }


def _pieces(file: BinaryIO, size: int) -> Iterator[bytes]:
    """No more than `size` bytes, so that a file that keeps growing cannot hold us."""
    file.seek(0)
    while piece := file.read(min(size, wire.PIECE)):
        size -= len(piece)
        yield piece


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
