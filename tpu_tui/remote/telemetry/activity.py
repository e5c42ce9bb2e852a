"""What one TPU was doing when it was last sampled. Whatever is not known is None."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tpu_tui.remote.status import Holder, RunStatus, Verdict, verdict

FAILED_STATES = ("failed", "lost")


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
    duty: float | None = None  # percent
    stalled: bool = False  # the run has long been silent, and its chips are idle
    idle_since: float | None = None  # None unless it is known to be idle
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
