"""The copy of one worker's log of one run: a folder of plain files, each named by its offset in the log.

A file's name and size say how far the copy has got, so no crash can leave the two at odds.
"""

import os
from contextlib import suppress
from pathlib import Path

from tpu_tui.remote.logs.pieces import Mark
from tpu_tui.remote.worker import times
from tpu_tui.storage import private_dir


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
