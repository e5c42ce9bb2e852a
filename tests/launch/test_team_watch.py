"""A watched TPU, as the other machines of a team meet it."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.launch.support import (
    NEW,
    RESULT,
    TO_THE_END,
    after_looks,
    counted,
    events,
    go,
    launched,
    result,
    run_of,
    starts,
)
from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, ended, kill_runner, session, start_job
from tests.support.team import held, my_other_machine, share_a_bucket, their_machine
from tpu_tui.ops.records.journal import Job


@pytest.fixture(autouse=True)
def lab(ssh_sim, monkeypatch):
    share_a_bucket(ssh_sim, monkeypatch)
    return ssh_sim


def watches(**options):
    return [each for each in held(**options) if each["kind"] == "watch"]


def status(**options):
    return json.loads(run_cli("status", "pod", "--format=json", **options).stdout)[0]


def babysitting(lab):
    lab.add_node("pod", schedulingConfig=SPOT)
    job = start_job("babysit", "pod")
    until(watches)
    return job


def test_no_second_machine_watches_it_and_a_dead_watchers_lease_lapses(lab):
    job, theirs = babysitting(lab), their_machine(lab)
    for env, command in ((theirs, "delete"), (theirs, "babysit"), (my_other_machine(lab), "babysit")):
        said = run_cli(command, "pod", "--yes", env=env, code=1).stderr
        assert ("pod is watched by owner@example.com" in said, job.id in said) == (True, True)
    run_cli("lock", "pod", env=theirs, code=1)
    run_cli("unlock", "pod", "--force", env=theirs, code=1)
    assert [status(env=theirs)[key] for key in ("watched", "watched_by")] == [True, "owner@example.com"]
    kill_runner(job)
    assert until(lambda: watches(env=theirs)[0]["unwatched_since"]) >= watches()[0]["since"]
    assert "unwatched for" in run_cli("reservations", env=theirs).stdout
    assert status(env=theirs)["unwatched_since"] == watches()[0]["unwatched_since"]
    run_cli("cleanup", env=theirs)
    assert len(watches()) == 1
    second = run_cli("babysit", "pod", "--yes", "--async", env=theirs).stdout.strip()
    until(lambda: watches()[0]["user"] == "colleague@example.com")
    run_cli("jobs", "resume", job.id, "--yes", "--async")
    assert (ended(job).status, "watched by colleague" in job.tasks[0].message) == ("cancelled", True)
    run_cli("jobs", "cancel", second, env=theirs)
    until(lambda: not watches())


def test_a_resume_has_its_own_lease_back_at_once(lab):
    job = babysitting(lab)
    kill_runner(job)
    run_cli("jobs", "resume", job.id, "--yes", "--async")
    lab.preempt("pod")
    until(lambda: "recovered" in events(job))


def test_a_watcher_that_wakes_to_find_it_taken_over_touches_nothing(lab):
    job, theirs = babysitting(lab), their_machine(lab)
    os.kill(job.refresh().pid, signal.SIGSTOP)
    try:
        run_cli("babysit", "pod", "--yes", "--async", "--force", "--interval=1h", env=theirs)
        [second] = map(Job, Path(theirs["XDG_STATE_HOME"]).glob("*/jobs/*"))
        until(lambda: second.refresh().tasks[0].facts)  # it has had its one look, so it recovers nothing
        lab.preempt("pod")
    finally:
        os.kill(job.pid, signal.SIGCONT)
    assert (ended(job).status, events(job)) == ("cancelled", ["stood_down"])
    assert watches()[0]["user"] == "colleague@example.com"


def test_what_is_deleted_from_another_machine_is_not_brought_back(lab):
    lab.audit.readable = False
    job = babysitting(lab)
    assert "reserved by you" in run_cli("delete", "pod", "--dry-run", env=my_other_machine(lab)).stdout
    kill_runner(job)
    run_cli("delete", "pod", "--yes", env=my_other_machine(lab))
    run_cli("cleanup")
    assert watches() == []
    run_cli("jobs", "resume", job.id, "--yes", "--async")
    assert ended(job).message == "Ended: owner@example.com deleted pod."
    assert (lab.nodes(), [name for name in lab.storage.contents("lab") if "/leases/" in name]) == ([], [])


def test_the_lease_follows_a_recovery_to_another_zone(lab):
    lab.offer("europe-west4-a", "v4")
    job = launched("--zone=us-central2-b,europe-west4-a", "--accelerator-type=v4-8", "--spot", counted())
    first = watches()[0]["zone"]
    lab.stockout(first)
    lab.preempt("pod")
    until(lambda: starts() == 2)
    until(lambda: [each["zone"] != first for each in watches()] == [True])
    go()
    assert (ended(job).status, watches()) == ("done", [])


def test_without_the_bucket_a_run_is_recovered_and_its_delete_waits(lab):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    lab.fail("permission", "storage", times=None)
    assert "gs://lab" in run_cli("launch", "second", *NEW, "--run=true", "--yes", code=1).stderr
    lab.preempt("pod")
    until(lambda: starts() == 2)
    go()
    until(lambda: "cannot tell whether it is locked" in job.refresh().tasks[0].note)
    deletes = len(calls(lab, "delete"))
    after_looks(lab, job)
    assert (result(), len(calls(lab, "delete")), job.refresh().status) == ("one\n", deletes, "running")
    lab.clear_faults()
    assert (ended(job).status, lab.nodes(), watches()) == ("done", [], [])


def test_a_colleagues_lock_keeps_the_tpu_at_the_end(lab):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    run_cli("lock", "pod", "--force", "--note=debugging", env=their_machine(lab))
    go()
    assert "reserved by colleague@example.com" in ended(job).message
    assert ("kept" in events(job), lab.node("pod")["state"]) == (True, "READY")


def test_a_watch_that_began_before_the_set_up_heeds_a_lock_that_moves_to_the_bucket(lab, monkeypatch):
    monkeypatch.delenv("TPU_TUI_TEAM_BUCKET")
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    run_cli("lock", "pod")
    assert "Lock them again" in run_cli("team", "setup", "gs://lab").stderr
    run_cli("lock", "pod")
    until(watches)
    go()
    assert ("was kept" in ended(job).message, lab.removals) == (True, [])


def test_a_request_that_ran_out_of_time_is_withdrawn_once_the_bucket_is_back(lab):
    lab.stockout(ZONE)
    job = start_job("launch", "pod", *NEW, "--queued", "--run=true")
    until(lambda: lab.queued("pod"))
    lab.fail("outage", "storage", times=None)
    run_of(job).ask_to_cancel()
    until(lambda: "Cannot tell who holds" in job.refresh().tasks[0].note)
    lab.clear_faults()
    assert ("kept" in ended(job).message, lab.queued("pod")) == (False, None)


def test_an_idle_tpu_that_waits_for_the_bucket_says_so(lab):
    job = launched(*NEW, counted(RESULT), *TO_THE_END, "--idle-timeout=1s")
    lab.fail("permission", "storage", times=None)
    go()
    until(lambda: "cannot tell whether it is locked" in job.refresh().tasks[0].note)
    until(lambda: "failed" in events(job))  # since it is refused its lease
    lab.clear_faults()
    assert (ended(job).status, lab.nodes(), events(job).count("failed")) == ("done", [], 1)


def test_a_loser_that_waits_for_the_bucket_is_told_of(lab, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "5")
    zones = ("europe-west4-a", "us-east1-d")
    with lab.hold("queue"):
        start_job(
            "create", "pod", "--race", "--queued", f"--zone={','.join(zones)}", "--accelerator-type=v6e-4"
        )
        until(lambda: all(lab.queued("pod", zone) for zone in zones))
        lab.fail("permission", "storage", times=None)
    until(lambda: any("waiting" in events(job) for job in session().jobs.all()))
    lab.clear_faults()
    until(lambda: len(lab.nodes()) == 1)


def test_the_name_of_a_tpu_that_awaits_capacity_is_not_free(lab):
    lab.offer("europe-west4-a", "v4")
    lab.stockout(ZONE, "v4-8")
    lab.add_node("pod", schedulingConfig=SPOT, state="PREEMPTED")
    job = start_job("babysit", "pod", "--interval=1h")  # each try would show a TPU for a moment
    until(lambda: "no capacity" in job.refresh().detail)
    wanted = ("pod", f"--zone=europe-west4-a,{ZONE}", "--accelerator-type=v4-16", "--dry-run")
    for command in (["create"], ["launch", "--run=true"]):
        assert "is watched by" in run_cli(*command, *wanted, env=their_machine(lab), code=1).stderr
        assert "is watched by" in run_cli(*command, *wanted, "--force", env=their_machine(lab)).stdout


def test_a_sweep_spares_a_request_whose_watcher_may_only_be_asleep(lab):
    job = launched(*NEW, "--queued", counted())
    kill_runner(job)
    lab.preempt("pod")
    until(lambda: watches()[0]["unwatched_since"])
    run_cli("sweep", "--yes", env=my_other_machine(lab))
    assert lab.queued("pod")
