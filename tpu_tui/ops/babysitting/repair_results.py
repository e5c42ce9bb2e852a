"""What a babysitter makes of its own jobs: each is done, or needless, or tried again from where it got to."""

import time
from contextlib import suppress
from dataclasses import replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.babysitting.ending import Ending
from tpu_tui.ops.babysitting.goal import on_new_tpu, on_started
from tpu_tui.ops.babysitting.repair import FIRST, RECOVERY
from tpu_tui.ops.babysitting.state import WatchState
from tpu_tui.ops.babysitting.verdict import Memory
from tpu_tui.ops.records.facts import Created
from tpu_tui.ops.records.journal import Progress
from tpu_tui.ops.records.steps import CallOff, Power, Redeploy

_NOUNS = {RECOVERY: "recovery", FIRST: "launch"}


def tend_repair(state: WatchState) -> Ending | None:
    repair = state.repair
    if result := repair.take_result():
        state.work.pause(0)
        return _take_in(state, result)
    if (progress := repair.progress) and not repair.running and not state.troubles.backing_off:
        if repair.disposes and progress.status != "done" and not _past_return(progress):
            repair.drop()  # someone may have started a run since, so the next look decides afresh
        elif isinstance(progress.task.steps[progress.step], Redeploy) and progress.status != "done":
            drop_repair(state)  # it may have started the run already; the next look says what is owed
        elif repair.disposes or repair.stage != "finishing" or _still_there(state):
            repair.resume()
    return None


def adopt_new_tpu(state: WatchState) -> None:
    progress = state.repair.progress
    if progress is None or (created := progress.created) is None or created.id == state.memory.id:
        return
    specs = progress.task.creates
    with suppress(TpuTuiError):  # the next look saves it
        state.lookout.adopt(next(spec for spec in specs if spec.zone == created.zone), created.id)
    memory = Memory(created.id, recoveries=state.memory.recoveries, former_id=state.memory.id)
    run = on_new_tpu(state.run, state.rules)
    if not run.started:  # the wait for capacity does not come out of the first deploy's time
        run = replace(run, clock_from=time.time())
    state.remember(memory, run, created=Created(created.zone, created.id))
    state.troubles.succeeded()


def drop_repair(state: WatchState, **facts: object) -> None:
    """A recovery counts once it has brought the TPU back, whatever became of its later steps."""
    if state.repair.action == RECOVERY and state.repair.stage == "finishing":
        facts["recovered"] = state.work.progress.recoveries + 1
    state.repair.drop(**facts)


def _take_in(state: WatchState, result: Progress) -> Ending | None:
    repair, action = state.repair, state.repair.action
    if result.status == "cancelled" or result.failure == "called_off" or result.stop:
        repair.drop()
        why = result.message if result.failure == "called_off" else "its recovery was cancelled"
        return Ending(why.rstrip("."), wound_up=False, failed=True, hint=result.hint)
    if repair.stage == "finishing":
        adopt_new_tpu(state)
    if result.status != "done":
        return _take_in_failure(state, result)
    if repair.disposes:
        return Ending(state.run.why, state.run.outcome, fate="deleted" if action == "delete" else "stopped")
    state.run = on_started(state.run, time.time())
    drop_repair(state, **state.as_facts)
    state.troubles.succeeded()
    if action == RECOVERY:
        state.work.alert("recovered", f"{state.name} is back.")
    return None


def _take_in_failure(state: WatchState, result: Progress) -> Ending | None:
    repair, action = state.repair, state.repair.action
    final = result.status == "failed" and result.failure != "passing"
    nothing_asked_for = not result.created and (result.attempt is None or result.attempt.failed)
    in_deploy = isinstance(result.task.steps[result.step], Redeploy)
    if action == FIRST and final and repair.stage != "finishing" and nothing_asked_for:
        return Ending(result.message.rstrip("."), wound_up=False, failed=True, hint=result.hint)
    if in_deploy and result.failure == "final" and not state.run.started:
        state.run = replace(state.run, setup_error=result.message.rstrip("."))
        repair.drop(**state.as_facts)
        return None
    starting = isinstance(result.task.steps[result.step], Power)
    tpu_is_up = repair.stage == "finishing" and not starting and (in_deploy or final)
    cloud_moved_on = result.failure == "refused" and nothing_asked_for and not starting
    if (tpu_is_up or cloud_moved_on) and not repair.disposes:  # the next look says what is still owed
        drop_repair(state)
    state.troubles.failed(
        f"The {_NOUNS.get(action, action)} of {state.name} did not finish. {result.message}"
    )
    return None


def _still_there(state: WatchState) -> bool:
    """Whether the last look showed our TPU. A job's later steps go by name, and would take a namesake."""
    return state.lookout.seen is not None and state.lookout.seen.id == state.memory.id


def _past_return(disposal: Progress) -> bool:
    """Whether Google has accepted its delete, or it is about a TPU that never came up."""
    sent = disposal.deleting
    return isinstance(disposal.task.steps[0], CallOff) or bool(sent and (sent.operation or sent.finished))
