"""What has happened since the app was last open."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.settings import Settings
from tpu_tui.storage import write_record

FORMAT = 1
_FIRST_VISIT_SECONDS = 86400
_NAMED = 2
# Both in the order in which they are told.
_TROUBLES = {
    "kept": "kept:",
    "interrupted": "job interrupted on",
    "unwatched": "no longer watched:",
    "run_failed": "run failed on",
    "stalled": "run stalled on",
    "failed": "trouble with",
    "stood_down": "stopped watching",
    "notify_failed": "could not notify about",
    "preempted": "preempted:",
}
BAD_EVENTS = frozenset({*_TROUBLES, "login"})
_WORDS = _TROUBLES | {
    "recovered": "recovered:",
    "run_restarted": "run restarted on",
    "run_finished": "run finished on",
    "expired": "out of time:",
    "stopped": "stopped:",
    "deleted": "deleted:",
    "created": "created:",
}


@dataclass(frozen=True)
class _LastOpen:
    time: float


class Recap:
    """Make one when the app opens. Every call blocks on the disk, and none raises."""

    def __init__(self, settings: Settings) -> None:
        self._path = history.folder(settings) / "last-open.json"
        try:
            self.since = codec.read(_LastOpen, self._path, FORMAT).time
        except (OSError, TpuTuiError):
            self.since = time.time() - _FIRST_VISIT_SECONDS
        if not 0 < self.since <= time.time():
            self.since = time.time() - _FIRST_VISIT_SECONDS

    def still_open(self) -> None:
        """Call it on leaving, and every minute or so in case the app is killed."""
        with suppress(OSError):
            write_record(self._path, FORMAT, {"time": time.time()})


def summed_up(events: Sequence[Event]) -> str:
    """Such as "run failed on a; preempted: b (2 times); recovered: b". May be empty."""
    parts = []
    for kind, words in _WORDS.items():
        found = [event for event in events if event.event == kind]
        names = [ref.name for ref in dict.fromkeys(event.ref for event in found)]
        if not names:
            continue
        who = ", ".join(names) if len(names) <= _NAMED else f"{len(names)} TPUs"
        times = f" ({len(found)} times)" if len(found) > len(names) else ""
        parts.append(f"{words} {who}{times}")
    return "; ".join(parts)


def clock_time(moment: float) -> str:
    """Local time: `03:12` today, `Thu 23:10` within the week, else `Dec 02 23:10`."""
    then = datetime.fromtimestamp(moment)
    days = (date.today() - then.date()).days
    return then.strftime("%H:%M" if days == 0 else "%a %H:%M" if 0 < days < 7 else "%b %d %H:%M")
