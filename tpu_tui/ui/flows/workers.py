"""What the app does on a TPU's workers."""

import shutil

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.workers.freeing import free_chips, plan_free
from tpu_tui.ops.workers.groups import each_member
from tpu_tui.remote.status import parse_workers
from tpu_tui.text import plural
from tpu_tui.ui.flows.action import no_workers
from tpu_tui.ui.flows.deploys import DeployFlows
from tpu_tui.ui.flows.targets import ask_to_force, names_of, raise_any, usable_targets
from tpu_tui.ui.screens.dialogs import Choice, Prompt, Question, entry
from tpu_tui.ui.screens.sheets import HostEntries
from tpu_tui.ui.spans import Span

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

    async def choose_workers(self) -> None:
        if (tpu := self._host.viewed) is None:
            return
        logs, count = self._host.logs, tpu.worker_count
        fields = {"Workers": entry("", _WORKERS_HINT)}
        prompt = Prompt("Show only", fields, lambda text: parse_workers(text or "all", count))
        if chosen := await self._host.ask(prompt):
            logs.only = chosen if len(chosen) < count else None
            logs.refilter()
