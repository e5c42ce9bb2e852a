"""What a step has to hand: the cloud, its journal, and ways to wait that can be cancelled."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tpu_tui.clock import backoff
from tpu_tui.cloud.changes import Change
from tpu_tui.cloud.source import Operation
from tpu_tui.errors import CloudError, Failure, LocksUnknown, Refused, TpuTuiError
from tpu_tui.model import Kind, Phase, Ref
from tpu_tui.ops.records import history
from tpu_tui.ops.records.history import notify
from tpu_tui.ops.records.journal import Job, stored
from tpu_tui.ops.records.statuses import LOGIN_NOTE
from tpu_tui.ops.session import Session

if TYPE_CHECKING:
    from tpu_tui.cloud.shapes import Reading

T = TypeVar("T")
Expected = Callable[["Reading | None"], bool]
LOOKS = 5  # that must agree before we believe what contradicts us
READ_ONLY_NOTE = "paused while read-only mode is on"
_PAUSE_NOTES = {
    Failure.RATE_LIMIT: "rate limited",
    Failure.OUTAGE: "no answer from Google",
    Failure.BUSY: "another change is under way",
    Failure.LOGIN: LOGIN_NOTE,
}


class Stopped(Exception):
    """The task was asked to stop."""


class TimedOut(TpuTuiError):
    pass


class Work:
    def __init__(self, session: Session, job: Job, number: int) -> None:
        self.session = session
        self.settings = session.settings
        self.clock = session.clock
        self.job = job
        self.number = number
        self.progress = job.tasks[number]
        self.facts = self.progress.facts
        self.has_said_why = False  # it has raised an alert about how it ends
        self._last_error = ""
        self._troubles = 0  # passing failures in a row
        self._trouble_since = self._trouble_until = 0.0

    def record(self, **facts: Any) -> None:
        """Write facts down for good. Whatever they announce may be sent only after this returns."""
        self.write("facts", facts=stored(facts))

    def write(self, event: str, **details: Any) -> None:
        """Append to the journal. A full disk is waited out, since giving up could strand a deleted TPU."""
        deadline = self.clock.awake() + self.settings.wait_timeout
        while True:
            try:
                self.job.append(event, self.number, sync=event != "step", **details)
                break
            except OSError:
                if self.clock.awake() > deadline or not self.job.folder.is_dir():
                    raise
            self.pause(self.settings.poll_interval)
        self.job.refresh()

    def note(self, text: str, *, until: float | None = None, since: float | None = None) -> None:
        if (text, until) != (self.progress.note, self.progress.until):
            with suppress(OSError):  # a note is only for show
                self.job.append("note", self.number, text=text, until=until, since=since)
            self.job.refresh()

    def alert(self, what: str, text: str, *, notify_user: bool = True) -> None:
        with suppress(OSError):
            self.job.append("alert", self.number, what=what, text=text)
        history.record(self.settings, what, self.progress.place, text)
        if notify_user:
            notify(self.settings, what, self.progress.place, text)

    @property
    def unattended(self) -> bool:
        """It works for another job, so it waits trouble out where a user's own job would give up."""
        return bool(self.job.plan.parent or self.job.plan.race_of)

    @property
    def output_file(self) -> Path:
        """What a babysitter's jobs print goes with the babysitter, which is what the user follows."""
        parent = self.job.plan.parent
        return (
            self.job.folder.with_name(parent) / self.job.output_file.name if parent else self.job.output_file
        )

    def pause(self, seconds: float, or_until: Callable[[], bool] = lambda: False) -> None:
        """Raises Stopped as soon as the task is asked to stop."""
        self.clock.sleep(seconds, until=lambda: self._is_stopped() or or_until())
        if self._is_stopped():
            raise Stopped

    def _is_stopped(self) -> bool:
        return self.job.refresh().tasks[self.number].stop is not None

    async def unless_stopped(self, awaitable: Awaitable[T]) -> T:
        import asyncio  # only a job that speaks SSH needs it

        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=0.1))[0]:
                self.pause(0)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def polls(self, goal: str) -> Iterator[None]:
        """Turns of a loop that must end by the deadline. The last one begins after it."""
        self._last_error = ""
        for turn, _ in enumerate(
            self.clock.turns(self.settings.wait_timeout, self.settings.poll_interval, self._is_stopped)
        ):
            if turn:
                self.pause(0)
            yield
        last = f" The last error: {self._last_error}" if self._last_error else ""
        raise TimedOut(f"Gave up waiting for {goal}.{last}", "The wait_timeout setting allows more time.")

    def back_off(self, error: CloudError) -> None:
        """Wait out a passing failure, and raise any other. A recovery never tires of waiting."""
        if not error.transient:
            raise error
        self._last_error = error.message
        calm = self.clock.awake() - self._trouble_until
        if not self._troubles or calm > self.settings.request_timeout + 2 * self.settings.poll_interval:
            self._troubles, self._trouble_since = 0, self.clock.awake()
        if self.clock.awake() - self._trouble_since > self.settings.wait_timeout and not self.unattended:
            raise error
        self._troubles += 1
        seconds = backoff(
            2 * self.settings.poll_interval, self._troubles, 20 * self.settings.poll_interval, spread=True
        )
        self.note(_PAUSE_NOTES[error.kind], until=time.time() + seconds)
        self.pause(seconds)
        self._trouble_until = self.clock.awake()
        self.note("")

    def patiently(self, read: Callable[[], T]) -> T:
        """Outlast passing failures, and confirm a refusal. Only for reads: a change may have happened."""
        before, refusals = self._troubles, 0
        while True:
            try:
                result = read()
            except CloudError as error:
                refusals += not error.transient
                if error.transient or refusals > 2:
                    self.back_off(error)
                else:
                    self.pause(self.settings.poll_interval)
            else:
                self._troubles = before
                return result

    def read(self, kind: Kind, ref: Ref) -> "Reading | None":
        found = self.patiently(lambda: self.session.read(kind, ref))
        return None if found and found.tpu.id in self.facts.get("deleted_before", ()) else found

    def confirm(self, kind: Kind, ref: Ref, expected: Expected, looks: int = LOOKS) -> "Reading | None":
        """The first reading that is as expected. Any other is believed only after this many in a row."""
        for look in range(looks):
            self.pause(self.settings.poll_interval * look)
            if expected(found := self.read(kind, ref)):
                break
        return found

    def members(self, resource: "Reading") -> list["Reading"]:
        return self.patiently(lambda: self.session.source(resource.tpu.kind).members(resource))

    def send(self, change: Change, protected: tuple[Ref, ...] = (), **facts: Any) -> str:
        """The one place where a job changes the cloud. It checks the guards, then records, then sends."""
        self.pause(0)
        unattended = self.progress.deleting or self.unattended
        while change.verb == "create" and unattended and self.session.read_only:
            self.note(READ_ONLY_NOTE)  # failing here would leave the TPU deleted
            self.pause(self.settings.poll_interval)
        guarded = dict.fromkeys((*protected, *self._guarded(change)))
        self.session.guard(*guarded, requester=self.job.plan.requester)
        if self.job.plan.parent and change.verb in ("delete", "stop") and not self._clears_failed_create:
            self._require_evidence(change)
        self.record(**facts)
        return self.session.source(change.kind).begin(change)

    def wait_for_locks(self, unknown: LocksUnknown) -> None:
        """Until the team's can be read. Whatever was read before this is out of date."""
        if not self.unattended:
            raise unknown
        began, pause = self.clock.awake(), self.settings.poll_interval
        told = bool(self.job.plan.parent) and not self.job.plan.race_of  # a watch tells of its own waits
        for failures in itertools.count(1):
            self.note(unknown.message.rstrip("."))
            if not told and (told := self.clock.awake() - began >= self.settings.wait_timeout):
                self.alert(
                    "waiting", f"{self.progress.place} is not deleted, and may be billed. {unknown.message}"
                )
            self.pause(backoff(pause, failures, 20 * pause))
            if not self.session.reservations.survey().team_problem:
                break
        self.note("")

    def wait_for(self, operation: str, change: Change, over: Expected) -> Operation:
        """How an operation ends. If it never says, it yields once the resource has long been `over` it."""
        source, looks = self.session.source(change.kind), 0
        for _ in self.polls("Google to finish the change"):
            try:
                state = self.patiently(lambda: source.poll(operation, creating=change.verb == "create"))
            except CloudError as error:
                if error.transient:
                    raise
                break  # forgotten or forbidden, which says nothing of the outcome
            if state.done or state.error:
                return state
            looks = looks + 1 if over(self.read(change.kind, change.ref)) else 0
            if looks >= LOOKS:
                break
        return Operation()

    def _require_evidence(self, change: Change) -> None:
        from tpu_tui.ops.execution.gate import require_evidence  # SSH is slow to import

        if (found := self.confirm(change.kind, change.ref, bool)) is None:
            raise CloudError(Failure.NOT_FOUND, f"{change.ref} no longer exists.")
        step, members = self.progress.task.steps[self.progress.step], self.members(found)
        if (
            found.tpu.phase is Phase.READY
            and len(members) < len(found.tpu.node_names)
            and not self.progress.task.creates
        ):
            raise Refused(f"Not all slices of {change.ref.name} could be read.", "It was not touched.")
        require_evidence(self.session, self.job.plan, step, found.tpu, [each.tpu for each in members])
        self.pause(0)

    @property
    def _clears_failed_create(self) -> bool:
        """What a failed create left is our own, and was never up."""
        return self.progress.attempt is not None and self.progress.attempt.failed

    def _guarded(self, change: Change) -> tuple[Ref, ...]:
        """A task that overrides a guard lists what stays protected."""
        task = self.progress.task
        return () if task.overrides or self._clears_failed_create else task.endangered(change)
