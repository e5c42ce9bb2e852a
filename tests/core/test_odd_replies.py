"""No single reply, and no pause of our own, ends a job half way or doubles a TPU."""

import itertools
import os
import resource
import signal
import time

import pytest

from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, ended, happened, once_at, session, start_job
from tests.support.sweeps import ODDITIES, not_yet_in, striking
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Options, Planner

pytestmark = pytest.mark.slow

A, B = "us-central1-a", "europe-west4-a"
TWO_ZONES = ["create", "n1", f"--zone={A},{B}", "--accelerator-type=v2-8", "--spot", "--yes"]


@pytest.fixture(autouse=True)
def brisk(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.002")


def carry_out(mine, plan):
    """In this process, since a sweep runs hundreds of jobs."""
    with mine.jobs.created(plan) as (job, _):
        run_job(mine, job)
    return job.refresh().tasks[0]


def planned(mine, action, rows, name, zones):
    if action == "create":
        wishes = CreateOptions(zone=",".join(zones), accelerator_type="v2-8", scheduling="spot")
        return plan_create(Planner(mine), name, wishes)
    return Planner(mine, Options(fallback_zones=zones[1:])).recreate(rows)


@pytest.mark.parametrize("oddity", ODDITIES)
@pytest.mark.parametrize("zones", [(A,), (A, B)], ids=["one zone", "two zones"])
@pytest.mark.parametrize("action", ["create", "recreate", "queued recreate"])
def test_one_odd_reply_at_any_request_leaves_exactly_one_tpu(sim, action, zones, oddity):
    mine, done = session(), set()
    sim.add_node("bystander", zone=A, type="v2-8")
    sim.set_quota("queued-resources", -1)  # each round leaves one, and a slow machine has more rounds
    for nth in itertools.count():
        name = f"n{nth}"
        if action == "recreate":
            sim.add_node(name, zone=A, type="v2-8", schedulingConfig=SPOT)
        elif action == "queued recreate":
            sim.add_queued(name, zone=A, type="v2-8", spot=True)
        old = sim.node(name)
        rows = mine.find([f"{A}/{name}"]) if old else []

        with striking(sim, oddity, not_yet_in(done, apart=10**9, alike=6)) as struck:
            result = carry_out(mine, planned(mine, action, rows, name, zones))
        if not struck:
            break
        where = (nth, struck, result.message)
        nodes = [node for node in sim.nodes() if node["name"].endswith(f"/{name}")]
        if oddity == "permission" and struck[0].startswith("delete"):
            assert (result.status, nodes) == ("failed", [old]), where
        elif oddity == "permission" and (action, zones, struck) == ("create", (A,), ["create"]):
            assert (result.status, nodes) == ("failed", []), where  # there was none to lose
        else:
            assert (result.status, [node["state"] for node in nodes]) == ("done", ["READY"]), where
            assert nodes != [old], where
            assert happened(sim, "created").count(name) == 1, where
    assert {verb.removesuffix("_queued") for _, verb, _ in done} >= {"get", "create", "operation"}


@pytest.mark.parametrize("lag", [2, 8, 30])
def test_reads_that_lag_behind_a_spot_create_do_not_double_it(sim, lag):
    with once_at(sim, lambda r, _: r.verb == "operation", lambda: sim.fail("missing", "get", times=lag)):
        run_cli(*TWO_ZONES)
    assert happened(sim, "created") == ["n1"]


def test_a_spot_node_that_really_vanishes_is_asked_for_again_in_its_own_zone(sim):
    def is_ready(request, _):
        return (sim.node("n1") or {}).get("state") == "READY"

    with once_at(sim, is_ready, lambda: sim.preempt("n1", outcome="gone")):
        run_cli(*TWO_ZONES)
    assert [(event.what, event.zone) for event in sim.events] == [("created", A)] * 2


def test_one_404_does_not_make_a_delete_think_that_it_is_done(sim):
    sim.add_node("n1")
    mine = session()
    plan = Planner(mine).delete(mine.find(["n1"]))
    with once_at(
        sim, lambda r, phase: "v2alpha1" in r.path and phase == "after", lambda: sim.fail("missing")
    ):
        assert (carry_out(mine, plan).status, sim.nodes()) == ("done", [])


@pytest.mark.parametrize(("verb", "state"), [("stop", "STOPPED"), ("start", "READY")])
@pytest.mark.parametrize("oddity", ["stuck", "stale", "missing"])
def test_power_outlasts_an_odd_reply(sim, verb, state, oddity):
    sim.add_node("n1", state="READY" if verb == "stop" else "STOPPED")
    mine = session()
    plan = Planner(mine).power(mine.find(["n1"]), on=verb == "start")
    with once_at(sim, lambda r, _: r.verb == "operation", lambda: sim.fail(oddity)):
        assert carry_out(mine, plan).status == "done"
    assert (sim.node("n1")["state"], len(calls(sim, verb))) == (state, 1)


def test_recreate_preempted_believes_the_fresh_read_over_the_list(sim):
    sim.add_node("n1", schedulingConfig=SPOT, state="PREEMPTED")
    with once_at(sim, lambda r, _: r.verb == "get", lambda: sim.update_node("n1", state="READY")):
        assert "nothing to do" in run_cli("recreate", "n1", "--preempted", "--yes").stderr
    assert not sim.events


def test_a_refusal_between_a_delete_and_its_create_is_believed_only_when_repeated(sim):
    sim.add_node("n1")
    sim.fail("permission", "create", times=None)
    assert "tpu-tui restore" in run_cli("recreate", "n1", "--yes", code=1).stderr
    assert len(calls(sim, "create")) > 1


def test_a_list_survives_a_refused_wildcard_and_a_first_zone_that_is_down(sim):
    sim.add_node("n1")
    sim.wildcard = False
    sim.unreachable.add(first := session().cloud.zones()[0])
    result = run_cli("list", "--silent", code=1)
    assert (result.stdout, first in result.stderr) == ("n1\n", True)


def test_wait_does_not_give_up_on_one_404(sim):
    sim.add_node("n1")
    sim.fail("missing", "get")
    run_cli("wait", "n1")


def test_time_spent_suspended_does_not_count_against_a_job(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "2")
    sim.add_node("n1")
    with sim.hold("delete"):
        job = start_job("recreate", "n1")
        os.kill(job.refresh().pid, signal.SIGSTOP)
    over = time.monotonic() + 2.5
    until(lambda: time.monotonic() > over)
    os.kill(job.pid, signal.SIGCONT)
    assert (ended(job).status, sim.node("n1")["state"]) == ("done", "READY")


@pytest.mark.slow
@pytest.mark.parametrize("hard", [96, 4096])
def test_a_job_of_more_tpus_than_it_may_open_files_leaves_none_deleted(sim, monkeypatch, hard):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.05")
    for number in range(100):
        sim.add_node(f"n{number}")
    run_cli("recreate", "n*", "-y", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (96, hard)))
    assert len(happened(sim, "created")) == len(sim.nodes()) == 100


def test_a_tpu_named_with_its_zone_needs_no_listing(sim):
    sim.add_node("n1")
    sim.add_queued("q")
    assert [tpu.name for tpu in session().find([f"{ZONE}/n1", f"{ZONE}/q"])] == ["n1", "q"]
    assert not calls(sim, "list")
    sim.add_queued("n1", state="FAILED", node_id="other")
    with pytest.raises(TpuTuiError, match="both a node and a queued resource"):
        session().find([f"{ZONE}/n1"])
