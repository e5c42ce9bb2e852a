"""Asking in several zones at once, keeping the first TPU that is ready, and taking the others back.

A race is a job of its own, with a task for each zone, so that it outlives the job that waits for its winner.
It runs on threads of that job's process, or in its own if it is resumed alone.
"""

import os
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from tpu_tui import __version__
from tpu_tui.cloud.changes import Change
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import CloudError, Failure, LocksUnknown, Refused, Reserved, TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.execution.create import create, find_own, give_up_attempt, summed_up
from tpu_tui.ops.execution.delete import delete, tidy
from tpu_tui.ops.execution.readiness import wait_ready
from tpu_tui.ops.execution.work import READ_ONLY_NOTE, Stopped, TimedOut, Work
from tpu_tui.ops.records import history
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import (
    Contend,
    Create,
    Delete,
    Plan,
    Target,
    Task,
    WaitReady,
    Withdraw,
    own_command,
)
from tpu_tui.ops.records.statuses import LOGIN_NOTE
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.text import plural

RunJob = Callable[[Session, Job], None]
_THREAD = "race"
_REFUSALS = 3  # of a loser's delete, before the user is told that it stands

# The step that waits for a race's winner.


def race(work: Work, step: Create, run: RunJob) -> None:
    if work.progress.created:
        return
    jobs = work.session.jobs
    job = jobs.race_of(work.progress)
    if job is None or (job.decided and job.winner is None):
        job = _begin(work, step, run)
    try:
        _wait_for_winner(work, job, run)
    finally:
        jobs.call_off_race(job)
        if job.winner is not None:
            work.record(created=job.tasks[job.winner].created)
    if job.winner is None:
        work.pause(0)
        raise _why_none_won(job)


def losers_words(work: Work) -> str:
    job = work.session.jobs.race_of(work.progress)
    if not (zones := [each.task.ref.zone for each in job.losers if each.attempt] if job else []):
        return ""
    return f"Job {work.facts['race']} goes on withdrawing it from {', '.join(zones)}."


def _begin(work: Work, step: Create, run: RunJob) -> Job:
    work.session.require_writable()
    job_id = secrets.token_hex(4)
    work.record(race=job_id)
    with ExitStack() as ownership:
        job, _ = ownership.enter_context(work.session.jobs.created(_plan(work, step), job_id))
        _run_beside(work.session, job, ownership.pop_all(), run)
    return job


def _plan(work: Work, step: Create) -> Plan:
    def task(zone: str) -> Task:
        specs = tuple(spec for spec in step.specs if spec.zone == zone)
        steps = (Contend(replace(step, specs=specs, race=False)), Withdraw())
        # The job that waits holds the claims, and a later race waits for this one.
        return Task(specs[0].ref, " or ".join(spec.accelerator_type for spec in specs), steps, claims=())

    plan, tasks = work.job.plan, tuple(map(task, dict.fromkeys(spec.zone for spec in step.specs)))
    where = (plan.project, plan.endpoints, plan.requester)
    return Plan("race", *where, tasks, configuration=plan.configuration, race_of=plan.parent or work.job.id)


def _wait_for_winner(work: Work, job: Job, run: RunJob) -> None:
    while not job.refresh().decided and (going := [each for each in job.tasks if _is_in(each)]):
        _revive(work.session, job, run)
        if all(each.under_way for each in going):
            _show(work, job, going)
        seen = job.revision
        work.pause(work.settings.poll_interval, or_until=lambda: job.refresh().revision != seen)  # noqa: B023


def _is_in(contender: Progress) -> bool:
    return contender.unfinished and not contender.facts.get("out")


def _show(work: Work, job: Job, going: list[Progress]) -> None:
    notes = Counter(
        "creating" if each.note.startswith("creating") else each.note or "creating" for each in going
    )
    held_up = all(each.until or each.since or each.facts.get("last_error") for each in going)
    if trouble := next((note for note in (LOGIN_NOTE, READ_ONLY_NOTE) if note in notes), ""):
        work.note(trouble)
    else:
        states = ", ".join(f"{note} in {plural(count, 'zone')}" for note, count in sorted(notes.items()))
        work.note(f"racing: {states}", since=job.created if held_up else None)
    said = {each.task.ref.zone: each.facts.get("last_error") for each in job.tasks}
    errors = " ".join(f"{zone}: {error}" for zone, error in said.items() if error)
    if errors != work.facts.get("last_error", ""):
        work.record(last_error=errors)


def _why_none_won(job: Job) -> CloudError:
    if not all(out := [each.facts.get("out") for each in job.tasks]):
        return CloudError(Failure.ABORTED, f"Its race, job {job.id}, was ended.", "Create it again.")
    return summed_up(
        {
            each.task.ref.zone: CloudError(Failure(why["kind"]), why["message"], why["hint"])
            for each, why in zip(job.tasks, out, strict=True)
            if why
        }
    )


# Where a race runs.


def resume_races(session: Session, job: Job, run: RunJob) -> None:
    """Those that were interrupted with this job."""
    for each in session.jobs.all():
        if each.plan.race_of == job.id:
            _revive(session, each, run)


def outlast_races() -> None:
    """The last act of a job's process. A loser may not be deletable for hours."""
    while races := [thread for thread in threading.enumerate() if thread.name == _THREAD]:
        races[0].join()


def _revive(session: Session, job: Job, run: RunJob) -> None:
    if job.refresh().status == "interrupted":
        with suppress(Refused), ExitStack() as ownership:  # someone else just has
            ownership.enter_context(session.jobs.owning(job))
            _run_beside(session, job, ownership.pop_all(), run)


def _run_beside(session: Session, job: Job, ownership: ExitStack, run: RunJob) -> None:
    def run_owned() -> None:
        with ownership:
            with suppress(OSError):  # it is only for show
                job.append("runner", pid=os.getpid(), version=__version__)
            run(session, job)

    threading.Thread(target=run_owned, name=_THREAD).start()


# One zone's steps.


class _Contender(Work):
    """Its waits end once the race is decided."""

    def _is_stopped(self) -> bool:
        return self.job.refresh().decided


def contend(work: Work, step: Contend, run: RunJob) -> None:
    if work.facts.get("out"):
        return
    contender = _Contender(work.session, work.job, work.number)
    try:
        contender.pause(0)
        if not work.progress.attempt:
            _wait_for_name(contender, run)
        _bring_up(contender, step.create)
        work.write("won")
    except Stopped:
        pass
    except TpuTuiError as error:
        kind = error.kind if isinstance(error, CloudError) else Failure.WRONG_STATE
        work.record(out={"kind": kind, "message": error.message, "hint": error.hint})


def _wait_for_name(work: Work, run: RunJob) -> None:
    """An earlier race may still be withdrawing its own request of this name."""
    refs = set(work.progress.task.creates[0].refs)
    tasks = [
        each
        for each in work.session.jobs.tasks()
        if each.job.created < work.job.created and any(key.ref in refs for key in each.progress.keys)
    ]
    for job, progress in tasks:
        while job.plan.race_of and job.refresh().decided and progress.unfinished:
            _revive(work.session, job, run)
            work.note("withdrawing an earlier request", since=work.job.created)
            work.pause(work.settings.poll_interval)
    # A read that lags may still show what was deleted last, with the very settings that we ask for.
    past_it = [each for _, each in tasks if each.status == "done" or each.facts.get("race") == work.job.id]
    if deleted := [each.deleting.id for each in past_it if each.deleting]:
        work.record(deleted_before=deleted)


def _bring_up(work: Work, step: Create) -> None:
    while True:
        try:
            create(work, step)
        except TimedOut:  # PROVISIONING can last for hours, and then succeed
            continue
        assert work.progress.created is not None
        spec = work.progress.spec_of(work.progress.created)
        try:
            wait_ready(work, WaitReady(tuple(Ref(spec.zone, name) for name in spec.node_names)))
            return
        except TpuTuiError as error:
            if isinstance(error, TimedOut | CloudError) or not (spec.interruptible and step.retry):
                raise
            give_up_attempt(work, CloudError(Failure.STOCKOUT, error.message))  # it was preempted at once
            work.pause(step.retry)


class _Loser(Work):
    """Nobody confirms its delete, so any sign that the user has settled on this TPU stops that."""

    def note(self, text: str, *, until: float | None = None, since: float | None = None) -> None:
        shown = text if text in ("", LOGIN_NOTE) else f"lost; {text}"
        super().note(shown, until=until, since=since)

    def _guarded(self, change: Change) -> tuple[Ref, ...]:
        found = self.session.reservations.survey()
        if found.team_problem:
            raise LocksUnknown(found.team_problem.message)
        locks = [held for held in found.holds if held.alive and not held.is_own_watch]
        for ref in self.progress.task.creates[0].refs:
            if any(held.zone and held.covers(ref) for held in locks):  # one with no zone means the winner
                raise Reserved(f"{ref} is reserved.")
            deploys = DeployStore(self.settings, ref).folder.glob("*.json")
            if any(each.stat().st_mtime > self.job.created for each in deploys):
                by_hand = own_command("delete", ref, self.job.plan.project)
                message = "You have deployed to it since the race began."
                raise Refused(message, f"It stands, and is billed. To delete it: {by_hand}")
        return ()


def withdraw(work: Work) -> str:
    """However long it takes: a request cannot be deleted while it is PROVISIONING."""
    if work.job.winner == work.number:
        return f"It won in {work.progress.place.zone}."
    work, refusals = _Loser(work.session, work.job, work.number), 0
    while sent := work.progress.attempt:
        try:
            _take_back(work, work.progress.spec_of(sent))
            break
        except TimedOut:
            continue
        except Reserved:
            work.note("waiting while it is reserved")
        except TpuTuiError:
            if work.session.read_only:
                work.note(READ_ONLY_NOTE)
            elif (refusals := refusals + 1) == _REFUSALS:
                raise
        work.pause(work.settings.poll_interval)
    if out := work.facts.get("out"):
        return f"It dropped out. {out['message']}"
    return "Withdrawn."


def _take_back(work: Work, spec: Spec) -> None:
    if (found := find_own(work, spec)) and not _is_anothers(work, found.tpu):
        delete(work, Delete(Target(spec.kind, spec.ref, found.tpu.id), force=found.tpu.is_request))
        text = f"Withdrew {spec.name} from {spec.zone} (race, job {work.job.id})."
        history.record(work.settings, "deleted", spec.ref, text)
    tidy(work, spec.kind, spec.ref)


def _is_anothers(work: Work, tpu: Tpu) -> bool:
    """A request whose reply was lost is known only by its settings, which a later job's may share."""
    about = work.session.jobs.about(work.session.key(tpu.kind, tpu.ref))
    return any(job.id != work.job.id and each.created and each.created.id == tpu.id for job, each in about)
