"""Plays a training run: it holds the chips, logs and writes checkpoints, but computes nothing."""

import argparse
import fcntl
import json
import math
import os
import random
import sys
import time
from contextlib import ExitStack
from pathlib import Path

WORKER = int(os.environ.get("TPU_WORKER_ID", "0"))
WORKERS = int(os.environ.get("TPU_WORKER_COUNT", "1"))
RATE, DECAY = float(os.environ.get("LR", "3e-4")), float(os.environ.get("WD", "0.1"))
CHECKPOINTS = Path("checkpoints")
LOG_EVERY, SAVE_EVERY = 10, 50
BAR_WIDTH = 20
GREEN, YELLOW, CYAN, DIM = 32, 33, 36, 2


def paint(colour: int, text: str) -> str:
    return f"\x1b[{colour}m{text}\x1b[0m"


def take_chips(held: ExitStack) -> int:
    devices = sorted(Path.home().glob("dev/accel[0-9]*"))
    if not devices:
        sys.exit("No simulated chips here. Deploy this project to a TPU of the demo.")
    for device in devices:
        try:
            fcntl.flock(held.enter_context(device.open()), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("RuntimeError: Unable to initialize backend 'tpu': the TPU is already in use")
    lockfile = Path.home() / "tmp/libtpu_lockfile"
    lockfile.write_text(f"{os.getpid()}\n")
    held.callback(lockfile.unlink, missing_ok=True)  # a killed run leaves it behind, as libtpu does
    return len(devices)


def loss_at(step: int, rate: float = RATE, decay: float = DECAY) -> float:
    """The same on every worker, as after an all-reduce. A sweep can find the best rate, which is 1e-3."""
    floor = 1.9 + 0.6 * math.log10(rate / 1e-3) ** 2 + 2.5 * abs(decay - 0.1)
    noise = random.Random(f"{step} {rate} {decay}").gauss(0, 0.012)
    return floor + 8.5 / math.sqrt(1 + step / 25 * (rate / 3e-4) ** 0.1) + noise


def save(step: int) -> None:
    CHECKPOINTS.mkdir(exist_ok=True)
    partial, path = CHECKPOINTS / "partial", CHECKPOINTS / f"step-{step:06d}.json"
    partial.write_text(json.dumps({"step": step, "loss": loss_at(step), "worker": WORKER}))
    partial.replace(path)
    for old in sorted(CHECKPOINTS.glob("step-*.json"))[:-3]:
        old.unlink()
    print(paint(GREEN, "saved"), path)


def train(first: int, last: int, chips: int, options: argparse.Namespace) -> None:
    for step in range(first + 1, last + 1):
        if step == options.crash_at:
            raise RuntimeError("RESOURCE_EXHAUSTED: out of HBM, used 33.1G of 31.2G")
        filled = BAR_WIDTH * (step - first) // (last - first)
        bar = f"\033[32m{'━' * filled}╸\033[0m\033[2m{'─' * (BAR_WIDTH - filled)}\033[0m"
        if step > options.head_start:
            print(f"\r{bar} {step}/{last}", end="", flush=True)
            time.sleep(options.step_seconds)
        if step % LOG_EVERY == 0 or step == last:
            rate = RATE * min(1, step / 100)
            speed = chips * random.Random(-step).uniform(11.2, 11.9)
            loss = paint(CYAN, f"{loss_at(step):.4f}")
            print(f"\rstep {step:>5}  loss {loss}  lr {rate:.1e}  {paint(DIM, f'{speed:.0f}k tokens/s')}")
            if random.random() < 0.03:
                print(
                    paint(YELLOW, "warning:"), f"the input pipeline stalled for {random.randint(80, 400)} ms"
                )
        if step % SAVE_EVERY == 0 or step == last:
            save(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="the step to stop at, also after a resume")
    parser.add_argument("--step-seconds", type=float, default=0.25)
    parser.add_argument("--head-start", type=int, default=0, help="steps up to this one take no time")
    parser.add_argument("--crash-at", type=int, help="run out of memory at this step")
    options = parser.parse_args()
    with ExitStack() as held:
        chips = take_chips(held)
        print(f"worker {WORKER} of {WORKERS}: {chips} local chips, {chips * WORKERS} in the mesh")
        latest = max(CHECKPOINTS.glob("step-*.json"), default=None)
        first = json.loads(latest.read_text())["step"] if latest else 0
        print(f"resuming from {latest}" if latest else "initialising 1.3B parameters")
        train(first, options.steps, chips * WORKERS, options)
        print(paint(GREEN, "training finished"))


if __name__ == "__main__":
    main()
