"""What the controllers of one job share: the money that they spend, and the runs that wait for a TPU.

With --parallel, each task is a lane: one TPU's name, which has one run after another. While that TPU is
not up, a stand-in with no command holds it, so that no run waits behind a TPU that may never come.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_tui.cloud.source import Spec
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.costs import billed_for, total
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.mirror import mirror_folder
from tpu_tui.ops.records.plan import UNSEEN, Watch
from tpu_tui.ops.records.runs import Machine, Run, Runs, Status
from tpu_tui.ops.runs.decision import (
    CANCELLED,
    World,
    on_new_tpu,
    out_of_money_words,
    reopened,
    results_are_lost,
)
from tpu_tui.ops.runs.observer import Observer
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.checkpoints import may_recover_in

_SET_ASIDE = "tpu-tui-set-aside"  # on the workers
_NOTHING_WAITS = "no run is left for it"


class Sweep:
    """A waiting run's status is written here, and a taken one's by its controller alone."""

    def __init__(self, session: Session, job: Job) -> None:
        self._session, self._job, self._lock = session, job, threading.RLock()
        self._runs: dict[str, Run] = {}
        for run_id in dict.fromkeys(each for progress in job.tasks for each in _planned(progress)):
            with suppress(OSError, TpuTuiError):  # its controller says so, or it never had a record
                self._runs[run_id] = Runs(session.settings).get(run_id)
        self._lanes = {
            n: each.task.watch.queue for n, each in enumerate(job.tasks) if each.status == "running"
        }
        queued = {run_id for progress in job.tasks for run_id in progress.task.watch.queue}
        taken = {progress.facts.get("run_id") for progress in job.tasks if progress.status == "running"}
        self._waiting = [
            run for run in self._runs.values() if run.id in queued - taken and _is_still_to_run(run.status)
        ]
        for run in self._waiting:
            with suppress(OSError):
                run.update(replace(run.status, outcome="", why="", cancelled=False))

    def spent(self, own: Run) -> float:
        """Since the job began. `own` is the caller's run, as it stands."""
        settings, now = self._session.settings, self._session.clock.now()
        with self._lock:
            self._runs[own.id] = own
            bills = [each for run in self._runs.values() for each in billed_for(run, now)]
        since = 0 if self._job.plan.action == "launch" else self._job.created  # a deploy came before that
        bills = [each._replace(began=max(each.began, since)) for each in bills if each.ended > since]
        return total(each.spend(settings) for each in bills).dollars

    def waiting(self, queue: Sequence[str], tpu: Spec, *, out_of_money: bool = False) -> list[Run]:
        """Those of this queue that are still wanted, and that such a TPU would suit. The next is first."""
        now, ours = self._session.clock.now(), set(queue)
        with self._lock:
            for run in self._waiting:
                if run.asked_to_cancel:
                    run.update(run.status.over("cancelled", CANCELLED, now))
                elif out_of_money and run.id in ours:
                    run.update(run.status.over("out_of_time", out_of_money_words(run.spec.terms), now))
            self._waiting = [run for run in self._waiting if not run.status.outcome]
            return [run for run in self._waiting if run.id in ours and _suits(tpu, run)]

    def take(self, queue: Sequence[str], tpu: Spec) -> Run | None:
        with self._lock:
            if run := next(iter(self.waiting(queue, tpu)), None):
                self._waiting.remove(run)
            return run

    def lane_ends(self, number: int) -> bool:
        """Whether that task was the last of its queue's."""
        with self._lock:
            queue = self._lanes.pop(number)
            return queue not in self._lanes.values()

    def put_back(self, run: Run) -> None:
        """It has waited longest, and has work to go on from."""
        with self._lock:
            self._runs[run.id] = run
            self._waiting = [run, *(each for each in self._waiting if each.id != run.id)]

    def close(self) -> None:
        """Once no controller is left. Some runs were cancelled, or never had one."""
        runs, now, tasks = Runs(self._session.settings), self._session.clock.now(), self._job.refresh().tasks
        resumable = any(progress.status == "cancelled" for progress in tasks)
        ends = {run.id: "" if resumable else "its sweep has no TPU left" for run in self._waiting}
        for progress in (each for each in tasks if not each.unfinished):
            ends[_current_run_id(progress)] = (
                progress.message.rstrip(".") if progress.status == "failed" else ""
            )
        for run_id, why in ends.items():
            with suppress(OSError, TpuTuiError):
                if (run := runs.get(run_id)).spec.job == self._job.id:
                    status = run.status.with_tenure(None, now)
                    ended = status.over("given_up", why, now) if why else replace(status, cancelled=True)
                    run.update(status if status.outcome else ended)
        for run_id in {each for progress in tasks for each in progress.task.watch.queue}:
            with suppress(OSError, TpuTuiError):
                if (run := runs.get(run_id)).status.outcome or not run.status.starts:
                    settle_mirror(self._session, run, final=False)


def settle_mirror(session: Session, run: Run, *, final: bool) -> None:
    if mirror_folder(run).exists():
        import asyncio

        from tpu_tui.ops.workers.mirror import settle  # SSH is slow to import

        asyncio.run(settle(run, session.clock.now(), final=final))


def _current_run_id(progress: Progress) -> str:
    return str(progress.facts.get("run_id") or progress.task.watch.run)


def _planned(progress: Progress) -> tuple[str, ...]:
    return (*progress.task.watch.queue, progress.task.watch.run, _current_run_id(progress))


def _suits(tpu: Spec, run: Run) -> bool:
    """One that has begun goes on with the same type, near its checkpoints."""
    begun_on = {attempt.tpu_id for attempt in run.status.attempts if attempt.start}
    types = {each.accelerator_type for each in run.status.tenures if each.tpu_id in begun_on}
    return types <= {tpu.accelerator_type} and may_recover_in(run, tpu.zone)


def _is_still_to_run(status: Status) -> bool:
    return status.outcome in ("", "given_up")


class Lane:
    """Moves runs on and off one TPU. The journal's `run_id` says which has it, and is written last."""

    def __init__(self, work: Work, step: Watch, sweep: Sweep, observer: Observer) -> None:
        self._work, self._step, self._sweep, self._observer = work, step, sweep, observer
        self._runs = Runs(work.settings)

    def others_wait(self, *, out_of_money: bool = False) -> bool:
        tpu = self._observer.saved.spec
        return bool(self._sweep.waiting(self._step.queue, tpu, out_of_money=out_of_money))

    @property
    def unsettled(self) -> dict[str, tuple[str, float]]:
        """The runs whose ends were not waited out: the id of each one's TPU, and when it will settle."""
        return dict(self._work.facts.get("unsettled") or {})

    def note_end(self, run: Run, status: Status) -> None:
        """Before that status is written."""
        settles = status.since + self._work.settings.settle_time
        by_itself = status.outcome in ("finished", "failed", "ended") and status.seen == status.outcome
        if by_itself and status.starts and self._work.clock.now() < settles:
            self._work.record(unsettled={**self.unsettled, run.id: (status.machine.id, settles)})

    def next_run(self, run: Run, world: World, *, is_lost: bool) -> Run:
        """The run that is to have the TPU now. It `is_lost` if it has to be brought back."""
        self._settle(run, world, is_lost)
        status, tpu = run.status, world.tpu
        if run.id != self._step.run:
            has_results_there = tpu.state == "READY" or (tpu.some_up and status.outcome)
            leaves = (is_lost and not has_results_there) or world.stage == "creating"
            return self.give_up_tpu(run) if leaves else run
        if status.outcome:
            return run
        if not self.others_wait():
            run.update(status.over("cancelled", _NOTHING_WAITS, self._work.clock.now()))
        elif (tpu.state, tpu.id) == ("READY", status.machine.id) and not (world.stage or tpu.busy or is_lost):
            return self.hand_on(run)
        return run

    def hand_on(self, last: Run) -> Run:
        """To the next that waits, if one still does."""
        if (run := self._sweep.take(self._step.queue, self._observer.saved.spec)) is None:
            return last
        try:
            run.come_after(_starts_there(last), force=last.spec.force and not last.status.starts)
            status = on_new_tpu(run.status, self._machine_after(last), True, self._work.clock.now())
            set_up = last.id in self._step.queue and last.status.owed != "deploy" and not run.spec.own_setup
            run.update(replace(status, owed="start" if set_up else "deploy"))
            self._leave(last, run)
        except BaseException:
            self._sweep.put_back(run)
            raise
        return run

    def give_up_tpu(self, run: Run) -> Run:
        """The stand-in gets it, to bring it back or let it go."""
        stand_in, status, now = self._runs.get(self._step.run), run.status, self._work.clock.now()
        machine, past = self._machine_after(run), stand_in.status  # it may yet prove to be alive
        stand_in.come_after(_starts_there(run), force=False)
        stand_in.update(
            Status(machine, tenures=past.tenures, recoveries=past.recoveries, clock_from=now, started=False)
        )
        if results_are_lost(status, run.spec.terms):
            run.update(reopened(status))
        self._leave(run, stand_in)
        if not run.status.outcome:
            self._queue_again(run, "its TPU was lost", now)
        return stand_in

    def _machine_after(self, last: Run) -> Machine:
        status, machine = last.status, replace(last.status.machine, name=self._step.spec.name)
        if not status.starts:
            return machine
        left = f"Run {last.id} left results on it; see ~/{_SET_ASIDE}. {status.keep_because}"
        stays = bool(status.keep_because) or last.spec.terms.when_done != "delete"
        return replace(
            machine,
            uncleared=last.id,
            has_set_aside=machine.has_set_aside or stays,
            leftovers=machine.leftovers or (left if status.keep_because else ""),
        )

    def _leave(self, last: Run, run: Run) -> None:
        last.update(last.status.with_tenure(None, self._work.clock.now()))
        self._work.record(run_id=run.id)
        if last.status.outcome and last.id not in self.unsettled:
            settle_mirror(self._work.session, last, final=False)

    def _settle(self, current: Run, world: World, is_lost: bool) -> None:
        """A run whose end has come into doubt waits again."""
        tpu, seen, now = world.tpu, world.run.verdict, self._work.clock.now()
        left = {}
        for run_id, (tpu_id, settles) in self.unsettled.items():
            went_down = is_lost or world.stage == "creating" or seen.state == "lost"
            if went_down or tpu_id != current.status.machine.id:
                run = current if run_id == current.id else self._runs.get(run_id)
                if run.status.outcome and run.status.machine.id == tpu_id:
                    ended = run.status.since  # from then on, the TPU was billed to the next run
                    run.update(reopened(run.status))
                    if run is not current:
                        self._queue_again(run, "its TPU went down just after its end", ended)
            elif now < settles or tpu.state != "READY" or tpu.unhealthy:
                left[run_id] = (tpu_id, settles)
            elif run_id != current.id:
                settle_mirror(self._work.session, self._runs.get(run_id), final=False)
        if left.keys() != self.unsettled.keys():
            self._work.record(unsettled=left)

    def _queue_again(self, run: Run, why: str, ended: float) -> None:
        status = run.status.with_attempt_ended("preempted", why, ended)
        run.update(on_new_tpu(status, Machine(), True, self._work.clock.now()))
        self._sweep.put_back(run)

    def close(self) -> list[Run]:
        """The runs that it answers for: those that ended here and, if it is the last, those with no TPU."""
        own = [self._step.spec.name, *([""] if self._sweep.lane_ends(self._work.number) else [])]
        runs = map(self._runs.get, filter(self._runs.has, self._step.queue))
        return [run for run in runs if run.status.machine.name in own]


def _starts_there(last: Run) -> tuple[str, ...]:
    """That the next run may end. A start that was cut short leaves the one before it on some workers."""
    before = [each for each in last.spec.replaces if each != UNSEEN or not last.status.starts]
    return (*last.status.starts[-2:], *(before[:2] if last.status.starts else before))
