"""A babysitter's whole decision: the TPU first, then the run on it, then how it all ends.

It is pure, so that whole histories can be tested.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, assert_never

from tpu_tui.model import QUEUE_STATES
from tpu_tui.ops.babysitting.verdict import GONE, Memory, Observation, Policy, Verdict, decide, over_the_cap
from tpu_tui.ops.records.steps import RunPolicy

# "crashed" has failed on some workers while the rest run on; "lost" died with no exit code; "replaced" was
# stopped by a deploy that then started nothing.
RunState = Literal[
    "unknown", "none", "deploying", "running", "stalled",
    "crashed", "failed", "finished", "killed", "lost", "replaced",
]  # fmt: skip
Outcome = Literal["", "finished", "failed", "killed", "out_of_time"]
# How far our own repair has come: the old TPU is untouched, there is no TPU, or the new one exists.
Stage = Literal["", "clearing", "creating", "finishing"]
Action = Literal[
    "wait", "recover", "deploy", "start", "cancel_repair", "call_off", "collect", "dispose", "stand_down"
]
# A read can lag behind with these, so they do not show that anything happened to the run.
_HARMLESS = (GONE, "CREATING", "PROVISIONING", "ACTIVE")
READ_ONLY = "read-only mode is on"
_GOING_ON = ("running", "stalled", "crashed")
_UNHEALTHY_PATIENCE = 5  # settle times: bad health can be the first sign of a preemption


@dataclass(frozen=True)
class RunObservation:
    state: RunState = "none"
    id: str = ""
    detail: str = ""
    rebooted: bool = False


@dataclass(frozen=True)
class World:
    tpu: Observation
    run: RunObservation
    repair: Stage = ""
    read_only: bool = False
    held_up: bool = False  # our repair is in a queue, or waiting to try again
    some_up: bool = False  # at least one slice, whatever has become of the others


@dataclass(frozen=True)
class RunMemory:
    clock_from: float  # when max_time began to count
    started: bool = True  # False until a launch's first run has begun
    owed: Literal["", "deploy", "start"] = ""  # what the workers still need from us
    setup_error: str = ""  # why a launch's first deploy failed
    id: str = ""  # of the run last seen
    seen: str = ""  # its state then
    since: float = 0.0  # and since when
    disturbed: bool = False  # the TPU has been down since the run was last seen running
    restarts: int = 0
    outcome: Outcome = ""
    why: str = ""
    told_of: str = ""  # the run whose crash has been notified
    collected: bool = False


@dataclass(frozen=True)
class Rules:
    tpu: Policy
    run: RunPolicy
    follows_run: bool
    may_kill: bool
    settle_time: float
    first_deploy_time: float  # a short max_time does not cut a launch's set-up off sooner than this


class Order(NamedTuple):
    action: Action
    reason: str = ""
    event: str = ""  # something to tell the user, once


class Decision(NamedTuple):
    memory: Memory
    run: RunMemory
    order: Order


def reconcile(memory: Memory, run: RunMemory, world: World, rules: Rules, now: float) -> Decision:
    if not run.outcome and _out_of_time(run, world, rules, now):
        run = replace(run, outcome="out_of_time", why="its time is up")
    if world.repair in ("clearing", "creating"):
        if run.outcome:
            return Decision(memory, run, Order("call_off" if world.repair == "creating" else "cancel_repair"))
        return Decision(memory, run, Order("wait"))
    after, verdict = decide(memory, world.tpu, rules.tpu, now)
    if after.id != memory.id:
        run = on_new_tpu(run, rules)
    if verdict.action == "stand_down" and not (run.collected and world.tpu.state in (GONE, "DELETING")):
        return Decision(after, run, Order("stand_down", verdict.reason))
    results_wait = world.tpu.state == "READY" and world.run.state == "finished" and not run.owed
    if run.outcome:
        decision = _wind_up(after, run, world, verdict, rules)
    elif verdict.action == "recover" and not results_wait:
        decision = Decision(after, replace(run, seen=""), Order("recover", verdict.reason))
    elif world.repair or not rules.follows_run or world.tpu.id != after.id or world.tpu.busy:
        decision = Decision(after, run, Order("wait", verdict.reason))
    elif world.tpu.state != "READY":
        disturbed = run.disturbed or world.tpu.state not in _HARMLESS
        decision = Decision(after, replace(run, seen="", disturbed=disturbed), Order("wait", verdict.reason))
    else:
        decision = _mind_run(after, run, world, rules, now)
    if world.read_only and _changes_something(decision, rules):
        return decision._replace(order=Order("wait", READ_ONLY, decision.order.event))
    return decision


def on_new_tpu(run: RunMemory, rules: Rules) -> RunMemory:
    """Its disk is empty, so it needs the code, and a result that was not yet home has to be made again."""
    over = run.outcome == "out_of_time"
    return RunMemory(
        run.clock_from,
        run.started,
        "deploy" if rules.follows_run else "",
        restarts=run.restarts,
        outcome=run.outcome if over else "",
        why=run.why if over else "",
    )


def on_started(run: RunMemory, now: float) -> RunMemory:
    clock_from = run.clock_from if run.started else now
    return replace(run, owed="", setup_error="", disturbed=False, started=True, clock_from=clock_from)


def _out_of_time(run: RunMemory, world: World, rules: Rules, now: float) -> bool:
    limit = rules.run.max_time
    if limit is None or (not world.repair and (world.tpu.state is None or world.run.state == "finished")):
        return False  # it may well have finished in time
    if not run.started and world.repair and not world.held_up:
        limit = max(limit, rules.first_deploy_time)
    return now - run.clock_from >= limit


def _mind_run(memory: Memory, run: RunMemory, world: World, rules: Rules, now: float) -> Decision:
    sight = world.run
    if sight.state == "deploying":
        return Decision(memory, replace(run, seen=""), Order("wait", "a deploy is under way"))
    if run.owed and sight.id not in ("", run.id) and sight.state not in ("unknown", "none", "replaced"):
        run = on_started(run, now)
    if run.owed and not run.setup_error:
        return Decision(memory, run, Order(run.owed))
    if run.setup_error:
        sight = RunObservation("failed", sight.id, run.setup_error)
    elif run.disturbed and sight.id == run.id and sight.state in ("finished", "failed", "crashed"):
        sight = replace(sight, state="lost")
    elif sight.state == "none" and (sight.id or run.id):  # a worker has come back with an empty disk
        sight = replace(sight, id=sight.id or run.id)
    if sight.state == "unknown":
        return Decision(memory, run, Order("wait", f"cannot reach its workers. {sight.detail}".strip()))
    seen = "failed" if sight.state == "crashed" else sight.state
    news = (sight.id, seen) != (run.id, run.seen)
    if news:
        run = replace(run, id=sight.id, seen=seen, since=now, disturbed=run.disturbed and seen == "lost")
    return _judge_run(memory, run, replace(world, run=sight), rules, now, news)


def _judge_run(
    memory: Memory, run: RunMemory, world: World, rules: Rules, now: float, news: bool
) -> Decision:
    state = world.run.state
    # A preemption's notice ends a run too, in any way and with any exit code, before the TPU shows it.
    settle_time = rules.settle_time * (_UNHEALTHY_PATIENCE if world.tpu.unhealthy else 1)
    settled = not news and now - run.since >= settle_time
    making_sure = Decision(memory, run, Order("wait", "its run has ended; making sure"))
    match state:
        case "running" | "unknown" | "deploying":
            return Decision(memory, run, Order("wait"))
        case "stalled":
            reason = "its run is silent, and its chips are idle"
            return Decision(memory, run, Order("wait", reason, "stalled" if news else ""))
        case "replaced":
            return Decision(memory, run, Order("wait", "a deploy stopped the run, and started nothing"))
        case "none":
            if not world.run.id:  # its deploy has no run command
                return Decision(memory, run, Order("wait"))
            return _again(memory, run, "deploy", rules, now) if settled else making_sure
        case "lost":
            explained = not news and (world.run.rebooted or run.disturbed)
            return _again(memory, run, "start", rules, now) if settled or explained else making_sure
        case "killed":  # only an order of ours gives this
            return making_sure if news else Decision(memory, *_ended(run, world.run, rules))
        case "finished" | "failed" | "crashed":
            return Decision(memory, *_ended(run, world.run, rules)) if settled else making_sure
        case _:
            assert_never(state)


def _again(
    memory: Memory, run: RunMemory, owed: Literal["deploy", "start"], rules: Rules, now: float
) -> Decision:
    """The machine ended the run, so this counts as a recovery and not as a restart."""
    if reason := over_the_cap(memory, rules.tpu, now):
        return Decision(memory, run, Order("stand_down", reason))
    memory = replace(memory, recoveries=(*memory.recoveries, now))
    order = Order(owed, "a worker has lost its run", "run_restarted")
    return Decision(memory, replace(run, owed=owed, seen=""), order)


def _ended(run: RunMemory, sight: RunObservation, rules: Rules) -> tuple[RunMemory, Order]:
    if sight.state == "finished":
        why = "its run has ended"
        return replace(run, outcome="finished", why=why), Order(
            "wait", "its run has finished", "run_finished"
        )
    if sight.state == "killed":
        return replace(run, outcome="killed", why="its run has ended: it was killed"), Order("wait")
    why = f"its run has failed: {sight.detail}" if sight.detail else "its run has failed"
    if run.restarts < rules.run.restarts:
        owed = run.owed or "start"
        again = replace(run, restarts=run.restarts + 1, owed=owed, setup_error="", seen="")
        return again, Order(
            owed, f"{why} (restart {again.restarts} of {rules.run.restarts})", "run_restarted"
        )
    event = "" if sight.id and run.told_of == sight.id else "run_failed"
    if sight.state == "crashed" and not rules.may_kill:
        return replace(run, told_of=sight.id), Order("wait", why, event)
    return replace(run, outcome="failed", why=why), Order("wait", why, event)


def _wind_up(memory: Memory, run: RunMemory, world: World, verdict: Verdict, rules: Rules) -> Decision:
    state, reopened = (
        world.tpu.state,
        replace(run, outcome="", why="", seen="", collected=False, setup_error=""),
    )
    if world.repair:
        return Decision(memory, run, Order("cancel_repair"))
    if state is None or world.tpu.busy or world.tpu.id != memory.id:
        return Decision(memory, run, Order("wait", verdict.reason))
    if state == "READY":
        return Decision(memory, *_wind_up_ready(run, reopened, world.run, rules))
    if verdict.action != "wait" and state != "UNKNOWN":  # dead, or gone
        if run.outcome == "finished" and rules.run.pull and not run.collected:
            return Decision(memory, reopened, Order("recover", verdict.reason))
        return Decision(memory, run, Order("collect" if world.some_up and not run.collected else "dispose"))
    if state in QUEUE_STATES:
        return Decision(memory, run, Order("dispose"))
    if state in ("STOPPED", "UNKNOWN"):  # these do not pass, so a fetch that fails has to say so
        return Decision(memory, run, Order("dispose" if run.collected else "collect"))
    return Decision(memory, run, Order("wait", verdict.reason))


def _wind_up_ready(
    run: RunMemory, reopened: RunMemory, sight: RunObservation, rules: Rules
) -> tuple[RunMemory, Order]:
    if run.outcome == "out_of_time":
        if sight.state == "finished" and not run.collected and not run.owed:
            return reopened, Order("wait", "its run has ended; making sure")
        if sight.state in _GOING_ON:
            return replace(run, collected=False), Order("collect")
    else:
        begun_again = sight.state in _GOING_ON and (run.collected or run.outcome != "failed")
        if sight.state == "deploying" or sight.id not in ("", run.id) or begun_again:
            return reopened, Order("wait", "a later deploy has replaced the run")
    if not run.collected:
        return run, Order("collect")
    if rules.run.when_done != "keep" and sight.state in ("unknown", "deploying"):
        return run, Order("wait", "making sure that nothing runs on it")
    return run, Order("dispose")


def _changes_something(decision: Decision, rules: Rules) -> bool:
    action = decision.order.action
    if action == "collect":
        return rules.may_kill and decision.run.outcome != "finished"
    if action == "dispose":
        return rules.run.when_done != "keep"
    return action in ("recover", "deploy", "start")
