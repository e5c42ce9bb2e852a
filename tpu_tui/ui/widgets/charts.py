"""Numbers drawn with characters."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from statistics import fmean

_BLOCKS = "▁▂▃▄▅▆▇"  # no full block, so that rows do not run together
_BRAILLE = 0x2800
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # a cell's bits: by column, from the top


def block(percent: float) -> str:
    return _BLOCKS[max(0, min(int(percent / 100 * len(_BLOCKS)), len(_BLOCKS) - 1))]


def blocks(percents: Sequence[float | None]) -> str:
    return "".join(" " if percent is None else block(percent) for percent in percents)


def extent(values: Sequence[float]) -> tuple[float, float] | None:
    """The lowest and highest. None if there is nothing but nan and infinity."""
    finite = [value for value in values if math.isfinite(value)]
    return (min(finite), max(finite)) if finite else None


@lru_cache(64)
def sparkline(values: tuple[float, ...], width: int) -> str:
    shares = _shares(values, min(width, len(values)))
    return blocks([None if share is None else 100 * share for share in shares])


@lru_cache(64)
def curve(values: tuple[float, ...], width: int, height: int) -> list[str]:
    """Lines of braille, from the top. The curve has a gap where the values are nan or infinite."""
    cells = [[0] * width for _ in range(height)]
    lowest = 4 * height - 1
    ys = [None if share is None else round((1 - share) * lowest) for share in _shares(values, 2 * width)]
    for x, (before, y) in enumerate(pairwise([None, *ys])):
        if y is not None:
            start = y if before is None or before == y else before + (1 if y > before else -1)
            for dot in range(min(start, y), max(start, y) + 1):
                cells[dot // 4][x // 2] |= _DOTS[x % 2][dot % 4]
    return ["".join(chr(_BRAILLE + bits) if bits else " " for bits in row) for row in cells]


def _shares(values: Sequence[float], count: int) -> list[float | None]:
    """`count` evenly spaced points, each from 0 for the lowest value to 1 for the highest."""
    if (bounds := extent(values)) is None:
        return [None] * count
    low, high = bounds[0] / 2, bounds[1] / 2  # halved, so that their difference cannot overflow
    shares = [0.5 + 0 * value if low == high else (value / 2 - low) / (high - low) for value in values]
    points = _averaged(shares, count) if len(shares) >= count else _stretched(shares, count)
    return [max(0.0, min(point, 1.0)) if math.isfinite(point) else None for point in points]


def _averaged(shares: Sequence[float], count: int) -> list[float]:
    edges = [number * len(shares) // count for number in range(count + 1)] if count else []
    groups = ([share for share in shares[a:b] if math.isfinite(share)] for a, b in pairwise(edges))
    return [fmean(group) if group else math.nan for group in groups]


def _stretched(shares: Sequence[float], count: int) -> list[float]:
    points = []
    for number in range(count):
        whole, part = divmod(number * (len(shares) - 1) / (count - 1), 1)
        before = shares[int(whole)]
        points.append(before + (shares[int(whole) + 1] - before) * part if part else before)
    return points
