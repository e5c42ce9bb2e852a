"""Reading the runs' logs by byte offset, with the times at which the bytes were written."""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress
from typing import Any, Callable

from . import reports, state, times

CHUNK = 1 << 18
_BLOCK = 1 << 16


def list_logs() -> list[dict[str, Any]]:
    """Every run that is kept, oldest first."""
    return [_describe(name) for name in reports.names()]


def read_log(
    emit: Callable[[bytes], None],
    run: str,
    offset: int,
    seen: str,
    wait: float,
    tail: list[int] | None = None,
) -> dict[str, Any]:
    """Emit what follows `offset` in `run`, or go on to the next run once that one is read.

    Waits up to `wait` seconds for output, or for a state other than `seen`.
    With `tail`, a number of lines and of bytes, it starts no further than that from the end.
    """
    deadline = time.monotonic() + wait
    while True:
        names = reports.names()
        if names and run not in names:
            run, offset, seen = names[-1], 0, ""
        # The state is read before the log, so a run that is reported as over has no output to come.
        report = _describe(run) if names else reports.NO_RUN
        data, emptied = b"", report["size"] < offset  # as `> /dev/stderr` in the run does
        if emptied:
            offset = 0
        if report["size"] > offset:
            with open(state.path("runs", run, "log"), "rb") as log:
                if tail:
                    offset = tail_start(
                        lambda at, size: os.pread(log.fileno(), size, at), report["size"], *tail
                    )
                log.seek(offset)
                data = log.read(CHUNK)
            emit(data)
        tail = None
        if not (data or emptied) and names and run != names[-1] and report["state"] == seen:
            run, offset, seen = names[names.index(run) + 1], 0, ""
        elif data or emptied or report["state"] != seen or time.monotonic() >= deadline:
            end = offset + len(data)
            marks = times.covering(_times(run), offset, end, report["written"]) if data else []
            latest = not names or run == names[-1]
            return {**report, "offset": end, "marks": marks, "latest": latest, "emptied": emptied}
        elif select.select([0], [], [], 0.05 if report.get("supervised", True) else 0.3)[0]:
            raise EOFError


def tail_start(read: Callable[[int, int], bytes], size: int, lines: int, most_bytes: int) -> int:
    """Where the last `lines` lines begin. `read` takes an offset and a size."""
    floor = max(0, size - most_bytes)
    earliest, end = size, size - 1  # a newline at the very end begins no line
    while lines and end > floor:
        start = max(floor, end - _BLOCK)
        block = read(start, end - start)
        index = len(block)
        while lines and (index := block.rfind(b"\n", 0, index)) >= 0:
            earliest, lines = start + index + 1, lines - 1
        end = start
    if lines and (floor == 0 or earliest == size):  # all of it, or part of one long line
        return floor
    return earliest


def _times(name: str) -> str:
    return state.path("runs", name, times.FILE)


def _describe(name: str) -> dict[str, Any]:
    report = reports.describe(name)
    written = began = report["now"] - report.get("silent", 0)
    with suppress(OSError):  # 0.1.0 recorded no start, but made this then
        began = min(written, os.stat(state.path("runs", name, "orders")).st_mtime)
    age = report["now"] - report.get("started", began)
    timed = "started" in report or os.path.exists(_times(name))  # the file comes with its first output
    return {**report, "written": written, "age": age, "timed": timed}
