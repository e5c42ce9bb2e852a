"""Telling the user: what a watch is doing, why it waits or fails, and how it has ended."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tpu_tui.clock import backoff
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.ops.execution.work import READ_ONLY_NOTE, Work
from tpu_tui.ops.records.journal import Kept, Progress
from tpu_tui.ops.records.plan import Redeploy, RunPolicy, own_command
from tpu_tui.ops.records.runs import Run, Status
from tpu_tui.ops.records.statuses import LOGIN_NOTE
from tpu_tui.ops.runs.child_jobs import FIRST, RECOVERY, ChildJob
from tpu_tui.ops.runs.decision import AWAITS_IDLE, READ_ONLY, Order, World
from tpu_tui.text import plural, time_left

_LONGEST_BACKOFF = 20  # intervals
_SHORTEST_GAP = 3.0  # seconds
_MOST_TRIES = 8
_FEWEST_TRIES = 3  # however long they have taken
_OUTCOME_WORDS = {"finished": "finished", "failed": "failed", "given_up": "failed", "cancelled": "cancelled"}


class Retries:
    """Our own tries that have failed in a row, and the waits that drag on. Each is notified once."""

    def __init__(self, work: Work, interval: float) -> None:
        self._work, self._interval = work, interval
        self._since: dict[str, float] = {}
        self._told: set[str] = set()
        self._retry_at = 0.0
        self._failures = 0
        self.last_failure = ""
        self._heartbeat = work.job.folder / f"watched-{work.number}"
        self._last_look: tuple[float, float] | None = None  # by the date, and by `awake`
        with suppress(OSError):
            self._last_look = (self._heartbeat.stat().st_mtime, self._work.clock.awake())

    def report(self, topic: str, event: str, text: str, *, after: float = 0) -> None:
        """Notify once a trouble of this topic has lasted `after` seconds, and not again until it is over."""
        now = self._work.clock.awake()
        lasted = now - self._since.setdefault(topic, now)
        if lasted >= after and topic not in self._told:
            self._told.add(topic)
            self._work.alert(event, text)

    def over(self, topic: str) -> None:
        self._since.pop(topic, None)
        self._told.discard(topic)

    def failed(self, text: str) -> None:
        """Something that we tried did not work, so the next try waits longer."""
        self._failures, self.last_failure = self._failures + 1, text
        self._retry_at = self._work.clock.awake() + backoff(
            self._interval, self._failures, self._interval * _LONGEST_BACKOFF
        )
        self.report("acting", "failed", text)

    def succeeded(self) -> None:
        self._failures, self.last_failure, self._retry_at = 0, "", 0.0
        self.over("acting")

    @property
    def backing_off(self) -> bool:
        return self._work.clock.awake() < self._retry_at

    @property
    def out_of_tries(self) -> bool:
        lasted = self._work.clock.awake() - self._since.get("acting", math.inf)
        return self._failures >= (
            _FEWEST_TRIES if lasted >= self._work.settings.wait_timeout else _MOST_TRIES
        )

    def note_gap(self) -> None:
        """Say for how long nothing was watched, if this machine slept or this job lay interrupted."""
        now = self._work.clock.now()
        before, self._last_look = self._last_look, (now, self._work.clock.awake())
        with suppress(OSError):
            os.close(os.open(self._heartbeat, os.O_WRONLY | os.O_CREAT, 0o600))
            os.utime(self._heartbeat, (now, now))
        if before is None:
            return
        gap = (now - before[0]) - (self._last_look[1] - before[1])
        if gap > max(2 * self._interval, _SHORTEST_GAP):
            name = self._work.progress.task.ref.name
            text = f"Nothing watched {name} for {time_left(gap)}: this machine slept, or the job was down."
            self._work.alert("unwatched", text, notify_user=False)


class Reporter:
    """Keeps the watch's row true."""

    def __init__(self, work: Work, child: ChildJob, retries: Retries) -> None:
        self._work, self._child, self._retries = work, child, retries
        self._name = work.progress.task.ref.name
        self._reason = ""  # what the last turn was waiting for
        self._error: CloudError | None = None

    def decided(self, run: Run, order: Order, world: World, error: CloudError | None) -> None:
        """`error` is why the TPU could not be read."""
        self._reason, self._error = order.reason, error
        if world.stage in ("", "finishing") and error:
            self._reason = LOGIN_NOTE if error.kind is Failure.LOGIN else f"cannot read it. {error.message}"
        elif world.tpu.unhealthy and order.action == "wait":
            self._reason = order.reason or "it is unhealthy"
        if order.event:
            again = "; starting it again" if order.event == "run_restarted" else ""
            name = f"{run.spec.name}, on {self._name}" if run.spec.parallel else self._name
            has_dump = world.run.stalled or (
                run.status.attempts and run.status.attempts[-1].cause == "stalled"
            )
            dump = f" Its stacks are in {run.stacks_file(len(run.status.attempts))}" if has_dump else ""
            self._work.alert(order.event, f"{name}: {order.reason}{again}.{dump}")
        is_known = world.run.stalled or world.run.verdict.state == "failed"
        self.waiting(told_already=is_known or order.reason.startswith(AWAITS_IDLE))

    def waiting(self, *, told_already: bool = False) -> None:
        retries, reason = self._retries, self._child_words() or self._reason
        if reason == LOGIN_NOTE:
            why = self._error or "Your Google login has expired. Run: tpu-tui doctor"
            retries.report("login", "login", f"Cannot watch {self._name}. {why}")
            return
        retries.over("login")
        if not reason:
            retries.over("waiting")
        elif not told_already:
            patience = 0 if reason in (READ_ONLY, READ_ONLY_NOTE) else self._work.settings.wait_timeout
            retries.report("waiting", "waiting", f"{self._name}: {reason}.", after=patience)

    def show_progress(self) -> None:
        """A launch's first job is shown as the launch's own steps."""
        work, child = self._work, self._child
        progress = child.progress if child.running else None
        step = progress.step if progress and child.action == FIRST else len(work.progress.task.steps) - 1
        if step != work.progress.step:
            with suppress(OSError):  # it is only for show
                work.job.append("step", work.number, step=step)
            work.job.refresh()
        if not work.facts.get("under_way") and child.action == FIRST and _has_begun(child.progress):
            with suppress(OSError):
                work.record(under_way=True)  # which `--detach` waits for
        if progress is None:
            work.note(self._retries.last_failure or self._reason)
            return
        text = progress.note if child.action == FIRST else self._child_words()
        if child.action == RECOVERY and text != LOGIN_NOTE:
            text = f"recovering: {text}"
        work.note(text, until=progress.until, since=progress.since)

    def _child_words(self) -> str:
        progress = self._child.progress if self._child.running else None
        return (progress.note or progress.task.steps[progress.step].activity) if progress else ""


def _has_begun(progress: Progress | None) -> bool:
    return progress is not None and (
        progress.under_way or isinstance(progress.task.steps[progress.step], Redeploy)
    )


@dataclass(frozen=True)
class Ending:
    """How a watch has ended."""

    reason: str
    fate: str = ""  # what became of the TPU
    kept_because: str = ""  # why it is still there, against the terms
    kept_id: str = ""  # if that is not the run's machine
    failed: bool = False  # whatever became of the run
    hint: str = ""

    def announce(self, work: Work, run: Run, in_turn: Sequence[Run] | None = None) -> str:
        """The task's last words. They are raised unless the user got what they asked for.

        `in_turn` has the runs that a TPU of a --parallel sweep answers for.
        """
        place, status, terms = work.progress.place, run.status, run.spec.terms
        is_launch = work.job.plan.action == "launch"
        only_watched = not is_launch and terms == RunPolicy()
        answers_for_run = is_launch or not (only_watched or status.outcome == "given_up")
        lost_only_a_tpu = status.outcome == "given_up" and not answers_for_run
        word = "ended" if lost_only_a_tpu else _OUTCOME_WORDS.get(status.outcome, "ended")
        word, cause = "failed" if self.failed and word != "finished" else word, self.reason
        finished = status.outcome == "finished"
        if in_turn is not None:
            lacking = [each.spec.name for each in in_turn if each.status.outcome != "finished"]
            finished = not (lacking or self.failed or status.outcome in ("given_up", "out_of_time"))
            word = ("finished" if in_turn else "ended") if finished else "failed"
            cause = _in_turn_words(len(in_turn), lacking, "" if status.starts and not self.failed else cause)
        one_of_many = in_turn is not None and status.starts
        about_run = () if one_of_many else _result_words(status, terms, self.kept_because)
        text = " ".join(
            filter(None, [f"{word}: {cause}." if cause else f"{word}.", *about_run, self._fate_words])
        )
        logs = f"See: {own_command('logs', place, work.settings.project)}" if status.attempts else ""
        hint = self.hint or ("See: tpu-tui runs" if in_turn else logs)
        if self.kept_because:
            work.record(kept=Kept(self.kept_id or status.machine.id, self.kept_because, work.clock.now()))
            work.alert("kept", f"Kept {place.name}, which is still billed. {self.kept_because}")
            delete = own_command("delete", place, work.settings.project)
            again = f"To try the end again: tpu-tui jobs resume {work.job.id}. Or: {delete}"
            by_hand = f"Pull what you need of those, and then: {delete}"
            hint = f"{hint}\n{by_hand if self.kept_because == status.machine.leftovers else again}".strip()
        work.alert("stood_down", f"{place.name} {text}")
        work.has_said_why = True
        succeeded, text = finished and not (self.kept_because or self.failed), text[0].upper() + text[1:]
        if self.failed or (answers_for_run and not succeeded):
            raise TpuTuiError(text, hint)
        work.record(succeeded=succeeded)
        return text

    @property
    def _fate_words(self) -> str:
        if self.kept_because:
            return f"{self.kept_because.rstrip('.')}. The TPU was kept, and is still billed."
        return f"The TPU is {self.fate}." if self.fate else ""


def _result_words(status: Status, terms: RunPolicy, kept_because: str) -> Iterator[str]:
    if status.brought:
        yield f"Fetched {', '.join(status.brought)} to {terms.to}."
    if (lacking := lacking_words(status)) not in kept_because:
        yield lacking
    yield from status.remarks


def _in_turn_words(count: int, lacking: Sequence[str], reason: str) -> str:
    runs = f"{len(lacking)} of this TPU's {plural(count, 'run')} did not finish ({', '.join(lacking)})"
    return "; ".join(filter(None, [runs if lacking else plural(count, "run") if count else "", reason]))


def lacking_words(status: Status) -> str:
    missing = f"No worker has {', '.join(status.missing)}. " if status.missing else ""
    empty = f"The run wrote nothing in {', '.join(status.empty)}." if status.empty else ""
    return f"{missing}{empty}".strip()
