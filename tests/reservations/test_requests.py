"""Unlocking undoes locking, whatever names a queued resource and its nodes go by."""

import json
import time

import pytest
from click.testing import CliRunner

from tests.support.scenes import session
from tpu_tui.cli.main import cli
from tpu_tui.fleet import snapshot
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.ops import locks

WAITING = "WAITING_FOR_RESOURCES"


def run(*args, code=0):
    result = CliRunner().invoke(cli, args, catch_exceptions=False)
    assert result.exit_code == code, result.output


def locked():
    return [held.name for held in session().reservations.all()]


@pytest.mark.parametrize("state", ["ACTIVE", WAITING])
@pytest.mark.parametrize(
    ("shape", "locking", "unlocking"),
    [
        ({"node_count": 3}, "ms", "ms"),
        ({"node_count": 3}, "ms", "m?"),
        ({"node_count": 3}, "ms-1", "ms-1"),
        ({"node_count": 2, "node_id": "part"}, "ms", "us-central2-b/ms"),
        ({"node_id": "inner"}, "ms", "ms"),
        ({"node_id": "inner"}, "ms", "inner"),
        ({"node_id": "inner"}, "inner", "*s"),
    ],
)
def test_unlock_leaves_nothing_even_when_the_request_is_no_longer_listed(
    sim, state, shape, locking, unlocking
):
    sim.add_queued("ms", state=state, **shape)
    sim.add_node("ms-7")
    run("lock", locking, "ms-7")
    assert len(locked()) > 1
    snapshot.remember_listing(session().settings, Snapshot(time=time.time()))
    sent = len(sim.requests)
    run("unlock", unlocking)
    assert locked() == ["ms-7"]
    assert len(sim.requests) == sent


def test_one_slice_can_be_unlocked_and_the_request_goes_with_the_last(sim):
    sim.add_queued("ms", state=WAITING, node_count=2)
    run("lock", "ms")
    run("unlock", "ms-0")
    assert locked() == ["ms", "ms-1"]
    locks.unlock(session(), [session().reservations.all()[1]])
    assert locked() == []
    run("unlock", "ms", code=1)


def test_locks_that_record_no_request_are_unlocked_with_the_one_last_listed(sim):
    sim.add_queued("ms", node_count=2)
    run("lock", "ms")
    for path in session().reservations.folder.glob("*.json"):
        record = json.loads(path.read_text())
        assert (record["format"], record.pop("queued_resource")) == (1, "ms")
        path.write_text(json.dumps(record))
    run("unlock", "ms")
    assert locked() == []
