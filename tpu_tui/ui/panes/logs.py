"""The pane for the run's log."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from tpu_tui.model import Phase, Tpu
from tpu_tui.ui.flows.action import Action, ActionScreen, no_attempt
from tpu_tui.ui.flows.lazy import run_flows, worker_flows
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Paragraph, Span, with_keys
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.log import LogPane

if TYPE_CHECKING:
    from tpu_tui.ui.flows.logs import LogFlows
    from tpu_tui.ui.widgets.runs import RunTable

_PAN_COLUMNS = 16


def _flows(host: ActionScreen) -> "LogFlows":
    """They load the dialogs, which the first frame does not need."""
    from tpu_tui.ui.flows.logs import LogFlows

    return LogFlows(host, host.viewed)


def _no_tpu(host: ActionScreen) -> str:
    """One that a job is bringing back will do, since it may have copies."""
    return "" if host.viewed else "no TPU is selected"


def _nothing_older(host: ActionScreen) -> str:
    return _no_log(host) or ("" if host.logs.buffer and host.logs.buffer.has_older else "it is all loaded")


def _no_log(host: ActionScreen) -> str:
    return "" if host.logs.buffer else "no log is open"


def _no_failure(host: ActionScreen) -> str:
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
        Action(title, ("ctrl+s",), "save", "Save the whole log", lambda host: _flows(host).save(),
               why_not=_no_log, footer=8),
        Action(title, ("m",), "load more", "Load older lines; so does scrolling",
               lambda host: _flows(host).load_older(), why_not=_nothing_older, footer=9),
        Action(title, ("t",), "times", "Show when each line was written",
               lambda host: host.logs.toggle_times(), footer=10),
        Action(title, ("v",), "previous run", "The run before the latest, and back",
               lambda host: _flows(host).toggle_previous(), why_not=_no_tpu, footer=11),
        Action(title, ("c",), "copies", "Copied logs, also of deleted TPUs",
               lambda host: _flows(host).choose_copy(), footer=12),
        Action(title, ("a",), "attempt", "Another attempt of the run",
               lambda host: run_flows(host).choose_attempt(), why_not=no_attempt, footer=5),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = LogPane()
        self._host: ActionScreen | None = None  # once the user has come to the pane
        self._viewed: object = None
        self._copy_sought = False

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        run = self.runs.run if self.runs else None
        viewed = (tpu.ref if tpu else None, run and (run.id, run.attempts, run.state))
        if viewed != self._viewed:
            self._viewed, self._copy_sought, self.widget.past = viewed, False, None
            self.widget.only, self.widget.search = None, ""
            if run and tpu and self._host:
                self._host.worker_feeds.follow(tpu)
        if run and not tpu:
            if self._host and not self._copy_sought:
                self._copy_sought = True
                self._host.spawn(_flows(self._host).show_attempt(run))
        elif tpu and tpu.phase is not Phase.READY:
            if self._host and not self._copy_sought and not (feed and feed.log.run_start is not None):
                self._copy_sought = True
                self._host.spawn(_flows(self._host).show_copy())
        elif self._copy_sought:  # it is back
            self._copy_sought, self.widget.past = False, None
        self.widget.empty = _why_no_run(self.runs) if self.runs and not tpu else _why_empty(tpu, feed)
        self.widget.pinned = feed.progress if feed else []
        self.widget.attach(feed.log if feed else None, tpu.worker_count if tpu else 1)
        return self.widget.status

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def opened(self, host: ActionScreen) -> None:
        self._host = host
        self.widget.on_top = partial(_load_older_quietly, host)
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


def _load_older_quietly(host: ActionScreen) -> None:
    if not (host.logs.past and (host.logs.past.loading or host.logs.past.full)):
        host.spawn(_flows(host).load_older())


def _why_no_run(runs: "RunTable") -> Sequence[Paragraph]:
    if runs.run:
        return [Span(f"Reading the log of {runs.run.name}…", "muted")]
    return [
        with_keys(
            "Each run of a sweep has its own log. `enter` unfolds it."
            if runs.current
            else "No run is selected."
        )
    ]


def _why_empty(tpu: Tpu | None, feed: Feed | None) -> Sequence[Paragraph]:
    if tpu is None or tpu.phase is not Phase.READY:
        return not_ready(tpu)
    if feed and feed.follower:
        lines = [f"No output from {tpu.name} yet.", "`p` deploys code and starts a run."]
    else:
        lines = [f"`l` shows the run on {tpu.name}.", "`p` deploys code and starts a new one."]
    return list(map(with_keys, lines))
