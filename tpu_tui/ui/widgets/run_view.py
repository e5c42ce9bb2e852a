"""One run, or several side by side, as lines of a given size. It draws only what has been read."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest
from pathlib import Path

from rich.cells import cell_len

from tpu_tui import clock
from tpu_tui.ops.costs import total
from tpu_tui.ops.ledger.rows import RunRow
from tpu_tui.ops.ledger.team import UNREADABLE
from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records.runs import RunAttempt
from tpu_tui.text import plural, time_left
from tpu_tui.ui.spans import Span, fitted
from tpu_tui.ui.state.runs import Detail, by_state, differing, values_of
from tpu_tui.ui.widgets.chart import Series, chart
from tpu_tui.ui.widgets.lines import (
    RULE,
    TWO_COLUMNS,
    Line,
    heading,
    labelled,
    section,
    side_by_side,
    wrapped,
)
from tpu_tui.ui.widgets.looks import joined, mirror_spans
from tpu_tui.ui.widgets.runs import RUN_LOOKS, cause_spans, run_state, state_counts, value_span

MOST_CURVES = 24
_CURVE_TONES = ("good", "accent", "violet", "warn", "teal", "plain")
_OTHER_CURVES = "border"
_NOT_SHARED = "Curves and logs stay on the machine that began a run."
_FALLING = ("loss", "ppl", "perplexity", "err")  # in the names of values of which less is better
_CAUSES = {
    "": ("running", RUN_LOOKS["running"]),
    "setup": ("setup failed", RUN_LOOKS["failed"]),
    "chips": ("could not open the chips", RUN_LOOKS["failed"]),
    "stalled": ("stalled", RUN_LOOKS["failed"]),
    "given_up": ("given up", RUN_LOOKS["failed"]),
    "out_of_time": ("reached its limit", RUN_LOOKS["killed"]),
    "preempted": ("preempted", ("↻", "warn")),
    "rebooted": ("rebooted", ("↻", "warn")),
}


def attempt_spans(row: RunRow, attempt: RunAttempt) -> list[Span]:
    """When it began, how long it lasted, and the cause of its end."""
    cause: str = attempt.cause or ("" if row.state == "running" else row.state)
    words, (symbol, tone) = _CAUSES.get(cause) or (cause, RUN_LOOKS.get(cause, RUN_LOOKS["unknown"]))
    took = time_left((attempt.ended or row.ended or row.last_known or clock.now()) - attempt.began)
    when = [Span(clock_time(attempt.began), "muted"), Span(took.rjust(7), "muted")]
    detail = row.reason if attempt.detail.startswith("its run has") and cause == row.state else attempt.detail
    return [*when, Span(f"{symbol} {words}", tone), Span(detail, "muted")]


def from_home(path: str) -> str:
    return f"~/{Path(path).relative_to(Path.home())}" if Path(path).is_relative_to(Path.home()) else path


class RunView:
    def __init__(self, row: RunRow, detail: Detail | None) -> None:
        self._row, self._detail = row, detail

    def lines(self, width: int, height: int) -> list[Line]:
        if width < TWO_COLUMNS:
            if self._row.elsewhere:
                return self.facts(width, 1)
            lines = [*self._state(width, 2), labelled("Run", joined(self._brief()))]
            curve = self._curve(width, height - len(lines), headed=height > 12)
            return lines + (curve or self.facts(width, 1)[len(self._state(width, 1)) :])
        left_width = min(72, width * 9 // 20)
        left = self.facts(left_width, 2)
        left += section("Attempts", self.attempts()[-max(1, height - len(left) - 2) :], left_width)
        right = self._curve(width - left_width - len(RULE.text), height, headed=True)
        nothing = [[Span("It has printed no value to draw." if self._detail else "", "muted")]]
        if self._row.elsewhere:
            nothing = [[Span(self._values(), "plain bold")]] * bool(self._row.metrics)
            nothing += [[Span(_NOT_SHARED, "muted")]]
        return side_by_side(left, left_width, right or nothing, height)

    def facts(self, width: int, most: int | None = None) -> list[Line]:
        """`most` is the lines that one fact may take."""
        row = self._row
        variables = [
            f"{name}={value}" for name, value in row.env.items() if not name.startswith("TPU_SWEEP_")
        ]
        so_far = "until it was last seen" if row.last_known else "" if row.over else "so far"
        facts = {
            "Owner": [Span(row.owner, "teal"), Span("on another machine", "muted")] * row.elsewhere,
            "Script" if row.elsewhere else "Command": [Span(row.command)],
            "With": [Span(" ".join(variables))],
            "Code": self._code(),
            "TPU": [Span(row.tpu), Span(row.accelerator_type, "muted"), Span(row.zone, "muted")],
            "Time": self._time(),
            "Cost": [self._cost(), Span(so_far if row.cost is not None else "", "muted")],
            "Results": [Span(from_home(row.results))] if row.results else self._no_results(),
            "Copy": mirror_spans(self._detail.mirror) if self._detail and not row.over else [],
            "Bucket": [Span(row.checkpoints)],
            "ID": [Span(row.id), Span(row.rerun_of and f"a rerun of {row.rerun_of}", "teal")],
        }
        if row.reason == UNREADABLE:
            facts = {"ID": facts["ID"]}
        lines = [line for label, parts in facts.items() for line in wrapped(label, parts, width, most)]
        return self._state(width, most and most + 1) + lines

    def attempts(self) -> list[Line]:
        attempts = self._detail.run.status.attempts if self._detail else ()
        return [
            [
                Span(f"{text}  ", tone)
                for text, tone in (Span(str(number), "accent"), *attempt_spans(self._row, attempt))
            ]
            for number, attempt in enumerate(attempts, 1)
        ]

    def _state(self, width: int, most: int | None) -> list[Line]:
        row = self._row
        since = f"last seen {clock_time(row.last_known)}" if row.state == "unknown" and row.last_known else ""
        parts = [run_state(row.state), *cause_spans(row), Span(since, "muted"), *self._progress()]
        lines = wrapped("State", parts, width, most)
        return lines[:most]

    def _progress(self) -> list[Span]:
        if not self._detail or (latest := self._detail.latest).step is None:
            return []
        step = f"step {latest.step:,}" + (f"/{latest.total_steps:,}" if latest.total_steps else "")
        going = self._row.state == "running" and latest.seconds_left
        left = f"{time_left(latest.seconds_left or 0)} left" if going else ""
        return [Span(step, "muted"), Span(left, "teal")]

    def _brief(self) -> list[Span]:
        row = self._row
        return [self._cost(), *self._time()[1:], Span(plural(row.attempts, "attempt")), *self._code()[:2]]

    def _code(self) -> list[Span]:
        if not self._row.commit:
            return [Span("not from a git commit", "muted")]
        state = Span("dirty", "warn") if self._row.dirty else Span("clean", "muted")
        return [Span(self._row.commit[:10]), state]

    def _time(self) -> list[Span]:
        row = self._row
        if row.started is None or (seconds := row.seconds(clock.now())) is None:
            return [Span(f"launched {clock_time(row.created)}", "muted")]
        began = clock_time(row.started)
        when = f"{began} to {clock_time(row.ended)}" if row.ended and not row.last_known else f"from {began}"
        return [Span(when, "muted"), Span(time_left(seconds))]

    def _cost(self) -> Span:
        return Span(spend.short) if (spend := self._row.spend) else Span("price unknown", "muted")

    def _no_results(self) -> list[Span]:
        if self._detail is None:
            return []
        pull = self._detail.run.spec.terms.pull
        words = "none came home" if self._row.over else f"{', '.join(pull)}, at the end"
        return [Span(words if pull else "none were asked for", "muted")]

    def _values(self) -> str:
        return " · ".join(f"{key} {value_span(value).text}" for key, value in self._row.metrics.items())

    def _curve(self, width: int, height: int, *, headed: bool) -> list[Line]:
        curves = self._detail.curves if self._detail else {}
        if not (name := next((name for name, points in curves.items() if len(points) > 1), "")) or height < 3:
            return []
        assert self._detail
        top = [heading(self._values() or name, width)] if headed else []
        return top + chart((_series(self._detail, name, "accent"),), width, height - len(top), steps=True)


class Comparison:
    """The curves of several runs on one pair of axes, and beside them the runs, the best first."""

    def __init__(
        self, runs: Sequence[RunRow], details: Mapping[str, Detail], name: str = "", *, close: bool = True
    ) -> None:
        self._all, self._details, self._close = runs, details, close
        self.names = list(dict.fromkeys(name for row in runs for name in row.metrics))
        self.name = (
            name if name in self.names else "loss" if "loss" in self.names else "".join(self.names[:1])
        )
        self.runs = sorted(runs, key=self._rank)[:MOST_CURVES]

    def lines(self, width: int, height: int) -> list[Line]:
        legend = self._legend(height, width * 9 // 20, brief=width < TWO_COLUMNS)
        legend_width = min(width * 9 // 20, max(sum(cell_len(span.text) for span in line) for line in legend))
        return side_by_side(legend, legend_width, self._chart(width - legend_width - 3, height), height)

    def above_and_below(self, width: int, height: int) -> list[Line]:
        """For a sheet. In a narrow one the curves get the whole width, and only coloured ones are named."""
        if width >= TWO_COLUMNS:
            return self.lines(width, height)
        legend = self._legend(min(len(_CURVE_TONES) + 2, height // 2), width // 2 - 1, brief=True)
        top, names = legend[0], legend[1:]
        half = (len(names) + 1) // 2
        pairs = zip_longest(names[:half], names[half:], fillvalue=Line())
        below = [top, *([*fitted(one, width // 2), *other] for one, other in pairs)]
        return self._chart(width, height - len(below)) + below

    def _rank(self, row: RunRow) -> tuple[float, float]:
        value = row.metrics.get(self.name, math.nan)
        sign = 1 if any(word in self.name.lower() for word in _FALLING) else -1
        return sign * value if math.isfinite(value) else math.inf, row.created

    def _tone(self, place: int) -> str:
        return _CURVE_TONES[place] if place < len(_CURVE_TONES) else _OTHER_CURVES

    def _chart(self, width: int, height: int) -> list[Line]:
        series = tuple(
            _series(detail, self.name, self._tone(place))
            for place, row in enumerate(self.runs)
            if (detail := self._details.get(row.id)) and detail.curves.get(self.name)
        )
        if not series or height < 3:
            why = "" if self.names else "No value to draw has been printed."
            return [[Span(_NOT_SHARED if any(row.elsewhere for row in self.runs) else why, "muted")]]
        return chart(series, width, height, steps=True, close=self._close)

    def _legend(self, height: int, width: int, *, brief: bool) -> list[Line]:
        cost = Span(f"{total(row.spend for row in self._all).short}", "plain bold")
        top = [joined([Span(self.name, "plain bold"), Span(plural(len(self._all), "run")), cost])]
        if not brief:
            top += [joined(state_counts(by_state(self._all))), []]
        room = height - len(top)
        shown = self.runs if len(self._all) <= min(room, MOST_CURVES) else self.runs[: max(0, room - 1)]
        varied = differing(self.runs)
        words = [values_of(row, varied) for row in shown]
        if not all(words) or len(set(words)) < len(words):
            words = [f"{row.name} {each}".strip() for row, each in zip(shown, words, strict=True)]
        size = min(max(map(cell_len, words), default=0), width - (13 if brief else 22))
        lines = []
        for place, (row, each) in enumerate(zip(shown, words, strict=True)):
            tone, state = self._tone(place), run_state(row.state)
            value = fitted([value_span(row.metrics.get(self.name))], 7, right=True)
            label = fitted([Span(each, "muted" if tone == _OTHER_CURVES else tone)], max(1, size))
            state = Span(f"  {state.text[0] if brief else state.text}", state.tone)
            lines.append([Span("━ ", tone), *label, Span(" "), *value, state])
        more = len(self._all) - len(shown)
        return [*top, *lines, *([[Span(f"  and {more:,} more", "muted")]] if more else [])]


def _series(detail: Detail, name: str, tone: str) -> Series:
    points = detail.curves[name]
    restarts = tuple(after.step for before, after in pairwise(points) if after.attempt > before.attempt)
    return Series(tone, tuple([point[:2] for point in points]), restarts)
