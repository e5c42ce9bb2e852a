"""A --parallel sweep through preemptions, reboots, stockouts and kill -9: python -m tests.soak.sweep"""

import argparse
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.helpers import run_cli, until
from tests.support.isolation import isolation
from tests.support.scenes import ZONE, session, start_job
from tpu_tui.ops.records.runs import Runs
from tpu_tui.sim import Simulator

STEPS = 8
# It resumes from `out`, exits 0 on a preemption's notice, and tells a witness of whatever it should not see.
TRAINER = f"""
import fcntl, os, signal, sys, time
me, witness = os.environ["TPU_SWEEP_INDEX"], sys.argv[1]
def tell(what):
    open(f"{{witness}}/{{what}}-{{me}}", "a").close()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
chip, alone = open(os.path.expanduser("~/dev/accel0")), open(f"{{witness}}/lock.{{me}}", "w")
try:
    fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    tell("doubled")
for folder in ("out", "scratch"):
    os.makedirs(folder, exist_ok=True)
    if any(not name.startswith(me + ".") for name in os.listdir(folder)):
        tell("mixed")
open(f"scratch/{{me}}.tmp", "w").close()
if done := len(os.listdir("out")):
    tell("resumed")
for step in range(done, {STEPS}):
    time.sleep(1.5 if step == 2 else 0.2)
    open(f"out/{{me}}.{{step}}", "w").close()
sys.exit(int(me) % 7 == 3)
"""
SETTINGS = {"POLL_INTERVAL": 0.05, "BABYSIT_INTERVAL": 0.5, "SETTLE_TIME": 4, "MIRROR_INTERVAL": 0.3}
EVENTS = ["preemption"] * 3 + ["notice"] * 3 + ["kill"] * 3 + ["vanishing", "reboot", "stockout"]


def soak(sim, scratch, seed, runs, tpus, events):
    """What was injected, and each fault that the witness, the results or the simulator shows."""
    chance, injected = random.Random(seed), Counter()
    (witness := scratch / "witness").mkdir()
    Path("train.py").write_text(TRAINER)
    tpu = ["--zone", ZONE, "--accelerator-type=v4-8", "--spot", f"--count={runs}", f"--parallel={tpus}"]
    work = [f"--run=python3 train.py {witness}", "--pull=out", f"--to={scratch}/home", "--when-done=delete"]
    job = start_job("launch", "lr", *tpu, *work)
    while injected.total() < events and job.refresh().status == "running":
        time.sleep(chance.uniform(0.5, 5))
        with suppress(
            ValueError, LookupError, ProcessLookupError
        ):  # that TPU or process is not there just now
            injected[_inject(sim, job, chance.choice(EVENTS), f"lr-{chance.randrange(tpus)}")] += 1
    until(lambda: job.refresh().status != "running", 600)
    faults = Counter(path.name.partition("-")[0] for path in witness.glob("*-*"))
    injected["runs that went on from a copy"] = faults.pop("resumed", 0)
    for number, run in enumerate(map(Runs(session().settings).get, job.plan.tasks[0].watch.queue)):
        faults["wrong state"] += run.status.state != ("failed" if number % 7 == 3 else "finished")
        home = {path.name for path in (scratch / f"home/lr-{number}/out").glob("*")}
        faults["wrong results"] += home != {f"{number}.{step}" for step in range(STEPS)}
    faults["left billing"] = len(sim.nodes())
    return injected, +faults, job


def _inject(sim, job, event, name):
    if event == "kill":
        os.kill(job.pid, signal.SIGKILL)
        until(lambda: job.refresh().status != "running")
        if job.status == "interrupted":
            session().jobs.resume(job)
    elif event == "stockout":
        sim.stockout(ZONE)
        time.sleep(3)
        sim.stockout(ZONE, over=True)
    elif (sim.node(name) or {}).get("state") != "READY":
        raise LookupError(name)
    elif event == "reboot":
        sim.reboot(name)
    else:
        sim.preempt(name, outcome="gone" if event == "vanishing" else "PREEMPTED", graceful=event == "notice")
    return event


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seed": 1, "runs": 40, "tpus": 4, "events": 60}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with isolation() as scratch, Simulator(scratch / "sim", ssh=True) as sim:
        settings = SETTINGS | {"MAX_RECOVERIES_PER_DAY": 1000}
        os.environ.update(sim.env | {f"TPU_TUI_{name}": str(value) for name, value in settings.items()})
        (scratch / "code").mkdir()
        os.chdir(scratch / "code")
        injected, faults, job = soak(sim, scratch, **vars(parser.parse_args()))
        print(f"Injected: {dict(injected)}\nFaults: {dict(faults) or 'none'}")
        if faults:
            print(run_cli("runs").stdout, run_cli("jobs", "show", job.id).stdout, sep="\n")
            print(*(alert["text"] for alert in job.alerts), job.output_file.read_text()[-3000:], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
