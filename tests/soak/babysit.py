"""Babysitting through preemptions, faults and kill -9: python -m tests.soak.babysit

The judge is the simulator's own record of what was created and deleted.
"""

import argparse
import os
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

from tests.soak import fleet
from tests.support.compute import create
from tests.support.helpers import until
from tests.support.isolation import isolation
from tests.support.scenes import SPOT, kill_runner, session, start_job
from tpu_tui.sim import Simulator

IN_COMPUTE = {2: {"accelerator_type": "v6e-4"}, 3: {"accelerator_type": "v6e-8", "topology": "2x4"}}
SHORTAGES = [(fault, "create") for fault in ("stockout", "stockout_disguised", "preempted_during_create")]
SHORTAGES += [("stockout", "create_instance")]
VERBS = ("get", "get_queued", "create", "create_queued", "delete", "delete_queued", "operation", "catalog")


def soak(sim, tpus, preemptions, seed, limit=900):
    """Counts of what happened. `lost`, `duplicated`, `left behind` and `healthy deleted` must be 0."""
    rng, counts, deadline = random.Random(seed), Counter(), time.monotonic() + limit
    names = [f"tpu-{number}" for number in range(tpus)]
    for number, name in enumerate(names):
        fields = {"labels": {"number": str(number)}, "metadata": {"startup-script": f"echo {name},x"}}
        if number % 5 in IN_COMPUTE:
            create(name, scheduling="spot", **IN_COMPUTE[number % 5], **fields)
        elif number % 5 == 4:
            sim.add_queued(name, spot=True, node=fields)
        else:
            sim.add_node(name, schedulingConfig=SPOT, **fields)
    sim.events.clear()
    wanted = {name: fleet.settings(sim, name) for name in names}
    login = {
        "CLOUDSDK_AUTH_ACCESS_TOKEN": "",
        "GOOGLE_APPLICATION_CREDENTIALS": str(sim.service_account_file()),
    }

    def ready():
        return [tpu.name for tpu in fleet.tpus(sim) if tpu.state == "READY"]

    with patch.dict(os.environ, login, TPU_TUI_MAX_RECOVERIES_PER_DAY="100000", TPU_TUI_POLL_INTERVAL="0.05"):
        job = start_job("babysit", "tpu-*", "--interval=0.1")
        while counts["preemptions"] < preemptions and time.monotonic() < deadline:
            name = rng.choice(until(ready))
            if rng.random() < 0.3:
                sim.fail(*rng.choice(SHORTAGES))
                counts["stockouts"] += 1
            if rng.random() < 0.6:
                fault = rng.choice(("rate_limit", "outage", "lost_reply", "lost_request"))
                sim.fail(fault, rng.choice(VERBS + fleet.COMPUTE_VERBS))
                counts[fault] += 1
            if rng.random() < 0.05:
                sim.expire_tokens()
                counts["expired tokens"] += 1
            sim.preempt(name, outcome=rng.choice(("PREEMPTED", "TERMINATED", "gone")))
            counts["preemptions"] += 1
            if rng.random() < 0.1 and job.refresh().status == "running":
                kill_runner(job)
                session().jobs.resume(job)
                counts["kills"] += 1
        with suppress(AssertionError):  # whatever has not come back is counted below
            until(
                lambda: len(ready()) == tpus and not any(p.facts.get("recovery") for p in job.refresh().tasks)
            )
        watched = {progress.task.ref.name for progress in job.refresh().tasks if progress.status == "running"}
        kill_runner(job)
    for progress in job.tasks:
        if progress.message:
            print(progress.task.ref.name, progress.message)
    back = {name for name in ready() if fleet.settings(sim, name) == wanted[name]}
    creates = sum(event.what == "created" for event in sim.events)
    deleted = [event.state for event in sim.events if event.what == "deleted"]
    return dict(counts) | {
        "lost": tpus - len(back & watched),
        "duplicated": max(
            0, len(fleet.tpus(sim)) - tpus, creates - counts["preemptions"] - counts["stockouts"]
        ),
        "left behind": fleet.strays(sim),
        "healthy deleted": sum(
            state not in ("PREEMPTED", "TERMINATED", "SUSPENDED", "FAILED") for state in deleted
        ),
    }


def passed(result, preemptions):
    return result["preemptions"] == preemptions and not any(
        result[k] for k in ("lost", "duplicated", "left behind", "healthy deleted")
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--tpus", 20), ("--preemptions", 500), ("--seed", 1)):
        parser.add_argument(option, type=int, default=default)
    options, began = parser.parse_args(), time.monotonic()
    with isolation() as scratch, Simulator(scratch / "sim") as simulator:
        os.environ.update(simulator.env)
        outcome = soak(simulator, **vars(options))
    print(
        ", ".join(f"{count} {what}" for what, count in outcome.items()),
        f"in {time.monotonic() - began:.0f} s",
    )
    sys.exit(not passed(outcome, options.preemptions))
