"""Limits from Service Usage, beside the use that the listing shows."""

import json

import pytest

from tests.core.loopback_servers import answering
from tests.support.helpers import run_cli
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.monitoring.quotas import look_up
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings

pytestmark = pytest.mark.slow

SPOT = {"schedulingConfig": {"spot": True}}


def quotas():
    session = Session(load_settings())
    return look_up(session, session.fleet().tpus)


def test_both_limits_apply_and_spot_has_its_own(sim):
    for zone in ("us-east5-a", "us-east5-b"):
        sim.offer(zone, "v6e", "v5litepod")
    sim.set_quota("tpu-v6e-preemptible", 64, "us-east5-a")
    sim.set_quota("tpu-v6e-preemptible", 72, "us-east5")
    sim.set_quota("tpu-v6e", -1, "us-east5-b")
    for metric, limit in {
        "v6e": 512,
        "v5s-litepod-serving": 4,
        "v5s-litepod-preemptible": 1536,
        "v4s-pod": 0,
    }.items():
        sim.set_quota(f"tpu-{metric}", limit)
    sim.add_node("a", "us-east5-a", "v6e-16", **SPOT)
    sim.add_node("b", "us-east5-b", "v6e-32", **SPOT)
    sim.add_node("dead", "us-east5-a", "v6e-16", "PREEMPTED", **SPOT)
    sim.add_node("paid", "us-east5-a", "v6e-8")

    found = quotas()
    room = found.room("v6e-32", "flex-start", "us-east5-a")
    assert (room.limit, room.used, room.region_limit, room.region_used, room.left) == (64, 16, 72, 48, 24)
    assert room.fits("v6e-16") and not room.fits("v6e-32") and not room.fits("v6e-16", count=2)
    assert found.room("v6e-8", "on-demand", "us-east5-a").left == 504
    assert found.room("v6e-8", "on-demand", "us-east5-b").left is None
    assert found.room("v5litepod-8", "on-demand", "us-east5-a").left == 4
    assert found.room("v5litepod-16", "spot", "us-east5-a").left == 1536
    assert found.room("v4-8", "on-demand", "us-central2-b").left == 0
    assert found.room("tpu7x-8", "spot", "us-east5-a") is None

    asked = ["quota", "--accelerator-type", "v6e-32", "--spot", "--format", "json"]
    rows = {row["zone"]: row for row in json.loads(run_cli(*asked).stdout)}
    assert (rows["us-east5-a"]["fits"], rows["europe-west4-a"]["fits"]) == (False, True)
    assert "us-central2-b" not in rows
    [row] = json.loads(run_cli(*asked, "--zone", "us-east5-a").stdout)
    assert row["region_used"] == 48
    shown = run_cli("quota")
    assert "us-east5-a tpu-v6e-preemptible 64 16 72 48 24" in " ".join(shown.stdout.split())
    assert "approximate" in shown.stderr


def test_a_refused_look_up_turns_off_only_quota(sim):
    sim.fail("permission", "quota_limits", times=None)
    assert "serviceusage.quotas.get" in run_cli("quota", code=1).stderr
    run_cli("create", "pod", "--accelerator-type", "v4-8", "--zone", "us-central2-b", "--yes")
    assert sim.node("pod")


def test_with_a_local_tpu_endpoint_google_is_never_asked(sim, monkeypatch):
    monkeypatch.delenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE")
    with pytest.raises(TpuTuiError, match="Quota is off"):
        quotas()
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE", "http://example.invalid/")
    with pytest.raises(TpuTuiError, match="expose your token"):
        quotas()


def test_rates_and_counts_are_not_cores(sim, monkeypatch):
    def metric(name, *units):
        limits = [{"unit": unit, "quotaBuckets": [{"effectiveLimit": str(len(unit))}]} for unit in units]
        return {"metric": f"tpu.googleapis.com/{name}", "consumerQuotaLimits": limits}

    zonal, rate = "1/{project}/{zone}", "1/min/{project}/{zone}"
    listed = [metric("tpu-v3", zonal, rate), metric("requests", rate), metric("queuedResources", zonal)]
    with answering(lambda request: (200, {"metrics": listed})) as port:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_SERVICEUSAGE", f"http://127.0.0.1:{port}/")
        shown = run_cli("quota", "--format=json")
    assert [(row["metric"], row["limit"]) for row in json.loads(shown.stdout)] == [("tpu-v3", len(zonal))]


def test_tpu7x_has_zones_and_a_price_and_its_quota_is_named(sim):
    sim.fail("api_disabled", "quota_limits", times=None)
    shown = run_cli("quota", "--accelerator-type=tpu7x-16", "--format=json")
    rows = {row["zone"]: row for row in json.loads(shown.stdout)}
    assert (rows["us-central1-c"]["cost_per_hour"], rows["us-central1-c"]["fits"]) == (96, None)
    assert "8 chips of Compute Engine's quota: TPUS_PER_TPU_FAMILY" in shown.stderr
