"""Printing a log. Workers' lines go to stdout and ours to stderr, with colours only on a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from tpu_tui.cli.common import say
from tpu_tui.remote.logs.buffer import LogBuffer, prefix
from tpu_tui.remote.logs.lines import RESET, mentions, plain
from tpu_tui.remote.logs.view import Line, Row
from tpu_tui.remote.status import RunStatus


def printing_log(label: str = "", search: str = "") -> LogBuffer:
    """Prints each line as it arrives."""
    return LogBuffer(
        1, keep_file=False, on_lines=lambda lines: _print(label + prefix(lines[0].worker), lines, search)
    )


@contextmanager
def folding_log(search: str = "") -> Iterator[LogBuffer]:
    """Prints when the block ends, even in an error, since only then are the counts known."""
    log = LogBuffer(sys.maxsize, sys.maxsize, keep_file=False)
    try:
        yield log
    finally:
        view = log.view(fold=True)
        rows = (view[number] for number in range(view.first, view.end))
        for (start, _), alike in groupby(rows, lambda row: (_label(row), row.line.note)):
            _print(start, [row.line for row in alike], search)


def conclude(status: RunStatus, log: LogBuffer) -> bool:
    """Sum up a run. True if it finished on every worker."""
    say(status.summary)
    if failure := log.first_failure:
        say(f"First failure: worker {failure.worker} {failure.reason}. {failure.text}".strip())
    return status.counts.keys() == {"finished"}


def _label(row: Row) -> str:
    return f"x{row.copies} " if row.copies > 1 else prefix(row.line.worker)


def _print(start: str, lines: list[Line], search: str) -> None:
    if lines[0].note:
        say("\n".join(start + line.text for line in lines))
        return
    if search:
        lines = [line for line in lines if mentions(line.text, search)]
    text = "".join(start + line.text + (RESET if "\x1b" in line.text else "") + "\n" for line in lines)
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    sys.stdout.buffer.write((text if coloured else plain(text)).encode())
    sys.stdout.buffer.flush()
