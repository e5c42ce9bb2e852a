import re
import subprocess

import pytest

from tests.sidecar.support import Running
from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.ops.scripting.waiting import WatchedProcess, monitor
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings


@pytest.fixture
def job():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def watch(job, *steps):
    """Monitor in this process. Each step is the words of a log line, and what happens after it."""
    steps = list(steps)

    def log(line):
        if steps and steps[0][0] in line:
            steps.pop(0)[1]()

    try:
        monitor(Session(load_settings()), "a", WatchedProcess(job.pid), 0.01, log)
    finally:
        assert not steps


def finish(job):
    job.kill()
    job.wait()


@pytest.mark.slow
def test_it_logs_health_and_exits_1_when_the_tpu_cannot_recover(sim):
    sim.add_node("a", health="HEALTHY")
    running = Running("monitor", "a", "--interval", "0.02")
    running.shows("a is READY, HEALTHY", times=3)
    sim.update_node("a", health="UNHEALTHY_MAINTENANCE", healthDescription="host\x1b[2J down")
    running.shows("UNHEALTHY_MAINTENANCE: host\ufffd[2J down", times=2)
    sim.update_node("a", state="REPAIRING")
    running.shows("a is REPAIRING", times=2)
    sim.preempt("a")
    output = running.ends(1)
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:]{8}Z a is READY", output)
    assert "Error: a is PREEMPTED" in output


@pytest.mark.slow
def test_it_exits_0_when_the_process_ends_without_waiting_out_the_interval(sim, job):
    sim.add_node("a")
    running = Running("monitor", "a", "--pid", job.pid, "--interval", "1h")
    running.shows("a is READY")
    job.kill()  # and it stays a zombie
    assert f"Process {job.pid} has ended" in running.ends(0)


@pytest.mark.parametrize("fault", ["outage", "rate_limit", "lost_reply", "permission", "unauthenticated"])
def test_it_survives_api_errors(sim, job, fault):
    sim.add_node("a")
    sim.fail("outage", "list", times=None)
    watch(
        job,
        ("Health is unknown", sim.clear_faults),
        ("a is READY", lambda: sim.fail(fault, "get", times=None)),
        ("Health is unknown", sim.clear_faults),
        ("a is READY", job.kill),
    )


def test_work_can_end_during_an_outage(sim, job):
    sim.fail("outage", times=None)
    watch(job, ("Health is unknown", job.kill))


def test_work_that_ended_before_the_start_has_ended(sim, job):
    sim.add_node("a")
    finish(job)
    watch(job, ("has ended", lambda: None))


def test_a_tpu_that_is_gone_cannot_recover(sim, job):
    sim.add_node("a")
    with pytest.raises(TpuTuiError, match=r"^a is GONE"):
        watch(job, ("a is READY", lambda: sim.remove_node("a")))


def test_a_node_whose_queued_resource_is_suspended_cannot_recover(sim, job):
    sim.add_queued("q", node_id="a", spot=True)
    with pytest.raises(TpuTuiError, match=r"^q is SUSPENDED"):
        watch(job, ("a is READY", lambda: sim.remove_node("a")))


def test_work_that_died_with_its_tpu_is_a_failure(sim, job):
    sim.add_node("a")
    with pytest.raises(TpuTuiError, match=r"^a is PREEMPTED"):
        watch(job, ("a is READY", lambda: (sim.preempt("a"), finish(job))))


def test_work_that_deleted_its_tpu_and_ended_is_a_success(sim, job):
    sim.add_node("a")
    watch(job, ("a is READY", lambda: (sim.remove_node("a"), finish(job))))


def test_a_wrong_name_or_no_access_fails_at_the_start(sim, job):
    with pytest.raises(BadInput, match="No TPU matches"):
        watch(job)
    sim.fail("permission", times=None)
    with pytest.raises(CloudError):
        watch(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((), "no TPU to monitor"),
        (("a", "--pid", 0), "above zero"),
        (("a", "--interval", 0), "above zero"),
        (("a", "--pid", 1, "--pod", "p"), "--pid or --pod"),
        (("a", "--container", "train"), "Add --pod"),
    ],
)
def test_bad_usage_is_explained(args, words):
    assert words in run_cli("monitor", "--project", "lab", *args, code=2).stderr
