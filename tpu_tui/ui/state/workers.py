"""What streams in from workers: logs, deploys and chip readings. One workbench serves them all."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Phase, Tpu
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.telemetry.readings import WorkerChips
from tpu_tui.ui.background import Wakeup, in_thread, repeat
from tpu_tui.ui.spans import Span, worker_tone
from tpu_tui.ui.state.keys import FeedKey, feed_key
from tpu_tui.ui.state.listener import Listener, Spawned
from tpu_tui.ui.state.past_logs import opening
from tpu_tui.ui.state.transfers import Transfers

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.deploys.progress import DeployResult
    from tpu_tui.remote.ssh.keys import Keyring

HISTORY = 16  # chip readings kept for each worker
_CHIPS_SECONDS = 2


class ChipRow(NamedTuple):
    now: WorkerChips
    duties: Sequence[float | None]  # oldest first


@dataclass
class Feed:
    log: LogBuffer = field(default_factory=LogBuffer)
    opened: bool = False  # logging in may add a key, so that waits until the user looks at this TPU
    follower: Spawned | None = None
    deploy: "DeployResult | None" = None
    deploying: bool = False
    chips: list[WorkerChips] = field(default_factory=list)
    duties: dict[int, deque[float | None]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=HISTORY))
    )
    chips_error: str = ""

    @property
    def chip_rows(self) -> list[ChipRow]:
        return [ChipRow(worker, tuple(self.duties[worker.worker])) for worker in self.chips]

    @property
    def urgent(self) -> Span | None:
        """What the TPU's row says in place of its run."""
        if self.deploying:
            return Span(f"▸ deploy: {self.deploy.summary if self.deploy else 'starting'}", "accent")
        if self.deploy and self.deploy.failed:
            return Span(f"✗ {self.deploy.summary}", "bad")
        return None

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
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._workbench: Workbench | None = None
        self.by_key: dict[FeedKey, Feed] = {}
        self.chips_due = Wakeup()
        self.last_command = ""
        self.transfers = Transfers()

    @property
    def summaries(self) -> dict[FeedKey, Span]:
        urgent = {key: summary for key, feed in self.by_key.items() if (summary := feed.urgent)}
        return urgent | self.transfers.summaries

    @property
    def deploying(self) -> bool:
        return any(feed.deploying for feed in self.by_key.values())

    def find(self, tpu: Tpu) -> Feed | None:
        return self.by_key.get(self._key(tpu))

    def of(self, tpu: Tpu) -> Feed:
        return self.find(tpu) or self.by_key.setdefault(self._key(tpu), Feed())

    async def workbench(self) -> "Workbench":
        if self._workbench is None:
            made = await in_thread(self._make_workbench)
            self._workbench = self._workbench or made
        return self._workbench

    async def keyring(self) -> "Keyring":
        """For the sampler, which asks for no passphrase but can use a key that has been unlocked."""
        return (await self.workbench()).keyring

    def open(self, tpu: Tpu) -> None:
        self.of(tpu).opened = True
        self.sample_soon(tpu)
        self.chips_due.ring()

    def follow(self, tpu: Tpu) -> None:
        feed = self.of(tpu)
        feed.opened = True
        self.sample_soon(tpu)
        if _has_workers(tpu) and (feed.follower is None or feed.follower.is_finished):
            feed.follower = self._listener.spawn(self._follow(tpu, feed))

    def sample_soon(self, tpu: Tpu) -> None:
        if sampler := self._listener.state.sampler:
            sampler.ask(tpu)

    async def forget_outdated_failures(self) -> None:
        """A deploy from a shell may have succeeded since ours failed."""
        for key, feed in list(self.by_key.items()):
            failure = feed.deploy
            if failure and failure.failed and not feed.deploying:
                from tpu_tui.remote.deploys.store import DeployStore  # the workbench has loaded it

                store = DeployStore(self._listener.state.session.settings, key.tpu.ref)
                if await in_thread(store.unfinished) is None and feed.deploy is failure:
                    feed.deploy = None

    async def watch_chips(self) -> None:
        await repeat(self._read_chips_in_view, self.chips_due, lambda: _CHIPS_SECONDS, self._listener.report)

    async def close(self) -> None:
        if self._workbench:
            self._workbench.finish_deploys_detached()
            await self._workbench.close()
        for feed in self.by_key.values():
            feed.log.close()

    def _make_workbench(self) -> "Workbench":
        with bulk_import():
            from tpu_tui.ops.workers.workbench import Workbench
        return Workbench(self._listener.state.session, ask_passphrase=self._listener.ask_passphrase)

    async def _follow(self, tpu: Tpu, feed: Feed) -> None:
        try:
            await (await self.workbench()).follow(tpu, feed.log, extent=opening(tpu.worker_count))
        except TpuTuiError as error:
            feed.log.note(str(error))

    async def _read_chips_in_view(self) -> None:
        tpu = self._listener.chips_in_view
        if not (tpu and (feed := self.find(tpu)) and feed.opened):
            return
        try:
            chips = await (await self.workbench()).chips(tpu) if _has_workers(tpu) else []
            feed.chips, feed.chips_error = chips, ""
        except TpuTuiError as error:
            feed.chips, feed.chips_error = [], str(error)
        for worker in feed.chips:
            feed.duties[worker.worker].append(worker.duty)
        self._listener.update()

    def _key(self, tpu: Tpu) -> FeedKey:
        return feed_key(self._listener.state.scope, tpu)


def _has_workers(tpu: Tpu) -> bool:
    return tpu.phase is Phase.READY and not (tpu.is_request or tpu.managed_by)
