"""Pushing, pulling and forwarding from the app."""

import asyncio
import os
import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path

from tpu_tui.errors import BadInput
from tpu_tui.model import Group, Tpu
from tpu_tui.ops.workers.groups import each_member
from tpu_tui.remote.status import parse_workers
from tpu_tui.remote.transfer.paths import wanted_paths
from tpu_tui.remote.transfer.ports import TENSORBOARD, Ports, parse_ports
from tpu_tui.remote.transfer.progress import OnProgress, Transfer
from tpu_tui.ui.flows.action import no_workers
from tpu_tui.ui.flows.host import ActionScreen
from tpu_tui.ui.flows.targets import ask_to_force, names_of, raise_any, usable_targets
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.keys import feed_key
from tpu_tui.ui.state.transfers import Ongoing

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
        from tpu_tui.ops.workers.forwarding import forward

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
