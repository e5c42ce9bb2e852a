"""The values that a run has printed, by step and across attempts. They outlast its logs.

`curve.jsonl`, in the run's folder, has two lines: the latest values, which are quick to read, and the points.
"""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tpu_tui import codec

FORMAT = 1
FILE = "curve.jsonl"


class Point(NamedTuple):
    step: int  # where the log has no steps, how many values have been printed
    value: float  # it can be nan or infinite
    attempt: int  # from 1


@dataclass(frozen=True)
class Latest:
    metrics: Mapping[str, float] = field(default_factory=dict)  # by plotted name; can be nan or infinite
    step: int | None = None
    total_steps: int | None = None
    seconds_left: float | None = None  # as of `at`
    at: float = 0.0  # when the last of these was printed
    diverged: str = ""  # where its loss first turned NaN or infinite, in words

    @property
    def json_metrics(self) -> dict[str, float | None]:
        """JSON has no NaN."""
        return {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}


def read_latest(run_folder: Path) -> Latest:
    """Empty if the run has printed no values, or its record cannot be read."""
    with suppress(OSError, ValueError, KeyError), (run_folder / FILE).open("rb") as file:
        head = json.loads(file.readline())
        if head.pop("format") <= FORMAT:
            return codec.decode(Latest, head)
    return Latest()


def read_curves(run_folder: Path) -> dict[str, list[Point]]:
    """Each plotted name's points, in order of step. Steps that were run again have their later values."""
    with suppress(OSError, ValueError, KeyError):
        points = json.loads((run_folder / FILE).read_bytes().partition(b"\n")[2])["points"]
        return {name: [Point(*each) for each in rows] for name, rows in points.items()}
    return {}
