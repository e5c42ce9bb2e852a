"""The pane for the run's log."""

from tpu_tui.model import Phase, Tpu
from tpu_tui.ui.flows.action import Action
from tpu_tui.ui.flows.host import Host
from tpu_tui.ui.flows.lazy import worker_flows
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.workers import Feed
from tpu_tui.ui.widgets.log import LogPane

_PAN_COLUMNS = 16


def _no_log(host: Host) -> str:
    return "" if host.logs.buffer else "no log is open"


def _no_failure(host: Host) -> str:
    return "" if host.logs.buffer and host.logs.buffer.first_failure else "nothing has failed"


class LogsPane(Pane):
    id = "logs"
    title = "Logs"
    about_a_tpu = True
    widget: LogPane
    # fmt: off
    actions = (
        Action(title, ("slash",), "search", "Search", lambda host: host.open_search(),
               why_not=_no_log, footer=1),
        Action(title, ("w",), "workers", "Show only some workers",
               lambda host: worker_flows(host).choose_workers(), why_not=_no_log, footer=2),
        Action(title, ("f",), "fold", "Fold lines that many workers print",
               lambda host: host.logs.toggle_fold(), footer=3),
        Action(title, ("W",), "wrap", "Wrap long lines", lambda host: host.logs.toggle_wrap(), footer=4),
        Action(title, ("right",), "pan right", "Scroll right", lambda host: host.logs.pan(_PAN_COLUMNS)),
        Action(title, ("left",), "pan left", "Scroll left", lambda host: host.logs.pan(-_PAN_COLUMNS)),
        Action(title, ("e",), "failure", "Go to the first failure", lambda host: host.logs.show_failure(),
               why_not=_no_failure, footer=7),
        Action(title, ("ctrl+s",), "save", "Save the whole log", lambda host: worker_flows(host).save_log(),
               why_not=_no_log, footer=8),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = LogPane()

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        self.widget.empty = _why_empty(tpu, feed)
        self.widget.pinned = feed.progress if feed else []
        self.widget.attach(feed.log if feed else None, tpu.worker_count if tpu else 1)
        return self.widget.status

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def opened(self, host: Host) -> None:
        if tpu := host.viewed:
            host.worker_feeds.follow(tpu)

    @property
    def in_use(self) -> bool:
        return bool(self.widget.buffer and self.widget.buffer.changes)

    @property
    def search(self) -> str:
        return self.widget.search

    def find(self, text: str) -> None:
        self.widget.search = text
        self.widget.refilter()


def _why_empty(tpu: Tpu | None, feed: Feed | None) -> list[Span]:
    if tpu is None or tpu.phase is not Phase.READY:
        return not_ready(tpu)
    if feed and feed.follower:
        lines = [f"No output from {tpu.name} yet.", "p deploys code and starts a run."]
    else:
        lines = [f"l shows the run on {tpu.name}.", "p deploys code and starts a new one."]
    return [Span(line, "muted") for line in lines]
