"""Reading a detached run's output by byte offset, so that a dropped link loses and repeats nothing."""

import asyncio
import time
from typing import Any, Literal, NamedTuple

from tpu_tui.clock import awake
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.remote.failures import ConnectionLost, Unreachable, combined
from tpu_tui.remote.logs import merge
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.pieces import WHOLE, Extent, Piece, Position, run_id
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import RunStatus, WorkerRun

Until = Literal["caught_up", "ended", "forever"]
# Each read waits this long for output. Asking again is the heartbeat that keeps the agent alive.
WAIT_SECONDS = 20
# Output gathers for this long between reads, which keeps a chatty pod cheap to follow.
GATHER_SECONDS = 0.1
# When a live log has been held up for this long by workers that do not answer, it goes on without them.
STRAGGLER_SECONDS = 3
# An endless reader of a log's end skips to it again from this many bytes behind, as after a night's sleep.
FAR_BEHIND = 20_000_000


class KeptLog(NamedTuple):
    """A run whose log a worker holds."""

    run: str
    size: int
    age: float


async def list_logs(link: Link) -> list[KeptLog]:
    """Oldest first."""
    return [KeptLog(each["run"], each["size"], each["age"]) for each in await link.ask("list_logs")]


async def fetch(link: Link, position: Position, wait: float = 0, extent: Extent = WHOLE) -> Piece:
    """The piece that follows `position`. Output counts only once its offset has arrived too."""
    chunks: list[bytes] = []
    tail = None if extent.lines is None else [extent.lines, extent.size]
    report: dict[str, Any] = await link.call(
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


class Follower:
    def __init__(self, pod: Pod, log: LogBuffer, until: Until, extent: Extent = WHOLE) -> None:
        self.detached: set[int] = set()  # the workers that cannot be reached just now
        self._pod, self._log, self._until, self._extent = pod, log, until, extent
        self._far_behind: set[int] = set()
        self._driven: set[str] = set()  # the runs whose use of the chips has finished on some worker
        self._arrived = asyncio.Event()
        self._merged = asyncio.Condition()

    async def follow(self, numbers: list[int]) -> RunStatus:
        async def on(link: Link) -> WorkerRun:
            try:
                return await self._follow(link)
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

    async def _follow(self, link: Link) -> WorkerRun:
        worker, wait, goal = link.number, 0, None
        while True:
            async with self._merged:
                await self._merged.wait_for(lambda: self._merger.wants(worker))
            asked = self._merger.position(worker)
            piece = await self._read(link, asked, wait)
            if self._until == "caught_up" and (piece.latest or self._extent.run_id):
                goal = piece.size if goal is None else goal  # or a fast writer would never be caught up with
            if goal is None:
                more = not (piece.last and (piece.latest or self._extent.run_id))
            else:
                more = piece.end < goal
            needed = self._merger.add(worker, asked, piece, more=more)
            self._arrived.set()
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
                await asyncio.sleep(GATHER_SECONDS)

    async def _read(self, link: Link, position: Position, wait: float) -> Piece:
        """Tries for as long as `until` allows."""
        failing_since, pause = None, 0.05
        while True:
            try:
                piece = await self._read_once(link, position, wait)
            except (Unreachable, ConnectionLost, CloudError) as error:
                failing_since = awake() if failing_since is None else failing_since
                patience = {"caught_up": 0, "ended": self._pod.settings.ssh_wait}.get(self._until)
                if patience is not None and awake() - failing_since >= patience:
                    raise
                if not isinstance(error, ConnectionLost) and link.number not in self.detached:
                    self.detached.add(link.number)
                    self._excuse(link.number)
                    self._log.note(f"{error.message} Trying again.", link.number)
                await asyncio.sleep(pause)
                pause, wait = min(pause * 2, 5), 0
                continue
            if link.number in self.detached:
                self.detached.remove(link.number)
                self._log.note("reconnected", link.number)
            return piece

    async def _read_once(self, link: Link, position: Position, wait: float) -> Piece:
        await link.connect()
        if position.run:
            piece = await fetch(
                link, position, wait, self._extent if link.number in self._far_behind else WHOLE
            )
            self._far_behind.discard(link.number)
            if self._until == "forever" and piece.size - piece.end > max(FAR_BEHIND, self._extent.size):
                self._far_behind.add(link.number)
            return piece
        if wanted := self._extent.run_id:
            kept = [each.run for each in await list_logs(link) if run_id(each.run) == wanted]
            if not kept:
                return Piece("", 0, b"", [], 0, "none", report={"state": "none"})
            position = Position(kept[0])
        # A run that begins while we watch is read whole.
        return await fetch(link, position, wait, WHOLE if position.seen else self._extent)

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
