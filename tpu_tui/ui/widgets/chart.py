"""Curves drawn in braille, by step, on one pair of axes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import fmean
from typing import NamedTuple

from tpu_tui.ui.spans import Span

_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell's bits: by column, from the top
_LEAST_MARGIN = 7
_ROWS_TO_A_LABEL = 4
_OUTLYING = 0.12  # of the values, at either end


class Series(NamedTuple):
    tone: str
    points: tuple[tuple[int, float], ...]  # a step and its value, in order of step
    restarts: tuple[int, ...] = ()  # the steps at which a later attempt took over


Bounds = tuple[float, float]


@lru_cache(32)
def chart(
    series: tuple[Series, ...], width: int, height: int, *, steps: bool = False, close: bool = False
) -> list[list[Span]]:
    """The first curve is drawn over the others, and each has a gap where it is nan or infinite.

    With `steps`, the last line is their axis. With `close`, the scale leaves out the far values,
    such as the first losses, which would press the curves' ends together.
    """
    if (bounds := _bounds(series, close)) is None:
        return [[Span("No value is finite.", "bad")]]
    rows = height - steps
    labels = _labels(bounds, rows)
    margin = max(_LEAST_MARGIN, *map(len, labels))
    columns = max(1, width - margin - 2)
    ends = [step for each in series for step, _ in (*each.points[:1], *each.points[-1:])]
    span = min(ends), max(ends)
    cells = [[("", 0)] * columns for _ in range(rows)]
    for each in reversed(series):
        for x, y in _dots(each, span, bounds, 2 * columns, 4 * rows):
            tone, bits = cells[y // 4][x // 2]
            cells[y // 4][x // 2] = each.tone, (bits if tone == each.tone else 0) | _DOTS[x % 2][y % 4]
    lines = [
        [Span(label.rjust(margin), "muted"), Span(" ┤" if label else " │", "border"), *_braille(row)]
        for label, row in zip(labels, cells, strict=True)
    ]
    if steps:
        lines.append([Span("step ".rjust(margin + 1), "muted"), *_axis(series, span, columns)])
    return lines


def _bounds(series: Sequence[Series], close: bool) -> Bounds | None:
    curves = [[value for _, value in each.points if math.isfinite(value)] for each in series]
    if not (values := sorted(value for curve in curves for value in curve)):
        return None
    low, high = values[0], values[-1]
    if close:
        outlying = int(len(values) * _OUTLYING)
        inner = [values[outlying], values[-1 - outlying]]
        lasts = [curve[-1] for curve in curves if curve]
        reach = inner[1] - inner[0]
        inner += [last for last in lasts if inner[0] - reach <= last <= inner[1] + reach]
        low = low if low >= min(inner) - reach / 4 else min(inner)
        high = high if high <= max(inner) + reach / 4 else max(inner)
    return low, high


def _labels(bounds: Bounds, rows: int) -> list[str]:
    low, high = bounds
    gaps = max(1, (rows - 1) // _ROWS_TO_A_LABEL)
    digits = 3 if high - low > max(abs(low), abs(high)) / 10 else 5  # or neighbours would read the same
    labels = [""] * rows
    for gap in range(gaps + 1):
        row = gap * (rows - 1) // gaps
        share = row / max(1, rows - 1)
        labels[row] = f"{high * (1 - share) + low * share:#.{digits}g}".rstrip(".")
    return labels


def _column(step: int, span: tuple[int, int], count: int) -> int:
    return round((step - span[0]) / max(1, span[1] - span[0]) * (count - 1))


def _dots(
    series: Series, span: tuple[int, int], bounds: Bounds, across: int, down: int
) -> Iterator[tuple[int, int]]:
    low, high = bounds[0] / 2, bounds[1] / 2  # halved, so that their difference cannot overflow
    heights: dict[int, list[float]] = defaultdict(list)
    for step, value in series.points:
        found = heights[_column(step, span, across)]
        if math.isfinite(value):
            share = 0.5 if low == high else (high - value / 2) / (high - low)
            found.append(max(-1.0, min(share, 2.0)) * (down - 1))
    corners = [(x, fmean(found) if found else None) for x, found in heights.items()]
    for (left, start), (right, end) in pairwise([(0, None), *corners]):
        if end is None:
            continue
        if start is None:
            left, start = right - 1, end
        before = round(start)
        for x in range(left + 1, right + 1):
            y = round(start + (end - start) * (x - left) / (right - left))
            for dot in range(before + 1, y + 1) if y > before else range(y, max(before, y + 1)):
                if 0 <= dot < down:
                    yield x, dot
            before = y


def _braille(row: Sequence[tuple[str, int]]) -> Iterator[Span]:
    for tone, cells in groupby(row, itemgetter(0)):
        yield Span("".join(chr(_BRAILLE + bits) if bits else " " for _, bits in cells), tone or "plain")


def _axis(series: Sequence[Series], span: tuple[int, int], columns: int) -> Iterator[Span]:
    """Between the first step and the last, a mark in a curve's colour is where it was started again."""
    first, last = f" {span[0]:,} ", f" {span[1]:,}"
    marks = {_column(step, span, columns): each.tone for each in reversed(series) for step in each.restarts}
    yield from (Span("╰", "border"), Span(first, "muted"))
    between = (marks.get(column, "") for column in range(len(first), columns - len(last)))
    for tone, cells in groupby(between):
        yield Span(("↻" if tone else "─") * len(list(cells)), tone or "border")
    yield Span(last, "muted")
