"""Records are keyed by what they are about, guards hold everywhere, and a damaged file hides nothing."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, ended, happened, kill_runner, session, start_job
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.journal import Job
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("verb", ["delete", "sweep"])
def test_deleting_a_dead_request_leaves_its_nodes_namesake_watched(sim, verb):
    sim.add_queued("try-1", state="FAILED", node_id="pod")
    sim.add_queued("try-2", node_id="pod", spot=True)
    watcher = start_job("babysit", "try-2", "--interval=0.05")
    run_cli(verb, "try-1", "--yes")
    assert happened(sim, "deleted") == ["try-1"]
    sim.preempt("try-2")
    until(lambda: watcher.refresh().tasks[0].recoveries or watcher.status != "running")
    assert watcher.status == "running"


def test_a_node_and_a_request_of_one_name_are_both_saved(sim):
    sim.add_node("c", type="v4-32")
    run_cli("delete", "c", "--yes")
    sim.add_queued("c", state="SUSPENDED", node_id="other")
    run_cli("sweep", "--yes")
    assert "--kind node or --kind queued_resource" in run_cli("restore", "c", "--yes", code=2).stderr
    run_cli("restore", "c", "--kind=node", "--yes")
    run_cli("restore", "c", "--kind=queued_resource", "--yes")
    assert [sim.node(name)["acceleratorType"] for name in ("c", "other")] == ["v4-32", "v4-8"]


@pytest.fixture
def reserved(sim, monkeypatch):
    """The pool TPU box-0, reserved by a live process that is no ancestor of ours."""
    monkeypatch.setenv("TPU_TUI_POOL", "box")
    sim.add_node("box-0")
    holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    yield lambda: run_cli("reserve", holder.pid)
    holder.communicate()


@pytest.mark.parametrize("other", ["--accelerator-type=v4-16", "--labels=mine=now", "--spot"])
def test_replace_may_bring_a_reserved_tpu_back_but_not_change_it(sim, reserved, other):
    reserved()
    sim.preempt("box-0")
    same = ["create", "box-0", "--zone", ZONE, "--accelerator-type=v4-8", "--replace", "--yes"]
    changed = [word for word in same if word.partition("=")[0] != other.partition("=")[0]]
    assert "pid" in run_cli(*changed, other, code=1).stderr
    assert not sim.events
    run_cli(*same)


def test_a_step_that_names_no_guard_is_guarded_all_the_same(sim, reserved):
    mine = session()
    plan = Planner(mine).delete(mine.find(["box-0"]))
    save, delete = plan.tasks[0].steps
    bare = replace(plan, tasks=(replace(plan.tasks[0], steps=(save, replace(delete, protected=()))),))
    reserved()
    assert (ended(mine.jobs.start(bare)).failure, sim.events) == ("refused", [])


def test_read_only_reaches_a_babysitter_that_is_under_way(sim):
    sim.add_node("n1", schedulingConfig=SPOT)
    sim.add_node("n2", schedulingConfig=SPOT)
    job, other = (start_job("babysit", name, "--interval=0.05") for name in ("n1", "n2"))
    run_cli("config", "set", "read_only", "true")
    sim.preempt("n1")
    until(lambda: "read-only" in job.refresh().detail)
    run_cli("jobs", "cancel", other.id)
    assert (other.refresh().status, sim.events) == ("cancelled", [])
    run_cli("config", "unset", "read_only")
    until(lambda: job.refresh().tasks[0].recoveries)


def test_read_only_between_a_delete_and_its_create_pauses_the_job(sim):
    sim.add_node("n1")
    with sim.hold("delete"):
        job = start_job("recreate", "n1")
        run_cli("config", "set", "read_only", "true")
    until(lambda: "read-only" in job.refresh().detail)
    assert (job.status, calls(sim, "create")) == ("running", [])
    run_cli("config", "unset", "read_only")
    assert ended(job).status == "done"


DAMAGE = {
    "cut": lambda text: text[: len(text) // 2],
    "newer": lambda text: text.replace('"format": ', '"format": 9'),
    "a list": lambda text: "[]",
    "emptied": lambda text: '{"format": 1}',
    "no body": lambda text: text.replace('"body": {', '"body": {"tpu": 3, "networkConfig": 3}, "x": {'),
    "wrong type": lambda text: text.replace(f'"zone": "{ZONE}"', '"zone": 7'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_is_named_and_the_rest_work(sim, damage):
    for name in ("bad", "good"):
        sim.add_node(name)
    run_cli("delete", "bad", "good", "--yes")
    [plan], [spec] = state_dir().glob("jobs/*/plan.json"), state_dir().glob("specs/*/bad-*.json")
    for path in (plan, spec):
        path.write_text(DAMAGE[damage](path.read_text()))
    assert str(plan) in run_cli("jobs").stderr
    said = run_cli("jobs", "resume", "--yes", code=1).stderr
    assert (str(plan) in said, "No job is interrupted" in said) == (True, False)
    assert str(spec) in run_cli("restore", "good", "--yes").stderr
    assert str(spec) in run_cli("restore", "bad", "--yes", code=2).stderr


def test_a_job_whose_settings_cannot_be_read_says_so(sim):
    sim.add_node("n1")
    mine = session()
    plan = Planner(mine).delete(mine.find(["n1"]))
    run_cli("config", "set", "theme", "dark")
    Path(run_cli("config", "path").stdout.strip()).write_text("not toml")
    assert "not valid TOML" in ended(mine.jobs.start(plan)).message


def test_a_job_runs_its_command_though_its_folder_has_gone(sim, tmp_path):
    sim.add_node("n1")
    (folder := tmp_path / "gone").mkdir()
    with sim.hold("delete"):
        started = run_cli("recreate", "n1", f"--command=touch {tmp_path}/ran", "-y", "--async", cwd=folder)
        folder.rmdir()
    assert ended(session().jobs.get(started.stdout.strip())).status == "done"
    assert os.path.exists(tmp_path / "ran")


def test_a_view_of_a_job_never_changes(sim):
    sim.add_node("n1")
    with sim.hold("delete"):
        job = start_job("recreate", "n1")
        view = job.view()
        before = repr(view.tasks)
        kill_runner(job)
    assert (repr(view.refresh().tasks), view.status, job.view().status) == (before, "running", "interrupted")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, inner in items for place in ((value, key), *places(inner))]


@given(st.data(), JSON)
def test_a_journal_with_any_one_value_changed_opens_whole_or_is_named(tmp_path, data, odd):
    folder = Path(shutil.copytree(SAMPLES / "job-1", tmp_path / "job", dirs_exist_ok=True))
    plan = json.loads((folder / "plan.json").read_text())
    events = [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]
    holder, key = data.draw(st.sampled_from(places(plan) + places(events)))
    holder[key] = odd
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    try:
        job = Job(folder).refresh()
    except TpuTuiError as error:
        assert "plan.json" in error.message
    else:
        assert job.plan.script() and isinstance(job.detail, str) and job.tasks[0].place


def test_gclouds_quiet_works_wherever_yes_does(sim):
    sim.add_node("n1")
    run_cli("delete", "n1", "--quiet")
    assert not sim.nodes()
