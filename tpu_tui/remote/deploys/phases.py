"""One deploy. Each phase ends everywhere before the next begins, since half a pod only hangs."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.progress import DeployPhase, DeployResult, WorkerProgress
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Listing, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree_notes import some_paths
from tpu_tui.remote.failures import name_workers
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import GRACE_SECONDS, execute, start
from tpu_tui.remote.ssh.pod import Link, Pod

_Work = Callable[[Link], Awaitable[None]]


class Deploy:
    def __init__(
        self,
        pod: Pod,
        store: DeployStore,
        snapshot: StoredDeploy,
        previous: Listing,
        log: LogBuffer,
        on_progress: Callable[[DeployResult], None],
        sync: Sync | None = None,
    ) -> None:
        """`sync` is one that was started early."""
        self.result = DeployResult([WorkerProgress(link.number) for link in pod.links], pod.tpu)
        self._pod, self._store, self._snapshot, self._recipe = pod, store, snapshot, snapshot.recipe
        self._log, self._on_progress = log, on_progress
        self._previous, self._early_sync = previous, sync
        self._set_up: set[int] = set()
        self._disowned: set[str] = set()
        self._stopped: list[int] = []
        self._run_id = secrets.token_hex(6)

    async def run(self, retry: FailedDeploy | None) -> DeployResult:
        """A `retry` of the same code on the same node repeats no setup that succeeded."""
        code = await asyncio.to_thread(lambda: self._snapshot.fingerprint)
        if retry and (retry.node_id, retry.fingerprint) == (self._pod.tpu.id, code):
            self._set_up |= retry.set_up
        sync = self._early_sync or Sync(self._pod, self._store, self._recipe, self._previous)
        async with aclosing(sync):
            for phase, work in self._phases(sync):
                await self._everywhere(phase, work)
                await self._after(phase)
                if self.result.failed:
                    break
        failed = bool(self.result.failed)
        for worker in self.result.workers:
            if not worker.error:
                worker.phase = "held" if failed else "done"
        self.result.started = bool(self._recipe.run) and not failed
        self.result.attempt = FailedDeploy(self._pod.tpu.id, code, frozenset(self._set_up))
        return self.result

    def _phases(self, sync: Sync) -> list[tuple[DeployPhase, _Work]]:
        phases: list[tuple[DeployPhase, _Work]] = [
            ("connect", partial(self._sync, sync)),
            ("stop", self._stop),
        ]
        if self._recipe.setup_command:
            phases.append(("setup", self._setup))
        if self._snapshot.after_setup:
            phases.append(("files", partial(self._place, sync, self._snapshot.after_setup)))
        if self._recipe.run:
            phases.append(("start", self._start))
        return phases

    async def _everywhere(self, phase: DeployPhase, work: _Work) -> None:
        async def tracked(link: Link) -> None:
            worker = self.result.workers[link.number]
            worker.phase, worker.progress = phase, 0.0
            self._on_progress(self.result)
            try:
                await work(link)
            except TpuTuiError as error:
                self._log.fail(link.number, error.message)
                worker.error = error
            else:
                worker.progress = 1.0
            self._on_progress(self.result)

        await self._pod.each(tracked)

    async def _after(self, phase: DeployPhase) -> None:
        """What is said or done once for the whole pod."""
        if phase == "connect" and self._disowned:
            self._log.note(f"No longer sent, but left on the workers: {some_paths(self._disowned)}")
        elif phase == "stop" and self._stopped and not self._recipe.run:
            self._log.note(
                f"This deploy ends the run on {name_workers(sorted(self._stopped))} and starts nothing, "
                "as it has no run command."
            )
        elif phase == "start" and self.result.failed:
            await self._pod.each(self._stop)

    def _uploading(self, link: Link, share: float) -> None:
        self.result.workers[link.number].progress = 0.99 * share
        self._on_progress(self.result)

    async def _sync(self, sync: Sync, link: Link) -> None:
        await sync.connected(link)
        worker = self.result.workers[link.number]
        worker.phase = "sync"
        self._on_progress(self.result)
        if link.number in self._set_up:  # its setup may have changed files, and will not run again
            return
        synced = await sync.folder(link, self._snapshot.files, partial(self._uploading, link))
        worker.sent, worker.removed = synced.sent, synced.removed
        self._disowned.update(synced.disowned)
        for path in synced.kept:
            self._log.note(f"kept {path}, which is gone locally but has changed here", link.number)
        await self._place(sync, self._snapshot.before_setup, link)

    async def _place(self, sync: Sync, files: Listing, link: Link) -> None:
        sent = await sync.extras(link, files, partial(self._uploading, link))
        self.result.workers[link.number].sent += sent

    async def _stop(self, link: Link) -> None:
        # A run that is about to be replaced has not ended, or babysitting would stand down meanwhile.
        if await link.ask("stop", outcome="replaced" if self._recipe.run else "killed", grace=GRACE_SECONDS):
            self._stopped.append(link.number)

    async def _setup(self, link: Link) -> None:
        if link.number not in self._set_up:
            if code := await execute(link, self._log, **self._launch(link, self._recipe.setup_command)):
                raise TpuTuiError(f"Setup exited with code {code}.")
            self._set_up.add(link.number)
            await link.relogin(self._pod.settings.ssh_wait)  # or what follows would miss a new group

    async def _start(self, link: Link) -> None:
        await start(link, self._run_id, **self._launch(link, self._recipe.run))

    def _launch(self, link: Link, command: str) -> dict[str, Any]:
        return {
            "command": command,
            "folder": self._recipe.folder,
            "env": dict(self._recipe.env),
            "defaults": self._pod.variables(link.number),
        }
