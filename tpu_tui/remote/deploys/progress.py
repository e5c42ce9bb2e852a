"""How a deploy is going, worker by worker."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from tpu_tui.errors import CloudError, Refused, Reserved, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.store import FailedDeploy
from tpu_tui.remote.status import ConnectionLost, HostKeyChanged, Unreachable, combined, name_workers
from tpu_tui.text import plural

# "held" is a worker that did its part, and went no further because another failed.
DeployPhase = Literal[
    "connect", "sync", "stop", "setup", "files", "restore", "check", "start", "done", "held"
]
_NO_CONTACT = (Unreachable, ConnectionLost, HostKeyChanged, CloudError)


@dataclass
class WorkerProgress:
    worker: int
    phase: DeployPhase = "connect"  # after a failure, where it happened
    progress: float = 0.0  # how much of this phase is done, from 0 to 1
    error: TpuTuiError | None = None
    sent: int = 0  # files
    removed: int = 0
    code: int | None = None  # of a setup that failed


@dataclass
class DeployResult:
    """Updated in place while the deploy runs."""

    workers: list[WorkerProgress] = field(default_factory=list)
    tpu: Tpu | None = None  # as it was once ready
    waiting: str = ""  # what must happen before any worker is touched
    started: bool = False  # whether a run was started
    start: str = ""  # the id that it was, or would have been, started under
    attempt: FailedDeploy | None = None
    # The deploys to other slices that failed, and so kept this one from starting.
    held_by: list["DeployResult"] = field(default_factory=list, repr=False)

    @property
    def ok(self) -> bool:
        return bool(self.workers) and all(worker.phase == "done" for worker in self.workers)

    @property
    def failed(self) -> list[int]:
        return [worker.worker for worker in self.workers if worker.error]

    @property
    def error(self) -> TpuTuiError | None:
        """Every failure, with its workers."""
        errors = {worker.worker: worker.error for worker in self.workers if worker.error}
        if errors:
            return combined("The deploy failed, so no run was started", errors)
        if self.held_by:
            return TpuTuiError(f"No run was started, as the deploy to {self._holders} failed.")
        return None

    @property
    def transient(self) -> bool:
        """Whether it failed only for want of a connection, a login or a reply, so a repeat may succeed."""
        return bool(self._causes) and all(isinstance(error, _NO_CONTACT) for error in self._causes)

    @property
    def refused(self) -> bool:
        """Whether a guard stopped it, which says nothing against the code."""
        return any(isinstance(error, Refused) for error in self._causes)

    @property
    def in_use(self) -> str:
        """Another person's work that stopped it, and that only --force overrides."""
        return next((error.message for error in self._causes if isinstance(error, Reserved)), "")

    @property
    def _causes(self) -> list[TpuTuiError]:
        return [worker.error for result in (self, *self.held_by) for worker in result.workers if worker.error]

    @property
    def _holders(self) -> str:
        return ", ".join(result.tpu.name for result in self.held_by if result.tpu)

    @property
    def phase(self) -> DeployPhase:
        """That of the slowest worker."""
        phases: list[DeployPhase] = [worker.phase for worker in self.workers]
        return min(phases or ["connect"], key=get_args(DeployPhase).index)

    @property
    def summary(self) -> str:
        if self.failed:
            return f"{self.workers[self.failed[0]].phase} failed on {name_workers(self.failed)}"
        if self.held_by:
            return f"held back by {self._holders}"
        if self.ok:
            return f"{'running on' if self.started else 'deployed to'} {plural(len(self.workers), 'worker')}"
        if self.waiting or not self.workers:
            return self.waiting
        slowest = self.phase
        past = sum(worker.phase != slowest or worker.progress == 1 for worker in self.workers)
        return f"{slowest} {past}/{len(self.workers)}"
