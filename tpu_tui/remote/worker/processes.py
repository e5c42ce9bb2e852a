"""Finding and ending processes, always by id and never by name."""

from __future__ import annotations

import glob
import os
import pwd
import signal
import stat
import sys
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from .masking import Masker

PROC = "/proc"
KILL_SECONDS = 5
_PR_SET_CHILD_SUBREAPER = 36
_OPENED_OR_CLOSED = 0x38  # for inotify
_OPENING_SECONDS = 1  # the kernel tells of an open before the process has its descriptor
# An idle daemon stays below both: a share of one core, and bytes read and written in a second.
_BUSY_CPU, _BUSY_BYTES = 0.2, 200_000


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
        if not status.startswith("Z") and session(int(pid)) is not None:
            found[int(pid)] = (int(parent), started)
    return found


def ticks() -> int:
    """The start time that `table` would give to a process that started now, or a little less."""
    with suppress(AttributeError):
        return int(time.clock_gettime(getattr(time, "CLOCK_BOOTTIME")) * os.sysconf("SC_CLK_TCK"))  # noqa: B009
    return 0


def fact(pid: int, file: str) -> bytes:
    """One of the files of /proc. Empty if the process is gone, or is another user's."""
    with suppress(OSError), open(f"{PROC}/{pid}/{file}", "rb") as stream:
        return stream.read()
    return b""


def environment(pid: int) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in os.fsdecode(fact(pid, "environ")).split("\0"))


def name(pid: int) -> str:
    return os.fsdecode(fact(pid, "comm")).strip()


def with_descendants(found: set[int], everyone: dict[int, tuple[int, str]]) -> set[int]:
    while children := {pid for pid, (parent, _) in everyone.items() if parent in found} - found:
        found = found | children
    return found


def family(leader: int) -> Callable[[], set[int]]:
    """A function that lists a session and its descendants, and keeps track of those that are orphaned."""
    known: dict[int, str] = {}

    def members() -> set[int]:
        everyone = table()
        found = {pid for pid, (_, at) in everyone.items() if known.get(pid) == at or session(pid) == leader}
        found = with_descendants(found, everyone)
        known.update((pid, everyone[pid][1]) for pid in found)
        return found - {os.getpid()}

    return members


def exited_children() -> dict[int, int]:
    """Collect every child that has exited, with its code."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            codes[pid] = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return codes


def adopt_orphans() -> None:
    """Where the system allows it, even a daemon that a child starts stays our descendant."""
    if libc := _libc():
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def rename() -> None:
    """People clear a TPU with `pkill -f python`, which reads the whole command line."""
    with suppress(OSError, ValueError):
        with open(f"{PROC}/self/comm", "w") as comm:
            comm.write("tpu-tui")
        start, end = map(int, fact(os.getpid(), "stat").rpartition(b")")[2].split()[45:47])
        with open(f"{PROC}/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(b"tpu-tui".ljust(end - start, b"\0")[: end - start])


class Effort:
    """Tells processes that work from those that wait."""

    def __init__(self) -> None:
        self._spent: dict[int, tuple[float, int]] = {}
        self._at = time.monotonic()

    def grew(self, pids: set[int]) -> bool:
        """Since the last call that was long enough ago to measure."""
        if (seconds := time.monotonic() - self._at) < 0.3:
            return False
        before, self._spent, self._at = self._spent, {pid: _spent(pid) for pid in pids}, time.monotonic()
        cpu, moved = (
            sum(max(0, spent[kind] - before.get(pid, (0, 0))[kind]) for pid, spent in self._spent.items())
            for kind in (0, 1)
        )
        return cpu > _BUSY_CPU * seconds or moved > _BUSY_BYTES * seconds


class ChipWatch:
    """Who holds the chips. Where the kernel tells of each open and close, it searches only after one."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns, self.devices = patterns, _devices(patterns)
        self._held: dict[int, str] = {}
        self._searched_at, self._due_at = -1.0, 0.0  # it searches until the first is past the second
        self.alarms: list[int] = []  # readable when there is news
        if self.devices and (libc := _libc()) and (alarm := libc.inotify_init1(os.O_NONBLOCK)) >= 0:
            watches = [
                libc.inotify_add_watch(alarm, os.fsencode(each), _OPENED_OR_CLOSED) for each in self.devices
            ]
            self.alarms = [alarm] if min(watches) >= 0 else []

    def holders(self) -> set[int]:
        now = time.monotonic()
        with suppress(BlockingIOError):
            while self.alarms and os.read(self.alarms[0], 1 << 16):
                self._due_at = now + _OPENING_SECONDS
        is_due = not self.alarms or self._searched_at < self._due_at
        if is_due or not all(fact(pid, "cmdline") for pid in self._held):
            before, self._held, self._searched_at = self._held, chip_holders(self._patterns), now
            if self._held.keys() - before.keys():  # that explains the news
                self._due_at = now
        return set(self._held)


def end(targets: Callable[[], set[int]], grace: float) -> bool:
    """TERM, then KILL for whatever is left after `grace` seconds. True once there are no targets."""
    alive = targets()
    send(alive, signal.SIGTERM)
    started, pause = time.monotonic(), 0.005
    while alive and (waited := time.monotonic() - started) < grace + KILL_SECONDS:
        if waited >= grace:
            send(alive, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
        alive = targets()
    return not alive


def chip_holders(patterns: Sequence[str]) -> dict[int, str]:
    """The start time of each process that has a device open."""
    if not (devices := _devices(patterns)):
        return {}
    everyone = table()
    if os.path.isdir(f"{PROC}/self/fd"):
        pids = {pid for pid in everyone if _has_open(pid, devices)}
        if not pids and os.geteuid() and stat.S_ISCHR(os.stat(devices[0]).st_mode):
            pids = _hidden_holders(list(everyone), devices)
    else:
        pids = set(map(int, output("lsof", "-t", "--", *devices).split()))
    return {pid: everyone[pid][1] for pid in pids if pid in everyone}


def described(holders: dict[int, str], secrets: Sequence[str] = ()) -> list[dict[str, Any]]:
    """`secrets` names the variables whose values a command line must not show."""
    if not holders:
        return []
    found, mask = [], masking(secrets)
    listing = output("ps", "-ww", "-o", "pid=,uid=,args=", "-p", ",".join(map(str, holders)))
    details = {line.split()[0]: line.split(None, 2)[1:] for line in listing.split("\n") if line.strip()}
    for pid, started in sorted(holders.items()):
        user, command = details.get(str(pid), ("?", "?"))
        with suppress(KeyError, ValueError):
            user = pwd.getpwuid(int(user)).pw_name
        found.append({"pid": pid, "started": started, "user": user, "command": mask(command)[:300]})
    return found


def masking(secrets: Sequence[str]) -> Callable[[str], str]:
    """Hides the values that any process has for these names: under sudo or `env -i`, one has none itself."""
    found = map(environment, table() if secrets else ())
    values = {(name, env[name]) for env in found for name in secrets if env.get(name)}
    maskers = [
        Masker([name], {name: value}) for name, value in sorted(values, key=lambda pair: -len(pair[1]))
    ]

    def mask(text: str) -> str:
        for masker in maskers:
            text = masker.whole(text)
        return text

    return mask


def _devices(patterns: Sequence[str]) -> list[str]:
    home = glob.escape(os.path.expanduser("~"))
    globs = (home + pattern[1:] if pattern.startswith("~/") else pattern for pattern in patterns)
    return sorted({os.path.realpath(path) for pattern in globs for path in glob.glob(pattern)})


def _libc() -> Any:
    if sys.platform == "linux":
        with suppress(ImportError, OSError):
            import ctypes

            return ctypes.CDLL(None)
    return None


def _spent(pid: int) -> tuple[float, int]:
    """Seconds of CPU and bytes moved, with those of the children that it has waited for."""
    ticks = sum(map(int, fact(pid, "stat").rpartition(b")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK"), sum(map(int, fact(pid, "io").split()[1:4:2]))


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


def send(pids: set[int], number: signal.Signals) -> None:
    for pid in sorted(pids):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            output("sudo", "-n", "kill", f"-{number.value}", str(pid))


def session(pid: int) -> int | None:
    """None for a process that is gone. 0 is a real answer: the leader is outside our container."""
    try:
        return os.getsid(pid)
    except OSError:
        return None
