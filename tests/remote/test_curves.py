"""A run's stored curve: fed by any reader of its log, each point once, within bounds."""

import random
import shutil
from pathlib import Path

import pytest

from tests.remote.support import notes, status_when
from tests.remote.trainers import TRAINERS, log_of, loss_at
from tests.support.scenes import session
from tpu_tui.model import Tpu, Worker
from tpu_tui.ops.records import curves, history
from tpu_tui.ops.records.curves import Latest, read_curves, read_latest, record_text
from tpu_tui.ops.records.runs import Runs, RunSpec
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers import curve_feed
from tpu_tui.ops.workers.curve_feed import CurveFeed
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import CopyWriter
from tpu_tui.remote.logs.lines import Extent, Piece
from tpu_tui.settings import Settings

SAMPLE = Path(__file__).parent / "samples" / "curve-1.jsonl"
SETTINGS = Settings(project="p")
TPU = Tpu("p", "us-central2-b", "t", id="1", workers=(Worker(0), Worker(1)))


@pytest.fixture
def run():
    return Runs(SETTINGS).create(RunSpec("r1", "t", "deploy", "me", 0, (TPU.zone,), "v4-16"))


def feed():
    return CurveFeed(Session(SETTINGS), TPU)


def piece(whole, start=0, end=None, **facts):
    end = len(whole) if end is None else end
    state, report = "finished" if end == len(whole) else "running", {"tag": {"run": "r1", "attempt": 1}}
    return Piece("1-a", start, whole[start:end], [(end, 5.0)], end, state, report=report, **facts)


def steps(first, last):
    return "".join(f"step {n} loss {1000 - n}\n" for n in range(first, last + 1))


def stored(run):
    return [(point.step, point.value) for point in read_curves(run.folder)["loss"]]


@pytest.mark.parametrize("seed", range(4))
def test_copiers_that_die_at_any_moment_leave_each_point_once(run, seed, monkeypatch):
    """These values have no steps, so one that was read twice would show."""
    chance, whole = random.Random(seed), "".join(f"loss {n}\n" for n in range(1, 301)).encode()
    writer, curve, offset = CopyWriter(SETTINGS, TPU), feed(), 0
    while offset < len(whole):
        monkeypatch.setattr(curve_feed, "SAVE_SECONDS", chance.choice([-1, 10**6]))
        if chance.random() < 0.4:
            curve = feed()
        part = piece(
            whole, max(0, offset - chance.choice([0, 50])), min(len(whole), offset + chance.randint(1, 200))
        )
        curve.take(0, part, writer.add(0, part))
        offset = part.end
    assert stored(run) == [(n, n) for n in range(1, 301)]


def test_a_look_at_the_tail_is_filled_in_by_a_whole_read_and_undone_by_none(run):
    whole = steps(1, 100).encode()
    feed().take(0, piece(whole, whole.index(b"ep 91")))
    assert [step for step, _ in stored(run)] == list(range(92, 101))
    feed().take(0, piece(whole))
    behind = feed()
    behind.take(0, piece(whole, 0, 100))
    behind.close()
    assert [step for step, _ in stored(run)] == list(range(1, 101))


def test_the_curve_is_of_the_worker_that_prints_it_and_goes_on_in_an_emptied_log(run):
    reader, first = feed(), steps(1, 30).encode()
    reader.take(0, piece(b"settings:\n  loss: 0.5\n"))
    reader.take(1, piece(first + b"more", 0, len(first)))
    reader.take(1, piece(steps(31, 32).encode(), emptied=True))
    assert stored(run) == [(n, 1000 - n) for n in range(1, 33)]


def test_the_latest_values_outlast_an_attempt_that_has_printed_none(run):
    record_text(run.folder, 1, "a", log_of(TRAINERS["Levanter"], 100))
    latest = read_latest(run.folder)
    assert latest == Latest({"loss": loss_at(100)}, 100, 120, 120, latest.at)
    record_text(run.folder, 2, "b", "compiling\n")
    assert read_latest(run.folder) == Latest({"loss": loss_at(100)}, 100, 120, None, latest.at)


def test_an_epochs_total_and_time_left_are_not_the_runs(run):
    record_text(run.folder, 1, "a", log_of(TRAINERS["Keras"], 100))
    latest = read_latest(run.folder)
    assert (latest.step, latest.total_steps, latest.seconds_left) == (100, None, None)


def test_many_attempts_stay_small_and_keep_the_whole_curve(run):
    for attempt in range(1, 21):
        record_text(run.folder, attempt, f"s{attempt}", steps(attempt * 400 - 399, attempt * 400 + 50))
    found = read_curves(run.folder)["loss"]
    assert (found[0], found[-1]) == ((1, 999, 1), (8050, -7050, 20))
    assert {point.attempt for point in found} == set(range(1, 21))
    assert (run.folder / curves.FILE).stat().st_size < 50_000


@pytest.mark.parametrize("text", ["", "{", "[]\n[]", '{"format": 1, "step": "x"}\n{}', '{"format": 1}\nnull'])
def test_a_damaged_record_is_empty_and_is_made_again(run, text):
    (run.folder / curves.FILE).write_text(text)
    assert (read_latest(run.folder), read_curves(run.folder)) == (Latest(), {})
    feed().take(0, piece(b"step 1 loss 2"))
    assert stored(run) == [(1, 2)]


def test_a_newer_record_is_left_alone(run):
    (run.folder / curves.FILE).write_text('{"format": 99}\n')
    feed().take(0, piece(b"step 1 loss 2\n"))
    assert (run.folder / curves.FILE).read_text() == '{"format": 99}\n'


def test_the_first_format_opens_and_goes_on(run):
    shutil.copy(SAMPLE, run.folder / curves.FILE)
    latest = read_latest(run.folder)
    assert (latest.json_metrics, latest.step, latest.total_steps) == ({"loss": None, "acc": 0.5}, 3, 9)
    assert latest.diverged == "loss turned NaN at step 3"
    record_text(run.folder, 3, "c", "step 3/9 loss 1\n")
    assert read_curves(run.folder)["loss"] == [(1, 4, 1), (2, 2, 2), (3, 1, 3)]


async def test_reading_an_unwatched_runs_log_stores_its_curve_and_marks_it_once(pair, bench, project):
    command = "for n in 3 2 nan; do echo step $((++i))/9 loss $n acc 0.$i ETA 5m; done"
    await bench.deploy(pair, Recipe(source=project, run=command, plot=("acc",)))
    await status_when(bench, pair, "finished 2/2")
    [folder] = Runs(session().settings).folder.glob("*/spec.json")
    for extent in (Extent(1), Extent(), Extent()):
        await bench.logs(pair, log := LogBuffer(keep_file=False), extent=extent)
    assert read_curves(folder.parent) == {"acc": [(1, 0.1, 1), (2, 0.2, 1), (3, 0.3, 1)]}
    assert read_latest(folder.parent).diverged == "loss turned NaN at step 3"
    assert [event.event for event in history.read(session().settings)].count("diverged") == 1
    assert (notes(log)[0], log.progress.words) == (f"Run {folder.parent.name} on pod", "step 3/9")
