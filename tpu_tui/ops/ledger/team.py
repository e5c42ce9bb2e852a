"""The runs that other machines have published. All of it is outside text, and nothing can act on it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from tpu_tui.cloud.team_bucket import Entry
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.ops.ledger.choosing import NoSuchRun, named
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.published import (
    FOLDER,
    FORMAT,
    HEARTBEAT_SECONDS,
    Published,
    id_and_time,
    object_name,
    shortened,
)
from tpu_tui.ops.ledger.rows import GOING, RunRow
from tpu_tui.ops.records.runs import RunAttempt
from tpu_tui.ops.session import Session

MOST_RUNS = 10_000
SILENT_SECONDS = 3 * HEARTBEAT_SECONDS  # after which a run is no longer taken to be as it was
UNREADABLE = "its record is damaged, or from a newer tpu-tui"
_RECENT_SECONDS = 86400


class TeamRun(NamedTuple):
    row: RunRow
    status: Published | None  # None if it cannot be read
    until: float  # what was open is not counted beyond this

    @property
    def attempts(self) -> list[RunAttempt]:
        return [
            RunAttempt("", "", "", began, ended if cause else None, cause)
            for began, ended, cause in (self.status.attempts if self.status else ())
        ]


class TeamRuns:
    """Keep one: a record that has not changed is not decoded again. Every call blocks."""

    def __init__(self, session: Session, index: RunIndex) -> None:
        self._session, self._index = session, index
        self.cut_at: float | None = None  # runs begun before this are past the limit
        self._records: dict[str, tuple[Entry, Published | None]] = {}
        self._skew = 0.0  # of Google's clock from ours

    def read(self, *, lately: bool = False) -> TpuTuiError | None:
        """Why it could not. With `lately`, it goes back only a day, or to the oldest run that is watched."""
        before = ""
        if lately:
            watched = [run.row.created for run in self.runs() if run.row.watched]
            before = object_name("", min([self._session.clock.now() - _RECENT_SECONDS, *watched]) - 1)
        try:
            listing = self._session.team_bucket.list(FOLDER, most=MOST_RUNS, before=before)
        except TpuTuiError as error:
            return error
        records = {name: each for name, each in self._records.items() if before and name >= before}
        for entry in listing.entries:
            if entry.text or id_and_time(entry.name):  # else it is a folder's marker, or some stray file
                known = self._records.get(entry.name)
                records[entry.name] = known if known and known[0] == entry else (entry, _status_in(entry))
        self._records, self._skew = records, listing.now - self._session.clock.now()
        if not listing.complete or not lately:
            self.cut_at = (
                None if listing.complete else min((_named(e)[1] for e in listing.entries), default=0)
            )
        return None

    def runs(self) -> list[TeamRun]:
        """As last read, and judged as of now. One that has a record here is left to that."""
        if not (records := list(self._records.values())):
            return []
        now = self._session.clock.now() + self._skew
        here = {row.id for row in self._index.rows()} | self._index.problems.keys()
        records.sort(key=lambda each: each[0].updated)
        heartbeats = {(s.owner, s.job): entry.updated for entry, s in records if s and s.watched and s.job}
        found = {}
        for entry, status in records:
            run_id, created = _named(entry)
            if status is None:
                row = RunRow(run_id, run_id, "unknown", UNREADABLE, created, elsewhere=True, mine=False)
                found[run_id] = TeamRun(row, None, entry.updated)
            else:
                heard = heartbeats.get((status.owner, status.job), entry.updated)
                heard = heard if status.watched else min(status.until, entry.updated)
                found[run_id] = self._judged(run_id, status, heard, now)
        return [run for run_id, run in found.items() if run_id not in here]

    def _judged(self, run_id: str, status: Published, heard: float, now: float) -> TeamRun:
        fresh, going = now - heard < SILENT_SECONDS, status.state in GOING
        watched, lost = status.watched and fresh, going and not fresh
        row = RunRow(
            run_id,
            status.name,
            "unknown" if lost else status.state,
            "its watcher has gone silent" if lost and status.watched else status.reason,
            status.created,
            started=status.started,
            ended=None if going else status.ended or heard,
            last_known=heard if (going and not watched) or status.over_by else None,
            attempts=status.attempt_count,
            cost=status.cost,
            cost_at_most=status.cost_at_most,
            metrics={name: float(value) for name, value in status.metrics.items()},
            diverged="its loss is not a number" * status.diverged,
            sweep=status.sweep,
            job=status.job,
            swept=status.swept,
            rerun_of=status.rerun_of,
            watched=watched,
            tpu=status.tpu,
            zone=status.zone,
            accelerator_type=status.accelerator_type,
            owner=status.owner,
            command=status.script,
            env=status.swept,
            commit=status.commit,
            dirty=status.dirty,
            elsewhere=True,
            mine=self._session.is_me(status.owner),
        )
        return TeamRun(row, status, now if watched else heard)


def _named(entry: Entry) -> tuple[str, float]:
    """Its run's id, and when that was begun."""
    run_id, created = id_and_time(entry.name) or (entry.name.removeprefix(FOLDER), entry.updated)
    return re.sub(r"[^A-Za-z0-9_-]", "_", run_id[:63]) or "_", min(created, entry.updated)


def _status_in(entry: Entry) -> Published | None:
    if not id_and_time(entry.name) or (status := entry.read(Published, FORMAT)) is None:
        return None
    status = shortened(status)
    try:
        list(map(float, status.metrics.values()))
    except ValueError:
        return None
    return replace(status, created=min(status.created, entry.updated))


def newest_first(rows: Iterable[RunRow]) -> list[RunRow]:
    return sorted(rows, key=attrgetter("created", "id"), reverse=True)


def named_elsewhere(session: Session, index: RunIndex, missing: NoSuchRun) -> list[TeamRun]:
    """For a word that names no run here. It raises `missing` if the team has none either."""
    if not session.settings.team_bucket:
        raise missing
    team, word = TeamRuns(session, index), missing.word
    if error := team.read():
        raise BadInput(f"There is no run {word[:80]!r} on this machine. {error.message}", error.hint)
    runs = {run.row.id: run for run in team.runs()}
    rows = newest_first(run.row for run in runs.values())
    try:
        every = named(rows, [word], every_try=True)
    except NoSuchRun:
        raise missing from None
    if len(owners := sorted({row.owner for row in every})) > 1:
        hint = f"Name one by its id. See them: tpu-tui runs --team --filter {word.strip()}"
        raise BadInput(f"Several people have a run {word!r}: {', '.join(owners[:8])}.", hint)
    return [runs[row.id] for row in named(rows, [word])]


def named_here(
    session: Session, index: RunIndex, words: Sequence[str], *, every_try: bool = False
) -> list[RunRow]:
    """For a command that needs a run's own record. It asks the bucket only to explain a refusal."""
    if problem := next((index.problems[each] for each in words if each in index.problems), None):
        raise problem
    try:
        return named(index.rows(), words, every_try=every_try)
    except NoSuchRun as missing:
        raise not_here(named_elsewhere(session, index, missing)[0].row) from None


def not_here(row: RunRow) -> Refused:
    hint = "Use that machine, or --on HOST." if row.mine else "Its code, logs and results stay there."
    return Refused(f"Run {row.id} ({row.name}) is {row.whose}.", f"Only its status is shared. {hint}")
