"""What a step has to hand: the cloud, its journal, and ways to wait that can be cancelled."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from tpu_tui.cloud.failures import from_operation
from tpu_tui.cloud.tpu_api.changes import Change
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Kind, Ref
from tpu_tui.ops.execution.notify import notify
from tpu_tui.ops.records.journal import LOGIN_NOTE, Job
from tpu_tui.ops.session import Session

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Reading

T = TypeVar("T")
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
        self.cloud = session.cloud
        self.job = job
        self.number = number
        self.progress = job.tasks[number]
        self.facts = self.progress.facts
        self._troubles = 0  # passing failures in a row
        self._trouble_since = self._trouble_until = 0.0

    def record(self, **facts: Any) -> None:
        """Write facts down for good. Whatever they announce may be sent only after this returns."""
        self.job.append("facts", self.number, sync=True, facts=facts)
        self.job.refresh()

    def note(self, text: str, *, until: float | None = None, since: float | None = None) -> None:
        if text != self.progress.note or until or self.progress.until:
            with suppress(OSError):  # a note is only for show
                self.job.append("note", self.number, text=text, until=until, since=since)
            self.job.refresh()

    def alert(self, what: str, text: str) -> None:
        with suppress(OSError):
            self.job.append("alert", self.number, what=what, text=text)
        notify(self.settings, what, self.progress.task.ref, text)

    def pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self.job.refresh().tasks[self.number].stop:
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.25))
        raise Stopped

    def polls(self, goal: str) -> Iterator[None]:
        """Turns of a loop that must end by the deadline."""
        deadline = time.monotonic() + self.settings.wait_timeout
        while time.monotonic() < deadline:
            yield
            self.pause(self.settings.poll_interval)
        raise TimedOut(f"Gave up waiting for {goal}.", "The wait_timeout setting allows more time.")

    def back_off(self, error: CloudError) -> None:
        """Wait out a passing failure, and raise any other. A recovery never tires of waiting."""
        if not error.passing:
            raise error
        calm = time.monotonic() - self._trouble_until
        if not self._troubles or calm > self.settings.request_timeout + 2 * self.settings.poll_interval:
            self._troubles, self._trouble_since = 0, time.monotonic()
        if time.monotonic() - self._trouble_since > self.settings.wait_timeout and not self.job.plan.parent:
            raise error
        self._troubles += 1
        seconds = self.settings.poll_interval * min(2 ** min(self._troubles, 5), 20) * random.uniform(0.5, 1)
        self.note(_PAUSE_NOTES[error.kind], until=time.time() + seconds)
        self.pause(seconds)
        self._trouble_until = time.monotonic()
        self.note("")

    def patiently(self, read: Callable[[], T]) -> T:
        """Only for reads: a change that failed may have happened all the same."""
        before = self._troubles
        while True:
            try:
                result = read()
            except CloudError as error:
                self.back_off(error)
            else:
                self._troubles = before
                return result

    def read(self, kind: Kind, ref: Ref) -> "Reading | None":
        return self.patiently(lambda: self.cloud.read(kind, ref))

    def send(self, change: Change, protected: tuple[Ref, ...] = (), **facts: Any) -> str:
        """The one place where a job changes the cloud. It checks the guards, then records, then sends."""
        self.pause(0)
        self.session.require_writable()
        for ref in protected:
            self.session.guard(ref, requester=self.job.plan.requester)
        self.record(**facts)
        return str(self.cloud.send(change)["name"])

    def outcome(self, operation: str, *, creating: bool = False) -> Json | CloudError | None:
        """An operation's result or error once it ends; None if Google no longer knows it."""
        for _ in self.polls("Google to finish the change"):
            try:
                state = self.patiently(lambda: self.cloud.operation(operation))
            except CloudError as error:
                if error.kind is Failure.NOT_FOUND:
                    break
                raise TpuTuiError(error.message, error.hint) from error  # it says nothing of the outcome
            if "error" in state:
                return from_operation(state["error"], self.cloud.project, creating=creating)
            if state.get("done"):
                return dict(state.get("response", {}))
        return None
