"""What people type is read as they mean it, and what has no end is refused by a limit."""

import pytest

from tests.support.helpers import run_cli
from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import Use, fits, matcher, require_answerable, sorted_by
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.launch import axes_in, sweep_members
from tpu_tui.remote.deploys.recipes import read_env_file
from tpu_tui.tomlfile import checked_table, read_toml

ALL_AS = Tpu("p", "us-a-b", "a" * 63)


@pytest.mark.parametrize("query", ["idle", "!Stalled", "zone:us is:watched", "run:failed", "cost>10"])
def test_list_points_to_status_for_what_it_cannot_know(query):
    with pytest.raises(BadInput) as raised:
        require_answerable(query, knows_use=False)
    assert "tpu-tui status --filter" in raised.value.hint and query in raised.value.hint
    require_answerable(query, knows_use=True)


@pytest.mark.parametrize("query", ["exp-*", "a OR b", "NOT a", "state!=READY", "name~^a", "age>1h", "duty<x"])
def test_a_filter_in_another_language_is_refused(query):
    with pytest.raises(BadInput, match="cannot have"):
        require_answerable(query, knows_use=True)


@pytest.mark.slow
def test_a_refused_filter_exits_2_and_a_name_can_still_be_found(sim):
    sim.add_node("idle-box")
    assert "status --filter idle" in run_cli("list", "--filter", "idle", code=2).stderr
    assert "cannot have" in run_cli("status", "--filter", "idle-*", code=2).stderr
    assert run_cli("list", "--silent", "--filter", "name:idle AND state=READY").stdout == "idle-box\n"


def test_a_run_that_ended_sorts_with_those_in_trouble():
    tpus = [Tpu("p", "us-a-b", state) for state in ("running", "ended", "failed")]
    ordered = sorted_by("run", tpus, lambda tpu: Use(run=tpu.name))
    assert [tpu.name for tpu in ordered] == ["failed", "ended", "running"]


def test_a_pattern_that_invites_backtracking_is_answered_or_refused():
    assert not fits(ALL_AS, "*a" * 40 + "b") and fits(ALL_AS, "*a" * 40)
    assert not matcher("*a" * 50_000 + "b")(ALL_AS)
    with pytest.raises(BadInput, match="over 256 characters"):
        fits(ALL_AS, "*a" * 50_000 + "b")


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("(1,4),(2,2)", ["(1,4)", "(2,2)"]),
        ("[1,[2,3]], {'a':1,'b':2}", ["[1,[2,3]]", "{'a':1,'b':2}"]),
        ('''"1,4", '2,2',""''', ["1,4", "2,2", ""]),
        ('["a]","b"],c', ['["a]","b"]', "c"]),
        ("--tags='a,b',--tags=c", ["--tags='a,b'", "--tags=c"]),
        ("it's,isn't", ["it's", "isn't"]),
        ("a),b", ["a)", "b"]),
    ],
)
def test_brackets_and_quotes_hold_commas(listed, values):
    assert [member["V"] for member in sweep_members("s", [f"V={listed}"], None).values()] == values


@pytest.mark.parametrize("listed", ["(1,4),(2,2", "'a,b", "'a),b"])
def test_what_is_never_closed_is_refused(listed):
    with pytest.raises(BadInput, match="never closed"):
        sweep_members("s", [f"V={listed}"], None)


def test_a_sweep_too_large_to_count_is_refused():
    with pytest.raises(BadInput, match="so many"):
        sweep_members("s", [f"V{number}=a,b" for number in range(20_000)], None)


def test_the_forms_one_line_splits_outside_brackets_and_quotes():
    axes = ("LR=1, 2", "OPT=adam(b1=0.9, b2=0.99),sgd", "ARGS='-x  --y=1',-z")
    assert axes_in(" ".join(axes)) == axes
    assert axes_in(" ") == ()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n" + "a." * 20_000 + "b = 1", "line 2: a key has over 32"),
        ("[[" + "a . " * 20_000 + "b]]", "over 32"),
        ("a = { b = 1, " + "'a'.\"b\"." * 20_000 + "b = 1 }", "over 32"),
        ("a = " + "[" * 20_000, "not valid"),
        ("a = 0x" + "f" * 20_000, "not valid"),
        ("a = " + "[" * 200 + "]" * 200, "cannot be"),
        ("b" * 500_000 + " = 1", "unknown key"),
    ],
    ids=range(7),
)
def test_endless_toml_is_refused_in_a_few_words(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BadInput, match=words) as raised:
        checked_table(read_toml(tmp_path / "file"), {"a": str}, "file")
    assert len(raised.value.message) < 500


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a = 1\nb =\xa01", "NO-BREAK SPACE"),
        ("a\u200b = 1", "ZERO WIDTH SPACE"),
        ("a = “b”", "LEFT DOUBLE QUOTATION MARK"),
        ("a = 'é' b", ""),
        ("a =\nb = 1", ""),
    ],
)
def test_a_pasted_character_that_looks_plain_is_named(tmp_path, text, words):
    (tmp_path / "file").write_bytes(text.encode())
    with pytest.raises(BadInput, match="not valid TOML") as raised:
        read_toml(tmp_path / "file")
    assert raised.value.hint.startswith(f"The character there is {words}." if words else "Fix")


def test_dots_in_a_value_are_no_key(tmp_path):
    dots = "a." * 100
    (tmp_path / "file").write_text(f"a = '{dots}'\nb = ['{dots}', \"{dots}\"]\n# {dots}\n")
    assert read_toml(tmp_path / "file") == {"a": dots, "b": [dots, dots]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A=x\n" + "A=${A}${A}\n" * 40, "line 18: this value is over 100 kB"),
        ("A=" + "x" * 90_000 + "\nB=" + "${A}" * 20_000, "line 2: this value is over 100 kB"),
        ("A=" + "x" * 90_000 + "".join(f"\nB{n}=${{A}}" for n in range(20_000)), "line 12: .* over 1 MB"),
        ("A=x" + " " * 900_000 + "y", "over 100 kB"),
    ],
    ids=range(4),
)
def test_an_env_file_cannot_grow_without_end(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BadInput, match=words):
        read_env_file(tmp_path / "file", {})
