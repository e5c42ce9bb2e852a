"""The steps that end a TPU: save its spec, then delete it once."""

from dataclasses import replace

from tpu_tui.errors import CloudError, Failure, Refused
from tpu_tui.ops.plan import Delete, Save
from tpu_tui.ops.saved import capture, is_dead, live_nodes
from tpu_tui.ops.work import Work, require_same

# A queued resource refuses a delete in these states, even with force.
_UNSETTLED = ("CREATING", "PROVISIONING", "SUSPENDING")


def save(work: Work, step: Save) -> None:
    spec = step.spec
    if found := work.read(step.target.kind, step.target.ref):
        require_same(step.target, found)
        if nodes := work.patiently(lambda: live_nodes(work.cloud, found)):
            spec = work.patiently(lambda: capture(work.cloud, found, nodes))
    if step.must_be_unchanged and not spec.same_as(step.spec):
        message = f"The settings of {spec.name} have changed since this was planned."
        raise Refused(message, "Nothing was deleted. Run the command again to see the new plan.")
    work.session.saved.save(spec, step.target.id)


def delete(work: Work, step: Delete) -> None:
    target = step.target
    for _ in work.polls(f"{target.ref.name} to be deleted"):
        sent = work.facts.get("deleting", {})
        sent = sent if sent.get("id") == target.id else {}
        if operation := sent.get("operation"):
            outcome = work.outcome(operation)
            failed = isinstance(outcome, CloudError)
            work.record(deleting={"id": target.id, "finished": outcome is not None and not failed})
            if isinstance(outcome, CloudError):
                _wait_out(work, outcome)
        found = work.read(target.kind, target.ref)
        if found is None or (sent and found.tpu.id != target.id):
            _end_babysitting(work, step)
            return
        require_same(target, found)
        if found.tpu.state == "DELETING" or (sent and work.facts["deleting"].get("finished")):
            continue
        if target.kind == "queued_resource" and found.tpu.state in _UNSETTLED:
            work.note(f"waiting while {found.tpu.state}")
            continue
        nodes = work.patiently(lambda: live_nodes(work.cloud, found))  # noqa: B023
        if step.only_if_dead and not is_dead(found, nodes):
            raise Refused(f"{target.ref} is {found.tpu.state} now, not dead.", "It was not deleted.")
        work.note("")
        # A queued resource can still be ACTIVE when all of its nodes are dead.
        change = replace(step.change, force=step.change.force or found.tpu.state == "ACTIVE")
        try:
            operation = work.send(change, step.protected, deleting={"id": target.id})
        except CloudError as error:
            if error.kind is not Failure.OUTAGE and not sent:
                work.record(deleting={})  # a plain refusal: nothing happened
            _wait_out(work, error)
        else:
            work.record(deleting={"id": target.id, "operation": operation})
            _end_babysitting(work, step)


def _wait_out(work: Work, error: CloudError) -> None:
    if error.kind not in (Failure.NOT_FOUND, Failure.WRONG_STATE):  # the next look settles these
        work.back_off(error)


def _end_babysitting(work: Work, step: Delete) -> None:
    jobs = work.session.jobs
    for job, progress in (
        list(jobs.unfinished(work.progress.task.claims, watching=True)) if step.final else ()
    ):
        if not progress.stop:
            jobs.cancel(job, progress, because=f"Stood down: you deleted {step.target.ref.name}.")
