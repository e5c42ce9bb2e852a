"""Races for capacity, with simultaneous grants, faults, cancels and kill -9: python -m tests.soak.race

The judge is the simulator's own record of what was created and deleted, and of what it holds at the end.
"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import patch

from tests.soak import fleet
from tests.support.forking import FORKS
from tests.support.helpers import until
from tests.support.isolation import isolation
from tests.support.scenes import session
from tpu_tui.errors import Refused
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.new_tpu import plan_create
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.sim import Simulator

WAYS = (
    {"accelerator_type": "v6e-4"},
    {"accelerator_type": "v6e-4", "queued": True},
    {"accelerator_type": "v6e-4", "queued": True, "node_count": 2},
    {"accelerator_type": "v6e-8,v6e-4"},
    {"accelerator_type": "v6e-4", "api": "compute"},
    {"accelerator_type": "v6e-16", "api": "compute"},
    {"accelerator_type": "v6e-4", "api": "compute", "flex_start": True, "max_run_duration": "1h"},
)
FAULTS = ("rate_limit", "outage", "lost_reply", "lost_request", "stale")
VERBS = ("get", "get_queued", "create", "create_queued", "delete", "delete_queued", "operation")
MISHAPS = ((), ("cancel",), ("kill",), ("kill", "cancel"), ("cancel", "kill"), ("kill", "resume", "kill"))
VERDICTS = ("stray", "lost", "namesakes deleted", "left behind", "unfinished")


class Race:
    """It has a region of its own, so that its holds and faults are its own too."""

    def __init__(self, sim, number, seed):
        self.sim, self.rng, self.name = sim, random.Random(f"{seed} {number}"), f"tpu-{number}"
        self.zones = [f"us-west{number + 10}-{letter}" for letter in "abc"]
        self.jobs, self.counts, self.namesake = session().jobs, Counter(races=1), None
        self.cancelled = False

    def run(self):
        sim, rng = self.sim, self.rng
        for zone in self.zones:
            sim.offer(zone, "v6e")
        way = rng.choice(WAYS)
        scheduling = "" if "flex_start" in way else "spot"
        wishes = CreateOptions(zone=",".join(self.zones), race=True, scheduling=scheduling, **way)
        plan = plan_create(Planner(session(), Options(retry=0.2)), self.name, wishes)
        self.make_trouble(way)
        with ExitStack() as slow, ExitStack() as grant:
            for zone in self.zones:
                grant.enter_context(sim.hold("create", zone))
            if rng.random() < 0.4:  # it stays PROVISIONING for longer than the race lasts
                slow.enter_context(sim.hold("create", self.zones[2]))
            self.job = self.jobs.start(plan)
            # Half of the mishaps come just as the requests go out, and the others around the grant.
            mishaps = list(rng.choice(MISHAPS))
            if rng.random() < 0.5:
                self.after(rng.randint(1, 12), lambda: len(self.requests()))
                mishaps = self.suffer(mishaps, 1)
            self.after(2, lambda: len(self.events("created")))
            grant.close()
            self.suffer(mishaps, len(mishaps))
            self.resume()
            until(lambda: self.job.refresh().status != "running")
        until(lambda: self.resume() and all(job.status != "running" for job in self.own_jobs()))
        return self

    def make_trouble(self, way):
        sim, rng = self.sim, self.rng
        verbs = fleet.COMPUTE_VERBS if "api" in way else VERBS
        for _ in range(rng.choice((0, 1, 3))):
            sim.fail(rng.choice(FAULTS), rng.choice(verbs), zone=rng.choice(self.zones))
            self.counts["faults"] += 1
        if rng.random() < 0.3 and "api" not in way:
            sim.fail("stockout", zone=rng.choice(self.zones))
            self.counts["stockouts"] += 1
        if rng.random() < 0.15 and "api" not in way and "queued" not in way:  # too late for the plan to see
            self.namesake = sim.add_node(self.name, self.zones[0], "v6e-4", labels={"of": "someone"})["id"]
            self.counts["namesakes"] += 1

    def after(self, count, seen):
        until(lambda: seen() >= count or self.job.refresh().status != "running")

    def suffer(self, mishaps, count):
        for mishap in mishaps[:count]:
            time.sleep(self.rng.random() ** 2 * 0.15)
            getattr(self, mishap)()
        return mishaps[count:]

    def cancel(self):
        self.counts["cancels"] += self.job.refresh().status in ("running", "interrupted")
        self.cancelled = True
        self.jobs.cancel(self.job)

    def kill(self):
        for job in self.own_jobs():
            if job.refresh().status == "running" and job.pid:
                with suppress(ProcessLookupError):
                    os.kill(job.pid, signal.SIGKILL)
                    self.counts["kills"] += 1
                    until(lambda job=job, pid=job.pid: job.refresh().status != "running" or job.pid != pid)

    def resume(self):
        """As `tpu-tui jobs resume` does. True if there was nothing to resume."""
        waiting = [job for job in self.own_jobs() if job.awaits_resume]
        for job in waiting:
            with suppress(Refused):
                self.jobs.resume(job)
        return not waiting

    def own_jobs(self):
        race = self.jobs.race_of(self.job.refresh().tasks[0])
        return [self.job, *([race] if race else [])]

    def requests(self):
        return [each for each in self.sim.requests if each.zone in self.zones and each.verb != "catalog"]

    def events(self, what):
        return [each for each in self.sim.events if (each.what, each.name) == (what, self.name)]

    def judge(self):
        sim, progress = self.sim, self.job.refresh().tasks[0]
        held = {tpu.zone for tpu in fleet.tpus(sim) if tpu.zone in self.zones}
        held |= {zone for zone in self.zones if sim.queued(self.name, zone)}
        spared = (
            self.namesake is None or (sim.node(self.name, self.zones[0]) or {}).get("id") == self.namesake
        )
        held -= {self.zones[0]} if self.namesake else set()
        kept = {progress.created.zone} if progress.created else set()
        ready = {tpu.zone for tpu in fleet.tpus(sim) if tpu.state == "READY"}
        ended = [job.status for job in self.own_jobs()]
        return self.counts | Counter(
            {
                "won": len(kept),
                "losers deleted": len(self.events("deleted")),
                "losers that were ready": sum(
                    e.state in ("READY", "ACTIVE", "RUNNING") for e in self.events("deleted")
                ),
                "stray": len(held - kept),
                "lost": int(not kept <= ready or not (kept or self.cancelled)),
                "namesakes deleted": int(not spared),
                "unfinished": sum(status not in ("done", "cancelled") for status in ended),
            }
        )


def soak(sim, races, seed, at_once=4):
    """Counts of what happened. Each of VERDICTS must be 0."""
    quick = {"POLL_INTERVAL": "0.04", "REQUEST_TIMEOUT": "3"}
    with (
        patch.dict(os.environ, {f"TPU_TUI_{name}": value for name, value in quick.items()}),
        ThreadPoolExecutor(at_once) as pool,
    ):
        done = list(pool.map(lambda number: Race(sim, number, seed).run(), range(races)))
    counts = Counter()
    for race in done:
        counts.update(verdict := race.judge())
        if any(verdict[key] for key in VERDICTS):
            print(race.name, dict(verdict), [(job.id, job.status, job.detail) for job in race.own_jobs()])
    return dict(counts) | {key: counts[key] for key in VERDICTS} | {"left behind": fleet.strays(sim)}


def passed(result):
    return not any(result[key] for key in VERDICTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--races", 200), ("--seed", 1)):
        parser.add_argument(option, type=int, default=default)
    options, began = parser.parse_args(), time.monotonic()
    with isolation() as scratch, Simulator(scratch / "sim") as simulator:
        FORKS.expect(dict(os.environ))
        os.environ.update(simulator.env)
        outcome = soak(simulator, **vars(options))
    print(
        ", ".join(f"{count} {what}" for what, count in outcome.items()),
        f"in {time.monotonic() - began:.0f} s",
    )
    sys.exit(not passed(outcome))
