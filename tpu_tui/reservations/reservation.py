"""A reservation, its holder, and its form on disk."""

import json
import os
import pwd
import re
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tpu_tui import codec
from tpu_tui.errors import BadInput, Reserved
from tpu_tui.model import Ref, Requester
from tpu_tui.text import iso_time, one_line, shell_line, time_left

# Telling users, machines and processes apart. Whatever cannot be judged counts as running.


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


def short_host_name() -> str:
    """Without its domain, which changes with the network that a laptop is on."""
    return host_name().partition(".")[0].lower()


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


# A reservation, and its form on disk.


FORMAT = 1


def parse_index(text: str) -> int | None:
    """Only the plain spelling counts: `01` and `1` are different files and different TPUs."""
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else None


class Pool(NamedTuple):
    """The TPUs `<name>-<index>`, in one zone or, if that is empty, in any."""

    name: str
    zone: str = ""

    def tpu_name(self, index: int) -> str:
        return f"{self.name}-{index}"

    def index_of(self, ref: Ref) -> int | None:
        name, dash, index = ref.name.rpartition("-")
        return parse_index(index) if dash and name == self.name and self.zone in ("", ref.zone) else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Reservation:
    """A pool slot, held by a process, or a named lock, held by a person."""

    name: str
    zone: str = ""
    project: str = ""
    index: int | None = None  # None for a named lock
    user: str
    host: str = ""
    pid: int | None = None
    command: str = ""
    since: float
    expires: float | None = None
    note: str = ""
    alive: bool = True

    id: str = ""  # differs between two reservations of one TPU
    endpoint: str = ""
    started: float = 0.0  # with `pid_space`, tells the holder from a later process with its PID
    pid_space: str = ""
    slot_file: str = ""
    queued_resource: str = ""  # the request that the locked TPU is, or belongs to

    @property
    def kind(self) -> str:
        return "lock" if self.index is None else "pool"

    @property
    def shared(self) -> bool:
        """Whether other machines see it."""
        return False

    @property
    def has_watcher(self) -> bool:
        """Then it is no lock that a person could take or release."""
        return False

    @property
    def is_own_watch(self) -> bool:
        return False

    @property
    def unwatched_since(self) -> float | None:
        return None

    def now(self) -> float:
        """By the clock that its times are by."""
        return time.time()

    @property
    def holder(self) -> str:
        return self.user if self.pid is None else f"{self.user} (pid {self.pid})"

    @property
    def remark(self) -> str:
        if (since := self.unwatched_since) is None:
            return self.note
        return f"unwatched for {time_left(self.now() - since)}, since {iso_time(since)}"

    @property
    def summary(self) -> str:
        """The holder and whatever helps to find them, for a message."""
        parts = [
            f"{self.holder} on {self.host}"
            if self.host and not self.user.endswith(f"@{self.host}")
            else self.holder
        ]
        if self.expires is not None and self.alive:
            parts.append(f"for {time_left(self.expires - self.now())} more")
        reason = self.remark or self.command
        return " ".join(parts) + (f": {reason[:200]}" if reason else "")

    def covers(self, ref: Ref) -> bool:
        return self.name == ref.name and self.zone in ("", ref.zone)

    def blocks(self, requester: Requester) -> bool:
        in_lineage = self.host == requester.host and (self.pid, self.started) in requester.ancestors
        return self.alive and not (self.user == requester.user and (self.index is None or in_lineage))


def reserved(held: Reservation) -> Reserved:
    verb = {"lock": "locked", "pool": "reserved", "watch": "watched"}[held.kind]
    return Reserved(f"{held.name} is {verb} by {held.summary}.", "Ask the holder, or override with --force.")


_STORED = {field.name for field in fields(Reservation)} - {"alive"}
_ALWAYS_STORED = _STORED - {"queued_resource"}


def encode(reservation: Reservation) -> bytes:
    record = {key: value for key, value in codec.encode(reservation).items() if key in _STORED}
    return json.dumps({"format": FORMAT, **record}, indent=1).encode() + b"\n"


def decode(data: bytes) -> Reservation | None:
    """The reservation as it stands now; None if the data is damaged or of another format."""
    try:
        record = codec.decode(dict[str, Any], json.loads(data)) or {}
        # With a key missing, its default could make a lock that is held look free.
        if record.get("format") != FORMAT or not record.keys() >= _ALWAYS_STORED:
            return None
        found = codec.decode(
            Reservation, {key: codec.harmless(record[key]) for key in _STORED & record.keys()}
        )
    except (ValueError, RecursionError):
        return None
    if found.pid is not None:
        return replace(found, alive=may_be_running(found.pid, found.started, found.host, found.pid_space))
    return replace(found, alive=found.expires is None or time.time() < found.expires)
