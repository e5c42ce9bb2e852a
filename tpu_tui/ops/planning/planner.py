"""Building plans for TPUs that exist or once did. Planning reads the cloud, and changes nothing."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import paths_of_delete
from tpu_tui.errors import CloudError, Gone, Refused, TpuTuiError
from tpu_tui.fleet.select import select
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Api, Kind, Phase, Ref, Requester, Tpu, api_of, is_request, member_kind
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.costs import PRICES_DATE, Price, bill_note, price
from tpu_tui.ops.monitoring.quotas import Quotas, look_up
from tpu_tui.ops.planning.guards import Attempt, Guards, owner_words
from tpu_tui.ops.records.plan import (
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
    WaitReady,
    Watch,
    own_command,
    require_same,
    restore_command,
)
from tpu_tui.ops.records.runs import new_run_id
from tpu_tui.ops.records.saved_specs import Saved, capture, is_dead, live_nodes
from tpu_tui.ops.session import Session
from tpu_tui.reservations.reservation import current_requester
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


# Plans.


T = TypeVar("T")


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
        self.guards = Guards(session, self.requester, force=self.options.force)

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
            self.guards.behind[power.target] = [tpu]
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
            return replace(task, owner=owner_words(self.guards.owners.labelled(spec.labels)))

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
            held = map(self.guards.overridden, subject.spec.refs) if watch.policy.may_end_runs else ()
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
        self.guards.behind |= {Target(node.kind, node.ref, node.id): [node] for node in nodes}
        self.guards.behind[subject.target] = nodes or [
            replace(subject.resource.tpu, labels=subject.spec.labels)
        ]
        return subject

    def plan(self, action: str, items: Sequence[tuple[Ref, T]], build: Callable[[T], Task]) -> Plan:
        """A target that is refused is skipped. If all are, the first refusal is raised, except in a sweep."""

        def attempt(item: tuple[Ref, T]) -> Attempt:
            try:
                task = self.guards.guarded(_confirmed(build, item[1]))
                if action in ("create", "restore"):  # a watched TPU that awaits capacity has only its name
                    taken = self.guards.other_watches(claims_of(task.creates), must_know=False)
                    task = replace(task, overrides=(*task.overrides, *taken.values()))
                return self.guards.unless_busy(task, watching=action in ("babysit", "launch"))
            except _Needless:
                return None
            except TpuTuiError as error:
                return error

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(attempt, items))
        if not (self.options.for_watch or action == "recover"):
            results = self.guards.with_owners(results, may_force=action != "sweep")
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
