"""What streams in from workers: logs, the state of runs, and chip readings. One workbench serves them all."""

import asyncio
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from textual.worker import Worker

from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Ref, Tpu
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.status import RunStatus
from tpu_tui.remote.telemetry.readings import WorkerChips, diagnose
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.spans import Span, worker_tone
from tpu_tui.ui.widgets.panes import HISTORY, ChipRow

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.deploys.progress import DeployResult
    from tpu_tui.ui.main import MainScreen

_CHIPS_SECONDS = 2
_FLAGS = {"idle": Span("idle", "warn"), "stalled": Span("▲ stalled: silent, and its chips are idle", "bad")}


@dataclass
class Feed:
    log: LogBuffer = field(default_factory=LogBuffer)
    opened: bool = False  # logging in may add a key, so that waits until the user looks at this TPU
    follower: Worker[None] | None = None
    deploy: "DeployResult | None" = None
    deploying: bool = False
    status: RunStatus | None = None
    chips: list[WorkerChips] = field(default_factory=list)
    duties: dict[int, deque[float | None]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=HISTORY))
    )
    chips_error: str = ""

    @property
    def chip_rows(self) -> list[ChipRow]:
        return [ChipRow(worker, tuple(self.duties[worker.worker])) for worker in self.chips]

    @property
    def flag(self) -> Span | None:
        return _FLAGS.get(diagnose(self.chips, self.status) or "")

    @property
    def summary(self) -> Span | None:
        """For the TPU's row."""
        if self.deploying:
            return Span(f"▸ deploy: {self.deploy.summary if self.deploy else 'starting'}", "accent")
        if self.deploy and self.deploy.failed:
            return Span(f"✗ {self.deploy.summary}", "bad")
        if self.flag or not (self.status and self.status.summary):
            return self.flag
        counts = self.status.counts
        tone = "bad" if counts["failed"] or counts["lost"] else "good" if counts["running"] else "muted"
        return Span(self.status.summary, tone)

    @property
    def progress(self) -> list[Span]:
        """Each worker's part in a deploy that is under way or has failed."""
        if not (self.deploy and (self.deploying or self.deploy.failed)):
            return []
        spans = [Span(f"{self.deploy.summary}  ", "bad bold" if self.deploy.failed else "accent bold")]
        for each in sorted(self.deploy.workers, key=lambda worker: not worker.error):
            share = f" {each.progress:.0%}" if 0 < each.progress < 1 else ""
            spans.append(Span(f"[{each.worker}]", worker_tone(each.worker)))
            spans.append(
                Span(" ✗ failed  ", "bad") if each.error else Span(f" {each.phase}{share}  ", "muted")
            )
        return spans


class WorkerFeeds:
    def __init__(self, screen: "MainScreen") -> None:
        self._screen = screen
        self._workbench: Workbench | None = None
        self.by_ref: dict[Ref, Feed] = {}

    def of(self, tpu: Tpu) -> Feed:
        return self.by_ref.get(tpu.ref) or self.by_ref.setdefault(tpu.ref, Feed())

    async def workbench(self) -> "Workbench":
        if self._workbench is None:
            made = await in_thread(self._make_workbench)
            self._workbench = self._workbench or made
        return self._workbench

    def open(self, tpu: Tpu) -> None:
        self.of(tpu).opened = True
        self._screen.chips_due.ring()

    def follow(self, tpu: Tpu) -> None:
        feed = self.of(tpu)
        feed.opened = True
        if tpu.state == "READY" and (feed.follower is None or feed.follower.is_finished):
            feed.follower = self._screen.run_worker(self._follow(tpu, feed), group="feeds")

    async def read_runs(self, tpus: list[Tpu]) -> None:
        """Ask after the run on every TPU that has been deployed to."""
        settings = self._screen.board.session.settings
        ready = [tpu for tpu in tpus if tpu.state == "READY"]
        for ref in self.by_ref.keys() - {tpu.ref for tpu in ready if self.by_ref}:
            self.by_ref[ref].status, self.by_ref[ref].chips = None, []

        def deployed() -> list[Tpu]:
            from tpu_tui.remote.deploys.store import ever_deployed

            return ever_deployed(settings, ready)

        await asyncio.gather(*map(self.read_run, await in_thread(deployed)))

    async def read_run(self, tpu: Tpu) -> None:
        feed = self.of(tpu)
        feed.status = await (await self.workbench()).status(tpu)
        # Only a run that has gone quiet can be stalled, and a flag must not outlive its cause.
        if feed.chips or (feed.status.counts["running"] and (feed.status.silent or 0) > 60):
            await self._read_chips(tpu)
        self._screen.update()

    async def watch_chips(self) -> None:
        while True:
            tpu = self._screen.fleet.current
            if tpu and tpu.state == "READY" and self._screen.chips.display and self.of(tpu).opened:
                await self._read_chips(tpu)
                self._screen.update()
            await self._screen.chips_due.wait_at_most(_CHIPS_SECONDS)

    async def close(self) -> None:
        if self._workbench:
            await self._workbench.close()
        for feed in self.by_ref.values():
            feed.log.close()

    def _make_workbench(self) -> "Workbench":
        with bulk_import():
            from tpu_tui.ops.workers.workbench import Workbench
        return Workbench(self._screen.board.session, ask_passphrase=self._passphrase)

    async def _follow(self, tpu: Tpu, feed: Feed) -> None:
        try:
            await (await self.workbench()).follow(tpu, feed.log)
        except TpuTuiError as error:
            feed.log.note(str(error))

    async def _read_chips(self, tpu: Tpu) -> None:
        feed = self.of(tpu)
        try:
            feed.chips, feed.chips_error = await (await self.workbench()).chips(tpu), ""
        except TpuTuiError as error:
            feed.chips, feed.chips_error = [], str(error)
        for worker in feed.chips:
            feed.duties[worker.worker].append(worker.duty)

    async def _passphrase(self, prompt: str) -> str | None:
        from tpu_tui.ui.screens.dialogs import Prompt, entry

        return await self._screen.ask(Prompt(prompt, {"Passphrase": entry(password=True)}, str))
