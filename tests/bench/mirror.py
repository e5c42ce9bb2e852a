"""The copy of a watched run's --pull paths, on real OpenSSH behind a 50 ms round trip."""

import os
import random
import shlex
import subprocess
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import psutil

from tests.bench.ssh import _children, _medians, _pod, _resident, _seconds, _ssh, _workbench
from tests.support.helpers import need
from tpu_tui.ops.records.mirror import mirror_folder, read_mirror
from tpu_tui.ops.records.plan import RunPolicy
from tpu_tui.ops.records.runs import Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.mirror import Mirrorer
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.transfer.mirror import Store
from tpu_tui.settings import load_settings

FILES, FILE_BYTES = 1000, 100_000
REST = 2.1  # a copy waits until the files have rested, which is no work and is not timed


@contextmanager
def _mirrored():
    """The `out` folder of a run, a function that copies it, and rsync's command for the same."""
    with _pod(workers=1) as (root, [port], openssh), _workbench() as (wait, bench, tpu):
        assert wait(bench.deploy(tpu, Recipe(run="exec sleep 3600"))).ok
        settings = load_settings(mirror_interval=30)
        run = Runs(settings).get(DeployStore(settings, tpu.ref).last().run)
        run.watch_by("job", RunPolicy(pull=("~/out",), to=str(root / "results")))
        run.update(replace(run.status, starts=(run.status.attempts[-1].start,)))
        mirrorer = Mirrorer(Session(settings), run, [wait(bench.pod(tpu))], print)
        (out := openssh.home(0) / "out").mkdir()

        def copy():
            before = read_mirror(run).taken
            wait(mirrorer.copy())
            assert read_mirror(run).taken != before

        shell = shlex.join(_ssh(openssh, port))
        rsync = [need("rsync"), "-a", "--delete", "-e", shell, "127.0.0.1:out", f"{root}/peer/"]
        yield out, copy, rsync, Store(mirror_folder(run)), openssh


def mirror():
    generator = random.Random(0)
    with _mirrored() as (out, copy, rsync, store, _):
        for number in range(FILES):
            (path := out / f"step{number % 25}/shard{number}").parent.mkdir(exist_ok=True)
            path.write_bytes(generator.randbytes(FILE_BYTES))

        def one_round():
            path.write_bytes(generator.randbytes(FILE_BYTES))
            time.sleep(REST)
            times = _seconds(copy), _seconds(lambda: subprocess.run(rsync, check=True, capture_output=True))
            [item] = [each for each in store.read().workers[0].items if each.name.endswith(f"/{path.name}")]
            assert (store.files / item.digest).read_bytes() == path.read_bytes()
            return times

        ours, theirs = _medians(one_round)
    yield (
        f"A mirror of {FILES} files with one changed, against rsync: {ours:.2f} s against {theirs:.2f} s, "
        f"{ours / theirs:.2f}x (target 1x); load {os.getloadavg()[0]:.1f}"
    )
    with _mirrored() as (out, copy, _, store, openssh):
        for megabytes in (50, 500):
            with (out / "model").open("wb") as file:
                for _ in range(megabytes):
                    file.write(generator.randbytes(1_000_000))
            here, there = _peak_memory(copy, openssh)
            assert list(store.read().sizes.values()) == [megabytes * 1_000_000]
            yield (
                f"Memory to mirror a file of {megabytes} MB: {here:.0f} MB here, with the simulator, and "
                f"{there:.0f} MB on the worker (target: flat in the size)"
            )


def _peak_memory(work, openssh):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            agents = [child for server in openssh.connections() for child in _children(server)]
            samples.append((_resident(psutil.Process()), max([0, *map(_resident, agents)])))

    (sampler := threading.Thread(target=sample)).start()
    try:
        work()
    finally:
        done.set()
        sampler.join()
    return map(max, zip(*samples, strict=True))
