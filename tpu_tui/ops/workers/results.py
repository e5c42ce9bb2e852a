"""A run's results: where they may go, bringing them home, and what else it wrote. Raises only TpuTuiError."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_tui.errors import BadInput
from tpu_tui.model import Tpu
from tpu_tui.remote.failures import combined
from tpu_tui.remote.transfer.paths import WORKER_FOLDER, require_writable, wanted_paths
from tpu_tui.remote.worker.listing import has_wildcard
from tpu_tui.text import one_line

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.ssh.pod import Link

_MOST_NAMED = 5
_SEARCH_SECONDS = 60


@dataclass(frozen=True)
class Fetched:
    missing: tuple[str, ...] = ()  # no worker has the path
    empty: tuple[str, ...] = ()  # it is there, but holds no file that this run wrote
    notes: tuple[str, ...] = ()


def checked_destination(paths: Sequence[str], to: str) -> Path:
    """The absolute folder. It changes nothing, and raises BadInput for what would fail hours later."""
    here = Path.cwd()
    wanted = wanted_paths(paths, here.name or "dest")  # where the code goes, unless a recipe says otherwise
    require_writable(typed := Path(to if "\0" in to else os.path.expanduser(to)))
    folder = Path(os.path.abspath(typed))
    if str(typed).startswith("~"):
        raise BadInput(f"There is no home folder {typed.parts[0]}.", "Choose another folder with --to.")
    require_writable(folder)
    if not folder.is_dir():
        return folder
    if not os.access(folder, os.R_OK):
        raise BadInput(f"{folder} is not a folder that you can read.", "Choose another with --to.")
    workers = [folder / name for name in os.listdir(folder) if WORKER_FOLDER.fullmatch(name)]
    names = [path.name for path in wanted if not has_wildcard(path.name)]
    for place in [*workers, *(above / name for above in (folder, *workers) for name in names)]:
        if os.path.islink(place) or os.path.ismount(place):
            problem = "is a link or a mount, which results cannot take the place of"
        elif here.is_relative_to(os.path.realpath(place)):
            problem = "holds the working folder, which would have to make way for the results"
        else:
            require_writable(place if place in workers else folder)
            continue
        raise BadInput(one_line(f"{place} {problem}."), "Choose another folder with --to.")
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
    """Once it returns, all that any worker has of these paths is verified and on this disk.

    Worker 0's go to `to/BASENAME`, and the others' to `to/worker-N/BASENAME`.
    """
    # These load SSH, which a plan has no use for.
    from tpu_tui.ops.workers.transfers import take_from_each
    from tpu_tui.remote.transfer.fetch import Fetch
    from tpu_tui.remote.transfer.pull import to_the_end

    if not paths:
        return Fetched()
    pod = await bench.pod(tpu)
    job = Fetch(wanted_paths(paths, folder), to, tpu.id, run, only_new)
    async with job.turn():
        listings = await take_from_each(bench, pod, job, range(len(pod.links)), lambda number: number > 0)
        await to_the_end(lambda: job.clear_the_rest(listings))
    missing = [path for path in job.paths if all(path in each.missing for each in listings)]
    fruitful = {path for each in listings for path, name in each.matches if name in each.written}
    empty = [path for path in job.paths if path not in missing and path not in fruitful]
    return Fetched(tuple(p.typed for p in missing), tuple(p.typed for p in empty), tuple(job.notes))


async def written_by(bench: "Workbench", tpu: Tpu, *, folder: str, run: str) -> list[str]:
    """Some of what the run created or changed on any worker. Empty only if it wrote nothing."""

    async def ask(link: "Link") -> list[str]:
        await link.connect(bench.patience(tpu))
        names = await link.ask(
            "written_by", folder=folder, run=run, most=_MOST_NAMED, seconds=_SEARCH_SECONDS
        )
        return [one_line(str(name)) for name in names]

    answers, errors = await (await bench.pod(tpu)).each(ask)
    found = list(dict.fromkeys(name for names in answers.values() for name in names))
    if errors and not found:
        raise combined(f"Cannot tell what the run wrote on {tpu.name}", errors)
    return found[:_MOST_NAMED]
