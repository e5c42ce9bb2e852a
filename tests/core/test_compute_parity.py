"""The gcloud lines that a plan shows, run by real gcloud, make what our own requests make."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.compute import A, carry_out, create, everything, plan_of, rows, settings_of
from tests.support.helpers import GCLOUD_WITH_COMPUTE_TPUS, need_gcloud, until
from tests.support.scenes import session
from tpu_tui.cloud.changes import Edit
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.planning.update import plan_update

pytestmark = pytest.mark.slow
EVERY_OPTION = {
    "network": "net1",
    "subnetwork": "sub1",
    "internal_ips": True,
    "tags": ("a", "b"),
    "labels": {"team": "ml", "empty": ""},
    "metadata": {"startup-script": "#!/bin/sh\necho a,b=c `id`\n"},
    "service_account": "sa@demo-project.iam.gserviceaccount.com",
    "scopes": ("storage-ro", "logging-write"),
    "data_disks": ("source=shared,mode=read-only",),
    "description": 'it\'s "mine", $(really)',
    "shielded_secure_boot": True,
    "boot_disk_size": "200GB",
}
CASES = {
    "spot": {"accelerator_type": "v6e-8", "scheduling": "spot", "max_run_duration": "4h", **EVERY_OPTION},
    "flex": {"accelerator_type": "v6e-1", "scheduling": "flex-start", "max_run_duration": "4h"},
    "reserved": {"accelerator_type": "v6e-4", "reservation": "r1"},
    "slice": {"accelerator_type": "v6e-8", "topology": "2x4", "scheduling": "spot", **EVERY_OPTION},
}


@pytest.fixture
def paste(sim, monkeypatch):
    monkeypatch.setenv("TPU_TUI_POLL_INTERVAL", "0.002")
    gcloud = need_gcloud(GCLOUD_WITH_COMPUTE_TPUS)
    where = [gcloud, "info", "--format=value(basic.python_location,installation.sdk_root)"]
    python, sdk = subprocess.run(where, check=True, capture_output=True, text=True).stdout.strip().split("\t")

    def paste(*plans):
        lines = [shlex.split(line) for plan in plans for line in plan.commands().split(" &&\n")]
        assert {line[0] for line in lines} == {"gcloud"}
        command = [python, Path(__file__).with_name("gcloud_in_turn.py"), sdk]
        given = json.dumps([line[1:] for line in lines])
        result = subprocess.run(command, input=given, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr.rpartition("$ gcloud")[2][:1500]
        until(lambda: all(row.ready for row in rows().values()))

    return paste


def test_creates_and_deletes(sim, paste):
    shared = sim.compute.add_disk("shared", A, type="hyperdisk-ml")
    plans = [create(name, run=False, **options) for name, options in CASES.items()]
    paste(*plans)
    by_gcloud = {name: settings_of(sim, name) for name in CASES}
    paste(plan_of("delete", "*"))
    assert {kind: [each["name"] for each in found] for kind, found in everything(sim).items()} == {
        "disks": [shared["name"]]
    }
    assert {carry_out(plan).status for plan in plans} == {"done"}
    assert {name: settings_of(sim, name) for name in CASES} == by_gcloud


def test_a_recreate_of_what_someone_else_made_and_an_edit(sim, paste):
    disk = sim.compute.add_disk("data", A)
    sim.compute.add_instance(
        "host", A, labels={"old": "1"}, disks=[{"source": disk["selfLink"], "autoDelete": True}]
    )
    sim.compute.add_slice("regional", A, type="v6e-8", regional=True, model="FLEX_START")
    before, edit = settings_of(sim, "regional"), Edit({"new": "2"}, ("old",), {"k": "a,b"})
    paste(plan_of("recreate", "*"), plan_update(Planner(session()), session().find(["host"]), edit))
    assert (settings_of(sim, "regional"), "region" in sim.compute.group("regional")) == (before, True)
    host = settings_of(sim, "host")[1]
    assert (host["labels"], host["metadata"]["k"], host["disks"][1][2]) == ({"new": "2"}, "a,b", "data")
