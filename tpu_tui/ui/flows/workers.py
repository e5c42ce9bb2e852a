"""Work on workers from the app: commands, deploys, files and ports."""

import asyncio
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.workers.groups import each_member, free_chips, plan_free, starting_together
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.remote.status import RunStatus, parse_workers
from tpu_tui.remote.transfer.paths import TENSORBOARD, OnProgress, Ports, Transfer, parse_ports, wanted_paths
from tpu_tui.text import plural
from tpu_tui.ui.background import explained, in_thread
from tpu_tui.ui.flows.action import ActionScreen, no_workers, not_deployable
from tpu_tui.ui.flows.launches import LaunchFlows
from tpu_tui.ui.flows.plans import ask_to_force, names_of, raise_any, recipe_choices, usable_targets
from tpu_tui.ui.screens.deploy import DeployDialog
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.screens.sheets import HostEntries, StackSheet
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.feeds import Ongoing
from tpu_tui.ui.state.fleet import feed_key

# Deploying from the app: choosing a recipe, and showing each TPU's progress.


class DeployFlows:
    def __init__(self, host: ActionScreen) -> None:
        self._host = host
        self._worker_feeds = host.worker_feeds

    async def deploy(self) -> None:
        if targets := usable_targets(self._host, not_deployable).members:
            await self._ask_and_deploy(targets)

    async def deploy_again(self) -> None:
        targets = usable_targets(self._host, not_deployable).members
        known = await in_thread(lambda: {tpu: last for tpu in targets if (last := self._latest(tpu))})
        groups = starting_together(targets)
        # Slices get one recipe, so where theirs differ the user chooses.
        if len(known) < len(targets) or any(len({known[t] for t in g.members}) > 1 for g in groups):
            await self._ask_and_deploy(targets)
        elif unwatched := await self._deploy(known):
            self._host.say(f"Nothing watches {names_of(unwatched)} now. Press b to watch again.", "warning")

    async def _ask_and_deploy(self, targets: tuple[Tpu, ...]) -> None:
        host = self._host
        recipes = await recipe_choices(host, targets[0])
        recipe = await host.ask(DeployDialog(host.state.session.settings, targets, recipes, self._read_run))
        if recipe and (unwatched := await self._deploy(dict.fromkeys(targets, recipe))):
            await LaunchFlows(host).offer_to_watch(unwatched)

    def _latest(self, tpu: Tpu) -> Recipe | None:
        return latest_recipe(self._host.state.session.settings, tpu.ref)

    async def _read_run(self, tpu: Tpu) -> RunStatus:
        return RunStatus(()) if no_workers(tpu) else await (await self._worker_feeds.workbench()).status(tpu)

    async def _deploy(self, recipes: dict[Tpu, Recipe]) -> list[Tpu]:
        """Returns the TPUs that have a new run, and no longer have their babysitter."""
        host = self._host
        if (force := await ask_to_force(host, list(recipes))) is None:
            return []
        host.fleet.bring_into_view(list(recipes))
        host.show_pane("logs")
        groups = [group.members for group in starting_together(recipes)]
        outcomes = await asyncio.gather(*(self._deploy_to(tpus, recipes[tpus[0]], force) for tpus in groups))
        started = [tpu for tpus in outcomes for tpu in tpus]
        return await in_thread(
            lambda: [
                tpu for tpu in started if host.state.session.jobs.was_watched(host.state.session.key_of(tpu))
            ]
        )

    async def _deploy_to(self, tpus: Sequence[Tpu], recipe: Recipe, force: bool) -> list[Tpu]:
        """All of them start, or none does. Returns those that did."""
        host, feeds = self._host, [self._worker_feeds.of(tpu) for tpu in tpus]
        if any(feed.deploying for feed in feeds):
            host.say(f"A deploy to {names_of(tpus)} is already under way.", "warning")
            return []
        for feed in feeds:
            feed.deploy, feed.deploying = None, True
        host.update()
        try:
            results = await self._send(tpus, recipe, force)
            in_use = next((result.in_use for result in results if result.in_use), "")
            question = Question(f"Deploy to {names_of(tpus)} all the same?", in_use, "Override")
            if in_use and await host.ask(question) is True:
                results = await self._send(tpus, recipe, force=True)
        except Exception as failure:
            error = explained(failure)
            for feed in feeds:
                feed.log.note(str(error))
            host.say(f"Deploy to {names_of(tpus)}: {error.message}", "error")
            return []
        finally:
            for feed in feeds:
                feed.deploying = False
            host.update_soon()
        started = []
        for tpu, feed, result in zip(tpus, feeds, results, strict=True):
            feed.deploy, ready = result, result.tpu or tpu
            if result.error:
                feed.log.note(str(result.error))
                host.say(f"Deploy to {tpu.name}: {result.error.message}", "error")
            else:
                self._worker_feeds.follow(ready)
            if ready is not tpu:  # it came up meanwhile, which its row does not know yet
                host.refresh_soon()
            if result.started:
                started.append(ready)
            self._worker_feeds.sample_soon(ready)
        return started

    async def _send(self, tpus: Sequence[Tpu], recipe: Recipe, force: bool) -> list[DeployResult]:
        workbench = await self._worker_feeds.workbench()
        from tpu_tui.ops.workers.deployer import Part  # the workbench has loaded it

        parts = [Part(tpu, self._worker_feeds.of(tpu).log, partial(self._progressed, tpu)) for tpu in tpus]
        deploy = asyncio.create_task(workbench.deploy_together(parts, recipe, force=force, retry_failed=True))
        try:
            return await asyncio.shield(deploy)
        except asyncio.CancelledError:  # only the screen's end cancels it, so it must hear of that first
            workbench.finish_deploys_detached()
            deploy.cancel()
            raise

    def _progressed(self, tpu: Tpu, result: DeployResult) -> None:
        self._worker_feeds.of(tpu).deploy = result
        self._host.update_soon()


# What the app does on a TPU's workers.


_WORKERS_HINT = "all, 0, 1,4 or 1-3"
_SSH_FAILED = 255


class WorkerFlows(DeployFlows):
    async def run(self) -> None:
        host, worker_feeds = self._host, self._worker_feeds
        group = usable_targets(host, no_workers)

        def parse(command: str, workers: str) -> tuple[str, str]:
            for tpu in group.members:
                parse_workers(workers, tpu.worker_count)
            if not command.strip():
                raise BadInput("There is no command to run.", "Type one, such as: hostname")
            return command, workers

        async def run_on(tpu: Tpu) -> bool:
            log = worker_feeds.of(tpu).log
            log.begin(f"$ {command}")
            host.update_soon()
            codes = await (await worker_feeds.workbench()).run(tpu, command, workers, log=log)
            words = (f"[{worker}] {'lost' if code is None else code}" for worker, code in codes.items())
            log.note(f"exit codes: {'  '.join(words)}")
            return all(code == 0 for code in codes.values())

        fields = {"Command": entry(worker_feeds.last_command), "Workers": entry("all", _WORKERS_HINT)}
        if not (answer := await host.ask(Prompt(f"Run on {names_of(group.members)}", fields, parse))):
            return
        command, workers = answer
        worker_feeds.last_command = command
        host.fleet.bring_into_view(group.members)
        host.show_pane("logs")
        outcomes = await each_member(group, run_on)
        raise_any(outcomes.problems)
        if len(group.members) > 1:  # only one log is in view
            if failed := [tpu for tpu, succeeded in outcomes.results.items() if not succeeded]:
                host.say(f"The command failed on {names_of(failed)}. Each TPU's log has its output.", "error")
            else:
                host.say(f"The command succeeded on {group.title}. Each TPU's log has its output.")

    async def shell(self) -> None:
        host = self._host
        group = usable_targets(host, no_workers)
        options = []
        for tpu in group.members:
            for worker in tpu.workers:
                label = f"{group.label(tpu)} worker {worker.number}".strip()
                options.append(([Span(label), Span(worker.internal_ip, "muted")], (tpu, worker.number)))
        if len(options) > 1:
            chosen = await host.ask(Choice(f"Shell on {names_of(group.members)}", options))
        else:
            chosen = next(iter(group.workers), None)
        if chosen is None:
            return
        tpu, number = chosen
        argv = await (await self._worker_feeds.workbench()).shell_argv(tpu, number)
        if not shutil.which(argv[0]):
            raise TpuTuiError("There is no ssh on this machine.", "Install the OpenSSH client.")
        code = await host.hand_over(argv)
        if code is None:
            raise TpuTuiError("This terminal cannot be handed over.", f"Run: tpu-tui ssh {tpu.ref}")
        if code == _SSH_FAILED:
            host.say(f"ssh failed. To read why, run: tpu-tui ssh {tpu.ref} --worker {number}", "error")

    async def ssh_config(self) -> None:
        targets = self._host.targets
        await self._host.ask(HostEntries(await self._worker_feeds.workbench(), targets))

    async def kill(self) -> None:
        host = self._host
        group = usable_targets(host, no_workers)
        text = f"End the run on all workers of {names_of(group.members)}, with every process that it started?"
        if not await host.ask(Question("Kill the run", text, "Kill")):
            return
        if (force := await ask_to_force(host, group.members)) is None:
            return
        workbench = await self._worker_feeds.workbench()
        outcomes = await each_member(group, lambda tpu: workbench.kill(tpu, force=force))
        if ended := sum(map(len, outcomes.results.values())):
            host.say(f"Killed the run on {plural(ended, 'worker')}.")
        elif not outcomes.errors:
            host.say("No run was alive.")
        for tpu in group.members:
            self._worker_feeds.sample_soon(tpu)
        raise_any(outcomes.problems)

    async def free(self) -> None:
        host = self._host
        group = usable_targets(host, no_workers)
        names, workbench = names_of(group.members), await self._worker_feeds.workbench()
        plan = await plan_free(workbench, group)
        if not plan.holders:
            raise_any(plan.readings.problems)
        unknown = [problem.message for problem in (*plan.readings.problems, *plan.unread)]
        if holders := plan.by_command:
            lines = ["End these, then remove the libtpu lock file?", "", *unknown, *holders]
        else:
            lines = [*(unknown or ["Nobody holds the chips."]), "", "Remove the libtpu lock file?"]
        if not await host.ask(Question(f"Free {names}", "\n".join(lines), "Free")):
            return
        if (force := await ask_to_force(host, group.members)) is None:
            return
        result = await free_chips(workbench, plan, force=force)
        self._worker_feeds.chips_due.ring()
        raise_any(result.problems)
        host.say(f"The chips of {names} are free.")

    async def stacks(self) -> None:
        group = usable_targets(self._host, no_workers)
        await self._host.ask(StackSheet(await self._worker_feeds.workbench(), group))

    async def choose_workers(self) -> None:
        if (tpu := self._host.viewed) is None:
            return
        logs, count = self._host.logs, tpu.worker_count
        fields = {"Workers": entry("", _WORKERS_HINT)}
        prompt = Prompt("Show only", fields, lambda text: parse_workers(text or "all", count))
        if chosen := await self._host.ask(prompt):
            logs.only = chosen if len(chosen) < count else None
            logs.refilter()


# Pushing, pulling and forwarding from the app.


_Copy = Callable[[Tpu, OnProgress], Awaitable[str]]  # returns what to say


class FileFlows:
    """The workbench is made first, since it loads the SSH library away from the event loop."""

    def __init__(self, host: ActionScreen) -> None:
        self._host, self._transfers = host, host.worker_feeds.transfers

    async def push(self) -> None:
        host, group = self._host, usable_targets(self._host, no_workers)
        if await self._offer_to_cancel(group):
            return
        bench = await host.worker_feeds.workbench()
        from tpu_tui.ops.workers.transfers import push
        from tpu_tui.remote.transfer.push import local_matches

        def parse(text: str, to: str) -> tuple[list[str], str]:
            local_matches(paths := _paths(text))
            return paths, to.strip() or "."

        async def send(tpu: Tpu, on_progress: OnProgress) -> str:
            done = await push(bench, tpu, paths, to, force=bool(force), on_progress=on_progress)
            return "\n".join([f"Pushed {done.describe(f'to {tpu.name}')}", *done.notes])

        fields = {"Paths": entry("", "files or folders here"), "To": entry("", "where the last deploy went")}
        if not (answer := await host.ask(Prompt(f"Push to {names_of(group.members)}", fields, parse))):
            return
        paths, to = answer
        if (force := await ask_to_force(host, group.members)) is not None:
            await self._copy("push", group, send)

    async def pull(self) -> None:
        host, group = self._host, usable_targets(self._host, no_workers)
        if await self._offer_to_cancel(group):
            return

        def parse(text: str, to: str, workers: str) -> tuple[list[str], Path, str]:
            wanted_paths(paths := _paths(text), "dest")
            for tpu in group.members:
                parse_workers(workers, tpu.worker_count)
            return paths, Path(os.path.expanduser(to.strip())).absolute(), workers

        fields = {
            "Paths": entry("", "such as out ckpt/*.pt ~/data"),
            "To": entry(".", "a folder here"),
            "Workers": entry("0", "all, 0, 1,4 or 1-3"),
        }
        if not (answer := await host.ask(Prompt(f"Pull from {names_of(group.members)}", fields, parse))):
            return
        paths, to, workers = answer
        bench = await host.worker_feeds.workbench()
        from tpu_tui.ops.workers.transfers import pull

        async def fetch(tpu: Tpu, on_progress: OnProgress) -> str:
            folder = to / group.label(tpu)
            done = await pull(bench, tpu, paths, folder, workers=workers, on_progress=on_progress)
            return "\n".join([f"Pulled {done.describe(f'from {tpu.name} into {folder}')}", *done.notes])

        await self._copy("pull", group, fetch)

    async def forward(self) -> None:
        """Those that are open come first, to be copied or stopped."""
        host, forwards = self._host, self._transfers.forwards
        if forwards:
            listed = [([Span(url), Span(each.text, "muted")], url) for url, each in forwards.items()]
            url = await host.ask(Choice("Forwards", [*listed, ([Span("New forward")], "")]))
            if url:
                await self._manage(url)
            if url != "":
                return
        group = usable_targets(host, no_workers)

        def parse(ports: str, worker: str) -> tuple[Ports, str]:
            if any(len(parse_workers(worker, tpu.worker_count)) > 1 for tpu in group.members):
                raise BadInput("A forward leads to one worker.", "Name it by its number.")
            return parse_ports(ports), worker.strip()

        fields = {"Port": entry(str(TENSORBOARD), "PORT or PORT:LOCAL"), "Worker": entry("0")}
        prompt = Prompt(f"Forward a port of {names_of(group.members)}", fields, parse)
        if not group.members or not (answer := await host.ask(prompt)):
            return
        ports, worker = answer
        for position, tpu in enumerate(group.members):
            taken = position > 0 or any(url.endswith(f":{ports.local}") for url in forwards)
            host.spawn(self._keep_open(tpu, ports._replace(local=0) if taken else ports, worker))

    async def _keep_open(self, tpu: Tpu, ports: Ports, worker: str) -> None:
        host, stopped = self._host, asyncio.Event()
        bench = await host.worker_feeds.workbench()
        from tpu_tui.ops.workers.transfers import forward

        def on_news(news: str) -> None:
            host.say(f"Forward to {tpu.name}: {news}", "warning")

        async with forward(bench, tpu, ports, worker=worker, on_news=on_news) as url:
            far_end = f"port {ports.remote} of {tpu.name}, worker {worker}"
            self._transfers.forwards[url] = Ongoing(far_end, stopped.set)
            host.say(f"{url} leads to {far_end}.")
            try:
                await stopped.wait()
            finally:
                del self._transfers.forwards[url]
        host.say(f"Stopped forwarding {url}.")

    async def _manage(self, url: str) -> None:
        options = [([Span("Copy the URL")], "copy"), ([Span("Stop it")], "stop")]
        chosen = await self._host.ask(Choice(url, options))
        if chosen == "copy":
            self._host.copy(url)
        elif chosen == "stop" and url in self._transfers.forwards:
            self._transfers.forwards[url].stop()

    async def _offer_to_cancel(self, group: Group) -> bool:
        """True if any of these TPUs is busy with a copy."""
        copies = self._transfers.copies
        keys = [feed_key(self._host.state.scope, tpu) for tpu in group.members]
        busy = {key: copies[key] for key in keys if key in copies}
        if busy:
            question = Question("Stop copying?", self._transfers.describe(busy), "Stop", no="Go back")
            if await self._host.ask(question):
                for copy in busy.values():
                    copy.stop()
        return bool(busy)

    async def _copy(self, verb: str, group: Group, work: _Copy) -> None:
        host = self._host

        async def tracked(tpu: Tpu) -> None:
            def on_progress(progress: Transfer) -> None:
                ongoing.text = f"{verb} {progress.so_far}"
                host.update_soon()

            key, task = feed_key(host.state.scope, tpu), asyncio.ensure_future(work(tpu, on_progress))
            ongoing = self._transfers.copies[key] = Ongoing(f"{verb}: starting", task.cancel)
            host.update_soon()
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
                self._transfers.copies.pop(key, None)
            host.update_soon()
            host.say(f"Stopped the {verb} on {tpu.name}." if task.cancelled() else task.result())

        host.fleet.bring_into_view(group.members)
        raise_any((await each_member(group, tracked)).problems)


def _paths(text: str) -> list[str]:
    try:
        paths = shlex.split(text)
    except ValueError as error:
        raise BadInput("A quote is not closed.", "Quote a path that has a space or a quote in it.") from error
    if not paths:
        raise BadInput("There is no path.", "Type one or more, with spaces between them.")
    return paths
