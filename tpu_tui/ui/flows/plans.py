"""What flows share: their targets, recipes, and showing and starting a plan."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tpu_tui.errors import Refused, Reserved, TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.costs import Price, price
from tpu_tui.ops.monitoring import quotas
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import unused_name, with_default_zone
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Create, Plan, Power, Task
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.recipes import DEFAULT, Recipe, find_file, load_recipes
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.ui.background import explained, in_thread
from tpu_tui.ui.flows.action import ActionScreen, absent, no_workers
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.create import CreateForm, PlanLaunch
from tpu_tui.ui.screens.dialogs import Choice, Question
from tpu_tui.ui.screens.plan_view import RowFacts
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.looks import idle_span, state_span

# What the table knows of a plan's TPUs, for the dialog that shows the plan.


def standing_of(host: ActionScreen, task: Task) -> RowFacts:
    state, names = host.state, {task.ref, *task.claims}
    rows = [tpu for tpu in host.fleet.all if tpu.ref in names]
    holds = [held for tpu in rows if (held := state.holder(tpu)) and held.alive]
    holds += [held for tpu in rows if (held := state.team_watch(tpu)) and held.alive]
    runs = [run for tpu in rows if (run := _run(state, tpu))]
    lock = None
    if holds:
        lock = Span(f"◆ {holds[0].holder}" + (f": {holds[0].note}" if holds[0].note else ""), "violet")
    run = min(runs, key=lambda span: span.tone == "muted", default=None)  # of slices, one that has news
    return RowFacts(state_span(rows[0].state) if rows else None, run, lock, _bill(host, task))


def _run(state: FleetState, tpu: Tpu) -> Span | None:
    sample = state.activity_of(tpu)
    if sample and sample.run:
        tone = "bad" if sample.failed else "good" if sample.run == "running" else "muted"
        return Span(sample.status.summary, tone)
    if sample and sample.duty and sample.idle_since is None:
        return Span(f"chips {sample.duty:.0f}% busy", "good")
    if no_workers(tpu):
        return None
    return idle_span(sample) or Span("use not known", "muted")


def _bill(host: ActionScreen, task: Task) -> Price | None:
    settings = host.state.session.settings
    for step in task.steps:
        if isinstance(step, Create):
            spec = step.specs[0]
            one = price(settings, spec.accelerator_type, spec.scheduling, spec.zone)
            return one._replace(per_hour=one.per_hour * len(spec.node_names)) if one else None
        if isinstance(step, Power) and step.on:
            for tpu in host.fleet.all:
                if tpu.ref == task.ref:
                    return price(settings, tpu.accelerator_type, tpu.scheduling, tpu.zone)
    return None


# What every flow that makes a plan shares: showing it, starting it, and cancelling its job.


class PlanFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host
        self._ask = host.ask
        self._standing = partial(standing_of, host)

    @property
    def _session(self) -> Session:
        return self._host.state.session

    def _dialog(self, verb: str, make_plan: Callable[[], Plan], *, danger: bool = False) -> Confirm:
        return Confirm(verb, make_plan, danger=danger, standing=self._standing)

    async def _create_forms(self) -> Callable[[PlanLaunch | None], CreateForm]:
        """What makes the form for a new TPU, with a free name and the likeliest zone."""
        host, session = self._host, self._session
        try:
            name = await in_thread(lambda: unused_name(session, host.fleet.all))
        except (Refused, OSError) as error:
            name = ""
            host.say(str(explained(error)), "warning")
        zone = await in_thread(lambda: with_default_zone(session, CreateOptions()).zone)
        if not zone and (viewed := host.viewed):
            zone = viewed.zone
        planner = await in_thread(lambda: Planner(session))
        look_up = partial(quotas.look_up, session, host.state.snapshot.tpus)
        return partial(CreateForm, planner, name, zone, look_up, self._standing)

    async def _start(self, plan: Plan, start: Callable[[], Job] | None = None) -> bool:
        overrides = "\n\n".join(override for task in plan.tasks for override in task.overrides)
        if overrides and not await self._ask(Question(f"{plan.title} all the same?", overrides, "Override")):
            return False
        await in_thread(start or partial(self._session.jobs.start, plan))
        self._host.fleet.marks.clear()
        self._host.refresh_soon()
        return True

    async def _cancel(self, job: Job, progress: Progress | None) -> None:
        await in_thread(lambda: self._session.jobs.cancel(job, progress))
        self._host.refresh_soon()


# From the host's targets to those that a flow can use. No flow acts on the cursor's row by itself.


def usable_targets(host: ActionScreen, why_not: Callable[[Tpu], str]) -> Group:
    """The targets that pass a check. The others are named."""
    reasons = [(tpu, absent(tpu) or why_not(tpu)) for tpu in host.targets]
    if skipped := [f"Skipped {tpu.name}: {reason}." for tpu, reason in reasons if reason]:
        host.say("\n".join(skipped), "warning")
    return Group(tuple(tpu for tpu, reason in reasons if not reason))


async def one_target(host: ActionScreen, heading: str) -> Tpu | None:
    """For what only one TPU can do: among several marked, the user chooses."""
    targets = host.targets
    if len(targets) <= 1:
        return next(iter(targets), None)
    return await host.ask(Choice(heading, [([Span(t.name), Span(t.zone, "muted")], t) for t in targets]))


async def ask_to_force(host: ActionScreen, tpus: Sequence[Tpu]) -> bool | None:
    """Whether a reservation must be, and may be, overridden; None if the user will not."""

    def refusals() -> list[str]:
        found = []
        for tpu in tpus:
            try:
                host.state.session.guard(tpu.ref)
            except Reserved as error:
                found.append(error.message)
        return found

    if held := await in_thread(refusals):
        return await host.ask(Question("Go ahead all the same?", "\n\n".join(held), "Override"))
    return False


def names_of(tpus: Sequence[Tpu]) -> str:
    group = Group(tuple(tpus))
    return ", ".join(group.label(tpu) or tpu.name for tpu in tpus)


def raise_any(problems: Sequence[TpuTuiError]) -> None:
    """One error for what went wrong on any of the targets."""
    if problems:
        hints = dict.fromkeys(problem.hint for problem in problems if problem.hint)
        raise TpuTuiError("\n".join(problem.message for problem in problems), "\n".join(hints))


# The recipes that a dialog offers.


async def recipe_choices(
    host: ActionScreen, tpu: Tpu | None, *, last_first: bool = True
) -> dict[str, Recipe]:
    """With the likeliest first. If either the last deploy or this folder cannot be read, the other."""
    latest = None
    try:
        if tpu:
            latest = await in_thread(lambda: latest_recipe(host.state.session.settings, tpu.ref))
    except TpuTuiError as error:
        host.say(str(error), "warning")
    try:
        recipes = await in_thread(_recipes_here)
    except (OSError, TpuTuiError) as error:
        if latest is None:
            raise
        host.say(str(explained(error)), "warning")
        recipes = {}
    recipes = dict(sorted(recipes.items(), key=lambda named: named[0] != DEFAULT))
    if tpu is None or latest is None:
        return recipes
    name = next((name for name, recipe in recipes.items() if recipe == latest), None)
    if last_first:
        return {name or "as last deployed": latest} | recipes
    return recipes | {name or f"as last deployed to {tpu.name}": latest}


def _recipes_here() -> dict[str, Recipe]:
    return load_recipes(find_file()) or {"this folder": Recipe(source=Path.cwd())}
