"""What streams in from workers, through one workbench."""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from tpu_tui.errors import TpuTuiError
from tpu_tui.loading import bulk_import
from tpu_tui.model import Phase, Tpu
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import Extent
from tpu_tui.remote.telemetry.readings import WorkerChips
from tpu_tui.ui.background import Wakeup, in_thread, repeat
from tpu_tui.ui.spans import Span, worker_tone
from tpu_tui.ui.state.fleet import FeedKey, FleetState, feed_key

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench
    from tpu_tui.remote.deploys.progress import DeployResult
    from tpu_tui.remote.ssh.keys import Keyring

# The pushes, pulls and forwards that the app has under way.


@dataclass
class Ongoing:
    text: str
    stop: Callable[[], object]


@dataclass
class Transfers:
    copies: dict[FeedKey, Ongoing] = field(default_factory=dict)
    forwards: dict[str, Ongoing] = field(default_factory=dict)  # by URL

    def describe(self, keys: Iterable[FeedKey]) -> str:
        """For a question about stopping these copies."""
        lines = [f"{key.tpu.ref.name}: {self.copies[key].text}" for key in keys]
        return "\n".join([*lines, "", "Files that have arrived stay, and no half file is left."])

    @property
    def summaries(self) -> dict[FeedKey, Span]:
        """For the TPUs' rows."""
        return {key: Span(f"▸ {copy.text}", "accent") for key, copy in self.copies.items()}


# What the log pane shows in place of the live log: older lines, the previous run, or a copy.


MOST_LINES = 200_000
_MOST_CHARACTERS = 40_000_000
_OPENING_LINES, _FEWEST_LINES = 2000, 200  # for the whole pod, and for each worker
_BYTES_PER_LINE = 250  # or a night's progress bar, which is one line, would be fetched whole
_GROWTH = 4

Read = Callable[[LogBuffer, Extent], Awaitable[object]]


def opening(workers: int) -> Extent:
    """How much of a log is read at first."""
    return _extent(max(_FEWEST_LINES, _OPENING_LINES // max(1, workers)))


@dataclass(eq=False)
class PastLog:
    """Going further back reads a longer tail afresh, so all workers' lines stay in time order."""

    read: Read
    label: str  # for the border; empty for the live run's own older lines
    lines: int  # of each worker's, at the last read
    key: str = ""  # the one that opened it, and closes it
    log: LogBuffer | None = None
    loading: bool = False

    @property
    def full(self) -> bool:
        return self.log is not None and (self.log.window.first > 0 or self.lines >= MOST_LINES)

    def deepen(self, shown: LogBuffer) -> None:
        by_worker = Counter(line.worker for line in shown.window.since(0))
        self.lines = min(MOST_LINES, _GROWTH * max([self.lines, *by_worker.values()]))

    async def load(self) -> None:
        log = LogBuffer(MOST_LINES, _MOST_CHARACTERS, keep_file=False)
        self.loading = True
        try:
            await self.read(log, _extent(self.lines))
            self.log = log
        finally:
            self.loading = False


def _extent(lines: int) -> Extent:
    return Extent(lines, lines * _BYTES_PER_LINE)


# What the app's state needs from whoever shows it.


Severity = Literal["information", "warning", "error"]


class Spawned(Protocol):
    @property
    def is_finished(self) -> bool: ...


class Listener(Protocol):
    state: FleetState

    @property
    def chips_in_view(self) -> Tpu | None:
        """The TPU whose chips are worth reading often."""

    def update(self) -> None:
        """Something has changed."""

    def say(self, text: str, severity: Severity = "information") -> None: ...

    def report(self, error: Exception) -> None:
        """Show an error that nobody was waiting for."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> Spawned:
        """Run it until it ends or the app does. What it raises is reported."""

    async def ask_passphrase(self, prompt: str) -> str | None: ...


# What streams in from workers: logs, deploys and chip readings. One workbench serves them all.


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
