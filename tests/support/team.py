"""A lab: a bucket, and shells on other machines."""

import json
import os

from tests.support.helpers import run_cli
from tpu_tui.sim.identity import COLLEAGUE

LEASES = "team/demo-project/leases/us-central2-b"


def share_a_bucket(sim, monkeypatch, folder="gs://lab/team"):
    sim.storage.add_bucket("lab")
    sim.storage.grant("lab", COLLEAGUE)
    monkeypatch.setenv("TPU_TUI_TEAM_BUCKET", folder)


def their_machine(sim, account=COLLEAGUE):
    return os.environ | sim.env_of(account)


def my_other_machine(sim):
    return os.environ | {"XDG_STATE_HOME": str(sim.root / "other-machine")}


def held(**options):
    return json.loads(run_cli("reservations", "--format=json", **options).stdout)


def storage_calls(sim):
    return [request for request in sim.requests if "/storage/" in request.path]
