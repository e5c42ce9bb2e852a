"""Time, and waiting. Neither of the two times that decide anything moves when someone sets the clock."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

_TICK = 0.25
_GLANCE = 0.1
_lock = threading.Lock()
_last_tick: float | None = None
_awake = 0.0
_COUNTS_SLEEP = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # macOS's monotonic clock does
_TOLERANCE = 5  # seconds: a reply's date is whole seconds, and has been on its way
_epoch = time.time() - time.clock_gettime(_COUNTS_SLEEP)
_checked = False


def now() -> float:
    """The date, by Google's clock once Google has answered. It goes on while this machine sleeps."""
    return _epoch + time.clock_gettime(_COUNTS_SLEEP)


def is_checked() -> bool:
    """Whether `now` rests on more than this machine's word."""
    return _checked


def from_header(date: str) -> float:
    """Raises ValueError."""
    from email.utils import parsedate_to_datetime  # by now the HTTP library has loaded it

    return parsedate_to_datetime(date).timestamp()


def check_against(date: str) -> None:
    """Take in the Date header of one of Google's replies."""
    global _epoch, _checked
    with suppress(ValueError):
        if abs(error := from_header(date) - now()) > _TOLERANCE:
            _epoch += error
        _checked = True


def awake() -> float:
    """For deadlines: it stands still while this process is suspended, since nothing was looked at then."""
    global _last_tick, _awake
    with _lock:
        now = time.monotonic()
        if _last_tick is None:
            threading.Thread(target=_tick, name="clock", daemon=True).start()
        else:
            _awake += min(now - _last_tick, 2 * _TICK)
        _last_tick = now
        return _awake


def _tick() -> None:
    while True:
        time.sleep(_TICK)
        awake()


class Clock:
    """What a session's work waits on. Tests pass in one that skips the waits."""

    def now(self) -> float:
        return now()

    def awake(self) -> float:
        return awake()

    def sleep(self, seconds: float, until: Callable[[], bool] | None = None) -> None:
        """With `until`, it ends within a moment of that coming true."""
        end = time.monotonic() + seconds
        while not (until and until()) and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _GLANCE) if until else left)

    def turns(self, patience: float, pause: float, until: Callable[[], bool] | None = None) -> Iterator[None]:
        """Of a loop that waits for something. The last one begins after the deadline."""
        deadline = self.awake() + patience
        while self.awake() < deadline:
            yield
            self.sleep(pause, until)
        yield


def backoff(first: float, failures: int, longest: float, *, spread: bool = False) -> float:
    """The wait after this many failures in a row. `spread` keeps many callers from trying again at once."""
    seconds = min(first * 2.0 ** min(max(failures - 1, 0), 30), longest)
    return seconds * random.uniform(0.5, 1) if spread else seconds
