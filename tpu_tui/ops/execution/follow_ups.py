"""The steps that come once a TPU is ready: the user's commands, and the last deploy."""

import os
import signal
import subprocess
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, tpu_variables
from tpu_tui.ops.execution.context import Stopped, Work
from tpu_tui.ops.execution.readiness import living
from tpu_tui.ops.records.plan import Redeploy, RunCommand
from tpu_tui.storage import private_dir
from tpu_tui.text import printable

_DEPLOY_TRIES = 3


def run_command(work: Work, step: RunCommand) -> None:
    plan = work.job.plan
    with work.job.output_file.open("ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", step.command],
            env=os.environ | tpu_variables(plan.project, Ref(work.progress.place.zone, step.tpu.name)),
            cwd=_folder(work),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        while process.poll() is None:
            work.pause(0.05)
    except Stopped:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    if process.returncode:
        message = f"The TPU is ready, but this command exited with {process.returncode}: {step.command}"
        raise TpuTuiError(printable(message), f"Its output is in {work.job.output_file}")


def redeploy(work: Work, step: Redeploy) -> None:
    import asyncio  # slow to import, and most jobs never get here

    asyncio.run(_redeploy(work, step))


async def _redeploy(work: Work, step: Redeploy) -> None:
    from tpu_tui.ops.workers.workbench import Workbench

    async with Workbench(work.session) as workbench:
        for _ in range(_DEPLOY_TRIES):  # on a fresh VM, setup often meets a locked apt
            result = await workbench.redeploy(living(work, step.tpu), step.recipe or None)
            if result.ok:
                return
            work.pause(work.settings.poll_interval * 10)
    raise TpuTuiError(f"The TPU is back, but the deploy failed: {result.summary}", "Deploy it by hand.")


def _folder(work: Work) -> Path:
    """Where the job was started or, once that has gone, an empty folder in which nothing can be harmed."""
    started_in = work.job.plan.folder
    return Path(started_in) if os.path.isdir(started_in) else private_dir(work.job.folder / "empty")
