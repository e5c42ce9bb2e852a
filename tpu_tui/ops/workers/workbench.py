"""Work on a TPU's workers, for the app, the commands and babysitting. It lives on one event loop."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Self

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.connections import Connections, read_log
from tpu_tui.ops.workers.deployer import JointDeploy, OnProgress, Part
from tpu_tui.ops.workers.finisher import Finisher
from tpu_tui.ops.workers.preludes import with_prelude
from tpu_tui.remote import runs
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import WHOLE, Extent
from tpu_tui.remote.ssh import openssh
from tpu_tui.remote.ssh.keys import AskPassphrase
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import Holder, RunStatus, WorkerRun, combined, parse_workers
from tpu_tui.remote.telemetry import sampling
from tpu_tui.remote.telemetry.readings import Freed, WorkerChips
from tpu_tui.text import shell_comment


class Workbench:
    """Keeps its connections until it is closed. It raises only TpuTuiError."""

    def __init__(self, session: Session, *, ask_passphrase: AskPassphrase | None = None) -> None:
        self.session, self._settings = session, session.settings
        self._pods = Connections(session, ask_passphrase)
        self.keyring = self._pods.keyring
        self._finisher = Finisher()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def pod(self, tpu: Tpu, *, quietly: bool = False) -> Pod:
        """The kept connections to its workers. `quietly` makes no key and asks for no passphrase."""
        return await self._pods.of(tpu, quietly=quietly)

    async def reread(self, tpu: Tpu) -> Tpu | None:
        """The TPU of this name now, or None if it is gone. After a passing failure, `tpu` as it was."""
        return await self._pods.reread(tpu)

    def patience(self, tpu: Tpu) -> float:
        """How long a command should wait for SSH, which a new TPU may still be starting."""
        return self._pods.patience(tpu)

    async def deploy(
        self,
        tpu: Tpu,
        recipe: Recipe,
        *,
        force: bool = False,
        log: LogBuffer | None = None,
        on_progress: OnProgress | None = None,
        retry: DeployResult | None = None,
    ) -> DeployResult:
        """Raises if it cannot begin. What goes wrong on a worker is in the result."""
        part = Part(tpu, log, on_progress, retry.attempt if retry else None)
        return (await self.deploy_together([part], recipe, force=force))[0]

    async def deploy_together(
        self, parts: Sequence[Part], recipe: Recipe, *, force: bool = False, retry_failed: bool = False
    ) -> list[DeployResult]:
        """One deploy to TPUs that work as one: all of them start, or none does.

        `retry_failed` goes on from each TPU's last deploy, if that failed. Whoever made that deploy, it
        counts only for the same code, recipe and node.
        """
        if retry_failed:
            parts = [
                replace(
                    part,
                    retry=await asyncio.to_thread(DeployStore(self._settings, part.tpu.ref).last_failure),
                )
                for part in parts
            ]
        for part in parts:
            await self.guard(part.tpu, force=force)
        return await self.joint_deploy(parts).from_folder(recipe, self._finisher, force=force)

    def finish_deploys_detached(self) -> None:
        """Call it before quitting. A deploy that is cancelled from now on is finished by another process."""
        self._finisher.leaving = True

    def joint_deploy(self, parts: Sequence[Part]) -> JointDeploy:
        for part in parts:
            self.require_changeable(part.tpu)
        return JointDeploy(self.session, self._pods, parts)

    async def run(
        self, tpu: Tpu, command: str, workers: str = "all", *, log: LogBuffer
    ) -> dict[int, int | None]:
        """Each worker's exit code, or None if it was not reached or the connection was lost."""
        self.require_changeable(tpu)
        if not command.strip():
            raise BadInput("There is no command to run.", "Give one, such as: hostname")
        pod = await self._pods.of(tpu)
        numbers = parse_workers(workers, len(pod.links))
        try:
            command, env = await asyncio.to_thread(with_prelude, self._settings, tpu.ref, command)
        except TpuTuiError as error:
            log.note(f"{error.message} This command gets no prelude.")
            env = {}
        return await runs.run_command(pod, command, numbers, log, self._pods.patience(tpu), env)

    async def follow(
        self, tpu: Tpu, log: LogBuffer, *, workers: str = "all", forever: bool = True, extent: Extent = WHOLE
    ) -> RunStatus:
        """Stream the run's output, from where `log` left off, until the run ends.

        With `forever` it goes on to later runs, on the same TPU or one recreated under its name.
        """
        return await read_log(self._pods, tpu, log, workers, "forever" if forever else "ended", extent)

    async def logs(
        self, tpu: Tpu, log: LogBuffer, *, workers: str = "all", extent: Extent = WHOLE
    ) -> RunStatus:
        """The run's output so far."""
        return await read_log(self._pods, tpu, log, workers, "caught_up", extent)

    async def status(self, tpu: Tpu) -> RunStatus:
        """Fit for polling: it adds no key, asks nothing, and reports a failure as "unknown"."""
        try:
            return await runs.read_status(await self._pods.of(tpu, quietly=True))
        except TpuTuiError as error:
            numbers = range(tpu.worker_count)
            return RunStatus(tuple(WorkerRun(number, "unknown", error=error.message) for number in numbers))

    async def statuses(self, tpus: Sequence[Tpu], *, log_in: bool) -> list[RunStatus]:
        """With `log_in` it may add the user's key. Else a worker that does not have it is unknown."""

        async def read(tpu: Tpu) -> RunStatus:
            if log_in:
                with suppress(TpuTuiError):  # the status says why
                    await (await self.pod(tpu)).each(lambda link: link.connect())
            return await self.status(tpu)

        return list(await asyncio.gather(*map(read, tpus)))

    async def kill(self, tpu: Tpu, *, force: bool = False) -> list[int]:
        """End the run everywhere. Returns the workers on which it was still alive."""
        await self.guard(tpu, force=force)
        return await runs.kill_run(await self._pods.of(tpu))

    async def chips(self, tpu: Tpu) -> list[WorkerChips]:
        return await sampling.inspect(await self._pods.of(tpu))

    async def free(self, tpu: Tpu, holders: Iterable[Holder], *, force: bool = False) -> list[Freed]:
        """End these holders and no others, then remove the lock file wherever no holder is left."""
        await self.guard(tpu, force=force)
        return await sampling.free(await self._pods.of(tpu), holders)

    async def shell_argv(self, tpu: Tpu, worker: int) -> list[str]:
        self.require_changeable(tpu)
        pod = await self._pods.of(tpu)
        [number] = parse_workers(str(worker), len(pod.links))
        opened = await pod.links[number].connect(self._pods.patience(tpu))
        return openssh.shell_argv(f"{tpu.name}-w{number}", await openssh.options(pod, number, opened))

    async def host_entries(self, tpus: Sequence[Tpu]) -> tuple[str, list[TpuTuiError]]:
        """`Host` entries, and why any were left out. A worker that cannot be verified gets a comment."""
        namesakes, problems = Counter(tpu.name for tpu in tpus), []

        async def entries(tpu: Tpu) -> list[str]:
            async def entry(link: Link) -> str:
                aliases = [f"{name}-w{link.number}", *([] if link.number else [name])]
                return openssh.host_entry(
                    aliases, await openssh.options(pod, link.number, await link.connect())
                )

            name = tpu.name if namesakes[tpu.name] == 1 else f"{tpu.name}.{tpu.zone}"
            try:
                pod = await self._pods.of(tpu)
            except TpuTuiError as error:
                problems.append(error)
                return []
            found, errors = await pod.each(entry)
            problems.extend([combined(f"Left out of {tpu.name}", errors)] if errors else [])
            return list(found.values())

        blocks = [block for found in await asyncio.gather(*map(entries, tpus)) for block in found]
        blocks += [shell_comment(problem.message) for problem in problems]
        return "".join(f"{block}\n\n" for block in blocks).removesuffix("\n"), problems

    async def close(self) -> None:
        await self._pods.close()

    async def guard(self, tpu: Tpu, *, force: bool = False) -> None:
        """Raises unless this TPU may be disturbed."""
        tpu.require_unmanaged()
        await asyncio.to_thread(self.session.guard, tpu.ref, force=force)

    def require_changeable(self, tpu: Tpu) -> None:
        """For work that disturbs no run, and so needs no reservation."""
        self.session.require_writable()
        tpu.require_unmanaged()
