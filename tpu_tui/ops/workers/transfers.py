"""Copying files to and from a TPU's workers, and forwarding their ports."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.store import last_deploy, latest_recipe
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import combined, name_workers, parse_workers
from tpu_tui.remote.transfer.paths import OnProgress, Ports, Transfer, places_of, wanted_paths
from tpu_tui.remote.transfer.pull import Pull, WorkerFiles
from tpu_tui.remote.transfer.push import Push, gather
from tpu_tui.remote.transfer.tunnel import Tunnel

# Copying files to and from a TPU's workers. Everything raises only TpuTuiError.


async def push(
    bench: Workbench,
    tpu: Tpu,
    paths: Sequence[str],
    to: str = ".",
    *,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Transfer:
    """To `to/BASENAME` on every worker. A file counts as copied if any worker lacked it."""
    await bench.guard(tpu, force=force)
    pod, parcel = await bench.pod(tpu), await asyncio.to_thread(gather, paths)
    job = Push(parcel, places_of(to, await _start_folder(pod)), on_progress or _ignore)
    sent, errors = await pod.each(lambda link: job.send_to(link, bench.patience(tpu)))
    if errors:
        raise combined(f"Not everything reached {tpu.name}", errors)
    copied = {entry for entries in sent.values() for entry in entries}
    job.progress.copied, job.progress.unchanged = len(copied), len(parcel.files) - len(copied)
    job.progress.copied_bytes = sum(entry.size for entry in copied)
    return job.progress


async def pull(
    bench: Workbench,
    tpu: Tpu,
    paths: Sequence[str],
    to: Path,
    *,
    workers: str = "0",
    on_progress: OnProgress | None = None,
) -> Transfer:
    """From one worker to `to/BASENAME`, and from several to `to/worker-N/BASENAME`."""
    pod = await bench.pod(tpu)
    numbers, folder = parse_workers(workers, len(pod.links)), await _start_folder(pod)
    job = Pull(wanted_paths(paths, folder), to, tpu.id, on_progress or _ignore)
    listings = await take_from_each(bench, pod, job, numbers, lambda number: len(numbers) > 1)
    lacking = {path.typed: [each.worker for each in listings if path in each.missing] for path in job.paths}
    if nowhere := [path for path in lacking if lacking[path] == numbers]:
        raise TpuTuiError(
            f"{tpu.name} has no {', '.join(map(repr, nowhere))} on {name_workers(numbers)}.",
            f"A relative path starts at ~/{folder}. To look around: tpu-tui ssh {tpu.name}",
        )
    for path, without in lacking.items():
        if without:
            job.progress.note(f"There is no {path} on {name_workers(without)}.")
    return job.progress


async def take_from_each(
    bench: Workbench, pod: Pod, job: Pull, numbers: Sequence[int], has_own_folder: Callable[[int], bool]
) -> list[WorkerFiles]:
    prefixes = {number: f"worker-{number}/" if has_own_folder(number) else "" for number in numbers}
    listings, errors = await pod.each(
        lambda link: job.take_from(link, prefixes[link.number], bench.patience(pod.tpu)), numbers
    )
    if errors:
        raise combined(f"Not everything came home from {pod.tpu.name}", errors)
    return list(listings.values())


async def _start_folder(pod: Pod) -> str:
    """Where relative paths start, under the worker's home."""

    def read() -> str:
        recipe = last_deploy(pod.settings, pod.tpu.ref) or latest_recipe(pod.settings, pod.tpu.ref)
        return recipe.folder if recipe else ""

    return await asyncio.to_thread(read)


def _ignore(progress: Transfer) -> None:
    pass


# Keeping a worker's port open on this machine, also once its TPU has been recreated.


@asynccontextmanager
async def forward(
    bench: Workbench,
    tpu: Tpu,
    ports: Ports,
    *,
    worker: str = "0",
    on_news: Callable[[str], None] = lambda news: None,
) -> AsyncIterator[str]:
    """Gives the URL, which works until the block ends. `on_news` hears when and why it does not."""
    far_end = _FarEnd(bench, tpu, worker)
    async with Tunnel(ports.remote, far_end.reach, on_news).listening(ports.local) as url:
        await far_end.connect(bench.patience(tpu))
        yield url


class _FarEnd:
    def __init__(self, bench: Workbench, tpu: Tpu, worker: str) -> None:
        self._bench, self._tpu, self._worker = bench, tpu, worker
        self._attempt: asyncio.Task[Link] | None = None

    async def connect(self, patience: float = 0) -> Link:
        pod = await self._bench.pod(self._tpu)
        number, *others = parse_workers(self._worker, len(pod.links))
        if others:
            raise BadInput("A forward leads to one worker.", "Name it by its number.")
        await pod.links[number].connect(patience)
        return pod.links[number]

    async def reach(self) -> Link:
        """A page opens many connections at once, and they share one attempt."""
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._connect_or_find())
        return await self._attempt

    async def _connect_or_find(self) -> Link:
        try:
            return await self.connect()
        except TpuTuiError as error:
            now = await self._bench.reread(self._tpu)
            if now is None:
                raise TpuTuiError(f"{self._tpu.name} is gone; the forward waits for it to return.") from error
            if now == self._tpu:
                raise
        self._tpu = now
        return await self.connect()
