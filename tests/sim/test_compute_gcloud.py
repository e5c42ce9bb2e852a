import json
import subprocess

import pytest

from tests.support.helpers import GCLOUD_WITH_COMPUTE_TPUS, need, need_gcloud, until

pytestmark = pytest.mark.slow

ZONE = "--zone=us-east1-d"
COMMON = (
    "--machine-type=ct6e-standard-4t",
    "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e",
    "--image-project=ubuntu-os-accelerator-images",
    "--maintenance-policy=TERMINATE",
    "--provisioning-model=SPOT",
    "--instance-termination-action=STOP",
)


def gcloud(*args):
    command = [need("gcloud"), "compute", *args, "--quiet", "--format=json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout or "null")


def test_gcloud_creates_lists_and_deletes_a_single_host(sim):
    sim.compute.add_vm("web")
    sim.compute.page_size = 1
    gcloud("instances", "create", "a", ZONE, *COMMON, "--boot-disk-size=200GB")
    listed = {each["name"]: each for each in gcloud("instances", "list")}
    assert (set(listed), listed["a"]["status"]) == ({"a", "web"}, "RUNNING")
    gcloud("instances", "delete", "a", ZONE)
    assert [disk["name"] for disk in sim.compute.disks()] == ["web"]
    assert [(event.what, event.kind, event.id) for event in sim.events] == [
        ("created", "instance", listed["a"]["id"]),
        ("deleted", "instance", listed["a"]["id"]),
    ]


def test_gcloud_makes_a_slice_in_three_commands_and_its_delete_leaves_two_parts(sim):
    need_gcloud(GCLOUD_WITH_COMPUTE_TPUS)
    sim.compute.add_slice("other", regional=True)
    gcloud("instance-templates", "create", "t", *COMMON)
    topology = ("--type=high-throughput", "--accelerator-topology=4x4", "--region=us-east1")
    gcloud("resource-policies", "create", "workload-policy", "w", *topology)
    gcloud(
        *("instance-groups", "managed", "create", "s", ZONE, "--size=4", "--template=t"),
        "--workload-policy=projects/demo-project/regions/us-east1/resourcePolicies/w",
        *("--target-size-policy-mode=bulk", "--default-action-on-vm-failure=do-nothing"),
    )
    until(lambda: [member["status"] for member in sim.compute.members("s")] == ["RUNNING"] * 4)
    listed = gcloud("instance-groups", "managed", "list")
    assert {each["name"]: each["size"] for each in listed} == {"s": "4", "other": "4"}
    gcloud("instance-groups", "managed", "delete", "s", ZONE)
    assert (len(sim.compute.instances()), len(sim.compute.disks())) == (4, 4)
    assert [each["name"] for each in sim.compute.templates()] == ["other-template", "t"]
    assert [each["name"] for each in sim.compute.policies()] == ["other-policy", "w"]
    assert [(event.what, event.kind) for event in sim.events] == [("created", "slice"), ("deleted", "slice")]
