"""Everything that the main screen shows: the fleet, and what this machine knows about each TPU."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import cache
from tpu_tui.fleet.poller import Poller
from tpu_tui.fleet.select import fits
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.records.journal import LOGIN_NOTE, UNFINISHED, Job, Progress
from tpu_tui.ops.records.plan import Create, Watch
from tpu_tui.ops.records.saved_specs import Saved
from tpu_tui.ops.session import Session
from tpu_tui.reservations import Reservation
from tpu_tui.ui.spans import Span

ABSENT = "ABSENT"  # the state of a row that stands for a job whose TPU does not exist
_FAILURE_SHOWN_SECONDS = 86400
_RECACHE_SECONDS = 60


class JobTask(NamedTuple):
    job: Job
    progress: Progress


class StandIn(NamedTuple):
    tpu: Tpu
    unless: tuple[Ref, ...]  # the names under which the real one would be listed


class FleetState:
    """`poll` and `read_local` block, and replace whole values, so the screen may read while they run."""

    def __init__(self, open_session: Callable[[], Session], patterns: Sequence[str]) -> None:
        self._open_session = open_session
        self._patterns = patterns
        self._poller: Poller | None = None
        self._cached_at = 0.0
        self._listed_from = time.time()  # the listing shows at least what had happened by then
        self.session = open_session()
        self.snapshot = cache.recall(self.session.settings)
        self.problem: TpuTuiError | None = None
        self.jobs: list[Job] = []
        self.reservations: list[Reservation] = []
        self.changing: dict[Ref, JobTask] = {}  # each TPU's latest job, if under way or gone wrong
        self.watching: dict[Ref, JobTask] = {}
        self.stand_ins: tuple[StandIn, ...] = ()
        self.runs: dict[Ref, Span] = {}
        self.dismissed: set[str] = set()

    @property
    def delay(self) -> float:
        return self._poller.delay if self._poller else self.session.settings.refresh_interval

    def poll(self) -> None:
        try:
            if not self.session.settings.project:  # the user may have set one since
                self.session = self._open_session()
            settings = self.session.settings
            self._poller = self._poller or Poller(self.session.cloud, settings.zones, self.snapshot)
        except TpuTuiError as error:
            self.problem = error
            return
        began = time.time()
        old, new = self.snapshot, self._poller.poll(also={ref.zone for ref in self.changing})
        if unchanged := (new.nodes, new.queued) == (old.nodes, old.queued):
            new = replace(new, nodes=old.nodes, queued=old.queued)  # so that `is` tells the screen
        self.snapshot, self.problem = new, new.problem()
        self._listed_from = began
        if not self.problem and (not unchanged or time.time() - self._cached_at > _RECACHE_SECONDS):
            cache.remember(settings, new)
            self._cached_at = time.time()

    def read_local(self) -> None:
        jobs = self.session.jobs.all()
        changing: dict[Ref, JobTask] = {}
        watching: dict[Ref, JobTask] = {}
        for job in reversed(jobs):
            for progress in job.tasks:
                latest = watching if job.plan.action == "babysit" else changing
                latest |= dict.fromkeys(progress.task.claims, JobTask(job, progress))
        self.changing = {ref: errand for ref, errand in changing.items() if self._worth_showing(errand)}
        self.watching = {
            ref: errand for ref, errand in watching.items() if errand.progress.status in UNFINISHED
        }
        self.jobs, self.reservations = jobs, self.session.reservations.all()
        self.stand_ins = self._stand_ins()

    def tpus(self) -> list[Tpu]:
        listed = self.snapshot.tpus
        present = {tpu.ref for tpu in listed} if self.stand_ins else set()
        absent = [tpu for tpu, unless in self.stand_ins if self.snapshot.live and present.isdisjoint(unless)]
        every = [*listed, *absent]
        return [t for t in every if not self._patterns or any(fits(t, name) for name in self._patterns)]

    def holder(self, tpu: Tpu) -> Reservation | None:
        holds = [held for held in self.reservations if held.covers(tpu.ref)]
        return max(holds, key=lambda held: held.alive, default=None)

    def notice(self) -> Span | None:
        """The one thing, if any, that needs the user's attention most."""
        if self.problem and self.snapshot.tpus:
            return Span(f"Showing old data. {self.problem.message} {self.problem.hint}", "bad")
        if any(
            errand.progress.note == LOGIN_NOTE
            for errand in (*self.changing.values(), *self.watching.values())
        ):
            return Span("A job is paused until you log in again. Run: tpu-tui doctor", "bad")
        if stuck := [job for job in self.jobs if job.awaits_resume]:
            more = f" and {len(stuck) - 1} more" if len(stuck) > 1 else ""
            return Span(
                f"Interrupted: {stuck[0].plan.title}{more}. Press 3 for jobs, then R to resume.", "warn"
            )
        return None

    def _worth_showing(self, errand: JobTask) -> bool:
        job, progress = errand
        if progress.status == "done":
            return progress.last_active > self._listed_from
        recent = time.time() - progress.last_active < _FAILURE_SHOWN_SECONDS
        return progress.status in UNFINISHED or (
            progress.status == "failed" and recent and job.id not in self.dismissed
        )

    def _stand_ins(self) -> tuple[StandIn, ...]:
        """Between a delete and a create there is no node, but the TPU must not drop out of sight."""
        rows = {}
        for _, progress in (*self.watching.values(), *self.changing.values()):
            task = progress.task
            for step in task.steps:
                if isinstance(step, Create | Watch):
                    spec = step.specs[0] if isinstance(step, Create) else step.spec
                    tpu = replace(
                        Saved(spec, "", 0).as_tpu(self.session.settings.project),
                        name=task.ref.name,
                        state=ABSENT,
                    )
                    rows[task.ref] = StandIn(tpu, task.claims)
        return tuple(rows.values())
