"""`runs` and its subcommands, on runs that really ran."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.launch.support import NEW, RESULT, counted, go, launched, run_of, starts
from tests.runs.support import listed
from tests.support.helpers import run_cli, until
from tests.support.scenes import EVERY_SETTING, ZONE, ended, kill_runner, session, settings_of, start_job
from tpu_tui.storage import state_dir

pytestmark = pytest.mark.slow
SECRET = "hunter2-hunter2"


def states():
    return {row["name"]: row["state"] for row in reversed(listed())}


def results(name):
    return sorted(path.read_text() for path in Path("tpu-tui-results").glob(f"{name}-*/out/result"))


def test_the_failed_runs_of_a_sweep_are_repeated_long_after_their_tpus_and_job_have_gone(ssh_sim):
    run = f'--run={RESULT}; echo "$LR $FIX ${{#HF_TOKEN}}" >> out/result; [ $LR = 1 -o -n "$FIX" ]'
    terms = ["--each=LR=1,2,3", "--parallel=2", "--pull=out", "--when-done=delete", "--labels=team=ml"]
    run_cli("launch", "lr", *NEW, run, *terms, "--env=HF_TOKEN=short", "--yes", code=1)
    assert (states(), ssh_sim.nodes()) == ({"lr-0": "finished", "lr-1": "failed", "lr-2": "failed"}, [])
    for gone in ("jobs", "specs", "asked", "deploys"):
        shutil.rmtree(state_dir() / gone, ignore_errors=True)
    Path("code.txt").write_text("edited since\n")

    again = ["runs", "rerun", "lr", "--failed", "--env=FIX=yes", "--yes"]
    assert "HF_TOKEN is not set in this shell" in run_cli(*again, code=2).stderr
    said = run_cli(*again, env=os.environ | {"HF_TOKEN": SECRET}).stderr
    assert ("team=ml" in said, "--spot" in said, SECRET in said) == (True, True, False)
    assert results("lr-1") == ["one\n2  5\n", "one\n2 yes 15\n"]
    new, old = listed("--filter=rerun"), listed("--filter=state:failed")
    assert {row["rerun_of"] for row in new} == {row["id"] for row in old}
    assert (len({row["job"] for row in new}), set(states().values()), ssh_sim.nodes()) == (
        1,
        {"finished"},
        [],
    )
    assert "None of those has failed" in run_cli(*again).stderr
    assert SECRET not in run_cli("runs", "show", new[0]["id"]).stdout + json.dumps(new)

    shutil.rmtree(state_dir() / "code")
    assert f"The code of run {old[0]['id']} is gone" in run_cli("runs", "rerun", old[0]["id"], code=1).stderr


def test_a_deployed_run_ends_unwatched_and_is_repeated_on_a_tpu_like_its_own(ssh_sim):
    first = ssh_sim.add_node("pod", **EVERY_SETTING | {"dataDisks": [], "metadata": {"k": "v"}})
    run_cli("deploy", "pod", counted("exit 3"))
    until(starts)
    assert states() == {"pod": "running"}
    assert "is not over" in run_cli("runs", "rerun", "pod", code=1).stderr
    go()
    until(lambda: states() == {"pod": "failed"})
    run_cli("delete", "pod", "--yes")
    [row] = listed()
    assert (row["state"], "code 3" in row["reason"], bool(row["end_time"])) == ("failed", True, True)

    run_cli("runs", "rerun", row["id"], "--yes", code=1)
    made = settings_of(ssh_sim.node("pod"))
    assert (starts(), made["labels"]["team"]) == (2, "ml")
    assert made | {"labels": {}} == settings_of(first) | {"labels": {}}


def test_an_unwatched_run_is_cancelled_and_one_whose_tpu_went_is_not_guessed_finished(ssh_sim):
    for name in ("pod", "other"):
        ssh_sim.add_node(name)
        run_cli("deploy", name, counted())
    ssh_sim.remove_node("other")
    ssh_sim.add_node("other")  # a namesake
    assert "no terminal" in run_cli("runs", "cancel", "pod", code=2).stderr
    run_cli("--read-only", "runs", "cancel", "pod", "--yes", code=1)
    assert states() == {"pod": "running", "other": "ended"}
    run_cli("runs", "cancel", "pod", "--yes")
    assert json.loads(run_cli("status", "pod", "--format=json").stdout)[0]["run"] == "killed"
    assert [(row["state"], bool(row["end_time"])) for row in listed()] == [
        ("ended", False),
        ("cancelled", True),
    ]
    assert "over already" in run_cli("runs", "cancel", "pod", "--yes", code=1).stderr
    assert "were not saved" not in run_cli("runs", "rerun", "other", "--dry-run").stdout
    ssh_sim.remove_node("other")
    assert "were not saved" in run_cli("runs", "rerun", "other", "--dry-run", code=1).stderr


@pytest.mark.parametrize("watch", ["going", "interrupted", "cancelled while interrupted"])
def test_a_cancel_fetches_and_applies_the_terms_whatever_became_of_the_watch(ssh_sim, watch):
    run = counted().replace("--run=", f"--run={RESULT}; ")
    job = launched(*NEW, run, "--pull=out", "--when-done=delete")
    if watch != "going":
        kill_runner(job)
    if watch.startswith("cancelled"):
        session().jobs.cancel(job)
    [row] = listed()
    assert (row["state"], row["watched"]) == ("running", watch == "going")
    assert "Deletes the TPU" in run_cli("runs", "cancel", job.id, "--yes").stderr
    assert (states(), results("pod"), ssh_sim.nodes()) == ({"pod": "cancelled"}, ["one\n"], [])


def test_status_notes_the_end_of_a_run_whose_watcher_died_and_a_resume_still_fetches(ssh_sim):
    job = launched(*NEW, counted(RESULT), "--pull=out", "--when-done=delete")
    kill_runner(job)
    go()
    until(lambda: run_cli("status") and "finished" in (run_of(job).folder / "seen.json").read_text())
    [row] = listed()
    assert (row["state"], f"jobs resume {job.id}" in row["reason"]) == ("finished", True)
    run_cli("jobs", "resume", job.id, "--yes")
    ended(job)
    assert (results("pod"), listed()[0]["reason"]) == (["one\n"], None)


def test_a_run_whose_tpu_the_user_deletes_says_so():
    job = launched(*NEW, counted())
    run_cli("delete", "pod", "--yes")
    ended(job)
    assert [(row["state"], row["reason"]) for row in listed()] == [("cancelled", "you deleted pod")]


def test_a_queued_run_and_one_that_waits_for_capacity_are_cancelled(ssh_sim):
    ssh_sim.stockout(ZONE)
    job = start_job("launch", "lr", *NEW, counted(), "--each=LR=1,2", "--parallel=1", "--when-done=delete")
    run_cli("runs", "cancel", "lr-1", "--yes")
    assert states() == {"lr-0": "waiting", "lr-1": "cancelled"}
    run_cli("runs", "cancel", "lr", "--yes")
    ended(job)
    assert (set(states().values()), ssh_sim.nodes()) == ({"cancelled"}, [])


def test_a_rerun_on_the_same_tpu_sets_aside_the_only_copy_of_the_first_results(ssh_sim):
    ssh_sim.add_node("pod")
    home = ssh_sim.worker_home("pod", 0)
    run_cli("deploy", "pod", "--run=echo input > data")
    until(lambda: states() == {"pod": "finished"})
    run_cli("deploy", "pod", "--run=mkdir saves && echo $TPU_RUN_ID $(cat data code.txt) > saves/1")
    first = until(lambda: (row := listed()[0])["state"] == "finished" and row["id"])
    assert "tpu-tui-set-aside" in run_cli("runs", "rerun", first, "--yes").stderr
    assert (home / "tpu-tui-set-aside" / first / "project/saves/1").read_text() == f"{first} input one\n"
    assert (home / "project/saves/1").read_text() == f"{listed()[0]['id']} input one\n"


def test_a_rerun_on_a_sweeps_kept_tpu_sees_no_other_members_results(ssh_sim):
    run = "--run=mkdir -p out; echo $LR >> out/result"
    run_cli("launch", "lr", *NEW, run, "--each=LR=1,2", "--parallel=1", "--pull=out", "--yes")
    run_cli("runs", "rerun", "lr-0", "--env=LR=3", "--yes")
    assert (results("lr-0"), results("lr-1"), len(ssh_sim.nodes())) == (["1\n", "3\n"], ["2\n"], 1)


def test_a_failed_member_is_rerun_on_another_tpu_while_its_sweep_goes_on(ssh_sim):
    run = '--run=[ $LR = 2 ] && exec sleep 600; [ -n "$FIX" ]'
    run_cli("launch", "lr", *NEW, run, "--each=LR=1,2", "--parallel=1", "--yes", "--detach")
    until(lambda: states() == {"lr-0": "failed", "lr-1": "running"})
    run_cli("runs", "rerun", "lr", "--failed", "--env=FIX=yes", "--yes")
    assert {(row["name"], row["state"], row["tpu"]) for row in listed()} == {
        ("lr-0", "failed", "lr-0"),
        ("lr-1", "running", "lr-0"),
        ("lr-0", "finished", "lr-1"),
    }
