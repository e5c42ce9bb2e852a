"""Flex-start, named reservations and boot-disk size, which the Cloud TPU API has only in v2alpha1."""

import time
from pathlib import Path

import pytest

from tests.core.test_create_flags import settings, spec_of
from tests.core.test_update import done, recreate
from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, calls, ended, happened, session, start_job
from tpu_tui import codec
from tpu_tui.cloud.tpu_api.commands import gcloud_line
from tpu_tui.cloud.tpu_api.specs import pruned
from tpu_tui.errors import Refused
from tpu_tui.model import Ref
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.create_options import build_specs, create_options_of
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.saved_specs import Saved, capture, live_nodes

EAST = "us-east5-a"
FLEX = {"provisioningModel": "FLEX_START", "runDuration": {"maxRunDuration": "14400s"}}
RUNTIME = "v2-alpha-tpuv6e"


@pytest.fixture
def sim(sim):
    sim.offer(EAST, "v6e")
    return sim


def creation(name, **options):
    wishes = CreateOptions(zone=EAST, accelerator_type="v6e-16", **options)
    return plan_create(Planner(session()), name, wishes)


def rows():
    return {tpu.name: tpu for tpu in session().fleet().tpus}


def alpha_requests(sim):
    return [request for request in sim.requests if "/v2alpha1/" in request.path]


# The flags that gcloud 588's alpha track was given, and what it sent beside the node.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "flags", "recorded"),
    [
        ({"max_run_duration": "4h"}, "--max-run-duration=14400s", FLEX),
        (
            {"max_run_duration": "7d", "valid_until_duration": "6h"},
            "--max-run-duration=604800s --valid-until-duration=21600s",
            {
                "provisioningModel": "FLEX_START",
                "queueingPolicy": {"validUntilDuration": "21600s"},
                "runDuration": {"maxRunDuration": "604800s"},
            },
        ),
        ({}, "", {"provisioningModel": "FLEX_START"}),
    ],
)
def test_a_flex_start_is_asked_for_as_gcloud_alpha_asks(sim, options, flags, recorded):
    plan = creation("q1", flex_start=True, node_id="n1", **options)
    assert plan.commands().split() == [
        *f"gcloud alpha compute tpus queued-resources create q1 --project=demo-project --zone={EAST}".split(),
        *f"--node-id=n1 --accelerator-type=v6e-16 --runtime-version={RUNTIME}".split(),
        *f"--provisioning-model=flex-start {flags}".split(),
    ]
    done(plan)
    parent = f"projects/demo-project/locations/{EAST}"
    node = {
        "acceleratorType": "v6e-16",
        "autocheckpointEnabled": False,
        "metadata": {},
        "networkConfig": {"enableExternalIps": True, "network": "default"},
        "runtimeVersion": RUNTIME,
        "serviceAccount": {},
    }
    (sent,) = calls(sim, "create_queued")
    assert (sent.path, sent.query["queuedResourceId"]) == (f"/v2alpha1/{parent}/queuedResources", "q1")
    assert sent.body == pruned(
        recorded | {"tpu": {"nodeSpec": [{"node": node, "nodeId": "n1", "parent": parent}]}}
    )


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--reservation r", "--reserved --reservation=projects/p/locations/us-central2-b/reservations/r"),
        ("--topology 2x4 --queued --spot", "--provisioning-model=spot"),
        ("--topology 2x4 --queued --reserved", "--reservation-host-project=p"),
    ],
)
def test_other_lines_that_need_gcloud_alpha(flags, ending):
    line = gcloud_line(spec_of(f"--accelerator-type v6e-8 {flags}").change, "p")
    assert (line.argv[1], line.inexpressible) == ("alpha", [])
    assert " ".join(line.argv).endswith(ending)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"flex_start": True, "max_run_duration": "4h", "node_count": 2, "boot_disk_size": "1TB"},
        {"reservation": "r1", "boot_disk_size": "200"},
        {"reservation": "r1", "provisioning_model": "reservation-bound"},
        {"reservation": "r1", "provisioning_model": "reservation-bound", "queued": True},
        {"scheduling": "spot", "queued": True, "boot_disk_size": "200GB"},
    ],
)
def test_they_survive_a_recreate_and_a_restore(sim, options):
    def terms():
        queued = calls(sim, "create_queued")
        body = (queued or calls(sim, "create"))[-1].body
        node = body["tpu"]["nodeSpec"][0]["node"] if queued else body
        keys = ("provisioningModel", "runDuration", "reservationName", "spot")
        return [*map(body.get, keys), node.get("schedulingConfig"), node.get("bootDiskConfig")]

    done(creation("n", **options))
    asked = terms()
    recreate("n")
    assert terms() == asked
    here = session()
    done(Planner(here).delete(here.find(["n"])))
    done(Planner(here).restore(here.saved.all()))
    assert terms() == asked
    assert len([request for request in alpha_requests(sim) if request.method == "POST"]) == 3


@pytest.mark.smoke
def test_spot_that_only_the_provisioning_model_shows_stays_spot(sim):
    sim.add_queued("q", EAST, "v6e-8", provisioningModel="SPOT")
    recreate("q")
    assert "spot" in sim.queued("q")


def test_stored_records_still_open():
    samples = Path(__file__).parent / "samples"
    saved = codec.read(Saved, samples / "saved-spec-2-flex-start.json", 2)
    assert (saved.spec.scheduling, saved.spec.change.alpha) == ("flex-start", True)
    assert "--attach-disk" in Job(samples / "update-job-2").plan.commands()


@pytest.mark.slow
def test_a_lost_reply_does_not_hide_that_it_is_ours(sim):
    sim.fail("lost_reply", "create_queued")
    done(creation("q", flex_start=True, boot_disk_size="200"))
    assert happened(sim, "created") == ["q"]


def test_a_listing_looks_in_alpha_only_once_and_only_if_something_could_hide(sim):
    sim.add_node("plain", EAST, "v6e-8")
    sim.add_queued("cheap", EAST, "v6e-8", spot=True)
    rows()
    assert not alpha_requests(sim)
    sim.add_queued("flex", EAST, "v6e-8", **FLEX)
    sim.add_queued("waiting", EAST, "v6e-8", state="WAITING_FOR_RESOURCES", **FLEX)
    sim.add_queued("dear", EAST, "v6e-8")
    sim.add_node("held", schedulingConfig={"reserved": True, "reservationName": "projects/p/reservations/r1"})
    for _ in range(2):
        found = rows()
        assert {name: (tpu.scheduling, tpu.reservation) for name, tpu in found.items()} == {
            "plain": ("on-demand", ""),
            "cheap": ("spot", ""),
            "flex": ("flex-start", ""),
            "waiting": ("flex-start", ""),
            "dear": ("on-demand", ""),
            "held": ("reserved", "r1"),
        }
        assert found["flex"].ends == pytest.approx(time.time() + 14400, abs=120)
        assert len(alpha_requests(sim)) == 2


@pytest.mark.slow
def test_with_alpha_refused_the_rest_works_and_nothing_is_dropped_silently(sim):
    sim.add_queued("flex", EAST, "v6e-8", **FLEX)

    def refuse(request, phase):
        if phase == "before" and "/v2alpha1/" in request.path:
            sim.fail("permission", request.verb)

    sim.on_request = refuse
    here = session()
    assert not here.fleet().failures
    with pytest.raises(Refused, match="only v2alpha1 shows"):
        Planner(here).recreate(here.find(["flex"]))


@pytest.mark.slow
def test_describe_shows_them(sim):
    sim.add_node("n1", bootDiskConfig={"diskSizeGb": "500"}, schedulingConfig={"reservationName": "r1"})
    lines = [line.split() for line in run_cli("describe", "n1").stdout.splitlines()]
    assert ["Boot", "disk", "500", "GB"] in lines
    assert ["Reservation", "r1"] in lines


@pytest.mark.slow
def test_one_that_has_run_its_time_is_not_preempted(sim):
    sim.add_queued("flex", EAST, "v6e-8", **FLEX)
    sim.end_flex_start("flex")
    until(lambda: sim.queued("flex")["state"]["state"] == "SUSPENDED")
    here = session()
    assert here.read("queued_resource", Ref(EAST, "flex")).tpu.expired
    assert not Planner(here, Options(only_preempted=True)).recreate(here.find(["flex"])).tasks
    recreate("flex")
    assert rows()["flex"].scheduling == "flex-start"


@pytest.mark.slow
def test_a_babysitter_leaves_one_that_has_run_its_time(sim):
    sim.add_queued("flex", EAST, "v6e-8", **FLEX)
    watcher = start_job("babysit", "flex", "--interval=0.1")
    until(lambda: watcher.refresh().tasks[0].facts)
    sim.end_flex_start("flex")
    assert ended(watcher).status == "done"
    assert not happened(sim, "created")


@pytest.mark.slow
def test_a_recovery_keeps_the_boot_disk_size(sim):
    first = sim.add_node("n1", schedulingConfig=SPOT, bootDiskConfig={"diskSizeGb": "500"})["id"]
    watcher = start_job("babysit", "n1", "--interval=0.1")
    until(lambda: watcher.refresh().tasks[0].facts)
    sim.preempt("n1", outcome="gone")
    until(lambda: (sim.node("n1") or {}).get("id") not in (None, first))
    assert sim.node("n1")["bootDiskConfig"] == {"diskSizeGb": "500"}


def test_a_flex_start_request_is_captured_whole(sim):
    sim.add_queued("flex", EAST, "v6e-8", **FLEX)
    cloud = session().cloud
    request = cloud.read("queued_resource", Ref(EAST, "flex"))
    spec = capture(cloud, request, live_nodes(cloud, request))
    assert (spec.scheduling, spec.unsupported) == ("flex-start", ())


@pytest.mark.parametrize(
    "flags",
    [
        "--flex-start --max-run-duration 4h --boot-disk-size 200",
        "--reservation r --provisioning-model reservation-bound",
    ],
)
def test_a_preset_keeps_them_until_another_scheduling_is_chosen(flags):
    spec = spec_of(f"--accelerator-type v6e-8 {flags}")
    options = create_options_of(spec)
    assert build_specs("n", options, settings())[0] == [spec]
    assert spec_of("--preset p --spot", presets={"p": options.given()}).scheduling == "spot"
