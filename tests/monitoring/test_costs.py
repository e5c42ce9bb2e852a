"""Estimates, and the settings that override them."""

import pytest

from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput
from tpu_tui.model import Tpu
from tpu_tui.ops.costs import Price, bill_note, burn_rate, cost, price
from tpu_tui.settings import Settings, load_settings
from tpu_tui.storage import config_file, write_atomic


def tpu(type="v4-8", zone="us-central2-b", state="READY", **fields):
    return Tpu("lab", zone, "pod", id="1", state=state, accelerator_type=type, **fields)


def settings_from(text):
    write_atomic(config_file(), text.encode())
    return load_settings()


@pytest.mark.parametrize(
    ("type", "scheduling", "zone", "expected"),
    [
        ("v4-32", "on-demand", "us-central2-b", Price(51.52)),
        ("v6e-8", "on-demand", "europe-west4-a", Price(23.76)),
        ("v3-8", "on-demand", "europe-west4-a", Price(8.8)),
        ("v3-32", "on-demand", "europe-west4-a", Price(32.0)),
        ("v6e-8", "spot", "us-east5-b", Price(11.2264)),
        ("v6e-8", "spot", "europe-west4-a", Price(23.76, at_most=True)),
        ("v5p-8", "flex-start", "us-east5-a", Price(8.4)),
        ("v6e-8", "on-demand", "africa-south1-a", None),
        ("tpu7x-8", "on-demand", "us-central1-c", Price(48.0)),
        ("", "on-demand", "us-central1-c", None),
    ],
)
def test_list_prices(type, scheduling, zone, expected):
    assert price(Settings(), type, scheduling, zone) == expected


def test_only_ready_is_billed_and_unknown_is_not_zero():
    settings = Settings()
    for state in ("STOPPED", "PREEMPTED", "CREATING", "WAITING_FOR_RESOURCES"):
        assert cost(settings, tpu(state=state)) == Price(0)
    assert cost(settings, tpu(state="ACTIVE", kind="queued_resource")) == Price(0)
    assert cost(settings, tpu(state="UNKNOWN")) is None
    fleet = [tpu(), tpu(scheduling="spot"), tpu(state="STOPPED"), tpu("v9-8")]
    assert burn_rate(settings, fleet).short == "≤$25.76/h + 1 unpriced"


@pytest.mark.parametrize(
    "text",
    [
        "[prices]\nv5e = { on_demand = 2, spot = 0.5 }",
        "[prices.V5litepod]\non-demand = 2.0\nSpot = 0.5",
        '[prices]\nv5e = 2\n"v5e-spot" = 0.5',
        'prices = "v5e = $2, v5e.spot=0.5"',
    ],
)
def test_own_prices_as_people_write_them(text):
    settings = settings_from(text)
    assert price(settings, "v5litepod-4", "on-demand", "me-west1-a") == Price(8, own=True)
    assert price(settings, "v5litepod-4", "preemptible", "us-central1-a") == Price(2, own=True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[prices]\nv7 = 1", "one of: v2"),
        ("[prices]\nv4 = { sopt = 1 }", "Did you mean spot"),
        ("[prices]\nv4 = -1", "from 0 to"),
        ("[prices]\nv4 = nan", "a number"),
        ('[prices]\nv4 = "cheap"', "a number"),
        ("[prices]\nv5e = 1\nv5litepod = 2", "set twice"),
        ("prices = 3", "a table"),
        ('free_zones = ["europe"]', "free_zones: 'europe' is not a zone"),
    ],
)
def test_a_bad_price_or_zone_is_named(text, words):
    with pytest.raises(BadInput) as refusal:
        settings_from(text)
    assert words in str(refusal.value) and str(config_file()) in str(refusal.value)


@pytest.mark.smoke
def test_config_set_reaches_the_note():
    assert bill_note(load_settings(), "v4-8", "spot", "us-central2-b", 2) == (
        "Cost: at most $25.76 an hour for 2 x v4-8 while ready "
        "(an estimate from list prices of October 2026; the spot price is not known)."
    )
    run_cli("config", "set", "prices", "v4.spot=1")
    run_cli("config", "set", "prices.v6e", "2.5")
    run_cli("config", "set", "free_zones", "euw4a")
    assert run_cli("config", "get", "prices").stdout == "v4.spot=1,v6e.on-demand=2.5\n"
    settings = load_settings()
    assert "about $4.00 an hour" in bill_note(settings, "v4-8", "spot", "us-central2-b")
    assert "none" in bill_note(settings, "tpu7x-8", "spot", "europe-west4-a")
    assert "unknown" in bill_note(settings, "tpu7x-8", "spot", "europe-west2-a")
