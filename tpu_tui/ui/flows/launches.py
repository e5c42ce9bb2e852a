"""Seeing runs through from the app: launching, babysitting, and ending either."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.watch import plan_babysit
from tpu_tui.ops.records.plan import Plan, RunPolicy, Watch
from tpu_tui.remote.deploys.store import last_deploy
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.action import absent
from tpu_tui.ui.flows.plans import PlanFlows, names_of, recipe_choices
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.dialogs import Choice, Dialog, Question
from tpu_tui.ui.screens.launch import BabysitForm, LaunchForm
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import JobTask

_AFTER_RECOVERY = {
    "deploy": "Deploy the last code, and restart its run",
    "only": "Only bring the TPU back",
    "more": "Deploy, and also set restarts, results and the end…",
}


class LaunchFlows(PlanFlows):
    async def launch(self) -> None:
        host, session = self._host, self._session
        usable = [tpu for tpu in host.targets if not (absent(tpu) or tpu.managed_by or tpu.legacy)]
        recipes = await recipe_choices(host, usable[0] if usable else None, last_first=False)
        create_form = await self._create_forms()
        asked: dict[int, Launch] = {}  # by the id of its plan

        def planned(planner: Planner, launch: Launch) -> Plan:
            plan = plan_launch(planner, launch)
            asked[id(plan)] = launch
            return plan

        def review(tpu: Tpu | None, launch: Launch) -> Dialog[Plan]:
            def on_new(planner: Planner, name: str, options: CreateOptions) -> Plan:
                return planned(planner, replace(launch, name=name, tpu=options))

            if tpu is None:
                return create_form(on_new)
            existing = replace(launch, name=f"{tpu.zone}/{tpu.queued_resource or tpu.name}")
            # The plan names whatever this would override, and starting it asks about that a second time.
            return self._dialog("Launch", lambda: planned(Planner(session, Options(force=True)), existing))

        plan = await self._ask(LaunchForm(usable, recipes, review))
        if plan and await self._start(plan, partial(start_launch, session, plan, asked[id(plan)])):
            host.fleet.select(plan.tasks[0].ref)
            host.update()

    async def babysit(self) -> None:
        targets, state = self._host.targets, self._host.state
        fresh = [tpu for tpu in targets if not state.watch_of(tpu) and not absent(tpu)]
        if not fresh:
            await self._stop_watching(state.watches_of(targets))
            return
        choice: str | None = "only"
        if await in_thread(lambda: all(last_deploy(self._session.settings, tpu.ref) for tpu in fresh)):
            choices = [([Span(words)], key) for key, words in _AFTER_RECOVERY.items()]
            if (choice := await self._ask(Choice("After each recovery", choices))) is None:
                return
        options = Options(force=True, deploy=None if choice == "only" else "")
        if choice == "more":
            dialog = self._policy_form(fresh, options)
        else:
            dialog = self._watch_dialog(fresh, options, RunPolicy())
        if plan := await self._ask(dialog):
            await self._start(plan)

    async def offer_to_watch(self, tpus: Sequence[Tpu]) -> None:
        """After a deploy. The plan is that of the last babysitter, and is shown before it starts."""
        text = f"The watch of {names_of(tpus)} ended with its last run, so nothing watches this new one."
        if not await self._ask(Question("Watch it again?", text, "Watch", danger=False, no="Not now")):
            return
        options = Options(force=True, deploy="")
        if plan := await self._ask(self._watch_dialog(tpus, options, self._last_policy(tpus))):
            await self._start(plan)

    def _last_policy(self, tpus: Sequence[Tpu]) -> RunPolicy:
        """Only one that all of them had."""
        latest: dict[Ref, RunPolicy] = {}
        for job in sorted(self._host.state.jobs, key=lambda job: job.created):
            for task in job.plan.tasks:
                if isinstance(watch := task.steps[-1], Watch):
                    own_folder = watch.policy.to.endswith(f"{task.ref.name}-{watch.run}")  # of that run alone
                    latest |= dict.fromkeys(
                        task.claims, replace(watch.policy, to="") if own_folder else watch.policy
                    )
        policies = {latest.get(tpu.ref, RunPolicy()) for tpu in tpus}
        return policies.pop() if len(policies) == 1 else RunPolicy()

    def _watch_dialog(self, tpus: Sequence[Tpu], options: Options, policy: RunPolicy) -> Confirm:
        return Confirm(
            "Babysit",
            lambda: plan_babysit(Planner(self._session, options), tpus, None, policy),
            standing=self._standing,
            more=lambda: self._policy_form(tpus, options),
        )

    def _policy_form(self, tpus: Sequence[Tpu], options: Options) -> Dialog[Plan]:
        def review(policy: RunPolicy) -> Confirm:
            return self._dialog(
                "Babysit", lambda: plan_babysit(Planner(self._session, options), tpus, None, policy)
            )

        return BabysitForm(f"Babysit {names_of(tpus)}", review)

    async def _stop_watching(self, watches: Sequence[JobTask]) -> None:
        text = f"Leave {', '.join(progress.task.ref.name for _, progress in watches)} unwatched?"
        if any(job.plan.action == "launch" for job, _ in watches):
            text += "\n\nThe launch ends here. The TPU and its run stay as they are, and nothing is fetched."
        if await self._ask(Question("Stop babysitting", text, "Stop", no="Go back")):
            for job, progress in watches:
                await self._cancel(job, progress)
