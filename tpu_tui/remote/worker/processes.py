"""Finding and ending processes, always by id and never by name."""

from __future__ import annotations

import glob
import os
import pwd
import signal
import stat
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import state

PROC = "/proc"
KILL_SECONDS = 5


def output(*argv: str, timeout: float | None = None) -> str:
    """What a program prints; nothing if it is not installed, or takes too long."""
    import subprocess  # most samples need none

    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True, timeout=timeout
        )
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def table() -> dict[int, tuple[int, str]]:
    """Each live process's parent and start time. The start time tells a recycled id from the original."""
    found = {}
    if os.path.exists(f"{PROC}/self/stat"):
        for name in filter(str.isdigit, os.listdir(PROC)):
            with suppress(OSError, IndexError), open(f"{PROC}/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                # A zombie with threads left still holds its files.
                if fields[0] != b"Z" or int(fields[17]) > 1:
                    found[int(name)] = (int(fields[1]), fields[19].decode())
        return found
    for line in output("ps", "-A", "-o", "pid=,ppid=,stat=,lstart=").splitlines():
        pid, parent, status, started = line.split(None, 3)
        # ps lists itself, and is gone by now.
        if not status.startswith("Z") and _session(int(pid)) is not None:
            found[int(pid)] = (int(parent), started)
    return found


def family(leader: int, adopted: Sequence[int] = ()) -> Callable[[], set[int]]:
    """A function that lists a session and its descendants, and keeps track of those that are orphaned."""
    known = {pid: at for pid, (_, at) in table().items() if pid in adopted} if adopted else {}

    def members() -> set[int]:
        everyone = table()
        found = {pid for pid, (_, at) in everyone.items() if known.get(pid) == at or _session(pid) == leader}
        while children := {pid for pid, (parent, _) in everyone.items() if parent in found} - found:
            found |= children
        known.update((pid, everyone[pid][1]) for pid in found)
        return found - {os.getpid()}

    return members


def tmux_panes(since: float) -> list[int]:
    """Those of detached sessions made at home since then. A server that was there already is their parent."""
    fields = "#{pane_pid} #{session_created} #{session_attached} #{session_path}"
    home, panes = os.path.realpath(state.at_home("")), []
    for line in output("tmux", "list-panes", "-a", "-F", fields, timeout=5).splitlines():
        with suppress(ValueError):
            pid, created, attached, folder = line.split(" ", 3)
            at_home = f"{os.path.realpath(folder)}/".startswith(f"{home}/")
            if int(created) >= int(since) and attached == "0" and at_home:
                panes.append(int(pid))
    return panes


def end(targets: Callable[[], set[int]], grace: float) -> bool:
    """TERM, then KILL for whatever is left after `grace` seconds. True once there are no targets."""
    alive = targets()
    _send(alive, signal.SIGTERM)
    started, pause = time.monotonic(), 0.005
    while alive and (waited := time.monotonic() - started) < grace + KILL_SECONDS:
        if waited >= grace:
            _send(alive, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
        alive = targets()
    return not alive


def chip_holders(patterns: Sequence[str]) -> dict[int, str]:
    """The start time of each process that has a device open."""
    home = glob.escape(os.path.expanduser("~"))
    globs = (home + pattern[1:] if pattern.startswith("~/") else pattern for pattern in patterns)
    devices = sorted({os.path.realpath(path) for pattern in globs for path in glob.glob(pattern)})
    if not devices:
        return {}
    everyone = table()
    if os.path.isdir(f"{PROC}/self/fd"):
        pids = {pid for pid in everyone if _has_open(pid, devices)}
        if not pids and os.geteuid() and stat.S_ISCHR(os.stat(devices[0]).st_mode):
            pids = _hidden_holders(list(everyone), devices)
    else:
        pids = set(map(int, output("lsof", "-t", "--", *devices).split()))
    return {pid: everyone[pid][1] for pid in pids if pid in everyone}


def described(holders: dict[int, str]) -> list[dict[str, Any]]:
    if not holders:
        return []
    found = []
    listing = output("ps", "-ww", "-o", "pid=,uid=,args=", "-p", ",".join(map(str, holders)))
    details = {line.split()[0]: line.split(None, 2)[1:] for line in listing.split("\n") if line.strip()}
    for pid, started in sorted(holders.items()):
        user, command = details.get(str(pid), ("?", "?"))
        with suppress(KeyError, ValueError):
            user = pwd.getpwuid(int(user)).pw_name
        found.append({"pid": pid, "started": started, "user": user, "command": command[:300]})
    return found


def _has_open(pid: int, devices: list[str]) -> bool:
    with suppress(OSError), os.scandir(f"{PROC}/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor.path) in devices:
                    return True
    return False


def _hidden_holders(pids: list[int], devices: list[str]) -> set[int]:
    """Only root sees the files of other users, and every login on a TPU VM may use sudo."""
    folders = [f"{PROC}/{pid}/fd" for pid in pids]
    listing = output("sudo", "-n", "find", *folders, "-type", "l", "-printf", "%h %l\\0")
    links = (entry.partition(" ") for entry in listing.split("\0"))
    return {int(folder.split("/")[-2]) for folder, _, target in links if target in devices}


def _send(pids: set[int], number: signal.Signals) -> None:
    for pid in sorted(pids):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            output("sudo", "-n", "kill", f"-{number.value}", str(pid))


def _session(pid: int) -> int | None:
    """None for a process that is gone. 0 is a real answer: the leader is outside our container."""
    try:
        return os.getsid(pid)
    except OSError:
        return None
