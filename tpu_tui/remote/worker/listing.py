"""What a transfer would take."""

from __future__ import annotations

import errno
import fnmatch
import os
import re
import stat
import time
from contextlib import suppress
from typing import Callable, Collection, Iterator, NamedTuple

# What a transfer would take. It runs on the side that sends: a worker for a pull, and ours for a push.


DRAFT_PREFIX = ".tpu-tui-part-"
PARTIAL = ".tpu-tui-partial"  # starts the name of a folder in which a pull's files wait
ABSENT = (FileNotFoundError, NotADirectoryError)
PRIVATE = "tpu-tui's own state or settings"
SPECIAL = "not a file or a folder"


class Entry(NamedTuple):
    kind: str  # file, folder or link; or, with the reason in `source`, skipped or problem
    name: str  # under the destination
    source: str  # a path on the sending side; for a link, the name of the entry that it points to
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    inode: int = 0
    ctime_ns: int = 0
    author: str = ""  # in a worker's listing: run, deploy or other


def has_wildcard(path: str) -> bool:
    return any(character in path for character in "*?[")


def matches(path: str, name: str) -> dict[str, str]:
    """What an absolute path or glob stands for: each name under the destination, with its path.

    A path that exists is never taken for a glob. A match is named from the first wildcard on.
    """
    if _exists(path):
        return {name: path}
    base, parts = "/", [part for part in path.split("/") if part]
    while parts and _exists(os.path.join(base, parts[0])):
        base = os.path.join(base, parts.pop(0))
    if not parts or not has_wildcard(parts[0]) or not os.path.isdir(base):
        return {}
    os.scandir(base).close()  # a folder that we may not read is not an empty one
    found = {base}
    for position, part in enumerate(parts, 1):
        if part == "**":
            found = _folders_under(found)
        if part != "**" or position == len(parts):
            found = {child for folder in found for child in _children(folder, part)}
    fits = os.path.isdir if path.endswith("/") else _exists
    return {os.path.relpath(match, base): match for match in sorted(found) if fits(match)}


def _children(folder: str, pattern: str) -> list[str]:
    if not has_wildcard(pattern):
        return [os.path.join(folder, pattern)]
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    # Python 3.8's own matching never ends for *a*a*a...b. The first place where a piece fits is the best.
    pieces = [""]
    for token in re.findall(r"\[!?\]?[^\]]*\]|.", pattern, re.DOTALL):
        pieces[-1:] = [pieces[-1], ""] if token == "*" else [pieces[-1] + token]
    first, *others = [fnmatch.translate(piece)[:-2] for piece in pieces]
    middle = "".join(f"(?=(?P<p{n}>.*?{piece}))(?P=p{n})" for n, piece in enumerate(others[:-1]))
    regex = re.compile(first + middle + "".join(f".*{last}" for last in others[-1:]), re.DOTALL)
    shown = (name for name in names if pattern.startswith(".") or not name.startswith("."))
    return [os.path.join(folder, name) for name in shown if regex.fullmatch(name)]


def _folders_under(tops: set[str]) -> set[str]:
    """Those too. Links come last, and are followed only to somewhere new, since they may form a circle."""
    found: dict[str, str] = {}
    pending = sorted(tops, reverse=True)
    while pending:
        folder = pending.pop()
        real = os.path.realpath(folder)
        if real in found or (os.path.islink(folder) and any(is_within(seen, real) for seen in found)):
            continue
        found[real] = folder
        for child in filter(os.path.isdir, sorted(_children(folder, "*"))):
            pending.insert(0 if os.path.islink(child) else len(pending), child)
    return {*tops, *found.values()}


def _exists(path: str) -> bool:
    """Unlike os.path.exists, it raises where it cannot tell."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return False
        raise
    return True


class Walk:
    """A link to something that is sent stays a link. Any other is followed, so that its data is sent."""

    def __init__(self, private: Collection[str] = ()) -> None:
        """`private` holds the real paths of folders that are never sent."""
        self._private = private
        self._sources: dict[str, str] = {}  # of each name that was asked for, as a real path
        self._names: dict[str, str] = {}  # of each real path that is sent whole

    def entries(self, name: str, path: str) -> Iterator[Entry]:
        real = os.path.realpath(path)
        parts = name.split("/")
        for depth in range(1, len(parts) + 1):
            earlier = self._sources.get("/".join(parts[:depth]))
            if earlier is None:
                continue
            if os.path.realpath(os.path.join(earlier, *parts[depth:])) != real:
                yield Entry("problem", name, f"both {earlier} and {real} would get this name")
            return
        self._sources[name] = real
        self._names.setdefault(real, name)
        pending = [(name, real)]
        while pending:
            entry = self._entry(*pending.pop(), pending)
            if entry and entry.kind == "skipped" and entry.name == name:
                entry = entry._replace(kind="problem")
            if entry:
                yield entry

    def _entry(self, name: str, path: str, pending: list[tuple[str, str]]) -> Entry | None:
        try:
            if any(is_within(path, folder) for folder in self._private):
                return Entry("skipped", name, PRIVATE)
            status = os.lstat(path)
            mode = stat.S_IMODE(status.st_mode)
            facts = (mode, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
            if stat.S_ISLNK(status.st_mode):
                return self._link(name, path, pending)
            if stat.S_ISREG(status.st_mode):
                return Entry("file", name, path, *facts)
            if not stat.S_ISDIR(status.st_mode):
                return Entry("skipped", name, SPECIAL)
            for child in sorted(os.listdir(path), reverse=True):
                if not child.startswith((DRAFT_PREFIX, PARTIAL)):
                    pending.append((f"{name}/{child}", os.path.join(path, child)))
            return Entry("folder", name, path, *facts)
        except ABSENT:  # it was removed while we looked
            return None
        except OSError as error:
            return Entry("problem", name, str(error.strerror))

    def _link(self, name: str, path: str, pending: list[tuple[str, str]]) -> Entry | None:
        if not _exists(path):
            return Entry("skipped", name, "a link to nothing")
        if not os.path.isfile(path) and not os.path.isdir(path):
            return Entry("skipped", name, SPECIAL)
        real = os.path.realpath(path)
        for sent, sent_name in self._names.items():
            if is_within(real, sent):
                return Entry("link", name, sent_name + real[len(sent) :])
        if is_within(path, real):
            return Entry("skipped", name, f"a link to {real}, which holds all of this and more")
        self._names[real] = name
        pending.append((name, real))
        return None


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


# Telling a folder that is being removed, file by file, from one that has merely lost something.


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
