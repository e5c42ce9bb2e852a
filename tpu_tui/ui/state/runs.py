"""The project's runs as the screen shows them. It is loaded behind the first frame."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from tpu_tui.clock import backoff
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.costs import Spend
from tpu_tui.ops.ledger import unwatched
from tpu_tui.ops.ledger.choosing import STATES, Sweep, all_text, grouped
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.published import HEARTBEAT_SECONDS
from tpu_tui.ops.ledger.publishing import Publisher
from tpu_tui.ops.ledger.rows import FAILED, RunRow
from tpu_tui.ops.ledger.team import MOST_RUNS, TeamRuns, newest_first
from tpu_tui.ops.records.curves import Latest, Point, read_curves, read_latest
from tpu_tui.ops.records.mirror import Mirror, read_mirror
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.records.uptime import note_listing
from tpu_tui.ops.session import Session
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.text import natural_key
from tpu_tui.ui.background import explained

_FAILURE_COUNTED_SECONDS = 86400
_KEPT_DETAILS = 48
_PUBLISH_SECONDS = 5.0
_TEAM_SECONDS = 30.0
_ALL_OF_TEAM_SECONDS = 600.0


class Entry:
    """A line of the table: a run, or a sweep with its members. What takes a while is worked out once."""

    def __init__(self, of: RunRow | Sweep, variables: str = "", members: Sequence["Entry"] = ()) -> None:
        self.of, self.variables, self.members = of, variables, members
        self.run = of if isinstance(of, RunRow) else None
        self.text = all_text(self.run) if self.run else ""  # for the filter, which must not wait for it
        self.id = self.run.id if self.run else f"{of.name} {of.job}"

    @classmethod
    def of_sweep(cls, members: Sequence["Entry"]) -> "Entry":
        rows = tuple(member.runs[0] for member in members)
        sweep = Sweep(rows[0].sweep, rows[0].job, rows)
        return cls(sweep, sweep.variables, members)

    @cached_property
    def runs(self) -> tuple[RunRow, ...]:
        return self.of.members if isinstance(self.of, Sweep) else (self.of,)

    @cached_property
    def state(self) -> str:
        return self.of.state

    @cached_property
    def over(self) -> bool:
        return all(row.over for row in self.runs)

    @cached_property
    def counts(self) -> dict[str, int]:
        return by_state(self.runs)

    @cached_property
    def created(self) -> float:
        return self.of.created

    @cached_property
    def spend(self) -> Spend | None:
        return self.of.spend

    @cached_property
    def best(self) -> RunRow | None:
        """Of a sweep. Of other values than a loss, the lowest may well be the worst."""
        best = self.of.best if isinstance(self.of, Sweep) else None
        return best if best and any("loss" in name.lower() for name in best.metrics) else None

    @cached_property
    def name_order(self) -> tuple[str | int, ...]:
        return natural_key(self.of.name)


class Detail(NamedTuple):
    """What is read only of the runs that are being looked at."""

    stamp: int
    run: Run
    latest: Latest
    curves: Mapping[str, Sequence[Point]]
    mirror: Mirror


class Team:
    """Both ways with the team's bucket, on threads of their own, so that a slow one holds up nothing."""

    def __init__(self, session: Session, index: RunIndex) -> None:
        self.bucket = session.settings.team_bucket
        self._runs, self._publisher = TeamRuns(session, index), Publisher(session, index)
        self.rows: Sequence[RunRow] = ()
        self.note = "reading the team's…"
        self._problem: TpuTuiError | None = None
        self._looked = self._read_all = -math.inf
        self._failures = 0
        self._reading, self._publishing = _Chore(self._read), _Chore(self._publish)

    @property
    def problems(self) -> list[TpuTuiError]:
        """Only while the runs are on screen."""
        return [self._problem] if self._problem and time.monotonic() - self._looked < 2 else []

    def look(self) -> None:
        """The runs are on screen."""
        self._looked = time.monotonic()
        self._reading.start_if_due()

    def keep_up(self) -> None:
        self._publishing.start_if_due()

    def _read(self) -> float:
        lately = time.monotonic() - self._read_all < _ALL_OF_TEAM_SECONDS
        self._problem = self._runs.read(lately=lately)
        if not (lately or self._problem):
            self._read_all = time.monotonic()
        before = {row.id: row for row in self.rows}  # an unchanged row keeps its object
        rows = [run.row for run in self._runs.runs()]
        self.rows = [before[row.id] if before.get(row.id) == row else row for row in rows]
        cut = "" if self._runs.cut_at is None else f"the team's latest {MOST_RUNS:,}"
        self.note = "the team's cannot be read" if self._problem else cut
        return _TEAM_SECONDS

    def _publish(self) -> float:
        try:
            self._publisher.publish()
            self._failures = 0
        except (OSError, TpuTuiError):
            self._failures += 1
        return backoff(_PUBLISH_SECONDS, self._failures, HEARTBEAT_SECONDS)


class _Chore:
    def __init__(self, work: Callable[[], float]) -> None:
        """`work` returns the seconds until it is due again."""
        self._work = work
        self._due: Future[float] | None = None

    def start_if_due(self) -> None:
        last = self._due
        if last is None or (last.done() and time.monotonic() >= last.result()):
            self._due = in_background(self._do)

    def _do(self) -> float:
        try:
            return self._work() + time.monotonic()
        except Exception as error:
            explained(error)  # which logs a bug
            return time.monotonic() + _TEAM_SECONDS


class RunsState:
    """The `read` methods block, and replace whole values, so the screen may look while they run."""

    def __init__(self, session: Session) -> None:
        self._session, self.index = session, RunIndex(session)
        self.rows: Sequence[RunRow] = ()  # this machine's, newest first
        self.team: Team | None = None
        self.all_rows: Sequence[RunRow] = ()  # with the team's
        self._team_rows: Sequence[RunRow] = ()
        self.entries: Sequence[Entry] = ()
        self.failed: frozenset[str] = frozenset()  # of late, and not tried again since
        self.watched: Mapping[Ref, RunRow] = {}  # by the TPU that each is going on
        self.details: Mapping[str, Detail] = {}
        self.wanted: Sequence[str] = ()  # the runs whose details are on screen
        self._of_id: dict[str, Entry] = {}
        self._tpus: tuple[Snapshot, RunRow, list[Tpu]] | None = None

    def read(self, last_open: float) -> list[TpuTuiError]:
        if (bucket := self._session.settings.team_bucket) != (self.team.bucket if self.team else ""):
            self.team = Team(self._session, self.index) if bucket else None
        rows, others = self.index.rows(), self.team.rows if self.team else ()
        if rows is not self.rows or others is not self._team_rows:
            every = newest_first({row.id: row for row in (*others, *rows)}.values()) if others else rows
            self.all_rows, self.rows, self._team_rows = every, rows, others
            self.entries = self._entries(every)
            self.watched = {Ref(row.zone, row.tpu): row for row in rows if row.watched and not row.over}
            self.failed = _unanswered(rows, min(last_open, time.time() - _FAILURE_COUNTED_SECONDS))
        if self.team:
            self.team.keep_up()
        return [*self.index.problems.values(), *(self.team.problems if self.team else ())]

    def read_details(self) -> bool:
        """Whether any has changed. Some are kept from before, for a cursor that comes back."""
        before, found = self.details, self.details_of(self.wanted, self.details)
        self.details = (
            dict([each for each in before.items() if each[0] not in found][-_KEPT_DETAILS:]) | found
        )
        return any(detail is not before.get(run_id) for run_id, detail in found.items())

    def details_of(self, ids: Iterable[str], known: Mapping[str, Detail]) -> dict[str, Detail]:
        details, elsewhere = {}, {row.id for row in self._team_rows}
        for run_id in (each for each in ids if each not in elsewhere):
            folder = self.index.folder / run_id
            with suppress(OSError, TpuTuiError):  # the index names a record that cannot be read
                stamp, detail = folder.stat().st_mtime_ns, known.get(run_id)
                if detail is None or detail.stamp != stamp:
                    run = Run(folder)
                    detail = Detail(stamp, run, read_latest(folder), read_curves(folder), read_mirror(run))
                details[run_id] = detail
        return details

    def note_seen(self, fleet: Snapshot, activity_of: Callable[[Tpu], Activity | None]) -> None:
        """Nothing else learns when a TPU was up, or a run ended, that is not watched. It blocks."""
        note_listing(self._session.settings, fleet)
        unwatched.note_seen(self._session, self.index, fleet, activity_of)

    def tpus_of(self, fleet: Snapshot, row: RunRow) -> list[Tpu]:
        """Every hint in the footer asks, at every key."""
        if not (self._tpus and self._tpus[0] is fleet and self._tpus[1] is row):
            self._tpus = (fleet, row, [] if row.elsewhere else unwatched.tpus_of(fleet, row))
        return self._tpus[2]

    def _entries(self, rows: Sequence[RunRow]) -> list[Entry]:
        """One that has not changed keeps its object, and so what it has worked out."""
        by_command = defaultdict(list)
        for row in rows:
            if row.env and not row.sweep:
                by_command[row.command].append(row)
        varied = {command: differing(alike) for command, alike in by_command.items()}
        before, self._of_id = self._of_id, {}

        def entry(of: RunRow | Sweep) -> Entry:
            if isinstance(of, Sweep):
                members = sorted(map(entry, of.members), key=attrgetter("name_order"))
                old = before.get(f"{of.name} {of.job}")
                new = old if old and old.members == members else Entry.of_sweep(members)
            else:
                words = of.variables if of.sweep else values_of(of, varied.get(of.command, ()))
                old = before.get(of.id)
                new = old if old and old.of is of and old.variables == words else Entry(of, words)
            self._of_id[new.id] = new
            return new

        return list(map(entry, grouped(rows)))


def by_state(rows: Iterable[RunRow]) -> dict[str, int]:
    counts = Counter([row.state for row in rows])
    return {state: counts[state] for state in STATES if counts[state]}


def differing(rows: Sequence[RunRow]) -> list[str]:
    """The variables that tell these runs apart."""
    names = dict.fromkeys(name for row in rows for name in row.env if not name.startswith("TPU_SWEEP_"))
    return [name for name in names if len({row.env.get(name) for row in rows}) > 1]


def values_of(row: RunRow, names: Iterable[str]) -> str:
    return " ".join([f"{name}={row.env[name]}" for name in names if name in row.env])


def _unanswered(rows: Sequence[RunRow], since: float) -> frozenset[str]:
    failed, later = set[str](), set[str]()
    for row in rows:
        if row.state in FAILED and (row.ended or 0) >= since and not later & {row.id, row.name}:
            failed.add(row.id)
        later.update((row.name, row.rerun_of))
    return frozenset(failed)
