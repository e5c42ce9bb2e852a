import pytest

from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, calls, ended, happened, listed, settings_of, start_job

pytestmark = pytest.mark.slow

QUEUE = ["create", "q", "--zone", ZONE, "--accelerator-type", "v4-8", "--queued"]


def test_waiting_in_the_queue_has_a_row_and_no_deadline(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_WAIT_TIMEOUT", "1")
    with sim.hold("queue"):
        job = start_job(*QUEUE, "--spot", "--node-count=2")
        until(lambda: "in the queue" in job.refresh().detail and job.tasks[0].seconds(0) > 2.5)
        assert (listed()["q"]["state"], listed()["q"]["scheduling"]) == ("WAITING_FOR_RESOURCES", "spot")
    assert ended(job).status == "done"
    assert list(listed()) == ["q-0", "q-1"]


def test_a_failed_request_shows_its_reason_and_retry_clears_it(sim):
    sim.fail("stockout", "create_queued", times=2)
    assert "No capacity" in run_cli(*QUEUE, "--yes", code=1).stderr
    assert "capacity" in listed()["q"]["detail"]
    run_cli(*QUEUE, "--yes", "--replace", "--retry=0.02")
    assert sim.node("q")["state"] == "READY"


def test_a_node_is_deleted_through_its_owner(sim):
    sim.add_queued("owner", node_id="inner")
    run_cli("delete", "inner", "--yes")
    assert (sim.queued("owner"), sim.node("inner"), calls(sim, "delete")) == (None, None, [])
    run_cli("restore", "inner", "--yes")
    assert sim.node("inner")["state"] == "READY"


def test_a_delete_waits_while_it_is_provisioning(sim):
    with sim.hold("create"):
        creating = start_job(*QUEUE)
        until(lambda: sim.queued("q")["state"]["state"] == "PROVISIONING")
        run_cli("jobs", "cancel", creating.id)
        deleting = start_job("delete", "q")
        until(lambda: "PROVISIONING" in deleting.refresh().detail)
        assert not calls(sim, "delete_queued")
    assert (ended(deleting).status, sim.queued("q")) == ("done", None)


def test_one_slice_never_takes_its_siblings_with_it(sim):
    sim.add_queued("ms", node_count=3)
    for verb in ("delete", "recreate"):
        assert "ms-0, ms-2" in run_cli(verb, "ms-1", "--yes", "--force", code=1).stderr
    assert not sim.events
    run_cli("delete", "ms", "--yes")
    assert not sim.nodes()


def test_recreate_keeps_the_request_and_edits_made_since(sim):
    sim.add_queued("q", spot=True, queueingPolicy={"validUntilTime": "2001-01-01T00:00:00Z"})
    sim.update_node("q", labels={"added": "later"})
    before = sim.node("q")
    run_cli("recreate", "q", "--yes")
    assert settings_of(sim.node("q")) == settings_of(before)
    assert "spot" in sim.queued("q")


@pytest.mark.parametrize(
    "fields",
    [
        {"runDuration": {"terminationTime": "2001-01-01T00:00:00Z"}, "provisioningModel": "FLEX_START"},
        {"runDuration": {"maxRunDuration": "1s"}},
        {"guaranteed": {"reserved": True}},
        {"bestEffort": {}},
    ],
)
def test_an_alpha_request_is_not_turned_into_a_full_price_one(sim, fields):
    sim.add_queued("q", **fields)
    assert next(iter(fields)) in run_cli("recreate", "q", "--yes", code=1).stderr


def test_sweep_takes_the_dead_but_not_the_locked_or_babysat(sim):
    for name, state in (
        ("a", "SUSPENDED"),
        ("b", "FAILED"),
        ("locked", "FAILED"),
        ("c", "WAITING_FOR_RESOURCES"),
    ):
        sim.add_queued(name, state=state)
    sim.add_queued("watched", spot=True)
    run_cli("lock", "locked")
    watcher = start_job("babysit", "watched", "--interval=1h")
    until(lambda: len(calls(sim, "get_queued")) >= 4 and watcher.refresh().tasks[0].facts)
    sim.preempt("watched")
    until(lambda: sim.queued("watched")["state"]["state"] == "SUSPENDED")
    said = run_cli("sweep", "--yes").stderr
    assert sorted(happened(sim, "deleted")) == ["a", "b"]
    assert "It is locked" in said
    assert "It is being babysat" in said


def test_naming_one_slice_does_not_give_up_the_whole_place_in_the_queue(sim):
    sim.add_queued("ms", state="WAITING_FOR_RESOURCES", node_count=2)
    assert "other slices" in run_cli("delete", "ms-1", "--yes", code=1).stderr
    run_cli("delete", "ms-0", "ms-1", "--yes")
    assert happened(sim, "deleted") == ["ms"]


@pytest.mark.parametrize("pattern", ["", "1", "nosuch"])
def test_sweep_takes_no_unclear_name(sim, pattern):
    for name in ("a-1", "b-1"):
        sim.add_queued(name, state="SUSPENDED")
    run_cli("sweep", pattern, "--yes", code=2)
    assert not sim.events


def test_the_way_back_names_the_request_and_not_an_older_namesake_of_its_node(sim):
    sim.add_node("n1", type="v4-32")
    run_cli("delete", "n1", "--yes")
    sim.add_queued("q", node_id="n1", spot=True)
    sim.fail("quota")
    hint = run_cli("recreate", "n1", "--yes", code=1).stderr.rpartition("or: tpu-tui ")[2]
    run_cli(*hint.split(), "--yes")
    assert sim.node("n1")["acceleratorType"] == "v4-8"
