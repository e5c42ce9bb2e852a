"""Running a job's tasks side by side, from wherever their journal says they had got to."""

import resource
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import assert_never

from tpu_tui.errors import CloudError, Failure, Refused, TpuTuiError
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.execution.create import create
from tpu_tui.ops.execution.delete import call_off, delete, save
from tpu_tui.ops.execution.race import contend, losers_words, race, resume_races, withdraw
from tpu_tui.ops.execution.readiness import power, run_command, wait_ready
from tpu_tui.ops.execution.update import update
from tpu_tui.ops.execution.work import Stopped, TimedOut, Work
from tpu_tui.ops.records import history
from tpu_tui.ops.records.jobs import held, next_step
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import (
    CallOff,
    Check,
    Contend,
    Create,
    Delete,
    Power,
    Redeploy,
    RunCommand,
    Save,
    Step,
    Update,
    WaitReady,
    Watch,
    Withdraw,
    changes_of,
)
from tpu_tui.ops.session import Session
from tpu_tui.storage import file_key, state_dir

# A step returns closing words for its task, or nothing.
RunStep = Callable[[Work, Step], str | None]
_PAST_TENSES = {
    "create": "created",
    "delete": "deleted",
    "start": "started",
    "stop": "stopped",
    "update": "updated",
}
_MOST_FILES = 10240  # macOS allows no more
_SPARE_FILES = 64
_FILES_PER_TASK = 4


def run_step(work: Work, step: Step) -> str | None:
    match step:
        case Check():
            work.patiently(lambda: Catalog(work.session.source(step.spec.kind)).require_offered(step.spec))
        case Save():
            save(work, step)
        case Delete():
            delete(work, step)
        case Create(race=True):
            race(work, step, run_job)
        case Create():
            create(work, step)
        case Contend():
            contend(work, step, run_job)
        case Withdraw():
            return withdraw(work)
        case Power():
            power(work, step)
        case Update():
            update(work, step)
        case WaitReady():
            wait_ready(work, step)
        case RunCommand():
            run_command(work, step)
        case Redeploy():
            from tpu_tui.ops.execution.redeploy import redeploy  # SSH is slow to import

            redeploy(work, step)
        case CallOff():
            call_off(work, step)
        case Watch():
            raise TypeError("Only a babysitter can watch.")
        case _:
            assert_never(step)
    return None


def run_job(session: Session, job: Job, run: RunStep = run_step) -> None:
    """The caller holds the job's lock."""
    unfinished = [n for n, progress in enumerate(job.refresh().tasks) if progress.status == "running"]
    if any(task.races for task in job.plan.tasks):
        resume_races(session, job, run_job)
    works = [Work(session, job, number) for number in unfinished]
    with ThreadPoolExecutor(_parallel_tasks(job, len(works))) as pool:
        list(pool.map(lambda work: _run_task(work, run), works))


def _run_task(work: Work, run: RunStep) -> None:
    job, task = work.job, work.progress.task
    status, hint, failure = "failed", "", "final"
    try:
        message = _run_steps(work, run) or ""
        status, hint = "done", f"Undo with: {task.undo}" if task.undo else losers_words(work)
    except Stopped:
        stop = work.progress.stop or {}
        status, message = stop["status"], stop["message"]
    except TpuTuiError as error:
        message, hint = error.message, error.hint
        failure = _failure_class(error)
    except OSError as error:
        message, hint, failure = (
            f"Stopped by this machine: {error}.",
            "Check the disk, and that file.",
            "passing",
        )
    except Exception as error:
        traceback.print_exc()
        message, hint = f"tpu-tui has a bug: {error!r}", f"Please report it, with {job.output_file}"
    if status == "cancelled" or (status == "failed" and (failure == "passing" or _has_deleted(work))):
        hint = f"{hint}\n{next_step(job, work.progress)}".strip()
    if status == "failed" and not (job.plan.parent or work.has_said_why):  # a babysitter speaks for both
        what = (
            f"Withdrawing {task.ref}"
            if job.plan.race_of
            else f"{job.plan.action.capitalize()} of {task.ref.name}"
        )
        work.alert("failed", f"{what} failed. {message}")
    with suppress(OSError):  # then it reads as interrupted, which is true enough
        job.append("end", work.number, sync=True, status=status, message=message, hint=hint, failure=failure)


def _has_deleted(work: Work) -> bool:
    """A TPU that was there before, and not only what its own create left."""
    return bool(work.progress.deleting) and any(
        isinstance(step, Delete | CallOff) for step in work.progress.task.steps
    )


def _failure_class(error: TpuTuiError) -> str:
    if isinstance(error, TimedOut):
        return "passing"
    if isinstance(error, CloudError):
        return "called_off" if error.kind is Failure.ABORTED else "final"
    return "refused" if isinstance(error, Refused) else "final"


def _run_steps(work: Work, run: RunStep) -> str | None:
    plan, task = work.job.plan, work.progress.task
    role = "watching" if plan.watches else "working on"
    closing = None
    with ExitStack() as claims:
        for ref in sorted(task.claims):
            path = state_dir() / "claims" / file_key(role, *plan.scope, *ref)
            claims.enter_context(held(path, f"Another job is {role} {ref}."))
        for number in range(work.progress.resume_from, len(task.steps)):
            work.pause(0)
            work.write("step", step=number)
            closing = run(work, task.steps[number])
            if plan.watches:  # a babysitter goes through its own steps
                break
            _add_to_history(work, task.steps[number])
    return closing


def _add_to_history(work: Work, step: Step) -> None:
    if changes := changes_of(step):
        place = step.target.ref if isinstance(step, Update) else work.progress.place
        event = _PAST_TENSES[changes[0].verb]
        why = f"{work.job.plan.action}, job {work.job.id}"
        history.record(work.settings, event, place, f"{event.capitalize()} {place.name} ({why}).")


def _parallel_tasks(job: Job, wanted: int) -> int:
    """Each task holds some files open. Those that there is no room for wait, with their TPUs untouched."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft != resource.RLIM_INFINITY and soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    if job.plan.watches:  # these never end, so none can wait for another
        return max(1, wanted)
    each = _FILES_PER_TASK + max(len(task.claims) for task in job.plan.tasks)
    return max(1, min(wanted, (most - _SPARE_FILES) // each))
