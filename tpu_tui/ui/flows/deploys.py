"""Deploying from the app: choosing a recipe, and showing each TPU's progress."""

import asyncio
from collections.abc import Sequence
from functools import partial

from tpu_tui.model import Tpu
from tpu_tui.ops.workers.groups import starting_together
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.remote.status import RunStatus
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.flows.action import no_workers, not_deployable
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.launches import LaunchFlows
from tpu_tui.ui.flows.recipes import recipe_choices
from tpu_tui.ui.flows.targets import ask_to_force, names_of, usable_targets
from tpu_tui.ui.screens.deploy import DeployDialog
from tpu_tui.ui.screens.dialogs import Question


class DeployFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host
        self._worker_feeds = host.worker_feeds

    async def deploy(self) -> None:
        if targets := usable_targets(self._host, not_deployable).members:
            await self._ask_and_deploy(targets)

    async def deploy_again(self) -> None:
        targets = usable_targets(self._host, not_deployable).members
        known = await in_thread(lambda: {tpu: last for tpu in targets if (last := self._latest(tpu))})
        groups = starting_together(targets)
        # Slices get one recipe, so where theirs differ the user chooses.
        if len(known) < len(targets) or any(len({known[t] for t in g.members}) > 1 for g in groups):
            await self._ask_and_deploy(targets)
        elif unwatched := await self._deploy(known):
            self._host.say(f"Nothing watches {names_of(unwatched)} now. Press b to watch again.", "warning")

    async def _ask_and_deploy(self, targets: tuple[Tpu, ...]) -> None:
        host = self._host
        recipes = await recipe_choices(host, targets[0])
        recipe = await host.ask(DeployDialog(host.state.session.settings, targets, recipes, self._read_run))
        if recipe and (unwatched := await self._deploy(dict.fromkeys(targets, recipe))):
            await LaunchFlows(host).offer_to_watch(unwatched)

    def _latest(self, tpu: Tpu) -> Recipe | None:
        return latest_recipe(self._host.state.session.settings, tpu.ref)

    async def _read_run(self, tpu: Tpu) -> RunStatus:
        return RunStatus(()) if no_workers(tpu) else await (await self._worker_feeds.workbench()).status(tpu)

    async def _deploy(self, recipes: dict[Tpu, Recipe]) -> list[Tpu]:
        """Returns the TPUs that have a new run, and no longer have their babysitter."""
        host = self._host
        if (force := await ask_to_force(host, list(recipes))) is None:
            return []
        host.fleet.bring_into_view(list(recipes))
        host.show_pane("logs")
        groups = [group.members for group in starting_together(recipes)]
        outcomes = await asyncio.gather(*(self._deploy_to(tpus, recipes[tpus[0]], force) for tpus in groups))
        started = [tpu for tpus in outcomes for tpu in tpus]
        return await in_thread(
            lambda: [
                tpu for tpu in started if host.state.session.jobs.was_watched(host.state.session.key_of(tpu))
            ]
        )

    async def _deploy_to(self, tpus: Sequence[Tpu], recipe: Recipe, force: bool) -> list[Tpu]:
        """All of them start, or none does. Returns those that did."""
        host, feeds = self._host, [self._worker_feeds.of(tpu) for tpu in tpus]
        if any(feed.deploying for feed in feeds):
            host.say(f"A deploy to {names_of(tpus)} is already under way.", "warning")
            return []
        for feed in feeds:
            feed.deploy, feed.deploying = None, True
        host.update()
        try:
            results = await self._send(tpus, recipe, force)
            in_use = next((result.in_use for result in results if result.in_use), "")
            question = Question(f"Deploy to {names_of(tpus)} all the same?", in_use, "Override")
            if in_use and await host.ask(question) is True:
                results = await self._send(tpus, recipe, force=True)
        except Exception as failure:
            error = explained(failure)
            for feed in feeds:
                feed.log.note(str(error))
            host.say(f"Deploy to {names_of(tpus)}: {error.message}", "error")
            return []
        finally:
            for feed in feeds:
                feed.deploying = False
            host.update_soon()
        started = []
        for tpu, feed, result in zip(tpus, feeds, results, strict=True):
            feed.deploy, ready = result, result.tpu or tpu
            if result.error:
                feed.log.note(str(result.error))
                host.say(f"Deploy to {tpu.name}: {result.error.message}", "error")
            else:
                self._worker_feeds.follow(ready)
            if ready is not tpu:  # it came up meanwhile, which its row does not know yet
                host.refresh_soon()
            if result.started:
                started.append(ready)
            self._worker_feeds.sample_soon(ready)
        return started

    async def _send(self, tpus: Sequence[Tpu], recipe: Recipe, force: bool) -> list[DeployResult]:
        workbench = await self._worker_feeds.workbench()
        from tpu_tui.ops.workers.deployer import Part  # the workbench has loaded it

        parts = [Part(tpu, self._worker_feeds.of(tpu).log, partial(self._progressed, tpu)) for tpu in tpus]
        deploy = asyncio.create_task(workbench.deploy_together(parts, recipe, force=force, retry_failed=True))
        try:
            return await asyncio.shield(deploy)
        except asyncio.CancelledError:  # only the screen's end cancels it, so it must hear of that first
            workbench.finish_deploys_detached()
            deploy.cancel()
            raise

    def _progressed(self, tpu: Tpu, result: DeployResult) -> None:
        self._worker_feeds.of(tpu).deploy = result
        self._host.update_soon()
