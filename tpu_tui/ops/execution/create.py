"""Creating a TPU exactly once, through stockouts, lost replies and restarts."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tpu_tui.cloud.failures import failure, unless_refused
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Operation, Spec
from tpu_tui.errors import CloudError, Failure, Refused, TpuTuiError
from tpu_tui.model import FLEX_START, Kind, Phase, Ref, Tpu, is_request
from tpu_tui.ops.execution.delete import delete, tidy
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.journal import Attempt, Created
from tpu_tui.ops.records.plan import RUN_LABEL, Create, Delete, Target, which
from tpu_tui.ops.records.saved_specs import asked_specs

# One try at creating a TPU in one zone, through lost, late and stale replies.
#
# The journal's `attempt` is a request that may have reached Google. While one is open, the job stays in
# its zone: there, the name being taken makes a second request harmless.


_CLOCK_SKEW = 300  # seconds that this machine's clock may differ from Google's


class Vanished(CloudError):
    """A create succeeded, and its TPU is nowhere to be seen. Its attempt stays open."""


class DeletedBySomeone(CloudError):
    """No other zone, and no later try, is what that person wants."""


def attempt(work: Work, spec: Spec, *, may_wait: bool = True) -> CloudError | None:
    """None once the TPU exists; else why not. Without `may_wait`, another zone comes before a wait."""
    try:
        error = None if work.progress.created else _get_accepted(work, spec)
        return error or _settle(work, spec, may_wait)
    except CloudError as refusal:
        if refusal.transient or work.progress.attempt or isinstance(refusal, DeletedBySomeone):
            raise
        return refusal  # of a read, before anything was sent to this zone


def _get_accepted(work: Work, spec: Spec) -> CloudError | None:
    """Get the resource accepted, and its id recorded; or return why it surely was not."""
    sent_just_now = False
    for _ in work.polls(f"Google to accept {spec.name}"):
        sent, ended = work.progress.attempt, Operation()
        if sent and sent.operation:
            ended = work.wait_for(sent.operation, spec.change, _past_creating)
        if ended.error:
            return give_up_attempt(work, _unless_preempted(work, spec, ended.error))
        found = _look(work, spec, ended, sent_just_now)
        if found and _is_ours(work, spec, found, ended, sent_just_now):
            _record_created(work, spec, found)
            return None
        if found and _was_deleted(work, found):
            continue  # reads have yet to catch up with our own delete
        if found:
            raise _name_taken(spec)
        if ended.done:
            return _missing(work, spec, ended.created_id)
        if refusal := _send(work, spec):
            return refusal
        sent_just_now = bool(work.progress.attempt and work.progress.attempt.operation)
    return None


def _unless_preempted(work: Work, spec: Spec, error: CloudError) -> CloudError:
    """A create that a preemption overtakes may read as called off, which only a person's delete is."""
    if error.kind is not Failure.ABORTED or not spec.interruptible:
        return error
    left, end, sent = work.read(spec.kind, spec.ref), None, work.progress.attempt
    if left is None and sent:
        with suppress(CloudError):
            end = work.session.how_it_ended(spec.kind, spec.ref, sent.first)
    if (left and left.tpu.dead) or (end and end.cause == "taken"):
        return failure(
            Failure.STOCKOUT, f"{spec.name} was preempted while being created.", work.settings.project
        )
    return error


def _look(work: Work, spec: Spec, ended: Operation, sent_just_now: bool) -> Reading | None:
    """Once a create is accepted we expect our TPU; before that, ours or none."""
    accepted = bool(work.progress.attempt and work.progress.attempt.operation)

    def expected(found: Reading | None) -> bool:
        return _is_ours(work, spec, found, ended, sent_just_now) if found else not accepted

    return work.confirm(spec.kind, spec.ref, expected)


def _send(work: Work, spec: Spec) -> CloudError | None:
    """A refusal that leaves no request open, if there is one."""
    earlier = work.progress.attempt
    now = work.clock.now()
    mine = replace(earlier, last=now, operation="") if earlier else Attempt(spec.zone, now, now)
    mine = replace(mine, accelerator_type=spec.accelerator_type)
    # The journal alone gives the token, so it is the same after a lost reply and after a kill.
    change = replace(spec.change, token=f"{work.job.id} {mine.first} {mine.id}")
    try:
        operation = work.send(change, attempt=mine)
    except CloudError as error:
        if error.kind is Failure.OUTAGE:  # it may have arrived, at any time until now
            work.record(attempt=replace(mine, last=work.clock.now()))
        else:  # this request did nothing, but an earlier one may have
            work.record(attempt=earlier)
        if error.transient:
            work.back_off(error)
        elif earlier is None:
            return error
        elif error.kind is not Failure.EXISTS and not work.confirm(spec.kind, spec.ref, bool):
            return give_up_attempt(work, error)
    else:
        work.record(attempt=replace(mine, last=work.clock.now(), operation=operation, id=None))
    return None


def wait_for_capacity(
    work: Work, kind: Kind, ref: Ref, enough: Callable[[Reading], bool] = lambda found: False
) -> Reading | None:
    """The resource once it has capacity or has failed for want of it. Time in a queue has no deadline."""
    created = work.progress.created

    def expected(found: Reading | None) -> bool:
        return found is not None and (created is None or found.tpu.id == created.id)

    deadline = work.polls(f"{ref.name} to be created")
    while (found := work.confirm(kind, ref, expected)) and _unsettled(found.tpu):
        if found.tpu.phase is Phase.QUEUED:
            if enough(found):
                break
            if found.tpu.detail != work.facts.get("last_error", ""):
                work.record(last_error=found.tpu.detail)
            work.note("in the queue", since=found.tpu.created)
            work.pause(work.settings.poll_interval)
            deadline = work.polls(f"{ref.name} to be created")
        else:
            work.note("")
            next(deadline)
    return found


def _settle(work: Work, spec: Spec, may_wait: bool) -> CloudError | None:
    source = work.session.source(spec.kind)
    obstacle: CloudError | None = None

    def is_blocked(waiting: Reading) -> bool:
        nonlocal obstacle
        said = work.patiently(lambda: source.obstacle(waiting))
        worth_waiting = said is None or said.transient or (may_wait and said.kind is Failure.STOCKOUT)
        obstacle = None if worth_waiting else said
        return obstacle is not None

    found, created = wait_for_capacity(work, spec.kind, spec.ref, is_blocked), work.progress.created
    assert created is not None
    if found is None:
        return _wait_ran_out(work, spec) or _missing(work, spec, created.id)
    if found.tpu.id != created.id:
        raise _name_taken(spec)
    if found.tpu.state == "DELETING":
        raise _deleted_by_someone(work, spec)
    if obstacle:  # left there, it could start billing at any time
        give_up_attempt(work, obstacle)
        clear_failed_attempt(work, spec)
        return _settle(work, spec, may_wait) if work.progress.created else obstacle
    return give_up_attempt(work, source.why_dead(found)) if found.tpu.dead else None


def _wait_ran_out(work: Work, spec: Spec) -> CloudError | None:
    """A flex-start VM that gets no capacity vanishes, and only its operation says why."""
    sent = work.progress.attempt
    if spec.scheduling != FLEX_START or not (sent and sent.operation):
        return None
    error = work.wait_for(sent.operation, spec.change, lambda found: True).error
    return error and give_up_attempt(work, error)


def clear_failed_attempt(work: Work, spec: Spec) -> None:
    """A failed create can leave a dead resource of ours behind, which holds the name and some quota."""
    if not (work.progress.attempt and work.progress.attempt.failed):
        return
    for _ in work.polls(f"what is left of {spec.name} to go"):
        found = work.confirm(spec.kind, spec.ref, bool, 2)
        if found and _was_deleted(work, found):  # the delete was written down, but may not have been sent
            delete(work, Delete(Target(spec.kind, spec.ref, found.tpu.id)))
            break
        if found is None or not _is_ours(work, spec, found, Operation()):
            break
        if found.tpu.dead or _is_stuck(work, found):
            delete(work, Delete(Target(spec.kind, spec.ref, found.tpu.id), only_if_dead=found.tpu.dead))
            break
        if found.tpu.phase in (Phase.READY, Phase.QUEUED):  # what is there outranks what was said of it
            work.record(attempt=replace(work.progress.attempt, failed=False))
            _record_created(work, spec, found)
            return
    tidy(work, spec.kind, spec.ref)
    work.record(attempt=None)


def find_own(work: Work, spec: Spec) -> Reading | None:
    """What the task's last request has made, if that is there and is shown to be ours. It sends nothing."""
    sent, created, deleting = work.progress.attempt, work.progress.created, work.progress.deleting
    assert sent is not None

    def is_ours(found: Reading | None) -> bool:
        if found is None:
            return False
        if (
            deleting and deleting.id == found.tpu.id
        ):  # the delete was written down, but may not have been sent
            return not deleting.finished
        if created:
            return found.tpu.id == created.id
        ended = _outcome(work, spec, sent)  # asked after the read, so a create still under way vouches for it
        marked = sent.id == found.tpu.id or RUN_LABEL in spec.labels
        if (sent.failed or ended.error) and not (found.tpu.dead or marked):
            return False  # a create that surely failed can have left only something dead
        return _is_ours(work, spec, found, ended)

    unanswered = not (created or sent.operation or sent.failed or sent.id)
    while True:
        may_yet_arrive = unanswered and work.clock.now() < sent.last + work.settings.request_timeout
        if is_ours(found := work.confirm(spec.kind, spec.ref, is_ours)):
            return found
        if not may_yet_arrive:
            return None


def _outcome(work: Work, spec: Spec, sent: Attempt) -> Operation:
    with unless_refused():  # forgotten or forbidden, which says nothing
        if sent.operation:
            return work.patiently(lambda: work.session.source(spec.kind).poll(sent.operation, creating=True))
    return Operation()


def _is_stuck(work: Work, found: Reading) -> bool:
    return work.patiently(lambda: work.session.source(found.tpu.kind).obstacle(found)) is not None


def _record_created(work: Work, spec: Spec, found: Reading) -> None:
    if is_request(spec.kind) or spec.scheduling == FLEX_START:
        with suppress(TpuTuiError):  # it only fills gaps in what the API shows later
            asked_specs(work.settings).save(spec, found.tpu.id)
    work.record(created=Created(spec.zone, found.tpu.id, spec.accelerator_type))


def _past_creating(found: Reading | None) -> bool:
    return found is None or found.tpu.phase is not Phase.COMING


def _unsettled(tpu: Tpu) -> bool:
    """A request that finds no capacity can pass through SUSPENDING before it says so."""
    return tpu.being_created or tpu.state == "SUSPENDING"


def _was_deleted(work: Work, found: Reading) -> bool:
    return work.progress.deleting is not None and work.progress.deleting.id == found.tpu.id


def _is_ours(work: Work, spec: Spec, found: Reading, ended: Operation, sent_just_now: bool = False) -> bool:
    sent = work.progress.attempt
    if sent is None or _was_deleted(work, found):
        return False
    if known_id := ended.created_id or (sent.id if sent.failed else None):
        return known_id == found.tpu.id
    if sent.id == found.tpu.id:
        return True
    if (label := spec.labels.get(RUN_LABEL)) and found.tpu.labels.get(RUN_LABEL) != label:
        return False
    if sent_just_now:
        return True
    latest = sent.last + work.settings.request_timeout + _CLOCK_SKEW
    return spec.describes(found.raw) and sent.first - _CLOCK_SKEW <= (found.tpu.created or latest) <= latest


def give_up_attempt(work: Work, error: CloudError) -> CloudError:
    sent, created = work.progress.attempt, work.progress.created
    assert sent is not None
    failed = replace(sent, operation="", failed=True, id=created.id if created else sent.id)
    work.record(attempt=failed, created=None)
    return error


def _missing(work: Work, spec: Spec, created_id: str) -> CloudError:
    """Google takes away only spot nodes and VMs. Anything else that has gone was deleted by someone."""
    sent = work.progress.attempt
    assert sent is not None
    can_be_taken = spec.interruptible and spec.kind in ("node", "instance")
    if not can_be_taken and not work.confirm(spec.kind, spec.ref, bool):
        raise _deleted_by_someone(work, spec)
    work.record(attempt=replace(sent, operation="", id=created_id or None), created=None)
    error = failure(Failure.STOCKOUT, f"{spec.name} vanished while being created.", work.settings.project)
    return Vanished(error.kind, error.message, error.hint)


def _deleted_by_someone(work: Work, spec: Spec) -> CloudError:
    tidy(work, spec.kind, spec.ref)
    work.record(attempt=None, created=None)
    message = f"{spec.ref} was created, and someone has deleted it since."
    return DeletedBySomeone(Failure.ABORTED, message, "Create it again.")


def _name_taken(spec: Spec) -> Refused:
    message = f"{spec.ref} exists, and this job did not create it."
    return Refused(message, "It was not touched. Look at it with: tpu-tui list")


# The step that creates a TPU exactly once, through stockouts and restarts: which type and zone, and when.


_QUOTA_PATIENCE = 5  # quota is not cured by a quick retry, so wait this many intervals
_RESENDS = 3  # of a create that failed in a way that may pass, or that has to be confirmed
_SHORTAGES = (Failure.STOCKOUT, Failure.QUOTA)
_EVERYWHERE = (Failure.LOGIN, Failure.API_DISABLED, Failure.ABORTED)  # no other zone would say otherwise
_NOWHERE = "No zone could create it."


def create(work: Work, step: Create) -> None:
    specs, progress = list(step.specs), work.progress
    begun = progress.created or progress.attempt
    round_ = specs[specs.index(progress.spec_of(begun)) :] if begun else list(specs)
    reasons: dict[str, CloudError] = {}
    while True:
        for in_turn in round_:
            if earlier := progress.attempt:
                clear_failed_attempt(work, progress.spec_of(earlier))
            spec = progress.spec_of(progress.created) if progress.created else in_turn
            work.note(f"creating {spec.accelerator_type} in {spec.zone}" if spec != step.specs[0] else "")
            last_chance = len(specs) == 1 or (in_turn is round_[-1] and not step.retry)
            if (error := _try_zone(work, spec, may_wait=last_chance)) is None:
                return
            if progress.attempt:
                tidy(work, spec.kind, spec.ref)
            if error.kind in _EVERYWHERE:
                raise error
            reasons[which(step.specs, in_turn)] = error
            if not (error.transient or error.kind in _SHORTAGES):
                specs.remove(in_turn)
        if not step.retry or not specs:
            raise summed_up(reasons)
        if failed := progress.attempt:  # now, before anyone else can have taken the name
            clear_failed_attempt(work, progress.spec_of(failed))
        last_errors = [reasons.get(which(step.specs, spec)) for spec in specs]
        only_quota = all(error and error.kind is Failure.QUOTA for error in last_errors)
        seconds = step.retry * (_QUOTA_PATIENCE if only_quota else 1)
        seconds *= random.uniform(1, step.retry_randomness)
        if (said := summed_up(reasons).message) != work.facts.get("last_error"):
            work.record(last_error=said)
        work.note("quota used up" if only_quota else "no capacity", until=time.time() + seconds)
        work.pause(0 if work.progress.created else seconds)
        round_ = list(specs)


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
    return replaces or work.unattended


def summed_up(reasons: dict[str, CloudError]) -> CloudError:
    telling = max(reversed(reasons.values()), key=lambda error: error.kind in _SHORTAGES)
    if len(reasons) == 1:
        return telling
    lines = "".join(
        # A zone of a race has summed up its own types already.
        error.message.removeprefix(_NOWHERE)
        if error.message.startswith(_NOWHERE)
        else f"\n  {zone}: {error.message}"
        for zone, error in reasons.items()
    )
    hints = dict.fromkeys(hint for error in reasons.values() for hint in error.hint.splitlines())
    return CloudError(telling.kind, _NOWHERE + lines, "\n".join(hints))
