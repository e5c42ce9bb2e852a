"""The worker's load, memory and disk, the processes that hold its chips, and a sample of its use."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from typing import Any, BinaryIO

from . import processes, reports, state

TAIL_BYTES = 4096
_WINDOWS, _WINDOW_BYTES = 120, 8192
_EXCERPT_LINES, _EXCERPT_WIDTH = 240, 400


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


def _excerpt(log: BinaryIO, size: int, names: list[str]) -> list[str]:
    """For each name, lines that mention it, spread evenly over the log. A long log is only dipped into."""
    if size <= _WINDOWS * _WINDOW_BYTES:
        log.seek(0)
        lines = re.split(rb"[\r\n]", log.read(size))[:-1]  # the last may be half written
    else:
        lines = []
        for window in range(_WINDOWS):
            log.seek((size - _WINDOW_BYTES) * window // (_WINDOWS - 1))
            lines += re.split(rb"[\r\n]", log.read(_WINDOW_BYTES))[1:-1]
    chosen: dict[int, bytes] = {}
    for name in names:
        word = name.lower().encode()
        found = [number for number, line in enumerate(lines) if word in line.lower()]
        count = min(len(found), _EXCERPT_LINES)
        for step in range(count):
            number = found[(len(found) - 1) * step // max(1, count - 1)]
            chosen[number] = lines[number]
    return [_around(chosen[number], names) for number in sorted(chosen)]


def _around(line: bytes, names: list[str]) -> str:
    """A long line is cut down to the words near each name."""
    text = line.decode(errors="replace")
    if len(text) <= _EXCERPT_WIDTH:
        return text
    mentions = re.finditer("|".join(map(re.escape, names)), text, re.IGNORECASE)
    near = [text[max(0, found.start() - 20) : found.end() + 60] for found in mentions]
    return " ... ".join(near[:10])


def _memory() -> list[int] | None:
    try:
        with open(f"{processes.PROC}/meminfo") as file:
            sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in file}
        return [sizes["MemTotal"] - sizes["MemAvailable"], sizes["MemTotal"]]
    except (OSError, KeyError):
        return None
