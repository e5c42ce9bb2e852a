"""Processes race for pool slots while some are killed: python -m tests.soak.locks

The judge is the kernel. Whoever is granted a slot takes a `flock` on a witness file that the product
knows nothing about; finding it taken means that two live processes hold one TPU.
"""

import argparse
import fcntl
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.support.isolation import GUARD_DIR, isolated_env
from tpu_tui.model import Ref
from tpu_tui.reservations.registry import NoFreeTpu, Reservations
from tpu_tui.reservations.reservation import Pool
from tpu_tui.settings import Settings

GRANT, DOUBLE = b"g", b"D"


@dataclass
class Result:
    grants: int
    double_grants: int
    kills: int
    crashes: int  # racers that ended by themselves
    strays: list  # what is in ~/.tpus but is not a PID file
    seconds: float

    def passed(self, wanted):
        return self.grants >= wanted and not (self.double_grants or self.crashes or self.strays)


class Racer:
    """Our protocol. `take` returns an index, or None when all are held."""

    def __init__(self, slots, rng):
        self.rng = rng
        self.refs = [Ref("zone-a", f"box-{index}") for index in range(slots)]
        self.reservations = Reservations(Settings(project="soak"), Pool("box"))

    def take(self):
        if self.rng.random() < 0.05:
            self.reservations.cleanup()
        try:
            self.held = self.reservations.reserve(os.getpid(), self.refs)
        except NoFreeTpu:
            return None
        return self.held.index

    def give_back(self):
        self.reservations.release(self.held)


def _race(racer_type, scratch, slots, seed, parent):
    env = isolated_env(scratch)
    os.environ.clear()
    os.environ.update(env)
    runpy.run_path(str(GUARD_DIR / "sitecustomize.py"))
    rng = random.Random(seed)
    racer = racer_type(slots, rng)
    with open(scratch / "events", "ab", buffering=0) as events:
        while os.getppid() == parent:
            if (index := racer.take()) is None:
                time.sleep(rng.uniform(0, 0.1))
                continue
            with open(scratch / f"witness-{index}", "a") as witness:
                try:
                    fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    events.write(DOUBLE)
                events.write(GRANT)
                time.sleep(rng.uniform(0, 0.15))
            racer.give_back()


def soak(processes=32, slots=8, grants=5000, seed=1, *, limit=900, racers=(Racer,)):
    """Race until `grants` slots were granted, or for `limit` seconds."""
    rng, fork = random.Random(seed), multiprocessing.get_context("fork")
    began, kills, crashes = time.monotonic(), 0, 0
    with tempfile.TemporaryDirectory(prefix="lock-soak-") as folder:
        scratch = Path(folder)
        events = scratch / "events"
        events.touch()

        def start(seat):
            args = (racers[seat % len(racers)], scratch, slots, rng.random(), os.getpid())
            process = fork.Process(target=_race, args=args, daemon=True)
            process.start()
            return process

        running = [start(seat) for seat in range(processes)]
        try:
            while events.read_bytes().count(GRANT) < grants and time.monotonic() < began + limit:
                seat = rng.randrange(processes)
                crashes += not running[seat].is_alive()
                running[seat].kill()
                kills += 1
                time.sleep(rng.uniform(0, 0.1))  # meanwhile it is a zombie
                running[seat].join()
                running[seat] = start(seat)
        finally:
            crashes += sum(not process.is_alive() for process in running)
            for process in running:
                process.kill()
            for process in running:
                process.join()
        seen = Counter(events.read_bytes())
        strays = [
            path.name
            for path in scratch.glob("home/.tpus/*")
            if not (path.name.isdigit() and path.read_text().strip().isdigit())
        ]
    return Result(seen[GRANT[0]], seen[DOUBLE[0]], kills, crashes, strays, round(time.monotonic() - began, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"processes": 32, "slots": 8, "grants": 5000, "seed": 1, "limit": 900}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    result = soak(**vars(options))
    print(result)
    return 0 if result.passed(options.grants) else 1


if __name__ == "__main__":
    sys.exit(main())
