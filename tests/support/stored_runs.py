"""Runs that are over, stored as a controller stores them."""

import time

from tpu_tui.ops.records.curves import record_text
from tpu_tui.ops.records.runs import Machine, RunAttempt, Runs, RunSpec, Status, Tenure, new_run_id

ZONE = "us-central2-b"  # where a v4-8 costs $12.88 an hour


def store_run(settings, name, outcome="finished", why="", *, hours_ago=2, losses=(), env=None, **spec):
    """It lasted an hour. `losses` has a `{step: loss}` for each attempt; all but the last were preempted."""
    began, count = time.time() - hours_ago * 3600, max(1, len(losses))
    spec = {"command": "python3 train.py", "env": env or {}, "scheduling": "on-demand"} | spec
    run = Runs(settings).create(RunSpec(new_run_id(), name, "launch", "me", began, (ZONE,), "v4-8", **spec))
    attempts = [
        RunAttempt(f"{run.id}{n}", ZONE, "1", began + 3600 * n / count, began + 3600 * (n + 1) / count, cause)
        for n, cause in enumerate([*["preempted"] * (count - 1), outcome])
    ]
    for number, points in enumerate(losses):
        text = "".join(f"step {step} loss {loss}\n" for step, loss in points.items())
        record_text(run.folder, number + 1, attempts[number].start, text)
    tenure = Tenure("1", name, ZONE, "v4-8", "on-demand", began, began + 3600)
    run.update(Status(Machine("1", ZONE), tuple(attempts), outcome, why, tenures=(tenure,)))
    return run


def store_sweep(settings, name, ends, hours_ago=2):
    """`ends` has each value of LR, with its last loss or else why it failed."""
    job, runs = new_run_id(), []
    for number, (rate, end) in enumerate(ends.items()):
        failed = isinstance(end, str)
        last = 8 if failed else end
        runs.append(
            store_run(
                settings,
                f"{name}-{number}",
                *(("failed", f"its run has failed: {end}") if failed else ()),
                hours_ago=hours_ago,
                losses=[{step: last + (100 - step) / 50 for step in range(0, 101, 10)}],
                env={"LR": rate},
                sweep=name,
                swept=("LR",),
                job=job,
            )
        )
    return runs
