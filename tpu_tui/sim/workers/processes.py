"""Finding and ending the processes that inherited a marker variable, detached ones too."""

import os
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import psutil

# Reading /proc itself rules most processes out at a fraction of what psutil spends on each.
_HAS_PROC = sys.platform == "linux"


def marked(variable: str, values: Collection[str]) -> Iterator[psutil.Process]:
    entries = [os.fsencode(f"{variable}={value}\0") for value in values]
    for pid in psutil.pids():
        # SystemError is how psutil reports, on macOS, a process that exits while it is read.
        with suppress(psutil.Error, OSError, SystemError):
            if pid != os.getpid() and _may_carry(pid, entries):
                process = psutil.Process(pid)
                if process.environ().get(variable) in values:
                    yield process


def _may_carry(pid: int, entries: list[bytes]) -> bool:
    if not _HAS_PROC:
        return True
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        block = file.read()
    return any(entry in block for entry in entries)


def holds(pid: int, paths: Collection[str]) -> bool:
    """Whether the process has one of these files open."""
    with suppress(psutil.Error, OSError):
        if not _HAS_PROC:
            return any(file.path in paths for file in psutil.Process(pid).open_files())
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in paths:
                    return True
    return False


def end_marked(variable: str, values: Collection[str]) -> None:
    """Looks again after each round, since a process may fork before the signal reaches it."""
    deadline = time.monotonic() + 10  # a process stuck in the kernel must not hang the caller
    while (found := set(marked(variable, values))) and time.monotonic() < deadline:
        # A child may have cleared its environment, so descendants count too.
        for process in _with_descendants(found):
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()


def _with_descendants(found: set[psutil.Process]) -> list[psutil.Process]:
    """In one search of all processes, where `Process.children` would make one for each."""
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            children.setdefault(process.ppid(), []).append(process)
    family = list(found)
    for parent in family:
        family.extend(child for child in children.pop(parent.pid, ()) if child not in found)
    return family
