"""A babysitter's whole decision: the TPU first, then the run on it, then how it all ends.

It is pure, so that whole histories can be tested.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, assert_never

from tpu_tui.ops.babysitting.verdict import GONE, Memory, Policy, Sight, Verdict, decide, over_the_cap
from tpu_tui.ops.records.plan import RunPolicy

# "crashed" has failed on some workers while the rest run on; "lost" was ended by a reboot; "replaced" was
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


@dataclass(frozen=True)
class RunSight:
    state: RunState = "none"
    id: str = ""
    detail: str = ""


@dataclass(frozen=True)
class World:
    tpu: Sight
    run: RunSight
    repair: Stage = ""
    read_only: bool = False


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
    collected: bool = False


@dataclass(frozen=True)
class Rules:
    tpu: Policy
    run: RunPolicy
    follows_run: bool
    may_kill: bool
    settle_time: float
    first_deploy_time: float  # a short max_time does not cut the first deploy off sooner than this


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
    if verdict.action == "stand_down":
        return Decision(after, run, Order("stand_down", verdict.reason))
    if run.outcome:
        decision = _wind_up(after, run, world, verdict, rules)
    elif verdict.action == "recover":
        decision = Decision(after, replace(run, seen=""), Order("recover", verdict.reason))
    elif world.repair or not rules.follows_run or world.tpu.id != after.id or world.tpu.busy:
        decision = Decision(after, run, Order("wait", verdict.reason))
    elif world.tpu.state != "READY":
        disturbed = run.disturbed or world.tpu.state not in _HARMLESS
        decision = Decision(after, replace(run, seen="", disturbed=disturbed), Order("wait", verdict.reason))
    else:
        decision = _mind_run(after, run, world, rules, now)
    if world.read_only and _changes_something(decision, rules):
        return decision._replace(order=Order("wait", "read-only mode is on", decision.order.event))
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
    if limit is None or (world.run.state == "finished" and world.tpu.ready and not world.repair):
        return False
    if not run.started and world.repair == "finishing":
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
        sight = RunSight("failed", sight.id, run.setup_error)
    elif run.disturbed and sight.id == run.id and sight.state in ("finished", "failed", "crashed"):
        sight = replace(sight, state="lost")
    if sight.state == "unknown":
        return Decision(memory, run, Order("wait", f"cannot reach its workers. {sight.detail}".strip()))
    seen = "failed" if sight.state == "crashed" else sight.state
    news = (sight.id, seen) != (run.id, run.seen)
    if news:
        run = replace(run, id=sight.id, seen=seen, since=now, disturbed=seen == "lost")
    return _judge_run(memory, run, replace(world, run=sight), rules, now, news)


def _judge_run(
    memory: Memory, run: RunMemory, world: World, rules: Rules, now: float, news: bool
) -> Decision:
    state = world.run.state
    match state:
        case "running" | "none" | "unknown" | "deploying":
            return Decision(memory, run, Order("wait"))
        case "stalled":
            reason = "its run is silent, and its chips are idle"
            return Decision(memory, run, Order("wait", reason, "stalled" if news else ""))
        case "replaced":
            return Decision(memory, run, Order("wait", "a deploy stopped the run, and started nothing"))
        case "lost":
            if news:
                return Decision(memory, run, Order("wait", "its run is lost; looking again"))
            if reason := over_the_cap(memory, rules.tpu, now):
                return Decision(memory, run, Order("stand_down", reason))
            memory = replace(memory, recoveries=(*memory.recoveries, now))
            order = Order("start", "a worker has restarted", "run_restarted")
            return Decision(memory, replace(run, owed="start", seen=""), order)
        case "finished" | "failed" | "crashed" | "killed":
            # A preemption's notice ends a run too, with any exit code, a little before the TPU shows it.
            if news or world.tpu.unhealthy:
                return Decision(
                    memory, replace(run, since=now), Order("wait", "its run has ended; making sure")
                )
            if now - run.since < rules.settle_time:
                return Decision(memory, run, Order("wait", "its run has ended; making sure"))
            return Decision(memory, *_ended(run, world.run, rules))
        case _:
            assert_never(state)


def _ended(run: RunMemory, sight: RunSight, rules: Rules) -> tuple[RunMemory, Order]:
    if sight.state == "finished":
        why = "its run has ended"
        return replace(run, outcome="finished", why=why), Order(
            "wait", "its run has finished", "run_finished"
        )
    if sight.state == "killed":
        return replace(run, outcome="killed", why="its run was killed"), Order("wait")
    why = f"its run has failed: {sight.detail}" if sight.detail else "its run has failed"
    if run.restarts < rules.run.restarts:
        owed = run.owed or "start"
        again = replace(run, restarts=run.restarts + 1, owed=owed, setup_error="", seen="")
        return again, Order(
            owed, f"{why} (restart {again.restarts} of {rules.run.restarts})", "run_restarted"
        )
    event = "" if run.why == f"{sight.id} failed" else "run_failed"
    if sight.state == "crashed" and not rules.may_kill:
        return replace(run, why=f"{sight.id} failed"), Order("wait", why, event)
    return replace(run, outcome="failed", why=why), Order("wait", why, event)


def _wind_up(memory: Memory, run: RunMemory, world: World, verdict: Verdict, rules: Rules) -> Decision:
    up = world.tpu.state == "READY" and world.tpu.id == memory.id and not world.tpu.busy
    replaced = world.run.state == "deploying" or world.run.id not in ("", run.id)
    reopened = replace(run, outcome="", why="", seen="", collected=False, setup_error="")
    if world.repair:
        return Decision(memory, run, Order("cancel_repair"))
    if up and replaced and run.outcome != "out_of_time":
        return Decision(memory, reopened, Order("wait", "a later deploy has replaced the run"))
    if verdict.action == "recover" and world.tpu.state not in ("READY", "UNKNOWN"):
        if run.outcome == "finished" and rules.run.pull and not run.collected:
            return Decision(memory, reopened, Order("recover", verdict.reason))
        return Decision(memory, run, Order("dispose"))
    if world.tpu.state in (None, GONE) or world.tpu.busy or world.tpu.id != memory.id:
        return Decision(memory, run, Order("wait", verdict.reason))
    if not run.collected:
        return Decision(memory, run, Order("collect"))
    if rules.run.when_done != "keep" and (not up or world.run.state in ("unknown", "deploying")):
        return Decision(memory, run, Order("wait", verdict.reason or "making sure that nothing runs on it"))
    return Decision(memory, run, Order("dispose"))


def _changes_something(decision: Decision, rules: Rules) -> bool:
    action = decision.order.action
    if action == "collect":
        return rules.may_kill and decision.run.outcome != "finished"
    if action == "dispose":
        return rules.run.when_done != "keep"
    return action in ("recover", "deploy", "start")
