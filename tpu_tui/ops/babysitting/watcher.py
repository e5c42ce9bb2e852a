"""Watching one TPU: look, decide, act, and look again. Only a decision, or the user, ends it."""

import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import assert_never

from tpu_tui import codec
from tpu_tui.clock import awake
from tpu_tui.errors import Gone, TpuTuiError
from tpu_tui.model import Phase
from tpu_tui.ops.babysitting.ending import Ending, fate_of
from tpu_tui.ops.babysitting.goal import Order, RunObservation, World, reconcile
from tpu_tui.ops.babysitting.repair import FIRST, RECOVERY
from tpu_tui.ops.babysitting.repair_results import adopt_new_tpu, drop_repair, tend_repair
from tpu_tui.ops.babysitting.reporting import Reporter
from tpu_tui.ops.babysitting.state import WatchState
from tpu_tui.ops.babysitting.verdict import Observation
from tpu_tui.ops.babysitting.winding_up import collect, dispose
from tpu_tui.ops.execution.context import Stopped, Work
from tpu_tui.ops.records.steps import Step, Watch


def babysit(work: Work, step: Step) -> str:
    """Whichever step it is given, it does the whole task: a launch's earlier steps are its first repair."""
    watch = work.progress.task.steps[-1]
    assert isinstance(watch, Watch)
    state = WatchState(work, watch)
    try:
        ending = _watch(state, Reporter(state))
    finally:
        with suppress(OSError):
            state.close()
    return ending.announce(work, watch)


def _watch(state: WatchState, reporter: Reporter) -> Ending:
    while True:
        before = (state.run.outcome, state.run.collected)
        try:
            if ending := _turn(state, reporter):
                return ending
        except Stopped:
            raise
        except Gone:
            pass  # the cloud moved on while we planned
        except (TpuTuiError, OSError) as error:
            state.troubles.failed(f"{state.name}: {getattr(error, 'message', error)} Trying again.")
        except Exception as error:
            traceback.print_exc()
            state.troubles.failed(f"{state.name}: tpu-tui has a bug: {error!r}. Trying again.")
        winding_up = before != (state.run.outcome, state.run.collected)
        _rest(state, reporter, 0 if winding_up else state.step.interval)


def _turn(state: WatchState, reporter: Reporter) -> Ending | None:
    state.troubles.note_gap()
    if state.is_launch and not state.work.facts:
        state.repair.begin(state.plans.first(), FIRST, **state.as_facts)
    if ending := tend_repair(state):
        return ending
    if state.repair.disposes:
        reporter.waiting()
        return None
    world = _look(state)
    memory, run, order = reconcile(state.memory, state.run, world, state.rules, time.time())
    state.work.pause(0)  # a delete through tpu-tui has its own, better, words
    state.remember(memory, run)
    if order == Order("wait") and not (world.repair or run.owed or run.outcome):
        state.troubles.succeeded()  # all is well, whoever made it so
    reporter.decided(order, world)
    return None if order.action != "stand_down" and state.troubles.backing_off else _obey(state, order)


def _look(state: WatchState) -> World:
    stage, read_only = state.repair.stage, state.work.session.read_only
    if stage in ("clearing", "creating"):  # that job is reading the cloud, and knows what it has sent
        return World(Observation(None), RunObservation("unknown"), stage, read_only, state.repair.held_up)
    adopt_new_tpu(state)
    sight, run = state.lookout.look(state.memory.id), RunObservation()
    if state.step.deploy is not None and sight.state is not None:
        up = sight.state == "READY" and sight.id == state.memory.id
        state.workers.copy_logs_of(state.lookout.members if up else [])
        if up and not stage:
            run = state.workers.look(state.lookout.members)
    some_up = any(member.phase is Phase.READY for member in state.lookout.members)
    return World(sight, run, stage, read_only, state.repair.held_up, some_up)


def _obey(state: WatchState, order: Order) -> Ending | None:
    repair, lookout = state.repair, state.lookout
    match order.action:
        case "wait":
            pass
        case "stand_down":
            ours = lookout.seen if lookout.seen and lookout.seen.id == state.memory.id else None
            return Ending(order.reason, state.run.outcome, wound_up=False, fate=fate_of(ours) if ours else "")
        case "recover":
            _recover(state, order.reason)
        case "deploy" | "start":
            plan = state.plans.deploy(lookout.members, lookout.saved, start_only=order.action == "start")
            repair.begin(plan, "restart")
        case "cancel_repair":
            drop_repair(state)
        case "call_off":
            assert repair.progress is not None
            plan = state.plans.call_off(repair.progress.task)
            repair.cancel()
            repair.begin(plan, "delete")
        case "collect":
            return collect(state)
        case "dispose":
            return dispose(state)
        case _:
            assert_never(order.action)
    return None


def _recover(state: WatchState, reason: str) -> None:
    if state.repair.job:  # its TPU has died already
        drop_repair(state)
    plan = state.plans.recovery(state.lookout.seen, state.lookout.latest_spec(state.memory.id))
    recent = state.memory.recoveries[-state.work.settings.max_recoveries_per_day :]
    memory = replace(state.memory, recoveries=(*recent, time.time()))
    state.repair.begin(plan, RECOVERY, memory=codec.encode(memory))
    state.memory = memory
    state.work.alert("preempted", f"{state.name} is {reason}; bringing it back.")


def _rest(state: WatchState, reporter: Reporter, seconds: float) -> None:
    until = awake() + seconds
    while True:
        reporter.show_progress()
        state.work.pause(min(0.1 if state.repair.running else 1, max(0, until - awake())))
        if awake() >= until or state.repair.just_ended:
            return
