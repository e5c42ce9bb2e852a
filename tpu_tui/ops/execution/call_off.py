"""The step that deletes a TPU which is not there yet: it ends the jobs that are trying to create it."""

from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import paths_of_delete
from tpu_tui.errors import Refused
from tpu_tui.ops.execution.context import LOOKS, Work
from tpu_tui.ops.execution.delete import delete, save, tidy
from tpu_tui.ops.records.jobs import JobTask
from tpu_tui.ops.records.journal import Progress
from tpu_tui.ops.records.steps import CallOff, Delete, Save, Target


def call_off(work: Work, step: CallOff) -> None:
    work.session.require_writable()
    others = _end_jobs(work, step)
    for spec in step.specs:
        # A request that was on its way when its job ended may take a moment to show.
        sent = any(p.attempt and p.attempt.zone == spec.zone and not p.attempt.failed for p in others)
        if (found := work.confirm(spec.kind, spec.ref, bool, LOOKS if sent else 2)) is None:
            tidy(work, spec.kind, spec.ref)
            continue
        if not any(_knows(progress, spec, found) for progress in others):
            message = f"The jobs have ended. {spec.ref} exists, but they did not create it."
            raise Refused(message, "It was not touched. Look at it with: tpu-tui list")
        found.tpu.require_deletable()
        target = Target(spec.kind, spec.ref, found.tpu.id)
        save(work, Save(target, spec))
        delete(work, Delete(target, force=found.tpu.is_request, also=paths_of_delete(*found)))


def _end_jobs(work: Work, step: CallOff) -> list[Progress]:
    """Every task that was ever about this TPU, once none of them runs any more."""
    jobs, keys = work.session.jobs, {work.session.key(spec.kind, spec.ref) for spec in step.specs}

    def about_it() -> list[JobTask]:
        parent = work.job.plan.parent  # with nobody there, another job's TPU is not ours to end
        others = [each for each in jobs.about(*keys) if each.job.id != work.job.id]
        return [each for each in others if not parent or parent in (each.job.id, each.job.plan.parent)]

    for _ in work.polls("the other jobs to end"):
        others = [(job, progress) for job, progress in about_it() if job.id != work.job.plan.parent]
        going = [(job, progress) for job, progress in others if progress.unfinished]
        for job, progress in sorted(going, key=lambda pair: not pair[0].plan.watches):
            if not progress.stop:
                jobs.cancel(job, progress, because=f"Stood down: you deleted {step.specs[0].name}.")
        if not going:
            break
    return [progress for _, progress in about_it()]


def _knows(progress: Progress, spec: Spec, found: Reading) -> bool:
    """Whether this task made what is there, or was planned for it."""
    planned = [target.id for step in progress.task.steps if (target := getattr(step, "target", None))]
    recorded = [fact.id for fact in (progress.attempt, progress.created) if fact]
    sent = progress.attempt
    # A create that surely failed can have left only something dead.
    unanswered = sent is not None and sent.zone == spec.zone and (found.tpu.dead or not sent.failed)
    asked = [each for each in progress.task.creates if each.zone == spec.zone]
    return found.tpu.id in planned + recorded or (
        unanswered and any(each.describes(found.raw) for each in asked)
    )
