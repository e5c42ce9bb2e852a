"""Ending runs on request: what that would do, doing it, and waiting for it. Everything blocks."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.ledger.rows import RunRow, Watches, has_its_turn
from tpu_tui.ops.ledger.unwatched import tpus_of
from tpu_tui.ops.records import history
from tpu_tui.ops.records.jobs import JobTask
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.text import exact_duration, plural

_LOOK_SECONDS = 0.2
_AFTERWARDS = {
    "keep": "Leaves the TPU up, and billed.",
    "stop": "Stops the TPU, unless it is locked or in use, or the results are not home.",
    "delete": "Deletes the TPU, unless it is locked or in use, or the results are not home.",
}


class Target(NamedTuple):
    row: RunRow
    run: Run
    watch: JobTask | None
    by: Literal["its watch", "a resume", "us"]


class Ended(NamedTuple):
    row: RunRow  # as it was before
    words: str
    failed: bool = False


@dataclass(frozen=True)
class Cancellation:
    session: Session
    targets: tuple[Target, ...]
    skipped: tuple[str, ...] = ()  # the runs that are over already, in words

    @property
    def title(self) -> str:
        count = len(self.targets)
        return f"Cancel {self.targets[0].row.name if count == 1 else plural(count, 'run')}"

    @property
    def typed(self) -> str:
        """What the user must type, as for any plan that deletes a living TPU."""
        if not any(
            each.by != "us" and each.run.spec.terms.when_done == "delete" and each.row.tpu_id
            for each in self.targets
        ):
            return ""
        return self.targets[0].row.name if len(self.targets) == 1 else str(len(self.targets))

    @property
    def lines(self) -> list[str]:
        lines = []
        for target in self.targets:
            row = target.row
            lines += ["", "  ".join(filter(None, (row.id, row.name, row.variables, row.state)))]
            lines += [f"  {text}" for text in self._steps(target)]
        return [*lines[1:], *([""] if self.skipped else []), *self.skipped]

    def carry_out(self) -> list[Ended]:
        """Asks each controller, and stops the runs that have none. It returns the ends of those."""
        self.session.require_writable()
        for target in self.targets:
            if target.by != "us":
                target.run.ask_to_cancel()
        resumed = [each.watch for each in self.targets if each.by == "a resume" and each.watch]
        for job in {watch.job.id: watch.job for watch in resumed}.values():
            self.session.jobs.resume(job)
        direct = [target for target in self.targets if target.by == "us"]
        return asyncio.run(_stop_all(self.session, direct)) if direct else []

    def ends(self) -> Iterator[Ended]:
        """Of the runs that a controller was asked to end, as each comes."""
        waiting, watches = [target for target in self.targets if target.by != "us"], Watches()
        while waiting:
            watches.look_again()
            for target in list(waiting):
                if ended := _end_of(target, watches):
                    waiting.remove(target)
                    yield ended
            self.session.clock.sleep(_LOOK_SECONDS if waiting else 0)

    def _steps(self, target: Target) -> Iterator[str]:
        row, terms = target.row, target.run.spec.terms
        if target.by == "a resume" and target.watch:
            job, chosen = target.watch.job, {each.row.id for each in self.targets}
            left = {run for each in job.tasks if not each.closed for run in _unfinished(self.session, each)}
            also = (
                f", which also goes on with {plural(len(left - chosen), 'other run')}"
                if left - chosen
                else ""
            )
            yield f"Resumes job {job.id} to do this{also}."
        if row.state in ("running", "unknown"):
            yield f"Stops it: TERM, and KILL after {exact_duration(self.session.settings.stop_grace)}."
        elif target.run.status.outcome:
            yield "Ends the wait for --idle-timeout."
        else:
            yield "Keeps it from starting."
        if target.by == "us":
            yield "Nothing watches it, so nothing is fetched, and the TPU stays up, and billed."
            return
        if terms.pull and row.attempts:
            yield f"Fetches {', '.join(terms.pull)} to {terms.to}."
        if target.run.spec.parallel:
            yield f"A TPU that it has goes to the next run. With none left: {_AFTERWARDS[terms.when_done]}"
        else:
            yield _AFTERWARDS[terms.when_done] if row.tpu_id else "Stops asking for a TPU."


def plan_cancel(session: Session, rows: Sequence[RunRow]) -> Cancellation:
    """It changes nothing. Raises if none of these can be cancelled."""
    runs, watches = Runs(session.settings), Watches()
    targets, skipped = [], []
    for row in rows:
        watch = watches.of(run := runs.get(row.id))
        would_come_back = watch and watch.progress.status == "interrupted" and row.last_known
        if watch and _lingers(run, watch):
            targets.append(Target(row, run, watch, "its watch"))
        elif run.status.outcome or (row.over and not would_come_back):
            skipped.append(f"Run {row.id} ({row.name}) is over already: {row.state}.")
        elif watch and watch.progress.status == "running":
            targets.append(Target(row, run, watch, "its watch"))
        elif watch and not watch.progress.closed and _may_resume(session, watch.job, rows):
            targets.append(Target(row, run, watch, "a resume"))
        elif row.state == "waiting" and not watch:
            skipped.append(
                f"Run {row.id} ({row.name}) is being started. Interrupt that command, or try again."
            )
        else:
            targets.append(Target(row, run, None, "us"))
    if not targets:
        raise Refused(
            skipped[0] if len(skipped) == 1 else "None of those runs is going.", "See: tpu-tui runs"
        )
    return Cancellation(session, tuple(targets), tuple(skipped))


def _lingers(run: Run, watch: JobTask) -> bool:
    """It is over, and its TPU is waiting out --idle-timeout."""
    waits = bool(run.status.outcome) and run.spec.terms.idle_timeout is not None
    return waits and watch.progress.status == "running" and has_its_turn(run, watch)


def _may_resume(session: Session, job: Job, rows: Sequence[RunRow]) -> bool:
    """A resume takes up every task, and must not bring back another run that the user has let go."""
    chosen = {row.id for row in rows}
    let_go = [_unfinished(session, each) for each in job.tasks if not each.closed and not each.unfinished]
    return job.status != "running" and all(runs and runs <= chosen for runs in let_go)


def _unfinished(session: Session, progress: Progress) -> set[str]:
    runs, found = Runs(session.settings), set()
    for run_id in progress.run_ids:
        with suppress(OSError, TpuTuiError):
            if (run := runs.get(run_id)).spec.command and not run.status.outcome:
                found.add(run_id)
    return found


def _end_of(target: Target, watches: Watches) -> Ended | None:
    """None while its controller is still at it."""
    watch, run = watches.of(target.run), Run(target.run.folder)
    status = run.status
    if watch and watch.progress.status == "running":
        if not status.outcome or has_its_turn(run, watch):
            return None
    elif watch and has_its_turn(run, watch):
        progress = watch.progress
        if progress.status == "interrupted":
            return Ended(
                target.row, f"Its job was interrupted. To go on: tpu-tui jobs resume {watch.job.id}", True
            )
        kept = progress.kept is not None
        words = f"{progress.message}\n{progress.hint}".strip() if kept else progress.message
        return Ended(target.row, words, failed=kept or not status.outcome)
    if not status.outcome:
        return Ended(
            target.row, f"Its job has ended without ending it. See: tpu-tui jobs show {run.spec.job}", True
        )
    fetched = f" Fetched {', '.join(status.brought)} to {run.spec.terms.to}." if status.brought else ""
    return Ended(target.row, f"{status.state.capitalize()}.{fetched}")


async def _stop_all(session: Session, targets: Sequence[Target]) -> list[Ended]:
    from tpu_tui.ops.workers.workbench import Workbench  # SSH is slow to import
    from tpu_tui.remote.runs import kill_run

    fleet = await asyncio.to_thread(session.fleet, sorted({target.row.zone for target in targets}))

    async def stop_on(tpu: Tpu, run: Run) -> bool:
        """Whether it was still going. Any other run there is left alone."""
        bench.require_changeable(tpu)
        [found] = await bench.statuses([tpu], log_in=True)
        starts = {worker.run for worker in found.workers if worker.tag and worker.tag.run == run.id}
        starts |= {attempt.start for attempt in run.status.attempts[-1:] if attempt.start}
        pod, grace = await bench.pod(tpu), session.settings.stop_grace
        return any([await kill_run(pod, grace=grace, only=start) for start in starts])

    async def stop(target: Target) -> Ended:
        row, run = target.row, target.run
        try:
            if row.state in ("running", "unknown"):
                if not (tpus := tpus_of(fleet, row)):
                    raise fleet.problem() or TpuTuiError("Its TPU is gone.")
                if not any(await asyncio.gather(*(stop_on(tpu, run) for tpu in tpus))):
                    return Ended(row, "It was no longer going.")
            run = Run(run.folder)
            run.update(run.status.over("cancelled", "you cancelled it", session.clock.now()))
        except (TpuTuiError, OSError) as error:
            return Ended(row, str(error), failed=True)
        history.record(
            session.settings,
            "run_killed",
            Ref(row.zone, row.tpu),
            f"Run {row.id} on {row.tpu} was cancelled.",
        )
        return Ended(row, "Cancelled. Its TPU is left as it is, and billed while it is up.")

    async with Workbench(session) as bench:
        return list(await asyncio.gather(*map(stop, targets)))
