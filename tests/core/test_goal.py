"""The babysitter's decision, held to its promises over whole histories."""

from dataclasses import replace
from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_tui.ops.babysitting.goal import (
    Rules,
    RunMemory,
    RunObservation,
    RunState,
    World,
    on_started,
    reconcile,
)
from tpu_tui.ops.babysitting.verdict import GONE, Memory, Observation, Policy
from tpu_tui.ops.records.steps import RunPolicy

SETTLE = 90
STATES = ["READY"] * 12 + [None, GONE, "CREATING", "RESTARTING", "STOPPED", "PREEMPTED", "UNKNOWN"]
RUN_POLICIES = st.builds(
    RunPolicy,
    restarts=st.integers(0, 2),
    when_done=st.sampled_from(["keep", "stop", "delete"]),
    max_time=st.sampled_from([None, None, 500.0]),
    pull=st.sampled_from([(), ("out",)]),
)
# Each stretch is the same world for a few looks, or nothing would ever last long enough to settle.
STRETCHES = st.lists(
    st.tuples(
        st.sampled_from(STATES),
        st.sampled_from([*get_args(RunState), "finished", "failed", "running"]),
        st.sampled_from([False] * 7 + [True]),
        st.integers(1, 7),
    ),
    max_size=12,
)


def rules_for(policy, cap=3):
    return Rules(Policy(True, False, cap), policy, True, policy.may_end_runs, SETTLE, 1800)


def history(rules, stretches):
    """Obeys each order as the babysitter would, and yields it with what led to it."""
    memory, run, now, tpus, runs = Memory("tpu-0"), RunMemory(0), 0, 0, 0
    for state, run_state, read_only, looks in stretches:
        for _ in range(looks):
            now += 40
            known = run_state not in ("unknown", "none", "deploying")
            sight = (
                RunObservation(run_state, f"run-{runs}" if known else "")
                if state == "READY"
                else RunObservation()
            )
            world = World(
                Observation(state, f"tpu-{tpus}" if state else "", ours=True), sight, read_only=read_only
            )
            memory, run, order = reconcile(memory, run, world, rules, now)
            yield now, world, run, order
            if order.action in ("stand_down", "dispose"):
                return
            if order.action == "recover":
                memory, tpus = replace(memory, recoveries=(*memory.recoveries, now)), tpus + 1
            elif order.action in ("deploy", "start"):
                run, runs = on_started(run, now), runs + 1
            elif order.action == "collect":
                run = replace(run, collected=True)


@settings(max_examples=400)
@given(RUN_POLICIES, STRETCHES)
def test_no_history_breaks_a_promise(policy, stretches):
    past, failures_restarted = [], 0
    for now, world, run, order in history(rules_for(policy), stretches):
        past.append((now, world, order))
        if world.read_only:
            assert order.action not in ("recover", "deploy", "start")
            assert order.action != "dispose" or policy.when_done == "keep"
        if world.tpu.state is None:
            assert order.action == "wait"
        if order.action in ("deploy", "start"):
            assert world.tpu.state == "READY"
            assert world.run.state != "deploying"
        if order.action == "stand_down":
            assert "the most allowed" in order.reason
        if order.event in ("run_finished", "run_failed"):
            window = [seen for when, seen, _ in past if when >= now - SETTLE and seen.tpu.state is not None]
            assert {seen.tpu.state for seen in window} == {"READY"}
            assert not any(seen.run.state in ("running", "deploying") for seen in window)
        failures_restarted += "has failed" in order.reason and order.event == "run_restarted"
        assert failures_restarted <= policy.restarts
        if order.action == "dispose":
            assert run.outcome
            assert run.collected or world.tpu.state in (GONE, "PREEMPTED")
            assert run.collected or not (run.outcome == "finished" and policy.pull)
        if run.outcome == "out_of_time":
            assert now >= policy.max_time


@given(RUN_POLICIES, STRETCHES)
def test_whatever_came_before_a_finished_run_on_a_calm_tpu_is_wound_up(policy, stretches):
    calm = [("READY", "running", False, 3), ("READY", "finished", False, 12)]
    *_, (_, _, run, order) = history(rules_for(policy, cap=1000), stretches + calm)
    assert (order.action, bool(run.outcome)) == ("dispose", True)


def orders(policy, *stretches):
    looks = [(state, run, False, count) for state, run, count in stretches]
    return [
        order.event or order.action
        for *_, order in history(rules_for(policy), looks)
        if order.event or order.action != "wait"
    ]


def test_a_run_that_exits_0_on_the_notice_of_a_preemption_is_recovered():
    seen = orders(RunPolicy(), ("READY", "running", 1), ("READY", "finished", 2), ("PREEMPTED", "none", 1))
    assert seen == ["recover"]


def test_a_run_that_ended_as_its_tpu_restarted_is_started_again():
    history = [("READY", "finished", 1), ("RESTARTING", "none", 1), ("READY", "finished", 2)]
    assert orders(RunPolicy(), *history) == ["run_restarted"]


def test_without_a_policy_a_crash_on_one_worker_is_told_once_and_nothing_is_killed():
    assert orders(RunPolicy(), ("READY", "crashed", 20)) == ["run_failed"]


def test_preemptions_do_not_use_up_restarts():
    cycle = [("PREEMPTED", "none", 1), ("READY", "none", 1), ("READY", "running", 1)]
    seen = orders(RunPolicy(restarts=1), *cycle, *cycle, ("READY", "crashed", 6), ("READY", "failed", 6))
    assert seen == ["recover", "deploy"] * 2 + ["run_restarted", "run_failed", "collect", "dispose"]


def test_a_stalled_run_is_told_once_each_time():
    history = [("READY", "stalled", 5), ("READY", "running", 1), ("READY", "stalled", 5)]
    assert orders(RunPolicy(), *history) == ["stalled", "stalled"]
