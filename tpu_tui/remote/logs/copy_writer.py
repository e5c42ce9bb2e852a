"""Adding to the copies of one TPU's logs, and keeping them within their cap."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.logs import copies
from tpu_tui.remote.logs.copies import CopiedEnd, CopiedRun, RunCopy
from tpu_tui.remote.logs.pieces import Piece, run_id
from tpu_tui.remote.logs.segments import Segments
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, lock_file, lock_waits, sync_to_disk, write_record

_TOLD_OF_AN_END = ("cause", "went_wrong", "used_chips", "helper")
KEPT_RUNS = 50
OLD_SECONDS = 86_400  # a TPU is old once nothing has been copied from it for this long
OLD_CAPS = 5  # old TPUs' copies together may take this many times max_log_mb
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
        self._tpu, self._folder = tpu, copies.tpu_folder(settings, tpu.ref)
        self._cap = int(settings.max_log_mb * 1e6)
        self.kept_size = self._cap * 7 // 8  # the rest is room for what arrives between two trims
        self._segment_size = max(1, min(_MAX_SEGMENT, self._cap // (16 * max(1, len(tpu.workers)))))
        self._untrimmed = self._cap  # bytes added since the last trim; the first piece brings one

    def copied(self, worker: int, run: str) -> int | None:
        """How far the worker's log of this run has been copied; None if not at all."""
        with self._locked():
            segments = Segments(self._run_folder(run) / str(worker))
            return segments.end() - _shift(segments) if segments.folder.is_dir() else None

    def add(self, worker: int, piece: Piece) -> None:
        with self._locked():
            copy = self._copy_for(piece)
            segments = copy.segments(worker)
            shift = _shift(segments)
            if piece.emptied and segments.end() - shift > piece.size:  # else another writer has seen to it
                shift = segments.end()
                write_record(segments.folder / _EMPTIED_FILE, copies.FORMAT, codec.encode(Emptied(shift)))
            marks = [(size + shift, at) for size, at in piece.marks]
            segments.append(piece.start + shift, piece.data, marks, self._segment_size)
            told = {key: piece.report[key] for key in _TOLD_OF_AN_END if key in piece.report}
            ending = CopiedEnd(piece.state, piece.code, piece.ended, **told)
            if piece.last and piece.state != "running" and ending != copy.ending(worker):
                write_record(segments.folder / copies.END_FILE, copies.FORMAT, codec.encode(ending))
            self._untrimmed += len(piece.data) + 16 * len(piece.marks)
            if self._untrimmed > self._cap // 16:
                self._trim()

    def sync(self) -> None:
        """After this, a power cut loses nothing."""
        with self._locked():
            self._trim()
            for path in self._folder.rglob("*"):
                sync_to_disk(path)

    def forget_old_tpus(self) -> None:
        """In every project, the least recently copied first."""
        used = {}
        for lock in copies.all_scopes_folder().glob(f"*/*/*/{_LOCK}"):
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
            return RunCopy(folder, codec.read(CopiedRun, folder / copies.RUN_FILE, copies.FORMAT))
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
        )
        write_record(folder / copies.RUN_FILE, copies.FORMAT, codec.encode(run))
        self._untrimmed = self._cap
        return RunCopy(folder, run)

    def _trim(self) -> None:
        """Earlier runs give way first, down to half of the room, so that the last one's end survives."""
        self._untrimmed = 0
        if not (runs := copies.copies_under(self._folder)):
            return
        *earlier, latest = runs
        sizes = {copy.folder: _disk_size(copy.folder) for copy in runs}
        latest_size = sizes.pop(latest.folder)
        room = max(self.kept_size // 2, self.kept_size - latest_size)
        for number, copy in enumerate(earlier):
            excess = sum(sizes.values()) - room
            freed = _shorten(copy, excess)
            sizes[copy.folder] -= freed
            if freed < excess or len(runs) - number > KEPT_RUNS:
                shutil.rmtree(copy.folder)
                sizes[copy.folder] = 0
        _shorten(latest, latest_size + sum(sizes.values()) - self.kept_size)


def _shift(segments: Segments) -> int:
    """What turns an offset in the worker's log into one in the copy."""
    try:
        return codec.read(Emptied, segments.folder / _EMPTIED_FILE, copies.FORMAT).offset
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
