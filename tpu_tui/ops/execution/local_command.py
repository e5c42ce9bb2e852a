"""The step that runs the user's command on this machine, once a TPU is ready."""

import os
import signal
import subprocess
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, tpu_variables
from tpu_tui.ops.execution.context import Stopped, Work
from tpu_tui.ops.records.steps import RunCommand
from tpu_tui.storage import private_dir
from tpu_tui.text import printable


def run_command(work: Work, step: RunCommand) -> None:
    plan = work.job.plan
    with work.output_file.open("ab") as output:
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
        raise TpuTuiError(printable(message), f"Its output is in {work.output_file}")


def _folder(work: Work) -> Path:
    """Where the job was started or, once that has gone, an empty folder in which nothing can be harmed."""
    started_in = work.job.plan.folder
    return Path(started_in) if os.path.isdir(started_in) else private_dir(work.job.folder / "empty")
