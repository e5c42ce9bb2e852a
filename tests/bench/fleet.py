"""Listing, launching, and the table and log pane under load."""

import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

from tests.bench.terminal import Program
from tests.support.helpers import TPU_TUI, run_cli
from tests.support.isolation import isolation
from tpu_tui.sim import Simulator

ROUNDS = 15
BORN = "2026-01-01T00:00:00Z"
ZONES = [f"us-central{1 + number // 6}-{'abcdef'[number % 6]}" for number in range(122)]
EMPTY_APP = """
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static("drawn")
Empty().run()
"""
PEER = """
import os
from google.oauth2.credentials import Credentials
from tpunicorn import api, cli
api.API_ROOT = os.environ["CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU"] + "v2"
api._default_credentials = lambda: Credentials(os.environ["CLOUDSDK_AUTH_ACCESS_TOKEN"])
cli.main()
"""
CHATTER = """
import sys, time
start = time.time()
for tick in range(300):
    time.sleep(max(0, start + tick / 10 - time.time()))
    steps = range(tick * 94, tick * 94 + 94)
    sys.stdout.write("".join(f"step {n} loss \\033[36m2.71828\\033[0m lr 3e-4\\n" for n in steps))
    sys.stdout.flush()
"""


@contextmanager
def project(tpus, **options):
    with isolation() as scratch, Simulator(scratch / "sim", zones=ZONES, **options) as sim:
        os.environ.update(sim.env)
        for number in range(tpus):
            sim.add_node(
                f"tpu-{number:04}", ZONES[number % 8 * 15], "v4-32", labels={"team": "ml"}, createTime=BORN
            )
        yield sim, scratch


def p95(samples):
    return quantiles(samples, n=20)[-1] * 1000


def listing():
    with project(200) as (sim, _):
        sim.latency = 0.1

        def once(argv):
            before, start = len(sim.requests), time.perf_counter()
            printed = subprocess.run(
                [*argv, "list", "--project", sim.project], capture_output=True, text=True
            )
            seconds = time.perf_counter() - start
            assert printed.stdout.count("tpu-0") == 200, printed.stderr
            return seconds, len(sim.requests) - before

        rounds = [(*once(TPU_TUI), *once([sys.executable, "-c", PEER])) for _ in range(ROUNDS + 1)]
        ours, requests, peer, peer_requests = map(median, zip(*rounds[1:], strict=True))
    yield f"list: {ours:.2f} s in {requests} requests; tpunicorn2 {peer:.2f} s in {peer_requests}"
    yield f"  {ours / peer:.2f}x (target 0.75x, in at most 5 requests)"


def launch():
    def once(argv, text):
        with Program(argv) as program:
            return program.shows(text)

    with project(200) as (sim, _):
        run_cli("list")
        sim.latency = 0.1
        rounds = [
            (once(TPU_TUI, "tpu-0001"), once([sys.executable, "-c", EMPTY_APP], "drawn"))
            for _ in range(ROUNDS + 1)
        ]
    ours, empty = map(median, zip(*rounds[1:], strict=True))
    yield f"Launch to rows: {ours:.2f} s; an empty app {empty:.2f} s; {ours / empty:.2f}x (target 1.6x)"


def large_fleet():
    costs = {}
    for tpus in (200, 2000):
        with project(tpus) as (sim, _), Program(TPU_TUI, TPU_TUI_REFRESH_INTERVAL="1") as app:
            app.shows("tpu-0001")
            rng, delays = random.Random(0), []

            def churn():
                sim.update_node(f"tpu-{rng.randrange(tpus):04}", state=rng.choice(("READY", "REPAIRING")))  # noqa: B023

            for row in range(1, 200):
                churn()
                app.idle(rng.uniform(0.05, 0.15))
                delays.append(app.press("j").shows(f"▌ tpu-{row:04}"))
            cpu, before = app.cpu, polls(sim)
            while polls(sim) < before + 10:
                churn()
                app.idle(0.05)
            costs[tpus] = (app.cpu - cpu) / 10
            yield (
                f"{tpus} TPUs refreshing: key to repaint, median {median(delays) * 1000:.0f} ms, 95% under "
                f"{p95(delays):.0f} ms (target 50); {app.megabytes:.0f} MB (target 200); "
                f"{costs[tpus]:.2f} s of CPU a poll"
            )
    yield f"  ten times the fleet costs {costs[2000] / costs[200]:.1f}x (target 10x)"


def polls(sim):
    return sum(request.verb == "list_queued" for request in sim.requests)


def idle():
    with project(50) as (sim, _):
        with Program(TPU_TUI) as app:
            app.shows("tpu-0001")
            yield f"Idle, 50 TPUs: {app.idle_share(after=3, seconds=30):.1%} of a core (target 2%)"
        with Program(TPU_TUI, TPU_TUI_REFRESH_INTERVAL="0.01") as app:
            sizes, deadline = [], time.monotonic() + 300
            for more in (200, 1000):
                goal = polls(sim) + more
                while polls(sim) < goal:
                    assert time.monotonic() < deadline
                    app.idle(0.5)
                sizes.append(app.megabytes)
            yield f"  {sizes[0]:.1f} MB after 200 polls; {sizes[1]:.1f} MB after 1,000 more (target: flat)"


def log_pane():
    with project(0, ssh=True) as (sim, scratch):
        sim.add_node("pod", ZONES[0], "v4-256")
        (scratch / "code").mkdir()
        (scratch / "code/chatter.py").write_text(CHATTER)
        gate = f"until [ -e {scratch}/go ]; do sleep 0.2; done"
        run_cli(
            "deploy",
            "pod",
            "--source",
            scratch / "code",
            "--run",
            f"echo waiting; {gate}; python3 chatter.py",
        )
        with Program(TPU_TUI) as app:
            app.shows("running 32/32")
            app.press("l").shows("waiting")
            app.idle(5)
            (scratch / "go").touch()
            start, cpu, delays, sizes = time.monotonic(), app.cpu, [], []
            app.shows("step")
            while time.monotonic() - start < 30:
                delays.append(app.press("k").shows("paused"))
                app.press("G").idle(0.3)
                sizes.append(app.megabytes)
            share = (app.cpu - cpu) / 30
            app.press("").shows("finished 32/32")
            app.idle(2)
            app.press("\x13").shows("File")
            app.press(f"{scratch}/all.log\r").shows("Saved")
        lines = [line for line in Path(scratch / "all.log").read_text().splitlines() if " step " in line]
    yield (
        f"Log pane, 32 workers, 30,080 lines/s for 30 s: {32 * 300 * 94 - len(set(lines))} lost, "
        f"{len(lines) - len(set(lines))} repeated; 95% of keys under {p95(delays):.0f} ms (target 100); "
        f"{sizes[len(sizes) // 3]:.0f} MB at 10 s, {sizes[-1]:.0f} MB at 30 s; {share:.0%} of a core"
    )
