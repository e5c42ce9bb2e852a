"""What a pod's chips, hosts and run are doing."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from tpu_tui.remote.logs.traces import Progress
from tpu_tui.remote.status import Holder, RunStatus, Verdict, verdict

# What a pod's chips and hosts are doing.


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


# What one TPU was doing when it was last sampled. Whatever is not known is None.


FAILED_STATES = ("failed", "lost")


class Users(NamedTuple):
    """The people whom a TPU's workers showed."""

    at: float = 0.0
    working: tuple[str, ...] = ()  # they have a live run, or hold chips
    last: str = ""  # who began the latest run


@dataclass(frozen=True)
class Activity:
    """Its times are by this machine's clock."""

    sampled: float
    status: RunStatus = field(default_factory=lambda: RunStatus(()))
    run_id: str = ""
    command: str = ""
    started: float | None = None
    ended: float | None = None  # of a run that has failed anywhere: when it first did
    lines: tuple[str, ...] = ()  # the last ones of `worker`, safe to show, with their colours
    last_line: str | None = None  # without colours
    worker: int = 0  # the one that is to blame, else the first that has printed anything
    curves: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # oldest first; may hold nan
    progress: Progress | None = None  # it comes with the curves
    duty: float | None = None  # percent
    stalled: bool = False  # the run has long been silent, and its chips are idle
    idle_since: float | None = None  # None unless it is known to be idle
    users: Users | None = None
    error: str = ""  # why something is unknown

    @cached_property
    def verdict(self) -> Verdict:
        """Of the workers that have a run, if any has."""
        known = tuple(worker for worker in self.status.workers if worker.state != "none")
        return verdict([RunStatus(known) if known else self.status])

    @property
    def run(self) -> str | None:
        """The run's state. None if there has been no run, or it is not known."""
        return None if self.verdict.state in ("none", "unknown") else self.verdict.state

    @property
    def strays(self) -> list[Holder]:
        """What holds chips and is not the run."""
        return [holder for worker in self.status.workers for holder in worker.strays]

    @property
    def failed(self) -> bool:
        return self.run in FAILED_STATES

    @property
    def run_age(self) -> float | None:
        """Seconds for which the run has been in its state."""
        since = self.started if self.run == "running" else self.ended
        return None if since is None or self.run is None else max(0.0, time.time() - since)

    @property
    def idle_seconds(self) -> float | None:
        return None if self.idle_since is None else max(0.0, time.time() - self.idle_since)
