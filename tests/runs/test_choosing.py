import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_tui.errors import BadInput
from tpu_tui.ops.ledger.choosing import grouped, matcher, named, require_answerable, sorted_by
from tpu_tui.ops.ledger.rows import RunRow


def member(run_id, name, state, created, rate, loss, job="j1", **more):
    values = {"sweep": "lr", "job": job, "swept": {"LR": rate}, "env": {"LR": rate}, "cost": created}
    return RunRow(run_id, name, state, "", created, metrics={"loss": loss}, **values | more)


ROWS = [
    member("eeee0001", "lr-1", "finished", 5, "3e-4", 1.5, "j2", rerun_of="bbbb0001"),
    RunRow("dddd0001", "box", "unknown", "", 4, command="python a.py --to=gs://b/c"),
    member("cccc0001", "lr-2", "finished", 3, "1e-2", 2.5),
    member("bbbb0001", "lr-1", "failed", 2, "3e-4", math.nan, diverged="loss is nan"),
    member("bbbb0002", "lr-0", "ended", 1, "1e-3", 9),
    member("aaaa0001", "lr-9", "failed", 0, "1", 3, "j0"),
]


def letters(rows):
    return "".join(row.id[0] for row in rows)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("state:failed", "ba"),
        ("failed", "bba"),
        ("state=unknown", "d"),
        ("LR=0.0003", "eb"),
        ("lr=1e-2,1", "ca"),
        ("lr<1e-3 !diverged", "e"),
        ("loss<=2.5", "ec"),
        ("cost>$2 !rerun", "c"),
        ("!sweep:lr", "d"),
        ("gs://b", "d"),
        ("job:j1 AND LR-2", "c"),
    ],
)
def test_filters(query, expected):
    require_answerable(query)
    assert letters(filter(matcher(query), ROWS)) == expected


@pytest.mark.parametrize(
    "query", ["a OR b", "lr-*", "stat:failed", "state:done", "loss<low", "state!=failed"]
)
def test_a_command_refuses_a_filter_that_could_only_find_nothing(query):
    with pytest.raises(BadInput):
        require_answerable(query)


@given(st.lists(st.sampled_from([*"!<>=:$,. 1e-", "loss", "age", "state", "LR", "nan", "h"])).map("".join))
def test_a_half_typed_filter_finds_the_opposite_of_its_negation(query):
    word = "x" + query.replace(" ", "")
    assert [matcher(word)(row) for row in ROWS] == [not matcher(f"!{word}")(row) for row in ROWS]
    assert all(matcher(query)(row) in (True, False) for row in ROWS)


@pytest.mark.parametrize(
    ("order", "expected"), [("loss", "ecabdb"), ("-loss", "bacedb"), ("LR", "ebbcad"), ("-age", "abbcde")]
)
def test_orders_put_the_unknown_last(order, expected):
    assert letters(sorted_by(order, ROWS)) == expected


def test_a_sweep_sums_up_the_runs_of_one_launch():
    _, alone, sweep, _ = grouped(ROWS)
    assert alone is ROWS[1]
    assert (sweep.state, sweep.reason) == ("failed", "1 failed, 1 ended, 1 finished")
    assert (sweep.best.name, sweep.spend.dollars) == ("lr-2", 6)


def test_a_sweeps_name_is_the_latest_try_of_each_member_of_its_last_launch():
    assert [row.id for row in named(ROWS, ["lr"])] == ["bbbb0002", "eeee0001", "cccc0001"]
    assert letters(named(ROWS, ["lr-1", "j0", "DDDD", "box"])) == "ead"


@pytest.mark.parametrize("word", ["", "bbbb", "eee", "../x"])
def test_no_run_is_guessed(word):
    with pytest.raises(BadInput):
        named(ROWS, [word])
