"""No kill and no odd reply doubles a single host or a slice, or leaves a disk, template or policy behind."""

import itertools
import os
import signal
import warnings

import pytest

from tests.support.compute import A, B, carry_out, create, everything, members, plan_of, settings_of
from tests.support.helpers import until
from tests.support.scenes import calls, happened, once_at, session
from tests.support.sweeps import ODDITIES, not_yet_in, striking
from tpu_tui.ops.execution.runner import run_job
from tpu_tui.ops.planning.planner import Planner

pytestmark = pytest.mark.slow
SIZES = {"instance": {"accelerator_type": "v6e-4"}, "slice": {"accelerator_type": "v6e-8", "topology": "2x4"}}
both_kinds = pytest.mark.parametrize("kind", SIZES)


@pytest.fixture(autouse=True)
def brisk(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.001")
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "30")


def counts(sim):
    return {name: len(found) for name, found in everything(sim).items()}


def just_one(kind):
    if kind == "instance":
        return {"instances": 1, "disks": 1}
    return {"instances": 2, "groups": 1, "disks": 2, "templates": 1, "policies": 1}


def killed_then_resumed(sim, plan, nth, until_zone="nowhere"):
    """Kill -9 at the nth chance; None if there were fewer.

    A request is a chance, before and after, if the journal or the cloud has changed since the last.
    """
    mine, runner, states, changes = session(), [], set(), []

    def is_time(request, phase):
        if phase == "after" and request.method != "GET" and request.verb != "list_members":
            changes.append(request)
        journal = job.folder / "events.jsonl"
        states.add((len(changes), journal.exists() and journal.stat().st_size))
        return len(states) > nth and all(change.zone != until_zone for change in changes)

    with once_at(sim, is_time, lambda: os.kill(until(lambda: runner)[0], signal.SIGKILL)) as fired:
        with mine.jobs.created(plan) as (job, _), warnings.catch_warnings(action="ignore"):
            runner.append(os.fork())  # far cheaper than starting Python, and the child never uses our threads
            if runner == [0]:
                try:
                    run_job(mine, job)
                finally:
                    os._exit(0)
        os.waitpid(runner[0], 0)
    if not fired.is_set():
        return None
    assert job.refresh().status == "interrupted"
    with mine.jobs.owning(job):
        run_job(mine, job)
    return job.refresh().tasks[0]


@both_kinds
def test_a_recreate_killed_at_every_request_resumes_to_exactly_one_tpu(sim, kind):
    create(scheduling="spot", labels={"a": "b"}, **SIZES[kind])
    before = settings_of(sim)
    for nth in itertools.count():
        plan = plan_of("recreate")
        sim.events.clear()
        if (result := killed_then_resumed(sim, plan, nth)) is None:
            break
        assert result.status == "done", (nth, result.message)
        assert [event.what for event in sim.events] == ["deleted", "created"], nth
        assert (counts(sim), settings_of(sim)) == (just_one(kind), before), nth
    assert nth > 8


def test_a_slice_killed_on_its_way_past_a_full_zone_leaves_nothing_there(sim):
    sim.fail("stockout", "create_group", zone=A, times=None)
    for nth in itertools.count(6):  # the test above has the requests before the group's
        plan = create(f"t{nth}", zone=f"{A},{B}", run=False, **SIZES["slice"])
        result = killed_then_resumed(sim, plan, nth, until_zone=B)
        if result is None:
            break
        assert (result.status, result.place.zone) == ("done", B), (nth, result.message)
        assert counts(sim) == {part: count * (nth - 5) for part, count in just_one("slice").items()}, nth
    assert nth > 15


@pytest.mark.parametrize("oddity", ODDITIES)
@both_kinds
def test_an_odd_reply_at_any_request_of_a_recreate_leaves_exactly_one_tpu(sim, kind, oddity):
    """A recreate makes every request that a create or a delete does."""
    create(scheduling="spot", **SIZES[kind])
    before, done, struck = settings_of(sim), set(), [None]
    while struck:
        mine, old = session(), members(sim)
        found = mine.find(["t"])
        sim.events.clear()
        with striking(sim, oddity, not_yet_in(done)) as struck:
            result = carry_out(Planner(mine).recreate(found))
        where = (struck, result.message)
        if oddity == "permission" and {"delete_instance", "delete_group"}.intersection(struck):
            assert (result.status, members(sim)) == ("failed", old), where
        else:
            assert (result.status, happened(sim, "created")) == ("done", ["t"]), where
        assert (counts(sim), settings_of(sim)) == (just_one(kind), before), where
    assert {verb for _, verb, _ in done} >= {
        "compute_operation",
        "create_instance" if kind == "instance" else "create_template",
    }


@pytest.mark.parametrize("verb", ["create_policy", "create_template", "create_group", "delete_group"])
def test_a_request_that_was_lost_is_sent_again_with_its_id(sim, verb):
    sim.fail("lost_request", verb)
    assert create(**SIZES["slice"]).status == carry_out(plan_of("delete")).status == "done"
    first, second = (request.query["requestId"] for request in calls(sim, verb))
    assert (first, counts(sim)) == (second, {})
