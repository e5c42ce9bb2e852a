"""Launches that race for their TPU, or take any of several types."""

import pytest

from tests.launch.support import counted, go, run_of, seen_running, starts
from tests.soak import fleet
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, ended, kill_runner, session, start_job

pytestmark = pytest.mark.slow
EUROPE, EAST, CENTRAL = "europe-west4-a", "us-east1-d", "us-central2-b"
QUEUED = ("--race", "--queued", "--spot", f"--zone={EUROPE},{EAST}", "--accelerator-type=v6e-4")


def state(sim, zone):
    return (sim.queued("pod", zone) or {"state": {}})["state"].get("state")


def all_ended():
    until(lambda: all(job.status in ("done", "failed", "cancelled") for job in session().jobs.all()))


def test_the_run_waits_for_no_loser_and_its_recovery_races_for_the_same_type(ssh_sim):
    sim, wanted = ssh_sim, ("--accelerator-type=v4-8", *QUEUED, f"--zone={CENTRAL}", "--when-done=delete")
    with sim.hold("queue", CENTRAL):
        with sim.hold("create", EUROPE):
            with sim.hold("queue", EAST):
                job = start_job("launch", "pod", *wanted, counted())
                until(lambda: state(sim, EUROPE) == "PROVISIONING" and state(sim, CENTRAL))
            until(lambda: starts() == 1)
            seen_running(job)
            run_cli("logs", "pod")  # its name means the winner
            kill_runner(job)
            assert run_cli("jobs", "resume", "--yes").stdout.split() == [job.id]
            sim.stockout(EAST)
            sim.preempt("pod", EAST)
            until(lambda: "withdrawing an earlier request" in job.refresh().detail)
        until(lambda: starts() == 2)
        go()
        assert ended(job).status == "done", job.detail
        all_ended()
    assert [attempt.zone for attempt in run_of(job).status.attempts] == [EAST, EUROPE]
    assert [request.zone for request in calls(sim, "create_queued")].count(CENTRAL) == 1
    assert not any(state(sim, zone) for zone in (EUROPE, EAST, CENTRAL))


def test_the_end_of_its_time_calls_the_race_off(ssh_sim):
    with ssh_sim.hold("queue"):
        job = start_job("launch", "pod", *QUEUED, "--max-time=2s", "--run=true")
        assert "no longer asked for" in ended(job).message
        all_ended()
    assert not any(state(ssh_sim, zone) for zone in (EUROPE, EAST))


def test_a_later_type_may_be_of_another_kind(ssh_sim):
    ssh_sim.stockout(EAST, "v6e-16")
    wanted = (f"--zone={EAST}", "--accelerator-type=v6e-16,v6e-4", "--api=compute", "--spot")
    job = start_job("launch", "pod", *wanted, "--when-done=delete", counted())
    until(lambda: starts() == 1)
    kill_runner(job)
    ssh_sim.stockout(EAST, over=True)
    ssh_sim.preempt("pod")
    session().jobs.resume(job)
    until(lambda: starts() == 2)
    go()
    assert ended(job).status == "done", job.detail
    assert {each.accelerator_type for each in run_of(job).status.tenures} == {"v6e-4"}
    assert (fleet.tpus(ssh_sim), fleet.strays(ssh_sim)) == ([], 0)
