"""The command that puts code on workers and starts it."""

import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tpu_tui.cli.common import (
    command,
    confirm,
    dry_run_option,
    force_option,
    report,
    say,
    tpus_argument,
    yes_option,
)
from tpu_tui.cli.worker_access import with_workbench
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.text import plural

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.deploys.progress import DeployResult

_PHASE_WORDS = {
    "connect": "connecting",
    "sync": "sending what differs",
    "stop": "ending any previous run",
    "setup": "setting up",
    "files": "placing the extra files",
    "start": "starting the run",
}


@command("deploy")
@tpus_argument
@click.option("--recipe", "recipe_name", metavar="NAME", help="A recipe in tpu-tui.toml.")
@click.option("--source", metavar="DIR", help="The local folder to send.")
@click.option("--dest", metavar="DIR", help="Where it goes, under each worker's home.")
@click.option("--setup", metavar="CMD", help="Runs on every worker before the run starts.")
@click.option("--run", metavar="CMD", help="Runs detached on every worker.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="A variable for both; repeatable.")
@click.option("--follow", "-f", is_flag=True, help="Print the run's output until it ends.")
@click.option("--retry-failed", is_flag=True, help="Skip workers that a failed deploy of this code set up.")
@yes_option
@force_option
@dry_run_option
def deploy(
    session: Session,
    tpus: tuple[str, ...],
    recipe_name: str | None,
    env: tuple[str, ...],
    follow: bool,
    retry_failed: bool,
    force: bool,
    dry_run: bool,
    yes: bool = False,
    **overrides: Any,
) -> None:
    """Send code to every worker, set it up, and start a detached run."""
    from tpu_tui.remote.deploys.recipes import choose_recipe, find_file, load_recipes

    if bad := [pair for pair in env if "=" not in pair]:
        raise BadInput(f"--env {bad[0]} has no value.", "Write it as NAME=VALUE.")
    recipe = choose_recipe(recipe_name, Path(overrides["source"]) if overrides["source"] else None)
    recipe = recipe.override(**overrides, env=dict(pair.split("=", 1) for pair in env))
    targets = _find_while_loading_ssh(session, tpus)

    from tpu_tui.cli.worker_output import conclude, printing_log
    from tpu_tui.ops.workers.deployer import failed_deploy

    if dry_run:
        from tpu_tui.remote.deploys.preview import preview

        click.echo(preview(session.settings, targets, recipe).script, nl=False)
        return
    overridden = any(value is not None for value in overrides.values())
    flagged = overridden or any((recipe_name, env, follow, retry_failed, force, yes))
    if not flagged and sys.stdin.isatty() and not load_recipes(find_file()):
        _ask_before_ending_runs(session, targets)

    async def to(bench: "Workbench", tpu: Tpu) -> bool:
        log = printing_log(f"{tpu.name} " if len(targets) > 1 else "")
        retry = failed_deploy(session.settings, tpu.ref) if retry_failed else None
        result = await bench.deploy(
            tpu, recipe, force=force, log=log, on_progress=_narrator(tpu), retry=retry
        )
        if error := result.error:
            again = "To redo only what failed, run the same command with --retry-failed."
            raise TpuTuiError(f"{tpu.name}: {error.message}", f"{error.hint}\n{again}".strip())
        sent = plural(max(worker.sent for worker in result.workers), "file")
        removed = max(worker.removed for worker in result.workers)
        say(f"{tpu.name}: {result.summary} ({sent} sent, {removed} removed)")
        if not (follow and result.started and result.tpu):
            return True
        return conclude(await bench.follow(result.tpu, log, forever=False), log)

    _for_each(session, targets, to)


def _find_while_loading_ssh(session: Session, patterns: tuple[str, ...]) -> list[Tpu]:
    from concurrent.futures import ThreadPoolExecutor

    session.cloud  # noqa: B018 (two threads must not import the same libraries at once)
    with ThreadPoolExecutor(1) as thread, bulk_import():
        found = thread.submit(session.find, patterns, certain=True)
        import tpu_tui.ops.workers.workbench  # noqa: F401
    return found.result()


def _ask_before_ending_runs(session: Session, tpus: list[Tpu]) -> None:
    import asyncio

    from tpu_tui.remote.deploys.store import ever_deployed

    session.require_writable()
    ready = [tpu for tpu in tpus if tpu.ready]
    statuses = with_workbench(session, lambda bench: asyncio.gather(*map(bench.status, ready)))
    used = ever_deployed(session.settings, ready)
    busy = [
        tpu.name
        for tpu, status in zip(ready, statuses, strict=True)
        if "running" in status.counts or ("unknown" in status.counts and tpu in used)
    ]
    if busy:
        say(f"There is no run command, so this deploy ends the run on {', '.join(busy)} and starts nothing.")
        confirm("Go ahead?", yes=False)


def _for_each(session: Session, tpus: list[Tpu], work: Callable[["Workbench", Tpu], Awaitable[bool]]) -> None:
    """All at once, and one failure does not stop the rest."""
    import asyncio

    async def exit_code(bench: "Workbench", tpu: Tpu) -> int:
        try:
            return 0 if await work(bench, tpu) else 1
        except TpuTuiError as error:
            report(error)
            return error.exit_code

    codes = with_workbench(session, lambda bench: asyncio.gather(*(exit_code(bench, tpu) for tpu in tpus)))
    sys.exit(max(codes))


def _narrator(tpu: Tpu) -> Callable[["DeployResult"], None]:
    """Says each thing that a deploy is waiting for, once."""
    said = {""}

    def narrate(result: "DeployResult") -> None:
        step = result.waiting or _PHASE_WORDS.get(result.phase, "")
        if not result.failed and step not in said:
            said.add(step)
            say(f"{tpu.name}: {step}")

    return narrate
