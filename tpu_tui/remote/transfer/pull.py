"""Bringing files home from one worker."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.failures import ConnectionLost
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.transfer.paths import WantedPath, require_writable
from tpu_tui.remote.transfer.progress import OnProgress, Transfer, left_behind
from tpu_tui.remote.transfer.receiver import CHANGING, Receiver
from tpu_tui.remote.worker import wire
from tpu_tui.remote.worker.landing import Landing, parts_of
from tpu_tui.remote.worker.listing import Entry

READINGS = 3  # of a file that changes, and as many tries after a lost connection
_WORKERS_AT_ONCE = 4  # each may have a whole window of data waiting in our memory
_FILES_PER_CALL = 5000
_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error)


class Pull:
    """One destination, for any number of workers.

    With `final`, a file that is still being written is read again, and in the end counts as a failure.
    """

    def __init__(
        self, paths: Sequence[WantedPath], to: Path, on_progress: OnProgress, *, final: bool
    ) -> None:
        require_writable(to)
        self.paths, self.final, self.progress = paths, final, Transfer()
        self.landing = Landing(str(to))
        self._to, self._on_progress = to, on_progress
        self._turns = asyncio.Semaphore(_WORKERS_AT_ONCE)

    async def take_from(self, link: Link, prefix: str, patience: float) -> list[WantedPath]:
        """Everything lands under `prefix`. Returns the paths that match nothing on this worker."""
        try:
            return await _WorkerPull(self, link, prefix, patience, self._turns).run()
        except OSError as error:
            raise TpuTuiError(
                f"Cannot write in {self._to}: {error.strerror}.",
                "Make room there or choose another folder, and try again; what arrived is kept.",
            ) from error
        except wire.Problem as error:
            raise TpuTuiError(f"{self._to} changed during the pull: {error}.", "Try again.") from error
        except _NONSENSE as error:
            raise TpuTuiError("The worker's answer made no sense.", "Try again.") from error

    def advance(self, done: int = 0, total: int = 0) -> None:
        self.progress.done += done
        self.progress.total += total
        self._on_progress(self.progress)


class _WorkerPull:
    def __init__(
        self, pull: Pull, link: Link, prefix: str, patience: float, turns: asyncio.Semaphore
    ) -> None:
        self._pull, self._link, self._prefix = pull, link, prefix
        self._patience, self._turns = patience, turns
        self._entries: list[Entry] = []
        self._missing: list[WantedPath] = []
        self._arrived: dict[str, Entry] = {}
        self._problems: dict[str, str] = {}

    async def run(self) -> list[WantedPath]:
        """It lists again after reading, to catch files that were renamed or finished meanwhile."""
        readings = losses = 0
        while True:
            try:
                await self._link.connect(self._patience)
                await self._list()
                wanted = [entry for entry in self._entries if self._is_wanted(entry)]
                if not wanted or readings == READINGS:
                    break
                await self._fetch(wanted)
                readings += 1
            except ConnectionLost:
                losses += 1
                if losses == READINGS:
                    raise
        for entry in wanted:
            if self._pull.final or entry.name in self._problems:
                self._problems[entry.name] = CHANGING
        await asyncio.to_thread(self._finish)
        if self._problems:
            raise left_behind(self._problems)
        return self._missing

    async def _list(self) -> None:
        entries: list[Entry] = []

        def take(output: bytes) -> None:
            entries.extend(Entry(*message["entry"]) for message, _ in wire.frames(output))

        paths = self._pull.paths
        wanted = [(path.name, path.places) for path in paths]
        missing = await self._link.call("list_files", on_output=take, wanted=wanted)
        self._missing = [paths[position] for position in missing]
        self._entries = [entry for entry in entries if self._was_asked_for(entry)]
        listed = {entry.name for entry in entries}
        self._problems = {name: problem for name, problem in self._problems.items() if name in listed}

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
        return entry.name not in self._arrived or (self._pull.final and self._is_outdated(entry))

    def _is_outdated(self, entry: Entry) -> bool:
        ours = self._arrived.get(entry.name)
        return ours is None or (ours.size, ours.mtime_ns) != (entry.size, entry.mtime_ns)

    async def _fetch(self, entries: list[Entry]) -> None:
        left = sum(entry.size for entry in entries)
        self._pull.advance(total=left)

        def advance(size: int) -> None:
            nonlocal left
            left -= size
            self._pull.advance(done=size)

        try:
            async with self._turns:
                for start in range(0, len(entries), _FILES_PER_CALL):
                    await self._receive(entries[start : start + _FILES_PER_CALL], advance)
        finally:
            self._pull.progress.total -= left

    async def _receive(self, entries: list[Entry], advance: Callable[[int], None]) -> None:
        receiver = Receiver(self._pull.landing, self._prefix, entries)

        async def take(output: bytes) -> None:
            before = receiver.done
            await asyncio.to_thread(receiver.take, output)
            advance(receiver.done - before)

        try:
            with closing(receiver):
                wanted = await asyncio.to_thread(receiver.wanted)
                await self._link.download("send_files", take, wanted=wanted)
        finally:
            self._count(receiver)
        if not receiver.complete:
            raise ValueError("files were left out")

    def _count(self, receiver: Receiver) -> None:
        progress = self._pull.progress
        for arrival in receiver.arrivals:
            name = arrival.entry.name
            if arrival.problem:
                self._problems[name] = arrival.problem
                continue
            self._problems.pop(name, None)
            if name not in self._arrived:
                progress.copied += arrival.copied
                progress.copied_bytes += arrival.entry.size * arrival.copied
                progress.unchanged += not arrival.copied
            self._arrived[name] = arrival.entry

    def _finish(self) -> None:
        prefix, others = self._prefix, []
        for entry in self._entries:
            name = prefix + entry.name
            if entry.kind in ("folder", "link"):
                others.append(entry._replace(name=name, source=prefix + entry.source))
            elif entry.kind == "skipped":
                self._pull.progress.note(f"Left out {name}: {entry.source}.")
            elif entry.kind != "file":
                self._problems[entry.name] = entry.source
            elif entry.name not in self._problems and self._is_outdated(entry):
                self._pull.progress.note(f"{name} is still being written.")
        for name, problem in self._pull.landing.finish(others).items():
            self._problems[name.removeprefix(prefix)] = problem
