"""A night of launches through everything that a night can bring: python -m tests.soak.night

Each run holds a chip, counts steps, and checkpoints to a folder that stands for a bucket. The judge never
asks the product: it has the simulator's record of each delete, the workers' disks, and the trainer's word.
"""

import argparse
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tests.soak import fleet
from tests.support.helpers import TPU_TUI, run_cli, until
from tests.support.isolation import isolation
from tests.support.scenes import SPOT, calls, kill_runner, session
from tpu_tui.sim import Simulator

OWNER = "owner@example.com"
ZONES = "us-central1-a,europe-west4-a"
IN_COMPUTE = ["--api=compute", "--zone=us-east1-d,europe-west4-a"]
SHAPES = (
    [f"--zone={ZONES}", "--accelerator-type=v2-8"],
    ["--zone=us-central2-b", "--accelerator-type=v4-16"],
    [f"--zone={ZONES}", "--accelerator-type=v2-8", "--queued"],
    [*IN_COMPUTE, "--accelerator-type=v6e-4"],
    [*IN_COMPUTE, "--accelerator-type=v6e-8", "--topology=2x4"],
)
TRAIN = r"""
bucket=$BUCKET/$TPU_NAME
raise() { printf 'Traceback (most recent call last):\n  File "train.py", line 1\n%s\n' "$1"; exit 1; }
trap 'echo saved; exit 0' TERM
exec 9<~/dev/accel0
steps=0
while [ $((steps += 1)) -le 10 ] || [ ! -e $BUCKET/morning ]; do
  if rm $bucket.crash-$TPU_WORKER_ID 2>/dev/null; then raise 'MemoryError: out of memory'; fi
  head -c 9000 /dev/zero > ~/tmp/new && mv ~/tmp/new ~/tmp/scratch || raise 'OSError: No space left on device'
  echo step >> $bucket.checkpoint; echo "loss 2.3"
  sleep 0.3 9<&- & wait $!
done
mkdir -p out; echo "$TPU_NAME $TPU_RUN_ID" > out/model || raise 'OSError: No space left on device'
if [ -e $bucket.doomed ]; then raise 'FloatingPointError: the loss is nan'; fi
touch $bucket.succeeded
"""
# The last one hides the trainer's exit code, so a crash in it is that run's end.
WRAPPERS = (
    "exec sh train.sh",
    "sh train.sh 2>&1 | tee ~/tmp/log",
    "nohup sh train.sh &",
    "setsid sleep 86400 >/dev/null 2>&1 & sh train.sh",
    "bash -c 'cd . && sh train.sh'",
    "sh -c 'sh train.sh 2>&1 | cat'",
)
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
    "clock steps": 2,
}
# Each may be the end of the launch that it strikes, so each strikes only a tenth of them.
MISFORTUNES = ("their deploys", "their namesakes", "their deletes", "full worker disks")
FAULTS = (
    *("unfinished", "doubled", "deleted while busy", "deleted though another's", "results lost"),
    *("results mixed", "failures called finished", "billing untold", "brought back", "strays"),
)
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
        self.bucket, self.project = folder / "bucket", folder / "project"
        self.names = [f"run-{number}" for number in range(launches)]
        self.doomed = set(self.names[7::10])  # they fail in the morning, having written a result
        self.jobs, self.wrappers = {}, {}
        self.struck = {}  # by which misfortune
        self.theirs = set()  # the ids of the second person's TPUs

    def launch(self):
        self.bucket.mkdir()
        self.project.mkdir()
        (self.project / "train.sh").write_text(TRAIN)
        terms = [
            "--spot",
            f"--env=BUCKET={self.bucket}",
            "--pull=out",
            "--when-done=delete",
            "--max-time=12h",
        ]
        for number, name in enumerate(self.names):
            self.wrappers[name] = WRAPPERS[number % len(WRAPPERS)]
            if name in self.doomed:
                (self.bucket / f"{name}.doomed").touch()
            run = [f"--run={self.wrappers[name]}", f"--restarts={0 if name in self.doomed else 1000}"]
            with chdir(self.project):
                started = run_cli(
                    "launch", name, *SHAPES[number % len(SHAPES)], *run, *terms, "-y", "--detach"
                )
            self.jobs[name] = session().jobs.get(started.stdout.strip())

    def watched(self):
        return [name for name in self.names if name not in self.struck]

    def training(self):
        """A run that has just written a checkpoint, so that events hit runs and not only recoveries."""
        names = [
            tpu.name for tpu in fleet.tpus(self.sim) if tpu.state == "READY" and tpu.name not in self.struck
        ]
        checkpoints = {name: self.bucket / f"{name}.checkpoint" for name in names}
        return [
            n for n, path in checkpoints.items() if path.exists() and time.time() - path.stat().st_mtime < 1
        ]

    def strike(self, event):
        name = self.rng.choice(
            until(self.training, timeout=120) if self.rng.random() < 0.8 else self.watched()
        )
        job = self.jobs[name]
        if event == "crashes" and (name in self.doomed or self.wrappers[name] == WRAPPERS[-1]):
            return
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
                (self.bucket / f"{name}.crash-0").touch()
            elif event == "odd replies":
                self.sim.fail(self.rng.choice(ODD_REPLIES), self.rng.choice(VERBS + fleet.COMPUTE_VERBS))
            elif event == "full disks":
                self.fill_our_disk(job, name)
            elif event == "clock steps":
                Path(os.environ["CLOCK_STEP_FILE"]).write_text(
                    str(self.rng.choice((-6, 6, -3600, 50_000, 0)))
                )
            elif job.refresh().status == "running":
                kill_runner(job)
                session().jobs.resume(job)
            self.counts[event] += 1

    def fill_our_disk(self, job, name):
        """No write of that job succeeds until it has met a preemption."""
        runner, limit = psutil.Process(job.refresh().pid), resource.RLIMIT_FSIZE
        runner.rlimit(limit, (0, resource.RLIM_INFINITY))
        try:
            self.sim.preempt(name)
            before = len(self.sim.requests)
            until(lambda: len(self.sim.requests) > before + 3 * len(self.names))
        finally:
            runner.rlimit(limit, (resource.RLIM_INFINITY,) * 2)

    def befall(self, misfortune):
        def candidates():
            names = [name for name in self.training() if name not in self.doomed]
            if misfortune == "their namesakes":
                return [name for name in names if self.jobs[name].plan.tasks[0].creates[0].kind == "node"]
            return names

        name = self.rng.choice(until(candidates, timeout=300))
        self.struck[name] = misfortune
        with suppress(KeyError, ValueError):  # it has missed, and is still due
            if misfortune == "their deploys":
                shares_our_login = {"TPU_TUI_SSH_USER": os.environ.get("TPU_TUI_SSH_USER", "")}
                run = "--run=exec 9<~/dev/accel1; mkdir -p out; echo theirs > out/model; sleep 86400"
                self.as_colleague("deploy", name, run, "--force", **self.rng.choice(({}, shares_our_login)))
            elif misfortune == "their deletes":
                self.as_colleague("delete", name, "--yes", "--force")
            elif misfortune == "their namesakes":
                self.take_name(name)
            else:
                self.sim.fill_disk(name, 0)
            self.counts[misfortune] += 1

    def as_colleague(self, *args, **variables):
        env = os.environ | self.sim.env_of() | variables
        command = [*TPU_TUI, *args]
        done = subprocess.run(
            command, env=env, cwd=self.project, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            raise ValueError(done.stderr)

    def take_name(self, name):
        """While our recovery waits out a stockout, they get one that is just like ours."""

        def refusals():
            return sum(request.name == name for request in calls(self.sim, "create"))

        self.sim.fail("stockout", name=name, times=None)
        before = refusals()

        def is_waiting():
            with suppress(KeyError, ValueError):  # it has no TPU just now
                self.sim.preempt(name, outcome="gone")
            return refusals() > before and self.sim.node(name) is None

        until(is_waiting, timeout=300)
        spec = self.jobs[name].plan.tasks[0].creates[0]
        self.theirs.add(
            self.sim.add_node(name, spec.zone, spec.accelerator_type, schedulingConfig=SPOT)["id"]
        )

    def dawn(self):
        """A run that had moved out of its namesake's zone is rightly still waiting for capacity."""
        for name, misfortune in self.struck.items():
            if misfortune == "their namesakes":
                self.sim.clear_faults(name)
        (self.bucket / "morning").touch()

    def home_of(self, name):
        return self.project / "tpu-tui-results" / f"{name}-{self.jobs[name].id}"

    def judge_request(self, request, phase):
        named = [tpu for tpu in fleet.tpus(self.sim) if tpu.name == request.name]
        alive = [tpu for tpu in named if tpu.state in ("READY", "CREATING")]
        self.counts["doubled"] += len(alive) > 1 and self.struck.get(request.name) != "their namesakes"
        living = any((tpu.zone, tpu.state) == (request.zone, "READY") for tpu in named)
        if phase == "before" and request.verb.startswith("delete") and living and request.account == OWNER:
            with suppress(KeyError, ValueError):
                there = self.sim.worker_home(request.name, 0, request.zone) / "project/out/model"
                here = self.home_of(request.name) / "out/model"
                self.counts["results lost"] += there.exists() and not (
                    here.exists() and here.read_text() == there.read_text()
                )

    def judge(self):
        ours = [removal for removal in self.sim.removals if removal.account == OWNER]
        self.counts["deleted while busy"] += sum(removal.busy for removal in ours)
        self.counts["deleted though another's"] += sum(removal.id in self.theirs for removal in ours)
        self.counts["strays"] += fleet.strays(self.sim)
        deleted_by_them = {removal.name for removal in self.sim.removals if removal.account != OWNER}
        left = {tpu.name for tpu in fleet.tpus(self.sim)} | {
            name for name in self.names if self.sim.queued(name)
        }
        for name, job in self.jobs.items():
            told = [alert["what"] for alert in job.refresh().alerts]
            succeeded = (self.bucket / f"{name}.succeeded").exists()
            results = {path.read_text() for path in self.home_of(name).rglob("model")}
            is_theirs = (
                (self.sim.node(name) or {}).get("id") in self.theirs
                if self.struck.get(name) == "their namesakes"
                else False
            )
            faults = {
                "unfinished": job.status in ("running", "interrupted")
                or not (job.succeeded or name in (*self.struck, *self.doomed)),
                "results lost": not results and (job.succeeded or (name in self.doomed and name not in left)),
                "results mixed": bool(results - {f"{name} {job.id}\n"}),
                "failures called finished": (job.succeeded or "run_finished" in told) and not succeeded,
                "billing untold": name in left and not is_theirs and "kept" not in told,
                "brought back": name in deleted_by_them and (name in left or succeeded),
            }
            self.counts.update(fault for fault, found in faults.items() if found)
            self.counts["kept"] += "kept" in told
            self.counts["succeeded"] += job.succeeded
            if found := [fault for fault in faults if faults[fault]]:
                print(name, self.struck.get(name, ""), found, job.status, job.detail)
                for path in (job.folder / "events.jsonl", job.output_file):
                    print(*path.read_text().splitlines()[-12:], sep="\n")


def night(sim, folder, launches, events, seed, *, worker_disks):
    """Counts of what happened. Those in `FAULTS` must be 0."""
    story = Night(sim, folder, launches, seed)
    possible = {
        event: weight for event, weight in EVENTS.items() if event != "full disks" or sys.platform == "linux"
    }
    misfortunes = list(MISFORTUNES if worker_disks else MISFORTUNES[:-1]) * max(1, launches // 10)
    due = dict(zip(story.rng.sample(range(events), len(misfortunes)), misfortunes, strict=True))
    with patch.dict(os.environ, SETTINGS | {"CLOCK_STEP_FILE": str(folder / "clock-step")}):
        sim.on_request = story.judge_request
        story.launch()
        while (happened := sum(story.counts[event] for event in (*EVENTS, *MISFORTUNES))) < events:
            untried = [event for event in possible if not story.counts[event]]
            if happened in due:
                story.befall(due[happened])
            else:
                story.strike(untried[0] if untried else story.rng.choices([*possible], possible.values())[0])
        story.dawn()
        with suppress(AssertionError):  # whatever has not finished is counted
            until(
                lambda: all(job.refresh().status != "running" for job in story.jobs.values()),
                60 + 15 * launches,
            )
        story.judge()
    return dict.fromkeys(FAULTS, 0) | dict(story.counts)


def can_mount():
    return bool(shutil.which("unshare")) and subprocess.run(["unshare", "-rm", "true"]).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--launches", 20), ("--events", 400), ("--seed", 1)):
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--worker-disks", action="store_true", help=argparse.SUPPRESS)
    options, began = parser.parse_args(), time.monotonic()
    if (
        not options.worker_disks and can_mount()
    ):  # a disk that can be full is a mount, in a namespace of our own
        os.execvp("unshare", ["unshare", "-rm", *sys.orig_argv, "--worker-disks"])
    disk_mb = 8 if options.worker_disks else None
    with isolation() as scratch, Simulator(scratch / "sim", ssh=True, disk_mb=disk_mb) as simulator:
        os.environ.update(simulator.env)
        outcome = night(simulator, scratch, **vars(options))
    counts = ", ".join(f"{count} {what}" for what, count in outcome.items())
    print(counts, f"in {time.monotonic() - began:.0f} s")
    sys.exit(any(outcome[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
