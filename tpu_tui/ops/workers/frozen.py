"""Each run's own copy of its code, and how long code and secrets are kept. Everything blocks."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records.jobs import Jobs
from tpu_tui.ops.records.mirror import MIRROR
from tpu_tui.ops.records.runs import Run, RunSpec, all_runs_folder
from tpu_tui.remote.deploys.store import (
    DELETED,
    Blobs,
    StoredDeploy,
    digests_in,
    read_deploy,
    store_folders,
    write_deploy,
)
from tpu_tui.storage import state_dir, try_flock

# Of runs that are over, and of TPUs that were deleted.
KEPT_SECONDS = 30 * 86400
KEPT_RUNS = 200
KEPT_BYTES = 1_000_000_000
_RECORDS_KEPT_SECONDS = 366 * 86400
_PRUNE_EVERY = 3600
Code = Mapping[str, StoredDeploy]  # by the name of each slice


def describing(spec: RunSpec, code: Code) -> RunSpec:
    """The spec, with what people may see of its code."""
    first = next(iter(code.values()))
    return replace(
        spec,
        command=first.shown_run,
        env=first.recipe.plain_env,
        commit=first.commit,
        dirty=first.dirty,
        folder=first.recipe.folder,
        recipe=first.recipe.name,
    )


def freeze(run: Run, code: Code) -> None:
    for name, snapshot in code.items():
        write_deploy(run.folder / "code" / f"{name}.json", replace(snapshot, run=run.id))


def frozen_code(run: Run, name: str) -> StoredDeploy:
    """A run that waits in a queue has one copy, under its own name, for whichever TPU it gets."""
    path = run.folder / "code" / f"{run.spec.name if run.spec.parallel else name}.json"
    if not path.exists():
        raise TpuTuiError(f"The code of run {run.id} is no longer kept.", "Deploy again from the folder.")
    if isinstance(snapshot := read_deploy(path)[1], TpuTuiError):
        raise snapshot
    return snapshot


def drop_secrets(run_folder: Path) -> None:
    shutil.rmtree(run_folder / "code" / "secrets", ignore_errors=True)


@contextmanager
def storing_code() -> Iterator[None]:
    """Around all that lies between copying files in and recording who needs them."""
    with explaining_disk_trouble(), Blobs().in_use():
        yield


@contextmanager
def explaining_disk_trouble() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # that is the output, not the disk
        raise
    except OSError as error:
        raise TpuTuiError(
            f"Cannot keep a copy of the code in {state_dir()}: {error.strerror}.",
            "Make room on that disk, and check that you may write there.",
        ) from error


def prune(jobs: Jobs, *, at_once: bool = False) -> None:
    """Remove what nothing needs. It never raises, and does nothing while code is being stored."""
    blobs, stamp = Blobs(), state_dir() / "code.pruned"
    with suppress(OSError, TpuTuiError):  # a record that cannot be read may need any blob
        if not at_once and stamp.exists() and 0 <= _age(stamp) < _PRUNE_EVERY:
            return
        if (lock := try_flock(blobs.lock_file)) is None:
            return
        try:
            stamp.touch(0o600)
            sizes = blobs.sizes()
            for name in sizes.keys() - _prune_deploys() - _prune_runs(jobs, sizes):
                (blobs.folder / name).unlink()
        finally:
            os.close(lock)


def _prune_deploys() -> set[str]:
    """The blobs that the rest need."""
    needed: set[str] = set()
    for folder in store_folders():
        if (folder / DELETED).exists() and _age(folder / DELETED) > KEPT_SECONDS:
            shutil.rmtree(folder)
        needed.update(*map(digests_in, folder.glob("recipe-*.json")))
    return needed


def _prune_runs(jobs: Jobs, sizes: Mapping[str, int]) -> set[str]:
    """The blobs that the rest need."""
    tasks = [progress for job in jobs.everywhere() if not job.plan.parent for progress in job.tasks]
    wanted = {run for progress in tasks if not progress.closed for run in progress.run_ids}
    if problems := jobs.unreadable():
        raise problems[0]
    needed: set[str] = set()
    spare: set[str] = set()
    for number, code in enumerate(
        sorted(all_runs_folder().glob("*/*/code"), key=lambda code: _age(code.parent))
    ):
        digests = set[str]().union(*map(digests_in, code.glob("*.json")))
        if code.parent.name in wanted:
            needed |= digests
            continue
        drop_secrets(code.parent)
        recent = number < KEPT_RUNS and _age(code.parent) < KEPT_SECONDS
        if recent and sum(sizes.get(name, 0) for name in spare | digests) <= KEPT_BYTES:
            spare |= digests
        else:
            shutil.rmtree(code.parent / MIRROR, ignore_errors=True)
            shutil.rmtree(code)
    for folder in all_runs_folder().glob("*/*"):
        if folder.name not in wanted and _age(folder) > _RECORDS_KEPT_SECONDS:
            shutil.rmtree(folder)
    return needed | spare


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
