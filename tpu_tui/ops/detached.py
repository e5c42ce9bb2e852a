"""The process that runs one job: `python -m tpu_tui.ops.detached FOLDER`."""

import sys
from dataclasses import replace
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.runs.controller import watch_job
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings


def main(folder: str) -> None:
    job = Job(Path(folder))
    plan = job.plan
    try:
        settings = replace(load_settings(plan.configuration), project=plan.project, endpoints=plan.endpoints)
        session = Session(settings)
    except TpuTuiError as error:
        for number, progress in enumerate(job.refresh().tasks):
            if progress.status == "running":
                hint = f"{error.hint}\nThen run: tpu-tui jobs resume {job.id}"
                job.append(
                    "end", number, status="failed", message=error.message, hint=hint, failure="passing"
                )
        return
    (watch_job if plan.watches else run_job)(session, job)


if __name__ == "__main__":
    main(sys.argv[1])
