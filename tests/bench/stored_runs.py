"""A year of stored runs, against a few."""

import os
import subprocess
import time
from statistics import median

from tests.bench.fleet import ROUNDS, project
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
        yield f"  at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"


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
