"""Building plans for TPUs that exist or once did. Planning reads the cloud, and changes nothing."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from tpu_tui.cloud.tpu_api.specs import Spec
from tpu_tui.errors import Gone, Refused, Reserved, TpuTuiError
from tpu_tui.model import COMING_STATES, Ref, Requester, Tpu
from tpu_tui.ops.catalog import Catalog
from tpu_tui.ops.records.plan import (
    Check,
    Create,
    Delete,
    Plan,
    Power,
    Redeploy,
    RunCommand,
    Save,
    Skipped,
    Step,
    Target,
    Task,
    WaitReady,
    Watch,
    own_command,
    require_same,
)
from tpu_tui.ops.records.saved_specs import Saved, capture, is_dead, live_nodes
from tpu_tui.ops.session import Session
from tpu_tui.reservations import current_requester

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Reading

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


@dataclass(frozen=True)
class Subject:
    """What an action on some rows really applies to: a node, or the queued resource that owns them."""

    resource: "Reading"
    nodes: list["Reading"]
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
        force = self.target.kind == "queued_resource" and not self.resource.tpu.dead
        return Delete(self.target, self.dead, protected, final, force)

    @property
    def losses(self) -> tuple[str, ...]:
        if self.dead or not self.nodes:
            return () if self.dead else ("Its place in the queue.",)
        return ("The boot disks, and whatever is running. Attached data disks stay.",)


def claims_of(specs: Iterable[Spec]) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys(Ref(s.zone, name) for s in specs for name in (s.name, *s.node_names)))


def summary_of(spec: Spec, state: str = "") -> str:
    slices = f"{len(spec.node_names)} x " if len(spec.node_names) > 1 else ""
    queued = "queued" if spec.kind == "queued_resource" else ""
    parts = (slices + spec.accelerator_type, spec.scheduling, queued, spec.runtime_version, state)
    return " · ".join(filter(None, parts))


class Planner:
    def __init__(self, session: Session, options: Options | None = None, requester: Requester | None = None):
        self.session = session
        self.options = options or Options()
        self.requester = requester or current_requester()
        self.catalog = Catalog(session.cloud)

    def delete(self, tpus: Sequence[Tpu], action: str = "delete") -> Plan:
        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            claims = claims_of([subject.spec])
            if action == "sweep":
                if not subject.resource.tpu.dead:
                    raise Refused(f"It is {subject.resource.tpu.state} now, not dead.")
                if any(
                    held.alive and held.covers(r) for held in self.session.reservations.all() for r in claims
                ):
                    raise Refused("It is locked.")
                if any(self.session.jobs.unfinished(claims, watching=True)):
                    raise Refused("It is being babysat.")
            protected, overrides = self._protection(claims)
            steps = (
                Save(subject.target, subject.spec),
                subject.deletion(protected, final=True),
            )
            lost = tuple(f"{setting}, which restore cannot set." for setting in subject.spec.unsupported)
            undo = own_command("restore", subject.spec.ref, self.session.settings.project)
            return self._task(subject, steps, losses=subject.losses + lost, overrides=overrides, undo=undo)

        return self.plan(action, _by_owner(tpus), task)

    def recreate(self, tpus: Sequence[Tpu], action: str = "recreate") -> Plan:
        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            old = subject.spec
            new = old.with_runtime(self.options.version) if self.options.version else old
            self.catalog.require_offered(new)
            overrides = self._unsupported(old)
            bringing_back = subject.dead and new == old
            protected, held = ((), ()) if bringing_back else self._protection(claims_of([old]))
            steps = (
                Check(new),
                Save(subject.target, old, must_be_unchanged=True),
                replace(
                    subject.deletion(protected), only_if_unhealthy=action == "recover" and not subject.dead
                ),
                *self.bring_up([new]),
            )
            changed = "" if new == old else f"runtime {old.runtime_version} → {new.runtime_version}; "
            notes = [f"Will differ: {changed}IP addresses and their range, host keys. All else is kept."]
            if action == "reimage":
                notes.insert(0, "TPU VMs have no reimage call: this deletes it and creates it afresh.")
            if not subject.dead:
                notes.append("Its capacity is given up in between, and may not be there to take again.")
            return self._task(subject, steps, tuple(notes), subject.losses, overrides + held)

        return self.plan(action, _by_owner(tpus), task)

    def power(self, tpus: Sequence[Tpu], *, on: bool) -> Plan:
        def task(rows: list[Tpu]) -> Task:
            tpu = rows[0]
            if reason := tpu.why_not_power:
                raise Refused(f"Cannot {'start' if on else 'stop'} {tpu.name}: {reason}.")
            protected, overrides = ((), ()) if on else self._protection((tpu.ref,))
            power = Power(Target("node", tpu.ref, tpu.id), on, protected)
            return Task(
                tpu.ref,
                f"{tpu.accelerator_type} · {tpu.scheduling} · {tpu.state}",
                (power, WaitReady((tpu.ref,))) if on else (power,),
                (tpu.ref,),
                losses=() if on else ("Whatever is running, and its capacity. The boot disk stays.",),
                overrides=overrides,
                undo=own_command("stop" if on else "start", tpu.ref, tpu.project),
            )

        return self.plan("start" if on else "stop", [(tpu.ref, [tpu]) for tpu in tpus], task)

    def restore(self, saved: Sequence[Saved]) -> Plan:
        def task(spec: Spec) -> Task:
            self.require_absent(spec, "It was not deleted, or another TPU has its name. See: tpu-tui list")
            if self.options.version:  # as it was, it is worth trying even if no longer listed
                spec = spec.with_runtime(self.options.version)
                self.catalog.require_offered(spec)
            notes = ("It gets its saved settings and a fresh boot disk.",)
            steps, claims = self.bring_up([spec]), claims_of([spec])
            return Task(spec.ref, summary_of(spec), steps, claims, notes, overrides=self._unsupported(spec))

        return self.plan("restore", [(each.spec.ref, each.spec) for each in saved], task)

    def babysit(self, tpus: Sequence[Tpu], interval: float | None = None) -> Plan:
        every = interval or self.session.settings.babysit_interval

        def task(rows: list[Tpu]) -> Task:
            subject = self.subject(rows)
            if lost := "; ".join(subject.spec.unsupported):
                raise Refused(f"A recovery would lose: {lost}.", "Recreate it with --drop-unsupported first.")
            self.catalog.require_offered(subject.spec)
            notes = [f"After each recovery, runs here: {command}" for command in self.options.commands]
            if self.options.deploy is not None:
                for name in subject.spec.node_names:
                    self._require_deployed(Ref(subject.spec.zone, name))
                notes.append("After each recovery, deploys the code as last deployed and restarts the run.")
            cap = self.session.settings.max_recoveries_per_day
            notes.append(f"Stands down if you delete it, or after {cap} recoveries in a day.")
            watch = Watch(subject.target, subject.spec, every, self.options.commands, self.options.deploy)
            return self._task(subject, (watch,), tuple(notes))

        return self.plan("babysit", _by_owner(tpus), task)

    def bring_up(self, specs: Sequence[Spec]) -> tuple[Step, ...]:
        options = self.options
        nodes = tuple(Ref(specs[0].zone, name) for name in specs[0].node_names)
        return (
            Create(tuple(specs), options.retry, options.retry_randomness),
            WaitReady(nodes),
            *(RunCommand(command, node) for node in nodes for command in options.commands),
            *(Redeploy(node, options.deploy) for node in nodes if options.deploy is not None),
        )

    def require_absent(self, spec: Spec, hint: str) -> None:
        if found := self.session.cloud.read(spec.kind, spec.ref):
            raise Refused(f"{spec.ref} already exists, and is {found.tpu.state}.", hint)

    def subject(self, rows: list[Tpu], *, whole: bool = True) -> Subject:
        """Read afresh what these rows, which share an owner, stand for. `whole` insists on every slice."""
        cloud, first = self.session.cloud, rows[0]
        owner = cloud.queued(Ref(first.zone, first.queued_resource)) if first.queued_resource else None
        resource = owner or cloud.read(first.kind, first.ref)
        if resource is None:
            raise Gone(first.ref)
        nodes = live_nodes(cloud, resource)
        current = {(reading.tpu.kind, reading.tpu.name): reading for reading in (resource, *nodes)}
        for row in rows:
            if found := current.get((row.kind, row.name)):
                require_same(Target(row.kind, row.ref, row.id), found)
            elif not resource.tpu.dead:
                raise Gone(row.ref)
        named = {row.name for row in rows}
        slices = (
            resource.tpu.node_names if resource.tpu.state in COMING_STATES else [n.tpu.name for n in nodes]
        )
        if whole and owner and (siblings := [name for name in slices if name not in named]):
            message = f"{first.name} shares the queued resource {owner.tpu.name} with {', '.join(siblings)}."
            raise Refused(message, f"Slices go together: choose all of them, or name {owner.tpu.name}.")
        return Subject(resource, nodes, capture(cloud, resource, nodes))

    def plan(self, action: str, items: Sequence[tuple[Ref, T]], build: Callable[[T], Task]) -> Plan:
        """A target that is refused is skipped. If all are, the first refusal is raised, except in a sweep."""

        def attempt(item: tuple[Ref, T]) -> Task | TpuTuiError:
            try:
                return self._unless_busy(build(item[1]), watching=action == "babysit")
            except TpuTuiError as error:
                return error

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(attempt, items))
        tasks = tuple(result for result in results if isinstance(result, Task))
        refused = [(i[0], r) for i, r in zip(items, results, strict=True) if isinstance(r, TpuTuiError)]
        if refused and not tasks and action != "sweep":
            raise refused[0][1]
        return self.assemble(action, tasks, tuple(Skipped(ref, e.message, e.hint) for ref, e in refused))

    def assemble(self, action: str, tasks: tuple[Task, ...], skipped: tuple[Skipped, ...] = ()) -> Plan:
        settings = self.session.settings
        where = (settings.project, settings.endpoints)
        return Plan(action, *where, self.requester, tasks, skipped, settings.configuration, os.getcwd())

    def _unless_busy(self, task: Task, *, watching: bool) -> Task:
        for job, progress in self.session.jobs.unfinished(task.claims, watching=watching):
            if progress.status == "running":
                message = f"Job {job.id} ({job.plan.action}) is already at work on {task.ref.name}."
                raise Refused(message, f"Wait for it, or run: tpu-tui jobs cancel {job.id}")
        return task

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

    def _protection(self, refs: tuple[Ref, ...]) -> tuple[tuple[Ref, ...], tuple[str, ...]]:
        """The names to check again before acting, and the reservations that the user is overriding."""
        held = {}
        for ref in refs:
            try:
                self.session.reservations.check(ref, self.requester)
            except Reserved as error:
                if not self.options.force:
                    raise
                held[ref] = error.message
        return tuple(ref for ref in refs if ref not in held), tuple(held.values())

    def _unsupported(self, spec: Spec) -> tuple[str, ...]:
        if not spec.unsupported:
            return ()
        message = f"The v2 API cannot carry these settings of {spec.name}: {'; '.join(spec.unsupported)}."
        if not self.options.drop_unsupported:
            raise Refused(message, "Add --drop-unsupported to go on without them.")
        return (message,)

    def _require_deployed(self, ref: Ref) -> None:
        from tpu_tui.remote.deploys.store import last_deploy

        if last_deploy(self.session.settings, ref, self.options.deploy or None) is None:
            recipe = f" --recipe {self.options.deploy}" if self.options.deploy else ""
            message = f"There is no deploy to {ref.name} to repeat."
            raise Refused(message, f"Deploy once first: tpu-tui deploy {ref}{recipe}")


def _by_owner(tpus: Sequence[Tpu]) -> list[tuple[Ref, list[Tpu]]]:
    groups: dict[tuple[bool, Ref], list[Tpu]] = {}
    for tpu in tpus:
        queued = tpu.kind == "queued_resource" or bool(tpu.queued_resource)
        groups.setdefault((queued, Ref(tpu.zone, tpu.queued_resource or tpu.name)), []).append(tpu)
    return [(rows[0].ref, rows) for rows in groups.values()]
