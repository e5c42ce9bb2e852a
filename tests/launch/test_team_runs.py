"""Real runs, as a colleague sees them."""

import fcntl
import json
import os

import psutil
import pytest

from tests.launch.in_process import SkippingClock
from tests.launch.support import NEW, counted, events, go, launched, starts
from tests.runs.support import objects, team_of
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, ended, kill_runner, start_job
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.publishing import Publisher
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def ben(ssh_sim, monkeypatch):
    return team_of(ssh_sim, monkeypatch)


def seen_by(ben):
    rows = json.loads(run_cli("runs", "--team", "--format=json", env=os.environ | ben).stdout)
    return [(row["state"], row["watched"], row["reason"]) for row in rows]


def states(sim):
    return sorted(each["state"] for each in objects(sim).values())


def stand_still(job):
    """Between two of its turns at publishing."""
    (turn,), runner = (state_dir() / "published").glob("*.lock"), psutil.Process(job.refresh().pid)
    with turn.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runner.suspend()
        until(lambda: runner.status() == psutil.STATUS_STOPPED)


def test_a_watch_publishes_to_its_last_word_and_recovers_while_the_bucket_hangs(ssh_sim, ben):
    ssh_sim.storage.write_gap = 1
    job = launched(*NEW, counted("echo 'ValueError: LEAK'; exit 3"), "--when-done=delete")
    until(lambda: states(ssh_sim) == ["running"])
    assert seen_by(ben) == [("running", True, None)]
    ssh_sim.fail("hang", "storage", times=None)
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2 and "recovered" in events(job))
    ssh_sim.clear_faults()
    go()
    ended(job)
    until(lambda: seen_by(ben) == [("failed", False, "worker 0 exited with code 3")])


def test_a_job_can_be_resumed_while_its_last_word_hangs(ssh_sim):
    job = launched(*NEW, counted())
    ssh_sim.fail("hang", "upload", times=None)
    run_cli("jobs", "cancel", job.id)
    ended(job)
    run_cli("jobs", "resume", job.id, "--async", "--yes")
    ssh_sim.clear_faults()
    go()
    assert ended(job).status == "done"
    until(lambda: states(ssh_sim) == ["finished"])


def test_one_heartbeat_does_for_a_sweep_and_a_killed_watch_is_told_of(ssh_sim, ben):
    job = start_job("launch", "lr", *NEW, counted(), "--each=N=1,2,3,4,5,6,7,8,9,10,11,12", "--parallel=1")
    until(lambda: states(ssh_sim) == ["running", *["waiting"] * 11])
    stand_still(job)  # else its own news, such as its TPU's bill, would pass for a heartbeat
    later = Session(load_settings(), SkippingClock())
    publisher = Publisher(later, RunIndex(later))
    publisher.publish()

    def beats(seconds):
        later.clock.skipped, before = seconds, objects(ssh_sim)
        publisher.publish()
        return [each["state"] for name, each in objects(ssh_sim).items() if each != before[name]]

    assert (beats(60), beats(310)) == ([], ["running"])
    kill_runner(job)
    # Each command publishes for only a few seconds.
    until(
        lambda: run_cli("runs") and {row[1:] for row in seen_by(ben)} == {(False, "its job was interrupted")}
    )


def test_a_deployed_run_is_published_when_begun_and_when_it_is_seen_to_end(ssh_sim, ben):
    ssh_sim.add_node("pod")
    run_cli("deploy", "pod", counted())
    assert seen_by(ben) == [("running", False, "nothing watches it")]
    go()
    until(lambda: run_cli("status") and states(ssh_sim) == ["finished"])


def test_a_watch_follows_the_setting_and_asks_nothing_without_it(ssh_sim, monkeypatch):
    monkeypatch.delenv("TPU_TUI_TEAM_BUCKET")
    launched(*NEW, counted())
    assert calls(ssh_sim, "upload") == calls(ssh_sim, "list_objects") == []
    run_cli("config", "set", "team_bucket", "gs://lab")
    until(lambda: states(ssh_sim) == ["running"])
