"""The tabbed panes under the table."""

from typing import TYPE_CHECKING, Any

from textual.app import ComposeResult
from textual.containers import Vertical

from tpu_tui.model import Tpu
from tpu_tui.ops.records.journal import UNFINISHED
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.bars import set_border
from tpu_tui.ui.widgets.log import LogPane
from tpu_tui.ui.widgets.panes import chips_table, jobs_table, reservations_table
from tpu_tui.ui.widgets.table import Table

if TYPE_CHECKING:
    from tpu_tui.ui.state.workers import Feed


class Dock(Vertical):
    def __init__(self) -> None:
        super().__init__(id="dock")
        self.logs, self.chips = LogPane(), chips_table()
        self.jobs, self.reservations = jobs_table(), reservations_table()
        self._panes: list[LogPane | Table[Any]] = [self.logs, self.chips, self.jobs, self.reservations]
        self.shown = self._panes[0]
        self.show("logs")

    def compose(self) -> ComposeResult:
        yield from self._panes

    def show(self, name: str) -> None:
        for pane in self._panes:
            pane.display = pane.id == name
            self.shown = pane if pane.display else self.shown

    def update(self, board: FleetState, tpu: Tpu | None, feed: "Feed | None") -> None:
        about = [tpu.name] if tpu and self.shown in (self.logs, self.chips) else []
        self.logs.empty = _no_log(tpu, feed)
        self.logs.pinned = feed.progress if feed else []
        self.logs.attach(feed.log if feed else None, tpu.worker_count if tpu else 1)
        if self.shown is self.logs:
            about += self.logs.status
        elif self.shown is self.chips:
            self.chips.empty = _no_chips(tpu, feed)
            self.chips.show(feed.chip_rows if feed else [])
            about += [feed.flag.text] if feed and feed.flag else []
        elif self.shown is self.jobs:
            self.jobs.show(board.jobs)
        else:
            self.reservations.show(board.reservations)
        counts = {
            "jobs": sum(job.status in UNFINISHED for job in board.jobs),
            "reservations": len(board.reservations),
        }
        tabs = []
        for number, pane in enumerate(self._panes, 1):
            name = pane.id or ""
            label = f"{number} {name.capitalize()}" + (f" ({counts[name]})" if counts.get(name) else "")
            tabs.append((f" {label} ", "bold reverse" if pane is self.shown else "$text-muted"))
        set_border(self, tabs, about)
        if self.shown is not self.logs or (feed and feed.log.changes):
            self.add_class("used")  # on a short terminal it takes no room until then


def _no_log(tpu: Tpu | None, feed: "Feed | None") -> list[Span]:
    if tpu is None or tpu.state != "READY":
        return _not_ready(tpu)
    if feed and feed.follower:
        return [
            Span(f"No output from {tpu.name} yet.", "muted"),
            Span("p deploys code and starts a run.", "muted"),
        ]
    return [
        Span(f"l shows the run on {tpu.name}.", "muted"),
        Span("p deploys code and starts a new one.", "muted"),
    ]


def _no_chips(tpu: Tpu | None, feed: "Feed | None") -> list[Span]:
    if tpu is None or tpu.state != "READY":
        return _not_ready(tpu)
    if feed and feed.chips_error:
        return [Span(feed.chips_error, "bad")]
    return [
        Span(
            f"Asking the workers of {tpu.name}…"
            if feed and feed.opened
            else f"2 shows the chips of {tpu.name}.",
            "muted",
        )
    ]


def _not_ready(tpu: Tpu | None) -> list[Span]:
    return [
        Span(
            f"{tpu.name} is {tpu.state}, so it has no workers to ask." if tpu else "No TPU is selected.",
            "muted",
        )
    ]
