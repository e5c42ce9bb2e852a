"""A table that draws only its visible lines, and whose cursor holds an identity, never a row number.

Textual's DataTable takes 100 ms for any update at 2,000 rows, and its cursor follows the row number.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.spans import Paragraph, Span, fitted
from tpu_tui.ui.theme import centred, changed_lines, padded, style_of

T = TypeVar("T")
Cell = tuple[Span, ...]
_GUTTER = 2
_GAP = 2
_MEASURED_ROWS = 60
_FIRST_PART = 26  # of the filling column, which keeps this much of a table 80 wide and more of a wider one
MINOR = 7  # the priority from which a column is worth less than any of the filling column's text


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], Span | list[Span]]
    priority: int = 0  # the highest is dropped first when the terminal is narrow; 0 never is
    least: int = 0
    most: int = 40
    right: bool = False
    fills: bool = False  # takes whatever width is left
    key: Callable[[T], Any] | None = None  # a row for which it gives None comes last either way
    shrinks: bool = False  # it gives way to its first character, and is left out while it is empty

    def spans(self, row: T) -> Cell:
        cell = self.cell(row)
        return (cell,) if isinstance(cell, Span) else tuple(cell)

    def text(self, row: T) -> str:
        return "".join([span.text for span in self.spans(row)])


class Slot(NamedTuple):
    """A column's place on screen."""

    column: int
    width: int
    right: bool


class Table(Guarded, Widget, Generic[T], can_focus=True):
    ALLOW_SELECT = False

    class Moved(Message):
        """By the mouse."""

    class Opened(Message):
        pass

    def __init__(self, columns: Sequence[Column[T]], identity: Callable[[T], Hashable], id: str) -> None:
        super().__init__(id=id)
        self.columns = columns
        self.rows: list[T] = []
        self.sorted_by: Column[T] | None = None
        self.descending = False
        self.empty: Sequence[Paragraph] = []  # what to say when there are no rows
        self._identity = identity
        self._positions: dict[Hashable, int] = {}
        self._cursor: Hashable | None = None
        self._last_position = 0
        self._top = 0
        self._drawn_size = Size()
        self._wanted: dict[int, int] = {}
        self._slots: tuple[Slot, ...] = ()
        self._dropped: set[str] = set()
        self._lines: list[Strip] = []

    @property
    def current(self) -> T | None:
        """None if the cursor's row has gone: a refresh never hands the cursor to a neighbour."""
        position = self._positions.get(self._cursor)
        return None if position is None else self.rows[position]

    @property
    def visible_rows(self) -> list[T]:
        return self.rows[self._top : self._top + max(1, self.size.height - 1)]

    @property
    def filling_width(self) -> int:
        return next((slot.width for slot in self._slots if self.columns[slot.column].fills), 0)

    def dropped(self, title: str) -> bool:
        return title in self._dropped

    def marked(self, row: T) -> bool:
        return False

    def dimmed(self, row: T) -> bool:
        return False

    def widest(self, column: Column[T]) -> int:
        return column.most

    def stays(self, column: Column[T]) -> bool:
        """However narrow the table is."""
        return column is self.sorted_by

    def sort_key(self, row: T) -> Any:
        assert self.sorted_by
        return (self.sorted_by.key or self.sorted_by.text)(row)

    def show(self, rows: Sequence[T]) -> None:
        before = self._positions.get(self._cursor)
        self.rows = self.ordered(rows) if self.sorted_by else list(rows)
        self._positions = {self._identity(row): position for position, row in enumerate(self.rows)}
        if self._cursor is None and self.rows:
            self._cursor = self._identity(self.rows[0])
        if before is not None and (after := self._positions.get(self._cursor)) is not None:
            self._top += after - before  # the cursor's row keeps its place on screen
        self._wanted = {}
        self._measure([self.cells(row) for row in self.rows[:_MEASURED_ROWS]])
        self.redraw()

    def sort(self, column: Column[T]) -> None:
        self.descending = column is self.sorted_by and not self.descending
        self.sorted_by = column
        self.show(self.rows)

    def move(self, lines: int) -> None:
        if self.rows:
            # From a row that has gone, one step down is the row that took its place.
            vacated = self._last_position - 1 if lines > 0 else self._last_position
            start = self._positions.get(self._cursor, vacated)
            self.select(self._identity(self.rows[max(0, min(start + lines, len(self.rows) - 1))]))

    def select(self, identity: Hashable) -> None:
        """The screen's next update draws it. Drawing here too would slow every key."""
        self._cursor = identity

    def redraw(self) -> None:
        """Work out the visible lines again, and repaint if they differ."""
        self._drawn_size = self.size
        room = max(1, self.size.height - 1)
        if (position := self._positions.get(self._cursor)) is not None:
            self._last_position = position
            self._top = min(max(self._top, position - room + 1), position)
        self._top = max(0, min(self._top, len(self.rows) - room))
        if visible := self.visible_rows:
            cells, dropped = [self.cells(row) for row in visible], self._dropped
            self._measure(cells)
            self._fit_columns()
            if dropped != self._dropped:  # a cell may speak for a column that has given way
                cells = [self.cells(row) for row in visible]
            draw = partial(self._line, self.app.current_theme.dark)
            lines = [self._heading(), *map(draw, visible, cells, self._scroll_marks(room))]
        else:
            lines = centred(self, self.empty)
        if dirty := changed_lines(self._lines, lines):
            self._lines = lines
            self.refresh(*(Region(0, y, self.size.width, 1) for y in dirty))

    def render_line(self, y: int) -> Strip:
        if self._drawn_size != self.size:  # a frame comes before the resize event does
            self.redraw()
        return padded(self, self._lines[y] if y < len(self._lines) else Strip([]))

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None or not self.rows:
            return
        if offset.y == 0 and self.sorted_by:
            edge = _GUTTER
            for slot in self._slots:
                edge += slot.width + _GAP
                if offset.x < edge:
                    self.sort(self.columns[slot.column])
                    return
        elif offset.y and (position := self._top + offset.y - 1) < len(self.rows):
            self.select(self._identity(self.rows[position]))
            self.post_message(self.Moved())
            if event.chain == 2:
                self.post_message(self.Opened())

    def on_mouse_scroll_down(self) -> None:
        self.move(1)
        self.post_message(self.Moved())

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)
        self.post_message(self.Moved())

    def ordered(self, rows: Sequence[T]) -> list[T]:
        keyed = [(self.sort_key(row), row) for row in rows]
        known = sorted(
            (pair for pair in keyed if pair[0] is not None), key=itemgetter(0), reverse=self.descending
        )
        return [row for _, row in known] + [row for key, row in keyed if key is None]

    def cells(self, row: T) -> tuple[Cell, ...]:
        return tuple([column.spans(row) for column in self.columns])

    def _measure(self, rows: list[tuple[Cell, ...]]) -> None:
        """Widths follow the first rows and those that were on screen, so a large fleet costs no more."""
        for number, column in enumerate(self.columns):
            widest = max([self._wanted.get(number, 0), *map(_width, {cells[number] for cells in rows})])
            if widest or not column.shrinks or column is self.sorted_by:
                widest = max(widest, column.least, len(column.title) + (column is self.sorted_by))
            self._wanted[number] = min(widest, max(self.widest(column), column.least))

    def _fit_columns(self) -> None:
        """Minor columns give way to all of the filling column's text, and the others to its first part."""

        def spare() -> int:
            return self.size.width - _GUTTER + _GAP - 1 - sum(width + _GAP for width in widths.values())

        columns = self.columns
        widths = {number: width for number, width in self._wanted.items() if width}
        filling = next((number for number in widths if columns[number].fills), None)
        whole = first_part = 0
        if filling is not None:
            whole, widths[filling] = widths[filling], 0
            first_part = min(whole, max(columns[filling].least, _FIRST_PART + (self.size.width - 80) // 8))
        dropped = set()
        for number in sorted(widths, key=lambda number: -columns[number].priority):
            column = columns[number]
            needed = whole if column.priority >= MINOR else first_part
            if not column.priority or spare() >= needed:
                break
            if self.stays(column):
                continue
            dropped.add(column.title)
            if column.shrinks:
                widths[number] = 1
            else:
                del widths[number]
        if filling is not None:
            widths[filling] = max(1, spare())
        self._dropped = dropped
        self._slots = tuple(Slot(number, width, columns[number].right) for number, width in widths.items())

    def _scroll_marks(self, room: int) -> list[str]:
        """For each visible line: the thumb's tone, the track's, or nothing if all rows are in view."""
        hidden = len(self.rows) - room
        if hidden <= 0:
            return [""] * room
        length = max(1, room * room // len(self.rows))
        start = round(self._top / hidden * (room - length))
        return ["muted" if start <= y < start + length else "field" for y in range(room)]

    def _heading(self) -> Strip:
        arrow = "↓" if self.descending else "↑"
        cells = tuple(
            (
                Span(column.title + arrow, "accent bold")
                if column is self.sorted_by
                else Span("" if self.dropped(column.title) else column.title, "muted bold"),
            )
            for column in self.columns
        )
        return _draw((Span(" " * _GUTTER),), cells, self._slots, self.app.current_theme.dark, "")

    def _line(self, dark: bool, row: T, cells: tuple[Cell, ...], scroll: str) -> Strip:
        here = self._identity(row) == self._cursor
        if self.dimmed(row):
            cells = tuple(tuple(Span(span.text, "muted") for span in cell) for cell in cells)
        gutter = (Span("▌" if here else " ", "accent"), Span("✓" if self.marked(row) else " ", "warn bold"))
        on = ("cursor" if self.has_focus else "surface") if here else ""
        return _draw(gutter, cells, self._slots, dark, on, scroll)


class MainTable(Table[T]):
    """A table at the top of the screen, with its filter and marks."""

    def __init__(self, columns: Sequence[Column[T]], identity: Callable[[T], Hashable], id: str) -> None:
        super().__init__(columns, identity, id)
        self.query_text = ""
        self.marks: set[Hashable] = set()
        self._displaced_from: T | None = None  # by a filter that is being typed
        self._marked: tuple[list[T], int, list[T]] | None = None  # rows, count of marks, those marked

    def marks_of(self, row: T) -> set[Hashable]:
        """What marking this row marks."""
        raise NotImplementedError

    def update(self) -> None:
        """Follow the state."""
        raise NotImplementedError

    def rebuild(self) -> None:
        """Show the rows that the filter lets through."""
        raise NotImplementedError

    @property
    def markable(self) -> Iterable[T]:
        return self.rows

    @property
    def marked_rows(self) -> list[T]:
        """Those that the filter shows. Every hint in the footer asks, at every key."""
        if not self.marks:
            return []
        if not (self._marked and self._marked[0] is self.rows and self._marked[1] == len(self.marks)):
            self._marked = (self.rows, len(self.marks), list(filter(self.marked, self.markable)))
        return self._marked[2]

    @property
    def details(self) -> list[str]:
        """For the border."""
        hidden = len(self.marks) - len(self.marked_rows)
        details = {
            f"/{self.query_text}": self.query_text,
            f"{len(self.marks) - hidden} marked": self.marks,
            f"{hidden} hidden or gone, and left out": hidden,
        }
        return [text for text, shown in details.items() if shown]

    def count_of(self, shown: int, every: int) -> str:
        return f"{shown} of {every}" if self.query_text else str(every)

    def marked(self, row: T) -> bool:
        return bool(self.marks and (own := self.marks_of(row)) and own <= self.marks)

    def toggle_mark(self) -> None:
        if (row := self.current) is not None and (own := self.marks_of(row)):
            self._toggle(own)
            self.move(1)

    def toggle_all_marks(self) -> None:
        """Marks the rows that the filter shows or, if they are all marked, unmarks them."""
        self._toggle({mark for row in self.markable for mark in self.marks_of(row)})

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
        self.rebuild()
        if chosen is not None and self._identity(chosen) in self._positions:
            self.select(self._identity(chosen))
            return
        if self.current is None and self.rows:  # the user's own doing, unlike a refresh
            self.select(self._identity(self.rows[0]))
        self._displaced_from = chosen

    def select(self, identity: Hashable) -> None:
        self.settle()
        super().select(identity)

    def settle(self) -> None:
        """The row that the cursor is on now is the user's choice."""
        self._displaced_from = None

    def _toggle(self, marks: set[Hashable]) -> None:
        self.marks = self.marks - marks if marks <= self.marks else self.marks | marks
        self._marked = None


def fold_mark(*, inner: bool, unfolded: bool | None) -> Span:
    """What leads a row's name. `unfolded` is None for a row with nothing under it."""
    return Span("    " if inner else "  " if unfolded is None else "▾ " if unfolded else "▸ ", "accent")


def _width(cell: Cell) -> int:
    return sum([cell_len(span.text) for span in cell])


@lru_cache(512)
def _draw(
    gutter: Cell, cells: tuple[Cell, ...], slots: tuple[Slot, ...], dark: bool, on: str, scroll: str = ""
) -> Strip:
    spans = list(gutter)
    for slot in slots:
        cell = cells[slot.column]
        if slot.width == 1:  # no room for an ellipsis
            cell = tuple(Span(span.text[:1], span.tone) for span in cell[:1])
        spans += [*fitted(cell, slot.width, right=slot.right), Span(" " * _GAP)]
    spans[-1] = Span("┃", scroll) if scroll else Span(" ")
    segments = (Segment(span.text, style_of(dark, span.tone, on)) for span in spans if span.text)
    return Strip(Segment.simplify(segments))
