"""The gcloud commands that make the same change as we do."""

import copy
import re
from collections.abc import Iterator, Mapping

from tpu_tui.cloud.changes import Change, Gcloud, field_paths, list_flag, value_flag
from tpu_tui.cloud.compute import inserts, vms
from tpu_tui.cloud.compute.vms import group_path, instance_path, last, scope_of
from tpu_tui.model import Json, Ref

_GROUPS = {
    "instances": ["instances"],
    "instanceGroupManagers": ["instance-groups", "managed"],
    "instanceTemplates": ["instance-templates"],
    "resourcePolicies": ["resource-policies"],
}
_IMAGE = re.compile(r"projects/([^/]+)/global/images/(family/)?([^/]+)")


def lines(change: Change, project: str) -> list[Gcloud]:
    if change.verb == "delete":
        return [Gcloud(argv, []) for argv in _deletes(change, project)]
    if change.verb == "update":
        return [Gcloud(argv, []) for argv in _updates(change, project)]
    # Each flag takes its field out of this copy, so whatever remains has no flag.
    rest = copy.deepcopy(change.body["vm"])
    flags = list(_vm_flags(rest, in_template=change.kind == "slice"))
    missing = list(dict.fromkeys(field_paths(rest)))
    if change.kind == "instance":
        return [Gcloud(_command(instance_path(change.ref), "create", project, *flags), missing)]
    return _slice_creates(change.ref, change.body, project, flags, missing)


def _command(path: str, verb: str, project: str, *flags: str) -> list[str]:
    collection, name = path.split("/")[-2:]
    level, _, place = scope_of(path).partition("/")
    where = [f"--{level.removesuffix('s')}={place}"] if place else []
    words = [*_GROUPS[collection], *verb.split(), name]
    return ["gcloud", "compute", *words, f"--project={project}", *where, *flags]


def _deletes(change: Change, project: str) -> Iterator[list[str]]:
    """`also` lists the disks to keep, as VM#DEVICE, and for a slice its group, then what goes after it."""
    also = change.body.get("also", [])
    for vm, _, device in (each.partition("#") for each in also if "#" in each):
        yield _command(vm, "set-disk-auto-delete", project, f"--device-name={device}", "--no-auto-delete")
    itself = (
        instance_path(change.ref) if change.kind == "instance" else group_path(change.ref, regional=False)
    )
    for path in [each for each in also if "#" not in each] or [itself]:
        yield _command(path, "delete", project, "--quiet")


def _updates(change: Change, project: str) -> Iterator[list[str]]:
    edit = change.edit
    verbs = {
        "add-labels": ("--labels", _pairs(edit.labels)),
        "remove-labels": ("--labels", edit.remove_labels),
        "add-metadata": ("--metadata", _pairs(edit.metadata)),
        "remove-metadata": ("--keys", edit.remove_metadata),
    }
    for name in change.body.get("vms") or [change.ref.name]:
        for verb, (flag, values) in verbs.items():
            if values:
                yield _command(
                    instance_path(Ref(change.ref.zone, name)), verb, project, *list_flag(flag, values)
                )


def _slice_creates(ref: Ref, body: Json, project: str, flags: list[str], missing: list[str]) -> list[Gcloud]:
    policy, template = inserts.policy(ref, body), inserts.template(ref, body)
    path, group = inserts.group(ref, body, project)
    ours = f"--description={inserts.signature(ref, body)}"
    shape = ["--type=high-throughput", f"--accelerator-topology={body['slice']['topology']}"]
    group_flags = [
        f"--size={group['targetSize']}",
        f"--template={last(template.path)}",
        f"--workload-policy={group['resourcePolicies']['workloadPolicy']}",
        "--target-size-policy-mode=bulk",
        "--default-action-on-vm-failure=do-nothing",
        *value_flag(group, "description", "--description"),
        *value_flag(group, "baseInstanceName", "--base-instance-name"),
    ]
    if "distributionPolicy" in group:
        group_flags += [f"--zones={ref.zone}", "--target-distribution-shape=any-single-zone"]
        group_flags += ["--instance-redistribution-type=none"]
    return [
        Gcloud(_command(policy.path, "create workload-policy", project, *shape, ours), []),
        Gcloud(_command(template.path, "create", project, *flags, ours), missing),
        Gcloud(_command(path, "create", project, *group_flags), []),
    ]


def _vm_flags(vm: Json, *, in_template: bool) -> Iterator[str]:
    yield from value_flag(vm, "machineType", "--machine-type")
    yield from value_flag(vm.get("advancedMachineFeatures", {}), "threadsPerCore", "--threads-per-core")
    for disk in vm["disks"]:
        yield from _disk_flags(disk)
    yield from _scheduling_flags(vm)
    yield from _network_flags(vm.get("networkInterfaces", []))
    if not in_template:
        yield from value_flag(vm, "description", "--description")
    yield from list_flag("--tags", vm.get("tags", {}).pop("items", []))
    yield from list_flag("--labels", _pairs(vm.pop("labels", {})))
    yield from list_flag("--metadata", _pairs(vms.metadata_of({"metadata": vm.pop("metadata", {})})))
    account = vms.first(vm, "serviceAccounts")
    if not account:
        yield "--no-service-account"
    elif (email := account.pop("email")) != "default":
        yield f"--service-account={email}"
    yield from list(list_flag("--scopes", account.pop("scopes", []))) or ["--no-scopes"]
    if vm.get("shieldedInstanceConfig", {}).pop("enableSecureBoot", False):
        yield "--shielded-secure-boot"
    if vm.pop("canIpForward", False):
        yield "--can-ip-forward"
    if vm.pop("deletionProtection", False):
        yield "--deletion-protection"


def _disk_flags(disk: Json) -> Iterator[str]:
    if disk.get("type") == "SCRATCH":
        return
    disk.pop("type", None)
    boot, doomed = disk.pop("boot", False), disk.pop("autoDelete", False)
    mode = "ro" if disk.pop("mode", "") == "READ_ONLY" else "rw"
    device = disk.pop("deviceName", "")
    if "source" in disk:
        yield from list_flag(
            "--disk", _given({"name": disk.pop("source"), "mode": mode, "device-name": device})
        )
        return
    made = disk["initializeParams"]
    size = made.pop("diskSizeGb", "")
    options = {
        "size": size and f"{size}GB",
        "type": made.pop("diskType", ""),
        "device-name": device,
        "kms-key": disk.get("diskEncryptionKey", {}).pop("kmsKeyName", ""),
        "provisioned-iops": made.pop("provisionedIops", ""),
        "provisioned-throughput": made.pop("provisionedThroughput", ""),
    }
    image = {}
    if named := _IMAGE.fullmatch(made.get("sourceImage", "")):
        del made["sourceImage"]
        image = {"image-family" if named[2] else "image": named[3], "image-project": named[1]}
    if boot and "diskName" not in made:
        yield from (f"--{pair}" for pair in _given(image))
        yield from (f"--boot-disk-{pair}" for pair in _given(options))
        if not doomed:
            yield "--no-boot-disk-auto-delete"
    else:
        own = {"boot": boot and "yes", "name": made.pop("diskName", ""), "mode": mode}
        deletion = {"auto-delete": "yes" if doomed else "no"}
        yield from list_flag("--create-disk", _given(own | image | options | deletion))


def _scheduling_flags(vm: Json) -> Iterator[str]:
    scheduling = vm.get("scheduling", {})
    yield from value_flag(scheduling, "onHostMaintenance", "--maintenance-policy")
    preemptible, restarts = scheduling.pop("preemptible", False), scheduling.pop("automaticRestart", True)
    if preemptible and "provisioningModel" not in scheduling:
        yield "--preemptible"
    if not restarts and not preemptible:
        yield "--no-restart-on-failure"
    yield from value_flag(scheduling, "provisioningModel", "--provisioning-model")
    yield from value_flag(scheduling, "instanceTerminationAction", "--instance-termination-action")
    yield from _seconds(scheduling.get("maxRunDuration", {}), "--max-run-duration")
    wait = vm.get("params", {}).get("requestValidForDuration", {})
    yield from _seconds(wait, "--request-valid-for-duration")
    if reservation := vms.reservation_of(vm):
        del vm["reservationAffinity"]
        yield from ("--reservation-affinity=specific", f"--reservation={reservation}")
    elif vm.get("reservationAffinity") == {"consumeReservationType": "NO_RESERVATION"}:
        del vm["reservationAffinity"]
        yield "--reservation-affinity=none"


def _network_flags(interfaces: list[Json]) -> Iterator[str]:
    for interface in interfaces:
        access = next(iter(interface.get("accessConfigs", ())), None)
        if access:
            for key in vms.EXTERNAL_ADDRESS:
                access.pop(key, None)
        options = {
            "network": interface.pop("network", ""),
            "subnet": interface.pop("subnetwork", ""),
            "private-network-ip": interface.pop("networkIP", ""),
            "nic-type": interface.pop("nicType", ""),
            "queue-count": interface.pop("queueCount", ""),
            "address": (access or {}).pop("natIP", ""),
            "network-tier": (access or {}).pop("networkTier", ""),
        }
        given = [*_given(options), *(["no-address"] if access is None else [])]
        usual = len(interfaces) == len(given) == 1 and last(options["network"]) == "default"
        if not usual:
            yield from list_flag("--network-interface", given)


def _seconds(duration: Json, flag: str) -> Iterator[str]:
    return (f"{given}s" for given in value_flag(duration, "seconds", flag))


def _pairs(table: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in table.items()]


def _given(options: Json) -> list[str]:
    return _pairs({key: value for key, value in options.items() if value})
