"""The project's runs as the screen shows them. It is loaded behind the first frame."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.costs import Spend
from tpu_tui.ops.ledger import unwatched
from tpu_tui.ops.ledger.choosing import STATES, Sweep, all_text, grouped
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.rows import FAILED, RunRow
from tpu_tui.ops.records.curves import Latest, Point, read_curves, read_latest
from tpu_tui.ops.records.mirror import Mirror, read_mirror
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.records.uptime import note_listing
from tpu_tui.ops.session import Session
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.text import natural_key

_FAILURE_COUNTED_SECONDS = 86400
_KEPT_DETAILS = 48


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


class RunsState:
    """The `read` methods block, and replace whole values, so the screen may look while they run."""

    def __init__(self, session: Session) -> None:
        self._session, self.index = session, RunIndex(session)
        self.rows: Sequence[RunRow] = ()  # newest first
        self.entries: Sequence[Entry] = ()
        self.failed: frozenset[str] = frozenset()  # of late, and not tried again since
        self.watched: Mapping[Ref, RunRow] = {}  # by the TPU that each is going on
        self.details: Mapping[str, Detail] = {}
        self.wanted: Sequence[str] = ()  # the runs whose details are on screen
        self._of_id: dict[str, Entry] = {}
        self._tpus: tuple[Snapshot, RunRow, list[Tpu]] | None = None

    def read(self, last_open: float) -> list[TpuTuiError]:
        if (rows := self.index.rows()) is not self.rows:
            self.entries, self.rows = self._entries(rows), rows
            self.watched = {Ref(row.zone, row.tpu): row for row in rows if row.watched and not row.over}
            self.failed = _unanswered(rows, min(last_open, time.time() - _FAILURE_COUNTED_SECONDS))
        return list(self.index.problems.values())

    def read_details(self) -> bool:
        """Whether any has changed. Some are kept from before, for a cursor that comes back."""
        before, found = self.details, self.details_of(self.wanted, self.details)
        self.details = (
            dict([each for each in before.items() if each[0] not in found][-_KEPT_DETAILS:]) | found
        )
        return any(detail is not before.get(run_id) for run_id, detail in found.items())

    def details_of(self, ids: Iterable[str], known: Mapping[str, Detail]) -> dict[str, Detail]:
        details = {}
        for run_id in ids:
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
            self._tpus = (fleet, row, unwatched.tpus_of(fleet, row))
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
