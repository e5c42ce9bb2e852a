"""From a TPU as read to the spec that rebuilds it. An instance as read is no create request."""

from tpu_tui.cloud.compute import bodies, machines, replies, rows, vms
from tpu_tui.cloud.compute.client import Client
from tpu_tui.cloud.compute.links import last, scope_of, with_project
from tpu_tui.cloud.compute.specs import UNKNOWN_IMAGE, ComputeSpec
from tpu_tui.cloud.failures import failure, unless_refused
from tpu_tui.cloud.reading import Reading
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import FLEX_START, Json, Tpu, split_type
from tpu_tui.zones import region_of

# These are for the group's own machinery, which a slice of ours does not use.
_GROUP_EXTRAS = ("autoHealingPolicies", "statefulPolicy", "allInstancesConfig", "namedPorts", "targetPools")


def spec_of_instance(
    client: Client, reading: Reading, asked: ComputeSpec | None, *, sure: bool
) -> ComputeSpec:
    tpu, raw = reading
    vm = vms.as_asked(raw, _static_addresses(client, tpu))
    boot = _boot_disk_of(vm)
    if asked:  # one that waits has no disk to read yet
        boot["initializeParams"] = dict(vms.boot_disk(asked.vm)["initializeParams"])
    unsupported = _read_boot_disk(client, tpu, raw, boot, sure)
    if not boot.get("autoDelete"):  # the old disk stays, and holds its name
        boot["initializeParams"]["diskName"] = f"{tpu.name[:54]}-{tpu.id[-8:]}"
    if tpu.scheduling == FLEX_START:  # the wait is never shown again
        vm["params"] = (asked and asked.vm.get("params")) or bodies.wait_of(bodies.LONGEST_WAIT)
    return ComputeSpec("instance", tpu.zone, tpu.name, {"vm": vm}, tuple(unsupported))


def spec_of_slice(client: Client, reading: Reading, *, sure: bool) -> ComputeSpec:
    """Its template, with what has since been changed on all of its VMs alike."""
    tpu, group = reading
    members = [vm for vm in group["members"] if vm.get("status") != "PENDING"]
    vm = vms.as_asked(group["template"].get("properties") or group["members"][0])
    unsupported = _read_boot_disk(client, tpu, members[0] if members else {}, _boot_disk_of(vm), sure)
    if members:
        unsupported += _take_edits(vm, [vms.as_asked(member) for member in members])
    if any("source" not in disk for disk in vms.data_disks(vm)):
        unsupported.append("each VM's own data disk, which is kept but not attached again")
    unsupported += [f"its group's {key}" for key in _GROUP_EXTRAS if group.get(key)]
    policy = group["policy"].get("workloadPolicy", {})
    wanted: Json = {
        "topology": policy.get("acceleratorTopology")
        or (rows.applied_topology(group) or {}).get("acceleratorTopology"),
        "regional": scope_of(group["selfLink"]).startswith("regions/"),
        "description": group.get("description"),
        "baseInstanceName": group.get("baseInstanceName") != tpu.name and group.get("baseInstanceName"),
    }
    if not machines.chips_in(wanted["topology"] or ""):
        raise client.unreadable(f"{tpu.name} has no topology")
    body = {"vm": vm, "slice": {key: value for key, value in wanted.items() if value}}
    return ComputeSpec("slice", tpu.zone, tpu.name, body, tuple(unsupported))


def _boot_disk_of(vm: Json) -> Json:
    if not vms.boot_disk(vm):
        vm["disks"] = [{"boot": True, "autoDelete": True, "type": "PERSISTENT"}, *vm.get("disks", ())]
    return vms.boot_disk(vm)


def _read_boot_disk(client: Client, tpu: Tpu, instance: Json, boot: Json, sure: bool) -> list[str]:
    """Make `boot` ask for a disk like this instance's. Returns what could not be learnt."""
    boot.pop("source", None)
    made, trouble = boot.setdefault("initializeParams", {}), "Google no longer names it"
    try:
        disk = _disk_of(client, instance)
    except CloudError as error:
        if sure or error.transient:
            raise
        disk, trouble = {}, error.message
    found = {
        "sourceImage": with_project(disk.get("sourceImage", "")),
        "diskSizeGb": str(disk.get("sizeGb") or vms.boot_disk(instance).get("diskSizeGb", "")),
        "diskType": last(disk.get("type", "")),
        "provisionedIops": disk.get("provisionedIops"),
        "provisionedThroughput": disk.get("provisionedThroughput"),
    }
    made.update({key: value for key, value in found.items() if value})
    keys = disk.get("diskEncryptionKey") or boot.get("diskEncryptionKey") or {}
    if key := keys.get("kmsKeyName"):  # it is read back with the version that was used
        boot["diskEncryptionKey"] = {"kmsKeyName": key.partition("/cryptoKeyVersions/")[0]}
    if "sourceImage" in made:
        return []
    if sure:  # or this would replace a spec that does name it
        raise failure(Failure.NOT_FOUND, f"the image of {tpu.name}'s boot disk", client.project)
    family = machines.FAMILIES.get(split_type(tpu.accelerator_type)[0], machines.FAMILIES["v6e"])
    made["sourceImage"] = machines.image_path(family.image)
    made.setdefault("diskType", family.disk_type)
    return [f"{UNKNOWN_IMAGE} ({trouble})"]


def _disk_of(client: Client, instance: Json) -> Json:
    """Empty if it has none yet."""
    if not (source := vms.boot_disk(instance).get("source")):
        return {}
    disk = client.surely(with_project(source), replies.DISK)
    if disk is None and instance.get("status") != "PENDING":
        # The VM has gone since it was read, and its disk with it. That says nothing of its image.
        raise failure(Failure.NOT_FOUND, f"the disk {last(source)}", client.project)
    return disk or {}


def _take_edits(vm: Json, members: list[Json]) -> list[str]:
    """Returns what differs between the VMs, which one template cannot say."""
    unsupported = []
    for key in ("labels", "tags"):
        if any(member.get(key) != members[0].get(key) for member in members):
            unsupported.append(f"{key}, which differ between its VMs")
        elif key in members[0]:
            vm[key] = members[0][key]
        else:
            vm.pop(key, None)
    # Google may give each VM keys of its own, so one that differs is left as the template has it.
    original, metadata = vms.own_metadata(vm), [vms.own_metadata(member) for member in members]
    kept = {key: value for key, value in original.items() if any(key in each for each in metadata)}
    kept |= {
        key: value for key, value in metadata[0].items() if all(each.get(key) == value for each in metadata)
    }
    vm.pop("metadata", None)
    vm.update({"metadata": vms.as_items(kept)} if kept else {})
    attached = [vms.data_disks(member) for member in members]
    own_disks = any("source" not in disk for disk in vms.data_disks(vm))
    if all(disks == attached[0] for disks in attached) and not own_disks:
        vm["disks"] = [vms.boot_disk(vm), *attached[0]]
    elif not own_disks:
        unsupported.append("data disks, which differ between its VMs; they are kept but not attached again")
    return unsupported


def _static_addresses(client: Client, tpu: Tpu) -> frozenset[str]:
    """An instance does not say which of its addresses are reserved, and only those can be asked for."""
    found = []
    with unless_refused():
        found = client.items(f"regions/{region_of(tpu.zone)}/addresses")
    return frozenset(client.checked(each, replies.ADDRESS, may_be_empty=True).address for each in found)
