"""A pull of one run's results. Whatever else has their names is set aside first."""

import asyncio
import errno
import itertools
import math
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.receipts import RESULTS_FOLDER, Copy, Fetches, Stamp, stamp
from tpu_tui.remote.transfer.paths import WORKER_FOLDER, WantedPath
from tpu_tui.remote.transfer.pull import Pull, WorkerFiles
from tpu_tui.remote.transfer.staging import Arrival, folders_above
from tpu_tui.remote.worker.listing import PARTIAL, Entry, has_wildcard, is_within
from tpu_tui.storage import lock_file, lock_waits

_UNSEEN_WRITE_NS = 2 * 10**9  # a write this soon after another may leave a file's times as they were


class ResultsPull(Pull):
    """Its receipts are written before each step that they describe, so it can be killed at any line."""

    final = True
    hidden = f"{PARTIAL}-results"

    def __init__(self, paths: Sequence[WantedPath], to: Path, tpu_id: str, run: str, only_new: bool) -> None:
        super().__init__(paths, to, tpu_id, lambda progress: None)
        self.run, self._only_new = run, only_new
        self._record = Fetches()
        self._claimed: dict[str, Copy] = {}
        self._fillers: dict[str, str] = {}  # the prefix whose files are in each worker-N
        self._began_ns: dict[int, int] = {}  # by each worker's clock

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One fetch at a time works in a folder."""
        with self.explaining(), ExitStack() as held:
            self.to.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.to, os.O_RDONLY)  # its lock keeps other people's fetches out too
            held.callback(os.close, folder)
            for lock in (held.enter_context(lock_file(self._receipts.fetch_lock)), folder):
                with suppress(OSError):  # some network disks have no locks
                    for pause in lock_waits(lock, math.inf, TpuTuiError("")):
                        await asyncio.sleep(pause)
            for above in (self.to, *self.to.parents):
                if above.name == RESULTS_FOLDER and not _has_content(ignore := above / ".gitignore"):
                    ignore.write_text("*\n")
            self._record = await asyncio.to_thread(self._read_record)
            yield

    @property
    def notes(self) -> list[str]:
        """They include what made way in an earlier call, whose notes may have been lost."""
        moved = [copy for copy in self._record.copies if copy.aside and copy.made_way_for == self.run]
        for copy in moved:
            self.progress.note(f"What was at {self.to / copy.name} is now at {copy.aside}.")
        return self.progress.notes

    def prepare(self, listing: WorkerFiles) -> None:
        self._began_ns.setdefault(listing.worker, listing.now_ns)
        if self._only_new:
            _keep_only_new(listing)
        parts = _by_match(listing)
        for name, entries in list(parts.items()):
            is_code = {entry.author for entry in entries.values() if entry.kind == "file"} == {"deploy"}
            if is_code and name not in listing.written and os.path.lexists(self.to / listing.prefix / name):
                del parts[name]  # such as config.json for '*.json', which may have been edited here since
                listing.drop({name})
        if new := {name: part for name, part in parts.items() if listing.prefix + name not in self._claimed}:
            self._claim(listing.prefix, new)
        for name, entries in parts.items():
            copy = self._claimed[listing.prefix + name]
            for end, entry in entries.items():
                if entry.kind == "file" and entry.ctime_ns < copy.verified_ns - _UNSEEN_WRITE_NS:
                    here = self._stamp(copy.name, end)
                    if here == (end, entry.size, entry.mtime_ns) and _brought(copy, here):
                        listing.verified.add(entry.name)

    @contextmanager
    def publishing(self, listing: WorkerFiles, arrived: Mapping[str, Arrival]) -> Iterator[None]:
        parts = [
            (self._claimed[listing.prefix + name], entries) for name, entries in _by_match(listing).items()
        ]
        code = _code_in_place(listing)
        for copy, entries in parts:
            coming = {
                (end, got.entry.size, got.entry.mtime_ns) if got else stamp(end, None): entry
                for end, entry in entries.items()
                if (got := arrived.get(entry.name)) or entry.kind == "link"
            }
            _add(copy, coming, code)
        self._receipts.write(self._record)
        yield
        for copy, entries in parts:  # some disks round a file's time, or ignore it
            came = {end: entry for end, entry in entries.items() if entry.name in arrived}
            copy.results = frozenset(each for each in copy.results if each[0] not in came)
            copy.code = frozenset(each for each in copy.code if each[0] not in came)
            _add(copy, {self._stamp(copy.name, end): entry for end, entry in came.items()}, code)
            files = (entry.name for entry in entries.values() if entry.kind == "file")
            if all(name in arrived or name in listing.verified for name in files):
                copy.verified_ns = self._began_ns[listing.worker]
        self._receipts.write(self._record)

    def clear_the_rest(self, listings: Sequence[WorkerFiles]) -> None:
        """Set aside what would pass for this run's, though no worker has it. It blocks."""
        names = {name for listing in listings for name in listing.written.intersection(_by_match(listing))}
        others = {copy.name for copy in self._record.copies if not copy.aside and copy.run != self.run}
        doubtful = {
            f"{folder}/{name}"
            for folder in filter(WORKER_FOLDER.fullmatch, os.listdir(self.to))
            for name in names
        }
        for name in others:
            top, _, rest = name.partition("/")
            top = rest.partition("/")[0] if rest and WORKER_FOLDER.fullmatch(top) else top
            if any(path.allows(top) for path in self.paths):
                doubtful.add(name)
        ours = {copy.name for copy in self._record.copies if not copy.aside and copy.run == self.run}
        outside = {name for name in doubtful | names if ours.isdisjoint([name, *folders_above(name)])}
        self._set_aside([name for name in outside.difference(*map(folders_above, ours)) if self._files(name)])

    def _read_record(self) -> Fetches:
        copies = self._receipts.read(Fetches).copies
        for copy in copies:
            if copy.aside and not os.path.lexists(self.to / copy.aside):  # a rename was cut short
                copy.aside = ""
        return Fetches([copy for copy in copies if self._is_here(copy)])

    def _is_here(self, copy: Copy) -> bool:
        stamps = itertools.chain(copy.results, copy.code)
        return bool(copy.aside) or any(self._stamp(copy.name, each[0]) == each for each in stamps)

    def _claim(self, prefix: str, parts: Mapping[str, Mapping[str, Entry]]) -> None:
        """Leave nothing under these names but what this run brought from this TPU."""
        ours = {c.name: c for c in self._record.copies if (c.run, c.tpu_id) == (self.run, self._tpu_id)}
        others = {c.name for c in self._record.copies if not c.aside and c is not ours.get(c.name)}
        for folder in filter(WORKER_FOLDER.fullmatch, {(prefix + name).split("/")[0] for name in parts}):
            if self._fillers.setdefault(folder, prefix) != prefix:
                hint = "Pull each worker's to a folder of its own, with pull --worker all."
                raise TpuTuiError(f"Worker 0 has a {folder}, which is where that worker's results go.", hint)
        in_the_way = []
        for name, entries in parts.items():
            place = prefix + name
            in_the_way += [above for above in folders_above(place) if above in others or self._is_leaf(above)]
            copy = ours.get(place)
            here = self._files(place)
            if copy and not copy.aside and all(_brought(copy, each) for each in here if each[0] in entries):
                continue
            if copy and not copy.aside:  # the user has changed it
                del ours[place]
            is_spent = os.path.isdir(self.to / place) and (entries[""].kind != "folder" or place in ours)
            if here or is_spent:
                in_the_way.append(place)
        self._set_aside(in_the_way)
        for place in (prefix + name for name in parts):
            if place not in ours:
                self._record.copies.append(ours.setdefault(place, Copy(self.run, self._tpu_id, place)))
            elif ours[place].aside:
                os.renames(self.to / ours[place].aside, self.to / place)
                ours[place].aside = ""
            self._claimed[place] = ours[place]

    def _set_aside(self, places: Sequence[str]) -> None:
        moves: dict[str, str] = {}
        for place in sorted(set(places)):
            if any(above in moves or self._is_leaf(above) for above in folders_above(place)):
                continue
            inside = [copy for copy in self._record.copies if is_within(copy.aside or copy.name, place)]
            if not (owner := next((copy for copy in inside[::-1] if copy.name == place), None)):
                self._record.copies.append(owner := Copy("", "", place))
                inside.append(owner)
            moves[place] = self._free_name(place, f"run-{owner.run}" if owner.run else f"before-{self.run}")
            for copy in inside:
                copy.aside = moves[place] + (copy.aside or copy.name)[len(place) :]
                copy.made_way_for = self.run
        if moves:
            self._receipts.write(self._record)
        for place, aside in moves.items():
            os.rename(self.to / place, self.to / aside)

    def _free_name(self, place: str, label: str) -> str:
        folder, leaf = posixpath.split(place)
        leaf = os.fsdecode(os.fsencode(leaf)[:180])
        first = posixpath.join(folder, f"{leaf}.{label.replace('/', '-')[:64]}")
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        taken = {copy.aside for copy in self._record.copies}
        return next(name for name in names if name not in taken and not os.path.lexists(self.to / name))

    def _is_leaf(self, name: str) -> bool:
        """A file or a link."""
        return os.path.islink(path := self.to / name) or (os.path.lexists(path) and not path.is_dir())

    def _stamp(self, place: str, end: str) -> Stamp:
        with suppress(OSError):
            return stamp(end, os.lstat(f"{self.to}/{place}{end}"))
        return end, -2, 0

    def _files(self, place: str) -> list[Stamp]:
        """All that is there but folders and unfinished copies."""
        found, pending = [], [""]
        while pending:
            path = f"{self.to}/{place}{(end := pending.pop())}"
            try:
                if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                    pending += [f"{end}/{name}" for name in os.listdir(path) if name != self.hidden]
                else:
                    found.append(stamp(end, status))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    found.append((end, -2, 0))
        return found


def _has_content(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _brought(copy: Copy, file: Stamp) -> bool:
    return file in copy.results or file in copy.code


def _add(copy: Copy, files: Mapping[Stamp, Entry], code: set[str]) -> None:
    copy.results |= {file for file, entry in files.items() if entry.name not in code}
    copy.code |= {file for file, entry in files.items() if entry.name in code}


def _code_in_place(listing: WorkerFiles) -> set[str]:
    """A deploy's files that arrive under the names that they were sent by. The next deploy may need them."""
    tops = {
        name
        for path, name in listing.matches
        if (typed := posixpath.normpath(path.typed)) == name or has_wildcard(typed.split("/")[0])
    }
    return {
        name
        for name, entry in listing.entries.items()
        if entry.author == "deploy" and not listing.prefix and tops.intersection([name, *folders_above(name)])
    }


def _by_match(listing: WorkerFiles) -> dict[str, dict[str, Entry]]:
    """The entries under each name that a path stands for, by the rest of their own."""
    parts: dict[str, dict[str, Entry]] = {}
    for name, entry in listing.entries.items():
        if entry.kind in ("file", "folder", "link"):
            top = next((folder for folder in folders_above(name) if folder in listing.entries), name)
            parts.setdefault(top, {})[name[len(top) :]] = entry
    return parts


def _keep_only_new(listing: WorkerFiles) -> None:
    kept = set(listing.written)
    for name, entry in listing.entries.items():
        if entry.kind == "problem" or (entry.kind == "link" and entry.source in listing.written):
            kept.update([name, *folders_above(name)])
    listing.entries = {name: entry for name, entry in listing.entries.items() if name in kept}
