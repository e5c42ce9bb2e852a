"""A night of launches through everything that a night can bring: python -m tests.soak.night

Each run counts steps, and checkpoints to a folder that stands for a bucket. The judge is the simulator's own
record: what was created, and whether a result was home at the moment that its TPU's delete arrived.
"""

import argparse
import os
import random
import resource
import sys
import time
from collections import Counter
from contextlib import chdir, suppress
from unittest.mock import patch

import psutil

from tests.soak import fleet
from tests.support.helpers import run_cli, until
from tests.support.isolation import isolation
from tests.support.scenes import kill_runner, session
from tpu_tui.sim import Simulator

ZONES = "us-central1-a,europe-west4-a"
IN_COMPUTE = ["--api=compute", "--zone=us-east1-d,europe-west4-a"]
TRAIN = """
bucket=$BUCKET/$TPU_NAME
trap 'echo saved; exit 0' TERM
while [ ! -e $BUCKET/morning ]; do
  if rm $bucket.crash-$TPU_WORKER_ID 2>/dev/null; then echo 'out of memory'; exit 1; fi
  echo step >> $bucket.checkpoint; echo "loss 2.3"
  sleep 0.3 & wait $!
done
mkdir -p out; echo "$TPU_NAME trained" > out/model
"""
ODD_REPLIES = ("stale", "missing", "foreign", "misshapen", "outage", "rate_limit", "lost_reply", "stuck")
VERBS = ("get", "get_queued", "create", "create_queued", "delete", "delete_queued", "operation")
EVENTS = {
    "graceful preemptions": 4,
    "hard preemptions": 4,
    "stockouts": 3,
    "reboots": 3,
    "crashes": 3,
    "odd replies": 6,
    "full disks": 1,
    "kills": 2,
}
SETTINGS = {
    "TPU_TUI_MAX_RECOVERIES_PER_DAY": "100000",
    "TPU_TUI_POLL_INTERVAL": "0.1",
    "TPU_TUI_BABYSIT_INTERVAL": "0.5",
    "TPU_TUI_SETTLE_TIME": "3",
    "TPU_TUI_SSH_WAIT": "10",
}


class Night:
    def __init__(self, sim, folder, launches, seed):
        self.sim, self.folder, self.rng, self.counts = sim, folder, random.Random(seed), Counter()
        self.names = [f"run-{number}" for number in range(launches)]
        self.jobs = {}

    def launch(self):
        (self.folder / "bucket").mkdir()
        (self.folder / "project").mkdir()
        (self.folder / "project/train.sh").write_text(TRAIN)
        common = ["--spot", "--run=exec sh train.sh", f"--env=BUCKET={self.folder}/bucket", "--restarts=1000"]
        ending = ["--pull=out", "--when-done=delete", "--yes", "--detach"]
        with chdir(self.folder / "project"):
            for number, name in enumerate(self.names):
                shape = [
                    [f"--zone={ZONES}", "--accelerator-type=v2-8"],
                    ["--zone=us-central2-b", "--accelerator-type=v4-16"],
                    [f"--zone={ZONES}", "--accelerator-type=v2-8", "--queued"],
                    [*IN_COMPUTE, "--accelerator-type=v6e-4"],
                    [*IN_COMPUTE, "--accelerator-type=v6e-8", "--topology=2x4"],
                ][number % 5]
                job_id = run_cli("launch", name, *shape, *common, f"--to=../{name}", *ending).stdout.strip()
                self.jobs[name] = session().jobs.get(job_id)

    def judge_request(self, request, phase):
        named = [tpu for tpu in fleet.tpus(self.sim) if tpu.name == request.name]
        alive = [tpu for tpu in named if tpu.state in ("READY", "CREATING")]
        self.counts["doubled"] += len(alive) > 1
        living = any((tpu.zone, tpu.state) == (request.zone, "READY") for tpu in named)
        if (
            phase == "before"
            and request.verb.startswith("delete")
            and living
            and not self.is_home(request.name)
        ):
            self.counts["deleted too soon"] += 1

    def is_home(self, name):
        model = self.folder / name / "out/model"
        return model.exists() and model.read_text() == f"{name} trained\n"

    def training(self):
        """A run that has just written a checkpoint, so that events hit runs and not only recoveries."""
        names = [tpu.name for tpu in fleet.tpus(self.sim) if tpu.state == "READY"]
        checkpoints = {name: self.folder / f"bucket/{name}.checkpoint" for name in names}
        return [
            n for n, path in checkpoints.items() if path.exists() and time.time() - path.stat().st_mtime < 1
        ]

    def strike(self, event):
        name = self.rng.choice(until(self.training, timeout=120) if self.rng.random() < 0.8 else self.names)
        job = self.jobs[name]
        with suppress(KeyError, ValueError, psutil.Error):  # it has no TPU, or no runner, just now
            if event == "graceful preemptions":
                self.sim.preempt(name, graceful=True)
            elif event in ("hard preemptions", "stockouts"):
                if event == "stockouts":
                    self.sim.fail(self.rng.choice(("stockout", "stockout_disguised")), name=name, times=2)
                self.sim.preempt(name, outcome=self.rng.choice(("PREEMPTED", "TERMINATED", "gone")))
            elif event == "reboots":
                self.sim.reboot(name)
            elif event == "crashes":
                (self.folder / f"bucket/{name}.crash-0").touch()
            elif event == "odd replies":
                self.sim.fail(self.rng.choice(ODD_REPLIES), self.rng.choice(VERBS + fleet.COMPUTE_VERBS))
            elif event == "full disks":
                self.fill_disk(job, name)
            elif job.refresh().status == "running":
                kill_runner(job)
                session().jobs.resume(job)
            self.counts[event] += 1

    def fill_disk(self, job, name):
        """No write of that job succeeds until it has met a preemption."""
        runner, limit = psutil.Process(job.refresh().pid), resource.RLIMIT_FSIZE
        runner.rlimit(limit, (0, resource.RLIM_INFINITY))
        try:
            self.sim.preempt(name)
            before = len(self.sim.requests)
            until(lambda: len(self.sim.requests) > before + 3 * len(self.names))
        finally:
            runner.rlimit(limit, (resource.RLIM_INFINITY,) * 2)


def night(sim, folder, launches, events, seed):
    """Counts of what happened. Those in `FAULTS` must be 0."""
    story = Night(sim, folder, launches, seed)
    possible = {
        event: weight for event, weight in EVENTS.items() if event != "full disks" or sys.platform == "linux"
    }
    with patch.dict(os.environ, SETTINGS):
        sim.on_request = story.judge_request
        story.launch()
        while sum(story.counts[event] for event in EVENTS) < events:
            untried = [event for event in possible if not story.counts[event]]
            story.strike(untried[0] if untried else story.rng.choices([*possible], possible.values())[0])
        (folder / "bucket/morning").touch()
        with suppress(AssertionError):  # whatever has not finished is counted below
            until(
                lambda: all(job.refresh().status != "running" for job in story.jobs.values()),
                60 + 10 * launches,
            )
    for name, job in story.jobs.items():
        if not job.refresh().succeeded:
            print(name, job.status, job.detail)
    return dict(story.counts) | {
        "unfinished": sum(not (job.succeeded and story.is_home(name)) for name, job in story.jobs.items()),
        "left": len(fleet.tpus(sim)) + len(session().fleet().queued) + fleet.strays(sim),
    }


FAULTS = ("unfinished", "left", "doubled", "deleted too soon")


def passed(result):
    return not any(result.get(fault) for fault in FAULTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--launches", 20), ("--events", 300), ("--seed", 1)):
        parser.add_argument(option, type=int, default=default)
    options, began = parser.parse_args(), time.monotonic()
    with isolation() as scratch, Simulator(scratch / "sim", ssh=True) as simulator:
        os.environ.update(simulator.env)
        outcome = dict.fromkeys(FAULTS, 0) | night(simulator, scratch, **vars(options))
    print(
        ", ".join(f"{count} {what}" for what, count in outcome.items()),
        f"in {time.monotonic() - began:.0f} s",
    )
    sys.exit(not passed(outcome))
