"""Unlucky histories, in which a launch must not lose results, hang or keep quiet."""

import shutil
from dataclasses import replace
from pathlib import Path

from tests.launch.support import (
    LASTS,
    NEW,
    RESULT,
    TO_THE_END,
    a_run_is_busy,
    after_looks,
    counted,
    events,
    go,
    hold_looks_while_busy,
    launched,
    run_of,
    starts,
)
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, ended, kill_runner, once_at, session, start_job


def outcome(job):
    return job.refresh().tasks[0].facts.get("run", {}).get("outcome")


def test_a_slice_that_one_look_misses_is_not_deleted_with_its_results(ssh_sim):
    job = start_job("launch", "ms", *NEW, "--queued", "--node-count=2", counted(RESULT), *TO_THE_END)
    until(lambda: starts("ms-0") == starts("ms-1") == 1)

    def about_to_collect(request, phase):
        return request.verb == "get_queued" and outcome(job)

    with once_at(ssh_sim, about_to_collect, lambda: ssh_sim.fail("missing", "get", name="ms-1", times=2)):
        go()
        ended(job)
    assert Path("../home-results/ms-1").exists(), (job.status, job.detail, ssh_sim.nodes())


def test_a_delete_that_is_tried_again_spares_a_later_run(ssh_sim):
    ssh_sim.fail("permission", "delete", times=None)
    job = start_job("launch", "pod", *NEW, "--run=true", "--when-done=delete")
    until(lambda: "failed" in events(job))
    run_cli("deploy", "pod", counted())
    until(lambda: starts() == 1)
    after_looks(ssh_sim, job, 3)
    ssh_sim.clear_faults()
    after_looks(ssh_sim, job, 12)
    assert ssh_sim.node("pod"), job.detail


def test_results_on_an_unhealthy_tpu_are_fetched(ssh_sim):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    ssh_sim.update_node("pod", health="TIMEOUT")
    go()
    assert (ended(job).status, outcome(job)) == ("done", "finished")


def test_a_run_that_finished_while_nothing_watched_is_not_out_of_time(ssh_sim):
    job = launched(*NEW, counted(RESULT), "--max-time=1h", *TO_THE_END)
    kill_runner(job)
    go()
    until(lambda: not a_run_is_busy(ssh_sim))
    run = run_of(job)
    run.update(replace(run.status, clock_from=run.status.clock_from - 7200))
    ssh_sim.fail("lost_request", "get", times=6)  # the network is not back yet
    run_cli("jobs", "resume", "--yes", "--async")
    assert ended(job).status == "done", job.detail


def test_a_few_refused_reads_do_not_end_a_launch_that_is_in_the_queue(ssh_sim):
    with ssh_sim.hold("queue"):
        job = start_job("launch", "pod", *NEW, "--queued", "--run=true")
        until(lambda: "in the queue" in job.refresh().detail)
        ssh_sim.fail("permission", "get_queued", times=3)
        after_looks(ssh_sim, job, 10, "get_queued")
        assert job.refresh().status == "running", (
            job.detail,
            job.tasks[0].hint,
            ssh_sim.queued("pod")["state"],
        )


def test_cancelling_says_that_the_request_is_still_in_the_queue(ssh_sim):
    with ssh_sim.hold("queue"):
        job = start_job("launch", "pod", *NEW, "--queued", "--run=true")
        until(lambda: "in the queue" in job.refresh().detail)
        said = run_cli("jobs", "cancel", job.id).stderr
        assert "stands, and is billed" in said


def test_starting_a_stopped_tpu_is_retried_through_a_stockout(ssh_sim):
    ssh_sim.add_node("pod", state="STOPPED")
    ssh_sim.fail("stockout", "start")
    job = start_job("launch", "pod", "--run=true")
    assert (ended(job).status, len(calls(ssh_sim, "start")), events(job)[0]) == ("done", 2, "failed")


def test_max_time_ends_a_launch_on_a_request_that_was_already_waiting(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "1")
    with ssh_sim.hold("queue"):
        ssh_sim.add_queued("pod", state="WAITING_FOR_RESOURCES")
        job = start_job("launch", "pod", "--run=true", "--max-time=1s", "--when-done=delete")
        until(lambda: outcome(job))
        assert (ended(job).status, ssh_sim.queued("pod")) == ("failed", None)


def test_a_worker_that_comes_back_with_an_empty_disk_gets_the_run_again(ssh_sim):
    job = launched(*NEW, counted())
    ssh_sim.update_node("pod", state="REPAIRING")
    after_looks(ssh_sim, job, 3)
    shutil.rmtree(ssh_sim.worker_home("pod", 0) / ".tpu-tui")
    ssh_sim.update_node("pod", state="READY")
    assert until(lambda: starts() == 2) and "run_restarted" in events(job)


def test_a_login_that_expires_in_the_queue_is_notified(ssh_sim):
    with ssh_sim.hold("queue"):
        job = start_job("launch", "pod", *NEW, "--queued", "--run=true")
        until(lambda: "in the queue" in job.refresh().detail)
        ssh_sim.fail("unauthenticated", "get_queued", times=None)
        until(lambda: "log in" in job.refresh().detail)
        until(lambda: "login" in events(job))


def test_a_failure_that_is_over_leaves_the_row(ssh_sim, tmp_path):
    job = launched(*NEW, f"--setup=[ ! -e {tmp_path}/index-is-down ]", counted())
    (tmp_path / "index-is-down").touch()
    ssh_sim.preempt("pod")
    until(lambda: "failed" in events(job))
    run_cli("deploy", "pod", counted())
    until(lambda: starts() >= 2)
    assert until(lambda: job.refresh().detail == "watching")


def test_a_start_counts_though_its_job_ends_during_the_look_that_finds_the_tpu_dead(ssh_sim, tmp_path):
    setup = f"--setup=touch {tmp_path}/set-up; until [ -e {tmp_path}/may-start ]; do sleep 0.05; done"
    job = start_job("launch", "pod", *NEW, setup, counted())
    until((tmp_path / "set-up").exists)
    deploying = session().jobs.get(job.refresh().tasks[0].facts["recovery"])

    def start_and_preempt():
        (tmp_path / "may-start").touch()
        until(lambda: deploying.refresh().status == "done")
        ssh_sim.preempt("pod")

    with once_at(ssh_sim, lambda request, phase: request.verb == "get", start_and_preempt):
        until(lambda: "recovered" in events(job))
    assert [each.cause for each in run_of(job).status.attempts] == ["preempted", ""]


def test_max_time_keeps_a_tpu_on_which_no_result_was_found(ssh_sim):
    hold_looks_while_busy(ssh_sim)
    flags = [f"--run={RESULT}; {LASTS}", "--max-time=1s", "--pull=otu", "--when-done=delete", "-y"]
    said = run_cli("launch", "pod", *NEW, *flags, code=1).stderr
    assert ssh_sim.nodes(), said[-200:]


def test_a_resumed_launch_leaves_another_tpu_of_that_name_alone(ssh_sim, tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "5")
    setup = f"--setup=[ -e {tmp_path}/in-setup ] || {{ touch {tmp_path}/in-setup; sleep 600; }}"
    job = start_job("launch", "pod", *NEW, setup, counted())
    until((tmp_path / "in-setup").exists)
    run_cli("jobs", "cancel", job.id)
    ssh_sim.remove_node("pod")
    ssh_sim.add_node("pod")
    run_cli("jobs", "resume", job.id, "--yes", "--async")
    ended(job)
    assert starts() == 0, job.detail
