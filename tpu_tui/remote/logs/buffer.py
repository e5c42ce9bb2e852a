"""The merged output of a pod: a bounded window in memory, and all of it in a file."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs import lines
from tpu_tui.remote.logs.drawing import UnfinishedLines
from tpu_tui.remote.logs.pieces import Position
from tpu_tui.remote.logs.view import Line, LogView, Window
from tpu_tui.storage import cache_dir, private_dir
from tpu_tui.text import printable

_TRACEBACK = "Traceback (most recent call last)"


@dataclass(frozen=True)
class FirstFailure:
    worker: int
    reason: str  # such as "exited with code 1"
    text: str  # the line that best explains it, without colours
    number: int  # that line's number
    at: float  # infinite for a traceback, which yields to any real failure


def prefix(worker: int | None, member: str = "") -> str:
    """`[3] `, or `[NAME:3] ` for one TPU among several."""
    if member:
        return f"[{member}] " if worker is None else f"[{member}:{worker}] "
    return "" if worker is None else f"[{worker}] "


class LogBuffer:
    """Used from one thread, except that `save` may run in another."""

    def __init__(
        self,
        max_lines: int = 50_000,
        max_characters: int = 16_000_000,
        *,
        keep_file: bool = True,
        on_lines: Callable[[list[Line]], None] | None = None,
        on_drawing: Callable[[], None] | None = None,
    ) -> None:
        self.window = Window(max_lines, max_characters)
        self.changes = 0  # grows whenever there is something new to draw
        self.first_failure: FirstFailure | None = None
        # How far each worker's run has been read, so that following again repeats nothing.
        self.positions: dict[int, Position] = {}
        self.opened_late: set[int] = set()  # the workers whose earlier lines of this run were not read
        self.whole_from = 0  # from this line on, none of the run's is missing
        self.run_start: int | None = None  # the number of the run's first line
        self.begun = 0  # how many deploys, runs and commands have been
        self._on_lines, self._on_drawing = on_lines, on_drawing
        self._drawings: dict[tuple[int, str], UnfinishedLines] = defaultdict(UnfinishedLines)
        self._written: dict[tuple[int, str], float] = {}
        self._last_words: dict[int, tuple[int, str]] = {}
        self._in_traceback: int | None = None
        self._file: IO[bytes] | None = None
        self._file_problem = "" if keep_file else "it was not kept"

    @property
    def has_older(self) -> bool:
        """Whether the run has lines that are not in the window."""
        return bool(self.opened_late) or (self.run_start is not None and self.run_start < self.window.first)

    def feed(self, worker: int, chunk: bytes, stream: str = "", at: float = 0) -> None:
        """Take output written `at` a time. Each `stream` of a worker has its own unfinished lines."""
        self.changes += 1
        self._written[worker, stream] = at
        if texts := self._drawings[worker, stream].feed(chunk):
            self._take(worker, texts, at)
        self._drawn()

    def finish(self, worker: int, stream: str = "") -> None:
        """The stream has ended, so its unfinished lines are final."""
        self.changes += 1
        at = self._written.pop((worker, stream), 0)
        if texts := self._drawings.pop((worker, stream), UnfinishedLines()).rows:
            self._take(worker, texts, at)
        self._drawn()

    def note(self, text: str, worker: int | None = None, at: float = 0) -> None:
        """A line of our own."""
        self._append([Line(worker, line, True, at) for line in printable(text).split("\n")])
        self._drawn()

    def begin(self, title: str) -> None:
        """Mark a new deploy or run; earlier failures no longer matter."""
        self.first_failure = self._in_traceback = None
        self._last_words.clear()
        self.begun += 1
        self.note(title)

    def fail(
        self, worker: int, reason: str, at: float | None = None, cause: str = "", since: float | None = None
    ) -> None:
        """Report a failure. The earliest is kept: by `since`, if it went wrong before it ended `at`."""
        written, at = at or 0, since or (time.time() if at is None else at)
        if not self.first_failure or at < self.first_failure.at:
            number, text = self._last_words.get(worker, (self.window.end, ""))
            self.first_failure = FirstFailure(worker, reason, cause or text, number, at)
            self._in_traceback = None
        self.note(reason, worker, written)

    def unfinished(self, workers: Collection[int] | None = None) -> list[Line]:
        """The lines still being drawn, such as progress bars, by worker."""
        return self._rows([key for key in self._drawings if workers is None or key[0] in workers])

    def bars(self) -> list[Line]:
        """The unfinished lines that are being redrawn, without those that only lack their end."""
        return self._rows([key for key, drawing in self._drawings.items() if drawing.redrawn])

    def view(
        self, workers: Collection[int] | None = None, *, fold: bool = False, search: str = ""
    ) -> LogView:
        return LogView(self.window, workers, fold, search)

    def save(self, path: Path) -> None:
        """Write every line since the start, without colours. A long log takes a while."""
        if self._file_problem:
            raise TpuTuiError(f"The whole log is not at hand: {self._file_problem}.", "Run: tpu-tui logs TPU")
        try:
            with path.open("wb") as copy:
                size = os.fstat(self._file.fileno()).st_size if self._file else 0
                while self._file and (offset := copy.tell()) < size:
                    copy.write(os.pread(self._file.fileno(), min(1 << 20, size - offset), offset))
        except OSError as error:
            raise TpuTuiError(f"Cannot write {path}: {error.strerror}.", "Choose another path.") from error

    def close(self) -> None:
        self._file_problem = self._file_problem or "it was closed"
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _rows(self, streams: list[tuple[int, str]]) -> list[Line]:
        return [
            Line(key[0], text, at=self._written[key])
            for key in sorted(streams)
            for text in self._drawings[key].rows
        ]

    def _drawn(self) -> None:
        if self._on_drawing:
            self._on_drawing()

    def _take(self, worker: int, texts: list[str], at: float) -> None:
        start = self.window.end
        for index in reversed(range(len(texts))):
            if words := lines.plain(texts[index]).strip():
                self._last_words[worker] = (start + index, words)
                break
        if not self.first_failure or self._in_traceback == worker:
            self._spot_traceback(worker, texts, start)
        self._append([Line(worker, text, False, at) for text in texts])

    def _spot_traceback(self, worker: int, texts: list[str], start: int) -> None:
        """A crashed JAX process can hang for minutes before it exits, so do not wait for the code."""
        for number, text in enumerate(texts, start):
            if not self.first_failure:
                if _TRACEBACK in text:
                    self.first_failure = FirstFailure(worker, "raised an exception", "", number, float("inf"))
                    self._in_traceback = worker
            elif (words := lines.plain(text))[:1].strip():  # the first line that is not indented
                self.first_failure = replace(self.first_failure, text=words, number=number)
                self._in_traceback = None
                return

    def _append(self, added: list[Line]) -> None:
        self.changes += 1
        self.window.extend(added)
        if not self._file_problem:
            label = prefix(added[0].worker)
            text = label + f"\n{label}".join([line.text for line in added]) + "\n"
            try:
                # Not in /tmp, which is often memory.
                self._file = self._file or tempfile.TemporaryFile(dir=private_dir(cache_dir()))  # noqa: SIM115
                self._file.write(lines.plain(text).encode())
                self._file.flush()
            except OSError as error:
                self._file_problem = str(error.strerror)
        if self._on_lines:
            self._on_lines(added)
