import glob
import json
import os
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.helpers import run_cli, until
from tests.support.scenes import ZONE, calls, session, start_job
from tpu_tui.ops.records.runs import Runs

NEW = ["--zone", ZONE, "--accelerator-type=v4-8", "--spot"]
# Each start adds a line to a file outside the worker, and goes on once `go` is there.
COUNTED = "echo started >> {0}/starts-$TPU_NAME; echo training; until [ -e {0}/go ]; do sleep 0.05; done"


def counted(then="true"):
    return f"--run={COUNTED.format(Path.cwd().parent)}; {then}"


def starts(name="pod"):
    path = Path.cwd().parent / f"starts-{name}"
    return len(path.read_text().splitlines()) if path.exists() else 0


def go():
    (Path.cwd().parent / "go").touch()


def launched(*args, name="pod", workers=1):
    """Once the command has begun, and the job has recorded that and has seen it running."""
    job = start_job("launch", name, *args)
    until(lambda: (starts(name) >= workers and is_seen_running(job)) or job.refresh().status != "running")
    assert job.refresh().status == "running", job.detail
    return job


def babysat(*args, run, workers=1):
    run_cli("deploy", "pod", run)
    until(lambda: starts() >= workers)
    return start_job("babysit", "pod", "--deploy", *args)


def events(job):
    """Under load a job can stand still for long enough to say so, which no test is about."""
    return [alert["what"] for alert in job.refresh().alerts if alert["what"] != "unwatched"]


def run_of(job, task=0):
    return Runs(session().settings).get(job.refresh().tasks[task].facts["run_id"])


HOLD = "exec 9<~/dev/accel0"  # a held file stands for the chips
RESULT = "mkdir -p out; cp code.txt out/result"
TO_THE_END = ["--pull=out", "--to=../home-results", "--when-done=delete"]


def result(*folders):
    return Path("../home-results", *folders, "out/result").read_text()


def after_looks(sim, job, count=20, verb="get"):
    before = len(calls(sim, verb))
    until(lambda: len(calls(sim, verb)) > before + count or job.refresh().status != "running")


def is_seen_running(job):
    return job.refresh().tasks[0].facts.get("run", {}).get("seen") == "running"


def seen_running(job):
    until(lambda: is_seen_running(job))
    return job


# A command's word that it has done all that it will do by itself.
WAITS = ': > "$TPU_TUI_START/waits"'
LASTS = f"{WAITS}; exec sleep 600"


def a_run_is_busy(sim):
    """Whether a start on a ready TPU has neither ended nor reached `WAITS`."""
    disks = [sim.root / "workers" / node["id"] for node in sim.nodes() if node["state"] == "READY"]
    folders = [disk / each for disk in disks for each in glob.glob("*/home/.tpu-tui/runs/0*", root_dir=disk)]
    return not all((folder / "waits").exists() or (folder / "end.json").exists() for folder in folders)


def hold_looks_while_busy(sim):
    """So that a short limit cannot cut off a command that is only slow."""
    sim.on_request = lambda *_: until(lambda: not a_run_is_busy(sim))


def told(name="pod"):
    """The history, as the messages of each event."""
    found = defaultdict(list)
    for each in json.loads(run_cli("history", name, "--format=json").stdout):
        found[each["event"]].append(each["message"])
    return found


def colleague(sim):
    return os.environ | sim.env_of()


def same_login(sim):
    """A colleague whose workers' login, and so home folder, is ours."""
    theirs = colleague(sim)
    return {name: value for name, value in theirs.items() if name != "TPU_TUI_SSH_USER"} | {
        name: value for name, value in os.environ.items() if name == "TPU_TUI_SSH_USER"
    }


@contextmanager
def stray(sim, name="pod"):
    """A process that is of no run, and holds a chip."""
    chip = sim.worker_home(name, 0) / "dev/accel0"
    holder = subprocess.Popen(["sh", "-c", 'exec sleep 600 <"$0"', chip])
    try:
        until(lambda: psutil.Process(holder.pid).name() == "sleep")
        yield holder
    finally:
        holder.kill()
        holder.wait()


NO_CHIPS = "echo \"RuntimeError: Unable to initialize backend 'tpu': TPU initialization failed\"; exit 1"
