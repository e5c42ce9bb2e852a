"""Commands that move files and ports between this machine and the workers."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tpu_tui.cli.common import command, dry_run_option, force_option, say
from tpu_tui.cli.log_printing import footer, on_terminal
from tpu_tui.cli.workers import find_group, finish, on_each, with_workbench
from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.groups import Outcomes
from tpu_tui.remote.transfer.paths import Transfer, parse_ports, wanted_paths
from tpu_tui.text import printable, shell_comment, shell_line

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_BAR_WIDTH = 24
paths_argument = click.argument("paths", nargs=-1, required=True, metavar="PATH...")


@command("push")
@click.argument("tpu")
@paths_argument
@click.option(
    "--to", default=".", metavar="DIR", help="By default, where the last deploy went, or else home."
)
@force_option
@dry_run_option
def push(session: Session, tpu: str, paths: tuple[str, ...], to: str, force: bool, dry_run: bool) -> None:
    """Copy files or folders to every worker. The run is left alone."""
    from tpu_tui.ops.workers import transfers
    from tpu_tui.remote.transfer.push import local_matches

    names = [name for name, _ in local_matches(paths)]
    group = find_group(session, tpu, certain=True)
    if dry_run:
        plan = f"Would copy {shell_line(names)} to {shell_line([to])} on every worker of"
        click.echo("\n".join(["set -e", *(shell_comment(f"{plan} {each.ref}.") for each in group.members)]))
        return

    async def send(bench: "Workbench", member: Tpu) -> Transfer:
        return await transfers.push(bench, member, paths, to, force=force, on_progress=_bar(member.name))

    _conclude(on_each(session, group, send), "Pushed", lambda member: f"to {member.name}")


@command("pull")
@click.argument("tpu")
@paths_argument
@click.option("--to", default=".", metavar="DIR", help="The folder to put them in. By default, this one.")
@click.option("--worker", default="0", metavar="W", help="0 (the default), all, 1,4 or 1-3.")
def pull(session: Session, tpu: str, paths: tuple[str, ...], to: str, worker: str) -> None:
    """Copy files or folders from a worker to this machine.

    A relative path starts where the last deploy went, or else at home. Quote a glob. Files from several
    workers go to DIR/worker-N, and those from several TPUs to DIR/NAME.
    """
    from tpu_tui.ops.workers import transfers

    wanted_paths(paths, "dest")  # refuses bad paths before anything is looked up
    group = find_group(session, tpu)

    def folder(member: Tpu) -> Path:
        return Path(os.path.expanduser(to), group.label(member))

    async def fetch(bench: "Workbench", member: Tpu) -> Transfer:
        bar = _bar(member.name)
        return await transfers.pull(bench, member, paths, folder(member), workers=worker, on_progress=bar)

    outcomes = on_each(session, group, fetch)
    _conclude(outcomes, "Pulled", lambda member: f"from {member.name} into {folder(member).absolute()}")


@command("forward")
@click.argument("tpu")
@click.argument("ports", metavar="PORT[:LOCAL]")
@click.option("--worker", default="0", metavar="N", help="Which worker; 0 by default.")
def forward(session: Session, tpu: str, ports: str, worker: str) -> None:
    """Open a worker's port on this machine's loopback, until Ctrl-C."""
    from tpu_tui.ops.workers import transfers

    parsed, target = parse_ports(ports), session.find_one(tpu)

    async def keep_open(bench: "Workbench") -> None:
        async with transfers.forward(bench, target, parsed, worker=worker, on_news=say) as url:
            click.echo(url)
            say(f"That leads to port {parsed.remote} of {target.name}, worker {worker}. Ctrl-C ends it.")
            await asyncio.Event().wait()

    try:
        with_workbench(session, keep_open)
    except KeyboardInterrupt:
        say("\nStopped forwarding.")


def _bar(name: str) -> Callable[[Transfer], None]:
    """Draws one TPU's progress in place, on a terminal."""
    latest, shown = Transfer(), on_terminal()

    def rows() -> list[str]:
        filled = round(latest.share * _BAR_WIDTH)
        return [printable(f"{name} {'█' * filled}{'░' * (_BAR_WIDTH - filled)} {latest.so_far}")]

    def on_progress(progress: Transfer) -> None:
        nonlocal latest
        latest = progress
        if shown:
            footer.show(rows)

    return on_progress


def _conclude(outcomes: Outcomes[Transfer], verb: str, where: Callable[[Tpu], str]) -> None:
    for member, transfer in outcomes.results.items():
        for note in transfer.notes:
            say(note)
        say(f"{verb} {transfer.describe(where(member))}")
    finish(outcomes)
