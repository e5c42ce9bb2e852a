"""A run as people and scripts see it: one row, which says no more than is known. Everything blocks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json, Ref
from tpu_tui.ops.costs import Spend, run_cost
from tpu_tui.ops.records.curves import Latest
from tpu_tui.ops.records.jobs import JobTask
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.mirror import read_mirror
from tpu_tui.ops.records.runs import Run, State
from tpu_tui.ops.records.sightings import last_sighting
from tpu_tui.ops.workers.checkpoints import checkpoint_dir
from tpu_tui.remote.deploys.recipes import MASK
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.settings import Settings
from tpu_tui.storage import is_locked, state_dir
from tpu_tui.text import iso_time

RowState = State | Literal["unknown"]  # "unknown": nothing watches it, and it has not been seen of late
GOING = ("waiting", "running", "unknown")
FAILED = ("failed", "ended")
FRESH_SECONDS = 600.0  # for which a run that nothing watches is taken to be as it was last seen
_JOB_FOLLOWS_WITHIN = 60.0  # a launch records its runs, and then their job
_SAID_BY_STATE = re.compile(r"^its run has (ended|failed|finished)(, but may not have succeeded)?(: |$)")


class RunRow(NamedTuple):
    """Of plain values, since the index stores it."""

    id: str
    name: str
    state: RowState
    reason: str
    created: float
    started: float | None = None
    ended: float | None = None
    last_known: float | None = None  # how far its time and cost go, if it is unwatched or nobody saw it end
    attempts: int = 0
    cost: float | None = None  # dollars
    cost_at_most: bool = False
    metrics: Mapping[str, float] = {}  # can be nan or infinite
    diverged: str = ""
    sweep: str = ""
    job: str = ""  # which a sweep's members share
    swept: Mapping[str, str] = {}  # the variables that differ within its sweep
    rerun_of: str = ""
    watched: bool = False  # a controller is at work on it
    tpu: str = ""
    zone: str = ""
    tpu_id: str = ""
    accelerator_type: str = ""
    owner: str = ""
    command: str = ""
    env: Mapping[str, str] = {}
    commit: str = ""
    dirty: bool = False
    results: str = ""  # the folder here, once something has come home
    checkpoints: str = ""
    elsewhere: bool = False  # another machine has published it, and it has no record here
    mine: bool = True

    @property
    def whose(self) -> str:
        """Of a run that is elsewhere."""
        return ("yours" if self.mine else f"{self.owner or 'someone'}'s") + ", on another machine"

    @property
    def over(self) -> bool:
        return self.state not in GOING

    @property
    def spend(self) -> Spend | None:
        return None if self.cost is None else Spend(self.cost, self.cost_at_most)

    @property
    def loss(self) -> float | None:
        """The latest; or, if it plots no loss, of the first name that it does plot."""
        return self.metrics.get("loss", next(iter(self.metrics.values()), None))

    @property
    def variables(self) -> str:
        return " ".join([f"{name}={value}" for name, value in self.swept.items()])

    def seconds(self, now: float) -> float | None:
        """From its first start to its end, with the waits between attempts."""
        if self.started is None:
            return None
        return max(0.0, (self.ended or self.last_known or now) - self.started)

    def record(self) -> Json:
        """Scripts depend on these keys."""
        return {
            "id": self.id,
            "name": self.name,
            "tpu": self.tpu or None,
            "zone": self.zone or None,
            "accelerator_type": self.accelerator_type or None,
            "owner": self.owner or None,
            "state": None if self.state == "unknown" else self.state,
            "reason": self.reason or None,
            "command": self.command or None,
            "env": self.env,
            "commit": self.commit or None,
            "dirty": self.dirty if self.commit else None,
            "attempts": self.attempts,
            "start_time": iso_time(self.started),
            "end_time": None if self.last_known else iso_time(self.ended),
            "cost": self.cost,
            "metrics": {name: value if value - value == 0 else None for name, value in self.metrics.items()},
            "results": self.results or None,
            "checkpoints": self.checkpoints or None,
            "cost_at_most": None if self.cost is None else self.cost_at_most,
            "diverged": self.diverged or None,
            "sweep": self.sweep or None,
            "job": self.job or None,
            "rerun_of": self.rerun_of or None,
            "watched": self.watched,
            "elsewhere": self.elsewhere,
        }


class Standing(NamedTuple):
    """Where a run stands, by its record, its job, and what was last seen of it."""

    state: RowState
    reason: str
    known_until: float  # what is open in its record is not counted beyond this
    watched: bool = False
    settled: bool = False  # only a change in its folder can change its row
    end_seen: bool = True


class Watches:
    """Finds the task that watches a run, reading only the jobs that it is asked about."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._tasks: dict[str, dict[str, JobTask]] = {}  # by job, then by run

    def of(self, run: Run) -> JobTask | None:
        if run.spec.job not in self._tasks:
            self._tasks[run.spec.job] = self._read(run.spec.job)
        return self._tasks[run.spec.job].get(run.id)

    def look_again(self) -> None:
        self._jobs = {key: job for key, job in self._jobs.items() if key in self._tasks}
        self._tasks = {}

    def _read(self, job_id: str) -> dict[str, JobTask]:
        if not job_id.isalnum():
            return {}
        try:
            job = self._jobs[job_id] = (
                self._jobs.get(job_id) or Job(state_dir() / "jobs" / job_id)
            ).refresh()
        except (OSError, TpuTuiError):
            return {}
        # Every task of a queue has all of its runs. The one that has taken a run counts, else a live one.
        tasks = [JobTask(job, each) for each in job.tasks]
        tasks.sort(key=lambda each: (each.progress.status == "running", each.progress.unfinished))
        taken = {run: each for each in tasks if (run := each.progress.facts.get("run_id"))}
        return {run: each for each in tasks for run in each.progress.run_ids} | taken


def has_its_turn(run: Run, watch: JobTask) -> bool:
    """A task that serves a queue is about one run at a time."""
    return bool(watch.progress.facts.get("run_id", watch.progress.task.watch.run) == run.id)


def standing_of(settings: Settings, run: Run, watch: JobTask | None, now: float) -> Standing:
    status = run.status
    watched = watch is not None and watch.progress.status == "running"
    its_turn = watch is not None and has_its_turn(run, watch)
    if status.outcome:
        watched, resume = watched and its_turn, _resume_words(watch) if its_turn else ""
        settled = all(tenure.ended is not None for tenure in status.tenures) and not (watched or resume)
        reason = "; ".join(filter(None, (without_outcome(status.why), resume)))
        return Standing(status.state, reason, now if watched else _last_look(run, watch), watched, settled)
    if watch and watched and status.open_attempt:
        return Standing("running", watch.progress.note, now, watched)
    if watch and watched:
        return Standing("waiting", watch.progress.activity if its_turn else "queued", now, watched)
    return _unwatched(settings, run, watch, now)


def is_open(run: Run, standing: Standing) -> bool:
    """Whether its TPU may have been up for it after `known_until`."""
    unclosed = run.status.open_attempt or any(each.ended is None for each in run.status.tenures)
    return bool(unclosed) and not (standing.settled and standing.end_seen)


def _unwatched(settings: Settings, run: Run, watch: JobTask | None, now: float) -> Standing:
    spec, status, seen, resume = run.spec, run.status, last_sighting(run), _resume_words(watch)
    last = _last_look(run, watch)
    if seen and seen.state != "running":
        until = max(last, seen.time) if seen.over_by else seen.time
        reason = "; ".join(filter(None, (seen.why, resume)))
        return Standing(seen.state, reason, until, settled=not resume, end_seen=not seen.over_by)
    if watch and watch.progress.status == "done" and has_its_turn(run, watch):  # the user deleted its TPU
        why = watch.progress.message.removeprefix("Ended: ").rstrip(".")
        return Standing("cancelled", why, last, settled=True)
    if seen or status.open_attempt:
        last, alone = (
            max(last, seen.time if seen else 0),
            "its watch was cancelled" if spec.job else "nothing watches it",
        )
        why = resume or (seen.why if seen else "") or alone
        return Standing("running" if now - last < FRESH_SECONDS else "unknown", why, last)
    if watch and resume:  # the job that brings its TPU up goes on alone, and may have started it
        return Standing(
            "unknown" if has_its_turn(run, watch) and not status.machine.id else "waiting", resume, last
        )
    if watch and watch.progress.status == "failed":
        return Standing("failed", watch.progress.message.rstrip("."), last, settled=True)
    young = now - spec.created < _JOB_FOLLOWS_WITHIN
    job_is_gone = spec.job and not (young or (state_dir() / "jobs" / spec.job / "plan.json").exists())
    if status.cancelled or watch or job_is_gone:
        when = "between attempts" if status.attempts else "before it could start"
        return Standing("cancelled", when, last, settled=True)
    if young if spec.job else _is_deploying(settings, run):
        return Standing("waiting", "starting" if spec.job else "deploying", last)
    return Standing("unknown", "its job cannot be read" if spec.job else "its deploy was interrupted", last)


def _resume_words(watch: JobTask | None) -> str:
    if watch is None or watch.progress.status != "interrupted":
        return ""
    return f"its job was interrupted. To go on: tpu-tui jobs resume {watch.job.id}"


def without_outcome(why: str) -> str:
    """The cause alone, for a place that has the state beside it."""
    return _SAID_BY_STATE.sub("", why)


def _last_look(run: Run, watch: JobTask | None) -> float:
    """The last time at which its record is known to have been true."""
    status, times = run.status, [run.spec.created]
    times += [each.ended or each.began for each in status.attempts]
    times += [each.ended or each.began for each in status.tenures]
    if watch and has_its_turn(run, watch):
        number = next(n for n, each in enumerate(watch.job.tasks) if each is watch.progress)
        with suppress(OSError):
            times.append((watch.job.folder / f"watched-{number}").stat().st_mtime)
    return max(times)


def _is_deploying(settings: Settings, run: Run) -> bool:
    return is_locked(DeployStore(settings, Ref(run.status.machine.zone, run.spec.name)).lock_file)


def row_of(settings: Settings, run: Run, latest: Latest, standing: Standing) -> RunRow:
    spec, status = run.spec, run.status
    attempts, held = status.attempts, status.tenures[-1] if status.tenures else None
    spend = run_cost(settings, run, standing.known_until)
    ended = None
    if standing.state not in GOING:
        ended = (status.outcome and attempts and attempts[-1].ended) or standing.known_until
    return RunRow(
        run.id,
        spec.name,
        standing.state,
        standing.reason,
        spec.created,
        started=attempts[0].began if attempts else None,
        ended=ended,
        last_known=None if standing.watched or (ended and standing.end_seen) else standing.known_until,
        attempts=len(attempts),
        cost=round(spend.dollars, 4) if spend else None,
        cost_at_most=bool(spend and spend.at_most),
        metrics=latest.metrics,
        diverged=status.diverged or latest.diverged,
        sweep=spec.sweep,
        job=spec.job,
        swept={name: spec.env.get(name, MASK) for name in spec.swept},
        rerun_of=spec.rerun_of,
        watched=standing.watched,
        tpu=status.machine.name or (held.name if held else "" if spec.parallel else spec.name),
        zone=status.machine.zone or (attempts[-1].zone if attempts else next(iter(spec.zones), "")),
        tpu_id=status.machine.id,
        accelerator_type=held.accelerator_type if held else spec.accelerator_type,
        owner=spec.owner,
        command=spec.command,
        env=spec.env,
        commit=spec.commit,
        dirty=spec.dirty,
        checkpoints=checkpoint_dir(run) or "",
        results=spec.terms.to if status.brought or (ended and read_mirror(run).delivered) else "",
    )
