import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.scenes import (
    EVERY_SETTING,
    ZONE,
    calls,
    ended,
    happened,
    kill_runner,
    once_at,
    session,
    settings_of,
    start_job,
)
from tpu_tui.clock import Clock
from tpu_tui.cloud.changes import Change
from tpu_tui.model import Ref
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.sim import Simulator
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parent / "samples"


def recreate_killed_at(sim, when, **options):
    """A recreate of n1 whose runner got kill -9 inside a request; None if it never made that request."""
    mine = session()
    plan = Planner(mine, Options(**options)).recreate(mine.find(["n1"]))
    with once_at(sim, when, lambda: os.kill(until(lambda: mine.jobs.all()[0].pid), signal.SIGKILL)) as fired:
        job = mine.jobs.start(plan)
        ended(job)
    return job if fired.is_set() else None


def at(verb, phase):
    return lambda request, now: (request.verb, now) == (verb, phase)


@pytest.mark.parametrize("phase", ["before", "after"])
@pytest.mark.parametrize("kind", ["node", "queued"])
def test_a_recreate_killed_at_every_request_resumes_to_exactly_one_tpu(sim, kind, phase):
    """Steps begin and end with requests, so this covers each boundary and everything between."""
    sim.add_node("n1", **EVERY_SETTING) if kind == "node" else sim.add_queued("n1", spot=True)
    before, steps_hit = settings_of(sim.node("n1")), set()
    for nth in itertools.count():
        sim.events.clear()
        seen = itertools.count()
        job = recreate_killed_at(sim, lambda _, now: now == phase and next(seen) == nth)  # noqa: B023
        if job is None:
            break
        assert job.status == "interrupted"
        steps_hit.add(job.tasks[0].step)
        session().jobs.resume(job)
        assert ended(job).status == "done", (nth, job.detail)
        assert [event.what for event in sim.events] == ["deleted", "created"], nth
        assert [settings_of(node) for node in sim.nodes()] == [before]
    assert steps_hit >= {0, 1, 2, 3}


def test_a_resume_never_deletes_a_newer_tpu_of_the_same_name(sim):
    sim.add_node("n1")
    recreate_killed_at(sim, at("delete", "after"))
    until(lambda: sim.node("n1") is None)
    newer = sim.add_node("n1")
    assert "did not create it" in run_cli("jobs", "resume", "--yes", code=1).stderr
    assert (sim.node("n1")["id"], len(calls(sim, "delete"))) == (newer["id"], 1)


def test_a_twin_made_long_after_the_attempt_is_not_adopted(sim):
    sim.add_node("n1")
    sim.fail("lost_request", "create")
    recreate_killed_at(sim, at("create", "before"))
    sim.add_node("n1", createTime=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600)))
    assert "did not create it" in run_cli("jobs", "resume", "--yes", code=1).stderr


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.97])
def test_a_torn_journal_loses_no_spec(sim, kept):
    before = sim.add_node("n1", **EVERY_SETTING)
    job = recreate_killed_at(sim, at("operation", "after"))
    until(lambda: sim.node("n1") is None)
    log = job.folder / "events.jsonl"
    os.truncate(log, int(log.stat().st_size * kept))
    said = run_cli("jobs", "resume", "--yes").stderr
    assert "Create n1" in said
    assert (settings_of(sim.node("n1")), happened(sim, "deleted")) == (settings_of(before), ["n1"])


def test_on_a_full_disk_nothing_is_sent(sim):
    sim.add_node("n1", **EVERY_SETTING)

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert "Could not write" in run_cli("delete", "n1", "--yes", code=1, preexec_fn=no_room).stderr
    assert not calls(sim, "delete")


@pytest.mark.parametrize("blow", [signal.SIGHUP, signal.SIGINT, signal.SIGKILL])
def test_a_job_outlives_its_terminal(sim, blow):
    sim.add_node("n1")
    with sim.hold("delete"):
        command = subprocess.Popen(
            [*TPU_TUI, "recreate", "n1", "-y"], stderr=subprocess.DEVNULL, process_group=0
        )
        until(lambda: calls(sim, "operation"))
        os.killpg(command.pid, blow)
        command.wait()
    assert "recreate done" in run_cli("jobs", "follow", session().jobs.all()[0].id).stdout


def test_two_jobs_never_work_on_one_tpu(sim):
    sim.add_node("n1")
    mine = session()
    plan = Planner(mine).delete(mine.find(["n1"]))
    with sim.hold("stop"):
        first = start_job("stop", "n1")
        assert first.id in run_cli("delete", "n1", "--yes", code=1).stderr
        assert "Another job" in ended(mine.jobs.start(plan)).message
    assert not happened(sim, "deleted")


def test_cancel_never_deletes_and_points_to_restore(sim):
    sim.add_node("n1")
    sim.fail("stockout")
    job = start_job("recreate", "n1", "--retry=1h")
    until(lambda: job.refresh().tasks[0].until)
    assert f"tpu-tui restore {ZONE}/n1" in run_cli("jobs", "cancel", job.id).stderr
    assert job.refresh().status == "cancelled"
    with sim.hold("create"):
        run_cli("jobs", "resume", job.id, "--yes", "--async")
        until(lambda: sim.node("n1"))
        run_cli("jobs", "cancel", job.id)
    until(lambda: sim.node("n1")["state"] == "READY")
    assert happened(sim, "deleted") == ["n1"]


def test_a_job_reaches_only_the_endpoint_that_it_was_planned_for(sim, tmp_path, monkeypatch):
    sim.add_node("n1")
    job = recreate_killed_at(sim, at("catalog", "before"))
    with Simulator(tmp_path / "other", project="real") as other:
        other.add_node("n1")
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", other.url)
        monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", "real")
        run_cli("jobs", "resume", job.id, "--yes")
        assert not other.requests
    assert happened(sim, "created") == ["n1"]


def test_history_has_steps_commands_timings_and_errors_and_is_private(sim):
    sim.add_node("n1")
    sim.fail("quota")
    run_cli("recreate", "n1", "--yes", code=1)
    [record] = json.loads(run_cli("jobs", "--format", "json").stdout)
    steps = record["targets"][0]["steps"]
    assert [step["status"] for step in steps] == ["done", "done", "done", "failed", "pending"]
    assert [step["seconds"] is None for step in steps] == [False] * 4 + [True]
    shown = run_cli("jobs", "show", record["id"]).stdout
    assert "gcloud compute tpus tpu-vm delete n1" in shown
    assert "Quota is used up" in shown
    for path in state_dir().rglob("*"):
        assert not path.stat().st_mode & 0o077, path
        assert path.is_dir() or sim.env["CLOUDSDK_AUTH_ACCESS_TOKEN"].encode() not in path.read_bytes()


def test_stored_samples_open_and_old_journals_are_pruned_but_specs_are_not(sim):
    shutil.copytree(SAMPLES / "job-1", state_dir() / "jobs/0ld")
    shutil.copytree(SAMPLES / "babysit-job-1", state_dir() / "jobs/0ldwatch")
    old, watch = session().jobs.get("0ld"), session().jobs.get("0ldwatch")
    steps = [type(step).__name__ for step in old.plan.tasks[0].steps]
    assert (old.status, steps) == ("done", ["Check", "Save", "Delete", "Create", "WaitReady", "RunCommand"])
    assert old.plan.tasks[0].steps[3].specs[0].body["labels"] == EVERY_SETTING["labels"]
    assert (watch.status, watch.tasks[0].recoveries, watch.plan.tasks[0].steps[0].interval) == (
        "interrupted",
        1,
        0.05,
    )

    before = sim.add_node("n1", **EVERY_SETTING)
    run_cli("delete", "n1", "--yes")
    assert [job.folder.exists() for job in (old, watch)] == [False, True]
    shutil.copy(SAMPLES / "saved-spec-1.json", *state_dir().glob("specs/*/n1-*.json"))
    run_cli("restore", "n1", "--yes")
    assert settings_of(sim.node("n1")) == settings_of(before)


def test_a_journal_from_a_newer_release_is_named_not_misread(tmp_path):
    shutil.copytree(SAMPLES / "job-1", state_dir() / "jobs/new")
    (state_dir() / "jobs/new/plan.json").write_text('{"format": 2}')
    assert "newer tpu-tui" in run_cli("jobs", "show", "new", code=1).stderr


def test_a_resume_does_not_undo_edits_made_while_the_job_lay_still(sim):
    sim.add_node("n1")
    sim.fail("permission", "delete", in_operation=True)
    run_cli("recreate", "n1", "--yes", code=1)
    sim.update_node("n1", labels={"added": "since"})
    assert "have changed" in run_cli("jobs", "resume", session().jobs.all()[0].id, "--yes", code=1).stderr
    assert sim.node("n1")["labels"] == {"added": "since"}


@pytest.mark.parametrize("how", ["through tpu-tui", "elsewhere"])
def test_a_resume_does_not_bring_back_what_was_deleted_since(sim, how):
    sim.add_node("n1")
    with sim.hold("create"):
        job = start_job("recreate", "n1", "--retry=0.02")
        until(lambda: job.refresh().tasks[0].facts.get("attempt", {}).get("operation"))
        kill_runner(job)
    until(lambda: sim.node("n1")["state"] == "READY")
    sim.remove_node("n1") if how == "elsewhere" else run_cli("delete", "n1", "--yes")
    run_cli("jobs", "resume", "--yes", code=int(how == "elsewhere"))
    assert (sim.nodes(), happened(sim, "created")) == ([], ["n1"])


def test_a_tpu_deleted_while_it_is_created_stays_deleted(sim):
    with sim.hold("create"):
        job = start_job("create", "n1", "--zone", ZONE, "--accelerator-type=v4-8", "--retry=0.02")
        session().cloud.send(Change("delete", "node", Ref(ZONE, "n1")))
    assert "called off" in ended(job).message
    assert happened(sim, "created") == ["n1"]


def test_patience_for_an_outage_starts_afresh_each_time(sim):
    class SkipsToAnOutage(Clock):
        skipped = 0

        def awake(self):
            return super().awake() + self.skipped

        def sleep(self, seconds, until=None):
            if seconds < retry:
                super().sleep(seconds, until)
            else:
                self.skipped += seconds
                sim.fail("outage", "get")

    mine = Session(load_settings(), SkipsToAnOutage())
    retry = 2 * mine.settings.wait_timeout
    wishes = CreateOptions(zone=ZONE, accelerator_type="v4-8")
    plan = plan_create(Planner(mine, Options(retry=retry)), "n1", wishes)
    sim.fail("rate_limit", "create")
    sim.fail("stockout")
    with mine.jobs.created(plan) as (job, _):
        run_job(mine, job)
    assert (job.refresh().status, mine.clock.skipped >= retry) == ("done", True), job.detail
