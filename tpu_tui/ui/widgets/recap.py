"""The lines that sum up what happened while the app was shut."""

import re
from collections.abc import Sequence

from rich.cells import cell_len
from rich.segment import Segment
from textual.strip import Strip

from tpu_tui.text import printable
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.past import Summary
from tpu_tui.ui.theme import padded, style_of
from tpu_tui.ui.widgets.bars import Bar, Item
from tpu_tui.ui.widgets.looks import joined

_USUAL_LINES = 2
_UNBROKEN = re.compile(r"^ · $| *[✓✗■] \d+ \S+|[^:;]{1,24}: \d+ TPUs?;?| \(\d+ times\);?|\s*\S{1,40}|\s+")
_KEYS = (
    Item((Span("R", "accent bold"), Span(" runs")), "runs"),
    Item((Span("h", "accent bold"), Span(" history")), "History"),
)


class RecapBar(Bar):
    """It is never cut off: it takes a shorter wording, and then more lines. The last is a plain bar."""

    def __init__(self) -> None:
        super().__init__("summary")
        self.lines: list[list[Span]] = []
        self._made_from: object = None

    def show(self, summary: Summary | None) -> None:
        width = self.app.size.width - 2
        if (summary, width) == self._made_from:
            return
        self._made_from, self.lines = (summary, width), []
        for wording in summary.wordings if summary else ():
            assert summary
            self.lines = _wrapped(joined([Span(f"Since {summary.since}", "muted"), *wording]), width)
            if len(self.lines) <= _USUAL_LINES:
                break
        self.display, self.styles.height = bool(self.lines), len(self.lines)
        self.set([Item(tuple(line)) for line in self.lines[-1:]], _KEYS)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if y >= len(self.lines) - 1:
            return super().render_line(y)
        dark = self.app.current_theme.dark
        return padded(self, Strip([Segment(text, style_of(dark, tone)) for text, tone in self.lines[y]]))


def _wrapped(spans: Sequence[Span], width: int) -> list[list[Span]]:
    """Between words, and with room for the keys at the end."""
    lines: list[list[Span]] = [[]]
    used = 0
    for text, tone in spans:
        for word in _UNBROKEN.findall(printable(text)):
            if used + cell_len(word) > width:
                lines[-1] = lines[-1][:-1] if lines[-1] and lines[-1][-1].text == " · " else lines[-1]
                lines.append([])
                used = 0
            word = word if used else word.lstrip(" ·")
            lines[-1].append(Span(word, tone))
            used += cell_len(word)
    return lines if used + sum(key.width + 2 for key in _KEYS) <= width else [*lines, [Span("")]]
