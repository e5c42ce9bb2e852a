"""To the program, a recovery looks like a reboot."""

import re
from pathlib import Path

import pytest

from tests.launch.support import NEW, TO_THE_END, events, go, run_of, told
from tests.remote.support import listing
from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, kill_runner, session, start_job
from tpu_tui.ops.records.mirror import mirror_folder, read_mirror
from tpu_tui.ops.records.runs import Runs

pytestmark = pytest.mark.slow
RESULTS = Path("../home-results")
MARKED = "--run=mkdir -p out; echo {mark} >> out/attempts; until [ -e {0}/go ]; do sleep 0.05; done"


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setenv("TPU_TUI_MIRROR_INTERVAL", "0.3")


@pytest.fixture
def job():
    """Its first attempt has left a mark, and that has been copied."""
    run = MARKED.format(Path.cwd().parent, mark="$TPU_RUN_ATTEMPT")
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
    assert re.search(r"It cost .* of work.*: out is back as it was \d+[sm] before", told()["recovered"][0])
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


def test_a_deploy_by_hand_takes_over_the_copy(ssh_sim, job):
    first = run_of(job)
    run_cli("deploy", "pod", MARKED.format(Path.cwd().parent, mark="new"))
    until(lambda: run_of(job).id != first.id)
    ssh_sim.preempt("pod")
    until(lambda: "recovered" in events(job))
    go()
    until(lambda: job.refresh().status != "running")
    assert listing(RESULTS)["out/attempts"] in ("1\nnew\n", "1\nnew\nnew\n")
    assert not mirror_folder(first).exists()


def test_a_preempted_run_of_a_sweep_goes_on_from_its_own_copy(ssh_sim):
    run = MARKED.format(Path.cwd().parent, mark="$A$TPU_RUN_ATTEMPT")
    job = start_job("launch", "pod", *NEW, run, "--each=A=a,b", "--parallel=1", *TO_THE_END)
    runs = [Runs(session().settings).get(each) for each in job.plan.tasks[0].watch.queue]
    until(lambda: read_mirror(runs[0]).size)
    ssh_sim.preempt(job.plan.tasks[0].ref.name)
    until(lambda: "recovered" in events(job))
    go()
    until(lambda: job.refresh().status != "running")
    assert listing(RESULTS) == {"pod-0/out/attempts": "a1\na2\n", "pod-1/out/attempts": "b1\n"}
    until(lambda: not any(mirror_folder(each).exists() for each in runs))


@pytest.mark.parametrize(
    ("pull", "words"),
    [(["--pull=out"], "only out will survive a preemption"), ([], "Nothing on its disks will survive")],
)
def test_the_plan_says_what_will_survive(pull, words):
    plan = run_cli("launch", "pod", *NEW, "--run=true", *pull, "--dry-run")
    said = " ".join((plan.stdout + plan.stderr).replace("#", " ").split())
    assert words in said
    assert ("Traffic out of Google is billed" in said) == bool(pull)
