"""One deploy. Each phase ends on every worker of every slice before the next, since half a job only hangs."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.progress import DeployPhase, DeployResult, WorkerProgress
from tpu_tui.remote.deploys.startup import wait_for_startup
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Listing, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree_notes import some_paths
from tpu_tui.remote.failures import name_workers
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import GRACE_SECONDS, execute, start
from tpu_tui.remote.ssh.pod import Link, Pod

_Work = Callable[[Link], Awaitable[None]]
_PHASES: tuple[DeployPhase, ...] = ("connect", "stop", "setup", "files", "start")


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
        *,
        start_only: bool = False,
        excuse_startup: bool = False,
    ) -> None:
        """`sync` is one that was started early. `start_only` sends nothing and sets nothing up."""
        self.result = DeployResult([WorkerProgress(link.number) for link in pod.links], pod.tpu)
        self._pod, self._store, self._snapshot, self._recipe = pod, store, snapshot, snapshot.recipe
        self._log, self._on_progress = log, on_progress
        self._previous, self._early_sync = previous, sync
        self._set_up: set[int] = set()
        self._disowned: set[str] = set()
        self._stopped: list[int] = []
        self._start_only, self._excuse_startup = start_only, excuse_startup
        self._awaiting_startup: set[int] = set()

    async def run(self, retry: FailedDeploy | None) -> DeployResult:
        """A `retry` of the same code on the same node repeats no setup that succeeded."""
        await self.run_together([self], [retry])
        return self.result

    @staticmethod
    async def run_together(deploys: Sequence["Deploy"], retries: Sequence[FailedDeploy | None]) -> None:
        """All of them start, under one run id, or none does."""
        run_id = secrets.token_hex(6)
        codes = await asyncio.to_thread(lambda: [deploy._snapshot.fingerprint for deploy in deploys])
        for deploy, retry, code in zip(deploys, retries, codes, strict=True):
            if retry and (retry.node_id, retry.fingerprint) == (deploy._pod.tpu.id, code):
                deploy._set_up |= retry.set_up
        async with AsyncExitStack() as stack:
            works = {deploy: await deploy._work(stack, run_id) for deploy in deploys}
            for phase in _PHASES:
                await _all(
                    [each._everywhere(phase, work[phase]) for each, work in works.items() if phase in work]
                )
                if failed := [deploy.result for deploy in deploys if deploy.result.failed]:
                    break
            if failed and phase == "start":
                await _all([deploy._pod.each(deploy._stop) for deploy in deploys])
        for deploy, code in zip(deploys, codes, strict=True):
            deploy._conclude(failed, code)

    async def _work(self, stack: AsyncExitStack, run_id: str) -> dict[DeployPhase, _Work]:
        work: dict[DeployPhase, _Work] = {"connect": self._connect, "stop": self._stop}
        if self._recipe.run:
            work["start"] = partial(self._start, run_id)
        if self._start_only:
            return work
        sync = self._early_sync or Sync(self._pod, self._store, self._recipe, self._previous)
        await stack.enter_async_context(aclosing(sync))
        work["connect"] = partial(self._sync, sync)
        if self._recipe.setup_command:
            work["setup"] = self._setup
        if self._snapshot.after_setup:
            work["files"] = partial(self._place, sync, self._snapshot.after_setup)
        return work

    def _conclude(self, failed: list[DeployResult], code: str) -> None:
        for worker in self.result.workers:
            if not worker.error:
                worker.phase = "held" if failed else "done"
        if not self.result.failed:
            self.result.held_by = failed
        self.result.started = bool(self._recipe.run) and not failed
        self.result.attempt = FailedDeploy(self._pod.tpu.id, code, frozenset(self._set_up))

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
        self._after(phase)

    def _after(self, phase: DeployPhase) -> None:
        """What is said once for the whole pod."""
        if phase == "connect" and self._disowned:
            self._log.note(f"No longer sent, but left on the workers: {some_paths(self._disowned)}")
        elif phase == "stop" and self._stopped and not self._recipe.run:
            self._log.note(
                f"This deploy ends the run on {name_workers(sorted(self._stopped))} and starts nothing, "
                "as it has no run command."
            )

    def _uploading(self, link: Link, share: float) -> None:
        self.result.workers[link.number].progress = 0.99 * share
        self._on_progress(self.result)

    async def _connect(self, link: Link) -> None:
        await link.connect(self._pod.settings.ssh_wait)
        await self._after_startup(link, await link.ask("startup"))

    async def _after_startup(self, link: Link, report: dict[str, Any]) -> None:
        def on_wait() -> None:
            self._awaiting_startup.add(link.number)
            self.result.waiting = "waiting for the startup script"
            self._on_progress(self.result)

        try:
            await wait_for_startup(link, report, self._pod.settings, on_wait, excuse=self._excuse_startup)
        finally:
            self._awaiting_startup.discard(link.number)
            if not self._awaiting_startup:
                self.result.waiting = ""

    async def _sync(self, sync: Sync, link: Link) -> None:
        if (startup := (await sync.connected(link)).startup)["state"] != "over":
            await self._after_startup(link, startup)
            sync.survey_again(link)  # the script may have mounted a disk there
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

    async def _start(self, run_id: str, link: Link) -> None:
        launch = self._launch(link, self._recipe.run)
        await start(
            link, run_id, shown=self._snapshot.shown_run, devices=self._pod.settings.worker_devices, **launch
        )

    def _launch(self, link: Link, command: str) -> dict[str, Any]:
        return {
            "command": self._recipe.after_prelude(command),
            "folder": self._recipe.folder,
            "env": self._snapshot.environment,
            "defaults": self._pod.variables(link.number),
        }


async def _all(steps: list[Coroutine[Any, Any, object]]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for step in steps:
                tasks.create_task(step)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
