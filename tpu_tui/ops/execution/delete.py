"""The steps that end a TPU: save its spec, then delete it once."""

import secrets
from dataclasses import replace

from tpu_tui.cloud.reading import Reading
from tpu_tui.errors import CloudError, Failure, Refused
from tpu_tui.model import Kind, Ref
from tpu_tui.ops.execution.context import LOOKS, Work
from tpu_tui.ops.records.facts import Deleting
from tpu_tui.ops.records.saved_specs import capture, is_dead
from tpu_tui.ops.records.steps import Delete, Save, require_same
from tpu_tui.remote.deploys.store import DeployStore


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
        if job.id != work.job.id and progress.unfinished and not progress.stop:
            jobs.cancel(job, progress, because=f"Stood down: you deleted {target.ref.name}.")
