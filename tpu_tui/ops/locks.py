"""Locking and unlocking TPUs by name. A queued resource and its nodes are locked and unlocked as one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_tui.errors import CloudError, Refused, Reserved, TpuTuiError
from tpu_tui.fleet import snapshot
from tpu_tui.fleet.select import NoSuchTpu, fits, is_glob, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.reservations.leases import Freshness
from tpu_tui.reservations.registry import Survey
from tpu_tui.reservations.reservation import Reservation


class Outcome(NamedTuple):
    """Someone else's hold on one TPU does not stop the others."""

    done: list[Reservation]
    refusals: list[TpuTuiError]


def lock(
    session: Session,
    tpus: Iterable[Tpu],
    *,
    duration: float | None = None,
    note: str = "",
    force: bool = False,
) -> Outcome:
    if session.reservations.team:
        session.require_writable()
    outcome = Outcome([], [])
    for ref, request in _requests(tpus).items():
        try:
            held = session.reservations.lock(
                ref, duration=duration, note=note, force=force, queued_resource=request
            )
            outcome.done.append(held)
        except (Reserved, CloudError) as error:
            outcome.refusals.append(error)
            if isinstance(error, CloudError):  # the rest would wait as long, to no purpose
                break
    return outcome


def unlock(session: Session, chosen: Sequence[Reservation], *, force: bool = False) -> Outcome:
    """Release these, and the locks that go with them. Only a team's need the network."""
    outcome = Outcome([], [])
    going = _with_companions(chosen, _named_locks(session, "last").holds)
    for held in sorted(going, key=lambda held: held.shared):
        if held.shared:
            session.require_writable()
        try:
            session.reservations.release(held, force=force)
            outcome.done.append(held)
        except (Reserved, CloudError) as error:
            outcome.refusals.append(error)
            if isinstance(error, CloudError):
                break
    return outcome


def extend(session: Session, lock: Reservation, seconds: float) -> None:
    if lock.shared:
        session.require_writable()
    session.reservations.extend(lock, seconds)


def clean_up(session: Session) -> Outcome:
    """Free what is dead or expired."""
    outcome = Outcome(session.reservations.cleanup(), [])
    if (team := session.reservations.team) and not session.read_only:
        try:
            outcome.done.extend(team.cleanup())
        except CloudError as error:
            outcome.refusals.append(error)
    return outcome


def locks_named(session: Session, patterns: Sequence[str]) -> Outcome:
    """The locks meant, though their TPUs may be gone, and why a pattern has none."""
    project = session.settings.require_project()
    found = _named_locks(session, "fresh")
    rows = {
        _ref(held): Tpu(project, held.zone, held.name, queued_resource=held.queued_resource)
        for held in found.holds
    }
    meant: set[Ref] = set()
    errors: list[TpuTuiError] = []
    for pattern in patterns:
        matches = _matching(tuple(rows.values()), pattern)
        if not matches:
            errors.append(Refused(f"{pattern} is not locked.", "See what is: tpu-tui reservations"))
        meant.update(tpu.ref for tpu in matches)
    return Outcome([held for held in found.holds if _ref(held) in meant], found.problems or errors)


def as_named(tpu: Tpu, patterns: Sequence[str]) -> Tpu:
    """A waiting request is one row. If the user named only some of its slices, the others are left out."""
    if any(fits(replace(tpu, node_names=()), pattern) for pattern in patterns):
        return tpu
    names = {split_pattern(pattern)[1] for pattern in patterns}
    return replace(tpu, node_names=tuple(name for name in tpu.node_names if name in names))


def in_chosen_zones(session: Session, how: Freshness = "fresh") -> Survey:
    """A pool slot with no zone counts in each."""
    zones, found = session.settings.zones, session.reservations.survey(how)
    return found._replace(holds=[held for held in found.holds if not zones or held.zone in ("", *zones)])


def _named_locks(session: Session, how: Freshness) -> Survey:
    """Version 0.1.0 did not record a lock's request, so the last listing stands in where none is recorded."""
    listed, found = (
        _requests(snapshot.recall_listing(session.settings).tpus),
        in_chosen_zones(session, how),
    )
    locks = [
        replace(held, queued_resource=held.queued_resource or listed.get(_ref(held), ""))
        for held in found.holds
        if not (held.kind == "pool" or held.has_watcher)
    ]
    return found._replace(holds=locks)


def _requests(tpus: Iterable[Tpu]) -> dict[Ref, str]:
    """Every name that these rows go by, with the queued resource, if any, that it belongs to."""
    return {ref: tpu.name if tpu.node_names else tpu.queued_resource for tpu in tpus for ref in tpu.refs}


def _matching(rows: tuple[Tpu, ...], pattern: str) -> list[Tpu]:
    if is_glob(split_pattern(pattern)[1]):
        return [
            row
            for row in rows
            if fits(row, pattern) or fits(replace(row, name=row.queued_resource or row.name), pattern)
        ]
    try:
        return select(Snapshot(rows), [pattern])
    except NoSuchTpu:
        return []


def _with_companions(chosen: Sequence[Reservation], locks: Sequence[Reservation]) -> list[Reservation]:
    """A request's own lock takes its nodes' locks with it, and goes with the last of them."""
    going = {held.id: held for held in chosen}
    requests = {Ref(held.zone, held.queued_resource) for held in locks if held.id in going}
    for request in sorted(requests):
        family = [held for held in locks if request.name and Ref(held.zone, held.queued_resource) == request]
        own_goes = any(held.id in going for held in family if held.name == request.name)
        nodes_go = all(held.id in going for held in family if held.name != request.name)
        if own_goes or nodes_go:
            going |= {held.id: held for held in family}
    return list(going.values())


def _ref(held: Reservation) -> Ref:
    return Ref(held.zone, held.name)
