"""From pieces of a log to safe lines and bars."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tpu_tui.remote.status import Tag
from tpu_tui.text import printable

# A run's log as it is read, from a worker or from a copy: piece by piece, by byte offset.


Mark = tuple[int, float]  # the log had grown to this size by this time
ANY_SIZE = 1 << 62
SETUP = "setup"  # begins the id of a log that is of a deploy, and not of what it started


class Position(NamedTuple):
    """How far one worker's log has been read."""

    run: str = ""  # the run's folder
    offset: int = 0
    seen: str = ""  # the run's state when its log was last read to the end


@dataclass(frozen=True)
class Extent:
    """Which part of the logs to read. By default, all of the latest run's."""

    lines: int | None = None  # only each worker's last ones
    size: int = ANY_SIZE  # and no more than this many bytes of them
    run_id: str = ""  # this run, and no later one


WHOLE = Extent()


@dataclass(frozen=True)
class Piece:
    run: str
    start: int
    data: bytes
    marks: list[Mark]  # for `data`; the last is at its end
    size: int  # of the whole log so far
    state: str
    code: int | None = None
    ended: float | None = None  # by the worker's clock, as the marks are
    age: float = 0  # seconds since the run began
    timed: bool = True  # else the marks are guesses, fit only for ordering
    latest: bool = True  # no run follows this one
    dropped: int = 0  # bytes before `start` that a copy does not hold
    emptied: bool = False  # the run has emptied its log, so offsets begin again
    report: dict[str, Any] = field(default_factory=dict)  # all that a worker said of the run

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    @property
    def last(self) -> bool:
        """Nothing more has been written to this log."""
        return self.end >= self.size

    @property
    def tag(self) -> Tag | None:
        tag = self.report.get("tag")
        return Tag(str(tag["run"]), int(tag["attempt"]), "") if tag else None

    def after(self, before: Position) -> Position:
        """Where a reader that was at `before` is, once it has this."""
        seen = before.seen if before.run == self.run else ""
        return Position(self.run, self.end, self.state if self.last else seen)


def run_id(folder: str) -> str:
    """The part of a run's folder name that all workers share."""
    return folder.partition("-")[2]


# Turning a worker's bytes into lines that are safe to show.


MAX_LINE = 16_384
CUT_MARK = " … [line cut]"
RESET = "\x1b[0m"
_COLOUR = re.compile(r"(\x1b\[[0-9;:]{0,64}m)")
_ESCAPE = re.compile(
    r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c]*(?:\x07|\x9c|\x1b\\)?"  # titles, links, clipboard
    r"|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"  # cursor movement and modes
    r"|\x1b[ -/]*[0-~]?"
    r"|[\x00\x07\x08\x0e\x0f]"
)


def clean(raw: bytes) -> str:
    """One line as a terminal would leave it, with colours as its only escapes."""
    raw = _last_drawn(raw)
    text = raw[:MAX_LINE].decode(errors="replace")
    if not text.isprintable():
        parts = _COLOUR.split(text)
        parts[::2] = [printable(_ESCAPE.sub("", part)) if part else "" for part in parts[::2]]
        text = "".join(parts)
    return text + CUT_MARK if len(raw) > MAX_LINE else text


def plain(text: str) -> str:
    """A cleaned line without its colours."""
    return _COLOUR.sub("", text) if "\x1b" in text else text


def mentions(text: str, search: str) -> bool:
    """In any letter case, and across colours."""
    return search.lower() in plain(text).lower()


def split(pending: bytes, chunk: bytes) -> tuple[list[str], bytes]:
    """The lines that `chunk` completes, and what is pending after it, which stays small."""
    block, newline, rest = (pending + chunk).rpartition(b"\n")
    return _clean_block(block) if newline else [], _last_drawn(rest) + (
        b"\r" if rest.endswith(b"\r") else b""
    )


def _clean_block(block: bytes) -> list[str]:
    """Most output needs no cleaning, and checking it in bulk is several times faster."""
    raw, text = block.split(b"\n"), block.decode(errors="replace")
    if max(map(len, raw)) <= MAX_LINE and plain(text).replace("\n", "").isprintable():
        return text.split("\n")
    return list(map(clean, raw))


def _last_drawn(raw: bytes) -> bytes:
    """A carriage return starts the line again, as progress bars intend."""
    return raw.rstrip(b"\r").rpartition(b"\r")[2][: MAX_LINE + 1]


# The rows of one stream that may still be redrawn: a progress bar, or several nested ones.


MAX_ROWS = 32
_MOVE = re.compile(rb"\x1b\[[0-9]{0,4}[ABFG]")  # up, down, up to the margin, to a column
_CONTROL = re.compile(rb"(\r|\n|" + _MOVE.pattern + rb")")
_UNFINISHED_MOVE = re.compile(rb"\x1b(?:\[[0-9]{0,4})?\Z")


class UnfinishedLines:
    """A small terminal, as tall as the stream has ever moved up. Rows that scroll off it are final."""

    def __init__(self) -> None:
        self.redrawn = False  # its rows are bars, not just a line whose end is yet to come
        self._rows: list[bytes | None] = [b""]  # None stands for a row that has been given out already
        self._cursor, self._height = 0, 1
        self._at_margin = True  # so the next text replaces the row
        self._returned = False  # a carriage return since the cursor came to this row
        self._ordinary = False  # this row was printed as any line is, with no carriage return before it
        self._carry = b""

    @property
    def rows(self) -> list[str]:
        cleaned = (clean(row) for row in self._rows if row)
        return [text for text in cleaned if plain(text).strip()]

    def feed(self, chunk: bytes) -> list[str]:
        """The lines that `chunk` makes final."""
        chunk, self._carry = self._carry + chunk, b""
        if cut := _UNFINISHED_MOVE.search(chunk, max(0, len(chunk) - 6)):
            chunk, self._carry = chunk[: cut.start()], cut[0]
        if self._height == 1 and not _MOVE.search(chunk):
            return self._feed_one_row(chunk)
        final: list[bytes | None] = []
        for piece in filter(None, _CONTROL.split(chunk)):
            if piece == b"\n":
                final += self._new_line()
            elif piece == b"\r":
                self._at_margin = self._returned = self.redrawn = True
            elif _MOVE.fullmatch(piece):
                self._move(piece[-1:], int(piece[2:-1] or 1) or 1)
            else:
                self._write(piece)
        return [clean(row) for row in final if row is not None]

    def _feed_one_row(self, chunk: bytes) -> list[str]:
        """Nearly all output comes this way, which is several times faster."""
        pending = (self._rows[0] or b"") + (b"\r" if self._at_margin else b"")
        final, pending = split(pending, chunk)
        self._rows[0] = pending.removesuffix(b"\r")
        self._at_margin = pending.endswith(b"\r")
        self.redrawn = b"\r" in chunk.rpartition(b"\n")[2] or (self.redrawn and not final)
        return final

    def _write(self, text: bytes) -> None:
        kept = b"" if self._at_margin else self._rows[self._cursor] or b""
        self._rows[self._cursor] = (kept + text)[: MAX_LINE + 1]
        self._at_margin, self._ordinary = False, not self._returned

    def _new_line(self) -> list[bytes | None]:
        final = []
        if self._cursor == len(self._rows) - 1:
            # After an ordinary line at the bottom, nothing above it is likely to be drawn again.
            kept = 0 if self._ordinary else min(self._height - 1, len(self._rows))
            scrolled = len(self._rows) - kept
            final, self._rows = self._rows[:scrolled], [*self._rows[scrolled:], b""]
            self._cursor -= scrolled
            self.redrawn = bool(kept)
        self._go_to(self._cursor + 1)
        self._at_margin = True
        return final

    def _move(self, direction: bytes, count: int) -> None:
        self.redrawn = True
        if direction == b"B":
            self._go_to(min(self._cursor + count, len(self._rows) - 1))
        elif direction in (b"A", b"F"):
            missing = min(max(0, count - self._cursor), MAX_ROWS - len(self._rows))
            self._rows[:0] = [None] * missing
            self._go_to(max(0, self._cursor + missing - count))
            self._height = max(self._height, len(self._rows) - self._cursor)
        if direction in (b"F", b"G") and (direction == b"F" or count == 1):
            self._at_margin = self._returned = True

    def _go_to(self, row: int) -> None:
        self._cursor = row
        self._returned = self._ordinary = False
