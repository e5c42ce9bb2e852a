"""A JAX and Orbax trainer, on CPU, through five preemptions: python -m tests.soak.resume PYTHON_WITH_JAX

It must end with the weights of an undisturbed run. A run that began again from step 0 would too, so each
attempt must also go on from a checkpoint, and from none older than the newest in the copy.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from tests.support.helpers import run_cli, until
from tests.support.isolation import isolation
from tests.support.scenes import ZONE, session
from tpu_tui.ops.records.mirror import mirror_folder
from tpu_tui.ops.records.runs import Runs
from tpu_tui.remote.transfer.mirror import Store
from tpu_tui.sim import Simulator

TRAINER = Path(__file__).with_name("orbax_trainer.py")
PREEMPTIONS, MID_SAVE = 5, 3
MOST_STEPS = 200  # from one to the next
UNFINISHED = "*.orbax-checkpoint-tmp"
SETTINGS = {
    "TPU_TUI_POLL_INTERVAL": "0.1",
    "TPU_TUI_BABYSIT_INTERVAL": "1",
    "TPU_TUI_SETTLE_TIME": "3",
    "TPU_TUI_MIRROR_INTERVAL": "2",
}
# So that JAX and Orbax are kept to loopback on the worker too.
GUARDS = ("PYTHONPATH", "LOOPBACK_VIOLATIONS", "GCE_METADATA_HOST", "GCE_METADATA_IP", "JAX_PLATFORMS")


class Preemption(NamedTuple):
    kind: str
    reached: int
    copied: int  # the newest step in the copy, just before
    resumed: int


def undisturbed(python, folder):
    folder.mkdir()
    (folder / "hurry").touch()
    subprocess.run([python, TRAINER, folder], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return (folder / "out/weights").read_bytes()


def disturbed(sim, python, folder, rng):
    """The results' folder, and the preemptions."""
    (project := folder / "project").mkdir()
    shutil.copy(TRAINER, project)
    command = f"exec 9<~/dev/accel0; {shlex.join([python, TRAINER.name, str(folder)])}"
    terms = [
        "--spot",
        "--pull=out",
        "--when-done=delete",
        *(f"--env={name}={os.environ[name]}" for name in GUARDS),
    ]
    with chdir(project):
        tpu = ["pod", f"--zone={ZONE}", "--accelerator-type=v4-8"]
        job = session().jobs.get(
            run_cli("launch", *tpu, f"--run={command}", *terms, "-y", "--detach").stdout.strip()
        )
    run = Runs(session().settings).get(job.id)

    def wait(condition):
        until(lambda: condition() or job.refresh().status != "running", timeout=600)
        assert job.status == "running", job.detail

    def resumed():
        return (
            list(map(int, (folder / "resumed").read_text().split())) if (folder / "resumed").exists() else []
        )

    def newest_copied():
        contents = Store(mirror_folder(run)).read()
        names = (
            [item.name.removeprefix("out/ckpt/") for item in contents.workers[0].items] if contents else []
        )
        return max((int(name) for name in names if name.isdigit()), default=0)

    def out():
        return sim.worker_home("pod", 0) / "project/out"

    def reached():
        return json.loads((out() / "metrics.jsonl").read_text().split("\n")[-2])["step"]

    def is_saving():
        return any((out() / "ckpt").glob(UNFINISHED))

    wait(newest_copied)
    aimed, story = rng.sample(range(PREEMPTIONS), MID_SAVE), []
    for number in range(PREEMPTIONS):
        target = reached() + rng.randrange(1, MOST_STEPS)
        wait(lambda target=target: reached() >= target)
        copied, graceful = newest_copied(), number not in aimed and rng.random() < 0.5
        if number in aimed:
            wait(is_saving)
        kind, step = "mid-save" if is_saving() else "graceful" if graceful else "hard", reached()
        sim.preempt("pod", outcome=rng.choice(("PREEMPTED", "TERMINATED", "gone")), graceful=graceful)
        wait(lambda number=number: len(resumed()) > number + 1)
        story.append(Preemption(kind, step, copied, resumed()[-1]))
    (folder / "hurry").touch()
    until(lambda: job.refresh().status != "running", timeout=600)
    assert job.succeeded, job.detail
    assert not mirror_folder(run).exists() and not sim.nodes()
    return Path(run.spec.terms.to), story


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one that has jax and orbax-checkpoint")
    parser.add_argument("--seed", type=int, default=1)
    options, began = parser.parse_args(), time.monotonic()
    python = os.path.abspath(options.python)
    with isolation() as scratch, Simulator(scratch / "sim", ssh=True) as sim:
        os.environ.update(sim.env | SETTINGS | {"JAX_PLATFORMS": "cpu"})
        expected = undisturbed(python, scratch / "undisturbed")
        results, story = disturbed(sim, python, scratch, random.Random(options.seed))
        same = (results / "out/weights").read_bytes() == expected
        told = json.loads(run_cli("history", "pod", "--format=json").stdout)
    for each in story:
        print(f"A {each.kind} preemption at step {each.reached}: resumed from {each.resumed}")
    print(*(each["message"] for each in told if each["event"] in ("recovered", "mirror_paused")), sep="\n")
    faults = {
        "other weights": not same,
        "an attempt went back": any(not 0 < each.copied <= each.resumed for each in story),
        "no attempt got further": story[0].resumed == story[-1].resumed,
        "too few in mid-save": sum(each.kind == "mid-save" for each in story) < 2,
    }
    found = [fault for fault, happened in faults.items() if happened]
    print(
        ", ".join(found) or f"The same {len(expected)} bytes of weights",
        f"in {time.monotonic() - began:.0f} s",
    )
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
