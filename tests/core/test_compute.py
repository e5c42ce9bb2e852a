"""TPUs in Compute Engine: listing them, and their whole life."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.compute import (
    A,
    B,
    carry_out,
    create,
    everything,
    members,
    nothing_left,
    plan_of,
    rows,
    settings_of,
)
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, ended, happened, listed, once_at, session
from tpu_tui.cloud.changes import Edit
from tpu_tui.errors import BadInput, Refused, TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.ops.doctor import examine
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.create_options import build_specs, create_options_of
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.planning.update import plan_update
from tpu_tui.ops.records.journal import Job
from tpu_tui.storage import state_dir

KINDS = {"instance": "v6e-4", "slice": "v6e-16"}
both_kinds = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def brisk(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.002")
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "20")


def seed(sim, kind, name="t", **fields):
    return (sim.compute.add_slice if kind == "slice" else sim.compute.add_instance)(name, A, **fields)


def compute_calls(sim):
    return [request.verb for request in sim.requests if request.path.startswith("/compute/")]


@pytest.mark.slow
def test_both_apis_are_one_list_in_two_more_requests(sim):
    sim.add_node("node")
    sim.compute.add_vm("web")
    sim.compute.add_instance("host", type="v6e-8", model="SPOT")
    sim.compute.add_slice("zonal", type="v6e-8")
    sim.compute.add_slice("regional", "us-central1-c", type="tpu7x-64", regional=True, model="FLEX_START")
    sim.compute.add_hosts("pool", A, "v6e-1", 2)
    sim.compute.add_gke("gke", A, "v6e-16", cluster="prod")
    found = listed()
    keys = ("api", "kind", "accelerator_type", "workers", "chips", "scheduling", "state", "managed_by")
    facts = {name: tuple(row[key] for key in keys) for name, row in found.items()}
    pool = [facts.pop(name) for name in found if name.startswith("pool-")]
    gke = [facts.pop(name) for name in found if "gke" in name]
    assert pool == [("compute", "instance", "v6e-1", 1, 1, "on-demand", "READY", None)] * 2
    assert gke == [("compute", "slice", "v6e-16", 4, 16, "on-demand", "READY", "gke")]
    assert facts.pop("node")[:2] == ("tpu", "node")
    assert facts == {
        "host": ("compute", "instance", "v6e-8", 1, 8, "spot", "READY", None),
        "zonal": ("compute", "slice", "v6e-8", 2, 8, "on-demand", "READY", None),
        "regional": ("compute", "slice", "tpu7x-64", 8, 32, "flex-start", "READY", None),
    }
    assert sorted(compute_calls(sim)) == ["list_groups", "list_instances"]


def test_a_listed_row_is_the_row_that_a_read_gives_and_a_slices_vm_is_none(sim):
    sim.compute.page_size = 2
    seed(sim, "instance", "host", labels={"a": "b"})
    seed(sim, "slice", "s", regional=True, model="FLEX_START")
    seed(sim, "slice", "waits", state="ACTIVATING", regional=True)
    sim.compute.add_hosts("pool", A, "v6e-1", 1)
    sim.compute.add_vm("web", A)
    mine = session()
    assert len(mine.fleet().tpus) == 4
    for row in mine.fleet().tpus:
        assert mine.read(row.kind, row.ref).tpu == row
    for name in ("web", sim.compute.members("s")[0]["name"]):
        assert mine.read("instance", Ref(A, name)) is None
    assert rows()["waits"].state == "WAITING_FOR_RESOURCES"
    assert (rows()["waits"].accelerator_type, rows()["s"].ends is not None) == ("v6e-16", True)


@pytest.mark.parametrize("hidden", [False, True])
def test_workers_are_in_the_order_that_the_vms_themselves_use(sim, hidden):
    sim.compute.hide_worker_numbers = hidden
    seed(sim, "slice", type="v6e-32")
    assert [worker.name for worker in rows()["t"].workers] == [vm["name"] for vm in sim.compute.members("t")]


@pytest.mark.slow
@pytest.mark.parametrize("refusal", ["api_disabled", "permission"])
def test_without_compute_engine_everything_else_works_and_doctor_says_so(sim, refusal):
    sim.add_node("n1")
    sim.fail(refusal, "compute", times=None)
    mine = session()
    assert (list(rows()), mine.fleet().problem()) == (["n1"], None)
    findings = {finding.check: finding for finding in examine(session)}
    assert (findings["API access"].status, findings["Compute Engine"].status) == ("ok", "skipped")
    assert "compute." in findings["Compute Engine"].fix
    assert carry_out(Planner(mine).delete(mine.find(["n1"], certain=True))).status == "done"
    assert create("n2", accelerator_type="v6e-4", api="tpu").status == "done"


@pytest.mark.parametrize("trouble", ["outage", "rate_limit"])
def test_trouble_in_compute_engine_makes_only_its_own_rows_stale(sim, monkeypatch, trouble):
    monkeypatch.setattr("tpu_tui.fleet.poller.PATIENCE_SECONDS", 60)  # a late refusal reads as an outage
    sim.add_node("n1")
    seed(sim, "slice")
    mine = session()
    poller = mine.poller(known=mine.fleet())
    sim.fail(trouble, "compute", times=None)
    snapshot = poller.poll()
    assert {tpu.name: snapshot.is_stale(tpu) for tpu in snapshot.tpus} == {"n1": False, "t": True}
    assert (snapshot.problem().kind, poller.delay) == (trouble, mine.settings.refresh_interval)
    assert [tpu.name for tpu in mine.find(["n1"], certain=True)] == ["n1"]
    with pytest.raises(Refused, match="Cannot be sure"):  # it was last seen with a match
        mine.find(["*"], certain=True)


@pytest.mark.slow
def test_compute_engine_that_hangs_holds_up_no_work_on_a_node(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_REQUEST_TIMEOUT", "600")
    for module in ("fleet.poller", "ops.session"):
        monkeypatch.setattr(f"tpu_tui.{module}.PATIENCE_SECONDS", 0.01)
    sim.fail("hang", "compute", times=None)
    assert create(accelerator_type="v6e-4", api="tpu").status == "done"
    assert plan_of("delete", "t").tasks == plan_of("delete", f"{A}/t").tasks


def test_a_zone_that_does_not_answer_keeps_its_slice(sim):
    seed(sim, "slice", regional=True)
    poller = session().poller()
    before = poller.poll().tpus
    sim.unreachable.add(A)
    snapshot = poller.poll()
    assert (snapshot.tpus, snapshot.is_stale(before[0])) == (before, True)


@pytest.mark.slow
def test_a_project_may_use_compute_engine_alone(sim):
    seed(sim, "slice")
    sim.fail("api_disabled", times=None)
    assert (list(rows()), session().fleet().problem()) == (["t"], None)
    assert carry_out(plan_of("delete")).status == "done"


@pytest.mark.slow
def test_beside_a_local_tpu_endpoint_googles_compute_engine_is_never_called(sim, monkeypatch):
    sim.add_node("n1")
    monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE")
    assert (session().fleet().problem(), len(session().find([f"{rows()['n1'].ref}"]))) == (None, 1)
    with pytest.raises(TpuTuiError, match="Compute Engine is off"):
        create(accelerator_type="tpu7x-8")


@pytest.mark.parametrize("size", ["v6e-4", "v6e-16"])
@pytest.mark.parametrize("action", ["delete", "recreate", "babysit", "stop"])
def test_every_change_to_a_gke_tpu_is_refused(sim, size, action):
    sim.compute.add_gke("g", A, size, cluster="prod")
    with pytest.raises(Refused, match="belongs to the GKE cluster prod"):
        plan_of(action, "*", force=True)


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({}, "on-demand"),
        ({"scheduling": "spot"}, "spot"),
        ({"scheduling": "flex-start", "max_run_duration": "4h"}, "flex-start"),
        ({"reservation": "r1"}, "reserved"),
    ],
)
def test_a_whole_life_keeps_every_setting_and_leaves_nothing(sim, kind, options, model):
    options = options | {
        "labels": {"team": "ml"},
        "metadata": {"k": "a,b"},
        "tags": ("x",),
        "description": "d",
    }
    assert create(accelerator_type=KINDS[kind], boot_disk_size="200GB", **options).status == "done"
    row, before = rows()["t"], settings_of(sim)
    assert (row.kind, row.state, row.scheduling, row.accelerator_type) == (kind, "READY", model, KINDS[kind])
    assert {(disk["sizeGb"], disk["type"].split("/")[-1]) for disk in sim.compute.disks()} == {
        ("200", "hyperdisk-balanced")
    }
    plan = plan_of("recreate")
    assert "#" not in plan.commands()
    assert carry_out(plan).status == "done"
    assert (settings_of(sim), rows()["t"].id != row.id) == (before, True)
    assert carry_out(plan_of("delete")).status == "done"
    assert nothing_left(sim)
    assert carry_out(Planner(session()).restore(session().saved.matching(["t"]))).status == "done"
    assert settings_of(sim) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "zone", "machine", "vms", "disk"),
    [
        ("v6e-8", A, "ct6e-standard-8t", 1, "hyperdisk-balanced"),
        ("v5p-16", "us-east5-a", "ct5p-hightpu-4t", 2, "pd-balanced"),
        ("tpu7x-8", "us-central1-c", "tpu7x-standard-4t", 1, "hyperdisk-balanced"),
        ("tpu7x-64", "us-central1-c", "tpu7x-standard-4t", 8, "hyperdisk-balanced"),
    ],
)
def test_the_type_picks_the_machine_and_its_disk(sim, size, zone, machine, vms, disk):
    assert create(accelerator_type=size, zone=zone).status == "done"
    assert [vm["machineType"].split("/")[-1] for vm in sim.compute.instances()] == [machine] * vms
    assert {each["type"].split("/")[-1] for each in sim.compute.disks()} == {disk}
    assert rows()["t"].accelerator_type == size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accelerator_type": "v4-8"}, "not v4-8"),
        ({"accelerator_type": "v6e-12"}, "has no v6e-12"),
        ({"accelerator_type": "tpu7x-9"}, "has no tpu7x-9"),
        ({"scheduling": "preemptible"}, "no preemptible"),
        ({"scheduling": "reserved"}, "reservation's name"),
        ({"queued": True}, "no queued resources"),
        ({"data_disks": ("source=d1",)}, "read-only"),
        ({"version": "no-such-image"}, "does not offer no-such-image"),
        (
            {"accelerator_type": "tpu7x-8"},
            "These zones offer tpu7x-8: europe-west4-b, us-central1-c, us-east5-a",
        ),
    ],
)
def test_what_compute_engine_cannot_make_is_refused_before_anything_is_sent(sim, options, words):
    with pytest.raises(BadInput, match=words):
        create(**{"accelerator_type": "v6e-16"} | options)
    assert nothing_left(sim)


@both_kinds
def test_a_preset_of_one_gives_the_same_again(sim, kind):
    wishes = CreateOptions(
        zone=A, api="compute", accelerator_type=KINDS[kind], scheduling="spot", tags=("x",)
    )
    [spec], _ = build_specs("t", wishes, session().settings)
    assert build_specs("t", create_options_of(spec), session().settings)[0] == [spec]


@pytest.mark.slow
@pytest.mark.parametrize("regional", [False, True])
def test_someone_elses_template_and_policy_are_never_removed(sim, regional):
    seed(sim, "slice", regional=regional, labels={"a": "b"})
    theirs, before = (sim.compute.templates(), sim.compute.policies()), settings_of(sim)
    assert carry_out(plan_of("recreate")).status == "done"
    assert (settings_of(sim), "region" in sim.compute.group("t")) == (before, regional)
    assert carry_out(plan_of("delete")).status == "done"
    assert everything(sim) == {"templates": theirs[0], "policies": theirs[1]}


@pytest.mark.slow
def test_parts_left_by_a_slice_that_someone_else_deleted_are_replaced(sim):
    create(accelerator_type="v6e-16")
    source = session().source("slice")
    source.begin(plan_of("delete").tasks[0].steps[1].change)
    until(lambda: not sim.compute.groups())
    assert create(accelerator_type="v6e-32").status == "done"
    assert (len(sim.compute.templates()), len(sim.compute.policies()), len(members(sim))) == (1, 1, 8)


@pytest.mark.slow
@both_kinds
def test_a_recreate_keeps_the_dated_image_and_a_reimage_changes_it(sim, kind):
    create(accelerator_type=KINDS[kind])
    family, [old] = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e", {d["sourceImage"] for d in sim.compute.disks()}
    sim.compute.add_image(f"{family}-v20991231", family=family, project="ubuntu-os-accelerator-images")
    carry_out(plan_of("recreate"))
    assert {disk["sourceImage"] for disk in sim.compute.disks()} == {old}
    assert carry_out(plan_of("recreate", version=family)).status == "done"
    assert {disk["sourceImage"][-9:] for disk in sim.compute.disks()} == {"v20991231"}
    assert len(sim.compute.templates()) == (kind == "slice")


def test_an_image_that_has_gone_stops_a_recreate_before_its_delete(sim):
    seed(sim, "instance")
    sim.compute.remove_image(sim.compute.disks()[0]["sourceImage"].split("/")[-1])
    with pytest.raises(Refused, match="boot disk's image"):
        plan_of("recreate")


@pytest.mark.slow
@both_kinds
def test_a_data_disk_outlives_everything_even_if_marked_to_go_with_its_vm(sim, kind):
    disk = sim.compute.add_disk("data", A, type="hyperdisk-ml")
    source = disk["selfLink"] if kind == "instance" else "data"
    seed(sim, kind, disks=[{"source": source, "mode": "READ_ONLY", "autoDelete": True}])
    plan = plan_of("recreate")
    assert "--no-auto-delete" in plan.commands()
    assert carry_out(plan).status == "done"
    assert {vm["disks"][1]["source"] for vm in members(sim)} == {disk["selfLink"]}
    carry_out(plan_of("delete"))
    assert [each["id"] for each in sim.compute.disks()] == [disk["id"]]


@pytest.mark.slow
def test_a_boot_disk_that_was_to_be_kept_and_a_static_address_both_are(sim):
    address = sim.compute.add_address("mine", A, "EXTERNAL")["address"]
    vm = seed(sim, "instance", networkInterfaces=[{"accessConfigs": [{"natIP": address}]}])
    sim.compute.update_instance("t", disks=[vm["disks"][0] | {"autoDelete": False}])
    [old] = sim.compute.disks()
    assert carry_out(plan_of("recreate")).status == "done"
    assert (old["id"] in [disk["id"] for disk in sim.compute.disks()], len(sim.compute.disks())) == (True, 2)
    assert rows()["t"].workers[0].external_ip == address


@pytest.mark.slow
def test_deletion_protection_holds_when_planning_and_when_running(sim):
    seed(sim, "instance")
    plan = plan_of("delete")
    sim.compute.update_instance("t", deletionProtection=True)
    with pytest.raises(Refused, match="deletion protection"):
        plan_of("recreate", force=True)
    assert "deletion protection" in carry_out(plan).message
    assert not calls(sim, "delete_instance")


def test_start_and_stop_and_a_group_that_heals_say_why_not(sim):
    seed(sim, "instance")
    sim.compute.add_hosts("pool", A, "v6e-1", 1)
    with pytest.raises(Refused, match="Compute Engine cannot stop or start"):
        plan_of("stop")
    with pytest.raises(Refused, match="would only make it again"):
        plan_of("delete", "pool-*")


@pytest.mark.slow
@both_kinds
def test_only_googles_record_makes_a_halted_spot_tpu_preempted(sim, kind):
    for name, model in (("taken", "SPOT"), ("halted", "SPOT"), ("plain", "STANDARD")):
        seed(sim, kind, name, model=model)
    sim.preempt("taken", outcome="TERMINATED")
    for name in ("halted", "plain"):
        sim.compute.halt(name)
    until(lambda: not any(row.state == "STOPPING" for row in rows().values()))
    states = {name: (row.state, row.dead) for name, row in rows().items()}
    assert states == {"taken": ("PREEMPTED", True), "halted": ("STOPPED", False), "plain": ("STOPPED", False)}
    plan = plan_of("recreate", "*", only_preempted=True)
    assert ([task.ref.name for task in plan.tasks], carry_out(plan).status) == (["taken"], "done")


@pytest.mark.slow
def test_a_spot_vm_that_vanished_tells_who_took_it(sim):
    for name in ("taken", "deleted"):
        seed(sim, "instance", name, model="SPOT")
    before = rows()
    sim.preempt("taken", outcome="gone")
    carry_out(plan_of("delete", "deleted"))
    source = session().source("instance")
    assert {name: source.was_preempted(row) for name, row in before.items()} == {
        "taken": True,
        "deleted": False,
    }


def test_a_flex_start_slice_that_has_run_its_time_is_over_and_not_preempted(sim):
    seed(sim, "slice", model="FLEX_START")
    sim.end_flex_start("t")
    row = until(lambda: (found := rows()["t"]).dead and found)
    assert (row.expired, row.preempted) == (True, False)


@pytest.mark.slow
@both_kinds
def test_a_zone_without_capacity_is_cleared_before_the_next_is_tried(sim, kind):
    verb, seen = "create_group" if kind == "slice" else "create_instance", []
    sim.fail("stockout", verb)
    with once_at(sim, lambda r, _: r.verb == verb and B in r.path, lambda: seen.append(sim.compute.groups())):
        assert create(accelerator_type=KINDS[kind], zone=f"{A},{B}").status == "done"
    assert (seen, rows()["t"].zone) == ([[]], B)
    assert len(sim.compute.templates()) == len(sim.compute.policies()) == (kind == "slice")


@pytest.mark.slow
def test_a_flex_start_host_whose_wait_runs_out_is_a_stockout_and_not_someones_delete(sim, monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(
        "tpu_tui.sim.compute.instance_calls.time", SimpleNamespace(monotonic=lambda: now.seconds)
    )
    sim.fail("stockout", "create_instance")
    flex = {"scheduling": "flex-start", "max_run_duration": "1h"}
    job = session().jobs.start(create(accelerator_type="v6e-4", zone=f"{A},{B}", run=False, **flex))
    until(lambda: job.refresh().tasks[0].note == "in the queue")
    assert rows()["t"].state == "WAITING_FOR_RESOURCES"
    assert not Planner(session()).subject([rows()["t"]]).spec.unsupported
    now.seconds = 7201
    assert (ended(job).status, rows()["t"].zone, len(sim.compute.disks())) == ("done", B, 1)


@pytest.mark.slow
@pytest.mark.parametrize("members_exist", [False, True])
def test_in_its_last_zone_a_slice_waits_and_shows_it(sim, members_exist):
    sim.compute.waiting_members_exist = members_exist
    sim.fail("stockout", "create_group")
    job = session().jobs.start(create(accelerator_type="v6e-16", run=False))
    until(lambda: job.refresh().tasks[0].note == "in the queue")
    assert (rows()["t"].state, "billed" in rows()["t"].detail) == ("WAITING_FOR_RESOURCES", True)
    sim.compute.grant("t")
    assert (ended(job).status, happened(sim, "created")) == ("done", ["t"])


@pytest.mark.slow
@pytest.mark.parametrize("lack", ["quota", "quota_exhausted", "permission"])
def test_a_slice_that_cannot_be_had_leaves_nothing(sim, lack):
    sim.fail(lack, "create_group", times=None)
    result = create(accelerator_type="v6e-16")
    assert (result.status, lack.partition("_")[0] in result.message.lower()) == ("failed", True)
    assert nothing_left(sim)


@pytest.mark.slow
@both_kinds
def test_an_edit_reaches_every_vm_and_outlives_a_recreate(sim, kind):
    seed(sim, kind, labels={"old": "1", "kept": "2"}, metadata={"gone": "x"})
    edit = Edit({"new": "3"}, ("old",), {"k": "v"}, ("gone",))
    plan = plan_update(Planner(session()), session().find(["t"]), edit)
    assert plan.commands().count("add-labels") == len(members(sim))
    assert carry_out(plan).status == "done"
    for _ in range(2):
        for vm in settings_of(sim)[1:]:
            assert (vm["labels"], vm["metadata"]["k"], "gone" in vm["metadata"]) == (
                {"new": "3", "kept": "2"},
                "v",
                False,
            )
        carry_out(plan_of("recreate"))


def test_a_full_resource_name_is_answered_with_how_to_write_it(sim):
    with pytest.raises(BadInput, match=f"Write it as: {A}/t --project=p1"):
        session().find([f"projects/p1/locations/{A}/nodes/t"])


@pytest.mark.slow
def test_a_name_is_held_against_every_kind(sim):
    sim.add_node("t", zone=A, type="v6e-4")
    with pytest.raises(Refused, match="already exists"):
        create(accelerator_type="v6e-16")


@pytest.mark.slow
def test_the_command_line_creates_describes_and_deletes_a_tpu7x_slice(sim):
    run_cli("create", "t", "--accelerator-type=tpu7x-16", "--zone=us-central1-c", "--yes")
    assert "tpu7x-standard-4t" in run_cli("describe", "us-central1-c/t").stdout
    assert "tpu7x-64" in run_cli("types", "--zone=us-central1-c", "--api=compute").stdout
    assert "--kind=slice" in run_cli("delete", "t", "--yes").stderr
    assert nothing_left(sim)


def test_a_slices_job_of_format_2_opens(sim):
    job = Job(Path(__file__).parent / "samples" / "slice-job-2").refresh()
    [spec] = job.plan.tasks[0].steps[3].specs
    assert (job.status, spec.kind, spec.accelerator_type) == ("done", "slice", "v6e-16")
    assert job.plan.commands().count("gcloud compute") == 6


@pytest.mark.slow
def test_a_saved_slice_of_format_2_restores(sim):
    seed(sim, "instance")
    carry_out(plan_of("delete"))
    [path] = state_dir().glob("specs/*/*.json")
    shutil.copy(Path(__file__).parent / "samples" / "saved-slice-2.json", path)
    mine = session()
    assert carry_out(Planner(mine, Options()).restore(mine.saved.all())).status == "done"
    assert [(row.kind, row.scheduling, row.labels) for row in rows().values()] == [
        ("slice", "spot", {"a": "b"})
    ]
