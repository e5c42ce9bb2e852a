"""Deploys and commands against rsync and ssh, on real OpenSSH behind a 50 ms round trip."""

import asyncio
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.helpers import TPU_TUI, need
from tests.support.isolation import isolation
from tests.support.openssh import OpenSsh
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import load_settings
from tpu_tui.sim import Simulator

ROUND_TRIP = 0.05
ROUNDS = 5
FILES, FILE_BYTES = 500, 8000


def measure() -> list[tuple[str, float, float, float]]:
    """Each piece of work, our median seconds, the peer's, and the ratio that we aim for."""
    with _pod(workers=8) as (root, ports, openssh):
        again, fresh, rsync, describe = _deploys(root, ports, openssh)
    with _pod(workers=64) as (root, ports, openssh):
        command, ssh = _commands(ports, openssh)
    return [
        ("Deploy again from the app, against parallel rsync", again, rsync, 0.35),
        ("A fresh deploy command, against gcloud describe and parallel rsync", fresh, describe + rsync, 0.8),
        ("A command on 64 workers, against parallel ssh", command, ssh, 0.15),
    ]


def _deploys(root, ports, openssh):
    source, generator = root / "project", random.Random(0)
    for number in range(FILES):
        path = source / f"package{number % 25}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generator.randbytes(FILE_BYTES // 2).hex())
    rsyncs = [
        [
            need("rsync"),
            "-az",
            "--delete",
            "-e",
            shlex.join(_ssh(openssh, port)),
            f"{source}/",
            "127.0.0.1:peer/",
        ]
        for port in ports
    ]
    describe = [need("gcloud"), "compute", "tpus", "tpu-vm", "describe", "pod", "--zone=us-central2-b"]

    def edit():
        with path.open("a") as file:
            file.write("# edited\n")

    def timed(work, folder):
        edit()
        seconds = _seconds(work)
        copies = (home / folder / path.relative_to(source) for home in openssh.homes)
        assert all(copy.read_text() == path.read_text() for copy in copies)
        return seconds

    with _workbench() as (wait, bench, tpu):

        def one_round():
            # Each way starts from workers that lack one edit of one file.
            wait(bench.deploy(tpu, Recipe(source=source)))
            return (
                timed(lambda: wait(bench.deploy(tpu, Recipe(source=source))), "project"),
                timed(lambda: _in_parallel([[*TPU_TUI, "deploy", "pod", "--source", source]]), "project"),
                timed(lambda: _in_parallel(rsyncs), "peer"),
                _seconds(lambda: _in_parallel([describe])),
            )

        return _medians(one_round)


def _commands(ports, openssh):
    with _workbench() as (wait, bench, tpu):

        def ours():
            assert set(wait(bench.run(tpu, "true", log=LogBuffer(keep_file=False))).values()) == {0}

        peers = [[*_ssh(openssh, port), "127.0.0.1", "true"] for port in ports]
        return _medians(lambda: (_seconds(ours), _seconds(lambda: _in_parallel(peers))))


def _medians(one_round):
    one_round()  # opens connections and makes the first copies
    return [statistics.median(times) for times in zip(*(one_round() for _ in range(ROUNDS)), strict=True)]


def _seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _in_parallel(commands):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    for process in [subprocess.Popen(command, **pipes) for command in commands]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors.decode()


def _ssh(openssh, port):
    known = f"-oUserKnownHostsFile={openssh.root}/known_hosts"
    return [
        need("ssh"),
        "-F/dev/null",
        f"-p{port}",
        f"-i{openssh.key}",
        known,
        "-oStrictHostKeyChecking=accept-new",
    ]


@contextmanager
def _workbench():
    session = Session(load_settings())
    with asyncio.Runner() as runner:
        bench = Workbench(session)
        try:
            yield runner.run, bench, session.find_one("pod")
        finally:
            runner.run(bench.close())


@contextmanager
def _pod(workers):
    with ExitStack() as stack:
        root = stack.enter_context(isolation())
        openssh = stack.enter_context(OpenSsh(root / "openssh", workers))
        # Another process, so that relaying does not compete with our own event loop.
        relay = [sys.executable, Path(__file__).with_name("delay_proxy.py"), ROUND_TRIP, *openssh.ports]
        proxy = stack.enter_context(subprocess.Popen(list(map(str, relay)), stdout=subprocess.PIPE))
        stack.callback(proxy.terminate)
        ports = list(map(int, proxy.stdout.readline().split()))
        simulator = stack.enter_context(Simulator(root / "sim"))
        simulator.latency = ROUND_TRIP
        openssh.add_to(simulator, ports=ports)
        os.environ.update(simulator.env | openssh.env)
        yield root, ports, openssh
