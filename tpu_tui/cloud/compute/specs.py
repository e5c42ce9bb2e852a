"""Everything needed to create a single host or a slice."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpu_tui.cloud.change import Change
from tpu_tui.cloud.compute import commands, inserts, machines, vms
from tpu_tui.cloud.compute.links import last
from tpu_tui.cloud.edit import Edit
from tpu_tui.model import INTERRUPTIBLE, Json, Kind, Ref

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
