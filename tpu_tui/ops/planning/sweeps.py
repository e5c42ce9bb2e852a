"""The members of a sweep, and what each finds in its environment."""

import itertools
import math
import re
from collections.abc import Sequence

from tpu_tui.errors import BadInput
from tpu_tui.model import slice_names

MOST_MEMBERS = 256
INDEX_VARIABLE = "TPU_SWEEP_INDEX"
COUNT_VARIABLE = "TPU_SWEEP_COUNT"
_QUOTED = r"""(?<!\w)(?:"(?:[^"\\]|\\.)*+"|'[^']*+')"""  # the apostrophe in it's opens nothing


def sweep_members(name: str, each: Sequence[str], count: int | None) -> dict[str, dict[str, str]]:
    """Each TPU's name and variables. Several `VAR=a,b` give every combination."""
    if not each and count is None:
        return {name: {}}
    axes: dict[str, list[str]] = {}
    for text in each:
        variable, values = _axis(text)
        if variable in axes:
            raise BadInput(f"--each names {variable} twice.", "Put all of its values in one list.")
        axes[variable] = values
    total = math.prod(map(len, axes.values())) if axes else count or 0
    if not 0 < total <= MOST_MEMBERS:
        shown = total if total < 10**9 else "so many"
        raise BadInput(f"A sweep cannot have {shown} TPUs.", f"It has from 1 to {MOST_MEMBERS}.")
    if count not in (None, total):
        raise BadInput(f"--each makes {total} TPUs, not {count}.", "Leave --count out.")
    combinations = itertools.product(*axes.values()) if axes else itertools.repeat((), total)
    return {
        member: dict(zip(axes, values, strict=True))
        | {INDEX_VARIABLE: str(index), COUNT_VARIABLE: str(total)}
        for index, (member, values) in enumerate(zip(slice_names(name, total), combinations, strict=True))
    }


def _axis(text: str) -> tuple[str, list[str]]:
    variable, _, listed = text.partition("=")
    values = [value.strip() for value in _split(listed, ",")]
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable.strip()) or not all(values):
        raise BadInput("--each needs a variable and its values, none empty.", "Write it like LR=1e-3,3e-4.")
    return variable.strip(), [value[1:-1] if re.fullmatch(_QUOTED, value) else value for value in values]


def axes_in(line: str) -> tuple[str, ...]:
    """`LR=1, 2 SEED=0,1` has two: a word with `=` in it begins one."""
    return tuple(filter(None, _split(line.strip(), r"(?<!\s)\s++(?=[^\s=]*=)")))


def _split(text: str, separator: str) -> list[str]:
    """At each match of `separator` outside brackets and quotes."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"""{_QUOTED}|(?<!\w)["']|[][(){{}}]|({separator})""", text):
        if token[0] in ('"', "'"):
            depth += 1
            break
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth = max(0, depth - 1)
        elif token[1] and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
    if depth:
        hint = """Close it, or put that value in quotes: --each 'FACE=":(",":)"'"""
        raise BadInput(f"--each has a bracket or quote that is never closed, in {text[start:][:80]!r}.", hint)
    return [*parts, text[start:]]
