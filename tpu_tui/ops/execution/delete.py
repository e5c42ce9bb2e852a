"""The steps that end a TPU: save its spec, then delete it once."""

from tpu_tui.errors import CloudError, Failure, Refused
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.records.plan import Delete, Save, require_same
from tpu_tui.ops.records.saved_specs import capture, is_dead, live_nodes

# A queued resource refuses a delete in these states, even with force.
_UNSETTLED = ("CREATING", "PROVISIONING", "SUSPENDING")


def save(work: Work, step: Save) -> None:
    target, saved = step.target, work.session.saved
    found = work.read(target.kind, target.ref)
    if found and work.facts.get("deleting", {}).get("id") != target.id:
        require_same(target, found)
    intact = found if found and found.tpu.id == target.id and found.tpu.state != "DELETING" else None
    if intact and (nodes := work.patiently(lambda: live_nodes(work.cloud, intact))):
        spec = work.patiently(lambda: capture(work.cloud, intact, nodes))
        if step.must_be_unchanged and not spec.same_as(step.spec):
            message = f"The settings of {spec.name} have changed since this was planned."
            raise Refused(message, "Nothing was deleted. Run the command again to see the new plan.")
        saved.save(spec, target.id)
    elif not saved.has(target.ref, target.id):
        saved.save(step.spec, target.id)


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
            _end_other_jobs(work, step)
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
        if step.only_if_unhealthy and not any(node.tpu.unhealthy or node.tpu.dead for node in nodes):
            raise Refused(f"{target.ref} is healthy again.", "It was not deleted.")
        work.note("")
        try:
            operation = work.send(step.change, step.protected, deleting={"id": target.id})
        except CloudError as error:
            if error.kind is not Failure.OUTAGE and not sent:
                work.record(deleting={})  # a plain refusal: nothing happened
            _wait_out(work, error)
        else:
            work.record(deleting={"id": target.id, "operation": operation})
            _end_other_jobs(work, step)


def _wait_out(work: Work, error: CloudError) -> None:
    if error.kind not in (Failure.NOT_FOUND, Failure.WRONG_STATE):  # the next look settles these
        work.back_off(error)


def _end_other_jobs(work: Work, step: Delete) -> None:
    """Neither a babysitter nor a job that lies interrupted may bring back what the user has deleted."""
    jobs, claims = work.session.jobs, work.progress.task.claims
    for watching in (True, False) if step.final else ():
        for job, progress in list(jobs.unfinished(claims, watching=watching)):
            if job.id != work.job.id and not progress.stop:
                jobs.cancel(job, progress, because=f"Stood down: you deleted {step.target.ref.name}.")
