"""The step that deploys a run's saved code, and starts it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.execution.readiness import living
from tpu_tui.ops.execution.work import TimedOut, Work
from tpu_tui.ops.records.journal import Started
from tpu_tui.ops.records.plan import Redeploy, Target
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.workers.clearing import make_way
from tpu_tui.ops.workers.deployer import Part
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.logs.buffer import Line, LogBuffer, prefix
from tpu_tui.remote.logs.lines import plain

_TRIES = 3  # a fresh VM often fails a setup for reasons of its own


def redeploy(work: Work, step: Redeploy) -> None:
    steps = [each for each in work.progress.task.steps if isinstance(each, Redeploy)]
    if step != steps[-1]:
        return  # slices start together or not at all, so the last of their steps deploys to them all
    run = Runs(work.settings).get(step.run) if step.run else None
    retried_by_watch = run is not None and bool(work.job.plan.parent) and run.status.started
    for tries_left in reversed(range(1 if retried_by_watch else _TRIES)):
        tpus = [living(work, each.tpu) for each in steps]
        if run:
            _require_its_own(work, run, tpus)
        results = asyncio.run(work.unless_stopped(_deploy(work, tpus, step, run)))
        if not (failed := [result for result in results if result.error]):
            work.record(started=Started(results[0].start if results[0].started else ""))
            return
        if not tries_left or any(result.refused for result in failed):
            break
        work.note("the deploy failed; trying again")
        work.pause(work.settings.poll_interval * 10)
    error = next((result for result in failed if result.failed), failed[0]).error
    assert error is not None
    if any(result.refused for result in failed):
        raise Refused(error.message, error.hint)
    kind = TimedOut if all(result.transient for result in failed) else TpuTuiError
    raise kind(error.message, error.hint)


def _require_its_own(work: Work, run: Run, tpus: Sequence[Tpu]) -> None:
    """The step has only names, and a namesake may have taken one."""
    own = work.progress.created.id if work.progress.created else run.status.machine.id
    if own not in [tpu.id for tpu in tpus]:
        request = Target("queued_resource", Ref(tpus[0].zone, tpus[0].queued_resource), own)
        if not (
            request.ref.name
            and request.is_shown_by(work.confirm(request.kind, request.ref, request.is_shown_by))
        ):
            raise Refused(f"{tpus[0].ref} is not the TPU of run {run.id}.", "It was not touched.")


async def _deploy(work: Work, tpus: Sequence[Tpu], step: Redeploy, run: Run | None) -> list[DeployResult]:
    def keep(lines: list[Line]) -> None:
        with suppress(OSError), work.output_file.open("a") as output:
            output.writelines(f"{prefix(line.worker)}{plain(line.text)}\n" for line in lines)

    parts = [Part(tpu, LogBuffer(1, keep_file=False, on_lines=keep)) for tpu in tpus]
    async with Workbench(work.session) as bench:
        try:
            joint = bench.joint_deploy(parts)
            if run and work.job.plan.parent and not step.start_only:
                await asyncio.gather(*(make_way(work.session, bench, run, tpu) for tpu in tpus))
            if run:
                results = await joint.of_run(
                    run, start_only=step.start_only, watched=bool(work.job.plan.parent)
                )
            else:
                results = await joint.from_last_deploys(step.recipe or None, start_only=step.start_only)
        except TpuTuiError as error:  # it could not begin, which says nothing against the code
            raise TimedOut(error.message, error.hint) from error
    return results
