"""The copies of logs on this machine: writing, capping and reading them."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import SETUP, WHOLE, Extent, Mark, Piece, Position, run_id
from tpu_tui.remote.logs.merge import Merger
from tpu_tui.remote.worker import times
from tpu_tui.remote.worker.logs import CHUNK, tail_start
from tpu_tui.settings import Settings
from tpu_tui.storage import (
    file_key,
    lock_file,
    lock_waits,
    private_dir,
    state_dir,
    sync_to_disk,
    unreadable_file,
    write_record,
)

# The copy of one worker's log of one run: a folder of plain files, each named by its offset in the log.
#
# A file's name and size say how far the copy has got, so no crash can leave the two at odds.


class Segments:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def spans(self) -> list[tuple[int, int]]:
        """Where each segment starts and ends, in order."""
        spans = []
        for start in self._starts():
            with suppress(FileNotFoundError):
                spans.append((start, start + self._log(start).stat().st_size))
        return spans

    def end(self) -> int:
        return self._last()[1]

    def append(self, start: int, data: bytes, marks: list[Mark], segment_size: int) -> None:
        """Add whatever of `data` lies beyond the end. A later `start` leaves a gap. Hold the lock."""
        private_dir(self.folder)
        segment, end = self._last()
        if start > end:
            segment = end = start
            self._write(segment, b"")
        while end < start + len(data):
            if end - segment >= segment_size:
                segment = end
            stop = min(start + len(data), segment + segment_size)
            within = [mark for mark in marks if end < mark[0] < stop]
            closing = next(at for size, at in marks if size >= stop)
            times.append(str(self._times(segment)), [*within, (stop, closing)])  # first: bytes need times
            self._write(segment, data[end - start : stop - start])
            end = stop

    def read(self, offset: int, most: int) -> tuple[int, bytes, list[Mark]]:
        """The first bytes that are held from `offset` on, with where they start and their marks."""
        spans = self.spans()
        for segment, end in spans:
            if end > offset and end > segment:
                start = max(offset, segment)
                with suppress(FileNotFoundError), self._log(segment).open("rb") as file:
                    data = os.pread(file.fileno(), min(most, end - start), start - segment)
                    written = os.fstat(file.fileno()).st_mtime
                    marks = times.covering(str(self._times(segment)), start, start + len(data), written)
                    return start, data, marks
        return max([offset, *(end for _, end in spans)]), b"", []

    def read_exactly(self, offset: int, size: int) -> bytes:
        """Across segments; a byte that is not held reads as zero."""
        found = b""
        while len(found) < size:
            start, data, _ = self.read(offset + len(found), size - len(found))
            if not data:
                break
            found = found.ljust(min(size, start - offset), b"\0") + data
        return found[:size].ljust(size, b"\0")

    def disk_size(self) -> int:
        return sum(entry.stat().st_size for entry in os.scandir(self.folder))

    def drop_oldest(self) -> int | None:
        """The bytes freed; None if only the last segment is left, which records how far the copy got."""
        starts = self._starts()
        if len(starts) < 2:
            return None
        freed = 0
        for path in (self._times(starts[0]), self._log(starts[0])):
            with suppress(FileNotFoundError):
                freed += path.stat().st_size
                path.unlink()
        return freed

    def _last(self) -> tuple[int, int]:
        starts = self._starts()
        return (starts[-1], starts[-1] + self._log(starts[-1]).stat().st_size) if starts else (0, 0)

    def _starts(self) -> list[int]:
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        return sorted(int(name[:-4]) for name in names if name.endswith(".log") and name[:-4].isdecimal())

    def _write(self, segment: int, data: bytes) -> None:
        with open(os.open(self._log(segment), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
            file.write(data)

    def _log(self, segment: int) -> Path:
        return self.folder / f"{segment:016d}.log"

    def _times(self, segment: int) -> Path:
        return self.folder / f"{segment:016d}.{times.FILE}"


# Finding and reading the copies of runs' logs: `logs/<scope>/<name>/<zone>/<run>/<worker>/`.


FORMAT = 1
RUN_FILE, END_FILE = "run.json", "end.json"


@dataclass(frozen=True)
class CopiedRun:
    ref: Ref
    tpu_id: str
    request: str  # the queued resource that it was a node of, if any
    run_id: str
    workers: int
    began: float  # by this machine's clock, as is the next
    first_copied: float  # for a run that was over by then, when it began
    timed: bool
    of_run: str = ""  # `run_id` is the start's; these two are from its tag
    attempt: int = 0


@dataclass(frozen=True)
class CopiedEnd:
    state: str
    code: int | None = None
    at: float | None = None
    cause: str = ""
    went_wrong: float | None = None
    used_chips: bool = False
    helper: bool = False


@dataclass(frozen=True)
class RunCopy:
    folder: Path
    run: CopiedRun

    @property
    def name(self) -> str:
        """In the form of a run's folder on a worker."""
        return f"{self.folder.name.partition('-')[0]}-{self.run.run_id}"

    @property
    def is_setup(self) -> bool:
        return self.run.run_id.startswith(SETUP)

    @property
    def failed(self) -> bool:
        return any(self.ending(worker).state == "failed" for worker in range(self.run.workers))

    @property
    def is_whole(self) -> bool:
        """From the first byte to the run's end, on every worker."""
        for worker in range(self.run.workers):
            spans = [(0, 0), *self.segments(worker).spans()]
            if self.ending(worker).state == "unknown" or any(a[1] != b[0] for a, b in pairwise(spans)):
                return False
        return True

    def was_emptied(self, worker: int) -> bool:
        """Then its offsets are not the worker's."""
        return _shift(self.segments(worker)) > 0

    def segments(self, worker: int) -> Segments:
        return Segments(self.folder / str(worker))

    def has(self, worker: int) -> bool:
        return self.segments(worker).folder.is_dir()

    def ending(self, worker: int) -> CopiedEnd:
        """The state is unknown if copying stopped before the run did."""
        with suppress(FileNotFoundError, TpuTuiError):
            return codec.read(CopiedEnd, self.segments(worker).folder / END_FILE, FORMAT)
        return CopiedEnd("unknown")

    def start_of(self, worker: int, extent: Extent) -> int:
        if extent.lines is None:
            return 0
        segments = self.segments(worker)
        spans = segments.spans() or [(0, 0)]
        held_from, size = spans[0][0], spans[-1][1]
        for (_, end), (start, _) in pairwise(spans):
            if start > end:
                held_from = start
        start = tail_start(segments.read_exactly, size, extent.lines, min(extent.size, size - held_from))
        return 0 if start == spans[0][0] else start  # from 0, a reader is told what was dropped

    def read(self, worker: int, offset: int) -> Piece:
        ending = self.ending(worker)  # first, so that a run that is reported as over has no output to come
        segments = self.segments(worker)
        start, data, marks = segments.read(offset, CHUNK)
        if start > offset:  # what is left of a line that was cut would mislead
            cut = data.find(b"\n") + 1
            start, data = start + cut, data[cut:]
            marks = [mark for mark in marks if mark[0] > start]
        tag = {"run": self.run.of_run, "attempt": self.run.attempt}
        return Piece(
            self.name,
            start,
            data,
            marks,
            max((end for _, end in segments.spans()), default=0),
            ending.state,
            ending.code,
            ending.at,
            timed=self.run.timed,
            dropped=start - offset,
            report=vars(ending) | {"tag": tag if self.run.of_run else None},
        )


def all_scopes_folder() -> Path:
    return state_dir() / "logs"


def tpu_folder(settings: Settings, ref: Ref) -> Path:
    return all_scopes_folder() / file_key(*settings.scope) / file_key(ref.name) / file_key(ref.zone)


def run_copies(settings: Settings, name: str | None = None) -> list[RunCopy]:
    """For this name, or for every name, in any zone, without the setups that went well. Oldest first."""
    scope = all_scopes_folder() / file_key(*settings.scope)
    copies = copies_under(scope, f"{'*' if name is None else file_key(name)}/*/*")
    return [copy for copy in copies if not copy.is_setup or copy.failed]


def copies_by_id(settings: Settings, start: str) -> list[RunCopy]:
    """Those of one start or setup, on whichever TPUs it was. Oldest first."""
    return copies_under(all_scopes_folder() / file_key(*settings.scope), f"*/*/*-{file_key(start)}")


def setup_id(run: str, attempt: int) -> str:
    return f"{SETUP}-{run}-{attempt}"


def copies_under(folder: Path, pattern: str = "*") -> list[RunCopy]:
    """A copy that is damaged, or that a newer tpu-tui wrote, is passed over and left alone."""
    found = []
    for path in folder.glob(f"{pattern}/{RUN_FILE}"):
        with suppress(FileNotFoundError, TpuTuiError):
            found.append(RunCopy(path.parent, codec.read(CopiedRun, path, FORMAT)))
    return sorted(found, key=lambda copy: copy.run.began)


# Adding to the copies of one TPU's logs, and keeping them within their cap.


_TOLD_OF_AN_END = ("cause", "went_wrong", "used_chips", "helper")
KEPT_RUNS = 300
OLD_SECONDS = 86_400  # a TPU is old once nothing has been copied from it for this long
OLD_CAPS = 5  # old TPUs' copies together may take this many times max_log_mb
_WRITTEN_BACK_SECONDS = 300  # the system has put older files on disk by itself
_MAX_SEGMENT = 8_000_000
_EMPTIED_FILE = "emptied.json"
_LOCK = "lock"
_LOCK_SECONDS = 30


@dataclass(frozen=True)
class Emptied:
    """A run emptied its log when the copy had got this far. The copy goes on from there."""

    offset: int


class CopyWriter:
    """Its methods block. Any number of writers, in any processes, may copy one TPU at once."""

    def __init__(self, settings: Settings, tpu: Tpu) -> None:
        self._tpu, self._folder = tpu, tpu_folder(settings, tpu.ref)
        self._cap = int(settings.max_log_mb * 1e6)
        self.kept_size = self._cap * 7 // 8  # the rest is room for what arrives between two trims
        self._segment_size = max(1, min(_MAX_SEGMENT, self._cap // (16 * max(1, len(tpu.workers)))))
        self._untrimmed = self._cap  # bytes added since the last trim; the first piece brings one

    def copied(self, worker: int, run: str) -> int | None:
        """How far the worker's log of this run has been copied; None if not at all."""
        with self._locked():
            segments = Segments(self._run_folder(run) / str(worker))
            return segments.end() - _shift(segments) if segments.folder.is_dir() else None

    def add(self, worker: int, piece: Piece) -> RunCopy:
        with self._locked():
            copy = self._copy_for(piece)
            segments = copy.segments(worker)
            shift = _shift(segments)
            if piece.emptied and segments.end() - shift > piece.size:  # else another writer has seen to it
                shift = segments.end()
                write_record(segments.folder / _EMPTIED_FILE, FORMAT, codec.encode(Emptied(shift)))
            marks = [(size + shift, at) for size, at in piece.marks]
            segments.append(piece.start + shift, piece.data, marks, self._segment_size)
            told = {key: piece.report[key] for key in _TOLD_OF_AN_END if key in piece.report}
            ending = CopiedEnd(piece.state, piece.code, piece.ended, **told)
            if piece.last and piece.state != "running" and ending != copy.ending(worker):
                write_record(segments.folder / END_FILE, FORMAT, codec.encode(ending))
            self._untrimmed += len(piece.data) + 16 * len(piece.marks)
            if self._untrimmed > self._cap // 16:
                self._trim()
        return copy

    def sync(self) -> None:
        """After this, a power cut loses nothing."""
        with self._locked():
            self._trim()
            for path in self._folder.rglob("*"):
                if time.time() - path.stat().st_mtime < _WRITTEN_BACK_SECONDS:
                    sync_to_disk(path)

    def forget_old_tpus(self) -> None:
        """In every project, the least recently copied first."""
        used = {}
        for lock in all_scopes_folder().glob(f"*/*/*/{_LOCK}"):
            with suppress(OSError):
                used[lock.parent] = lock.stat().st_mtime
        room = OLD_CAPS * self._cap
        for folder in sorted(used, key=used.__getitem__, reverse=True):
            if folder != self._folder and time.time() - used[folder] > OLD_SECONDS:
                with suppress(OSError):
                    room -= _disk_size(folder)
                    if room < 0:
                        shutil.rmtree(folder)
                        folder.parent.rmdir()  # unless the name has copies in another zone

    @contextmanager
    def _locked(self) -> Iterator[None]:
        busy = TpuTuiError(f"Another tpu-tui is stuck copying logs to {self._folder}.", "See: tpu-tui jobs")
        try:
            with lock_file(self._folder / _LOCK) as lock:
                for pause in lock_waits(lock, _LOCK_SECONDS, busy):
                    time.sleep(pause)
                os.utime(lock)
                yield
        except OSError as error:
            raise TpuTuiError(
                f"Cannot write to {self._folder}: {error.strerror}.", "Check the disk's free space."
            ) from error

    def _run_folder(self, run: str) -> Path:
        """A deploy that is tried again keeps its run's id, even on a recreated TPU."""
        instance = hashlib.sha256(self._tpu.id.encode()).hexdigest()[:8]
        return self._folder / f"{instance}-{file_key(run_id(run))}"

    def _copy_for(self, piece: Piece) -> RunCopy:
        folder, now = self._run_folder(piece.run), time.time()
        with suppress(FileNotFoundError):
            return RunCopy(folder, codec.read(CopiedRun, folder / RUN_FILE, FORMAT))
        began = now - piece.age
        first_copied = now if piece.state == "running" else began
        tpu = self._tpu
        run = CopiedRun(
            tpu.ref,
            tpu.id,
            tpu.queued_resource,
            run_id(piece.run),
            len(tpu.workers),
            began,
            first_copied,
            piece.timed,
            *((piece.tag.run, piece.tag.attempt) if piece.tag else ("", 0)),
        )
        write_record(folder / RUN_FILE, FORMAT, codec.encode(run))
        self._untrimmed = self._cap
        return RunCopy(folder, run)

    def _trim(self) -> None:
        """Earlier runs give way first, down to half of the room, so that the last one's end survives."""
        self._untrimmed = 0
        if not (runs := copies_under(self._folder)):
            return
        *earlier, latest = runs
        sizes = {copy.folder: _disk_size(copy.folder) for copy in runs}
        latest_size = sizes.pop(latest.folder)
        room = max(self.kept_size // 2, self.kept_size - latest_size)
        later = sum(not copy.is_setup for copy in runs)
        for copy in earlier:
            excess = sum(sizes.values()) - room
            freed = _shorten(copy, excess)
            sizes[copy.folder] -= freed
            if freed < excess or later > KEPT_RUNS:
                shutil.rmtree(copy.folder)
                sizes[copy.folder] = 0
            later -= not copy.is_setup
        _shorten(latest, latest_size + sum(sizes.values()) - self.kept_size)


def _shift(segments: Segments) -> int:
    """What turns an offset in the worker's log into one in the copy."""
    try:
        return codec.read(Emptied, segments.folder / _EMPTIED_FILE, FORMAT).offset
    except FileNotFoundError:
        return 0


def _shorten(copy: RunCopy, excess: int) -> int:
    """Free that much, if it can be done, from the start of the longest logs. Returns the bytes freed."""
    if excess <= 0:
        return 0
    logs = [copy.segments(worker) for worker in range(copy.run.workers) if copy.has(worker)]
    sizes = {segments: segments.disk_size() for segments in logs}
    freed = 0
    while sizes and freed < excess:
        longest = max(sizes, key=sizes.__getitem__)
        if (size := longest.drop_oldest()) is None:
            del sizes[longest]
        else:
            sizes[longest] -= size
            freed += size
    return freed


def _disk_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


# Reading copies into a log, as a follower reads workers.


def replay(
    copies: Sequence[RunCopy], log: LogBuffer, workers: Iterable[int], extent: Extent = WHOLE
) -> Iterator[None]:
    """Feed `log` these runs, oldest first, from where it left off. It yields after each small step."""
    merger = Merger(log, copies[-1].run.ref.name, workers)
    try:
        unread = {
            worker: _pieces(copies, worker, merger.position(worker), extent) for worker in merger.awaited
        }
        while awaited := merger.awaited:
            for worker in awaited:
                if piece := next(unread[worker], None):
                    merger.add(worker, merger.position(worker), piece, more=True)
                else:
                    merger.excuse(worker)
            while merger.deliver():
                yield
    except OSError as error:
        if error.filename is None:  # not from a copy, but from printing
            raise
        raise unreadable_file(error) from error


def _pieces(copies: Sequence[RunCopy], worker: int, position: Position, extent: Extent) -> Iterator[Piece]:
    # Listed first: a worker's next run is begun only once its last one is home.
    held = [copy for copy in copies if copy.has(worker)]
    names = [copy.name for copy in held]
    for copy in held[names.index(position.run) if position.run in names else 0 :]:
        offset = position.offset if copy.name == position.run else copy.start_of(worker, extent)
        goal = None
        while goal is None or offset < goal:
            piece = copy.read(worker, offset)
            goal = piece.size if goal is None else goal
            offset = piece.end
            yield piece
            if piece.last:
                break
