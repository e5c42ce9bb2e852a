"""The user's own limits, a cancel, hangs, and chips that will not open."""

import subprocess
from pathlib import Path

import pytest

from tests.launch.in_process import HOUR, hours_until, is_over, launch, watching
from tests.launch.support import (
    HOLD,
    LASTS,
    NEW,
    NO_CHIPS,
    RESULT,
    TO_THE_END,
    counted,
    events,
    hold_looks_while_busy,
    is_seen_running,
    launched,
    result,
    run_of,
    starts,
    stray,
)
from tests.support.helpers import need, run_cli, until
from tests.support.scenes import ZONE, ended, session, start_job
from tpu_tui.ops.costs import price, run_cost
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.watch import plan_babysit
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.logs.copies import run_copies

TO_HOME = {"pull": ("out",), "to": "../home-results", "when_done": "delete"}


def is_running(job):
    return lambda: is_seen_running(job)


def causes(job):
    return [attempt.cause for attempt in run_of(job).status.attempts]


def test_max_cost_ends_a_run_through_a_preemption_and_brings_its_results_home(ssh_sim, here):
    rate = price(here.settings, "v4-8", "spot", ZONE).per_hour
    with launch(here, f"{RESULT}; {LASTS}", max_cost=rate / 2, **TO_HOME) as job:
        hours_until(here, is_running(job), most=0.1)
        here.clock.let_pass(0.25 * HOUR)
        ssh_sim.stockout(ZONE)
        ssh_sim.preempt("pod")
        here.clock.let_pass(0.5 * HOUR)  # which costs nothing
        ssh_sim.stockout(ZONE, over=True)
        assert 0.15 < hours_until(here, is_over(job), most=1) < 0.35
    assert "is spent" in job.detail
    assert (result(), ssh_sim.nodes()) == ("one\n", [])
    assert 0.5 <= run_cost(here.settings, run_of(job), here.clock.now() + HOUR).dollars / rate < 0.6


def test_max_cost_is_for_a_whole_sweep_and_ends_those_that_wait(ssh_sim, here):
    rate = price(here.settings, "v4-8", "spot", ZONE).per_hour
    terms = {"max_cost": rate / 2, "when_done": "delete"}
    with launch(here, LASTS, each=("A=1,2,3",), parallel=2, **terms) as job:
        assert 0.2 < hours_until(here, is_over(job), most=1) < 0.4
    runs = [Runs(here.settings).get(each).status for each in job.plan.tasks[0].watch.queue]
    assert sorted((each.outcome, len(each.attempts)) for each in runs) == [
        ("out_of_time", n) for n in (0, 1, 1)
    ]
    assert ssh_sim.nodes() == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-cost=5", "--zone=us-east1-d", "--accelerator-type=v3-8"], "needs a price"),
        (["--max-cost=0", *NEW], "not an amount"),
        (["--max-cost=12,50", *NEW], "not an amount"),
        (["--max-cost=nan", *NEW], "not an amount"),
        (["--stall-timeout=0", *NEW], "above 0"),
        (["--idle-timeout=2h", *NEW], "Add --when-done"),
        (["--parallel=2", *NEW], "is for a sweep"),
    ],
)
def test_a_limit_that_could_not_hold_is_refused(ssh_sim, flags, words):
    ssh_sim.offer("us-east1-d", "v3")
    code = 1 if "price" in words else 2
    assert words in run_cli("launch", "pod", "--run=true", "--dry-run", *flags, code=code).stderr


def test_idle_timeout_waits_for_whoever_is_logged_in_and_fetches_what_they_wrote(ssh_sim, here):
    need("ssh")
    with launch(here, RESULT, idle_timeout=0.25 * HOUR, **TO_HOME) as job:
        hours_until(here, lambda: job.refresh().tasks[0].facts and run_of(job).status.collected, most=0.2)
        Path("../ssh-config").write_text(run_cli("ssh-config", "pod").stdout)
        visit = ["ssh", "-F", "../ssh-config", "pod", "echo two > project/out/result; sleep 3; echo in; cat"]
        with subprocess.Popen(visit, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as login:
            assert login.stdout.readline() == b"in\n"
            here.clock.let_pass(0.5 * HOUR, is_over(job))
            assert len(ssh_sim.nodes()) == 1
        assert 0.24 < hours_until(here, is_over(job), most=1) < 0.35
    assert (job.status, result(), ssh_sim.nodes()) == ("done", "two\n", [])
    assert "waiting" not in events(job)


def test_idle_timeout_ends_a_tpu_that_has_no_run_once_its_chips_are_let_go(ssh_sim, here):
    ssh_sim.add_node("pod")
    terms = RunPolicy(idle_timeout=0.2 * HOUR, when_done="stop")
    with watching(here, plan_babysit(Planner(here), here.find(["pod"]), None, terms)) as job:
        with stray(ssh_sim):
            here.clock.let_pass(0.3 * HOUR, is_over(job))
        assert 0.19 < hours_until(here, is_over(job), most=1) < 0.3
    assert (job.status, ssh_sim.node("pod")["state"]) == ("done", "STOPPED")
    assert "idle for 12m" in job.detail


def test_a_cancel_stops_the_run_fetches_what_there_is_and_lets_the_tpu_go(ssh_sim, here):
    with launch(here, f"{RESULT}; {LASTS}", idle_timeout=HOUR, **TO_HOME) as job:
        hours_until(here, is_running(job), most=0.1)
        here.clock.let_pass(60)
        run_of(job).ask_to_cancel()
        hours_until(here, is_over(job), most=0.1)
    assert (run_of(job).status.state, result(), ssh_sim.nodes()) == ("cancelled", "one\n", [])
    assert job.detail.startswith("Cancelled: ")


def test_a_silent_log_is_a_failed_attempt_with_its_stacks_saved(ssh_sim):
    hangs = f'--run={RESULT}; {HOLD}; echo step 1; [ "$TPU_RUN_ATTEMPT" = 2 ] && exit; {LASTS}'
    hold_looks_while_busy(ssh_sim)
    job = start_job("launch", "pod", *NEW, hangs, "--stall-timeout=1s", "--restarts=1", *TO_THE_END)
    assert (ended(job).status, causes(job)) == ("done", ["stalled", "finished"])
    [told] = [alert["text"] for alert in job.alerts if alert["what"] == "run_restarted"]
    assert "silent for 1s" in told
    assert str(run_of(job).stacks_file(1)) in told
    assert run_of(job).stacks_file(1).read_text()


def test_a_hang_with_no_restart_left_is_stopped_and_not_billed_until_morning(ssh_sim):
    hold_looks_while_busy(ssh_sim)
    job = start_job("launch", "pod", *NEW, f"--run={RESULT}; {LASTS}", "--stall-timeout=1s", *TO_THE_END)
    assert ended(job).message.startswith("Failed: its log was silent for 1s.")
    assert (result(), ssh_sim.nodes()) == ("one\n", [])


def test_a_tpu_whose_chips_do_not_open_is_replaced_once(ssh_sim):
    job = start_job("launch", "pod", *NEW, f"--run={NO_CHIPS}", "--when-done=delete")
    assert (ended(job).status, causes(job)) == ("failed", ["chips", "failed"])
    assert len({attempt.tpu_id for attempt in run_of(job).status.attempts}) == 2
    assert ssh_sim.nodes() == []


@pytest.mark.parametrize("why_not", ["it was there before", "something held them"])
def test_any_other_tpu_is_not_replaced(ssh_sim, why_not):
    if why_not == "it was there before":
        ssh_sim.add_node("pod", schedulingConfig={"spot": True})
    holder = "echo The TPU is already in use by process with pid 7; " * (why_not == "something held them")
    job = start_job("launch", "pod", *NEW, f"--run={holder}{NO_CHIPS}")
    assert (ended(job).status, causes(job)) == ("failed", ["failed"])


@pytest.mark.parametrize("outcome", ["PREEMPTED", "gone"])
def test_a_dropped_connection_prompts_a_look_long_before_the_interval(ssh_sim, outcome):
    job = launched(*NEW, counted(), "--interval=900")
    until(lambda: run_copies(session().settings))  # so its log is being followed
    ssh_sim.preempt("pod", outcome=outcome)
    until(lambda: starts() == 2)
    assert causes(job)[0] == "preempted"


def test_a_cancel_ends_the_wait_for_idleness(ssh_sim):
    job = start_job("launch", "pod", *NEW, f"--run={HOLD}; {RESULT}", "--idle-timeout=2h", *TO_THE_END)
    until(lambda: "idle" in job.refresh().tasks[0].note)
    run_cli("runs", "cancel", job.id, "--yes")
    assert (job.refresh().status, result(), ssh_sim.nodes()) == ("done", "one\n", [])
