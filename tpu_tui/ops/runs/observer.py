"""What the cloud, its audit log and our own journals show of a run's TPU."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from tpu_tui.cloud.audit import End, related_names
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.model import FLEX_START, Phase, Ref, Tpu
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.plan import RUN_LABEL, Delete, Watch
from tpu_tui.ops.records.runs import Machine, Runs
from tpu_tui.ops.records.saved_specs import Saved, capture
from tpu_tui.ops.runs.decision import GONE, TpuSight
from tpu_tui.ops.workers.evidence import RunSight

_AUDIT_QUESTIONS = 3  # about one TPU: an entry can come late, and the whole project has 60 calls a minute
_LONGEST_IDLE_GAP = 600
_KEEPS_THE_WATCH = ("recreate", "reimage")


class Observer:
    def __init__(self, work: Work, step: Watch, machine: Machine) -> None:
        self._work, self._session, spec = work, work.session, work.progress.watched_spec
        self.kind = spec.kind
        self._name = step.target.ref.name
        self.saved = Saved(spec.in_zone(self.ref.zone), machine.id, time.time())
        with suppress(TpuTuiError):
            stored = self._session.saved.get(self.ref, self.kind)
            if work.facts and stored and stored.id == machine.id and not stored.spec.unsupported:
                self.saved = stored
        self.seen: Tpu | None = None
        self.members: list[Tpu] = []
        self.error: CloudError | None = None  # why the last look failed
        self._last_seen: list[Tpu] = []  # the watched resource and its members, even once they have gone
        self._saved_from: object = None
        self._audited: dict[str, list[End | None]] = {}  # by the TPU's id

    @property
    def ref(self) -> Ref:
        return Ref(self._work.progress.place.zone, self._name)

    def look(self, machine: Machine) -> TpuSight:
        try:
            sight, self.error = self._read(machine), None
        except CloudError as error:
            sight, self.error = TpuSight(None), error
        return sight

    def latest_spec(self, known_id: str) -> Saved:
        """An `update` saves what it has changed, which a preemption may have kept us from seeing."""
        with suppress(TpuTuiError):
            stored = self._session.saved.get(self.ref, self.kind)
            if (
                stored
                and stored.id == known_id
                and stored.time > self.saved.time
                and not stored.spec.unsupported
            ):
                return stored
        return self.saved

    def adopt(self, spec: Spec, created_id: str) -> None:
        """A TPU that we have just made can vanish before it is ever read."""
        self.kind, self.saved, self._last_seen = spec.kind, Saved(spec, created_id, time.time()), []
        self._session.saved.save(spec, created_id)

    def _read(self, machine: Machine) -> TpuSight:
        source = self._session.source(self.kind)
        found = source.read(self.kind, self.ref)
        members = source.members(found) if found else []
        self.seen, self.members = found.tpu if found else None, [member.tpu for member in members]
        sight = _sight(found.tpu, self.members) if found else TpuSight(GONE, machine.id)
        if found and found.tpu.id == machine.id:
            self._last_seen = [found.tpu, *self.members]
        if (sight.state, sight.id) != ("READY", machine.id):
            sight = self._with_our_jobs(sight, machine.id)
        if found and sight.id != machine.id and self._has_our_label(found.tpu, machine):
            sight = replace(sight, ours=True)
        if found and sight.state != "DELETING" and (sight.id == machine.id or sight.ours):
            self._keep_spec(found, members)
        expired = sight.id == machine.id and any(tpu.expired for tpu in self._last_seen)
        expired |= self.saved.spec.scheduling == FLEX_START and sight.state == "SUSPENDED"
        sight = replace(sight, expired=expired and sight.state != "READY")
        has_ended = sight.id == machine.id and (sight.state in (GONE, "DELETING") or sight.deleted_by)
        explained = sight.ours or sight.busy or sight.expired
        return self._with_cause(sight, machine) if has_ended and not explained else sight

    def _has_our_label(self, tpu: Tpu, machine: Machine) -> bool:
        """The TPUs that the run had before have it too, and a read can lag."""
        label, runs = tpu.labels.get(RUN_LABEL, ""), Runs(self._session.settings)
        is_later = not machine.id or (tpu.created or 0) > (machine.create_time or math.inf)
        return is_later and runs.has(label) and runs.get(label).spec.job == self._work.job.id

    def _with_cause(self, sight: TpuSight, machine: Machine) -> TpuSight:
        """Who ended the run's TPU. With no evidence, a spot TPU was preempted."""
        answers = self._audited.setdefault(machine.id, [])
        if not any(answers) and len(answers) < _AUDIT_QUESTIONS:
            answers.append(None)
            related = related_names(self._last_seen[0]) if self._last_seen else ()
            with suppress(CloudError):  # `doctor` says why
                answers[-1] = self._session.how_it_ended(self.kind, self.ref, machine.create_time, related)
        if end := answers[-1]:
            return (
                replace(sight, deleted_by=end.by or "someone")
                if end.cause == "deleted"
                else replace(sight, taken=True)
            )
        gone = sight.state == GONE and self._last_seen
        if gone and self._session.source(self.kind).was_preempted(self._last_seen[0]) is False:
            return replace(sight, deleted_by="someone")
        return sight

    def _with_our_jobs(self, sight: TpuSight, known_id: str) -> TpuSight:
        """The journals tell a recreate made through tpu-tui from somebody else's delete."""
        key, own_id = self._session.key(self.kind, self.ref), self._work.job.id
        tasks = [
            (job.plan, progress)
            for job, progress in self._session.jobs.about(key)[::-1]
            if not job.plan.watches
        ]
        lineage, rebuilding = {known_id}, []
        for plan, progress in tasks:  # oldest first, since one recreate may follow another
            replaced = {step.target.id for step in progress.task.steps if isinstance(step, Delete)}
            if plan.parent == own_id or (plan.action in _KEEPS_THE_WATCH and replaced & lineage):
                rebuilding += [progress] if progress.task.creates else []
                lineage |= {progress.created.id} if progress.created else set()
        if sight.id == known_id:
            ours, unsure = any(p.deleting and p.deleting.id == sight.id for p in rebuilding), False
        else:
            ours = sight.id in lineage
            # An interrupted job may have created it without having written the id down yet.
            unsure = not ours and any(p.status == "interrupted" and p.attempt for p in rebuilding)
        others = [progress for plan, progress in tasks if plan.parent != own_id]
        ending = [p for p in others if any(isinstance(step, Delete) and step.final for step in p.task.steps)]
        ended = sight.state in (GONE, "DELETING") and any(
            p.deleting and p.deleting.id == sight.id for p in ending
        )
        busy = unsure or any(p.status == "running" for p in others)
        return replace(sight, ours=ours, busy=busy, deleted_by="someone" if ended else sight.deleted_by)

    def _keep_spec(self, found: Reading, members: list[Reading]) -> None:
        """A spot node can vanish between two looks, so its latest settings are always on disk."""
        readings = [found.raw, *(member.raw for member in members)]
        if readings == self._saved_from:
            return
        try:
            spec = capture(self._session.source(self.kind), found, members, sure=True)
        except CloudError as error:
            if error.transient:
                raise
            return  # the last spec that was read whole stands
        if spec.unsupported and any(member.tpu.hopeless for member in members):
            return  # a dying TPU no longer shows all that it had
        self.saved = Saved(spec, found.tpu.id, time.time())
        with suppress(TpuTuiError):  # on a full disk it is kept in memory, and saved at a later look
            self._session.saved.save(spec, found.tpu.id)
            self._saved_from = readings


class IdleTimer:
    """For how long every look has shown the TPU unused. After a long gap in them it starts again."""

    def __init__(self, interval: float) -> None:
        self._longest_gap = max(_LONGEST_IDLE_GAP, 3 * interval)
        self._since = self._last = -math.inf

    def after(self, sight: RunSight, locked: bool, now: float) -> float:
        seen = sight.verdict
        if seen.alive or seen.held_by or seen.logged_in or sight.deploying or locked:
            self._last = -math.inf
        elif seen.complete:
            self._since, self._last = self._since if now - self._last <= self._longest_gap else now, now
            return now - self._since
        return 0


def _sight(tpu: Tpu, members: list[Tpu]) -> TpuSight:
    """A request that is up is as well off as its worst slice, since slices only work together."""
    state = tpu.state
    if tpu.is_request and tpu.phase is Phase.READY and members:
        worst = max(members, key=lambda member: (member.dead, member.phase is not Phase.READY))
        whole = len(members) == len(tpu.node_names)
        if worst.dead or (whole and worst.phase is not Phase.GOING):  # the request will say why one is going
            state = worst.state
    return TpuSight(
        state,
        tpu.id,
        unhealthy=any(member.unwell for member in members),
        deleted_by="someone" if tpu.ended_by_user and tpu.phase in (Phase.GOING, Phase.DEAD) else "",
        create_time=tpu.created,
        some_up=any(member.phase is Phase.READY for member in members),
    )
