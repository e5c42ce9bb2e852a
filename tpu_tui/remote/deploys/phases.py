"""One deploy. Each phase ends on every worker of every slice before the next, since half a job only hangs."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json
from tpu_tui.remote.deploys.apt import execute_setup
from tpu_tui.remote.deploys.progress import DeployPhase, DeployResult, WorkerProgress
from tpu_tui.remote.deploys.startup import wait_for_startup
from tpu_tui.remote.deploys.store import FailedDeploy, Manifest, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree_notes import some_paths
from tpu_tui.remote.failures import name_workers
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import GRACE_SECONDS, start
from tpu_tui.remote.ssh.pod import Link, Pod, together
from tpu_tui.remote.status import Tag

_Work = Callable[[Link], Awaitable[None]]
_MOST_NOTES = 3
_PHASES: tuple[DeployPhase, ...] = ("connect", "stop", "setup", "files", "check", "start")


class Guard(Protocol):
    """Each method raises to stop the deploy."""

    checks_start: bool

    async def before_changes(self, link: Link) -> list[str]:
        """Returns notes for the user."""

    async def before_start(self, link: Link) -> None: ...


class Deploy:
    def __init__(
        self,
        pod: Pod,
        snapshot: StoredDeploy,
        sync: Sync | None,
        tag: Tag,
        guard: Guard,
        log: LogBuffer,
        on_progress: Callable[[DeployResult], None],
        *,
        excuse_startup: bool = False,
    ) -> None:
        """With no `sync` it sends nothing and sets nothing up."""
        self.result = DeployResult([WorkerProgress(link.number) for link in pod.links], pod.tpu)
        self.snapshot, self.only_starts = snapshot, sync is None
        self.stopped_earlier = False  # it got as far as ending whatever was there
        self._pod, self._recipe, self._files = pod, snapshot.recipe, sync
        self._tag, self._guard, self._excuse_startup = tag, guard, excuse_startup
        self._log, self._on_progress = log, on_progress
        self._set_up: set[int] = set()
        self._disowned: set[str] = set()
        self._notes: list[str] = []
        self._stopped: list[int] = []
        self._awaiting_startup: set[int] = set()

    @staticmethod
    async def run_together(deploys: Sequence["Deploy"], retries: Sequence[FailedDeploy | None]) -> None:
        """All of them start, under one id, or none does. A retry of the same code repeats no setup."""
        start_id = secrets.token_hex(6)
        codes = await asyncio.to_thread(lambda: [deploy.snapshot.fingerprint for deploy in deploys])
        for deploy, retry, code in zip(deploys, retries, codes, strict=True):
            deploy.result.start = start_id
            if retry and (retry.node_id, retry.fingerprint) == (deploy._pod.tpu.id, code):
                deploy._set_up |= retry.set_up
        works = {deploy: deploy._work() for deploy in deploys}
        for phase in _PHASES:
            await together(
                [each._everywhere(phase, work[phase]) for each, work in works.items() if phase in work]
            )
            if failed := [deploy.result for deploy in deploys if deploy.result.failed]:
                break
        if failed and phase == "start":
            await together([deploy._pod.each(deploy._stop) for deploy in deploys])
        for deploy, code in zip(deploys, codes, strict=True):
            deploy._conclude(failed, code)

    def _work(self) -> dict[DeployPhase, _Work]:
        work: dict[DeployPhase, _Work] = {"connect": self._connect, "stop": self._stop}
        if self._recipe.run:
            work["start"] = self._start
            if self._guard.checks_start:
                work["check"] = self._guard.before_start
        if sync := self._files:
            work["connect"] = partial(self._sync, sync)
            if self._recipe.setup_command:
                work["setup"] = self._setup
            if self.snapshot.after_setup:
                work["files"] = partial(self._place, sync, self.snapshot.after_setup)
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
        self.stopped_earlier |= phase == "stop"
        for note in list(dict.fromkeys(self._notes))[:_MOST_NOTES] if phase == "connect" else ():
            self._log.note(note)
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
        self._notes.extend(await self._guard.before_changes(link))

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
        self._notes.extend(await self._guard.before_changes(link))
        worker = self.result.workers[link.number]
        worker.phase = "sync"
        self._on_progress(self.result)
        if link.number in self._set_up:  # its setup may have changed files, and will not run again
            return
        synced = await sync.folder(link, self.snapshot.files, partial(self._uploading, link))
        worker.sent, worker.removed = synced.sent, synced.removed
        self._disowned.update(synced.disowned)
        for path in synced.kept:
            self._log.note(f"kept {path}, which is gone locally but has changed here", link.number)
        if synced.spared:
            self._log.note(f"Not sent back, as a pull brought them: {some_paths(synced.spared)}", link.number)
        await self._place(sync, self.snapshot.before_setup, link)

    async def _place(self, sync: Sync, files: Manifest, link: Link) -> None:
        sent = await sync.extras(link, files, partial(self._uploading, link))
        self.result.workers[link.number].sent += sent

    async def _stop(self, link: Link) -> None:
        # A run that is about to be replaced has not ended, or babysitting would stand down meanwhile.
        if await link.ask("stop", outcome="replaced" if self._recipe.run else "killed", grace=GRACE_SECONDS):
            self._stopped.append(link.number)

    async def _setup(self, link: Link) -> None:
        if link.number not in self._set_up:
            launch = self._launch(link, self._recipe.setup_command)
            if code := await execute_setup(link, self._log, self._pod.settings, **launch):
                self.result.workers[link.number].code = code
                raise TpuTuiError(f"Setup exited with code {code}.")
            self._set_up.add(link.number)
            await link.relogin(self._pod.settings.ssh_wait)  # or what follows would miss a new group

    async def _start(self, link: Link) -> None:
        settings, launch = self._pod.settings, self._launch(link, self._recipe.run)
        terms: Json = {"tag": self._tag, "settle": settings.settle_time, "devices": settings.worker_devices}
        await start(link, self.result.start, shown=self.snapshot.shown_run, **terms, **launch)

    def _launch(self, link: Link, command: str) -> dict[str, Any]:
        about_run = {
            "TPU_RUN_ID": self._tag.run,
            "TPU_RUN_ATTEMPT": str(self._tag.attempt),
            "TPU_RUN_TYPE": self._pod.tpu.accelerator_type,
        }
        return {
            "command": self._recipe.after_prelude(command),
            "folder": self._recipe.folder,
            "env": self.snapshot.environment,
            "defaults": self._pod.variables(link.number) | about_run,
            "secrets": self.snapshot.secret_names,
        }
