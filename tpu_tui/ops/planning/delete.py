"""Planning a delete, also of TPUs that a job is still bringing up, which would come back billed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_tui.errors import Refused
from tpu_tui.fleet.select import NoSuchTpu, fits, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Key, Tpu
from tpu_tui.ops.planning.guards import owner_words
from tpu_tui.ops.planning.planner import Planner, summary_of
from tpu_tui.ops.records.jobs import Awaited, awaited
from tpu_tui.ops.records.plan import CallOff, Plan, Task
from tpu_tui.ops.session import Session


def find_for_delete(session: Session, patterns: Sequence[str]) -> list[Tpu]:
    """As `Session.find`, with a stand-in row for each awaited TPU that does not exist just now."""
    pending = awaited(session.jobs, patterns)
    if not pending:
        return session.find(patterns, certain=True)
    # The requests of a race stand for one TPU, which is not there yet.
    racing = [each for each in pending if each.progress.facts.get("race") and not each.progress.created]
    asked = {key for each in racing for key in _keys(session, each)}
    rows = None
    with suppress(NoSuchTpu):
        rows = None if racing else session.find(patterns, certain=True)
    if rows is None:
        listed = [row for row in session.fleet().tpus if session.key_of(row) not in asked]
        rows = [row for row in listed if any(fits(row, pattern) for pattern in patterns)]
    present = {session.key_of(row) for row in rows}
    absent = [
        next(row for row in each.rows if any(fits(row, pattern) for pattern in patterns))
        for each in pending
        if present.isdisjoint(_keys(session, each))
    ]
    # Choosing among all of them together keeps a name that fits several an error.
    chosen = select(
        Snapshot(tuple({session.key_of(row): row for row in absent}.values()) + tuple(rows)), patterns
    )
    names = {split_pattern(pattern)[1] for pattern in patterns}
    for row in chosen:
        if row.name not in names and 0 < len(names.intersection(row.node_names)) < len(row.node_names):
            raise _slices_go_together(row.name)
    return chosen


def plan_delete(planner: Planner, rows: Sequence[Tpu]) -> Plan:
    session = planner.session
    pending = awaited(session.jobs, [str(session.key_of(row).ref) for row in rows])
    called_off: dict[Key, Task] = {}
    plain, leaving = [], session.jobs.leaving()
    for row in rows:
        about = [each for each in pending if session.key_of(row) in _keys(session, each)]
        # A job that someone started by hand keeps a TPU that is there; a babysitter's gives way.
        gives_way = any(each.job.plan.parent for each in about) and session.key_of(row) not in leaving
        if about and (not row.id or gives_way):
            if row.queued_resource and not set(about[0].specs[0].node_names) <= {each.name for each in rows}:
                raise _slices_go_together(row.queued_resource)
            called_off[min(_keys(session, about[0]))] = _call_off(planner, row, about)
        else:
            plain.append(row)
    plan = planner.delete(plain)
    return replace(plan, tasks=(*plan.tasks, *called_off.values()))


def _call_off(planner: Planner, row: Tpu, about: list[Awaited]) -> Task:
    specs = tuple({(spec.kind, spec.zone): spec for each in about for spec in each.specs}.values())
    names = [ref for spec in specs for ref in spec.refs]
    owners = planner.guards.owners.all_of(replace(row, labels=row.labels or specs[0].labels))
    overrides = (
        *filter(None, map(planner.guards.overridden, names)),
        *planner.guards.taken_from(row.ref, owners),
    )
    jobs = ", ".join(f"{each.job.id} ({each.job.plan.action})" for each in about)
    losses = ("The boot disks, and whatever is running. Attached data disks stay.",) if row.id else ()
    notes = (f"Ends these jobs' work on it: {jobs}.", *planner.guards.own_locks(names))
    task = Task(row.ref, summary_of(specs[0], row.state), (CallOff(specs),), (), notes, losses, overrides)
    return replace(task, owner=owner_words(owners[:1]))


def _slices_go_together(request: str) -> Refused:
    return Refused(f"The queued resource {request} has other slices.", f"Slices go together: name {request}.")


def _keys(session: Session, each: Awaited) -> set[Key]:
    return {session.key(spec.kind, spec.ref) for spec in each.specs}
