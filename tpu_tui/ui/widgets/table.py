"""A table that draws only its visible lines, and whose cursor holds an identity, never a row number.

Textual's DataTable takes 100 ms for any update at 2,000 rows, and its cursor follows the row number.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from textual import events
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.text import one_line
from tpu_tui.ui.theme import Span, painted, style_of

T = TypeVar("T")
_GUTTER = 2
_GAP = 2
_MEASURED_ROWS = 100


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], Span | list[Span]]
    priority: int = 0  # the highest is dropped first when the terminal is narrow; 0 never is
    least: int = 0
    most: int = 40
    right: bool = False
    fills: bool = False  # takes whatever width is left
    key: Callable[[T], Any] | None = None

    def spans(self, row: T) -> list[Span]:
        cell = self.cell(row)
        return [cell] if isinstance(cell, Span) else cell

    def text(self, row: T) -> str:
        cell = self.cell(row)
        return cell.text if isinstance(cell, Span) else "".join(span.text for span in cell)


class Table(Widget, Generic[T], can_focus=True):
    ALLOW_SELECT = False

    class Moved(Message):
        pass

    class Opened(Message):
        pass

    def __init__(self, columns: Sequence[Column[T]], identity: Callable[[T], Hashable], id: str) -> None:
        super().__init__(id=id)
        self.columns = columns
        self.rows: list[T] = []
        self.sorted_by: Column[T] | None = None
        self.descending = False
        self.empty: list[Span] = []  # what to say when there are no rows
        self._identity = identity
        self._positions: dict[Hashable, int] = {}
        self._cursor: Hashable | None = None
        self._last_position = 0
        self._top = 0
        self._wanted: dict[str, int] = {}
        self._shown: list[tuple[Column[T], int]] = []
        self._lines: list[list[Segment]] = []

    @property
    def current(self) -> T | None:
        """None if the cursor's row has gone: a refresh never hands the cursor to a neighbour."""
        position = self._positions.get(self._cursor)
        return None if position is None else self.rows[position]

    def marked(self, row: T) -> bool:
        return False

    def dimmed(self, row: T) -> bool:
        return False

    def sort_key(self, row: T) -> Any:
        assert self.sorted_by
        return (self.sorted_by.key or self.sorted_by.text)(row)

    def show(self, rows: Sequence[T]) -> None:
        before = self._positions.get(self._cursor)
        self.rows = sorted(rows, key=self.sort_key, reverse=self.descending) if self.sorted_by else list(rows)
        self._positions = {self._identity(row): position for position, row in enumerate(self.rows)}
        if self._cursor is None and self.rows:
            self._cursor = self._identity(self.rows[0])
        if before is not None and (after := self._positions.get(self._cursor)) is not None:
            self._top += after - before  # the cursor's row keeps its place on screen
        self._wanted = {}
        self._measure(self.rows[:_MEASURED_ROWS])
        self.redraw()

    def sort(self, column: Column[T]) -> None:
        self.descending = column is self.sorted_by and not self.descending
        self.sorted_by = column
        self.show(self.rows)

    def move(self, lines: int) -> None:
        if self.rows:
            # From a row that has gone, one step down is the row that took its place.
            start = self._positions.get(self._cursor, self._last_position - (lines > 0))
            self.select(self._identity(self.rows[max(0, min(start + lines, len(self.rows) - 1))]))

    def select(self, identity: Hashable) -> None:
        self._cursor = identity
        self.redraw()
        self.post_message(self.Moved())

    def redraw(self) -> None:
        """Work out the visible lines again, and repaint if they differ."""
        room = max(1, self.size.height - 1)
        if (position := self._positions.get(self._cursor)) is not None:
            self._last_position = position
            self._top = min(max(self._top, position - room + 1), position)
        self._top = max(0, min(self._top, len(self.rows) - room))
        visible = self.rows[self._top : self._top + room]
        if visible:
            self._measure(visible)
            self._fit_columns()
            lines = [self._heading(), *(self._line(row) for row in visible)]
        else:
            lines = centred(self, self.empty)
        if lines != self._lines:
            changed = len(lines) != len(self._lines)
            dirty = [] if changed else [y for y, line in enumerate(lines) if line != self._lines[y]]
            self._lines = lines
            self.refresh(*(self.size.region.crop_size((self.size.width, 1)).translate((0, y)) for y in dirty))

    def render_line(self, y: int) -> Strip:
        base = self.rich_style
        line = self._lines[y] if y < len(self._lines) else []
        return Strip(line).apply_style(base).crop_extend(0, self.size.width, base)

    def on_resize(self) -> None:
        self.redraw()

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.redraw()

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is None or not self.rows:
            return
        if offset.y == 0 and self.sorted_by:
            edge = _GUTTER
            for column, width in self._shown:
                if offset.x < (edge := edge + width + _GAP):
                    self.sort(column)
                    return
        elif offset.y and (position := self._top + offset.y - 1) < len(self.rows):
            self.select(self._identity(self.rows[position]))
            if event.chain == 2:
                self.post_message(self.Opened())

    def on_mouse_scroll_down(self) -> None:
        self.move(1)

    def on_mouse_scroll_up(self) -> None:
        self.move(-1)

    def _measure(self, rows: list[T]) -> None:
        """Widths follow the first rows and those that were on screen, so a large fleet costs no more."""
        for column in self.columns:
            seen = () if column.fills else (cell_len(column.text(row)) for row in rows)
            title = len(column.title) + (column is self.sorted_by)
            widest = max(self._wanted.get(column.title, 0), column.least, title, *seen)
            self._wanted[column.title] = min(widest, max(column.most, column.least))

    def _fit_columns(self) -> None:
        def spare(columns: list[Column[T]]) -> int:
            return self.size.width - _GUTTER + _GAP - 1 - sum(self._wanted[c.title] + _GAP for c in columns)

        kept = list(self.columns)
        roomy = max(0, self.size.width - 80) // 12  # kept for the column that fills
        while spare(kept) < roomy and (last := max(kept, key=lambda column: column.priority)).priority:
            kept.remove(last)
        self._shown = [(c, max(1, self._wanted[c.title] + (spare(kept) if c.fills else 0))) for c in kept]

    def _heading(self) -> list[Segment]:
        arrow = "↓" if self.descending else "↑"
        cells = [
            [
                Span(column.title + arrow, "accent bold")
                if column is self.sorted_by
                else Span(column.title, "muted bold")
            ]
            for column, _ in self._shown
        ]
        return self._segments([Span(" " * _GUTTER)], cells, "")

    def _line(self, row: T) -> list[Segment]:
        here = self._identity(row) == self._cursor
        cells = [column.spans(row) for column, _ in self._shown]
        if self.dimmed(row):
            cells = [[span._replace(tone="muted") for span in cell] for cell in cells]
        gutter = [Span("▌" if here else " ", "accent"), Span("✓" if self.marked(row) else " ", "warn bold")]
        return self._segments(gutter, cells, ("cursor" if self.has_focus else "surface") if here else "")

    def _segments(self, spans: list[Span], cells: list[list[Span]], on: str) -> list[Segment]:
        for (column, width), cell in zip(self._shown, cells, strict=True):
            left = width
            fitted = []
            for span in cell:
                text = span.text if span.text.isprintable() else one_line(span.text)
                if (length := cell_len(text)) > left:
                    text, length = set_cell_size(text, left - 1) + "…" if left else "", left
                fitted.append(Span(text, span.tone))
                left -= length
            padding = Span(" " * left)
            spans += [padding, *fitted] if column.right else [*fitted, padding]
            spans.append(Span(" " * _GAP))
        dark = self.app.current_theme.dark
        spans.append(Span(" " * max(0, self.size.width - sum(cell_len(span.text) for span in spans))))
        return [Segment(span.text, style_of(dark, span.tone, on)) for span in spans if span.text]


def centred(widget: Widget, paragraphs: Sequence[Span]) -> list[list[Segment]]:
    """A message in the middle of a widget that has nothing else to show."""
    console, width = widget.app.console, max(10, widget.size.width - 4)
    texts = (painted(widget.app.current_theme.dark, span) for span in paragraphs)
    lines = [line for text in texts for line in text.wrap(console, min(width, 110))]
    above: list[list[Segment]] = [[]] * max(0, (widget.size.height - len(lines)) // 2)
    return above + [
        [Segment(" " * ((widget.size.width - line.cell_len) // 2)), *line.render(console)] for line in lines
    ]
