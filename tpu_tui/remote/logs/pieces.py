"""A run's log as it is read, from a worker or from a copy: piece by piece, by byte offset."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Mark = tuple[int, float]  # the log had grown to this size by this time
ANY_SIZE = 1 << 62


class Position(NamedTuple):
    """How far one worker's log has been read."""

    run: str = ""  # the run's folder
    offset: int = 0
    seen: str = ""  # the run's state when its log was last read to the end


@dataclass(frozen=True)
class Extent:
    """Which part of the logs to read. By default, all of the latest run's."""

    lines: int | None = None  # only each worker's last ones
    size: int = ANY_SIZE  # and no more than this many bytes of them
    run_id: str = ""  # this run, and no later one


WHOLE = Extent()


@dataclass(frozen=True)
class Piece:
    run: str
    start: int
    data: bytes
    marks: list[Mark]  # for `data`; the last is at its end
    size: int  # of the whole log so far
    state: str
    code: int | None = None
    ended: float | None = None  # by the worker's clock, as the marks are
    age: float = 0  # seconds since the run began
    timed: bool = True  # else the marks are guesses, fit only for ordering
    latest: bool = True  # no run follows this one
    dropped: int = 0  # bytes before `start` that a copy does not hold
    emptied: bool = False  # the run has emptied its log, so offsets begin again
    report: dict[str, Any] = field(default_factory=dict)  # all that a worker said of the run

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    @property
    def last(self) -> bool:
        """Nothing more has been written to this log."""
        return self.end >= self.size

    def after(self, before: Position) -> Position:
        """Where a reader that was at `before` is, once it has this."""
        seen = before.seen if before.run == self.run else ""
        return Position(self.run, self.end, self.state if self.last else seen)


def run_id(folder: str) -> str:
    """The part of a run's folder name that all workers share."""
    return folder.partition("-")[2]
