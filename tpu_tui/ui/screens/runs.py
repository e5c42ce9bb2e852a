"""The sheets of the runs view: all that is known of one run, and curves at full size."""

import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from tpu_tui.ops.ledger.rows import RunRow
from tpu_tui.text import natural_key, one_line, plural
from tpu_tui.ui.background import Wakeup, in_thread, repeat
from tpu_tui.ui.screens.dialogs import FRAME_EDGES, FRAME_WIDTH, Dialog, page
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.runs import Detail, RunsState
from tpu_tui.ui.widgets.lines import Line, LinesView, labelled, section, wrapped
from tpu_tui.ui.widgets.run_view import Comparison, RunView
from tpu_tui.ui.widgets.runs import value_span

_REFRESH_SECONDS = 2
_MOST_FILES = 30


class _RunsSheet(Dialog[None]):
    """It follows its runs as they go on."""

    def __init__(self, heading: str, state: RunsState, runs: Sequence[RunRow]) -> None:
        super().__init__(heading)
        self._state, self._runs = state, runs
        self._details: Mapping[str, Detail] = state.details
        self._due = Wakeup()

    def _read(self) -> None:
        """It blocks."""
        raise NotImplementedError

    def _draw(self) -> None:
        raise NotImplementedError

    def on_mount(self) -> None:
        self._draw()
        self.run_worker(repeat(self._refresh, self._due, lambda: _REFRESH_SECONDS, self.report))

    async def _refresh(self) -> None:
        latest = {row.id: row for row in self._state.all_rows}
        self._runs = [latest.get(row.id, row) for row in self._runs]
        await in_thread(self._read)
        self._draw()


class RunSheet(_RunsSheet):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,d", "back")]
    keys = "↑↓ scroll · esc back"

    def __init__(self, state: RunsState, row: RunRow) -> None:
        super().__init__(f"{row.name} · run {row.id}", state, [row])
        self._files: list[str] = []
        if row.results:
            self.keys = f"c copy the results' folder · {self.keys}"

    def body(self) -> ComposeResult:
        yield page(Static())

    def on_resize(self) -> None:
        self._draw()

    def action_copy(self) -> None:
        if results := self._runs[0].results:
            self.copy(results)

    def _read(self) -> None:
        self._details = self._state.details_of([self._runs[0].id], self._details)
        self._files = _files_in(self._runs[0].results) if self._runs[0].results else []

    def _draw(self) -> None:
        row, width = self._runs[0], min(self.app.size.width, FRAME_WIDTH) - FRAME_EDGES
        view = RunView(row, self._details.get(row.id))
        values = [Span(f"{name} {value_span(value).text}") for name, value in row.metrics.items()]
        lines: list[Line] = view.facts(width)
        lines += [] if row.elsewhere else [labelled("Owner", [Span(row.owner)])]
        lines += wrapped("Latest", values, width, None)
        lines += section("Attempts", view.attempts(), width)
        lines += section("Results", [[Span(one_line(name))] for name in self._files], width)
        text = self.paint(*(span for line in lines for span in (*line, Span("\n"))))
        text.rstrip()
        if (widget := self.query_one(Static)).content != text:  # or a selection would be lost
            widget.update(text)


def _files_in(folder: str) -> list[str]:
    found: list[str] = []
    for parent, folders, files in os.walk(folder):
        folders.sort(key=natural_key)
        names = sorted(set(files) - {".gitignore"}, key=natural_key)
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in names]
        if len(found) > _MOST_FILES:
            return [*found[:_MOST_FILES], "…"]
    return found or ["There is nothing in that folder now."]


class CurveSheet(_RunsSheet):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("m", "next_name"),
        Binding("a", "scale"),
        Binding("enter,v", "back"),
    ]
    keys = "m next value · a all values, or close up · esc back"

    def __init__(self, state: RunsState, runs: Sequence[RunRow]) -> None:
        names = {row.sweep or row.name for row in runs}
        what = (
            runs[0].name if len(runs) == 1 else names.pop() if len(names) == 1 else plural(len(runs), "run")
        )
        super().__init__(f"Curves · {what}", state, runs)
        self._plotted, self._close = "", len(runs) > 1

    def body(self) -> ComposeResult:
        yield LinesView("curves")

    def action_next_name(self) -> None:
        shown = self._comparison()
        if shown.names:
            self._plotted = shown.names[(shown.names.index(shown.name) + 1) % len(shown.names)]
            self._due.ring()

    def action_scale(self) -> None:
        self._close = not self._close
        self._draw()

    def _comparison(self) -> Comparison:
        return Comparison(self._runs, self._details, self._plotted, close=self._close)

    def _read(self) -> None:
        self._details = self._state.details_of([row.id for row in self._comparison().runs], self._details)

    def _draw(self) -> None:
        self.query_one(LinesView).show(self._comparison().above_and_below)
