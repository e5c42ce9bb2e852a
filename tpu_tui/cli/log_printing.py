"""Printing workers' logs and progress bars."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby

from tpu_tui.cli.common import say
from tpu_tui.remote.logs.buffer import Line, LogBuffer, Row, prefix
from tpu_tui.remote.logs.lines import RESET, mentions, plain
from tpu_tui.remote.status import RunStatus, name_workers, verdict

# Showing progress bars: in place on a terminal, and now and then in a pipe.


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


# Printing a log. Workers' lines go to stdout and ours to stderr, with colours only on a terminal.


def printing_log(label: str = "", search: str = "", member: str = "", timestamps: bool = False) -> LogBuffer:
    """Prints each line as it arrives, and shows progress bars. `member` names one TPU among several."""

    def start(line: Line) -> str:
        return label + prefix(line.worker, member)

    def shown(lines: list[Line]) -> list[str]:
        return [start(line) + _text(line, timestamps) for line in lines if mentions(line.text, search)]

    def unfinished() -> list[str]:
        return shown(log.unfinished())

    def on_drawing() -> None:
        if not _loop_is_running():  # bars are drawn by its timers
            return
        if in_place:
            footer.show(unfinished)
        else:
            bar_printer.changed()

    in_place, bar_printer = on_terminal(), BarPrinter(lambda: shown(log.bars()))
    log = LogBuffer(
        1,
        keep_file=False,
        on_lines=lambda lines: _print(start(lines[0]), lines, search, timestamps),
        on_drawing=on_drawing,
    )
    return log


@contextmanager
def folding_log(search: str = "", member: str = "", timestamps: bool = False) -> Iterator[LogBuffer]:
    """Prints when the block ends, even in an error, since only then are the counts known."""
    log = LogBuffer(sys.maxsize, sys.maxsize, keep_file=False)
    try:
        yield log
    finally:
        view = log.view(fold=True)
        rows = (view[number] for number in range(view.first, view.end))
        for (start, _), alike in groupby(rows, lambda row: (_label(row, member), row.line.note)):
            _print(start, [row.line for row in alike], search, timestamps)


def conclude(status: RunStatus, log: LogBuffer, member: str = "", *, copied: bool = False) -> bool:
    """Sum up a run. True if it finished."""
    start = prefix(None, member)
    footer.erase()
    cut_short = [each.worker for each in status.workers if copied and each.state == "unknown"]
    if len(cut_short) < len(status.workers):
        say(start + status.summary)
    if cut_short:
        say(f"{start}The run was still going on {name_workers(cut_short)} where this copy ends.")
    judged = verdict([status])
    if (failure := log.first_failure) and judged.state != "finished":
        say(f"{start}First failure: worker {failure.worker} {failure.reason}. {failure.text}".strip())
    return judged.state == "finished"


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _label(row: Row, member: str) -> str:
    if row.copies > 1:
        return f"{prefix(None, member)}x{row.copies} "
    return prefix(row.line.worker, member)


def _print(start: str, lines: list[Line], search: str, timestamps: bool) -> None:
    footer.erase()
    if lines[0].note:
        say("\n".join(start + line.text for line in lines))
    else:
        found = [line for line in lines if mentions(line.text, search)] if search else lines
        write_lines([start + _text(line, timestamps) for line in found])


def _text(line: Line, timestamps: bool) -> str:
    if not timestamps:
        return line.text
    if not line.at:
        return f"- {line.text}"
    stamp = datetime.fromtimestamp(line.at, UTC).isoformat(timespec="milliseconds").removesuffix("+00:00")
    return f"{stamp}Z {line.text}"
