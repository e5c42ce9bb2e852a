"""No passing trouble, in the cloud, on the workers or on this machine, ends or stalls a babysitter."""

import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.launch.support import NEW, babysat, counted, events, go, starts
from tests.remote.support import alive
from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.scenes import SPOT, calls, ended, happened, once_at, session, start_job


def watching(job):
    until(lambda: job.refresh().tasks[0].facts)
    return job


def recovered(job, times=1):
    until(lambda: job.refresh().tasks[0].recoveries >= times or job.status != "running")
    assert job.status == "running", job.detail


@pytest.fixture
def pod(ssh_sim):
    ssh_sim.add_node("pod", schedulingConfig=SPOT)
    return ssh_sim


@pytest.mark.smoke
def test_a_run_that_saves_and_exits_0_on_the_notice_is_recovered(pod, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "60")
    job = babysat(run=counted())
    go()
    until(lambda: "making sure" in job.refresh().detail)
    pod.preempt("pod")
    recovered(job)
    assert "run_finished" not in events(job)
    until(lambda: starts() == 2)


def test_a_reboot_starts_the_run_again_without_its_setup(pod):
    run_cli("deploy", "pod", counted(), "--setup=mkdir made-once")
    job = watching(start_job("babysit", "pod", "--deploy"))
    until(lambda: starts() == 1)
    pod.reboot("pod")
    until(lambda: starts() == 2)
    assert (events(job), pod.events) == (["run_restarted"], [])


def test_without_a_policy_a_crash_on_one_worker_is_told_and_the_rest_are_left(ssh_sim):
    ssh_sim.add_node("pod", type="v4-16")
    job = babysat(run=counted("[ $TPU_WORKER_ID = 1 ] && exit 1; exec sleep 600"), workers=2)
    go()
    until(lambda: events(job) == ["run_failed"])
    assert "running 1/2, failed 1" in run_cli("logs", "pod").stderr
    assert job.refresh().status == "running"


def test_a_launcher_is_watched_for_as_long_as_what_it_started_lives(pod):
    job = babysat(run=f"--run=nohup sh -c '{counted().removeprefix('--run=')}' >/dev/null 2>&1 &")
    before = len(calls(pod, "get"))
    until(lambda: len(calls(pod, "get")) > before + 15 or job.refresh().status != "running")
    assert job.refresh().status == "running"
    go()
    assert ended(job).message.startswith("Finished.")


def test_it_recovers_though_the_folder_that_it_was_started_in_is_gone(pod, tmp_path, monkeypatch):
    job = watching(babysat(f"--command=touch {tmp_path}/ran", run=counted()))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "project")
    pod.preempt("pod")
    recovered(job)
    assert (tmp_path / "ran").exists()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process")
def test_a_full_disk_is_waited_out(pod):
    job = watching(start_job("babysit", "pod"))
    limit = resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    before = len(calls(pod, "get"))
    pod.preempt("pod")
    until(lambda: len(calls(pod, "get")) > before)
    resource.prlimit(job.pid, resource.RLIMIT_FSIZE, limit)
    recovered(job)


def test_a_command_that_keeps_running_does_not_stop_the_watching(pod):
    job = watching(start_job("babysit", "pod", "--command=echo $$ >> pids; exec sleep 600"))
    Path("pids").touch()
    for times in (1, 2):
        pod.preempt("pod")
        until(lambda: len(Path("pids").read_text().split()) == times)  # noqa: B023
    first = int(Path("pids").read_text().split()[0])
    until(lambda: not alive(first))
    assert (len(happened(pod, "created")), job.refresh().status) == (2, "running")


def test_a_recovery_that_comes_up_unhealthy_is_recreated(pod, monkeypatch):
    monkeypatch.setenv("TPU_TUI_RECREATE_UNHEALTHY_AFTER", "0.2")
    old, job = pod.node("pod"), watching(start_job("babysit", "pod"))

    def is_back(*_):
        return (node := pod.node("pod")) and node["id"] != old["id"] and node["state"] == "READY"

    with once_at(pod, is_back, lambda: pod.update_node("pod", health="TIMEOUT")):
        pod.preempt("pod")
        recovered(job, 2)
    assert pod.node("pod")["health"] == "HEALTHY"


def test_a_failed_repair_counts_as_unhealthy(pod, monkeypatch):
    monkeypatch.setenv("TPU_TUI_RECREATE_UNHEALTHY_AFTER", "0.2")
    job = watching(start_job("babysit", "pod"))
    pod.update_node("pod", state="UNKNOWN")
    recovered(job)


def test_reads_of_the_old_tpu_after_a_recovery_are_not_a_replacement(pod):
    job = watching(start_job("babysit", "pod"))
    pod.preempt("pod")
    recovered(job)
    pod.fail("stale", "get", times=3)
    before = len(calls(pod, "get"))
    until(lambda: len(calls(pod, "get")) > before + 6 or job.refresh().status != "running")
    assert (job.refresh().status, len(happened(pod, "created"))) == ("running", 1)


def test_cancelling_during_a_recoverys_setup_stops_at_once(pod, tmp_path):
    setup = f"--setup=[ ! -e {tmp_path}/slow ] || {{ touch {tmp_path}/in-setup; sleep 600; }}"
    run_cli("deploy", "pod", setup, counted())
    job = watching(start_job("babysit", "pod", "--deploy"))
    until(lambda: starts() == 1)
    (tmp_path / "slow").touch()
    pod.preempt("pod")
    until((tmp_path / "in-setup").exists)
    run_cli("jobs", "cancel", job.id)
    assert ({each.status for each in session().jobs.all()}, starts()) == ({"cancelled"}, 1)


def test_a_setup_that_fails_after_a_recovery_is_tried_until_it_works(pod, tmp_path):
    run_cli("deploy", "pod", f"--setup=[ ! -e {tmp_path}/index-is-down ]", counted())
    job = watching(start_job("babysit", "pod", "--deploy"))
    until(lambda: starts() == 1)
    (tmp_path / "index-is-down").touch()
    pod.preempt("pod")
    until(lambda: "failed" in events(job))
    (tmp_path / "index-is-down").unlink()
    until(lambda: starts() == 2)
    assert events(job).count("failed") == 1


@pytest.mark.parametrize("job_is", ["a recovery", "a launch", "a create"])
def test_while_it_waits_out_a_stockout_wait_waits_and_delete_calls_it_off(ssh_sim, job_is):
    ssh_sim.fail("stockout", times=None)
    if job_is == "a recovery":
        ssh_sim.add_node("pod", schedulingConfig=SPOT, state="PREEMPTED")
        job = start_job("babysit", "pod", "--interval=1h")
    elif job_is == "a launch":
        job = start_job("launch", "pod", *NEW, "--run=true", "--retry=1h")
    else:
        job = start_job("create", "pod", *NEW, "--retry=1h")
    until(lambda: "no capacity" in job.refresh().detail)
    waiter = subprocess.Popen([*TPU_TUI, "wait", "pod"], stderr=subprocess.PIPE, text=True)
    assert "A job is bringing up pod" in waiter.stderr.readline()
    run_cli("delete", "pod", "--yes")
    assert "you deleted pod" in ended(job).message
    assert not [each for each in session().jobs.all() if each.status in ("running", "interrupted")]
    waiter.communicate()
    assert (waiter.returncode, ssh_sim.nodes()) == (2, [])


def test_delete_also_takes_what_a_recovery_has_just_asked_for(pod):
    job = watching(start_job("babysit", "pod"))
    with pod.hold("create"):
        pod.preempt("pod")
        until(lambda: happened(pod, "created"))
        run_cli("delete", "pod", "--yes")
    assert (ended(job).status, pod.nodes()) == ("done", [])


def test_wait_outlasts_a_preemption_that_is_being_recovered(pod):
    start_job("babysit", "pod")
    pod.fail("stockout", times=3)
    pod.preempt("pod")
    run_cli("wait", "pod")
    assert pod.node("pod")["state"] == "READY"


def test_a_long_wait_is_notified_once(pod, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "0.3")
    job = watching(start_job("babysit", "pod"))
    pod.fail("permission", "get", times=None)
    until(lambda: events(job))
    before = len(calls(pod, "get"))
    until(lambda: len(calls(pod, "get")) > before + 5)
    assert (events(job), "Permission denied" in job.detail) == (["waiting"], True)


def test_a_babysitter_from_the_first_release_resumes(pod):
    samples = Path(__file__).parents[1] / "core/samples/babysit-job-1"
    folder = Path(
        shutil.copytree(samples, session().jobs.get(start_job("babysit", "pod").id).folder.with_name("0ld"))
    )
    old = session().jobs.get("0ld")
    plan = folder / "plan.json"
    plan.write_text(plan.read_text().replace(old.plan.endpoints.tpu, pod.url))
    name, last_id = old.plan.tasks[0].ref.name, old.tasks[0].facts["memory"]["id"]
    pod.add_node(name, schedulingConfig=SPOT, state="PREEMPTED", id=last_id)
    run_cli("jobs", "resume", "0ld", "--yes")
    recovered(session().jobs.get("0ld"), 2)
