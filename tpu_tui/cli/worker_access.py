"""Reaching workers from a command, and the commands that log in to them."""

import asyncio
import getpass
import os
import re
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

import click

from tpu_tui.cli.common import command, report
from tpu_tui.cli.ssh_flags import gcloud_ssh_flags
from tpu_tui.cli.worker_bars import footer
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.groups import Outcomes, each_member
from tpu_tui.text import shell_line

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

T = TypeVar("T")


def with_workbench(session: Session, work: Callable[["Workbench"], Awaitable[T]]) -> T:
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

    try:
        return asyncio.run(main())
    finally:
        footer.close()


def find_group(session: Session, pattern: str, *, certain: bool = False) -> Group:
    """One TPU, a multislice request's slices, or what a glob fits."""
    return Group(tuple(session.find([pattern], certain=certain)))


def on_each(session: Session, group: Group, work: Callable[["Workbench", Tpu], Awaitable[T]]) -> Outcomes[T]:
    return with_workbench(session, lambda bench: each_member(group, lambda member: work(bench, member)))


def finish(outcomes: Outcomes[T], failed: bool = False) -> NoReturn:
    """Report the TPUs on which the work could not be done, and exit."""
    for problem in outcomes.problems:
        report(problem)
    sys.exit(max(outcomes.exit_code, int(failed)))


@command("ssh")
@click.argument("tpu")
@click.argument("words", nargs=-1, metavar="[-- SSH_ARGUMENTS]")
@click.option("--worker", default="0", metavar="N", help="Which worker; 0 by default.")
@click.option("--command", "line", hidden=True)
@gcloud_ssh_flags
def ssh(session: Session, tpu: str, words: tuple[str, ...], worker: str, line: str | None) -> None:
    """Open a shell on one worker. The TPU may be USER@NAME."""
    if line is not None or not re.fullmatch(r"\s*[0-9]{1,9}\s*", worker):
        instead = shell_line(["tpu-tui", "run", tpu, f"--worker={worker}", "--", line or "CMD"])
        raise BadInput(
            "ssh opens a shell on one worker, which --worker names by its number.",
            f"For a command, on one worker or many, run: {instead}",
        )
    target = session.find_one(tpu)
    argv = with_workbench(session, lambda bench: bench.shell_argv(target, int(worker)))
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
