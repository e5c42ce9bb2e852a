"""`status` against ssh to each TPU, and an idle app, on real OpenSSH behind a 50 ms round trip."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.bench import ssh
from tests.bench.terminal import Program
from tests.support.helpers import TPU_TUI
from tests.support.isolation import isolation
from tests.support.openssh import OpenSsh
from tpu_tui.sim import Simulator

TPUS = 50
BY_HAND = "tail -n 1 train.log; true"  # the least that one would ask; we start Python on each worker


def status():
    with _fleet() as (ports, openssh):

        def ours():
            shown = subprocess.run([*TPU_TUI, "status", "--format=json"], capture_output=True, check=True)
            assert [row["duty"] for row in json.loads(shown.stdout)] == [0] * TPUS

        peers = [[*ssh._ssh(openssh, port), "127.0.0.1", BY_HAND] for port in ports]
        mine, peer = ssh._medians(lambda: (ssh._seconds(ours), ssh._seconds(lambda: ssh._in_parallel(peers))))
        yield (
            f"status on {TPUS} TPUs, against parallel ssh: {mine:.2f} s against {peer:.2f} s, "
            f"{mine / peer:.2f}x (target 0.5x)"
        )
        with Program(TPU_TUI) as app:
            app.shows("tpu-1")
            share = app.idle_share(after=15, seconds=60)
            yield f"Idle, sampling {TPUS} TPUs: {share:.1%} of a core (target 2%)"


@contextmanager
def _fleet():
    with ExitStack() as stack:
        root = stack.enter_context(isolation())
        openssh = stack.enter_context(OpenSsh(root / "openssh", TPUS))
        relay = [sys.executable, Path(__file__).with_name("delay_proxy.py"), ssh.ROUND_TRIP, *openssh.ports]
        proxy = stack.enter_context(subprocess.Popen(list(map(str, relay)), stdout=subprocess.PIPE))
        stack.callback(proxy.terminate)
        ports = list(map(int, proxy.stdout.readline().split()))
        simulator = stack.enter_context(Simulator(root / "sim"))
        simulator.latency = ssh.ROUND_TRIP
        for number, port in enumerate(ports):
            openssh.add_to(simulator, f"tpu-{number}", ports=[port])
        os.environ.update(simulator.env | openssh.env)
        yield ports, openssh
