"""What an open app records."""

import time
from dataclasses import replace

import pytest

from tests.sim.compute_client import ComputeClient
from tests.sim.conftest import Client
from tests.support.helpers import until
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Ref, Tpu
from tpu_tui.ops.monitoring.noticer import Noticer
from tpu_tui.ops.records import history
from tpu_tui.ops.session import Session
from tpu_tui.remote.status import RunStatus, WorkerRun
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.settings import load_settings

SPOT = {"schedulingConfig": {"spot": True}}


class TwoApps:
    def __init__(self, jobs=()):
        self.session = Session(load_settings())
        settings = self.session.settings
        self.noticers = [Noticer(settings, Snapshot(), lambda tpu: tpu.name in jobs) for _ in range(2)]
        self.look()

    def look(self, times=1):
        for _ in range(times):
            snapshot = self.session.fleet()
            for noticer in self.noticers:
                noticer.listed(snapshot)
        return [(event.name, event.event) for event in history.read(self.session.settings)]


def test_two_apps_tell_a_tpus_life_once(sim):
    sim.add_node("old")
    apps = TwoApps()
    sim.add_node("pod", **SPOT)
    apps.look()
    sim.preempt("pod")
    until(lambda: len(apps.look()) == 2)
    sim.remove_node("pod")
    sim.add_node("pod", **SPOT)
    sim.update_node("old", state="STOPPED")
    apps.look()
    sim.remove_node("old")
    assert apps.look(3) == [
        ("pod", "created"),
        ("pod", "preempted"),
        ("old", "stopped"),
        ("pod", "recovered"),
        ("old", "deleted"),
    ]


def test_a_spot_node_that_vanishes_was_preempted_unless_we_deleted_it(sim):
    for name in ("taken", "deleted", "rebuilt"):
        sim.add_node(name, **SPOT)
    apps = TwoApps(jobs=["rebuilt"])
    for name in ("taken", "deleted", "rebuilt"):
        sim.remove_node(name)
    history.record(apps.session.settings, "deleted", Ref("us-central2-b", "deleted"), "")
    assert apps.look() == [("deleted", "deleted")]
    assert apps.look(2) == [("deleted", "deleted"), ("taken", "preempted")]


def delete_as_colleague(sim, name):
    client = Client(sim)
    client.token = sim.token("colleague@example.com")
    client.finish(client.call("DELETE", f"nodes/{name}"))


def asks(sim):
    return sum(request.verb == "audit" for request in sim.requests)


@pytest.mark.parametrize("fields", [SPOT, {}])
def test_a_persons_delete_is_named_and_is_no_preemption(sim, fields):
    sim.add_node("pod", **fields)
    apps = TwoApps()
    delete_as_colleague(sim, "pod")
    assert apps.look(4) == [("pod", "deleted")]
    assert history.read(apps.session.settings)[0].message == "pod was deleted by colleague@example.com."
    assert asks(sim) == 1


def test_a_delete_and_a_namesake_between_two_looks_are_both_told(sim):
    sim.add_node("pod", **SPOT, createTime="2020-01-01T00:00:00Z")
    apps = TwoApps()
    delete_as_colleague(sim, "pod")
    Client(sim).create("pod")
    assert sorted(apps.look(3)) == [("pod", "created"), ("pod", "deleted")]


def test_the_delete_of_a_requests_node_and_then_of_the_request_is_one_delete(sim):
    sim.add_queued("pod", spot=True)
    apps = TwoApps()
    delete_as_colleague(sim, "pod")
    until(lambda: apps.look())
    client = Client(sim)
    client.finish(client.call("DELETE", "queuedResources/pod"))
    assert apps.look(3) == [("pod", "deleted")]
    assert "by colleague@example.com" in history.read(apps.session.settings)[0].message


@pytest.mark.parametrize("readable", [True, False])
def test_compute_engines_ends_are_told_apart(sim, readable):
    sim.audit.readable = readable
    for name in ("taken", "vm"):
        sim.compute.add_instance(name, model="SPOT")
    sim.compute.add_instance("flex", model="FLEX_START")
    due = {"scheduling": {"terminationTimestamp": "2020-01-01T00:00:00Z"}}
    sim.compute.update_instance("flex", resourceStatus=due)
    sim.compute.add_instance("limited", model="SPOT", scheduling={"maxRunDuration": {"seconds": "600"}})
    for name in ("slice", "halted"):
        sim.compute.add_slice(name, model="SPOT")
    apps, theirs = TwoApps(), ComputeClient(sim, sim.token("colleague@example.com"))
    for path in ("instances/vm", "instanceGroupManagers/slice"):
        theirs.finish(theirs.call("DELETE", f"zones/us-east1-d/{path}"))
    sim.preempt("taken", outcome="gone")
    sim.end_flex_start("flex")
    sim.end_flex_start("limited")
    sim.compute.halt(sim.compute.members("halted")[2]["name"])
    assert sorted(apps.look(3)) == [
        ("flex", "expired"),
        ("halted", "failed"),
        ("limited", "expired"),
        ("slice", "deleted"),
        ("taken", "preempted"),
        ("vm", "deleted"),
    ]
    named = {event.name for event in history.read(apps.session.settings) if "colleague" in event.message}
    assert named == ({"vm", "slice"} if readable else set())


@pytest.mark.parametrize("readable", [True, False])
def test_a_preemption_that_passes_through_deleting_is_no_delete(sim, readable):
    sim.audit.readable = readable
    sim.add_node("pod", **SPOT)
    apps = TwoApps()
    sim.update_node("pod", state="DELETING")
    apps.look()
    sim.update_node("pod", state="READY")
    sim.preempt("pod", outcome="gone")
    assert apps.look(3) == [("pod", "preempted")]


@pytest.mark.parametrize("readable", [True, False])
def test_many_that_vanish_leave_the_project_most_of_its_audit_quota(sim, readable):
    names = [f"pod-{number}" for number in range(30)]
    for name in names:
        sim.add_node(name, **SPOT)
    apps = TwoApps()
    del apps.noticers[1]
    sim.audit.readable = readable
    for name in names:
        sim.preempt(name, outcome="gone")
    assert (len(apps.look(4)), asks(sim)) == ((20, 20) if readable else (30, 1))


def test_an_unwatched_queued_resource_is_preempted_once(sim):
    sim.add_queued("slice", spot=True)
    apps = TwoApps()
    sim.preempt("slice")
    until(lambda: apps.look() and sim.queued("slice")["state"]["state"] == "SUSPENDED")
    assert apps.look(3) == [("slice", "preempted")]


def test_one_listing_without_it_or_a_failed_zone_is_no_delete(sim):
    sim.add_node("pod")
    session = Session(load_settings())
    whole = session.fleet()
    noticer = Noticer(session.settings, whole, lambda tpu: False)
    failed = {("node", "us-central2-b"): None}
    looks = [Snapshot(), whole, Snapshot(failures=failed), Snapshot(failures=failed), whole]
    for step, snapshot in enumerate(looks, 1):
        assert noticer.listed(replace(snapshot, time=whole.time + step, live=True)) == []


@pytest.mark.parametrize("job_saw_it", [False, True])
def test_a_runs_end_is_dated_by_the_worker_and_must_settle(job_saw_it):
    settings, tpu, now = load_settings(project="lab"), Tpu("lab", "us-central2-b", "pod"), time.time()
    status = RunStatus((WorkerRun(0, "running"), WorkerRun(1, "failed", 3)))
    ended = Activity(now, status, "r1", started=now - 9000, ended=now - 1800, last_line="OOM")
    if job_saw_it:
        history.record(settings, "run_failed", tpu.ref, "the job's", when=now - 1700)
    for _app in range(2):
        noticer = Noticer(settings, Snapshot(), lambda tpu: False)
        assert not noticer.has_news(tpu, replace(ended, ended=now - 5))
        noticer.sampled(tpu, ended)
        assert not noticer.has_news(tpu, ended)
    [event] = history.read(settings)
    ours = (now - 1800, "The run on pod failed on worker 1 with code 3 after 2h: OOM")
    assert (event.time, event.message) == ((now - 1700, "the job's") if job_saw_it else ours)


def test_a_run_with_no_sign_of_success_is_not_called_finished():
    now = time.time()
    ended = Activity(now, RunStatus((WorkerRun(0, "ended"),)), "r1", ended=now - 1800)
    noticer = Noticer(load_settings(project="lab"), Snapshot(), lambda tpu: False)
    [event] = noticer.sampled(Tpu("lab", "us-central2-b", "pod"), ended)
    assert (event.event, event.message) == ("run_failed", "The run on pod ended with no sign of success.")
