"""Reading and locking in folders that other programs and other users write to."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.storage import lock_waits

# Never follow a planted link, and never wait on a planted FIFO.
CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK
MOST_BYTES = 65536
_MUTEX_WAIT = 30.0


class Entry(NamedTuple):
    status: os.stat_result
    data: bytes | None  # None unless it is a plain file that we may read


def read_entry(path: Path) -> Entry | None:
    """None if nothing is there."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return Entry(status, None)
    try:
        descriptor = os.open(path, os.O_RDONLY | CAREFULLY)
        try:
            return read_open(descriptor)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except OSError:
        return Entry(status, None)


def read_open(descriptor: int) -> Entry:
    return Entry(os.fstat(descriptor), os.pread(descriptor, MOST_BYTES, 0))


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def mutex(path: Path, flags: int) -> Iterator[None]:
    """Hold a `flock`, which the kernel frees if we are killed. A suspended holder is an error, not a hang."""
    descriptor = os.open(path, flags, 0o600)
    try:
        refusal = TpuTuiError(
            f"Another process has kept {path} locked for {_MUTEX_WAIT:.0f} seconds.",
            "Resume or end any suspended tpu-tui, then try again.",
        )
        for pause in lock_waits(descriptor, _MUTEX_WAIT, refusal):
            time.sleep(pause)
        yield
    finally:
        os.close(descriptor)
