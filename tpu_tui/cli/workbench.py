"""Commands that run things on workers and show their output."""

import sys
from collections.abc import Awaitable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import click

from tpu_tui.cli.common import command, dry_run_option, force_option, say
from tpu_tui.cli.deploy import deploy
from tpu_tui.cli.worker_access import chips, free, ssh, ssh_config, with_workbench
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.ops.session import Session
from tpu_tui.remote.failures import name_workers
from tpu_tui.text import shell_comment

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.status import RunStatus

worker_option = click.option("--worker", default="all", metavar="W", help="all (the default), 0, 1,4 or 1-3.")


@command("run")
@click.argument("tpu")
@click.argument("words", nargs=-1, required=True, metavar="-- CMD")
@worker_option
@dry_run_option
def run(session: Session, tpu: str, words: tuple[str, ...], worker: str, dry_run: bool) -> None:
    """Run a shell command on the workers.

    One argument is a line for the shell. Several are a program and its arguments, passed as they are.
    """
    import shlex

    from tpu_tui.cli.worker_output import printing_log
    from tpu_tui.remote.deploys.preview import gcloud_ssh
    from tpu_tui.remote.status import parse_workers

    target, line = session.find_one(tpu, certain=True), words[0] if len(words) == 1 else shlex.join(words)
    if dry_run:
        numbers = parse_workers(worker, target.worker_count)
        chosen = "all" if len(numbers) == target.worker_count else ",".join(map(str, numbers))
        click.echo(f"set -e\n{gcloud_ssh(session.settings, target, line, chosen)}")
        return
    codes = with_workbench(session, lambda bench: bench.run(target, line, worker, log=printing_log()))
    for code in dict.fromkeys(codes.values()):
        workers = name_workers(number for number in codes if codes[number] == code)
        say(f"{workers}: {'no exit code' if code is None else f'exit code {code}'}")
    sys.exit(any(code != 0 for code in codes.values()))


@command("logs")
@click.argument("tpu")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends; exit 1 unless it succeeds.")
@worker_option
@click.option("--search", default="", metavar="TEXT", help="Only lines that contain this, in any case.")
@click.option("--fold", is_flag=True, help="Print once, after x32, a line that 32 workers print.")
def logs(session: Session, tpu: str, follow: bool, worker: str, search: str, fold: bool) -> None:
    """Print the detached run's output, from all workers."""
    from tpu_tui.cli.worker_output import conclude, folding_log, printing_log

    if fold and follow:
        raise BadInput(
            "--fold cannot go with --follow, since a printed count cannot grow.",
            "Leave one out, or follow it folded in the app: press l, then f.",
        )

    def read(bench: "Workbench") -> Awaitable["RunStatus"]:
        if follow:
            return bench.follow(target, log, workers=worker, forever=False)
        return bench.logs(target, log, workers=worker)

    target = session.find_one(tpu)
    with folding_log(search) if fold else nullcontext(printing_log(search=search)) as log:
        status = with_workbench(session, read)
    if not status.summary:
        raise TpuTuiError(
            f"{target.name} has had no run.", f"Start one: tpu-tui deploy {target.name} --run CMD"
        )
    sys.exit(not conclude(status, log) and follow)


@command("kill")
@click.argument("tpu")
@force_option
@dry_run_option
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)
def kill(session: Session, tpu: str, force: bool, dry_run: bool) -> None:
    """End the detached run, and every process that it started."""
    target = session.find_one(tpu, certain=True)
    if dry_run:
        plan = f"Would end the run on every worker of {target.ref}. gcloud has no such command."
        click.echo(f"set -e\n{shell_comment(plan)}")
    elif killed := with_workbench(session, lambda bench: bench.kill(target, force=force)):
        say(f"Killed the run on {name_workers(killed)}.")
    else:
        say(f"Nothing of ours is running on {target.name}. To see what holds the chips: tpu-tui chips {tpu}")


COMMANDS = [deploy, run, logs, kill, ssh, ssh_config, chips, free]
