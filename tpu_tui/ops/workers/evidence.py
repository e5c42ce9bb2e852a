"""What the workers show of a run, whose it is, and whether that allows ending a TPU with nobody there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_tui.fleet.owners import OWNER_LABEL, owner_in, owner_label
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.records.plan import UNSEEN
from tpu_tui.ops.records.runs import Run, Status
from tpu_tui.ops.session import Session
from tpu_tui.remote.status import RunStatus, Verdict, WorkerRun, verdict
from tpu_tui.text import one_line

# "earlier" was there before the run, and the user agreed to end it.
Whose = Literal["", "ours", "earlier", "foreign"]


@dataclass(frozen=True)
class RunSight:
    verdict: Verdict = Verdict("unknown")
    whose: Whose = ""
    starts: tuple[str, ...] = ()  # the run's own, on any worker
    stranger: str = ""  # the foreign start, in words
    deploying: bool = False  # some process of this user's is
    stalled: bool = False


class Objection(NamedTuple):
    why: str
    transient: bool = False  # a later look may well clear it


def objection(
    status: Status, sight: RunSight | None, locks: Sequence[str], untouched: bool
) -> Objection | None:
    """Why the run's TPU may not be stopped or deleted. There is no `sight` if no worker is up."""
    if status.outcome == "killed" and not status.idled:
        return Objection("Whoever killed the run may still need it.")
    if status.outcome == "replaced":
        return Objection("Whoever replaced the run may still need it.")
    if status.keep_because:
        return Objection(status.keep_because)
    if status.machine.leftovers:
        return Objection(status.machine.leftovers)
    if locks:
        return Objection(f"It is reserved by {locks[0]}.")
    if sight is None:
        return None
    seen = sight.verdict
    if sight.deploying:
        return Objection("A deploy to it is under way.", transient=True)
    if sight.whose == "foreign":
        return Objection(f"It has {sight.stranger}.")
    if seen.held_by:
        return Objection(held_words(seen.held_by))
    if seen.alive:
        return Objection("A run is still at work on it.")
    if seen.logged_in and status.idled:
        return Objection("Someone is logged in to it.", transient=True)
    if not (seen.complete or untouched):
        return Objection(
            f"Cannot make sure that nothing runs on it: {seen.detail or 'a worker does not answer'}", True
        )
    if not (status.collected or untouched):
        return Objection("Its results are not home.", transient=True)
    return None


def held_words(holders: Sequence[str]) -> str:
    more = f", and by {len(holders) - 1} more" if len(holders) > 1 else ""
    return f"Its chips are held by {holders[0]}{more}. To end that: tpu-tui free"


class Locks(NamedTuple):
    holders: tuple[str, ...] = ()
    unknown: str = ""  # why the team's cannot be read, which may pass


def locks_on(session: Session, refs: Iterable[Ref]) -> Locks:
    """Anyone's, the user's own too. A lock that cannot be read is not a free one."""
    found = session.reservations.survey()
    if found.local_problems:
        return Locks((f"someone, for all that can be told. {found.local_problems[0].message}".rstrip("."),))
    if found.team_problem:
        return Locks(unknown=f"cannot tell whether it is locked. {found.team_problem.message}".rstrip("."))
    holds = [held for held in found.holds if held.alive and not held.is_own_watch]
    return Locks(tuple(dict.fromkeys(held.summary for ref in refs for held in holds if held.covers(ref))))


def whose(session: Session, run: Run, worker: WorkerRun) -> Whose:
    """By ids alone: a name, a likeness or a time shows nothing."""
    spec, status = run.spec, run.status
    if not worker.run:
        return ""
    mine = worker.tag is None or session.is_me(worker.tag.owner)
    if worker.run in status.starts or (worker.tag and worker.tag.run == run.id) or (status.adopts and mine):
        return "ours"
    unseen = UNSEEN in spec.replaces and not status.starts and (mine or spec.force or not worker.alive)
    return "earlier" if unseen or worker.run in spec.replaces else "foreign"


def start_words(worker: WorkerRun) -> str:
    """Such as "run 3f9a1c07, begun by ana@lab: python train.py"."""
    name = f"run {worker.tag.run}, begun by {worker.tag.owner}" if worker.tag else "a run"
    return one_line(f"{name}: {worker.command}" if worker.command else name)[:200]


def anothers_work(session: Session, tpu: Tpu, worker: WorkerRun, login: str) -> str:
    """What another person has going on this worker, in words; empty if nothing is known to be."""
    if worker.alive and worker.tag and not session.is_me(worker.tag.owner):
        return start_words(worker)
    launcher = tpu.labels.get(OWNER_LABEL, "")
    launched_by_another = launcher not in ("", owner_label(session.owner))
    for stray in worker.strays:  # each login has its own home, so their run shows only by its chips
        if stray.user not in (login, "root") or launched_by_another:
            who = stray.user if stray.user not in (login, "root") else owner_in(launcher)
            return f"a run of {who}'s: {stray.command}"[:200]
    return ""


def sight_of(session: Session, run: Run, members: Sequence[Tpu], statuses: Sequence[RunStatus]) -> RunSight:
    found = [(whose(session, run, worker), worker) for status in statuses for worker in status.workers]
    kinds = [kind for kind, _ in found]
    ranked: tuple[Whose, ...] = ("foreign", "ours", "earlier")
    return RunSight(
        verdict(statuses, [tpu.name for tpu in members]),
        next((kind for kind in ranked if kind in kinds), ""),
        tuple(dict.fromkeys(worker.run for kind, worker in found if kind == "ours")),
        next((start_words(worker) for kind, worker in found if kind == "foreign"), ""),
    )
