"""The controller's decision, held to its promises over whole histories."""

import math
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Machine, Status
from tpu_tui.ops.runs.decision import (
    GONE,
    Rules,
    TpuSight,
    World,
    decide,
    judge_tpu,
    on_started,
    with_recovery,
)
from tpu_tui.ops.workers.evidence import RunSight
from tpu_tui.remote.status import Verdict

SETTLE = 90
TPU_STATES = ["READY"] * 14 + [None, GONE, "CREATING", "RESTARTING", "STOPPED", "PREEMPTED", "UNKNOWN"]
RUN_STATES = [
    *("running", "finished", "failed") * 3,
    *("stalled", "crashed", "ended", "lost", "killed", "replaced", "none", "unknown", "deploying"),
]
RARELY = st.sampled_from([False] * 5 + [True])
TERMS = st.builds(
    RunPolicy,
    restarts=st.integers(0, 2),
    when_done=st.sampled_from(["keep", "stop", "delete", "delete"]),
    max_time=st.sampled_from([None, None, 500.0]),
    pull=st.sampled_from([(), ("out",)]),
    stall_timeout=st.sampled_from([None, None, 100.0]),
    idle_timeout=st.sampled_from([None, None, 200.0]),
    max_cost=st.sampled_from([None, None, 700.0]),
)


@dataclass(frozen=True)
class Stretch:
    """The same world for a few looks, or nothing would ever last long enough to settle."""

    tpu: str | None
    run: str
    looks: int
    read_only: bool = False
    namesake: bool = False  # someone else's TPU has the name
    foreign: bool = False  # someone else's start is on the workers
    stray: bool = False  # something that is no run holds the chips
    locked: bool = False
    fetch_fails: bool = False
    unstoppable: bool = False  # the run's work is with a daemon, which outlives our stop
    chipless: bool = False  # the run is at work without them
    some_up: bool = False  # of a dead TPU: one slice lives
    logged_in: bool = False
    cancel_asked: bool = False
    no_chips: bool = False


STRETCHES = st.lists(
    st.builds(
        Stretch,
        st.sampled_from(TPU_STATES),
        st.sampled_from(RUN_STATES),
        st.sampled_from([1, 2, 3, 5, 8, 30]),
        *[RARELY] * 12,
    ),
    max_size=12,
)


def rules_for(terms, cap=3, **others):
    rules = Rules(terms, True, False, True, terms.may_end_runs, cap, 0, SETTLE, 1800)
    return replace(rules, **others)


@dataclass
class Night:
    """Obeys each order as the controller would. It keeps its own record, which the decision never sees."""

    rules: Rules
    status: Status = field(default_factory=lambda: Status(Machine("tpu-0", created_by_run=True), adopts=True))
    now: int = 0
    tpus: int = 0
    starts: int = 0
    failures: int = 0
    stopped: bool = False  # we have ended the run on the workers
    home: bool = False  # its results were fetched after it was last seen at work
    used: int = 0  # when the TPU was last not seen to be idle
    changes: int = 0  # of machine

    def play(self, stretches):
        for stretch in stretches:
            self.stopped = False
            for _ in range(stretch.looks):
                self.now += 40
                world, before = self.world(stretch), self.status
                self.home &= not (world.run.whose == "ours" and world.run.verdict.state == "running")
                self.status, order = decide(self.status, world, self.rules, self.now)
                self.failures *= before.outcome == self.status.outcome
                yield stretch, world, order
                if order.action in ("stand_down", "dispose", "keep"):
                    return
                self.obey(order, stretch)

    def world(self, stretch):
        tpu_id = "theirs" if stretch.namesake and stretch.tpu != GONE else f"tpu-{self.tpus}"
        some_up = stretch.some_up and stretch.tpu == "PREEMPTED"
        tpu = TpuSight(stretch.tpu, tpu_id if stretch.tpu else "", ours=not stretch.namesake, some_up=some_up)
        run = (
            self.sight(stretch) if stretch.tpu == "READY" and tpu_id == self.status.machine.id else RunSight()
        )
        locks = ("ada",) if stretch.locked else ()
        seen = run.verdict
        if not seen.complete or seen.alive or seen.held_by or seen.logged_in or locks:
            self.used = self.now
        world = World(tpu, run, read_only=stretch.read_only, locks=locks, out_of_tries=self.failures >= 8)
        return replace(
            world, cancel_asked=stretch.cancel_asked, spent=self.now, idle_for=self.now - self.used
        )

    def sight(self, stretch):
        if stretch.run in ("deploying", "unknown"):
            return RunSight(deploying=stretch.run == "deploying")
        at_work = stretch.run in ("running", "stalled", "crashed")
        state = {"stalled": "running", "crashed": "failed"}.get(stretch.run, stretch.run)
        if at_work and self.stopped and not stretch.foreign:
            state, at_work = "killed", stretch.unstoppable
        start = "" if state == "none" else "theirs" if stretch.foreign else f"start-{self.starts}"
        holders = ("a process",) * ((at_work and not stretch.chipless) or stretch.stray)
        seen = Verdict(state, start, alive=at_work, complete=True, held_by=holders, used_chips=True)
        silent = 1e6 * (stretch.run == "stalled")
        seen = replace(seen, logged_in=stretch.logged_in, no_chips=stretch.no_chips, silent=silent)
        seen = replace(seen, strays=("a process",) * stretch.stray)
        whose = "" if not start else "foreign" if stretch.foreign else "ours"
        return RunSight(seen, whose, (start,) * (whose == "ours"), "theirs", stalled=stretch.run == "stalled")

    def obey(self, order, stretch):
        if order.action == "change_machine":
            self.status, self.changes = replace(self.status, changed_machine=True), self.changes + 1
        if order.action in ("recover", "change_machine"):
            self.status, self.tpus, self.home = with_recovery(self.status, self.now), self.tpus + 1, False
        elif order.action in ("deploy", "start"):
            self.starts, self.stopped, self.home = self.starts + 1, False, False
            self.status = on_started(self.status, [f"start-{self.starts}"], self.now)
        elif order.action == "try_again" or (order.action in ("fetch", "collect") and stretch.fetch_fails):
            if order.action == "collect" and self.failures >= 8:
                self.status = replace(self.status, collected=True, keep_because="The fetch failed.")
            self.failures += 1
        elif order.action == "fetch":
            self.status, self.home = replace(self.status, fetched=True), True
        elif order.action == "collect":
            self.stopped, self.home, self.failures = self.rules.may_kill, True, 0
            self.status = replace(self.status, fetched=True, collected=True)


@settings(max_examples=600)
@given(TERMS, STRETCHES)
def test_a_tpu_is_ended_only_if_it_is_ours_and_idle_with_its_results_home(terms, stretches):
    night = Night(rules_for(replace(terms, when_done="delete")))
    for stretch, world, order in night.play(stretches):
        if order.action != "dispose" or stretch.tpu == GONE:
            continue
        assert world.tpu.id == f"tpu-{night.tpus}"
        assert not (stretch.locked or stretch.read_only)
        assert night.status.outcome != "replaced"
        assert night.status.outcome != "killed" or (terms.idle_timeout and night.status.idled)
        is_pressed = night.status.outcome == "cancelled" or stretch.cancel_asked or night.now >= 700
        if terms.idle_timeout and stretch.tpu == "READY" and not is_pressed:
            assert night.now - night.used >= terms.idle_timeout
        if stretch.tpu != "PREEMPTED" or stretch.some_up:  # else it has no disks, and no processes
            assert night.home
        if stretch.tpu not in ("PREEMPTED", "STOPPED"):
            assert stretch.tpu == "READY"
            assert stretch.run not in ("unknown", "deploying")
            assert not (stretch.stray or world.run.verdict.alive or world.run.whose == "foreign")


@settings(max_examples=400)
@given(TERMS, STRETCHES)
def test_no_history_breaks_another_promise(terms, stretches):
    night, past, failures_restarted = Night(rules_for(terms)), [], 0
    for _, world, order in night.play(stretches):
        past.append((night.now, world))
        if world.read_only:
            assert order.action not in ("recover", "deploy", "start")
        if world.tpu.state is None:
            assert order.action == "wait"
        if order.action in ("deploy", "start"):
            assert (world.tpu.state, world.tpu.id) == ("READY", night.status.machine.id)
            assert not (world.run.deploying or world.run.whose == "foreign")
        if order.action == "change_machine":
            assert night.changes == 0
            assert not (world.run.verdict.strays or world.locks or world.read_only)
            assert night.status.machine.created_by_run
        if order.event in ("run_finished", "run_failed") and not (
            world.out_of_tries or "silent" in order.reason
        ):
            window = [
                seen for when, seen in past if when >= night.now - SETTLE and seen.tpu.id == world.tpu.id
            ]
            assert {seen.tpu.state for seen in window} == {"READY"}
            assert not any(seen.run.deploying or seen.run.verdict.state == "running" for seen in window)
        if order.event == "run_finished":
            assert (world.run.verdict.state, world.run.whose) == ("finished", "ours")
        failures_restarted += "has failed" in order.reason and order.event == "run_restarted"
        assert failures_restarted <= terms.restarts
        assert len(night.status.recoveries) <= 3
        assert all(attempt.ended for attempt in night.status.attempts[:-1])
        if night.status.outcome == "out_of_time":
            assert night.now >= min(terms.max_time or math.inf, terms.max_cost or math.inf)


@given(TERMS, STRETCHES)
def test_whatever_came_before_a_finished_run_on_a_calm_tpu_is_wound_up(terms, stretches):
    calm = [Stretch("READY", "running", 3), Stretch("READY", "finished", 30)]
    night = Night(rules_for(terms, cap=1000))
    *_, (_, _, order) = night.play(stretches + calm)
    assert order.action in ("dispose", "keep", "stand_down")
    assert night.status.outcome


def orders(terms, *stretches):
    played = Night(rules_for(terms)).play([Stretch(*each) for each in stretches])
    return [order.event or order.action for *_, order in played if order.event or order.action != "wait"]


def test_a_run_that_exits_0_on_the_notice_of_a_preemption_is_fetched_and_recovered():
    history = [("READY", "running", 1), ("READY", "finished", 2), ("PREEMPTED", "none", 1)]
    assert orders(RunPolicy(pull=("out",)), *history) == ["fetch", "recover"]


def test_a_run_with_no_sign_of_success_is_fetched_and_not_restarted():
    assert orders(RunPolicy(restarts=2), ("READY", "ended", 9)) == ["run_failed", "collect", "dispose"]


def test_without_terms_a_crash_on_one_worker_is_told_once_and_nothing_is_killed():
    assert orders(RunPolicy(), ("READY", "crashed", 20)) == ["run_failed"]


def test_preemptions_do_not_use_up_restarts():
    cycle = [("PREEMPTED", "none", 1), ("READY", "none", 2), ("READY", "running", 1)]
    seen = orders(RunPolicy(restarts=1), *cycle, *cycle, ("READY", "crashed", 6), ("READY", "failed", 6))
    assert seen == ["recover", "deploy"] * 2 + ["run_restarted", "run_failed", "collect", "dispose"]


def test_a_stalled_run_is_told_once_each_time():
    history = [("READY", "stalled", 5), ("READY", "running", 1), ("READY", "stalled", 5)]
    assert orders(RunPolicy(), *history) == ["stalled", "stalled"]


DELETE = RunPolicy(pull=("out",), when_done="delete", max_time=500)
WORKING = [Stretch("READY", "running", 1)]
SETTLED = [*WORKING, Stretch("READY", "finished", 4, fetch_fails=True)]


@pytest.mark.parametrize(
    ("history", "last"),
    [
        ([*WORKING, Stretch("READY", "killed", 9)], "keep"),
        ([*WORKING, Stretch("READY", "finished", 30, fetch_fails=True)], "keep"),
        ([*SETTLED, Stretch("READY", "finished", 9, foreign=True)], "keep"),
        ([*SETTLED, Stretch("STOPPED", "none", 30, fetch_fails=True)], "keep"),
        ([*SETTLED, Stretch("PREEMPTED", "none", 1)], "recover"),
        ([*SETTLED, Stretch("READY", "finished", 1, namesake=True)], "wait"),
        ([Stretch("READY", "running", 30, unstoppable=True, chipless=True)], "keep"),
        ([Stretch("READY", "running", 12), Stretch("PREEMPTED", "none", 1, some_up=True)], "collect"),
        ([*SETTLED, Stretch("READY", "finished", 9)], "dispose"),
    ],
)
def test_how_these_histories_end(history, last):
    *_, (_, _, order) = Night(rules_for(DELETE)).play(history)
    assert order.action == last


def test_no_limit_is_applied_by_a_clock_that_google_has_not_confirmed():
    rules, waiting = rules_for(RunPolicy(max_time=60)), World(TpuSight(None), stage="creating", held_up=True)
    assert decide(Status(), replace(waiting, clock_checked=False), rules, 1e6).order.action == "wait"
    assert decide(Status(), waiting, rules, 1e6).order.action == "call_off"


SIGHTS = st.builds(
    TpuSight,
    st.sampled_from(
        [None, GONE, "READY", "REPAIRING", "STOPPED", "DELETING", "PREEMPTED", "SUSPENDED", "NEW"]
    ),
    st.sampled_from("aaab"),
    unhealthy=st.booleans(),
    deleted_by=st.sampled_from(["", "", "ada"]),
    busy=st.booleans(),
    ours=st.booleans(),
)


@given(
    st.booleans(), st.sampled_from([0, 600]), st.lists(st.tuples(SIGHTS, st.integers(1, 4000)), max_size=40)
)
def test_every_recovery_is_justified(interruptible, unhealthy_after, history):
    rules = rules_for(RunPolicy(), interruptible=interruptible, unhealthy_after=unhealthy_after)
    machine, now, last_read = Machine("a"), 0, None
    for sight, elapsed in history:
        now, before = now + elapsed, machine
        machine, order = judge_tpu(machine, sight, rules, now)
        if sight.state is None or sight.busy:
            assert (machine, order.action) == (before, "wait")
            continue
        if order.action == "stand_down":
            return
        if order.action == "recover":
            gone = sight.state == GONE and before.doubt == GONE and interruptible
            sick = sight.state == "READY" and last_read and sight.unhealthy and unhealthy_after
            assert sight.state in ("PREEMPTED", "SUSPENDED") or gone or sick
            assert not sight.deleted_by
            assert gone or sight.id == before.id or sight.ours
        last_read = sight.state


def test_a_start_that_a_cancel_overtook_is_still_the_runs_own():
    going = RunSight(Verdict("running", "late", alive=True, complete=True), "ours", ("late",))
    world = World(TpuSight("READY", "tpu"), going, cancel_asked=True)
    status, order = decide(Status(Machine("tpu"), owed="start"), world, rules_for(DELETE), 1)
    assert (order.action, status.starts, status.attempts[0].cause) == ("collect", ("late",), "cancelled")
