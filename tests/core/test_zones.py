"""Google says no in many ways. With several zones, any that could be one zone's moves on to the next."""

import pytest

from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, happened, start_job

pytestmark = pytest.mark.slow

A, B = "us-central1-a", "europe-west4-a"
CREATE = ["create", "n1", f"--zone={A},{B}", "--accelerator-type=v2-8", "--yes"]
QUEUE = ["create", "q", "--zone", ZONE, "--accelerator-type=v4-8", "--queued", "--yes"]
SCRIPT = {"startup-script": "echo hello"}


def zones_of(sim):
    return [node["name"].split("/")[3] for node in sim.nodes()]


@pytest.mark.parametrize(
    ("fault", "verb"),
    [
        ("queue_permission", "create"),
        ("location_policy", "create"),
        ("location_policy", None),
        ("permission", "create"),
        ("no_reservation", "create"),
        ("addresses", "create"),
        ("quota_exhausted_zero", "create"),
        ("tenant_project", "create"),
    ],
)
def test_a_zone_that_says_no_is_passed_over(sim, fault, verb):
    verbs = [verb] if verb else ["create", "get", "catalog"]
    for each in verbs:
        sim.fail(fault, each, zone=A, times=None)
    run_cli(*CREATE)
    assert zones_of(sim) == [B]


def test_the_end_names_the_reason_of_each_zone(sim):
    sim.fail("queue_permission", zone=A, times=None)
    sim.fail("stockout", zone=B, times=None)
    said = run_cli(*CREATE, code=1).stderr
    assert f"{A}: This project has no quota" in said
    assert f"{B}: No capacity" in said
    assert "roles/" not in said


def test_a_retry_leaves_out_the_zone_that_can_never_work(sim):
    sim.fail("queue_permission", zone=A, times=None)
    sim.fail("stockout", zone=B, times=2)
    run_cli(*CREATE, "--retry=0.02")
    assert [request.zone for request in calls(sim, "create")] == [A, B, B, B]


def test_only_zones_that_offer_the_type_are_tried_and_else_they_are_named(sim):
    sim.offer(A, "v2", "v4")
    sim.offer(B, "v5p")
    assert (
        f"Passes over {A}"
        in run_cli("create", "n1", f"--zone={A},{B}", "--accelerator-type=v5p-8", "-y").stderr
    )
    assert zones_of(sim) == [B]
    said = run_cli("create", "n2", f"--zone={A}", "--accelerator-type=v5p-8", "-y", code=2).stderr
    assert B in said
    assert "v4-8" not in said


def test_a_request_that_fails_through_suspending_is_a_stockout(sim):
    sim.fail("stockout_suspending", times=2)
    assert "No capacity" in run_cli(*QUEUE, code=1).stderr
    run_cli(*QUEUE, "--replace", "--retry=0.02")
    assert (sim.queued("q")["state"]["state"], len(happened(sim, "created"))) == ("ACTIVE", 3)


def test_a_babysitter_does_not_count_such_a_stockout_as_a_recovery(sim):
    sim.add_queued("q", spot=True)
    job = start_job("babysit", "q", "--interval=0.05")
    sim.fail("stockout_suspending")
    sim.preempt("q")
    until(lambda: job.refresh().tasks[0].recoveries)
    assert (sim.node("q")["state"], job.tasks[0].recoveries) == ("READY", 1)


def test_a_failure_of_googles_own_set_up_is_sent_again(sim):
    sim.add_node("n1", schedulingConfig=SPOT, state="PREEMPTED")
    sim.fail("tenant_project")
    run_cli("recreate", "n1", "--yes")
    assert sim.node("n1")["state"] == "READY"


def test_running_out_of_addresses_suggests_internal_ips(sim):
    sim.fail("addresses", times=None)
    assert "--internal-ips" in run_cli(*CREATE, code=1).stderr


def test_a_startup_script_that_only_the_request_shows_is_kept(sim):
    sim.add_queued("q", node={"metadata": SCRIPT, "labels": {"team": "ml"}})
    sim.hide_metadata_on_nodes = True
    run_cli("recreate", "q", "--yes")
    assert (sim.node("q")["metadata"], sim.node("q")["labels"]) == (SCRIPT, {"team": "ml"})


def test_one_that_only_our_own_create_knew_is_kept_too(sim):
    sim.hide_metadata_on_nodes = sim.hide_metadata_on_requests = True
    sim.fail("lost_reply", "create_queued")
    run_cli(*QUEUE, "--metadata=startup-script=echo hello")
    for _ in range(2):
        run_cli("recreate", "q", "--yes")
    assert (sim.node("q")["metadata"], len(happened(sim, "created"))) == (SCRIPT, 3)


def test_metadata_removed_from_a_node_stays_removed(sim):
    sim.add_queued("q", node={"metadata": SCRIPT | {"old": "x"}})
    sim.update_node("q", metadata=SCRIPT)
    run_cli("recreate", "q", "--yes")
    assert sim.node("q")["metadata"] == SCRIPT
