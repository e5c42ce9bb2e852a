"""Running a job's tasks side by side, from wherever their journal says they had got to."""

import asyncio
import os
import signal
import subprocess
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from tpu_tui.errors import CloudError, Failure, Gone, Refused, TpuTuiError
from tpu_tui.model import FINAL_STATES, Ref, Tpu, tpu_variables
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.execution.context import Stopped, TimedOut, Work
from tpu_tui.ops.execution.create import create, wait_for_capacity
from tpu_tui.ops.execution.delete import delete, save
from tpu_tui.ops.records.jobs import held, next_step
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import (
    Check,
    Create,
    Delete,
    Power,
    Redeploy,
    RunCommand,
    Save,
    Step,
    WaitReady,
    require_same,
)
from tpu_tui.ops.session import Session
from tpu_tui.storage import file_key, state_dir
from tpu_tui.text import printable

# A step returns closing words for its task, or nothing.
RunStep = Callable[[Work, Step], str | None]
_DEPLOY_TRIES = 3


def run_step(work: Work, step: Step) -> None:
    match step:
        case Check():
            work.patiently(lambda: Catalog(work.cloud).require_offered(step.spec))
        case Save():
            save(work, step)
        case Delete():
            delete(work, step)
        case Create():
            create(work, step)
        case Power():
            _power(work, step)
        case WaitReady():
            _wait_ready(work, step)
        case RunCommand():
            _run_command(work, step)
        case Redeploy():
            asyncio.run(_redeploy(work, step))


def run_job(session: Session, job: Job, run: RunStep = run_step) -> None:
    """The caller holds the job's lock."""
    unfinished = [n for n, progress in enumerate(job.refresh().tasks) if progress.status == "running"]
    works = [Work(session, job, number) for number in unfinished]
    with ThreadPoolExecutor(len(works) or 1) as pool:
        list(pool.map(lambda work: _run_task(work, run), works))


def _run_task(work: Work, run: RunStep) -> None:
    job, task = work.job, work.progress.task
    status, hint, failure = "failed", "", "final"
    try:
        message = _run_steps(work, run) or ""
        status, hint = "done", f"Undo with: {task.undo}" if task.undo else ""
    except Stopped:
        stop = work.progress.stop or {}
        status, message = stop["status"], stop["message"]
    except TpuTuiError as error:
        message, hint = error.message, error.hint
        failure = (
            "passing" if isinstance(error, TimedOut) else "refused" if isinstance(error, Refused) else "final"
        )
    except OSError as error:
        message, hint, failure = f"Stopped by this machine: {error}.", "Is the disk full?", "passing"
    except Exception as error:
        traceback.print_exc()
        message, hint = f"tpu-tui has a bug: {error!r}", f"Please report it, with {job.output_file}"
    if status == "cancelled" or (status == "failed" and (failure == "passing" or work.facts.get("deleting"))):
        hint = f"{hint}\n{next_step(job, work.progress)}".strip()
    if status == "failed" and not job.plan.parent:  # a babysitter speaks for its recoveries
        work.alert("failed", f"{job.plan.action.capitalize()} of {task.ref.name} failed. {message}")
    with suppress(OSError):  # then it reads as interrupted, which is true enough
        job.append("end", work.number, sync=True, status=status, message=message, hint=hint, failure=failure)


def _run_steps(work: Work, run: RunStep) -> str | None:
    plan, task = work.job.plan, work.progress.task
    role = "watching" if plan.action == "babysit" else "working on"
    closing = None
    with ExitStack() as claims:
        for ref in sorted(task.claims):
            path = state_dir() / "claims" / file_key(role, plan.endpoints.tpu, plan.project, *ref)
            claims.enter_context(held(path, f"Another job is {role} {ref}."))
        for number in range(work.progress.resume_from, len(task.steps)):
            work.pause(0)
            work.job.append("step", work.number, step=number)
            closing = run(work, task.steps[number])
    return closing


def _power(work: Work, step: Power) -> None:
    ref = step.target.ref
    start, passing, goal = ("STOPPED", "STARTING", "READY") if step.on else ("READY", "STOPPING", "STOPPED")
    for _ in work.polls(f"{ref.name} to be {goal}"):
        try:
            if operation := work.facts.get("operation"):
                outcome = work.outcome(operation)
                work.record(operation=None)
                if isinstance(outcome, CloudError):
                    raise outcome
            if (found := work.read("node", ref)) is None:
                raise Gone(ref)
            require_same(step.target, found)
            if found.tpu.state == goal:
                return
            if found.tpu.state == start:
                work.record(operation=work.send(step.change, step.protected, operation=None))
            elif found.tpu.state != passing:
                raise Refused(f"{ref} is {found.tpu.state} now.", f"Try again when it is {start}.")
        except CloudError as error:
            if error.kind is Failure.STOCKOUT:
                error.hint = "It is still stopped, with its disk. Try again later."
            work.back_off(error)


def _wait_ready(work: Work, step: WaitReady) -> None:
    if step.queue:
        wait_for_capacity(work, "queued_resource", Ref(step.nodes[0].zone, step.queue))
    for planned in step.nodes:
        ref = Ref(work.progress.place.zone, planned.name)
        for _ in work.polls(f"{ref.name} to be ready"):
            tpu = _existing(work, ref)
            if tpu.ready:
                break
            if tpu.state in FINAL_STATES:
                raise TpuTuiError(f"{ref} is {tpu.state}, and will not become ready.", "Recreate it.")
            work.note(f"waiting while {tpu.condition}")


def _run_command(work: Work, step: RunCommand) -> None:
    plan = work.job.plan
    with work.job.output_file.open("ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", step.command],
            env=os.environ | tpu_variables(plan.project, step.tpu),
            cwd=plan.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        while process.poll() is None:
            work.pause(0.05)
    except Stopped:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    if process.returncode:
        message = f"The TPU is ready, but this command exited with {process.returncode}: {step.command}"
        raise TpuTuiError(printable(message), f"Its output is in {work.job.output_file}")


async def _redeploy(work: Work, step: Redeploy) -> None:
    from tpu_tui.ops.workers.workbench import Workbench

    async with Workbench(work.session) as workbench:
        for _ in range(_DEPLOY_TRIES):  # on a fresh VM, setup often meets a locked apt
            result = await workbench.redeploy(_existing(work, step.tpu), step.recipe or None)
            if result.ok:
                return
            work.pause(work.settings.poll_interval * 10)
    raise TpuTuiError(f"The TPU is back, but the deploy failed: {result.summary}", "Deploy it by hand.")


def _existing(work: Work, ref: Ref) -> Tpu:
    if (found := work.read("node", ref)) is None:
        raise Gone(ref)
    return found.tpu
