"""Stored runs with curves, and sweeps of them."""

from dataclasses import replace

from tests.runs.support import HOUR, stored
from tpu_tui.ops.records.curves import record_text
from tpu_tui.ops.records.runs import new_run_id


def store_run(settings, name, outcome="finished", why="", *, hours_ago=2, losses=(), **spec):
    """It lasted an hour. `losses` has a `{step: loss}` for each attempt; all but the last were preempted."""
    run = stored(name, outcome, why=why, ago=hours_ago, settings=settings, **spec)
    last, attempts = run.status.attempts[0], []
    for number, points in enumerate(losses, 1):
        began, ended = (last.began + HOUR * part / len(losses) for part in (number - 1, number))
        cause = last.cause if number == len(losses) else "preempted"
        attempts.append(replace(last, start=f"start{number}", began=began, ended=ended, cause=cause))
        text = "".join(f"step {step} loss {loss}\n" for step, loss in points.items())
        record_text(run.folder, number, attempts[-1].start, text)
    run.update(replace(run.status, attempts=tuple(attempts) or (last,)))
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
