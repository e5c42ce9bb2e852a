"""A babysitter's changes are jobs of their own, run beside it so that it keeps watching."""

import threading
from contextlib import ExitStack, suppress
from dataclasses import replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.babysitting.goal import Stage
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.steps import Create

FIRST = "bring up"
RECOVERY = "recover"


class Repair:
    """The one job, if any, that the babysitter has under way. The journal's `recovery` names it."""

    def __init__(self, work: Work) -> None:
        self._work, self._jobs = work, work.session.jobs
        self._thread: threading.Thread | None = None
        self.job: Job | None = None
        if job_id := work.facts.get("recovery"):
            with suppress(TpuTuiError):  # pruned while this babysitter lay interrupted
                self.job = self._jobs.get(job_id)

    @property
    def progress(self) -> Progress | None:
        return self.job.refresh().tasks[0] if self.job else None

    @property
    def action(self) -> str:
        return self.job.plan.action if self.job else ""

    @property
    def disposes(self) -> bool:
        return self.action in ("delete", "stop")

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def held_up(self) -> bool:
        progress = self.progress
        return progress is not None and bool(progress.until or progress.since or progress.status == "failed")

    @property
    def just_ended(self) -> bool:
        return self._thread is not None and not self._thread.is_alive()

    @property
    def stage(self) -> Stage:
        if (progress := self.progress) is None:
            return ""
        steps = progress.task.steps
        creating = next((number for number, step in enumerate(steps) if isinstance(step, Create)), -1)
        if progress.step > creating:
            return "finishing"
        return "creating" if progress.step == creating or progress.deleting else "clearing"

    def begin(self, plan: Plan, action: str, **facts: object) -> None:
        """`facts` are written down with the job's id, before it does anything."""
        parent = self._work.job
        plan = replace(plan, action=action, parent=parent.id, folder=parent.plan.folder)
        with ExitStack() as ownership:
            job, _ = ownership.enter_context(self._jobs.created(plan))
            self._work.record(recovery=job.id, **facts)
            self.job = job
            self._run(job, ownership.pop_all())

    def resume(self) -> None:
        assert self.job is not None
        with ExitStack() as ownership:
            ownership.enter_context(self._jobs.owning(self.job))
            self._run(self.job, ownership.pop_all())

    def take_result(self) -> Progress | None:
        """How the job came out, once for each time that it was run."""
        if not self.just_ended:
            return None
        self._thread = None
        return self.progress

    def drop(self, **facts: object) -> None:
        """End the job if it is unfinished, and forget it."""
        self._work.record(recovery=None, **facts)
        self.cancel("It is no longer needed.")
        self.job = None

    def cancel(self, because: str = "") -> None:
        if self.job and not self.job.refresh().tasks[0].stop:
            self._jobs.cancel(self.job, because=because)
        if self._thread:
            self._thread.join()
            self._thread = None

    def _run(self, job: Job, ownership: ExitStack) -> None:
        def run() -> None:
            with ownership:
                run_job(self._work.session, job)

        self._thread = threading.Thread(target=run, name=f"job-{job.id}")
        self._thread.start()
