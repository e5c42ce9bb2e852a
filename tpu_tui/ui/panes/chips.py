"""The pane for chip use, and who holds the chips."""

from collections.abc import Sequence

from tpu_tui.model import Phase, Tpu
from tpu_tui.remote.telemetry.readings import diagnose
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Paragraph, Span, with_keys
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.workers import ChipRow, Feed
from tpu_tui.ui.widgets.panes import chips_table
from tpu_tui.ui.widgets.table import Table

_FLAGS = {"idle": "idle", "stalled": "▲ stalled: silent, and its chips are idle"}


class ChipsPane(Pane):
    id = "chips"
    title = "Chips"
    about_a_tpu = True
    widget: Table[ChipRow]

    def __init__(self) -> None:
        self.widget = chips_table()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.empty = _why_empty(tpu, feed)
        self.widget.show(feed.chip_rows if feed else [])
        sample = state.activity_of(tpu) if tpu else None
        flag = diagnose(feed.chips, sample.status if sample else None) if feed else None
        return [_FLAGS[flag]] if flag else []

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def opened(self, host: ActionScreen) -> None:
        if tpu := host.viewed:
            host.worker_feeds.open(tpu)


def _why_empty(tpu: Tpu | None, feed: Feed | None) -> Sequence[Paragraph]:
    if tpu is None or tpu.phase is not Phase.READY or tpu.managed_by:
        return not_ready(tpu)
    if feed and feed.chips_error:
        return [Span(feed.chips_error, "bad")]
    if feed and feed.opened:
        return [Span(f"Asking the workers of {tpu.name}…", "muted")]
    return [with_keys(f"`2` shows the chips of {tpu.name}.")]
