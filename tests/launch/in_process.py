"""Running jobs on a thread of the test, with default settings, on a clock that skips their waits."""

import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.scenes import ZONE
from tpu_tui.clock import Clock
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Confirmed, Launch, plan_launch, recorded_runs
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.runs.controller import watch_job
from tpu_tui.remote.deploys.recipes import Recipe


class SkippingClock(Clock):
    """Time passes as usual while any thread works. Once all of them sleep, it jumps to the first to wake."""

    def __init__(self):
        self.skipped = 0.0
        self._limit = 0.0
        self._wakes = {}  # by thread; None while it works
        self._changed = threading.Condition()

    def now(self):
        return super().now() + self.skipped

    def awake(self):
        return super().awake() + self.skipped

    def sleep(self, seconds, until=None):
        thread, end = threading.current_thread(), self.awake() + seconds
        try:
            while not (until and until()) and self.awake() < end:
                with self._changed:
                    self._wakes[thread] = end
                    if not self._skip():
                        self._changed.wait(0.01)
        finally:
            with self._changed:
                self._wakes[thread] = None

    def let_pass(self, seconds, unless=lambda: False):
        """Waits are skipped only during this, so a test can act at a known time."""
        self._limit = self.awake() + seconds
        while self.awake() < self._limit and not unless():
            with self._changed:
                self._changed.wait(0.01)
        self._limit = 0.0

    def _a_job_is_between_threads(self):
        """Just begun or nearly over, it has no thread that this clock knows of. Threads come oldest first."""
        threads = [
            each for each in threading.enumerate() if each in self._wakes or each.name.startswith("job-")
        ]
        return bool(threads) and threads[-1] not in self._wakes

    def _skip(self):
        wakes = [wake for thread, wake in self._wakes.items() if thread.is_alive()]
        if (
            None in wakes
            or self._a_job_is_between_threads()
            or (gap := min(*wakes, self._limit) - self.awake()) <= 0
        ):
            return False
        self.skipped += gap
        self._changed.notify_all()
        return True


@contextmanager
def watching(session, plan, job_id=""):
    """Yields the job. One that has not ended by then is cancelled."""
    with ExitStack() as ownership:
        job, _ = ownership.enter_context(session.jobs.created(plan, job_id))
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
    here.clock.let_pass(most * HOUR, condition)
    assert condition()
    return (here.clock.now() - began) / HOUR


def is_over(job):
    return lambda: job.refresh().status != "running"
