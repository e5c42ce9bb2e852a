"""Commands that run things on workers and show their output."""

import shlex
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import click

from tpu_tui.cli.common import command, confirm, dry_run_option, force_option, say, yes_option
from tpu_tui.cli.ssh_flags import gcloud_ssh_flags
from tpu_tui.cli.worker_access import find_group, finish, on_each
from tpu_tui.cli.worker_output import conclude, folding_log, printing_log
from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import is_glob
from tpu_tui.loading import bulk_import
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.runs.opening import wait_for_first_run
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.preludes import shown_with_prelude
from tpu_tui.remote.deploys.preview import gcloud_ssh
from tpu_tui.remote.failures import name_workers
from tpu_tui.remote.logs.buffer import prefix
from tpu_tui.remote.logs.pieces import Extent
from tpu_tui.remote.status import parse_workers
from tpu_tui.text import shell_comment

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

worker_option = click.option("--worker", default="all", metavar="W", help="all (the default), 0, 1,4 or 1-3.")


@command("run")
@click.argument("tpu")
@click.argument("words", nargs=-1, metavar="-- CMD")
@worker_option
@click.option("--command", "line", hidden=True)
@dry_run_option
@gcloud_ssh_flags
def run(
    session: Session, tpu: str, words: tuple[str, ...], worker: str, line: str | None, dry_run: bool
) -> None:
    """Run a shell command on the workers.

    One argument is a line for the shell. Several are a program and its arguments, passed as they are.
    """

    if bool(words) == (line is not None):
        raise BadInput("run takes one command.", f"Write it like: tpu-tui run {tpu} -- hostname")
    shell_command = line if line is not None else words[0] if len(words) == 1 else shlex.join(words)
    group = find_group(session, tpu, certain=True)
    if dry_run:
        script = ["set -e"]
        for member in group.members:
            numbers = parse_workers(worker, member.worker_count)
            chosen = "all" if len(numbers) == member.worker_count else ",".join(map(str, numbers))
            shown = shown_with_prelude(session.settings, member.ref, shell_command)
            script.append(gcloud_ssh(session.settings, member, shown, chosen))
        click.echo("\n".join(script))
        return

    async def on(bench: "Workbench", member: Tpu) -> dict[int, int | None]:
        return await bench.run(member, shell_command, worker, log=printing_log(member=group.label(member)))

    outcomes = on_each(session, group, on)
    for member, codes in outcomes.results.items():
        start = prefix(None, group.label(member))
        for code in dict.fromkeys(codes.values()):
            workers = name_workers(number for number in codes if codes[number] == code)
            say(f"{start}{workers}: {'no exit code' if code is None else f'exit code {code}'}")
    finish(outcomes, failed=any(set(codes.values()) != {0} for codes in outcomes.results.values()))


@command("logs")
@click.argument("tpu")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends; exit 1 unless it succeeds.")
@worker_option
@click.option("--search", default="", metavar="TEXT", help="Only lines that contain this, in any case.")
@click.option("--fold", is_flag=True, help="Print once, after x32, a line that 32 workers print.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start at each worker's last N lines.")
@click.option("--previous", is_flag=True, help="The run before the latest.")
@click.option("--timestamps", is_flag=True, help="Put before each line when it was written, in UTC.")
def logs(
    session: Session,
    tpu: str,
    follow: bool,
    worker: str,
    search: str,
    fold: bool,
    tail: int | None,
    previous: bool,
    timestamps: bool,
) -> None:
    """Print the detached run's output, from all workers.

    If the TPU is gone or out of reach, it prints the copy that launch or babysit brought home.
    """
    with bulk_import():
        from tpu_tui.ops.workers.past_logs import RunLogs, find_logged

    if fold and follow:
        raise BadInput(
            "--fold cannot go with --follow, since a printed count cannot grow.",
            "Leave one out, or follow it folded in the app: press l, then f.",
        )

    async def read(bench: "Workbench", member: Tpu) -> bool:
        label, runs = group.label(member), RunLogs(session, bench, member, worker)
        with ExitStack() as stack:
            if fold:
                log = stack.enter_context(folding_log(search, label, timestamps))
            else:
                log = printing_log("", search, label, timestamps)
            if previous:
                status = await runs.previous(log, Extent(tail))
            else:
                status = await runs.latest(log, Extent(tail), follow=follow)
        return conclude(status, log, label, copied=runs.copy is not None)

    all_began = wait_for_first_run(session, tpu, say) if follow and not previous else True
    group = Group(tuple(find_logged(session, tpu)))
    outcomes = on_each(session, group, read)
    finish(outcomes, failed=follow and not (all_began and all(outcomes.results.values())))


@command("kill")
@click.argument("tpu")
@force_option
@dry_run_option
@yes_option
def kill(session: Session, tpu: str, force: bool, dry_run: bool, yes: bool) -> None:
    """End the detached run, and every process that it started."""
    group = find_group(session, tpu, certain=True)
    if dry_run:
        plan = "Would end the run on every worker of {}. gcloud has no such command."
        click.echo("\n".join(["set -e", *(shell_comment(plan.format(each.ref)) for each in group.members)]))
        return
    if len(group.members) > 1 and is_glob(tpu) and sys.stdin.isatty():  # a glob may fit more than was meant
        confirm(f"End the runs on {', '.join(map(group.label, group.members))}?", yes)
    outcomes = on_each(session, group, lambda bench, member: bench.kill(member, force=force))
    for member, killed in outcomes.results.items():
        label = group.label(member)
        if killed:
            say(f"Killed the run on {name_workers(killed)}{f' of {label}' if label else ''}.")
        else:
            hint = f"To see what holds the chips: tpu-tui chips {label or tpu}"
            say(f"Nothing of ours is running on {label or member.name}. {hint}")
    finish(outcomes)
