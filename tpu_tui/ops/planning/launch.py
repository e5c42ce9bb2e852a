"""Planning a launch, and recording its runs."""

import asyncio
import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tpu_tui import clock
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import BadInput, Refused, Reserved, TpuTuiError
from tpu_tui.fleet.select import split_pattern
from tpu_tui.model import Phase, Ref, Tpu, slice_names
from tpu_tui.ops.planning.buckets import BucketNotes, allows_zone
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import anywhere, plan_create, waiting_for
from tpu_tui.ops.planning.planner import Planner, Subject, claims_of, summary_of
from tpu_tui.ops.planning.totals import quota_notes, total_cost
from tpu_tui.ops.planning.watch import checked_policy, results_folder, with_watch_checked
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import (
    UNSEEN,
    Plan,
    Redeploy,
    RunPolicy,
    SweepRow,
    Target,
    Task,
    Watch,
    with_labels,
)
from tpu_tui.ops.records.runs import Machine, Runs, RunSpec, Status, new_run_id
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.checkpoints import CHECKPOINTS_VARIABLE, located
from tpu_tui.ops.workers.evidence import anothers_work, held_words, start_words
from tpu_tui.remote.deploys.preview import recipe_lines
from tpu_tui.remote.deploys.recipes import MASK, Recipe
from tpu_tui.remote.deploys.store import Blobs, DeployStore, StoredDeploy
from tpu_tui.remote.status import WorkerRun
from tpu_tui.settings import full_zones
from tpu_tui.text import one_line

# The members of a sweep, and what each finds in its environment.


MOST_MEMBERS = 256
INDEX_VARIABLE = "TPU_SWEEP_INDEX"
COUNT_VARIABLE = "TPU_SWEEP_COUNT"
_QUOTED = r"""(?<!\w)(?:"(?:[^"\\]|\\.)*+"|'[^']*+')"""  # the apostrophe in it's opens nothing


def sweep_members(name: str, each: Sequence[str], count: int | None) -> dict[str, dict[str, str]]:
    """Each TPU's name and variables. Several `VAR=a,b` give every combination."""
    if not each and count is None:
        return {name: {}}
    axes: dict[str, list[str]] = {}
    for text in each:
        variable, values = _axis(text)
        if variable in axes:
            raise BadInput(f"--each names {variable} twice.", "Put all of its values in one list.")
        axes[variable] = values
    total = math.prod(map(len, axes.values())) if axes else count or 0
    if not 0 < total <= MOST_MEMBERS:
        shown = total if total < 10**9 else "so many"
        raise BadInput(f"A sweep cannot have {shown} runs.", f"It has from 1 to {MOST_MEMBERS}.")
    if count not in (None, total):
        raise BadInput(f"--each makes {total} runs, not {count}.", "Leave --count out.")
    combinations = itertools.product(*axes.values()) if axes else itertools.repeat((), total)
    return {
        member: dict(zip(axes, values, strict=True))
        | {INDEX_VARIABLE: str(index), COUNT_VARIABLE: str(total)}
        for index, (member, values) in enumerate(zip(slice_names(name, total), combinations, strict=True))
    }


def _axis(text: str) -> tuple[str, list[str]]:
    variable, _, listed = text.partition("=")
    values = [value.strip() for value in _split(listed, ",")]
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable.strip()) or not all(values):
        raise BadInput("--each needs a variable and its values, none empty.", "Write it like LR=1e-3,3e-4.")
    return variable.strip(), [value[1:-1] if re.fullmatch(_QUOTED, value) else value for value in values]


def axes_in(line: str) -> tuple[str, ...]:
    """`LR=1, 2 SEED=0,1` has two: a word with `=` in it begins one."""
    return tuple(filter(None, _split(line.strip(), r"(?<!\s)\s++(?=[^\s=]*=)")))


def _split(text: str, separator: str) -> list[str]:
    """At each match of `separator` outside brackets and quotes."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"""{_QUOTED}|(?<!\w)["']|[][(){{}}]|({separator})""", text):
        if token[0] in ('"', "'"):
            depth += 1
            break
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth = max(0, depth - 1)
        elif token[1] and not depth:
            parts.append(text[start : token.start()])
            start = token.end()
    if depth:
        hint = """Close it, or put that value in quotes: --each 'FACE=":(",":)"'"""
        raise BadInput(f"--each has a bracket or quote that is never closed, in {text[start:][:80]!r}.", hint)
    return [*parts, text[start:]]


# What is on a TPU's workers, for the plan of a launch that would use them.


_PLAN_PATIENCE = 10  # seconds


class Occupancy(NamedTuple):
    """What a plan finds on a TPU's workers."""

    starts: tuple[str, ...] = (UNSEEN,)
    live: tuple[str, ...] = ()  # the user's own runs
    anothers: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()  # of the chips, and of no run


def occupancy(session: Session, members: Sequence[Tpu]) -> Occupancy:
    """It blocks for a limited time, and changes nothing."""
    from tpu_tui.ops.workers.workbench import Workbench

    async def on(bench: Workbench, tpu: Tpu) -> list[tuple[WorkerRun, str]]:
        workers = (await bench.status(tpu)).workers
        if not (read := [worker for worker in workers if worker.state != "unknown"]):
            return [(worker, "") for worker in workers]
        opened = await (await bench.pod(tpu, quietly=True)).links[read[0].worker].connect(quietly=True)
        return [(worker, anothers_work(session, tpu, worker, opened.pin.user)) for worker in workers]

    async def look() -> list[tuple[WorkerRun, str]]:
        async with Workbench(session) as bench, asyncio.timeout(_PLAN_PATIENCE):
            return [
                each for found in await asyncio.gather(*(on(bench, tpu) for tpu in members)) for each in found
            ]

    try:
        found = asyncio.run(look())
    except (TimeoutError, TpuTuiError):
        return Occupancy()
    starts = {UNSEEN if worker.state == "unknown" else worker.run for worker, _ in found} - {""}
    return Occupancy(
        tuple(sorted(starts)),
        tuple({start_words(worker): 0 for worker, anothers in found if worker.alive and not anothers}),
        tuple({anothers: 0 for _, anothers in found if anothers}),
        tuple(stray.words() for worker, _ in found for stray in worker.strays),
    )


# Planning a launch: get the TPU, deploy, watch, and finish as told, with the steps that exist.


class Again(NamedTuple):
    """A run that repeats an earlier one."""

    name: str
    variables: Mapping[str, str]
    rerun_of: str
    swept: tuple[str, ...] = ()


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
    parallel: int | None = None
    again: tuple[Again, ...] = ()  # in place of `each` and `count`
    busy: frozenset[str] = frozenset()  # the names that its lanes pass over

    @property
    def members(self) -> dict[str, dict[str, str]]:
        if self.again:
            return {each.name: dict(each.variables) for each in self.again}
        return sweep_members(split_pattern(self.name)[1], self.each, self.count)

    @property
    def is_sweep(self) -> bool:
        return bool(self.each or self.count or any(each.swept for each in self.again)) or any(
            COUNT_VARIABLE in each.variables for each in self.again
        )

    @property
    def lanes(self) -> tuple[str, ...]:
        """The names of the TPUs on which its runs take turns. Empty if each has its own."""
        if self.parallel is None or (self.parallel >= len(self.members) and not self.again):
            return ()
        names = (f"{split_pattern(self.name)[1]}-{number}" for number in itertools.count())
        free = (name for name in names if name not in self.busy)
        return tuple(itertools.islice(free, min(self.parallel, len(self.members))))


def plan_launch(planner: Planner, launch: Launch, about_code: Sequence[str] | None = None) -> Plan:
    """It changes nothing. `start_launch` freezes the code and starts the job.

    `about_code` describes code that is frozen already.
    """
    session, members = planner.session, launch.members
    if not launch.recipe.run:
        raise BadInput("There is no run to launch.", "Add --run CMD, or a recipe that has one.")
    if len(members) > 1 and (launch.tpu.node_id or launch.tpu.node_prefix):
        raise BadInput("A sweep names its own TPUs.", "Leave out --node-id and --node-prefix.")
    if launch.parallel is not None and not (launch.is_sweep or launch.again):
        raise BadInput("--parallel is for a sweep.", "Add --each VAR=A,B or --count N.")
    interval = launch.interval or session.settings.babysit_interval
    zone = split_pattern(launch.name)[0]
    wanted = replace(launch.tpu, zone=zone or launch.tpu.zone, race=launch.tpu.race or launch.policy.race)
    folders = launch.policy.checkpoints or launch.recipe.checkpoints
    policy = located(session, checked_policy(replace(launch.policy, race=wanted.race, checkpoints=folders)))
    launch = replace(launch, tpu=wanted, policy=policy, interval=interval)
    notes = recipe_lines(session.settings, launch.recipe) if about_code is None else about_code
    queue = tuple(new_run_id() for _ in members) if launch.lanes else ()
    options = replace(planner.options, deploy=None if queue else "", retry=planner.options.retry or interval)
    planner, buckets = Planner(session, options, planner.requester), BucketNotes(session)
    planner.allows_zone = partial(allows_zone, policy)
    envs = [launch.recipe.override(env=variables).plain_env for variables in members.values()]
    fleet = session.jobs.without_losers(session.fleet(full_zones(wanted.zone)))
    if problem := fleet.problem():
        only_closed = not any(error.transient for error in fleet.errors.values())
        if not (wanted.zone and only_closed):  # a zone that is closed to us is passed over
            raise Refused(f"Cannot be sure that the name is free. {problem.message}", problem.hint)

    def task(name: str) -> Task:
        rows = [tpu for tpu in fleet.tpus if name in (tpu.name, tpu.queued_resource)]
        begun = _on_existing(planner, launch, rows) if rows else _on_new(planner, launch, name)
        steps = (*begun.steps[:-1], replace(begun.watch, queue=queue))
        begun = replace(begun, steps=steps, notes=(*begun.notes, *notes))
        checked = with_watch_checked(planner, begun, own_folder=launch.is_sweep, home=launch.home)
        return buckets.on_launch(checked, launch.recipe, envs)

    plan = planner.plan("launch", [(Ref(zone, name), name) for name in launch.lanes or members], task)
    return _with_sweep_table(session, plan, launch, fleet.tpus) if launch.is_sweep else plan


def _with_sweep_table(session: Session, plan: Plan, launch: Launch, fleet: Sequence[Tpu]) -> Plan:
    rows, planned = [], {task.watch.spec.name: task.ref.name for task in plan.tasks}
    planned |= {task.ref.name: task.ref.name for task in plan.tasks}
    for name, variables in launch.members.items():
        plain = launch.recipe.override(env=variables).plain_env
        shown = tuple((each, one_line(plain.get(each, MASK))) for each in _swept(launch, name))
        if launch.lanes or name in planned:
            rows.append(SweepRow(name, shown, "" if launch.lanes else planned[name]))
    totals = [f"Each run also gets {INDEX_VARIABLE} and {COUNT_VARIABLE}."]
    if launch.lanes:
        totals.append("Each TPU takes the next run when the last one's results are home.")
        if launch.recipe.setup_command:
            totals.append(
                "It is set up once, unless the setup or a script in it names one of those variables."
            )
    totals += [total_cost(session, plan.tasks), *quota_notes(session, plan.tasks, fleet)]
    return replace(plan, sweep=tuple(rows), totals=tuple(totals))


# Recording a launch's runs.

_OWN_VARIABLES = (INDEX_VARIABLE, CHECKPOINTS_VARIABLE, "TPU_RUN_ID")
_MOST_SCRIPT_BYTES = 200_000


class Confirmed(NamedTuple):
    plan: Plan
    launch: Launch
    code: StoredDeploy | None = None  # for a folder that is not on this machine, or a rerun


def start_launch(session: Session, plan: Plan, launch: Launch, code: StoredDeploy | None = None) -> Job:
    return start_launches(session, [Confirmed(plan, launch, code)])


def start_launches(session: Session, launches: Sequence[Confirmed]) -> Job:
    """As one job."""
    with recorded_runs(session, launches) as job_id:
        return session.jobs.start(joined([each.plan for each in launches]), job_id)


def joined(plans: Sequence[Plan]) -> Plan:
    all_sweeps = all(plan.sweep for plan in plans)
    return replace(
        plans[0],
        tasks=tuple(task for plan in plans for task in plan.tasks),
        skipped=tuple(skip for plan in plans for skip in plan.skipped),
        sweep=tuple(row for plan in plans for row in plan.sweep if all_sweeps),
        totals=tuple(dict.fromkeys(note for plan in plans for note in plan.totals if all_sweeps)),
    )


@contextmanager
def recorded_runs(session: Session, launches: Sequence[Confirmed]) -> Iterator[str]:
    """The code is frozen now, so that a TPU which arrives hours later gets what was meant.

    It yields the id for their job. Until that exists, only this block keeps the code from being pruned.
    """
    from tpu_tui.ops.workers.frozen import storing_code
    from tpu_tui.remote.ssh.keys import require_unattended_key

    session.require_writable()
    require_unattended_key(session.settings)
    first, *others = [task.watch for each in launches for task in each.plan.tasks]
    job_id = new_run_id() if others or first.queue else first.run
    with storing_code():
        for each in launches:
            _record(session, *each, job_id=job_id)
        yield job_id


def _record(session: Session, plan: Plan, launch: Launch, code: StoredDeploy | None, job_id: str) -> None:
    from tpu_tui.ops.workers.frozen import describing, freeze
    from tpu_tui.remote.deploys.tree import select

    runs, members = Runs(session.settings), launch.members
    store = DeployStore(session.settings, plan.tasks[0].ref)
    snapshot = code or store.capture(launch.recipe, select(launch.recipe, session.settings))
    setup = _setup_text(snapshot) if launch.lanes else ""

    def record(spec: RunSpec, task: Task, member: str, machine: Machine, names: Sequence[str]) -> None:
        own = replace(snapshot, recipe=snapshot.recipe.override(env=members.get(member, {})))
        slices, swept = dict.fromkeys(names, own), _swept(launch, member)
        spec = replace(
            describing(spec, slices),
            sweep=split_pattern(launch.name)[1] if launch.is_sweep else "",
            swept=swept,
            own_setup=any(re.search(rf"\b{name}\b", setup) for name in (*swept, *_OWN_VARIABLES)),
            rerun_of=next((each.rerun_of for each in launch.again if each.name == member), ""),
        )
        run = runs.create(spec)
        freeze(run, slices)
        run.keep_tpu_specs(task.creates or (task.watch.spec,))
        run.update(Status(machine, clock_from=spec.created, started=False, owed="deploy"))

    for task in plan.tasks:
        watch = task.watch
        spec, machine = _run_spec(session, watch, job_id), Machine(watch.target.id, watch.spec.zone)
        if watch.queue:
            terms = replace(watch.policy, pull=(), to="", idle_timeout=None)
            stand_in = runs.create(replace(spec, origin="stand-in", terms=terms))
            stand_in.update(Status(machine, clock_from=spec.created, started=False))
        else:
            name = watch.spec.name if watch.spec.name in members else task.ref.name
            record(spec, task, name, machine, watch.spec.node_names)
    watch = plan.tasks[0].watch
    for run_id, name in zip(watch.queue, members, strict=False):
        to = results_folder(checked_policy(launch.policy), name, run_id, own_folder=True, home=launch.home)
        spec = replace(_run_spec(session, watch, job_id), id=run_id, name=name, replaces=(), force=False)
        spec = replace(spec, parallel=len(launch.lanes), terms=replace(watch.policy, to=to))
        record(spec, plan.tasks[0], name, Machine(), [name])


def _swept(launch: Launch, member: str) -> tuple[str, ...]:
    if again := [each for each in launch.again if each.name == member]:
        return again[0].swept
    return tuple(text.partition("=")[0].strip() for text in launch.each)


def _setup_text(code: StoredDeploy) -> str:
    """With that of each of the code's files that it names, and of those that they name."""
    unread, texts = {**code.files, **code.before_setup}, [code.recipe.setup_command]
    for text in texts:
        words = {posixpath.basename(word) for word in re.findall(r"[\w./-]+", text)}
        words |= {"Makefile"} if "make" in words else set()
        for path in [path for path in unread if posixpath.basename(path) in words]:
            texts.append(Blobs().read(unread.pop(path)[0], _MOST_SCRIPT_BYTES).decode(errors="replace"))
    return "\n".join(texts)


def _run_spec(session: Session, watch: Watch, job_id: str) -> RunSpec:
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
        scheduling=watch.spec.scheduling,
        slices=len(watch.spec.node_names),
        job=job_id,
        terms=watch.policy,
    )


def _on_new(planner: Planner, launch: Launch, name: str) -> Task:
    run_id, task = new_run_id(), plan_create(planner, name, launch.tpu).tasks[0]
    task = replace(task, steps=tuple(with_labels(step, run_id, planner.session.owner) for step in task.steps))
    specs = task.creates
    policy = replace(launch.policy, fallback_zones=tuple(dict.fromkeys(spec.zone for spec in specs)))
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
    zones = full_zones(launch.tpu.zone)
    if launch.tpu.race and not zones and not spec.tied_to_zone:
        with suppress(Refused):  # it may have all the quota itself
            zones = tuple(each.zone for each in anywhere(planner, [spec])[0])
    policy = replace(launch.policy, fallback_zones=zones)
    options = replace(planner.options, fallback_zones=zones, race=policy.race)
    planner = Planner(planner.session, options, planner.requester)
    nodes = tuple(Ref(spec.zone, name) for name in spec.node_names)
    deploys = tuple(Redeploy(node) for node in nodes if planner.options.deploy is not None)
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
        *filter(None, map(planner.guards.overridden, spec.refs)),
        *(f"It is in use by {each}." for each in found.anothers),
    )
    losses = [f"What is going on it now: {each}" for each in found.live]
    if UNSEEN in found.starts:
        losses.append("Any run that is going on it now.")
    if policy.when_done == "delete":
        losses.append("At the end, its boot disks. Attached data disks stay.")
    notes = ["It already exists, and is used with the settings that it has."]
    if found.starts and (launch.again or launch.lanes):
        notes.append("What an earlier run of this work wrote there is first moved to ~/tpu-tui-set-aside/.")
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
    asked_type = "" if tpu.accelerator_type in wanted.types else " or ".join(wanted.types)
    for asked, actual in ((asked_type, tpu.accelerator_type), (wanted.scheduling, tpu.scheduling)):
        if asked and asked != actual:
            message = f"{tpu.ref} already exists, and is {actual}, not {asked}."
            raise Refused(message, "Pick another name, or leave that flag out to use it as it is.")


def _watch(launch: Launch, target: Target, spec: Spec, policy: RunPolicy, run_id: str) -> Watch:
    assert launch.interval is not None
    return Watch(target, spec, launch.interval, deploy="", policy=policy, run=run_id)
