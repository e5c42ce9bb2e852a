"""The pane for what has happened, to every TPU or to the cursor's."""

from collections.abc import Sequence

from tpu_tui.model import Tpu
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records.history import Event
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.ui.flows.action import Action, ActionScreen
from tpu_tui.ui.flows.lazy import show_audit
from tpu_tui.ui.panes.pane import Pane
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.looks import event_span
from tpu_tui.ui.widgets.table import Column, Table


def _toggle(host: ActionScreen) -> None:
    pane = host.pane_of(HistoryPane)
    pane.one_tpu = not pane.one_tpu


async def _read(host: ActionScreen) -> None:
    from tpu_tui.ui.screens.sheets import Excerpt

    if event := host.pane_of(HistoryPane).widget.current:
        await host.ask(Excerpt(f"{clock_time(event.time)} · {event.ref}", event.message))


async def _audit(host: ActionScreen) -> None:
    event = host.pane_of(HistoryPane).widget.current
    await show_audit(host, event.ref if event else None)


def _no_event(host: ActionScreen) -> str:
    return "" if host.pane_of(HistoryPane).widget.current else "no event is selected"


class HistoryPane(Pane):
    id = "history"
    title = "History"
    widget: Table[Event]
    # fmt: off
    actions = (
        Action(title, ("a",), "one/all", "Only the table's TPU, or all", _toggle, footer=1),
        Action(title, ("slash",), "find", "Find events by their words", lambda host: host.open_search(),
               footer=2),
        Action(title, ("enter", "d"), "read", "Read the whole message", _read, why_not=_no_event, footer=3),
        Action(title, ("A",), "who did it", "Who did what to its TPU", _audit, why_not=_no_event, footer=4),
    )
    # fmt: on

    def __init__(self) -> None:
        self.widget = Table[Event](
            [
                Column("TIME", lambda event: Span(clock_time(event.time), "muted"), right=True),
                Column("TPU", lambda event: Span(event.name, "plain bold"), 2, most=32),
                Column("ZONE", lambda event: Span(event.zone, "muted"), 8),
                Column("EVENT", lambda event: event_span(event.event, event.message), 3, shrinks=True),
                Column("MESSAGE", lambda event: Span(event.message), least=36, most=100, fills=True),
            ],
            lambda event: event,
            id="history",
        )
        self.one_tpu = False
        self._search = ""
        self._built_from: tuple[object, ...] = ()
        self._events: Sequence[Event] | None = None

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        only = tpu if self.one_tpu else None
        source = (only and only.ref, self._search)
        if state.past.events is self._events and source == self._built_from:
            self.widget.redraw()
        else:
            self._events, self._built_from = state.past.events, source
            self._show(state.past.about(only) if only else self._events)
        return [only.name if only else "all TPUs", *([f"/{self._search}"] if self._search else [])]

    def move(self, lines: int) -> None:
        self.widget.move(lines)

    def opened(self, host: ActionScreen) -> None:
        host.state.past.summary_seen = True

    @property
    def search(self) -> str:
        return self._search

    def find(self, text: str) -> None:
        self._search = text

    def _show(self, events: Sequence[Event]) -> None:
        table, words = self.widget, self._search.lower().split()
        if words:
            events = [event for event in events if _mentions(event, words)]
        table.empty = [
            Span("No event fits." if words else "Nothing has happened yet.", "plain bold"),
            Span("Creates, deploys, preemptions, recoveries and the ends of runs are kept here.", "muted"),
        ]
        at_newest = not table.rows or table.current is table.rows[0]
        table.show(events)
        if events and (at_newest or table.current is None):
            table.select(events[0])
            table.redraw()


def _mentions(event: Event, words: Sequence[str]) -> bool:
    text = " ".join((*event.ref, event.event, event_words(event.event, event.message), event.message)).lower()
    return all(word in text for word in words)
