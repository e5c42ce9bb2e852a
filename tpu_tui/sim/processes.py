"""Finding and ending the processes that inherited a marker variable, detached ones too."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import psutil


def marked(variable: str, values: Collection[str]) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        # SystemError is how psutil reports, on macOS, a process that exits while it is read.
        with suppress(psutil.Error, OSError, SystemError):
            process = psutil.Process(pid)
            if pid != os.getpid() and process.environ().get(variable) in values:
                yield process


def end_marked(variable: str, values: Collection[str]) -> None:
    """Looks again after each round, since a process may fork before the signal reaches it."""
    deadline = time.monotonic() + 10  # a process stuck in the kernel must not hang the caller
    while (found := set(marked(variable, values))) and time.monotonic() < deadline:
        # A child may have cleared its environment, so descendants count too.
        for parent in found.copy():
            with suppress(psutil.Error):
                found.update(parent.children(recursive=True))
        for process in found:
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()
