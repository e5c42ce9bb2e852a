"""The values that a run has printed, by step and across attempts. They outlast its logs.

`curve.jsonl`, in the run's folder, has two lines: the latest values, which are quick to read, and the points.
It is replaced whole, and says how far into each log it goes, so nothing can be counted twice.
"""

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs.metrics import DEFAULT_NAMES
from tpu_tui.remote.logs.traces import MOST_POINTS, Trace, curve, thinned
from tpu_tui.remote.logs.traces import Point as Point
from tpu_tui.storage import lock_file, lock_waits, write_atomic

FORMAT = 1
FILE = "curve.jsonl"
MOST_ATTEMPTS = 100
_SURE = 20  # values that a worker must have printed before the others' logs are no longer read
_LOCK_SECONDS = 5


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


@dataclass
class TracedStart:
    """All workers may print the same values, or any one of them alone. The curve is one worker's."""

    attempt: int
    traces: dict[str, Trace] = field(default_factory=dict)  # by `NAME:WORKER`

    @property
    def leader(self) -> Trace:
        return max(
            self.traces.values(), key=lambda trace: (trace.count, bool(trace.progress)), default=Trace(())
        )

    def wants(self, source: str) -> bool:
        """Once one worker is seen to print values, it drops the others."""
        if (leader := self.leader).count < _SURE:
            return True
        self.traces = {each: trace for each, trace in self.traces.items() if trace is leader}
        return source in self.traces


@dataclass(frozen=True)
class CurveRecord:
    names: tuple[str, ...] = ()
    starts: dict[str, TracedStart] = field(default_factory=dict)  # by id, in order of attempt

    def curves(self) -> dict[str, list[Point]]:
        traces = [(start.attempt, start.leader) for start in self.starts.values()]
        return {name: points for name in self.names if (points := curve(name, traces))}


def read_latest(run_folder: Path) -> Latest:
    """Empty if the run has printed no values, or its record cannot be read."""
    with suppress(OSError, ValueError, TpuTuiError), (run_folder / FILE).open("rb") as file:
        return _latest_in(file.readline())
    return Latest()


def read_curves(run_folder: Path) -> dict[str, list[Point]]:
    """Each plotted name's points, in order of step. Steps that were run again have their later values."""
    return read_traces(run_folder).curves()


def read_traces(run_folder: Path) -> CurveRecord:
    with suppress(OSError, TpuTuiError):
        return _read(run_folder)[1]
    return CurveRecord()


def save(run_folder: Path, start: str, traced: TracedStart) -> str:
    """Of two readers of one log, the one that has got further counts. Raises OSError and TpuTuiError.

    Returns the words for a divergence, to the first that reports it.
    """
    with lock_file(run_folder / "curve.lock") as lock:
        for pause in lock_waits(lock, _LOCK_SECONDS, TpuTuiError(f"{run_folder / FILE} is locked.")):
            time.sleep(pause)
        before, record = _read(run_folder)
        stored = record.starts.setdefault(start, TracedStart(traced.attempt))
        for source, trace in traced.traces.items():
            old = stored.traces.get(source, trace)
            if (trace.emptied, trace.offset, trace.read) >= (old.emptied, old.offset, old.read):
                stored.traces[source] = trace
        stored.wants("")
        starts = sorted(record.starts.items(), key=lambda each: each[1].attempt)[-MOST_ATTEMPTS:]
        earlier = {key: _condensed(each, MOST_POINTS // len(starts)) for key, each in starts[:-1]}
        record = CurveRecord(record.names or stored.leader.names, earlier | dict(starts[-1:]))
        latest = _summed_up(record, before.diverged or traced.leader.diverged)
        lines = ({"format": FORMAT, **codec.encode(latest)}, codec.encode(record))
        write_atomic(run_folder / FILE, "".join(json.dumps(line) + "\n" for line in lines).encode())
    return "" if before.diverged else latest.diverged


def record_text(
    run_folder: Path, attempt: int, start: str, text: str, names: Sequence[str] = DEFAULT_NAMES
) -> None:
    """An attempt's whole log, as one worker printed it."""
    data = text.encode()
    trace = Trace(tuple(names), len(data), len(data))
    trace.feed(data, time.time())
    save(run_folder, start, TracedStart(attempt, {"": trace}))


def _latest_in(line: bytes) -> Latest:
    head = json.loads(line)
    if not isinstance(head, dict) or not isinstance(version := head.pop("format", None), int):
        raise codec.Misshapen("no format")
    if version > FORMAT:
        raise TpuTuiError("A run's curve was written by a newer tpu-tui.", "Upgrade tpu-tui to read it.")
    return codec.decode(Latest, head)


def _read(run_folder: Path) -> tuple[Latest, CurveRecord]:
    """A damaged record counts as none, since it is made from logs. A newer one raises."""
    with suppress(FileNotFoundError, ValueError):
        head, _, rest = (run_folder / FILE).read_bytes().partition(b"\n")
        return _latest_in(head), codec.decode(CurveRecord, json.loads(rest) or {})
    return Latest(), CurveRecord()


def _condensed(start: TracedStart, most: int) -> TracedStart:
    """The attempts before the latest share the room of one."""
    for source, trace in start.traces.items():
        if trace is start.leader:
            leading = [each for each in trace.series if each is trace.leading(each.name)]
            series = [replace(each, readings=thinned(each.readings, most)) for each in leading]
            return TracedStart(start.attempt, {source: replace(trace, series=series)})
    return start


def _summed_up(record: CurveRecord, diverged: str) -> Latest:
    curves = record.curves()
    values = {name: points[-1].value for name, points in curves.items()}
    traces = [start.leader for start in reversed(record.starts.values())]
    if not (trace := next((each for each in traces if each.progress), None)) or not trace.progress:
        return Latest(values, diverged=diverged)
    progress = trace.progress
    if progress.epoch is not None:  # the log's total and time left may be the epoch's
        step = max((points[-1].step for points in curves.values()), default=progress.step)
        return Latest(values, step, at=progress.at, diverged=diverged)
    left = progress.seconds_left if trace is traces[0] else None
    return Latest(values, progress.step, progress.total, left, progress.at, diverged)
