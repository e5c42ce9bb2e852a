"""Showing progress bars: in place on a terminal, and now and then in a pipe."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable

from tpu_tui.remote.logs.lines import RESET, plain

REDRAW_SECONDS = 0.1
FIRST_SAMPLE_SECONDS = 2.0
LONGEST_SAMPLE_SECONDS = 30.0
_ERASE_BELOW, _NO_WRAP, _WRAP = "\x1b[J", "\x1b[?7l", "\x1b[?7h"

Rows = Callable[[], list[str]]


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def write_lines(texts: list[str]) -> None:
    _write("".join(f"{text}\n" for text in _styled(texts)))


class Footer:
    """The unfinished rows of every log, under the last line printed.

    The cursor waits at their top, so a line that other code prints is never erased with them.
    """

    def __init__(self) -> None:
        self._sources: dict[Rows, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._drawn = self._displaced = False

    def show(self, source: Rows) -> None:
        self._sources[source] = None
        if self._displaced:  # at once, or the bars would flicker with every line
            self._draw()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(REDRAW_SECONDS, self._draw)

    def erase(self) -> None:
        if self._drawn:
            _write(_ERASE_BELOW)
            self._drawn, self._displaced = False, True

    def close(self) -> None:
        self.erase()
        if self._timer:
            self._timer.cancel()
        self._sources, self._timer, self._displaced = {}, None, False

    def _draw(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._displaced = None, False
        rows = [row for source in self._sources for row in source()]
        room = max(2, shutil.get_terminal_size().lines - 2)
        if len(rows) > room:
            rows[room - 1 :] = [f"… and {len(rows) - room + 1} more"]
        if not rows:
            self.erase()
            return
        back = "\r" + "\x1b[A" * (len(rows) - 1)
        _write(_ERASE_BELOW + _NO_WRAP + "\n".join(_styled(rows)) + _WRAP + back)
        self._drawn = True


class BarPrinter:
    """Prints the bars that have changed, ever less often, so that a night's run makes a short file."""

    def __init__(self, source: Rows) -> None:
        self._source = source
        self._pause = FIRST_SAMPLE_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._printed: set[str] = set()

    def changed(self) -> None:
        if not self._timer and self._source():
            self._timer = asyncio.get_running_loop().call_later(self._pause, self._sample)

    def _sample(self) -> None:
        self._timer, rows = None, self._source()
        if fresh := [row for row in rows if row not in self._printed]:
            self._pause = min(self._pause * 2, LONGEST_SAMPLE_SECONDS)
            try:
                write_lines(fresh)
            except BrokenPipeError:  # the loop would only log it, and a bar alone would keep us for ever
                sys.exit(1)
        self._printed = set(rows)


footer = Footer()  # there is one terminal, however many logs print to it


def _styled(texts: list[str]) -> list[str]:
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return [text + RESET if "\x1b" in text else text for text in texts]
    return list(map(plain, texts))


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
