"""Finding TPUs among VMs and groups, and the specs that rebuild them."""

from collections.abc import Callable
from functools import cache

from tpu_tui.cloud.compute import machines, replies, specs, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.specs import UNKNOWN_IMAGE, ComputeSpec
from tpu_tui.cloud.compute.vms import group_path, instance_path, last, local, scope_of, with_project
from tpu_tui.cloud.failures import failure, unless_refused
from tpu_tui.cloud.shapes import Reading, Shape
from tpu_tui.errors import CloudError, Failure
from tpu_tui.model import FLEX_START, Json, Ref, Tpu, split_type
from tpu_tui.settings import region_of

# Finding the TPUs among a project's VMs and groups.


PREEMPTION = "compute.instances.preempted"
EXPIRY = "compute.instances.deferredDelete"
_ONE_TRY_SECONDS = 5


class Reader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._fixed: dict[tuple[str, str], Json] = {}  # templates and policies never change under a group
        self._preempted: set[str] = set()

    def survey(self) -> tuple[list[Tpu], set[str]]:
        """Two requests, and more only for a slice that has no VMs, or a spot TPU that has halted."""
        wanted = [("instances", replies.INSTANCE_FIELDS), ("instanceGroupManagers", "")]
        (instances, unknown), (listed, more) = side_by_side(lambda ask: self._client.everywhere(*ask), wanted)
        unknown |= more
        groups = {local(group["selfLink"]): group for group in self._whole(listed, replies.GROUP)}
        made_by: dict[str, list[Json]] = {path: [] for path in groups}
        for instance in self._tpus_among(instances):
            made_by.setdefault(replies.group_of(instance), []).append(instance)
        preempted = self._evidence()

        def rows_of(path: str) -> list[Tpu]:
            made = made_by[path]
            if path and last(scope_of(path)) in unknown:
                unknown.update(map(replies.zone_of, made))
                return []
            # The two lists are not of one moment, so a group that is missing is asked for.
            group = groups.get(path) or (self._client.get(path, replies.GROUP) if path else None)
            members = self._members(group, made) if group else []
            hosts = [
                replies.from_instance(vm, self._client.project, preempted) for vm in made if vm not in members
            ]
            if group and self._is_slice(group):
                return [*hosts, *filter(None, [self._slice(group, members, preempted)])]
            return [
                *hosts,
                *(replies.from_instance(vm, self._client.project, preempted, group) for vm in members),
            ]

        return [tpu for found in side_by_side(rows_of, made_by) for tpu in found], unknown

    def instance(self, ref: Ref) -> Reading | None:
        """An ordinary VM is not one, and nor is a VM of a slice."""
        raw = self._client.get(instance_path(ref), replies.INSTANCE)
        if raw is None or not self._tpus_among([raw]):
            return None
        path = replies.group_of(raw)
        group = self._client.surely(path, replies.GROUP) if path else None
        if group and local(raw["selfLink"]) not in self.managed(group):
            group = None
        if group and self._is_slice(group):
            return None
        return Reading(replies.from_instance(raw, self._client.project, self._evidence(), group), raw)

    def slice(self, ref: Ref) -> Reading | None:
        """Its JSON is the group's, with its `template`, its `policy` and its `members` in worker order."""
        group = self.group(ref)
        if group is None or not self._is_slice(group):
            return None
        members = self._members(group, self._made_by(group))
        if (tpu := self._slice(group, members, self._evidence())) is None:
            return None
        return Reading(
            tpu,
            group | {"template": self._template(group), "policy": self._policy(group), "members": members},
        )

    def group(self, ref: Ref) -> Json | None:
        """A regional group is found from any zone of its region: while it waits, it has none of its own."""
        zonal = self._client.get(group_path(ref, regional=False), replies.GROUP)
        found = zonal or self._client.get(group_path(ref, regional=True), replies.GROUP)
        return self._whole([found], replies.GROUP)[0] if found else None

    def managed(self, group: Json) -> dict[str, Json]:
        """The authority on a group's members, by path."""
        path = f"{local(group['selfLink'])}/listManagedInstances"
        entries = self._client.items(path, key="managedInstances", method="POST")
        return {local(self._client.checked(entry, replies.MANAGED).instance): entry for entry in entries}

    def latest_errors(self, group: Json) -> list[Json]:
        """Those of its last try for VMs. The log goes back for days."""
        entries = self._client.items(f"{local(group['selfLink'])}/listErrors")
        times = [self._client.checked(entry, replies.LOGGED_ERROR).timestamp.seconds for entry in entries]
        since = max(times, default=0) - _ONE_TRY_SECONDS
        return [entry.get("error", {}) for entry, time in zip(entries, times, strict=True) if time >= since]

    def operations(self, zone: str, field: str, value: str) -> list[Json]:
        found = self._client.items(f"zones/{zone}/operations", {"filter": f'{field} eq "{value}"'})
        for operation in found:
            self._client.checked(operation, replies.OPERATION)
        return [operation for operation in found if str(operation.get(field)) == value]

    def _is_slice(self, group: Json) -> bool:
        """Its status may not say so yet."""
        return replies.applied_topology(group) is not None or bool(self._topology(group))

    def _topology(self, group: Json) -> str:
        applied = (replies.applied_topology(group) or {}).get("acceleratorTopology")
        return str(applied or self._policy(group).get("workloadPolicy", {}).get("acceleratorTopology", ""))

    def _slice(self, group: Json, members: list[Json], preempted: replies.WasPreempted) -> Tpu | None:
        model = members[0] if members else self._template(group).get("properties", {})
        if not replies.is_tpu(model):  # GPUs have topologies too
            return None
        tpu = replies.from_group(
            group, members, model, self._topology(group), self._client.project, preempted
        )
        if tpu.state == "FAILED" and tpu.ends and self._is_expiring(group, tpu):
            return replies.spent(tpu)
        return tpu

    def _is_expiring(self, group: Json, tpu: Tpu) -> bool:
        """Its VMs reach their time limit one by one, and the first to go fails the slice."""
        prefix = f"{group.get('baseInstanceName', tpu.name)}-"
        return any(
            last(operation.get("targetLink", "")).startswith(prefix)
            and (replies.seconds(operation.get("insertTime")) or 0) >= (tpu.created or 0)
            for operation in self._on_record(tpu.zone, EXPIRY)
        )

    def _on_record(self, zone: str, operation_type: str) -> list[Json]:
        """A login that may not list operations still sees its TPUs."""
        with unless_refused():
            return self.operations(zone, "operationType", operation_type)
        return []

    def _made_by(self, group: Json) -> list[Json]:
        path = local(group["selfLink"])
        zonal = path.startswith("zones/")
        zones = {scope_of(path)} if zonal else {scope_of(each) for each in self.managed(group) if each}
        listed = [vm for zone in sorted(zones) for vm in self._client.items(f"{zone}/instances")]
        return [vm for vm in self._tpus_among(listed) if replies.group_of(vm) == path]

    def _members(self, group: Json, made: list[Json]) -> list[Json]:
        """A VM still names the group that it has left, so a surplus, or one that is older, is checked."""
        born = replies.seconds(group.get("creationTimestamp")) or 0
        older = any((replies.seconds(vm.get("creationTimestamp")) or born) < born for vm in made)
        if older or len(made) > int(group.get("targetSize", 0)):
            managed = self.managed(group)
            made = [vm for vm in made if local(vm["selfLink"]) in managed]
        return replies.in_worker_order(made)

    def _template(self, group: Json) -> Json:
        return self._part(group, group.get("instanceTemplate", ""), replies.TEMPLATE)

    def _policy(self, group: Json) -> Json:
        return self._part(group, group.get("resourcePolicies", {}).get("workloadPolicy", ""), replies.POLICY)

    def _part(self, group: Json, link: str, shape: Shape) -> Json:
        key = (str(group["id"]), link)
        if link and key not in self._fixed:
            if (part := self._client.surely(with_project(link), shape)) is None:
                raise self._client.unreadable(f"{last(link)} is in use, and is said not to exist")
            self._fixed[key] = part
        return self._fixed.get(key, {})

    def _evidence(self) -> Callable[[Json], bool]:
        """Only an operation tells a preemption from a shutdown. Each zone is asked at most once."""

        @cache
        def ask(zone: str) -> None:
            self._preempted.update(str(each.get("targetId")) for each in self._on_record(zone, PREEMPTION))

        def preempted(vm: Json) -> bool:
            if str(vm["id"]) not in self._preempted:
                ask(replies.zone_of(vm))
            return str(vm["id"]) in self._preempted

        return preempted

    def _tpus_among(self, instances: list[Json]) -> list[Json]:
        if not all(isinstance(vm.get("machineType"), str) for vm in instances):
            raise self._client.unreadable("an instance has no machine type")
        return self._whole(list(filter(replies.is_tpu, instances)), replies.INSTANCE)

    def _whole(self, resources: list[Json], shape: Shape) -> list[Json]:
        for resource in resources:
            checked = self._client.checked(resource, shape)
            if not (checked.name and checked.id and last(checked.self_link) == checked.name):
                raise self._client.unreadable("an entry has no name or no id")
            if not all(item.get("key") for item in resource.get("metadata", {}).get("items", ())):
                raise self._client.unreadable("a metadata entry has no key")
        return list({resource["selfLink"]: resource for resource in resources}.values())


# From a TPU as read to the spec that rebuilds it. An instance as read is no create request.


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
        vm["params"] = (asked and asked.vm.get("params")) or specs.wait_of(specs.LONGEST_WAIT)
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
        or (replies.applied_topology(group) or {}).get("acceleratorTopology"),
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
