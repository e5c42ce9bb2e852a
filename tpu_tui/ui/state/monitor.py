"""The loops that keep the app's state current, and tell a listener."""

from collections.abc import Awaitable, Callable
from functools import partial

from tpu_tui.ops.execution.notify import notify
from tpu_tui.ui.background import Alarm, in_thread, repeat
from tpu_tui.ui.state.listener import Listener
from tpu_tui.ui.state.toasts import Toasts
from tpu_tui.ui.state.workers import WorkerFeeds

_BUSY_SECONDS = 0.25  # between looks at the journals while a job is running


class Monitor:
    def __init__(self, listener: Listener, worker_feeds: WorkerFeeds) -> None:
        self._listener, self._state, self._worker_feeds = listener, listener.state, worker_feeds
        self._toasts = Toasts(self._state)
        self._cloud_due, self._local_due, self._runs_due = Alarm(), Alarm(), Alarm()
        self._job_steps: list[tuple[int, bool]] = []

    def start(self) -> None:
        state = self._state
        self._every(self._read_local, self._local_due, lambda: _BUSY_SECONDS if self._job_steps else 1)
        self._every(self._read_cloud, self._cloud_due, lambda: state.delay)
        self._every(self._read_runs, self._runs_due, lambda: state.session.settings.refresh_interval)
        self._listener.spawn(self._worker_feeds.watch_chips())

    def refresh_soon(self) -> None:
        for alarm in (self._cloud_due, self._local_due, self._runs_due):
            alarm.ring()

    def read_local_soon(self) -> None:
        self._local_due.ring()

    def _every(self, look: Callable[[], Awaitable[None]], due: Alarm, pause: Callable[[], float]) -> None:
        self._listener.spawn(repeat(look, due, pause, self._listener.report))

    async def _read_cloud(self) -> None:
        first = not self._state.snapshot.live
        await in_thread(self._state.poll)
        if first:
            self._runs_due.ring()
        for tpu in self._toasts.preempted():
            text = f"{tpu.name} is {tpu.state}."
            self._listener.say(text, "warning")
            settings = self._state.session.settings
            self._listener.spawn(in_thread(partial(notify, settings, "preempted", tpu.ref, text)))
        self._listener.update()

    async def _read_local(self) -> None:
        await in_thread(self._state.read_local)
        running = [progress for _, progress in self._state.changes if progress.status == "running"]
        steps = [(progress.step, progress.under_way) for progress in running]
        if steps != self._job_steps and self._state.snapshot.live:
            self._cloud_due.ring()  # whenever a job moves on, the cloud has changed
        self._job_steps = steps
        for toast in self._toasts.of_jobs():
            self._listener.say(*toast)
        self._listener.update()

    async def _read_runs(self) -> None:
        if self._state.snapshot.live:  # cached rows may have old addresses
            await self._worker_feeds.read_runs(self._state.tpus())
