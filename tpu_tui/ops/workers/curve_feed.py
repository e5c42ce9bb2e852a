"""Keeping runs' curves up with their logs, whoever is reading those."""

import asyncio
import math
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.records import curves, history
from tpu_tui.ops.records.curves import TracedStart
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys import store
from tpu_tui.remote.logs.copies import RunCopy
from tpu_tui.remote.logs.lines import MAX_LINE, Piece, run_id
from tpu_tui.remote.logs.metrics import DEFAULT_NAMES
from tpu_tui.remote.logs.traces import Progress, Trace
from tpu_tui.remote.status import WorkerRun
from tpu_tui.remote.worker.excerpts import whole_lines
from tpu_tui.storage import read_record

SAVE_SECONDS = 10
_WORTH_SAVING = 1_000_000  # bytes with nothing in them, which would otherwise be read again


@dataclass
class _Start:
    id: str
    traced: TracedStart
    run: Run | None = None  # None if it has no record on this machine
    names: tuple[str, ...] = DEFAULT_NAMES
    pending: dict[str, bytes] = field(default_factory=dict)  # each source's unfinished line
    passed_over: set[str] = field(default_factory=set)
    saved: object = None
    saved_at: float = -math.inf


class CurveFeed:
    """For one reader of one TPU's logs. It never raises: the log matters more."""

    def __init__(self, session: Session, tpu: Tpu) -> None:
        self._session, self._tpu = session, tpu
        self._starts: dict[str, _Start] = {}
        self.progress: Progress | None = None  # of the run that was last read
        self._busy = threading.Lock()

    async def add(self, worker: int, piece: Piece) -> None:
        start = self._starts.get(run_id(piece.run))
        # Nearly all of a large pod's workers are passed over, and a turn in a thread is not free.
        if start is None or f"{self._tpu.name}:{worker}" not in start.passed_over:
            await asyncio.to_thread(self.take, worker, piece)

    def take(self, worker: int, piece: Piece, copy: RunCopy | None = None) -> None:
        """After a crash the curve is behind the copy, and catches up from it. It blocks."""
        if not piece.run:
            return
        with self._busy, suppress(OSError, TpuTuiError):
            start, source = self._start_of(piece), f"{self._tpu.name}:{worker}"
            if not start.traced.wants(source):
                start.passed_over.add(source)
                return
            trace = start.traced.traces.setdefault(source, Trace(start.names))
            if source not in start.pending and piece.start == 0 and trace.read < trace.offset:
                trace = start.traced.traces[source] = Trace(start.names)  # this time nothing is passed over
            if piece.emptied:
                trace.offset, trace.emptied, start.pending[source] = 0, trace.emptied + 1, b""
            was_diverged = trace.diverged
            while copy and (offset := trace.offset + len(start.pending.get(source, b""))) < piece.start:
                if copy.was_emptied(worker) or (missed := copy.read(worker, offset)).end <= offset:
                    break
                _consume(start, source, missed)
            _consume(start, source, piece)
            self.progress = progress = start.traced.leader.progress
            if progress and piece.state != "running":
                self.progress = replace(progress, seconds_left=None)
            is_over = piece.last and piece.state != "running"
            if is_over or trace.diverged != was_diverged or time.monotonic() - start.saved_at > SAVE_SECONDS:
                self._save(start)

    def close(self) -> None:
        """It blocks, briefly."""
        with self._busy, suppress(OSError, TpuTuiError):
            for start in self._starts.values():
                self._save(start)

    def _save(self, start: _Start) -> None:
        if start.run and (state := _state(start.traced)) != start.saved:
            start.saved_at = time.monotonic()
            _store(self._session, self._tpu, start.run, start.id, start.traced)
            start.saved = state

    def _start_of(self, piece: Piece) -> _Start:
        key = run_id(piece.run)
        if key not in self._starts:
            for old in list(self._starts)[:-1]:  # a worker may lag by one
                self._save(self._starts.pop(old))
            self._starts[key] = _Start(key, TracedStart(0))
        start = self._starts[key]
        if start.run is None and time.monotonic() - start.saved_at > SAVE_SECONDS:
            if found := self._find_run(key, piece):
                start.run, attempt = found
                stored = curves.read_traces(start.run.folder)
                start.names = stored.names or _plotted_names(start.run)
                start.traced = stored.starts.get(key) or TracedStart(attempt)
                start.pending, start.passed_over, start.saved = {}, set(), _state(start.traced)
            else:
                start.saved_at = time.monotonic()
        return start

    def _find_run(self, start: str, piece: Piece) -> tuple[Run, int] | None:
        """With its attempt. A start that a watch has adopted may have another run's tag, or none."""
        runs = Runs(self._session.settings)
        if piece.tag and runs.has(piece.tag.run):
            return runs.get(piece.tag.run), piece.tag.attempt
        for _, progress in self._session.jobs.about(self._session.key_of(self._tpu)):
            for run in map(runs.get, filter(runs.has, progress.run_ids)):
                for number, attempt in enumerate(run.status.attempts, 1):
                    if attempt.start == start:
                        return run, number
        return None


def keep_sampled(session: Session, tpu: Tpu, worker: WorkerRun, trace: Trace) -> None:
    """What a sample made of the log of a run that nothing watches. It blocks, and never raises."""
    runs = Runs(session.settings)
    with suppress(OSError, TpuTuiError):
        if worker.tag and runs.has(worker.tag.run) and not (run := runs.get(worker.tag.run)).spec.job:
            source = f"{tpu.name}:{worker.worker}"
            _store(session, tpu, run, worker.run, TracedStart(worker.tag.attempt, {source: trace}))


def _consume(start: _Start, source: str, piece: Piece) -> None:
    trace, pending = start.traced.traces[source], start.pending.get(source, b"")
    behind = trace.offset + len(pending) - piece.start
    if behind > len(piece.data):
        return
    # After a gap, what is left of a line that was cut would mislead.
    data = pending + piece.data[behind:] if behind >= 0 else re.sub(rb"\A[^\r\n]*", b"", piece.data)
    is_over = piece.last and piece.state not in ("running", "unknown", "lost")
    whole = data if is_over else whole_lines(data)
    if whole:
        trace.feed(whole, piece.marks[-1][1] if piece.marks else time.time())
    start.pending[source] = pending = data[len(whole) :][-MAX_LINE:]
    trace.read += len(data) - len(pending)
    trace.offset = piece.end - len(pending)


def _state(traced: TracedStart) -> object:
    leader = traced.leader
    read = sum(trace.read for trace in traced.traces.values())
    return leader.count, leader.progress, leader.offset if leader.count else 0, read // _WORTH_SAVING


def _store(session: Session, tpu: Tpu, run: Run, start: str, traced: TracedStart) -> None:
    if (diverged := curves.save(run.folder, start, traced)) and not run.spec.job:  # else its watch tells
        history.record(session.settings, "diverged", tpu.ref, f"{tpu.name}: in run {run.id}, {diverged}.")


def _plotted_names(run: Run) -> tuple[str, ...]:
    for path in (run.folder / "code").glob("*.json"):
        with suppress(OSError, TpuTuiError):
            return tuple(read_record(path, store.FORMAT).get("plot") or DEFAULT_NAMES)
    return DEFAULT_NAMES
