"""Printing a log. Workers' lines go to stdout and ours to stderr, with colours only on a terminal."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import groupby

from tpu_tui.cli.common import say
from tpu_tui.cli.worker_bars import BarPrinter, footer, on_terminal, write_lines
from tpu_tui.remote.failures import name_workers
from tpu_tui.remote.logs.buffer import LogBuffer, prefix
from tpu_tui.remote.logs.lines import mentions
from tpu_tui.remote.logs.view import Line, Row
from tpu_tui.remote.status import RunStatus, verdict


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
