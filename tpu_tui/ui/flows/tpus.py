"""From a key to a plan to a job: what the app does to TPUs in the cloud."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from tpu_tui.errors import Refused
from tpu_tui.ops.planning.create_options import CreateOptions
from tpu_tui.ops.planning.new_tpu import save_preset, unused_name, with_default_zone
from tpu_tui.ops.planning.planner import Options, Planner, summary_of
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.session import Session
from tpu_tui.remote.deploys.store import last_deploy
from tpu_tui.settings import load_settings
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.create import CreateForm
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.screens.sheets import Describe, JobSheet
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import ABSENT

if TYPE_CHECKING:
    from tpu_tui.ui.main import MainScreen

# The plan names whatever these would override, and `_start` asks about that a second time.
_OPTIONS = Options(force=True, drop_unsupported=True, retry=60)


class TpuFlows:
    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._ask = screen.ask

    @property
    def _session(self) -> Session:
        return self._screen.board.session

    async def describe(self) -> None:
        if tpu := self._screen.fleet.current:
            await self._ask(Describe(self._session, tpu))

    def copy_names(self) -> None:
        names = " ".join(tpu.name for tpu in self._screen.fleet.targets)
        self._screen.app.copy_to_clipboard(names)
        self._screen.say(f"Copied {names}")

    async def create(self) -> None:
        session, fleet = self._session, self._screen.fleet
        try:
            name = unused_name(session, fleet.all)
        except Refused as error:
            name = ""
            self._screen.say(str(error), "warning")
        zone = with_default_zone(session, CreateOptions()).zone or (
            fleet.current.zone if fleet.current else ""
        )
        planner = await in_thread(lambda: Planner(session))
        if (plan := await self._ask(CreateForm(planner, name, zone))) and await self._start(plan):
            fleet.select(plan.tasks[0].ref)
            self._screen.update()

    async def recreate(self) -> None:
        targets = self._screen.fleet.targets
        await self._confirm("Recreate", lambda planner: planner.recreate(targets), danger=True)

    async def reimage(self) -> None:
        targets = self._screen.fleet.targets
        first = targets[0]
        versions = await in_thread(lambda: self._session.cloud.runtime_versions(first.zone))
        options = [
            ([Span(v), Span("now" if v == first.runtime_version else "", "muted")], v) for v in versions
        ]
        now = versions.index(first.runtime_version) if first.runtime_version in versions else 0
        if version := await self._ask(
            Choice(f"Runtime for {', '.join(t.name for t in targets)}", options, now)
        ):
            chosen = replace(_OPTIONS, version=version)
            await self._confirm(
                "Reimage", lambda planner: planner.recreate(targets, "reimage"), chosen, danger=True
            )

    async def delete(self) -> None:
        targets = self._screen.fleet.targets
        await self._confirm("Delete", lambda planner: planner.delete(targets), danger=True)

    async def power(self) -> None:
        targets = self._screen.fleet.targets
        on = all(tpu.state == "STOPPED" for tpu in targets if not tpu.why_not_power)
        await self._confirm(
            "Start" if on else "Stop", lambda planner: planner.power(targets, on=on), danger=not on
        )

    async def sweep(self) -> None:
        dead = [queued for queued in self._screen.board.snapshot.queued if queued.dead]
        await self._confirm("Sweep", lambda planner: planner.delete(dead, "sweep"), danger=True)

    async def restore(self) -> None:
        snapshot = self._screen.board.snapshot
        present = {(tpu.kind, tpu.ref) for tpu in snapshot.nodes + snapshot.queued}
        saved = [
            s for s in await in_thread(self._session.saved.all) if (s.spec.kind, s.spec.ref) not in present
        ]
        if not saved:
            self._screen.say("There is no deleted TPU to restore.", "warning")
            return
        options = [
            ([Span(s.spec.name), Span(f"{s.spec.zone} · {summary_of(s.spec)}", "muted")], s) for s in saved
        ]
        if chosen := await self._ask(Choice("Restore", options)):
            await self._confirm("Restore", lambda planner: planner.restore([chosen]))

    async def babysit(self) -> None:
        targets, watching = self._screen.fleet.targets, self._screen.board.watching
        fresh = [tpu for tpu in targets if tpu.ref not in watching and tpu.state != ABSENT]
        if not fresh:
            errands = [watching[tpu.ref] for tpu in targets if tpu.ref in watching]
            names = ", ".join(progress.task.ref.name for _, progress in errands)
            if await self._ask(Question("Stop babysitting", f"Leave {names} unwatched?", "Stop")):
                for job, progress in errands:
                    await self._cancel(job, progress)
            return
        options = Options()
        if await in_thread(lambda: all(last_deploy(self._session.settings, tpu.ref) for tpu in fresh)):
            choices = [
                ([Span("Deploy the last code, and restart its run")], Options(deploy="")),
                ([Span("Only bring the TPU back")], options),
            ]
            if (chosen := await self._ask(Choice("After each recovery", choices))) is None:
                return
            options = chosen
        await self._confirm("Babysit", lambda planner: planner.babysit(fresh), options)

    async def save_preset(self) -> None:
        tpu, session = self._screen.fleet.current, self._session
        if tpu and (
            name := await self._ask(Prompt("Save as a preset", {"Name": entry(tpu.name)}, str.strip))
        ):
            self._screen.say(await in_thread(lambda: save_preset(session, name, tpu)))
            session.settings = replace(session.settings, presets=load_settings().presets)

    async def follow(self) -> None:
        if job := self._screen.jobs.current:
            await self._ask(JobSheet(job))

    async def resume(self) -> None:
        job = self._screen.jobs.current
        if job is not None and await self._ask(Confirm("Resume", job.remaining)) is not None:
            await in_thread(lambda: self._session.jobs.resume(job))
            self._screen.refresh_soon()

    async def cancel_job(self) -> None:
        if job := self._screen.jobs.current:
            await self._confirm_cancel(job, None, job.plan.title)

    async def cancel_for_row(self) -> None:
        board, tpu = self._screen.board, self._screen.fleet.current
        if not (errand := tpu and board.changing.get(tpu.ref)):
            return
        job, progress = errand
        if progress.status == "failed":
            board.dismissed.add(job.id)
            self._screen.refresh_soon()
        else:
            await self._confirm_cancel(
                job, progress, f"{job.plan.action.capitalize()} {progress.task.ref.name}"
            )

    async def _confirm_cancel(self, job: Job, progress: Progress | None, title: str) -> None:
        text = f"{title} stops where it is. Cancelling never deletes, and what was already sent stands."
        if await self._ask(Question("Cancel this job", text, "Stop it")):
            await self._cancel(job, progress)

    async def _cancel(self, job: Job, progress: Progress | None) -> None:
        await in_thread(lambda: self._session.jobs.cancel(job, progress))
        self._screen.refresh_soon()

    async def _confirm(
        self,
        verb: str,
        build: Callable[[Planner], Plan],
        options: Options = _OPTIONS,
        *,
        danger: bool = False,
    ) -> None:
        if plan := await self._ask(
            Confirm(verb, lambda: build(Planner(self._session, options)), danger=danger)
        ):
            await self._start(plan)

    async def _start(self, plan: Plan) -> bool:
        overrides = "\n\n".join(override for task in plan.tasks for override in task.overrides)
        if overrides and not await self._ask(Question(f"{plan.title} all the same?", overrides, "Override")):
            return False
        await in_thread(lambda: self._session.jobs.start(plan))
        self._screen.fleet.marks.clear()
        self._screen.refresh_soon()
        return True
