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
    if count not in (None, total):
        raise BadInput(f"--each makes {total} TPUs, not {count}.", "Leave --count out.")
    if not 0 < total <= MOST_MEMBERS:
        raise BadInput(f"A sweep cannot have {total} TPUs.", f"It has from 1 to {MOST_MEMBERS}.")
    combinations = itertools.product(*axes.values()) if axes else itertools.repeat((), total)
    return {
        member: dict(zip(axes, values, strict=True))
        | {INDEX_VARIABLE: str(index), COUNT_VARIABLE: str(total)}
        for index, (member, values) in enumerate(zip(slice_names(name, total), combinations, strict=True))
    }


def _axis(text: str) -> tuple[str, list[str]]:
    variable, _, listed = text.partition("=")
    values = [value.strip() for value in listed.split(",")]
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable.strip()) or not all(values):
        raise BadInput("--each needs a variable and its values, none empty.", "Write it like LR=1e-3,3e-4.")
    return variable.strip(), values
