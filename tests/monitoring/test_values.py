"""Idle times, and words about use in a filter."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import Use, depends_on_use, matcher, sorted_by
from tpu_tui.model import Tpu
from tpu_tui.ops.monitoring.idleness import Seen, after
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.remote.telemetry.sampling import Sample


@pytest.mark.parametrize(
    ("before", "facts", "since"),
    [
        (Seen(), {}, 1000),
        (Seen(), {"last_end": 100}, 100),
        (Seen(), {"last_end": 100, "booted": 400}, 400),
        (Seen(), {"last_end": 100, "touched": 500}, 1000),
        (Seen(), {"last_end": 100, "held": True}, 1000),
        (Seen(600, 600), {"last_end": 100}, 1000),
        (Seen(700, 600, 700), {"last_end": 100}, 700),
        (Seen(700, 0, 700), {"last_end": 900}, 900),
        (Seen(700, 0, 700), {"touched": 900}, 1000),
        (Seen(700, 0, 700), {"idle": False}, None),
    ],
)
def test_idle_time_never_spans_a_sign_of_use(before, facts, since):
    assert after(before, Sample(Activity(1000), **{"idle": True} | facts)).idle_since == since


USES = {
    "crashed": Use("failed", duty=0, idle_seconds=7200, cost_per_hour=12),
    "busy": Use("running", duty=90, watched=True, cost_per_hour=100),
    "hung": Use("running", stalled=True, duty=0, cost_per_hour=0),
    "idle-1": Use(),
}
TPUS = [Tpu("lab", "us-central2-b", name, labels={"run": "b"} if name == "idle-1" else {}) for name in USES]


def use_of(tpu):
    return USES[tpu.name]


@pytest.mark.parametrize(
    ("query", "names", "by_listing"),
    [
        ("run:failed", "crashed", ""),
        ("run:fail,stalled", "crashed hung", ""),
        ("idle", "crashed idle-1", "idle-1"),
        ("is:idle", "crashed", ""),
        ("run:b", "idle-1", "idle-1"),
        ("!watched run:running", "hung", ""),
        ("idle>1h duty<5", "crashed", ""),
        ("cost>=$12 zone:us", "crashed busy", ""),
    ],
)
def test_words_about_use_add_to_what_the_listing_finds(query, names, by_listing):
    assert [tpu.name for tpu in filter(matcher(query, use_of), TPUS)] == names.split()
    assert [tpu.name for tpu in filter(matcher(query), TPUS)] == by_listing.split()
    assert depends_on_use(query) and not depends_on_use("state:ready team=ml")


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("state=READY", "a ab"),
        ("name=a", "a"),
        ("acceleratorType:v4 AND labels.team=ml", "a"),
        ("type=big", "c"),
    ],
)
def test_gclouds_plain_filters_find_what_gcloud_would(query, names):
    ready = Tpu("lab", "us-central2-b", "a", state="READY", accelerator_type="v4-8", labels={"team": "ml"})
    stopped = replace(ready, name="c", state="STOPPED", labels={"type": "big"})
    fleet = [ready, replace(ready, name="ab", labels={}), stopped]
    assert [tpu.name for tpu in filter(matcher(query), fleet)] == names.split()


@given(st.lists(st.sampled_from([*"!<>=:,$.1h ", "idle", "cost", "run", "is"])).map("".join))
def test_any_half_typed_query_and_its_negation_split_the_fleet(query):
    word = "".join(query.split()).lstrip("!") or "idle"
    assert all(matcher(word, use_of)(tpu) != matcher(f"!{word}", use_of)(tpu) for tpu in TPUS)


def test_unknown_sorts_last_both_ways():
    assert [tpu.name for tpu in sorted_by("cost", TPUS, use_of)] == ["hung", "crashed", "busy", "idle-1"]
    assert [tpu.name for tpu in sorted_by("-cost", TPUS, use_of)] == ["busy", "crashed", "hung", "idle-1"]
    with pytest.raises(BadInput, match="Did you mean cost"):
        sorted_by("cots", TPUS, use_of)
