"""The command that we display, run through a shell and real gcloud, makes the same change as we do."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.helpers import GCLOUD_WITH_BOOT_DISK, OLDEST_GCLOUD, need_gcloud, run_cli
from tests.support.scenes import DISKS, EVERY_SETTING, SPOT, ZONE, settings_of
from tpu_tui.sim import Simulator
from tpu_tui.text import printable, shell_line

AWKWARD = 'it\'s "a, b" $(touch pwned) `touch pwned` \\ \n# next; line ü'
CHANGES = ("create", "delete", "start", "stop", "create_queued", "delete_queued")
V4 = ["n1", "--zone", ZONE, "--accelerator-type", "v4-32"]
NODE_FLAGS = [
    *(
        "--version=tpu-vm-v4-base",
        "--network=net1",
        "--subnetwork=sub1",
        "--internal-ips",
        "--range=10.1.0.0/29",
    ),
    *(
        "--tags=a,b",
        "--labels=team=ml,empty=",
        f"--metadata=^@^k={AWKWARD}@^j=;|#~",
        f"--description={AWKWARD}",
    ),
    *("--metadata-from-file=startup-script=start up.sh", "--service-account=sa@p.iam.gserviceaccount.com"),
    *("--scopes=storage-ro,https://www.googleapis.com/auth/cloud-platform", "--shielded-secure-boot"),
    *(f"--data-disk=source={DISKS}/d1,mode=read-only", f"--data-disk=source={DISKS}/d2,mode=read-write"),
    "--boot-disk=kms-key=projects/p/locations/l/keyRings/r/cryptoKeys/k",
]


def node(**fields):
    return lambda sim: sim.add_node("n1", **fields)


def queued(**fields):
    return lambda sim: sim.add_queued("n1", **fields)


CASES = {
    "create": (None, ["create", *V4]),
    "create with every flag": (None, ["create", *V4, "--spot", *NODE_FLAGS]),
    "create preemptible": (None, ["create", *V4, "--preemptible", "--topology=2x4x2"]),
    "create reserved": (None, ["create", *V4, "--reserved", "--description=-x"]),
    "create in the second zone": (
        lambda sim: sim.fail("stockout", zone="us-central1-a"),
        ["create", "n1", "--zone=us-central1-a,europe-west4-a", "--accelerator-type=v2-8"],
    ),
    "replace": (node(state="PREEMPTED"), ["create", *V4, "--replace"]),
    "queue with every flag": (None, ["create", *V4, "--queued", "--spot", *NODE_FLAGS]),
    "queue slices": (
        None,
        ["create", *V4, "--queued", "--reserved", "--node-count=2", "--valid-until-duration=6h"],
    ),
    "queue as gcloud spells it": (
        None,
        [
            "create",
            *V4,
            "--node-id=inner",
            "--guaranteed",
            "--valid-until-time=2099-01-31T09:00:00.250Z",
            "-q",
        ],
    ),
    "delete": (node(), ["delete", "n1"]),
    "stop": (node(), ["stop", "n1"]),
    "start": (node(state="STOPPED"), ["start", "n1"]),
    "recreate": (node(**EVERY_SETTING), ["recreate", "n1", "--command", 'echo "$TPU_NAME\'s" >> hook']),
    "reimage": (node(), ["reimage", "n1", "--version=tpu-vm-v4-base"]),
    "delete queued": (queued(node_id="inner"), ["delete", "inner"]),
    "recreate queued": (queued(spot=True, node_count=2), ["recreate", "n1"]),
    "delete queued with a dead node": (
        lambda sim: (sim.add_queued("n1"), sim.update_node("n1", state="PREEMPTED")),
        ["delete", "n1"],
    ),
    "sweep": (queued(state="SUSPENDED"), ["sweep"]),
}


def changes(sim):
    def plain(body):
        tiers = {tier: True for tier in ("spot", "guaranteed") if tier in (body or {})}
        return settings_of(body or {}) | tiers

    return [
        (r.method, r.path, {k: v.lower() for k, v in r.query.items() if k != "alt"}, plain(r.body))
        for r in sim.requests
        if r.verb in CHANGES
    ]


def run_with_gcloud(script, sim):
    need_gcloud(GCLOUD_WITH_BOOT_DISK if "--boot-disk" in script else OLDEST_GCLOUD)
    result = subprocess.run(["sh"], input=script, env=os.environ | sim.env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_script_sends_what_we_send(sim, tmp_path, case):
    prepare, args = CASES[case]
    Path("start up.sh").write_text(f"#!/bin/sh\n\techo {AWKWARD}\x1b[0m\n\n")
    with Simulator(tmp_path / "twin") as twin:
        for each in (sim, twin) if prepare else ():
            prepare(each)
        script = run_cli(*args, "--dry-run").stdout
        assert not changes(sim)
        assert printable(script) == script
        run_with_gcloud(script, twin)
        run_cli(*args, "--yes")
        assert changes(sim)
        assert changes(twin) == changes(sim)
    assert not Path("pwned").exists()
    assert case != "recreate" or Path("hook").read_text() == "n1's\nn1's\n"


@pytest.mark.slow
def test_restore_too(sim):
    before = sim.add_node("n1", **EVERY_SETTING)
    run_cli("delete", "n1", "--yes")
    run_with_gcloud(run_cli("restore", "n1", "--dry-run").stdout, sim)
    assert settings_of(sim.node("n1")) == settings_of(before)


@pytest.mark.slow
def test_what_gcloud_cannot_express_comments_out_the_whole_script(sim):
    config = {"type": "V5P", "topology": "2x4x2"}
    before = sim.add_node("n1", "us-east5-a", "v5p-32", acceleratorConfig=config, schedulingConfig=SPOT)
    script = run_cli("recreate", "n1", "--dry-run").stdout
    assert "gcloud cannot set acceleratorConfig" in script
    assert [line for line in script.splitlines() if line and not line.startswith("#")] == ["set -e"]
    run_cli("recreate", "n1", "--yes")
    assert settings_of(sim.node("n1")) == settings_of(before)


TEXT = st.text(st.characters(min_codepoint=1, blacklist_categories=("Cs",)) | st.sampled_from(",^;|#~<>0'\n"))


@settings(max_examples=40)
@given(st.lists(TEXT, min_size=1, max_size=4))
def test_any_words_survive_a_shell(words):
    line = shell_line(["printf", r"%s\0", *words, f"--flag={words[0]}"])
    printed = subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout.decode()
    assert printed.split("\0")[:-1] == [*words, f"--flag={words[0]}"]
    assert printable(line) == line
