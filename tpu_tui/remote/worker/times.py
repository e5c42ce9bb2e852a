"""When a log's bytes were written. The run writes its log unaided, and its supervisor keeps this beside it.

The file is a row of marks, each saying that the log had grown to a size by a time.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from contextlib import suppress

FILE = "times-1"  # the number is the format's
MARK = struct.Struct(">Qd")
TICK_SECONDS = 0.1  # how often a log is looked at, which is how fine its times are


class Recorder:
    """It never raises: a run on a full disk goes on, with coarser times."""

    def __init__(self, folder: str) -> None:
        self._log, self._path = os.path.join(folder, "log"), os.path.join(folder, FILE)
        self._size = 0
        with suppress(OSError):
            append(self._path, [])

    def look(self) -> None:
        with suppress(OSError):
            log = os.stat(self._log)
            if log.st_size < self._size:  # the run has emptied it
                os.truncate(self._path, 0)
                self._size = 0
            if log.st_size > self._size:
                append(self._path, [(log.st_size, log.st_mtime)])
                self._size = log.st_size


def append(path: str, marks: list[tuple[int, float]]) -> None:
    """Add the marks that go beyond the last one, writing over any that a crash left half written."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        sizes = _Sizes(file.fileno())
        count = len(sizes)
        last = sizes[count - 1] if count else -1
        file.seek(count * MARK.size)
        file.write(b"".join(MARK.pack(*mark) for mark in marks if mark[0] > last))


def covering(path: str, start: int, end: int, otherwise: float) -> list[tuple[int, float]]:
    """The marks for the bytes from `start` to `end`, the last at `end`. Unmarked bytes get `otherwise`."""
    marks: list[tuple[int, float]] = []
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(bisect_right(_Sizes(file.fileno()), start) * MARK.size)
        while len(record := file.read(MARK.size)) == MARK.size:
            size, at = MARK.unpack(record)
            if size >= end:
                return [*marks, (end, at)]
            marks.append((size, at))
    return [*marks, (end, otherwise)]


class _Sizes:
    """A file's sizes, to search without reading them all."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // MARK.size

    def __getitem__(self, index: int) -> int:
        return int(MARK.unpack(os.pread(self._descriptor, MARK.size, index * MARK.size))[0])
