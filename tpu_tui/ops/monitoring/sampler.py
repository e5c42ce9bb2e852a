"""Which TPUs are sampled, and when: all at once for a command, or on and on for the app."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tpu_tui.clock import backoff
from tpu_tui.loading import bulk_import
from tpu_tui.model import Phase, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.settings import Settings

if TYPE_CHECKING:
    from tpu_tui.ops.monitoring.prober import Prober
    from tpu_tui.remote.ssh.keys import Keyring

# Pauses between two samples of one TPU, in refresh intervals.
CURSOR_PAUSE, IN_VIEW_PAUSE, OUT_OF_VIEW_PAUSE, LONGEST_PAUSE = 2, 6, 60, 120
MAX_KEPT_WORKERS = 128
MAX_TPUS_AT_ONCE = 64
COMMAND_SECONDS = 60.0
# Connections that are not kept are rationed: this many at once, then five in each refresh interval.
_BURST, _RATION = 64, 5
_AT_ONCE_IN_APP = 16
_ROWS_PER_REFRESH = 3  # so that a tall table costs no more CPU than a short one

_DUTIES_KEPT = 30
_Key = tuple[str, str, str]


def can_sample(tpu: Tpu) -> bool:
    """GKE's machines are not ours to log in to."""
    return tpu.phase is Phase.READY and bool(tpu.workers) and not (tpu.legacy or tpu.managed_by)


def needs_tunnel(settings: Settings) -> bool:
    """Each IAP tunnel is a gcloud process and a line in the audit log, so none is opened unasked."""
    by_proxy = settings.ssh_route in ("auto", "proxy") and "iap-tunnel" in settings.ssh_proxy_command
    return settings.ssh_route == "iap" or by_proxy


async def sample_once(session: Session, tpus: Sequence[Tpu]) -> dict[Tpu, Activity]:
    """For a command, on a loop of its own. TPUs that are not reached in COMMAND_SECONDS are unknown."""
    wanted = list(filter(can_sample, tpus))
    if not wanted:
        return {}
    # Each TPU's host keys take a call, and the default pool has only a few threads on a small machine.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_TPUS_AT_ONCE))
    prober, turns = _new_prober(session), asyncio.Semaphore(MAX_TPUS_AT_ONCE)
    late = Activity(time.time(), error=f"Not sampled within {COMMAND_SECONDS:.0f} seconds. Name fewer TPUs.")
    found = dict.fromkeys(wanted, late)

    async def sample(tpu: Tpu) -> None:
        async with turns:
            found[tpu] = (await prober.probe(tpu)).activity

    tasks = [asyncio.ensure_future(sample(tpu)) for tpu in wanted]
    try:
        done, _ = await asyncio.wait(tasks, timeout=COMMAND_SECONDS)
        for task in done:
            task.result()
    finally:
        await _cancel(tasks)
        await prober.close()
    return found


@dataclass
class _Row:
    tpu: Tpu
    activity: Activity | None = None
    duties: deque[float | None] = field(default_factory=lambda: deque(maxlen=_DUTIES_KEPT))
    tried: float = -float("inf")
    misses: int = 0
    kept: bool = False  # its connections are open
    plotted: bool = False  # its last sample looked for curves
    task: "asyncio.Task[None] | None" = None


class Sampler:
    """For the app. It lives on one event loop, has no timer of its own, and none of its calls waits."""

    def __init__(
        self,
        session: Session,
        on_sample: Callable[[Tpu, Activity], None],
        on_bug: Callable[[Exception], None],
        keyring: Callable[[], Awaitable["Keyring"]] | None = None,
    ) -> None:
        self.taken = 0  # rises with every sample
        self.turns = 0  # rises only with those that change what the header counts
        self._keyring = keyring
        self._session, self._settings = session, session.settings
        self._tunnelled = needs_tunnel(session.settings)
        self._on_sample, self._on_bug = on_sample, on_bug
        self._prober: asyncio.Future[Prober] | None = None
        self._rows: dict[_Key, _Row] = {}
        self._tpus: Sequence[Tpu] = ()
        self._in_view: Sequence[Tpu] = ()
        self._cursor: Tpu | None = None
        self._asked: set[_Key] = set()
        self._retry: set[_Key] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._allowance, self._allowance_at = float(_BURST), time.monotonic()
        self._closed = False

    def activity(self, tpu: Tpu) -> Activity | None:
        row = self._rows.get(_key(tpu))
        return row.activity if row else None

    def duties(self, tpu: Tpu) -> Sequence[float | None]:
        """Oldest first."""
        row = self._rows.get(_key(tpu))
        return row.duties if row else ()

    def why_unknown(self, tpu: Tpu) -> str:
        """Empty if there is nothing to explain, as before the first sample."""
        if not can_sample(tpu):
            return ""
        if not self._settings.sample_use:
            return "Not sampled: the sample_use setting is off."
        if self._tunnelled and _key(tpu) not in self._asked:
            return "Not sampled until you open its log or chips, since that takes an IAP tunnel."
        activity = self.activity(tpu)
        return activity.error if activity else ""

    def ask(self, tpu: Tpu) -> None:
        """The user has turned to this TPU's workers. Look again now, even through IAP or after a refusal."""
        self._asked.add(_key(tpu))
        self._retry.add(_key(tpu))
        self._start_due()

    def tick(self, tpus: Sequence[Tpu], in_view: Sequence[Tpu] = (), cursor: Tpu | None = None) -> None:
        """Starts the samples that are due. `tpus` is the live listing: the same object, until it changes."""
        if not self._settings.sample_use or self._closed:
            return
        if tpus is not self._tpus:
            self._tpus = tpus
            self._follow_listing()
        self._in_view, self._cursor = in_view, cursor
        self._start_due()

    async def close(self) -> None:
        self._closed = True
        await _cancel(list(self._tasks))
        if self._prober:
            await (await self._prober).close()

    def _follow_listing(self) -> None:
        before, self._rows = self._rows, {}
        for tpu in filter(can_sample, self._tpus):
            row = before.get(_key(tpu))
            if row and row.tpu.workers == tpu.workers:
                row.tpu = tpu
                del before[_key(tpu)]
            else:
                row = _Row(tpu)
            self._rows[_key(tpu)] = row
        self._retry &= self._rows.keys()
        for gone in before.values():
            self.taken += 1
            self.turns += 1
            if gone.task:
                gone.task.cancel()
            if gone.kept or gone.task:
                self._spawn(self._hang_up(gone))

    def _start_due(self) -> None:
        if self._closed:
            return
        near = self._near()
        keepers = _within(MAX_KEPT_WORKERS, near)
        now, interval = time.monotonic(), self._settings.refresh_interval
        self._allowance = min(_BURST, self._allowance + _RATION * (now - self._allowance_at) / interval)
        self._allowance_at = now
        for key, row in self._rows.items():
            if row.kept and not row.task and key not in keepers:
                row.task = self._spawn(self._hang_up(row))
        for key, row in near.items():
            at_cursor = self._cursor is not None and key == _key(self._cursor)
            pause = (
                CURSOR_PAUSE
                if (at_cursor or self._is_followed(key, row)) and key in keepers
                else max(IN_VIEW_PAUSE, len(near) / _ROWS_PER_REFRESH)
            )
            lacks_curves = at_cursor and not row.plotted and bool(row.activity and row.activity.run)
            if lacks_curves or self._is_due(key, row, pause, now):
                self._start(key, row, keep=key in keepers, curves=True, rationed=row.activity is not None)
        room = _AT_ONCE_IN_APP // 2 - len(self._tasks)  # the rest is left for rows that the user turns to
        if room > 0 and (self._allowance > 0 or self._retry):
            far = [(key, row) for key, row in self._rows.items() if key not in near and not row.task]
            due = [
                (key, row)
                for key, row in far
                if self._is_due(
                    key, row, IN_VIEW_PAUSE if self._is_followed(key, row) else OUT_OF_VIEW_PAUSE, now
                )
            ]
            due.sort(key=lambda item: (item[0] not in self._retry, item[1].tried))
            for key, row in due[:room]:
                self._start(key, row, keep=False, curves=False, rationed=True)

    def _near(self) -> dict[_Key, _Row]:
        """The rows in view, the cursor's first."""
        keys = map(_key, [self._cursor, *self._in_view] if self._cursor else self._in_view)
        return {key: self._rows[key] for key in keys if key in self._rows}

    def _is_followed(self, key: _Key, row: _Row) -> bool:
        """The user has started or opened its run, and will want to hear of the end soon."""
        return key in self._asked and row.activity is not None and row.activity.run == "running"

    def _is_due(self, key: _Key, row: _Row, pause: float, now: float) -> bool:
        if self._tunnelled and key not in self._asked:
            return False
        backed_off = backoff(pause, row.misses + 1, LONGEST_PAUSE)
        return key in self._retry or now - row.tried >= backed_off * self._settings.refresh_interval

    def _start(self, key: _Key, row: _Row, *, keep: bool, curves: bool, rationed: bool) -> None:
        if row.task or len(self._tasks) >= _AT_ONCE_IN_APP:
            return
        retry = key in self._retry
        if rationed and not (keep or retry):
            if self._allowance <= 0:
                return
            self._allowance -= len(row.tpu.workers)
        self._retry.discard(key)
        row.kept, row.plotted = keep, curves
        row.task = self._spawn(self._sample(row, keep, curves, retry))

    async def _sample(self, row: _Row, keep: bool, curves: bool, retry: bool) -> None:
        try:
            prober = await self._loaded_prober()
            if retry:
                prober.forget_refusal(row.tpu)
            row.misses += 1
            activity, reached = await prober.probe(row.tpu, keep=keep, curves=curves)
            if reached:
                row.misses = 0
            self._keep(row, activity)
            await prober.save_now_and_then()
        finally:
            row.tried, row.task = time.monotonic(), None

    def _keep(self, row: _Row, activity: Activity) -> None:
        before = row.activity
        if before and not activity.curves and activity.run_id == before.run_id:
            activity = replace(activity, curves=before.curves)  # rows out of view are sampled without them
        row.activity = activity
        row.duties.append(activity.duty)
        self.taken += 1
        if _counted(before) != _counted(activity):
            self.turns += 1
        self._on_sample(row.tpu, activity)

    async def _hang_up(self, row: _Row) -> None:
        try:
            await (await self._loaded_prober()).hang_up(row.tpu)
        finally:
            row.kept, row.task = False, None

    async def _loaded_prober(self) -> "Prober":
        async def load() -> "Prober":
            keyring = await self._keyring() if self._keyring else None
            return await asyncio.to_thread(_new_prober, self._session, keyring)

        self._prober = self._prober or asyncio.ensure_future(load())
        return await asyncio.shield(self._prober)

    def _spawn(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_bug(error)
        elif not self._tasks:
            self._start_due()  # there may have been no room for some


def _new_prober(session: Session, keyring: "Keyring | None" = None) -> "Prober":
    with bulk_import():
        from tpu_tui.ops.monitoring.prober import Prober
    return Prober(session, keyring)


def _key(tpu: Tpu) -> _Key:
    return tpu.zone, tpu.name, tpu.id


def _counted(activity: Activity | None) -> tuple[bool, bool, bool]:
    if activity is None:
        return False, False, False
    return activity.failed, activity.stalled, activity.idle_since is not None


def _within(workers: int, rows: dict[_Key, _Row]) -> set[_Key]:
    """As many of the rows, in order, as have no more than this many workers between them."""
    chosen = set()
    for key, row in rows.items():
        if len(row.tpu.workers) <= workers:
            workers -= len(row.tpu.workers)
            chosen.add(key)
    return chosen


async def _cancel(tasks: Sequence["asyncio.Future[None]"]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
