"""`logs --run`, and the curve of a watched run."""

import shutil

from tests.launch.support import NEW, counted, events, go, launched, run_of, starts
from tests.support.helpers import run_cli, until
from tests.support.scenes import ended, session
from tpu_tui.ops.records.curves import read_curves, read_latest
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.logs.copies import all_scopes_folder, run_copies


def latest_run():
    runs = Runs(session().settings)
    found = (runs.get(spec.parent.name) for spec in runs.folder.glob("*/spec.json"))
    return max(found, key=lambda run: run.spec.created)


def test_each_attempt_with_its_setup_and_the_curve_outlive_the_tpu(ssh_sim):
    first = "echo step 1 loss 5; echo step 2 loss 4; echo step 3 loss nan"
    train = f"if [ $TPU_RUN_ATTEMPT = 1 ]; then {first}; else echo step 2 loss 3; fi; {counted()[6:]}"
    job = launched(*NEW, "--setup=echo installing $TPU_RUN_ATTEMPT", f"--run={train}", "--when-done=delete")
    until(lambda: read_latest(run_of(job).folder).diverged)
    ssh_sim.preempt("pod")
    until(lambda: starts() == 2)
    go()
    ended(job)
    run = run_of(job)
    assert ssh_sim.nodes() == [] and len(run_copies(session().settings)) == 2
    assert (run.status.diverged, events(job).count("diverged")) == ("loss turned NaN at step 3", 1)

    last, before = (run_cli("logs", "--run", run.id, *flags) for flags in ([], ["--attempt=1"]))
    assert last.stdout == "[0] installing 2\n[0] step 2 loss 3\n[0] training\n"
    assert f"Run {run.id}, attempt 2, on pod" in last.stderr
    assert before.stdout.startswith("[0] installing 1\n[0] step 1 loss 5\n")
    assert "has had 2 attempts" in run_cli("logs", "--run", run.id, "--attempt=3", code=2).stderr

    shutil.rmtree(all_scopes_folder())
    assert "is no longer kept" in run_cli("logs", "--run", run.id, code=1).stderr
    assert read_curves(run.folder) == {"loss": [(1, 5, 1), (2, 3, 2)]}


def test_an_unwatched_runs_log_is_found_behind_later_runs_and_a_failed_setup_is_kept(ssh_sim):
    ssh_sim.add_node("pod")
    run_cli("deploy", "pod", "--run=echo first", "--follow")
    first = latest_run().id
    run_cli("deploy", "pod", "--setup=echo no such package; exit 7", "--run=echo never", code=1)
    broken = latest_run().id
    run_cli("deploy", "pod", "--run=echo third", "--follow")
    assert run_cli("logs", "--run", first, "--follow").stdout == "[0] first\n"
    run_cli("delete", "pod", "--yes")
    failed = run_cli("logs", "--run", broken)
    assert "[0] no such package" in failed.stdout and "exited with code 7. no such package" in failed.stderr
    assert "it was only on the workers" in run_cli("logs", "--run", first, code=1).stderr


def test_a_run_or_a_tpu_must_be_named_and_not_both(ssh_sim):
    for words in ([], ["pod", "--run=a"], ["pod", "--attempt=1"], ["--run=a", "--previous"], ["--run=../x"]):
        assert run_cli("logs", *words, code=2).stderr
