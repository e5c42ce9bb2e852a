"""Telling users, machines and processes apart. Whatever cannot be judged counts as running."""

import os
import pwd
import socket
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tpu_tui.errors import BadInput
from tpu_tui.model import Requester
from tpu_tui.text import one_line, shell_line

MAX_PID = 2**31 - 1
HIDDEN = 0.0  # the start time of a process that exists but may not be inspected


def user_name(uid: int | None = None) -> str:
    """From the user id, as $USER can be left over from `su`."""
    uid = os.geteuid() if uid is None else uid
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def host_name() -> str:
    return socket.gethostname()


@cache
def pid_space() -> str:
    """`BOOT/NAMESPACE`, within which a PID and start time name one process. Empty on macOS."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def start_time(pid: int) -> float | None:
    """What tells this process from a later one with its PID; None if it is gone or a zombie."""
    if not 0 < pid <= MAX_PID:
        return None
    try:
        if sys.platform == "linux":
            # psutil adds the boot time, which moves whenever the clock is set.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            state, threads, ticks = fields[0], int(fields[17]), int(fields[19])
            return None if state in b"ZX" and threads <= 1 else ticks / os.sysconf("SC_CLK_TCK")
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.ZombieProcess:
        return None
    except (OSError, IndexError, psutil.Error):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return None
        except PermissionError:
            pass
        return HIDDEN


def is_running(pid: int, started: float) -> bool:
    now = start_time(pid)
    return now is not None and (now == started or HIDDEN in (now, started))


def may_be_running(pid: int, started: float, host: str, space: str) -> bool:
    """`is_running` for a process that was recorded on any machine, in any boot or container."""
    if host != host_name():
        return True
    if space and pid_space() and space != pid_space():
        return space.partition("/")[0] == pid_space().partition("/")[0]
    return is_running(pid, started)


def require_process(pid: int) -> float:
    """The start time of a process that the user named."""
    hint = "Give the PID of a running process, such as $$ for this shell."
    if pid <= 0:
        raise BadInput(f"{pid} is not a PID: it must be above zero.", hint)
    if (started := start_time(pid)) is None:
        raise BadInput(f"Process {pid} is not running.", hint)
    return started


def command_of(pid: int) -> str:
    try:
        return one_line(shell_line(psutil.Process(pid).cmdline()))
    except (psutil.Error, OSError):
        return ""


def current_requester() -> Requester:
    process = psutil.Process()
    ancestors: dict[int, float] = {}
    with suppress(psutil.Error):
        while process.pid not in ancestors and (started := start_time(process.pid)) is not None:
            ancestors[process.pid] = started
            if not (parent := process.ppid()):
                break
            process = psutil.Process(parent)
    return Requester(user_name(), host_name(), tuple(ancestors.items()))
