"""The window of recent lines, and filtered or folded views of it.

Lines and rows keep their numbers for good, so a paused pane stays put while old ones fall off.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_tui.remote.logs.lines import mentions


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


@dataclass(slots=True)
class _Repeats:
    """The rows that show one text. A worker's nth copy of it joins the nth row."""

    rows: list[int] = field(default_factory=list)
    fallen: int = 0
    copies_by_worker: dict[int | None, int] = field(default_factory=dict)


class LogView:
    """The rows numbered from `first` up to `end`. Call `update` before reading them."""

    def __init__(self, window: Window, workers: Collection[int] | None, fold: bool, search: str) -> None:
        self.first = self.end = 0
        self._window, self._fold, self._search = window, fold, search
        self._workers = None if workers is None else {*workers, None}
        self._seen = 0
        self._numbers: list[int] = []
        self._lines: list[Line] = []
        self._copies: list[int] = []
        self._repeats: dict[tuple[str, bool], _Repeats] = {}
        self.update()

    def __len__(self) -> int:
        return self.end - self.first

    def __getitem__(self, row: int) -> Row:
        if not self.first <= row < self.end:
            raise IndexError(row)
        index = row - self.first
        return Row(self._lines[index], self._numbers[index], self._copies[index])

    def row_at(self, number: int) -> int:
        """The first row at or after a line; `end` if there is none."""
        return self.first + bisect_left(self._numbers, number)

    def find_like(self, line: Line, from_end: int) -> int:
        """The row that best matches a line of another log of the same run, about `from_end` from its end."""
        alike = [index for index, each in enumerate(self._lines) if each[:3] == line[:3]]
        if not alike and line.at:
            alike = [index for index, each in enumerate(self._lines) if each.at]
        expected = max(0, len(self) - from_end)

        def distance(index: int) -> tuple[float, int]:
            return round(abs(self._lines[index].at - line.at)), abs(index - expected)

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
            if self._fold and self._folded(line):
                continue
            self._numbers.append(number)
            self._lines.append(line)
            self._copies.append(1)
            self.end += 1
        self._seen = self._window.end

    def _folded(self, line: Line) -> bool:
        if line.worker is None:  # a new deploy or command: its output must not vanish into older rows
            self._repeats.clear()
            return False
        key = line.text, line.note
        repeats = self._repeats.get(key) or self._repeats.setdefault(key, _Repeats())
        nth = max(repeats.copies_by_worker.get(line.worker, 0), repeats.fallen)
        repeats.copies_by_worker[line.worker] = nth + 1
        if nth - repeats.fallen < len(repeats.rows):
            self._copies[repeats.rows[nth - repeats.fallen] - self.first] += 1
            return True
        repeats.rows.append(self.end)
        return False

    def _drop(self, count: int) -> None:
        if self._fold:
            self._forget_repeats(count)
        del self._numbers[:count], self._lines[:count], self._copies[:count]
        self.first += count

    def _forget_repeats(self, count: int) -> None:
        for row, line in enumerate(self._lines[:count], self.first):
            key = line.text, line.note
            if (repeats := self._repeats.get(key)) and repeats.rows[0] == row:
                del repeats.rows[0]
                repeats.fallen += 1
                if not repeats.rows:
                    del self._repeats[key]
