import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.runs.support import V4_8, aged, listed, stored
from tests.support.helpers import run_cli
from tests.support.scenes import ZONE, session
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.records.curves import record_text
from tpu_tui.ops.records.sightings import Sighting, last_sighting
from tpu_tui.storage import cache_dir

pytestmark = pytest.mark.usefixtures("sim")
SAMPLES = Path(__file__).parent / "samples"
# fmt: off
PROMISED = {"id", "name", "tpu", "zone", "accelerator_type", "owner", "state", "reason", "command", "env",
            "commit", "dirty", "attempts", "start_time", "end_time", "cost", "metrics", "results",
            "checkpoints"}
# fmt: on


def rows():
    return RunIndex(session()).rows()


def index_file():
    [path] = (cache_dir() / "runs").iterdir()
    return path


def test_a_row_has_its_cause_its_variables_and_the_cost_of_its_setup_too():
    why = "its run has failed: worker 0 exited with code 1"
    run = stored(
        "lr-0", "failed", setup=0.5, why=why, sweep="lr", swept=("LR", "KEY"), env={"LR": "1", "B": "2"}
    )
    record_text(run.folder, 1, "start", "step 1 loss 3.5\nstep 2 loss 2.5\n")
    [row] = rows()
    assert (row.state, row.reason) == ("failed", "worker 0 exited with code 1")
    assert (row.variables, row.loss, row.seconds(0)) == ("LR=1 KEY=***", 2.5, pytest.approx(3600))
    assert row.cost == pytest.approx(1.5 * V4_8)


def test_a_run_that_is_over_is_read_once_until_its_folder_changes():
    run = stored("one")
    first = rows()
    times = os.stat(run.folder)
    (run.folder / "spec.json").rename(run.folder / "away")
    os.utime(run.folder, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert rows() == first
    (run.folder / "away").rename(run.folder / "spec.json")
    run.update(replace(run.status, outcome="killed"))
    assert [row.state for row in rows()] == ["killed"]
    shutil.rmtree(run.folder)
    assert rows() == []


def test_a_kept_index_sees_new_runs_and_keeps_its_rows():
    stored("old")
    index = RunIndex(session())
    [old] = index.rows()
    stored("new", ago=1)
    new, same = index.rows()
    assert (new.name, same is old) == ("new", True)
    assert index.rows(since=old.ended + 1) == [new]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"finished", b"failed")]
)
def test_a_damaged_index_is_rebuilt(damage):
    stored("one")
    first, whole = rows(), index_file().read_bytes()
    index_file().write_bytes(damage(whole))
    assert (rows(), index_file().read_bytes()) == (first, whole)


def test_new_prices_reach_old_runs(monkeypatch):
    stored("one")
    assert rows()[0].cost == pytest.approx(V4_8)
    monkeypatch.setenv("TPU_TUI_FREE_ZONES", ZONE)
    assert rows()[0].cost == 0


def test_a_run_that_nothing_has_seen_of_late_is_unknown_and_stops_costing():
    stored("stale", "", ago=5)
    stored("fresh", "", ago=0.01)
    stored("no-command", "", command="")
    assert [(row.name, row.state, row.cost) for row in rows()] == [
        ("fresh", "running", 0),
        ("stale", "unknown", 0),
    ]


def test_a_stored_sighting_opens():
    run = stored("one", "")
    shutil.copy(SAMPLES / "seen-1.json", run.folder / "seen.json")
    assert last_sighting(run) == Sighting("ended", "its TPU is gone", 1790000000.0, 1, 1790003600.0)


@pytest.mark.slow
def test_bad_records_are_named_and_hide_no_other():
    good, torn, newer = stored("good\x1b[2J", accelerator_type="v9-8"), stored("torn"), stored("newer")
    record_text(good.folder, 1, "start", "step 1 loss nan\n")
    (torn.folder / "status.json").write_text("{")
    (newer.folder / "spec.json").write_text('{"format": 99}')
    (good.folder.parent / ".DS_Store").touch()
    aged(torn)
    result = run_cli("runs")
    assert (good.id in result.stdout, "\x1b" in result.stdout) == (True, False)
    assert "status.json is damaged" in result.stderr
    assert "written by a newer tpu-tui" in result.stderr
    assert "is damaged" in run_cli("runs", "show", torn.id, code=1).stderr
    [record] = listed()
    assert record.keys() >= PROMISED
    assert (record["cost"], record["commit"], record["metrics"]) == (None, None, {"loss": None})
    assert json.loads(run_cli("runs", "show", good.id[:5], "--format=json").stdout).items() >= record.items()


@pytest.mark.slow
def test_runs_are_listed_with_no_network(sim):
    stored("stale", "", ago=5)
    sim.fail("unauthenticated", times=None)
    result = run_cli("runs", "--format=json")
    assert [each["state"] for each in json.loads(result.stdout)] == [None]
    assert "Cannot look at 1 run" in result.stderr
