"""The step that creates a TPU exactly once, through stockouts, lost replies and restarts.

The journal's `attempt` is a request that may have reached Google. While one is open, the job stays in
its zone: there, the name being taken makes a second request harmless.
"""

import random
import time
from typing import TYPE_CHECKING

from tpu_tui.cloud.failures import failure, from_operation
from tpu_tui.cloud.tpu_api.specs import Spec
from tpu_tui.errors import CloudError, Failure, Refused, TpuTuiError
from tpu_tui.model import COMING_STATES, QUEUE_STATES, Json, Kind, Ref
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.execution.delete import delete
from tpu_tui.ops.records.plan import Create, Delete, Target

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Reading

_CLOCK_SKEW = 300  # seconds that this machine's clock may differ from Google's
_QUOTA_PATIENCE = 5  # quota is not cured by a quick retry, so wait this many intervals
_RESENDS = 3  # of a create that Google accepted, and then failed for no reason that we know
_HOPELESS = (Failure.NO_QUOTA, Failure.ZONE_UNAVAILABLE)
_SHORTAGES = (Failure.STOCKOUT, Failure.QUOTA)


def create(work: Work, step: Create) -> None:
    by_zone = {spec.zone: spec for spec in step.specs}
    zones = list(by_zone)
    begun_in = work.facts.get("attempt", {}).get("zone", zones[0])
    round_ = zones[zones.index(begun_in) :]
    while True:
        errors = []
        for zone in round_:
            if earlier := work.facts.get("attempt", {}).get("zone"):
                _clear_failed_attempt(work, by_zone[earlier])
            work.note(f"creating in {zone}" if zone != step.specs[0].zone else "")
            if (error := _try_zone(work, by_zone[zone])) is None:
                return
            errors.append(error)
            if error.kind in _HOPELESS:
                zones.remove(zone)
        if not step.retry or not zones:
            raise errors[-1]
        only_quota = all(error.kind is Failure.QUOTA for error in errors if error.kind not in _HOPELESS)
        seconds = step.retry * (_QUOTA_PATIENCE if only_quota else 1)
        seconds *= random.uniform(1, step.retry_randomness)
        work.note("quota used up" if only_quota else "no capacity", until=time.time() + seconds)
        work.pause(seconds)
        round_ = list(zones)


def _try_zone(work: Work, spec: Spec) -> CloudError | None:
    """None once the TPU exists; else a definite failure that another zone or time may cure."""
    resends = _RESENDS
    while True:
        _clear_failed_attempt(work, spec)
        error = None if work.facts.get("created") else _request(work, spec)
        error = error or _settle(work, spec)
        if error is None or error.kind in _HOPELESS + _SHORTAGES or (error.passing and not resends):
            return error
        if error.kind is Failure.EXISTS:
            raise Refused(error.message, error.hint)
        work.back_off(error)
        resends -= 1


def _request(work: Work, spec: Spec) -> CloudError | None:
    """Get the resource accepted, and its id recorded; or return why it surely was not."""
    sent_just_now = False
    for _ in work.polls(f"Google to accept {spec.name}"):
        attempt = work.facts.get("attempt", {})
        outcome = work.outcome(attempt["operation"], creating=True) if "operation" in attempt else None
        if isinstance(outcome, CloudError):
            return _failed(work, outcome)
        found = work.read(spec.kind, spec.ref)
        if found and (sent_just_now or _is_ours(work, spec, found, outcome)):
            if outcome and str(outcome.get("id", found.tpu.id)) != found.tpu.id:
                raise _name_taken(spec)
            work.record(created={"zone": spec.zone, "id": found.tpu.id})
            return None
        if found:
            raise _name_taken(spec)
        if outcome is not None and (spec.kind == "queued_resource" or not spec.interruptible):
            work.record(attempt={})
            raise TpuTuiError(
                f"{spec.ref} was created, and someone has deleted it since.", "Create it again."
            )
        if outcome is not None:
            return _failed(work, _vanished(work, spec))
        mine = {"zone": spec.zone, "first": attempt.get("first", time.time()), "last": time.time()}
        try:
            operation = work.send(spec.change, attempt=mine)
        except CloudError as error:
            if error.kind is not Failure.OUTAGE:
                work.record(attempt=attempt)  # this request did nothing, but an earlier one may have
            if error.passing:
                work.back_off(error)
            elif not (attempt and work.read(spec.kind, spec.ref)):
                return _failed(work, error) if attempt else error
        else:
            work.record(attempt=mine | {"operation": operation})
            sent_just_now = True
    return None


def wait_for_capacity(work: Work, kind: Kind, ref: Ref) -> "Reading | None":
    """The resource once it has capacity or has failed for want of it. Time in a queue has no deadline."""
    deadline = work.polls(f"{ref.name} to be created")
    while (found := work.read(kind, ref)) and found.tpu.state in COMING_STATES:
        if found.tpu.state in QUEUE_STATES:
            work.note("in the queue", since=found.tpu.created)
            work.pause(work.settings.poll_interval)
        else:
            work.note("")
            next(deadline)
    return found


def _settle(work: Work, spec: Spec) -> CloudError | None:
    found = wait_for_capacity(work, spec.kind, spec.ref)
    if found is None and spec.kind == "queued_resource":
        raise Refused(f"Someone deleted the queued resource {spec.name}.", "Create it again.")
    if found is None:
        return _failed(work, _vanished(work, spec))
    if found.tpu.id != work.facts["created"]["id"]:
        raise _name_taken(spec)
    return _failed(work, _why_dead(work, found)) if found.tpu.dead else None


def _clear_failed_attempt(work: Work, spec: Spec) -> None:
    """A failed create can leave a dead resource of ours behind, which holds the name and some quota."""
    if not work.facts.get("attempt", {}).get("failed"):
        return
    for _ in work.polls(f"what is left of {spec.name} to go"):
        found = work.read(spec.kind, spec.ref)
        if found is None or not _is_ours(work, spec, found, None):
            break
        if found.tpu.dead:
            delete(work, Delete(Target(spec.kind, spec.ref, found.tpu.id), only_if_dead=True))
            break
        if found.tpu.state == "READY":
            raise Refused(f"Google reported a failure, yet {spec.ref} is READY.", "It was left as it is.")
    work.record(attempt={})


def _is_ours(work: Work, spec: Spec, found: "Reading", outcome: Json | None) -> bool:
    attempt = work.facts.get("attempt", {})
    if known_id := (outcome or {}).get("id") or attempt.get("id"):
        return bool(str(known_id) == found.tpu.id)
    if not attempt or not spec.describes(found.raw):
        return False
    latest = attempt["last"] + work.settings.request_timeout + _CLOCK_SKEW
    return bool(attempt["first"] - _CLOCK_SKEW <= (found.tpu.created or latest) <= latest)


def _failed(work: Work, error: CloudError) -> CloudError:
    attempt = {key: work.facts["attempt"][key] for key in ("zone", "first", "last")}
    work.record(attempt=attempt | {"failed": True, "id": work.facts.get("created", {}).get("id")}, created={})
    return error


def _why_dead(work: Work, found: "Reading") -> CloudError:
    tpu, project = found.tpu, work.cloud.project
    if tpu.state != "FAILED" and not tpu.ended_by_user:
        return failure(Failure.STOCKOUT, f"{tpu.name} was {tpu.state} as soon as it was created.", project)
    error = from_operation(found.raw["state"].get("failedData", {}).get("error", {}), project, creating=True)
    if error.kind in _SHORTAGES + _HOPELESS:
        return error
    message = f"The queued resource {tpu.name} is {tpu.state}. {tpu.detail}".strip()
    return CloudError(Failure.WRONG_STATE, message, "Clear it away with: tpu-tui sweep")


def _vanished(work: Work, spec: Spec) -> CloudError:
    return failure(Failure.STOCKOUT, f"{spec.name} vanished while being created.", work.cloud.project)


def _name_taken(spec: Spec) -> Refused:
    message = f"{spec.ref} exists, and this job did not create it."
    return Refused(message, "It was not touched. Look at it with: tpu-tui list")
