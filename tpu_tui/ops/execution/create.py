"""The step that creates a TPU exactly once, through stockouts and restarts: which zone to try, and when."""

import random
import time

from tpu_tui.cloud.source import Spec
from tpu_tui.errors import CloudError, Failure, Refused
from tpu_tui.ops.execution.attempt import Vanished, attempt, clear_failed_attempt, give_up_attempt
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.execution.delete import tidy
from tpu_tui.ops.records.steps import Create, Delete

_QUOTA_PATIENCE = 5  # quota is not cured by a quick retry, so wait this many intervals
_RESENDS = 3  # of a create that failed in a way that may pass, or that has to be confirmed
_SHORTAGES = (Failure.STOCKOUT, Failure.QUOTA)
_EVERYWHERE = (Failure.LOGIN, Failure.API_DISABLED, Failure.ABORTED)  # no other zone would say otherwise


def create(work: Work, step: Create) -> None:
    by_zone = {spec.zone: spec for spec in step.specs}
    zones = list(by_zone)
    begun = work.progress.created or work.progress.attempt
    round_ = zones[zones.index(begun.zone) :] if begun else list(zones)
    reasons: dict[str, CloudError] = {}
    while True:
        for zone in round_:
            if earlier := work.progress.attempt:
                clear_failed_attempt(work, by_zone[earlier.zone])
            spec = by_zone[work.progress.created.zone if work.progress.created else zone]
            work.note(f"creating in {spec.zone}" if spec is not step.specs[0] else "")
            last_chance = len(zones) == 1 or (zone == round_[-1] and not step.retry)
            if (error := _try_zone(work, spec, may_wait=last_chance)) is None:
                return
            if work.progress.attempt:
                tidy(work, spec.kind, spec.ref)
            if error.kind in _EVERYWHERE:
                raise error
            reasons[zone] = error
            if not (error.transient or error.kind in _SHORTAGES):
                zones.remove(zone)
        if not step.retry or not zones:
            raise _summed_up(reasons)
        if failed := work.progress.attempt:  # now, before anyone else can have taken the name
            clear_failed_attempt(work, by_zone[failed.zone])
        only_quota = all(zone in reasons and reasons[zone].kind is Failure.QUOTA for zone in zones)
        seconds = step.retry * (_QUOTA_PATIENCE if only_quota else 1)
        seconds *= random.uniform(1, step.retry_randomness)
        if (said := _summed_up(reasons).message) != work.facts.get("last_error"):
            work.record(last_error=said)
        work.note("quota used up" if only_quota else "no capacity", until=time.time() + seconds)
        work.pause(0 if work.progress.created else seconds)
        round_ = list(zones)


def _try_zone(work: Work, spec: Spec, *, may_wait: bool) -> CloudError | None:
    """None once the TPU exists; else why it surely does not."""
    resends = _RESENDS
    while (error := attempt(work, spec, may_wait=may_wait)) and resends and _worth_resending(work, error):
        if error.transient:
            work.back_off(error)
        else:
            work.pause(work.settings.poll_interval)
        resends -= 1
        clear_failed_attempt(work, spec)
    if isinstance(error, Vanished):  # each time that its name was accepted again, the one before had gone
        return give_up_attempt(work, error)
    if error and error.kind is Failure.EXISTS:
        raise Refused(error.message, error.hint)
    return error


def _worth_resending(work: Work, error: CloudError) -> bool:
    # Only this zone can show that a TPU which has gone missing is really gone: by accepting its name again.
    if error.transient or isinstance(error, Vanished) or error.kind is Failure.NOT_FOUND:
        return True
    if error.kind in (*_SHORTAGES, Failure.NO_QUOTA, Failure.ABORTED, Failure.WRONG_STATE):
        return False
    # Giving up now would leave a TPU deleted, and a refusal may be only the delete's wake.
    # What a failed try of our own left behind is deleted too, but that loses nothing.
    replaces = any(isinstance(step, Delete) for step in work.progress.task.steps)
    return replaces or bool(work.job.plan.parent)


def _summed_up(reasons: dict[str, CloudError]) -> CloudError:
    telling = max(reversed(reasons.values()), key=lambda error: error.kind in _SHORTAGES)
    if len(reasons) == 1:
        return telling
    lines = "".join(f"\n  {zone}: {error.message}" for zone, error in reasons.items())
    hints = "\n".join(dict.fromkeys(error.hint for error in reasons.values()))
    return CloudError(telling.kind, f"No zone could create it.{lines}", hints)
