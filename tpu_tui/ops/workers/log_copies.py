"""Copying runs' logs home, so that they outlive their TPU, and reading them as they arrive."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.failures import ConnectionLost, combined
from tpu_tui.remote.follow import LONGEST_PAUSE, STRAGGLER_SECONDS, WAIT_SECONDS, LogStream, list_logs
from tpu_tui.remote.logs import merge
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import SETUP, run_copies
from tpu_tui.remote.logs.copy_writer import CopyWriter
from tpu_tui.remote.logs.pieces import Piece, Position
from tpu_tui.remote.logs.replay import replay
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.settings import Settings

_DROPS = 3  # lost connections in a row, with nothing copied between them, that end a last copy


async def copy_logs(bench: Workbench, tpu: Tpu, *, follow: bool) -> None:
    """Copy what the workers hold, from where the copies end.

    With `follow` it goes on until it is cancelled, and tries again after any failure. Without, it returns
    once everything is on this machine's disk, and raises TpuTuiError if something is not.
    """
    while follow:
        with suppress(TpuTuiError):
            await _Copier(await bench.pod(tpu)).follow()
        await asyncio.sleep(LONGEST_PAUSE)
    await _Copier(await bench.pod(tpu)).finish()


class CopyReader:
    """The runs on a TPU, in whichever zone it has been, that were first copied after `since`."""

    def __init__(self, settings: Settings, ref: Ref, since: float) -> None:
        self._settings, self._ref, self._since = settings, ref, since

    def read(self, log: LogBuffer) -> None:
        """Feed `log` what it has not had yet. It blocks."""
        copies = run_copies(self._settings, self._ref.name)
        if recent := [
            copy
            for copy in copies
            if copy.run.first_copied >= self._since and not copy.run.run_id.startswith(SETUP)
        ]:
            for _ in replay(recent, log, range(max(copy.run.workers for copy in recent))):
                pass

    def finish(self, log: LogBuffer) -> None:
        """The rest, with the lines that never got their end."""
        self.read(log)
        for worker in sorted(log.positions):
            merge.finish(log, worker)


class _Copier:
    def __init__(self, pod: Pod) -> None:
        self._pod, self._writer = pod, CopyWriter(pod.settings, pod.tpu)
        self._writing = asyncio.Lock()
        self._backlogs: dict[int, int] = {}
        self._all_listed = asyncio.Event()

    async def follow(self) -> None:
        await asyncio.to_thread(self._writer.forget_old_tpus)
        await self._pod.each(self._follow)

    async def finish(self) -> None:
        await asyncio.to_thread(self._writer.forget_old_tpus)
        _, errors = await self._pod.each(self._finish)
        await asyncio.to_thread(self._writer.sync)
        if errors:
            raise combined(f"Cannot copy the log of {self._pod.tpu.name}", errors)

    async def _finish(self, link: Link) -> None:
        stream = LogStream(link)
        await stream.persist(
            lambda: self._catch_up(stream),
            lambda error: isinstance(error, ConnectionLost) and stream.failures < _DROPS,
        )

    async def _follow(self, link: Link) -> None:
        stream = LogStream(link)
        while True:
            await stream.persist(lambda: self._keep_up(stream), lambda error: True)

    async def _keep_up(self, stream: LogStream) -> None:
        """Returns once it has fallen so far behind that some of the log may have to be skipped."""
        position, wait = await self._catch_up(stream), 0
        stream.failures = 0
        while True:
            piece = await stream.read(position, wait)
            await self._add(stream, piece)
            if piece.size - piece.end > self._even_share:
                return
            position, wait = piece.after(position), WAIT_SECONDS if piece.last else 0

    async def _catch_up(self, stream: LogStream) -> Position:
        position = Position()
        for run, offset, size in await self._missing(stream.link):
            while True:
                asked = Position(run, offset)
                piece = await stream.read(asked)
                if piece.run != run:  # the worker has just removed it
                    break
                await self._add(stream, piece)
                position, offset = piece.after(asked), piece.end
                if piece.last or offset >= size:
                    break
        return position

    async def _missing(self, link: Link) -> list[tuple[str, int, int]]:
        """Each run to copy, oldest first, with a start and an end. What would not be kept is left out."""
        missing = []
        for kept in reversed(await list_logs(link)):
            async with self._writing:
                copied = await asyncio.to_thread(self._writer.copied, link.number, kept.run)
            missing.append((kept, copied))
            if copied is not None:  # runs are copied in order, so the earlier ones are done
                break
        backlog = sum(max(0, kept.size - (copied or 0)) for kept, copied in missing)
        room = await self._room(link.number, backlog)
        wanted = []
        for kept, copied in missing:
            start = max(copied or 0, kept.size - room)
            if room or copied is not None:
                wanted.append((kept.run, start, kept.size))
            room -= max(0, kept.size - start)
        return wanted[::-1]

    @property
    def _even_share(self) -> int:
        return self._writer.kept_size // len(self._pod.links)

    async def _room(self, worker: int, backlog: int) -> int:
        """How many bytes the worker may bring. Often one worker prints nearly everything."""
        self._backlogs[worker] = backlog
        if len(self._backlogs) == len(self._pod.links):
            self._all_listed.set()
        if backlog < self._even_share:
            return self._even_share
        with suppress(TimeoutError):
            async with asyncio.timeout(STRAGGLER_SECONDS):
                await self._all_listed.wait()
        return _fair_share(self._writer.kept_size, self._backlogs.values())

    async def _add(self, stream: LogStream, piece: Piece) -> None:
        if piece.run:
            async with self._writing:
                await asyncio.to_thread(self._writer.add, stream.worker, piece)
        if piece.data:
            stream.failures = 0


def _fair_share(room: int, needs: Collection[int]) -> int:
    """The most that any one may have, when those that need less leave the rest to the others."""
    for served, need in enumerate(sorted(needs)):
        share = room // (len(needs) - served)
        if need >= share:
            return share
        room -= need
    return max(needs) + room
