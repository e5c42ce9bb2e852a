"""Making each worker's files match a stored deploy, by sending only what differs."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, Manifest, Pack
from tpu_tui.remote.receipts import Pulled, pulled_among
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import ConnectionLost
from tpu_tui.remote.worker.files import fingerprint

OnSent = Callable[[float], None]  # told how much of an upload has gone, from 0 to 1


class FolderState(NamedTuple):
    """What earlier deploys put in a worker's folder, and which of those files have changed there."""

    held: Manifest
    drifted: set[str]
    startup: dict[str, Any]  # how its startup script is doing, which comes with no round trip of its own


class Synced(NamedTuple):
    sent: int = 0
    removed: int = 0
    kept: tuple[str, ...] = ()  # gone locally, but changed on the worker
    disowned: tuple[str, ...] = ()  # no longer sent, but not gone locally
    spared: tuple[str, ...] = ()  # a pull brought them, and the worker has moved on


class Sync:
    """It starts connecting as soon as it is made, so that the files can be copied meanwhile."""

    def __init__(
        self,
        pod: Pod,
        store: DeployStore,
        recipe: Recipe,
        previous: Manifest,
        is_left_out: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._pod, self._store, self._recipe, self._is_left_out = pod, store, recipe, is_left_out
        self._previous = previous  # what the workers probably hold, so they need not list it
        self._expected = fingerprint(previous)
        # Workers nearly always lack the same files, so they share this work.
        self._packs: dict[tuple[str, ...], asyncio.Task[Pack]] = {}
        self._checks: dict[Pack, asyncio.Task[None]] = {}
        self._pulled: asyncio.Task[dict[str, Pulled]] | None = None
        self._surveys = [asyncio.create_task(self._survey(link)) for link in pod.links]

    async def aclose(self) -> None:
        tasks = [*self._surveys, *self._packs.values(), *self._checks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def connected(self, link: Link) -> FolderState:
        return await self._surveys[link.number]

    def survey_again(self, link: Link) -> None:
        self._surveys[link.number] = asyncio.create_task(self._survey(link))

    async def folder(self, link: Link, wanted: Manifest, on_sent: OnSent) -> Synced:
        dest = self._recipe.folder
        if not self._recipe.source:
            if dest:
                await link.ask("sync", dest=dest, incoming=[], gone=[])
            return Synced()
        held, drifted, _ = await self._surveys[link.number]
        changed = [path for path, entry in wanted.items() if path in drifted or held.get(path) != entry]
        spared = await self._spared(link, self._recipe.source, wanted, changed)
        changed = [path for path in changed if path not in spared]
        unwanted = [path for path in held if path not in wanted]
        if not changed and not unwanted:
            return Synced(spared=tuple(spared))
        disowned = await asyncio.to_thread(lambda: set(filter(self._is_left_out, unwanted)))
        gone = [path for path in unwanted if path not in disowned]
        kept = await self._upload(
            link, "sync", wanted, changed, on_sent, dest=dest, gone=gone, disowned=list(disowned)
        )
        return Synced(len(changed), len(gone) - len(kept), tuple(kept), tuple(disowned), tuple(spared))

    async def extras(self, link: Link, files: Manifest, on_sent: OnSent) -> int:
        """Returns how many were sent."""
        lacking = await link.ask("lacking", files=files) if files else []
        paths = [path for path in files if path in lacking]
        if paths:
            await self._upload(link, "place", files, paths, on_sent)
        return len(paths)

    async def _spared(self, link: Link, source: Path, wanted: Manifest, changed: list[str]) -> set[str]:
        """The files that a pull brought, and that are the worker's to keep as it has them now."""
        if self._pulled is None:
            digests = {path: digest for path, (digest, _) in wanted.items()}
            self._pulled = asyncio.create_task(asyncio.to_thread(pulled_among, source, digests))
        here, known = (self._pod.tpu.id, link.number), await self._pulled
        pulled = {
            path: (wanted[path][0], file.source if (file.tpu_id, file.worker) == here else "")
            for path in changed
            if (file := known.get(path))
        }
        if not pulled:
            return set()
        return set(await link.ask("written_since_pull", dest=self._recipe.folder, pulled=pulled))

    async def _survey(self, link: Link) -> FolderState:
        await link.connect(self._pod.settings.ssh_wait)
        if not self._recipe.source:
            return FolderState({}, set(), await link.ask("startup"))
        reply = await link.ask("survey", dest=self._recipe.folder, expected=self._expected)
        held = self._previous
        if reply["files"] is not None:
            held = {path: tuple(entry) for path, entry in reply["files"].items()}
        return FolderState(held, set(reply["drifted"]), reply["startup"])

    async def _upload(
        self, link: Link, call: str, files: Manifest, paths: list[str], on_sent: OnSent, **arguments: Any
    ) -> Any:
        digests = tuple(files[path][0] for path in paths)
        if digests not in self._packs:
            self._packs[digests] = asyncio.create_task(asyncio.to_thread(self._store.blobs.pack, digests))
        pack = await self._packs[digests]
        try:
            return await link.ask(
                call,
                payload=pack,
                on_sent=lambda sent: on_sent(sent / pack.size),
                incoming=[(path, *files[path], size) for path, size in zip(paths, pack.sizes, strict=True)],
                **arguments,
            )
        except ConnectionLost:
            raise
        except TpuTuiError:  # the worker checks every file, and the fault may be in our copy
            if pack not in self._checks:
                self._checks[pack] = asyncio.create_task(asyncio.to_thread(pack.verify))
            await self._checks[pack]
            raise
