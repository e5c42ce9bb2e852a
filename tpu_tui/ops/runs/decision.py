"""A controller's whole decision: the TPU first, then the run on it, then how it all ends.

It is pure, so that whole histories can be tested.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tpu_tui.model import DEAD_STATES, QUEUE_STATES
from tpu_tui.ops.costs import dollars
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Machine, Status
from tpu_tui.ops.workers.evidence import RunSight, objection
from tpu_tui.remote.status import Verdict
from tpu_tui.text import exact_duration

GONE = "GONE"
READ_ONLY = "read-only mode is on"
CANCELLED = "you cancelled it"
AWAITS_IDLE = "its run is over; waiting until it has been idle for"
_DAY = 86400
_WHILE_RUNNING = ("stalled",)  # the causes for which a run that is still going has failed
_IMPOSED = ("out_of_time", "cancelled")  # outcomes that hold whatever the run is doing
# In settle times. Bad health can be the first sign of a preemption, and a command that succeeds with no
# chips and no results may only have launched a container.
_UNHEALTHY_PATIENCE = 5
_LAUNCHER_PATIENCE = 3

# How far our own job has come: the old TPU is untouched, there is no TPU, or the new one exists.
Stage = Literal["", "clearing", "creating", "finishing"]
Action = Literal[
    "wait", "recover", "change_machine", "hand_on", "deploy", "start", "cancel_job", "call_off",
    "fetch", "collect", "try_again", "dispose", "keep", "stand_down",
]  # fmt: skip


@dataclass(frozen=True)
class TpuSight:
    state: str | None  # None: the read failed. GONE: the API answered 404
    id: str = ""
    unhealthy: bool = False
    deleted_by: str = ""  # a person's account, or "someone"
    taken: bool = False  # the audit log says that Google ended it
    busy: bool = False  # another job is working on it
    ours: bool = False  # the run's label or a journal shows that we made what is there, or deleted what was
    expired: bool = False  # it has run the time that it was created for
    create_time: float | None = None
    some_up: bool = False  # at least one slice, whatever has become of the others


@dataclass(frozen=True)
class World:
    tpu: TpuSight
    run: RunSight = RunSight()
    stage: Stage = ""
    held_up: bool = False  # our job is in a queue, or waiting to try again
    read_only: bool = False
    locks: tuple[str, ...] = ()
    locks_unknown: str = ""  # why there may be more
    untouched: bool = False  # we created the TPU, and have never logged in to it
    trouble: str = ""  # why our last try failed
    out_of_tries: bool = False
    clock_checked: bool = True
    cancel_asked: bool = False
    spent: float = 0  # dollars, by the run or its whole sweep
    idle_for: float = 0  # seconds in which we have seen no use of the TPU, and nobody logged in
    others_wait: bool = False  # runs of its sweep, for this TPU
    unsettled: bool = False  # a preemption could yet put the end of one of them in doubt


@dataclass(frozen=True)
class Rules:
    terms: RunPolicy
    interruptible: bool
    queued: bool
    follows_run: bool
    may_kill: bool
    max_recoveries_per_day: int
    unhealthy_after: float  # 0: never recreate an unhealthy TPU
    settle_time: float
    wait_timeout: float
    has_command: bool = True


class Order(NamedTuple):
    action: Action
    reason: str = ""
    event: str = ""  # something to tell the user, once


class Decision(NamedTuple):
    status: Status
    order: Order


_WAIT = Order("wait")
_MAKING_SURE = Order("wait", "its run has ended; making sure")


def decide(status: Status, world: World, rules: Rules, now: float) -> Decision:
    if not status.outcome:
        status = _within_limits(status, world, rules, now)
    if world.stage in ("clearing", "creating"):
        ending = Order("call_off" if world.stage == "creating" else "cancel_job")
        return Decision(status, ending if status.outcome else _WAIT)
    machine, about_tpu = judge_tpu(status.machine, world.tpu, rules, now)
    if machine.id != status.machine.id:
        return Decision(
            on_new_tpu(status, machine, rules.follows_run, now), _WAIT
        )  # its workers have yet to be read
    decision = _decide(replace(status, machine=machine), about_tpu, world, rules, now)
    if world.read_only and _changes_something(decision, world, rules):
        return decision._replace(order=Order("wait", READ_ONLY, decision.order.event))
    return decision


def _decide(status: Status, about_tpu: Order, world: World, rules: Rules, now: float) -> Decision:
    tpu = world.tpu
    if about_tpu.action == "stand_down" and not (status.collected and tpu.state in (GONE, "DELETING")):
        if results_are_lost(status, rules.terms) or not status.outcome:
            status = status.over("given_up", about_tpu.reason, now)
        return Decision(status, about_tpu)
    if status.outcome:
        return _wind_up(status, about_tpu, world, rules, now)
    results_wait = tpu.state == "READY" and world.run.verdict.state == "finished" and not status.owed
    if about_tpu.action == "recover" and not results_wait:
        return _recover(status, about_tpu, world, rules, now)
    if not rules.follows_run or tpu.id != status.machine.id or tpu.busy:
        return Decision(status, Order("wait", about_tpu.reason))
    if status.owed and world.out_of_tries and tpu.state in ("READY", "UNKNOWN"):
        why = f"its run could not be started. {world.trouble}".rstrip(".")
        return Decision(status.over("failed", why, now), Order("wait", why, "run_failed"))
    if world.stage:
        return Decision(status, Order("wait", about_tpu.reason))
    if tpu.state != "READY":
        return Decision(replace(status, seen=""), Order("wait", about_tpu.reason))
    return _mind_run(status, world, rules, now)


def _within_limits(status: Status, world: World, rules: Rules, now: float) -> Status:
    terms, seen = rules.terms, world.run.verdict
    has_finished = seen.state == "finished" and not status.owed and rules.follows_run
    if (world.tpu.state is None or has_finished) and not world.stage:
        return status
    if world.cancel_asked:
        return status.over("cancelled", CANCELLED, now)
    if is_spent(world, terms):
        return status.over("out_of_time", out_of_money_words(terms), now)
    has_no_run = not (rules.follows_run and (status.starts or status.owed))
    if terms.idle_timeout is not None and has_no_run and world.idle_for >= terms.idle_timeout:
        return status.over("finished", f"it has been idle for {exact_duration(terms.idle_timeout)}", now)
    if (limit := terms.max_time) is None or not world.clock_checked:
        return status
    if not status.started and world.stage and not world.held_up:  # a short limit does not cut a set-up off
        limit = max(limit, rules.wait_timeout)
    return status.over("out_of_time", "its time is up", now) if now - status.clock_from >= limit else status


def out_of_money_words(terms: RunPolicy) -> str:
    return f"its limit of {dollars(terms.max_cost or 0)} is spent"


def is_spent(world: World, terms: RunPolicy) -> bool:
    return terms.max_cost is not None and world.clock_checked and world.spent >= terms.max_cost


# The TPU.


def judge_tpu(machine: Machine, sight: TpuSight, rules: Rules, now: float) -> tuple[Machine, Order]:
    """Its order is to wait, to recover or to stand down."""
    if sight.state is None or sight.busy:
        return machine, Order("wait", "cannot read it" if sight.state is None else "another job has it")
    if sight.state != GONE and machine.former_id and sight.id == machine.former_id:
        return machine, Order("wait", "reads still show the old TPU")
    if sight.state != GONE and sight.id != machine.id:
        if sight.ours:
            machine = Machine(sight.id, machine.zone, former_id=machine.id, name=machine.name)
        elif machine.doubt == sight.id:
            return machine, Order("stand_down", "someone replaced it with another TPU")
        else:
            doubtful = replace(machine, doubt=sight.id, unhealthy_since=None)
            return doubtful, Order("wait", "another TPU has its name; looking again")
    going = sight.state in ("DELETING", GONE)
    sick = sight.state == "UNKNOWN" or (sight.state == "READY" and sight.unhealthy)
    after = replace(
        machine,
        create_time=machine.create_time or sight.create_time,
        was_dead=sight.state in DEAD_STATES or (going and (machine.was_dead or sight.taken)),
        doubt=GONE if sight.state == GONE else "",
        unhealthy_since=(machine.unhealthy_since or now) if sick else None,
    )
    return after, _order_for_tpu(after, sight, rules, now, missed_before=machine.doubt == GONE)


def _order_for_tpu(
    machine: Machine, sight: TpuSight, rules: Rules, now: float, *, missed_before: bool
) -> Order:
    if sight.deleted_by:
        return Order("stand_down", f"{sight.deleted_by} deleted it")
    if sight.state == "DELETING" and not (machine.was_dead or sight.ours or sight.expired):
        return Order("stand_down", "someone deleted it")
    if sight.state == GONE:
        if not missed_before:
            return Order("wait", "missing; looking again")
        # Only the service's own removal of a spot node is a preemption. It never removes a queued resource.
        if sight.expired or (rules.interruptible and (sight.ours or not rules.queued)):
            return Order("recover", "gone")
        return Order("stand_down", "it is gone, and someone may have deleted it to stop the bill")
    if sight.state in DEAD_STATES or (sight.expired and sight.state == "STOPPED"):
        return Order("recover", sight.state)
    since = machine.unhealthy_since
    if rules.unhealthy_after and since is not None and now - since >= rules.unhealthy_after:
        return Order("recover", "unhealthy for too long")
    return Order("wait", "" if sight.state == "READY" else f"it is {sight.state}")


def _recover(status: Status, order: Order, world: World, rules: Rules, now: float) -> Decision:
    if reason := _why_no_recovery(status, world, rules, now):
        return Decision(status.over("given_up", reason, now), _WAIT)
    return Decision(replace(status.with_attempt_ended("preempted", order.reason, now), seen=""), order)


def _why_no_recovery(status: Status, world: World, rules: Rules, now: float) -> str:
    if world.tpu.expired:
        return f"its {'' if rules.interruptible else 'flex-start '}time is over"
    today = sum(now - moment < _DAY for moment in status.recoveries)
    capped = today >= rules.max_recoveries_per_day
    return f"it was recovered {today} times in a day, the most allowed" if capped else ""


def on_new_tpu(status: Status, machine: Machine, follows_run: bool, now: float) -> Status:
    """Its disk is empty, so it needs the code, and a result that was not yet home has to be made again."""
    imposed = status.outcome in _IMPOSED
    return Status(
        machine,
        status.with_attempt_ended("preempted", "its TPU was recreated", now).attempts,
        outcome=status.outcome if imposed else "",
        why=status.why if imposed else "",
        tenures=status.tenures,
        diverged=status.diverged,
        # The wait for capacity does not come out of the first deploy's time.
        clock_from=status.clock_from if status.started else now,
        started=status.started,
        restarts=status.restarts,
        changed_machine=status.changed_machine,
        recoveries=status.recoveries,
        owed="deploy" if follows_run else "",
        adopts=not follows_run,
    )


def with_recovery(status: Status, now: float) -> Status:
    return replace(status, recoveries=(*(each for each in status.recoveries if now - each < _DAY), now))


# The run.


def on_started(status: Status, starts: Sequence[str], now: float) -> Status:
    """With no `starts`, it is a deploy that has no run command."""
    if starts:
        status = status.with_attempt(starts[0], now)
    return replace(
        status,
        starts=tuple(dict.fromkeys((*status.starts, *starts))),
        owed="",
        setup_error="",
        adopts=status.adopts and not starts,
        started=True,
        clock_from=status.clock_from if status.started else now,
        seen="",
        fetched=False,
    )


def _mind_run(status: Status, world: World, rules: Rules, now: float) -> Decision:
    sight, seen = world.run, world.run.verdict
    if sight.deploying:
        return Decision(replace(status, seen=""), Order("wait", "a deploy is under way"))
    if sight.whose == "foreign":
        return Decision(status.over("replaced", f"it now has {sight.stranger}", now), _WAIT)
    is_new = not set(sight.starts) <= set(status.starts)
    if is_new and not (status.owed and seen.state in ("unknown", "none", "replaced")):
        status = on_started(status, sight.starts, now)
    if status.owed and seen.disk_full and (world.trouble or status.setup_error):
        return _failed(status, status.setup_error or world.trouble, world, rules, now)
    if status.setup_error:
        settled = _has_lasted(status, "failed", rules.settle_time, now)
        return (
            _failed(status, status.setup_error, world, rules, now)
            if settled
            else _noted(status, "failed", now)
        )
    if status.owed:
        return Decision(status, Order(status.owed))
    if seen.state == "unknown":
        return Decision(status, Order("wait", f"cannot reach its workers. {seen.detail}".strip()))
    return _judge_run(status, world, rules, now)


def _judge_run(status: Status, world: World, rules: Rules, now: float) -> Decision:
    seen = world.run.verdict
    if is_hung(status, seen, rules.terms, now):
        silence = f"its log was silent for {exact_duration(rules.terms.stall_timeout or 0)}"
        return _failed(status.with_attempt_ended("stalled", silence, now), silence, world, rules, now)
    state = "stalled" if world.run.stalled else seen.state
    if state in ("running", "stalled"):
        going = replace(_noted(status.with_attempt_reopened(), state, now).status, fetched=False)
        silent = Order(
            "wait", "its run is silent, and its chips are idle", "" if status.seen == state else "stalled"
        )
        return Decision(going, silent if state == "stalled" else _WAIT)
    if state == "none" and not status.starts:
        return Decision(status, Order("wait", "no run has been started on it" if rules.has_command else ""))
    if not _has_lasted(status, state, _patience(status, world, rules), now):
        status, order = _noted(status, state, now)
        may_be_last = state != "failed" or (status.restarts >= rules.terms.restarts and not seen.alive)
        if (
            state in ("finished", "ended", "failed")
            and may_be_last
            and rules.terms.pull
            and not status.fetched
        ):
            order = Order("fetch", order.reason)  # at once, since a preemption would take the results
        elif state == "replaced":
            order = Order("wait", "a deploy stopped the run, and started nothing")
        return Decision(status, order)
    if state in ("failed", "ended") and _is_the_machines_fault(status, world, rules, now):
        ended = replace(status.with_attempt_ended("chips", seen.detail, status.since), seen="")
        return Decision(ended, Order("change_machine", "unable to open its chips"))
    match state:
        case "none" | "lost":
            return _again(status, "deploy" if state == "none" else "start", world, rules, now)
        case "failed":
            return _failed(status, seen.detail, world, rules, now)
        case "finished":
            order = Order("wait", "its run has finished", "run_finished")
            return Decision(status.over("finished", "", status.since), order)
        case "ended":
            why = f"it may not have succeeded: {seen.detail}"
            order = Order("wait", f"its run has ended, but {why.removeprefix('it ')}", "run_failed")
            return Decision(status.over("ended", why, status.since), order)
        case "killed":
            return Decision(status.over("killed", "it was killed", now), _WAIT)
        case _:
            return Decision(
                status.over("replaced", "a deploy stopped its run, and started nothing", now), _WAIT
            )


def is_hung(status: Status, seen: Verdict, terms: RunPolicy, now: float) -> bool:
    """By both clocks, since a worker's may be set."""
    if terms.stall_timeout is None or seen.state != "running" or not status.open_attempt:
        return False
    return min(seen.silent, now - status.open_attempt.began) >= terms.stall_timeout


def _is_the_machines_fault(status: Status, world: World, rules: Rules, now: float) -> bool:
    """And the run may have another. An earlier start on this one may have left what only --pull can save."""
    seen = world.run.verdict
    may_change = status.machine.created_by_run and not (
        status.changed_machine or status.machine.has_set_aside
    )
    loses_nothing = len(status.starts) == 1 or bool(rules.terms.pull)
    in_use = seen.strays or seen.logged_in or world.locks or world.locks_unknown or not seen.complete
    return (
        seen.no_chips
        and may_change
        and loses_nothing
        and not (in_use or world.out_of_tries or _why_no_recovery(status, world, rules, now))
    )


def _patience(status: Status, world: World, rules: Rules) -> float:
    """A preemption's notice ends a run too, in any way and with any exit code, before the TPU shows it."""
    seen = world.run.verdict
    if seen.state in ("lost", "killed"):  # the worker has the evidence for these
        return 0
    if seen.state == "replaced":  # time for the user to mend the deploy
        return rules.wait_timeout
    if world.tpu.unhealthy:
        return rules.settle_time * _UNHEALTHY_PATIENCE
    no_sign_of_work = seen.state == "finished" and not (seen.used_chips or status.brought)
    if no_sign_of_work and (rules.terms.when_done != "keep" or world.others_wait):
        return rules.settle_time * _LAUNCHER_PATIENCE
    is_last = seen.state in ("finished", "ended") or status.restarts >= rules.terms.restarts
    hurries = world.others_wait and is_last and seen.state != "none" and not seen.no_chips
    return 0 if hurries and not status.setup_error else rules.settle_time  # the queue keeps the doubt


def _has_lasted(status: Status, state: str, seconds: float, now: float) -> bool:
    return status.seen == state and now - status.since >= seconds


def _noted(status: Status, state: str, now: float) -> Decision:
    return Decision(status if status.seen == state else replace(status, seen=state, since=now), _MAKING_SURE)


def _again(
    status: Status, owed: Literal["deploy", "start"], world: World, rules: Rules, now: float
) -> Decision:
    """The machine ended the run, so this counts as a recovery and not as a restart."""
    status = status.with_attempt_ended("rebooted", world.run.verdict.detail, now)
    if reason := _why_no_recovery(status, world, rules, now):
        return Decision(status.over("given_up", reason, now), _WAIT)
    again = replace(with_recovery(status, now), owed=owed, seen="")
    return Decision(again, Order(owed, "a worker has lost its run", "run_restarted"))


def _failed(status: Status, detail: str, world: World, rules: Rules, now: float) -> Decision:
    seen, terms = world.run.verdict, rules.terms
    if seen.disk_full and "full" not in detail:
        detail = f"{detail.rstrip('.')}. A worker's disk is full"
    why = f"its run has failed: {detail}".rstrip(": .")
    status = status.with_attempt_ended("failed", detail, status.since if status.seen else now)
    if status.restarts < terms.restarts and not seen.disk_full:
        owed, number = status.owed or "start", status.restarts + 1
        again = replace(status, restarts=number, owed=owed, setup_error="", seen="")
        return Decision(again, Order(owed, f"{why} (restart {number} of {terms.restarts})", "run_restarted"))
    event = "" if seen.start and status.told_of == seen.start else "run_failed"
    if seen.alive and not (rules.may_kill or status.owed):  # the other workers may yet do something useful
        return Decision(replace(status, told_of=seen.start), Order("wait", why, event))
    return Decision(status.over("failed", detail.rstrip("."), now), Order("wait", why, event))


# The end.


def _wind_up(status: Status, about_tpu: Order, world: World, rules: Rules, now: float) -> Decision:
    tpu = world.tpu
    if world.stage:
        return Decision(status, Order("cancel_job"))
    if tpu.state is None or tpu.busy or tpu.id != status.machine.id:
        return Decision(status, Order("wait", about_tpu.reason))
    if tpu.state == "READY":
        return _wind_up_ready(status, world, rules, now)
    if about_tpu.action != "wait" and tpu.state not in ("UNKNOWN", "STOPPED"):  # dead, or gone
        if results_are_lost(status, rules.terms):
            return _recover(reopened(status), about_tpu._replace(action="recover"), world, rules, now)
        return _finish(status, world, rules) if tpu.some_up else _let_go(status, None, world, rules)
    if tpu.state in QUEUE_STATES:
        return _let_go(status, None, world, rules)
    if tpu.state == "STOPPED":  # it holds a disk, so a fetch that fails has to say so
        return _let_go(status, None, world, rules) if status.collected else Decision(status, Order("collect"))
    if tpu.state == "UNKNOWN":
        return _finish(status, world, rules)
    return Decision(status, Order("wait", about_tpu.reason))


def results_are_lost(status: Status, terms: RunPolicy) -> bool:
    """If its TPU is."""
    return status.outcome == "finished" and bool(terms.pull) and not (status.fetched or status.collected)


def _wind_up_ready(status: Status, world: World, rules: Rules, now: float) -> Decision:
    sight, state = world.run, world.run.verdict.state
    if sight.deploying:
        return Decision(status, Order("wait", "a deploy is under way"))
    if status.owed and status.outcome in _IMPOSED and not set(sight.starts) <= set(status.starts):
        begun = on_started(status, sight.starts, now)  # just as it was being ended
        status = replace(begun.with_attempt_ended(status.outcome, status.why, now), collected=False)
    condemned = bool(status.attempts) and status.attempts[-1].cause in _WHILE_RUNNING
    if sight.whose == "ours" and status.outcome in _IMPOSED:
        if state == "finished" and not (status.collected or status.owed) and rules.follows_run:
            return Decision(reopened(status), _MAKING_SURE)
    elif sight.whose == "ours" and state == "running" and status.outcome != "given_up" and not condemned:
        return Decision(reopened(status), Order("wait", "its run is at work after all"))
    return _finish(status, world, rules)


def _finish(status: Status, world: World, rules: Rules) -> Decision:
    """What is in the folder of another's run is not this one's result."""
    if status.collected or world.run.whose == "foreign":
        return _let_go(status, world.run, world, rules)
    return Decision(status, Order("collect"))


def _let_go(status: Status, sight: RunSight | None, world: World, rules: Rules) -> Decision:
    terms = rules.terms
    if sight is None and world.tpu.state != "STOPPED":  # whatever was on its disks has gone
        status = replace(status, keep_because="", machine=replace(status.machine, leftovers=""))
    if world.others_wait and (order := _for_the_next_run(status, sight, world)):
        return Decision(status, order)
    if world.unsettled and sight and not is_spent(world, terms):
        return Decision(status, _MAKING_SURE)
    if world.tpu.state == GONE or (
        terms.when_done == "keep" and not (status.keep_because or status.machine.leftovers)
    ):
        return Decision(status, Order("dispose"))
    if terms.idle_timeout is not None and sight and _may_linger(status, world, terms):
        if world.idle_for < terms.idle_timeout:
            waits = f"{AWAITS_IDLE} {exact_duration(terms.idle_timeout)}"
            return Decision(replace(status, idled=False), Order("wait", waits))
        if not status.idled:  # whoever was on it may have added to the results
            return Decision(replace(status, idled=True, collected=False), Order("collect"))
    if (against := objection(status, sight, world.locks, world.untouched)) is None:
        if world.locks_unknown:
            return Decision(status, Order("wait", world.locks_unknown))
        return Decision(status, Order("keep", world.trouble) if world.out_of_tries else Order("dispose"))
    if against.transient and not world.out_of_tries:
        return Decision(status, Order("try_again", against.why))
    return Decision(status, Order("keep", against.why))


def _for_the_next_run(status: Status, sight: RunSight | None, world: World) -> Order | None:
    """None if the TPU is no longer the sweep's to use. What this run has left on it will be set aside."""
    if world.tpu.state == "STOPPED" or status.outcome == "replaced" or world.run.whose == "foreign":
        return None
    over = replace(status, outcome="ended", keep_because="", machine=replace(status.machine, leftovers=""))
    if (against := objection(over, sight, (), world.untouched)) is None:
        return Order("hand_on")
    if against.transient:
        return None if world.out_of_tries else Order("try_again", against.why)
    return Order("wait", f"the next run waits. {against.why}".rstrip("."))


def _may_linger(status: Status, world: World, terms: RunPolicy) -> bool:
    will_be_kept = status.keep_because or status.outcome == "replaced" or world.run.whose == "foreign"
    return not (will_be_kept or status.outcome == "cancelled" or world.cancel_asked or is_spent(world, terms))


def reopened(status: Status) -> Status:
    going = status.with_attempt_reopened()
    return replace(
        going,
        outcome="",
        why="",
        seen="",
        idled=False,
        fetched=False,
        collected=False,
        keep_because="",
        setup_error="",
    )


def _changes_something(decision: Decision, world: World, rules: Rules) -> bool:
    action = decision.order.action
    if action == "collect":
        return must_stop_run(decision.status, world, rules)
    if action == "dispose":
        return rules.terms.when_done != "keep"
    return action in ("recover", "change_machine", "hand_on", "deploy", "start")


def must_stop_run(status: Status, world: World, rules: Rules) -> bool:
    """What a finished run has left idle, such as a TensorBoard, may stay on a TPU that stays."""
    may_stay = status.outcome == "finished" and rules.terms.when_done == "keep" and not world.others_wait
    return rules.may_kill and not may_stay and (world.run.verdict.alive or not world.run.verdict.complete)
