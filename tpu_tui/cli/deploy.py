"""The command that puts code on workers and starts it, and a recipe's flags."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tpu_tui.cli.common import (
    Callback,
    command,
    confirm,
    dry_run_option,
    force_option,
    report,
    say,
    tpus_argument,
    yes_option,
)
from tpu_tui.cli.log_printing import conclude, printing_log
from tpu_tui.cli.workers import with_workbench
from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.records.plan import own_command
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.groups import starting_together
from tpu_tui.remote.deploys.preview import preview
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import (
    Recipe,
    choose_recipe,
    find_file,
    load_recipes,
    look_up,
    not_set,
    read_env_file,
)
from tpu_tui.remote.deploys.store import ever_deployed
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.text import plural

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

# The flags that make a recipe, which `deploy` and `launch` share.


_OPTIONS = [
    click.option("--recipe", "recipe_name", metavar="NAME", help="A recipe in tpu-tui.toml."),
    click.option("--source", metavar="DIR", help="The local folder to send."),
    click.option("--dest", metavar="DIR", help="Where it goes, under each worker's home."),
    click.option("--setup", metavar="CMD", help="Runs on every worker before the run starts."),
    click.option("--run", metavar="CMD", help="Runs detached on every worker."),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME[=VALUE]",
        help="A variable for both, by default with this shell's value; repeatable.",
    ),
    click.option("--env-file", multiple=True, metavar="FILE", help="A file of variables; repeatable."),
    click.option(
        "--secret",
        multiple=True,
        metavar="NAME",
        help="A variable from this shell that is never shown; repeatable.",
    ),
]


def deploy_flags(callback: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        callback = option(callback)
    return callback


def recipe_from(flags: dict[str, Any]) -> Recipe:
    """Takes its own keys out of `flags`. Raises BadInput if a variable or an env file is missing."""
    fields = {key: flags.pop(key, None) for key in ("source", "dest", "setup", "run")}
    pairs, files, secrets = (list(flags.pop(key, ())) for key in ("env", "env_file", "secret"))
    recipe = choose_recipe(
        flags.pop("recipe_name", None), Path(fields["source"]) if fields["source"] else None
    )

    env: dict[str, str] = {}
    for pipe in [file for file in files if Path(file).is_fifo()]:  # such as <(pass show), which reads once
        files.remove(pipe)
        env |= read_env_file(Path(pipe), env)
    piped = list(env)
    # Their values stay with the recipe, so that the app can deploy it again from another shell.
    names = [pair for pair in pairs if "=" not in pair]
    env |= {name: os.environ[name] for name in (*names, *secrets) if name in os.environ}
    env |= dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    recipe = recipe.override(**fields, env=env, env_file=files, secrets=[*secrets, *piped])
    from_files = look_up(recipe)
    if missing := [name for name in names if name not in env and name not in from_files]:
        raise not_set(missing)
    return recipe


# The command that puts code on workers and starts it.


_PHASE_WORDS = {
    "connect": "connecting",
    "sync": "sending what differs",
    "stop": "ending any previous run",
    "setup": "setting up",
    "files": "placing the extra files",
    "restore": "putting the run's files back",
    "start": "starting the run",
}


@command("deploy")
@tpus_argument
@deploy_flags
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
    yes: bool,
    **overrides: Any,
) -> None:
    """Send code to every worker, set it up, and start a detached run."""
    overridden = any(value not in (None, ()) for value in overrides.values())
    recipe = recipe_from({"recipe_name": recipe_name, "env": env, **overrides})
    targets = _find_while_loading_ssh(session, tpus)
    if dry_run:
        click.echo(preview(session.settings, targets, recipe).script, nl=False)
        return
    flagged = overridden or any((recipe_name, env, follow, retry_failed, force, yes))
    if not flagged and sys.stdin.isatty() and not load_recipes(find_file()):
        _ask_before_ending_runs(session, targets)

    asked = _DeployCommand(session, recipe, len(targets) > 1, follow, retry_failed, force)
    groups = starting_together(targets)
    codes = with_workbench(
        session, lambda bench: asyncio.gather(*(asked.deploy(bench, group) for group in groups))
    )
    sys.exit(max(codes))


@dataclass(frozen=True)
class _DeployCommand:
    session: Session
    recipe: Recipe
    several: bool
    follow: bool
    retry_failed: bool
    force: bool

    async def deploy(self, bench: "Workbench", group: Group) -> int:
        """The exit code. One group's failure does not stop the rest."""
        from tpu_tui.ops.workers.deployer import Part

        logs = [printing_log(f"{tpu.name} " if self.several else "") for tpu in group.members]
        parts = list(map(Part, group.members, logs, map(_narrator, group.members)))
        try:
            results = await bench.deploy_together(
                parts, self.recipe, force=self.force, retry_failed=self.retry_failed
            )
        except TpuTuiError as error:
            report(error)
            return error.exit_code
        if self.session.settings.team_bucket:
            from tpu_tui.ops.ledger.publishing import publish_briefly

            if trouble := await asyncio.to_thread(publish_briefly, self.session):
                say(trouble)
        return max(await asyncio.gather(*map(partial(self._conclude, bench), group.members, results, logs)))

    async def _conclude(self, bench: "Workbench", tpu: Tpu, result: DeployResult, log: LogBuffer) -> int:
        if error := result.error:
            again = "To redo only what failed, run the same command with --retry-failed."
            hint = f"{error.hint}\n{again}".strip() if result.failed and not result.refused else error.hint
            report(TpuTuiError(f"{tpu.name}: {error.message}", hint))
            return 1
        sent = plural(max(worker.sent for worker in result.workers), "file")
        removed = max(worker.removed for worker in result.workers)
        say(f"{tpu.name}: {result.summary} ({sent} sent, {removed} removed)")
        if result.started and self.session.jobs.was_watched(self.session.key_of(tpu)):
            babysit = own_command("babysit", tpu.ref, tpu.project)
            say(f"{tpu.name}: this run is unwatched, as its babysitter has ended.")
            say(f"To watch it again, run: {babysit} --deploy")
        if not (self.follow and result.started and result.tpu):
            return 0
        try:
            return 0 if conclude(await bench.follow(result.tpu, log, forever=False), log) else 1
        except TpuTuiError as lost:
            report(lost)
            return lost.exit_code


def _find_while_loading_ssh(session: Session, patterns: tuple[str, ...]) -> list[Tpu]:
    session.cloud  # noqa: B018 (two threads must not import the same libraries at once)
    with ThreadPoolExecutor(1) as thread, bulk_import():
        found = thread.submit(session.find, patterns, certain=True)
        import tpu_tui.ops.workers.workbench  # noqa: F401
    return found.result()


def _ask_before_ending_runs(session: Session, tpus: list[Tpu]) -> None:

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


def _narrator(tpu: Tpu) -> Callable[[DeployResult], None]:
    """Says each thing that a deploy is waiting for, once."""
    said = {""}

    def narrate(result: DeployResult) -> None:
        step = result.waiting or _PHASE_WORDS.get(result.phase, "")
        if not result.failed and step not in said:
            said.add(step)
            say(f"{tpu.name}: {step}")

    return narrate
