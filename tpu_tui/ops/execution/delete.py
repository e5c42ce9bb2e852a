"""The steps that end a TPU, or the jobs that would bring it up."""

import secrets
from contextlib import suppress
from dataclasses import replace

from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import paths_of_delete
from tpu_tui.errors import CloudError, Failure, LocksUnknown, Refused
from tpu_tui.model import Kind, Ref
from tpu_tui.ops.execution.work import LOOKS, Work
from tpu_tui.ops.records.jobs import JobTask
from tpu_tui.ops.records.journal import Deleting, Progress
from tpu_tui.ops.records.plan import CallOff, Delete, Save, Target, require_same
from tpu_tui.ops.records.saved_specs import capture, is_dead
from tpu_tui.remote.deploys.store import DeployStore

# The steps that end a TPU: save its spec, then delete it once.


def save(work: Work, step: Save) -> None:
    target, saved = step.target, work.session.saved
    sent = work.progress.deleting is not None and work.progress.deleting.id == target.id
    found = work.confirm(target.kind, target.ref, target.is_shown_by, 2 if sent else LOOKS)
    if found and not sent:
        require_same(target, found)
    going = ("DELETING", "STOPPING") if sent else ("DELETING",)  # a VM is stopped on its way out
    intact = found if found and target.is_shown_by(found) and found.tpu.state not in going else None
    if intact and (nodes := work.members(intact)):
        spec = work.patiently(lambda: capture(work.session.source(target.kind), intact, nodes))
        if step.must_be_unchanged and not spec.same_as(step.spec):
            message = f"The settings of {spec.name} have changed since this was planned."
            raise Refused(message, "Nothing was deleted. Run the command again to see the new plan.")
        saved.save(spec, target.id)
    elif not saved.has(target.ref, target.id):
        saved.save(step.spec, target.id)


def delete(work: Work, step: Delete) -> None:
    target, token = step.target, secrets.token_hex()
    for _ in work.polls(f"{target.ref.name} to be deleted"):
        if work.progress.deleting and work.progress.deleting.operation:
            token = secrets.token_hex()  # that request was answered, so another would be a new one
        sent = _follow_up(work, step)
        finished = sent is not None and sent.finished
        # Until Google has said that it is deleted, one read that says so may be wrong.
        found = work.confirm(target.kind, target.ref, target.is_shown_by, 1 if finished else LOOKS)
        if found is None or (sent and not target.is_shown_by(found)):
            _end_other_jobs(work, step)
            tidy(work, target.kind, target.ref, must=step.final)
            return
        require_same(target, found)
        if finished or found.tpu.state == "DELETING":
            continue
        if not work.session.source(target.kind).can_delete(found.tpu):
            work.note(f"waiting while {found.tpu.state}")
            continue
        found.tpu.require_deletable()
        _require_condition(work, step, found)
        _send(work, step, sent, token)


def tidy(work: Work, kind: Kind, ref: Ref, *, must: bool = False) -> None:
    """Remove what we made for a TPU that is not there. It costs nothing, so it holds up no create."""
    try:
        if not work.session.read_only:
            work.patiently(lambda: work.session.source(kind).tidy(kind, ref))
    except CloudError as error:
        if must:
            message = f"{ref} is deleted, but not all that was made for it. {error.message}"
            raise CloudError(error.kind, message, error.hint) from error


def _follow_up(work: Work, step: Delete) -> Deleting | None:
    """What this task has sent for this target, once its operation has had its say."""
    target, sent = step.target, work.progress.deleting
    if sent is None or sent.id != target.id:
        return None
    if sent.operation:
        ended = work.wait_for(sent.operation, step.change, lambda found: not target.is_shown_by(found))
        work.record(deleting=Deleting(target.id, finished=ended.done))
        if ended.error:
            _wait_out(work, ended.error)
    return work.progress.deleting


def _require_condition(work: Work, step: Delete, found: Reading) -> None:
    def objection(reading: Reading | None) -> str:
        if reading is None or not step.target.is_shown_by(reading):
            return f"{step.target.ref} has just changed."
        nodes = work.members(reading)
        if step.only_if_dead and not is_dead(reading, nodes):
            return f"{step.target.ref} is {reading.tpu.state} now, not dead."
        if step.only_if_unhealthy and not any(node.tpu.unwell or node.tpu.dead for node in nodes):
            return f"{step.target.ref} is healthy again."
        return ""

    if not (step.only_if_dead or step.only_if_unhealthy) or not (first := objection(found)):
        return
    # A reading that objects may be stale, but it takes two that do not to outweigh it.
    for _ in range(2):
        work.pause(work.settings.poll_interval)
        if objection(work.read(step.target.kind, step.target.ref)):
            raise Refused(first, "It was not deleted.")


def _send(work: Work, step: Delete, earlier: Deleting | None, token: str) -> None:
    work.note("")
    change = replace(step.change, token=token, target_id=step.target.id)
    try:
        operation = work.send(change, step.protected, deleting=Deleting(step.target.id))
    except LocksUnknown as unknown:
        work.wait_for_locks(unknown)
    except CloudError as error:
        if error.kind is not Failure.OUTAGE and not earlier:
            work.record(deleting=None)  # a plain refusal: nothing happened
        if earlier and not error.transient and _is_going(work, step):
            return  # the earlier one got through, so there is no giving up now
        _wait_out(work, error)
    else:
        work.record(deleting=Deleting(step.target.id, operation))
        _end_other_jobs(work, step)


def _is_going(work: Work, step: Delete) -> bool:
    def going(found: Reading | None) -> bool:
        return found is None or found.tpu.state == "DELETING"

    return going(work.confirm(step.target.kind, step.target.ref, going))


def _wait_out(work: Work, error: CloudError) -> None:
    if error.kind not in (Failure.NOT_FOUND, Failure.WRONG_STATE):  # the next look settles these
        work.back_off(error)


def _end_other_jobs(work: Work, step: Delete) -> None:
    """Neither a babysitter nor a job that lies interrupted may bring back what the user has deleted."""
    if not step.final:
        return
    jobs, target = work.session.jobs, step.target
    for ref in work.progress.task.claims:
        DeployStore(work.settings, ref).mark_deleted()
    for job, progress in jobs.about(work.session.key(target.kind, target.ref)):
        if job.id != work.job.id and progress.unfinished and not (progress.stop or job.plan.race_of):
            jobs.cancel(job, progress, because=f"Ended: you deleted {target.ref.name}.")
    if (team := work.session.reservations.team) and not (work.job.plan.parent or work.facts.get("team_told")):
        work.record(team_told=True)
        with suppress(CloudError, OSError):  # then only the audit log can tell its watcher
            team.call_off_watch(target.ref)
    for key, race in jobs.leaving().items():
        if key.ref.name == target.ref.name:  # the user takes it that nothing of this name is billed now
            jobs.call_off_race(race)


# The step that deletes a TPU which is not there yet: it ends the jobs that are trying to create it.


def call_off(work: Work, step: CallOff) -> None:
    work.session.require_writable()
    others = _end_jobs(work, step)
    leaving = work.session.jobs.leaving()
    for spec in step.specs:
        if work.session.key(spec.kind, spec.ref) in leaving:
            continue  # its race sees to that, however long it takes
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
        return [
            each
            for each in others
            if not parent or parent in (each.job.id, each.job.plan.parent, each.job.plan.race_of)
        ]

    for _ in work.polls("the other jobs to end"):
        others = [(job, progress) for job, progress in about_it() if job.id != work.job.plan.parent]
        going = [(job, progress) for job, progress in others if progress.unfinished and not job.plan.race_of]
        for job, progress in sorted(going, key=lambda pair: not pair[0].plan.watches):
            if not progress.stop:
                jobs.cancel(job, progress, because=f"Ended: you deleted {step.specs[0].name}.")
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
