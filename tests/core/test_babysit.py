import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.launch.support import events
from tests.soak.babysit import passed, soak
from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.scenes import (
    EVERY_SETTING,
    SPOT,
    calls,
    ended,
    happened,
    kill_runner,
    once_at,
    session,
    settings_of,
    start_job,
)

pytestmark = pytest.mark.slow


def watch(*args):
    job = start_job("babysit", "n1", "--interval=0.05", *args)
    until(lambda: job.refresh().tasks[0].facts)
    return job


def recovered(job, times=1):
    until(lambda: job.refresh().tasks[0].recoveries >= times or job.status != "running")
    assert (job.status, job.tasks[0].recoveries) == ("running", times), job.detail


def looks(sim, count=5):
    before = len(calls(sim, "get"))
    until(lambda: len(calls(sim, "get")) >= before + count)


def test_it_comes_back_from_every_kind_of_death_through_stockouts(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_NOTIFY_COMMAND", 'echo "$TPU_EVENT $TPU_NAME" >> notified')
    Path("notified").touch()
    sim.add_node("n1", **EVERY_SETTING)
    job = watch("--command", "echo $TPU_NAME >> hook")
    sim.update_node("n1", labels={"edited": "while-watched"})
    looks(sim)
    before = sim.node("n1")
    for times, outcome in enumerate(("gone", "PREEMPTED", "TERMINATED"), 1):
        sim.fail("stockout", times=2)
        sim.preempt("n1", outcome=outcome)
        recovered(job, times)
        assert settings_of(sim.node("n1")) == settings_of(before)
    assert Path("hook").read_text() == "n1\n" * 3
    until(lambda: Path("notified").read_text() == "preempted n1\nrecovered n1\n" * 3)


def test_a_queued_resource_comes_back_with_its_edits(sim):
    sim.add_queued("n1", spot=True)
    sim.update_node("n1", labels={"added": "later"})
    job = watch()
    sim.preempt("n1")
    recovered(job)
    assert sim.node("n1")["labels"] == {"added": "later"}


def test_it_never_acts_on_a_failed_read_or_a_passing_state(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    for fault in ("outage", "rate_limit", "permission", "lost_reply"):
        sim.fail(fault, "get", times=None)
        looks(sim)
        sim.clear_faults()
    for state in ("CREATING", "REPAIRING", "RESTARTING", "STOPPED", "HIDDEN", 99, "READY"):
        sim.update_node("n1", state=state, health="TIMEOUT")
        looks(sim)
    assert (job.refresh().status, sim.events) == ("running", [])


def test_it_pauses_while_the_login_is_expired(sim, monkeypatch, tmp_path):
    key = Path(shutil.copy(sim.service_account_file(), tmp_path / "key.json"))
    monkeypatch.delenv("CLOUDSDK_AUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    key.unlink()
    sim.expire_tokens()
    until(lambda: job.refresh().detail == "paused until you log in")
    sim.preempt("n1")
    assert (events(job), sim.events) == (["login"], [])
    shutil.copy(sim.service_account_file(), key)
    recovered(job)


def replaced(sim):
    def swap():
        sim.remove_node("n1")
        sim.add_node("n1", state="PREEMPTED")

    with once_at(sim, lambda request, phase: (request.verb, phase) == ("get", "before"), swap) as fired:
        until(fired.is_set)


@pytest.mark.parametrize(
    ("fields", "deed", "why"),
    [
        ({"schedulingConfig": SPOT}, lambda sim: run_cli("delete", "n1", "--yes"), "you deleted"),
        ({"schedulingConfig": SPOT}, lambda sim: sim.update_node("n1", state="DELETING"), "someone deleted"),
        ({}, lambda sim: sim.remove_node("n1"), "stop the bill"),
        ({}, replaced, "someone replaced"),
    ],
)
def test_it_stands_down_and_says_why(sim, fields, deed, why):
    sim.add_node("n1", **fields)
    job = watch()
    deed(sim)
    assert why in ended(job).message
    assert (job.status, happened(sim, "created")) == ("done", [])


def test_a_delete_also_ends_a_babysitter_that_lies_interrupted(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    kill_runner(watch())
    run_cli("delete", "n1", "--yes")
    assert "No job is interrupted" in run_cli("jobs", "resume", "--yes").stderr


def test_it_follows_a_reimage_made_through_tpu_tui(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    run_cli("reimage", "n1", "--version=tpu-vm-v4-base", "--yes")
    looks(sim)
    sim.preempt("n1", outcome="gone")
    recovered(job)
    assert (sim.node("n1")["runtimeVersion"], len(happened(sim, "created"))) == ("tpu-vm-v4-base", 2)


def test_the_daily_cap_survives_a_kill(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_MAX_RECOVERIES_PER_DAY", "1")
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    with sim.hold("create"):
        sim.preempt("n1")
        until(lambda: happened(sim, "created"))
        kill_runner(job)
    run_cli("jobs", "resume", "--yes")
    recovered(job)
    sim.preempt("n1")
    assert "the most allowed" in ended(job).message
    assert happened(sim, "created") == ["n1"]


def test_recreating_an_unhealthy_tpu_is_opt_in(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_RECREATE_UNHEALTHY_AFTER", "0.2")
    sim.add_node("n1", health="TIMEOUT")
    recovered(watch())


def test_a_recovery_that_cannot_work_is_reported_once_and_tried_again(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    sim.fail("quota_zero", times=None)
    sim.preempt("n1")
    until(lambda: len(calls(sim, "create")) > 3)
    until(lambda: "no quota" in job.refresh().detail)
    assert events(job) == ["preempted", "failed"]
    sim.clear_faults()
    recovered(job)


def test_in_the_foreground_ctrl_c_ends_it(sim):
    sim.add_node("n1")
    command = subprocess.Popen([*TPU_TUI, "babysit", "n1", "--yes"], stderr=subprocess.PIPE, text=True)
    next(line for line in command.stderr if "[1/1]" in line)
    assert "already at work" in run_cli("babysit", "n1", "--yes", code=1).stderr
    command.send_signal(signal.SIGINT)
    command.communicate()
    assert ended(session().jobs.all()[0]).status == "cancelled"


def test_a_short_soak(sim):
    result = soak(sim, tpus=5, preemptions=40, seed=3)
    assert passed(result, 40), result
    assert result["kills"]


def test_a_cancelled_babysitter_does_not_undo_a_later_delete(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    run_cli("jobs", "cancel", job.id)
    run_cli("delete", "n1", "--yes")
    run_cli("jobs", "resume", job.id, "--yes")
    assert "deleted it" in ended(job).message
    assert not sim.nodes()


def test_a_tpu_that_is_healthy_again_is_not_deleted(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_RECREATE_UNHEALTHY_AFTER", "0.1")
    sim.add_node("n1", health="TIMEOUT")
    sim.fail("outage", "delete")
    with once_at(
        sim, lambda request, _: request.verb == "delete", lambda: sim.update_node("n1", health="HEALTHY")
    ):
        job = watch()
        until(lambda: "healthy again" in str(job.refresh().alerts))
    assert not sim.events


def test_a_watch_that_could_not_be_honoured_is_refused_at_the_start(sim):
    sim.add_node("n1", runtimeVersion="withdrawn")
    assert "does not offer withdrawn" in run_cli("babysit", "n1", "--yes", code=2).stderr


def test_one_refused_look_at_the_alpha_view_does_not_block_recovery(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    job = watch()
    with once_at(sim, lambda request, _: "v2alpha1" in request.path, lambda: sim.fail("permission", "get")):
        sim.update_node("n1", labels={"a": "b"})
        looks(sim)
    sim.preempt("n1", outcome="gone")
    recovered(job)
    assert sim.node("n1")["labels"] == {"a": "b"}


def test_a_recovery_that_is_slow_to_get_healthy_still_runs_its_commands(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "1")
    old = sim.add_node("n1", schedulingConfig=SPOT)
    job = watch("--command", "touch hook")

    def is_back(request, _):
        return (node := sim.node("n1")) and node["id"] != old["id"] and node["state"] == "READY"

    with once_at(sim, is_back, lambda: sim.update_node("n1", health="TIMEOUT")):
        sim.preempt("n1")
        until(lambda: "to be ready" in str(job.refresh().alerts))
    sim.update_node("n1", health="HEALTHY")
    recovered(job)
    assert Path("hook").exists()


def test_a_replacement_of_the_users_own_is_not_the_tpu_that_was_confirmed(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    kill_runner(job := watch())
    sim.preempt("n1")
    run_cli("create", "n1", "--zone=usc2b", "--accelerator-type=v4-8", "--replace", "--yes")
    run_cli("jobs", "resume", "--yes")
    assert "replaced it with another TPU" in ended(job).message
