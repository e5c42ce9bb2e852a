"""All of a project's runs, quickly. The records are the truth; the index only saves reading them again."""

import json
import os
import threading
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tpu_tui import __version__
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.ledger.rows import RunRow, Standing, Watches, row_of, standing_of
from tpu_tui.ops.records.curves import Latest, read_latest
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.storage import cache_dir, file_key, unreadable_file, write_atomic

_FULL_LOOK_SECONDS = 10.0  # between looks at the runs that are over
_COARSEST_STAMP = 2 * 10**9  # nanoseconds within which a folder can change twice and keep one time


class _Going(NamedTuple):
    """A run whose row also depends on its job, and on the time."""

    stamp: int
    run: Run
    latest: Latest


class RunIndex:
    """Keep one, and ask it often: a run that has not changed costs next to nothing. Every call blocks.

    Each write to a record replaces a file, and so moves its folder's time, which is the stamp.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._settings = session, session.settings
        self.folder = Runs(session.settings).folder
        self.problems: dict[str, TpuTuiError] = {}  # by id: the records that could not be read
        self._file = cache_dir() / "runs" / f"{file_key(*session.settings.scope)}.json"
        self._rows: dict[str, RunRow] = {}
        self._settled: dict[str, int] = {}  # their stamps; one with no command has no row
        self._going: dict[str, _Going] = {}
        self._watches = Watches()
        self._sorted: list[RunRow] | None = None
        self._unsaved = False
        self._full_look: tuple[float, int] | None = None  # when, and the stamp of `folder` then
        self._lock = threading.Lock()

    def rows(self, since: float | None = None) -> list[RunRow]:
        """Newest first; with `since`, those not over by then. An unchanged row is the same object."""
        with self._lock:
            self._refresh()
            if self._sorted is None:
                self._sorted = sorted(self._rows.values(), key=attrgetter("created", "id"), reverse=True)
            if since is None:
                return self._sorted
            return [row for row in self._sorted if row.ended is None or row.ended >= since]

    def unwatched(self) -> list[tuple[Run, RunRow]]:
        """Those whose end only a look at their TPUs can tell."""
        with self._lock:
            self._refresh()
            going = [(each.run, self._rows[name]) for name, each in self._going.items() if name in self._rows]
        return [(run, row) for run, row in going if row.tpu_id and not (row.watched or row.over)]

    def records(self, since: float) -> list[Run]:
        """All that can have had a TPU since then, those with no command too."""
        with self._lock:
            self._refresh()
            runs = [each.run for each in self._going.values()]
            changed = [name for name, stamp in self._settled.items() if stamp >= since * 1e9]
        for name in changed:
            with suppress(OSError, TpuTuiError):
                runs.append(Run(self.folder / name))
        return runs

    def standing(self, run: Run) -> Standing:
        return standing_of(self._settings, run, self._watches.of(run), self._session.clock.now())

    def whole(self, row: RunRow) -> tuple[Run, RunRow, Standing]:
        """Its record, and its row again, so that all three agree."""
        with self._lock:
            known = self._going.get(row.id) or self._record(row.id, 0)
            standing = self.standing(known.run)
            return known.run, row_of(self._settings, known.run, known.latest, standing), standing

    def look_again(self) -> None:
        """After changing a run that may have been over."""
        if self._full_look:
            self._full_look = (0.0, 0)

    def _refresh(self) -> None:
        if self._full_look is None:
            self._load()
        self._watches.look_again()
        looked, stamp = self._full_look or (0.0, 0)
        now = _stamp(self.folder)
        if now and now == stamp and time.monotonic() - looked < _FULL_LOOK_SECONDS:
            self._take_in((name, _stamp(self.folder / name)) for name in list(self._going))
        else:
            self._full_look = (time.monotonic(), now)
            stamps = self._stamps()
            for name in (self._settled.keys() | self._going.keys() | self.problems.keys()) - stamps.keys():
                self._forget(name)
            self._take_in(stamps.items())
        if self._unsaved:
            self._save()

    def _stamps(self) -> dict[str, int]:
        stamps, young = {}, time.time_ns() - _COARSEST_STAMP
        try:
            with os.scandir(self.folder) as entries:
                for entry in entries:
                    try:
                        stamp = entry.stat().st_mtime_ns
                    except OSError:  # pruned just now
                        continue
                    stamps[entry.name] = stamp if stamp < young else 0
        except FileNotFoundError:
            pass
        except OSError as error:
            raise unreadable_file(error) from error
        return stamps

    def _take_in(self, stamps: Iterable[tuple[str, int]]) -> None:
        for name, stamp in stamps:
            if not stamp or self._settled.get(name) != stamp:
                try:
                    self._read(name, stamp)
                except (FileNotFoundError, NotADirectoryError):  # it is being written, or removed
                    self._forget(name)
                except (OSError, TpuTuiError) as error:
                    self._forget(name)
                    self.problems[name] = error if isinstance(error, TpuTuiError) else unreadable_file(error)

    def _read(self, name: str, stamp: int) -> None:
        known = self._going.get(name)
        if not (known and stamp and known.stamp == stamp):
            known = self._record(name, stamp)
        if (
            (watch := self._watches.of(known.run))
            and watch.progress.status != "running"
            and not known.run.status.outcome
        ):
            known = self._record(name, stamp)  # its job may have ended it just now
        self._going[name], standing = known, self.standing(known.run)
        self.problems.pop(name, None)
        if known.run.spec.command:
            row, settled = row_of(self._settings, known.run, known.latest, standing), standing.settled
            if row != self._rows.get(name):
                self._rows[name], self._sorted = row, None
        else:
            settled = all(tenure.ended is not None for tenure in known.run.status.tenures)
        if settled and stamp:
            self._settled[name], self._unsaved = stamp, True
            self._going.pop(name, None)
        else:
            self._settled.pop(name, None)

    def _record(self, name: str, stamp: int) -> _Going:
        return _Going(stamp, Run(self.folder / name), read_latest(self.folder / name))

    def _forget(self, name: str) -> None:
        self._unsaved |= self._settled.pop(name, None) is not None
        self._going.pop(name, None)
        self.problems.pop(name, None)
        if self._rows.pop(name, None):
            self._sorted = None

    # The file: a checksum of all that its rows rest on, and then those of the settled runs.

    def _checksum(self, body: bytes) -> bytes:
        basis = (__version__, RunRow._fields, self._settings.prices, self._settings.free_zones)
        return b"%d" % zlib.crc32(body, zlib.crc32(repr(basis).encode()))

    def _load(self) -> None:
        with suppress(OSError):
            checksum, _, body = self._file.read_bytes().partition(b"\n")
            if checksum == self._checksum(body):
                self._settled, rows = json.loads(body)
                self._rows = {row[0]: RunRow._make(row) for row in rows}

    def _save(self) -> None:
        self._unsaved = False
        rows = [row for name, row in self._rows.items() if name in self._settled]
        body = json.dumps([self._settled, rows], separators=(",", ":")).encode()
        with suppress(OSError):
            write_atomic(self._file, self._checksum(body) + b"\n" + body)


def _stamp(folder: Path) -> int:
    """0 if it cannot be relied on."""
    try:
        stamp = folder.stat().st_mtime_ns
    except OSError:
        return 0
    return stamp if time.time_ns() - stamp > _COARSEST_STAMP else 0
