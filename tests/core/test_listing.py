import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import run_cli
from tests.support.scenes import SPOT, ZONE, calls, happened, listed, session
from tpu_tui.errors import BadInput
from tpu_tui.fleet.poller import Poller
from tpu_tui.fleet.select import matcher, select
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Tpu
from tpu_tui.settings import full_zone

EU = "europe-west4-a"


@pytest.mark.slow
def test_list_has_the_promised_keys_and_a_queued_row_only_without_a_node(sim):
    sim.add_node("pod", type="v4-32", schedulingConfig=SPOT, health=None)
    sim.add_queued("active", node_id="its-node")
    sim.add_queued("waiting", zone=EU, type="v3-32", state="WAITING_FOR_RESOURCES")
    rows = listed()
    assert list(rows) == ["its-node", "pod", "waiting"]
    assert (
        rows["pod"].items()
        >= {
            "zone": ZONE,
            "project": sim.project,
            "kind": "node",
            "state": "READY",
            "health": None,
            "accelerator_type": "v4-32",
            "runtime_version": "tpu-ubuntu2204-base",
            "scheduling": "spot",
            "workers": 4,
        }.items()
    )
    assert (rows["waiting"]["kind"], rows["its-node"]["queued_resource"]) == ("queued_resource", "active")
    assert len(calls(sim, "list")) + len(calls(sim, "list_queued")) == 2


@pytest.mark.slow
def test_with_no_terminal_the_app_prints_the_list(sim):
    sim.add_node("box-10")
    sim.add_node("box-2")
    assert [line.split()[0] for line in run_cli().stdout.splitlines()] == ["NAME", "box-2", "box-10"]
    assert run_cli("list", "--silent", "--filter", "!10").stdout == "box-2\n"
    assert run_cli("--zone", "euw4a", "list", "--silent").stdout == ""


def test_every_page_is_read(sim):
    sim.max_page_size = 3
    for number in range(10):
        sim.add_node(f"n{number}")
    assert len(session().fleet().tpus) == 10


@pytest.mark.slow
def test_odd_resources_still_show(sim):
    bare = dict.fromkeys(sim.add_node("sample").keys() - {"name", "state"})
    sim.add_node("bare", **bare)
    sim.add_node("future", state=99, brandNewField={"x": 1}, healthDescription="\x1b[2Jgotcha")
    rows = listed()
    assert (rows["bare"]["accelerator_type"], rows["future"]["state"]) == ("", "STATE_99")
    assert json.loads(run_cli("describe", "future", "--format", "json").stdout)["brandNewField"] == {"x": 1}
    assert "\x1b" not in run_cli("describe", "future").stdout
    assert "bare" in run_cli("describe", "bare").stdout


@pytest.mark.slow
def test_an_unreachable_zone_is_reported_and_the_rest_is_printed(sim):
    sim.add_node("near")
    sim.add_node("far", zone=EU, type="v3-8")
    sim.unreachable.add(EU)
    result = run_cli("list", "--silent", code=1)
    assert result.stdout == "near\n"
    assert EU in result.stderr


@pytest.mark.slow
def test_a_bare_name_is_not_deleted_while_a_namesake_could_be_hiding(sim):
    sim.add_node("twin")
    sim.unreachable.add(EU)
    assert "ZONE/NAME" in run_cli("delete", "twin", "--yes", code=1).stderr
    assert not happened(sim, "deleted")
    run_cli("delete", f"{ZONE}/twin", "--yes")
    assert happened(sim, "deleted") == ["twin"]


@pytest.mark.parametrize("wildcard", [True, False])
def test_failed_zones_keep_their_rows_as_stale(sim, wildcard):
    sim.wildcard = wildcard
    sim.add_node("near")
    sim.add_node("far", zone=EU, type="v3-8")
    poller = Poller(session().cloud)
    poller.poll()
    sim.unreachable.add(EU)
    snapshot = poller.poll()
    assert {tpu.name: snapshot.is_stale(tpu) for tpu in snapshot.tpus} == {"near": False, "far": True}
    usual = poller.delay
    sim.fail("outage", times=None)
    snapshot = poller.poll()
    assert [snapshot.is_stale(tpu) for tpu in snapshot.tpus] == [True, True]
    assert poller.delay > usual
    sim.clear_faults()
    sim.unreachable.clear()
    assert not poller.poll().failures
    assert poller.delay == usual


def test_the_fallback_asks_empty_zones_seldom(sim):
    sim.wildcard = False
    sim.add_node("only")
    poller = Poller(session().cloud)
    assert [tpu.name for tpu in poller.poll().tpus] == ["only"]
    before = len(calls(sim, "list"))
    poller.poll()
    poller.poll(also=[EU])
    assert sorted(request.zone for request in calls(sim, "list")[before:]) == [EU, ZONE, ZONE]


@pytest.mark.slow
def test_catalogues(sim):
    assert EU in run_cli("zones").stdout.split()
    types = json.loads(run_cli("types", "--zone", "usc2b", "--format", "json").stdout)
    assert {"zone": ZONE, "accelerator_type": "v4-32", "chips": 16, "runtime": "tpu-ubuntu2204-base"} in types
    assert "tpu-ubuntu2204-base" in run_cli("versions", "--zone", ZONE).stdout
    assert "--zone" in run_cli("types", code=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("args", [["--help"], ["cleanup"], ["release", "0"]])
def test_quick_commands_load_no_heavy_library(args):
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tpu_tui", *args], capture_output=True, text=True
    ).stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"textual", "google", "grpc", "asyncssh", "rich", "requests"}


FLEET = Snapshot(
    (
        Tpu("p", "us-a-b", "box-1", state="READY", health="HEALTHY", labels={"team": "ml"}),
        Tpu("p", "us-a-b", "box-11", state="PREEMPTED"),
        Tpu("p", "us-a-b", "twin", state="READY", health="UNHEALTHY_MAINTENANCE"),
        Tpu("p", EU, "twin"),
        Tpu("p", EU, "7"),
        Tpu("p", EU, "run-7"),
    )
)


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [("1", ["box-1"]), ("7", ["7"]), ("box-*", ["box-1", "box-11"]), ("euw4a/twin", ["twin"])],
)
def test_selecting(pattern, meant):
    assert [tpu.name for tpu in select(FLEET, [pattern])] == meant


@pytest.mark.parametrize(
    ("pattern", "words"), [("twin", f"{EU}/twin, us-a-b/twin"), ("bxo-1", "mean box-1"), ("", "No TPU")]
)
def test_an_unclear_name_is_an_error(pattern, words):
    with pytest.raises(BadInput, match=words):
        select(FLEET, [pattern])


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("state:preempted", ["box-11"]),
        ("health:healthy", ["box-1"]),
        ("health:unhealthy", ["twin"]),
        ("zone:eu !twin", ["7", "run-7"]),
        ("team=ml", ["box-1"]),
        ("label:team", ["box-1"]),
        ("BOX !state:ready,unknown", ["box-11"]),
    ],
)
def test_filtering(query, found):
    assert [tpu.name for tpu in filter(matcher(query), FLEET.tpus)] == found


@given(st.text(st.characters(blacklist_categories=("Z", "C")), min_size=1).filter(lambda w: w[0] != "!"))
def test_negation_is_the_exact_complement(word):
    assert all(matcher(word)(tpu) != matcher(f"!{word}")(tpu) for tpu in FLEET.tpus)


def test_short_zones():
    assert [full_zone(zone) for zone in ("euw4a", "USC1F", "asne1b")] == [
        EU,
        "us-central1-f",
        "asia-northeast1-b",
    ]
    with pytest.raises(BadInput, match="not a zone"):
        full_zone("../x")
