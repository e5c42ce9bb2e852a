"""A stockout that lasts until it is ended."""

from tests.support.helpers import run_cli, until

ZONE = "us-central2-b"


def state(sim, name):
    return sim.queued(name)["state"]["state"]


def test_creates_fail_and_requests_wait_until_it_ends(sim, api):
    sim.add_node("off", state="STOPPED")
    said = run_cli("sim", "stockout", "usc2b", "--accelerator-type", "v4-8").stderr
    assert f"No capacity for v4-8 in {ZONE}" in said
    api.queue("waits")
    assert "no more capacity" in api.finish(api.create("a"))["error"]["message"]
    assert "error" in api.finish(api.call("POST", "nodes/off:start"))
    assert "error" not in api.finish(api.create("other", acceleratorType="v4-16"))
    assert (sim.node("a"), state(sim, "waits")) == (None, "WAITING_FOR_RESOURCES")
    assert "Every zone has capacity" in run_cli("sim", "stockout", ZONE, "--end").stderr
    until(lambda: state(sim, "waits") == "ACTIVE")


def test_a_misspelt_zone_or_type_is_refused(sim):
    assert "no zone us-east9-z" in run_cli("sim", "stockout", "us-east9-z", code=1).stderr
    assert "neither a type" in run_cli("sim", "stockout", ZONE, "--accelerator-type", "v6", code=1).stderr
    assert "Name a zone" in run_cli("sim", "stockout", "", code=2).stderr
