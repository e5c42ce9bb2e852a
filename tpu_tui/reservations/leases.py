"""Holds that a team shares: one record in its bucket for each locked TPU, and one for each watched TPU.

Every change is conditional on the generation last read, so of two that race, one is refused and reads again.
A lease lapses by Google's clock alone: its object's time against the date of the reply that shows it.
"""

import itertools
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from tpu_tui import clock
from tpu_tui.cloud.team_bucket import LONGEST_RECORD, Entry, Listing, Outraced, TeamBucket, record_text
from tpu_tui.errors import BadInput, CloudError, Failure, Refused
from tpu_tui.model import Ref, Requester
from tpu_tui.reservations.reservation import Reservation, reserved, short_host_name
from tpu_tui.storage import private_dir, state_dir
from tpu_tui.text import one_line

FORMAT = 1
_FOLDER = "leases/"
_NAME = re.compile(rf"{_FOLDER}([^/]+)/([^/]+)\.(lock|watch)")
_MOST = 5000
_MOST_MEMBERS = 64
_READ_TRIES, _READ_SECONDS = 4, 3.0
_WRITE_TRIES, _WRITE_SECONDS = 12, 15.0  # a name takes one write a second
_RECENT = 1.0  # seconds
_LAPSED_WATCH_KEPT = 7 * 86400

# "recent" lets a plan for many TPUs list, or wait for a dead bucket, once. "last" asks nothing.
Freshness = Literal["fresh", "recent", "last"]


@dataclass(frozen=True)
class Terms:
    """What is stored."""

    id: str  # the same through every renewal
    user: str
    host: str
    home: str
    since: float | None = None  # None: since this was written
    seconds: float | None = None  # from when this was written; None: until it is released
    note: str = ""
    queued_resource: str = ""
    members: tuple[str, ...] = ()  # the nodes of a watched request
    deleted_by: str = ""  # in a watch: who has deleted its TPU
    write: str = ""  # tells one write from every other, if its reply is lost


@dataclass(frozen=True, slots=True, kw_only=True)
class Lease(Reservation):
    """Its times are by Google's clock."""

    is_watch: bool
    entry: Entry
    terms: Terms | None = None  # None if they cannot be read
    whose: Literal["another's", "yours", "this home's"] = "another's"
    seen: float  # when it was last known to be so

    @property
    def kind(self) -> str:
        return "watch" if self.is_watch else "lock"

    @property
    def shared(self) -> bool:
        return True

    @property
    def has_watcher(self) -> bool:
        return self.is_watch and self.alive and self.terms is not None

    @property
    def is_own_watch(self) -> bool:
        return self.is_watch and self.whose == "this home's"

    @property
    def unwatched_since(self) -> float | None:
        return self.entry.updated if self.is_watch and not self.alive else None

    def now(self) -> float:
        return clock.now()

    def covers(self, ref: Ref) -> bool:
        return self.zone == ref.zone and ref.name in (self.name, *(self.terms.members if self.terms else ()))

    def blocks(self, requester: Requester) -> bool:
        return self.alive and self.whose == "another's"


class TeamView(NamedTuple):
    leases: tuple[Lease, ...] = ()  # as last read
    problem: CloudError | None = None  # why that may not be so now


class TpuDeleted(Refused):
    """By a person on another machine, while it was watched here."""


class Leases:
    def __init__(self, bucket: Callable[[], TeamBucket], user: str, *, is_person: bool) -> None:
        """A `user` who `is_person` is the same holder on every machine. Others are told by their homes."""
        self._bucket, self._user, self._is_person = bucket, user, is_person
        self._last = TeamView()
        self._listing = threading.Lock()
        self._began = self._ended = -math.inf  # of the last listing

    def view(self, how: Freshness) -> TeamView:
        """From one listing, which threads that ask together share. Raises OSError for a broken home."""
        if how == "last":
            return self._last
        asked = time.monotonic()
        with self._listing:
            serves_a_plan = how == "recent" and asked - self._ended < _RECENT
            if not (serves_a_plan or self._began >= asked):
                self._began = time.monotonic()
                self._last, self._ended = self._listed(), time.monotonic()
            return self._last

    def _listed(self) -> TeamView:
        try:
            if not (listing := self._list(_FOLDER)).complete:
                message = f"The team's bucket has more than {_MOST} leases."
                raise CloudError(Failure.QUOTA, message, "Remove the lapsed ones: tpu-tui cleanup")
            return TeamView(tuple(each for each in self._leases(listing) if not _is_called_off(each)))
        except CloudError as error:
            return self._last._replace(problem=error)

    def lock(self, ref: Ref, seconds: float | None, note: str, queued_resource: str, *, force: bool) -> Lease:
        """One person's two machines exclude each other too, so that scripts can take turns by it."""
        new = replace(self._new(secrets.token_hex(8), seconds, note), queued_resource=queued_resource)

        def terms(held: Lease | None) -> Terms:
            if held and held.alive and held.terms and self._is_from_here(held.terms):
                return replace(new, since=held.since, note=note or held.note)
            if held and held.alive and not force:
                raise reserved(held)
            return new

        return self._write(_name_of(ref, "lock"), terms)

    def extend(self, lock: Lease, longer: Callable[[float, float], float]) -> Lease:
        """`longer` gives the new end, from the old one and the time now."""

        def terms(held: Lease | None) -> Terms:
            if held is None or held.id != lock.id:
                raise Refused(f"That reservation of {lock.name} is gone.", "Lock the TPU again.")
            if held.terms is None or held.whose == "another's":
                raise Refused(f"{held.name} is locked by {held.summary}.", "Only they can extend the lock.")
            if held.expires is None:
                raise Refused(f"{held.name} is held with no expiry.", "There is nothing to extend.")
            return replace(held.terms, since=held.since, seconds=longer(held.expires, held.seen) - held.seen)

        return self._write(lock.entry.name, terms)

    def release(self, lease: Lease, *, force: bool) -> None:
        def terms(held: Lease | None) -> Terms | None:
            if held is None or held.id != lease.id:
                raise _Unchanged
            if held.has_watcher:
                hint = "That ends with its job. To take it over: tpu-tui babysit --force"
                raise Refused(f"{held.name} is watched by {held.summary}.", hint)
            if held.alive and held.whose == "another's" and not force:
                raise reserved(held)
            return None

        self._change(lease.entry.name, terms)

    def cleanup(self) -> list[Lease]:
        """A lapsed watch stays for a week if it tells the team, or its watcher, what became of a TPU."""
        freed = []
        for held in self._leases(self._list(_FOLDER)):
            is_news = held.is_watch and held.seen - held.entry.updated < _LAPSED_WATCH_KEPT
            if not (held.alive or (is_news and (_is_called_off(held) or not held.is_own_watch))):
                with suppress(Outraced):  # someone has renewed it
                    self._bucket().remove(held.entry.name, held.entry.generation)
                    self._note(held.entry.name, None)
                    freed += [] if _is_called_off(held) else [held]
        return freed

    def watch(
        self,
        ref: Ref,
        watch_id: str,
        seconds: float,
        note: str,
        members: Sequence[str],
        over: Sequence[str] = (),
    ) -> Lease:
        """Take or renew. `over` has the ids of the watches that it may displace.

        Raises Reserved if another machine has it, and TpuDeleted if this watch has been called off.
        """
        new = replace(self._new(watch_id, seconds, note), members=tuple(members[:_MOST_MEMBERS]))

        def terms(held: Lease | None) -> Terms:
            if held and held.terms and held.id == watch_id:
                if held.terms.deleted_by:
                    raise TpuDeleted(f"{held.terms.deleted_by} deleted {ref.name}.")
                return replace(new, since=held.since)
            if held and self.stands_against_watch(held) and held.id not in over:
                raise reserved(held)
            return new

        name = _name_of(ref, "watch")
        own = (each for each in self._last.leases if (each.entry.name, each.id) == (name, watch_id))
        return self._write(name, terms, next(own, None))

    def stands_against_watch(self, held: Lease) -> bool:
        """On one machine, a job's claim on the name already keeps two watches apart."""
        return held.is_watch and held.alive and not (held.terms and self._is_from_here(held.terms))

    def end_watch(self, ref: Ref, watch_id: str) -> None:
        def terms(held: Lease | None) -> Terms | None:
            if held is None or held.id != watch_id:
                raise _Unchanged
            return None

        self._change(_name_of(ref, "watch"), terms)

    def call_off_watch(self, ref: Ref) -> None:
        """Its TPU is deleted for good, which the watcher could take for a preemption."""

        def terms(held: Lease | None) -> Terms | None:
            if held is None or held.terms is None or held.terms.deleted_by:
                raise _Unchanged
            if self._is_from_here(held.terms):  # its journal tells it
                return None
            return replace(held.terms, seconds=0, deleted_by=self._user)

        self._change(_name_of(ref, "watch"), terms)

    def _write(self, name: str, terms: Callable[[Lease | None], Terms], known: Lease | None = None) -> Lease:
        written = self._change(name, terms, known)
        assert written is not None
        return written

    def _change(
        self, name: str, terms: Callable[[Lease | None], Terms | None], known: Lease | None = None
    ) -> Lease | None:
        """Store what `terms` makes of the lease that is there, or with None remove it."""
        write, deadline = secrets.token_hex(8), time.monotonic() + _WRITE_SECONDS
        in_doubt = False
        for tries in itertools.count(1):
            is_last = tries >= _WRITE_TRIES or time.monotonic() > deadline
            try:
                held = known if known and tries == 1 else self._read(name)
            except CloudError as error:
                if in_doubt and error.transient and not is_last:
                    continue
                raise _in_doubt(error) if in_doubt else error from None
            if held and held.terms and held.terms.write == write:
                return self._note(name, held)
            try:
                wanted, generation = terms(held), held.entry.generation if held else 0
                if wanted is None:
                    self._bucket().remove(name, generation)
                    return self._note(name, None)
                if len(text := record_text(replace(wanted, write=write), FORMAT)) > LONGEST_RECORD:
                    raise BadInput("The note is too long for the team's bucket.", "Shorten it.")
                entry = self._bucket().put(name, text, generation)
                return self._note(name, self._leases(Listing([entry], entry.updated, True))[0])
            except _Unchanged:
                return self._note(name, held)
            except Outraced:
                if is_last:
                    message = "Others keep changing that lease in the team's bucket."
                    raise CloudError(Failure.BUSY, message, "Try again.") from None
            except CloudError as error:
                in_doubt |= error.kind is Failure.OUTAGE
                if is_last or error.kind not in (Failure.OUTAGE, Failure.RATE_LIMIT):
                    raise _in_doubt(error) if in_doubt else error from None
                time.sleep(clock.backoff(0.2, tries, 1.5, spread=True))
        raise AssertionError

    def _read(self, name: str) -> Lease | None:
        return next((each for each in self._leases(self._list(name)) if each.entry.name == name), None)

    def _list(self, start: str) -> Listing:
        deadline = time.monotonic() + _READ_SECONDS
        for tries in range(1, _READ_TRIES):
            try:
                return self._bucket().list(start, most=_MOST)
            except CloudError as error:
                if error.kind not in (Failure.OUTAGE, Failure.RATE_LIMIT) or time.monotonic() > deadline:
                    raise
            time.sleep(clock.backoff(0.2, tries, 1, spread=True))
        return self._bucket().list(start, most=_MOST)

    def _note(self, name: str, lease: Lease | None) -> Lease | None:
        """So that what was just done shows with no further listing."""
        with self._listing:
            others = tuple(each for each in self._last.leases if each.entry.name != name)
            shown = (lease,) if lease and not _is_called_off(lease) else ()
            self._last = self._last._replace(leases=(*others, *shown))
        return lease

    def _leases(self, listing: Listing) -> list[Lease]:
        """An object of any other name is none of ours."""
        named = ((entry, _NAME.fullmatch(entry.name)) for entry in listing.entries)
        return [self._lease(entry, *name.groups(), now=listing.now) for entry, name in named if name]

    def _lease(self, entry: Entry, zone: str, name: str, kind: str, *, now: float) -> Lease:
        unreadable = Lease(
            name=one_line(name),
            zone=one_line(zone),
            project=self._bucket().project,
            user="someone",
            since=entry.updated,
            note="its record is damaged, or from a newer tpu-tui",
            id=f"{entry.name}#{entry.generation}",
            is_watch=kind == "watch",
            entry=entry,
            seen=now,
        )
        terms = entry.read(Terms, FORMAT)
        if terms is None or not (terms.id and terms.user):
            return unreadable
        expires = None if terms.seconds is None else entry.updated + terms.seconds
        is_yours = self._is_person and terms.user == self._user
        return replace(
            unreadable,
            user=terms.user,
            host=terms.host,
            since=terms.since or entry.updated,
            expires=None if kind == "watch" else expires,
            note=terms.note,
            alive=not terms.deleted_by and (expires is None or now < expires),
            id=terms.id,
            queued_resource=terms.queued_resource,
            terms=terms,
            whose="this home's" if terms.home == self._home else "yours" if is_yours else "another's",
        )

    def _new(self, lease_id: str, seconds: float | None, note: str) -> Terms:
        return Terms(lease_id, self._user, short_host_name(), self._home, seconds=seconds, note=note)

    def _is_from_here(self, terms: Terms) -> bool:
        """A home may be on several machines, by a mount or in an image."""
        return (terms.home, terms.host) == (self._home, short_host_name())

    @cached_property
    def _home(self) -> str:
        """Logins and host names repeat across a lab, and many share one service account."""
        path = private_dir(state_dir()) / "home-id"
        with suppress(FileExistsError):
            os.symlink(secrets.token_hex(8), path)  # made whole, and only once
        return os.readlink(path)


class _Unchanged(Exception):
    """What is there is to stay."""


def _name_of(ref: Ref, kind: str) -> str:
    return f"{_FOLDER}{ref.zone}/{ref.name}.{kind}"


def _is_called_off(lease: Lease) -> bool:
    return bool(lease.terms and lease.terms.deleted_by)


def _in_doubt(error: CloudError) -> CloudError:
    hint = "The change may have been made all the same. See: tpu-tui reservations"
    return CloudError(error.kind, error.message, hint)
