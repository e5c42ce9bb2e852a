"""What the end of a run's log, and its disk, say about how the work went."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from . import times

_TAIL_BYTES = 1 << 17
_FULL_BYTES = 1 << 18
_TRACEBACK = "Traceback (most recent call last)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"^[A-Za-z_][\w.]*(: .*)?$|\b[\w.]+(Error|Exception): .*")
_UNCAUGHT = re.compile(r"in (<module>|_run_module_as_main)")
# A crash with no traceback: bash's report of a signal, or a failed check in a runtime.
_FATAL = re.compile(
    r"line \d+: +\d+ (Killed|Segmentation fault|Aborted|Bus error|Illegal instruction)"
    r"|^(Killed|Segmentation fault|Aborted|Bus error)( \(core dumped\))?$"
    r"|line \d+: .*: command not found$|^\S*python[\d.]*: (can't open file|No module named)"
    r"|^Fatal Python error|^F\d{4} [\d:.]+ |^[\d:. -]+: F \S+:\d+\]|^terminate called"
    r"|^\w*(Syntax|Indentation)Error: "
)
# What libraries and shells print as a process dies, which is no sign that the work went on.
_NOISE = re.compile(
    r"\s|$|\*\*\*|---|\++ |PC: |wandb: |For simplicity, JAX|Extension modules|(Current t|T)hread 0x"
    r"|.*\.(cc|h):\d+\]|.*resource_tracker"
)
_NO_CHIPS = re.compile(
    r"Couldn't open iommu group|open\(/dev/vfio|Failed to initialize TPU system|TPU initialization failed"
    r"|No accelerator found"
)
_FULL = re.compile(r"No space left on device|Disk quota exceeded")


class Trouble(NamedTuple):
    cause: str = ""  # one line
    at: float | None = None  # when it was printed
    last: bool = False  # the log ends in it, but for a wrapper's few words

    @property
    def crashed(self) -> bool:
        """Python does not die of SIGPIPE when its reader has had enough: it raises."""
        return self.last and "BrokenPipeError" not in self.cause


def trouble(folder: str, path: str = "") -> Trouble:
    """The exception or crash near the log's end. Failing that, `cause` is just the last line."""
    ends, lines, written = _tail(path or os.path.join(folder, "log"))

    def when(index: int) -> float:
        return written if path else _when(folder, ends[index], written)

    found, ordinary = Trouble(), 0
    for index in reversed(range(len(lines))):
        line = lines[index]
        if _TRACEBACK in line and "Exception ignored" not in lines[max(0, index - 1)]:
            cause, own_lines, leeway = _exception(lines[index:])
            if ordinary - own_lines > max(leeway, 30):
                break
            last = found.last or ordinary - own_lines <= leeway
            return Trouble(cause[:300], when(index), last)
        if _FATAL.search(line) and ordinary <= 30:
            found = Trouble(line[:300], when(index), found.last or ordinary <= 3)
        elif not _NOISE.match(line):
            ordinary += 1
    if found.cause:
        return found
    return Trouble(next((line[:300] for line in reversed(lines) if not _NOISE.match(line)), ""))


def crash_in(paths: Iterable[str], since: float) -> Trouble:
    """In the files that a run has sent its output to, in place of its log."""
    crashes = (trouble("", path) for path in paths if written_since(path, since))
    return next((each for each in crashes if each.crashed), Trouble())


def written_since(path: str, moment: float) -> bool:
    with suppress(OSError):
        return os.path.isfile(path) and os.stat(path).st_mtime >= moment
    return False


def could_not_open_chips(paths: Iterable[str]) -> bool:
    """By the last 200 lines of each file. One that names a holder blames that, and not the machine."""
    text = "\n".join(line for path in paths for line in _tail(path)[1][-200:])
    return bool(_NO_CHIPS.search(text)) and "already in use" not in text


def disk_full(folder: str, cause: str = "") -> bool:
    with suppress(OSError):
        disk = os.statvfs(folder)
        if disk.f_bavail * disk.f_frsize < _FULL_BYTES or (disk.f_files and not disk.f_favail):
            return True
    return bool(_FULL.search(cause))


def _exception(lines: list[str]) -> tuple[str, int, int]:
    """The line that names it, how many ordinary lines the traceback has, and how many more may follow."""
    label = lines[0].partition(_TRACEBACK)[0]  # such as a rank or a time
    own_lines = 0
    for line in lines:
        own_lines += not _NOISE.match(line)
        bare = line[len(label) :] if line.startswith(label) else line
        if not bare[:1].isspace() and (match := _EXCEPTION.search(bare)):
            if re.search(r"(Xla|Jax)RuntimeError", match[0]):  # its message may fill pages
                return match[0], own_lines, 200
            return match[0], own_lines, 3 if _UNCAUGHT.search(lines[1] if lines[1:] else "") else 0
    return _TRACEBACK, own_lines, 0


def _tail(path: str) -> tuple[list[int], list[str], float]:
    """Where each of the last lines ends, its text, and when the log was last written."""
    ends, lines = [], []
    with suppress(OSError), open(path, "rb") as log:
        status = os.fstat(log.fileno())
        offset = log.seek(max(0, status.st_size - _TAIL_BYTES))
        for line in log.read(_TAIL_BYTES).split(b"\n"):
            offset += len(line) + 1
            ends.append(offset - 1)
            drawn_last = line.rstrip(b"\r").rpartition(b"\r")[2][:1000]
            lines.append(_COLOUR.sub("", drawn_last.decode(errors="replace")).rstrip())
        return ends, lines, status.st_mtime
    return [], [], 0


def _when(folder: str, end: int, otherwise: float) -> float:
    return times.covering(os.path.join(folder, times.FILE), end - 1, end, otherwise)[-1][1]
