"""A run's results: bringing them home, and what else it wrote. Raises only TpuTuiError."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tpu_tui.model import Tpu
from tpu_tui.ops.workers.transfers import take_from_each
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import combined
from tpu_tui.remote.transfer.fetch import ResultsPull
from tpu_tui.remote.transfer.paths import wanted_paths
from tpu_tui.remote.transfer.pull import finish_in_thread
from tpu_tui.text import one_line

_MOST_NAMED = 5
_SEARCH_SECONDS = 60


@dataclass(frozen=True)
class Fetched:
    missing: tuple[str, ...] = ()  # no worker has the path
    empty: tuple[str, ...] = ()  # it is there, but holds no file that this run wrote
    notes: tuple[str, ...] = ()


async def fetch_results(
    bench: Workbench,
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
    if not paths:
        return Fetched()
    pod = await bench.pod(tpu)
    job = ResultsPull(wanted_paths(paths, folder), to, tpu.id, run, only_new)
    async with job.turn():
        listings = await take_from_each(bench, pod, job, range(len(pod.links)), lambda number: number > 0)
        await finish_in_thread(lambda: job.clear_the_rest(listings))
    missing = [path for path in job.paths if all(path in each.missing for each in listings)]
    fruitful = {path for each in listings for path, name in each.matches if name in each.written}
    empty = [path for path in job.paths if path not in missing and path not in fruitful]
    return Fetched(tuple(p.typed for p in missing), tuple(p.typed for p in empty), tuple(job.notes))


async def written_by(bench: Workbench, tpu: Tpu, *, folder: str, run: str) -> list[str]:
    """Some of what the run created or changed on any worker. Empty only if it wrote nothing."""

    async def ask(link: Link) -> list[str]:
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
