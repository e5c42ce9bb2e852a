"""Labelled lines and sections, and the widget that draws as many of them as fit."""

import textwrap
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.text import one_line
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.spans import Paragraph, Span, fitted
from tpu_tui.ui.theme import centred, changed_lines, padded, style_of
from tpu_tui.ui.widgets.looks import joined

Line = list[Span]
Draw = Callable[[int, int], list[Line]]  # given a width and a height
LABEL = 9
RULE = Span(" │ ", "border")
TWO_COLUMNS = 110
_MARGIN = 2


def labelled(label: str, spans: Sequence[Span]) -> Line:
    return [Span(label.ljust(LABEL), "muted"), *spans]


def wrapped(label: str, parts: Sequence[Span], width: int, most: int | None = 4) -> list[Line]:
    """On one line if they fit, else with as many parts to a line as do, and long ones broken."""
    room = max(10, width - LABEL)
    rows: list[list[Span]] = []
    for part in parts:
        for text in textwrap.wrap(one_line(part.text), room, max_lines=most, placeholder="…"):
            if not rows or sum(len(span.text) + 3 for span in rows[-1]) + len(text) > room:
                rows.append([])
            rows[-1].append(Span(text, part.tone))
    return [labelled("" if number else label, joined(row)) for number, row in enumerate(rows)]


def heading(title: str, width: int) -> Line:
    return [Span(title, "muted bold"), Span(" " + "─" * (width - len(title) - 1), "field")]


def section(title: str, lines: list[Line], width: int) -> list[Line]:
    return [[], heading(title, width), *lines] if lines else []


def side_by_side(left: list[Line], left_width: int, right: list[Line], height: int) -> list[Line]:
    rows = zip_longest(left, right, [Line()] * height, fillvalue=Line())
    return [[*fitted(one, left_width), RULE, *other] for one, other, _ in rows][:height]


class LinesView(Guarded, Widget):
    ALLOW_SELECT = False

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self._draw: Draw | None = None
        self._empty: Sequence[Paragraph] = []
        self._drawn_size = Size()
        self._lines: list[Strip] = []

    def show(self, draw: Draw | None, empty: Sequence[Paragraph] = ()) -> None:
        """With nothing to draw, it says `empty`."""
        self._draw, self._empty = draw, empty
        self._redraw()

    def render_line(self, y: int) -> Strip:
        if self._drawn_size != self.size:  # a frame comes before the resize event does
            self._redraw()
        return padded(self, self._lines[y] if y < len(self._lines) else Strip([]))

    def _redraw(self) -> None:
        self._drawn_size = width, height = self.size
        room, dark = width - _MARGIN - 1, self.app.current_theme.dark
        if self._draw is None:
            lines = centred(self, self._empty)
        elif room > 0:
            lines = [_strip(tuple(line), room, dark) for line in self._draw(room, height)]
        else:
            lines = []
        if changed := changed_lines(self._lines, lines):
            self._lines = lines
            self.refresh(*(Region(0, y, width, 1) for y in changed))


@lru_cache(256)
def _strip(line: tuple[Span, ...], width: int, dark: bool) -> Strip:
    spans = [Span(" " * _MARGIN), *fitted(line, width)]
    return Strip([Segment(span.text, style_of(dark, span.tone)) for span in spans if span.text])
