"""What a pod's chips and hosts are doing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_tui.remote.status import Holder, RunStatus

IDLE_DUTY = 1.0  # percent
STALL_SECONDS = 600.0  # long enough for most compilations


class Usage(NamedTuple):
    used: int
    total: int


@dataclass(frozen=True)
class Chip:
    duty: float | None  # percent
    hbm: Usage | None


@dataclass(frozen=True)
class WorkerChips:
    worker: int
    chips: tuple[Chip, ...] | None = None  # None when no workload serves metrics
    load: float | None = None
    cpus: int | None = None
    memory: Usage | None = None
    disk: Usage | None = None
    holders: tuple[Holder, ...] = ()
    error: str = ""

    @property
    def duty(self) -> float | None:
        """The mean over the chips that report one."""
        duties = [chip.duty for chip in self.chips or () if chip.duty is not None]
        return sum(duties) / len(duties) if duties else None

    @property
    def why_no_chips(self) -> str:
        return "unknown" if self.error else "no metrics" if self.holders else "no workload"

    @property
    def idle(self) -> bool:
        """Chips that are held but report nothing, or that could not be read, are not known to be idle."""
        if self.error:
            return False
        return not self.holders if self.duty is None else self.duty < IDLE_DUTY


@dataclass(frozen=True)
class Freed:
    worker: int
    ended: tuple[int, ...] = ()
    remaining: tuple[Holder, ...] = ()
    lock_removed: bool = False
    error: str = ""

    @property
    def ok(self) -> bool:
        return not self.remaining and not self.error


def percent_used(usage: Usage | None) -> float | None:
    return 100 * usage.used / usage.total if usage and usage.total else None


def diagnose(
    workers: Sequence[WorkerChips], status: RunStatus | None, stall_seconds: float = STALL_SECONDS
) -> Literal["idle", "stalled"] | None:
    """A run that is silent while every chip is idle has stalled. With no run, the pod is just idle."""
    if not workers or not all(worker.idle for worker in workers):
        return None
    if status and status.counts["running"]:
        return "stalled" if (status.silent or 0) >= stall_seconds else None
    return "idle"
