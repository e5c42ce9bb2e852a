"""The last check before a job that nobody confirmed stops or deletes a TPU. It takes a look of its own."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from tpu_tui.errors import Refused
from tpu_tui.model import Tpu
from tpu_tui.ops.records.plan import CallOff, Plan, Step
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.deployer import is_deploying
from tpu_tui.ops.workers.evidence import (
    Objection,
    RunSight,
    held_words,
    locks_on,
    objection,
    sight_of,
)
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.status import RunStatus


def require_evidence(session: Session, plan: Plan, step: Step, tpu: Tpu, members: Sequence[Tpu]) -> None:
    """Raises unless the TPU is the run's, nothing is at work on it, and what the run wrote is home."""
    up = [each for each in members if not (each.hopeless or each.being_created)]
    recovering = bool(plan.tasks[0].creates)
    if recovering and not up:
        return  # it is dead, and about to be put back
    if not plan.run:
        raise Refused("This job has no record of its run.", f"Resume job {plan.parent} instead.")
    run = Runs(session.settings).get(plan.run)
    is_its_machine = tpu.id == run.status.machine.id
    # What a called-off create has made was never used, and that step has its own proof.
    if not (is_its_machine or isinstance(step, CallOff)):
        raise Refused(f"{tpu.ref} is not shown to be the TPU of run {run.id}.", "It was not touched.")
    sight = _look(session, run, up) if up else None
    if recovering:  # the run cannot go on there, but someone else's work may
        against = _others_at_work(sight) if run.spec.command and sight else ""
    else:
        untouched = not (is_its_machine and run.has_touched(up))
        locks = locks_on(session, tpu.refs)
        against = (objection(run.status, sight, locks.holders, untouched) or Objection(locks.unknown)).why
    if against:
        raise Refused(against, "It was not touched.")


def _others_at_work(sight: RunSight) -> str:
    if sight.whose == "foreign" and sight.verdict.alive:
        return f"It has {sight.stranger}."
    return held_words(sight.verdict.strays) if sight.verdict.strays else ""


def _look(session: Session, run: Run, members: Sequence[Tpu]) -> RunSight:
    async def read() -> list[RunStatus]:
        async with Workbench(session) as bench:
            return await bench.statuses(members, log_in=bool(run.spec.command or run.spec.terms.may_end_runs))

    sight = sight_of(session, run, members, asyncio.run(read()))
    return replace(sight, deploying=is_deploying(session.settings, members))
