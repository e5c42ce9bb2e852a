"""Polling and noticing changes, with no app."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest

from tests.support.helpers import eventually, run_cli, until
from tests.support.scenes import SPOT, ended, session, start_job
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.storage import state_dir
from tpu_tui.ui.state.feeds import WorkerFeeds
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.state.polling import Polling

pytestmark = pytest.mark.slow


class Listener:
    chips_in_view = ask_passphrase = None

    def __init__(self):
        self.state = FleetState(session, ())
        self.said, self.errors, self.tasks = [], [], []
        self.shown = {}

    def update(self):
        self.shown = {tpu.name: tpu.state for tpu in self.state.tpus()}

    def say(self, text, severity="information"):
        self.said.append(text)

    def report(self, error):
        self.errors.append(error)

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))


@asynccontextmanager
async def monitored():
    listener = Listener()
    Polling(listener, WorkerFeeds(listener)).start()
    try:
        yield listener
    finally:
        for task in listener.tasks:
            task.cancel()


def read():
    state = FleetState(session, ())
    state.poll()
    state.read_local()
    return state


def test_the_state_loads_no_terminal_library():
    program = "import sys, tpu_tui.ui.state.polling; assert not {'textual', 'asyncssh'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_it_tells_once_of_a_preemption_and_of_a_job_that_ends(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    async with monitored() as listener:
        await eventually(lambda: listener.shown == {"n1": "READY"})
        sim.preempt("n1")
        await eventually(lambda: listener.said)
        start_job("delete", "n1")
        await eventually(lambda: len(listener.said) > 1 and not listener.shown)
    assert [text.splitlines()[0] for text in listener.said] == ["n1 is PREEMPTED.", "Delete n1: done."]
    assert not listener.errors


async def test_a_loop_outlives_a_look_that_raises(sim):
    async with monitored() as listener:
        listener.update = lambda: 1 / 0
        await eventually(lambda: len(listener.errors) > 2)
        del listener.update
        sim.add_node("n1")
        await eventually(lambda: listener.shown == {"n1": "READY"})
        assert not any(task.done() for task in listener.tasks)


def test_two_requests_for_one_node_keep_their_own_jobs(sim):
    sim.add_queued("try-1", state="FAILED", node_id="pod")
    sim.add_queued("try-2", node_id="pod", spot=True)
    own = session()
    watch, delete = Planner(own).babysit(own.find(["try-2"])), Planner(own).delete(own.find(["try-1"]))
    with own.jobs.created(watch), own.jobs.created(delete):
        state = read()
        rows = {tpu.name: (bool(state.change_of(tpu)), bool(state.watch_of(tpu))) for tpu in state.tpus()}
    assert rows == {"pod": (False, True), "try-1": (True, False)}


def test_a_dead_request_does_not_stand_for_a_node_of_its_name_that_is_being_recreated(sim):
    sim.add_node("c", state="PREEMPTED")
    sim.fail("stockout", times=None)
    job = start_job("recreate", "c", "--retry=600")
    until(lambda: job.refresh().tasks[0].until)
    sim.add_queued("c", state="FAILED")
    state = read()
    assert {tpu.state: bool(state.change_of(tpu)) for tpu in state.tpus()} == {
        "ABSENT": True,
        "FAILED": False,
    }


def test_the_screen_gets_views_of_journals_that_no_later_read_changes(sim):
    sim.add_node("n1", state="PREEMPTED")
    with sim.hold("delete"):
        job = start_job("delete", "n1")
        state = read()
        [before] = state.jobs
    ended(job)
    state.read_local()
    assert (before.status, state.jobs[0].status) == ("running", "done")


def test_a_damaged_job_is_named_and_hides_no_lock(sim):
    sim.add_node("n1")
    run_cli("lock", "n1")
    state_dir().mkdir(parents=True, exist_ok=True)
    (state_dir() / "jobs" / "abc").mkdir(parents=True)
    (state_dir() / "jobs" / "abc" / "plan.json").write_text("[")
    state = read()
    assert "abc" in state.notice().text
    assert [held.name for held in state.reservations] == ["n1"]
