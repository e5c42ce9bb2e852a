"""Changing and locking TPUs from the app."""

from collections.abc import Callable
from dataclasses import replace

from tpu_tui.cloud.changes import Edit, Editable, why_not_update
from tpu_tui.errors import Gone, Reserved
from tpu_tui.model import Tpu
from tpu_tui.ops import locks
from tpu_tui.ops.planning.delete import plan_delete
from tpu_tui.ops.planning.new_tpu import save_preset
from tpu_tui.ops.planning.planner import Options, Planner, summary_of
from tpu_tui.ops.planning.update import plan_update
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.ops.runs.opening import remaining
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.settings import load_settings
from tpu_tui.text import parse_duration, plural
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.action import ActionScreen
from tpu_tui.ui.flows.launches import LaunchFlows
from tpu_tui.ui.flows.plans import PlanFlows, names_of, one_target, raise_any, usable_targets
from tpu_tui.ui.screens.confirm import JobSheet
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.screens.sheets import Describe, QuotaSheet
from tpu_tui.ui.screens.update import UpdateForm
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT

# From a key to a plan to a job: what the app does to TPUs in the cloud.


# The plan names whatever these would override, and `_start` asks about that a second time.
_OPTIONS = Options(force=True, drop_unsupported=True, retry=60)


class TpuFlows(PlanFlows):
    async def describe(self) -> None:
        if tpu := self._host.viewed:
            await self._ask(Describe(self._session, tpu))

    async def quota(self) -> None:
        await self._ask(QuotaSheet(self._session))

    def copy_names(self) -> None:
        names = " ".join(tpu.name for tpu in self._host.targets)
        self._host.copy(names)
        self._host.say(f"Copied {names}")

    async def create(self) -> None:
        form = await self._create_forms()
        if (plan := await self._ask(form(None))) and await self._start(plan):
            self._host.fleet.select(plan.tasks[0].ref)
            self._host.update()

    async def recreate(self) -> None:
        targets = self._host.targets
        await self._confirm("Recreate", lambda planner: planner.recreate(targets), danger=True)

    async def reimage(self) -> None:
        targets = self._host.targets
        first = targets[0]
        versions = await in_thread(lambda: self._session.source(first.kind).runtime_versions(first.zone))
        options = [
            ([Span(v), Span("now" if v == first.runtime_version else "", "muted")], v) for v in versions
        ]
        now = versions.index(first.runtime_version) if first.runtime_version in versions else 0
        if version := await self._ask(Choice(f"Runtime for {names_of(targets)}", options, now)):
            chosen = replace(_OPTIONS, version=version)
            await self._confirm(
                "Reimage", lambda planner: planner.recreate(targets, "reimage"), chosen, danger=True
            )

    async def delete(self) -> None:
        targets = [_as_awaited(tpu) for tpu in self._host.targets]
        await self._confirm("Delete", lambda planner: plan_delete(planner, targets), danger=True)

    async def power(self) -> None:
        targets = self._host.targets
        on = all(tpu.state == "STOPPED" for tpu in targets if not tpu.why_not_power)
        await self._confirm(
            "Start" if on else "Stop", lambda planner: planner.power(targets, on=on), danger=not on
        )

    async def sweep(self) -> None:
        snapshot = self._host.state.snapshot
        await self._confirm("Sweep", lambda planner: planner.sweep(snapshot), danger=True)

    async def restore(self) -> None:
        for problem in await in_thread(self._session.saved.unreadable):
            self._host.say(str(problem), "warning")
        saved = await in_thread(lambda: self._session.saved.restorable(self._host.state.snapshot))
        if not saved:
            self._host.say("There is no deleted TPU to restore.", "warning")
            return
        options = [
            ([Span(s.spec.name), Span(f"{s.spec.zone} · {summary_of(s.spec)}", "muted")], s) for s in saved
        ]
        if chosen := await self._ask(Choice("Restore", options)):
            await self._confirm("Restore", lambda planner: planner.restore([chosen]))

    async def babysit(self) -> None:
        await LaunchFlows(self._host).babysit()

    async def save_preset(self) -> None:
        session = self._session
        if (tpu := await one_target(self._host, "Save which as a preset?")) is None:
            return
        if name := await self._ask(
            Prompt(f"Save {tpu.name} as a preset", {"Name": entry(tpu.name)}, str.strip)
        ):
            self._host.say(await in_thread(lambda: save_preset(session, name, tpu)))
            session.settings = replace(session.settings, presets=load_settings().presets)

    async def follow(self) -> None:
        def latest() -> Job | None:
            return next((each for each in self._host.state.jobs if job and each.id == job.id), None)

        if job := self._host.jobs.current:
            await self._ask(JobSheet(job, latest))

    async def resume(self) -> None:
        job, jobs = self._host.jobs.current, self._session.jobs
        if (
            job is not None
            and await self._ask(self._dialog("Resume", lambda: remaining(self._session, job))) is not None
        ):
            await in_thread(lambda: jobs.resume(job))
            self._host.refresh_soon()

    async def cancel_job(self) -> None:
        if (job := self._host.jobs.current) and await self._confirm_cancel([job.plan.title]):
            await self._cancel(job, None)

    async def cancel_for_row(self) -> None:
        state = self._host.state
        changes = state.changes_of(self._host.targets)
        unfinished = [change for change in changes if change.progress.status in UNFINISHED]
        if not unfinished:
            state.dismissed.update(job.id for job, progress in changes if progress.status == "failed")
            self._host.refresh_soon()
            return
        titles = [f"{job.plan.action.capitalize()} {progress.task.ref.name}" for job, progress in unfinished]
        if await self._confirm_cancel(titles):
            for job, progress in unfinished:
                await self._cancel(job, progress)

    async def _confirm_cancel(self, titles: list[str]) -> bool | None:
        stops = "\n".join(f"{title} stops where it is." for title in titles)
        text = f"{stops}\n\nWhat was already sent stands, except that a race withdraws its requests."
        heading = "Cancel this job" if len(titles) == 1 else "Cancel these jobs"
        return await self._ask(Question(heading, text, "Stop it", no="Go back"))

    async def _confirm(
        self,
        verb: str,
        build: Callable[[Planner], Plan],
        options: Options = _OPTIONS,
        *,
        danger: bool = False,
    ) -> None:
        dialog = self._dialog(verb, lambda: build(Planner(self._session, options)), danger=danger)
        if plan := await self._ask(dialog):
            await self._start(plan)


def _as_awaited(tpu: Tpu) -> Tpu:
    """A row that stands in for a request means all of it, whichever slice it is named after."""
    if tpu.state == ABSENT and tpu.queued_resource:
        return replace(tpu, name=tpu.queued_resource, queued_resource="")
    return tpu


# From a key to the form for an edit, and on to its job.


class UpdateFlow(TpuFlows):
    async def update(self) -> None:
        tpus = usable_targets(self._host, why_not_update).members

        def make_plan(edit: Edit) -> Plan:
            # The plan names whatever this would override, and starting it asks about that a second time.
            return plan_update(Planner(self._session, Options(force=True)), tpus, edit)

        if not tpus:
            return
        each = await in_thread(lambda: [set(self._session.source(tpu.kind).editable_parts) for tpu in tpus])
        parts = set.intersection(*each)
        form = UpdateForm(f"Update {names_of(tpus)}", tpus, self._read, make_plan, self._standing, parts)
        if plan := await self._ask(form):
            await self._start(plan)

    def _read(self, tpu: Tpu) -> Editable:
        if (found := self._session.read(tpu.kind, tpu.ref)) is None:
            raise Gone(tpu.ref)
        return next(iter(self._session.source(tpu.kind).editable(found)), Editable({}, {}))


# What the app does to reservations.


class LockFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host

    async def toggle(self) -> None:
        host = self._host
        holders = {tpu: host.state.holder(tpu) for tpu in host.targets}
        free = [tpu for tpu, held in holders.items() if not (held and held.alive)]
        if not free:
            await self._release([held for held in holders.values() if held])
            return
        fields = {"For": entry("4h", "until you unlock it"), "Note": entry("", "what it is for")}
        if not (terms := await host.ask(Prompt(f"Lock {names_of(free)}", fields, _lock_terms))):
            return
        duration, note = terms
        outcome = await in_thread(lambda: locks.lock(host.state.session, free, duration=duration, note=note))
        host.read_local_soon()
        raise_any(outcome.refusals)

    async def extend(self) -> None:
        if held := self._host.reservations.current:
            prompt = Prompt(f"Extend the lock on {held.name}", {"By": entry("1h")}, parse_duration)
            if (seconds := await self._host.ask(prompt)) is not None:
                await in_thread(lambda: locks.extend(self._host.state.session, held, seconds))
                self._host.read_local_soon()

    async def release(self) -> None:
        if held := self._host.reservations.current:
            await self._release([held])

    async def clean_up(self) -> None:
        freed, problems = await in_thread(lambda: locks.clean_up(self._host.state.session))
        self._host.say(f"Freed {plural(len(freed), 'reservation')}.")
        self._host.read_local_soon()
        raise_any(problems)

    async def _release(self, chosen: list[Reservation]) -> None:
        """Ours go at once. A running process's, or someone else's, only after a question."""
        session = self._host.state.session
        idle = [held for held in chosen if not (held.alive and held.pid)]
        released, refusals = await in_thread(lambda: locks.unlock(session, idle))
        problems = [each for each in refusals if not isinstance(each, Reserved)]
        gone = {held.id for held in released}
        if not problems and (left := [held for held in chosen if held.id not in gone]):
            text = "\n".join(f"{held.name} is held by {held.summary}." for held in left)
            heading = f"Release {', '.join(held.name for held in left)}?"
            if await self._host.ask(Question(heading, text, "Release")):
                forced, problems = await in_thread(lambda: locks.unlock(session, left, force=True))
                released += forced
        if released:
            self._host.say(f"Released {', '.join(held.name for held in released)}.")
        self._host.read_local_soon()
        raise_any(problems)


def _lock_terms(duration: str, note: str) -> tuple[float | None, str]:
    return (parse_duration(duration) if duration.strip() else None), note
