"""Planning a launch: get the TPU, deploy, watch, and finish as told, with the steps that exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from tpu_tui import clock
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import BadInput, Refused, Reserved
from tpu_tui.fleet.select import split_pattern
from tpu_tui.model import Phase, Ref, Tpu
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create, waiting_for
from tpu_tui.ops.planning.occupancy import Occupancy, occupancy
from tpu_tui.ops.planning.planner import Planner, claims_of, summary_of
from tpu_tui.ops.planning.policies import checked_policy, with_watch_checked
from tpu_tui.ops.planning.subject import Subject
from tpu_tui.ops.planning.sweeps import COUNT_VARIABLE, sweep_members
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import Plan, Task
from tpu_tui.ops.records.runs import Machine, Runs, RunSpec, Status, new_run_id
from tpu_tui.ops.records.steps import UNSEEN, Redeploy, RunPolicy, Target, Watch, with_labels
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import held_words
from tpu_tui.remote.deploys.preview import recipe_lines
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.secrecy import MASK
from tpu_tui.remote.deploys.store import StoredDeploy
from tpu_tui.zones import full_zones


@dataclass(frozen=True)
class Launch:
    name: str  # or ZONE/NAME
    recipe: Recipe
    tpu: CreateOptions = field(default_factory=CreateOptions)
    policy: RunPolicy = field(default_factory=RunPolicy)
    interval: float | None = None
    each: tuple[str, ...] = ()
    count: int | None = None
    home: str = ""  # where the results' own folder is, if not in the working folder

    @property
    def members(self) -> dict[str, dict[str, str]]:
        return sweep_members(split_pattern(self.name)[1], self.each, self.count)


def plan_launch(planner: Planner, launch: Launch) -> Plan:
    """It changes nothing. `start_launch` freezes the code and starts the job."""
    session, members = planner.session, launch.members
    if not launch.recipe.run:
        raise BadInput("There is no run to launch.", "Add --run CMD, or a recipe that has one.")
    if len(members) > 1 and (launch.tpu.node_id or launch.tpu.node_prefix):
        raise BadInput("A sweep names its own TPUs.", "Leave out --node-id and --node-prefix.")
    interval = launch.interval or session.settings.babysit_interval
    zone = split_pattern(launch.name)[0]
    wanted = replace(launch.tpu, zone=zone or launch.tpu.zone)
    launch = replace(launch, tpu=wanted, policy=checked_policy(launch.policy), interval=interval)
    about_code = recipe_lines(session.settings, launch.recipe)
    options = replace(planner.options, deploy="", retry=planner.options.retry or interval)
    planner = Planner(session, options, planner.requester)
    fleet = session.fleet(full_zones(wanted.zone))
    if problem := fleet.problem():
        only_closed = not any(error.transient for error in fleet.errors.values())
        if not (wanted.zone and only_closed):  # a zone that is closed to us is passed over
            raise Refused(f"Cannot be sure that the name is free. {problem.message}", problem.hint)

    def task(name: str) -> Task:
        rows = [tpu for tpu in fleet.tpus if name in (tpu.name, tpu.queued_resource)]
        begun = _on_existing(planner, launch, rows) if rows else _on_new(planner, launch, name)
        plain = launch.recipe.override(env=members[name]).plain_env
        values = [f"{variable}={plain.get(variable, MASK)}" for variable in members[name]]
        own = [f"Its environment has {', '.join(values)}."] if COUNT_VARIABLE in members[name] else []
        return with_watch_checked(
            planner,
            replace(begun, notes=(*begun.notes, *about_code, *own)),
            own_folder=bool(own),
            home=launch.home,
        )

    return planner.plan("launch", [(Ref(zone, name), name) for name in members], task)


def start_launch(session: Session, plan: Plan, launch: Launch, code: "StoredDeploy | None" = None) -> Job:
    """`code` is for a folder that is not on this machine."""
    with recorded_runs(session, plan, launch, code) as job_id:
        return session.jobs.start(plan, job_id)


@contextmanager
def recorded_runs(
    session: Session, plan: Plan, launch: Launch, code: "StoredDeploy | None" = None
) -> Iterator[str]:
    """The code is frozen now, so that a TPU which arrives hours later gets what was meant.

    It yields the id for their job. Until that exists, only this block keeps the code from being pruned.
    """
    from tpu_tui.ops.workers.frozen import describing, freeze, storing_code
    from tpu_tui.remote.deploys.store import DeployStore
    from tpu_tui.remote.deploys.tree import select
    from tpu_tui.remote.ssh.keys import require_unattended_key

    session.require_writable()
    require_unattended_key(session.settings)
    watches = [step for task in plan.tasks for step in task.steps if isinstance(step, Watch)]
    job_id = watches[0].run if len(watches) == 1 else new_run_id()
    with storing_code():
        store = DeployStore(session.settings, plan.tasks[0].ref)
        snapshot = code or store.capture(launch.recipe, select(launch.recipe, session.settings))
        for task, watch in zip(plan.tasks, watches, strict=True):
            variables = launch.members.get(watch.spec.name) or launch.members.get(task.ref.name, {})
            own = replace(snapshot, recipe=snapshot.recipe.override(env=variables))
            slices = dict.fromkeys(watch.spec.node_names, own)
            run = Runs(session.settings).create(describing(_run_spec(session, task, watch, job_id), slices))
            freeze(run, slices)
            machine = Machine(watch.target.id, watch.spec.zone)
            run.update(Status(machine, clock_from=run.spec.created, started=False, owed="deploy"))
        yield job_id


def _run_spec(session: Session, task: Task, watch: Watch, job_id: str) -> RunSpec:
    return RunSpec(
        watch.run,
        watch.spec.name,
        "launch",
        session.owner,
        clock.now(),
        watch.policy.fallback_zones or (watch.spec.zone,),
        watch.spec.accelerator_type,
        replaces=watch.replaces,
        force=watch.force,
        job=job_id,
        terms=watch.policy,
    )


def _on_new(planner: Planner, launch: Launch, name: str) -> Task:
    run_id, task = new_run_id(), plan_create(planner, name, launch.tpu).tasks[0]
    task = replace(task, steps=tuple(with_labels(step, run_id, planner.session.owner) for step in task.steps))
    specs = task.creates
    policy = replace(launch.policy, fallback_zones=tuple(spec.zone for spec in specs))
    watch = _watch(launch, Target(specs[0].kind, specs[0].ref, ""), specs[0], policy, run_id)
    return replace(task, steps=(*task.steps, watch))


def _on_existing(planner: Planner, launch: Launch, rows: list[Tpu]) -> Task:
    if len({row.zone for row in rows}) > 1:
        places = ", ".join(str(row.ref) for row in rows)
        raise BadInput(f"Several TPUs have that name: {places}.", "Name one of them as ZONE/NAME.")
    subject = planner.subject(rows)
    spec, shown_tpu = subject.spec, subject.shown
    subject.resource.tpu.require_deletable()  # or no recovery could work
    _require_as_asked(launch.tpu, shown_tpu)
    if lost := "; ".join(spec.unsupported):
        raise Refused(f"A recovery would lose: {lost}.", "Recreate it with --drop-unsupported first.")
    policy = replace(launch.policy, fallback_zones=full_zones(launch.tpu.zone))
    planner = Planner(
        planner.session, replace(planner.options, fallback_zones=policy.fallback_zones), planner.requester
    )
    nodes = tuple(Ref(spec.zone, name) for name in spec.node_names)
    deploys = tuple(Redeploy(node) for node in nodes)
    task = Task(shown_tpu.ref, summary_of(spec, shown_tpu.state), (), claims_of(planner.with_fallbacks(spec)))
    if subject.dead:
        steps = planner.recreate(rows).tasks[0].steps
    elif shown_tpu.phase is Phase.STOPPED:
        steps = (*planner.power(rows, on=True).tasks[0].steps, *deploys)
    elif shown_tpu.hopeless:
        raise Refused(f"{shown_tpu.ref} is {shown_tpu.state}.", "Launch again once that is over.")
    else:
        steps = (waiting_for(subject.resource.tpu), *deploys)
    run_id = new_run_id()
    steps = tuple(with_labels(step, run_id, planner.session.owner) for step in steps)
    found = _what_is_on(planner, subject)
    overrides = (
        *filter(None, map(planner.overridden, spec.refs)),
        *(f"It is in use by {each}." for each in found.anothers),
    )
    losses = [f"What is going on it now: {each}" for each in found.live]
    if UNSEEN in found.starts:
        losses.append("Any run that is going on it now.")
    if policy.when_done == "delete":
        losses.append("At the end, its boot disks. Attached data disks stay.")
    notes = ["It already exists, and is used with the settings that it has."]
    if found.holders:
        notes.append(f"{held_words(found.holders)}. The run waits until they are free.")
    watch = _watch(launch, subject.target, spec, policy, run_id)
    watch = replace(watch, replaces=found.starts, force=bool(found.anothers))
    return replace(task, steps=(*steps, watch), notes=tuple(notes), losses=tuple(losses), overrides=overrides)


def _what_is_on(planner: Planner, subject: Subject) -> Occupancy:
    """Raises for another person's work, without --force."""
    if subject.dead:
        return Occupancy(starts=())
    nodes = [node.tpu for node in subject.nodes]
    found = (
        occupancy(planner.session, nodes)
        if nodes and all(tpu.phase is Phase.READY for tpu in nodes)
        else Occupancy()
    )
    if found.anothers and not planner.options.force:
        raise Reserved(
            f"{subject.shown.name} is in use by {found.anothers[0]}",
            "Ask them, or add --force to go ahead all the same.",
        )
    return found


def _require_as_asked(wanted: CreateOptions, tpu: Tpu) -> None:
    """Nobody should pay for, or wait on, another machine than the one that they described."""
    asked_type = wanted.accelerator_type.strip().lower().replace("v5e-", "v5litepod-")
    for asked, actual in ((asked_type, tpu.accelerator_type), (wanted.scheduling, tpu.scheduling)):
        if asked and asked != actual:
            message = f"{tpu.ref} already exists, and is {actual}, not {asked}."
            raise Refused(message, "Pick another name, or leave that flag out to use it as it is.")


def _watch(launch: Launch, target: Target, spec: Spec, policy: RunPolicy, run_id: str) -> Watch:
    assert launch.interval is not None
    return Watch(target, spec, launch.interval, deploy="", policy=policy, run=run_id)
