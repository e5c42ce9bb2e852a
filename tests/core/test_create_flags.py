"""gcloud's create lines mean to us what they mean to real gcloud, or are refused by name."""

import json
import os
import random
import shlex
import subprocess
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import click
import pytest

from tests.support.helpers import GCLOUD_WITH_BOOT_DISK, need, need_gcloud
from tests.support.scenes import DISKS, ZONE
from tpu_tui.cli.create import create, create_options_from
from tpu_tui.cli.main import cli
from tpu_tui.cloud.changes import Change
from tpu_tui.cloud.tpu_api.commands import gcloud_line
from tpu_tui.cloud.tpu_api.specs import pruned
from tpu_tui.errors import BadInput
from tpu_tui.model import Ref
from tpu_tui.ops.planning.create_fields import FIELDS
from tpu_tui.ops.planning.create_options import build_specs, create_options_of
from tpu_tui.ops.planning.gcloud_syntax import parse_map
from tpu_tui.settings import load_settings

VM = "tpu-vm --accelerator-type v4-8 --version r"
QUEUE = "queued-resources --accelerator-type v6e-8 --runtime-version r"
ONE = f"{QUEUE} --node-id inner"
HOST = "--machine-type ct6e-standard-4t"
FLEX = "--provisioning-model=FLEX_START --max-run-duration=4h"
LINES = [
    "tpu-vm --type=v4 --topology=2x2x4 --version=r --quiet",
    "tpu-vm --accelerator-type=V3-8 --version r --preemptible --async -q",
    f"{VM} --spot --no-preemptible --no-internal-ips --no-async --verbosity=error",
    f"{VM} --reserved --queue-count 8 --shielded-secure-boot --boot-disk kms-key=k",
    f"{VM} --network n --subnetwork s --internal-ips",
    f"{VM} --service-account a@b.c --scopes storage-ro,cloud-platform",
    f"{VM} --labels a=1 --labels b=2 --metadata a=1 --metadata '^;^b=2,3;c=' --tags x --tags y",
    f"{VM} --data-disk source={DISKS}/a,mode=read-only --data-disk source={DISKS}/b",
    "queued-resources --type v4 --topology 2x2x2 --runtime-version r --node-count 4",
    f"{QUEUE} --node-count 2 --node-prefix part --spot --labels a=1",
    f"{ONE} --guaranteed --reserved",
    f"{ONE} --guaranteed --min-duration 3600s",
    f"{ONE} --reservation-host-folder 123",
    f"{ONE} --reserved --reservation-host-project lender",
    f"{ONE} --valid-after-duration 90m",
    f"{ONE} --valid-after-time 2099-01-31T09:00:00Z",
    f"{ONE} --valid-until-time '2099-01-31 09:00'",
    f"{ONE} --valid-after-time 2099-01-31 --valid-until-time 2099-02-01T09:00:00+02:00",
    *(f"{ONE} --valid-until-duration {span}" for span in ("1d12h", "1.5h", "2w", "PT6H", "P1DT30M", "P1M")),
]


def settings(**changes):
    return replace(load_settings(project="p", zone=ZONE), **changes)


def spec_of(flags, **changes):
    chosen = settings(**changes)
    parsed = create.make_context("create", ["n", *shlex.split(flags)]).params
    return build_specs("n", create_options_from(chosen, parsed), chosen)[0][0]


def built_by_gcloud(sim, lines):
    need("gcloud")
    run = {"env": os.environ | sim.env, "capture_output": True, "text": True}
    where = "--format=value(basic.python_location,installation.sdk_root)"
    python, sdk = subprocess.run(["gcloud", "info", where], check=True, **run).stdout.strip().split("\t")
    script = Path(__file__).with_name("gcloud_batch.py")
    result = subprocess.run([python, script, sdk], input=json.dumps(lines), **run)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def meaning(body):
    """Less what is at its default, and with times as instants."""
    assert isinstance(body, dict), body

    def instants(fields):
        return {k: datetime.fromisoformat(v) if k.endswith("Time") else v for k, v in fields.items()}

    tiers = {tier: body[tier] for tier in ("spot", "guaranteed") if tier in body}
    return json.loads(json.dumps(pruned(body) | tiers), object_hook=instants)


@pytest.mark.slow
def test_gcloud_builds_our_request_from_its_own_line_and_from_the_one_we_show(sim):
    need_gcloud(GCLOUD_WITH_BOOT_DISK)
    typed, specs = [], []
    for line in LINES:
        group, flags = line.split(" ", 1)
        typed.append(["compute", "tpus", group, "create", "n", "--project=p", f"--zone={ZONE}"])
        typed[-1] += shlex.split(flags)
        specs.append(spec_of(flags))
    shown = [gcloud_line(spec.change, "p") for spec in specs]
    assert not any(each.inexpressible for each in shown)
    bodies = built_by_gcloud(sim, typed + [each.argv[1:] for each in shown])
    compared = zip(LINES * 2, specs * 2, bodies, strict=True)
    assert [
        (line, ours.body, theirs)
        for line, ours, theirs in compared
        if isinstance(theirs, str) or meaning(ours.body) != meaning(theirs)
    ] == []


@pytest.mark.slow
def test_any_metadata_survives_gclouds_list_syntax(sim):
    chance = random.Random(1)
    pieces = [*",,^;|#~<>0='\"\n {}[]:\\üa", "<0>", ";|#~"]
    cases = [
        {
            chance.choice(["", "^"]) + key: "".join(chance.choices(pieces, k=chance.randrange(12)))
            for key in chance.sample("abcdef", chance.randint(1, 4))
        }
        for _ in range(60)
    ]
    nodes = ({"runtimeVersion": "r", "metadata": metadata} for metadata in cases)
    lines = [gcloud_line(Change("create", "node", Ref(ZONE, "n"), node), "p").argv[1:] for node in nodes]
    assert [
        body["metadata"] if isinstance(body, dict) else body for body in built_by_gcloud(sim, lines)
    ] == cases
    assert [parse_map(line[-1].removeprefix("--metadata="), "metadata") for line in lines] == cases


@pytest.mark.parametrize(
    ("flags", "kind", "accelerator", "scheduling"),
    [
        ("--type v6e --topology 2x4", "node", "v6e-8", "on-demand"),
        ("--type V5LITE_POD --topology 4x4 --provisioning-model SPOT", "node", "v5litepod-16", "spot"),
        ("--type v5p --topology 2x2x2 --best-effort", "queued_resource", "v5p-16", "spot"),
        ("--preset cheap", "queued_resource", "v4-8", "spot"),
        ("--preset cheap --no-spot --no-queued", "node", "v4-8", "on-demand"),
        ("--preset cheap --provisioning-model standard --size 32", "queued_resource", "v4-32", "on-demand"),
    ],
)
def test_alphas_spellings_and_flags_over_presets(flags, kind, accelerator, scheduling):
    cheap = {"type": "v4", "topology": "2x2x1", "provisioning_model": "spot", "queued": True}
    spec = spec_of(flags, presets={"cheap": cheap})
    assert (spec.kind, spec.accelerator_type, spec.scheduling) == (kind, accelerator, scheduling)


def test_a_preset_keeps_the_terms_of_a_request():
    terms = "--guaranteed --min-duration 1h --reservation-host-folder 1 --valid-after-duration 1h"
    spec = spec_of(f"--accelerator-type v4-8 --node-count 2 --queue-count 4 {terms}")
    assert build_specs("n", create_options_of(spec), settings())[0] == [spec]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--queued --node-count 100000", "2 to 256"),
        ("--preset huge", "2 to 256"),
        ("--size 99999999", "No TPU is of size"),
        ("--accelerator-type v4-99999999999", "No TPU is of size"),
        ("--topology 0x0", "not a topology"),
        ("--queue-count 100000", "1 to 128"),
        ("--type v4", "cannot be combined"),
        ("--node-id a --node-count 2", "--node-prefix"),
        ("--node-prefix a", "--node-count"),
        ("--guaranteed --spot", "cannot be combined"),
        ("--spot --provisioning-model standard", "cannot be combined"),
        ("--provisioning-model FLEX_START", "no flex-start for v4"),
        ("--flex-start --spot", "cannot be combined"),
        ("--max-run-duration 4h", "only for flex-start"),
        ("--accelerator-type v6e-8 --flex-start --max-run-duration 8d", "7 days"),
        ("--accelerator-type v6e-8 --flex-start --guaranteed", "cannot be combined"),
        ("--accelerator-type tpu7x-8 --api tpu", "Only Compute Engine"),
        ("--boot-disk-size lots", "not a disk size"),
        ("--boot-disk-size 100TB", "cannot be 100TB"),
        ("--valid-until-time 2001-01-01", "would expire"),
        ("--valid-until-duration 999999y", "ten years"),
        ("--valid-after-time soon", "not a time"),
        ("--reservation r --spot", "cannot be combined"),
        ("--reservation 'a b'", "does not name a reservation"),
        ("--reservation projects/p/zones/elsewhere/reservations/r", "no other zone"),
        ("--provisioning-model reservation-bound", "reservation's name"),
        ("--autocheckpoint-enabled", "--autocheckpoint-enabled"),
        ("--spot --max-run-duration 4h", "--api compute"),
        (f"{HOST} --spot --max-run-duration 121d", "120 days"),
        (f"{HOST} --spot --max-run-duration 5s", "too short"),
        (f"{HOST} --spot --max-run-duration 4h --topology 4x4", "spot slice"),
        (f"{HOST} --spot --instance-termination-action DELETE", "action=STOP"),
        (f"{HOST} --maintenance-policy MIGRATE", "policy=TERMINATE"),
        (f"{HOST} --size 4", "cannot be combined"),
        (f"{HOST} --topology wide", "not a topology"),
        (f"{HOST} --api tpu", "Only Compute Engine"),
        (f"{HOST} --image a --image-family b", "one image"),
        (f"{HOST} --image-project a", "one image"),
        (f"{HOST} --subnet a --subnetwork b", "cannot be combined"),
        (f"{HOST} --disk name=d", "--disk"),
        ("--image i", "in the Cloud TPU API"),
        ("--machine-type n2-standard-4", "not a TPU's"),
        ("--machine-type ct5lp-hightpu-4t", "v5litepod-4"),
        ("--machine-type ct6e-standard-8t --topology 4x4", "made of ct6e-standard-4t"),
    ],
)
def test_what_cannot_be_done_is_refused_with_a_next_step(flags, words):
    with pytest.raises(BadInput, match=words) as refusal:
        typed = "--accelerator-type" in flags or "--machine-type" in flags
        huge = {"queued": True, "node_count": 257}
        spec_of(flags if typed else f"--accelerator-type v4-8 {flags}", presets={"huge": huge})
    assert refusal.value.hint


def test_no_flag_with_one_value_drops_another_in_silence():
    single = [field.flag for field in FIELDS.values() if field.help and field.type in (int, str)]
    single.remove("--accelerator-type")  # it takes several
    for flag in (*single, "--preset", "--runtime-version", "--machine-type", "--image", "--subnet"):
        with pytest.raises(BadInput, match=f"{flag} takes one value, and was given 1 and 2"):
            spec_of(f"{flag} 1 {flag}=2")
    assert spec_of("--accelerator-type v4-8 --accelerator-type v4-8").accelerator_type == "v4-8"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--machine-type ct6e-standard-8t --subnet s", "--accelerator-type v6e-8 --subnetwork s"),
        ("--machine-type ct6e-standard-4t --topology 2x4", "--accelerator-type v6e-8 --topology 2x4"),
        ("--machine-type tpu7x-standard-4t --topology 2x4x4", "--accelerator-type tpu7x-64"),
        ("--machine-type ct5p-hightpu-4t --no-address", "--accelerator-type v5p-8 --internal-ips"),
        (f"{HOST} --image-family ubuntu-accel-x", f"{HOST} --version ubuntu-accel-x"),
        (f"{HOST} --image mine", f"{HOST} --version projects/p/global/images/mine"),
        (
            "--accelerator-type v6e-4 --image-family f --image-project o",
            f"{HOST} --version projects/o/global/images/family/f",
        ),
        (
            f"{HOST} {FLEX} --instance-termination-action=DELETE --request-valid-for-duration=1h",
            f"{HOST} {FLEX} --valid-until-duration=1h",
        ),
        (f"{HOST} --reservation-affinity=specific --reservation=r", f"{HOST} --reservation=r"),
    ],
)
def test_compute_engines_spellings(theirs, ours):
    assert spec_of(theirs) == spec_of(f"--api compute {ours}")


@pytest.mark.parametrize(("flags", "yes"), [([], False), (["-q"], True), (["--quiet"], True), (["-y"], True)])
def test_quiet_is_yes(flags, yes):
    assert create.make_context("create", list(flags)).params["yes"] is yes


@pytest.mark.parametrize("name", ["create", "launch"])
def test_help_lists_each_flag_once_with_the_ten_most_used_first(name):
    command = cli.get_command(click.Context(cli), name)
    context = click.Context(command)
    groups = list(command.option_groups(context).values())
    shown = [
        each for each in command.get_params(context) if isinstance(each, click.Option) and not each.hidden
    ]
    assert sorted(map(id, shown)) == sorted(id(option) for group in groups for option in group)
    assert len(groups[0]) == 10 and "--best-effort" in [option.opts[0] for option in groups[-1]]
