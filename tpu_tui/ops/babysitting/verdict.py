"""What a babysitter does about what it sees. Pure, so that every history can be tested."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from tpu_tui import codec
from tpu_tui.model import DEAD_STATES

GONE = "GONE"
_DAY = 86400


@dataclass(frozen=True)
class Observation:
    state: str | None  # None: the read failed. GONE: the API answered 404
    id: str = ""
    unhealthy: bool = False
    ended_by_user: bool = False
    busy: bool = False  # another job is working on it
    ours: bool = False  # a tpu-tui job created what is there, or deleted what was
    run: Literal["", "over", "failed"] = ""  # for callers with no `goal`, which judges runs itself
    expired: bool = False  # a flex-start that has run its time


@dataclass(frozen=True)
class Memory:
    id: str
    was_dead: bool = False
    doubt: str = ""  # something seen once, which a second look must confirm
    unhealthy_since: float | None = None
    recoveries: tuple[float, ...] = ()
    former_id: str = codec.added("")  # of the TPU before this one, which a lagging read may still show


@dataclass(frozen=True)
class Policy:
    interruptible: bool
    queued: bool
    max_recoveries_per_day: int
    unhealthy_after: float = 0  # 0: never recreate an unhealthy TPU


class Verdict(NamedTuple):
    action: Literal["wait", "recover", "stand_down"]
    reason: str = ""


def decide(memory: Memory, sight: Observation, policy: Policy, now: float) -> tuple[Memory, Verdict]:
    if sight.state is None or sight.busy:
        return memory, Verdict("wait", "cannot read it" if sight.state is None else "another job has it")
    if sight.state != GONE and memory.former_id and sight.id == memory.former_id:
        return memory, Verdict("wait", "reads still show the old TPU")
    if sight.state != GONE and sight.id != memory.id:
        if not sight.ours and memory.doubt != sight.id:
            doubtful = replace(memory, doubt=sight.id, unhealthy_since=None)
            return doubtful, Verdict("wait", "another TPU has its name; looking again")
        if not sight.ours:
            return memory, Verdict("stand_down", "someone replaced it with another TPU")
        memory = Memory(sight.id, recoveries=memory.recoveries, former_id=memory.id)
    sick = sight.state == "UNKNOWN" or (sight.state == "READY" and sight.unhealthy)
    doubt = GONE if sight.state == GONE else sight.run if sight.state == "READY" else ""
    confirmed = bool(doubt) and doubt == memory.doubt
    memory = replace(
        memory,
        was_dead=sight.state in DEAD_STATES or (memory.was_dead and sight.state in ("DELETING", GONE)),
        doubt=doubt,
        unhealthy_since=(now if memory.unhealthy_since is None else memory.unhealthy_since) if sick else None,
    )
    verdict = _judge(memory, sight, policy, now, confirmed)
    if verdict.action == "recover" and (reason := over_the_cap(memory, policy, now)):
        return memory, Verdict("stand_down", reason)
    return memory, verdict


def over_the_cap(memory: Memory, policy: Policy, now: float) -> str:
    today = sum(now - moment < _DAY for moment in memory.recoveries)
    capped = today >= policy.max_recoveries_per_day
    return f"it was recovered {today} times in a day, the most allowed" if capped else ""


def _judge(memory: Memory, sight: Observation, policy: Policy, now: float, confirmed: bool) -> Verdict:
    if sight.ended_by_user or (sight.state == "DELETING" and not memory.was_dead and not sight.ours):
        return Verdict("stand_down", "someone deleted it")
    if sight.expired and sight.state != "READY":
        return Verdict("stand_down", "its flex-start time is over")
    if sight.state == GONE:
        if not confirmed:
            return Verdict("wait", "missing; looking again")
        # Only the service's own removal of a spot node is a preemption. It never removes a queued resource.
        if policy.interruptible and (sight.ours or not policy.queued):
            return Verdict("recover", "gone")
        return Verdict("stand_down", "it is gone, and someone may have deleted it to stop the bill")
    if sight.state in DEAD_STATES:
        return Verdict("recover", sight.state)
    # A run also fails when its TPU is being taken away, so a failure must outlast one more look.
    if memory.doubt == "over" or confirmed:
        return Verdict("stand_down", "its run has ended" if memory.doubt == "over" else "its run has failed")
    since = memory.unhealthy_since
    if policy.unhealthy_after and since is not None and now - since >= policy.unhealthy_after:
        return Verdict("recover", "unhealthy for too long")
    return Verdict("wait", "" if sight.state == "READY" else f"it is {sight.state}")
