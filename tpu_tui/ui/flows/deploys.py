"""Deploying from the app: choosing a recipe, and showing each TPU's progress."""

import asyncio
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe, find_file, load_recipes
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.flows.action import not_deployable
from tpu_tui.ui.flows.host import Host
from tpu_tui.ui.flows.targets import ask_to_force, usable_targets
from tpu_tui.ui.screens.deploy import DeployDialog

_LAST = "as last deployed"


class DeployFlows:
    def __init__(self, screen: Host) -> None:
        self._host = screen
        self._worker_feeds = screen.worker_feeds

    async def deploy(self) -> None:
        if targets := usable_targets(self._host, not_deployable).members:
            await self._ask_and_deploy(targets)

    async def deploy_again(self) -> None:
        targets = usable_targets(self._host, not_deployable).members
        known = await in_thread(lambda: {tpu: last for tpu in targets if (last := self._latest(tpu))})
        if len(known) == len(targets):
            await self._deploy(known)
        else:
            await self._ask_and_deploy(targets)

    async def _ask_and_deploy(self, targets: tuple[Tpu, ...]) -> None:
        recipes = await self._choices(targets[0])
        if recipe := await self._host.ask(DeployDialog(self._host.state.session.settings, targets, recipes)):
            await self._deploy(dict.fromkeys(targets, recipe))

    def _latest(self, tpu: Tpu) -> Recipe | None:
        return latest_recipe(self._host.state.session.settings, tpu.ref)

    async def _choices(self, tpu: Tpu) -> dict[str, Recipe]:
        """With the likeliest first. If either the last deploy or this folder cannot be read, the other."""
        latest = None
        try:
            latest = await in_thread(lambda: self._latest(tpu))
        except TpuTuiError as error:
            self._host.say(str(error), "warning")
        try:
            recipes = await in_thread(_recipes_here)
        except (OSError, TpuTuiError) as error:
            if latest is None:
                raise
            self._host.say(str(explained(error)), "warning")
            recipes = {}
        if latest is None:
            return dict(sorted(recipes.items(), key=lambda named: named[0] != "default"))
        name = next((name for name, recipe in recipes.items() if recipe == latest), _LAST)
        return {name: latest} | recipes

    async def _deploy(self, recipes: dict[Tpu, Recipe]) -> None:
        if (force := await ask_to_force(self._host, list(recipes))) is None:
            return
        self._host.fleet.bring_into_view(list(recipes))
        self._host.show_pane("logs")
        await asyncio.gather(*(self._deploy_to(tpu, recipe, force) for tpu, recipe in recipes.items()))

    async def _deploy_to(self, tpu: Tpu, recipe: Recipe, force: bool) -> None:
        host, feed = self._host, self._worker_feeds.of(tpu)
        if feed.deploying:
            host.say(f"A deploy to {tpu.name} is already under way.", "warning")
            return

        def progressed(result: DeployResult) -> None:
            feed.deploy = result
            host.update_soon()

        feed.deploy, feed.deploying = None, True
        host.update()
        try:
            workbench = await self._worker_feeds.workbench()
            from tpu_tui.ops.workers.deployer import failed_deploy  # the workbench has loaded it

            retry = await in_thread(lambda: failed_deploy(host.state.session.settings, tpu.ref))
            feed.deploy = await workbench.deploy(
                tpu, recipe, force=force, log=feed.log, on_progress=progressed, retry=retry
            )
            error, ready = feed.deploy.error, feed.deploy.tpu or tpu
        except Exception as failure:
            error, ready = explained(failure), tpu
        finally:
            feed.deploying = False
        if error:
            feed.log.note(str(error))
            host.say(f"Deploy to {tpu.name}: {error.message}", "error")
        else:
            self._worker_feeds.follow(ready)
        if ready is not tpu:  # it came up meanwhile, which its row does not know yet
            host.refresh_soon()
        await self._worker_feeds.read_run(ready)


def _recipes_here() -> dict[str, Recipe]:
    return load_recipes(find_file()) or {"this folder": Recipe(source=Path.cwd())}
