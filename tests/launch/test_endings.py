"""However a launch ends, it fetches what there is, and ends the TPU only on evidence."""

import json
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.launch.support import (
    HOLD,
    NEW,
    RESULT,
    TO_THE_END,
    WAITS,
    after_looks,
    colleague,
    counted,
    events,
    go,
    hold_looks_while_busy,
    launched,
    result,
    run_of,
    starts,
    stray,
    told,
)
from tests.remote.support import alive, listing
from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, ended, kill_runner, once_at, session, start_job
from tpu_tui.storage import state_dir, try_flock


def was_kept(sim, job, why):
    assert why in ended(job).message
    assert (job.status, sim.removals, events(job)[-2:]) == ("failed", [], ["kept", "stood_down"])
    [row] = json.loads(run_cli("status", "--format=json").stdout)
    assert why in row["kept"]


def test_your_own_lock_keeps_the_tpu_and_a_resume_ends_it_once_that_is_gone(ssh_sim):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    run_cli("lock", "pod", "--note=looking at it")
    go()
    was_kept(ssh_sim, job, "looking at it")
    assert "pod was kept" in run_cli("status").stderr
    assert "looking at it" in run_cli("delete", "p*", "--dry-run").stdout
    run_cli("unlock", "pod")
    run_cli("jobs", "resume", job.id, "--yes")
    assert (ended(job).status, starts(), result(), ssh_sim.nodes()) == ("done", 1, "one\n", [])


def test_chips_that_something_else_holds_keep_the_tpu(ssh_sim):
    ssh_sim.add_node("pod")
    run_cli("run", "pod", "true")
    job = launched(counted(), "--when-done=delete")
    run_cli("deploy", "pod", f"--run={HOLD}; sleep 600", "--force", env=colleague(ssh_sim))
    until(lambda: "colleague" in run_cli("free", "pod", "--dry-run").stdout)
    go()
    was_kept(ssh_sim, job, "owner colleague")
    assert "tpu-tui free" in job.detail


def test_work_that_begins_after_the_last_look_is_seen_at_the_gate(ssh_sim):
    job = launched(*NEW, counted().replace("=", f"={HOLD}; ", 1), "--when-done=delete")
    with ExitStack() as held:

        def is_about_to_delete(request, phase):
            return any(each.plan.action == "delete" for each in session().jobs.all())

        with once_at(ssh_sim, is_about_to_delete, lambda: held.enter_context(stray(ssh_sim))):
            go()
            until(lambda: "chips are held" in str(job.refresh().alerts))
        assert ssh_sim.removals == []


def test_work_that_a_daemon_took_over_is_watched_until_it_lets_go_of_the_chips(ssh_sim):
    job = launched(*NEW, counted(), "--when-done=delete")
    with stray(ssh_sim):
        go()
        after_looks(ssh_sim, job, 30)
        assert (job.status, ssh_sim.removals) == ("running", [])
    assert (ended(job).status, run_of(job).status.state, ssh_sim.nodes()) == ("failed", "ended", [])


def test_a_stray_is_named_before_the_start_and_costs_no_restart(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_BABYSIT_INTERVAL", "0.5")
    ssh_sim.add_node("pod")
    run_cli("run", "pod", "true")
    with stray(ssh_sim) as holder:
        assert f"PID {holder.pid}" in run_cli("launch", "pod", "--run=true", "--dry-run").stdout
        job = start_job("launch", "pod", counted(), "--restarts=2")
        until(lambda: "failed" in events(job))
        assert (f"PID {holder.pid}" in str(job.alerts), "tpu-tui free" in str(job.alerts), starts()) == (
            True,
            True,
            0,
        )
    go()
    assert (ended(job).status, starts(), run_of(job).status.restarts) == ("done", 1, 0)


def test_a_limit_on_a_tpu_with_work_that_is_not_the_runs_keeps_it(ssh_sim):
    ssh_sim.add_node("pod")
    with stray(ssh_sim) as holder:
        was_kept(
            ssh_sim, start_job("babysit", "pod", "--max-time=1s", "--when-done=delete"), f"PID {holder.pid}"
        )


@pytest.mark.parametrize(("grace", "cut"), [("120", False), ("1", True)])
def test_a_limit_gives_the_run_time_to_save_and_says_when_that_was_too_little(
    ssh_sim, monkeypatch, grace, cut
):
    monkeypatch.setenv("TPU_TUI_STOP_GRACE", grace)
    save = "for n in 1 2 3 4 5 6 7; do echo $n > out/$n; sleep 1; done; exit"
    run = f"--run={HOLD}; {RESULT}; trap '{save}' TERM; {WAITS}; while :; do sleep 0.1; done"
    hold_looks_while_busy(ssh_sim)
    said = run_cli("launch", "pod", *NEW, run, "--max-time=1s", *TO_THE_END, "-y", code=1).stderr
    assert ("cut short" in said, Path("../home-results/out/7").exists()) == (cut, not cut)


def test_each_launch_has_a_folder_of_its_own_which_is_never_sent_as_code(ssh_sim):
    run = "--run=ls > /dev/null; mkdir out; find . -name result > out/found; cp code.txt out/result"
    jobs = []
    for text in ("first", "second"):
        Path("code.txt").write_text(text)
        jobs.append(start_job("launch", "pod", *NEW, run, "--pull=out", "--when-done=delete"))
        assert ended(jobs[-1]).status == "done"
    found = [listing(Path("tpu-tui-results", f"pod-{job.id}", "out")) for job in jobs]
    assert found == [{"result": text, "found": ""} for text in ("first", "second")]


def test_a_run_that_finishes_with_an_empty_result_keeps_its_tpu(ssh_sim):
    was_kept(
        ssh_sim, start_job("launch", "pod", *NEW, "--run=mkdir out", *TO_THE_END), "wrote nothing in out"
    )


def test_a_failed_run_that_wrote_somewhere_else_keeps_its_tpu(ssh_sim):
    job = start_job("launch", "pod", *NEW, f"--run={RESULT}; exit 1", "--pull=oot", "--when-done=delete")
    was_kept(ssh_sim, job, "out/result")


def test_results_come_home_before_the_end_has_settled(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "600")
    job = start_job("launch", "pod", *NEW, f"--run={RESULT}", *TO_THE_END)
    until(Path("../home-results/out/result").exists)
    assert (job.refresh().status, events(job)) == ("running", [])


def test_a_run_that_finished_before_a_reboot_is_fetched_and_not_run_again(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_SETTLE_TIME", "0")
    kill_runner(job := launched(*NEW, counted(RESULT), *TO_THE_END))
    go()
    run_cli("logs", "pod", "--follow")
    ssh_sim.reboot("pod")
    run_cli("jobs", "resume", "--yes")
    assert (ended(job).status, starts(), result()) == ("done", 1, "one\n")


@pytest.mark.parametrize("limit", [["--max-time=2s"], []])
def test_a_new_tpu_that_ssh_never_reaches_holds_nothing_and_is_deleted(ssh_sim, monkeypatch, limit):
    patience = "600" if limit else "2"  # a short one would let the limit call the create off
    for name, value in {"SSH_PROXY_COMMAND": "false", "SSH_WAIT": "0", "WAIT_TIMEOUT": patience}.items():
        monkeypatch.setenv(f"TPU_TUI_{name}", value)
    run_cli("launch", "pod", *NEW, "--run=true", *limit, *TO_THE_END, "-y", code=1)
    assert (ssh_sim.nodes(), len(ssh_sim.removals)) == ([], 1)


def test_a_failed_setups_output_is_in_the_logs_and_is_printed_once(ssh_sim):
    flags = ["--setup=echo no such $((1+1)) package; exit 7", "--run=true", "--when-done=delete", "-y"]
    said = run_cli("launch", "pod", *NEW, *flags, code=1)
    assert ("code 7" in said.stderr, "is up" in said.stderr, ssh_sim.nodes()) == (True, False, [])
    assert ("no such 2 package" in said.stderr, said.stdout) == (True, "")
    assert "[0] no such 2 package" in run_cli("logs", "pod").stdout


def test_the_daily_cap_still_applies_the_terms(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_MAX_RECOVERIES_PER_DAY", "1")
    job = launched(*NEW, counted(), "--when-done=delete")
    for count in (1, 2):
        until(lambda: starts() == count and not job.refresh().tasks[0].facts["recovery"])  # noqa: B023
        ssh_sim.reboot("pod")
    assert ("the most allowed" in ended(job).message, ssh_sim.nodes()) == (True, [])


def test_status_and_history_say_that_a_job_was_killed_and_how_to_resume_it(ssh_sim):
    kill_runner(job := launched(*NEW, counted()))
    for _ in range(2):
        assert f"jobs resume {job.id}" in run_cli("status").stderr
    [message] = told()["interrupted"]
    assert f"jobs resume {job.id}" in message


def test_a_resume_waits_for_a_runner_that_is_still_tidying_up():
    job = launched(*NEW, counted())
    run_cli("jobs", "cancel", job.id)
    threading.Timer(1.5, os.close, [until(lambda: try_flock(job.lock_file))]).start()
    session().jobs.resume(job)
    go()
    assert ended(job).status == "done"


def test_a_failed_launch_whose_tpu_is_gone_cannot_be_resumed(ssh_sim):
    deleted = start_job("launch", "a", *NEW, "--run=false", "--when-done=delete")
    kept = start_job("launch", "b", *NEW, "--run=false")
    assert (ended(deleted).status, ended(kept).status) == ("failed", "failed")
    ssh_sim.remove_node("b")
    before = told("*")
    for job in (deleted, kept):
        assert "Launch it again" in run_cli("jobs", "resume", job.id, "--yes", code=1).stderr
    assert told("*").get("unwatched") == before.get("unwatched")


def test_code_is_stored_once_and_secrets_go_with_the_tpu(ssh_sim, monkeypatch):
    monkeypatch.setenv("TOKEN", canary := "hf_canary_0123456789")
    Path("data.bin").write_bytes(os.urandom(1_000_000))
    jobs = [
        start_job("launch", name, *NEW, "--run=true", "--secret=TOKEN", "--when-done=delete")
        for name in "abc"
    ]
    assert [ended(job).status for job in jobs] == ["done"] * 3
    until(lambda: not any(alive(job.pid) for job in jobs))  # each tidies up after its end
    stored = [path for path in state_dir().rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in stored) < 1_500_000
    assert not [path for path in stored if canary.encode() in path.read_bytes()]


def test_a_launch_over_several_zones_prints_each_line_once(ssh_sim):
    zones = "--zone=us-central1-a,europe-west4-a"
    printed = run_cli("launch", "pod", zones, "--accelerator-type=v2-8", "--run=echo step 1", "-y").stdout
    assert printed.count("[0] step 1") == 1


def test_giving_up_on_a_stockout_quotes_it(ssh_sim):
    ssh_sim.stockout(ZONE)
    said = run_cli("launch", "pod", *NEW, "--run=true", "--max-time=1s", "-y", code=1).stderr
    assert re.search("The last error: .*capacity", said)


def test_status_names_what_holds_the_chips_and_is_no_run(ssh_sim):
    ssh_sim.add_node("pod")
    run_cli("run", "pod", "true")
    with stray(ssh_sim) as holder:
        said = run_cli("status").stderr
    assert (f"PID {holder.pid}" in said, "tpu-tui free" in said) == (True, True)


def test_a_resume_fetches_what_was_written_while_the_tpu_was_kept(ssh_sim):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    run_cli("lock", "pod")
    go()
    assert (ended(job).status, result()) == ("failed", "one\n")
    run_cli("run", "pod", "echo later > project/out/result")
    run_cli("unlock", "pod")
    run_cli("jobs", "resume", job.id, "--yes")
    assert (ended(job).status, result(), ssh_sim.nodes()) == ("done", "later\n", [])


def test_stockouts_before_a_tpu_starts_do_not_count_against_its_run(ssh_sim):
    ssh_sim.add_node("pod", state="STOPPED")
    ssh_sim.fail("stockout", "start", times=8)
    job = start_job("launch", "pod", f"--run={RESULT}", *TO_THE_END, "--interval=0.02")
    assert (ended(job).status, result()) == ("done", "one\n")


def test_a_request_that_a_lock_keeps_from_being_withdrawn_is_kept(ssh_sim):
    ssh_sim.stockout(ZONE)
    job = start_job("launch", "pod", *NEW, "--queued", "--run=true", "--max-time=1h", "--when-done=delete")
    run_cli("lock", "pod", "--note=mine")
    kill_runner(job)
    run = run_of(job)
    run.update(replace(run.status, clock_from=0))
    run_cli("jobs", "resume", "--yes")
    was_kept(ssh_sim, job, "mine")
    run_cli("unlock", "pod")
    run_cli("jobs", "resume", job.id, "--yes")
    assert ("is deleted" in ended(job).message, ssh_sim.queued("pod")) == (True, None)


def test_a_setup_by_hand_does_not_take_the_place_of_a_run_that_is_owed(ssh_sim, tmp_path):
    job = launched(*NEW, f"--setup=[ ! -e {tmp_path}/broken ]", counted(), "--interval=1")
    (tmp_path / "broken").touch()
    ssh_sim.preempt("pod")
    until(lambda: "failed" in events(job))
    run_cli("deploy", "pod", f"--setup=rm {tmp_path}/broken")
    until(lambda: starts() == 2)
