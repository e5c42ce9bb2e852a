"""Our folder on a worker."""

from __future__ import annotations

import fcntl
import json
import os
from contextlib import contextmanager
from typing import Any, Iterator

from .wire import Problem

FOLDER = ".tpu-tui"
FORMAT = 1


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
    """Set space aside, so that a small record can be written after the disk fills."""
    with open(f"{file}.draft", "w") as draft:
        draft.write(" " * 200)


def write(file: str, record: dict[str, Any]) -> None:
    with open(os.open(f"{file}.draft", os.O_WRONLY | os.O_CREAT, 0o600), "w") as draft:
        draft.write(json.dumps({"format": FORMAT, **record}))
        draft.truncate()
    os.replace(f"{file}.draft", file)
