"""A pod's merged output, and views of it."""

import os
import tempfile
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import IO, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs import lines
from tpu_tui.remote.logs.lines import Position, UnfinishedLines, mentions
from tpu_tui.remote.logs.traces import Progress
from tpu_tui.storage import cache_dir, private_dir
from tpu_tui.text import printable

# The window of recent lines, and filtered or folded views of it.
#
# Lines and rows keep their numbers while old ones fall off, so a paused pane stays put.


class Line(NamedTuple):
    worker: int | None  # None for a note about the whole pod
    text: str  # colour codes and tabs are its only control characters
    note: bool = False  # written by us, not by the worker
    at: float = 0  # when the worker wrote it, by its own clock; 0 if that is not known


class Row(NamedTuple):
    line: Line
    number: int  # the line's number in the window
    copies: int  # how many workers printed it, in a folded view


class Window:
    """The lines numbered from `first` up to, but not including, `end`."""

    def __init__(self, max_lines: int, max_characters: int) -> None:
        self.first = self.end = 0
        self._max_lines, self._max_characters = max_lines, max_characters
        self._lines: list[Line] = []
        self._sizes: deque[tuple[int, int]] = deque()  # lines and characters of each small batch
        self._characters = 0

    def __getitem__(self, number: int) -> Line:
        if not self.first <= number < self.end:
            raise IndexError(number)
        return self._lines[number - self.end]

    def since(self, number: int) -> list[Line]:
        return self._lines[max(number, self.first) - self.end + len(self._lines) :]

    def extend(self, lines: list[Line]) -> None:
        self._lines += lines
        self.end += len(lines)
        step = max(1, self._max_lines // 500)
        for start in range(0, len(lines), step):
            batch = lines[start : start + step]
            self._sizes.append((len(batch), sum([len(line.text) for line in batch])))
            self._characters += self._sizes[-1][1]
        while self.end - self.first > self._max_lines or self._characters > self._max_characters:
            count, characters = self._sizes.popleft()
            self.first += count
            self._characters -= characters
        fallen = len(self._lines) - (self.end - self.first)
        if fallen * 16 > len(self._lines):  # in bulk, since it moves the whole list
            del self._lines[:fallen]


@dataclass(slots=True, eq=False)
class _Shown:
    line: Line
    number: int
    place: int  # rows are in order of this: the line's number, unless it was moved up
    copies: int = 1


@dataclass(slots=True)
class _Repeats:
    """The rows that show one text. A worker's nth copy of it joins the nth row."""

    rows: list[_Shown] = field(default_factory=list)
    fallen: int = 0
    copies_by_worker: dict[int | None, int] = field(default_factory=dict)


_PLACE = attrgetter("place")
_BEHIND_SECONDS = 5  # a row moves no further back, or a crash could hide above an old warning
_MOST_MOVED = 1000  # of one worker's rows at a time


class LogView:
    """The rows numbered from `first` up to `end`. Call `update` before reading them."""

    def __init__(self, window: Window, workers: Collection[int] | None, fold: bool, search: str) -> None:
        self.first = self.end = 0
        self._window, self._fold, self._search = window, fold, search
        self._workers = None if workers is None else {*workers, None}
        self._seen = 0
        self._rows: list[_Shown] = []
        self._repeats: dict[tuple[str, bool], _Repeats] = {}
        # Each worker's rows since it last printed what another had.
        self._own: dict[int, deque[_Shown]] = defaultdict(lambda: deque(maxlen=_MOST_MOVED))
        self.update()

    def __len__(self) -> int:
        return self.end - self.first

    def __getitem__(self, row: int) -> Row:
        if not self.first <= row < self.end:
            raise IndexError(row)
        shown = self._rows[row - self.first]
        return Row(shown.line, shown.number, shown.copies)

    def row_at(self, number: int) -> int:
        """The first row at or after a line; `end` if there is none."""
        return self.first + bisect_left(self._rows, number, key=_PLACE)

    def find_like(self, line: Line, from_end: int) -> int:
        """The row that best matches a line of another log of the same run, about `from_end` from its end."""
        alike = [index for index, each in enumerate(self._rows) if each.line[:3] == line[:3]]
        if not alike and line.at:
            alike = [index for index, each in enumerate(self._rows) if each.line.at]
        expected = max(0, len(self) - from_end)

        def distance(index: int) -> tuple[float, int]:
            return round(abs(self._rows[index].line.at - line.at)), abs(index - expected)

        return self.first + min(alike, key=distance, default=expected)

    def update(self) -> None:
        """Catch up with the window, at a cost that follows the new lines only."""
        self._drop(self.row_at(self._window.first) - self.first)
        start = max(self._seen, self._window.first)
        for number, line in enumerate(self._window.since(start), start):
            if self._workers is not None and line.worker not in self._workers:
                continue
            if self._search and not mentions(line.text, self._search):
                continue
            shown = _Shown(line, number, number)
            if not (self._fold and self._folded(shown)):
                self._rows.append(shown)
                self.end += 1
        self._seen = self._window.end

    def _folded(self, shown: _Shown) -> bool:
        line = shown.line
        if line.worker is None:  # a new deploy or command: its output must not vanish into older rows
            self._repeats.clear()
            self._own.clear()
            return False
        key = line.text, line.note
        repeats = self._repeats.get(key) or self._repeats.setdefault(key, _Repeats())
        nth = max(repeats.copies_by_worker.get(line.worker, 0), repeats.fallen)
        repeats.copies_by_worker[line.worker] = nth + 1
        if nth - repeats.fallen < len(repeats.rows):
            self._join(line.worker, repeats.rows[nth - repeats.fallen])
            return True
        repeats.rows.append(shown)
        self._own[line.worker].append(shown)
        return False

    def _join(self, worker: int, row: _Shown) -> None:
        """What a worker that is behind printed before this line belongs above it."""
        row.copies += 1
        for late in self._own.pop(worker, ()):
            if late.place > row.place and late.copies == 1 and late.line.at - row.line.at < _BEHIND_SECONDS:
                del self._rows[self._index(late)]
                late.place = row.place
                self._rows.insert(self._index(row), late)

    def _index(self, row: _Shown) -> int:
        return self._rows.index(row, bisect_left(self._rows, row.place, key=_PLACE))

    def _drop(self, count: int) -> None:
        for row in self._rows[:count] if self._fold else ():
            key = row.line.text, row.line.note
            if (repeats := self._repeats.get(key)) and row in repeats.rows:
                repeats.rows.remove(row)
                repeats.fallen += 1
                if not repeats.rows:
                    del self._repeats[key]
        del self._rows[:count]
        self.first += count


# The merged output of a pod: a bounded window in memory, and all of it in a file.


RUN_STREAM = "run"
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
        self.progress: Progress | None = None  # of the run that is being read
        self.on_deploy_lines: Callable[[list[Line]], None] | None = None  # all but those of a run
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
            self._take(worker, texts, at, stream)
        self._drawn()

    def finish(self, worker: int, stream: str = "") -> None:
        """The stream has ended, so its unfinished lines are final."""
        self.changes += 1
        at = self._written.pop((worker, stream), 0)
        if texts := self._drawings.pop((worker, stream), UnfinishedLines()).rows:
            self._take(worker, texts, at, stream)
        self._drawn()

    def note(self, text: str, worker: int | None = None, at: float = 0) -> None:
        """A line of our own."""
        self._append([Line(worker, line, True, at) for line in printable(text).split("\n")], of_run=bool(at))
        self._drawn()

    def begin(self, title: str) -> None:
        """Mark a new deploy or run; earlier failures no longer matter."""
        self.first_failure = self._in_traceback = None
        self._last_words.clear()
        self.begun += 1
        self._append([Line(None, line, True) for line in printable(title).split("\n")], of_run=True)
        self._drawn()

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

    def _take(self, worker: int, texts: list[str], at: float, stream: str) -> None:
        start = self.window.end
        for index in reversed(range(len(texts))):
            if words := lines.plain(texts[index]).strip():
                self._last_words[worker] = (start + index, words)
                break
        if not self.first_failure or self._in_traceback == worker:
            self._spot_traceback(worker, texts, start)
        self._append([Line(worker, text, False, at) for text in texts], of_run=stream == RUN_STREAM)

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

    def _append(self, added: list[Line], *, of_run: bool) -> None:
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
        if self.on_deploy_lines and not of_run:
            self.on_deploy_lines(added)
