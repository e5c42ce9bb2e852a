"""Machines with wrong clocks race for a team's locks, through kills and faults: python -m tests.soak.team

The judge is a witness file for each lock, which the product knows nothing about. Whoever is granted the lock
writes there until when it must hold, by the kernel's clock, and wipes that before unlocking. To find another
home's time there, not yet passed, is a double grant, whether or not that holder has been killed.
"""

import argparse
import fcntl
import importlib
import multiprocessing
import os
import random
import runpy
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.isolation import GUARD_DIR, isolated_env
from tpu_tui import clock
from tpu_tui.errors import CloudError, Reserved
from tpu_tui.model import Ref
from tpu_tui.ops.session import Session
from tpu_tui.settings import load_settings
from tpu_tui.sim import Simulator

GRANT, DOUBLE, GAVE_UP = "g", "D", "u"
LEASE_SECONDS = 2
FAULTS = {"lost_reply": 4, "lost_request": 2, "rate_limit": 4, "outage": 1, "misshapen": 1, "foreign": 1}
# Some machines share a person's account, and some a service account. All have one login and host name.
ACCOUNTS = [*(f"person-{n}@example.com" for n in range(6)), "lab@demo-project.iam.gserviceaccount.com"]
PRELOADED = [
    "tpu_tui.ops.session",
    "tpu_tui.cloud.sources",
    "tpu_tui.cloud.tpu_api.source",
    "tpu_tui.sim.simulator",
]


class Locker:
    def __init__(self, seat):
        self.reservations, self.seat = Session(load_settings()).reservations, seat

    def take(self, ref):
        self.held = self.reservations.lock(ref, duration=LEASE_SECONDS)

    def give_back(self, ref):
        self.reservations.release(self.held)


class Watcher(Locker):
    def take(self, ref):
        self.reservations.team.watch(ref, f"job-{self.seat}", LEASE_SECONDS, "", ())

    def give_back(self, ref):
        self.reservations.team.end_watch(ref, f"job-{self.seat}")


def witness(path, seat, until):
    """Whether another seat's time still stands. With no `until`, only this seat's own is wiped."""
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        holder, its_end = file.read().split() or (seat, 0)
        if until or int(holder) == seat:
            file.truncate(0)
            file.write(f"{seat} {until}")
        return int(holder) != seat and float(its_end) > time.monotonic()


def race(racer_type, scratch, env, seat, locks, seed):
    os.environ.clear()
    os.environ.update(env)
    runpy.run_path(str(GUARD_DIR / "sitecustomize.py"))
    importlib.reload(clock)  # as if it had started with this machine's wrong date
    rng, racer = random.Random(seed), racer_type(seat)
    with open(scratch / "events", "ab", buffering=0) as events:
        while multiprocessing.parent_process().is_alive():
            ref = Ref("us-central2-b", f"pod-{rng.randrange(locks)}")
            try:
                if rng.random() < 0.02:
                    racer.reservations.team.cleanup()
                for renewal in range(rng.choice((1, 1, 2))):
                    asked = time.monotonic()
                    racer.take(ref)
                    # A grant that came back after its end promises nothing.
                    if (end := asked + LEASE_SECONDS) > time.monotonic():
                        is_double = witness(scratch / ref.name, seat, end) and end > time.monotonic()
                        events.write((DOUBLE * is_double + GRANT * (not renewal)).encode())
                    time.sleep(rng.uniform(0, 0.1))
                witness(scratch / ref.name, seat, 0)
                with suppress(Reserved):
                    racer.give_back(ref)
            except Reserved:
                pass
            except CloudError:
                events.write(GAVE_UP.encode())
            time.sleep(rng.uniform(0, 0.3))


def soak(processes=16, locks=4, grants=2000, seed=1, limit=1200, racer=Locker):
    """Race until `grants` were made, or for `limit` seconds. Returns the counts."""
    rng, server = random.Random(seed), multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(PRELOADED)
    counts, began = Counter(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="team-soak-") as folder, Simulator(Path(folder, "sim")) as sim:
        (events := Path(folder, "events")).touch()
        sim.storage.add_bucket("lab")
        sim.storage.write_gap = 0.05  # at Google's one second, 2,000 grants would take half an hour
        envs = [machine(sim, Path(folder), seat, rng) for seat in range(processes)]

        def start(seat):
            args = (racer, Path(folder), envs[seat], seat, locks, rng.random())
            (process := server.Process(target=race, args=args, daemon=True)).start()
            return process

        running = [start(seat) for seat in range(processes)]
        try:
            while events.read_text().count(GRANT) < grants and time.monotonic() < began + limit:
                time.sleep(rng.uniform(0, 0.2))
                [fault] = rng.choices(list(FAULTS), list(FAULTS.values()))
                sim.fail(fault, rng.choice(("upload", "upload", "delete_object", "list_objects")))
                counts[f"{fault} ordered"] += 1
                if rng.random() < 0.2:
                    victim = running[seat := rng.randrange(processes)]
                    counts.update(kills=1, crashes=not victim.is_alive())
                    victim.kill()
                    victim.join()
                    running[seat] = start(seat)
        finally:
            for process in running:
                counts["crashes"] += not process.is_alive()
                process.kill()
                process.join()
        seen = Counter(events.read_text())
    counts.update(grants=seen[GRANT], doubles=seen[DOUBLE], gave_up=seen[GAVE_UP])
    return dict(counts, seconds=round(time.monotonic() - began))


def machine(sim, folder, seat, rng):
    (home := folder / f"machine-{seat}").mkdir()
    (home / "skew").write_text(str(rng.choice((0, 30, -30, 3600, -3600, 86400 * 400, -86400 * 400))))
    sim.storage.grant("lab", account := ACCOUNTS[seat % len(ACCOUNTS)])
    own = {"XDG_STATE_HOME": str(home / "state"), "CLOCK_STEP_FILE": str(home / "skew")}
    return isolated_env(home) | sim.env_of(account) | own | {"TPU_TUI_TEAM_BUCKET": "gs://lab"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"processes": 16, "locks": 4, "grants": 2000, "seed": 1, "limit": 1200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--watches", dest="racer", action="store_const", const=Watcher, default=Locker)
    options = parser.parse_args()
    print(counts := soak(**vars(options)))
    return int(counts["grants"] < options.grants or counts["doubles"] or counts["crashes"])


if __name__ == "__main__":
    sys.exit(main())
