"""Everything that the main screen shows: the fleet, and what this machine knows about each TPU."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import snapshot
from tpu_tui.fleet.select import Use, fits
from tpu_tui.model import Key, Ref, Scope, Tpu
from tpu_tui.ops.costs import Price, cost
from tpu_tui.ops.monitoring.owners import Owner, Owners
from tpu_tui.ops.monitoring.sampler import Sampler, can_sample
from tpu_tui.ops.monitoring.use import use_of
from tpu_tui.ops.records.statuses import LOGIN_NOTE, UNFINISHED
from tpu_tui.ops.session import Session
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.reservations.reservation import Reservation
from tpu_tui.ui.background import explained
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.past import Past

if TYPE_CHECKING:  # the first frame needs no job and no API
    from tpu_tui.fleet.poller import Poller
    from tpu_tui.ops.ledger.rows import RunRow
    from tpu_tui.ops.records.journal import Job, Progress
    from tpu_tui.ui.state.runs import RunsState

# What a row or a job's task is about. A name alone does not say: a node and a queued resource can
# share one, and two requests can ask for the same node.


class FeedKey(NamedTuple):
    """A node, with the request that provides it. Its log is the same one before and after it exists."""

    tpu: Key
    request: str


def row_keys(scope: Scope, tpu: Tpu) -> tuple[Key, ...]:
    """A job is about a row if it is about any of these."""
    own = Key(scope, tpu.kind, tpu.ref)
    if not tpu.queued_resource:
        return (own,)
    request = Key(scope, "queued_resource", Ref(tpu.zone, tpu.queued_resource))
    return (request,) if tpu.is_request else (request, own)  # a stand-in bears its node's name


def feed_key(scope: Scope, tpu: Tpu) -> FeedKey:
    if not tpu.is_request:
        return FeedKey(Key(scope, tpu.kind, tpu.ref), tpu.queued_resource)
    request = tpu.queued_resource or tpu.name
    if len(tpu.node_names) == 1:
        return FeedKey(Key(scope, "node", Ref(tpu.zone, tpu.node_names[0])), request)
    return FeedKey(Key(scope, tpu.kind, tpu.ref), request)


# Everything that the main screen shows: the fleet, and what this machine knows about each TPU.


ABSENT = "ABSENT"  # the state of a row that stands for a job whose TPU does not exist
_FAILURE_SHOWN_SECONDS = 86400
_RECACHE_SECONDS = 60


class JobTask(NamedTuple):
    job: "Job"
    progress: "Progress"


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
        self.snapshot = snapshot.recall_listing(self.session.settings)
        self.read_only = self.session.settings.read_only
        self.problem: TpuTuiError | None = None
        self.jobs: list[Job] = []
        self.reservations: list[Reservation] = []
        self.locks_unknown = False  # the team's, which are shown as last read
        self.local_problems: list[TpuTuiError] = []  # records and folders of ours that cannot be read
        self.changes: list[JobTask] = []  # each TPU's latest, if under way or gone wrong
        self.watches: list[JobTask] = []
        self.stand_ins: tuple[StandIn, ...] = ()
        self.run_summaries: dict[FeedKey, Span] = {}
        self.sampler: Sampler | None = None  # from the first listing on
        self.past = Past()
        self.owners = Owners(self.session)
        self.runs: RunsState | None = None  # once they have been read
        self.dismissed: set[str] = set()
        self._latest_change: dict[Key, JobTask] = {}
        self._latest_watch: dict[Key, JobTask] = {}
        self._kept: dict[Key, JobTask] = {}

    @property
    def scope(self) -> Scope:
        return self.session.settings.scope

    @property
    def delay(self) -> float:
        return self._poller.delay if self._poller else self.session.settings.refresh_interval

    def poll(self) -> None:
        try:
            if not self.session.settings.project:  # the user may have set one since
                self.session = self._open_session()
            self.read_only = self.session.read_only
            settings = self.session.settings
            self._poller = self._poller or self.session.poller(known=self.snapshot)
        except TpuTuiError as error:
            self.problem = error
            return
        began = time.time()
        busy_zones = {
            ref.zone for _, progress in (*self.changes, *self.watches) for ref in progress.task.claims
        }
        old, new = self.snapshot, self._poller.poll(also=busy_zones)
        unchanged = (new.nodes, new.queued) == (old.nodes, old.queued)
        if unchanged:
            new = replace(new, nodes=old.nodes, queued=old.queued)  # so that `is` tells the screen
        self.snapshot, self.problem = new, new.problem()
        self._listed_from, self.owners = began, Owners(self.session)  # a plan or a command may have seen more
        if not self.problem and (not unchanged or time.time() - self._cached_at > _RECACHE_SECONDS):
            snapshot.remember_listing(settings, new)
            self._cached_at = time.time()

    def read_team(self) -> None:
        """One listing, which the next `read_local` takes in."""
        self.session.reservations.survey("fresh")

    def read_local(self) -> None:
        """What cannot be read is named, and hides nothing else."""
        problems = []
        for read in (self._read_jobs, self.read_reservations, self._read_runs, self._read_history):
            try:
                problems += read()
            except (OSError, TpuTuiError) as error:
                problems.append(explained(error))
        self.local_problems = problems

    def tpus(self) -> list[Tpu]:
        every = [*self.snapshot.tpus, *self._absent()]
        return list(filter(self.shows, every))

    def shows(self, tpu: Tpu) -> bool:
        return not self._patterns or any(fits(tpu, name) for name in self._patterns)

    def activity_of(self, tpu: Tpu) -> Activity | None:
        sample = self.sampler.activity(tpu) if self.sampler else None
        return sample if sample and can_sample(tpu) else None

    def why_unknown(self, tpu: Tpu) -> str:
        return self.sampler.why_unknown(tpu) if self.sampler else ""

    def cost_of(self, tpu: Tpu) -> Price | None:
        return Price(0.0) if tpu.state == ABSENT else cost(self.session.settings, tpu)

    def owner_of(self, tpu: Tpu) -> Owner | None:
        sample = self.activity_of(tpu)
        return self.owners.of(tpu, sample.users if sample else None)

    def use_of(self, tpu: Tpu) -> Use:
        watched = self.watch_of(tpu) is not None or self.watcher_of(tpu) is not None
        return use_of(self.session.settings, tpu, self.activity_of(tpu), watched, self.owner_of(tpu))

    @property
    def use_revision(self) -> object:
        """Differs whenever `use_of` may."""
        return self.sampler and self.sampler.taken, tuple(self._latest_watch), self.owners, self._watchers

    def has_job(self, tpu: Tpu) -> bool:
        change, watch = self.change_of(tpu), self.watch_of(tpu)
        changing = change is not None and change.progress.unfinished
        return changing or (watch is not None and watch.progress.status == "running")

    def change_of(self, tpu: Tpu) -> JobTask | None:
        latest = self._latest_of(tpu, self._latest_change)
        return latest if latest and self._worth_showing(latest) else None

    def watch_of(self, tpu: Tpu) -> JobTask | None:
        return self._latest_of(tpu, self._latest_watch)

    def why_kept(self, tpu: Tpu) -> str:
        """Why its last watch left it up against the terms; empty if it did not."""
        watch = self._latest_of(tpu, self._kept)
        kept = watch.progress.kept if watch and not tpu.hopeless else None
        is_that_one = kept and (kept.id == tpu.id or (tpu.queued_resource and (tpu.created or 0) < kept.time))
        return kept.why if kept and is_that_one else ""

    def changes_of(self, tpus: Iterable[Tpu]) -> list[JobTask]:
        return _distinct(map(self.change_of, tpus))

    def watches_of(self, tpus: Iterable[Tpu]) -> list[JobTask]:
        return _distinct(map(self.watch_of, tpus))

    def run_of(self, tpu: Tpu) -> Span | None:
        """What the app's own deploy or copy has to say, which outweighs a sample."""
        return self.run_summaries.get(feed_key(self.scope, tpu)) if self.run_summaries else None

    @property
    def failed_runs(self) -> frozenset[str]:
        return self.runs.failed if self.runs else frozenset()

    def count_failed(self, samples: Iterable[Activity]) -> int:
        """Those that are on TPUs now, and the recent ones whose TPUs have gone, or gone on to other work."""
        tags = [sample.verdict.tag for sample in samples if sample.failed]
        return len(self.failed_runs | {tag.run for tag in tags if tag}) + tags.count(None)

    def watched_run(self, tpu: Tpu) -> "RunRow | None":
        watched = self.runs.watched if self.runs else {}
        return watched.get(tpu.ref) or (
            watched.get(Ref(tpu.zone, tpu.queued_resource)) if tpu.queued_resource else None
        )

    def tpus_of(self, run: "RunRow | None") -> list[Tpu]:
        return self.runs.tpus_of(self.snapshot, run) if self.runs and run else []

    def holder(self, tpu: Tpu) -> Reservation | None:
        holds = [held for held in self.reservations if held.covers(tpu.ref) and held.kind != "watch"]
        return max(holds, key=lambda held: held.alive, default=None)

    def team_watch(self, tpu: Tpu) -> Reservation | None:
        """Another machine's. One that lapsed before this TPU was made was of a namesake."""
        for held in self.reservations:
            if held.kind == "watch" and not held.is_own_watch and held.covers(tpu.ref):
                return held if held.alive or (held.unwatched_since or 0) >= (tpu.created or 0) else None
        return None

    def watcher_of(self, tpu: Tpu) -> str | None:
        """Who watches it now, on another machine."""
        return held.user if (held := self.team_watch(tpu)) and held.alive else None

    @property
    def _watchers(self) -> list[str]:
        return [held.id for held in self.reservations if held.has_watcher]

    def notice(self) -> Span | None:
        """The one thing, if any, that needs the user's attention most."""
        if self.problem and self.snapshot.tpus:
            return Span(f"Showing old data. {self.problem.message} {self.problem.hint}", "bad")
        if any(progress.note == LOGIN_NOTE for _, progress in (*self.changes, *self.watches)):
            return Span("A job is paused until you log in again. Run: tpu-tui doctor", "bad")
        if stuck := [job for job in self.jobs if job.awaits_resume]:
            more = f" and {len(stuck) - 1} more" if len(stuck) > 1 else ""
            return Span(
                f"Interrupted: {stuck[0].plan.title}{more}. Press 3 for jobs, then R to resume.", "warn"
            )
        if old := [job for job in self.jobs if job.outdated]:
            return Span(
                f"An older version runs {old[0].plan.title}. Press 3 for jobs, then R to take it over.",
                "warn",
            )
        if problems := self.local_problems:
            more = f" ({len(problems) - 1} more)" if len(problems) > 1 else ""
            return Span(f"{problems[0].message}{more} {problems[0].hint}", "warn")
        return None

    def _read_jobs(self) -> list[TpuTuiError]:
        jobs = [job.view() for job in self.session.jobs.all()]
        self.session.jobs.tell_of_interruptions(jobs)
        changes: dict[Key, JobTask] = {}
        watches: dict[Key, JobTask] = {}
        for job in reversed(jobs):
            for progress in job.tasks:
                about = dict.fromkeys(progress.keys, JobTask(job, progress))
                if job.plan.watches:
                    watches |= about
                else:
                    changes |= about
        for key, watch in watches.items():  # one that has failed is shown as a failed change is
            change = changes.get(key)
            if watch.progress.status == "failed" and not _outlasts(change, watch):
                changes[key] = watch
        self._latest_change = changes
        self._latest_watch = {
            key: each for key, each in watches.items() if each.progress.status in UNFINISHED
        }
        self._kept = {key: each for key, each in watches.items() if each.progress.facts.get("kept")}
        self.changes = _distinct(each for each in changes.values() if self._worth_showing(each))
        self.watches = _distinct(self._latest_watch.values())
        self.jobs = jobs
        self.stand_ins = self._stand_ins()
        return self.session.jobs.unreadable()

    def read_reservations(self) -> list[TpuTuiError]:
        found = self.session.reservations.survey("last")
        self.reservations, self.locks_unknown = found.holds, bool(found.team_problem)
        return found.problems

    def _read_history(self) -> list[TpuTuiError]:
        if self.session.settings.project:
            self.past.read(self.session.settings, self.runs.rows if self.runs else ())
        return []

    def _read_runs(self) -> list[TpuTuiError]:
        from tpu_tui.ui.state.runs import RunsState

        if not self.session.settings.project:
            return []
        self.runs = self.runs or RunsState(self.session)
        return self.runs.read(self.past.last_open(self.session.settings))

    def _latest_of(self, tpu: Tpu, latest: dict[Key, JobTask]) -> JobTask | None:
        if not latest:
            return None
        found = [latest[key] for key in row_keys(self.scope, tpu) if key in latest]
        return max(found, key=lambda each: each.job.created, default=None)

    def _absent(self) -> list[Tpu]:
        if not (self.stand_ins and self.snapshot.live):
            return []
        scope = self.scope
        listed = {key for tpu in self.snapshot.tpus for key in row_keys(scope, tpu)}
        absent = []
        for tpu, unless in self.stand_ins:
            name = tpu.queued_resource or tpu.name
            if listed.isdisjoint(Key(scope, tpu.kind, ref) for ref in unless if ref.name == name):
                absent.append(tpu)
        return absent

    def _worth_showing(self, change: JobTask) -> bool:
        job, progress = change
        if progress.status == "done":
            return progress.last_active > self._listed_from
        recent = time.time() - progress.last_active < _FAILURE_SHOWN_SECONDS
        return progress.status in UNFINISHED or (
            progress.status == "failed" and recent and job.id not in self.dismissed
        )

    def _stand_ins(self) -> tuple[StandIn, ...]:
        """Between a delete and a create there is no node, but the TPU must not drop out of sight."""
        from tpu_tui.ops.records.plan import Create, Watch
        from tpu_tui.ops.records.saved_specs import Saved

        rows = {}
        for _, progress in (*self.watches, *self.changes):
            task = progress.task
            for step in task.steps:
                if isinstance(step, Create | Watch):
                    spec = step.specs[0] if isinstance(step, Create) else step.spec
                    tpu = Saved(spec, "", 0).as_tpu(self.session.settings.project)
                    request = spec.name if tpu.is_request else ""
                    tpu = replace(tpu, name=task.ref.name, state=ABSENT, queued_resource=request)
                    rows[spec.kind, spec.ref] = StandIn(replace(tpu, labels=spec.labels), task.claims)
        return tuple(rows.values())


def _outlasts(change: JobTask | None, watch: JobTask) -> bool:
    if change is None:
        return False
    return change.progress.unfinished or change.progress.last_active > watch.progress.last_active


def _distinct(tasks: Iterable[JobTask | None]) -> list[JobTask]:
    """One task can be about several rows."""
    return list({id(each.progress): each for each in tasks if each}.values())
