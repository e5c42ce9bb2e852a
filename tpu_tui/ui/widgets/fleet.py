"""The table of TPUs, with its filter and marks."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from rich.cells import cell_len

from tpu_tui.fleet.query import depends_on_use, matcher
from tpu_tui.model import Ref, Tpu
from tpu_tui.text import natural_key
from tpu_tui.ui.spans import Paragraph, Span, with_keys
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.widgets.bars import set_border
from tpu_tui.ui.widgets.columns import BY_SAMPLES, activity, fleet_columns
from tpu_tui.ui.widgets.table import Table


class FleetTable(Table[Tpu]):
    def __init__(self, state: FleetState) -> None:
        super().__init__(fleet_columns(state, self.dropped), self._row_id, id="fleet")
        self.sorted_by = self.columns[0]
        self.query_text = ""
        self.marks: set[tuple[object, ...]] = set()
        self.all: list[Tpu] = []
        self.spell_out = True  # the cursor's activity, on the lower border
        self._state = state
        self._displaced_from: Tpu | None = None  # by a filter that is being typed
        self._marked: tuple[list[Tpu], int, list[Tpu]] | None = None  # rows, count of marks, those marked
        self._built_with: object = None
        self._built_from: tuple[object, ...] = ()
        self._shared: set[Ref] = set()  # names that several rows have

    @property
    def targets(self) -> list[Tpu]:
        """What a key acts on: the marked rows that the filter shows, else the cursor's."""
        if not self.marks:
            return [self.current] if self.current else []
        # Every hint in the footer asks, at every key.
        if not (self._marked and self._marked[0] is self.rows and self._marked[1] == len(self.marks)):
            self._marked = (self.rows, len(self.marks), [tpu for tpu in self.rows if self.marked(tpu)])
        return self._marked[2]

    def marked(self, row: Tpu) -> bool:
        return _mark(row) in self.marks

    def dimmed(self, row: Tpu) -> bool:
        return self._state.snapshot.is_stale(row)

    def sort_key(self, row: Tpu) -> Any:
        key = super().sort_key(row)
        return None if key is None else (key, natural_key(row.name), row.zone)

    def toggle_mark(self) -> None:
        if (tpu := self.current) and tpu.state != ABSENT:
            self.marks ^= {_mark(tpu)}
            self._marked = None
            self.move(1)

    def toggle_all_marks(self) -> None:
        """Marks the rows that the filter shows or, if they are all marked, unmarks them."""
        shown = {_mark(tpu) for tpu in self.rows if tpu.state != ABSENT}
        self.marks = self.marks - shown if shown <= self.marks else self.marks | shown
        self._marked = None

    def bring_into_view(self, tpus: Sequence[Tpu]) -> None:
        """Put the cursor on one of these, since the panes follow it."""
        if tpus and not (self.current and _full_id(self.current) in map(_full_id, tpus)):
            self.select(self._row_id(tpus[0]))

    def reverse(self) -> None:
        assert self.sorted_by
        self.sort(self.sorted_by)

    def sort_by_next(self) -> None:
        assert self.sorted_by
        self.sort(self.columns[(self.columns.index(self.sorted_by) + 1) % len(self.columns)])

    def filter(self, text: str) -> None:
        """A half-typed word may hide the cursor's row, so the cursor goes back once that row does."""
        self.query_text = text
        chosen = self._displaced_from or self.current
        self._rebuild()
        if chosen and _mark(chosen) in map(_mark, self.rows):
            self.select(self._row_id(chosen))
            return
        if self.current is None and self.rows:  # the user's own doing, unlike a refresh
            self.select(self._row_id(self.rows[0]))
        self._displaced_from = chosen

    def select(self, identity: Hashable) -> None:
        self.settle()
        super().select(identity)

    def settle(self) -> None:
        """The row that the cursor is on now is the user's choice."""
        self._displaced_from = None

    def update(self) -> None:
        state = self._state
        self.empty = self._why_empty()
        source = (state.snapshot.nodes, state.snapshot.queued, state.stand_ins, state.snapshot.live)
        if source != self._built_from:  # quick, since unchanged rows are the same objects
            self._built_from = source
            self._take(state.tpus())
        elif self._outdated():
            self._rebuild()
        else:
            self.redraw()
        count = f"{len(self.rows)} of {len(self.all)}" if self.query_text else str(len(self.all))
        hidden = len(self.marks) - len(self.targets) if self.marks else 0
        details = {
            f"/{self.query_text}": self.query_text,
            f"{len(self.marks) - hidden} marked": self.marks,
            f"{hidden} hidden or gone, and left out": hidden,
        }
        # The column is often too narrow for a whole error, so the cursor's row gets the border as well.
        doing = self._cut_activity(self.current) if self.current and self.spell_out else ""
        set_border(
            self, [(f"TPUs ({count})", "bold")], [text for text, shown in details.items() if shown], doing
        )

    def _cut_activity(self, tpu: Tpu) -> str:
        """Empty if its cell has room for it. A cell that stands in for the use column has more to hold."""
        text = activity(self._state, tpu).text
        needed = self.columns[-1].text(tpu) if self.dropped("USE") else text
        return text if cell_len(needed) > self.filling_width else ""

    def _outdated(self) -> bool:
        """Whether a sample or a babysitter may have changed which rows show, or their order."""
        by_samples = self.sorted_by is not None and self.sorted_by.title in BY_SAMPLES
        return (
            by_samples or depends_on_use(self.query_text)
        ) and self._built_with != self._state.use_revision

    def _row_id(self, tpu: Tpu) -> object:
        """The name alone where it can be, so that the cursor stays with a TPU through a recreate."""
        return _full_id(tpu) if self._shared and tpu.ref in self._shared else tpu.ref

    def _take(self, tpus: list[Tpu]) -> None:
        names = Counter((tpu.zone, tpu.name) for tpu in tpus)
        shared = {Ref(*name) for name, rows in names.items() if rows > 1}
        was, changed = self.current, shared ^ self._shared
        self.all, self._shared = tpus, shared
        self._rebuild()
        if was and was.ref in changed and _full_id(was) in map(_full_id, tpus):
            self.select(self._row_id(was))
            self.redraw()

    def _rebuild(self) -> None:
        self.empty = self._why_empty()
        self._built_with = self._state.use_revision
        fits = matcher(self.query_text, self._state.use_of)
        self.show(list(filter(fits, self.all)) if self.query_text else self.all)

    def _why_empty(self) -> list[Paragraph]:
        state = self._state
        if self.all and self.query_text:
            return [Span("No TPU fits this filter.", "plain bold"), with_keys("`esc` clears it.")]
        if problem := state.problem:
            trying = with_keys("Trying again by itself; `ctrl+r` tries now.")
            if not state.session.settings.project:
                trying = with_keys("`ctrl+o` chooses a project here.")
            return [Span(problem.message, "bad bold"), Span(""), Span(problem.hint), Span(""), trying]
        if not state.snapshot.live:
            return [Span("Asking Google for your TPUs…", "muted")]
        return [
            Span(f"No TPUs here in {state.session.settings.project}.", "plain bold"),
            Span(""),
            with_keys("Press `n` to create one, or `u` to restore one that you deleted."),
        ]


def _full_id(tpu: Tpu) -> tuple[object, ...]:
    return tpu.ref, tpu.kind, tpu.queued_resource


def _mark(tpu: Tpu) -> tuple[object, ...]:
    """With the id in it, a mark never passes to a newer TPU of the same name."""
    return tpu.kind, tpu.zone, tpu.name, tpu.id
