"""The one-line bars: the header, a notice and the footer."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from textual import events
from textual.content import Content
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.fleet.snapshot import ALL_ZONES
from tpu_tui.model import Tpu
from tpu_tui.ops.costs import burn_rate
from tpu_tui.text import one_line, plural, short_duration
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.theme import padded, style_of
from tpu_tui.ui.widgets.looks import state_span

_borders: WeakKeyDictionary[Widget, object] = WeakKeyDictionary()


class Item(NamedTuple):
    spans: tuple[Span, ...]
    action: str = ""  # what a click on it does

    @property
    def width(self) -> int:
        return sum(cell_len(span.text) for span in self.spans)


class Bar(Guarded, Widget):
    """Items from the left for as long as they fit, and some that always keep their place on the right."""

    class Clicked(Message):
        def __init__(self, action: str) -> None:
            super().__init__()
            self.action = action

    def __init__(self, id: str, gap: int = 2) -> None:
        super().__init__(id=id)
        self._gap = gap
        self._items: tuple[Sequence[Item], Sequence[Item]] = ((), ())

    def set(self, left: Sequence[Item], right: Sequence[Item] = ()) -> None:
        if (left, right) != self._items:
            self._items = (left, right)
            self.refresh()

    def render_line(self, y: int) -> Strip:
        dark = self.app.current_theme.dark
        spans = (span for item in self._laid_out() for span in item.spans)
        return padded(self, Strip([Segment(span.text, style_of(dark, span.tone)) for span in spans]))

    def on_click(self, event: events.Click) -> None:
        edge = self.gutter.left
        for item in self._laid_out():
            edge += item.width
            if event.x < edge:
                if item.action:
                    self.post_message(self.Clicked(item.action))
                return

    def _laid_out(self) -> list[Item]:
        left, right = self._items
        gap = Item((Span(" " * self._gap),))
        tail = [part for item in right for part in (gap, item)]
        room = self.size.width - sum(item.width for item in tail)
        head: list[Item] = []
        for item in left:
            if not head and item.width > room:
                item = Item(
                    (Span(set_cell_size(item.spans[0].text, max(0, room - 1)) + "…", item.spans[0].tone),)
                )
            fitting = [gap, item] if head else [item]
            if (width := sum(part.width for part in fitting)) > room:
                break
            head += fitting
            room -= width
        return [*head, Item((Span(" " * room),)), *tail]


def text_item(text: str, tone: str = "plain", action: str = "") -> Item:
    return Item((Span(text if text.isprintable() else one_line(text), tone),), action)


class Header(Bar):
    def __init__(self, badge: str) -> None:
        super().__init__("header")
        self._badge = badge
        self._counted: Sequence[Tpu] | None = None
        self._counts: Counter[str] = Counter()
        self._chips = 0
        self._burn = ""
        self._turns: object = None
        self._troubles: list[Item] = []

    def update(self, state: FleetState, tpus: Sequence[Tpu]) -> None:
        self._count(state, tpus)
        name = [text_item("tpu-tui", "accent bold")]
        where = [text_item(state.session.settings.project or "no project", "plain bold")]
        if state.read_only:
            where.insert(0, text_item("READ-ONLY", "warn bold"))
        if self._badge:
            where.insert(0, text_item(self._badge, "warn bold"))
        counts = [Item((state_span(word, count),)) for word, count in self._counts.most_common()]
        symbols: Counter[Span] = Counter()
        for word, count in self._counts.most_common():
            span = state_span(word)
            symbols[Span(span.text[0], span.tone)] += count
        brief = [text_item(f"{symbol} {count}", tone) for (symbol, tone), count in symbols.items()]
        chips = [text_item(plural(self._chips, "chip"), "muted")]
        rate, plus, rest = self._burn.partition(" + ")
        burn = (
            [Item((Span("est. ", "muted"), Span(rate, "plain bold"), Span(plus + rest, "muted")))]
            if rate
            else []
        )
        age, troubles = [self._freshness(state)], self._troubles
        choices = (  # the first that fits
            (name + where + troubles + counts, chips + burn + age),
            (name + where + troubles + brief, chips + burn + age),
            (name + where + troubles + brief, burn + age),
            (name + where + troubles, burn + age),
            (where + troubles, burn + age),
            (where + troubles, age),
        )
        width = self.size.width or self.app.size.width - 2
        fitting = (each for each in choices if sum(item.width + 2 for item in each[0] + each[1]) - 2 <= width)
        self.set(*next(fitting, choices[-1]))

    def _count(self, state: FleetState, tpus: Sequence[Tpu]) -> None:
        if tpus is not self._counted:
            self._counted, self._turns = tpus, None
            real = [tpu for tpu in tpus if tpu.state != ABSENT]
            self._counts = Counter(tpu.state for tpu in real)
            self._chips = sum(tpu.chips for tpu in real if tpu.workers and not tpu.hopeless)
            self._burn = burn_rate(state.session.settings, real).short if real else ""
        if self._turns != (turns := (state.sampler and state.sampler.turns, state.failed_runs)):
            self._turns = turns
            samples = [sample for tpu in tpus if (sample := state.activity_of(tpu))]
            failed = state.count_failed(samples)
            stalled = sum(sample.stalled for sample in samples)
            idle = sum(sample.idle_since is not None for sample in samples)
            troubles = (
                (failed, text_item(plural(failed, "failed run"), "bad bold")),
                (stalled, text_item(f"{stalled} stalled", "bad bold")),
                (idle, text_item(f"{idle} idle", "warn bold")),
            )
            self._troubles = [item for count, item in troubles if count]

    def _freshness(self, state: FleetState) -> Item:
        snapshot = state.snapshot
        if snapshot.time is None:
            return text_item("no data" if state.problem else "loading", "muted")
        seconds = time.time() - snapshot.time
        overdue = seconds > 3 * state.session.settings.refresh_interval + 5
        if snapshot.live and not state.problem and not overdue:
            return text_item(f"{short_duration(seconds):>3} ago", "muted")
        some_answered = ALL_ZONES not in snapshot.within("tpu").errors or not all(
            map(snapshot.is_stale, snapshot.tpus)
        )
        if snapshot.live and not overdue and some_answered:  # then `seconds` is the age of the fresh rows
            return text_item("partly stale", "warn bold")
        return text_item(f"stale, {short_duration(seconds)} old", "warn bold")


def set_border(
    widget: Widget, title: Sequence[tuple[str, str]], details: Sequence[str], bottom: str = ""
) -> None:
    """Setting a border's text repaints the whole widget, so it is set only when it has changed."""
    text = Content.assemble(*title, *((f" · {one_line(detail)}", "$foreground") for detail in details))
    if _borders.get(widget) != (title, details, bottom):
        _borders[widget] = (title, details, bottom)
        widget.border_title = text
        widget.border_subtitle = Content(one_line(bottom)) if bottom else None
