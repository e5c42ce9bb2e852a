"""Keeping a worker's port open on this machine, also once its TPU has been recreated."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import parse_workers
from tpu_tui.remote.transfer.ports import Ports
from tpu_tui.remote.transfer.tunnel import Tunnel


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
