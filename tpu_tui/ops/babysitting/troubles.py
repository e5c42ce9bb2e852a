"""Saying why a babysitter is waiting or failing: always in its row, and once as a notification."""

import os
import time
from contextlib import suppress

from tpu_tui.clock import awake
from tpu_tui.ops.execution.context import Work
from tpu_tui.text import time_left

_LONGEST_BACKOFF = 20  # intervals
_SHORTEST_GAP = 3.0  # seconds


class Troubles:
    def __init__(self, work: Work, interval: float) -> None:
        self._work, self._interval = work, interval
        self._since: dict[str, float] = {}
        self._told: set[str] = set()
        self._retry_at = 0.0
        self.failures = 0  # of our own attempts to act, in a row
        self.last_failure = ""
        self._heartbeat = work.job.folder / f"watched-{work.number}"
        self._last_look: tuple[float, float] | None = None  # by the wall clock, and by `awake`
        with suppress(OSError):
            self._last_look = (self._heartbeat.stat().st_mtime, awake())

    def report(self, topic: str, event: str, text: str, *, after: float = 0) -> None:
        """Notify once a trouble of this topic has lasted `after` seconds, and not again until it is over."""
        now = awake()
        lasted = now - self._since.setdefault(topic, now)
        if lasted >= after and topic not in self._told:
            self._told.add(topic)
            self._work.alert(event, text)

    def over(self, topic: str) -> None:
        self._since.pop(topic, None)
        self._told.discard(topic)

    def failed(self, text: str) -> None:
        """Something that we tried did not work, so the next try waits longer."""
        self.failures, self.last_failure = self.failures + 1, text
        self._retry_at = awake() + self._interval * min(2 ** min(self.failures - 1, 5), _LONGEST_BACKOFF)
        self.report("acting", "failed", text)

    def succeeded(self) -> None:
        self.failures, self.last_failure, self._retry_at = 0, "", 0.0
        self.over("acting")

    @property
    def backing_off(self) -> bool:
        return awake() < self._retry_at

    def note_gap(self) -> None:
        """Say for how long nothing was watched, if this machine slept or this job lay interrupted."""
        before, self._last_look = self._last_look, (time.time(), awake())
        with suppress(OSError):
            os.close(os.open(self._heartbeat, os.O_WRONLY | os.O_CREAT, 0o600))
            os.utime(self._heartbeat)
        if before is None:
            return
        gap = (self._last_look[0] - before[0]) - (self._last_look[1] - before[1])
        if gap > max(2 * self._interval, _SHORTEST_GAP):
            name = self._work.progress.task.ref.name
            text = f"Nothing watched {name} for {time_left(gap)}: this machine slept, or the job was down."
            self._work.alert("unwatched", text, notify_user=False)
