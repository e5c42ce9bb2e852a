"""Instances and groups as our values, in the words that the Cloud TPU API uses for the same states."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tpu_tui.cloud.compute import machines, vms
from tpu_tui.cloud.compute.links import last, local, scope_of
from tpu_tui.cloud.shapes import timestamp
from tpu_tui.model import FLEX_START, INTERRUPTIBLE, Json, Kind, Tpu, Worker
from tpu_tui.text import printable

WasPreempted = Callable[[Json], bool]  # whether Google's record says so of this VM
_HALTED = ("TERMINATED", "STOPPED", "SUSPENDED")
_HOST_STATES = {
    "PENDING": "WAITING_FOR_RESOURCES",
    "PROVISIONING": "CREATING",
    "STAGING": "CREATING",
    "RUNNING": "READY",
    "REPAIRING": "REPAIRING",
    "PENDING_STOP": "STOPPING",
    "STOPPING": "STOPPING",
    "SUSPENDING": "STOPPING",
    "DEPROVISIONING": "DELETING",
}
_HALTED_DETAIL = "Halted, with no record of a preemption. Its disk is kept until you delete or recreate it."


def is_tpu(vm: Json) -> bool:
    return machines.is_tpu(last(vm.get("machineType", "")))


def group_of(instance: Json) -> str:
    """The path of the group that made it, which it may have left since."""
    maker = local(vms.metadata_of(instance).get("created-by", ""))
    return maker if "/instanceGroupManagers/" in maker else ""


def applied_topology(group: Json) -> Json | None:
    """None for a group of independent VMs."""
    return next(iter(group.get("status", {}).get("appliedAcceleratorTopologies", ())), None)


def zone_of(resource: Json) -> str:
    return last(scope_of(resource["selfLink"]))


def seconds(time: str | None) -> float | None:
    return timestamp(time).seconds or None


def in_worker_order(members: Sequence[Json]) -> list[Json]:
    """No field gives the order. Two metadata keys may; failing those, the names do."""
    by_name = sorted(members, key=lambda vm: vm["name"])
    metadata = [vms.metadata_of(vm) for vm in by_name]
    numbers = [each.get("agent-worker-number", "") for each in metadata]
    if all(number.isdecimal() and len(number) < 9 for number in numbers) and len(set(numbers)) == len(
        numbers
    ):
        return [by_name[position] for position in sorted(range(len(numbers)), key=lambda n: int(numbers[n]))]
    listed = next(filter(None, (each.get("worker-network-endpoints") for each in metadata)), "")
    places = {name.strip(): place for place, name in enumerate(listed.split(","))}
    return sorted(by_name, key=lambda vm: places.get(vm["name"], len(places)))


def from_instance(instance: Json, project: str, preempted: WasPreempted, group: Json | None = None) -> Tpu:
    """`group` is the group of independent VMs that it is in, if any."""
    tpu = _row("instance", instance, zone_of(instance), instance, [instance], project)
    status = instance.get("status", "")
    if status in _HALTED:
        tpu = _halted(tpu, [instance], preempted)
    else:
        state = _HOST_STATES.get(status, printable(status) or "UNKNOWN")
        tpu = replace(tpu, state=state, detail=printable(instance.get("statusMessage", "")))
    if group and not tpu.protection:
        name = printable(group["name"])
        remedy = f"Use: gcloud compute instance-groups managed delete-instances {name}"
        tpu = replace(tpu, protection=f"its instance group, {name}, would only make it again.\n{remedy}")
    return replace(tpu, accelerator_type=machines.type_name(last(instance["machineType"])))


def from_group(
    group: Json, members: list[Json], model: Json, topology: str, project: str, preempted: WasPreempted
) -> Tpu:
    """`model` is one of its VMs or, while it has none, its template's."""
    tpu = _row("slice", group, _zone_of_slice(group, members), model, members, project)
    machine = last(model["machineType"])
    chips = machines.chips_in(topology) or machines.chips_on(machine) * int(group.get("targetSize", 0))
    tpu = replace(tpu, accelerator_type=machines.type_name(machine, chips))
    applied = applied_topology(group) or {}
    state = applied.get("state") or applied.get("acceleratorTopologyState", "")
    statuses = {vm.get("status") for vm in members}
    if state == "REACTIVATING" or "REPAIRING" in statuses:
        return replace(tpu, state="REPAIRING")
    if group.get("currentActions", {}).get("deleting"):
        return replace(tpu, state="DELETING")
    if state == "DEACTIVATING" or any(_HOST_STATES.get(str(each)) == "STOPPING" for each in statuses):
        return replace(tpu, state="STOPPING")
    if not group.get("targetSize"):
        return replace(tpu, state="STOPPED", detail="Its group was resized to 0, so it has no VMs or disks.")
    if halted := [vm for vm in members if vm.get("status") in _HALTED]:
        return _halted(tpu, halted, preempted)
    if state == "FAILED":
        spent = tpu.scheduling == FLEX_START and not members
        detail = "Its time is over." if spent else "The slice has failed, and does not heal by itself."
        return replace(tpu, state="SUSPENDED" if spent else "FAILED", detail=detail)
    whole = statuses == {"RUNNING"} and len(members) >= int(group["targetSize"])
    if state in ("ACTIVE", "ACTIVE_DEGRADED") and whole:
        return replace(tpu, state="READY", health="DEGRADED" if state == "ACTIVE_DEGRADED" else None)
    if not state.startswith("ACTIVE") and (not members or "PENDING" in statuses):
        reason = next(iter(waiting_errors(group)), {}).get("message", "")
        detail = f"It can start, and be billed, at any time. {printable(reason)}".strip()
        return replace(tpu, state="WAITING_FOR_RESOURCES", detail=detail, workers=())
    return replace(tpu, state="CREATING")


def waiting_errors(group: Json) -> list[Json]:
    check = group.get("status", {}).get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
    return list(check.get("error", {}).get("errors", ()))


def _row(kind: Kind, resource: Json, zone: str, model: Json, members: list[Json], project: str) -> Tpu:
    labels = {printable(key): printable(value) for key, value in sorted(model.get("labels", {}).items())}
    ends = [vm.get("resourceStatus", {}).get("scheduling", {}).get("terminationTimestamp") for vm in members]
    protected = [printable(vm["name"]) for vm in members if vm.get("deletionProtection")]
    remedy = (
        f"gcloud compute instances update {' '.join(protected[:1])} --zone={zone} --no-deletion-protection"
    )
    return Tpu(
        project=project,
        zone=printable(zone),
        name=printable(resource["name"]),
        kind=kind,
        id=str(resource["id"]),
        scheduling=vms.scheduling_of(model),
        workers=tuple(
            _worker(number, vm) for number, vm in enumerate(members) if vm.get("status") != "PENDING"
        ),
        created=seconds(resource.get("creationTimestamp")),
        labels=labels,
        managed_by="gke" if "goog-gke-node" in labels else "",
        cluster=labels.get("goog-k8s-cluster-name", ""),
        ends=min(filter(None, map(seconds, ends)), default=None),
        reservation=printable(last(vms.reservation_of(model))),
        protection=f"it has deletion protection.\nTo lift that: {remedy}" if protected else "",
    )


def _worker(number: int, vm: Json) -> Worker:
    interface = vms.first(vm, "networkInterfaces")
    external = vms.first(interface, "accessConfigs").get("natIP", "")
    internal, name = printable(interface.get("networkIP", "")), printable(vm["name"])
    port = vms.metadata_of(vm).get("ssh-port", "")  # for a VM whose sshd listens elsewhere
    return Worker(
        number,
        internal,
        printable(external),
        int(port) if re.fullmatch("[0-9]{1,5}", port) else 22,
        name,
        str(vm["id"]),
    )


def _halted(tpu: Tpu, halted: list[Json], preempted: WasPreempted) -> Tpu:
    """A shutdown looks just like a preemption, and a dead TPU's disk may be deleted unasked."""
    if tpu.scheduling in INTERRUPTIBLE and any(map(preempted, halted)):
        return replace(tpu, state="PREEMPTED")
    return replace(tpu, state="STOPPED", detail=_HALTED_DETAIL)


def _zone_of_slice(group: Json, members: list[Json]) -> str:
    """A regional group has no zone until it has VMs, so the first that it may use stands in."""
    if members:
        return zone_of(members[0])
    if scope_of(group["selfLink"]).startswith("zones/"):
        return zone_of(group)
    zones = [last(each.get("zone", "")) for each in group.get("distributionPolicy", {}).get("zones", ())]
    return min(filter(None, zones), default=f"{zone_of(group)}-a")
