"""What the log pane shows in place of the live log: older lines, the previous run, or a copy."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.pieces import Extent

MOST_LINES = 200_000
_MOST_CHARACTERS = 40_000_000
_OPENING_LINES, _FEWEST_LINES = 2000, 200  # for the whole pod, and for each worker
_BYTES_PER_LINE = 250  # or a night's progress bar, which is one line, would be fetched whole
_GROWTH = 4

Read = Callable[[LogBuffer, Extent], Awaitable[object]]


def opening(workers: int) -> Extent:
    """How much of a log is read at first."""
    return _extent(max(_FEWEST_LINES, _OPENING_LINES // max(1, workers)))


@dataclass(eq=False)
class PastLog:
    """Going further back reads a longer tail afresh, so all workers' lines stay in time order."""

    read: Read
    label: str  # for the border; empty for the live run's own older lines
    lines: int  # of each worker's, at the last read
    key: str = ""  # the one that opened it, and closes it
    log: LogBuffer | None = None
    loading: bool = False

    @property
    def full(self) -> bool:
        return self.log is not None and (self.log.window.first > 0 or self.lines >= MOST_LINES)

    def deepen(self, shown: LogBuffer) -> None:
        by_worker = Counter(line.worker for line in shown.window.since(0))
        self.lines = min(MOST_LINES, _GROWTH * max([self.lines, *by_worker.values()]))

    async def load(self) -> None:
        log = LogBuffer(MOST_LINES, _MOST_CHARACTERS, keep_file=False)
        self.loading = True
        try:
            await self.read(log, _extent(self.lines))
            self.log = log
        finally:
            self.loading = False


def _extent(lines: int) -> Extent:
    return Extent(lines, lines * _BYTES_PER_LINE)
