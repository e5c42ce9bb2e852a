"""Our folder on a worker."""

from __future__ import annotations

import errno
import fcntl
import json
import os
from contextlib import contextmanager
from typing import Any, Iterator

from .wire import Problem

FOLDER = ".tpu-tui"
FORMAT = 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def at_home(path: str) -> str:
    return os.path.join(os.path.expanduser("~"), os.path.expanduser(path))


def path(*parts: str) -> str:
    return os.path.join(at_home(FOLDER), *parts)


def boot_id() -> str:
    """A container shares its host's, so its environment may give it one of its own."""
    return os.environ.get("TPU_TUI_BOOT_ID") or _kernel_fact("sys/kernel/random/boot_id")


def uptime() -> float:
    return float(_kernel_fact("uptime") or "inf")


def _kernel_fact(name: str) -> str:
    try:
        with open(f"/proc/{name}") as file:
            return file.read().split()[0]
    except OSError:
        return ""


@contextmanager
def locked(area: str) -> Iterator[int]:
    """Create a part of the folder, and keep other agents out of it."""
    os.makedirs(path(), mode=0o700, exist_ok=True)
    os.makedirs(path(area), exist_ok=True)
    with open(path(f"{area}.lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock.fileno()


def read(file: str) -> dict[str, Any]:
    """A stored record; empty if it is missing or damaged."""
    try:
        with open(file) as stream:
            record = dict(json.load(stream))
        newer = record.pop("format") > FORMAT
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    if newer:
        raise Problem(f"{file} was written by a newer tpu-tui; upgrade to use this worker")
    return record


def reserve(file: str) -> None:
    """Set space aside, so that a small record can be written there after the disk fills."""
    with open(file, "w") as stream:
        stream.write(" " * 2000)


def write(file: str, record: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **record})
    try:
        _overwrite(f"{file}.draft", text, os.O_CREAT)
        os.replace(f"{file}.draft", file)
    except OSError as error:
        if error.errno not in NO_ROOM or not os.path.exists(file):
            raise
        _overwrite(file, text, 0)  # the old record's space is all there is


def _overwrite(file: str, text: str, flags: int) -> None:
    with open(os.open(file, os.O_WRONLY | flags, 0o600), "w") as stream:
        stream.write(text)
        stream.truncate()
