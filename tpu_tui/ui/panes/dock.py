"""The tabbed panes under the table."""

from typing import TYPE_CHECKING, TypeVar

from textual.app import ComposeResult
from textual.containers import Vertical

from tpu_tui.model import Tpu
from tpu_tui.ui.panes.history import HistoryPane
from tpu_tui.ui.panes.logs import LogsPane
from tpu_tui.ui.panes.overview import OverviewPane
from tpu_tui.ui.panes.pane import Pane
from tpu_tui.ui.panes.tables import ChipsPane, JobsPane, ReservationsPane
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.bars import set_border

if TYPE_CHECKING:
    from tpu_tui.ui.widgets.runs import RunTable

T = TypeVar("T")
# Each gets its tab, its number key, and its actions' place in the footer, help and palette from this.
DOCK_PANES: tuple[type[Pane], ...] = (LogsPane, ChipsPane, JobsPane, ReservationsPane, HistoryPane)
_TABS: tuple[type[Pane], ...] = (OverviewPane, *DOCK_PANES)  # the overview never takes the keys
_DETAILS_BESIDE_TABS = 110  # columns


class Dock(Vertical):
    def __init__(self) -> None:
        super().__init__(id="dock")
        self._panes = {kind.id: kind() for kind in _TABS}
        self.logs = self.pane_of(LogsPane).widget
        self.chips = self.pane_of(ChipsPane).widget
        self.jobs = self.pane_of(JobsPane).widget
        self.reservations = self.pane_of(ReservationsPane).widget
        self.show(OverviewPane.id)

    def compose(self) -> ComposeResult:
        for pane in self._panes.values():
            yield pane.widget

    def pane_of(self, kind: type[T]) -> T:
        return next(pane for pane in self._panes.values() if isinstance(pane, kind))

    def show(self, name: str) -> None:
        self.pane = self._panes[name]
        self.shown = self.pane.widget
        for pane in self._panes.values():
            pane.widget.display = pane is self.pane

    @property
    def previewing(self) -> bool:
        return isinstance(self.pane, OverviewPane)

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None, runs: "RunTable | None") -> None:
        self.pane.runs = runs
        details = self.pane.update(state, tpu, feed)
        name = (runs.current and runs.current.of.name) if runs else (tpu and tpu.name)
        if name and self.pane.about_a_tpu and not (runs and self.previewing and runs.compares_marks):
            details = [name, *details]
        tabs = []
        for number, pane in enumerate(self._panes.values()):
            count = pane.count(state)
            label = f" {number} {pane.title} ({count}) " if count else f" {number} {pane.title} "
            tabs.append((label, "bold reverse" if pane is self.pane else "$text-muted"))
        if self.app.size.width >= _DETAILS_BESIDE_TABS:
            set_border(self, tabs, details)
        else:
            set_border(self, tabs, [], " · ".join(details))
