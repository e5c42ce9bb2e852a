"""Running jobs on a thread of the test, with default settings, on a clock that skips their waits."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.scenes import ZONE
from tpu_tui.clock import Clock
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Confirmed, Launch, plan_launch, recorded_runs
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.runs.controller import watch_job
from tpu_tui.remote.deploys.recipes import Recipe


@dataclass(eq=False)
class _Nap:
    end: float
    until: Callable[[], bool] | None
    cut_short: bool = False  # kept, since `until` may say so only once

    def is_over(self, now):
        self.cut_short = self.cut_short or bool(self.until and self.until())
        return self.cut_short or now >= self.end


class SkippingClock(Clock):
    """Time passes as usual while anything works. Once all tasks sleep, it jumps to the first to wake.

    `is_busy` tells of work outside the job, which takes real time too.
    """

    def __init__(self, is_busy=lambda: False):
        self.skipped = 0.0
        self.job = None  # the watch
        self._is_busy = is_busy
        self._naps = []
        self._passing = None  # the test's own nap
        self._changed = threading.Condition()

    def now(self):
        return super().now() + self.skipped

    def awake(self):
        return super().awake() + self.skipped

    def sleep(self, seconds, until=None):
        if seconds <= 0:
            return
        with self._changed:
            self._naps.append(nap := _Nap(self.awake() + seconds, until))
            try:
                self._take(nap)
            finally:
                self._naps.remove(nap)

    def let_pass(self, seconds, unless=None):
        """Whether `unless` came true. Waits are skipped only in this, so a test can act at a known time."""
        with self._changed:
            self._passing = nap = _Nap(self.awake() + seconds, unless)
            try:
                self._take(nap)
            finally:
                self._passing = None
        return nap.cut_short

    def _take(self, nap):
        while not nap.is_over(self.awake()):
            if not self._skip():
                self._changed.wait(0.01)

    def _skip(self):
        if not (self._passing and self._all_tasks_sleep()) or self._is_busy():
            return False
        naps = [self._passing, *self._naps]
        if any(nap.is_over(self.awake()) for nap in naps):  # its thread may have yet to notice
            return False
        self.skipped += max(0, min(nap.end for nap in naps) - self.awake())
        self._changed.notify_all()
        return True

    def _all_tasks_sleep(self):
        """They are counted, since one that is starting or ending has no thread that this clock has met."""
        own = sum(progress.status == "running" for progress in self.job.refresh().tasks)
        children = sum(thread.name.startswith("job-") for thread in threading.enumerate())  # of one task each
        return len(self._naps) >= own + children


def is_changing(sim):
    """Whether the simulator is taking something from one state to the next."""
    with sim._cloud.clock.lock:
        return bool(sim._cloud.clock._due)


@contextmanager
def watching(session, plan, job_id=""):
    """Yields the job. One that has not ended by then is cancelled."""
    with ExitStack() as ownership:
        job, _ = ownership.enter_context(session.jobs.created(plan, job_id))
        session.clock.job = job
        runner = threading.Thread(target=watch_job, args=(session, job))
        runner.start()
        try:
            yield job
        finally:
            session.jobs.cancel(job)
            runner.join()


HOUR = 3600


@contextmanager
def launch(here, run, setup="", each=(), parallel=None, **terms):
    wanted = CreateOptions(zone=ZONE, accelerator_type="v4-8", scheduling="spot")
    recipe = Recipe(source=Path.cwd(), setup=setup, run=run)
    asked = Launch("pod", recipe, wanted, RunPolicy(**terms), each=each, parallel=parallel)
    plan = plan_launch(Planner(here), asked)
    with ExitStack() as stack:
        with recorded_runs(here, [Confirmed(plan, asked)]) as job_id:
            job = stack.enter_context(watching(here, plan, job_id))
        yield job


def hours_until(here, condition, most):
    began = here.clock.now()
    assert here.clock.let_pass(most * HOUR, condition)
    return (here.clock.now() - began) / HOUR


def is_over(job):
    return lambda: job.refresh().status != "running"
