"""The loops that keep the state current, and what they announce."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from tpu_tui.model import Tpu
from tpu_tui.ops.monitoring.noticer import Noticer, outcomes_told_once, summed_up
from tpu_tui.ops.monitoring.sampler import Sampler, can_sample
from tpu_tui.ops.records.history import Event, notify
from tpu_tui.ops.records.last_words import event_words
from tpu_tui.ops.records.statuses import UNFINISHED
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.text import plural
from tpu_tui.ui.background import Wakeup, in_thread, repeat
from tpu_tui.ui.state.feeds import Listener, Severity, WorkerFeeds
from tpu_tui.ui.state.fleet import FleetState

# Noticing what is worth a toast: jobs that end or raise an alert.


_SEVERITIES: dict[str, Severity] = {
    **dict.fromkeys(("recovered", "run finished", "finished", "job"), "information"),
    **dict.fromkeys(("failed", "run failed", "login"), "error"),
}
_BY_WEIGHT: tuple[Severity, ...] = ("information", "warning", "error")
_QUIET_SECONDS = 0.75  # after which a burst is over
_LONGEST_BURST = 6.0
_MOST_QUOTED = 3


class Toasts:
    """Events wait until no more are coming, so that a burst is one toast."""

    def __init__(self, state: FleetState) -> None:
        self._state = state
        self._since = time.time()
        self._alerts_told: dict[str, int] = {}
        self._statuses: dict[tuple[str, int], str] = {}
        self._burst: list[Event] = []
        self._began = self._latest = 0.0

    @property
    def waiting(self) -> bool:
        return bool(self._burst)

    def add(self, event: Event) -> None:
        self._latest = time.monotonic()
        if not self._burst:
            self._began = self._latest
        self._burst.append(event)

    def due(self) -> tuple[str, Severity] | None:
        now = time.monotonic()
        if not self._burst or (now - self._latest < _QUIET_SECONDS and now - self._began < _LONGEST_BURST):
            return None
        events, self._burst = self._burst, []
        return toast_for(events)

    def look_at_jobs(self) -> None:
        before, self._statuses = self._statuses, {}
        for job in self._state.jobs:
            for alert in job.alerts[self._alerts_told.get(job.id, 0) :]:
                self._alerts_told[job.id] = self._alerts_told.get(job.id, 0) + 1
                if alert["time"] > self._since:
                    place = job.tasks[alert["task"] or 0].place
                    self.add(Event(alert["time"], *place, alert["what"], alert["text"]))
            for number, progress in enumerate(job.tasks):
                self._statuses[job.id, number] = progress.status
                was = before.get(
                    (job.id, number), "running" if job.created > self._since else progress.status
                )
                quiet = job.plan.parent or job.plan.race_of or job.plan.watches  # those speak through alerts
                if was in UNFINISHED and progress.status in ("done", "cancelled") and not quiet:
                    title = f"{job.plan.action.capitalize()} {progress.task.ref.name}: {progress.status}."
                    restorable = job.plan.action == "delete" and progress.task.undo
                    hint = (
                        "Press u to restore it."
                        if restorable and progress.status == "done"
                        else progress.hint
                    )
                    self.add(Event(time.time(), *progress.place, "job", f"{title}\n{hint}".strip()))


def toast_for(events: Sequence[Event]) -> tuple[str, Severity]:
    """A few are quoted, and more are summed up. An expired login always is, since it says what to do."""
    severities = (_SEVERITIES.get(event_words(event.event, event.message), "warning") for event in events)
    severity = max(severities, key=_BY_WEIGHT.index)
    if len(events) <= _MOST_QUOTED:
        return "\n".join(event.message for event in events), severity
    jobs = sum(event.event == "job" for event in events)
    lines = [
        summed_up(outcomes_told_once(events)),
        f"{plural(jobs, 'job')} ended. Press 3 for jobs." if jobs else "",
        next((event.message for event in events if event.event == "login"), ""),
        f"Press h for all {len(events) - jobs} events." if len(events) > jobs else "",
    ]
    return "\n".join(line[0].upper() + line[1:] for line in lines if line), severity


# The loops that keep the app's state current, and tell a listener.


_BUSY_SECONDS = 0.25  # between looks at the journals while a job is running
_DETAILS_SECONDS = 2  # between looks at the curves that are on screen
_REST_SECONDS = 0.2  # for which the cursor must stay before its row is sampled
_REFRESHES_PER_LISTING = 2  # of the team's leases, since each listing is billed
_TOLD = ("preempted", "expired", "failed", "run_failed", "run_finished")  # of what no job reports


class Polling:
    def __init__(self, listener: Listener, worker_feeds: WorkerFeeds) -> None:
        self._listener, self._state, self._worker_feeds = listener, listener.state, worker_feeds
        self._toasts = Toasts(self._state)
        self._cloud_due, self._local_due, self._details_due = Wakeup(), Wakeup(), Wakeup()
        self._job_steps: list[tuple[int, bool]] = []
        self._jobs_read = asyncio.Event()
        self._cached = self._state.snapshot
        self._noticer: Noticer | None = None
        self._ended_runs: list[tuple[Tpu, Activity]] = []  # yet to be recorded
        self._nodes: Sequence[Tpu] | None = None
        self._to_sample: Sequence[Tpu] = ()
        self._in_view: Sequence[Tpu] = ()
        self._cursor: Tpu | None = None
        self._resting: asyncio.TimerHandle | None = None

    def start(self) -> None:
        state = self._state
        self._every(self._read_local, self._local_due, lambda: _BUSY_SECONDS if self._busy else 1)
        self._every(self._read_details, self._details_due, lambda: _DETAILS_SECONDS)
        self._every(self._read_cloud, self._cloud_due, lambda: state.delay)
        self._every(self._read_team, Wakeup(), lambda: _REFRESHES_PER_LISTING * state.delay)
        self._listener.spawn(self._worker_feeds.watch_chips())

    async def close(self) -> None:
        self._state.past.leave()
        if self._resting:
            self._resting.cancel()
        if self._state.sampler:
            await self._state.sampler.close()

    def refresh_soon(self) -> None:
        self._cloud_due.ring()
        self._local_due.ring()

    def read_local_soon(self) -> None:
        self._local_due.ring()

    def look_at(self, in_view: Sequence[Tpu], cursor: Tpu | None) -> None:
        """These are sampled more often, but not while the user only passes over them."""
        if cursor is not self._cursor or in_view != self._in_view:
            self._in_view, self._cursor = in_view, cursor
            if self._resting:
                self._resting.cancel()
            self._resting = asyncio.get_running_loop().call_later(_REST_SECONDS, self._sample)

    def look_at_runs(self, ids: Sequence[str]) -> None:
        if (runs := self._state.runs) and ids != runs.wanted:
            runs.wanted = ids
            self._details_due.ring()

    @property
    def _busy(self) -> bool:
        return bool(self._job_steps) or self._toasts.waiting

    async def _read_details(self) -> None:
        runs = self._state.runs
        if runs is None or not runs.wanted:
            return
        if await in_thread(runs.read_details):
            self._listener.update()

    def _every(self, look: Callable[[], Awaitable[None]], due: Wakeup, pause: Callable[[], float]) -> None:
        self._listener.spawn(repeat(look, due, pause, self._listener.report))

    async def _read_cloud(self) -> None:
        state = self._state
        await in_thread(state.poll)
        self._listener.update()
        if state.snapshot.live and state.snapshot.time is not None:
            await self._notice()
            self._sample()
            await self._worker_feeds.forget_outdated_failures()
            if state.runs:
                await in_thread(partial(state.runs.note_seen, state.snapshot, state.activity_of))

    async def _read_team(self) -> None:
        """Apart from the others, which a bucket that hangs must not hold up."""
        if self._state.session.settings.team_bucket:
            await in_thread(self._state.read_team)
            self._local_due.ring()

    async def _notice(self) -> None:
        state = self._state
        await self._jobs_read.wait()
        self._noticer = self._noticer or Noticer(state.session.settings, self._cached, state.has_job)
        events = await in_thread(partial(self._noticer.listed, state.snapshot))
        if state.past.caught_up is None:  # these are from before the app opened, and go in its summary
            state.past.caught_up = time.time()
        else:
            self._tell_unwatched(events)
        if events:
            self._local_due.ring()

    async def _read_local(self) -> None:
        await self._record_ended_runs()
        try:
            await in_thread(self._state.read_local)
        finally:
            self._jobs_read.set()
        running = [progress for _, progress in self._state.changes if progress.status == "running"]
        steps = [(progress.step, progress.under_way) for progress in running]
        if steps != self._job_steps and self._state.snapshot.live:
            self._cloud_due.ring()  # whenever a job moves on, the cloud has changed
        self._job_steps = steps
        self._toasts.look_at_jobs()
        if toast := self._toasts.due():
            self._listener.say(*toast)
        self._listener.update()

    def _sample(self) -> None:
        state = self._state
        if self._noticer is None:  # there has been no listing, and cached rows may have old addresses
            return
        if state.snapshot.nodes is not self._nodes:
            self._nodes = state.snapshot.nodes
            self._to_sample = [tpu for tpu in self._nodes if can_sample(tpu) and state.shows(tpu)]
        state.sampler = state.sampler or Sampler(
            state.session, self._sampled, self._listener.report, self._worker_feeds.keyring
        )
        state.sampler.tick(self._to_sample, self._in_view, self._cursor)

    def _sampled(self, tpu: Tpu, activity: Activity) -> None:
        """Other rows are drawn after the next look at the journals, within a second."""
        if self._noticer and self._noticer.has_news(tpu, activity):
            self._ended_runs.append((tpu, activity))
        if self._cursor and tpu.ref == self._cursor.ref:
            self._listener.update()

    async def _record_ended_runs(self) -> None:
        while self._ended_runs and self._noticer:
            events = await in_thread(partial(self._noticer.sampled, *self._ended_runs.pop()))
            opened = self._state.past.caught_up or time.time()
            self._tell_unwatched([event for event in events if event.time > opened])

    def _tell_unwatched(self, events: Sequence[Event]) -> None:
        """A babysitter tells of its own TPU."""
        settings = self._state.session.settings
        watched = {ref for _, progress in self._state.watches for ref in progress.task.claims}
        for event in events:
            if event.event in _TOLD and event.ref not in watched:
                self._toasts.add(event)
                self._listener.spawn(
                    in_thread(partial(notify, settings, event.event, event.ref, event.message))
                )
