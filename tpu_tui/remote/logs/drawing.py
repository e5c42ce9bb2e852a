"""The rows of one stream that may still be redrawn: a progress bar, or several nested ones."""

import re

from tpu_tui.remote.logs import lines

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
        cleaned = (lines.clean(row) for row in self._rows if row)
        return [text for text in cleaned if lines.plain(text).strip()]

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
        return [lines.clean(row) for row in final if row is not None]

    def _feed_one_row(self, chunk: bytes) -> list[str]:
        """Nearly all output comes this way, which is several times faster."""
        pending = (self._rows[0] or b"") + (b"\r" if self._at_margin else b"")
        final, pending = lines.split(pending, chunk)
        self._rows[0] = pending.removesuffix(b"\r")
        self._at_margin = pending.endswith(b"\r")
        self.redrawn = b"\r" in chunk.rpartition(b"\n")[2] or (self.redrawn and not final)
        return final

    def _write(self, text: bytes) -> None:
        kept = b"" if self._at_margin else self._rows[self._cursor] or b""
        self._rows[self._cursor] = (kept + text)[: lines.MAX_LINE + 1]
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
