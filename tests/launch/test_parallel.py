"""A sweep whose runs take turns on a few TPUs."""

import time
from pathlib import Path

import pytest

from tests.launch.in_process import HOUR, hours_until, is_over, launch
from tests.launch.support import HOLD, NEW, NO_CHIPS, TO_THE_END, WAITS, events, stray
from tests.remote.support import listing, write
from tests.support.helpers import run_cli, until
from tests.support.scenes import calls, ended, kill_runner, session, start_job
from tpu_tui.ops.costs import billed_for
from tpu_tui.ops.records.runs import Runs

# Each run records where it ran and what it found there, and waits for its own `go` if there is a `hold`.
RUN = (
    f"{HOLD}; found=$(find . -mindepth 1 | sort | xargs); mkdir ckpt; mkdir -p out/step; touch ckpt/$A; "
    'echo "$found" > out/step/found; echo $A > out/$A; echo $A $TPU_NAME >> {0}/starts; '
    f"while [ -e {{0}}/hold-$A ]; do {WAITS}; sleep 0.05; done; [ $A != bad ]"
)
AFTER_SETUP = "./code.txt ./made-by-setup ./out\n"


def sweep(*flags, values, parallel, run=RUN):
    setup = f"--setup=touch made-by-setup; mkdir -p out; echo $TPU_NAME >> {Path.cwd().parent}/setups"
    each = [f"--each=A={values}", f"--parallel={parallel}"]
    return start_job("launch", "pod", *NEW, setup, f"--run={run.format(Path.cwd().parent)}", *each, *flags)


def lines(name):
    path = Path("..", name)
    return path.read_text().splitlines() if path.exists() else []


def started():
    return [line.split()[0] for line in lines("starts")]


def runs(job):
    found = map(Runs(session().settings).get, job.plan.tasks[0].watch.queue)
    return {run.spec.env["A"]: run for run in found}


def states(job):
    return {value: run.status.state for value, run in runs(job).items()}


def is_running(job, value, all_started):
    """A command begins before its start is recorded."""
    return started() == all_started and states(job)[value] == "running"


def test_runs_take_turns_with_one_setup_for_each_tpu_and_see_nothing_of_one_another(ssh_sim):
    job = sweep(*TO_THE_END, values="a,bad,c,d,e", parallel=2)
    until(is_over(job))
    assert states(job) == {value: "failed" if value == "bad" else "finished" for value in runs(job)}
    assert sorted(started()) == ["a", "bad", "c", "d", "e"]
    assert len(lines("setups")) == len(set(lines("setups"))) <= len(calls(ssh_sim, "create")) <= 2
    for number, value in enumerate(runs(job)):
        home = Path(f"../home-results/pod-{number}/out")
        assert sorted(path.name for path in home.iterdir()) == [value, "step"]
        assert (home / "step/found").read_text() == AFTER_SETUP
    assert (job.succeeded, ssh_sim.nodes()) == (False, [])
    assert any("did not finish (pod-1)" in progress.message for progress in job.tasks)


def test_on_a_tpu_that_stays_what_was_not_fetched_is_set_aside_and_edited_code_is_sent_again(ssh_sim):
    job = sweep(
        "--pull=out", values="a,b", parallel=1, run=f"{RUN}; cat code.txt > out/code; echo $A > code.txt"
    )
    assert ended(job).message.startswith("Finished: 2 runs.")
    first, second = runs(job).values()
    aside = ssh_sim.worker_home("pod-0", 0) / "tpu-tui-set-aside" / first.id / "project"
    assert sorted(path.name for path in aside.iterdir()) == ["ckpt", "code.txt"]
    assert Path(second.spec.terms.to, "out/code").read_text() == "one\n"


def test_a_tpu_that_holds_a_result_which_was_not_fetched_goes_on_but_is_kept_at_the_end(ssh_sim):
    run = f"{HOLD}; if [ $A = a ]; then echo 1 > elsewhere; else echo 2 > out/result; fi"
    job = sweep(*TO_THE_END, values="a,b", parallel=1, run=run)
    assert "left results on it" in ended(job).message
    assert (states(job)["b"], "kept" in events(job)) == ("finished", True)
    assert list(ssh_sim.worker_home("pod-0", 0).glob("tpu-tui-set-aside/*/project/elsewhere"))


def test_no_run_waits_behind_a_tpu_that_quota_does_not_allow(ssh_sim):
    ssh_sim.set_quota("tpu-v4s-pod-preemptible", 8)
    plan = run_cli("launch", "pod", *NEW, "--run=true", "--each=A=1,2,3", "--parallel=2", "--dry-run").stdout
    assert "room for about 1 of the 2 new TPUs" in plan
    assert plan.count("Look every") == plan.count("Cost in all") == 1
    job = sweep(*TO_THE_END, values="a,b,c", parallel=2)
    until(is_over(job))
    assert (job.succeeded, sorted(started()), ssh_sim.nodes()) == (True, ["a", "b", "c"], [])


def test_a_sweep_survives_kill_9_and_a_waiting_run_can_be_cancelled(ssh_sim):
    Path("../hold-b").touch()
    job = sweep(*TO_THE_END, values="a,b,c,d", parallel=1)
    until(lambda: started() == ["a", "b"])
    kill_runner(job)
    runs(job)["c"].ask_to_cancel()
    Path("../hold-b").unlink()
    run_cli("jobs", "resume", job.id, "--yes", "--async")
    ended(job)
    assert states(job) == {"a": "finished", "b": "finished", "c": "cancelled", "d": "finished"}
    assert (started(), len(lines("setups")), ssh_sim.nodes()) == (["a", "b", "d"], 1, [])


def test_an_end_that_a_preemption_puts_in_doubt_is_run_again_and_a_settled_one_is_not(ssh_sim, here):
    for value in "bc":
        Path(f"../hold-{value}").touch()
    terms = {"pull": ("out",), "to": "../home-results", "when_done": "delete"}
    with launch(here, RUN.format(Path.cwd().parent), each=("A=a,b,c",), parallel=1, **terms) as job:
        hours_until(here, lambda: started() == ["a", "b"], most=0.2)
        here.clock.let_pass(0.1 * HOUR)
        Path("../hold-b").unlink()
        until(lambda: is_running(job, "c", ["a", "b", "c"]))  # with no time skipped
        ssh_sim.preempt("pod-0")
        Path("../hold-c").unlink()
        hours_until(here, is_over(job), most=1)
    causes = {value: [each.cause for each in run.status.attempts] for value, run in runs(job).items()}
    assert causes == {"a": ["finished"], "b": ["preempted", "finished"], "c": ["preempted", "finished"]}
    b, c = (runs(job)[value].status.attempts[0] for value in "bc")
    assert b.ended <= c.began  # or both would be billed for the same minutes
    assert (job.succeeded, ssh_sim.nodes()) == (True, [])


@pytest.mark.parametrize(
    ("pull", "setup", "run"),
    [
        ("out", "bash outer.sh", "cat cfg > out/result"),
        ("out", "mkdir -p out; echo $A > out/cfg-$A", "echo $A > out/result"),
        ("out", "mkdir -p ~/big out; ln -sfn ~/big out/ckpt", "echo $A > out/ckpt/$A"),
        ("~/*.txt", "true", "echo $A >> ~/result.txt"),
    ],
)
def test_a_runs_results_are_all_its_own(ssh_sim, pull, setup, run):
    write(Path.cwd(), {"outer.sh": "sh ./inner.sh", "inner.sh": "mkdir -p out; echo $A > cfg"})
    work = [f"--setup={setup}", f"--run={HOLD}; {run}", "--each=A=a,b", "--parallel=1"]
    job = start_job("launch", "pod", *NEW, *work, f"--pull={pull}", *TO_THE_END[1:])
    assert ended(job).status == "done"
    assert set(listing(Path("../home-results/pod-1")).values()) == {"b\n"}


def test_a_run_that_is_killed_by_hand_makes_way_for_the_next(ssh_sim):
    Path("../hold-a").touch()
    Path("../hold-b").touch()
    job = sweep(*TO_THE_END, values="a,b", parallel=1)
    until(lambda: started() == ["a"])
    run_cli("kill", "pod-0")
    until(lambda: started() == ["a", "b"])
    assert (states(job)["a"], Path("../home-results/pod-0/out/a").exists()) == ("killed", True)


def hold(*values):
    for value in values:
        Path(f"../hold-{value}").touch()


def test_a_lock_holds_up_no_run_and_a_stray_only_while_it_lasts(ssh_sim):
    hold("a")
    job = sweep("--pull=out", values="a,b", parallel=1)
    until(lambda: started() == ["a"])
    run_cli("lock", "pod-0")
    with stray(ssh_sim, "pod-0"):
        Path("../hold-a").unlink()
        until(lambda: "the next run waits" in job.refresh().tasks[0].note)
    assert (ended(job).status, started()) == ("done", ["a", "b"])


def test_a_deploy_by_hand_takes_the_tpu_out_of_the_sweep_and_mixes_nothing(ssh_sim):
    hold("b")
    job = sweep(*TO_THE_END, values="a,b,c", parallel=1)
    until(lambda: started() == ["a", "b"])
    run_cli("deploy", "pod-0", "--run=echo mine > out/mine; exec sleep 600")
    assert "2 of this TPU's 3 runs did not finish (pod-1, pod-2)" in ended(job).message
    until(lambda: states(job) == {"a": "finished", "b": "replaced", "c": "failed"})
    assert "mine" not in str(listing(Path("../home-results")))
    assert ("kept" in events(job), len(ssh_sim.nodes())) == (True, 1)


def test_at_the_cap_on_recoveries_the_sweep_ends_and_says_so(ssh_sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_MAX_RECOVERIES_PER_DAY", "1")
    hold("a")
    job = sweep(*TO_THE_END, values="a,b", parallel=1)
    for count in (1, 2):
        until(lambda: is_running(job, "a", ["a"] * count))  # noqa: B023
        ssh_sim.preempt("pod-0")
    assert "the most allowed" in ended(job).message
    assert (job.succeeded, ssh_sim.nodes()) == (False, [])


def test_a_tpu_with_earlier_runs_files_is_not_replaced_for_its_chips(ssh_sim):
    run = f"if [ $A = b ]; then {NO_CHIPS}; fi; {HOLD}; echo $A > model.bin; sleep 0.3"
    ended(job := sweep(values="a,b", parallel=1, run=run))
    assert states(job) == {"a": "finished", "b": "failed"}
    assert list(ssh_sim.worker_home("pod-0", 0).rglob("model.bin"))


def test_a_deleted_tpu_costs_no_more_and_the_last_tpu_answers_for_what_never_ran(ssh_sim):
    hold("a", "b")
    job = sweep(*TO_THE_END, values="a,b,c", parallel=2)
    until(lambda: list(states(job).values()).count("running") == 2)
    run_cli("delete", "pod-0", "--yes")
    until(lambda: job.refresh().tasks[0].status != "running")
    [lost] = [run for run in runs(job).values() if run.status.machine.name == "pod-0"]
    assert billed_for(lost, time.time() + HOUR) == billed_for(lost, time.time())
    runs(job)["c"].ask_to_cancel()
    for value in "ab":
        Path(f"../hold-{value}").unlink()
    until(is_over(job))
    assert "1 of this TPU's 2 runs did not finish (pod-2)" in job.tasks[1].message
