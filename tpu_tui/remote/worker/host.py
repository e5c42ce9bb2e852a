"""The worker's load, memory and disk, and the processes that hold its chips."""

from __future__ import annotations

import glob
import os
import pwd
import shutil
import stat
from contextlib import suppress
from typing import Any

from . import processes, state


def inspect(devices: list[str]) -> dict[str, Any]:
    disk = shutil.disk_usage(state.at_home(""))
    return {
        "load": os.getloadavg()[0],
        "cpus": os.cpu_count(),
        "memory": _memory(),
        "disk": [disk.used, disk.used + disk.free],
        "holders": _described(_holders(devices)),
    }


def free(devices: list[str], holders: list[Any], lockfile: str, grace: float) -> dict[str, Any]:
    """End the listed processes if they still hold a chip, then remove the lock file if nothing does."""
    listed = {(pid, started) for pid, started in holders}
    doomed = {pid: started for pid, started in _holders(devices).items() if (pid, started) in listed}

    def alive() -> set[int]:
        return {pid for pid, (_, started) in processes.table().items() if doomed.get(pid) == started}

    processes.end(alive, grace)
    remaining, lock = _holders(devices), state.at_home(lockfile)
    stale = not remaining and os.path.isfile(lock)
    if stale:
        try:
            os.unlink(lock)
        except PermissionError:
            processes.output("sudo", "-n", "rm", "-f", "--", lock)
            if os.path.exists(lock):
                raise
    return {"ended": sorted(doomed.keys() - alive()), "remaining": _described(remaining), "unlocked": stale}


def _holders(patterns: list[str]) -> dict[int, str]:
    """The start time of each process that has a device open."""
    home = glob.escape(os.path.expanduser("~"))
    globs = (home + pattern[1:] if pattern.startswith("~/") else pattern for pattern in patterns)
    devices = sorted({os.path.realpath(path) for pattern in globs for path in glob.glob(pattern)})
    if not devices:
        return {}
    everyone = processes.table()
    if os.path.isdir(f"{processes.PROC}/self/fd"):
        pids = {pid for pid in everyone if _has_open(pid, devices)}
        if not pids and os.geteuid() and stat.S_ISCHR(os.stat(devices[0]).st_mode):
            pids = _hidden_holders(list(everyone), devices)
    else:
        pids = set(map(int, processes.output("lsof", "-t", "--", *devices).split()))
    return {pid: everyone[pid][1] for pid in pids if pid in everyone}


def _has_open(pid: int, devices: list[str]) -> bool:
    with suppress(OSError), os.scandir(f"{processes.PROC}/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor.path) in devices:
                    return True
    return False


def _hidden_holders(pids: list[int], devices: list[str]) -> set[int]:
    """Only root sees the files of other users, and every login on a TPU VM may use sudo."""
    folders = [f"{processes.PROC}/{pid}/fd" for pid in pids]
    listing = processes.output("sudo", "-n", "find", *folders, "-type", "l", "-printf", "%h %l\\0")
    links = (entry.partition(" ") for entry in listing.split("\0"))
    return {int(folder.split("/")[-2]) for folder, _, target in links if target in devices}


def _described(holders: dict[int, str]) -> list[dict[str, Any]]:
    if not holders:
        return []
    described = []
    listing = processes.output("ps", "-ww", "-o", "pid=,uid=,args=", "-p", ",".join(map(str, holders)))
    details = {line.split()[0]: line.split(None, 2)[1:] for line in listing.split("\n") if line.strip()}
    for pid, started in sorted(holders.items()):
        user, command = details.get(str(pid), ("?", "?"))
        with suppress(KeyError, ValueError):
            user = pwd.getpwuid(int(user)).pw_name
        described.append({"pid": pid, "started": started, "user": user, "command": command[:300]})
    return described


def _memory() -> list[int] | None:
    try:
        with open(f"{processes.PROC}/meminfo") as file:
            sizes = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in file}
        return [sizes["MemTotal"] - sizes["MemAvailable"], sizes["MemTotal"]]
    except (OSError, KeyError):
        return None
