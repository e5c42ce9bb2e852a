"""Reading a TPU's log from its workers, and going on when the TPU comes back as another."""

import asyncio
from contextlib import suppress

from tpu_tui.errors import CloudError, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.workers.connections import Connections
from tpu_tui.remote.follow import Follower, Until
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.pieces import Extent
from tpu_tui.remote.ssh.pod import Pod
from tpu_tui.remote.status import RunStatus, parse_workers


async def read_log(
    pods: Connections, tpu: Tpu, log: LogBuffer, workers: str, until: Until, extent: Extent
) -> RunStatus:
    while True:
        pod = await pods.of(tpu)
        follower = Follower(pod, log, until, extent)
        reading = asyncio.ensure_future(follower.follow(parse_workers(workers, len(pod.links))))
        try:
            successor = await _successor(pods, pod, follower, reading, until)
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
        if successor is None:
            return reading.result()
        log.note(f"{tpu.name} is back")
        tpu = successor


async def _successor(
    pods: Connections, pod: Pod, follower: Follower, reading: asyncio.Future[RunStatus], until: Until
) -> Tpu | None:
    """While workers are out of reach, watch for the TPU to return as another. None once reading ends."""
    while True:
        await asyncio.wait([reading], timeout=pod.settings.poll_interval)
        now: Tpu | None = pod.tpu
        if follower.detached and until != "caught_up":
            with suppress(CloudError):
                now = await pods.reread(pod.tpu)
        moved = now is not None and (now.id, now.workers) != (pod.tpu.id, pod.tpu.workers)
        if until == "forever" and now and moved and now.ready and now.workers:
            return now
        if reading.done():
            return None
        if until == "ended" and (now is None or now.id != pod.tpu.id or now.hopeless):
            fate = "gone" if now is None else "a new TPU" if now.id != pod.tpu.id else now.state
            raise TpuTuiError(
                f"{pod.tpu.name} is {fate}, so its run is lost.", "Deploy again once it is ready."
            )
