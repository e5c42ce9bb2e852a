"""What stands in the way of a plan: locks, owners, other machines' watches and our own jobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from tpu_tui.cloud.source import Spec
from tpu_tui.errors import LocksUnknown, Refused, Reserved, TpuTuiError
from tpu_tui.fleet.owners import OWNER_LABEL
from tpu_tui.model import Ref, Requester, Tpu
from tpu_tui.ops.monitoring.owners import Owner, Owners
from tpu_tui.ops.monitoring.sampler import can_sample
from tpu_tui.ops.records.plan import Create, Delete, Power, Step, Target, Task, Update, Watch
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import reserved

Attempt = Task | TpuTuiError | None  # None if there is nothing to do
_UNREAD = "Not all of its workers could be read, so another person's work there may not show."


def owner_words(owners: Sequence[Owner]) -> str:
    return ", ".join(dict.fromkeys(owner.words for owner in owners))


def _harms(task: Task, step: Step) -> bool:
    """Whether the TPU's owner would lose it, its work or their claim to it."""
    if isinstance(step, Update):
        return bool(step.edit.detach) or OWNER_LABEL in (*step.edit.labels, *step.edit.remove_labels)
    if isinstance(step, Watch):
        return step.policy.when_done != "keep"
    return isinstance(step, Delete | Power) and bool(task.endangered(step.change))


class Guards:
    def __init__(self, session: Session, requester: Requester, *, force: bool) -> None:
        self._session, self._requester, self._force = session, requester, force
        self.behind: dict[Target, list[Tpu]] = {}  # the TPUs that each target stood for when it was read

    @cached_property
    def owners(self) -> Owners:
        return Owners(self._session)

    def guarded(self, task: Task) -> Task:
        """Every destructive step is guarded here, and again by the runner. An override is written down."""
        steps, overrides, at_risk = [], list(task.overrides), list[Ref]()
        for step in task.steps:
            if isinstance(step, Delete | Power | Update):
                endangered = task.endangered(step.change)
                held = {ref: message for ref in endangered if (message := self.overridden(ref))}
                step = replace(step, protected=tuple(ref for ref in endangered if ref not in held))
                overrides += held.values()
                at_risk += step.protected if not isinstance(step, Update) else ()
            steps.append(step)
        notes = (*task.notes, *self.own_locks(at_risk))
        return replace(
            task, steps=tuple(steps), notes=tuple(dict.fromkeys(notes)), overrides=tuple(overrides)
        )

    def with_owners(self, results: list[Attempt], *, may_force: bool) -> list[Attempt]:
        """One look at the workers serves all the tasks, so that a glob takes no longer than a name."""
        at_risk = [tpu for each in results if isinstance(each, Task) for tpu in self._tpus_of(each, _harms)]
        wanted = list(filter(can_sample, at_risk)) if self._session.settings.sample_use else []
        unread = self.owners.look(wanted) if wanted else set()

        def owned(task: Task) -> Task | Reserved:
            shown = [owner for tpu in self._tpus_of(task) if (owner := self.owners.of(tpu))]
            harmed = self._tpus_of(task, _harms)
            owners = [owner for tpu in harmed for owner in self.owners.all_of(tpu)]
            try:
                overrides = self.taken_from(task.ref, owners, may_force=may_force)
            except Reserved as error:
                return error
            notes = [_UNREAD] if unread.intersection(harmed) and not overrides else []
            if overrides and task.creates and (heirs := self.owners.labelled(task.creates[0].labels)):
                notes.append(f"By its label, the new TPU belongs to {heirs[0].words}.")
            task = replace(task, notes=(*task.notes, *notes), overrides=(*task.overrides, *overrides))
            return replace(task, owner=owner_words(shown) or task.owner)

        return [owned(each) if isinstance(each, Task) else each for each in results]

    def _tpus_of(self, task: Task, counts: Callable[[Task, Step], bool] = lambda *_: True) -> list[Tpu]:
        aimed = [step for step in task.steps if isinstance(step, Delete | Power | Update | Watch)]
        return [tpu for step in aimed if counts(task, step) for tpu in self.behind.get(step.target, ())]

    def taken_from(self, ref: Ref, owners: Sequence[Owner], *, may_force: bool = True) -> list[str]:
        """The other people whom --force overrides. Without it, any is an error."""
        others = {owner.name: owner for owner in reversed(owners) if not owner.mine}
        messages = [f"{ref.name} belongs to {name}, {owner.why}." for name, owner in reversed(others.items())]
        if messages and not (self._force and may_force):
            raise Reserved(" ".join(messages), "Ask them, or override with --force.")
        return messages

    def own_locks(self, refs: Iterable[Ref]) -> list[str]:
        """They stop no command of the user's, who may all the same have forgotten them."""
        wanted = set(refs)
        holds = [held for held in self._session.reservations.all() if held.alive] if wanted else []
        return [
            f"{held.name} is reserved by you: {held.summary}."
            for held in holds
            if any(map(held.covers, wanted)) and not held.blocks(self._requester)
        ]

    def overridden(self, ref: Ref) -> str:
        """The reservation that --force overrides, if there is one. Without --force it is an error."""
        try:
            self._session.reservations.check(ref, self._requester)
        except Reserved as error:
            if not self._force:
                raise
            return error.message
        return ""

    def other_watches(self, refs: Iterable[Ref], *, must_know: bool) -> dict[str, str]:
        """Those of other machines that --force overrides, in words and by id. Without it, any is an error."""
        try:
            watches = [held for ref in refs if (held := self._session.reservations.other_watch(ref))]
        except LocksUnknown as unknown:
            if must_know and not self._force:
                raise
            return {"": unknown.message} if must_know else {}
        if watches and not self._force:
            raise Reserved(reserved(watches[0]).message, "Ask them, or override with --force.")
        return {held.id: reserved(held).message for held in watches}

    def unless_busy(self, task: Task, *, watching: bool) -> Task:
        for job, progress in self._session.jobs.claiming(task.claims, watching=watching):
            if progress.status == "running":
                message = f"Job {job.id} ({job.plan.action}) is already at work on {task.ref.name}."
                raise Refused(message, f"Wait for it, or run: tpu-tui jobs cancel {job.id}")
        self.require_no_race(task.creates, may_wait=any(isinstance(s, Create) and s.race for s in task.steps))
        return task

    def require_no_race(self, specs: Sequence[Spec], *, may_wait: bool) -> None:
        """A race could take a new TPU for its own request. Only another race waits for that to go."""
        keys = [self._session.key(spec.kind, spec.ref) for spec in specs]
        for job, progress in self._session.jobs.about(*keys) if keys else ():
            is_open = progress.unfinished and progress.attempt and not progress.attempt.failed
            if job.plan.race_of and is_open and not (may_wait and job.decided):
                doing = "withdrawing" if job.decided else "racing for"
                verb = "cancel" if not job.decided else "follow" if job.status == "running" else "resume"
                message = f"Job {job.id} is still {doing} {progress.task.ref}."
                raise Refused(message, f"Pick another name, or run: tpu-tui jobs {verb} {job.id}")
