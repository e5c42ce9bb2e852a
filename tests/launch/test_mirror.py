"""To the program, a recovery looks like a reboot."""

from pathlib import Path

import pytest

from tests.launch.support import NEW, TO_THE_END, counted, events, go, run_of, told
from tests.remote.support import listing
from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, kill_runner, session, start_job
from tpu_tui.ops.records.mirror import mirror_folder, read_mirror

pytestmark = pytest.mark.slow
RESULTS = Path("../home-results")


@pytest.fixture
def job(monkeypatch):
    """Its first attempt has left a mark, and that has been copied."""
    monkeypatch.setenv("TPU_TUI_MIRROR_INTERVAL", "0.3")
    run = counted().replace("echo training", "mkdir -p out; echo $TPU_RUN_ATTEMPT >> out/attempts")
    started = start_job("launch", "pod", *NEW, run, *TO_THE_END)
    until(lambda: "run_id" in started.refresh().tasks[0].facts and read_mirror(run_of(started)).size)
    return started


def test_a_run_goes_on_from_its_copy_also_after_kill_9_and_the_copy_goes_once_results_are_home(ssh_sim, job):
    kill_runner(job)
    ssh_sim.preempt("pod")
    session().jobs.resume(job)
    until(lambda: "recovered" in events(job))
    go()
    until(lambda: job.refresh().status != "running")
    assert (job.status, listing(RESULTS)) == ("done", {"out/attempts": "1\n2\n"})
    assert "Put back out from the copy here, which lacks the last " in told()["recovered"][0]
    assert not mirror_folder(run_of(job)).exists()


def test_a_run_that_is_cancelled_with_no_tpu_leaves_its_last_copy_as_the_results(ssh_sim, job):
    ssh_sim.stockout(ZONE)
    ssh_sim.preempt("pod")
    until(lambda: "preempted" in events(job))
    run_cli("jobs", "cancel", job.id)
    until(lambda: job.refresh().status != "running")
    assert listing(RESULTS) == {"out/attempts": "1\n"}


def test_a_run_whose_tpu_is_deleted_leaves_its_last_copy_as_the_results(ssh_sim, job):
    run_cli("delete", "pod", "--yes", "--force")
    until(lambda: job.refresh().status != "running")
    assert listing(RESULTS) == {"out/attempts": "1\n"}


@pytest.mark.parametrize(
    ("pull", "words"),
    [(["--pull=out"], "only out will survive a preemption"), ([], "Nothing on its disks will survive")],
)
def test_the_plan_says_what_will_survive(pull, words):
    plan = run_cli("launch", "pod", *NEW, "--run=true", *pull, "--dry-run")
    said = " ".join((plan.stdout + plan.stderr).replace("#", " ").split())
    assert words in said
    assert ("Traffic out of Google is billed" in said) == bool(pull)
