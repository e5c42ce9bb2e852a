"""The overview of one TPU."""

import textwrap
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

from rich.segment import Segment
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.fleet.details import address, age
from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.remote.logs.lines import plain
from tpu_tui.text import one_line, plural, short_duration
from tpu_tui.ui.boundary import Guarded
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Span, fitted, with_keys, worker_tone
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.theme import centred, changed_lines, padded, style_of
from tpu_tui.ui.widgets import looks
from tpu_tui.ui.widgets.fleet import listed_state, lock_span
from tpu_tui.ui.widgets.looks import doing, event_span, health_span, joined

# The overview of one TPU, as lines of a given size. It draws what is known, and asks for nothing.


Line = list[Span]
_TWO_COLUMNS = 110
_LABEL = 9
_GAUGE = 20
_TALLEST_CURVE = 14
_MINOR_FACTS = ("Created", "Runtime", "Address", "Through", "Labels")  # they make room for events
_RULE = Span(" │ ", "border")


class Overview:
    def __init__(self, state: FleetState, tpu: Tpu) -> None:
        self._state, self._tpu = state, tpu
        self._sample = state.activity_of(tpu)

    def lines(self, width: int, height: int) -> list[Line]:
        if width < _TWO_COLUMNS:
            return self._stacked(width, height)
        left_width = min(64, width * 2 // 5)
        right_width = width - left_width - len(_RULE.text)
        left = self._facts()
        if height - len(left) < 5 and self._state.past.about(self._tpu):
            left = self._facts(_MINOR_FACTS)
        left += _section("Recent events", self._events(height - len(left) - 2, left_width), left_width)
        right = self._run(right_width, compact=False)
        steps = [_labelled_key(key, words) for key, words in self._next_steps().items()]
        right += _section("Next", steps, right_width)
        right += self._output(right_width, height - len(right), headed=True)
        rows = zip_longest(left, right, [Line()] * height, fillvalue=Line())
        return [[*fitted(one, left_width), _RULE, *other] for one, other, _ in rows][:height]

    def _stacked(self, width: int, height: int) -> list[Line]:
        tpu = self._tpu
        brief = [Span(tpu.accelerator_type), Span(tpu.zone), Span(tpu.scheduling), *self._cost()[:1]]
        lines = [
            _labelled("TPU", joined([*brief, lock_span(self._state, tpu)])),
            *self._run(width, compact=True),
        ]
        printed = bool(self._sample and self._sample.lines)
        room = height - len(lines)
        events = self._events(room // 4 if printed else room, None)
        return lines + self._output(width, room - len(events), headed=room > 10) + events

    # Facts

    def _facts(self, without: Sequence[str] = ()) -> list[Line]:
        tpu, held = self._tpu, self._state.holder(self._tpu)
        health = [health_span(tpu)] if tpu.health and tpu.state == "READY" else []
        size = Span(f"{plural(tpu.chips, 'chip')} on {plural(tpu.worker_count, 'VM')}", "muted")
        api = Span("Compute Engine" if tpu.api == "compute" else "", "muted")
        until = Span(f"until {clock_time(tpu.ends)}" if tpu.ends else "", "muted")
        facts = {
            "State": [listed_state(self._state, tpu), *health],
            "Type": [Span(tpu.accelerator_type), size] if tpu.accelerator_type else [],
            "Zone": [Span(tpu.zone), api],
            "Terms": [Span(tpu.scheduling), Span(tpu.reservation, "muted"), until],
            "Cost": self._cost(),
            "Created": [Span(clock_time(tpu.created)), Span(f"{age(tpu)} ago", "muted")]
            if tpu.created
            else [],
            "Runtime": [Span(tpu.runtime_version)],
            "Address": [Span(address(tpu))],
            "Through": [Span(f"queued resource {tpu.queued_resource}")] if tpu.queued_resource else [],
            "Labels": [Span(", ".join(f"{key}={value}" for key, value in tpu.labels.items()))],
            "Lock": [lock_span(self._state, tpu), Span(held.note if held else "")],
        }
        lines = {label: joined(parts) for label, parts in facts.items() if label not in without}
        return [_labelled(label, spans) for label, spans in lines.items() if spans]

    def _cost(self) -> Line:
        price = self._state.cost_of(self._tpu)
        if price is None:
            return [Span("price unknown")]
        if not price.per_hour:
            return [Span("free" if price.own else "not billed now")]
        return [Span(price.phrase), Span("your price" if price.own else "an estimate", "muted")]

    def _events(self, room: int, wrap_at: int | None) -> list[Line]:
        """Newest first."""
        events = self._state.past.about(self._tpu)[: max(0, room)]
        times = [clock_time(event.time) for event in events]
        indent = max([_LABEL - 1, *map(len, times)]) + 1
        lines: list[Line] = []
        for event, time in zip(events, times, strict=True):
            look = event_span(event.event)
            texts = (
                textwrap.wrap(event.message, wrap_at - indent - 2, max_lines=2, placeholder="…")
                if wrap_at
                else []
            )
            first, *rest = texts or [event.message]
            lines.append([Span(time.ljust(indent), "muted"), Span(look.text[:2], look.tone), Span(first)])
            lines += [[Span(" " * (indent + 2) + text)] for text in rest]
        return lines[: max(0, room)]

    # The run

    def _run(self, width: int, *, compact: bool) -> list[Line]:
        """A compact one is right under the cost, and has one line for the next steps."""
        tpu, sample = self._tpu, self._sample
        parts = doing(self._state, tpu)
        if tpu.detail and not any(part.text == tpu.detail for part in parts):
            parts.append(Span(tpu.detail, "warn"))
        lines = _wrapped("Now", parts, width)
        if not (sample and sample.run) and (advice := self._advice()):
            lines += _wrapped("" if parts else "Now", [Span(advice, "muted")], width)
        if sample and sample.command:
            lines.append(_labelled("Command", [Span(one_line(sample.command[:500]))]))
        if use := self._use(with_cost=not compact):
            lines.append(_labelled("Chips", use))
        if compact and (steps := list(self._next_steps().items())[:2]):
            lines.append(_labelled("Next", with_keys(" · ".join(f"`{key}` {words}" for key, words in steps))))
        return lines

    def _use(self, *, with_cost: bool) -> Line:
        sample = self._sample
        if sample is None:
            return []
        if (seconds := sample.idle_seconds) is not None:
            line = [Span(f"idle for {short_duration(seconds)}", "warn")]
            price = self._state.cost_of(self._tpu)
            if with_cost and price and price.per_hour:
                line.append(Span(f" · costs {price.phrase}", "muted"))
            return line
        if sample.duty is None:
            return [Span("use unknown", "muted")]
        full = round(_GAUGE * min(sample.duty, 100) / 100)
        gauge = [Span("━" * full, "bad" if sample.stalled else "good"), Span("━" * (_GAUGE - full), "field")]
        duties = self._state.sampler.duties(self._tpu) if self._state.sampler else ()
        recent = looks.blocks(duties) if len(duties) > 2 else ""
        return [*gauge, Span(f" {sample.duty:.0f}% busy  "), Span(recent, "border")]

    def _advice(self) -> str:
        """Why there is no run to show."""
        state, tpu = self._state, self._tpu
        if tpu.state == ABSENT or state.change_of(tpu) or state.run_of(tpu):
            return ""
        if tpu.managed_by:
            return "GKE manages it, so tpu-tui only shows it."
        if tpu.dead or tpu.state == "STOPPED":
            return "Nothing can run on it."
        if tpu.phase is not Phase.READY or tpu.legacy or tpu.is_request:
            return f"It is {tpu.phase.value}."
        if why := state.why_unknown(tpu):
            return why
        return "No run." if self._sample else "Looking at its workers…"

    def _next_steps(self) -> dict[str, str]:
        """The keys that are of use for a TPU with no run, and nothing under way."""
        state, tpu = self._state, self._tpu
        if state.read_only or tpu.managed_by or (self._sample and self._sample.run) or not self._advice():
            return {}
        if tpu.dead:
            return {"r": "recreate it with the same settings", "ctrl+d": "delete it"}
        if tpu.state == "STOPPED":
            return {"t": "start it", "ctrl+d": "delete it"}
        if tpu.phase is not Phase.READY or tpu.legacy or tpu.is_request:
            return {}
        ending = {"ctrl+d": "delete it"} if tpu.why_not_power else {"t": "stop it"}
        # Its chips may be busy with a program that we did not start, or be held for someone.
        unused = self._sample and self._sample.idle_since is not None and not state.holder(tpu)
        return {
            "p": "deploy code and start a run",
            "s": "open a shell",
            "N": "launch a run, and see it through",
            "2": "see its chips, and who holds them",
            **(ending if unused else {}),
        }

    def _output(self, width: int, room: int, *, headed: bool) -> list[Line]:
        """The curves, and the last lines."""
        if (sample := self._sample) is None:
            return []
        heading = 2 if headed else 0
        curves = [(name, values) for name, values in sample.curves.items() if len(values) > 1]
        lines: list[Line] = []
        shared = room - 2 * heading - len(curves) + 1
        tall = min(_TALLEST_CURVE, max(shared // 2, shared - len(sample.lines)))
        if curves and headed and tall >= 3:
            (name, values), *curves = curves
            lines += _section(f"{name} {_number(values[-1])}", _chart(values, width, tall), width)
        lines += [_spark(name, values, width) for name, values in curves[: max(0, (room - len(lines)) // 2)]]
        count = max(0, room - len(lines) - heading)
        shown = sample.lines[-count:] if count else ()
        label = Span(f"[{sample.worker}] ", worker_tone(sample.worker))
        printed = [[label, Span(plain(text).expandtabs()[: 2 * width])] for text in shown]
        return lines + (_section("Last lines", printed, width) if headed else printed)


def _labelled(label: str, spans: Sequence[Span]) -> Line:
    return [Span(label.ljust(_LABEL), "muted"), *spans]


def _labelled_key(key: str, words: str) -> Line:
    return [Span(key.ljust(_LABEL), "accent bold"), Span(words, "muted")]


def _wrapped(label: str, parts: Sequence[Span], width: int) -> list[Line]:
    """On one line if they fit, else with as many parts to a line as do, and long ones broken."""
    room = max(10, width - _LABEL)
    rows: list[list[Span]] = []
    for part in parts:
        for text in textwrap.wrap(one_line(part.text), room, max_lines=4, placeholder="…"):
            if not rows or sum(len(span.text) + 3 for span in rows[-1]) + len(text) > room:
                rows.append([])
            rows[-1].append(Span(text, part.tone))
    return [_labelled("" if number else label, joined(row)) for number, row in enumerate(rows)]


def _section(title: str, lines: list[Line], width: int) -> list[Line]:
    rule = Span(" " + "─" * (width - len(title) - 1), "field")
    return [[], [Span(title, "muted bold"), rule], *lines] if lines else []


def _number(value: float) -> str:
    return f"{value:.4g}"


def _chart(values: tuple[float, ...], width: int, height: int) -> list[Line]:
    if (bounds := looks.extent(values)) is None:
        return [[Span("No value is finite.", "bad")]]
    labels = [f"{bounds[1]:.3g}", *[""] * (height - 2), f"{bounds[0]:.3g}"]
    margin = max(_LABEL - 2, *map(len, labels))
    rows = looks.curve(values, max(1, width - margin - 2), height)
    return [
        [Span(label.rjust(margin), "muted"), Span(" ┤" if label else " │", "border"), Span(row, "accent")]
        for label, row in zip(labels, rows, strict=True)
    ]


def _spark(name: str, values: tuple[float, ...], width: int) -> Line:
    line = looks.sparkline(values, max(1, min(40, width - _LABEL - 24)))
    change = Span(f" {_number(values[0])} → {_number(values[-1])}")
    return _labelled(f"{name} ", [Span(line, "accent"), change])


# The pane that previews the cursor's TPU. The table keeps the keys while it shows.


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
