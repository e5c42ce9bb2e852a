"""The table of runs, in which a sweep is one row that unfolds."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache

from tpu_tui import clock
from tpu_tui.ops.costs import total
from tpu_tui.ops.ledger.choosing import STATES, matcher, sort_value
from tpu_tui.ops.ledger.rows import FAILED, RunRow
from tpu_tui.text import natural_key, plural, short_duration, time_left
from tpu_tui.ui.spans import Paragraph, Span, with_keys
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.runs import Entry
from tpu_tui.ui.widgets.bars import set_border
from tpu_tui.ui.widgets.looks import first_name, joined
from tpu_tui.ui.widgets.table import Cell, Column, MainTable, fold_mark

RUN_LOOKS = {
    "running": ("●", "accent"),
    "waiting": ("◌", "violet"),
    "unknown": ("?", "muted"),
    "finished": ("✓", "good"),
    **dict.fromkeys(FAILED, ("✗", "bad")),
    **dict.fromkeys(("killed", "replaced", "cancelled"), ("■", "muted")),
}
_NONE = Span("–", "muted")
_KEPT_ROWS = 512
_NARROW = 110
_MOST_WHEN_NARROW = 19  # of a name, and of the variables, so that the loss and the cost stay in view


def run_state(state: str) -> Span:
    symbol, tone = RUN_LOOKS[state]
    return Span(f"{symbol} {state}", tone)


def state_counts(counts: Mapping[str, int]) -> list[Span]:
    return [Span(f"{count} {state}", RUN_LOOKS[state][1]) for state, count in counts.items()]


def cause_spans(row: RunRow) -> list[Span]:
    parts = [Span(row.reason, "bad" if row.state in FAILED else "muted")]
    return [
        part for part in (*parts, Span(row.diverged and f"diverged: {row.diverged}", "warn")) if part.text
    ]


def value_span(value: float | None, tone: str = "plain") -> Span:
    if value is None:
        return _NONE
    return Span(f"{value:#.4g}".rstrip("."), tone) if math.isfinite(value) else Span(str(value), "bad")


def cost_span(entry: Entry) -> Span:
    if (spend := entry.spend) is None:
        return Span("?", "muted")
    if spend.unpriced:
        return Span(f"{spend._replace(unpriced=0).short}+?" if spend.dollars else "?")
    unseen = any(row.last_known and row.attempts for row in entry.runs)  # it may have gone on since
    return Span(spend.short + "+" * unseen, "plain" if spend.dollars else "muted")


def _loss(entry: Entry) -> float | None:
    row = entry.run or entry.best
    return row.loss if row else None


def _took(entry: Entry) -> Span:
    return _NONE if (seconds := entry.of.seconds(clock.now())) is None else Span(time_left(seconds), "muted")


def _tpu(entry: Entry) -> Span:
    names = {row.tpu for row in entry.runs if row.attempts}
    return Span(plural(len(names), "TPU") if len(names) > 1 else "".join(names), "muted")


def _owner(entry: Entry) -> Span:
    row = entry.runs[0]
    if row.mine:
        return Span("you", "muted")
    return Span(first_name(row.owner) or "?", "violet")


_OWNER = Column("OWNER", _owner, most=12, key=lambda entry: entry.runs[0].owner or None)


class RunTable(MainTable[Entry]):
    def __init__(self, state: FleetState) -> None:
        super().__init__(self._columns(), lambda entry: entry.id, id="runs")
        self.sorted_by = self._by_age = next(column for column in self.columns if column.title == "AGE")
        self._state = state
        self._entries: Sequence[Entry] | None = None  # until they have been read
        self._shown: Sequence[Entry] = ()  # by the filter, with each sweep as one
        self._runs: list[Entry] = []  # the same, with each as its members
        self._sweeps: dict[str, Entry] = {}  # by the ids of their members
        self._toggled: set[str] = set()
        self._texts: dict[str, str] = {}
        self._count, self._cost = 0, ""
        self._kept_cells = lru_cache(_KEPT_ROWS)(lambda entry, *_: MainTable.cells(self, entry))

    def _columns(self) -> list[Column[Entry]]:
        def finite_loss(entry: Entry) -> float | None:
            return loss if (loss := _loss(entry)) is not None and math.isfinite(loss) else None

        def attempts(entry: Entry) -> Span:
            count = entry.of.attempts
            return Span(str(count or "–"), "warn" if entry.run and count > 1 else "muted")

        return [
            Column("RUN", self._title, most=36, key=lambda e: e.name_order),
            Column("STATE", lambda e: run_state(e.state), key=lambda e: STATES.index(e.state)),
            Column("VARIABLES", self._variables, key=lambda e: sort_value("variables", e.runs[0])),
            Column("LOSS", self._loss, right=True, key=finite_loss),
            Column("COST", cost_span, right=True, key=lambda e: e.spend and e.spend.dollars),
            Column("TOOK", _took, 1, right=True, key=lambda e: e.of.seconds(clock.now())),
            Column("ATTEMPTS", attempts, 2, right=True, key=lambda e: e.of.attempts),
            Column("TPU", _tpu, 5, most=24, key=lambda e: natural_key(e.runs[0].tpu)),
            Column("ID", lambda e: Span(e.run.id if e.run else "", "muted"), 7),
            Column(
                "AGE",
                lambda e: Span(short_duration(clock.now() - e.created), "muted"),
                3,
                right=True,
                key=lambda e: -e.created,
            ),
            Column("CAUSE", self._cause, least=12, most=90, fills=True, key=lambda e: e.of.reason or None),
        ]

    @property
    def run(self) -> RunRow | None:
        """The cursor's, unless that is on a sweep."""
        return self.current.run if self.current else None

    @property
    def targets(self) -> Sequence[RunRow]:
        """What a key acts on: the marked runs that the filter shows, else the cursor's run or sweep."""
        if self.marks:
            return [entry.runs[0] for entry in self.marked_rows]
        return self.current.runs if self.current else ()

    @property
    def compares_marks(self) -> bool:
        return len(self.marked_rows) > 1

    @property
    def markable(self) -> Iterable[Entry]:
        return self._runs

    def marks_of(self, row: Entry) -> set[Hashable]:
        return {run.id for run in row.runs}

    def sweep_of(self, entry: Entry) -> Entry | None:
        return entry if entry.members else self._sweeps.get(entry.id)

    def toggle_fold(self) -> None:
        if self.current and (sweep := self.sweep_of(self.current)):
            self._toggled ^= {sweep.id}
            self.select(sweep.id)
            self.show(self._shown)

    def filter(self, text: str) -> None:
        if bool(text) != bool(self.query_text):
            chosen = None if text else self._displaced_from or self.current  # it must not fold out of sight
            self._toggled = {self._sweeps[chosen.id].id} if chosen and chosen.id in self._sweeps else set()
        super().filter(text)

    def sort(self, column: Column[Entry]) -> None:
        self.rows = list(self._shown)
        super().sort(column)

    def update(self) -> None:
        runs = self._state.runs
        if team := runs and runs.team:
            team.look()
            if _OWNER not in self.columns:
                self.columns, self._entries = [self.columns[0], _OWNER, *self.columns[1:]], None
                self._kept_cells.cache_clear()
        if runs and runs.entries is not self._entries:
            self._entries, self._count = runs.entries, len(runs.all_rows)
            self._texts = {each.id: each.text for entry in runs.entries for each in entry.members or (entry,)}
            self.rebuild()
        else:
            self.empty = self._why_empty()
            self.redraw()
        title = [(f"Runs ({self.count_of(len(self._runs), self._count)})", "bold")]
        set_border(self, title, [*filter(None, [self._cost, team.note if team else ""]), *self.details])

    def rebuild(self) -> None:
        self._shown = list(self._matching()) if self.query_text else self._entries or ()
        self._runs = [each for entry in self._shown for each in entry.members or (entry,)]
        self._sweeps = {member.id: entry for entry in self._shown for member in entry.members}
        self._cost = f"{total(entry.spend for entry in self._shown).short} in all" if self._shown else ""
        self.empty = self._why_empty()
        self.show(self._shown)

    def cells(self, row: Entry) -> tuple[Cell, ...]:
        """A sweep's are slow to work out, so they are kept with all that they depend on."""
        if not row.over:
            return super().cells(row)
        age, narrow = short_duration(clock.now() - row.created), self.size.width < _NARROW
        return self._kept_cells(row, age, narrow, self._unfolded(row), self._is_best(row), bool(self._sweeps))

    def widest(self, column: Column[Entry]) -> int:
        if column.fills or self.size.width >= _NARROW:
            return column.most
        return len(column.title) if column.title == "OWNER" else _MOST_WHEN_NARROW

    def stays(self, column: Column[Entry]) -> bool:
        """That the newest come first goes without saying."""
        return super().stays(column) and (column is not self._by_age or self.descending)

    def ordered(self, rows: Sequence[Entry]) -> list[Entry]:
        """A sweep's members stay under it. They are all of one age."""
        lines = []
        for entry in super().ordered(rows):
            lines.append(entry)
            if entry.members and self._unfolded(entry):
                lines += entry.members if self.sorted_by is self._by_age else super().ordered(entry.members)
        return lines

    def _unfolded(self, sweep: Entry) -> bool:
        """A filter shows the members that it has found."""
        return (sweep.id in self._toggled) != bool(self.query_text)

    def _matching(self) -> Iterable[Entry]:
        fits = matcher(self.query_text, lambda row: self._texts[row.id])
        for entry in self._entries or ():
            if entry.run:
                if fits(entry.run):
                    yield entry
            elif found := [member for member in entry.members if fits(member.runs[0])]:
                yield entry if len(found) == len(entry.members) else Entry.of_sweep(found)

    def _title(self, entry: Entry) -> list[Span]:
        inner = entry.id in self._sweeps
        mark = fold_mark(inner=inner, unfolded=self._unfolded(entry) if entry.members else None)
        name = Span(entry.of.name, "plain" if inner else "plain bold")
        count = Span(f" ×{len(entry.members)}" if entry.members else "", "muted")
        return [mark, name, count] if self._sweeps else [name]

    def _variables(self, entry: Entry) -> Span:
        """A sweep's row has those of its best run, whose loss it shows too."""
        if entry.best and not self._unfolded(entry):
            return Span(entry.best.variables, "good")
        return Span(
            entry.variables, "muted" if entry.members else "good" if self._is_best(entry) else "plain"
        )

    def _loss(self, entry: Entry) -> list[Span]:
        if (entry.best and len(entry.members) > 1) or self._is_best(entry):
            return [Span("★ ", "good"), value_span(_loss(entry), "good bold")]
        return [value_span(_loss(entry))]

    def _cause(self, entry: Entry) -> list[Span]:
        if entry.members and self.size.width < _NARROW:
            return [
                Span(f"{RUN_LOOKS[state][0]}{n} ", RUN_LOOKS[state][1]) for state, n in entry.counts.items()
            ]
        again = Span("a rerun" if entry.runs[0].rerun_of else "", "teal")
        return joined([*(cause_spans(entry.run) if entry.run else state_counts(entry.counts)), again])

    def _is_best(self, entry: Entry) -> bool:
        sweep = self._sweeps.get(entry.id)
        return sweep is not None and len(sweep.members) > 1 and sweep.best is entry.run

    def _why_empty(self) -> list[Paragraph]:
        if self._count and self.query_text:
            return [Span("No run fits this filter.", "plain bold"), with_keys("`esc` clears it.")]
        if self._entries is None and self._state.session.settings.project:
            return [Span("Reading the runs…", "muted")]
        return [
            Span("No runs yet.", "plain bold"),
            Span("Each launch and deploy from this machine is kept here, with or without its TPU.", "muted"),
            Span(""),
            with_keys("Press `N` to launch one, or `R` for the TPUs."),
        ]
