"""A babysitter's dealings with the workers. They have an event loop of their own, so logs keep flowing."""

import asyncio
import threading
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.babysitting.goal import RunObservation, RunState
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.workers.frozen import is_deploying
from tpu_tui.ops.workers.log_copies import copy_logs
from tpu_tui.ops.workers.transfers import pull_results
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.status import RunStatus, WorkerRun
from tpu_tui.remote.telemetry.readings import STALL_SECONDS, diagnose

T = TypeVar("T")
# The first of these that any worker is in decides for the whole run.
_TELLING: tuple[RunState, ...] = ("unknown", "none", "replaced", "lost", "failed", "killed", "running")


class RunWatch:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="workers", daemon=True)
        self._thread.start()
        self._bench = Workbench(work.session)
        self._was_stalled = False
        self._copying: dict[Tpu, Future[None]] = {}

    def close(self) -> None:
        self.copy_logs_of([])
        wait([asyncio.run_coroutine_threadsafe(self._bench.close(), self._loop)], timeout=5)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def look(self, members: Sequence[Tpu]) -> RunObservation:
        if self._deploying(members):
            return RunObservation("deploying")
        statuses = self._wait(self._statuses(members))
        if self._deploying(members):  # one began while we looked
            return RunObservation("deploying")
        sight = summarise(members, [RunStatus(tuple(map(self._as_ours, each.workers))) for each in statuses])
        self._was_stalled = sight.state == "running" and self._stalled(members, statuses)
        return RunObservation("stalled", sight.id) if self._was_stalled else sight

    def copy_logs_of(self, members: Sequence[Tpu]) -> None:
        """Keep copying the logs of these, and of no others."""
        for tpu, copying in list(self._copying.items()):
            if tpu not in members or copying.done():
                self._copying.pop(tpu).cancel()
        for tpu in set(members) - self._copying.keys():
            work = copy_logs(self._bench, tpu, follow=True)
            self._copying[tpu] = asyncio.run_coroutine_threadsafe(work, self._loop)

    def stop_run(self, members: Sequence[Tpu]) -> None:
        for tpu in members:
            self._wait(self._bench.kill(tpu, force=True))

    def bring_logs_home(self, members: Sequence[Tpu]) -> None:
        for tpu in members:
            self._wait(copy_logs(self._bench, tpu, follow=False))

    def pull(self, folders: Mapping[Tpu, Path], paths: Sequence[str]) -> list[str]:
        """The paths that no worker of any member has."""
        missing = list(paths)
        for tpu, folder in folders.items():
            lacking = self._wait(pull_results(self._bench, tpu, paths, folder))
            missing = [path for path in missing if path in lacking]
        return missing

    def _as_ours(self, worker: WorkerRun) -> WorkerRun:
        """A run from before a launch is not its own. One that ended before a reboot was cut short."""
        job = self._work.job
        if worker.state != "unknown" and job.plan.action == "launch" and (worker.started or 0) < job.created:
            return WorkerRun(worker.worker, "none")
        ended_on_our_watch = worker.state in ("finished", "failed") and (worker.ended or 0) >= job.created
        return replace(worker, state="lost") if worker.rebooted and ended_on_our_watch else worker

    async def _statuses(self, members: Sequence[Tpu]) -> list[RunStatus]:
        return list(await asyncio.gather(*map(self._bench.status, members)))

    def _deploying(self, members: Sequence[Tpu]) -> bool:
        return any(is_deploying(self._work.settings, tpu.ref) for tpu in members)

    def _stalled(self, members: Sequence[Tpu], statuses: Sequence[RunStatus]) -> bool:
        if any((status.silent or 0) < STALL_SECONDS for status in statuses):
            return False
        try:
            chips = [self._wait(self._bench.chips(tpu)) for tpu in members]
        except TpuTuiError:
            return self._was_stalled
        return all(diagnose(*pair) == "stalled" for pair in zip(chips, statuses, strict=True))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling the job ends the work at once."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not wait([future], timeout=0.25).done:
                self._work.pause(0)
            return future.result()
        finally:
            future.cancel()


def summarise(members: Sequence[Tpu], statuses: Sequence[RunStatus]) -> RunObservation:
    workers = [
        (tpu, worker) for tpu, status in zip(members, statuses, strict=True) for worker in status.workers
    ]
    states = Counter(worker.state for _, worker in workers)
    state = next((each for each in _TELLING if states[each]), "finished" if workers else "unknown")
    tpu, telling = next((pair for pair in workers if pair[1].state == state), (None, None))
    if tpu is None or telling is None:
        return RunObservation(state)
    if state == "unknown":
        return RunObservation(state, detail=telling.error)
    run_id = next((worker.run for _, worker in workers if worker.state != "none"), "")
    rebooted = any(worker.rebooted for _, worker in workers)
    where = f"worker {telling.worker}" + (f" of {tpu.name}" if len(members) > 1 else "")
    detail = f"{where} exited with code {telling.code}" if state == "failed" else ""
    return RunObservation(
        "crashed" if state == "failed" and states["running"] else state, run_id, detail, rebooted
    )
