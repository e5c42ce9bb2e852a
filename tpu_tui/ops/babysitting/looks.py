"""What the cloud and our own journals show of a watched TPU."""

import time
from contextlib import suppress
from dataclasses import replace

from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.model import FLEX_START, Phase, Ref, Tpu
from tpu_tui.ops.babysitting.verdict import GONE, Observation
from tpu_tui.ops.execution.context import Work
from tpu_tui.ops.records.saved_specs import Saved, capture
from tpu_tui.ops.records.steps import Delete, Watch


class Lookout:
    def __init__(self, work: Work, step: Watch) -> None:
        self._work, self._session, self._kind = work, work.session, step.target.kind
        self._name = step.target.ref.name
        self.saved = Saved(step.spec.in_zone(self.ref.zone), step.target.id, time.time())
        if work.facts:
            with suppress(TpuTuiError):
                self.saved = self._session.saved.get(self.ref, self._kind) or self.saved
        self.seen: Tpu | None = None
        self.members: list[Tpu] = []
        self.error: CloudError | None = None  # why the last look failed
        self._last_seen: list[Tpu] = []  # the watched resource and its members, even once they have gone
        self._saved_from: object = None

    @property
    def ref(self) -> Ref:
        return Ref(self._work.progress.place.zone, self._name)

    def look(self, known_id: str) -> Observation:
        try:
            sight, self.error = self._read(known_id), None
        except CloudError as error:
            sight, self.error = Observation(None), error
        return sight

    def _read(self, known_id: str) -> Observation:
        source = self._session.source(self._kind)
        found = source.read(self._kind, self.ref)
        members = source.members(found) if found else []
        self.seen, self.members = found.tpu if found else None, [member.tpu for member in members]
        sight = _sight(found.tpu, self.members) if found else Observation(GONE, known_id)
        if found and found.tpu.id == known_id:
            self._last_seen = [found.tpu, *self.members]
        if (sight.state, sight.id) != ("READY", known_id):
            sight = self._with_our_jobs(sight, known_id)
        if found and sight.state != "DELETING" and (sight.id == known_id or sight.ours):
            self._keep_spec(found, members)
        expired = sight.id == known_id and any(tpu.expired for tpu in self._last_seen)
        expired |= self.saved.spec.scheduling == FLEX_START and sight.state == "SUSPENDED"
        if found is None and self._last_seen and not (sight.ours or sight.busy or expired):
            deleted = source.was_preempted(self._last_seen[0]) is False
            sight = replace(sight, ended_by_user=sight.ended_by_user or deleted)
        return replace(sight, expired=expired)

    def latest_spec(self, known_id: str) -> Saved:
        """An `update` saves what it has changed, which a preemption may have kept us from seeing."""
        with suppress(TpuTuiError):
            stored = self._session.saved.get(self.ref, self._kind)
            if stored and stored.id == known_id and stored.time > self.saved.time:
                return stored
        return self.saved

    def adopt(self, spec: Spec, created_id: str) -> None:
        """A TPU that we have just made can vanish before it is ever read."""
        self.saved, self._last_seen = Saved(spec, created_id, time.time()), []
        self._session.saved.save(spec, created_id)

    def _with_our_jobs(self, sight: Observation, known_id: str) -> Observation:
        """The journals tell a recreate made through tpu-tui from somebody else's delete."""
        key = self._session.key(self._kind, self.ref)
        tasks = [
            (job, progress)
            for job in self._session.jobs.all()
            for progress in job.tasks
            if not job.plan.watches and key in job.plan.keys(progress.task)
        ]
        rebuilding = [p for _, p in tasks if p.task.creates]
        if sight.id == known_id:
            ours, unsure = any(p.deleting and p.deleting.id == sight.id for p in rebuilding), False
        else:
            ours = any(p.created and p.created.id == sight.id for p in rebuilding)
            # An interrupted job may have created it without having written the id down yet.
            unsure = not ours and any(p.status == "interrupted" and p.attempt for p in rebuilding)
        others = [p for job, p in tasks if job.plan.parent != self._work.job.id]
        ending = [p for p in others if any(isinstance(step, Delete) and step.final for step in p.task.steps)]
        ended = any(p.deleting and p.deleting.id == sight.id for p in ending)
        return replace(
            sight,
            ours=ours,
            busy=unsure or any(p.status == "running" for p in others),
            ended_by_user=sight.ended_by_user or (ended and sight.state in (GONE, "DELETING")),
        )

    def _keep_spec(self, found: Reading, members: list[Reading]) -> None:
        """A spot node can vanish between two looks, so its latest settings are always on disk."""
        readings = [found.raw, *(member.raw for member in members)]
        if readings == self._saved_from:
            return
        try:
            spec = capture(self._session.source(self._kind), found, members, sure=True)
        except CloudError as error:
            if error.passing:
                raise
            return  # the last spec that was read whole stands
        self.saved = Saved(spec, found.tpu.id, time.time())
        with suppress(TpuTuiError):  # on a full disk it is kept in memory, and saved at a later look
            self._session.saved.save(spec, found.tpu.id)
            self._saved_from = readings


def _sight(tpu: Tpu, members: list[Tpu]) -> Observation:
    """A request that is up is as well off as its worst slice, since slices only work together."""
    state = tpu.state
    if tpu.is_request and tpu.phase is Phase.READY and members:
        worst = max(members, key=lambda member: (member.dead, member.phase is not Phase.READY))
        whole = len(members) == len(tpu.node_names)
        if worst.dead or (whole and worst.phase is not Phase.GOING):  # the request will say why one is going
            state = worst.state
    by_user = tpu.ended_by_user and tpu.phase in (Phase.GOING, Phase.DEAD)
    return Observation(state, tpu.id, any(member.unwell for member in members), by_user)
