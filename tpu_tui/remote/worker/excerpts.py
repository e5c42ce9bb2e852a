"""Choosing, in bulk, the few lines of a long log that a curve needs. It runs on workers and at home."""

from __future__ import annotations

import re
from itertools import islice
from typing import Iterable

_LAST = 8  # of the lines with a name, and of all lines: the latest value and step must be exact
_MOST_CONTEXT = 100
_MOST_TURNS = 20  # to NaN
_GOLDEN = 0.6180339887
_COLOUR = re.compile(r"\x1b\[[0-9;:?]*[a-z]")
_NOT_FINITE = re.compile(r"loss[\W_](?:\w{0,12}\W{1,6}){0,2}(?:nan|inf)")


def whole_lines(data: bytes) -> bytes:
    """Without the last, if it may be half written."""
    return data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]


def lines_of(data: bytes) -> list[str]:
    """In lower case and without escapes. Each drawing of a bar is a line, and so is a pprint of a dict."""
    text = _COLOUR.sub("", data.decode(errors="replace").lower()).replace("\b", "")
    return [line for line in text.replace(",\n '", ", '").replace("\r", "\n").split("\n") if line.strip()]


def choose(lines: list[str], names: Iterable[str], most: int) -> list[tuple[str, int]]:
    """Up to about `most` lines for each name, with their context. Each comes with how many it stands for."""
    chosen = dict.fromkeys(range(max(0, len(lines) - _LAST), len(lines)), 0)
    for name in names:
        word = re.split(r"[ _/.-]", name.lower())[-1]
        found = [number for number, line in enumerate(lines) if word in line]
        if "val" in name.lower() or "test" in name.lower():  # rare among the lines of training
            found = [number for number in found if "val" in lines[number] or "test" in lines[number]]
        before = -1
        for index in _spread(len(found), most):
            chosen[found[index]], before = index - before, index
            if found[index] and word not in lines[found[index] - 1]:
                chosen.setdefault(found[index] - 1, 0)  # a bar may have its step
    others = [(number, line) for number, line in enumerate(lines) if "loss" not in line and "/s" not in line]
    headings = [number for number, line in others if "epoch" in line][-_MOST_CONTEXT:]
    settings = [number for number, line in others if "steps" in line or "iters" in line][:_MOST_CONTEXT]
    turns = (number for number, line in enumerate(lines) if _NOT_FINITE.search(line))
    any_turn = _NOT_FINITE.search("\n".join(lines))  # several times quicker than line by line
    for number in (*headings, *settings, *islice(turns, _MOST_TURNS if any_turn else 0)):
        chosen.setdefault(number, 0)
    return [(lines[number], chosen[number]) for number in sorted(chosen)]


def _spread(count: int, most: int) -> list[int]:
    """Not at a fixed stride, which could fall on the same one of several kinds of line each time."""
    if count <= most + _LAST:
        return list(range(count))
    stride = (count - _LAST) / most
    picks = {int((number + (count + number) * _GOLDEN % 1) * stride) for number in range(most)}
    return sorted({0, *picks, *range(count - _LAST, count)})
