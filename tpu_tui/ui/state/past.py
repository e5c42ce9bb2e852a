"""The project's history as the screen shows it, and the summary of what happened while the app was shut."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.monitoring.recap import BAD_EVENTS, Recap, clock_time, summed_up
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.settings import Settings

_NOTE_OPEN_SECONDS = 60


class Summary(NamedTuple):
    since: str  # a clock time
    text: str
    troubling: bool


class Past:
    """`read` and `leave` block. They replace whole values, so the screen may look while they run."""

    def __init__(self) -> None:
        self.events: Sequence[Event] = ()  # newest first
        self.summary: Summary | None = None
        self.summary_seen = False
        self.caught_up: float | None = None  # when the first listing had been compared with the last one
        self._by_ref: dict[Ref, list[Event]] = {}
        self._recap: Recap | None = None
        self._read_from: object = None
        self._noted_open = time.monotonic()

    def about(self, tpu: Tpu) -> Sequence[Event]:
        """Newest first. A request's story includes its nodes', and a node's its request's."""
        refs = {*tpu.refs, Ref(tpu.zone, tpu.queued_resource)}
        found = [self._by_ref[ref] for ref in refs if ref in self._by_ref]
        if len(found) == 1:
            return found[0]
        return sorted((event for events in found for event in events), key=lambda event: -event.time)

    def read(self, settings: Settings) -> None:
        if not settings.project:
            return
        recap = self._recap = self._recap or Recap(settings)
        if time.monotonic() - self._noted_open > _NOTE_OPEN_SECONDS:
            self._noted_open = time.monotonic()
            self.leave()
        source = history.revision(settings)
        if source == self._read_from:
            return
        events = history.read(settings)
        by_ref = defaultdict(list)
        for event in reversed(events):
            by_ref[event.ref].append(event)
        self.events, self._by_ref, self._read_from = events[::-1], dict(by_ref), source
        # A run's end in the night is recorded when it is first sampled, but bears its own time.
        missed = [event for event in events if recap.since <= event.time <= (self.caught_up or time.time())]
        if text := summed_up(missed):
            troubling = any(event.event in BAD_EVENTS for event in missed)
            self.summary = Summary(clock_time(recap.since), text, troubling)

    def leave(self) -> None:
        """An app that never saw the fleet has told the user nothing, so it does not count as a visit."""
        if self._recap and self.caught_up:
            self._recap.still_open()
