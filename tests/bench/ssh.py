"""Deploys and commands against rsync and ssh, on real OpenSSH behind a 50 ms round trip."""

import asyncio
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.helpers import TPU_TUI, need
from tests.support.isolation import isolation
from tests.support.openssh import OpenSsh
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.settings import load_settings
from tpu_tui.sim import Simulator
from tpu_tui.storage import state_dir

ROUND_TRIP = 0.05
ROUNDS = 5
FILES, FILE_BYTES = 500, 8000
DEPLOY_BY_NAME = [*TPU_TUI, "deploy", "us-central2-b/pod", "--source"]


def measure() -> list[tuple[str, float, float, float]]:
    """Each piece of work, our median seconds, the peer's, and the ratio that we aim for."""
    with _pod(workers=8) as (root, ports, openssh):
        again, fresh, named, rsync, describe = _deploys(root, ports, openssh)
    with _pod(workers=64) as (root, ports, openssh):
        command, ssh = _commands(ports, openssh)
    return [
        ("Deploy again from the app, against parallel rsync", again, rsync, 0.35),
        ("A fresh deploy command, against gcloud describe and parallel rsync", fresh, describe + rsync, 0.8),
        ("deploy ZONE/NAME, against parallel rsync", named, rsync, 1.0),
        ("A command on 64 workers, against parallel ssh", command, ssh, 0.15),
    ]


def _deploys(root, ports, openssh):
    source, generator = root / "project", random.Random(0)
    for number in range(FILES):
        path = source / f"package{number % 25}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(generator.randbytes(FILE_BYTES // 2).hex())
    rsyncs = _rsyncs(source, ports, openssh)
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
                timed(lambda: _in_parallel([[*DEPLOY_BY_NAME, source]]), "project"),
                timed(lambda: _in_parallel(rsyncs), "peer"),
                _seconds(lambda: _in_parallel([describe])),
            )

        return _medians(one_round)


def first_deploy():
    """Our median seconds and rsync's, with nothing on the workers and no saved copy here."""
    with _pod(workers=4) as (root, ports, openssh):
        source = root / "project"
        _write_code(source, files=1400, size=40_000_000 // 1400)

        def timed(commands, folder):
            seconds = _seconds(lambda: _in_parallel(commands))
            for home in openssh.homes:
                assert len(list((home / folder).glob("*/*.py"))) == 1400
                shutil.rmtree(home / folder)
            return seconds

        def one_round():
            for folder in [state_dir() / "deploys", *(home / ".tpu-tui" for home in openssh.homes)]:
                shutil.rmtree(folder, ignore_errors=True)
            return timed([[*DEPLOY_BY_NAME, source]], "project"), timed(
                _rsyncs(source, ports, openssh), "peer"
            )

        return _medians(one_round)


def deploy_memory(files, megabytes):
    """The most megabytes that the command held, and that a worker's agent did."""
    with _pod(workers=2) as (root, _, openssh):
        source, generator, size = root / "project", random.Random(0), megabytes * 1_000_000 // files
        for number in range(files):
            path = source / f"part{number % 100}/{number}.bin"
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for start in range(0, size, 1_000_000):
                    file.write(generator.randbytes(min(1_000_000, size - start)))
        env = os.environ | {"TPU_TUI_MAX_DEPLOY_MB": "1000"}
        here = there = 0
        with psutil.Popen([*DEPLOY_BY_NAME, source], env=env, stderr=subprocess.PIPE) as command:
            while command.poll() is None:
                agents = [child for server in openssh.connections() for child in _children(server)]
                here, there = max(here, _resident(command)), max([there, *map(_resident, agents)])
                time.sleep(0.05)
            assert command.returncode == 0, command.stderr.read().decode()
        for home in openssh.homes:
            assert (home / "project" / path.relative_to(source)).stat().st_size == size
    return here, there


def _children(process):
    with suppress(psutil.Error):
        return process.children()
    return []


def _resident(process):
    with suppress(psutil.Error):
        return process.memory_info().rss / 1e6
    return 0


def _write_code(source, files, size):
    """Files that compress as code does, because they are cut from Python's own library."""
    library = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    generator = random.Random(0)
    for number in range(files):
        path = source / f"package{number % 50}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        start = generator.randrange(len(library) - size)
        path.write_bytes(library[start : start + size])


def _rsyncs(source, ports, openssh):
    shells = [shlex.join(_ssh(openssh, port)) for port in ports]
    return [
        [need("rsync"), "-az", "--delete", "-e", shell, f"{source}/", "127.0.0.1:peer/"] for shell in shells
    ]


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
