"""The pane that previews the cursor's TPU. The table keeps the keys while it shows."""

from functools import lru_cache

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.model import Tpu
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Span, fitted
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.workers import Feed
from tpu_tui.ui.theme import style_of
from tpu_tui.ui.widgets.overview import Overview
from tpu_tui.ui.widgets.strips import centred, changed_lines, padded

_MARGIN = 2


class OverviewView(Guarded, Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__(id="overview")
        self._shown: tuple[FleetState, Tpu] | None = None
        self._drawn_size = Size()
        self._lines: list[Strip] = []

    def show(self, state: FleetState, tpu: Tpu | None) -> None:
        self._shown = (state, tpu) if tpu else None
        self._redraw()

    def render_line(self, y: int) -> Strip:
        if self._drawn_size != self.size:  # a frame comes before the resize event does
            self._redraw()
        return padded(self, self._lines[y] if y < len(self._lines) else Strip([]))

    def _redraw(self) -> None:
        self._drawn_size = width, height = self.size
        room, dark = width - _MARGIN - 1, self.app.current_theme.dark
        if self._shown is None:
            lines = centred(self, not_ready(None))
        elif room > 0:
            lines = [_strip(tuple(line), room, dark) for line in Overview(*self._shown).lines(room, height)]
        else:
            lines = []
        if changed := changed_lines(self._lines, lines):
            self._lines = lines
            self.refresh(*(Region(0, y, width, 1) for y in changed))


class OverviewPane(Pane):
    id = "overview"
    title = "Overview"
    about_a_tpu = True
    widget: OverviewView

    def __init__(self) -> None:
        self.widget = OverviewView()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.show(state, tpu)
        return []

    def move(self, lines: int) -> None:
        """It always fits."""


@lru_cache(256)
def _strip(line: tuple[Span, ...], width: int, dark: bool) -> Strip:
    spans = [Span(" " * _MARGIN), *fitted(line, width)]
    return Strip([Segment(span.text, style_of(dark, span.tone)) for span in spans if span.text])
