import os
import pty
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.scenes import (
    EVERY_SETTING,
    SPOT,
    ZONE,
    calls,
    ended,
    happened,
    once_at,
    session,
    settings_of,
    start_job,
)
from tpu_tui.cloud.failures import from_operation
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow

CREATE = ["create", "n1", "--zone", ZONE, "--accelerator-type", "v4-8", "--yes"]
TWO_ZONES = ["create", "n1", "--zone=us-central1-a,europe-west4-a", "--accelerator-type=v2-8", "--yes"]


def test_recreate_keeps_every_setting(sim):
    topology = {"type": "V4", "topology": "2x4x2"}
    before = sim.add_node("n1", type="v4-32", acceleratorConfig=topology, **EVERY_SETTING)
    assert "Will differ" in run_cli("recreate", "n1", "--yes").stderr
    after = sim.node("n1")
    assert (after["id"] != before["id"], after["state"]) == (True, "READY")
    assert settings_of(after) == settings_of(before)


def test_reimage_changes_only_the_runtime_and_checks_it_first(sim):
    before = sim.add_node("n1", **EVERY_SETTING)
    assert (
        "mean tpu-vm-v4-base" in run_cli("reimage", "n1", "--version=tpu-vm-v4-bsae", "--yes", code=2).stderr
    )
    assert not sim.events
    run_cli("reimage", "n1", "--version=tpu-vm-v4-base", "--yes")
    assert settings_of(sim.node("n1")) == settings_of(before) | {"runtimeVersion": "tpu-vm-v4-base"}


def test_each_change_ends_with_a_command_that_undoes_it(sim):
    before = sim.add_node("n1", labels={"a": "b"})
    for verb, state in (("stop", "STOPPED"), ("delete", None)):
        undo = run_cli(verb, "n1", "--yes").stderr.partition("Undo with: tpu-tui ")[2].split()
        assert (sim.node("n1") or {}).get("state") == state
        run_cli(*undo, "--yes")
        assert sim.node("n1")["state"] == "READY"
    assert settings_of(sim.node("n1")) == settings_of(before)


def test_a_stockout_after_the_delete_loses_nothing(sim):
    before = sim.add_node("n1", **EVERY_SETTING)
    sim.fail("stockout", times=2)
    said = run_cli("recreate", "n1", "--yes", code=1).stderr
    assert "No capacity" in said
    assert f"tpu-tui restore {ZONE}/n1" in said
    assert sim.node("n1") is None
    run_cli("jobs", "resume", session().jobs.all()[0].id, "--yes", code=1)
    run_cli("restore", "n1", "--yes")
    assert settings_of(sim.node("n1")) == settings_of(before)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"bootDiskConfig": {"diskSizeGb": "500", "sourceImage": "i"}}, "sourceImage = i"),
        ({"autocheckpointEnabled": True}, "autocheckpointEnabled"),
        ({"schedulingConfig": {"provisioningModel": "FLEX_START"}}, "FLEX_START"),
    ],
)
def test_settings_that_only_alpha_shows_are_not_dropped_silently(sim, fields, named):
    sim.add_node("n1", **fields)
    assert named in run_cli("recreate", "n1", "--yes", "--force", code=1).stderr
    run_cli("babysit", "n1", "--yes", "--detach", code=1)
    assert not sim.events
    run_cli("recreate", "n1", "--yes", "--drop-unsupported")
    assert happened(sim, "created") == ["n1"]


@pytest.mark.parametrize(
    ("fault", "in_operation", "words"),
    [
        ("stockout", False, "No capacity"),
        ("stockout_disguised", False, "No capacity"),
        ("reservation_too_small", False, "No capacity"),
        ("preempted_during_create", False, "No capacity"),
        ("quota", False, "Quota is used up"),
        ("quota", True, "Quota is used up"),
        ("quota_zero", False, "has no quota"),
        ("permission", False, "Permission denied"),
        ("permission", True, "Permission denied"),
    ],
)
def test_definite_failures_have_their_own_words_and_are_sent_once(sim, fault, in_operation, words):
    sim.fail(fault, "create", times=None, in_operation=in_operation)
    assert words in run_cli(*CREATE, code=1).stderr
    assert len(calls(sim, "create")) == 1


@pytest.mark.parametrize("fault", ["stockout", "stockout_disguised", "preempted_during_create", "quota"])
def test_retry_outlasts_a_shortage(sim, fault):
    sim.fail(fault, times=3)
    run_cli(*CREATE, "--retry", "0.02")
    assert (len(calls(sim, "create")), sim.node("n1")["state"]) == (4, "READY")


def test_retry_stops_where_there_is_no_quota_at_all(sim):
    sim.fail("quota_zero", times=None)
    run_cli(*CREATE, "--retry", "0.02", code=1)
    assert len(calls(sim, "create")) == 1


def test_a_retry_counts_down_within_its_randomness(sim):
    sim.fail("stockout")
    job = start_job(*CREATE, "--retry", "100", "--retry-randomness", "1.5")
    progress = job.tasks[0]
    until(lambda: job.refresh() and progress.until)
    assert job.created + 100 <= progress.until <= time.time() + 150
    assert "no capacity, retry in" in run_cli("jobs").stdout


@pytest.mark.parametrize("verb", ["create", "delete", "operation"])
@pytest.mark.parametrize("fault", ["rate_limit", "outage", "lost_reply", "lost_request", "busy"])
def test_passing_failures_change_nothing_twice(sim, fault, verb):
    before = sim.add_node("n1", **EVERY_SETTING)
    sim.fail(fault, verb, times=2)
    mine = session()
    assert ended(mine.jobs.start(Planner(mine).recreate(mine.find(["n1"])))).status == "done"
    assert [event.what for event in sim.events] == ["deleted", "created"]
    assert settings_of(sim.node("n1")) == settings_of(before)


def test_zones_are_tried_in_turn(sim):
    sim.fail("preempted_during_create", zone="us-central1-a")
    assert "europe-west4-a/n1" in run_cli(*TWO_ZONES).stdout
    assert [node["name"].split("/")[3] for node in sim.nodes()] == ["europe-west4-a"]


@pytest.mark.parametrize("fault", ["lost_reply", "lost_request", "outage"])
def test_an_unclear_failure_stays_in_its_zone(sim, fault):
    sim.fail(fault, "create")
    run_cli(*TWO_ZONES)
    assert {request.zone for request in calls(sim, "create")} == {"us-central1-a"}
    assert len(sim.nodes()) == 1


def test_a_namesake_is_not_adopted_after_a_lost_request(sim):
    sim.fail("lost_request", "create")
    with once_at(sim, lambda r, _: r.verb == "create", lambda: sim.add_node("n1", labels={"owner": "other"})):
        assert "did not create it" in run_cli(*CREATE, code=1).stderr
    assert not sim.events


@pytest.mark.parametrize(
    ("state", "code", "deleted"),
    [
        ("PREEMPTED", 0, ["n1"]),
        ("TERMINATED", 0, ["n1"]),
        ("READY", 0, []),
        ("STOPPED", 1, []),
        ("REPAIRING", 1, []),
    ],
)
def test_replace(sim, state, code, deleted):
    sim.add_node("n1", state=state)
    assert "already exists" in run_cli(*CREATE, code=1).stderr
    run_cli(*CREATE, "--replace", code=code)
    assert happened(sim, "deleted") == happened(sim, "created") == deleted


def test_replace_waits_for_one_that_is_being_created(sim):
    sim.add_node("n1", state="CREATING")
    job = start_job(*CREATE, "--replace")
    sim.update_node("n1", state="READY")
    assert (ended(job).status, sim.events) == ("done", [])


def test_recreate_preempted_runs_commands_and_one_failure_stops_no_other(sim):
    for name, state in (("a-1", "PREEMPTED"), ("a-2", "READY"), ("a-3", "TERMINATED"), ("a-4", "PREEMPTED")):
        sim.add_node(name, state=state, schedulingConfig=SPOT)
    sim.fail("permission", "delete", name="a-1")
    hook = 'echo "$TPU_PROJECT $TPU_ZONE" > $TPU_NAME'
    result = run_cli(
        "recreate", "a-*", "--preempted", "--command", hook, "--command", "echo 2nd", "-y", code=1
    )
    assert (
        sorted(happened(sim, "created")) == sorted(path.name for path in Path().glob("a-?")) == ["a-3", "a-4"]
    )
    assert Path("a-3").read_text() == f"{sim.project} {ZONE}\n"
    assert result.stderr.splitlines().count("2nd") == 2


def test_ready_needs_no_health_but_waits_out_bad_health(sim, monkeypatch):
    sim.add_node("n1", health="TIMEOUT")
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "0.3")
    assert "Gave up waiting" in run_cli(*CREATE, "--replace", code=1).stderr
    sim.update_node("n1", health=None)
    run_cli(*CREATE, "--replace")


@pytest.mark.parametrize(
    ("fields", "why"),
    [({"schedulingConfig": SPOT}, "spot TPUs cannot be restarted"), ({"type": "v4-32"}, "single-host")],
)
def test_stop_says_why_not(sim, fields, why):
    sim.add_node("n1", **fields)
    assert why in run_cli("stop", "n1", "--yes", code=1).stderr


def test_guards_that_yes_does_not_override(sim):
    sim.add_node("n1")
    assert "--yes" in run_cli("delete", "n1", code=2).stderr
    assert "read-only" in run_cli("delete", "n1", "--yes", "--read-only", code=1).stderr
    assert not sim.events


@pytest.mark.parametrize(("answer", "deleted"), [("y", []), ("", []), ("n1", ["n1"])])
def test_deleting_a_living_tpu_takes_typing_its_name(sim, answer, deleted):
    sim.add_node("n1")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    subprocess.run([*TPU_TUI, "delete", "n1"], stdin=terminal, capture_output=True)
    os.close(keyboard)
    os.close(terminal)
    assert happened(sim, "deleted") == deleted


@pytest.mark.parametrize("change", ["replaced", "edited", "revived", "read-only"])
def test_the_runner_looks_again_before_it_deletes(sim, monkeypatch, change):
    sim.add_node("n1", state="PREEMPTED")
    mine = session()
    plan = Planner(mine).recreate(mine.find(["n1"]))
    if change == "replaced":
        sim.remove_node("n1")
        sim.add_node("n1", state="PREEMPTED")
    elif change == "read-only":
        monkeypatch.setenv("TPU_TUI_READ_ONLY", "1")
    else:
        sim.update_node("n1", **({"labels": {"a": "b"}} if change == "edited" else {"state": "READY"}))
    assert ended(mine.jobs.start(plan)).failure == "refused"
    assert not sim.events


def test_nothing_is_deleted_if_the_spec_cannot_be_saved(sim):
    sim.add_node("n1")
    state_dir().mkdir(parents=True)
    (state_dir() / "specs").symlink_to("/dev/full")
    assert "Nothing was deleted" in run_cli("delete", "n1", "--yes", code=1).stderr
    assert not calls(sim, "delete")


@pytest.fixture
def held(sim, monkeypatch):
    """The pool TPU box-0, reserved by a live process that is no ancestor of ours."""
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    sim.add_node("box-0")
    holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    yield lambda: run_cli("reserve", holder.pid) and holder.pid
    holder.communicate()


@pytest.mark.parametrize("verb", ["delete", "recreate", "reimage", "stop"])
def test_a_reservation_protects_until_forced(sim, held, verb):
    assert f"pid {held()}" in run_cli(verb, "box-0", "--yes", code=1).stderr
    assert not calls(sim, "delete") + calls(sim, "stop")
    run_cli(verb, "box-0", "--yes", "--force")
    assert calls(sim, "delete") + calls(sim, "stop")


def test_a_reservation_made_after_the_plan_still_protects(sim, held):
    mine = session()
    plan = Planner(mine).delete(mine.find(["box-0"]))
    pid = held()
    assert f"pid {pid}" in ended(mine.jobs.start(plan)).message
    assert not sim.events


def test_a_reserved_tpu_may_be_brought_back_and_its_holder_may_change_it(sim, held):
    held()
    sim.preempt("box-0")
    run_cli("delete", "box-0", "--yes", code=1)
    run_cli("recreate", "box-0", "--yes")
    run_cli("release", "0")
    run_cli("with-tpu", "--", *TPU_TUI, "delete", "box-0", "--yes")
    assert sim.node("box-0") is None


def test_a_create_that_keeps_failing_for_no_reason_is_not_sent_for_ever(sim):
    sim.fail("outage", "create", times=None, in_operation=True)
    run_cli(*CREATE, code=1)
    assert len(calls(sim, "create")) == 4


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        (8, "The zone does not have enough resources", "stockout"),
        (8, "Quota exceeded for requests per minute", "rate_limit"),
        (8, "Quota limit 'X' has been exceeded. Limit: 0 in zone z.", "no_quota"),
        (3, "Unknown subnetwork", "bad_spec"),
        (16, "Token expired", "login"),
    ],
)
def test_failures_in_other_words(code, message, kind):
    assert from_operation({"code": code, "message": message}, "p", creating=True).kind == kind
