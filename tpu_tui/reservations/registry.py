"""The rules of reserving, locking and releasing, over the pool slots, the lock folder and a team's leases."""

import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tpu_tui.errors import BadInput, CloudError, LocksUnknown, Refused, Reserved, TpuTuiError
from tpu_tui.model import Ref, Requester
from tpu_tui.reservations.folders import LockFolder, Slots
from tpu_tui.reservations.leases import Freshness, Lease, Leases, TeamView
from tpu_tui.reservations.reservation import (
    Pool,
    Reservation,
    command_of,
    host_name,
    pid_space,
    require_process,
    reserved,
    user_name,
)
from tpu_tui.settings import Settings
from tpu_tui.storage import state_dir
from tpu_tui.text import natural_key, one_line

_SETTLE = 0.1  # time for the older script's cleanup to finish an unlink that it had decided on
_ATTEMPTS = 5
_LONGEST_LOCK = 3650 * 86400
_LONGEST_TEXT = 1000
_FOLDER_HINT = "Check its permissions and free space. A shared lock_dir needs mode 1777, or a common group."


class NoFreeTpu(Refused):
    """Every TPU that was offered is held."""


class Survey(NamedTuple):
    holds: list[Reservation]
    local_problems: list[TpuTuiError]  # these two say why there may be more
    team_problem: CloudError | None

    @property
    def problems(self) -> list[TpuTuiError]:
        return [*self.local_problems, *filter(None, [self.team_problem])]


class Reservations:
    def __init__(self, settings: Settings, pool: Pool, team: Leases | None = None) -> None:
        self.pool, self.team = pool, team
        self.folder = (
            Path(os.path.expanduser(settings.lock_dir)) if settings.lock_dir else state_dir() / "locks"
        )
        self._settings = settings
        self._slots = Slots(pool)
        self._locks = LockFolder(self.folder, settings.endpoints.tpu, settings.project)

    def survey(self, how: Freshness = "fresh") -> Survey:
        """This project's reservations or, with no project set, everyone's here. Takes no mutex."""
        slots: list[Reservation] = []
        claims: list[Reservation] = []
        problems: list[TpuTuiError] = []
        team = TeamView()
        with _noted(problems):
            slots = self._slots.all()
        with _noted(problems):
            claims = self._claims()
        if self.team:
            with _noted(problems):
                team = self.team.view(how)
        return Survey(_in_order([*self._merged(slots, claims), *team.leases]), problems, team.problem)

    def all(self) -> list[Reservation]:
        """For a plan's words: what cannot be read is left out, and so are this machine's own watches."""
        return [held for held in self.survey("recent").holds if not held.is_own_watch]

    def check(self, ref: Ref, requester: Requester, how: Freshness = "recent") -> None:
        """Raise Reserved unless `requester` may disturb this TPU."""
        try:
            _refuse_any(self._covering(ref), requester)
            _refuse_any((held for held in self._leases(ref.name, how) if held.covers(ref)), requester)
        except OSError as error:
            raise Reserved(
                f"Cannot tell who holds {ref.name}: {error.filename}: {error.strerror}.",
                "Make it readable, or use --force to go ahead anyway.",
            ) from error

    def other_watch(self, ref: Ref) -> Lease | None:
        """Another machine's, whoever's that is. Raises LocksUnknown if that cannot be told."""
        with _explained():
            watches = (held for held in self._leases(ref.name, "recent") if held.covers(ref))
            return next(
                (held for held in watches if self.team and self.team.stands_against_watch(held)), None
            )

    def reserve(self, pid: int, ready: Iterable[Ref], *, command: str = "") -> Reservation:
        """Give the process the lowest free TPU among those of `ready` that are in the pool."""
        offered = sorted((index, ref) for ref in ready if (index := self.pool.index_of(ref)) is not None)
        started = require_process(pid)
        process = replace(
            self._new(Ref("", "")),
            pid=pid,
            started=started,
            pid_space=pid_space(),
            command=one_line(command or command_of(pid))[:_LONGEST_TEXT],
        )
        for _ in range(_ATTEMPTS):
            with _explained():
                others = [held for held in self._known_leases("fresh") if held.whose == "another's"]
            with self._exclusive():
                slot = self._take_lowest(process, offered, others)
            time.sleep(_SETTLE)
            if self._slots.holds(slot):
                return slot
        raise TpuTuiError(
            f"Another program keeps removing {slot.slot_file}.", "Stop whatever cleans that folder."
        )

    def slot(self, index: int) -> Reservation:
        """What holds a pool index: a slot in this home folder, for whichever project, or another user's."""
        with _explained():
            slot = self._slots.get(index)
        holds = self.survey("last").holds
        named = (held for held in holds if (held.index, held.name) == (index, self.pool.tpu_name(index)))
        if (slot := slot or next(named, None)) is None:
            raise Refused(f"Index {index} is not reserved.", "See what is: tpu-tui reservations")
        return slot

    def lock(
        self,
        ref: Ref,
        *,
        duration: float | None = None,
        note: str = "",
        force: bool = False,
        queued_resource: str = "",
    ) -> Reservation:
        """Hold a TPU for this user, in place of any lock that they have on it."""
        self._settings.require_project()
        if len(note) > _LONGEST_TEXT:
            raise BadInput("The note is too long.", f"Keep it to {_LONGEST_TEXT} characters.")
        lock = replace(
            self._new(ref), note=one_line(note), id=secrets.token_hex(8), queued_resource=queued_resource
        )
        if duration is not None:
            lock = replace(lock, expires=_later(lock.since, duration, lock.since))
        if self.team:
            return self._lock_for_team(self.team, lock, duration, force)
        with self._exclusive():
            holds = self._covering(ref) if force else self._clear_of_others(ref)
            earlier = [held for held in holds if held.index is None]
            for held in earlier:
                if held.alive and held.user == lock.user:
                    lock = replace(lock, since=held.since, note=lock.note or held.note)
            self._locks.write(lock)
            for held in earlier:
                self._locks.remove(held)
        return lock

    def _lock_for_team(self, team: Leases, lock: Reservation, duration: float | None, force: bool) -> Lease:
        """It takes the place of a lock from before the setting."""
        ref = Ref(lock.zone, lock.name)
        with _explained():
            holds = self._covering(ref) if force else self._clear_of_others(ref)
            earlier = [held for held in holds if held.index is None]
            for watch in () if force else self._known_leases("recent"):
                if watch.has_watcher and watch.covers(ref) and watch.whose == "another's":
                    raise reserved(watch)
            notes = (held.note for held in earlier if held.alive and held.user == lock.user)
            lease = team.lock(ref, duration, lock.note or next(notes, ""), lock.queued_resource, force=force)
        for held in earlier:
            self.release(held, force=True)
        return lease

    def extend(self, reservation: Reservation, seconds: float) -> Reservation:
        """Move the end of one's own lock, counting from now if it has passed."""
        if isinstance(reservation, Lease) and self.team:
            if reservation.is_watch:
                raise Refused(f"That is a watch of {reservation.name}.", "Its job renews it.")
            with _explained():
                return self.team.extend(reservation, lambda end, now: _later(max(end, now), seconds, now))
        with self._exclusive():
            lock = self._current(reservation)
            if lock is None:
                raise Refused(f"That reservation of {reservation.name} is gone.", "Lock the TPU again.")
            if lock.expires is None:
                raise Refused(f"{lock.name} is held with no expiry.", "There is nothing to extend.")
            if lock.user != user_name():
                raise Refused(f"{lock.name} is locked by {lock.summary}.", "Only they can extend the lock.")
            if not lock.alive:
                self._clear_of_others(Ref(lock.zone, lock.name))
            now = time.time()
            lock = replace(lock, expires=_later(max(lock.expires, now), seconds, now), alive=True)
            self._locks.write(lock)
        return lock

    def release(self, reservation: Reservation, *, force: bool = False) -> None:
        """Free this very reservation; do nothing if it has gone or another has taken its place."""
        if isinstance(reservation, Lease) and self.team:
            with _explained():
                self.team.release(reservation, force=force)
            return
        with self._exclusive():
            if (held := self._current(reservation)) is None:
                return
            elsewhere = held.index is not None and held.host != host_name()
            if held.alive and not force and (held.user != user_name() or elsewhere):
                raise reserved(held)
            self._remove(held)

    def cleanup(self) -> list[Reservation]:
        """Free what is dead or expired on this machine, in every project."""
        with self._exclusive():
            self._slots.remove_drafts()
            freed = [slot for slot in self._slots.all() if not slot.alive and self._remove(slot)]
            freed += [claim for claim in self._claims(every=True) if not claim.alive and self._remove(claim)]
        return freed

    def _new(self, ref: Ref) -> Reservation:
        return Reservation(
            name=ref.name,
            zone=ref.zone,
            project=self._settings.project,
            endpoint=self._settings.endpoints.tpu,
            user=user_name(),
            host=host_name(),
            since=time.time(),
        )

    def _known_leases(self, how: Freshness) -> tuple[Lease, ...]:
        view = self.team.view(how) if self.team else TeamView()
        if view.problem:
            raise view.problem
        return view.leases

    def _leases(self, name: str, how: Freshness) -> tuple[Lease, ...]:
        """For a guard, to which a lock that is unknown is held."""
        try:
            return self._known_leases(how)
        except CloudError as error:
            hint = f"{error.hint}\nOr use --force to go ahead anyway."
            raise LocksUnknown(f"Cannot tell who holds {name}. {error.message}", hint) from error

    def _take_lowest(
        self, process: Reservation, offered: list[tuple[int, Ref]], leases: list[Lease]
    ) -> Reservation:
        claims = [
            claim
            for claim in self._claims()
            if claim.alive and (claim.index is not None or claim.user != process.user)
        ]
        claims += [held for held in leases if held.alive]
        lines = []
        for index, ref in offered:
            before = self._slots.get(index)
            held = before if before and before.alive else next((c for c in claims if c.covers(ref)), None)
            if held:
                lines.append(f"  {ref.name}: {held.summary}")
            elif slot := self._slots.take(index, replace(process, name=ref.name, zone=ref.zone), before):
                self._publish(slot)
                return slot
        raise NoFreeTpu(
            "\n".join([f"No TPU of the pool {self.pool.name} is free.", *lines]),
            "Release one, or wait for one with: tpu-tui with-tpu --wait -- CMD",
        )

    def _publish(self, slot: Reservation) -> None:
        """Other users cannot see this home folder, so they get a copy."""
        if self._settings.lock_dir:
            try:
                self._locks.write(slot)
            except OSError:
                self._slots.remove(slot)
                raise

    def _is_own_copy(self, claim: Reservation) -> bool:
        if claim.index is None:
            return False
        here = (user_name(), host_name(), one_line(str(self._slots.path(claim.index))))
        return (claim.user, claim.host, claim.slot_file) == here

    def _claims(self, *, every: bool = False) -> list[Reservation]:
        found = self._locks.all(every_project=every or not self._settings.project)
        return [claim for claim in found if not self._is_own_copy(claim)]

    def _merged(self, slots: list[Reservation], claims: list[Reservation]) -> list[Reservation]:
        project, endpoint = self._settings.project, self._settings.endpoints.tpu
        # The older script's files name no project, so they count in each.
        ours = [
            replace(slot, project=slot.project or project)
            for slot in slots
            if not (project and slot.project) or (slot.project, slot.endpoint) == (project, endpoint)
        ]
        unique = {held.id: held for held in claims + ours}
        return _in_order(unique.values())

    def _covering(self, ref: Ref) -> list[Reservation]:
        return [held for held in self._merged(self._slots.all(), self._claims()) if held.covers(ref)]

    def _clear_of_others(self, ref: Ref) -> list[Reservation]:
        holds = self._covering(ref)
        for held in holds:
            if held.alive and held.user != user_name():
                raise reserved(held)
        return holds

    def _current(self, reservation: Reservation) -> Reservation | None:
        slot = None if reservation.index is None else self._slots.get(reservation.index)
        return next((held for held in [slot, *self._claims()] if held and held.id == reservation.id), None)

    def _remove(self, held: Reservation) -> bool:
        was_slot = self._slots.remove(held)
        was_claim = any(claim.id == held.id for claim in self._locks.all(every_project=True))
        if was_claim:
            self._locks.remove(held)
        return was_slot or was_claim

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with _explained(), self._locks.mutex(), self._slots.mutex():
            self._locks.remove_void()
            # The older script frees a slot without withdrawing our copy of it.
            for claim in self._locks.all(every_project=True):
                if self._is_own_copy(claim) and not self._slots.holds(claim):
                    self._locks.remove(claim)
            yield


def _in_order(holds: Iterable[Reservation]) -> list[Reservation]:
    return sorted(holds, key=lambda held: (natural_key(held.name), held.zone, held.since))


def _refuse_any(holds: Iterable[Reservation], requester: Requester) -> None:
    for held in holds:
        if held.blocks(requester):
            raise reserved(held)


@contextmanager
def _noted(problems: list[TpuTuiError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problems.append(_unusable(error))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unusable(error) from error


def _unusable(error: OSError) -> TpuTuiError:
    return TpuTuiError(f"Cannot use {error.filename or 'the lock files'}: {error.strerror}.", _FOLDER_HINT)


def _later(start: float, seconds: float, now: float) -> float:
    if not (seconds > 0 and start + seconds - now <= _LONGEST_LOCK):
        raise BadInput(
            "A lock's duration must be above zero and at most ten years.",
            "Give a time like 4h, or none to hold the TPU until you unlock it.",
        )
    return start + seconds
