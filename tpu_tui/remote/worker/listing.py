"""What a transfer would take. It runs on the side that sends: a worker for a pull, and ours for a push."""

from __future__ import annotations

import errno
import glob
import os
import stat
from typing import Iterator, NamedTuple

DRAFT_PREFIX = ".tpu-tui-part-"
ABSENT = (FileNotFoundError, NotADirectoryError)
_SPECIAL = "not a file or a folder"


class Entry(NamedTuple):
    kind: str  # file, folder or link; or, with the reason in `source`, skipped or problem
    name: str  # under the destination
    source: str  # a path on the sending side; for a link, the name of the entry that it points to
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0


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
    os.scandir(base).close()  # glob would take a folder that it may not read for an empty one
    pattern = os.path.join(glob.escape(base), *parts) + ("/" if path.endswith("/") else "")
    found = {os.path.relpath(match, base): match for match in glob.iglob(pattern, recursive=True)}
    return {name: found[name] for name in sorted(found) if name != "." and _exists(found[name])}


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

    def __init__(self) -> None:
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
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                return self._link(name, path, pending)
            facts = (stat.S_IMODE(status.st_mode), status.st_size, status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                return Entry("file", name, path, *facts)
            if not stat.S_ISDIR(status.st_mode):
                return Entry("skipped", name, _SPECIAL)
            for child in sorted(os.listdir(path), reverse=True):
                if not child.startswith(DRAFT_PREFIX):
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
            return Entry("skipped", name, _SPECIAL)
        real = os.path.realpath(path)
        for sent, sent_name in self._names.items():
            if _is_within(real, sent):
                return Entry("link", name, sent_name + real[len(sent) :])
        if _is_within(path, real):
            return Entry("problem", name, f"a link to {real}, which holds all of this and more")
        self._names[real] = name
        pending.append((name, real))
        return None


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")
