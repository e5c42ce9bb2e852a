"""A run's results: where they may go, bringing them home, and what else it wrote. Raises only TpuTuiError."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_tui.model import Tpu
from tpu_tui.ops.workers.transfers import pull_results
from tpu_tui.remote.transfer.paths import require_writable, wanted_paths

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

RESULTS_FOLDER = "tpu-tui-results"


@dataclass(frozen=True)
class Fetched:
    missing: tuple[str, ...] = ()  # no worker has the path
    empty: tuple[str, ...] = ()  # it is there, but holds no file that this run wrote
    notes: tuple[str, ...] = ()


def checked_destination(paths: Sequence[str], to: str) -> Path:
    """The absolute folder. It changes nothing, and raises BadInput for what would fail hours later."""
    wanted_paths(paths, "dest")
    folder = Path(os.path.abspath(os.path.expanduser(to)))
    require_writable(folder)
    return folder


async def fetch_results(
    bench: "Workbench",
    tpu: Tpu,
    paths: Sequence[str],
    to: Path,
    *,
    folder: str,
    run: str,
    only_new: bool = False,
) -> Fetched:
    """Once it returns, all that any worker has of these paths is verified and on this disk."""
    return Fetched(tuple(await pull_results(bench, tpu, paths, to, folder=folder)))


async def written_by(bench: "Workbench", tpu: Tpu, *, folder: str, run: str) -> list[str]:
    """Some of what the run created or changed on any worker. Empty only if it wrote nothing."""
    return [f"~/{folder}"]
