"""A reservation, and its form on disk."""

import json
import re
import time
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from tpu_tui import codec
from tpu_tui.model import Ref, Requester
from tpu_tui.reservations.processes import may_be_running
from tpu_tui.text import one_line, time_left

FORMAT = 1
_LARGEST = 10**11  # as a time, still a year that datetime can show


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
    def holder(self) -> str:
        return self.user if self.pid is None else f"{self.user} (pid {self.pid})"

    @property
    def summary(self) -> str:
        """The holder and whatever helps to find them, for a message."""
        parts = [f"{self.holder} on {self.host}" if self.host else self.holder]
        if self.expires is not None and self.alive:
            parts.append(f"for {time_left(self.expires - time.time())} more")
        reason = self.note or self.command
        return " ".join(parts) + (f": {reason[:200]}" if reason else "")

    def covers(self, ref: Ref) -> bool:
        return self.name == ref.name and self.zone in ("", ref.zone)

    def blocks(self, requester: Requester) -> bool:
        in_lineage = self.host == requester.host and (self.pid, self.started) in requester.ancestors
        return self.alive and not (self.user == requester.user and (self.index is None or in_lineage))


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
        found = codec.decode(Reservation, {key: _harmless(record[key]) for key in _STORED & record.keys()})
    except (ValueError, RecursionError):
        return None
    if found.pid is not None:
        return replace(found, alive=may_be_running(found.pid, found.started, found.host, found.pid_space))
    return replace(found, alive=found.expires is None or time.time() < found.expires)


def _harmless(value: Any) -> Any:
    """Other users write these files, so text is made safe to print and numbers must be in range."""
    if isinstance(value, int | float) and not 0 <= value < _LARGEST:
        raise codec.Misshapen(value)
    return one_line(value) if isinstance(value, str) else value
