"""One deploy, phase by phase."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from tpu_tui.clock import awake
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json
from tpu_tui.remote.deploys.progress import DeployPhase, DeployResult, WorkerProgress
from tpu_tui.remote.deploys.store import FailedDeploy, Manifest, StoredDeploy
from tpu_tui.remote.deploys.sync import Sync
from tpu_tui.remote.deploys.tree import some_paths
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.runs import GRACE_SECONDS, execute, start
from tpu_tui.remote.ssh.pod import Link, Pod, together
from tpu_tui.remote.status import Tag, name_workers
from tpu_tui.settings import Settings
from tpu_tui.text import exact_duration, one_line

# Running a setup past apt's locks, which a new VM's automatic updates hold for minutes.
#
# No option of apt's reaches a `sudo apt-get` inside the user's script, and none covers the lock of
# `apt-get update`. So we wait before the setup, and again if it is turned away all the same.


_TRIES = 4  # an update takes the locks a few times in a row; more than that is the setup's own doing
# Python and grep both read these two. A setup that ends the holder must not be kept waiting for it.
_USES_APT = r"\b(apt|aptitude|dpkg)\b"
_SEES_TO_THE_LOCK = r"(kill|stop|disable|mask).*(unattended-upgr|apt-daily)|kill(all)? .*\b(apt|dpkg)\b"
_TURNED_AWAY = re.compile(rb"E: .*Could not get lock /|dpkg.* locked by another process")
_HELD = 75
# Only root may open the locks, but anyone may see who holds a lock on an inode.
_PROBE = f"""
eval "$(apt-config shell status Dir::State::status/f lists Dir::State::lists/d debs Dir::Cache::archives/d)"
for lock in "${{status%/*}}/lock-frontend" "${{status%/*}}/lock" "$lists/lock" "$debs/lock"; do
    inode=$(stat -c %i "$lock") && grep -qE "(POSIX|OFDLCK) .*:$inode " /proc/locks && exit {_HELD}
done
"""


async def execute_setup(link: Link, log: LogBuffer, settings: Settings, **launch: Any) -> int:
    """`execute`, for a setup. It waits up to `wait_timeout` in all, and only for one that uses apt."""
    deadline = awake() + settings.wait_timeout
    probe = _first_probe(launch["command"])
    for tries_left in reversed(range(_TRIES)):
        if probe and await _is_held(link, launch, probe):
            log.note("waiting for apt's lock, which another process holds", link.number)
            await _wait(link, launch, settings, deadline)
        printed = bytearray()
        code = await execute(link, log, tail=printed, **launch)
        if not (code and tries_left and _TURNED_AWAY.search(printed)):
            break
        log.note("apt's lock was taken, so the setup will run again", link.number)
        await asyncio.sleep(settings.poll_interval)
        probe = _PROBE
    return code


def _first_probe(command: str) -> str:
    """Empty unless the command, or a script that it names, may need the lock."""
    if re.search(_SEES_TO_THE_LOCK, command):
        return ""
    if re.search(_USES_APT, command):
        return _PROBE
    if not (paths := " ".join(dict.fromkeys(re.findall(r"[\w~./-]+", command)))):
        return ""
    scripts = f'for path in {paths}; do [ -f "$path" ] && head -c 100000 -- "$path" | grep -I .; done'
    return (
        f"scripts=$({scripts})\n"
        f"grep -qE '{_USES_APT}' <<<\"$scripts\" || exit 0\n"
        f"grep -qE '{_SEES_TO_THE_LOCK}' <<<\"$scripts\" && exit 0\n{_PROBE}"
    )


async def _wait(link: Link, launch: dict[str, Any], settings: Settings, deadline: float) -> None:
    free_looks = 0
    while free_looks < 2:  # an update lets go for a moment between its steps
        if not free_looks and awake() > deadline:
            raise TpuTuiError(
                f"apt's lock is still held after {exact_duration(settings.wait_timeout)}.",
                "See by what, on the worker: sudo lslocks. Or raise the wait_timeout setting.",
            )
        await asyncio.sleep(settings.poll_interval)
        await link.connect(settings.ssh_wait)  # an update may restart sshd
        free_looks = 0 if await _is_held(link, launch, _PROBE) else free_looks + 1


async def _is_held(link: Link, launch: dict[str, Any], probe: str) -> bool:
    with closing(LogBuffer(keep_file=False)) as unseen:
        probing: dict[str, Any] = launch | {"command": probe}
        return await execute(link, unseen, **probing) == _HELD


# Waiting for a worker's startup script, which may mount the disk or install what the setup needs.


_WHOLE_OUTPUT = "Read its output with: sudo journalctl -b -u google-startup-scripts.service"


async def wait_for_startup(
    link: Link, report: dict[str, Any], settings: Settings, on_wait: Callable[[], None], *, excuse: bool
) -> None:
    """From the worker's first `report` on. With `excuse`, trouble stops this deploy but not the next."""
    deadline = awake() + settings.wait_timeout
    while report["state"] == "running" and awake() < deadline:
        on_wait()
        await asyncio.sleep(settings.poll_interval)
        await link.connect(settings.ssh_wait)  # a script may restart sshd, or the worker
        report = await link.ask("startup")
    if report["state"] == "over":
        return
    if report["state"] == "failed":
        what = f"The startup script failed ({one_line(report['why'])})."
    else:
        what = f"The startup script is still running after {exact_duration(settings.wait_timeout)}."
    if report["lines"]:
        what += " Its last lines:" + "".join(f"\n    {one_line(line)}" for line in report["lines"])
    if excuse:
        await link.ask("startup", excuse=True)
        raise TpuTuiError(what, f"{_WHOLE_OUTPUT}\nTo go on without it, deploy again.")
    raise TpuTuiError(what, _WHOLE_OUTPUT)


# One deploy. Each phase ends on every worker of every slice before the next, since half a job only hangs.


_Work = Callable[[Link], Awaitable[None]]
_MOST_NOTES = 3
_PHASES: tuple[DeployPhase, ...] = ("connect", "stop", "setup", "files", "restore", "check", "start")


class Guard(Protocol):
    """Each method raises to stop the deploy."""

    checks_start: bool

    async def before_changes(self, link: Link) -> list[str]:
        """Returns notes for the user."""

    async def before_start(self, link: Link) -> None: ...


class Deploy:
    def __init__(
        self,
        pod: Pod,
        snapshot: StoredDeploy,
        sync: Sync | None,
        tag: Tag,
        guard: Guard,
        log: LogBuffer,
        on_progress: Callable[[DeployResult], None],
        *,
        checkpoint_dir: str | None = None,
        excuse_startup: bool = False,
        put_back: _Work | None = None,
    ) -> None:
        """With no `sync` it sends no code and sets nothing up. `put_back` brings the run's own files."""
        self.result = DeployResult([WorkerProgress(link.number) for link in pod.links], pod.tpu)
        self.snapshot, self.only_starts = snapshot, sync is None
        self.stopped_earlier = False  # it got as far as ending whatever was there
        self._pod, self._recipe, self._files = pod, snapshot.recipe, sync
        self._tag, self._guard, self._excuse_startup = tag, guard, excuse_startup
        self._log, self._on_progress, self._put_back = log, on_progress, put_back
        self._set_up: set[int] = set()
        self._disowned: set[str] = set()
        self._notes: list[str] = []
        self._stopped: list[int] = []
        self._checkpoints = {"TPU_CHECKPOINT_DIR": checkpoint_dir} if checkpoint_dir else {}
        self._awaiting_startup: set[int] = set()

    @staticmethod
    async def run_together(deploys: Sequence["Deploy"], retries: Sequence[FailedDeploy | None]) -> None:
        """All of them start, under one id, or none does. A retry of the same code repeats no setup."""
        start_id = secrets.token_hex(6)
        codes = await asyncio.to_thread(lambda: [deploy.snapshot.fingerprint for deploy in deploys])
        for deploy, retry, code in zip(deploys, retries, codes, strict=True):
            deploy.result.start = start_id
            if retry and (retry.node_id, retry.fingerprint) == (deploy._pod.tpu.id, code):
                deploy._set_up |= retry.set_up
        works = {deploy: deploy._work() for deploy in deploys}
        for phase in _PHASES:
            await together(
                [each._everywhere(phase, work[phase]) for each, work in works.items() if phase in work]
            )
            if failed := [deploy.result for deploy in deploys if deploy.result.failed]:
                break
        if failed and phase == "start":
            await together([deploy._pod.each(deploy._stop) for deploy in deploys])
        for deploy, code in zip(deploys, codes, strict=True):
            deploy._conclude(failed, code)

    def _work(self) -> dict[DeployPhase, _Work]:
        work: dict[DeployPhase, _Work] = {"connect": self._connect, "stop": self._stop}
        if self._recipe.run:
            work["start"] = self._start
            if self._put_back:
                work["restore"] = self._put_back
            if self._guard.checks_start:
                work["check"] = self._guard.before_start
        if sync := self._files:
            work["connect"] = partial(self._sync, sync)
            if self._recipe.setup_command:
                work["setup"] = self._setup
            if self.snapshot.after_setup:
                work["files"] = partial(self._place, sync, self.snapshot.after_setup)
        return work

    def _conclude(self, failed: list[DeployResult], code: str) -> None:
        for worker in self.result.workers:
            if not worker.error:
                worker.phase = "held" if failed else "done"
        if not self.result.failed:
            self.result.held_by = failed
        self.result.started = bool(self._recipe.run) and not failed
        self.result.attempt = FailedDeploy(self._pod.tpu.id, code, frozenset(self._set_up))

    async def _everywhere(self, phase: DeployPhase, work: _Work) -> None:
        async def tracked(link: Link) -> None:
            worker = self.result.workers[link.number]
            worker.phase, worker.progress = phase, 0.0
            self._on_progress(self.result)
            try:
                await work(link)
            except TpuTuiError as error:
                self._log.fail(link.number, error.message)
                worker.error = error
            else:
                worker.progress = 1.0
            self._on_progress(self.result)

        await self._pod.each(tracked)
        self._after(phase)

    def _after(self, phase: DeployPhase) -> None:
        """What is said once for the whole pod."""
        self.stopped_earlier |= phase == "stop"
        for note in list(dict.fromkeys(self._notes))[:_MOST_NOTES] if phase == "connect" else ():
            self._log.note(note)
        if phase == "connect" and self._disowned:
            self._log.note(f"No longer sent, but left on the workers: {some_paths(self._disowned)}")
        elif phase == "stop" and self._stopped and not self._recipe.run:
            self._log.note(
                f"This deploy ends the run on {name_workers(sorted(self._stopped))} and starts nothing, "
                "as it has no run command."
            )

    def _uploading(self, link: Link, share: float) -> None:
        self.result.workers[link.number].progress = 0.99 * share
        self._on_progress(self.result)

    async def _connect(self, link: Link) -> None:
        await link.connect(self._pod.settings.ssh_wait)
        await self._after_startup(link, await link.ask("startup"))
        self._notes.extend(await self._guard.before_changes(link))

    async def _after_startup(self, link: Link, report: dict[str, Any]) -> None:
        def on_wait() -> None:
            self._awaiting_startup.add(link.number)
            self.result.waiting = "waiting for the startup script"
            self._on_progress(self.result)

        try:
            await wait_for_startup(link, report, self._pod.settings, on_wait, excuse=self._excuse_startup)
        finally:
            self._awaiting_startup.discard(link.number)
            if not self._awaiting_startup:
                self.result.waiting = ""

    async def _sync(self, sync: Sync, link: Link) -> None:
        if (startup := (await sync.connected(link)).startup)["state"] != "over":
            await self._after_startup(link, startup)
            sync.survey_again(link)  # the script may have mounted a disk there
        self._notes.extend(await self._guard.before_changes(link))
        worker = self.result.workers[link.number]
        worker.phase = "sync"
        self._on_progress(self.result)
        if link.number in self._set_up:  # its setup may have changed files, and will not run again
            return
        synced = await sync.folder(link, self.snapshot.files, partial(self._uploading, link))
        worker.sent, worker.removed = synced.sent, synced.removed
        self._disowned.update(synced.disowned)
        for path in synced.kept:
            self._log.note(f"kept {path}, which is gone locally but has changed here", link.number)
        if synced.spared:
            self._log.note(f"Not sent back, as a pull brought them: {some_paths(synced.spared)}", link.number)
        await self._place(sync, self.snapshot.before_setup, link)

    async def _place(self, sync: Sync, files: Manifest, link: Link) -> None:
        sent = await sync.extras(link, files, partial(self._uploading, link))
        self.result.workers[link.number].sent += sent

    async def _stop(self, link: Link) -> None:
        # A run that is about to be replaced has not ended, or babysitting would stand down meanwhile.
        if await link.ask("stop", outcome="replaced" if self._recipe.run else "killed", grace=GRACE_SECONDS):
            self._stopped.append(link.number)

    async def _setup(self, link: Link) -> None:
        if link.number not in self._set_up:
            launch = self._launch(link, self._recipe.setup_command)
            if code := await execute_setup(link, self._log, self._pod.settings, **launch):
                self.result.workers[link.number].code = code
                raise TpuTuiError(f"Setup exited with code {code}.")
            self._set_up.add(link.number)
            await link.relogin(self._pod.settings.ssh_wait)  # or what follows would miss a new group

    async def _start(self, link: Link) -> None:
        settings, launch = self._pod.settings, self._launch(link, self._recipe.run)
        terms: Json = {"tag": self._tag, "settle": settings.settle_time, "devices": settings.worker_devices}
        await start(link, self.result.start, shown=self.snapshot.shown_run, **terms, **launch)

    def _launch(self, link: Link, command: str) -> dict[str, Any]:
        about_run = {
            "TPU_RUN_ID": self._tag.run,
            "TPU_RUN_ATTEMPT": str(self._tag.attempt),
            "TPU_RUN_TYPE": self._pod.tpu.accelerator_type,
            **self._checkpoints,
        }
        return {
            "command": self._recipe.after_prelude(command),
            "folder": self._recipe.folder,
            "env": self.snapshot.environment,
            "defaults": self._pod.variables(link.number) | about_run,
            "secrets": self.snapshot.secret_names,
        }
