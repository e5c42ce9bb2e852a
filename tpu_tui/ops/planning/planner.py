"""Building plans for TPUs that exist or once did. Planning reads the cloud, and changes nothing."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import paths_of_delete
from tpu_tui.errors import CloudError, Gone, LocksUnknown, Refused, Reserved, TpuTuiError
from tpu_tui.fleet.owners import OWNER_LABEL
from tpu_tui.fleet.select import NoSuchTpu, fits, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Api, Key, Kind, Phase, Ref, Requester, Tpu, api_of, is_request, member_kind
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.costs import PRICES_DATE, Price, bill_note, price
from tpu_tui.ops.monitoring.owners import Owner, Owners
from tpu_tui.ops.monitoring.quotas import Quotas, look_up
from tpu_tui.ops.monitoring.sampler import can_sample
from tpu_tui.ops.records.jobs import Awaited, awaited
from tpu_tui.ops.records.plan import (
    CallOff,
    Check,
    Create,
    Delete,
    Plan,
    Power,
    Redeploy,
    RunCommand,
    RunPolicy,
    Save,
    Skipped,
    Step,
    Target,
    Task,
    Update,
    WaitReady,
    Watch,
    own_command,
    require_same,
    restore_command,
)
from tpu_tui.ops.records.runs import new_run_id
from tpu_tui.ops.records.saved_specs import Saved, capture, is_dead, live_nodes
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import current_requester, reserved
from tpu_tui.settings import Settings

# What an action on some rows really applies to: a TPU, or the request that owns them.


@dataclass(frozen=True)
class Subject:
    resource: Reading
    nodes: list[Reading]
    spec: Spec

    @property
    def target(self) -> Target:
        tpu = self.resource.tpu
        return Target(tpu.kind, tpu.ref, tpu.id)

    @property
    def dead(self) -> bool:
        return is_dead(self.resource, self.nodes)

    @property
    def shown(self) -> Tpu:
        return self.nodes[0].tpu if len(self.nodes) == 1 else self.resource.tpu

    def deletion(self, protected: tuple[Ref, ...] = (), *, final: bool = False) -> Delete:
        self.resource.tpu.require_deletable()
        force = self.resource.tpu.is_request and not self.resource.tpu.dead
        return Delete(self.target, self.dead, protected, final, force, also=paths_of_delete(*self.resource))

    @property
    def losses(self) -> tuple[str, ...]:
        if self.dead or not self.nodes or self.resource.tpu.phase is Phase.QUEUED:
            return () if self.dead else ("Its place in the queue.",)
        return ("The boot disks, and whatever is running. Attached data disks stay.",)


def read_subject(session: Session, rows: list[Tpu], *, whole: bool) -> Subject:
    """Read afresh what these rows, which share a resource, stand for. `whole` insists on every slice."""
    first = rows[0]
    source = session.source(first.kind)
    request = _request_of(session, first)
    resource = request or source.read(first.kind, first.ref)
    if resource is None:
        raise Gone(first.ref)
    resource.tpu.require_unmanaged()
    nodes = live_nodes(source, resource)
    current = {(reading.tpu.kind, reading.tpu.name): reading for reading in (resource, *nodes)}
    for row in rows:
        if found := current.get((row.kind, row.name)):
            require_same(Target(row.kind, row.ref, row.id), found)
        elif not resource.tpu.dead:
            raise Gone(row.ref)
    named = {row.name for row in rows}
    slices = resource.tpu.node_names if resource.tpu.being_created else [node.tpu.name for node in nodes]
    if whole and request and (siblings := [name for name in slices if name not in named]):
        message = f"{first.name} shares the queued resource {request.tpu.name} with {', '.join(siblings)}."
        raise Refused(message, f"Slices go together: choose all of them, or name {request.tpu.name}.")
    return Subject(resource, nodes, capture(source, resource, nodes))


def by_resource(tpus: Sequence[Tpu]) -> list[tuple[Ref, list[Tpu]]]:
    groups: dict[tuple[Kind, Ref], list[Tpu]] = {}
    for tpu in tpus:
        kind = "queued_resource" if tpu.queued_resource else tpu.kind
        groups.setdefault((kind, Ref(tpu.zone, tpu.queued_resource or tpu.name)), []).append(tpu)
    return [(rows[0].ref, rows) for rows in groups.values()]


def _request_of(session: Session, row: Tpu) -> Reading | None:
    """Its absence is confirmed, or a slice would be planned for as a node that stands alone."""
    if not row.queued_resource:
        return None
    ref = Ref(row.zone, row.queued_resource)
    return session.read("queued_resource", ref) or session.read("queued_resource", ref)


# Building plans for TPUs that exist or once did. Planning reads the cloud, and changes nothing.


T = TypeVar("T")
Attempt = Task | TpuTuiError | None  # None if there is nothing to do
_UNREAD = "Not all of its workers could be read, so another person's work there may not show."


@dataclass(frozen=True)
class Options:
    force: bool = False
    drop_unsupported: bool = False
    version: str = ""
    retry: float | None = None
    retry_randomness: float = 1.5
    commands: tuple[str, ...] = ()
    deploy: str | None = None
    only_preempted: bool = False
    fallback_zones: tuple[str, ...] = ()
    race: bool = False
    for_watch: bool = False  # whose the TPU is was settled when the watch was confirmed


class _Needless(Exception):
    """There is nothing to do for this target, and nothing wrong with that."""


def owner_words(owners: Sequence[Owner]) -> str:
    return ", ".join(dict.fromkeys(owner.words for owner in owners))


def _harms(task: Task, step: Step) -> bool:
    """Whether the TPU's owner would lose it, its work or their claim to it."""
    if isinstance(step, Update):
        return bool(step.edit.detach) or OWNER_LABEL in (*step.edit.labels, *step.edit.remove_labels)
    if isinstance(step, Watch):
        return step.policy.when_done != "keep"
    return isinstance(step, Delete | Power) and bool(task.endangered(step.change))


def claims_of(specs: Iterable[Spec]) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys(ref for spec in specs for ref in spec.refs))


def summary_of(spec: Spec, state: str = "") -> str:
    slices = f"{len(spec.node_names)} x " if len(spec.node_names) > 1 else ""
    queued = "queued" if is_request(spec.kind) else ""
    parts = (slices + spec.accelerator_type, spec.scheduling, queued, spec.runtime_version, state)
    return " · ".join(filter(None, parts))


class Planner:
    def __init__(self, session: Session, options: Options | None = None, requester: Requester | None = None):
        self.session = session
        self.options = options or Options()
        self.requester = requester or current_requester()
        self.catalog = Catalog(session.cloud)
        self._catalogs: dict[Api, Catalog] = {"tpu": self.catalog}
        self.allows_zone: Callable[[str], bool] = lambda zone: True  # of those that a race finds by itself
        self._behind: dict[Target, list[Tpu]] = {}  # the TPUs that each target stood for when it was read

    @cached_property
    def owners(self) -> Owners:
        return Owners(self.session)

    @cached_property
    def quotas(self) -> Quotas | None:
        """None if they cannot be read."""
        try:
            return look_up(self.session, self.session.fleet().tpus)
        except TpuTuiError:
            return None

    def catalog_of(self, api: Api) -> Catalog:
        if api not in self._catalogs:
            self._catalogs[api] = Catalog(self.session.api(api))
        return self._catalogs[api]

    def require_offered(self, spec: Spec) -> None:
        self.catalog_of(api_of(spec.kind)).require_offered(spec)

    def delete(self, tpus: Sequence[Tpu], action: str = "delete") -> Plan:
        leaving = self.session.jobs.leaving()

        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            if action == "sweep":
                self._require_abandoned(subject)
            # What has lost a race has only its name in common with the TPU that jobs are at work on.
            final = self.session.key(subject.target.kind, subject.target.ref) not in leaving
            steps = (Save(subject.target, subject.spec), subject.deletion(final=final))
            lost = tuple(f"{setting}, which restore cannot set." for setting in subject.spec.unsupported)
            undo = restore_command(subject.spec, self.session.settings.project)
            return self._task(subject, steps, losses=subject.losses + lost, undo=undo)

        return self.plan(action, by_resource(tpus), task)

    def sweep(self, fleet: Snapshot, patterns: Sequence[str] = ()) -> Plan:
        """Delete the dead requests, which hold quota. The plan may have no task."""
        chosen = select(Snapshot(queued=fleet.queued), patterns) if patterns else fleet.queued
        return self.delete([request for request in chosen if request.dead], "sweep")

    def recover(self, seen: Tpu | None, saved: Saved) -> Plan:
        """Bring back a watched TPU, dead or gone. `saved` is what it was created from, or last read whole."""
        if seen:
            return self.recreate([seen], "recover", saved.spec)
        plan, specs = self.restore([saved]), self.with_fallbacks(saved.spec)
        return replace(
            plan, tasks=(replace(plan.tasks[0], steps=self.bring_up(specs), claims=claims_of(specs)),)
        )

    def recreate(self, tpus: Sequence[Tpu], action: str = "recreate", whole: Spec | None = None) -> Plan:
        """`whole` stands in if the TPU no longer shows all of its settings."""

        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            if self.options.only_preempted and not subject.dead:
                raise _Needless
            stands_in = whole is not None and bool(subject.spec.unsupported) and not whole.unsupported
            old = whole if whole and stands_in else subject.spec
            new = old.with_runtime(self.options.version) if self.options.version else old
            self.require_offered(new)
            overrides = self._unsupported(new)
            specs = self.with_fallbacks(new)
            steps = (
                Check(new),
                Save(subject.target, old, must_be_unchanged=not stands_in),
                replace(subject.deletion(), only_if_unhealthy=action == "recover" and not subject.dead),
                *self.bring_up(specs),
            )
            changed = "" if new == old else f"runtime {old.runtime_version} → {new.runtime_version}; "
            renewed = self.session.source(old.kind).renewed
            notes = [f"Will differ: {changed}{renewed}. All else is kept."]
            if action == "reimage":
                notes.insert(0, "TPU VMs have no reimage call: this deletes it and creates it afresh.")
            if not subject.dead:
                notes.append("Its capacity is given up in between, and may not be there to take again.")
            task = self._task(subject, steps, tuple(notes), subject.losses, overrides)
            return replace(task, claims=claims_of(specs))

        chosen = [tpu for tpu in tpus if tpu.preempted or not self.options.only_preempted]
        return self.plan(action, by_resource(chosen), task)

    def power(self, tpus: Sequence[Tpu], *, on: bool) -> Plan:
        def task(rows: list[Tpu]) -> Task:
            tpu = rows[0]
            tpu.require_unmanaged()
            if reason := tpu.why_not_power:
                raise Refused(f"Cannot {'start' if on else 'stop'} {tpu.name}: {reason}.")
            power = Power(Target(tpu.kind, tpu.ref, tpu.id), on)
            self._behind[power.target] = [tpu]
            bill = (bill_note(self.session.settings, tpu.accelerator_type, tpu.scheduling, tpu.zone),)
            return Task(
                tpu.ref,
                f"{tpu.accelerator_type} · {tpu.scheduling} · {tpu.state}",
                (power, WaitReady((tpu.ref,))) if on else (power,),
                (tpu.ref,),
                bill if on else (),
                losses=() if on else ("Whatever is running, and its capacity. The boot disk stays.",),
                undo=own_command("stop" if on else "start", tpu.ref, tpu.project),
            )

        return self.plan("start" if on else "stop", [(tpu.ref, [tpu]) for tpu in tpus], task)

    def restore(self, saved: Sequence[Saved]) -> Plan:
        def task(spec: Spec) -> Task:
            self.require_absent(spec, "It was not deleted, or another TPU has its name. See: tpu-tui list")
            if self.options.version:  # as it was, it is worth trying even if no longer listed
                spec = spec.with_runtime(self.options.version)
                self.require_offered(spec)
            notes = ("It gets its saved settings and a fresh boot disk.",)
            steps, claims = self.bring_up([spec]), claims_of([spec])
            task = Task(spec.ref, summary_of(spec), steps, claims, notes, overrides=self._unsupported(spec))
            return replace(task, owner=owner_words(self.owners.labelled(spec.labels)))

        return self.plan("restore", [(each.spec.ref, each.spec) for each in saved], task)

    def babysit(
        self, tpus: Sequence[Tpu], interval: float | None = None, policy: RunPolicy | None = None
    ) -> Plan:
        every = interval or self.session.settings.babysit_interval

        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            if lost := "; ".join(subject.spec.unsupported):
                raise Refused(f"A recovery would lose: {lost}.", "Recreate it with --drop-unsupported first.")
            subject.resource.tpu.require_deletable()
            self.require_offered(subject.spec)
            notes = [f"After each recovery, runs here: {command}" for command in self.options.commands]
            run = ""
            if self.options.deploy is not None:
                run, *_ = (self._last_run(Ref(subject.spec.zone, name)) for name in subject.spec.node_names)
                notes.append("After each recovery, deploys the code as last deployed and restarts the run.")
            watch = Watch(
                subject.target,
                subject.spec,
                every,
                self.options.commands,
                self.options.deploy,
                policy or RunPolicy(),
                run or new_run_id(),
            )
            held = map(self.overridden, subject.spec.refs) if watch.policy.may_end_runs else ()
            return self._task(subject, (watch,), tuple(notes), overrides=tuple(filter(None, held)))

        return self.plan("babysit", by_resource(tpus), task)

    def bring_up(self, specs: Sequence[Spec], *, race: bool = False) -> tuple[Step, ...]:
        options = self.options
        race = (race or options.race) and len({spec.zone for spec in specs}) > 1
        nodes = tuple(Ref(specs[0].zone, name) for name in specs[0].node_names)
        return (
            Create(tuple(specs), options.retry, options.retry_randomness, race),
            WaitReady(nodes, kind=member_kind(specs[0].kind)),
            *(RunCommand(command, node) for node in nodes for command in options.commands),
            *(Redeploy(node, options.deploy) for node in nodes if options.deploy is not None),
        )

    def with_fallbacks(self, spec: Spec) -> list[Spec]:
        """The spec in its own zone, then in each fallback zone if it can move."""
        zones = (spec.zone,) if spec.tied_to_zone else (spec.zone, *self.options.fallback_zones)
        return [spec.in_zone(zone) for zone in dict.fromkeys(zones)]

    def require_absent(self, spec: Spec, hint: str) -> None:
        if found := self.session.read(spec.kind, spec.ref):
            raise Refused(f"{spec.ref} already exists, and is {found.tpu.state}.", hint)

    def subject(self, rows: list[Tpu], *, whole: bool = True) -> Subject:
        """Read afresh what these rows, which share a resource, stand for. `whole` insists on every slice."""
        subject = read_subject(self.session, rows, whole=whole)
        nodes = [node.tpu for node in subject.nodes]
        self._behind |= {Target(node.kind, node.ref, node.id): [node] for node in nodes}
        self._behind[subject.target] = nodes or [replace(subject.resource.tpu, labels=subject.spec.labels)]
        return subject

    def plan(self, action: str, items: Sequence[tuple[Ref, T]], build: Callable[[T], Task]) -> Plan:
        """A target that is refused is skipped. If all are, the first refusal is raised, except in a sweep."""

        def attempt(item: tuple[Ref, T]) -> Attempt:
            try:
                task = self._guarded(_confirmed(build, item[1]))
                if action in ("create", "restore"):  # a watched TPU that awaits capacity has only its name
                    taken = self.other_watches(claims_of(task.creates), must_know=False)
                    task = replace(task, overrides=(*task.overrides, *taken.values()))
                return self._unless_busy(task, watching=action in ("babysit", "launch"))
            except _Needless:
                return None
            except TpuTuiError as error:
                return error

        with ThreadPoolExecutor(8) as pool:
            results = self._with_owners(action, list(pool.map(attempt, items)))
        tasks = tuple(result for result in results if isinstance(result, Task))
        refused = [(i[0], r) for i, r in zip(items, results, strict=True) if isinstance(r, TpuTuiError)]
        if refused and not tasks and action != "sweep":
            raise refused[0][1]
        return self.assemble(action, tasks, tuple(Skipped(ref, e.message, e.hint) for ref, e in refused))

    def assemble(self, action: str, tasks: tuple[Task, ...], skipped: tuple[Skipped, ...] = ()) -> Plan:
        settings = self.session.settings
        where, tasks = (settings.project, settings.endpoints), tuple(map(self._priced, tasks))
        return Plan(action, *where, self.requester, tasks, skipped, settings.configuration, _working_folder())

    def _priced(self, task: Task) -> Task:
        if not (specs := [spec for step in task.steps if isinstance(step, Create) for spec in step.specs]):
            return task
        one, zones, settings = specs[0], ",".join(spec.zone for spec in specs), self.session.settings
        if task.races or any(spec.accelerator_type != one.accelerator_type for spec in specs):
            bills = _bill_of_each(settings, specs)
        else:
            bills = [bill_note(settings, one.accelerator_type, one.scheduling, zones, len(one.node_names))]
        return replace(task, notes=(*(note for note in task.notes if not note.startswith("Cost: ")), *bills))

    def _unless_busy(self, task: Task, *, watching: bool) -> Task:
        for job, progress in self.session.jobs.claiming(task.claims, watching=watching):
            if progress.status == "running":
                message = f"Job {job.id} ({job.plan.action}) is already at work on {task.ref.name}."
                raise Refused(message, f"Wait for it, or run: tpu-tui jobs cancel {job.id}")
        self.require_no_race(task.creates, may_wait=any(isinstance(s, Create) and s.race for s in task.steps))
        return task

    def require_no_race(self, specs: Sequence[Spec], *, may_wait: bool) -> None:
        """A race could take a new TPU for its own request. Only another race waits for that to go."""
        keys = [self.session.key(spec.kind, spec.ref) for spec in specs]
        for job, progress in self.session.jobs.about(*keys) if keys else ():
            is_open = progress.unfinished and progress.attempt and not progress.attempt.failed
            if job.plan.race_of and is_open and not (may_wait and job.decided):
                doing = "withdrawing" if job.decided else "racing for"
                verb = "cancel" if not job.decided else "follow" if job.status == "running" else "resume"
                message = f"Job {job.id} is still {doing} {progress.task.ref}."
                raise Refused(message, f"Pick another name, or run: tpu-tui jobs {verb} {job.id}")

    def _task(
        self,
        subject: Subject,
        steps: tuple[Step, ...],
        notes: tuple[str, ...] = (),
        losses: tuple[str, ...] = (),
        overrides: tuple[str, ...] = (),
        undo: str = "",
    ) -> Task:
        shown, spec = subject.shown, subject.spec
        if len(spec.node_names) > 1:
            notes = (*notes, f"Its slices: {', '.join(spec.node_names)}.")
        task = Task(shown.ref, summary_of(spec, shown.state), steps, claims_of([spec]))
        return replace(task, notes=notes, losses=losses, overrides=overrides, undo=undo)

    def _guarded(self, task: Task) -> Task:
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

    def _with_owners(self, action: str, results: list[Attempt]) -> list[Attempt]:
        """One look at the workers serves all the tasks, so that a glob takes no longer than a name."""
        if self.options.for_watch or action == "recover":
            return results
        at_risk = [tpu for each in results if isinstance(each, Task) for tpu in self._tpus_of(each, _harms)]
        wanted = list(filter(can_sample, at_risk)) if self.session.settings.sample_use else []
        unread = self.owners.look(wanted) if wanted else set()

        def owned(task: Task) -> Task | Reserved:
            shown = [owner for tpu in self._tpus_of(task) if (owner := self.owners.of(tpu))]
            harmed = self._tpus_of(task, _harms)
            owners = [owner for tpu in harmed for owner in self.owners.all_of(tpu)]
            try:
                overrides = self.taken_from(task.ref, owners, may_force=action != "sweep")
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
        return [tpu for step in aimed if counts(task, step) for tpu in self._behind.get(step.target, ())]

    def taken_from(self, ref: Ref, owners: Sequence[Owner], *, may_force: bool = True) -> list[str]:
        """The other people whom --force overrides. Without it, any is an error."""
        others = {owner.name: owner for owner in reversed(owners) if not owner.mine}
        messages = [f"{ref.name} belongs to {name}, {owner.why}." for name, owner in reversed(others.items())]
        if messages and not (self.options.force and may_force):
            raise Reserved(" ".join(messages), "Ask them, or override with --force.")
        return messages

    def own_locks(self, refs: Iterable[Ref]) -> list[str]:
        """They stop no command of the user's, who may all the same have forgotten them."""
        wanted = set(refs)
        holds = [held for held in self.session.reservations.all() if held.alive] if wanted else []
        return [
            f"{held.name} is reserved by you: {held.summary}."
            for held in holds
            if any(map(held.covers, wanted)) and not held.blocks(self.requester)
        ]

    def overridden(self, ref: Ref) -> str:
        """The reservation that --force overrides, if there is one. Without --force it is an error."""
        try:
            self.session.reservations.check(ref, self.requester)
        except Reserved as error:
            if not self.options.force:
                raise
            return error.message
        return ""

    def other_watches(self, refs: Iterable[Ref], *, must_know: bool) -> dict[str, str]:
        """Those of other machines that --force overrides, in words and by id. Without it, any is an error."""
        try:
            watches = [held for ref in refs if (held := self.session.reservations.other_watch(ref))]
        except LocksUnknown as unknown:
            if must_know and not self.options.force:
                raise
            return {"": unknown.message} if must_know else {}
        if watches and not self.options.force:
            raise Reserved(reserved(watches[0]).message, "Ask them, or override with --force.")
        return {held.id: reserved(held).message for held in watches}

    def _require_abandoned(self, subject: Subject) -> None:
        request = subject.resource.tpu
        if not request.dead:
            raise Refused(f"It is {request.state} now, not dead.")
        holds = [held for held in self.session.reservations.all() if any(map(held.covers, subject.spec.refs))]
        if any(held.kind == "watch" for held in holds):  # a lapsed one's watcher may only be asleep
            raise Refused("It is being babysat, on another machine.")
        if any(held.alive for held in holds):
            raise Refused("It is locked.")
        watchers = self.session.jobs.about(self.session.key(request.kind, request.ref))
        if any(job.plan.watches and progress.unfinished for job, progress in watchers):
            raise Refused("It is being babysat.")

    def _unsupported(self, spec: Spec) -> tuple[str, ...]:
        if not spec.unsupported:
            return ()
        who = "The v2 API" if api_of(spec.kind) == "tpu" else "A new TPU"
        message = f"{who} cannot carry these settings of {spec.name}: {'; '.join(spec.unsupported)}."
        if not self.options.drop_unsupported:
            raise Refused(message, "Add --drop-unsupported to go on without them.")
        return (message,)

    def _last_run(self, ref: Ref) -> str:
        """The id of the run that a babysitter takes on; empty for a deploy of format 1 or 2."""
        from tpu_tui.remote.deploys.store import DeployStore

        if (last := DeployStore(self.session.settings, ref).last(self.options.deploy or None)) is None:
            recipe = f" --recipe {self.options.deploy}" if self.options.deploy else ""
            message = f"There is no deploy to {ref.name} to repeat."
            raise Refused(message, f"Deploy once first: tpu-tui deploy {ref}{recipe}")
        return last.run


def _bill_of_each(settings: Settings, specs: Sequence[Spec]) -> list[str]:
    """A note for each type and price, with the zones that have it."""
    alike: dict[tuple[str, Price | None], list[Spec]] = {}
    for spec in specs:
        rate = price(settings, spec.accelerator_type, spec.scheduling, spec.zone)
        alike.setdefault((spec.accelerator_type, rate), []).append(spec)
    notes = []
    for (accelerator, rate), (first, *others) in alike.items():
        count, zones = len(first.node_names), ", ".join(spec.zone for spec in (first, *others))
        what = accelerator if count == 1 else f"{count} x {accelerator}"
        if rate is None:
            notes.append(f"Cost: unknown for {what} in {zones}.")
        else:
            whole = rate._replace(per_hour=rate.per_hour * count)
            notes.append(f"Cost: {whole.phrase} for {what} in {zones}.")
    if any(rate and not rate.own for _, rate in alike):
        notes[-1] += f" These are estimates from list prices of {PRICES_DATE}."
    return notes


def _confirmed(build: Callable[[T], Task], item: T) -> Task:
    """Planning only reads, so a refusal that may rest on one odd reply is checked by planning again."""
    try:
        return build(item)
    except (CloudError, Refused):
        return build(item)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


# Planning a delete, also of TPUs that a job is still bringing up, which would come back billed.


def find_for_delete(session: Session, patterns: Sequence[str]) -> list[Tpu]:
    """As `Session.find`, with a stand-in row for each awaited TPU that does not exist just now."""
    pending = awaited(session.jobs, patterns)
    if not pending:
        return session.find(patterns, certain=True)
    # The requests of a race stand for one TPU, which is not there yet.
    racing = [each for each in pending if each.progress.facts.get("race") and not each.progress.created]
    asked = {key for each in racing for key in _keys(session, each)}
    rows = None
    with suppress(NoSuchTpu):
        rows = None if racing else session.find(patterns, certain=True)
    if rows is None:
        listed = [row for row in session.fleet().tpus if session.key_of(row) not in asked]
        rows = [row for row in listed if any(fits(row, pattern) for pattern in patterns)]
    present = {session.key_of(row) for row in rows}
    absent = [
        next(row for row in each.rows if any(fits(row, pattern) for pattern in patterns))
        for each in pending
        if present.isdisjoint(_keys(session, each))
    ]
    # Choosing among all of them together keeps a name that fits several an error.
    chosen = select(
        Snapshot(tuple({session.key_of(row): row for row in absent}.values()) + tuple(rows)), patterns
    )
    names = {split_pattern(pattern)[1] for pattern in patterns}
    for row in chosen:
        if row.name not in names and 0 < len(names.intersection(row.node_names)) < len(row.node_names):
            raise _slices_go_together(row.name)
    return chosen


def plan_delete(planner: Planner, rows: Sequence[Tpu]) -> Plan:
    session = planner.session
    pending = awaited(session.jobs, [str(session.key_of(row).ref) for row in rows])
    called_off: dict[Key, Task] = {}
    plain, leaving = [], session.jobs.leaving()
    for row in rows:
        about = [each for each in pending if session.key_of(row) in _keys(session, each)]
        # A job that someone started by hand keeps a TPU that is there; a babysitter's gives way.
        gives_way = any(each.job.plan.parent for each in about) and session.key_of(row) not in leaving
        if about and (not row.id or gives_way):
            if row.queued_resource and not set(about[0].specs[0].node_names) <= {each.name for each in rows}:
                raise _slices_go_together(row.queued_resource)
            called_off[min(_keys(session, about[0]))] = _call_off(planner, row, about)
        else:
            plain.append(row)
    plan = planner.delete(plain)
    return replace(plan, tasks=(*plan.tasks, *called_off.values()))


def _call_off(planner: Planner, row: Tpu, about: list[Awaited]) -> Task:
    specs = tuple({(spec.kind, spec.zone): spec for each in about for spec in each.specs}.values())
    names = [ref for spec in specs for ref in spec.refs]
    owners = planner.owners.all_of(replace(row, labels=row.labels or specs[0].labels))
    overrides = (*filter(None, map(planner.overridden, names)), *planner.taken_from(row.ref, owners))
    jobs = ", ".join(f"{each.job.id} ({each.job.plan.action})" for each in about)
    losses = ("The boot disks, and whatever is running. Attached data disks stay.",) if row.id else ()
    notes = (f"Ends these jobs' work on it: {jobs}.", *planner.own_locks(names))
    task = Task(row.ref, summary_of(specs[0], row.state), (CallOff(specs),), (), notes, losses, overrides)
    return replace(task, owner=owner_words(owners[:1]))


def _slices_go_together(request: str) -> Refused:
    return Refused(f"The queued resource {request} has other slices.", f"Slices go together: name {request}.")


def _keys(session: Session, each: Awaited) -> set[Key]:
    return {session.key(spec.kind, spec.ref) for spec in each.specs}
