"""Everything around a deploy: checking, waiting, taking turns and remembering."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.remote.deploys.phases import Deploy
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Listing
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree import Tree, is_present, select
from tpu_tui.remote.deploys.tree_notes import notes
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import Settings
from tpu_tui.storage import lock_file, lock_waits

OnProgress = Callable[[DeployResult], None]


def failed_deploy(settings: Settings, ref: Ref) -> DeployResult:
    """The `retry` that makes a deploy go on from this TPU's last one, if that failed. It blocks.

    Whoever made that deploy, it counts only for the same code, recipe and node.
    """
    return DeployResult(attempt=DeployStore(settings, ref).last_failure())


class Deployer:
    def __init__(
        self, settings: Settings, pods: Connections, log: LogBuffer | None, on_progress: OnProgress | None
    ) -> None:
        self._settings, self._pods = settings, pods
        self._log = log or LogBuffer(1, keep_file=False)
        self._on_progress = on_progress or (lambda result: None)

    async def from_folder(self, tpu: Tpu, recipe: Recipe, retry: FailedDeploy | None) -> DeployResult:
        tree = await asyncio.to_thread(select, recipe, self._settings)
        ready = await self._pods.when_ready(tpu, self._waiting)
        if ready is not tpu:  # the folder may have changed meanwhile
            tree = await asyncio.to_thread(select, recipe, self._settings)
        async with self._turn(ready) as store:
            self._log.begin(f"Deploying {recipe.name} to {ready.name}")
            for note in notes(tree):
                self._log.note(note)
            try:
                return await self._capture_and_send(ready, store, recipe, tree, retry)
            except (TpuTuiError, asyncio.CancelledError):
                with suppress(OSError):
                    store.remember_unfinished(recipe)
                raise

    async def _capture_and_send(
        self, tpu: Tpu, store: DeployStore, recipe: Recipe, tree: Tree, retry: FailedDeploy | None
    ) -> DeployResult:
        pod = await self._pods.of(tpu)
        previous = await self._previous(store, recipe)
        async with aclosing(Sync(pod, store, recipe, previous, partial(is_present, recipe))) as sync:
            snapshot = await asyncio.to_thread(store.capture, recipe, tree)
            deploy = Deploy(pod, store, snapshot, previous, self._log, self._on_progress, sync)
            result = await self._run(deploy, store, retry)
        if result.ok:
            await asyncio.to_thread(store.remember, snapshot)
        elif result.attempt:
            await asyncio.to_thread(store.remember_failure, result.attempt)
            await asyncio.to_thread(store.remember_unfinished, recipe)
        return result

    async def from_snapshot(self, tpu: Tpu, recipe_name: str | None) -> DeployResult:
        tpu = await self._pods.when_ready(tpu, self._waiting)
        async with self._turn(tpu) as store:
            if (snapshot := await asyncio.to_thread(store.last, recipe_name)) is None:
                what = f"The recipe {recipe_name} has not" if recipe_name else "Nothing has"
                raise TpuTuiError(f"{what} been deployed to {tpu.name}.", f"Run: tpu-tui deploy {tpu.name}")
            self._log.begin(f"Deploying {snapshot.recipe.name} to {tpu.name} again")
            pod = await self._pods.of(tpu)
            deploy = Deploy(pod, store, snapshot, snapshot.files, self._log, self._on_progress)
            return await self._run(deploy, store, None)

    async def _previous(self, store: DeployStore, recipe: Recipe) -> Listing:
        history = await asyncio.to_thread(store.history)
        for problem in history.problems:
            self._log.note(f"{problem.message} The next deploy of that recipe replaces it.")
        return history.files_of(recipe.name)

    async def _run(self, deploy: Deploy, store: DeployStore, retry: FailedDeploy | None) -> DeployResult:
        latest = await asyncio.to_thread(store.take_failure)
        result = await deploy.run(retry if retry == latest else None)
        self._on_progress(result)
        return result

    def _waiting(self, reason: str) -> None:
        self._on_progress(DeployResult(waiting=reason))

    @asynccontextmanager
    async def _turn(self, tpu: Tpu) -> AsyncIterator[DeployStore]:
        """Two deploys at once, say yours and babysit's, would leave the workers with a mix of both."""
        store = DeployStore(self._settings, tpu.ref)
        refusal = TpuTuiError(f"Another deploy to {tpu.name} is still going.", "End it, and try again.")
        try:
            with lock_file(store.lock_file) as lock:
                for pause in lock_waits(lock, self._settings.wait_timeout, refusal):
                    self._waiting(f"waiting for another deploy to {tpu.name}")
                    await asyncio.sleep(pause)
                yield store
        except OSError as error:
            raise TpuTuiError(
                f"Cannot keep a copy of the code in {store.folder}: {error.strerror}.",
                "Make room on that disk, and check that you may write there.",
            ) from error
