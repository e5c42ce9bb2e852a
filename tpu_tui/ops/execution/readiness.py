"""The steps that start or stop a TPU, wait until it is ready, and then run the user's command."""

import os
import signal
import subprocess
from pathlib import Path

from tpu_tui.cloud.shapes import Reading
from tpu_tui.errors import CloudError, Failure, Gone, Refused, TpuTuiError
from tpu_tui.model import Kind, Phase, Ref, Tpu, member_kind, tpu_variables
from tpu_tui.ops.execution.create import wait_for_capacity
from tpu_tui.ops.execution.work import Stopped, Work
from tpu_tui.ops.records.journal import Progress
from tpu_tui.ops.records.plan import Power, Redeploy, RunCommand, WaitReady, require_same, specs_of
from tpu_tui.storage import private_dir
from tpu_tui.text import printable

# The steps that start or stop a TPU, and that wait until it is ready.


def power(work: Work, step: Power) -> None:
    target, ref = step.target, step.target.ref
    start, passing, goal = ("STOPPED", "STARTING", "READY") if step.on else ("READY", "STOPPING", "STOPPED")

    def in_state(found: Reading | None, *states: str) -> bool:
        return found is not None and target.is_shown_by(found) and found.tpu.state in states

    for _ in work.polls(f"{ref.name} to be {goal}"):
        try:
            expected: tuple[str, ...] = (start, passing, goal)
            if operation := work.facts.get("operation"):
                ended = work.wait_for(operation, step.change, lambda found: in_state(found, goal))
                work.record(operation=None)
                if ended.error:
                    raise ended.error
                expected = (passing, goal)
            found = work.confirm(target.kind, ref, lambda found: in_state(found, *expected))  # noqa: B023
            if found is None:
                raise Gone(ref)
            require_same(target, found)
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


def wait_ready(work: Work, step: WaitReady) -> None:
    if step.queue:
        wait_for_capacity(work, "queued_resource", Ref(step.nodes[0].zone, step.queue))
    for planned in step.nodes:
        if not work.progress.created and (tpu := living(work, planned)).phase is Phase.QUEUED:
            wait_for_capacity(work, tpu.kind, tpu.ref)  # one that was already there may wait by itself
        for _ in work.polls(f"{planned.name} to be ready"):
            tpu = living(work, planned)
            if tpu.ready:
                break
            work.note(f"waiting while {tpu.condition}")


def living(work: Work, planned: Ref) -> Tpu:
    """The TPU of this name, in the zone where the task has put it. It raises if that has no hope."""
    ref, deleted = Ref(work.progress.place.zone, planned.name), work.progress.deleting

    def hopeful(found: Reading | None) -> bool:
        return found is not None and not found.tpu.hopeless and not (deleted and deleted.id == found.tpu.id)

    if (found := work.confirm(_kind_of(work.progress), ref, hopeful)) is None:
        raise Gone(ref)
    if found.tpu.hopeless:
        raise TpuTuiError(f"{ref} is {found.tpu.state}, and will not become ready.", "Recreate it.")
    return found.tpu


def _kind_of(progress: Progress) -> Kind:
    """Of the TPUs that a task brings up or waits for."""
    task = progress.task
    if progress.created:
        return member_kind(progress.spec_of(progress.created).kind)
    waited = [step.kind for step in task.steps if isinstance(step, WaitReady)]
    specified = [member_kind(spec.kind) for step in task.steps for spec in specs_of(step)]
    deployed = [step.kind for step in task.steps if isinstance(step, Redeploy)]
    return next(iter((*waited, *specified, *deployed)), "node")


# The step that runs the user's command on this machine, once a TPU is ready.


def run_command(work: Work, step: RunCommand) -> None:
    plan = work.job.plan
    with work.output_file.open("ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", step.command],
            env=os.environ | tpu_variables(plan.project, Ref(work.progress.place.zone, step.tpu.name)),
            cwd=_folder(work),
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
        raise TpuTuiError(printable(message), f"Its output is in {work.output_file}")


def _folder(work: Work) -> Path:
    """Where the job was started or, once that has gone, an empty folder in which nothing can be harmed."""
    started_in = work.job.plan.folder
    return Path(started_in) if os.path.isdir(started_in) else private_dir(work.job.folder / "empty")
