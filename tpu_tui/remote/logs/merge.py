"""Putting the pieces of several workers' logs into one log, in the order in which they were written."""

import heapq
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tpu_tui.remote.logs.buffer import RUN_STREAM, LogBuffer
from tpu_tui.remote.logs.lines import SETUP, Piece, Position, run_id
from tpu_tui.text import one_line

TURN_SECONDS = 0.005  # merging on an event loop gives way this often, so that keys are answered


class _Step(NamedTuple):
    """Bytes that were written at one time. A piece's last step has none, and stands for the run's state."""

    at: float
    piece: Piece
    start: int
    end: int


class Merger:
    """Holds a worker's lines back while another worker may yet bring older ones.

    It holds only what it is given, so a reader that waits for `wants` uses two pieces for each worker.
    """

    def __init__(self, log: LogBuffer, tpu_name: str, workers: Iterable[int]) -> None:
        self._log, self._tpu_name = log, tpu_name
        self._steps: dict[int, deque[_Step]] = {worker: deque() for worker in workers}
        self._heads: list[tuple[float, int]] = []  # a heap: when each worker's next step was written
        self._behind = set(self._steps)  # those that have more to bring
        self._starved = set(self._steps)  # those of them that have no step here
        self._delivered = {worker: self._logged(worker) for worker in self._steps}
        self._asked = dict(self._delivered)

    @property
    def awaited(self) -> list[int]:
        """The workers that hold the others back."""
        return list(self._starved)

    @property
    def holds_any(self) -> bool:
        return bool(self._heads)

    def position(self, worker: int) -> Position:
        """Where the worker's next piece begins."""
        return self._asked[worker]

    def holds(self, worker: int) -> bool:
        return bool(self._steps[worker])

    def wants(self, worker: int) -> bool:
        """Whether at most one piece of this worker's is waiting."""
        steps = self._steps[worker]
        return not steps or steps[0].piece is steps[-1].piece

    def add(self, worker: int, asked: Position, piece: Piece, *, more: bool) -> bool:
        """False if the piece is not needed, since another reader of this log got there first."""
        if asked != self._asked[worker]:
            return False
        self._asked[worker] = piece.after(asked)
        steps, start, at = self._steps[worker], piece.start, 0.0
        was_empty = not steps
        for end, at in piece.marks:
            steps.append(_Step(at, piece, start, end))
            start = end
        if piece.last:
            at = max(at, piece.ended or 0)
        steps.append(_Step(at, piece, start, start))
        if was_empty:
            heapq.heappush(self._heads, (steps[0].at, worker))
        self.excuse(worker)
        if more:
            self._behind.add(worker)
        return True

    def excuse(self, worker: int) -> None:
        """Do not wait for this worker, until it next brings a piece."""
        self._behind.discard(worker)
        self._starved.discard(worker)

    def deliver(self) -> bool:
        """Feed the oldest step to the log. False if there is none, or an older one may come."""
        if self._starved or not self._heads:
            return False
        _, worker = heapq.heappop(self._heads)
        steps = self._steps[worker]
        if self._logged(worker) == self._delivered[worker]:
            self._take(worker, steps.popleft())
        else:
            steps.clear()
            self._asked[worker] = self._delivered[worker] = self._logged(worker)
            self._behind.discard(worker)
        if steps:
            heapq.heappush(self._heads, (steps[0].at, worker))
        elif worker in self._behind:
            self._starved.add(worker)
        return True

    def _logged(self, worker: int) -> Position:
        return self._log.positions.get(worker) or Position()

    def _take(self, worker: int, step: _Step) -> None:
        log, piece, before = self._log, step.piece, self._delivered[worker]
        if piece.run != before.run:
            self._begin(worker, piece)
            before = Position(piece.run)
        if step.start < before.offset:
            finish(log, worker)
            log.note("the run emptied its log file", worker)
        elif step.start > before.offset:
            self._pass_over(worker, piece, before)
        if step.end > step.start:
            data = piece.data[step.start - piece.start : step.end - piece.start]
            log.feed(worker, data, RUN_STREAM, step.at if piece.timed else 0)
            now = Position(piece.run, step.end, before.seen)
        else:
            now = piece.after(before)
            if now.seen != before.seen:
                self._announce(worker, piece)
        log.positions[worker] = self._delivered[worker] = now

    def _begin(self, worker: int, piece: Piece) -> None:
        run = piece.run
        finish(self._log, worker)
        begun = {run_id(position.run) for position in self._log.positions.values()}
        if run and run_id(run) not in begun:
            self._log.run_start = self._log.window.end
            self._log.opened_late.clear()
            self._log.begin(f"{_title(piece)} on {self._tpu_name}")

    def _pass_over(self, worker: int, piece: Piece, before: Position) -> None:
        log = self._log
        finish(log, worker)
        if piece.dropped:
            log.note(f"… {piece.dropped:,} bytes dropped here, to stay within max_log_mb", worker)
            return
        if before.offset:
            log.note(f"… {piece.start - before.offset:,} bytes skipped here, to catch up", worker)
        log.opened_late.add(worker)
        log.whole_from = log.window.end

    def _announce(self, worker: int, piece: Piece) -> None:
        if piece.state in ("running", "none", "unknown"):
            return
        finish(self._log, worker)
        cause, since = one_line(piece.report.get("cause", "")), piece.report.get("went_wrong")
        if piece.state == "failed":
            self._log.fail(worker, f"exited with code {piece.code}", piece.ended, cause, since)
        elif piece.state == "ended" and piece.report.get("helper"):
            self._log.note("only idle processes are left", worker, piece.ended or 0)
        elif piece.state == "ended":
            self._log.fail(worker, "ended with no sign of success", piece.ended, cause, since)
        elif piece.state == "killed" and cause and "KeyboardInterrupt" not in cause:
            self._log.fail(worker, "raised an exception, and was killed", piece.ended, cause, since)
        elif piece.state == "lost":
            self._log.fail(worker, "the run was lost, with no exit code")
        else:
            self._log.note(
                "stopped by a deploy" if piece.state == "replaced" else piece.state, worker, piece.ended or 0
            )


def _title(piece: Piece) -> str:
    """By the run's id, which commands take. A start from before runs had ids has only its own."""
    start, tag = run_id(piece.run), piece.tag
    which = start.removeprefix(SETUP) if tag is None else tag.run
    if tag and tag.attempt > 1:
        which += f", attempt {tag.attempt},"
    return f"Setup of run {which}" if start.startswith(SETUP) else f"Run {which}"


def finish(log: LogBuffer, worker: int) -> None:
    """No more of the worker's run will be read, so its unfinished line is final."""
    log.finish(worker, RUN_STREAM)
