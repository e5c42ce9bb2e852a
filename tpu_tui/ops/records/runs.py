"""The record of a run: a spec that is frozen when it is confirmed, and a status that its controller writes.

A run has attempts. Each is one start on the workers, or a setup that failed before it.
"""

import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tpu_tui import clock, codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.remote.status import RunStatus, verdict
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, state_dir, write_atomic, write_record

if TYPE_CHECKING:
    from tpu_tui.cloud.source import Spec

FORMAT = 1
State = Literal["waiting", "running", "finished", "failed", "ended", "killed", "replaced", "cancelled"]
# "given_up": the TPU is not to be had again. "out_of_time": --max-time or --max-cost.
Outcome = Literal[
    "", "finished", "failed", "ended", "killed", "replaced", "out_of_time", "given_up", "cancelled"
]
Cause = Outcome | Literal["setup", "preempted", "rebooted", "stalled", "chips"]


@dataclass(frozen=True)
class RunSpec:
    id: str
    name: str  # of the TPU, or of the request for its slices
    origin: Literal["launch", "deploy", "babysit", "stand-in"]  # that holds a sweep's TPU between runs
    owner: str
    created: float
    zones: tuple[str, ...]  # those that would do, the first choice first
    accelerator_type: str
    command: str = ""  # as people may see it; empty for a deploy that starts nothing, or a TPU's own watch
    env: Mapping[str, str] = field(default_factory=dict)  # without secrets
    commit: str = ""
    dirty: bool = False
    folder: str = ""  # on the workers
    recipe: str = ""
    replaces: tuple[str, ...] = ()  # the earlier starts that the user agreed to end, or UNSEEN
    force: bool = False  # even if they are another person's
    handed_to: str = ""  # the job that was watching its TPU when it was deployed
    scheduling: str = ""
    sweep: str = ""  # its name; the members also share their `job`
    swept: tuple[str, ...] = ()  # the variables that --each gave it
    parallel: int = 0  # the most TPUs that its sweep may use, if it waits in a queue for them
    own_setup: bool = False  # its setup reads one of those variables, so another run's will not do
    slices: int = 1
    rerun_of: str = ""
    # These two are set once more when a watch takes the run on, as are `replaces` and `force` in a queue.
    job: str = ""
    terms: RunPolicy = field(default_factory=RunPolicy)


@dataclass(frozen=True)
class RunAttempt:
    start: str  # the id that its workers and its log share; empty if it got no further than the setup
    zone: str
    tpu_id: str
    began: float
    ended: float | None = None
    cause: Cause = ""
    detail: str = ""


@dataclass(frozen=True)
class Tenure:
    """A time for which a TPU was up for the run, and so billed to it."""

    tpu_id: str
    name: str
    zone: str
    accelerator_type: str
    scheduling: str
    began: float
    ended: float | None = None
    slices: int = 1


@dataclass(frozen=True)
class Machine:
    """The run's own TPU: one that the user confirmed, that we created, or that has the run's label."""

    id: str = ""  # empty until a launch has one
    zone: str = ""
    created_by_run: bool = False
    create_time: float | None = None  # by Google's clock
    former_id: str = ""  # of the one before, which a lagging read may still show
    was_dead: bool = False
    doubt: str = ""  # something seen once, which a second look must confirm
    unhealthy_since: float | None = None
    name: str = ""  # for a run of a queue, whose own name it does not have
    uncleared: str = ""  # the run that had it before, until its files are out of the way
    has_set_aside: bool = False  # what such runs wrote, and may be nowhere else
    leftovers: str = ""  # what says that the results of an earlier run of its sweep are still on it


@dataclass(frozen=True)
class Status:
    machine: Machine = Machine()
    attempts: tuple[RunAttempt, ...] = ()
    outcome: Outcome = ""
    why: str = ""
    cancelled: bool = False  # its watch was, and may be resumed
    tenures: tuple[Tenure, ...] = ()
    diverged: str = ""  # where its loss turned NaN, in words
    # Counted against the terms.
    clock_from: float = 0.0
    started: bool = True  # False until a launch's command has first begun
    restarts: int = 0
    changed_machine: bool = False  # once, for chips that could not be opened
    recoveries: tuple[float, ...] = ()
    # What is on the workers.
    owed: Literal["", "deploy", "start"] = ""
    setup_error: str = ""
    adopts: bool = False  # the user has asked us to watch whichever start of theirs is there
    starts: tuple[str, ...] = ()  # those on this TPU that are the run's, with or without its tag
    seen: str = ""  # the state of the latest at the last look
    since: float = 0.0  # and since when
    told_of: str = ""  # the start whose crash has been notified
    # The results.
    fetched: bool = False  # at the first sign of an end, which a preemption may yet put in doubt
    collected: bool = False  # for good
    brought: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    empty: tuple[str, ...] = ()
    idled: bool = False  # --idle-timeout has passed, and they are fetched once more
    keep_because: str = ""  # what says that results are still on the TPU
    remarks: tuple[str, ...] = ()

    @property
    def state(self) -> State:
        match self.outcome:
            case "":
                return "cancelled" if self.cancelled else "running" if self.open_attempt else "waiting"
            case "out_of_time":
                return "killed"
            case "given_up":
                return "failed"
            case _:
                return self.outcome

    @property
    def open_attempt(self) -> RunAttempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].ended is None else None

    def with_attempt(self, start: str, began: float) -> "Status":
        """Once, however often the same start is reported."""
        if start and self.attempts and self.attempts[-1].start == start:
            return self
        earlier = self.with_attempt_ended("replaced", "", began).attempts
        return replace(
            self, attempts=(*earlier, RunAttempt(start, self.machine.zone, self.machine.id, began))
        )

    def with_attempt_ended(self, cause: Cause, detail: str, when: float) -> "Status":
        if (attempt := self.open_attempt) is None:
            return self
        ended = replace(attempt, ended=max(when, attempt.began), cause=cause, detail=detail)
        return replace(self, attempts=(*self.attempts[:-1], ended))

    def with_attempt_reopened(self) -> "Status":
        if not self.attempts or self.attempts[-1].start not in self.starts:
            return self
        going = replace(self.attempts[-1], ended=None, cause="", detail="")
        return replace(self, attempts=(*self.attempts[:-1], going))

    def with_tenure(self, up: Tenure | None, now: float) -> "Status":
        """`up` is what is being billed to it, as if that began now."""
        going = self.tenures[-1] if self.tenures and self.tenures[-1].ended is None else None
        if (going and going.tpu_id) == (up and up.tpu_id):
            return self
        past = (*self.tenures[:-1], replace(going, ended=max(now, going.began))) if going else self.tenures
        return replace(self, tenures=(*past, up) if up else past)

    def over(self, outcome: Outcome, why: str, when: float) -> "Status":
        ended = self.with_attempt_ended(outcome, why, when)
        return replace(ended, outcome=outcome, why=why)


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.id = folder, folder.name
        self.spec = codec.read(RunSpec, folder / "spec.json", FORMAT)
        self.status = Status()
        with suppress(FileNotFoundError):
            self.status = codec.read(Status, folder / "status.json", FORMAT)

    def update(self, status: Status) -> None:
        """It is on disk before anything is done on the strength of it."""
        if status != self.status:
            write_record(self.folder / "status.json", FORMAT, codec.encode(status))
            self.status = status

    def watch_by(self, job: str, terms: RunPolicy) -> None:
        """The run keeps its own buckets, since its path there must not change."""
        if (own := self.spec.terms).checkpoints:
            terms = replace(terms, checkpoints=own.checkpoints, checkpoint_locations=own.checkpoint_locations)
        self._respecify(replace(self.spec, job=job, terms=terms))

    def come_after(self, starts: tuple[str, ...], *, force: bool) -> None:
        self._respecify(replace(self.spec, replaces=starts, force=force))

    def _respecify(self, spec: RunSpec) -> None:
        self.spec = spec
        write_record(self.folder / "spec.json", FORMAT, codec.encode(self.spec))

    def keep_tpu_specs(self, specs: Sequence["Spec"]) -> None:
        """What it asked for, since a rerun may come long after its TPU and its job have gone."""
        write_record(self.folder / "tpu.json", 1, {"specs": codec.encode(specs)})

    def stacks_file(self, attempt: int) -> Path:
        """Where a stalled attempt's dump is kept."""
        return self.folder / f"stacks-{attempt}.txt"

    def ask_to_cancel(self) -> None:
        """Its controller, the one writer of its status, does the rest."""
        write_atomic(self.folder / "cancel", b"")

    @property
    def asked_to_cancel(self) -> bool:
        return (self.folder / "cancel").exists()

    def mark_reached(self, tpu: Tpu) -> None:
        """Before anything is put on a TPU's workers."""
        write_atomic(self.folder / "reached" / file_key(tpu.id), b"")

    @property
    def follows_another(self) -> bool:
        return bool(self.spec.parallel and self.spec.replaces)

    def has_touched(self, tpus: Iterable[Tpu]) -> bool:
        """False only for a TPU that it created and has never logged in to, which holds nothing."""
        only_watches = not self.spec.command and self.spec.origin != "stand-in"
        if (
            not self.status.machine.created_by_run
            or self.status.starts
            or only_watches
            or self.follows_another
        ):
            return True
        used = {attempt.tpu_id for attempt in self.status.attempts if attempt.start}
        return any(tpu.id in used or (self.folder / "reached" / file_key(tpu.id)).exists() for tpu in tpus)


class Runs:
    """One project's."""

    def __init__(self, settings: Settings) -> None:
        self.folder = all_runs_folder() / file_key(*settings.scope)

    def create(self, spec: RunSpec) -> Run:
        write_record(self.folder / spec.id / "spec.json", FORMAT, codec.encode(spec))
        return Run(self.folder / spec.id)

    def has(self, run_id: str) -> bool:
        """The id may come from a worker or a label, so it is not trusted as a path."""
        return (
            re.fullmatch(r"\w[\w-]{0,62}", run_id) is not None
            and (self.folder / run_id / "spec.json").is_file()
        )

    def get(self, run_id: str) -> Run:
        if not self.has(run_id):
            raise TpuTuiError(f"The record of run {run_id} is gone from {self.folder}.", "Launch it again.")
        return Run(self.folder / run_id)

    def note_end(self, found: RunStatus) -> None:
        """Of a run that nothing watches, by the deploy that is ending it. It never raises."""
        seen = verdict([found])
        with suppress(OSError, TpuTuiError):
            if seen.tag and not (run := self.get(seen.tag.run)).spec.job and run.status.open_attempt:
                outcomes: dict[str, Outcome] = {
                    each: each for each in ("finished", "failed", "ended", "killed")
                }
                outcome = outcomes.get(seen.state, "replaced")
                ago = min((time.time() - worker.ended for worker in found.workers if worker.ended), default=0)
                run.update(run.status.over(outcome, seen.detail, clock.now() - (0 if seen.alive else ago)))


def all_runs_folder() -> Path:
    return state_dir() / "runs"


def new_run_id() -> str:
    return secrets.token_hex(4)
