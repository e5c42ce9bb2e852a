"""One deploy. Each phase ends everywhere before the next begins, since half a pod only hangs."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.progress import DeployPhase, DeployResult, WorkerProgress
from tpu_tui.remote.deploys.store import DeployStore, FailedDeploy, Listing, StoredDeploy
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import GRACE_SECONDS, execute
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.worker.files import fingerprint


class Deploy:
    def __init__(
        self,
        pod: Pod,
        store: DeployStore,
        snapshot: StoredDeploy,
        previous: Listing,
        log: LogBuffer,
        on_progress: Callable[[DeployResult], None],
    ) -> None:
        self.result = DeployResult([WorkerProgress(link.number) for link in pod.links], pod.tpu)
        self._pod, self._store, self._snapshot, self._recipe = pod, store, snapshot, snapshot.recipe
        self._log, self._on_progress = log, on_progress
        self._previous = previous  # what the workers probably hold, so they need not list it
        self._packs: dict[tuple[str, ...], asyncio.Task[tuple[bytes, list[int]]]] = {}
        self._set_up: set[int] = set()
        self._run_id = secrets.token_hex(6)

    async def run(self, retry: FailedDeploy | None) -> DeployResult:
        """A `retry` of the same code on the same node repeats no setup that succeeded."""
        self._expected, code = await asyncio.to_thread(
            lambda: (fingerprint(self._previous), self._snapshot.fingerprint)
        )
        if retry and (retry.node_id, retry.fingerprint) == (self._pod.tpu.id, code):
            self._set_up |= retry.set_up
        phases: list[tuple[DeployPhase, Callable[[Link], Awaitable[None]], object]] = [
            ("connect", self._sync, True),
            ("stop", self._stop, True),
            ("setup", self._setup, self._recipe.setup_command),
            ("files", lambda link: self._place(link, self._snapshot.after_setup), self._snapshot.after_setup),
            ("start", self._start, self._recipe.run),
        ]
        for phase, work, needed in phases:
            if needed and not await self._everywhere(phase, work):
                if phase == "start":
                    await self._pod.each(self._stop)
                break
        failed = bool(self.result.failed)
        for worker in self.result.workers:
            if not worker.error:
                worker.phase = "held" if failed else "done"
        self.result.started = bool(self._recipe.run) and not failed
        self.result.attempt = FailedDeploy(self._pod.tpu.id, code, frozenset(self._set_up))
        return self.result

    async def _everywhere(self, phase: DeployPhase, work: Callable[[Link], Awaitable[None]]) -> bool:
        async def tracked(link: Link) -> None:
            self._report(link, phase=phase, progress=0.0)
            try:
                await work(link)
            except TpuTuiError as error:
                self._log.fail(link.number, error.message)
                self._report(link, error=error)
            else:
                self._report(link, progress=1.0)

        await self._pod.each(tracked)
        return not self.result.failed

    def _report(self, link: Link, **changes: Any) -> None:
        vars(self.result.workers[link.number]).update(changes)
        self._on_progress(self.result)

    async def _sync(self, link: Link) -> None:
        await link.connect(self._pod.settings.ssh_wait)
        self._report(link, phase="sync")
        if link.number in self._set_up:  # its setup may have changed files, and will not run again
            return
        if self._recipe.source:
            await self._sync_folder(link)
        elif self._recipe.folder:
            await link.ask("sync", dest=self._recipe.folder, incoming=[], gone=[])
        await self._place(link, self._snapshot.before_setup)

    async def _sync_folder(self, link: Link) -> None:
        dest, wanted = self._recipe.folder, self._snapshot.files
        survey = await link.ask("survey", dest=dest, expected=self._expected)
        held = self._previous if survey["files"] is None else survey["files"]
        drifted = set(survey["drifted"])
        changed = [p for p, entry in wanted.items() if p in drifted or tuple(held.get(p, ())) != entry]
        gone = [path for path in held if path not in wanted]
        if changed or gone:
            kept = await self._upload(link, "sync", wanted, changed, dest=dest, gone=gone)
            self._report(link, removed=len(gone) - len(kept))
            for path in kept:
                self._log.note(f"kept {path}, which is gone locally but has changed here", link.number)

    async def _place(self, link: Link, files: Listing) -> None:
        if files and (lacking := await link.ask("lacking", files=files)):
            await self._upload(link, "place", files, [path for path in files if path in lacking])

    async def _upload(self, link: Link, call: str, files: Listing, paths: list[str], **arguments: Any) -> Any:
        digests = tuple(files[path][0] for path in paths)
        if digests not in self._packs:  # workers nearly always lack the same files
            self._packs[digests] = asyncio.create_task(asyncio.to_thread(self._store.pack, digests))
        payload, sizes = await self._packs[digests]
        reply = await link.ask(
            call,
            payload=payload,
            on_sent=lambda sent: self._report(link, progress=0.99 * sent / len(payload)),
            incoming=[(path, *files[path], size) for path, size in zip(paths, sizes, strict=True)],
            **arguments,
        )
        self._report(link, sent=self.result.workers[link.number].sent + len(paths))
        return reply

    async def _stop(self, link: Link) -> None:
        # A run that is about to be replaced has not ended, or babysitting would stand down meanwhile.
        await link.ask("stop", outcome="replaced" if self._recipe.run else "killed", grace=GRACE_SECONDS)

    async def _setup(self, link: Link) -> None:
        if link.number not in self._set_up:
            if code := await execute(link, self._log, **self._launch(link, self._recipe.setup_command)):
                raise TpuTuiError(f"Setup exited with code {code}.")
            self._set_up.add(link.number)

    async def _start(self, link: Link) -> None:
        await link.ask(
            "start", run_id=self._run_id, grace=GRACE_SECONDS, **self._launch(link, self._recipe.run)
        )

    def _launch(self, link: Link, command: str) -> dict[str, Any]:
        return {
            "command": command,
            "folder": self._recipe.folder,
            "env": dict(self._recipe.env),
            "defaults": self._pod.variables(link.number),
        }
