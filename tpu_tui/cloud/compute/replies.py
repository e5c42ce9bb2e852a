"""Compute Engine's replies: their shapes, and what they say in our words."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tpu_tui.cloud.compute import machines, vms
from tpu_tui.cloud.compute.vms import last, local, scope_of
from tpu_tui.cloud.failures import causes_among
from tpu_tui.cloud.shapes import Particulars, Shape, integer, map_of, timestamp
from tpu_tui.model import INTERRUPTIBLE, Json, Kind, Tpu, Worker
from tpu_tui.text import printable

# The shapes of Compute Engine's replies, as far as we read them.


ERRORS = {"errors": [{"code": str, "message": str}]}
_KEY = {"kmsKeyName": str}
_VM: Shape = {
    "machineType": str,
    "description": str,
    "labels": map_of(str),
    "tags": {"items": [str]},
    "metadata": {"fingerprint": str, "items": [{"key": str, "value": str}]},
    "scheduling": {
        "provisioningModel": str,
        "preemptible": bool,
        "maxRunDuration": {"seconds": integer},
        "terminationTime": timestamp,
    },
    "reservationAffinity": {"values": [str]},
    "serviceAccounts": [{"email": str, "scopes": [str]}],
    "networkInterfaces": [
        {"network": str, "subnetwork": str, "networkIP": str, "accessConfigs": [{"natIP": str}]}
    ],
    "disks": [
        {
            "boot": bool,
            "autoDelete": bool,
            "source": str,
            "deviceName": str,
            "diskEncryptionKey": _KEY,
            "initializeParams": {"sourceImage": str, "diskType": str},
        }
    ],
}
NAMED: Shape = {"name": str, "selfLink": str, "description": str}
_DATED = {**NAMED, "id": integer, "creationTimestamp": timestamp}
INSTANCE: Shape = {
    **_VM,
    **_DATED,
    "status": str,
    "statusMessage": str,
    "lastStartTimestamp": timestamp,
    "lastStopTimestamp": timestamp,
    "labelFingerprint": str,
    "deletionProtection": bool,
    "resourceStatus": {"scheduling": {"terminationTimestamp": timestamp}},
}
GROUP: Shape = {
    **_DATED,
    "targetSize": integer,
    "baseInstanceName": str,
    "instanceTemplate": str,
    "resourcePolicies": {"workloadPolicy": str},
    "distributionPolicy": {"zones": [{"zone": str}]},
    "currentActions": {"deleting": integer},
    "status": {
        "appliedAcceleratorTopologies": [
            {
                "acceleratorTopology": str,
                "state": str,
                "acceleratorTopologyState": str,
                "stateDetails": {"error": ERRORS},
            }
        ],
        "bulkInstanceOperation": {"lastProgressCheck": {"error": ERRORS}},
    },
}
MANAGED: Shape = {"instance": str, "name": str, "currentAction": str}
LOGGED_ERROR: Shape = {"timestamp": timestamp, "error": ERRORS["errors"][0]}
TEMPLATE: Shape = {**NAMED, "properties": _VM}
POLICY: Shape = {**NAMED, "workloadPolicy": {"acceleratorTopology": str}}
DISK: Shape = {**NAMED, "sourceImage": str, "sizeGb": integer, "type": str, "diskEncryptionKey": _KEY}
ADDRESS: Shape = {"address": str}
OPERATION: Shape = {
    **NAMED,
    "status": str,
    "operationType": str,
    "targetId": integer,
    "targetLink": str,
    "insertTime": timestamp,
    "httpErrorStatusCode": integer,
    "error": ERRORS,
}
GUEST_ATTRIBUTES: Shape = {"kind": str, "queryValue": {"items": [{"key": str, "value": str}]}}

# A list leaves out what a row does not show, which is most of an instance.
INSTANCE_FIELDS = (
    "id,name,selfLink,machineType,status,statusMessage,creationTimestamp,labels,metadata/items,scheduling,"
    "reservationAffinity,deletionProtection,networkInterfaces(networkIP,accessConfigs/natIP),"
    "resourceStatus/scheduling,lastStartTimestamp,lastStopTimestamp"
)


# Instances and groups as our values, in the words that the Cloud TPU API uses for the same states.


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
_BILLED = ("RUNNING", "PENDING_STOP")
_DISK_IS_KEPT = "Its disk is kept until you delete or recreate it."
_TIME_IS_OVER = "Its time is over."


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
    said = printable(
        " ".join(dict.fromkeys(each.get("message", "") for each in causes_among(errors_of(group))))
    )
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
        tpu = _halted(tpu, halted, preempted)
        if tpu.state == "STOPPED" and not tpu.expired and "RUNNING" in statuses:
            names = ", ".join(printable(vm["name"]) for vm in halted[:3])
            return _failed(tpu, f"{len(halted)} of its {len(members)} VMs halted ({names}).")
        return tpu
    if state == "FAILED":
        return spent(tpu) if vms.has_time_limit(model) and not members else _failed(tpu, said)
    whole = statuses == {"RUNNING"} and len(members) >= int(group["targetSize"])
    if state in ("ACTIVE", "ACTIVE_DEGRADED", "") and whole:
        return replace(tpu, state="READY", health="DEGRADED" if state == "ACTIVE_DEGRADED" else None)
    if not state.startswith("ACTIVE") and (not members or "PENDING" in statuses):
        detail = f"It can start, and be billed, at any time. {said}".strip()
        return replace(tpu, state="WAITING_FOR_RESOURCES", detail=detail, workers=())
    return replace(tpu, state="CREATING")


def errors_of(group: Json) -> list[Json]:
    """What its status says is wrong now."""
    progress = group.get("status", {}).get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
    checks = (progress, (applied_topology(group) or {}).get("stateDetails", {}))
    return [error for check in checks for error in check.get("error", {}).get("errors", ())]


def spent(tpu: Tpu) -> Tpu:
    """A slice whose VMs were deleted at their time limit."""
    return replace(tpu, state="SUSPENDED", detail=_TIME_IS_OVER, out_of_time=True)


def _failed(tpu: Tpu, why: str) -> Tpu:
    bill = "Its running VMs are still billed." if tpu.running_chips else ""
    sentences = ("The slice has failed, and does not heal by itself.", why, bill)
    return replace(tpu, state="FAILED", detail=" ".join(filter(None, sentences)))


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
        running_chips=sum(
            machines.chips_on(last(vm["machineType"])) for vm in members if vm.get("status") in _BILLED
        ),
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
    if any(map(_ran_its_time, halted)):
        return replace(tpu, state="STOPPED", detail=f"{_TIME_IS_OVER} {_DISK_IS_KEPT}", out_of_time=True)
    if tpu.scheduling in INTERRUPTIBLE and any(map(preempted, halted)):
        return replace(tpu, state="PREEMPTED")
    return replace(tpu, state="STOPPED", detail=f"Halted, with no record of a preemption. {_DISK_IS_KEPT}")


def _ran_its_time(vm: Json) -> bool:
    """A halted VM no longer says when it was to end, but it does say when it started and stopped."""
    scheduling = vm.get("scheduling", {})
    started, stopped = seconds(vm.get("lastStartTimestamp")), seconds(vm.get("lastStopTimestamp"))
    longest = int(scheduling.get("maxRunDuration", {}).get("seconds", 0))
    end = started + longest if started and longest else seconds(scheduling.get("terminationTime"))
    return bool(stopped and end and stopped >= end)


def _zone_of_slice(group: Json, members: list[Json]) -> str:
    """A regional group has no zone until it has VMs, so the first that it may use stands in."""
    if members:
        return zone_of(members[0])
    if scope_of(group["selfLink"]).startswith("zones/"):
        return zone_of(group)
    zones = [last(each.get("zone", "")) for each in group.get("distributionPolicy", {}).get("zones", ())]
    return min(filter(None, zones), default=f"{zone_of(group)}-a")


# An instance's or a slice's JSON in plain words.


def particulars(raw: Json) -> Particulars:
    members = raw.get("members", ())
    vm = members[0] if members else raw.get("template", {}).get("properties", raw)
    boot = vms.boot_disk(vm)
    size = boot.get("diskSizeGb") or boot.get("initializeParams", {}).get("diskSizeGb")
    settings = {
        "API": "Compute Engine",
        "Machine type": last(vm.get("machineType", "")),
        "Topology": raw.get("policy", {}).get("workloadPolicy", {}).get("acceleratorTopology", ""),
        "Group": local(raw.get("selfLink", "")) if "template" in raw else "",
        "Template": last(raw.get("instanceTemplate", "")),
        "Workload policy": raw.get("policy", {}).get("name", ""),
        "Boot disk": f"{size} GB" if size else "",
        "Description": raw.get("description", ""),
        "Network": ", ".join(last(each.get("network", "")) for each in vm.get("networkInterfaces", ())),
        "Service account": ", ".join(each.get("email", "") for each in vm.get("serviceAccounts", ())),
        "Tags": ", ".join(vm.get("tags", {}).get("items", ())),
        "Metadata keys": ", ".join(vms.metadata_of(vm)),
        "Deletion protection": "on" if vm.get("deletionProtection") else "",
    }
    disks = [(disk.get("mode", "READ_WRITE"), last(disk.get("source", ""))) for disk in vms.data_disks(vm)]
    return Particulars(settings, {"Data disks": disks})
