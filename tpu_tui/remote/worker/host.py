"""The worker's load, memory and disk, the processes that hold its chips, and a sample of its use."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import Any, BinaryIO

from . import excerpts, processes, reports, state

TAIL_BYTES = 4096
_WINDOWS, _WINDOW_BYTES = 120, 8192
_OPENING_BYTES = 65_536  # where a trainer prints its settings
_EXCERPT_LINES, _EXCERPT_WIDTH = 230, 400


def inspect(devices: list[str]) -> dict[str, Any]:
    disk = os.statvfs(state.at_home(""))
    used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
    return {
        "load": os.getloadavg()[0],
        "cpus": os.cpu_count(),
        "memory": _memory(),
        "disk": [used, used + disk.f_bavail * disk.f_frsize],
        "holders": reports.status(devices)["holders"],
    }


def sample(devices: list[str], lockfile: str, plot: list[str]) -> dict[str, Any]:
    """The run, the end of its log and the use of the chips, in one reply. It writes nothing."""
    run, now = reports.status(devices), time.time()
    tail, excerpt = "", []
    if run["size"]:
        with suppress(FileNotFoundError), open(state.path("runs", run["run"], "log"), "rb") as log:
            tail = _tail(log, run["size"])
            excerpt = _excerpt(log, run["size"], plot) if plot else []
    touched = None
    with suppress(OSError):  # libtpu makes this file whenever a program takes the chips
        touched = os.stat(state.at_home(lockfile)).st_mtime
    return {
        "now": now,
        "booted": now - time.monotonic(),
        "run": run,
        "tail": tail,
        "excerpt": excerpt,
        "holders": run["holders"],
        "touched": touched,
    }


def free(devices: list[str], holders: list[Any], lockfile: str, grace: float) -> dict[str, Any]:
    """End the listed processes if they still hold a chip, then remove the lock file if nothing does."""
    listed = {(pid, started) for pid, started in holders}
    doomed = {
        pid: started for pid, started in processes.chip_holders(devices).items() if (pid, started) in listed
    }

    def alive() -> set[int]:
        return {pid for pid, (_, started) in processes.table().items() if doomed.get(pid) == started}

    processes.end(alive, grace)
    remaining, lock = reports.status(devices)["holders"], state.at_home(lockfile)
    stale = not remaining and os.path.isfile(lock)
    if stale:
        try:
            os.unlink(lock)
        except PermissionError:
            processes.output("sudo", "-n", "rm", "-f", "--", lock)
            if os.path.exists(lock):
                raise
    return {
        "ended": sorted(doomed.keys() - alive()),
        "remaining": remaining,
        "unlocked": stale,
    }


def _tail(log: BinaryIO, size: int) -> str:
    log.seek(max(0, size - TAIL_BYTES))
    data = log.read(TAIL_BYTES)
    whole_lines = data.partition(b"\n")[2]
    if size > TAIL_BYTES and whole_lines.strip():
        data = whole_lines
    return data.decode(errors="replace")


def _excerpt(log: BinaryIO, size: int, names: list[str]) -> list[tuple[str, int]]:
    """Lines for the names' curves, spread evenly over the log. A long log is only dipped into."""
    log.seek(0)
    if size <= _OPENING_BYTES + _WINDOWS * _WINDOW_BYTES:
        data = excerpts.whole_lines(log.read(size))
    else:
        data = excerpts.whole_lines(log.read(_OPENING_BYTES))
        for window in range(_WINDOWS):
            log.seek(_OPENING_BYTES + (size - _OPENING_BYTES - _WINDOW_BYTES) * window // (_WINDOWS - 1))
            data += excerpts.whole_lines(re.split(rb"[\r\n]", log.read(_WINDOW_BYTES), maxsplit=1)[-1])
    chosen = excerpts.choose(excerpts.lines_of(data), names, _EXCERPT_LINES)
    return [(_around(line, names), stands_for) for line, stands_for in chosen]


def _around(line: str, names: list[str]) -> str:
    """A long line is cut down to its start, and the words near each name and the step."""
    if len(line) <= _EXCERPT_WIDTH:
        return line
    words, wanted = line.split(), [name.lower().rpartition(" ")[2] for name in (*names, "step", "epoch")]
    hits = [number for number, word in enumerate(words) if any(each in word for each in wanted)]
    near = {*range(16), *(number + offset for number in hits[:40] for offset in (-1, 0, 1, 2))}
    return " ".join(word[:_EXCERPT_WIDTH] for number, word in enumerate(words) if number in near)


def _memory() -> list[int] | None:
    try:
        with open(f"{processes.PROC}/meminfo") as file:
            sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in file}
        return [sizes["MemTotal"] - sizes["MemAvailable"], sizes["MemTotal"]]
    except (OSError, KeyError):
        return None
