"""Cleaning, keeping and viewing merged output."""

import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.remote.support import printed
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import MAX_LINE, clean, plain

PIECES = [b"\x1b", b"[", b"]", b"31m", b"2J", b"\r", b"\n", b"\x07", b"\xc2\x9b", b"\xff", "é".encode(), b"c"]
OUTPUT = st.lists(st.sampled_from([*PIECES, b"x" * (MAX_LINE - 1)]) | st.binary(max_size=3)).map(b"".join)


def rows(view):
    view.update()
    return [(view[row].line.text, view[row].copies) for row in range(view.first, view.end)]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"\x1b[1;31m[/data/x]\x1b[0m\tok\r", "\x1b[1;31m[/data/x]\x1b[0m\tok"),
        (b"10%\r\x1b[K99%", "99%"),
        (b"\x1bc\x1b[2J\x1b[?1049h\x1b(Ba", "a"),
        (b"\x1b]52;c;c2VjcmV0\x07a\x1b]8;;url\x1b\\b\x1bPq\x1b\\", "ab"),
        ("\x9b2Ja\u202e\x85".encode() + b"\xff", "a\ufffd\ufffd\ufffd"),
    ],
)
def test_only_colours_survive(raw, shown):
    assert clean(raw) == shown


@given(OUTPUT, st.data())
def test_lines_are_safe_and_do_not_depend_on_how_they_arrive(output, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)))))
    whole, pieces = LogBuffer(keep_file=False), LogBuffer(keep_file=False)
    whole.feed(0, output + b"\n")
    for start, end in zip([0, *cuts], [*cuts, len(output)], strict=True):
        pieces.feed(0, output[start:end])
    pieces.feed(0, b"\n")
    assert printed(pieces) == printed(whole)
    assert not re.search("[\x00-\x08\x0a-\x1f\x7f-\x9f]", "".join(map(plain, printed(whole))))


def test_progress_bars_redraw_in_place_for_each_worker_and_stream(log):
    log.feed(1, b"10%\r20%\r")
    log.feed(0, b"\r5%")
    log.feed(1, b"hello\n", "command")
    before = log.changes
    log.feed(0, b"\r6%")
    assert log.changes > before
    assert [(line.worker, line.text) for line in log.unfinished()] == [(0, "6%"), (1, "20%")]
    log.feed(1, b"\n")
    log.finish(0)
    assert (printed(log), log.unfinished()) == (["hello", "20%", "6%"], [])


def test_folding_counts_workers_and_keeps_one_workers_repeats(log):
    folded = log.view(fold=True)
    for worker in range(3):
        log.feed(worker, b"tick\ntick\n" + b"mine %d\n" % worker)
    log.note("next")
    log.feed(3, b"tick\n")
    mine = [(f"mine {worker}", 1) for worker in range(3)]
    assert rows(folded) == [("tick", 3), ("tick", 3), *mine, ("next", 1), ("tick", 1)]
    assert len(log.view()) == 11
    assert rows(log.view([1])) == [("tick", 1), ("tick", 1), ("mine 1", 1), ("next", 1)]
    log.feed(0, b"\x1b[31mMI\x1b[0mNE 2\n")
    assert len(log.view(search="Mine 2")) == 2


def test_a_folded_view_keeps_each_workers_own_order_but_hides_no_late_line(log):
    for worker in range(2):
        log.feed(worker, b"I am %d\nstep 1\nslow %d\nstep 2\n" % (worker, worker), at=100)
    log.feed(0, b"retrying\nstep 3\n", at=101)
    log.feed(1, b"Traceback\nretrying\n", at=4000)
    early = ["I am 0", "I am 1", "step 1", "slow 0", "slow 1", "step 2"]
    assert [text for text, _ in rows(log.view(fold=True))] == [*early, "retrying", "step 3", "Traceback"]


def test_a_workers_line_never_folds_into_a_note_of_ours(log):
    log.note("finished", 0)
    log.feed(1, b"finished\n")
    assert rows(log.view(fold=True)) == [("finished", 1), ("finished", 1)]


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([b"a\n", b"b\n", b"a\nb\na\n"]), st.booleans())))
def test_rows_keep_their_numbers_while_old_lines_fall_off(feeds):
    log = LogBuffer(5, keep_file=False)
    views, seen = [log.view(), log.view(fold=True), log.view([1], search="a")], {}
    for worker, chunk, update in feeds:
        log.feed(worker, chunk)
        for index, view in enumerate(views if update else []):
            view.update()
            assert len(view) <= 5
            for row in range(view.first, view.end):
                line, number, copies = view[row]
                assert log.window[number] == line and 1 <= copies <= 3
                if view is not views[1]:  # a folded row may move up
                    assert (seen.setdefault((index, row), number), view.row_at(number)) == (number, row)
    assert [text for text, _ in rows(views[0])] == printed(log)


def test_memory_stays_flat_and_the_file_has_every_line(tmp_path):
    log = LogBuffer(2000, max_characters=200_000)
    folded, used = log.view(fold=True), []
    tracemalloc.start()
    for step in range(400):
        for worker in range(4):
            log.feed(worker, b"".join(b"\x1b[32m%d\x1b[0m\n" % (step * 20 + n) for n in range(20)) + b"\n")
        folded.update()
        used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(used[300:]) < 1.2 * max(used[50:150])
    log.save(tmp_path / "saved")
    lines = (tmp_path / "saved").read_text().splitlines()
    assert [line for line in lines if re.match(r"\[2\] \d", line)] == [f"[2] {n}" for n in range(8000)]

    log.feed(0, (b"x" * 10_000 + b"\n") * 100)
    assert log.window.end - log.window.first <= 20
    with pytest.raises(TpuTuiError, match="Cannot write"):
        log.save(tmp_path / "no/such/folder")
    log.close()


def test_a_traceback_is_pinned_until_a_worker_exits(log):
    log.feed(4, b"Traceback (most recent call last):\n  File 'x'\n")
    log.feed(0, b"Traceback (most recent call last):\nLater: no\n")
    log.feed(4, b"    boom()\nValueError: nan\nshutting down\n")
    failure = log.first_failure
    assert (failure.worker, failure.text, log.window[failure.number].text) == (4, *["ValueError: nan"] * 2)
    for worker, at in ((0, 20), (4, 10), (1, 30)):
        log.fail(worker, "exited with code 1", at)
    assert (log.first_failure.worker, log.first_failure.reason) == (4, "exited with code 1")
    log.begin("Run 2")
    assert log.first_failure is None
