"""Records of runs, written as a controller would leave them."""

import json
import os
import time
from dataclasses import replace

from tests.support.helpers import run_cli
from tests.support.scenes import ZONE, session
from tests.support.team import share_a_bucket
from tpu_tui.ops.ledger.published import Attempt, Published, Stay, object_name, text_of
from tpu_tui.ops.records.runs import Machine, RunAttempt, Runs, RunSpec, Status, Tenure, new_run_id
from tpu_tui.settings import load_settings
from tpu_tui.text import iso_time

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


# The team's bucket.


def team_of(sim, monkeypatch):
    """Sets one up, and returns what a colleague's shell adds to ours."""
    share_a_bucket(sim, monkeypatch, "gs://lab")
    return sim.env_of()


def objects(sim):
    """The published runs by their names; None for one that is no JSON."""
    found = {}
    for name, each in dict(sim.storage.by_name["lab"].objects).items():
        if (name := name.partition("/")[2]).startswith("runs/"):
            text = each.data["metadata"]["tpu-tui"]
            found[name] = json.loads(text) if text.endswith("}") else None
    return found


def publish_as_given(run_id, status):
    """A run that has no record here."""
    session().team_bucket.put(object_name(run_id, status.created), text_of(status), None)


def plant(sim, name, text):
    sim.storage.put("lab", f"{sim.project}/{name}", **{"tpu-tui": text})
    return name


def published_ago(sim, name, hours):
    sim.storage.by_name["lab"].objects[f"{sim.project}/{name}"].data["updated"] = iso_time(
        time.time() - hours * HOUR
    )


def going(name, ago=1, until=None, **more):
    """The status of a colleague's watched run."""
    began, until = round(time.time() - ago * HOUR), round(until or time.time())
    status = Published(
        name,
        "ben@lab.org",
        "running",
        began,
        until,
        watched=True,
        open=True,
        started=began,
        tpu=name,
        zone=ZONE,
        accelerator_type="v4-8",
        script="train.py",
        metrics={"loss": "2.5"},
        cost=V4_8 * ago,
        attempt_count=1,
        attempts=(Attempt(began, until, ""),),
        stays=(Stay(name, ZONE, "v4-8", "on-demand", 1, ((began, until),)),),
    )
    return replace(status, **more)
