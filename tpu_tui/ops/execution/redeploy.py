"""The step that deploys a TPU's saved code, and starts its run."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Group
from tpu_tui.ops.execution.context import TimedOut, Work
from tpu_tui.ops.execution.readiness import living
from tpu_tui.ops.records.steps import Redeploy
from tpu_tui.ops.workers.redeploys import redeploy_group
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.logs.buffer import LogBuffer, prefix
from tpu_tui.remote.logs.lines import plain
from tpu_tui.remote.logs.view import Line

T = TypeVar("T")
_TRIES = 3  # on a fresh VM, setup often meets a locked apt


def redeploy(work: Work, step: Redeploy) -> None:
    steps = [each for each in work.progress.task.steps if isinstance(each, Redeploy)]
    if step != steps[-1]:
        return  # slices start together or not at all, so the last of their steps deploys to them all
    for tries_left in reversed(range(_TRIES)):
        group = Group(tuple(living(work, each.tpu) for each in steps))
        failed = [result for result in asyncio.run(_deploy(work, group, step)) if result.error]
        if not failed:
            return
        if tries_left:
            work.note("the deploy failed; trying again")
            work.pause(work.settings.poll_interval * 10)
    error = failed[0].error
    assert error is not None
    kind = TimedOut if all(result.passing for result in failed) else TpuTuiError
    raise kind(f"The TPU is up, but the deploy failed. {error.message}", error.hint)


async def _deploy(work: Work, group: Group, step: Redeploy) -> list[DeployResult]:
    def keep(lines: list[Line]) -> None:
        with suppress(OSError), work.output_file.open("a") as output:
            output.writelines(f"{prefix(line.worker)}{plain(line.text)}\n" for line in lines)

    async with Workbench(work.session) as bench:
        log = LogBuffer(1, keep_file=False, on_lines=keep)
        deploying = redeploy_group(bench, group, step.recipe or None, log=log, start_only=step.start_only)
        try:
            return await _unless_stopped(work, deploying)
        except TpuTuiError as error:  # it could not begin, which says nothing against the code
            raise TimedOut(error.message, error.hint) from error


async def _unless_stopped(work: Work, awaitable: Awaitable[T]) -> T:
    task = asyncio.ensure_future(awaitable)
    try:
        while not (await asyncio.wait([task], timeout=0.1))[0]:
            work.pause(0)
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
