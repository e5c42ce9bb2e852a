"""The inserts that a spec's body stands for: one for a single host, three for a slice."""

import copy
import hashlib
import json
from typing import NamedTuple

from tpu_tui.cloud.compute import machines
from tpu_tui.cloud.compute.vms import MADE_BY_US, group_path, instance_path, last, parts_of
from tpu_tui.model import Json, Ref


class Insert(NamedTuple):
    path: str  # of what it makes
    body: Json


def signature(ref: Ref, body: Json) -> str:
    """The description of a slice's template and policy: that they are ours, and what they were made from."""
    digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:12]
    return f"{MADE_BY_US} for {ref} from settings {digest}"


def instance(ref: Ref, body: Json, project: str) -> Insert:
    vm, zone = copy.deepcopy(body["vm"]), f"projects/{project}/zones/{ref.zone}"
    vm["machineType"] = f"{zone}/machineTypes/{vm['machineType']}"
    for disk in vm["disks"]:
        if "/" not in disk.get("source", "/"):
            disk["source"] = f"{zone}/disks/{disk['source']}"
        if disk_type := disk.get("initializeParams", {}).get("diskType"):
            disk["initializeParams"]["diskType"] = f"{zone}/diskTypes/{disk_type}"
    return Insert(instance_path(ref), {"name": ref.name, **vm})


def policy(ref: Ref, body: Json) -> Insert:
    path = parts_of(ref).policy
    workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": body["slice"]["topology"]}
    return Insert(path, {"name": last(path), "description": signature(ref, body), "workloadPolicy": workload})


def template(ref: Ref, body: Json) -> Insert:
    path = parts_of(ref).template
    return Insert(path, {"name": last(path), "description": signature(ref, body), "properties": body["vm"]})


def group(ref: Ref, body: Json, project: str) -> Insert:
    wanted, parts = body["slice"], parts_of(ref)
    request = {
        "name": ref.name,
        "instanceTemplate": f"projects/{project}/{parts.template}",
        "resourcePolicies": {"workloadPolicy": f"projects/{project}/{parts.policy}"},
        "targetSize": size_of(body),
        "targetSizePolicy": {"mode": "BULK"},
        "instanceLifecyclePolicy": {"defaultActionOnFailure": "DO_NOTHING"},
        **{key: wanted[key] for key in ("description", "baseInstanceName") if key in wanted},
    }
    if wanted.get("regional"):  # held to one zone, since the zone is part of a TPU's name
        zones = [{"zone": f"projects/{project}/zones/{ref.zone}"}]
        request["distributionPolicy"] = {"targetShape": "ANY_SINGLE_ZONE", "zones": zones}
        request["updatePolicy"] = {"instanceRedistributionType": "NONE"}
    return Insert(group_path(ref, regional=bool(wanted.get("regional"))), request)


def size_of(body: Json) -> int:
    return machines.chips_in(body["slice"]["topology"]) // machines.chips_on(body["vm"]["machineType"])
