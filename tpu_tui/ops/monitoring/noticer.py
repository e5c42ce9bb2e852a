"""Noticing what has happened, and summing it up."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime

from tpu_tui import codec
from tpu_tui.cloud.audit import End, related_names
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Phase, Ref, Tpu
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import Event
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.ops.session import Session
from tpu_tui.remote.status import name_workers, verdict
from tpu_tui.remote.telemetry.readings import FAILED_STATES, Activity
from tpu_tui.settings import Settings
from tpu_tui.storage import write_record
from tpu_tui.text import plural, short_duration

# What an open app sees happen, turned into history. Its calls block on the disk or the network.


_OLDEST_NEWS = 7 * 86400
_SLACK = 60.0  # between Google's clock and ours
_LAG = 15.0  # by which a listing can trail what a job has reported
_ASKS_A_MINUTE = 20  # of the 60 that the audit log allows the whole project
_UNEXPLAINED = "vanished: it was preempted, or deleted from elsewhere"
_RUN_EVENTS = {
    "finished": "run_finished",
    "failed": "run_failed",
    "lost": "run_failed",
    "ended": "run_failed",
    "killed": "run_killed",
}

_Row = tuple[str, Ref]  # a kind and a place


class Noticer:
    def __init__(self, settings: Settings, known: Snapshot, has_job: Callable[[Tpu], bool]) -> None:
        """`known` is the cached listing. What a job is working on, it reports itself."""
        self._settings, self._has_job = settings, has_job
        self._rows = {_row(tpu): tpu for tpu in (*known.nodes, *known.queued)}
        self._last = known
        self._seen_at = known.time  # None until there has been a listing to compare with
        self._missing: dict[_Row, float] = {}  # when each was last known to exist
        self._down: dict[Ref, float] = {}  # when each was found preempted
        self._session = Session(settings)
        self._asks: list[float] = []  # when the audit log was asked, within the last minute
        self._audit_failed = -math.inf
        self._runs_told: dict[Ref, tuple[str, str]] = {}

    def listed(self, snapshot: Snapshot) -> list[Event]:
        """Give it each poll's result. Returns the events that no one had recorded before."""
        last, self._last = self._last, snapshot
        if not snapshot.live or snapshot.time is None or (last.live and snapshot.time == last.time):
            return []
        events: list[Event | None] = []
        same = last.live and snapshot.nodes is last.nodes and snapshot.queued is last.queued
        if not same or self._missing:
            rows = {_row(tpu): tpu for tpu in (*snapshot.nodes, *snapshot.queued)}
            before, self._rows = self._rows, dict(rows)
            for row, tpu in before.items():
                if row not in rows:
                    events.append(self._absent(tpu, snapshot))
            for row, tpu in rows.items():
                self._missing.pop(row, None)
                old = before.get(row)
                if not last.live or old is None or (old.id, old.state) != (tpu.id, tpu.state):
                    events += self._changed(old, tpu)
        self._seen_at = snapshot.time
        return [event for event in events if event]

    def has_news(self, tpu: Tpu, activity: Activity) -> bool:
        """Whether `sampled` has anything to do. This one does not block."""
        if activity.run not in _RUN_EVENTS or activity.ended is None:
            return False
        # A preemption's notice also ends a run, so an end counts only once it has settled.
        settled = self._settings.settle_time <= activity.sampled - activity.ended < _OLDEST_NEWS
        return settled and self._runs_told.get(tpu.ref) != (activity.run_id, activity.run)

    def sampled(self, tpu: Tpu, activity: Activity) -> list[Event]:
        """A run's end is dated by its worker, so one in the night is recorded with its own time."""
        if not self.has_news(tpu, activity) or activity.run is None or activity.ended is None:
            return []
        self._runs_told[tpu.ref] = (activity.run_id, activity.run)
        since = min(activity.started or activity.ended, activity.ended - 1)
        message = _run_end(tpu, activity)
        event = self._tell(_RUN_EVENTS[activity.run], tpu.ref, message, since, activity.ended)
        return [event] if event else []

    def _absent(self, tpu: Tpu, snapshot: Snapshot) -> Event | None:
        row = _row(tpu)
        # One read is not the truth. And when many vanish at once, each waits for its turn at the audit log.
        if row not in self._missing or snapshot.is_stale(tpu) or (tpu.interruptible and not self._may_ask()):
            self._missing.setdefault(row, (self._seen_at or 0.0) - _LAG)
            self._rows[row] = tpu
            return None
        since = self._missing.pop(row)
        if self._has_job(tpu) or tpu.queued_resource:  # a request tells what became of its nodes
            return None
        return self._gone(tpu, since)

    def _gone(self, tpu: Tpu, since: float) -> Event | None:
        """A preemption and a person's delete look alike, so the audit log is asked which it was."""
        ref = _shown(tpu)
        if tpu.ended_by_user:  # that was the delete, and only the request was left
            since = min(since, tpu.created or since)
        if any(each.ref == ref and each.event == "deleted" for each in self._since(since)):
            return None
        end = self._end_of(tpu)
        if end and end.cause == "deleted":
            return self._deleted(ref, end, since)
        if tpu.phase not in (Phase.DEAD, Phase.STOPPED):  # else its end has been told
            if tpu.expired:
                return self._tell("expired", ref, f"{ref.name} has run its time, and is gone.", since)
            takeable = tpu.interruptible and not (tpu.is_request or tpu.being_created)
            if takeable and (taken := bool(end) or self._was_preempted(tpu)) is not False:
                self._down[ref] = time.time()
                what = "was preempted, and is gone" if taken else _UNEXPLAINED
                return self._tell("preempted", ref, f"{ref.name} {what}.", since)
        return self._tell("deleted", ref, f"{ref.name} is gone.", since)

    def _deleted(self, ref: Ref, end: End | None, since: float) -> Event | None:
        """Nothing, unless `end` shows a person's delete."""
        if end is None or end.cause != "deleted":
            return None
        message = f"{ref.name} was deleted by {end.by or 'someone whom the audit log does not name'}."
        return self._tell("deleted", ref, message, min(since, end.time), end.time)

    def _was_preempted(self, tpu: Tpu) -> bool | None:
        try:
            return self._session.source(tpu.kind).was_preempted(tpu)
        except TpuTuiError:
            return None

    def _may_ask(self) -> bool:
        self._asks = [asked for asked in self._asks if time.monotonic() - asked < 60]
        return len(self._asks) < _ASKS_A_MINUTE

    def _end_of(self, tpu: Tpu) -> End | None:
        # After a failure, each TPU would wait out a timeout in turn.
        if not self._may_ask() or time.monotonic() - self._audit_failed < 60:
            return None
        self._asks.append(time.monotonic())
        try:
            return self._session.how_it_ended(tpu.kind, tpu.ref, tpu.created, related_names(tpu))
        except TpuTuiError:
            self._audit_failed = time.monotonic()
            return None

    def _changed(self, old: Tpu | None, tpu: Tpu) -> list[Event | None]:
        ref, born = _shown(tpu), (tpu.created or self._seen_at or 0.0) - _SLACK
        if tpu.preempted:
            self._down.setdefault(ref, time.time())
            return [self._tell("preempted", ref, f"{ref.name} is {tpu.state}.", born + _SLACK)]
        if self._has_job(tpu):
            self._down.pop(ref, None)
            return []
        if ref in self._down:
            if not tpu.ready:
                return []
            return [self._tell("recovered", ref, f"{ref.name} is back.", self._down.pop(ref) - _LAG)]
        if self._seen_at is None:
            return []
        since = self._seen_at - _LAG
        if old is None or old.id != tpu.id:
            if tpu.queued_resource or born + 2 * _SLACK < self._seen_at:  # it was only out of sight
                return []
            message = (
                f"{ref.name} was {'requested' if tpu.is_request else 'created'}: {tpu.accelerator_type}."
            )
            deleted = self._deleted(ref, self._end_of(old), since) if old else None  # between two looks
            return [deleted, self._tell("created", ref, message, born, tpu.created)]
        if event := _transition(old, tpu):
            if event == "deleted" and (end := self._end_of(tpu)) and end.cause == "deleted":
                return [self._deleted(ref, end, since)]
            return [self._tell(event, ref, f"{ref.name} is {tpu.state}. {tpu.detail}".strip(), since)]
        return []

    def _since(self, moment: float) -> list[Event]:
        try:
            return history.read(self._settings, moment)
        except TpuTuiError:
            return []

    def _tell(
        self, what: str, ref: Ref, message: str, since: float, when: float | None = None
    ) -> Event | None:
        event = Event(when or time.time(), ref.zone, ref.name, what, message, noticed=True)
        return event if history.record_noticed(self._settings, event, since) else None


def _row(tpu: Tpu) -> _Row:
    return tpu.kind, tpu.ref


def _shown(tpu: Tpu) -> Ref:
    """A request for one TPU goes by that TPU's name, so that the two tell one story."""
    return Ref(tpu.zone, tpu.node_names[0]) if len(tpu.node_names) == 1 else tpu.ref


def _death_of(tpu: Tpu) -> str:
    """The event for a TPU that has died, in history and for `notify_command` alike."""
    if tpu.ended_by_user:
        return "deleted"
    return "preempted" if tpu.preempted else "expired" if tpu.expired else "failed"


def _transition(old: Tpu, new: Tpu) -> str:
    if old.phase is new.phase:
        return ""
    if new.dead or (new.expired and new.phase is Phase.STOPPED):
        return _death_of(new)
    if new.phase is Phase.STOPPED:
        return "expired" if new.expired else "stopped"
    return "started" if old.phase is Phase.STOPPED and new.phase in (Phase.COMING, Phase.READY) else ""


def _run_end(tpu: Tpu, activity: Activity) -> str:
    words = {"lost": "was lost", "killed": "was killed", "ended": "ended with no sign of success"}
    text = f"The run on {tpu.name} {words.get(str(activity.run), activity.run)}"
    failed = [run for run in activity.status.workers if run.state in FAILED_STATES]
    if activity.run == "failed" and any(run.cause for run in activity.status.workers):
        return f"{text}: {verdict([activity.status]).detail}"  # the worker that raised first
    if failed and len(activity.status.workers) > 1:
        text += f" on {name_workers(run.worker for run in failed)}"
    if code := next((run.code for run in failed if run.code), None):
        text += f" with code {code}"
    if activity.started and activity.ended:
        text += f" after {short_duration(activity.ended - activity.started)}"
    return f"{text}: {activity.last_line}" if failed and activity.last_line else f"{text}."


# What has happened since the app was last open.


FORMAT = 1
_FIRST_VISIT_SECONDS = 86400
_NAMED = 2
_OF_LAST_WORDS = {"finished": "run_finished", "failed": "run_failed"}
# Both in the order in which they are told: outcomes first.
_TROUBLES = {
    "run_failed": "run failed on",
    "kept": "kept:",
    "interrupted": "job interrupted on",
    "unwatched": "no longer watched:",
    "diverged": "run diverged on",
    "stalled": "run stalled on",
    "failed": "trouble with",
    "mirror_paused": "copying paused on",
    "stood_down": "stopped watching",
    "notify_failed": "could not notify about",
    "preempted": "preempted:",
}
BAD_EVENTS = frozenset({*_TROUBLES, "login"})
_WORDS = {
    "run_finished": "run finished on",
    **_TROUBLES,
    "recovered": "recovered:",
    "run_restarted": "run restarted on",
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


def outcomes_told_once(events: Sequence[Event]) -> list[Event]:
    """The end of a watch is the outcome of its run, unless that has been told already."""
    told, found = set(), []
    for event in events:
        kind = (
            _OF_LAST_WORDS.get(event_words(event.event, event.message))
            if event.event == "stood_down"
            else None
        )
        if kind is None:
            told.add((event.ref, event.event))
            found.append(event)
        elif (event.ref, kind) not in told:
            found.append(replace(event, event=kind))
    return found


def summed_up(events: Sequence[Event], *, named: bool = True) -> str:
    """Such as "run failed on a; preempted: b (2 times); recovered: b". May be empty."""
    parts = []
    for kind, words in _WORDS.items():
        found = [event for event in events if event.event == kind]
        names = [ref.name for ref in dict.fromkeys(event.ref for event in found)]
        if not names:
            continue
        who = ", ".join(names) if named and len(names) <= _NAMED else plural(len(names), "TPU")
        times = f" ({len(found)} times)" if len(found) > len(names) else ""
        parts.append(f"{words} {who}{times}")
    return "; ".join(parts)


def clock_time(moment: float) -> str:
    """Local time: `03:12` today, `Thu 23:10` within the week, else `Dec 02 23:10`."""
    then = datetime.fromtimestamp(moment)
    days = (date.today() - then.date()).days
    return then.strftime("%H:%M" if days == 0 else "%a %H:%M" if 0 < days < 7 else "%b %d %H:%M")
