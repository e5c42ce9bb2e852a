"""Waiting within one call, for a quick change. Jobs have their own, durable, wait."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from tpu_tui.clock import Clock
from tpu_tui.cloud.failures import failure
from tpu_tui.cloud.source import Operation
from tpu_tui.errors import CloudError, Failure
from tpu_tui.settings import Settings

T = TypeVar("T")
_POLLS_PER_LOOK = 5
_BUSY_TRIES = 10


class Waits:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._project, self._clock = settings.project, clock
        self.pause = min(1.0, settings.poll_interval)

    def tries(self, most: int) -> Iterator[int]:
        """Numbered from 1, with a pause between them."""
        for number in range(1, most + 1):
            yield number
            self._clock.sleep(self.pause)

    def finish(self, poll: Callable[[], Operation], shows: Callable[[], bool], patience: float) -> None:
        """Block until an operation has ended, and raise its error.

        `shows` says whether the resource itself shows the change, which is as good as the operation's end.
        """
        trouble = ""
        for polls, _ in enumerate(self._clock.turns(patience, self.pause), 1):
            try:
                state = poll()
            except CloudError as error:  # which says nothing of the outcome
                state, trouble = Operation(), f" The last error: {error.message}"
            if state.error:
                raise state.error
            if state.done or (polls % _POLLS_PER_LOOK == 0 and _surely(shows)):
                return
        if not shows():
            raise failure(Failure.OUTAGE, f"Google has not finished the change.{trouble}", self._project)

    def until_not_busy(self, write: Callable[[], T], pause: float) -> T:
        """Repeat a write that someone else's got in the way of."""
        for _ in range(_BUSY_TRIES - 1):
            try:
                return write()
            except CloudError as error:
                if error.kind is not Failure.BUSY:
                    raise
            self._clock.sleep(pause)
        return write()


def _surely(shows: Callable[[], bool]) -> bool:
    try:
        return shows()
    except CloudError as error:
        if not error.transient:
            raise
        return False
