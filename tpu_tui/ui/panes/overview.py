"""The overview of one TPU."""

import operator
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from tpu_tui.fleet.details import address, age
from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.remote.logs.lines import plain
from tpu_tui.text import one_line, plural, short_duration
from tpu_tui.ui.panes.pane import Pane, not_ready
from tpu_tui.ui.spans import Span, with_keys, worker_tone
from tpu_tui.ui.state.feeds import Feed
from tpu_tui.ui.state.fleet import ABSENT, FleetState
from tpu_tui.ui.widgets import looks
from tpu_tui.ui.widgets.chart import Series, chart
from tpu_tui.ui.widgets.fleet import listed_state, lock_span
from tpu_tui.ui.widgets.lines import (
    LABEL,
    RULE,
    TWO_COLUMNS,
    Draw,
    Line,
    LinesView,
    labelled,
    section,
    side_by_side,
    wrapped,
)
from tpu_tui.ui.widgets.looks import doing, event_span, health_span, joined, team_watch_span

if TYPE_CHECKING:
    from tpu_tui.ui.widgets.runs import RunTable

# The overview of one TPU, as lines of a given size. It draws what is known, and asks for nothing.


_GAUGE = 20
_TALLEST_CURVE = 14
_MINOR_FACTS = ("Created", "Runtime", "Address", "Through", "Labels")  # they make room for events


class Overview:
    def __init__(self, state: FleetState, tpu: Tpu) -> None:
        self._state, self._tpu = state, tpu
        self._sample = state.activity_of(tpu)

    def lines(self, width: int, height: int) -> list[Line]:
        if width < TWO_COLUMNS:
            return self._stacked(width, height)
        left_width = min(64, width * 2 // 5)
        right_width = width - left_width - len(RULE.text)
        left = self._facts()
        if height - len(left) < 5 and self._state.past.about(self._tpu):
            left = self._facts(_MINOR_FACTS)
        left += section("Recent events", self._events(height - len(left) - 2, left_width), left_width)
        right = self._run(right_width, compact=False)
        steps = [_labelled_key(key, words) for key, words in self._next_steps().items()]
        right += section("Next", steps, right_width)
        right += self._output(right_width, height - len(right), headed=True)
        return side_by_side(left, left_width, right, height)

    def _stacked(self, width: int, height: int) -> list[Line]:
        tpu = self._tpu
        brief = [Span(tpu.accelerator_type), Span(tpu.zone), Span(tpu.scheduling), *self._cost()[:1]]
        lines = [
            labelled(
                "TPU", joined([*self._owner(others_only=True)[:1], *brief, lock_span(self._state, tpu)])
            ),
            *self._run(width, compact=True),
        ]
        printed = bool(self._sample and self._sample.lines)
        room = height - len(lines)
        events = self._events(room // 4 if printed else room, None)
        return lines + self._output(width, room - len(events), headed=room > 10) + events

    # Facts

    def _facts(self, without: Sequence[str] = ()) -> list[Line]:
        tpu, held, watch = self._tpu, self._state.holder(self._tpu), self._state.team_watch(self._tpu)
        health = [health_span(tpu)] if tpu.health and tpu.state == "READY" else []
        size = Span(f"{plural(tpu.chips, 'chip')} on {plural(tpu.worker_count, 'VM')}", "muted")
        api = Span("Compute Engine" if tpu.api == "compute" else "", "muted")
        until = Span(f"until {clock_time(tpu.ends)}" if tpu.ends else "", "muted")
        facts = {
            "State": [listed_state(self._state, tpu), *health],
            "Type": [Span(tpu.accelerator_type), size] if tpu.accelerator_type else [],
            "Zone": [Span(tpu.zone), api],
            "Owner": self._owner(),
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
            "Watch": [team_watch_span(watch), Span(f"on {watch.host}", "muted")] if watch else [],
        }
        lines = {label: joined(parts) for label, parts in facts.items() if label not in without}
        return [labelled(label, spans) for label, spans in lines.items() if spans]

    def _owner(self, *, others_only: bool = False) -> Line:
        if (owner := self._state.owner_of(self._tpu)) is None or (owner.mine and others_only):
            return []
        return [Span(owner.words)] if owner.mine else [Span(owner.name, "violet"), Span(owner.why, "muted")]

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
        indent = max([LABEL - 1, *map(len, times)]) + 1
        lines: list[Line] = []
        for event, time in zip(events, times, strict=True):
            look = event_span(event.event, event.message)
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
        if sample and (progress := sample.progress):
            progress = progress if sample.run == "running" else replace(progress, seconds_left=None)
            parts.append(Span(progress.words, "muted"))
        lines = wrapped("Now", parts, width)
        if not (sample and sample.run) and (advice := self._advice()):
            lines += wrapped("" if parts else "Now", [Span(advice, "muted")], width)
        if (row := self._state.watched_run(tpu)) and row.sweep:
            lines.append(labelled("Run", joined([Span(row.name), Span(row.variables)])))
        if sample and sample.command:
            lines.append(labelled("Command", [Span(one_line(sample.command[:500]))]))
        if copy := self._copy():
            lines.append(labelled("Copy", joined(copy)))
        if use := self._use(with_cost=not compact):
            lines.append(labelled("Chips", use))
        if compact and (steps := list(self._next_steps().items())[:2]):
            lines.append(labelled("Next", with_keys(" · ".join(f"`{key}` {words}" for key, words in steps))))
        return lines

    def _copy(self) -> list[Span]:
        runs, row = self._state.runs, self._state.watched_run(self._tpu)
        detail = runs.details.get(row.id) if runs and row else None
        return looks.mirror_spans(detail.mirror) if detail else []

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
        if who := self._anothers_run:
            return f"A run of {who}'s, in their own home folder."
        return "No run." if self._sample else "Looking at its workers…"

    @property
    def _anothers_run(self) -> str:
        owner = self._state.owner_of(self._tpu)
        return owner.name if owner and owner.is_another_at_work else ""

    def _next_steps(self) -> dict[str, str]:
        """The keys that are of use for a TPU with no run, and nothing under way."""
        state, tpu = self._state, self._tpu
        if state.read_only or tpu.managed_by or (self._sample and self._sample.run) or not self._advice():
            return {}
        if tpu.dead:
            return {"r": "recreate it with the same settings", "ctrl+d": "delete it"}
        if tpu.state == "STOPPED":
            return {"t": "start it", "ctrl+d": "delete it"}
        if tpu.phase is not Phase.READY or tpu.legacy or tpu.is_request or self._anothers_run:
            return {}
        ending = {"ctrl+d": "delete it"} if tpu.why_not_power else {"t": "stop it"}
        # Its chips may be busy with a program that we did not start, or be held for someone.
        unused = self._sample and self._sample.idle_since is not None and not state.holder(tpu)
        unused = unused and not (self._owner(others_only=True) or state.watcher_of(tpu))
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
            drawn = chart((Series("accent", tuple(enumerate(values))),), width, tall)
            lines += section(f"{name} {_number(values[-1])}", drawn, width)
        lines += [_spark(name, values, width) for name, values in curves[: max(0, (room - len(lines)) // 2)]]
        count = max(0, room - len(lines) - heading)
        shown = sample.lines[-count:] if count else ()
        label = Span(f"[{sample.worker}] ", worker_tone(sample.worker))
        printed = [[label, Span(plain(text).expandtabs()[: 2 * width])] for text in shown]
        return lines + (section("Last lines", printed, width) if headed else printed)


def _labelled_key(key: str, words: str) -> Line:
    return [Span(key.ljust(LABEL), "accent bold"), Span(words, "muted")]


def _number(value: float) -> str:
    return f"{value:.4g}"


def _spark(name: str, values: tuple[float, ...], width: int) -> Line:
    line = looks.sparkline(values, max(1, min(40, width - LABEL - 24)))
    change = Span(f" {_number(values[0])} → {_number(values[-1])}")
    return labelled(f"{name} ", [Span(line, "accent"), change])


# The pane that previews the cursor's TPU. The table keeps the keys while it shows.


class OverviewPane(Pane):
    id = "overview"
    title = "Overview"
    about_a_tpu = True
    widget: LinesView

    def __init__(self) -> None:
        self.widget = LinesView(self.id)
        self._drawn: Sequence[str] = ()
        self._drawn_from: tuple[object, ...] = (None, None)
        self._comparison: Draw | None = None

    def update(self, state: FleetState, tpu: Tpu | None, feed: Feed | None) -> list[str]:
        if self.runs:
            self.widget.show(self._of_runs(state, self.runs), [Span("No run is selected.", "muted")])
        else:
            self._drawn = [row.id] if tpu and (row := state.watched_run(tpu)) else ()
            self._drawn_from = (None, None)
            self.widget.show(Overview(state, tpu).lines if tpu else None, not_ready(None))
        return []

    @property
    def runs_drawn(self) -> Sequence[str]:
        return self._drawn

    def _of_runs(self, state: FleetState, table: "RunTable") -> Draw | None:
        """The marked runs, else the cursor's sweep or run."""
        from tpu_tui.ui.widgets.run_view import Comparison, RunView  # not for the first frame

        details = state.runs.details if state.runs else {}
        if not table.compares_marks and (table.current is None or table.run):
            self._drawn, self._drawn_from = [table.run.id] if table.run else (), (None, None)
            return RunView(table.run, details.get(table.run.id)).lines if table.run else None
        source = (table.marked_rows if table.compares_marks else table.current, details)
        if any(map(operator.is_not, source, self._drawn_from)):  # there may be thousands to rank
            runs = table.targets if table.compares_marks or not table.current else table.current.runs
            compared = Comparison(runs, details)
            self._drawn, self._drawn_from = [row.id for row in compared.runs], source
            self._comparison = lru_cache(1)(compared.lines)
        return self._comparison

    def move(self, lines: int) -> None:
        """It always fits."""
