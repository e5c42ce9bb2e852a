import json
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runs.support import HOUR, V4_8, stored
from tests.support.helpers import run_cli
from tests.support.scenes import SPOT, ZONE, session
from tpu_tui import clock
from tpu_tui.model import Ref
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.spending import spending
from tpu_tui.ops.records import history, uptime
from tpu_tui.ops.records.runs import all_runs_folder
from tpu_tui.text import iso_time

pytestmark = pytest.mark.usefixtures("sim")


def ago(hours):
    return time.time() - hours * HOUR


@pytest.fixture
def look(monkeypatch):
    """Lists the project as if that were some hours ago."""

    def look(hours=0):
        fleet = session().poller().poll()
        with monkeypatch.context() as patch:
            patch.setattr(clock, "_epoch", clock._epoch - hours * HOUR)
            uptime.note_listing(session().settings, fleet)
        return fleet

    return look


def spent(hours=24):
    return spending(session(), RunIndex(session()), ago(hours))


def in_hours(part):
    return round(part.spend.dollars / V4_8, 1), round(part.idle.dollars / V4_8, 1)


def doubts(found):
    return [(each.tpu.name, round((each.ended - each.began) / HOUR, 1)) for each in found.unknown if each.tpu]


def test_a_tpus_time_is_split_between_its_runs_its_idleness_and_the_rest(sim, look):
    sim.add_node(
        "box", createTime=iso_time(ago(10)), schedulingConfig=SPOT, labels={"tpu-tui-owner": "ana_lab"}
    )
    run = stored("box", ago=8, setup=1, hours=2)
    [tpu] = look().nodes
    uptime.note_idle(session().settings, {tpu: (ago(6), ago(2))})  # its first hour is the run's
    found = spent()
    by_run = {key: in_hours(part) for (key,), part in found.by(lambda charge: (charge.run,)).items()}
    assert by_run == {run.id: (3, 1), "": (7, 3)}
    assert {charge.owner for charge in found.charges} == {"ana@lab"}
    assert (in_hours(spent(hours=6).whole), doubts(found)) == ((6, 3), [])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(4, 12), st.integers(0, 1), st.integers(1, 3)), min_size=1, max_size=4))
def test_no_hour_is_counted_twice_or_lost(runs):
    shutil.rmtree(all_runs_folder(), ignore_errors=True)
    up, working = set(), set()
    for began, setup, hours in runs:
        stored("box", ago=began, setup=setup, hours=hours)
        up |= set(range(began - setup - hours, min(began, 10)))
        working |= set(range(began - setup - hours, began - setup))
    assert in_hours(spent(hours=10).whole) == (len(up), len(up - working))


def test_a_tpu_that_went_unseen_is_counted_only_while_it_was_seen(sim, look):
    for name in ("vanished", "deleted"):
        sim.add_node(name, createTime=iso_time(ago(9)), schedulingConfig=SPOT)
    look(6)
    for name in ("vanished", "deleted"):
        sim.remove_node(name)
    history.record(session().settings, "deleted", Ref(ZONE, "deleted"), "Deleted.", when=ago(4))
    look(1)
    found = spent()
    assert {name: in_hours(part)[0] for (name,), part in found.by(lambda c: (c.tpu.name,)).items()} == {
        "deleted": 5,
        "vanished": 3,
    }
    assert doubts(found) == [("vanished", 5)]
    assert [round((each.ended - each.began) / HOUR) for each in found.unknown if not each.tpu][:2] == [18, 5]


def test_a_zone_that_fails_does_not_end_its_tpus(sim, look):
    sim.add_node("box", createTime=iso_time(ago(9)), schedulingConfig=SPOT)
    look(6)
    sim.unreachable.add(ZONE)
    assert look(3).failures
    assert doubts(spent()) == [("box", 6)]
    sim.unreachable.clear()
    look()
    assert (in_hours(spent().whole), doubts(spent())) == ((9, 0), [])


def test_a_tpu_that_can_be_stopped_costs_at_most_what_is_counted(sim, look):
    sim.add_node("box", createTime=iso_time(ago(9)))
    sim.add_node("off", state="STOPPED", createTime=iso_time(ago(9)))
    for event, hours in (("stopped", 7), ("started", 3)):
        history.record(session().settings, event, Ref(ZONE, "box"), "", when=ago(hours))
    look()
    found = spent()
    assert (in_hours(found.whole), found.whole.spend.at_most) == ((5, 0), True)
    assert doubts(found) == [("box", 2), ("box", 3)]


def test_what_has_no_price_or_no_watch_is_named_and_not_guessed():
    stored("new", accelerator_type="v9-8", setup=0.5)
    stored("left", "", ago=5)
    found = spent()
    assert (found.whole.spend.short, doubts(found)) == ("?", [("left", 5), ("new", 1.5)])


def test_a_stored_record_of_uptime_opens_despite_a_torn_line():
    shutil.copytree(Path(__file__).parent / "samples/uptime-1", folder := uptime.folder(session().settings))
    with (folder / "2026-09.jsonl").open("a") as file:
        file.write('\n[1, ["up", 17\n[2, {}]')
    assert in_hours(spending(session(), RunIndex(session()), 1790000000).whole) == (2, 1)


@pytest.mark.slow
def test_cost_has_a_tpu_that_no_listing_saw(sim):
    run_cli("create", "brief", "--zone", ZONE, "--accelerator-type=v4-8", "--yes")
    run_cli("delete", f"{ZONE}/brief", "--yes")
    sim.add_node("pod", type="v4-16", createTime=iso_time(ago(2)))
    found = json.loads(run_cli("cost", "--format=json").stdout)
    assert [row["tpu"] for row in found["rows"]] == ["pod", "brief"]
    assert found["cost"] == pytest.approx(4 * V4_8, rel=0.05)
    assert "no run" in run_cli("cost", "--by=run").stdout
