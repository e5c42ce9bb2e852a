"""What is on a TPU's workers, for the plan of a launch that would use them."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.records.steps import UNSEEN
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import anothers_work, start_words
from tpu_tui.remote.status import WorkerRun

_PLAN_PATIENCE = 10  # seconds


class Occupancy(NamedTuple):
    """What a plan finds on a TPU's workers."""

    starts: tuple[str, ...] = (UNSEEN,)
    live: tuple[str, ...] = ()  # the user's own runs
    anothers: tuple[str, ...] = ()
    holders: tuple[str, ...] = ()  # of the chips, and of no run


def occupancy(session: Session, members: Sequence[Tpu]) -> Occupancy:
    """It blocks for a limited time, and changes nothing."""
    from tpu_tui.ops.workers.workbench import Workbench

    async def on(bench: Workbench, tpu: Tpu) -> list[tuple[WorkerRun, str]]:
        workers = (await bench.status(tpu)).workers
        if not (read := [worker for worker in workers if worker.state != "unknown"]):
            return [(worker, "") for worker in workers]
        opened = await (await bench.pod(tpu, quietly=True)).links[read[0].worker].connect(quietly=True)
        return [(worker, anothers_work(session, tpu, worker, opened.pin.user)) for worker in workers]

    async def look() -> list[tuple[WorkerRun, str]]:
        async with Workbench(session) as bench, asyncio.timeout(_PLAN_PATIENCE):
            return [
                each for found in await asyncio.gather(*(on(bench, tpu) for tpu in members)) for each in found
            ]

    try:
        found = asyncio.run(look())
    except (TimeoutError, TpuTuiError):
        return Occupancy()
    starts = {UNSEEN if worker.state == "unknown" else worker.run for worker, _ in found} - {""}
    return Occupancy(
        tuple(sorted(starts)),
        tuple({start_words(worker): 0 for worker, anothers in found if worker.alive and not anothers}),
        tuple({anothers: 0 for _, anothers in found if anothers}),
        tuple(stray.words() for worker, _ in found for stray in worker.strays),
    )
