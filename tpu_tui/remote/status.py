"""The state of a pod's detached run, and the choice of workers."""

import re
from collections import Counter
from dataclasses import dataclass, field

from tpu_tui.errors import BadInput

# "replaced" was stopped by a deploy that has not started its own run; "lost" has no supervisor and no
# exit code, as after a reboot; "unknown" could not be read.
STATES = ("running", "failed", "lost", "killed", "replaced", "finished", "unknown", "none")


@dataclass(frozen=True)
class WorkerRun:
    worker: int
    state: str
    code: int | None = None
    silent: float | None = None  # seconds since its last output
    error: str = ""
    run: str = ""  # the id that all workers of one start share
    # By this machine's clock, so two readings differ by a little.
    started: float | None = field(default=None, compare=False)
    ended: float | None = field(default=None, compare=False)
    command: str = ""
    rebooted: bool = False  # the worker has booted since the run began, even if the run had ended by then


@dataclass(frozen=True)
class RunStatus:
    workers: tuple[WorkerRun, ...]

    @property
    def counts(self) -> Counter[str]:
        """Workers by state; a state that none is in counts 0."""
        return Counter(worker.state for worker in self.workers)

    @property
    def summary(self) -> str:
        """Such as "running 7/8, failed 1"; empty if no worker has ever had a run."""
        counts = self.counts
        present = [state for state in STATES if counts[state] and state != "none"]
        parts = [f"{state} {counts[state]}" for state in present]
        return ", ".join([f"{parts[0]}/{len(self.workers)}", *parts[1:]]) if parts else ""

    @property
    def ended(self) -> bool:
        return bool(self.workers) and self.counts.keys() <= {"finished", "failed", "killed"}

    @property
    def silent(self) -> float | None:
        """Seconds since any worker last wrote."""
        return min((worker.silent for worker in self.workers if worker.silent is not None), default=None)


def parse_workers(text: str, count: int) -> list[int]:
    """gcloud's --worker syntax: `all`, `3`, `1,4` or `1-3`."""
    if text.strip().lower() == "all":
        return list(range(count))
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match or (low := int(match[1])) > (high := int(match[2] or match[1])):
            raise BadInput(f"{text!r} does not name workers.", "Write it like all, 0, 1,4 or 1-3.")
        if high >= count:
            raise BadInput(f"There is no worker {high}.", f"This TPU's workers are 0 to {count - 1}.")
        numbers.update(range(low, high + 1))
    return sorted(numbers)
