"""Waiting for a launch's run to begin. Until it has, the TPU has no log, or only an earlier run's."""

import time
from collections.abc import Callable

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.select import fits
from tpu_tui.model import Tpu
from tpu_tui.ops.babysitting.goal import RunMemory
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.session import Session

_LOOK_SECONDS = 0.2


def wait_for_first_run(session: Session, pattern: str, say: Callable[[str], None]) -> bool:
    """Waits for each launch that the pattern means. False if some start no run; raises if none does."""
    awaited = [
        (job, progress)
        for job in session.jobs.all()
        if job.plan.action == "launch"
        for progress in job.tasks
        if progress.status == "running" and not _has_begun(progress) and _is_meant(job, progress, pattern)
    ]
    failures = []
    for job, progress in awaited:
        name = progress.task.ref.name
        say(f"Waiting for job {job.id} to start the run on {name}.")
        while progress.status == "running" and not _has_begun(progress):
            time.sleep(_LOOK_SECONDS)
            job.refresh()
        if not _has_begun(progress):
            message = f"The launch of {name} has started no run. {progress.message or 'It was interrupted.'}"
            failures.append(TpuTuiError(message, progress.hint or f"See: tpu-tui jobs show {job.id}"))
    if failures and len(failures) == len(awaited):
        raise failures[0]
    for failure in failures:
        say(failure.message)
    return not failures


def _has_begun(progress: Progress) -> bool:
    run = codec.decode(RunMemory, progress.facts.get("run"))
    return run is not None and run.started


def _is_meant(job: Job, progress: Progress, pattern: str) -> bool:
    return any(fits(Tpu(job.plan.project, ref.zone, ref.name), pattern) for ref in progress.task.claims)
