"""A TPU or a process is a run's own only if that can be shown."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.launch.support import (
    HOLD,
    NEW,
    RESULT,
    TO_THE_END,
    after_looks,
    colleague,
    counted,
    events,
    go,
    launched,
    result,
    run_of,
    same_login,
    seen_running,
    starts,
    told,
)
from tests.remote.support import write
from tests.support.helpers import need, run_cli, until
from tests.support.scenes import SPOT, ZONE, calls, ended, kill_runner, once_at, session, start_job
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.new_tpu import save_preset
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.deploys.recipes import Recipe

LABELS = ("tpu-tui-run", "tpu-tui-owner")


def test_a_run_has_an_id_an_owner_and_attempts_and_its_tpu_and_processes_carry_them(ssh_sim):
    need("git")
    for command in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm one"):
        subprocess.run(["git", *command.split()], check=True)
    Path("code.txt").write_text("edited\n")
    report = "echo $TPU_RUN_ID $TPU_RUN_ATTEMPT $TPU_RUN_TYPE >> $TOLD; "
    command = counted("[ $TPU_RUN_ATTEMPT = 3 ]").replace("=", f"={report}", 1)
    job = launched(
        *NEW, command, f"--env=TOLD={Path.cwd().parent}/told", "--env=HF_TOKEN=hush", "--restarts=1"
    )
    labels = ssh_sim.node("pod")["labels"]
    assert [labels[key] for key in LABELS] == [job.id, "owner_example-com"]
    assert f"tpu-tui-run={job.id}" in job.plan.commands()
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2)
    go()
    assert ended(job).status == "done"
    assert Path("../told").read_text().splitlines() == [f"{job.id} {number} v4-8" for number in (1, 2, 3)]
    spec, status = run_of(job).spec, run_of(job).status
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert (spec.id, spec.owner, spec.commit, spec.dirty) == (job.id, "owner@example.com", head, True)
    assert list(spec.env) == ["TOLD"]
    assert [attempt.cause for attempt in status.attempts] == ["preempted", "failed", "finished"]
    times = [time for attempt in status.attempts for time in (attempt.began, attempt.ended)]
    assert times == sorted(times)


def test_a_deploy_makes_a_run_whose_end_the_next_deploy_records(ssh_sim):
    ssh_sim.add_node("pod")
    first = run_cli("deploy", "pod", "--run=echo $TPU_RUN_ID; exit 3", "-f", code=1).stdout.split()[1]
    run_cli("deploy", "pod", counted())
    run = Runs(session().settings).get(first)
    assert (run.spec.origin, run.status.state, len(run.status.attempts)) == ("deploy", "failed", 1)


@pytest.mark.parametrize("in_operation", [False, True])
@pytest.mark.parametrize("limit", [[], ["--max-time=1s"]])
def test_a_namesake_that_someone_makes_during_a_stockout_is_left_alone(ssh_sim, in_operation, limit):
    ssh_sim.fail("stockout", times=None, in_operation=in_operation)
    retry, theirs = "--retry=1h" if limit else "--retry=0.1", {}

    def has_waited(request, phase):
        return any(progress.facts.get("last_error") for _, progress in session().jobs.tasks())

    with once_at(ssh_sim, has_waited, lambda: theirs.update(ssh_sim.add_node("pod", schedulingConfig=SPOT))):
        job = start_job("launch", "pod", *NEW, counted(), "--when-done=delete", retry, *limit)
        assert "did not create it" in ended(job).message
    assert (job.status, starts(), ssh_sim.node("pod")["id"]) == ("failed", 0, theirs["id"])


def test_a_namesake_is_not_taken_for_a_create_whose_reply_was_lost(ssh_sim):
    ssh_sim.fail("lost_request", "create")

    def is_our_create(request, phase):
        return request.verb == "create"

    with once_at(ssh_sim, is_our_create, lambda: ssh_sim.add_node("pod", schedulingConfig=SPOT)):
        said = run_cli("launch", "pod", *NEW, counted(), "--when-done=delete", "-y", code=1).stderr
    assert ("did not create it" in said, starts(), ssh_sim.removals) == (True, 0, [])


def test_a_later_launch_supersedes_an_interrupted_one(ssh_sim):
    kill_runner(first := launched(*NEW, counted(), "--when-done=delete"))
    said = run_cli("launch", "pod", "--run=true", "--yes").stderr
    assert f"Supersedes job {first.id}" in said
    run_cli("service", "resume")
    assert "has taken over its TPU" in ended(first).message
    assert (run_of(first).status.state, ssh_sim.removals) == ("replaced", [])


def test_a_cancelled_launch_that_is_resumed_does_not_take_a_later_run_for_its_own(ssh_sim):
    first = launched(*NEW, counted(), *TO_THE_END)
    run_cli("jobs", "cancel", first.id)
    run_cli("launch", "pod", f"--run={RESULT}", "--yes")
    run_cli("jobs", "resume", first.id, "--yes")
    assert "was kept" in ended(first).message
    assert (ssh_sim.removals, Path("../home-results").exists()) == ([], False)


def test_two_launches_of_one_name_each_have_their_own_code(ssh_sim):
    def planned(text):
        recipe = Recipe(source=write(Path("..", text).resolve(), {"code.txt": text}), run=RESULT)
        terms = RunPolicy(pull=("out",), to="../home-results")
        launch = Launch("pod", recipe, CreateOptions(zone=ZONE, accelerator_type="v4-8"), terms)
        return plan_launch(Planner(session()), launch), launch

    plans = [planned("first"), planned("second")]
    with ssh_sim.hold("create"):
        first = start_launch(session(), *plans[0])
        until(lambda: ssh_sim.node("pod"))
        second = start_launch(session(), *plans[1])
        assert "Another job is watching" in ended(second).message
    assert (ended(first).status, result()) == ("done", "first")
    until(lambda: Runs(session().settings).get(second.id).status.state == "failed")


@pytest.mark.parametrize("step", [-6, -7200, 7200])
def test_a_step_of_this_machines_clock_changes_nothing(ssh_sim, tmp_path, monkeypatch, step):
    monkeypatch.setenv("CLOCK_STEP_FILE", str(tmp_path / "step"))
    args = ["launch", "pod", *NEW, counted(RESULT), "--max-time=1h", *TO_THE_END, "--yes", "--detach"]
    job = seen_running(session().jobs.get(run_cli(*args, fresh=True).stdout.strip()))
    (tmp_path / "step").write_text(str(step))
    after_looks(ssh_sim, job, 10)
    kill_runner(job)  # and one that starts under the wrong date
    run_cli("jobs", "resume", "--yes", fresh=True)
    after_looks(ssh_sim, job, 10)
    go()
    assert (ended(job).status, starts(), events(job)) == ("done", 1, ["run_finished", "stood_down"])


@pytest.mark.parametrize("who", [colleague, same_login])
@pytest.mark.parametrize("command", [["deploy"], ["launch", "--yes", "--detach"]])
def test_another_persons_live_run_is_named_and_needs_force(ssh_sim, who, command):
    ssh_sim.add_node("pod")
    run_cli("run", "pod", "true")
    run_cli("deploy", "pod", counted().replace("=", f"={HOLD}; ", 1), env=who(ssh_sim))
    until(lambda: starts() == 1)
    mine = [command[0], "pod", "--run=true", *command[1:]]
    said = run_cli(*mine, code=1).stderr
    assert ("colleague" in said, "--force" in said) == (True, True)
    assert "running 1/1" in run_cli("logs", "pod", env=who(ssh_sim)).stderr
    run_cli(*mine, "--force")


def test_a_run_of_your_own_from_another_machine_is_named_before_it_is_ended(ssh_sim, tmp_path):
    ssh_sim.add_node("pod")
    run_cli("deploy", "pod", "--run=sleep 600", env=os.environ | {"XDG_STATE_HOME": str(tmp_path / "laptop")})
    named = "begun by owner@example.com: sleep 600"
    assert named in run_cli("launch", "pod", "--run=true", "--dry-run").stdout
    said = run_cli("deploy", "pod", "--run=true")
    assert named in said.stdout + said.stderr


def test_a_run_that_someone_forces_in_ends_the_watch_and_keeps_the_tpu(ssh_sim):
    job = launched(*NEW, counted(), *TO_THE_END)
    run_cli("deploy", "pod", f"--run={RESULT}", "--force", env=same_login(ssh_sim))
    assert "begun by colleague@example.com" in ended(job).message
    assert ("kept" in events(job), ssh_sim.removals, Path("../home-results").exists()) == (True, [], False)


def test_a_spot_tpu_that_a_person_deletes_between_two_looks_stays_deleted(ssh_sim):
    kill_runner(job := launched(*NEW, counted()))
    run_cli("delete", "pod", "--yes", "--force", env=colleague(ssh_sim))
    run_cli("jobs", "resume", "--yes")
    assert "colleague@example.com deleted it" in ended(job).message
    assert (ssh_sim.nodes(), told()["preempted"]) == ([], [])
    assert told()["deleted"] == ["pod was deleted by colleague@example.com."]


def test_with_no_audit_log_a_spot_tpu_that_has_gone_was_preempted(ssh_sim):
    launched(*NEW, counted())
    ssh_sim.fail("permission", "audit", times=None)
    ssh_sim.preempt("pod", outcome="gone")
    until(lambda: starts() == 2)
    assert 0 < len(calls(ssh_sim, "audit")) <= 3


def test_a_recovery_passes_over_a_zone_where_someone_has_taken_the_name(ssh_sim):
    zones = ["us-central1-a", "europe-west4-a"]
    job = launched(
        f"--zone={','.join(zones)}", "--accelerator-type=v2-8", "--spot", counted(), "--when-done=delete"
    )
    theirs = ssh_sim.add_node("pod", zones[1], "v2-8", schedulingConfig=SPOT)
    ssh_sim.fail("stockout", zone=zones[0], times=2)
    ssh_sim.preempt("pod", zones[0])
    until(lambda: starts() == 2)
    go()
    assert (ended(job).status, [node["id"] for node in ssh_sim.nodes()]) == ("done", [theirs["id"]])


def test_a_preset_does_not_take_a_runs_labels(ssh_sim):
    launched(*NEW, "--labels=team=ml", counted())
    save_preset(session(), "same", session().find_one("pod"))
    assert session().settings.presets["same"]["labels"] == {"team": "ml"}


def test_a_deploy_is_not_handed_to_a_launch_that_lies_interrupted(ssh_sim):
    kill_runner(job := launched(*NEW, counted(), "--max-time=1h", "--when-done=delete"))
    run = run_of(job)
    run.update(replace(run.status, clock_from=0))
    run_cli("deploy", "pod", counted())
    run_cli("service", "resume")
    assert ("was kept" in ended(job).message, ssh_sim.removals) == (True, [])
    assert "running 1/1" in run_cli("logs", "pod").stderr


def test_a_launch_whose_run_a_babysitter_has_taken_over_is_not_resumed(ssh_sim):
    job = launched(*NEW, counted(RESULT), *TO_THE_END)
    run_cli("jobs", "cancel", job.id)
    babysitter = seen_running(start_job("babysit", "pod", "--deploy"))
    go()
    ended(babysitter)
    run_cli("jobs", "resume", job.id, "--yes")
    assert (f"Job {babysitter.id} has taken over" in ended(job).message, ssh_sim.removals) == (True, [])
