"""Everything needed to create a host or a slice, from a blueprint and back."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from tpu_tui.cloud.changes import Blueprint, Change, DataDisk, Edit, Queueing
from tpu_tui.cloud.compute import commands, inserts, machines, vms
from tpu_tui.cloud.compute.vms import last, scope_of, with_project
from tpu_tui.errors import BadInput
from tpu_tui.model import FLEX_START, INTERRUPTIBLE, Json, Kind, Ref
from tpu_tui.settings import region_of

# Everything needed to create a single host or a slice.


UNKNOWN_IMAGE = "its boot disk's image"


@dataclass(frozen=True)
class ComputeSpec:
    """`body` holds `vm`, in a template's spelling, which names no zone; and for a slice, `slice`."""

    kind: Kind
    zone: str
    name: str
    body: Json
    unsupported: tuple[str, ...] = ()  # settings of the original that `body` cannot carry

    def __post_init__(self) -> None:
        # A TPU VM shows its chips there, with a link to its zone, though its machine type implies them.
        # Specs that were stored by 0.2.0 have it too.
        if isinstance(vm := self.body.get("vm"), dict):
            vm.pop("guestAccelerators", None)

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.name)

    @property
    def refs(self) -> tuple[Ref, ...]:
        return (self.ref,)

    @property
    def node_names(self) -> list[str]:
        return [self.name]

    @property
    def vm(self) -> Json:
        vm: Json = self.body["vm"]
        return vm

    @property
    def topology(self) -> str:
        return str(self.body["slice"]["topology"]) if self.kind == "slice" else ""

    @property
    def accelerator_type(self) -> str:
        return machines.type_name(self.vm["machineType"], machines.chips_in(self.topology))

    @property
    def runtime_version(self) -> str:
        return machines.runtime_of(vms.boot_disk(self.vm)["initializeParams"]["sourceImage"])

    @property
    def labels(self) -> Mapping[str, str]:
        return dict(self.vm.get("labels", {}))

    @property
    def scheduling(self) -> str:
        return vms.scheduling_of(self.vm)

    @property
    def interruptible(self) -> bool:
        return self.scheduling in INTERRUPTIBLE

    @property
    def change(self) -> Change:
        return Change("create", self.kind, self.ref, self.body)

    @property
    def well_formed(self) -> bool:
        """False for a stored body that someone has bent out of shape."""
        try:
            commands.lines(self.change, "")
            sized = self.kind == "instance" or machines.chips_in(self.topology) > 0
            return sized and self.same_as(self) and bool(self.accelerator_type and self.runtime_version)
        except (AttributeError, LookupError, TypeError, ValueError):
            return False

    @property
    def tied_to_zone(self) -> str:
        """What keeps it from being created in another zone; empty if nothing does."""
        interfaces = self.vm.get("networkInterfaces", ())
        addresses = [access for each in interfaces for access in each.get("accessConfigs", ())]
        ties = {
            "a data disk": any("source" in disk for disk in vms.data_disks(self.vm)),
            "a static address": any(
                {"natIP", "networkIP"} & each.keys() for each in (*interfaces, *addresses)
            ),
            "a subnetwork": any("subnetwork" in each for each in interfaces),
            "a disk key": "diskEncryptionKey" in vms.boot_disk(self.vm),
            "a resource policy": "resourcePolicies" in self.vm,
            "a reservation": self.scheduling == "reserved",
        }
        return next((tie for tie, present in ties.items() if present), "")

    def in_zone(self, zone: str) -> "ComputeSpec":
        return replace(self, zone=zone)

    def with_runtime(self, version: str) -> "ComputeSpec":
        still = tuple(lost for lost in self.unsupported if not lost.startswith(UNKNOWN_IMAGE))
        changed = replace(self, body=copy.deepcopy(self.body), unsupported=still)
        vms.boot_disk(changed.vm)["initializeParams"]["sourceImage"] = machines.image_path(version)
        return changed

    def edited(self, edit: Edit) -> "ComputeSpec":
        metadata = edit.metadata_after(vms.own_metadata(self.vm))
        new = {
            "labels": edit.labels_after(self.vm.get("labels", {})),
            "metadata": metadata and vms.as_items(metadata),
        }
        return replace(
            self,
            body=self.body | {"vm": {key: value for key, value in (self.vm | new).items() if value != {}}},
        )

    def same_as(self, other: object) -> bool:
        return isinstance(other, ComputeSpec) and self._settings == other._settings

    def rebuilds(self, old: object) -> bool:
        """Whether creating this gives back what `old` was read from."""
        return (
            isinstance(old, ComputeSpec)
            and (self.kind, self.ref) == (old.kind, old.ref)
            and self.same_as(old)
        )

    def describes(self, raw: Json) -> bool:
        """Whether a resource as read is what this spec asked for, whatever defaults the server filled in."""
        if self.kind == "slice":
            return bool(raw.get("template", {}).get("description") == inserts.signature(self.ref, self.body))
        return _essentials(self.vm) == _essentials(vms.as_asked(raw))

    @property
    def _settings(self) -> Json:
        return self.body | {"vm": self.vm | {"metadata": _lasting_metadata(self.vm)}}


def _lasting_metadata(vm: Json) -> dict[str, str]:
    """Whoever logs in adds a key, which does not make it another TPU."""
    return {key: value for key, value in vms.own_metadata(vm).items() if key != "ssh-keys"}


def _essentials(vm: Json) -> list[Any]:
    return [
        vm["machineType"],
        vms.scheduling_of(vm),
        vm.get("description", ""),
        vm.get("labels", {}),
        _lasting_metadata(vm),
        sorted(vm.get("tags", {}).get("items", ())),
        [bool(each.get("accessConfigs")) for each in vm.get("networkInterfaces", ())],
        [last(disk.get("source", "")) for disk in vms.data_disks(vm)],
    ]


# Compute Engine's specs, from a blueprint and back. It needs no network and no slow import.


BOOT_DISK_GB = 100  # as in the Cloud TPU API; Compute Engine's own 10 is too small for real work
LONGEST_WAIT = timedelta(hours=2)
OTHER_LIMITS = "Use --flex-start, or limit the run with: tpu-tui launch --max-time 4h --when-done delete"
_SHORTEST_WAIT = timedelta(seconds=90)
_LIMITED = (FLEX_START, "spot")  # the schedulings for which we can ask for a time limit
_LONGEST_NAME = {"single host": 63, "slice": 58}  # a slice's VMs get a suffix
_SCOPE_PREFIX = "https://www.googleapis.com/auth/"
_EVERY_API = f"{_SCOPE_PREFIX}cloud-platform"
_SCOPE_ALIASES = {
    "storage-full": "devstorage.full_control",
    "storage-ro": "devstorage.read_only",
    "storage-rw": "devstorage.read_write",
    "compute-ro": "compute.readonly",
    "compute-rw": "compute",
    "logging-write": "logging.write",
    "monitoring-write": "monitoring.write",
}
_HOST_KEYS = {"enable-guest-attributes": "TRUE"}  # or the first key that is seen would have to be trusted


def specs_of(blueprint: Blueprint, project: str) -> list[ComputeSpec]:
    """One for each zone."""
    layout = machines.layout_of(blueprint.accelerator_type, blueprint.topology)
    _require_possible(blueprint, layout)
    return [_spec(blueprint, layout, project, zone) for zone in blueprint.zones]


def blueprint_of(spec: ComputeSpec) -> Blueprint:
    """What a spec asks for, less the SSH keys that logins have added."""
    vm, boot = spec.vm, vms.boot_disk(spec.vm)
    interface = vms.first(vm, "networkInterfaces")
    account = vms.first(vm, "serviceAccounts")
    run = vm.get("scheduling", {}).get("maxRunDuration", {}).get("seconds")
    metadata = vms.own_metadata(vm)
    return Blueprint(
        name=spec.name,
        zones=(spec.zone,),
        api="compute",
        accelerator_type=spec.accelerator_type,
        topology=spec.topology,
        runtime_version=spec.runtime_version,
        scheduling=spec.scheduling,
        max_run_duration=timedelta(seconds=int(run)) if run and spec.scheduling in _LIMITED else None,
        reservation=vms.reservation_of(vm),
        network=last(interface.get("network", "default")),
        subnetwork=last(interface.get("subnetwork", "")),
        external_ips=bool(interface.get("accessConfigs")),
        nic_queues=interface.get("queueCount", 0),
        tags=tuple(vm.get("tags", {}).get("items", ())),
        labels=vm.get("labels", {}),
        metadata={key: value for key, value in metadata.items() if key != "ssh-keys"},
        service_account="" if account.get("email") == "default" else account.get("email", ""),
        scopes=tuple(account.get("scopes", ())),
        data_disks=tuple(
            DataDisk(disk["source"], disk.get("mode") == "READ_ONLY")
            for disk in vms.data_disks(vm)
            if "source" in disk
        ),
        description=spec.body.get("slice", vm).get("description", ""),
        secure_boot=vm.get("shieldedInstanceConfig", {}).get("enableSecureBoot", False),
        boot_disk_gb=int(boot["initializeParams"].get("diskSizeGb", 0)),
        boot_disk_key=boot.get("diskEncryptionKey", {}).get("kmsKeyName", ""),
    )


def wait_of(longest: timedelta) -> Json:
    """How long a flex-start single host waits for capacity."""
    return {"requestValidForDuration": _duration(longest)}


def _require_possible(blueprint: Blueprint, layout: machines.Layout) -> None:
    what = "slice" if layout.topology else "single host"
    name, longest = blueprint.name, _LONGEST_NAME[what]
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name) or len(name) > longest:
        hint = f"Use lower-case letters, digits and -, {longest} at most, and start with a letter."
        raise BadInput(f"{name!r} cannot be the name of a {what} in Compute Engine.", hint)
    if blueprint.scheduling == "preemptible":
        raise BadInput("Compute Engine has no preemptible TPUs.", "Use --spot.")
    if blueprint.scheduling == "reserved" and not blueprint.reservation:
        raise BadInput("Compute Engine needs the reservation's name.", "Add --reservation NAME.")
    if blueprint.scheduling == "spot" and blueprint.max_run_duration and layout.topology:
        # A group deletes its VMs at their limit, and its spot VMs must be set to stop.
        raise BadInput("A spot slice cannot have a --max-run-duration.", OTHER_LIMITS)
    if blueprint.scheduling == FLEX_START and not blueprint.max_run_duration:
        raise BadInput("A flex-start needs a run time of at most 7 days.", "Add --max-run-duration 4h.")
    if blueprint.address_range:
        raise BadInput("Compute Engine takes no --range.", "Choose addresses with --subnetwork.")
    if layout.topology and not all(disk.read_only for disk in blueprint.data_disks):
        raise BadInput("The VMs of a slice can only share a read-only disk.", "Add mode=read-only to it.")
    for disk in blueprint.data_disks:
        level, _, zone = scope_of(disk.source).partition("/")
        if level == "zones" and blueprint.zones != (zone,):
            raise BadInput(f"The disk {last(disk.source)} is in {zone}.", f"Use --zone {zone} alone.")
    if blueprint.queueing:
        _require_only_a_wait(blueprint, blueprint.queueing, layout)


def _require_only_a_wait(blueprint: Blueprint, queueing: Queueing, layout: machines.Layout) -> None:
    wait = queueing.valid_until
    can_wait = blueprint.scheduling == FLEX_START and not layout.topology
    if not (can_wait and isinstance(wait, timedelta) and replace(queueing, valid_until=None) == Queueing()):
        hint = (
            "A slice waits for capacity by itself, and so does a --flex-start. Leave out the queue's flags."
        )
        raise BadInput("Compute Engine has no queued resources, and no multislice.", hint)
    if not _SHORTEST_WAIT <= wait <= LONGEST_WAIT:
        raise BadInput("A single host can wait for 90s to 2h.", "Change --valid-until-duration.")


def _spec(blueprint: Blueprint, layout: machines.Layout, project: str, zone: str) -> ComputeSpec:
    scopes = [_scope(scope) for scope in blueprint.scopes] or [_EVERY_API]
    vm = {
        "machineType": layout.machine_type,
        "advancedMachineFeatures": {"threadsPerCore": 1} if layout.machine_type.endswith("-8t") else {},
        "disks": [_boot_disk(blueprint), *map(_data_disk, blueprint.data_disks)],
        "networkInterfaces": [_interface(blueprint, project, zone)],
        **_scheduling(blueprint),
        "tags": {"items": list(blueprint.tags)},
        "labels": dict(blueprint.labels),
        "metadata": vms.as_items({**_HOST_KEYS, **blueprint.metadata}),
        "serviceAccounts": [{"email": blueprint.service_account or "default", "scopes": scopes}],
        "shieldedInstanceConfig": {"enableSecureBoot": blueprint.secure_boot},
    }
    described = {"description": blueprint.description} if blueprint.description else {}
    if layout.topology:
        body = {"vm": vms.as_asked(vm), "slice": {"topology": layout.topology, **described}}
        return ComputeSpec("slice", zone, blueprint.name, body)
    if blueprint.scheduling == FLEX_START:
        wait = blueprint.queueing and blueprint.queueing.valid_until
        vm["params"] = wait_of(wait if isinstance(wait, timedelta) else LONGEST_WAIT)
    return ComputeSpec("instance", zone, blueprint.name, {"vm": vms.as_asked(vm | described)})


def _boot_disk(blueprint: Blueprint) -> Json:
    family = machines.require_family(blueprint.accelerator_type)
    return {
        "boot": True,
        "autoDelete": True,
        "type": "PERSISTENT",
        "mode": "READ_WRITE",
        "initializeParams": {
            "sourceImage": machines.image_path(blueprint.runtime_version or family.image),
            "diskSizeGb": str(blueprint.boot_disk_gb or BOOT_DISK_GB),
            "diskType": family.disk_type,
        },
        "diskEncryptionKey": {"kmsKeyName": blueprint.boot_disk_key or None},
    }


def _data_disk(disk: DataDisk) -> Json:
    mode = "READ_ONLY" if disk.read_only else "READ_WRITE"
    return {"boot": False, "autoDelete": False, "type": "PERSISTENT", "mode": mode, "source": disk.source}


def _interface(blueprint: Blueprint, project: str, zone: str) -> Json:
    def path(name: str, collection: str) -> str:
        return with_project(name) if "/" in name else f"projects/{project}/{collection}/{name}"

    interface: Json = {"queueCount": blueprint.nic_queues or None}
    if blueprint.subnetwork:
        interface["subnetwork"] = path(blueprint.subnetwork, f"regions/{region_of(zone)}/subnetworks")
    if blueprint.network != "default" or not blueprint.subnetwork:  # a subnetwork implies its network
        interface["network"] = path(blueprint.network, "global/networks")
    return interface | {"accessConfigs": [dict(vms.EXTERNAL_ADDRESS)] if blueprint.external_ips else []}


def _scheduling(blueprint: Blueprint) -> Json:
    common = {"onHostMaintenance": "TERMINATE", "automaticRestart": True}
    limit = {"maxRunDuration": _duration(blueprint.max_run_duration)} if blueprint.max_run_duration else {}
    if blueprint.scheduling == "spot":
        # STOP keeps its row in view. With DELETE, a preempted VM would just vanish.
        spot = {"provisioningModel": "SPOT", "preemptible": True, "instanceTerminationAction": "STOP"}
        return {"scheduling": common | spot | limit | {"automaticRestart": False}}
    ending = common | {"instanceTerminationAction": "DELETE"}
    if blueprint.scheduling == FLEX_START:
        return {"scheduling": ending | {"provisioningModel": "FLEX_START"} | limit}
    if blueprint.scheduling == "reserved":
        affinity = {
            "consumeReservationType": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [re.sub("/(zones|locations)/[^/]+/", "/", blueprint.reservation)],
        }
        bound = ending | {"provisioningModel": "RESERVATION_BOUND"}
        return {"scheduling": bound, "reservationAffinity": affinity}
    return {"scheduling": common}


def _duration(duration: timedelta) -> Json:
    return {"seconds": str(round(duration.total_seconds()))}


def _scope(name: str) -> str:
    return name if "/" in name else _SCOPE_PREFIX + _SCOPE_ALIASES.get(name, name)
