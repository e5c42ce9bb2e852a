"""Reading a detached run's output by byte offset, so that a dropped link loses and repeats nothing."""

import asyncio
from typing import Any, Literal, NamedTuple

from tpu_tui.clock import awake
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.remote.failures import ConnectionLost, Unreachable, combined
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.pieces import WHOLE, Extent, Piece, Position
from tpu_tui.remote.runs import worker_run
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import RunStatus, WorkerRun

Until = Literal["caught_up", "ended", "forever"]
# Each read waits this long for output. Asking again is the heartbeat that keeps the agent alive.
WAIT_SECONDS = 20
# Output gathers for this long between reads, which keeps a chatty pod cheap to follow.
GATHER_SECONDS = 0.1
STRAGGLER_SECONDS = 3
_STREAM = "run"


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
        report=report,
    )


class Follower:
    def __init__(self, pod: Pod, log: LogBuffer, until: Until) -> None:
        self.detached: set[int] = set()  # the workers that cannot be reached just now
        self._pod, self._log, self._until = pod, log, until

    async def follow(self, numbers: list[int]) -> RunStatus:
        async def on(link: Link) -> WorkerRun:
            try:
                return await self._follow(link)
            except TpuTuiError as error:
                self.detached.add(link.number)
                if self._until == "forever":  # the other workers may never end, so say it now
                    self._log.note(error.message, link.number)
                raise

        runs, errors = await self._pod.each(on, numbers)
        if errors:
            raise combined(f"Cannot read the log on {self._pod.tpu.name}", errors)
        return RunStatus(tuple(runs.values()))

    async def _follow(self, link: Link) -> WorkerRun:
        failing_since, pause, wait = None, 0.05, 0
        while True:
            try:
                await link.connect()
                report = await self._read(link, wait)
            except (Unreachable, ConnectionLost, CloudError) as error:
                failing_since = awake() if failing_since is None else failing_since
                patience = {"caught_up": 0, "ended": self._pod.settings.ssh_wait}.get(self._until)
                if patience is not None and awake() - failing_since >= patience:
                    raise
                if not isinstance(error, ConnectionLost) and link.number not in self.detached:
                    self.detached.add(link.number)
                    self._log.note(f"{error.message} Trying again.", link.number)
                await asyncio.sleep(pause)
                pause, wait = min(pause * 2, 5), 0
                continue
            if link.number in self.detached:
                self.detached.remove(link.number)
                self._log.note("reconnected", link.number)
            failing_since, pause = None, 0.05
            if report["offset"] < report["size"] or not report["latest"]:
                continue
            if self._until == "caught_up":
                self._log.finish(link.number, _STREAM)
            if self._until == "caught_up" or (self._until == "ended" and report["state"] != "running"):
                return worker_run(link.number, report)
            wait = WAIT_SECONDS
            await asyncio.sleep(GATHER_SECONDS)

    async def _read(self, link: Link, wait: float) -> dict[str, Any]:
        log, worker = self._log, link.number
        position = log.positions.get(worker)
        run, offset, seen = position or ("", 0, "")
        chunks: list[bytes] = []
        report: dict[str, Any] = await link.call(
            "read_log", on_output=chunks.append, run=run, offset=offset, seen=seen, wait=wait
        )
        if log.positions.get(worker) != position:  # another follower of this log got there first
            return report | {"latest": False}
        if report["run"] != run:
            seen = ""
            log.finish(worker, _STREAM)
            run_id = _run_id(report["run"])
            if run_id and all(_run_id(other) != run_id for other, _, _ in log.positions.values()):
                log.begin(f"Run {run_id} on {self._pod.tpu.name}")
        # Output counts only once its offset has arrived too.
        for chunk in chunks:
            log.feed(worker, chunk, _STREAM)
        if report["offset"] >= report["size"] and report["state"] != seen:
            seen = report["state"]
            self._announce(worker, report)
        log.positions[worker] = Position(report["run"], report["offset"], seen)
        return report

    def _announce(self, worker: int, report: dict[str, Any]) -> None:
        state = report["state"]
        if state in ("running", "none"):
            return
        self._log.finish(worker, _STREAM)
        if state == "failed":
            self._log.fail(worker, f"exited with code {report['code']}", report["at"])
        elif state == "lost":
            self._log.fail(worker, "the run was lost, with no exit code")
        else:
            self._log.note("stopped by a deploy" if state == "replaced" else state, worker)


def _run_id(folder: str) -> str:
    """The part that all workers share."""
    return folder.partition("-")[2]
