"""What the app does on a TPU's workers."""

import asyncio
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from textual.app import SuspendNotSupported

from tpu_tui.errors import BadInput, Reserved, TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe, find_file, load_recipes
from tpu_tui.remote.deploys.store import last_deploy
from tpu_tui.remote.status import parse_workers
from tpu_tui.text import plural
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.deploy import DeployDialog
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.screens.sheets import HostEntries
from tpu_tui.ui.spans import Span

if TYPE_CHECKING:
    from tpu_tui.ui.main import MainScreen

_LAST = "as last deployed"


class WorkerFlows:
    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._feeds = screen.feeds
        self._ask = screen.ask
        self._last_command = ""
        self._tried: dict[Ref, Recipe] = {}  # includes deploys that failed, so that they can be retried

    @property
    def _tpu(self) -> Tpu:
        assert self._screen.fleet.current  # the action table has seen to that
        return self._screen.fleet.current

    async def deploy(self) -> None:
        targets = self._screen.fleet.targets
        recipes = await in_thread(lambda: self._recipes(targets[0]))
        if recipe := await self._ask(DeployDialog(self._screen.board.session.settings, targets, recipes)):
            await self._deploy([(tpu, recipe) for tpu in targets])

    async def deploy_again(self) -> None:
        targets = self._screen.fleet.targets
        known = await in_thread(lambda: [(tpu, last) for tpu in targets if (last := self._last(tpu))])
        await (self._deploy(known) if len(known) == len(targets) else self.deploy())

    async def run(self) -> None:
        tpu = self._tpu

        def parse(command: str, workers: str) -> tuple[str, str]:
            parse_workers(workers, tpu.worker_count)
            if not command.strip():
                raise BadInput("There is no command to run.", "Type one, such as: hostname")
            return command, workers

        fields = {"Command": entry(self._last_command), "Workers": entry("all", "all, 0, 1,4 or 1-3")}
        if answer := await self._ask(Prompt(f"Run on {tpu.name}", fields, parse)):
            self._last_command, log = answer[0], self._feeds.of(tpu).log
            self._screen.show_pane("logs")
            log.begin(f"$ {answer[0]}")
            codes = await (await self._feeds.workbench()).run(tpu, *answer, log=log)
            log.note(
                "exit codes: " + "  ".join(f"[{n}] {'lost' if c is None else c}" for n, c in codes.items())
            )

    async def shell(self) -> None:
        tpu, worker = self._tpu, 0
        if len(tpu.workers) > 1:
            options = [([Span(f"worker {w.number}"), Span(w.internal_ip, "muted")], w) for w in tpu.workers]
            if (chosen := await self._ask(Choice(f"Shell on {tpu.name}", options))) is None:
                return
            worker = chosen.number
        argv = await (await self._feeds.workbench()).shell_argv(tpu, worker)
        if not shutil.which(argv[0]):
            raise TpuTuiError("There is no ssh on this machine.", "Install the OpenSSH client.")
        try:
            with self._screen.app.suspend():
                code = subprocess.call(argv)
        except SuspendNotSupported as error:
            raise TpuTuiError(
                "This terminal cannot be handed over.", f"Run: tpu-tui ssh {tpu.ref}"
            ) from error
        if code == 255:
            self._screen.say(
                f"ssh failed. To read why, run: tpu-tui ssh {tpu.ref} --worker {worker}", "error"
            )

    async def ssh_config(self) -> None:
        targets = self._screen.fleet.targets
        await self._ask(HostEntries(await self._feeds.workbench(), targets))

    async def kill(self) -> None:
        tpu = self._tpu
        text = f"End the run on all workers of {tpu.name}, with every process that it started?"
        if (
            await self._ask(Question("Kill the run", text, "Kill"))
            and (force := await self._force([tpu])) is not None
        ):
            ended = await (await self._feeds.workbench()).kill(tpu, force=force)
            self._screen.say(
                f"Killed the run on {plural(len(ended), 'worker')}." if ended else "No run was alive."
            )
            await self._feeds.read_run(tpu)

    async def free(self) -> None:
        tpu, workbench = self._tpu, await self._feeds.workbench()
        holders = [holder for worker in await workbench.chips(tpu) for holder in worker.holders]
        lines = [f"[{h.worker}] {h.user}  pid {h.pid}  {h.command}" for h in holders] or [
            "Nobody holds the chips."
        ]
        text = "\n".join(
            [*lines, "", f"{'End these, then remove' if holders else 'Remove'} the libtpu lock file?"]
        )
        if (
            await self._ask(Question(f"Free {tpu.name}", text, "Free"))
            and (force := await self._force([tpu])) is not None
        ):
            results = await workbench.free(tpu, holders, force=force)
            self._screen.chips_due.ring()
            if stuck := [
                f"[{r.worker}] {r.error or 'its chips are still held'}" for r in results if not r.ok
            ]:
                raise TpuTuiError("\n".join(stuck), "Look at the chips pane, and try again.")
            self._screen.say(f"The chips of {tpu.name} are free.")

    async def choose_workers(self) -> None:
        logs, count = self._screen.logs, self._tpu.worker_count
        fields = {"Workers": entry("", "all, 0, 1,4 or 1-3")}
        if chosen := await self._ask(
            Prompt("Show only", fields, lambda text: parse_workers(text or "all", count))
        ):
            logs.only = chosen if len(chosen) < count else None
            logs.refilter()

    async def save_log(self) -> None:
        def new_file(text: str) -> Path:
            if (path := Path(os.path.expanduser(text.strip()))).exists():
                raise BadInput(f"{path} already exists.", "Choose another name.")
            return path

        log, name = self._feeds.of(self._tpu).log, f"{self._tpu.name}-{time.strftime('%Y%m%d-%H%M%S')}.log"
        if path := await self._ask(Prompt("Save the log", {"File": entry(name)}, new_file)):
            await in_thread(lambda: log.save(path))
            self._screen.say(f"Saved {path.absolute()}")

    def _last(self, tpu: Tpu) -> Recipe | None:
        return self._tried.get(tpu.ref) or last_deploy(self._screen.board.session.settings, tpu.ref)

    def _recipes(self, tpu: Tpu) -> dict[str, Recipe]:
        """The choices for the dialog, with the likeliest first."""
        recipes = load_recipes(find_file()) or {"this folder": Recipe(source=Path.cwd())}
        last = self._last(tpu)
        first = next((name for name, recipe in recipes.items() if recipe == last), _LAST)
        return (
            {first: last} | recipes
            if last
            else dict(sorted(recipes.items(), key=lambda r: r[0] != "default"))
        )

    async def _force(self, tpus: Sequence[Tpu]) -> bool | None:
        """Whether a reservation must be, and may be, overridden; None if the user will not."""
        session, held = self._screen.board.session, []
        for tpu in tpus:
            try:
                await in_thread(lambda: session.guard(tpu.ref))  # noqa: B023
            except Reserved as error:
                held.append(error.message)
        return bool(held) and await self._ask(
            Question("Go ahead all the same?", "\n\n".join(held), "Override")
        )

    async def _deploy(self, deploys: list[tuple[Tpu, Recipe]]) -> None:
        if (force := await self._force([tpu for tpu, _ in deploys])) is not None:
            self._screen.show_pane("logs")
            await asyncio.gather(*(self._deploy_to(tpu, recipe, force) for tpu, recipe in deploys))

    async def _deploy_to(self, tpu: Tpu, recipe: Recipe, force: bool) -> None:
        screen, feed = self._screen, self._feeds.of(tpu)
        if feed.deploying:
            screen.say(f"A deploy to {tpu.name} is already under way.", "warning")
            return

        def progressed(result: DeployResult) -> None:
            feed.deploy = result
            screen.update_soon()

        retry = feed.deploy if feed.deploy and feed.deploy.failed else None
        feed.deploy, feed.deploying, self._tried[tpu.ref] = None, True, recipe
        screen.update()
        try:
            workbench = await self._feeds.workbench()
            feed.deploy = await workbench.deploy(
                tpu, recipe, force=force, log=feed.log, on_progress=progressed, retry=retry
            )
            error, ready = feed.deploy.error, feed.deploy.tpu or tpu
        except TpuTuiError as refusal:
            error, ready = refusal, tpu
        finally:
            feed.deploying = False
        if error:
            feed.log.note(str(error))
            screen.say(f"Deploy to {tpu.name}: {error.message}", "error")
        else:
            self._feeds.follow(ready)
        if ready is not tpu:  # it came up meanwhile, which its row does not know yet
            screen.refresh_soon()
        await self._feeds.read_run(ready)
