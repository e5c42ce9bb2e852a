"""Telling a folder that is being removed, file by file, from one that has merely lost something."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Callable

from .listing import Entry

_REST_SECONDS = 2  # removing one large file can take this long
_TICK_NS = 10**7  # a new file and its folder can be stamped this far apart


def may_be_going(folder: Entry, listed_at: int) -> bool:
    """Whether it changed as it was listed, or had just lost something and gained nothing since."""
    try:
        changed = os.stat(folder.source).st_mtime_ns
        if changed != folder.mtime_ns:
            return True
        if changed < listed_at - _REST_SECONDS * 10**9:
            return False
        with os.scandir(folder.source) as children:
            return all(
                child.stat(follow_symlinks=False).st_ctime_ns < changed - _TICK_NS for child in children
            )
    except OSError:
        return True


def goes(folder: Entry, keep_going: Callable[[], None]) -> bool:
    """Watch until it is gone, gains something, or has come to rest."""
    held, changed = _contents(folder.source)
    rested_at = time.monotonic() + _REST_SECONDS - max(time.time() - changed, 0)
    gained = False
    while _is_there(folder):
        if gained or time.monotonic() >= rested_at:
            return False
        time.sleep(0.05)
        keep_going()
        before, held = held, _contents(folder.source)[0]
        gained = bool(held - before)
        if held != before:
            rested_at = time.monotonic() + _REST_SECONDS
    return True


def _is_there(folder: Entry) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(folder.source).st_ino == folder.inode
    return False


def _contents(folder: str) -> tuple[set[str], float]:
    """Every path in it, and when the last of them came or went."""
    paths: set[str] = set()
    changed = 0.0
    for parent, folders, names in os.walk(folder):
        paths.update(f"{parent}/{name}" for name in (*folders, *names))
        try:
            changed = max(changed, os.stat(parent).st_mtime)
        except OSError:
            changed = time.time()
    return paths, changed
