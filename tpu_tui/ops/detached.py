"""The process that runs one job: `python -m tpu_tui.ops.detached FOLDER`."""

import importlib
import pkgutil
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.ops.execution.race import outlast_races
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.ledger.publishing import publishing
from tpu_tui.ops.records.jobs import inherited_lock
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import Plan, Redeploy
from tpu_tui.ops.runs.controller import watch_job
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings

# Jobs never list, which is all that Google's slow library is for, and the workers' modules are sent as text.
_NEVER_IMPORTED = ("tpu_tui.cloud.tpu_api.library", "tpu_tui.remote.worker.", __spec__.name)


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
    for _ in session.clock.turns(settings.wait_timeout, settings.poll_interval):
        with suppress(OSError):  # on a full disk, since the SSH library loads with a temporary file
            _load_all_that_it_needs(plan)
            break
    has_runs = not plan.parent and any(progress.run_ids for progress in job.refresh().tasks)
    with ExitStack() as outlasting, inherited_lock(job):
        if plan.watches or has_runs:
            outlasting.enter_context(publishing(session))
        (watch_job if plan.watches else run_job)(session, job)
    outlast_races()


def _load_all_that_it_needs(plan: Plan) -> None:
    """An upgrade may move or change any file, days before the job would first have imported it."""
    steps = [step for task in plan.tasks for step in task.steps]
    speaks_ssh = plan.watches or plan.parent or any(isinstance(step, Redeploy) for step in steps)
    with bulk_import():
        for package in ("cloud", "reservations", *(("remote", "ops") if speaks_ssh else ())):
            loaded = importlib.import_module(f"tpu_tui.{package}")
            for module in pkgutil.walk_packages(loaded.__path__, f"{loaded.__name__}."):
                if not module.name.startswith(_NEVER_IMPORTED):
                    importlib.import_module(module.name)


if __name__ == "__main__":
    main(sys.argv[1])
