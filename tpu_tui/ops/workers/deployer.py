"""Everything around a deploy: checking, waiting, taking turns and remembering."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.records import history
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.ops.workers.frozen import explaining_disk_trouble, turn_waits
from tpu_tui.ops.workers.standby import Handover, Standby
from tpu_tui.remote.deploys.phases import Deploy
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Listing, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree import Tree, is_present, select
from tpu_tui.remote.deploys.tree_notes import notes
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.ssh.pod import Pod
from tpu_tui.settings import Settings
from tpu_tui.storage import lock_file

OnProgress = Callable[[DeployResult], None]


def failed_deploy(settings: Settings, ref: Ref) -> DeployResult:
    """The `retry` that makes a deploy go on from this TPU's last one, if that failed. It blocks.

    Whoever made that deploy, it counts only for the same code, recipe and node.
    """
    return DeployResult(attempt=DeployStore(settings, ref).last_failure())


@dataclass(frozen=True)
class Part:
    """One TPU's part in a deploy, and where news of it goes."""

    tpu: Tpu
    log: LogBuffer | None = None
    on_progress: OnProgress | None = None
    retry: FailedDeploy | None = None


class Deployer:
    """A deploy to one TPU."""

    def __init__(
        self,
        settings: Settings,
        pods: Connections,
        log: LogBuffer | None,
        on_progress: OnProgress | None,
        standby: Standby | None = None,
    ) -> None:
        self._joint = partial(JointDeploy, settings, pods)
        self._log, self._on_progress, self._standby = log, on_progress, standby or Standby()

    async def from_folder(self, tpu: Tpu, recipe: Recipe, retry: FailedDeploy | None) -> DeployResult:
        part = Part(tpu, self._log, self._on_progress, retry)
        [result] = await self._joint([part]).from_folder(recipe, self._standby)
        return result

    async def from_snapshot(self, tpu: Tpu, recipe_name: str | None) -> DeployResult:
        [result] = await self._joint([Part(tpu, self._log, self._on_progress)]).from_snapshots(recipe_name)
        return result


class JointDeploy:
    """One deploy to TPUs that all start, or none does. Results are in the order of the parts."""

    def __init__(self, settings: Settings, pods: Connections, parts: Sequence[Part]) -> None:
        self._settings, self._pods = settings, pods
        self._members = [_Member(settings, part) for part in parts]

    async def from_folder(self, recipe: Recipe, standby: Standby) -> list[DeployResult]:
        tree = await asyncio.to_thread(select, recipe, self._settings)
        if await self._wait_until_ready():  # the folder may have changed meanwhile
            tree = await asyncio.to_thread(select, recipe, self._settings)
        async with self._turns() as locks:
            for member in self._members:
                member.log.begin(f"Deploying {recipe.name} to {member.tpu.name}")
            for note in notes(tree):
                self._members[0].log.note(note)
            try:
                return await self._capture_and_send(recipe, tree, standby, locks)
            except (TpuTuiError, asyncio.CancelledError):
                for member in self._members:
                    with suppress(OSError):
                        member.store.remember_unfinished(recipe, tree.variables)
                raise

    async def from_snapshots(
        self, recipe_name: str | None, *, start_only: bool = False
    ) -> list[DeployResult]:
        """Each gets its own last deploy again."""
        await self._wait_until_ready()
        async with self._turns(), AsyncExitStack() as stack:
            snapshots = [await member.last(recipe_name) for member in self._members]
            deploys = []
            for member, snapshot in zip(self._members, snapshots, strict=True):
                pod, name = await self._pods.of(member.tpu), snapshot.recipe.name
                if start_only:
                    member.log.begin(f"Starting {name} on {member.tpu.name} again")
                    sync = None
                else:
                    member.log.begin(f"Deploying the saved copy of {name} to {member.tpu.name}")
                    sync = await stack.enter_async_context(member.sync(pod, snapshot.recipe, snapshot.files))
                deploys.append(member.deploy(pod, snapshot, sync, by_hand=False))
            results = await self._run(deploys)
            for member, snapshot, result in zip(self._members, snapshots, results, strict=True):
                if result.ok and not start_only:
                    await asyncio.to_thread(member.announce, snapshot)
            return results

    async def take_over(self, snapshot: StoredDeploy) -> list[DeployResult]:
        """For a caller that has inherited the turns, with the code already in each store."""
        async with AsyncExitStack() as stack:
            deploys = self._deploys(snapshot, await self._start_syncs(stack, snapshot.recipe))
            return await self._run_and_remember(deploys, snapshot)

    async def _capture_and_send(
        self, recipe: Recipe, tree: Tree, standby: Standby, locks: list[int]
    ) -> list[DeployResult]:
        async with AsyncExitStack() as stack:
            syncs = await self._start_syncs(stack, recipe)
            snapshot = await asyncio.to_thread(self._capture, recipe, tree)
            deploys = self._deploys(snapshot, syncs)
            handover = Handover(self._settings, tuple(member.tpu for member in self._members), snapshot)
            results = [deploy.result for deploy in deploys]
            with standby.covering(handover, results, self._members[0].store.folder, locks):
                return await self._run_and_remember(deploys, snapshot)

    def _capture(self, recipe: Recipe, tree: Tree) -> StoredDeploy:
        first, *others = (member.store for member in self._members)
        snapshot = first.capture(recipe, tree)
        for store in others:
            store.blobs.take(first.blobs, snapshot.digests)
        return snapshot

    async def _start_syncs(self, stack: AsyncExitStack, recipe: Recipe) -> list[tuple[Pod, Sync]]:
        started = []
        for member in self._members:
            pod, previous = await self._pods.of(member.tpu), await member.previous(recipe)
            started.append((pod, await stack.enter_async_context(member.sync(pod, recipe, previous))))
        return started

    def _deploys(self, snapshot: StoredDeploy, syncs: list[tuple[Pod, Sync]]) -> list[Deploy]:
        pairs = zip(self._members, syncs, strict=True)
        return [member.deploy(pod, snapshot, sync, by_hand=True) for member, (pod, sync) in pairs]

    async def _run_and_remember(self, deploys: list[Deploy], snapshot: StoredDeploy) -> list[DeployResult]:
        results = await self._run(deploys)
        for member, result in zip(self._members, results, strict=True):
            await asyncio.to_thread(member.remember, snapshot, result)
        return results

    async def _run(self, deploys: list[Deploy]) -> list[DeployResult]:
        retries = await asyncio.to_thread(lambda: [member.take_retry() for member in self._members])
        await Deploy.run_together(deploys, retries)
        for member, deploy in zip(self._members, deploys, strict=True):
            member.on_progress(deploy.result)
        return [deploy.result for deploy in deploys]

    async def _wait_until_ready(self) -> bool:
        """Whether there was anything to wait for."""
        waited = False
        for member in self._members:
            ready = await self._pods.when_ready(member.tpu, member.waiting)
            waited = waited or ready is not member.tpu
            member.become(ready)
        return waited

    @asynccontextmanager
    async def _turns(self) -> AsyncIterator[list[int]]:
        """The locks, taken in order so that two deploys cannot each wait for the other."""
        locks = []
        with ExitStack() as stack:
            for member in sorted(self._members, key=lambda member: member.tpu.ref):
                stack.enter_context(explaining_disk_trouble(member.store))
                locks.append(stack.enter_context(lock_file(member.store.lock_file)))
                for pause in turn_waits(self._settings, member.tpu.ref, locks[-1]):
                    member.waiting(f"waiting for another deploy to {member.tpu.name}")
                    await asyncio.sleep(pause)
            yield locks


class _Member:
    def __init__(self, settings: Settings, part: Part) -> None:
        self._settings, self._retry = settings, part.retry
        self.log = part.log or LogBuffer(1, keep_file=False)
        self.on_progress: OnProgress = part.on_progress or (lambda result: None)
        self.become(part.tpu)

    def become(self, tpu: Tpu) -> None:
        """A request gives way to its node, which may have another name."""
        self.tpu, self.store = tpu, DeployStore(self._settings, tpu.ref)

    def waiting(self, reason: str) -> None:
        self.on_progress(DeployResult(waiting=reason))

    async def last(self, recipe_name: str | None) -> StoredDeploy:
        if snapshot := await asyncio.to_thread(self.store.last, recipe_name):
            return snapshot
        what, name = f"The recipe {recipe_name} has not" if recipe_name else "Nothing has", self.tpu.name
        raise TpuTuiError(f"{what} been deployed to {name}.", f"Run: tpu-tui deploy {name}")

    async def previous(self, recipe: Recipe) -> Listing:
        stored = await asyncio.to_thread(self.store.history)
        for problem in stored.problems:
            self.log.note(f"{problem.message} The next deploy of that recipe replaces it.")
        return stored.files_of(recipe.name)

    def sync(self, pod: Pod, recipe: Recipe, previous: Listing) -> "aclosing[Sync]":
        return aclosing(Sync(pod, self.store, recipe, previous, partial(is_present, recipe)))

    def deploy(self, pod: Pod, snapshot: StoredDeploy, sync: Sync | None, *, by_hand: bool) -> Deploy:
        """With no `sync` it only starts. Only a person can decide to go on without the startup script."""
        news = (self.log, self.on_progress)
        return Deploy(pod, self.store, snapshot, {}, *news, sync, start_only=not sync, excuse_startup=by_hand)

    def take_retry(self) -> FailedDeploy | None:
        return self._retry if self._retry == self.store.take_failure() else None

    def remember(self, snapshot: StoredDeploy, result: DeployResult) -> None:
        if result.ok:
            self.store.remember(snapshot)
            self.announce(snapshot)
        elif result.attempt:
            self.store.remember_failure(result.attempt)
            self.store.remember_unfinished(snapshot.recipe, snapshot.variables)

    def announce(self, snapshot: StoredDeploy) -> None:
        message = f"Deployed {snapshot.recipe.name}: {snapshot.shown_run or 'no run command'}"
        history.record(self._settings, "deployed", self.tpu.ref, message)
