"""The team's runs: what is published, how seldom, and how what others have published is read."""

import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.launch.in_process import SkippingClock
from tests.runs.support import HOUR, V4_8, going, listed, objects, plant, published_ago, stored, team_of
from tests.support.helpers import run_cli
from tests.support.scenes import ZONE, calls, session
from tpu_tui.cloud.team_bucket import LONGEST_RECORD
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.ledger import team
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.published import object_name, text_of
from tpu_tui.ops.ledger.publishing import Publisher
from tpu_tui.ops.ledger.spending import spending
from tpu_tui.ops.records.runs import RunAttempt, Tenure
from tpu_tui.ops.records.sightings import Sighting, note_sighting
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.storage import state_dir
from tpu_tui.text import iso_time

SAMPLES = Path(__file__).parent / "samples"
BEN = "colleague@example.com"


@pytest.fixture(autouse=True)
def ben(sim, monkeypatch):
    """His shell."""
    return team_of(sim, monkeypatch)


def publish(of=None):
    of = of or session()
    Publisher(of, RunIndex(of)).publish()


def by_ben(ben, name, *args, **spec):
    with patch.dict(os.environ, ben):
        run = stored(name, *args, **{"owner": BEN} | spec)
        publish()
    return run


def cost(*args, **options):
    return json.loads(run_cli("cost", "--by=owner", "--format=json", *args, **options).stdout)


def hours(*args):
    return {row["owner"]: round(row["cost"] / V4_8, 1) for row in cost(*args)["rows"]}


def test_each_run_is_shown_once_and_those_from_before_the_setting_only_for_a_month(sim, ben):
    stored("mine", ago=3), stored("ancient", ago=31 * 24 + 2)
    theirs = by_ben(ben, "theirs", "failed", why="its run has failed: worker 0 exited with code 3")
    by_ben(ben, "hosted", ago=5, owner=session().owner)
    assert [row["name"] for row in listed()] == ["mine", "ancient"]
    rows = {row["name"]: row for row in listed("--team")}
    assert (list(rows), len(objects(sim))) == (["theirs", "mine", "hosted", "ancient"], 3)
    assert [row["elsewhere"] for row in rows.values()] == [True, False, True, False]
    shown = [rows["theirs"][key] for key in ("id", "owner", "state", "reason", "command", "cost")]
    assert shown == [theirs.id, BEN, "failed", "worker 0 exited with code 3", "train.py", V4_8]
    assert [row["name"] for row in listed("--team", "--filter=mine elsewhere")] == ["hosted"]
    assert [row["name"] for row in listed("--team", "--since=3h")] == ["theirs", "mine"]
    assert BEN in run_cli("runs", "--team").stdout


def test_nothing_that_was_typed_or_printed_is_published(sim):
    run = stored(
        "lr-0",
        "failed",
        why="its run has failed: worker 1 exited with code 1: KeyError: LEAK in /home/LEAK/x",
        command="login LEAK; python /home/LEAK/train.py --token LEAK --db pg://LEAK@h -c 'LEAK()'",
        env={"NOTE": "LEAK", "LR": "3e-4", "DATA": "/home/LEAK", "HUB": "hf_LEAKLEAKLEAKLEAK"},
        swept=("LR", "DATA", "HUB"),
        folder="LEAK",
        recipe="LEAK",
    )
    run.watch_by("", replace(run.spec.terms, to="/home/LEAK", pull=("LEAK",), checkpoints=("gs://LEAK",)))
    run.update(replace(run.status, brought=("LEAK",), remarks=("LEAK",), diverged="LEAK turned NaN"))
    broken = stored("box", "failed", why="pip said LEAK")
    broken.update(replace(broken.status, attempts=(replace(broken.status.attempts[0], cause="setup"),)))
    publish()
    assert "LEAK" not in repr(sim.storage.by_name["lab"].objects)
    said = {each["name"]: each for each in objects(sim).values()}
    assert said["lr-0"]["swept"] == {"LR": "3e-4", "DATA": "***", "HUB": "***"}
    assert (said["lr-0"]["reason"], said["lr-0"]["script"]) == ("worker 1 exited with code 1", "train.py")
    assert said["box"]["reason"] == "its setup failed"


def test_a_run_with_too_much_to_say_keeps_its_latest_times(sim, ben):
    odd = {f"{'😀' * 99}{n}": "é" * 12 for n in range(50)}
    with patch.dict(os.environ, ben):
        run = stored("spot", ago=101, hours=100, owner=BEN, env=dict(list(odd.items())[:2]), swept=tuple(odd))
        times = [(run.spec.created + n * HOUR / 4, run.spec.created + (n + 1) * HOUR / 4) for n in range(400)]
        attempts = tuple(RunAttempt("s", ZONE, str(t), *t, "preempted") for t in times)
        tenures = tuple(Tenure(str(t), "spot", ZONE, "v4-8", "on-demand", *t) for t in times)
        run.update(replace(run.status, attempts=attempts, tenures=tenures))
        publish()
    [row] = listed("--team")
    assert (row["state"], row["attempts"], round(row["cost"] / V4_8)) == ("finished", 400, 100)
    assert hours("--since=11h") == {BEN: 10}
    assert any("too many attempts" in each["reason"] for each in cost()["unknown"])
    worst = {"😀" * 99 + str(n): "😀" * 99 for n in range(9)}
    assert len(text_of(going("😀" * 99, swept=worst, metrics=worst, sweep="😀" * 99))) <= LONGEST_RECORD


def test_only_a_change_is_written_and_a_record_goes_when_its_run_does(sim):
    run, over = stored("box", "", ago=0.01), stored("over")
    publish(), publish()
    asked = len(sim.requests)
    publish(Session(load_settings(), clock := SkippingClock()))
    assert (len(calls(sim, "upload")), len(sim.requests)) == (2, asked)
    note_sighting(run, Sighting("finished", "", clock.now(), 1))
    shutil.rmtree(over.folder)
    publish()
    assert [(each["name"], each["state"]) for each in objects(sim).values()] == [("box", "finished")]


@pytest.mark.parametrize("fault", ["outage", "lost_reply", "lost_request", "rate_limit", "misshapen"])
def test_what_a_fault_kept_back_is_published_later(sim, fault):
    run = stored("box", "", ago=0.01)
    sim.fail(fault, "storage", times=None)
    with pytest.raises(TpuTuiError):
        publish()
    note_sighting(run, Sighting("failed", "", time.time(), 1))
    assert "The team has yet to see" in run_cli("runs").stderr
    sim.clear_faults()
    assert "The team" not in run_cli("runs").stderr
    assert [each["state"] for each in objects(sim).values()] == ["failed"]


def test_a_write_that_arrives_late_cannot_replace_a_newer_one(sim):
    run = stored("box", "", ago=0.01)
    sim.fail("lost_request", "upload")
    with pytest.raises(TpuTuiError):
        publish()
    publish()
    [running] = [each.data["generation"] for each in sim.storage.by_name["lab"].objects.values()]
    note_sighting(run, Sighting("finished", "", time.time(), 1))
    shutil.rmtree(state_dir() / "published")
    publish()
    conditions = [request.query["ifGenerationMatch"] for request in calls(sim, "upload")]
    assert conditions == ["0", "0", "0", running]  # so each would now be refused
    assert [each["state"] for each in objects(sim).values()] == ["finished"]


def test_read_only_mode_reads_and_no_bucket_asks_nothing(sim, ben, monkeypatch):
    by_ben(ben, "theirs"), stored("mine")
    assert (len(listed("--team", "--read-only")), len(objects(sim))) == (2, 1)
    monkeypatch.delenv("TPU_TUI_TEAM_BUCKET")
    sim.requests.clear()
    assert "tpu-tui team setup gs://BUCKET" in run_cli("runs", "--team", code=2).stderr
    run_cli("runs"), run_cli("cost"), run_cli("status"), run_cli("runs", "show", "theirs", code=2)
    assert calls(sim, "list_objects") == calls(sim, "upload") == []


def test_a_colleagues_run_can_be_shown_and_nothing_else(sim, ben):
    run = by_ben(ben, "theirs", "failed")
    shown = run_cli("runs", "show", run.id[:4])
    assert all(each in shown.stdout for each in (BEN, "train.py", "failed", "$12.88", "ATTEMPT"))
    record = json.loads(run_cli("runs", "show", "theirs", "--format=json").stdout)
    assert (record["terms"], [each["cause"] for each in record["attempt_history"]]) == (None, ["failed"])
    for command in (["runs", "rerun", "-y"], ["runs", "cancel", "-y"], ["logs", "--run"]):
        assert f"is {BEN}'s, on another machine" in run_cli(*command, run.id, code=1).stderr
    assert "There is no run 'nobodys'." in run_cli("runs", "show", "nobodys", code=2).stderr


def test_a_name_means_our_own_run_and_never_a_guess_among_others(sim, ben):
    by_ben(ben, "lr-0", sweep="lr", job="b"), by_ben(ben, "lr-0", sweep="lr", job="c", owner="cy@lab")
    assert "Several people have a run 'lr'" in run_cli("runs", "show", "lr", code=2).stderr
    mine = stored("lr-0", ago=9, sweep="lr", job="a")
    assert mine.id in run_cli("runs", "show", "lr").stdout
    plant(sim, object_name(mine.id, time.time()), text_of(going("impostor")))
    assert [row["name"] for row in listed("--team")] == ["lr-0"] * 3


def test_a_silent_watchers_run_is_unknown_and_billed_no_further(sim):
    for name, silence in (("alive", 0.1), ("dead", 2)):
        status = going(name, owner=f"{name}@lab", job=name, ago=5, until=time.time() - silence * HOUR)
        published_ago(sim, plant(sim, object_name(name, status.created), text_of(status)), silence)
        queued = replace(status, name=f"{name}-q", state="waiting", open=False, stays=(), attempts=())
        published_ago(sim, plant(sim, object_name(queued.name, status.created), text_of(queued)), 5)
    rows = {row["name"]: (row["state"], row["watched"]) for row in listed("--team")}
    assert rows == {
        "alive": ("running", True),
        "alive-q": ("waiting", True),
        "dead": (None, False),
        "dead-q": (None, False),
    }
    assert "its watcher has gone silent" in run_cli("runs", "--team").stdout
    assert hours() == {"alive@lab": 5, "dead@lab": 3}
    assert [each["tpu"] for each in cost()["unknown"] if each["tpu"]] == ["dead"]


def test_a_tpus_time_counts_once_and_only_within_the_period(sim, ben):
    sim.add_node("box", createTime=iso_time(time.time() - 10 * HOUR))
    by_ben(ben, "box", ago=8, setup=1, hours=3)
    stored("other", ago=3, hours=2)
    assert hours() == {None: 6, BEN: 4, "ana@lab": 2}
    assert [round(row["idle_seconds"] / HOUR) for row in cost()["rows"]] == [0, 1, 0]
    assert hours("--since=5h") == {None: 4, BEN: 1, "ana@lab": 2}

    sim.fail("outage", "storage", times=None)
    assert hours() == {None: 10, "ana@lab": 2}
    assert "bucket cannot be read" in cost()["unknown"][0]["reason"]
    partial = run_cli("runs", "--team", code=1)
    assert ("other" in partial.stdout, "only this machine's runs" in partial.stderr) == (True, True)


def test_what_cannot_be_read_is_an_unknown_run_and_the_rest_is_text(sim):
    good, now = json.loads(text_of(going("x"))), time.time()
    odd = {
        "cut": '{"format":1,"na',
        "empty": "",
        "newer": json.dumps(good | {"format": 2, "state": "finished"}),
        "huge": json.dumps(good | {"created": 1e300}),
        "refund": json.dumps(good | {"cost": -5}),
        "../../x": json.dumps(good),
    }
    for name, text in odd.items():
        plant(sim, object_name(name, now), text)
    plant(sim, "runs/", "")
    plant(sim, object_name("loud", now), json.dumps(good | {"name": "\x1b]0;[b]\n" + "x" * 5000}))
    rows = listed("--team")
    assert [row["state"] for row in rows if row["id"] != "loud"] == [None] * len(odd)
    assert not any("/" in row["id"] for row in rows)
    printed = run_cli("runs", "--team").stdout + run_cli("runs", "show", "newer").stdout
    assert ("\x1b" in printed, "x" * 99 in printed, "from a newer tpu-tui" in printed) == (False, False, True)
    assert sum("is left out" in each["reason"] for each in cost()["unknown"]) == len(odd)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text() | st.sampled_from(["v4-²", "v4-0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_value_anywhere_in_a_record_leaves_a_row_and_a_sum(sim, data):
    record = json.loads((SAMPLES / "published-1.json").read_text())
    holder = data.draw(
        st.sampled_from([record, record["stays"][0], record["stays"][0][5][0], *record["attempts"]])
    )
    holder[data.draw(st.sampled_from(list(holder if holder is record else range(len(holder)))))] = data.draw(
        VALUES
    )
    plant(sim, object_name("odd", 1e9), json.dumps(record))
    others = team.TeamRuns(here := session(), index := RunIndex(here))
    assert others.read() is None
    [run] = others.runs()
    json.dumps(run.row.record(), allow_nan=False)
    assert spending(here, index, 0, [run]).whole.spend.dollars >= 0


def test_the_limit_cuts_the_oldest_and_a_later_look_reads_only_what_can_have_changed(sim, monkeypatch):
    for number in range(1001):
        status = replace(going(f"r{number}", ago=number + 0.5), state="finished", watched=number == 30)
        plant(sim, object_name(status.name, status.created), text_of(status))
    others = team.TeamRuns(session(), RunIndex(session()))
    monkeypatch.setattr(team, "MOST_RUNS", 1000)
    others.read()
    assert ({run.row.id for run in others.runs()}, bool(others.cut_at)) == (
        {f"r{n}" for n in range(1000)},
        True,
    )
    sim.storage.by_name["lab"].objects.clear()
    others.read(lately=True)
    assert {run.row.id for run in others.runs()} == {f"r{n}" for n in range(31, 1000)}


def test_the_samples_still_open(sim):
    name = plant(sim, "runs/8209999999-3f9a01bc", (SAMPLES / "published-1.json").read_text())
    [row] = listed("--team")
    shown = [row[key] for key in ("id", "owner", "state", "attempts", "metrics", "env")]
    assert shown == ["3f9a01bc", "ben@lab.org", "finished", 2, {"loss": 2.25}, {"LR": "3e-4"}]
    assert hours("--since=36500d") == {"ben@lab.org": 2}

    stored("mine"), publish()
    [outbox] = (state_dir() / "published").glob("*.json")
    shutil.copy(SAMPLES / "outbox-1.json", outbox)
    publish()
    assert name not in objects(sim)  # it names that run, which has no record here
