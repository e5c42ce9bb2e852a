"""The end of a run: its logs and results come home, and only then does the TPU go."""

from dataclasses import replace
from pathlib import Path

from tpu_tui.errors import Reserved, TpuTuiError
from tpu_tui.model import Phase
from tpu_tui.ops.babysitting.ending import Ending, fate_of
from tpu_tui.ops.babysitting.state import WatchState

_COLLECT_TRIES = 8


def collect(state: WatchState) -> Ending | None:
    """An ending only if the results cannot be had. A failure that may pass is raised, to be tried again."""
    run = state.run
    state.work.note("bringing the results home")
    try:
        missing = _fetch(state)
    except (TpuTuiError, OSError) as error:
        if state.troubles.failures + 1 < _COLLECT_TRIES:
            raise
        return Ending(run.why, run.outcome, kept_because=str(getattr(error, "message", error)))
    found_nothing = (
        run.outcome == "out_of_time" and run.started and len(missing) == len(state.step.policy.pull)
    )
    if missing and (run.outcome == "finished" or found_nothing):
        return Ending(run.why, run.outcome, kept_because=f"No worker has {', '.join(missing)}.")
    fetched = [path for path in state.step.policy.pull if path not in missing]
    state.remember(state.memory, replace(run, collected=True), fetched=fetched, missing=missing)
    state.troubles.succeeded()
    return None


def dispose(state: WatchState) -> Ending | None:
    """An ending unless a job has begun to stop or delete the TPU."""
    run, seen, how = state.run, state.lookout.seen, state.step.policy.when_done
    if seen is None:
        return Ending(run.why, run.outcome, fate="gone")
    if how == "keep" or (how == "stop" and seen.phase is not Phase.READY):
        return Ending(run.why, run.outcome, fate=fate_of(seen))
    if run.outcome == "killed":
        return Ending(run.why, run.outcome, kept_because="Whoever killed the run may still need it.")
    try:
        state.repair.begin(state.plans.disposal(seen), how)
    except Reserved as error:
        return Ending(run.why, run.outcome, kept_because=error.message)
    return None


def _fetch(state: WatchState) -> list[str]:
    """Stop what is left of the run, and bring its logs and results home. Returns the paths not found."""
    policy, members = state.step.policy, [tpu for tpu in state.lookout.members if not tpu.dead]
    if state.step.deploy is None and not policy.pull:
        return []
    if state.rules.may_kill and state.run.outcome != "finished":
        state.workers.stop_run(members)
    try:
        state.workers.bring_logs_home(members)
    except TpuTuiError:
        if policy.when_done != "keep":  # else they are safe where they are
            raise
    if not policy.pull:
        return []
    to, sliced = Path(policy.to), len(state.lookout.saved.spec.node_names) > 1
    return state.workers.pull({tpu: to / tpu.name if sliced else to for tpu in members}, policy.pull)
