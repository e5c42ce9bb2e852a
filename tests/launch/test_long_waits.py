"""What takes hours under the default settings, in moments."""

from tests.launch.in_process import HOUR, hours_until, is_over, launch, watching
from tests.launch.support import LASTS, RESULT, events, is_seen_running, result, run_of
from tests.support.scenes import SPOT, ZONE, calls
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.watch import plan_babysit
from tpu_tui.ops.records.plan import RunPolicy


def test_a_launch_outlasts_a_night_of_stockout_and_says_once_that_it_waits(ssh_sim, here):
    ssh_sim.stockout(ZONE)
    with launch(here, RESULT, pull=("out",), to="../home-results", when_done="delete") as job:
        here.clock.let_pass(3 * HOUR)
        assert events(job) == ["waiting"]
        assert {node["state"] for node in ssh_sim.nodes()} <= {"CREATING"}  # a try may be under way
        # Each try has a wait of 30 to 45 s, and two polls of 3 s.
        assert 3 * HOUR / 51 < len(calls(ssh_sim, "create")) < 3 * HOUR / 29
        ssh_sim.stockout(ZONE, over=True)
        hours_until(here, is_over(job), most=1)
    assert (job.status, result(), ssh_sim.nodes()) == ("done", "one\n", [])


def test_max_time_counts_from_the_first_start_through_a_preemption(ssh_sim, here):
    ssh_sim.stockout(ZONE)
    with launch(here, LASTS, max_time=HOUR, when_done="delete") as job:
        here.clock.let_pass(0.75 * HOUR)
        ssh_sim.stockout(ZONE, over=True)
        hours_until(here, lambda: run_of(job).status.started, most=0.1)
        here.clock.let_pass(0.5 * HOUR)
        ssh_sim.preempt("pod")
        assert 0.3 < hours_until(here, is_over(job), most=1) < 0.7
    assert [attempt.cause for attempt in run_of(job).status.attempts] == ["preempted", "out_of_time"]
    assert ssh_sim.nodes() == []


def test_an_idle_tpu_whose_setup_keeps_failing_is_let_go_within_the_hour(ssh_sim, here, tmp_path):
    with launch(here, LASTS, f"[ ! -e {tmp_path}/gone ]", when_done="delete") as job:
        hours_until(here, lambda: is_seen_running(job), most=1)
        (tmp_path / "gone").touch()
        ssh_sim.preempt("pod")
        assert hours_until(here, is_over(job), most=1) > 0.4
    assert "Setup exited with code 1" in job.detail
    assert (events(job), ssh_sim.nodes()) == (["preempted", "failed", "run_failed", "stood_down"], [])


def test_the_cap_on_recoveries_is_for_a_day(ssh_sim, here):
    ssh_sim.add_node("pod", schedulingConfig=SPOT)
    plan = plan_babysit(Planner(here), here.find(["pod"]), HOUR / 4, RunPolicy())

    def is_back():
        ready = (ssh_sim.node("pod") or {}).get("state") == "READY"
        return ready and not job.refresh().tasks[0].facts.get("recovery")

    def preempt_until_it_gives_up(every, most):
        for count in range(most):
            ssh_sim.preempt("pod")
            hours_until(here, lambda: is_over(job)() or is_back(), most=1)
            here.clock.let_pass(every * HOUR, is_over(job))
            if is_over(job)():
                return count
        return None

    with watching(here, plan) as job:
        assert preempt_until_it_gives_up(every=3, most=14) is None
        assert 4 <= preempt_until_it_gives_up(every=0.25, most=12) <= 6
    assert "12 times in a day" in job.detail
