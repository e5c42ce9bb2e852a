"""Compute Engine as it really answers: its error lists, policies, half-dead slices and time limits."""

import json
import time
from dataclasses import replace

import pytest

from tests.support.compute import A, B, carry_out, create, members, nothing_left, plan_of, rows
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, happened, once_at, session, start_job
from tpu_tui.cloud import failures
from tpu_tui.errors import CloudError, Failure
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Ref
from tpu_tui.ops.costs import cost
from tpu_tui.ops.monitoring.noticer import Noticer
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.records.saved_specs import capture
from tpu_tui.storage import state_dir

SUMMARY, EXHAUSTED = "VM_MIN_COUNT_NOT_REACHED", "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"
NO_CAPACITY = [EXHAUSTED, "INSUFFICIENT_CAPACITY", "RESOURCE_POOL_EXHAUSTED", SUMMARY]
both_sizes = pytest.mark.parametrize("size", ["v6e-4", "v6e-16"])


@pytest.fixture(autouse=True)
def brisk(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.002")
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "20")


def limited(action):
    scheduling = {"maxRunDuration": {"seconds": "3600"}, "instanceTerminationAction": action}
    return {"model": "SPOT", "scheduling": scheduling}


def granted_after_some_looks(sim):
    """Fires once a create has had time to judge the group's errors."""

    def has_looked(request, phase):
        return sim.compute.groups() and len(calls(sim, "get_group")) > 25

    return once_at(sim, has_looked, lambda: sim.compute.grant("t"))


@pytest.mark.slow
@pytest.mark.parametrize("code", NO_CAPACITY)
def test_a_slice_keeps_its_place_whatever_the_stockout_is_called(sim, code):
    sim.compute.stockout_code = code
    sim.fail("stockout", "create_group")
    with granted_after_some_looks(sim) as granted:
        assert create(accelerator_type="v6e-16").status == "done"
    assert (granted.is_set(), happened(sim, "deleted")) == (True, [])


@pytest.mark.slow
@both_sizes
@pytest.mark.parametrize("code", NO_CAPACITY)
def test_every_name_for_a_stockout_leads_to_the_next_zone(sim, code, size):
    sim.compute.stockout_code = code
    sim.fail("stockout", "create_instance" if size == "v6e-4" else "create_group")
    result = create(accelerator_type=size, zone=f"{A},{B}")
    assert (
        result.status,
        result.place.zone,
        len(calls(sim, "create_instance") + calls(sim, "create_group")),
    ) == ("done", B, 2)


@pytest.mark.slow
def test_a_waiting_slice_is_never_deleted_for_a_code_that_we_do_not_know(sim):
    sim.compute.stockout_code = "SOMETHING_NEW"
    sim.fail("stockout", "create_group")
    with granted_after_some_looks(sim):
        assert create(accelerator_type="v6e-16", zone=f"{A},{B}").place.zone == A
    assert happened(sim, "deleted") == []


def test_a_waiting_slice_shows_the_cause_and_not_the_summary(sim):
    sim.compute.add_slice("t", state="ACTIVATING")
    assert "at any time. The zone" in rows()["t"].detail


@pytest.mark.parametrize(
    ("codes", "kind"),
    [
        ([SUMMARY, "QUOTA_EXCEEDED"], Failure.QUOTA),
        (["SOMETHING_NEW", "INSUFFICIENT_CAPACITY"], Failure.STOCKOUT),
        ([EXHAUSTED, "PERMISSIONS_ERROR"], Failure.PERMISSION),
        (["RATE_LIMIT_EXCEEDED", EXHAUSTED], Failure.STOCKOUT),
        ([SUMMARY, "SOMETHING_NEW"], Failure.BAD_SPEC),
    ],
)
def test_every_entry_of_an_error_list_is_judged_in_any_order(codes, kind):
    for order in (codes, codes[::-1]):
        found = failures.from_codes([{"code": code} for code in order], 0, "p", creating=True)
        assert (found.kind, codes[1] in found.message) == (kind, True)
        body = {"error": {"message": "No.", "errors": [{"reason": code} for code in order]}}
        assert failures.from_reply(400, body, "p").kind is kind


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Supplied fingerprint does not match current metadata fingerprint.", Failure.BUSY),
        ("Labels fingerprint either invalid or resource labels have changed", Failure.BUSY),
        ("Unsupported TPU configuration", Failure.BAD_SPEC),
        ("Constraint constraints/compute.trustedImageProjects violated", Failure.BAD_SPEC),
        ("Location ZONE:z violates constraint constraints/gcp.resourceLocations", Failure.ZONE_UNAVAILABLE),
    ],
)
def test_412_means_busy_only_for_a_fingerprint(message, kind):
    for more in ({}, {"errors": [{"reason": "conditionNotMet"}]}):
        assert failures.from_reply(412, {"error": {"message": message, **more}}, "p").kind is kind


@pytest.mark.slow
@both_sizes
@pytest.mark.parametrize(
    ("constraint", "option"),
    [("vmExternalIpAccess", "internal_ips"), ("requireShieldedVm", "shielded_secure_boot")],
)
def test_an_organizations_policy_is_refused_at_once_with_the_flag_that_meets_it(
    sim, size, constraint, option
):
    sim.compute.constraints.add(f"compute.{constraint}")
    result = create(accelerator_type=size)
    assert (result.status, result.hint.split("\n")[0]) == ("failed", f"Add --{option.replace('_', '-')}.")
    assert len(calls(sim, "create_instance") + calls(sim, "create_group")) == 1
    assert nothing_left(sim)
    assert create(accelerator_type=size, **{option: True}).status == "done"


@pytest.mark.slow
def test_a_group_whose_status_has_no_topology_yet_is_a_slice_by_its_policy(sim):
    sim.compute.hide_waiting_topology = sim.compute.waiting_members_exist = True
    sim.compute.add_slice("theirs", B, state="ACTIVATING")
    [row] = rows().values()
    assert (row.kind, row.state, row.accelerator_type) == ("slice", "WAITING_FOR_RESOURCES", "v6e-16")
    assert (carry_out(plan_of("delete", "theirs")).status, sim.compute.groups()) == ("done", [])
    sim.fail("stockout", "create_group")
    with granted_after_some_looks(sim):
        assert create(accelerator_type="v6e-16").status == "done"


def test_a_slice_with_one_halted_vm_has_failed_and_is_priced_by_the_rest(sim):
    sim.compute.add_slice("t", A, "v6e-64")
    sim.compute.halt(halted := members(sim)[5]["name"])
    row = rows()["t"]
    assert (row.state, row.preempted, halted in row.detail) == ("FAILED", False, True)
    assert cost(session().settings, row).per_hour == 15 * 4 * 2.70


@pytest.mark.slow
def test_the_chips_that_a_vm_shows_are_not_asked_for_again(sim):
    assert sim.compute.add_instance("t", A, model="SPOT")["guestAccelerators"]
    plan = plan_of("recreate", fallback_zones=(B,))
    sim.fail("stockout", "create_instance", zone=A)
    assert ("#" in plan.commands(), carry_out(plan).place.zone) == (False, B)


@pytest.mark.slow
def test_a_spec_that_was_stored_with_its_chips_restores(sim):
    shown = sim.compute.add_instance("t", A)["guestAccelerators"]
    carry_out(plan_of("delete"))
    [path] = state_dir().glob("specs/*/*.json")
    path.write_text(
        path.read_text().replace('"machineType"', f'"guestAccelerators": {json.dumps(shown)}, "machineType"')
    )
    mine = session()
    assert carry_out(Planner(mine, Options()).restore(mine.saved.all())).status == "done"


@pytest.mark.parametrize("kind", ["instance", "slice"])
def test_a_vm_that_vanishes_while_it_is_read_has_not_lost_its_image(sim, kind):
    (sim.compute.add_slice if kind == "slice" else sim.compute.add_instance)("t", A, model="SPOT")
    source = session().source(kind)
    found = source.read(kind, Ref(A, "t"))
    sim.preempt("t", outcome="gone")
    with pytest.raises(CloudError) as refusal:
        capture(source, found, [found], sure=True)
    assert not refusal.value.transient  # no wait would bring its disk back


def test_a_reading_that_lacks_the_image_is_never_taken_for_a_whole_spec(sim):
    sim.compute.add_instance("t", A, model="SPOT")
    sim.compute.images.clear()
    source = session().source("instance")
    found = source.read("instance", Ref(A, "t"))
    assert "no longer names it" in capture(source, found, [found]).unsupported[0]
    with pytest.raises(CloudError, match="image"):
        capture(source, found, [found], sure=True)


@pytest.mark.parametrize("kind", ["instance", "slice"])
def test_a_spot_tpu_that_was_stopped_at_its_time_limit_is_over(sim, kind):
    for name in ("over", "taken", "halted"):
        (sim.compute.add_slice if kind == "slice" else sim.compute.add_instance)(name, A, **limited("STOP"))
    sim.end_flex_start("over")
    sim.preempt("taken")
    sim.compute.halt("halted")
    assert {name: (row.state, row.expired, row.preempted) for name, row in rows().items()} == {
        "over": ("STOPPED", True, False),
        "taken": ("PREEMPTED", False, True),
        "halted": ("STOPPED", False, False),
    }
    assert [task.ref.name for task in plan_of("recreate", "*", only_preempted=True).tasks] == ["taken"]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["STOP", "DELETE"])
def test_a_babysitter_brings_a_spot_vm_back_until_it_reaches_its_time_limit(sim, action):
    sim.compute.add_instance("t", A, **limited(action))
    job = start_job("babysit", "t", "--interval=0.05")
    until(lambda: job.refresh().tasks[0].facts)
    sim.preempt("t")
    until(lambda: job.refresh().tasks[0].recoveries == 1)
    assert sim.compute.instance("t")["scheduling"]["maxRunDuration"]["seconds"] == "3600"
    looks = len(calls(sim, "get_instance"))
    until(lambda: len(calls(sim, "get_instance")) > looks + 3)
    sim.end_flex_start("t")
    until(lambda: job.refresh().status != "running")
    assert (job.status, len(calls(sim, "create_instance"))) == ("done", 1)


@pytest.mark.parametrize("model", ["SPOT", "FLEX_START"])
def test_a_last_reading_expires_by_googles_clock_and_not_by_ours(sim, monkeypatch, model):
    sim.compute.add_instance("t", A, **limited("DELETE") | {"model": model})
    row = rows()["t"]
    monkeypatch.setattr(time, "time", lambda: row.ends + 60)
    assert (row.expired, replace(row, ends=row.ends - 3610).expired) == (False, True)


def test_a_flex_start_slice_is_over_as_soon_as_its_first_vm_is(sim):
    for name in ("over", "broken"):
        sim.compute.add_slice(name, A, model="FLEX_START")
    sim.end_flex_start(members(sim, "over")[0]["name"])
    sim.compute.halt(members(sim, "broken")[0]["name"])
    assert {name: (row.state, row.expired) for name, row in rows().items()} == {
        "over": ("SUSPENDED", True),
        "broken": ("FAILED", False),
    }


@pytest.mark.slow
def test_a_zone_that_lacks_the_type_adds_no_cost_to_the_plan(sim):
    sim.offer("africa-south1-a", "v4")
    notes = create(run=False, accelerator_type="v6e-4", zone=f"africa-south1-a,{A}").tasks[0].notes
    assert [note[:18] for note in notes if note.startswith("Cost")] == ["Cost: about $10.80"]


@pytest.mark.slow
def test_a_line_for_gcloud_compute_instances_create_makes_that_vm(sim):
    image = (
        "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e --image-project=ubuntu-os-accelerator-images"
    )
    terms = "--provisioning-model=SPOT --instance-termination-action=STOP --max-run-duration=4h"
    line = f"t --zone={A} --machine-type=ct6e-standard-4t {image} --maintenance-policy=TERMINATE {terms}"
    run_cli("create", *line.split(), "--no-address", "--yes")
    vm = sim.compute.instance("t")
    assert vm["machineType"].endswith("/ct6e-standard-4t")
    assert (vm["scheduling"]["preemptible"], vm["scheduling"]["maxRunDuration"]["seconds"]) == (True, "14400")
    assert "accessConfigs" not in vm["networkInterfaces"][0]
    run_cli("preset", "save", "p", "t")
    assert session().settings.presets["p"]["max_run_duration"] == "14400s"


@pytest.mark.slow
def test_zones_with_different_prices_or_none_give_one_cost(sim):
    sim.offer("africa-south1-a", "v6e")
    notes = create(run=False, accelerator_type="v6e-4", zone=f"africa-south1-a,{A},{B}").tasks[0].notes
    [note] = [note for note in notes if note.startswith("Cost")]
    assert note.startswith("Cost: about $11.88 an hour")
    assert note.endswith(f"In africa-south1-a: not known. In {A}: about $10.80 an hour.")


@pytest.mark.slow
def test_a_second_zone_flag_adds_a_zone(sim):
    sim.fail("stockout", "create_instance", zone=B)
    run_cli("create", "t", "--machine-type=ct6e-standard-4t", f"--zone={B}", f"--zone={A}", "--yes")
    assert [call.zone for call in calls(sim, "create_instance")] == [B, A]


def test_an_open_app_tells_of_a_halted_vm_and_of_a_time_limit(sim):
    sim.compute.add_slice("broken", A)
    sim.compute.add_instance("over", A, **limited("STOP"))
    noticer = Noticer(session().settings, Snapshot(), lambda tpu: False)
    noticer.listed(session().fleet())
    sim.compute.halt(members(sim, "broken")[0]["name"])
    sim.end_flex_start("over")
    told = {event.name: event.event for event in noticer.listed(session().fleet())}
    assert told == {"broken": "failed", "over": "expired"}
