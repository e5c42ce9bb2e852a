"""Runs transitions: generators that yield how long to wait before their next step."""

import heapq
import itertools
import threading
import time
import traceback
from collections.abc import Iterator

Transition = Iterator[float]
_TICK = 0.005


class Clock:
    """Each step runs under `lock`, the one lock of the whole simulated cloud."""

    def __init__(self, pace: float) -> None:
        self.lock = threading.Condition()
        self.holds: list[str] = []
        self._pace = pace
        self._due: list[tuple[float, int, Transition]] = []
        self._order = itertools.count()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="sim-clock", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self.lock:
            self._stopped = True
            self.lock.notify()
        self._thread.join()

    def advance(self, transition: Transition) -> None:
        """Take a step now, and schedule the next."""
        if (seconds := next(transition, None)) is not None:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), transition))
            self.lock.notify()

    def wait(self, seconds: float, *verbs: str) -> Transition:
        """Wait for `seconds` at full pace, and then for as long as one of the verbs is held."""
        yield _TICK + seconds * self._pace
        while any(verb in self.holds for verb in verbs):
            yield _TICK

    def _run(self) -> None:
        with self.lock:
            while not self._stopped:
                delay = self._due[0][0] - time.monotonic() if self._due else None
                if delay is None or delay > 0:
                    self.lock.wait(delay)
                    continue
                try:
                    self.advance(heapq.heappop(self._due)[2])
                except Exception:  # one broken transition must not freeze all others
                    traceback.print_exc()
