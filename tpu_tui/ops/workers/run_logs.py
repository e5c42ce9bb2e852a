"""The log of any attempt of a run, with its setup: from the workers that still hold it, or from a copy."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.fleet.select import NoSuchTpu
from tpu_tui.model import Phase, Ref, Tpu
from tpu_tui.ops.records.runs import Run, RunAttempt
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.curve_feed import CurveFeed
from tpu_tui.ops.workers.log_copies import GONE, replay_copy
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import KEPT_RUNS, RunCopy, copies_by_id, setup_id
from tpu_tui.remote.logs.lines import WHOLE, Extent
from tpu_tui.remote.status import RunStatus, parse_workers
from tpu_tui.text import plural

_LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class AttemptLog:
    """Where one attempt's log is to be had."""

    run: Run
    number: int
    attempt: RunAttempt | None  # None while it is being set up
    setups: list[RunCopy]
    copies: list[RunCopy]
    reachable: list[Tpu]  # those whose workers may hold more than the copies
    trouble: TpuTuiError | None = None  # why the cloud could not say

    @property
    def tpus(self) -> list[Tpu]:
        """One for each slice. A copy's stands for a TPU that need not be asked."""
        copied = [Tpu("", *copy.run.ref, state=GONE) for copy in (*self.setups, *self.copies)]
        return list({tpu.name: tpu for tpu in (*copied, *self.reachable)}.values())

    async def read(
        self,
        bench: Workbench,
        tpu: Tpu,
        log: LogBuffer,
        workers: str = "all",
        extent: Extent = WHOLE,
        *,
        follow: bool = False,
        with_setup: bool = True,
    ) -> tuple[RunStatus, bool]:
        """One TPU's part. Also whether it came from a copy that may stop short of the run's end."""
        start = self.attempt.start if self.attempt else ""
        copy = next((each for each in self.copies if each.run.ref.name == tpu.name), None)
        for setup in self.setups if with_setup or not start else ():
            if setup.run.ref.name == tpu.name:
                await replay_copy(setup, log, parse_workers(workers, setup.run.workers), extent)
                log.positions.clear()
        if not start:
            if not log.first_failure:
                log.note(self.attempt.detail if self.attempt else "It has not started yet.")
            return RunStatus(()), False
        trouble = self.trouble
        if tpu in self.reachable:
            try:
                if (status := await self._from_workers(bench, tpu, log, workers, extent, follow)).summary:
                    return status, False
            except TpuTuiError as error:
                if isinstance(error, BadInput) or any(position.run for position in log.positions.values()):
                    raise
                trouble = error
        if copy is None:
            if self.copies:  # it was only set up there
                return RunStatus(()), False
            raise trouble or self.gone()
        log.positions.clear()
        status = await replay_copy(copy, log, parse_workers(workers, copy.run.workers), extent)
        if extent.lines is None:
            await asyncio.to_thread(_complete_curve, bench.session, tpu, copy)
        if self.attempt and self.attempt.cause in ("preempted", "rebooted"):
            log.note(f"Attempt {self.number} ended there: {self.attempt.detail or self.attempt.cause}.")
        return status, True

    def gone(self) -> TpuTuiError:
        what = f"The log of attempt {self.number} of run {self.run.id}"
        if self.attempt and not self.attempt.start:
            return TpuTuiError(f"{what} is not kept. It did not start: {self.attempt.detail}")
        if self.run.spec.job:
            limits = f"Copies are kept within max_log_mb, and {KEPT_RUNS} starts, for each TPU."
            return TpuTuiError(f"{what} is no longer kept.", f"{limits} Its record and its curve remain.")
        return TpuTuiError(
            f"{what} is gone: it was only on the workers, and they no longer have it.",
            "Logs outlive a TPU only if launch or babysit was watching it.",
        )

    async def _from_workers(
        self, bench: Workbench, tpu: Tpu, log: LogBuffer, workers: str, extent: Extent, follow: bool
    ) -> RunStatus:
        assert self.attempt is not None
        extent = replace(extent, run_id=self.attempt.start)
        if follow:
            return await bench.follow(tpu, log, workers=workers, forever=False, extent=extent)
        return await bench.logs(tpu, log, workers=workers, extent=extent)


def find_attempt(session: Session, run: Run, number: int | None = None) -> AttemptLog:
    """By default the latest. Raises if it has no log anywhere. It blocks."""
    attempts, settings = run.status.attempts, session.settings
    count = len(attempts) + bool(copies_by_id(settings, setup_id(run.id, len(attempts) + 1)))
    if not count:
        why = f" {run.status.why.rstrip('.')}." if run.status.why else ""
        words = "has not started yet" if run.status.state == "waiting" else "never started"
        raise TpuTuiError(f"Run {run.id} {words}, so it has no log.{why}", f"See: tpu-tui runs show {run.id}")
    number = count if number is None else number
    if not 1 <= number <= count:
        raise BadInput(
            f"Run {run.id} has had {plural(count, 'attempt')}.", f"See: tpu-tui runs show {run.id}"
        )
    attempt = attempts[number - 1] if number <= len(attempts) else None
    setups = copies_by_id(settings, setup_id(run.id, number))
    found = AttemptLog(run, number, attempt, setups, [], [])
    if attempt and attempt.start:
        found = replace(found, copies=copies_by_id(settings, attempt.start))
        if not (found.copies and all(copy.is_whole for copy in found.copies)):
            try:
                found = replace(found, reachable=_still_up(session, found, attempt))
            except TpuTuiError as error:
                found = replace(found, trouble=error)
    if not found.tpus:
        raise found.trouble or found.gone()
    return found


def wait_for_start(session: Session, run: Run, number: int | None, say: Callable[[str], None]) -> Run:
    """While a job is bringing up that attempt, or by default the next. It blocks."""
    said = False
    while run.status.state == "waiting" and (number is None or number == len(run.status.attempts) + 1):
        tasks = (progress for job, progress in session.jobs.tasks() if job.id == run.spec.job)
        if not any(progress.status == "running" for progress in tasks):
            break
        if not said:
            say(f"Waiting for job {run.spec.job} to start run {run.id}.")
        session.clock.sleep(_LOOK_SECONDS)
        run, said = Run(run.folder), True
    return run


class AttemptLogs:
    """For the app, which shows the slices one after another."""

    def __init__(self, session: Session, bench: Workbench, run: Run) -> None:
        self._session, self._bench, self._folder = session, bench, run.folder

    async def read(self, log: LogBuffer, extent: Extent = WHOLE, attempt: int | None = None) -> None:
        found = await asyncio.to_thread(lambda: find_attempt(self._session, Run(self._folder), attempt))
        for tpu in found.tpus:
            log.positions.clear()
            try:
                await found.read(self._bench, tpu, log, extent=extent)
            except TpuTuiError as error:
                if not log.window.end:
                    raise
                log.note(str(error))  # under the setup, which is still worth seeing


def _still_up(session: Session, found: AttemptLog, attempt: RunAttempt) -> list[Tpu]:
    """The very TPUs that the attempt was on. A namesake is not logged in to."""
    copied = {copy.run.tpu_id: copy.run.ref.name for copy in (*found.setups, *found.copies)}
    tenures = [each.name for each in found.run.status.tenures if each.tpu_id == attempt.tpu_id]
    names = {*tenures, *copied.values()} or {found.run.status.machine.name or found.run.spec.name}
    seen: dict[Ref, Tpu] = {}
    for name in sorted(names):
        with suppress(NoSuchTpu):
            seen |= {tpu.ref: tpu for tpu in session.find([f"{attempt.zone}/{name}"])}
    for request in [tpu for tpu in seen.values() if tpu.is_request]:
        with suppress(NoSuchTpu):
            nodes = session.find([f"{request.zone}/{name}" for name in request.node_names])
            seen |= {tpu.ref: tpu for tpu in nodes}
    ids = {attempt.tpu_id, *copied}
    requests = {tpu.name if tpu.is_request else tpu.queued_resource for tpu in seen.values() if tpu.id in ids}
    return [
        tpu
        for tpu in seen.values()
        if (tpu.id in ids or tpu.queued_resource in requests - {""})
        and tpu.phase is Phase.READY
        and not tpu.is_request
    ]


def _complete_curve(session: Session, tpu: Tpu, copy: RunCopy) -> None:
    """A watch that was killed may not have stored the last of it."""
    with closing(CurveFeed(session, tpu)) as feed:
        for worker in range(copy.run.workers):
            if not copy.was_emptied(worker):
                feed.take(worker, copy.read(worker, copy.segments(worker).end()), copy)
