"""A worker's side of a mirror: holding its files as they were at one moment, and making way for their return.

A file is held by keeping it open, so the program may rename or remove it while it is sent, and nothing is
left behind when the connection goes. The calls of one copy go to one agent.
"""

from __future__ import annotations

import hashlib
import io
import os
import resource
import stat
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, Callable, Iterator, NamedTuple

from . import files, outbox, reports, state, stillness
from .listing import ABSENT, Entry, is_within
from .wire import PIECE, Problem

Emit = Callable[[bytes], None]
HOME = "~/"
_MEMORY = 64 << 20  # for files that are small or never rest, which may be overwritten before they are sent
_SMALL = 1 << 20
_UNSEEN_WRITE_NS = 2 * 10**9  # a write this soon after another may leave a file's times as they were
_MOST_OPEN = 1 << 20
_CLOCK_TICK = 0.02


class Item(NamedTuple):
    kind: (
        str  # file, folder or link, as in a listing; a symlink as it is on disk; or code, which a deploy sent
    )
    name: str  # among the results
    place: str  # its real path, which starts with HOME if it can, since another TPU's home may differ
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0
    by_run: bool = False
    target: str = ""  # the name that a link leads to, or a symlink's text
    stamp: str = ""  # the same for as long as it is unchanged there; empty if a change might not show
    digest: str = ""


class _Pulse:
    """Silence reads as a lost connection."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._spoke_at = emit, time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._spoke_at > 1:
            self._emit(b"")
            self._spoke_at = time.monotonic()


class _Held(NamedTuple):
    file: BinaryIO
    size: int
    mtime_ns: int
    may_grow: bool

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        self.file.seek(start)
        while piece := self.file.read(min(end - self.file.tell(), PIECE)):
            yield piece

    def is_intact(self) -> bool:
        if isinstance(self.file, io.BytesIO):
            return True
        now = os.fstat(self.file.fileno())
        return (now.st_size, now.st_mtime_ns) == (self.size, self.mtime_ns) or (
            self.may_grow and now.st_size > self.size
        )


_watches: list[stillness.Watch] = []  # one, from the first `hold` on
_held: dict[str, _Held] = {}


def hold(
    emit: Emit, wanted: list[Any], run: str, known: list[str], patience: float, logs: list[str]
) -> dict[str, Any]:
    """Wait for a moment between saves, and hold the files that have none of the `known` stamps."""
    pulse = _Pulse(emit)
    if not _watches:
        _allow_open_files()
        _watches.append(stillness.Watch(wanted, patience, logs, pulse))
    watch, had = _watches[0], set(known)
    while True:
        _let_go()
        watch.wait_for_rest()
        stamps = {files.digest(repr(entry).encode())[:16]: entry for entry in watch.entries.values()}
        items = _hold_all(
            watch, run, {stamp: entry for stamp, entry in stamps.items() if stamp not in had}, pulse
        )
        if watch.is_unchanged() and items is not None:
            break
        time.sleep(_CLOCK_TICK)
    latest = reports.status()
    return {
        "items": items,
        "gone": list(had - stamps.keys()),
        "logs": list(watch.logs),
        "now_ns": time.time_ns(),
        "start": latest["run"].partition("-")[2],
        "state": "failed" if latest.get("cause") else latest["state"],
    }


def still_holds(emit: Emit) -> bool:
    return _watches[0].is_unchanged()


def measure_held(emit: Emit, bases: dict[str, Any]) -> dict[str, tuple[str, bool]]:
    """Each file's digest, and whether it begins with its base, which is a size and a digest."""
    pulse, found = _Pulse(emit), {}
    for name, held in _held.items():
        (size, digest), total, digests = bases.get(name, (0, "")), hashlib.sha256(), []
        for start, end in ((0, size), (size, held.size)):
            for piece in held.pieces(start, end):
                total.update(piece)
                pulse()
            digests.append(total.hexdigest()[:32])
        if not held.is_intact():
            raise _overwritten(name)
        found[name] = digests[1], digests[0] == digest
    return found


def send_held(emit: Emit, wanted: list[Any]) -> None:
    """Each item is a name and where to start. The bytes go end to end."""
    gathered = bytearray()
    for name, start in wanted:
        held = _held.pop(name)
        with held.file:  # which frees its room, if the program has removed it
            for piece in held.pieces(start, held.size):
                gathered += piece
                if len(gathered) >= 4 * PIECE:
                    emit(bytes(gathered))
                    gathered.clear()
            if held.file.tell() != held.size:
                raise _overwritten(name)
    emit(bytes(gathered))


def _overwritten(name: str) -> Problem:
    return Problem(f"{name} was overwritten before it could be copied")


def _allow_open_files() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_OPEN), hard))


def _let_go() -> None:
    while _held:
        _held.popitem()[1].file.close()


def _hold_all(
    watch: stillness.Watch, run: str, entries: dict[str, Entry], pulse: _Pulse
) -> list[Item] | None:
    """None if one of them would not keep still."""
    authors, items, memory, now = outbox.Authors(run), [], _MEMORY, time.time_ns()
    restless = {entry.name for entry in entries.values() if watch.is_restless(entry.name)}
    for stamp, entry in sorted(
        entries.items(), key=lambda pair: (pair[1].name not in restless, pair[1].size)
    ):
        pulse()
        name, author = entry.name, authors.of(entry.source, [entry.size, entry.mtime_ns, entry.ctime_ns])
        item = Item(
            entry.kind, name, _place(entry.source), entry.mode, entry.size, entry.mtime_ns, author == "run"
        )
        try:
            if entry.kind == "link":
                item = item._replace(place="", target=entry.source)
            elif entry.kind == "symlink":
                item = item._replace(target=_link_text(os.readlink(entry.source)))
            elif author == "deploy":
                item = item._replace(kind="code")
            elif entry.kind == "file":
                in_memory = entry.size <= min(memory, _MEMORY if name in restless else _SMALL)
                held = _hold(entry.source, name in watch.logs or name in restless, in_memory)
                if held is None:
                    return None
                _held[name], memory = held, memory - in_memory * held.size
                item = item._replace(size=held.size, mtime_ns=held.mtime_ns)
        except ABSENT:
            return None
        items.append(item if now - entry.ctime_ns < _UNSEEN_WRITE_NS else item._replace(stamp=stamp))
    return items


def _hold(path: str, may_grow: bool, in_memory: bool) -> _Held | None:
    file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
    status = os.fstat(file.fileno())
    held = _Held(file, status.st_size, status.st_mtime_ns, may_grow)
    if not in_memory:
        return held
    with file:
        data = b"".join(held.pieces(0, held.size))
        return held._replace(file=io.BytesIO(data)) if held.is_intact() and len(data) == held.size else None


@lru_cache
def _home() -> str:
    return os.path.join(os.path.realpath(state.at_home("")), "")


def _place(path: str) -> str:
    return HOME + path[len(_home()) :] if is_within(path, _home()[:-1]) else path


def _link_text(text: str) -> str:
    return f"./{text}" if text.startswith(HOME) else _place(text)


# Before a put-back.


def make_way(
    emit: Emit, wanted: list[Any], items: list[Any], taken_ns: int, born: float, own_code: bool
) -> list[str]:
    """Remove what this deploy brought and the program had deleted, and make the links.

    Returns the places to leave alone: those on a disk that was written between the copy and the birth of this
    TPU. Such a disk has outlived the old one, and is further on than the copy.
    """
    kept = {item.place: item for item in map(Item._make, items)}
    found = [entry for entry in stillness.scan(wanted, _Pulse(emit)).values() if entry.kind != "link"]
    authors, since = outbox.Authors(""), _ours_since()
    born_ns = min((born + 1) * 1e9, since)  # the API's time is in whole seconds
    lasting = {_disk(entry.source) for entry in found if taken_ns < entry.mtime_ns < born_ns}
    lasting.discard(_disk(_home()))

    def is_lasting(path: str) -> bool:
        return bool(lasting) and _disk(path) in lasting

    for entry in sorted(found, key=lambda entry: entry.source, reverse=True):
        item = kept.get(_place(entry.source))
        if (item and item.kind.replace("code", "file") == entry.kind) or is_lasting(entry.source):
            continue
        is_code = authors.of(entry.source, [entry.size, entry.mtime_ns, entry.ctime_ns]) == "deploy"
        if own_code if is_code else entry.ctime_ns >= since:
            with suppress(OSError):  # such as a folder that holds something older
                (os.rmdir if entry.kind == "folder" else os.unlink)(entry.source)
    spared = {place for place in kept if is_lasting(_path(place))}
    for place, item in kept.items():
        if item.kind == "symlink" and place not in spared:
            _link(_path(place), _path(item.target))
    return list(spared)


def mark_put_back(run: str) -> None:
    """What arrives from now on counts as written by the run, and what has arrived does not."""
    time.sleep(_CLOCK_TICK)
    os.makedirs(state.path("began"), exist_ok=True)
    open(state.path("began", os.path.basename(run)), "a").close()


def _path(place: str) -> str:
    return _home() + place[len(HOME) :] if place.startswith(HOME) else place


def _disk(path: str) -> tuple[int, bool]:
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    return os.lstat(nearest).st_dev, is_within(path, _home()[:-1])


def _ours_since() -> float:
    """Whatever is older than our first deploy here, or than the last run's end, is not ours to remove."""
    marks = [state.path("files.lock"), *(state.path("runs", name) for name in reports.names()[-1:])]
    return max((os.stat(mark).st_mtime_ns for mark in marks if os.path.exists(mark)), default=float("inf"))


def _link(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileNotFoundError):
        if not stat.S_ISLNK(os.lstat(path).st_mode):
            raise Problem(f"{path} is in the way of a link that the run had")
        os.unlink(path)
    os.symlink(text, path)
