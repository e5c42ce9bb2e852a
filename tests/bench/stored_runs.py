"""A year of stored runs, against a few."""

import os
import subprocess
import time
from statistics import median

from tests.bench.fleet import ROUNDS, p95, project
from tests.bench.terminal import Program
from tests.runs.support import aged, stored
from tests.support.helpers import TPU_TUI, run_cli
from tpu_tui.ops.records.curves import record_text
from tpu_tui.settings import load_settings

FEW, MANY = 50, 5000


def stored_runs():
    def timed(env, *args):
        start = time.perf_counter()
        printed = subprocess.run([*TPU_TUI, "runs", *args], env=os.environ | env, capture_output=True)
        seconds = time.perf_counter() - start
        assert printed.stdout.count(b"\n") > int(env["STORED"]), printed.stderr
        return seconds

    def first_frame(env):
        with Program(TPU_TUI, **env) as app:
            return app.shows("tpu-0001")

    with project(20) as (_, scratch):
        homes = [_home_with(count, scratch) for count in (FEW, MANY)]
        yield f"runs, building the index of {MANY:,}: {timed(homes[1]):.2f} s"
        works = {
            "runs": (timed, 2),
            "runs --format json": (lambda env: timed(env, "--format=json"), 2),
            "The app's first frame": (first_frame, 1),
        }
        for name, (work, target) in works.items():
            rounds = [[work(home) for home in homes] for _ in range(ROUNDS + 1)]
            few, many = map(median, zip(*rounds[1:], strict=True))
            times = f"{many:.2f} s with {MANY:,} runs, {few:.2f} s with {FEW}"
            yield f"{name}: {times}; {many / few:.2f}x (target {target}x)"
        yield from _keys(homes[1])
        yield f"  at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"


def _keys(env):
    """From a key to its repaint. Each step down in the runs also brings a sweep's curves."""

    def summed_up(what, presses):
        delays = []
        for key, text in presses:
            app.idle(0.1)
            delays.append(app.press(key).shows(text))
        return f"  {what}: median {median(delays) * 1000:.0f} ms, 95% under {p95(delays):.0f} ms"

    with Program(TPU_TUI, **env) as app:
        app.shows("failed runs")
        app.press("\x1b").idle(3)
        there_and_back = [*range(1, 20), *range(18, -1, -1)]
        keys = ["j"] * 19 + ["k"] * 19
        yield f"Keys, with {MANY:,} runs (target 50 ms):"
        yield summed_up(
            "moving among TPUs", [(k, f"▌ tpu-{n:04}") for k, n in zip(keys, there_and_back, strict=True)] * 2
        )
        yield f"  opening the runs: {app.press('R').shows(f'Runs ({MANY})') * 1000:.0f} ms"
        yield summed_up("moving among runs", [("j", f"▌ ▸ lr{number} ") for number in range(1, 77)])
        yield summed_up("unfolding and folding", [("f", "▾ lr76"), ("f", "▸ lr76")] * 10)
        titles = (
            "CAUSE",
            "RUN",
            "STATE",
            "VARIABLES",
            "LOSS",
            "COST",
            "TOOK",
            "ATTEMPTS",
            "TPU",
            "ID",
            "AGE",
        )
        yield summed_up("sorting", [("o", f"{title}↑") for title in titles] * 2)
        app.press("/").idle(0.5)
        query = "lr1 failed loss<3"
        yield summed_up("filtering", [(query[n], f"/{query[: n + 1]}".strip()) for n in range(len(query))])
        yield f"  {app.megabytes:.0f} MB"


def _home_with(count, scratch):
    """Sweeps of ten, every fifth run of which has failed."""
    env = {f"XDG_{kind}_HOME": str(scratch / f"{kind}-{count}") for kind in ("STATE", "CACHE")}
    os.environ.update(env)
    settings = load_settings()
    for number in range(count):
        sweep, member = divmod(number, 10)
        end = (
            ("failed", f"worker {member} exited with code 1: ValueError: {number}")
            if number % 5 == 0
            else ("finished", "")
        )
        run = stored(
            f"lr{sweep}-{member}",
            end[0],
            why=end[1],
            ago=3 + number * 1.7,
            hours=1 + number % 97 / 50,
            settings=settings,
            sweep=f"lr{sweep}",
            job=f"{sweep:08x}",
            swept=("LR",),
            env={"LR": f"{member + 1}e-4", "TPU_SWEEP_INDEX": str(member), "TPU_SWEEP_COUNT": "10"},
            commit=f"{sweep:040x}",
        )
        record_text(run.folder, 1, "start", f"step 1 loss 9\nstep 2 loss {1 + number / 1000}\n")
        aged(run)
    run_cli("list", fresh=True)
    return env | {"STORED": str(count)}
