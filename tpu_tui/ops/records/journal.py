"""One job on disk: its plan, and an append-only log of events from which its state is rebuilt."""

import copy
import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from tpu_tui import __version__, codec
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.model import Json, Key, Ref
from tpu_tui.ops.records.last_words import reworded
from tpu_tui.ops.records.plan import Check, Delete, Plan, Redeploy, Save, Task, WaitReady, Watch, specs_of
from tpu_tui.ops.records.statuses import LOGIN_NOTE as LOGIN_NOTE
from tpu_tui.ops.records.statuses import UNFINISHED as UNFINISHED
from tpu_tui.storage import damaged, read_record, try_flock, write_record
from tpu_tui.text import short_duration

# What a task has sent to the cloud, as its journal holds it. A resume trusts these and nothing else.


F = TypeVar("F")


@dataclass(frozen=True)
class Attempt:
    """A create that may have reached Google."""

    zone: str
    first: float  # when it was first, and last, on its way
    last: float
    operation: str = ""  # once Google is known to have accepted it
    failed: bool = False  # it surely made no TPU, though a dead resource may be left
    id: str | None = None  # of what it made, if that has since failed or gone missing
    accelerator_type: str = ""  # with the zone, it says which of the task's specs was sent


@dataclass(frozen=True)
class Created:
    zone: str
    id: str
    accelerator_type: str = ""


@dataclass(frozen=True)
class Deleting:
    """A delete that may have reached Google."""

    id: str
    operation: str = ""
    finished: bool = False


@dataclass(frozen=True)
class Started:
    """A deploy has succeeded on every worker."""

    start: str  # empty if it has no run command


@dataclass(frozen=True)
class Kept:
    """A watch has ended, and has left this TPU up against its terms."""

    id: str
    why: str
    time: float  # by Google's clock


Fact = Attempt | Created | Deleting | Started | Kept
TYPES = {"attempt": Attempt, "created": Created, "deleting": Deleting, "started": Started, "kept": Kept}


def read_fact(wanted: type[F], facts: Json, key: str) -> F | None:
    return codec.decode(wanted, facts[key]) if facts.get(key) else None


def stored(facts: Json) -> Json:
    """Typed facts as plain tables. One that no longer holds is an empty table."""
    return {key: _table(value) if key in TYPES else value for key, value in facts.items()}


def _table(fact: Fact | Json | None) -> Json:
    return {key: value for key, value in codec.encode(fact or {}).items() if key != "type"}


# One job on disk: its plan, and an append-only log of events from which its state is rebuilt.


FORMAT = 3  # 2 added launches and Compute Engine, and 3 the runs
_ENDING = {"time": float, "status": Literal["done", "failed", "cancelled"], "message": str, "hint": str}
_EVENT_FIELDS: dict[str, dict[str, Any]] = {
    "alert": {"time": float, "what": str, "text": str},
    "runner": {"pid": int},
    "note": {"text": str, "until": float | None, "since": float | None},
    "step": {"time": float, "step": int},
    "stop": _ENDING,
    "end": _ENDING,
}


@dataclass(frozen=True)
class _StoredPlan:
    created: float
    plan: Plan


@dataclass
class Progress:
    """How far one task has come."""

    task: Task
    keys: frozenset[Key]  # the resources that it is about
    status: str = "running"  # or interrupted, done, failed, cancelled
    step: int = 0
    times: dict[int, list[float]] = field(default_factory=dict)  # each step's start, then its end
    facts: Json = field(default_factory=dict)  # what was sent to the cloud, for a resume to check
    note: str = ""
    until: float | None = None  # the end of a countdown
    since: float | None = None  # the start of a wait with no deadline
    message: str = ""
    hint: str = ""
    failure: str = ""  # of a failed task: passing (worth resuming), refused, called_off or final
    stop: Json | None = None  # a request to stop that the runner has yet to honour

    @property
    def unfinished(self) -> bool:
        return self.status in UNFINISHED

    @property
    def watching(self) -> bool:
        """Whether it is at a watch, and not at a step before or after one."""
        return isinstance(self.task.steps[self.step], Watch)

    @property
    def attempt(self) -> Attempt | None:
        return read_fact(Attempt, self.facts, "attempt")

    @property
    def created(self) -> Created | None:
        return read_fact(Created, self.facts, "created")

    @property
    def deleting(self) -> Deleting | None:
        return read_fact(Deleting, self.facts, "deleting")

    @property
    def place(self) -> Ref:
        """With several zones to try, only the journal knows where the TPU ended up."""
        return self.task.ref._replace(zone=self.created.zone) if self.created else self.task.ref

    def spec_of(self, fact: Attempt | Created) -> Spec:
        """What the task asked for, when it made this."""
        there = (spec for spec in self.task.creates if spec.zone == fact.zone)
        return next(spec for spec in there if fact.accelerator_type in ("", spec.accelerator_type))

    @property
    def watched_spec(self) -> Spec:
        """What a watch was planned for. Of several types, a launch keeps to the first that it gets."""
        planned = self.task.watch.spec
        if self.created is None or self.created.accelerator_type in ("", planned.accelerator_type):
            return planned
        got = (spec for spec in self.task.creates if spec.accelerator_type == self.created.accelerator_type)
        return next(got, planned)

    @property
    def activity(self) -> str:
        """What it is doing now, in a few words."""
        text = self.note or self.task.steps[self.step].activity
        if self.until is not None:
            return f"{text}, retry in {short_duration(self.until - time.time() + 0.999)}"
        return text if self.since is None else f"{text} for {short_duration(time.time() - self.since)}"

    @property
    def under_way(self) -> bool:
        """Whether Google has accepted a request of this task, or the task has settled down to wait."""
        sent = self.facts.get("operation") or any(f and f.operation for f in (self.attempt, self.deleting))
        waiting = bool(self.times) and isinstance(self.task.steps[self.step], Watch | WaitReady)
        return waiting or bool(self.until or self.note) or bool(sent or self.facts.get("under_way"))

    @property
    def last_active(self) -> float:
        return max((times[-1] for times in self.times.values()), default=0)

    @property
    def took(self) -> float:
        return sum(self.seconds(step) or 0 for step in self.times)

    @property
    def kept(self) -> Kept | None:
        return read_fact(Kept, self.facts, "kept")

    @property
    def started(self) -> Started | None:
        return read_fact(Started, self.facts, "started")

    @property
    def follows_deploys(self) -> bool:
        return (
            isinstance(watch := self.task.steps[-1], Watch)
            and watch.deploy is not None
            and not watch.queue  # its runs have their turns
            and self.status == "running"
            and not self.stop
        )

    @property
    def closed(self) -> bool:
        """Whether there is nothing left for a resume to do."""
        return self.status == "done" or (self.status == "failed" and bool(self.facts.get("closed")))

    @property
    def run_ids(self) -> set[str]:
        """The run that it watches or deploys, if it is about one, and all those of its queue."""
        planned = {step.run for step in self.task.steps if isinstance(step, Watch | Redeploy) and step.run}
        queued = {run for step in self.task.steps if isinstance(step, Watch) for run in step.queue}
        return queued | ({self.facts["run_id"]} if "run_id" in self.facts else planned)

    @property
    def recoveries(self) -> int:
        return int(self.facts.get("recovered", 0))

    @property
    def resume_from(self) -> int:
        """Until the delete is over, the TPU may have been edited, so it is checked and saved again."""
        return 0 if isinstance(self.task.steps[self.step], Check | Save | Delete) else self.step

    def status_of(self, step: int) -> str:
        if step == self.step:
            return self.status
        return "done" if step < self.step else "pending"

    def seconds(self, step: int) -> float | None:
        times = [*self.times.get(step, ()), *([time.time()] if self.status == "running" else [])]
        return times[1] - times[0] if len(times) > 1 else None

    def apply(self, event: Json) -> None:
        kind = event["event"]
        if kind == "start" and not self.closed:
            self.status, self.message, self.hint = "running", "", ""
            self.stop = self.stop if self.stop and self.stop["status"] == "done" else None
        elif kind == "facts":
            for key in TYPES.keys() & event["facts"].keys():
                read_fact(TYPES[key], event["facts"], key)
            self.facts |= event["facts"]
        elif kind == "note":
            self.note, self.until, self.since = event["text"], event.get("until"), event.get("since")
        elif kind == "stop":
            self.stop = event
        elif kind in ("step", "end"):
            if len(running := self.times.get(self.step, [])) == 1:
                running.append(event["time"])
            self.note, self.until, self.since = "", None, None
            if kind == "step":
                self.step = range(len(self.task.steps)).index(event["step"])
                self.times[self.step] = [event["time"]]
            else:
                self.status, self.hint = event["status"], event["hint"]
                self.message = reworded(event["message"])
                self.failure = event.get("failure", "")


class Job:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        self.lock_file = folder / "lock"  # held by the runner, so a free lock means that it is gone
        self._log = folder / "events.jsonl"
        self._offset = 0
        self._reading = threading.Lock()
        self._view: Job | None = None  # a view is its own view
        stored = _read_plan(folder / "plan.json")
        self.created, self.plan = stored.created, stored.plan
        self.tasks = [Progress(task, frozenset(self.plan.keys(task))) for task in self.plan.tasks]
        self.alerts: list[Json] = []
        self.pid: int | None = None
        self._version = __version__  # of its process
        self.interruption_told = False
        # Of a race. The journal's first `won` or `called_off` decides it, whichever process wrote that.
        self.decided = False
        self.winner: int | None = None

    @classmethod
    def create(cls, folder: Path, plan: Plan) -> "Job":
        record = {"created": time.time(), "plan": codec.encode(plan)}
        write_record(folder / "plan.json", FORMAT, record)
        return cls(folder)

    @property
    def status(self) -> str:
        statuses = {progress.status for progress in self.tasks}
        return next(s for s in (*UNFINISHED, "failed", "cancelled", "done") if s in statuses)

    @property
    def succeeded(self) -> bool:
        """A launch that the user's delete has ended is done, but its run did not succeed."""
        ran = self.plan.action != "launch" or all(progress.facts.get("succeeded") for progress in self.tasks)
        return self.status == "done" and ran

    @property
    def outdated(self) -> bool:
        """Whether it runs in a process of another version, which may not outlast the upgrade."""
        return self.status == "running" and self._version != __version__ and not self.plan.race_of

    @property
    def revision(self) -> int:
        """Grows with each event that has been read."""
        return self._offset

    @property
    def awaits_resume(self) -> bool:
        """A job that is resumed resumes its own recoveries and races, so those do not wait for the user."""
        if self.status != "interrupted" or self.plan.parent:
            return False
        if self.plan.race_of:
            with suppress(OSError, TpuTuiError):
                return Job(self.folder.with_name(self.plan.race_of)).refresh().status != "interrupted"
        return True

    @property
    def listed_under(self) -> str:
        """The job whose own it is. A race stays in view until it has left nothing behind."""
        return self.plan.parent or (self.plan.race_of if self.status == "done" else "")

    @property
    def losers(self) -> list[Progress]:
        """The tasks of a race that have yet to take back what they asked for."""
        others = [progress for number, progress in enumerate(self.tasks) if number != self.winner]
        return [progress for progress in others if self.decided and progress.status != "done"]

    @property
    def output_file(self) -> Path:
        """What the runner's commands printed."""
        return self.folder / "output.log"

    @property
    def detail(self) -> str:
        """What the task that decides the job's status is doing, or how it ended."""
        tasks = self.tasks if self.winner is None else (self.tasks[self.winner], *self.tasks)
        telling = next(progress for progress in tasks if progress.status == self.status)
        text = telling.activity if telling.status == "running" else telling.message
        return f"started by an older version, so resume it; {text}" if self.outdated else text

    def remaining(self) -> Plan:
        """What a resume would do."""
        if self.status in ("running", "done") and not self.outdated:
            raise Refused(
                f"Job {self.id} is {self.status}, so there is nothing to resume.", "See: tpu-tui jobs"
            )
        if not (tasks := tuple(p.task.from_step(p.resume_from) for p in self.tasks if not p.closed)):
            raise self.nothing_to_resume
        return replace(self.plan, tasks=tasks, skipped=())

    @property
    def nothing_to_resume(self) -> Refused:
        message = f"The run of job {self.id} is over and its TPU is gone, so there is nothing to resume."
        return Refused(message, f"Launch it again. To see how it ended: tpu-tui jobs show {self.id}")

    def append(self, event: str, task: int | None = None, *, sync: bool = False, **details: Any) -> None:
        line = json.dumps({"event": event, "task": task, "time": time.time(), **details}).encode() + b"\n"
        descriptor = os.open(self._log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with open(descriptor, "ab") as file:
            size = os.fstat(descriptor).st_size
            torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            file.write(b"\n" + line if torn else line)
            file.flush()
            if sync:
                os.fsync(descriptor)

    def refresh(self) -> "Job":
        """Take in new events, and notice a runner that has gone. A view stays as it is."""
        if self._view is self:
            return self
        with self._reading:
            self._read()
            if self.status == "running" and (probe := self._probe()) is not None:
                self._read()  # it may have ended properly just now
                for progress in self.tasks:
                    if progress.status == "running":
                        progress.status = "interrupted"
                os.close(probe)
            for progress in self.tasks:
                if progress.status == "interrupted" and progress.stop:
                    progress.apply(progress.stop | {"event": "end"})
        return self

    def view(self) -> "Job":
        """The job as it stands, for a thread that must not see it change."""
        with self._reading:
            view = self._view
            if view is None or (view._offset, view.status) != (self._offset, self.status):
                view = copy.copy(self)
                view.alerts = list(self.alerts)
                view.tasks = [
                    replace(p, times=copy.deepcopy(p.times), facts=dict(p.facts)) for p in self.tasks
                ]
                self._view = view._view = view
            return view

    def _probe(self) -> int | None:
        try:
            return try_flock(self.lock_file, shared=True) if self.folder.is_dir() else None
        except OSError:  # a runner that we cannot look for may well be there
            return None

    def _read(self) -> None:
        try:
            if self._log.stat().st_size == self._offset:
                return
            with self._log.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except OSError:  # not written yet, or not readable now; the next refresh goes on from here
            return
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        for line in whole.splitlines():
            try:
                self._apply(json.loads(line))
            except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError):
                continue  # a torn write; nothing was sent on the strength of it

    def _apply(self, event: Json) -> None:
        for key, wanted in _EVENT_FIELDS.get(event["event"], {}).items():
            codec.check(wanted, event.get(key))
        if event["event"] == "alert":
            self.alerts.append(event | {"text": reworded(event["text"])})
        elif event["event"] == "runner":
            self.pid, self.interruption_told = event["pid"], False
            self._version = str(event.get("version"))
        elif event["event"] == "interrupted":
            self.interruption_told = True
        elif event["event"] in ("won", "called_off"):
            if event["event"] == "won" and not self.decided:
                self.tasks[event["task"]].keys = frozenset()  # it is the waiting job's from now on
                self.winner = event["task"]
            self.decided = True
        else:
            for progress in self.tasks if event["task"] is None else [self.tasks[event["task"]]]:
                progress.apply(event)


def _read_plan(path: Path) -> _StoredPlan:
    try:
        stored = codec.decode(_StoredPlan, read_record(path, FORMAT))
    except codec.Misshapen as error:
        message = f"{path} is damaged, or was written by a newer tpu-tui."
        raise TpuTuiError(message, "Upgrade tpu-tui, repair the file, or move it away.") from error
    tasks = stored.plan.tasks
    steps = [step for task in tasks for step in task.steps]
    whole = tasks and all(task.steps for task in tasks) and all(getattr(s, "specs", True) for s in steps)
    if not (whole and all(spec.well_formed for step in steps for spec in specs_of(step))):
        raise damaged(path)
    return stored
