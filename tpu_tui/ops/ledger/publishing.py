"""Keeping this machine's runs up to date in the team's bucket. Nothing that a run needs waits for it.

Any of our processes publishes whatever is owed, so one makes up for another's outage or death.
"""

import json
import os
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpu_tui import codec
from tpu_tui.clock import backoff
from tpu_tui.cloud.team_bucket import Outraced
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.published import HEARTBEAT_SECONDS, Published, object_name, published, text_of
from tpu_tui.ops.ledger.rows import RunRow
from tpu_tui.ops.session import Session
from tpu_tui.storage import file_key, lock_file, lock_waits, state_dir, write_record

FORMAT = 1
_LOOK_SECONDS = 10.0
_BACKLOG_SECONDS = 30 * 86400  # a run that was over before this is no news
_COMMAND_PATIENCE = 3.0
_LAST_WORD_PATIENCE = 60.0
_WRITE_GAP = 1.1  # Cloud Storage takes one write a second to a name
_TURN_PATIENCE = 30.0


class Sent(NamedTuple):
    name: str
    generation: int
    mark: int
    time: float


@dataclass(frozen=True)
class Outbox:
    sent: dict[str, Sent]  # by run


class Publisher:
    def __init__(self, session: Session, index: RunIndex) -> None:
        self._session, self._index, settings = session, index, session.settings
        self._file = state_dir() / "published" / f"{file_key(settings.team_bucket, *settings.scope)}.json"
        self._sent: dict[str, Sent] = {}
        self._stamp: tuple[int, int] | None = None
        self._marks: dict[str, tuple[RunRow, int]] = {}

    def publish(self, seconds: float = _TURN_PATIENCE / 2) -> None:
        """It blocks, and raises at the first trouble. What is left after `seconds` stays owed."""
        deadline = time.monotonic() + seconds
        if not self._session.settings.team_bucket or self._session.read_only:
            return
        self._recall()
        if not (next(self._owed(), None) or self._gone()):
            return
        busy = TpuTuiError("Another tpu-tui here is publishing runs, and is slow.")
        with lock_file(self._file.with_suffix(".lock")) as lock:
            for pause in lock_waits(lock, _TURN_PATIENCE, busy):
                time.sleep(pause)
            self._recall()  # the runs too are read again under the lock, so no write is older than the last
            try:
                for row, mark in self._owed():
                    if time.monotonic() < deadline:
                        self._send(row, mark)
                for run_id in self._gone():
                    if time.monotonic() < deadline:
                        self._withdraw(run_id)
            finally:
                write_record(self._file, FORMAT, codec.encode(Outbox(self._sent)))

    def _recall(self) -> None:
        """If the file is lost, each run is only written once more."""
        with suppress(OSError, TpuTuiError):
            found = os.stat(self._file)
            if (stamp := (found.st_ino, found.st_mtime_ns)) != self._stamp:
                self._sent, self._stamp = codec.read(Outbox, self._file, FORMAT).sent, stamp

    def _owed(self) -> Iterator[tuple[RunRow, int]]:
        """Those under way first. One heartbeat does for all of a job's runs that only wait."""
        now, rows = self._session.clock.now(), self._index.rows()
        live = [row for row in rows if row.watched or not row.over]

        def is_fresh(row: RunRow) -> bool:
            return row.id in self._sent and abs(now - self._sent[row.id].time) < HEARTBEAT_SECONDS

        heard = {row.job for row in live if row.watched and is_fresh(row)}
        for row in sorted(live, key=lambda row: row.state != "running"):
            if status := self._status(row):
                beats = row.watched and (row.state == "running" or row.job not in heard)
                if self._differs(row, mark := _mark(status)) or (beats and not is_fresh(row)):
                    heard.update([row.job] * row.watched)
                    yield row, mark
        for row in rows:
            is_news = row.id in self._sent or now - (row.ended or 0) < _BACKLOG_SECONDS
            if row.over and not row.watched and is_news:
                if self._marks.get(row.id, (None,))[0] is not row:
                    self._marks[row.id] = (row, _checksum(row))
                if self._differs(row, mark := self._marks[row.id][1]):
                    yield row, mark

    def _differs(self, row: RunRow, mark: int) -> bool:
        return row.id not in self._sent or self._sent[row.id].mark != mark

    def _gone(self) -> set[str]:
        """A run's record here is removed after a year, or at once if its deploy was refused."""
        unlisted = self._sent.keys() - {row.id for row in self._index.rows()}
        return {run_id for run_id in unlisted if not (self._index.folder / run_id).exists()}

    def _status(self, row: RunRow) -> Published | None:
        with suppress(OSError, TpuTuiError):  # the index names a record that cannot be read
            return published(*self._index.whole(row))
        return None

    def _send(self, row: RunRow, mark: int) -> None:
        """Always over a known generation, so a request that was given up on cannot land after a later one."""
        if (status := self._status(row)) is None:
            return
        bucket, name, text = self._session.team_bucket, object_name(row.id, row.created), text_of(status)
        generation = self._sent[row.id].generation if row.id in self._sent else 0
        self._sent[row.id] = Sent(name, generation, 0, 0)  # if the reply is lost, anything may be there
        try:
            entry = bucket.put(name, text, generation)
        except Outraced:
            try:
                entry = bucket.put(name, text, self._generation(name))
            except Outraced:
                return
        self._sent[row.id] = Sent(name, entry.generation, mark, self._session.clock.now())

    def _withdraw(self, run_id: str) -> None:
        name = self._sent[run_id].name
        with suppress(Outraced):
            if generation := self._generation(name):
                self._session.team_bucket.remove(name, generation)
        del self._sent[run_id]

    def _generation(self, name: str) -> int:
        entries = self._session.team_bucket.list(name, most=1).entries
        return next((entry.generation for entry in entries if entry.name == name), 0)


def _mark(status: Published) -> int:
    """Of what is worth a write at once. The time, the cost and the loss go with the next heartbeat."""
    seen = 0 if status.watched else status.until // HEARTBEAT_SECONDS
    causes, stays = [each.cause for each in status.attempts], [len(each.periods) for each in status.stays]
    steady = replace(status, until=seen, cost=None, metrics={}, attempts=(), stays=(), ended=None)
    return _checksum([codec.encode(steady), causes, stays])


def _checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode()) + 1


def publish_briefly(session: Session, index: RunIndex | None = None) -> str:
    """For a command, which must not be kept waiting. It returns what to tell the user, if anything."""
    if not session.settings.team_bucket:
        return ""
    publisher = Publisher(session, index or RunIndex(session))
    try:
        in_background(lambda: publisher.publish(_COMMAND_PATIENCE)).result(_COMMAND_PATIENCE + 1)
    except TimeoutError:
        why = "The team's bucket is slow to answer."
    except (OSError, TpuTuiError) as error:
        why = error.message if isinstance(error, TpuTuiError) else f"{error}."
    else:
        return ""
    return f"The team has yet to see the latest of your runs; `tpu-tui runs` tries again. {why}"


@contextmanager
def publishing(session: Session) -> Iterator[None]:
    """For a job's process: from a thread of its own, with a last word at the end."""
    over, publishers = threading.Event(), dict[str, Publisher]()

    def publish(seconds: float) -> bool:
        try:
            if bucket := session.follow_team_bucket():
                if bucket not in publishers:
                    own = Session(replace(session.settings, team_bucket=bucket), session.clock)
                    publishers[bucket] = Publisher(own, RunIndex(own))
                publishers[bucket].publish(seconds)
        except (OSError, TpuTuiError):
            return False
        return True

    def keep_up() -> None:
        failures, pause = 0, min(_LOOK_SECONDS, max(_WRITE_GAP, session.settings.babysit_interval))
        while not over.is_set():
            failures = 0 if publish(_LOOK_SECONDS) else failures + 1
            over.wait(backoff(pause, failures, HEARTBEAT_SECONDS / 2))
        if not publish(_LAST_WORD_PATIENCE):
            time.sleep(_WRITE_GAP)
            publish(_LAST_WORD_PATIENCE)

    thread = threading.Thread(target=keep_up, name="publishing", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(_LAST_WORD_PATIENCE)
