"""Values, steps, time left and divergence, from what trainers print."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.remote.trainers import OTHER, STEPS, TRAINERS, log_of, loss_at, tqdm
from tpu_tui.remote.logs.traces import MOST_POINTS, Trace, curve


def traced(text, *names, chunk=10**9):
    trace, lines = Trace(names or ("loss",)), text.splitlines(keepends=True)
    for start in range(0, len(lines), chunk):
        trace.feed("".join(lines[start : start + chunk]).encode())
    return trace


def points(*texts, name="loss"):
    attempts = [(number, traced(text, name)) for number, text in enumerate(texts, 1)]
    return [(point.step, point.value) for point in curve(name, attempts)]


def values(text, name="loss"):
    return [value for _, value in points(text, name=name)]


def expected(trainer):
    steps = range(trainer.every, STEPS + 1, trainer.every)
    return [(step - trainer.every + trainer.first, loss_at(step)) for step in steps]


each_trainer = pytest.mark.parametrize("trainer", TRAINERS.values(), ids=TRAINERS)


@each_trainer
def test_a_trainers_curve_has_its_steps_and_nothing_else(trainer):
    assert points(log_of(trainer)) == expected(trainer)


@each_trainer
def test_a_trainers_step_and_time_left(trainer):
    progress = traced(log_of(trainer, 100)).progress
    assert (progress.words if progress else "") == trainer.words


@each_trainer
def test_a_resumed_attempt_takes_the_place_of_the_steps_that_it_repeats(trainer):
    lost = log_of(trainer, 95, lambda step: loss_at(step) if step <= 80 else OTHER)
    assert points(lost, log_of(trainer, first=81)) == expected(trainer)
    assert points(log_of(trainer, 95, lambda step: OTHER), log_of(trainer, 50)) == points(log_of(trainer, 50))


@each_trainer
def test_only_a_training_loss_diverges(trainer):
    others = log_of(trainer).replace(str(OTHER), "nan").split("train metrics")[0]
    assert not traced(others.replace("train loss nan, ", "")).diverged  # a summary of the training does count
    turned = traced(log_of(trainer, loss=lambda step: math.nan if step >= 30 else loss_at(step)))
    assert turned.diverged.startswith("loss turned NaN")
    assert turned.diverged.split()[-1] in ("29", "30")  # PyTorch/XLA counts from 0


def test_evaluation_is_a_curve_of_its_own_at_the_trainings_steps():
    assert points(log_of(TRAINERS["MaxText"]), name="eval_loss") == [(40, 55.5), (80, 55.5), (120, 55.5)]
    for name in ("Hugging Face Trainer", "torchtitan", "Keras", "big_vision", "Levanter"):
        assert points(log_of(TRAINERS[name]), name="val_loss") == [(40, OTHER), (80, OTHER), (120, OTHER)], (
            name
        )


def test_other_names_with_thousands_and_units():
    text = log_of(TRAINERS["torchtitan"], 1) + "step 2 tps: 1,234,567.5, memory: 3GB\nstep 3 tps=10.5k\n"
    assert values(text, "tps") == [10_050, 1_234_567.5, 10_500]
    assert values(text, "memory") == [12.5, 3]
    assert values(log_of(TRAINERS["MaxText"], 1), "TFLOP/s/device") == [167.038]


@given(
    st.floats(),
    st.sampled_from(["{!r}", "{:.4f}", "{:.2e}", "{:E}"]),
    st.sampled_from(
        [
            *("loss {}", "loss={}", '"loss": {}', "Loss: {}", "'loss': '{}'", "train/loss = {}"),
            *("loss \x1b[36m{}\x1b[0m", "loss: tensor({}, grad_fn=<Nll>)", "loss=Array([{}])"),
        ]
    ),
    st.sampled_from(["", "step 10 ", "{", "val_loss 9 ", "eval loss 9, ", "loss_scale=8 ", "aux loss 9, "]),
    st.sampled_from(["", ",", "}", ".", "  lr 1e-3", " val_loss=9"]),
)
def test_a_printed_value_reads_back(value, spelling, form, before, rest):
    printed = spelling.format(value)
    [found] = values(before + form.format(printed) + rest)
    assert math.isnan(found) if math.isnan(value) else found == float(printed)


WORDS = [*"0159/.,:= \n\r[]<|%k", "loss", "step", "epoch", "eta", "nan", "it", "val", "━", "1e999", "9" * 400]


@given(st.text() | st.lists(st.sampled_from(WORDS)).map("".join), st.text(min_size=1, max_size=5))
def test_any_text_and_name_give_points_in_order(text, name):
    for each in (name, "loss"):
        steps = [step for step, _ in points(text, text, name=each)]
        assert steps == sorted(set(steps))


@pytest.mark.parametrize(
    "line",
    [
        *("val_loss 2", "glossy 2", "loss info", "loss 2x", "loss2", "loss.py 12", "loss 1.2.3", "loss:"),
        *("Final loss: 2", "best loss inf", "Test set: Average loss: 2", "[Hyperparameters] {'loss': 2}"),
    ],
)
def test_other_words_are_no_loss(line):
    assert values(line) == []


@pytest.mark.parametrize(
    "text",
    [
        "nan_check: True\nloss_nan_check=1\ncheck_loss: nan\nloss_scale: inf\nloss: nan_safe\nloss info\n",
        "config:\n  loss: inf\n  clip: inf\nstep 1 loss 2\n",
        "step 1 loss 2\nstep 1 best loss: inf\nwill stop if loss is nan\nValidation: loss nan\n",
        "step 1 loss 2 grad_norm nan aux loss nan\nstep 2 loss 1 loss scale inf\n",
        "Epoch 0: 0%| | 0/9 [00:00<?, ?it/s, loss=nan]\rEpoch 0: 11%| | 1/9 [00:01<00:08, 1it/s, loss=2]\n",
    ],
)
def test_no_false_alarm(text):
    assert not traced(text).diverged


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step 1 loss nan\n", "loss turned NaN at step 1"),
        ("loss 2\nloss -inf\nloss 1\n", "loss turned infinite"),
        ("step 9 loss 2\nLoss is nan, stopping training\n", "loss turned NaN"),
        ("loss nan\n" * 20, "loss turned NaN"),
    ],
)
def test_divergence_whatever_is_plotted(text, words):
    assert traced(text, "accuracy").diverged == words


@pytest.mark.parametrize("chunk", [400, 5000])
def test_a_long_log_is_thinned_evenly_and_one_nan_in_it_is_seen(chunk):
    text = "".join(f"step {n} loss {'nan' if n == 31_337 else n}\nsaved\n" for n in range(1, 50_001))
    trace = traced(text, chunk=chunk)
    steps = [point.step for point in curve("loss", [(1, trace)])]
    assert (steps[0], steps[-1]) == (1, 50_000) and MOST_POINTS / 4 < len(steps) <= MOST_POINTS
    assert max(b - a for a, b in pairwise(steps)) < 1000
    assert trace.diverged == "loss turned NaN at step 31,337" and 31_337 in steps


def test_values_with_no_step_are_counted_on_across_attempts():
    assert points("loss 3\nloss 2\n", "loss 1\n") == [(1, 3), (2, 2), (3, 1)]


def test_a_fraction_that_is_a_score_is_no_step():
    assert points("correct 45/64 loss 3\nloss 2, correct: 12/64\n") == [(1, 3), (2, 2)]


def test_epochs_of_different_lengths_are_one_curve():
    bars = [(0, 2, 2), (1, 1, 3), (1, 3, 3), (2, 2, 2)]
    text = "".join(tqdm(f"Epoch {epoch}: ", n, total, f", loss={epoch}") for epoch, n, total in bars)
    assert points(text) == [(2, 0), (4, 1), (6, 1), (8, 2)]
