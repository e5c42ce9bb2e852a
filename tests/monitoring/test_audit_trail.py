"""Who did it: the history merged with the simulator's audit log."""

import json
import random
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from tests.sim.compute_client import ZONE as GCE_ZONE
from tests.sim.compute_client import ComputeClient
from tests.sim.conftest import Client
from tests.support.helpers import run_cli, until
from tests.support.pilot import running_app
from tests.support.scenes import session
from tpu_tui.model import Ref
from tpu_tui.ops.monitoring.audit_trail import AuditQuery, shortfall
from tpu_tui.ops.records import history
from tpu_tui.ops.session import Session

ZONE = "us-central2-b"
POD = Ref(ZONE, "pod")
ME, ANA = "owner@example.com", "ana@example.com"
NODE = f"locations/{ZONE}/nodes/pod"
VMS = f"{GCE_ZONE}/instances"


@pytest.fixture
def ana(sim):
    client = Client(sim)
    client.token = sim.token(ANA)
    return client


def trail(*patterns, since=None, zones=()):
    here = Session(replace(session().settings, zones=zones))
    snapshot = here.fleet()
    query = AuditQuery(here, patterns, (*snapshot.nodes, *snapshot.queued), since)
    found = query.ask()
    assert shortfall(found) is None
    return query.trail(history.read(here.settings), found)


def told(*patterns, fields=("name", "event", "by"), **options):
    return [tuple(getattr(line, field) for field in fields) for line in trail(*patterns, **options).lines]


def messages(*patterns):
    return [line.message for line in trail(*patterns).lines]


def entry(method, ago, by=ANA, path=NODE, payload=None, **fields):
    about = {
        "serviceName": f"{'tpu' if 'locations/' in path else 'compute'}.googleapis.com",
        "methodName": method,
        "resourceName": f"projects/1/{path}",
        "authenticationInfo": {"principalEmail": by},
    }
    return {
        "logName": "projects/demo-project/logs/cloudaudit.googleapis.com%2Factivity",
        "timestamp": datetime.fromtimestamp(time.time() - ago, UTC).isoformat(),
        "protoPayload": about | (payload or {}),
    } | fields


def log(sim, *entries):
    for each in entries:
        sim.audit.add(each)


def record(event, ago, message="ours", ref=POD):
    history.record(session().settings, event, ref, message, when=time.time() - ago)


def searches(sim):
    return sum(request.verb == "audit" for request in sim.requests)


def test_a_nodes_life_is_told_once_with_who_did_each_thing(sim, ana):
    ana.finish(ana.create("pod"))
    ana.finish(ana.create("pod-2"))
    ana.finish(ana.call("POST", "nodes/pod:stop", {}))
    ana.finish(ana.call("POST", "nodes/pod:start", {}))
    for team in "ab":
        ana.finish(ana.call("PATCH", "nodes/pod", {"labels": {"team": team}}, updateMask="labels"))
    sim.reboot("pod")
    until(lambda: sim.node("pod")["state"] == "READY")
    mine = Client(sim)
    mine.finish(mine.call("DELETE", "nodes/pod"))
    assert told("pod", fields=("event", "by")) == [
        *[(event, ANA) for event in ("created", "stopped", "started", "updated", "updated")],
        ("terminated", "Google"),
        ("restarted", "Google"),
        ("deleted", ME),
    ]
    assert searches(sim) == 1
    assert "Google ended pod (reason: UNKNOWN)." in messages("pod")


@pytest.mark.parametrize(
    ("patterns", "zones", "expected"),
    [
        ((), (), ["pod", "pod-2", "my-pod", "pod"]),
        (("pod",), (), ["pod", "pod"]),
        (("usc2b/pod",), (), ["pod"]),
        (("pod",), ("europe-west4-a",), ["pod"]),
        (("2",), (), ["pod-2"]),
        (("*-pod", "pod-[12]"), (), ["pod-2", "my-pod"]),
        (("[lm]y-?od",), (), ["my-pod"]),
        (("*",), (ZONE,), ["pod", "pod-2", "my-pod"]),
        (('a" OR "\\',), (), []),
        ([f"some-other-long-name-{number}" for number in range(300)] + ["pod-2"], (), ["pod-2"]),
    ],
)
def test_only_what_was_named_is_shown(sim, patterns, zones, expected):
    paths = [NODE, f"{NODE}-2", NODE.replace("pod", "my-pod"), NODE.replace(ZONE, "europe-west4-a")]
    log(sim, *(entry("Tpu.CreateNode", 100 - number, path=path) for number, path in enumerate(paths)))
    assert [line.name for line in trail(*patterns, zones=zones).lines] == expected


def test_a_node_brings_its_request_but_not_the_other_slices(sim, ana):
    ana.queue("request", {"multisliceParams": {"nodeCount": 2, "nodeIdPrefix": "pod"}}, spot={})
    until(lambda: sim.queued("request")["state"]["state"] == "ACTIVE")
    sim.preempt("request")
    until(lambda: sim.queued("request")["state"]["state"] == "SUSPENDED")
    created, first = ("request", "created", ANA), ("pod-0", "terminated", "Google")
    assert told("pod-0") == [created, first]
    assert told("request") == [created, first, ("pod-1", "terminated", "Google")]
    record("created", 0, ref=Ref(ZONE, "pod-0"))
    assert told("pod-0", fields=("source", "by")) == [("both", ANA), ("audit", "Google")]


def test_a_slice_is_preempted_once_also_when_it_has_gone(sim):
    gce = ComputeClient(sim, sim.token(ANA))
    gce.finish(gce.create_slice("pod"))
    until(lambda: [vm["status"] for vm in sim.compute.members("pod")] == ["RUNNING"] * 4)
    gce.finish(gce.create("pod-test"))
    gce.finish(gce.call("POST", f"{VMS}/pod-test/reset"))
    sim.preempt("pod")
    story = ["Created the slice pod.", "Google preempted 4 VMs of pod."]
    assert messages("pod") == story
    gce.finish(gce.call("DELETE", f"{GCE_ZONE}/instanceGroupManagers/pod"))
    assert messages("pod") == [*story, "Deleted the slice pod."]
    assert told("pod-test") == [("pod-test", "created", ANA), ("pod-test", "reset", ANA)]


def test_a_regional_group_takes_the_zone_of_its_vms(sim):
    log(sim, entry("v1.compute.x.insert", 900, path="regions/us-east1/instanceGroupManagers/pod"))
    assert told("us-east1-d/pod", fields=("zone",)) == [("us-east1",)]
    for ago, vm in [(800, "ab12"), (799, "cd34"), (100, "ab12")]:
        log(sim, entry("compute.instances.preempted", ago, "system@google.com", f"{VMS}/pod-{vm}"))
    events = ["created", "preempted", "preempted"]
    assert told("pod", fields=("zone", "event")) == [("us-east1-d", event) for event in events]


def test_other_vms_are_left_out_unless_they_are_named(sim):
    for ago, name, machine in [(90, "web", "e2-small"), (80, "gone", "ct6e-standard-4t")]:
        request = {"request": {"machineType": f"{GCE_ZONE}/machineTypes/{machine}"}}
        log(sim, entry("v1.compute.instances.insert", ago, path=f"{VMS}/{name}", payload=request))
    log(sim, entry("v1.compute.disks.delete", 70, path=f"{GCE_ZONE}/disks/gone"))
    assert told() == [("gone", "created", ANA)]
    assert trail("*").strangers == ["web"]
    assert told("web") == [("web", "created", ANA)]


def test_failed_calls_are_counted_and_one_under_way_is_not_called_done(sim, ana):
    sim.fail("stockout", "create", times=3, in_operation=True)
    for _ in range(3):
        assert "error" in ana.finish(ana.create("pod"))
    with sim.hold("create"):
        ana.create("pod")
        failures, pending = trail("pod").lines
    assert (failures.event, failures.by) == ("failed", ANA)
    assert failures.message.startswith("Could not create pod (3 calls). There is no more capacity")
    assert pending.message == "Asked to create pod. No outcome is logged yet."


@pytest.mark.parametrize(
    ("calls", "ours", "expected"),
    [
        # A job tells when its step is over, and an app when it is next opened.
        ([("CreateNode", 500)], [("created", 200)], [("created", "both")]),
        ([("terminate", 30000)], [("preempted", 5)], [("preempted", "both")]),
        ([("CreateNode", 500)], [("created", 503)], [("created", "both")]),
        # A namesake's entry, while ours has not arrived.
        (
            [("DeleteNode", 9000)],
            [("created", 5000), ("deleted", 5)],
            [("deleted", "audit"), ("created", "local"), ("deleted", "local")],
        ),
        (
            [("CreateNode", 9000), ("terminate", 8000)],
            [("created", 5)],
            [("created", "audit"), ("terminated", "audit"), ("created", "local")],
        ),
        (
            [("StopNode", 900), ("StartNode", 600), ("StopNode", 300)],
            [("stopped", 280)],
            [("stopped", "audit"), ("started", "audit"), ("stopped", "both")],
        ),
        ([("UpdateNode", 300)], [("updated", 5)], [("updated", "audit"), ("updated", "local")]),
        ([("DeleteNode", 500)], [("preempted", 400)], [("deleted", "audit"), ("preempted", "local")]),
        # Two entries with no operation to join them, and Google's two words for one end.
        ([("DeleteNode", 500), ("DeleteNode", 450)], [], [("deleted", "audit")]),
        ([("terminate", 500), ("preempted", 499), ("preempted", 498)], [], [("terminated", "audit")]),
    ],
)
def test_an_entry_is_merged_only_into_the_event_that_repeats_it(sim, calls, ours, expected):
    log(sim, *(entry(f"Tpu.{method}", ago) for method, ago in calls))
    for event, ago in ours:
        record(event, ago)
    assert told("pod", fields=("event", "source")) == expected


def test_a_jobs_failure_is_merged_only_if_it_quotes_the_call(sim):
    log(sim, entry("Tpu.DeleteNode", 60, payload={"status": {"code": 9, "message": "It is locked"}}))
    record("failed", 50, "The deploy failed.")
    record("failed", 40, "Delete failed. Not possible: It is locked")
    assert told(fields=("source", "message")) == [
        ("both", "Delete failed. Not possible: It is locked"),
        ("local", "The deploy failed."),
    ]


def test_it_reads_back_a_month_or_to_the_creation_of_a_named_tpu(sim):
    days = 86400
    born = entry("Tpu.CreateNode", 90 * days)
    log(sim, born, entry("Tpu.StopNode", 2 * days))
    sim.add_node("pod", createTime=born["timestamp"])
    record("deployed", 3 * days)
    assert told(fields=("event",)) == [("deployed",), ("stopped",)]
    assert told("pod", fields=("event",)) == [("created",), ("deployed",), ("stopped",)]
    assert told("pod", since=time.time() - 2.5 * days, fields=("event",)) == [("stopped",)]


def test_any_field_may_be_absent_or_odd(sim):
    rng = random.Random(4)
    odd = [None, 7, True, [], {"a": 1}, "", "{0} [/x] \x1b[2J\n\u202e", "x" * 5000, "9999-12-31T23:59:59Z"]
    methods = ["CreateNode", "DeleteNode", "terminate", "preempted", "guestTerminate", "resize", "stop"]
    paths = [
        NODE,
        f"{NODE}\x1b[2J{{}}",
        f"{VMS}/pod",
        f"{VMS}/pod-ab12",
        "regions/r/instanceGroupManagers/pod",
    ]

    def spoiled(value):
        if rng.random() < 0.08:
            return rng.choice(odd)
        return {key: spoiled(each) for key, each in value.items()} if isinstance(value, dict) else value

    for number in range(400):
        words = rng.choice(odd)
        payload = {"status": {"code": number % 2, "message": words}, "metadata": {"terminateReason": words}}
        operation = {"id": str(number // 2), "first": True}
        whole = entry(
            rng.choice(methods), number * 70, words, rng.choice(paths), payload, operation=operation
        )
        log(sim, {key: each if key == "timestamp" else spoiled(each) for key, each in whole.items()})
    log(sim, entry("Tpu.DeleteNode", 0, timestamp=odd[-1]))
    lines = trail().lines
    assert len(lines) > 50 and lines[-1].time <= time.time()
    for line in lines:
        text = "".join(line[1:])
        assert text.isprintable() and len(text) < 1500


def command(*args, code=0):
    result = run_cli("history", *args, "--format=json", code=code)
    return json.loads(result.stdout), result.stderr


@pytest.mark.slow
def test_the_command_merges_our_own_jobs_and_asks_only_when_told_to(sim, ana):
    run_cli("create", "pod", f"--zone={ZONE}", "--accelerator-type=v4-8", "--yes")
    run_cli("stop", "pod", "--yes")
    ana.finish(ana.call("DELETE", "nodes/pod"))
    sim.requests.clear()
    plain, _ = command()
    assert not sim.requests
    merged, _ = command("pod", "--audit", "--since=1h")
    assert searches(sim) == 1
    assert list(merged[0]) == [*plain[0], "by", "source"]
    assert [each["message"] for each in merged] == [*(each["message"] for each in plain), "Deleted pod."]
    assert [(each["by"], each["source"]) for each in merged] == [(ME, "both"), (ME, "both"), (ANA, "audit")]
    assert f"deleted  {ANA}    audit   Deleted pod." in run_cli("history", "--audit").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        (f"--zone={ZONE}", "--accelerator-type=v4-8", "--queued", "--node-id=node"),
        ("--zone=us-east1-d", "--accelerator-type=v6e-4", "--api=compute"),
        ("--zone=us-east1-d", "--accelerator-type=v6e-16", "--api=compute"),
    ],
)
def test_nothing_that_our_jobs_did_is_doubled(sim, flags):
    name = "node" if "--queued" in flags else "pod"
    run_cli("create", "pod", *flags, "--yes")
    run_cli("recreate", name, "--yes")
    run_cli("delete", name, "--yes")
    lines, _ = command("--audit")
    expected = [(event, ME, "both") for event in ("created", "deleted") * 2]
    assert [(each["event"], each["by"], each["source"]) for each in lines] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "words", "calls"),
    [
        ({"readable": False}, "--role=roles/logging.viewer", 1),
        ({"enabled": False}, "gcloud services enable logging.googleapis.com", 1),
        ({"calls_a_minute": 0}, "60 times a minute", 1),
        ({"empty_pages": 100}, "cut after 5 calls", 5),
        ({}, "did not answer", 1),
    ],
)
def test_without_the_log_the_local_history_is_shown_and_the_cause_named(sim, trouble, words, calls):
    record("created", 60)
    vars(sim.audit).update(trouble)
    if not trouble:
        sim.fail("outage", "audit", times=None)
    lines, said = command("--audit", code=1)
    assert searches(sim) == calls
    assert [(each["by"], each["source"]) for each in lines] == [(None, "local")]
    assert "Only this machine's history is shown." in said and words in said


def test_a_refusal_half_way_keeps_the_newest_entries(sim):
    log(sim, *(entry("Tpu.DeleteNode", number, path=f"{NODE}-{number}") for number in range(1001)))
    sim.audit.empty_pages, sim.audit.calls_a_minute = 2, 3
    found = AuditQuery(session(), (), ()).ask()
    assert {call.ref.name for call in found.calls} == {f"pod-{number}" for number in range(1000)}
    assert "may be missing. Too many requests" in shortfall(found).message


@pytest.mark.slow
async def test_the_key_asks_once_however_often_it_is_pressed(sim, ana):
    ana.finish(ana.create("pod"))
    log(sim, entry("Tpu.StopNode", 0, "[/x] \x1b[2J"))
    record("deleted", 60, ref=Ref(ZONE, "gone"))
    log(sim, entry("Tpu.DeleteNode", 70, "bo@example.com", NODE.replace("pod", "gone")))
    async with running_app((80, 24)) as user:
        await user.go_to("pod")
        assert not searches(sim)
        for _ in range(3):
            await user.press("A", "A", "A")
            await user.sees(ANA, "Created pod.", "[/x]")
            await user.press("escape")
            await user.at_main()
        assert searches(sim) == 1
        await user.press("h")
        await user.sees("ours")
        await user.press("G", "A")
        await user.sees("Who did it · us-central2-b/gone", "bo@example.com")


@pytest.mark.slow
async def test_the_key_names_the_missing_role_and_keeps_to_its_share_of_the_quota(sim):
    for number in range(5):
        sim.add_node(f"pod-{number}")
        record("deployed", 60, ref=Ref(ZONE, f"pod-{number}"))
    answers = ["roles/logging.viewer", "cut after", "cut after", "had its share", "had its share"]
    sim.audit.readable, sim.audit.empty_pages = False, 100
    async with running_app() as user:
        await user.until(lambda: user.main.state.past.events)  # the sheet takes them only as it loads
        for number, words in enumerate(answers):
            await user.go_to(f"pod-{number}")
            await user.press("A")
            await user.sees(words, "MESSAGE", "ours")
            await user.press("escape")
            sim.audit.readable = True
    assert searches(sim) == 11
