"""Finding a moment between a program's saves, by watching its files. Nothing is asked of the program.

Each change counts against a spot: the nearest file or folder that was there when the watch began. All the
steps under `ckpt` thus share one rhythm, and a status file beside it has its own. A spot must rest before it
is copied. One that has never rested for that long is copied in the longest kind of pause that it does make.
"""

from __future__ import annotations

import os
import time
from typing import Any, Callable

from . import listing, outbox, state
from .listing import Entry
from .wire import Problem

_RESTS_IN_PATIENCE = 15
_SHORTEST_REST = 1.0
_LOOKS_IN_REST = 50
_PATIENCES = 5  # after which the watch gives up
_BULK = 64 << 20  # growth that shows a large save to be under way, however long it takes
_APPENDS = 3  # a file that is rewritten a little larger, once, is no log
_SPOILED = 8  # checks, after which a spot that never rests may go on changing
_ABSENT = Entry("", "", "")


class _Spot:
    def __init__(self, awaited_since: float, changed_at: float, longest_pause: float) -> None:
        self.awaited_since, self.changed_at, self.longest_pause = awaited_since, changed_at, longest_pause
        self.changes = self.growth = self.spoiled = 0
        self.only_grew = True


class _Walk(listing.Walk):
    """It also notes each link as it is, since a put-back makes it again."""

    def __init__(self) -> None:
        ours = [os.path.realpath(state.at_home(name)) for name in (state.FOLDER, ".ssh")]
        super().__init__([*ours, *outbox.network_mounts()])
        self.links: list[Entry] = []

    def note_link(self, name: str, path: str) -> None:
        status = os.lstat(path)
        self.links.append(
            Entry("symlink", f"{name}/.", path, inode=status.st_ino, ctime_ns=status.st_ctime_ns)
        )

    def _link(self, name: str, path: str, pending: list[tuple[str, str]]) -> Entry | None:
        self.note_link(name, path)
        return super()._link(name, path, pending)


def scan(wanted: list[Any], keep_going: Callable[[], None]) -> dict[str, Entry]:
    """All that the paths stand for, by name. A copy with a hole in it would be torn, so a problem raises."""
    walk, found = _Walk(), {}
    for typed_name, paths in wanted:
        for name, path in outbox.first_matches(typed_name, paths).items():
            if os.path.islink(path := path.rstrip("/")):
                walk.note_link(
                    name, os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
                )
            for entry in walk.entries(name, path):
                keep_going()
                if entry.kind in ("file", "folder", "link"):
                    found[entry.name] = entry
                elif entry.kind == "problem" and entry.source not in (listing.PRIVATE, listing.SPECIAL):
                    raise Problem(f"{entry.name}: {entry.source}")
    return {**found, **{link.name: link for link in walk.links}}


class Watch:
    def __init__(
        self, wanted: list[Any], patience: float, logs: list[str], keep_going: Callable[[], None]
    ) -> None:
        """`patience` outlasts a save, so a file that only grows for that long is one of the `logs`."""
        self._wanted, self._patience, self._keep_going = wanted, patience, keep_going
        self._rest = max(patience / _RESTS_IN_PATIENCE, _SHORTEST_REST)
        self._began = time.monotonic()
        self.entries = scan(wanted, keep_going)
        self.logs = set(logs) & self.entries.keys()
        self._first_names = set(self.entries)
        self._looked_at = time.monotonic()
        self._look_seconds, now = self._looked_at - self._began, time.time()
        self._spots = {  # those that have changed
            name: _Spot(self._began, self._looked_at - age, longest_pause=0)
            for name, entry in self.entries.items()
            if (age := abs(now - entry.ctime_ns / 1e9)) < self._rest and name not in self.logs
        }

    def wait_for_rest(self) -> None:
        while True:
            if time.monotonic() - self._began > _PATIENCES * self._patience + 30:
                raise Problem("its files never stop being written")
            if all(map(self._has_rested, self._spots.values())):
                return
            time.sleep(max(self._rest / _LOOKS_IN_REST, 4 * self._look_seconds))
            self._look()

    def is_unchanged(self) -> bool:
        """Since the last look. Logs may grow, and what is restless may change, but not go."""
        changed = [name for name in self._look() if not (name in self.entries and self.is_restless(name))]
        for spot in set(map(self._spot_name, changed)):
            self._spots[spot].spoiled += 1
        return not changed

    def is_restless(self, name: str) -> bool:
        """Whether it would spoil every copy."""
        spot = self._spots.get(self._spot_name(name))
        return spot is not None and spot.spoiled >= _SPOILED and self._patiences(spot) >= 1

    def _spot_name(self, name: str) -> str:
        while name and not (name in self._first_names and name in self.entries):
            name = name.rpartition("/")[0]
        return name

    def _patiences(self, spot: _Spot) -> float:
        return (self._looked_at - spot.awaited_since) / self._patience

    def _has_rested(self, spot: _Spot) -> bool:
        needed, waited = self._rest, self._patiences(spot)
        if waited >= 1:  # half of its longest pause, and in the end less
            needed = min(needed, spot.longest_pause / 2) * min(1, 3 - waited)
        return self._looked_at - spot.changed_at >= needed

    def _look(self) -> list[str]:
        """The names that have changed, apart from logs that have grown."""
        began, before = time.monotonic(), self.entries
        self.entries = scan(self._wanted, self._keep_going)
        self._looked_at = time.monotonic()
        self._look_seconds, changed = self._looked_at - began, []
        for name in before.keys() | self.entries.keys():
            old, new = before.get(name, _ABSENT), self.entries.get(name, _ABSENT)
            if old != new and not (old.kind == new.kind == "folder" and old.inode == new.inode):
                self._note_change(name, old, new)
                changed += [] if name in self.logs else [name]
        for name, spot in list(self._spots.items()):
            pause = self._looked_at - spot.changed_at
            spot.longest_pause = max(spot.longest_pause, pause)
            keeps_growing = spot.only_grew and spot.changes >= _APPENDS and pause < self._rest
            if keeps_growing and self._patiences(spot) >= 1:
                self.logs.add(name)
            if name in self.logs or self._spot_name(name) != name:
                del self._spots[name]
        return changed

    def _note_change(self, name: str, old: Entry, new: Entry) -> None:
        at, now = self._spot_name(name), self._looked_at
        spot = self._spots.setdefault(at, _Spot(self._began, now, longest_pause=2 * self._rest))
        spot.changed_at, spot.growth = now, spot.growth + max(new.size - old.size, 0)
        spot.changes += 1
        if spot.growth > _BULK:
            spot.awaited_since, spot.growth = now, 0
        spot.only_grew &= at == name and old.inode == new.inode and old.size < new.size
        if not spot.only_grew:
            self.logs.discard(name)
