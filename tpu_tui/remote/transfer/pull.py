"""Bringing files home from one worker."""

import asyncio
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.receipts import Pulled, Receipts
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import ConnectionLost
from tpu_tui.remote.transfer.paths import (
    OnProgress,
    Transfer,
    WantedPath,
    left_behind,
    nearest_existing,
    require_writable,
    size_text,
)
from tpu_tui.remote.transfer.staging import CHANGING, Arrival, Receiver, Staging, folders_above
from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.landing import parts_of
from tpu_tui.remote.worker.listing import PARTIAL, Entry

READINGS = 3  # of a file that changes, and as many tries after a lost connection
WORKERS_AT_ONCE = 4  # each may have a whole window of data waiting in our memory
_FILES_PER_CALL = 5000
NONSENSE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)
_MAKE_ROOM = "Make room there or choose another folder, and try again; what arrived is kept."


@dataclass
class WorkerFiles:
    """What one worker has, by name."""

    worker: int
    prefix: str  # where its names start, under the destination
    entries: dict[str, Entry] = field(default_factory=dict)
    matches: set[tuple[WantedPath, str]] = field(default_factory=set)  # what each path stands for
    missing: list[WantedPath] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # the files that the run wrote, and the folders above them
    doubts: set[str] = field(default_factory=set)  # folders that may be on their way out
    verified: set[str] = field(default_factory=set)  # files that are known to be here as they are there
    now_ns: int = 0

    def drop(self, names: set[str]) -> None:
        """With all that is in them, and the links that lead there."""

        def stays(name: str) -> bool:
            return names.isdisjoint([name, *folders_above(name)])

        self.entries = {
            name: entry
            for name, entry in self.entries.items()
            if stays(name) and (entry.kind != "link" or stays(entry.source))
        }


class Pull:
    """One destination, for any number of workers."""

    final = False  # whether a file that is still being written counts as a failure
    hidden = PARTIAL
    run = ""

    def __init__(self, paths: Sequence[WantedPath], to: Path, tpu_id: str, on_progress: OnProgress) -> None:
        require_writable(to)
        self.paths, self.to, self.progress = paths, to, Transfer()
        self.turns = asyncio.Semaphore(WORKERS_AT_ONCE)
        self.bookkeeping = asyncio.Lock()
        self._tpu_id, self._on_progress, self._receipts = tpu_id, on_progress, Receipts(to)
        self._promised: dict[int, int] = {}  # the room that each worker's files have yet to take

    async def take_from(self, link: Link, prefix: str, patience: float) -> WorkerFiles:
        """Everything lands under `prefix`."""
        with self.explaining():
            staging = Staging(self.to, prefix, self.hidden)
            try:
                return await _WorkerPull(self, link, staging).run(patience)
            except BaseException:
                staging.tidy()
                raise
            finally:
                self._promised.pop(link.number, None)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TpuTuiError(f"Cannot write in {self.to}: {error.strerror}.", _MAKE_ROOM) from error
        except wire.Problem as error:
            raise TpuTuiError(f"{self.to} changed during the pull: {error}.", "Try again.") from error
        except NONSENSE as error:
            raise TpuTuiError("The worker's answer made no sense.", "Try again.") from error

    def prepare(self, listing: WorkerFiles) -> None:
        """Before anything in a listing is read. It may block, and change the listing."""

    @contextmanager
    def publishing(self, listing: WorkerFiles, arrived: Mapping[str, Arrival]) -> Iterator[None]:
        """Around the moment when files get their names. It blocks."""
        brought = {
            listing.prefix + name: Pulled((arrival.digest,), self._tpu_id, listing.worker, entry.source)
            for name, arrival in arrived.items()
            if (entry := arrival.entry).author != "deploy"
        }
        if brought:
            self._receipts.add_pulled(brought)
        yield

    def claim_room(self, worker: int, size: int) -> None:
        self._promised[worker] = size
        needed, disk = sum(self._promised.values()), shutil.disk_usage(nearest_existing(self.to))
        if size and disk.total and needed > disk.free:  # some network disks give no figures
            message = (
                f"The copy needs {size_text(needed)} in {self.to}, which has {size_text(disk.free)} free."
            )
            raise TpuTuiError(message, _MAKE_ROOM)

    def advance(self, worker: int, done: int = 0, total: int = 0) -> None:
        self._promised[worker] = max(self._promised[worker] - done, 0)
        self.progress.done += done
        self.progress.total += total
        self._on_progress(self.progress)


class _WorkerPull:
    def __init__(self, pull: Pull, link: Link, staging: Staging) -> None:
        self._pull, self._link, self._staging = pull, link, staging
        self._listing = self._last_read = WorkerFiles(link.number, staging.prefix)
        self._arrived: dict[str, Arrival] = {}
        self._problems: dict[str, str] = {}

    async def run(self, patience: float) -> WorkerFiles:
        """It lists again after reading, to catch files that were renamed or finished meanwhile."""
        readings = losses = 0
        while True:
            try:
                await self._link.connect(patience)
                await self._list()
                wanted = [entry for entry in self._listing.entries.values() if self._is_wanted(entry)]
                if not wanted or readings == READINGS:
                    gone = await self._gone_folders()
                    if not gone or readings == READINGS:
                        break
                else:
                    await self._fetch(wanted)
                    self._last_read = self._listing
                readings += 1
            except ConnectionLost:
                losses += 1
                if losses == READINGS:
                    raise
        self._hold_back(gone, wanted)
        async with self._pull.bookkeeping:
            await finish_in_thread(self._finish)
        if self._problems:
            raise left_behind(self._problems)
        return self._listing

    async def _list(self) -> None:
        listing, paths = WorkerFiles(self._link.number, self._staging.prefix), self._pull.paths
        listed: set[str] = set()

        def take(output: bytes) -> None:
            for message, _ in wire.frames(output):
                if "entry" in message:
                    listed.add((entry := Entry(*message["entry"])).name)
                    if self._was_asked_for(entry):
                        listing.entries[entry.name] = entry
                    if entry.kind == "file" and entry.author == "run":
                        listing.written.update([entry.name, *folders_above(entry.name)])
                elif "match" in message:
                    listing.matches.add((paths[message["match"][0]], message["match"][1]))
                elif "doubt" in message:
                    listing.doubts.update([message["doubt"], *folders_above(message["doubt"])])
                else:
                    listing.now_ns = int(message["now"])

        wanted = [(path.name, path.places) for path in paths]
        missing = await self._link.call("list_files", on_output=take, wanted=wanted, run=self._pull.run)
        listing.missing = [paths[position] for position in missing]
        self._problems = {name: problem for name, problem in self._problems.items() if name in listed}
        async with self._pull.bookkeeping:
            await finish_in_thread(lambda: self._pull.prepare(listing))
        await finish_in_thread(lambda: self._staging.expect(listing.entries))
        self._arrived = {name: got for name, got in self._arrived.items() if name in listing.entries}
        self._listing = listing

    async def _gone_folders(self) -> set[str]:
        doubted = [entry for name, entry in self._listing.entries.items() if name in self._listing.doubts]
        if not doubted:
            return set()
        return set(await self._link.call("gone_folders", on_output=lambda _: None, folders=doubted))

    def _was_asked_for(self, entry: Entry) -> bool:
        """Else a worker could replace any file in the destination, which may be the home folder."""
        try:
            for name in (entry.name, entry.source) if entry.kind == "link" else (entry.name,):
                top = parts_of(name)[0]
                if not any(path.allows(top) for path in self._pull.paths):
                    raise wire.Problem("it was not asked for")
        except wire.Problem as error:
            self._problems[entry.name] = entry.source if entry.kind == "problem" else str(error)
            return False
        return True

    def _is_wanted(self, entry: Entry) -> bool:
        if entry.kind != "file":
            return False
        if entry.name in self._problems:
            return self._problems[entry.name] == CHANGING
        ours = self._arrived[entry.name].entry if entry.name in self._arrived else entry
        has_grown = ours.inode == entry.inode and ours.size < entry.size  # as a log does, for ever
        return self._is_outdated(entry) and (self._pull.final or not has_grown)

    def _is_outdated(self, entry: Entry) -> bool:
        if entry.name in self._listing.verified:
            return False
        ours = self._arrived[entry.name].entry if entry.name in self._arrived else None
        return ours is None or (ours.size, ours.mtime_ns) != (entry.size, entry.mtime_ns)

    async def _fetch(self, entries: list[Entry]) -> None:
        worker, left = self._link.number, sum(entry.size for entry in entries)
        room = await asyncio.to_thread(lambda: sum(e.size for e in entries if self._staging.lacks(e)))
        self._pull.claim_room(worker, room)
        self._pull.advance(worker, total=left)

        def advance(size: int) -> None:
            nonlocal left
            left -= size
            self._pull.advance(worker, done=size)

        try:
            async with self._pull.turns:
                for start in range(0, len(entries), _FILES_PER_CALL):
                    await self._receive(entries[start : start + _FILES_PER_CALL], advance)
        finally:
            self._pull.progress.total -= left

    async def _receive(self, entries: list[Entry], advance: Callable[[int], None]) -> None:
        receiver = Receiver(self._staging, entries)

        async def take(output: bytes) -> None:
            before = receiver.done
            await asyncio.to_thread(receiver.take, output)
            advance(receiver.done - before)

        try:
            with closing(receiver):
                wanted = await asyncio.to_thread(receiver.wanted)
                await self._link.download("send_files", take, wanted=wanted)
        finally:
            for arrival in receiver.arrivals:
                if arrival.problem:
                    self._problems[arrival.entry.name] = arrival.problem.replace(f"{self._pull.hidden}/", "")
                else:
                    self._problems.pop(arrival.entry.name, None)
                    self._arrived[arrival.entry.name] = arrival
        if not receiver.complete:
            raise ValueError("files were left out")

    def _hold_back(self, gone: set[str], unread: list[Entry]) -> None:
        """Leave out folders that are going, and those that came or were replaced since the last reading."""
        listing, read, held = self._listing, self._last_read.entries, set(gone)
        for entry in unread:
            held.update(
                folder
                for folder in folders_above(entry.name)
                if folder in listing.entries
                and (folder not in read or read[folder].inode != listing.entries[folder].inode)
            )
            if self._pull.final:
                self._problems[entry.name] = CHANGING
        listing.drop(held)
        for name in sorted(name for name in held if held.isdisjoint(folders_above(name))):
            if self._pull.final:
                self._problems[name] = CHANGING
            self._pull.progress.note(f"Left out {listing.prefix}{name}: it came or went during the copy.")
        if not self._pull.final:
            for name in list(self._problems):
                if not held.isdisjoint([name, *folders_above(name)]):
                    del self._problems[name]

    def _finish(self) -> None:
        listing, progress = self._listing, self._pull.progress
        for name, entry in listing.entries.items():
            if entry.kind == "skipped":
                progress.note(f"Left out {listing.prefix}{name}: {entry.source}.")
            elif entry.kind not in ("file", "folder", "link"):
                self._problems[name] = entry.source
            elif entry.kind == "file" and name not in self._problems and self._is_outdated(entry):
                progress.note(f"{listing.prefix}{name} is still being written.")
        arrived = {name: got for name, got in self._arrived.items() if name in listing.entries}
        waiting = {name for name, arrival in arrived.items() if arrival.waits}
        with self._pull.publishing(listing, arrived):
            self._problems |= self._staging.publish(listing.entries, waiting)
        progress.copied += len(waiting)
        progress.copied_bytes += sum(arrived[name].entry.size for name in waiting)
        progress.unchanged += len(arrived) - len(waiting)


async def finish_in_thread(work: Callable[[], None]) -> None:
    """In a thread. A cancel waits for it, or it would go on renaming files after the locks are let go."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
