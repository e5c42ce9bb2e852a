"""From one worker's log to curves. Of the kinds of line that give a name, the commonest is the training's.

That keeps out the summaries, settings and evaluations that no word gives away.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from tpu_tui.remote.logs import metrics
from tpu_tui.remote.logs.metrics import Count, Value
from tpu_tui.remote.worker import excerpts
from tpu_tui.text import time_left

MOST_POINTS = 500
_MOST_KINDS = 4  # of line, for one name
_LONGEST_LINE = 16_384
_NEVER_FINITE = 10  # values that it takes to tell a loss that began as NaN from a setting
_WATCHED = "loss"  # for NaN, whatever is plotted


@dataclass(frozen=True)
class Progress:
    step: int
    total: int | None = None
    seconds_left: float | None = None  # as of `at`
    epoch: int | None = None  # given if the others count, or may count, within it
    at: float = 0.0

    @property
    def words(self) -> str:
        """Such as `step 900/5,000, 12m left`."""
        text = f"step {self.step:,}" + (f"/{self.total:,}" if self.total else "")
        left = time_left(self.seconds_left) if self.seconds_left else ""
        if self.epoch is None:
            return f"{text}, {left} left" if left else text
        return f"epoch {self.epoch}, {text}" + (f", ETA {left}" if left else "")  # of the epoch, or the run


class Reading(NamedTuple):
    number: int  # how many lines of its kind there had been
    epoch: float
    step: int  # as printed, or else how many there had been in the epoch
    value: float


@dataclass
class Series:
    """The values that one kind of line gives for one name."""

    name: str
    spelling: str
    steps: str  # "own", "nearby" for those of a bar or line just before, or ""
    total: int | None
    rank: int
    count: int = 0
    laps: int = 0  # times that its bar began again with no word of an epoch
    readings: list[Reading] = field(default_factory=list)

    @property
    def weight(self) -> tuple[int, int]:
        return self.count * (4 if self.steps == "own" else 1), self.rank

    def add(self, value: float, step: int | None, epoch: float, stands_for: int) -> None:
        self.count += stands_for
        readings, last = self.readings, self.readings[-1] if self.readings else None
        if step is None:
            step = stands_for + (last.step if last and int(last.epoch) == int(epoch) else 0)
        elif last and self.total and epoch + self.laps == last.epoch and last.step - step > self.total / 2:
            self.laps += 1
        epoch += self.laps
        # Steps that are gone over again have their later values.
        while readings and readings[-1].step >= step and int(readings[-1].epoch) >= int(epoch) and self.steps:
            readings.pop()
        readings.append(Reading(self.count, epoch, step, value))
        if len(readings) > MOST_POINTS:
            self.readings = thinned(readings, MOST_POINTS * 2 // 3)


def thinned(readings: list[Reading], most: int) -> list[Reading]:
    """Evenly, keeping both ends and the first that is not finite. Thinning again wears nothing away."""
    width, kept = 1, readings
    turn = next((each for each in readings if not math.isfinite(each.value)), None)
    while len(kept) > max(most, 4):
        width *= 2
        inner = (b for a, b in pairwise(kept[:-1]) if a.number // width != b.number // width or b is turn)
        kept = [kept[0], *inner, kept[-1]]
    return kept


def begins_again_each_epoch(readings: Iterable[Reading]) -> bool:
    return any(b.step <= a.step and int(b.epoch) > int(a.epoch) for a, b in pairwise(readings))


@dataclass
class Trace:
    """What has been made of one worker's log of one attempt, up to `offset`."""

    names: tuple[str, ...]
    offset: int = 0
    read: int = 0  # bytes; fewer than `offset` if some were passed over
    emptied: int = 0  # times that the run emptied its log, so that offsets began again
    series: list[Series] = field(default_factory=list)
    progress: Progress | None = None
    diverged: str = ""
    epoch: float | None = None
    total: int | None = None  # from its settings
    nearby: Count | None = None  # the last step that was printed without values
    borrowers: list[str] = field(default_factory=list)  # the names that have had that step

    @property
    def count(self) -> int:
        return sum(series.count for series in self.series)

    def leading(self, name: str) -> Series | None:
        return max((each for each in self.series if each.name == name), key=lambda s: s.weight, default=None)

    def feed(self, data: bytes, at: float = 0.0) -> None:
        """Whole lines. The longer a log is, the fewer of them are parsed, since fewer could be kept."""
        lines = excerpts.lines_of(data)
        most = max(16, MOST_POINTS * 2 * len(lines) // (self.count + len(lines) + 1))
        self.take(excerpts.choose(lines, {*self.names, _WATCHED}, most), at)

    def take(self, lines: Iterable[tuple[str, int]], at: float = 0.0) -> None:
        """Lines in lower case, each with how many it stands for."""
        names = tuple(dict.fromkeys((_WATCHED, *self.names)))
        for line, stands_for in lines:
            self._take(line[:_LONGEST_LINE], names, stands_for, at)

    def _take(self, line: str, names: Sequence[str], stands_for: int, at: float) -> None:
        values = {name: value for name in names if (value := metrics.value_in(line, name))}
        trained = [name for name in values if not metrics.is_evaluation(name)]
        count = None
        if trained or not metrics.about_evaluation(line):
            if (epoch := metrics.epoch_in(line)) is not None:
                self.epoch = epoch
            count = metrics.count_in(line, has_values=bool(trained))
        for name, value in values.items():
            if name in trained:
                series = self._add(name, value, line, count, stands_for)
                if count and name == trained[0] and series is self.leading(name):
                    self._advance(count, series, at)
            else:
                self._add_evaluation(name, value, line, stands_for)
        if trained:
            return
        if count:
            self.nearby, self.borrowers = count, []
            self._advance_by_bar(count, at)
        elif self.progress and line.startswith("eta") and (left := metrics.seconds_left_in(line)):
            self.progress = replace(self.progress, seconds_left=left, at=at)
        elif not self.series:
            self.total = metrics.total_in(line) or self.total

    def _add(self, name: str, value: Value, line: str, count: Count | None, stands_for: int) -> Series:
        steps = "own" if count else ""
        if count is None and self.nearby and name not in self.borrowers:
            steps, count = "nearby", self.nearby
            self.borrowers.append(name)
        series = self._series(name, value, steps, count)
        if not (math.isfinite(value.number) or self.diverged) and _WATCHED in name.lower():
            self._judge(series, value, line, count)
        series.add(value.number, count.step if count else None, self.epoch or 0, stands_for)
        return series

    def _add_evaluation(self, name: str, value: Value, line: str, stands_for: int) -> None:
        """It is at the training's step. One of its own that is lower counts its batches."""
        trained, own = self.leading(_WATCHED), metrics.count_in(line, has_values=False)
        steps = [trained.readings[-1].step] if trained and trained.steps else []
        steps += [own.step] if own and not own.is_bar else []
        series = self._series(name, value, "own" if steps else "", None)
        series.add(value.number, max(steps, default=None), self.epoch or 0, stands_for)

    def _series(self, name: str, value: Value, steps: str, count: Count | None) -> Series:
        """A bar of another length is another loop, such as an evaluation's, unless it is a new epoch's."""
        kinds, total = [each for each in self.series if each.name == name], count.total if count else None
        alike = [each for each in kinds if (each.spelling, each.steps) == (value.spelling, steps)]
        if main := max(alike, key=lambda each: each.count, default=None):
            is_new_epoch = int(self.epoch or 0) + main.laps > main.readings[-1].epoch
            if is_new_epoch or not (count and count.is_bar):
                main.total = total
            if same := next((each for each in (main, *alike) if each.total == total), None):
                return same
        if len(kinds) >= _MOST_KINDS:
            self.series.remove(min(kinds, key=lambda each: each.weight))
        self.series.append(Series(name, value.spelling, steps, total, value.rank))
        return self.series[-1]

    def _judge(self, series: Series, value: Value, line: str, count: Count | None) -> None:
        """Some bars show NaN until their first step, and a setting may be infinite."""
        leading = self.leading(series.name) or series
        is_bar = count is not None and count.is_bar and series.steps == "own"
        if any(math.isfinite(each.value) for each in leading.readings):
            is_sure = series is leading or (value.rank > 0 and not is_bar and metrics.is_remark(line))
        else:
            is_placed = series.steps == "own" or self.epoch is not None
            is_sure = not is_bar and (is_placed or series.count >= _NEVER_FINITE)
        if is_sure:
            where = f" at step {count.step:,}" if count else ""
            if self.epoch is not None and (not count or begins_again_each_epoch(series.readings)):
                where += f" in epoch {int(self.epoch)}"
            self.diverged = f"{series.name} turned {'NaN' if math.isnan(value.number) else 'infinite'}{where}"

    def _advance(self, count: Count, series: Series | None, at: float) -> None:
        total, left, before = count.total, count.seconds_left, self.progress
        if not total and before and before.total and max(count.step, before.step) < before.total:
            total = before.total  # another kind of line has these
            left, at = (left, at) if left else (before.seconds_left, before.at)
        if not total and self.total and self.total >= count.step:
            total = self.total
        self.progress = Progress(count.step, total, left, self._epoch_counted_in(series, count), at)

    def _advance_by_bar(self, count: Count, at: float) -> None:
        """By a line with no values, if it is about the same loop as those with them."""
        series = next(filter(None, map(self.leading, (_WATCHED, *self.names))), None)
        if series and series.steps and series.total:
            is_same_loop = count.total == series.total
        else:
            last = series.readings[-1].step if series and series.steps else 0
            is_same_loop = count.total is not None and count.step >= last
        if is_same_loop:
            self._advance(count, series, at)

    def _epoch_counted_in(self, series: Series | None, count: Count) -> int | None:
        if self.epoch is None and series and series.laps:
            return series.laps + 1
        if self.epoch is None or self.epoch % 1 or (series and series.steps == "nearby"):
            return None
        readings = series.readings[-MOST_POINTS // 4 :] if series and series.steps else []
        if readings and int(readings[0].epoch) < int(readings[-1].epoch):
            return int(self.epoch) if begins_again_each_epoch(readings) else None
        was_global = self.progress is not None and self.progress.epoch is None and len(readings) > 1
        return None if was_global or count.before_epoch else int(self.epoch)


class Point(NamedTuple):
    step: int  # where the log has no steps, how many values have been printed
    value: float  # it can be nan or infinite
    attempt: int  # from 1


def curve(name: str, traces: Sequence[tuple[int, Trace]]) -> list[Point]:
    """From attempts, each with its number, in order. One that goes over steps again takes their place."""
    found = [(attempt, series) for attempt, trace in traces if (series := trace.leading(name))]
    if not found:
        return []
    best = max((series for _, series in found), key=lambda series: series.weight)
    found = [each for each in found if (each[1].spelling, each[1].steps) == (best.spelling, best.steps)]
    readings = [reading for _, series in found for reading in series.readings]
    length = 0  # of an epoch, if steps count within one
    if best.steps and any(begins_again_each_epoch(series.readings) for _, series in found):
        length = _epoch_length(readings, best.total)
    first_epoch = int(min(reading.epoch for reading in readings))
    points: list[Point] = []
    epochs: list[float] = []
    for attempt, series in found:
        counted = 0
        if not best.steps:  # only epochs can tell what is being done again
            del points[sum(epoch < series.readings[0].epoch or not epoch for epoch in epochs) :]
            counted = points[-1].step if points else 0
        for number, epoch, step, value in series.readings:
            step = (int(epoch) - first_epoch) * length + step if best.steps else counted + number
            while points and points[-1].step >= step:
                points.pop()
            epochs[len(points) :] = [epoch]
            points.append(Point(step, value, attempt))
    return points


def _epoch_length(readings: list[Reading], total: int | None) -> int:
    """Steps that are counted from 0 stop one stride short of it."""
    steps = sorted({reading.step for reading in readings})
    if total:
        return max(total, steps[-1])
    return steps[-1] + (0 if steps[0] else steps[1] if len(steps) > 1 else 1)
