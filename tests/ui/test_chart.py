"""Curves by step."""

import math
import random

from tpu_tui.ui.widgets.chart import Series, chart


def drawn(*series, width, height, **options):
    return ["".join(span.text for span in line) for line in chart(series, width, height, **options)]


def test_a_falling_curve():
    falling = Series("accent", tuple(enumerate((3.0, 2.0, 1.0, 0.0))))
    assert drawn(falling, width=11, height=1) == ["   3.00 ┤⠑⢄"]


def test_curves_share_an_axis_of_steps_with_a_mark_where_one_was_started_again():
    long = Series("good", ((0, 1.0), (1000, 1.0)), restarts=(500,))
    short = Series("violet", ((0, 0.0), (250, 0.0), (260, math.nan), (1000, math.nan)))
    top, bottom, axis = drawn(long, short, width=29, height=3, steps=True)
    assert (top[9:], bottom[9:].rstrip()) == ("⠉" * 20, "⣀" * 5 + "⡀")
    assert axis == "   step ╰ 0 ───────↻─── 1,000"
    tones = [{span.tone for span in line[2:] if span.text.strip()} for line in chart((long, short), 29, 2)]
    assert tones == [{"good"}, {"violet"}]


def test_close_up_leaves_out_the_first_losses_and_a_run_that_blew_up():
    def run(end):
        return Series("good", ((0, 100.0), *((step, end + 1 / step) for step in range(1, 50))))

    blown = Series("bad", ((0, 100.0), (49, 1e9)))
    tops = [drawn(run(2), run(3), blown, width=40, height=5, close=close)[0] for close in (False, True)]
    assert [float(top.split()[0]) < 5 for top in tops] == [False, True]


def test_any_values_fill_just_the_size_asked_for():
    rng, odd = random.Random(0), (math.nan, math.inf, -math.inf, 1.7e308, -1.7e308, 5e-324, 0.0)
    for _ in range(300):
        series = []
        for tone in ("good", "accent")[: rng.randint(1, 2)]:
            steps = sorted(rng.sample(range(10**4), rng.randint(1, 60)))
            values = (1.0, *(rng.choice([rng.uniform(-9, 9), rng.choice(odd)]) for _ in steps))
            series.append(Series(tone, tuple(zip(steps, values, strict=False))))
        width, height = rng.randint(30, 60), rng.randint(2, 8)
        lines = drawn(*series, width=width, height=height, steps=rng.random() < 0.5, close=rng.random() < 0.5)
        assert [len(line) for line in lines] == [width] * height
