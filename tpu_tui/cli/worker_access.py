"""Commands that log in to workers and look after their chips."""

import os
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tpu_tui.cli.common import (
    command,
    confirm,
    dry_run_option,
    emit,
    force_option,
    format_option,
    report,
    say,
    yes_option,
)
from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.ops.session import Session
from tpu_tui.text import shell_comment, shell_word, short_duration

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.status import RunStatus
    from tpu_tui.remote.telemetry.readings import Holder, Usage, WorkerChips

T = TypeVar("T")


def with_workbench(session: Session, work: Callable[["Workbench"], Awaitable[T]]) -> T:
    import asyncio
    import getpass

    with bulk_import():
        from tpu_tui.ops.workers.workbench import Workbench

    async def ask(prompt: str) -> str | None:
        try:
            return getpass.getpass(f"{prompt}: ") if sys.stdin.isatty() else None
        except EOFError:
            return None

    async def main() -> T:
        async with Workbench(session, ask_passphrase=ask) as bench:
            return await work(bench)

    return asyncio.run(main())


@command("ssh")
@click.argument("tpu")
@click.argument("words", nargs=-1, metavar="[-- SSH_ARGUMENTS]")
@click.option("--worker", type=click.IntRange(0), default=0, metavar="N", help="Which worker; 0 by default.")
def ssh(session: Session, tpu: str, words: tuple[str, ...], worker: int) -> None:
    """Open a shell on one worker."""
    target = session.find_one(tpu)
    argv = with_workbench(session, lambda bench: bench.shell_argv(target, worker))
    try:
        os.execvp(argv[0], [*argv, *words])
    except OSError as error:
        raise TpuTuiError(f"Cannot start ssh: {error.strerror}.", "Install an OpenSSH client.") from error


@command("ssh-config")
@click.argument("tpus", nargs=-1, metavar="[TPU...]")
def ssh_config(session: Session, tpus: tuple[str, ...]) -> None:
    """Print Host entries for ssh and editors; by default, for every ready TPU."""
    problems: list[TpuTuiError] = []
    if tpus:
        targets = session.find(tpus)
    else:
        fleet = session.fleet()
        targets = [tpu for tpu in fleet.tpus if tpu.state == "READY" and not tpu.legacy]
        problems += filter(None, [fleet.problem()])
    text, left_out = with_workbench(session, lambda bench: bench.host_entries(targets))
    click.echo(text, nl=False)
    for problem in problems + left_out:
        report(problem)
    sys.exit(bool(problems or left_out))


@command("chips")
@click.argument("tpu")
@format_option
def chips(session: Session, tpu: str, format: str) -> None:
    """Show each worker's chip use, load, memory and disk, and who holds the chips."""
    from tpu_tui.remote.telemetry.readings import diagnose

    async def read(bench: "Workbench") -> tuple[list["WorkerChips"], "RunStatus"]:
        return await bench.chips(target), await bench.status(target)

    target = session.find_one(tpu)
    workers, status = with_workbench(session, read)
    records = list(map(_chips_record if format == "json" else _chips_row, workers))
    emit(format, records, ["worker", "duty", "hbm_gib", "load", "memory", "disk", "holders"])
    if (verdict := diagnose(workers, status)) == "stalled":
        say(
            f"The run looks stalled: its chips are idle, and silent for {short_duration(status.silent or 0)}."
        )
    elif verdict == "idle":
        say(f"{target.name} is idle.")
    sys.exit(_report_errors({worker.worker: worker.error for worker in workers}))


@command("free")
@click.argument("tpu")
@yes_option
@force_option
@dry_run_option
def free(session: Session, tpu: str, yes: bool, force: bool, dry_run: bool) -> None:
    """End the processes that hold the chips, and remove libtpu's stale lock file."""
    from tpu_tui.remote.deploys.preview import gcloud_ssh

    target, lockfile = session.find_one(tpu, certain=True), session.settings.libtpu_lockfile
    if not dry_run:
        session.guard(target.ref, force=force)
    workers = with_workbench(session, lambda bench: bench.chips(target))
    holders = [holder for worker in workers for holder in worker.holders]
    unread = {worker.worker: worker.error for worker in workers if worker.disk is None}
    if dry_run:
        path = f"~/{shell_word(lockfile[2:])}" if lockfile.startswith("~/") else shell_word(lockfile)
        click.echo("set -e")
        for holder in holders:
            click.echo(shell_comment(_holder_words(holder)))
            click.echo(gcloud_ssh(session.settings, target, f"sudo kill {holder.pid}", str(holder.worker)))
        click.echo(gcloud_ssh(session.settings, target, f"sudo rm -f {path}"))
        sys.exit(_report_errors(unread))
    if holders:
        say("\n".join(map(_holder_words, holders)))
        confirm(f"End {'this process' if len(holders) == 1 else f'these {len(holders)} processes'}?", yes)
    else:
        say("No process was found holding the chips.")
    results = with_workbench(session, lambda bench: bench.free(target, holders, force=force))
    for freed in results:
        done = [f"ended {pid}" for pid in freed.ended] + [f"removed {lockfile}"] * freed.lock_removed
        if done:
            say(f"[{freed.worker}] {', '.join(done)}")
        for holder in freed.remaining:
            say(f"Still held by {_holder_words(holder)}")
    _report_errors({freed.worker: freed.error for freed in results})
    sys.exit(not all(freed.ok for freed in results))


def _report_errors(errors: dict[int, str]) -> bool:
    from tpu_tui.remote.failures import combined

    if failed := {worker: TpuTuiError(error) for worker, error in errors.items() if error}:
        report(combined("Not every worker answered", failed))
    return bool(failed)


def _holder_words(holder: "Holder") -> str:
    return f"worker {holder.worker}, PID {holder.pid}, owner {holder.user}: {holder.command}"


def _chips_record(worker: "WorkerChips") -> dict[str, Any]:
    def sizes(usage: "Usage | None") -> dict[str, int] | None:
        return usage._asdict() if usage else None

    listed = [{"duty": chip.duty, "hbm": sizes(chip.hbm)} for chip in worker.chips or ()]
    return vars(worker) | {
        "chips": listed or None,
        "memory": sizes(worker.memory),
        "disk": sizes(worker.disk),
        "holders": [{"pid": one.pid, "user": one.user, "command": one.command} for one in worker.holders],
        "error": worker.error or None,
    }


def _chips_row(worker: "WorkerChips") -> dict[str, Any]:
    from tpu_tui.remote.telemetry.readings import percent_used

    def share(usage: "Usage | None") -> str | None:
        return None if (percent := percent_used(usage)) is None else f"{percent:.0f}%"

    chips = worker.chips or ()
    hbm = (f"{chip.hbm.used / 2**30:.1f}/{chip.hbm.total / 2**30:.0f}" if chip.hbm else "-" for chip in chips)
    return {
        "worker": worker.worker,
        "duty": " ".join("-" if chip.duty is None else f"{chip.duty:.0f}%" for chip in chips)
        or worker.why_no_chips,
        "hbm_gib": " ".join(hbm),
        "load": None if worker.load is None else f"{worker.load:.1f}",
        "memory": share(worker.memory),
        "disk": share(worker.disk),
        "holders": ", ".join(f"{one.user} {one.pid} {one.command[:40]}" for one in worker.holders),
    }
