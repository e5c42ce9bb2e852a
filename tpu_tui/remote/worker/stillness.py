"""Finding a moment between a program's saves, by watching its files. Nothing is asked of the program.

Each change counts against a spot: the nearest file or folder that was there when the watch began. All the
steps under `ckpt` thus share one rhythm, and a status file beside it has its own. A spot must rest before it
is copied. One that has never rested for that long is copied in the longest kind of pause that it does make.
"""

from __future__ import annotations

import os
import time
from collections import Counter
from typing import Any, Callable

from . import listing, outbox, state
from .listing import Entry
from .wire import Problem

_RESTS_IN_PATIENCE = 15
_SHORTEST_REST = 1.0
_LOOKS_IN_REST = 50
_PATIENCES = 5  # after which the watch gives up
_BULK = 64 << 20  # growth that shows a large save to be under way, however long it takes
_SPOILED = 8  # checks, after which a spot that never rests may go on changing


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
        self._began = self._waiting_since = time.monotonic()
        self.entries = scan(wanted, keep_going)
        self.logs = set(logs) & self.entries.keys()
        self._spots, self._size = set(self.entries), self._total_size()
        self._looked_at = time.monotonic()
        self._look_seconds, now = self._looked_at - self._began, time.time()
        ages = {name: abs(now - entry.ctime_ns / 1e9) for name, entry in self.entries.items()}
        self._changed_at = {
            name: self._looked_at - age
            for name, age in ages.items()
            if age < self._rest and name not in self.logs
        }
        self._longest_pause = dict.fromkeys(self._changed_at, 0.0)
        self._only_grew: dict[str, bool] = {}
        self._spoiled: Counter[str] = Counter()

    def wait_for_rest(self) -> None:
        while True:
            if time.monotonic() - self._began > _PATIENCES * self._patience + 30:
                raise Problem("its files never stop being written")
            if all(self._has_rested(spot) for spot in self._changed_at):
                return
            time.sleep(max(self._rest / _LOOKS_IN_REST, 4 * self._look_seconds))
            self._look()

    def is_unchanged(self) -> bool:
        """Since the last look. Logs may grow, and what would spoil every copy may change, but not go."""
        changes = self._look()
        spoilers = {
            spot for name, spot in changes.items() if not (name in self.entries and self.is_excused(spot))
        }
        self._spoiled.update(spoilers)
        return not spoilers

    def is_excused(self, spot: str) -> bool:
        return self._spoiled[spot] >= _SPOILED and self._patiences >= 1

    def spot_of(self, name: str) -> str:
        while name and not (name in self._spots and name in self.entries):
            name = name.rpartition("/")[0]
        return name

    @property
    def _patiences(self) -> float:
        return (self._looked_at - self._waiting_since) / self._patience

    def _has_rested(self, spot: str) -> bool:
        needed = self._rest
        if self._patiences >= 1:  # half of its longest pause, and in the end less
            needed = min(needed, self._longest_pause[spot] / 2) * min(1, 3 - self._patiences)
        return self._looked_at - self._changed_at[spot] >= needed

    def _look(self) -> dict[str, str]:
        """The spot of each name that has changed."""
        began, before = time.monotonic(), self.entries
        self.entries = scan(self._wanted, self._keep_going)
        self._looked_at = now = time.monotonic()
        self._look_seconds, changes = now - began, {}
        for name in before.keys() | self.entries.keys():
            old, new = before.get(name), self.entries.get(name)
            if old == new or (old and new and old.kind == new.kind == "folder" and old.inode == new.inode):
                continue
            self._note_growth(name, bool(old and new and old.inode == new.inode and old.size < new.size))
            if name not in self.logs:
                changes[name] = self.spot_of(name)
        for spot in changes.values():
            self._changed_at[spot] = now
            self._longest_pause.setdefault(spot, 2 * self._rest)  # it had rested until now
        for spot, changed_at in list(self._changed_at.items()):
            self._longest_pause[spot] = max(self._longest_pause[spot], now - changed_at)
            if spot in self.logs or self.spot_of(spot) != spot:
                del self._changed_at[spot]
        if (size := self._total_size()) > self._size + _BULK:
            self._size, self._waiting_since = size, now
        return changes

    def _note_growth(self, name: str, grew: bool) -> None:
        self._only_grew[name] = grew and self._only_grew.get(name, name in self._spots)
        if not grew:
            self.logs.discard(name)
        elif self._only_grew[name] and self._patiences >= 1:
            self.logs.add(name)

    def _total_size(self) -> int:
        return sum(entry.size for entry in self.entries.values())
