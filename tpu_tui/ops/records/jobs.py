"""All of a user's jobs: starting them detached, finding, cancelling and pruning them."""

import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.ops.records.journal import UNFINISHED, Job, Progress
from tpu_tui.ops.records.plan import Plan, Save, own_command
from tpu_tui.settings import Settings
from tpu_tui.storage import lock_file, lock_waits, private_dir, state_dir

_KEEP_FINISHED = 200
_KEEP_SECONDS = 30 * 86400


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = state_dir() / "jobs"
        self._known: dict[str, Job] = {}
        self._scanning = threading.Lock()

    def all(self) -> list[Job]:
        """This project's jobs, newest first."""
        here = (self._settings.project, self._settings.endpoints.tpu)
        return [job for job in self._scan() if (job.plan.project, job.plan.endpoints.tpu) == here]

    def get(self, job_id: str) -> Job:
        if not job_id.isalnum() or not (self._folder / job_id / "plan.json").is_file():
            raise BadInput(f"There is no job {job_id!r}.", "List them with: tpu-tui jobs")
        return Job(self._folder / job_id).refresh()

    def interrupted(self) -> list[Job]:
        return [job for job in self.all() if job.awaits_resume]

    def unfinished(self, refs: Collection[Ref], *, watching: bool) -> Iterator[tuple[Job, Progress]]:
        """The tasks that watch, or else those that change, any of these TPUs."""
        for job in self.all():
            if (job.plan.action == "babysit") == watching:
                for progress in job.tasks:
                    if progress.status in UNFINISHED and not set(progress.task.claims).isdisjoint(refs):
                        yield job, progress

    def start(self, plan: Plan) -> Job:
        with self.created(plan) as (job, lock):
            _spawn(job, lock)
        return job

    def resume(self, job: Job) -> None:
        with self.owning(job) as lock:
            _spawn(job, lock)

    @contextmanager
    def created(self, plan: Plan) -> Iterator[tuple[Job, int]]:
        """A new job with its lock, taken before anyone can see the job and think it interrupted."""
        self._prune()
        folder = self._folder / secrets.token_hex(4)
        try:
            with held(private_dir(folder) / "lock", "Another job has the same id.") as lock:
                yield Job.create(folder, plan), lock
        except OSError as error:
            message = f"Could not write the job's journal in {self._folder}: {error.strerror}."
            raise TpuTuiError(message, "Free some space there, and try again.") from error

    @contextmanager
    def owning(self, job: Job) -> Iterator[int]:
        with held(job.lock_file, f"Job {job.id} is already running.") as lock:
            job.append("start", sync=True)
            yield lock

    def cancel(self, job: Job, progress: Progress | None = None, *, because: str = "") -> None:
        """Ask a job, or one of its tasks, to stop. Given a reason, it ends for good and cannot be resumed."""
        for number, each in enumerate(job.tasks):
            if each.status in UNFINISHED and (progress is None or each is progress):
                status, message = ("done", because) if because else ("cancelled", "Cancelled.")
                job.append(
                    "stop", number, sync=True, status=status, message=message, hint=next_step(job, each)
                )
                if recovery := job.refresh().tasks[number].facts.get("recovery"):
                    with suppress(BadInput):
                        self.cancel(self.get(recovery))

    def _scan(self) -> list[Job]:
        with self._scanning:
            names = os.listdir(self._folder) if self._folder.is_dir() else []
            self._known = {name: job for name in names if (job := self._known.get(name) or self._open(name))}
            return sorted((job.refresh() for job in self._known.values()), key=lambda job: -job.created)

    def _open(self, name: str) -> Job | None:
        try:
            return Job(self._folder / name)
        except (OSError, TpuTuiError, KeyError, TypeError):
            return None  # still being written, or not ours to read; `get` says which

    def _prune(self) -> None:
        finished = [job for job in self._scan() if job.status not in UNFINISHED]
        for position, job in enumerate(finished):
            idle = time.time() - max(job.created, *(progress.last_active for progress in job.tasks))
            if idle > _KEEP_SECONDS or (position >= _KEEP_FINISHED and idle > 3600):
                shutil.rmtree(job.folder, ignore_errors=True)


def next_step(job: Job, progress: Progress) -> str:
    """What a task that stops early leaves the user to do."""
    if job.plan.action == "babysit":
        return ""
    resume = f"tpu-tui jobs resume {job.id}"
    if progress.facts.get("created") or progress.facts.get("attempt", {}).get("operation"):
        return f"The create was already sent, and stands. To go on: {resume}"
    saves = [step for step in progress.task.steps if isinstance(step, Save)]
    if saves and progress.facts.get("deleting"):
        restore = own_command("restore", saves[-1].spec.ref, job.plan.project)
        return f"The delete was already sent; the settings are saved. Run: {resume}, or: {restore}"
    return f"To go on: {resume}"


@contextmanager
def held(path: Path, message: str, hint: str = "See: tpu-tui jobs") -> Iterator[int]:
    """Hold a lock. Readers probe locks for an instant, so one refusal is not yet an answer."""
    with lock_file(path) as lock:
        for pause in lock_waits(lock, 0.5, Refused(message, hint)):
            time.sleep(pause)
        yield lock


def _spawn(job: Job, lock: int) -> None:
    """The runner inherits the lock, and has its own session, so it outlives the terminal."""
    with open(os.open(job.output_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as output:
        runner = subprocess.Popen(
            [sys.executable, "-P", "-m", "tpu_tui.ops.detached", str(job.folder)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock],
            start_new_session=True,
        )
    threading.Thread(target=runner.wait, daemon=True).start()  # or it would linger as a zombie
    job.append("runner", pid=runner.pid)
