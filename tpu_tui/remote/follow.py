"""Reading a detached run's output by byte offset, so that a dropped link loses and repeats nothing."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple, TypeVar

from tpu_tui.clock import awake, backoff
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.remote.logs import merge
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import WHOLE, Extent, Piece, Position, run_id
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import ConnectionLost, RunStatus, Unreachable, WorkerRun, combined

T = TypeVar("T")
OnPiece = Callable[[int, Piece], Awaitable[None]]
Until = Literal["caught_up", "ended", "forever"]
# Each read waits this long for output. Asking again is the heartbeat that keeps the agent alive.
WAIT_SECONDS = 20
# Output gathers for this long between reads, which keeps a chatty pod cheap to follow.
_GATHER_SECONDS = 0.1
# When a live log has been held up for this long by workers that do not answer, it goes on without them.
STRAGGLER_SECONDS = 3
# An endless reader of a log's end skips to it again from this many bytes behind, as after a night's sleep.
FAR_BEHIND = 20_000_000
LONGEST_PAUSE = 5


class KeptLog(NamedTuple):
    """A run whose log a worker holds."""

    run: str
    size: int
    age: float


async def list_logs(link: Link) -> list[KeptLog]:
    """Oldest first."""
    return [KeptLog(each["run"], each["size"], each["age"]) for each in await link.ask("list_logs")]


class LogStream:
    """One worker's log, piece by piece. It feeds both the merged log on screen and the copy on disk."""

    def __init__(self, link: Link) -> None:
        self.link, self.worker = link, link.number
        self.failures = 0  # in a row; the reader clears it when it has got somewhere
        self.failing_since = 0.0

    async def read(self, position: Position, wait: float = 0, extent: Extent = WHOLE) -> Piece:
        """The piece that follows `position`. Output counts only once its offset has arrived too."""
        if self.failures:
            wait = 0  # so that the worker is seen to be back
        if wait:
            await asyncio.sleep(_GATHER_SECONDS)
        chunks: list[bytes] = []
        tail = None if extent.lines is None else [extent.lines, extent.size]
        report: dict[str, Any] = await self.link.call(
            "read_log", on_output=chunks.append, wait=wait, tail=tail, **position._asdict()
        )
        data = b"".join(chunks)
        return Piece(
            report["run"],
            report["offset"] - len(data),
            data,
            [(size, at) for size, at in report["marks"]],
            report["size"],
            report["state"],
            report.get("code"),
            report.get("at"),
            report.get("age", 0),
            report.get("timed", False),
            report["latest"],
            emptied=report["emptied"],
            report=report,
        )

    async def persist(self, work: Callable[[], Awaitable[T]], goes_on: Callable[[TpuTuiError], bool]) -> T:
        """Connect and do `work`, again after each failure that the reader `goes_on` from."""
        while True:
            try:
                await self.link.connect()
                return await work()
            except TpuTuiError as error:
                if not self.failures:
                    self.failing_since = awake()
                self.failures += 1
                if not goes_on(error):
                    raise
            await asyncio.sleep(backoff(0.05, self.failures, LONGEST_PAUSE))


class Follower:
    def __init__(self, pod: Pod, log: LogBuffer, until: Until, extent: Extent, on_piece: OnPiece) -> None:
        self._on_piece = on_piece
        self.detached: set[int] = set()  # the workers that cannot be reached just now
        self._pod, self._log, self._until, self._extent = pod, log, until, extent
        self._far_behind: set[int] = set()
        self._driven: set[str] = set()  # the runs whose use of the chips has finished on some worker
        self._arrived = asyncio.Event()
        self._merged = asyncio.Condition()

    async def follow(self, numbers: list[int]) -> RunStatus:
        async def on(link: Link) -> WorkerRun:
            try:
                return await self._follow(LogStream(link))
            except TpuTuiError as error:
                self.detached.add(link.number)
                await self._drain(link.number)
                if self._until == "forever":  # the other workers may never end, so say it now
                    self._log.note(error.message, link.number)
                raise

        self._merger = merge.Merger(self._log, self._pod.tpu.name, numbers)
        merging = asyncio.ensure_future(self._merge())
        reading = asyncio.ensure_future(self._pod.each(on, numbers))
        try:
            await asyncio.wait([merging, reading], return_when=asyncio.FIRST_COMPLETED)
            if merging.done():  # only by an error, such as a closed pipe
                merging.result()
            runs, errors = reading.result()
        finally:
            merging.cancel()
            reading.cancel()
            await asyncio.gather(merging, reading, return_exceptions=True)
        if errors:
            raise combined(f"Cannot read the log on {self._pod.tpu.name}", errors)
        return RunStatus(tuple(runs.values()))

    async def _follow(self, stream: LogStream) -> WorkerRun:
        worker, wait, goal = stream.worker, 0, None
        while True:
            async with self._merged:
                await self._merged.wait_for(lambda: self._merger.wants(worker))
            asked = self._merger.position(worker)
            piece = await self._read(stream, asked, wait)
            if self._until == "caught_up" and (piece.latest or self._extent.run_id):
                goal = piece.size if goal is None else goal  # or a fast writer would never be caught up with
            if goal is None:
                more = not (piece.last and (piece.latest or self._extent.run_id))
            else:
                more = piece.end < goal
            needed = self._merger.add(worker, asked, piece, more=more)
            self._arrived.set()
            await self._on_piece(worker, piece)
            if piece.state == "finished" and piece.report.get("used_chips"):
                self._driven.add(run_id(piece.run))
            idle = piece.report.get("helper") and run_id(piece.run) in self._driven
            over = piece.state != "running" or idle
            if more or not needed:
                wait = 0
            elif self._until == "caught_up" or (self._until == "ended" and over):
                await self._drain(worker)
                if self._merger.position(worker) == piece.after(asked):  # else another reader overtook us
                    merge.finish(self._log, worker)
                    return worker_run(worker, piece.report)
                wait = 0
            else:
                wait = 1 if self._driven and self._until == "ended" else WAIT_SECONDS  # it may turn idle

    async def _read(self, stream: LogStream, position: Position, wait: float) -> Piece:
        """Tries for as long as `until` allows."""
        worker = stream.worker
        patience = {"caught_up": 0, "ended": self._pod.settings.ssh_wait, "forever": math.inf}[self._until]

        def goes_on(error: TpuTuiError) -> bool:
            may_pass = isinstance(error, Unreachable | ConnectionLost | CloudError)
            if not may_pass or awake() - stream.failing_since >= patience:
                return False
            if not isinstance(error, ConnectionLost) and worker not in self.detached:
                self.detached.add(worker)
                self._excuse(worker)
                self._log.note(f"{error.message} Trying again.", worker)
            return True

        piece = await stream.persist(lambda: self._read_once(stream, position, wait), goes_on)
        stream.failures = 0
        if worker in self.detached:
            self.detached.remove(worker)
            self._log.note("reconnected", worker)
        return piece

    async def _read_once(self, stream: LogStream, position: Position, wait: float) -> Piece:
        worker = stream.worker
        if position.run:
            piece = await stream.read(position, wait, self._extent if worker in self._far_behind else WHOLE)
            self._far_behind.discard(worker)
            if self._until == "forever" and piece.size - piece.end > max(FAR_BEHIND, self._extent.size):
                self._far_behind.add(worker)
            return piece
        if wanted := self._extent.run_id:
            kept = [each.run for each in await list_logs(stream.link) if run_id(each.run) == wanted]
            if not kept:
                return Piece("", 0, b"", [], 0, "none", report={"state": "none"})
            position = Position(kept[0])
        # A run that begins while we watch is read whole.
        return await stream.read(position, wait, WHOLE if position.seen else self._extent)

    async def _merge(self) -> None:
        while True:
            try:
                holding = self._until != "caught_up" and self._merger.awaited
                async with asyncio.timeout(STRAGGLER_SECONDS if holding else None):
                    await self._arrived.wait()
            except TimeoutError:
                if self._merger.holds_any:
                    for worker in self._merger.awaited:
                        self._merger.excuse(worker)
            self._arrived.clear()
            turn_ends = time.monotonic() + merge.TURN_SECONDS
            while self._merger.deliver():
                if time.monotonic() > turn_ends:
                    await self._wake_readers()
                    turn_ends = time.monotonic() + merge.TURN_SECONDS
            await self._wake_readers()

    async def _wake_readers(self) -> None:
        async with self._merged:
            self._merged.notify_all()
        await asyncio.sleep(0)

    def _excuse(self, worker: int) -> None:
        self._merger.excuse(worker)
        self._arrived.set()

    async def _drain(self, worker: int) -> None:
        """Wait until all that the worker has brought is in the log."""
        self._excuse(worker)
        async with self._merged:
            await self._merged.wait_for(lambda: not self._merger.holds(worker))
