"""Records of runs, written as a controller would leave them."""

import json
import os
import time
from dataclasses import replace

from tests.support.helpers import run_cli
from tests.support.scenes import ZONE
from tpu_tui.ops.records.runs import Machine, RunAttempt, Runs, RunSpec, Status, Tenure, new_run_id
from tpu_tui.settings import load_settings

HOUR = 3600
V4_8 = 12.88  # dollars an hour


def stored(name, outcome="finished", *, ago=2, hours=1, setup=0, why="", tpu_id="1", settings=None, **spec):
    """It got its TPU `ago` hours ago, and ran after `setup` hours. With no outcome, it was deployed."""
    began = time.time() - ago * HOUR
    started = began + setup * HOUR
    ended = started + hours * HOUR if outcome else None
    base = RunSpec(new_run_id(), name, "launch" if outcome else "deploy", "ana@lab", began, (ZONE,), "v4-8")
    spec = replace(base, **{"command": "python train.py", "scheduling": "on-demand"} | spec)
    run = Runs(settings or load_settings()).create(spec)
    attempt = RunAttempt("start", ZONE, tpu_id, started, ended, outcome, why)
    tenure = Tenure(tpu_id, name, ZONE, spec.accelerator_type, spec.scheduling, began, ended)
    run.update(Status(Machine(tpu_id, ZONE), (attempt,), outcome, why, tenures=(tenure,) if outcome else ()))
    return aged(run)


def aged(run):
    """The index does not rely on the time of a folder that has only just changed."""
    os.utime(run.folder, (time.time() - 60,) * 2)
    return run


def listed(*args):
    return json.loads(run_cli("runs", "--format=json", *args).stdout)
