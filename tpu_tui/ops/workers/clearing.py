"""Taking what an earlier run wrote out of a later one's way, so that it neither reads nor overwrites that."""

from collections.abc import Sequence

from tpu_tui.model import Tpu
from tpu_tui.ops.records.runs import Run, Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.evidence import whose
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.runs import GRACE_SECONDS, worker_run
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import combined
from tpu_tui.remote.transfer.paths import wanted_paths


async def clear_after(
    link: Link,
    last: Run,
    pulled: Sequence[str],
    folder: str,
    *,
    whole: bool = True,
    pulled_may_go: bool = False,
    rest_may_go: bool = False,
) -> bool:
    """What may not go is set aside. Unless `whole`, only the `pulled` paths are looked at.

    Whether the folder is then as it was before that run.
    """
    wanted = [(path.name, path.places) for path in wanted_paths(pulled, folder)]
    may_go = {"pulled_may_go": pulled_may_go, "rest_may_go": rest_may_go}
    return bool(
        await link.ask(
            "clear_after",
            run=last.id,
            folder=folder if whole else "",
            wanted=wanted,
            own_setup=last.spec.own_setup and bool(last.spec.parallel),
            **may_go,
        )
    )


async def make_way(session: Session, bench: Workbench, run: Run, tpu: Tpu) -> None:
    """Before a rerun, or a run of a queue, first starts on a TPU that another job's run has had.

    It removes nothing, since the copy here of those results may have gone by now.
    """
    spec, runs = run.spec, Runs(session.settings)
    if not ((spec.rerun_of or spec.parallel) and spec.replaces) or run.status.starts:
        return
    first = runs.get(spec.rerun_of) if runs.has(spec.rerun_of) and not spec.sweep else None

    async def on(link: Link) -> None:
        await link.connect(session.settings.ssh_wait)
        worker = worker_run(link.number, await link.ask("status", devices=session.settings.worker_devices))
        if not (worker.tag and runs.has(worker.tag.run) and whose(session, run, worker) == "earlier"):
            return
        if (last := runs.get(worker.tag.run)).spec.job == spec.job:  # its lane has seen to that
            return
        await link.ask("stop", outcome="replaced", grace=GRACE_SECONDS, only=worker.run)
        # Any other run may have made this one's input.
        alike = last.spec.command == spec.command or last.spec.sweep == spec.sweep != ""
        await clear_after(
            link, last, spec.terms.pull, spec.folder, whole=alike and last.spec.folder == spec.folder
        )
        if first and first.id != last.id and first.status.machine.id == run.status.machine.id:
            await clear_after(link, first, spec.terms.pull, spec.folder)

    if errors := (await (await bench.pod(tpu)).each(on))[1]:
        raise combined(f"Cannot set aside what an earlier run wrote on {tpu.name}", errors)
