"""Commands that look after the chips."""

import sys
from typing import TYPE_CHECKING, Any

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
from tpu_tui.cli.worker_access import find_group, finish, on_each, with_workbench
from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers import freeing
from tpu_tui.ops.workers.freeing import FreePlan, unanswered
from tpu_tui.remote.deploys.preview import gcloud_ssh
from tpu_tui.remote.logs.buffer import prefix
from tpu_tui.remote.status import RunStatus
from tpu_tui.remote.telemetry.readings import Usage, WorkerChips, diagnose, percent_used
from tpu_tui.text import shell_comment, shell_word, short_duration

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_COLUMNS = ["worker", "duty", "hbm_gib", "load", "memory", "disk", "holders"]


@command("chips")
@click.argument("tpu")
@format_option
def chips(session: Session, tpu: str, format: str) -> None:
    """Show each worker's chip use, load, memory and disk, and who holds the chips."""

    async def read(bench: "Workbench", member: Tpu) -> tuple[list[WorkerChips], RunStatus]:
        return await bench.chips(member), await bench.status(member)

    def record(member: Tpu, worker: WorkerChips) -> dict[str, Any]:
        if format == "json":
            return _chips_record(worker) | {"name": member.name, "zone": member.zone}
        return _chips_row(worker) | {"name": group.label(member)}

    group = find_group(session, tpu)
    outcomes, problems = on_each(session, group, read), []
    if records := [
        record(member, each) for member, (workers, _) in outcomes.results.items() for each in workers
    ]:
        emit(format, records, _COLUMNS if len(group.members) == 1 else ["name", *_COLUMNS])
    for member, (workers, status) in outcomes.results.items():
        label = group.label(member)
        if strays := [holder.words(label) for worker in status.workers for holder in worker.strays]:
            lines = [f"Held by something that is not the run: {words}" for words in strays]
            say("\n".join([*lines, f"To end what holds the chips: tpu-tui free {shell_word(member.name)}"]))
        if (verdict := diagnose(workers, status)) == "stalled":
            run, silent = f"The run on {label}" if label else "The run", short_duration(status.silent or 0)
            say(f"{run} looks stalled: its chips are idle, and silent for {silent}.")
        elif verdict == "idle":
            say(f"{label or member.name} is idle.")
        problems += unanswered(group, member, {worker.worker: worker.error for worker in workers})
    for problem in problems:
        report(problem)
    finish(outcomes, failed=bool(problems))


@command("free")
@click.argument("tpu")
@yes_option
@force_option
@dry_run_option
def free(session: Session, tpu: str, yes: bool, force: bool, dry_run: bool) -> None:
    """End the processes that hold the chips, and remove libtpu's stale lock file."""

    async def look(bench: "Workbench", member: Tpu) -> list[WorkerChips]:
        if not dry_run:  # nobody is asked to agree to what a guard would then refuse
            await bench.guard(member, force=force)
        return await bench.chips(member)

    group = find_group(session, tpu, certain=True)
    plan = freeing.FreePlan(on_each(session, group, look))
    if not plan.holders:
        finish(plan.readings)
    if dry_run:
        click.echo("\n".join(_free_script(session, plan)))
        for problem in plan.unread:
            report(problem)
        finish(plan.readings, failed=bool(plan.unread))
    if lines := plan.lines:
        say("\n".join(lines))
        confirm(f"End {'this process' if len(lines) == 1 else f'these {len(lines)} processes'}?", yes)
    else:
        say("No process was found holding the chips.")
    result = with_workbench(session, lambda bench: freeing.free_chips(bench, plan, force=force))
    for member, workers in result.freed.results.items():
        for freed in workers:
            done = [f"ended {pid}" for pid in freed.ended]
            if freed.lock_removed:
                done.append(f"removed {session.settings.libtpu_lockfile}")
            if done:
                say(prefix(freed.worker, group.label(member)) + ", ".join(done))
    for problem in result.problems:
        report(problem)
    sys.exit(max(result.freed.exit_code, int(bool(result.problems))))


def _free_script(session: Session, plan: FreePlan) -> list[str]:
    settings, lockfile = session.settings, session.settings.libtpu_lockfile
    path = f"~/{shell_word(lockfile[2:])}" if lockfile.startswith("~/") else shell_word(lockfile)
    lines = ["set -e"]
    for member, holders in plan.holders.items():
        for holder in holders:
            lines.append(shell_comment(holder.words(plan.readings.group.label(member))))
            lines.append(gcloud_ssh(settings, member, f"sudo kill {holder.pid}", str(holder.worker)))
        lines.append(gcloud_ssh(settings, member, f"sudo rm -f {path}"))
    return lines


def _chips_record(worker: WorkerChips) -> dict[str, Any]:
    def sizes(usage: Usage | None) -> dict[str, int] | None:
        return usage._asdict() if usage else None

    listed = [{"duty": chip.duty, "hbm": sizes(chip.hbm)} for chip in worker.chips or ()]
    return vars(worker) | {
        "chips": listed or None,
        "memory": sizes(worker.memory),
        "disk": sizes(worker.disk),
        "holders": [{"pid": one.pid, "user": one.user, "command": one.command} for one in worker.holders],
        "error": worker.error or None,
    }


def _chips_row(worker: WorkerChips) -> dict[str, Any]:
    def share(usage: Usage | None) -> str | None:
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
