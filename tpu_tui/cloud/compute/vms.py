"""A VM's links and settings, and the parts of a slice."""

import copy
import hashlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_tui.model import FLEX_START, Json, Ref
from tpu_tui.settings import region_of

# Compute Engine's links. They name a host that we never call, and a project by its id or its number.


MADE_BY_US = "Made by tpu-tui"  # how the description of our templates and policies begins


def last(link: str) -> str:
    return link.rpartition("/")[2]


def with_project(link: str) -> str:
    """`projects/P/...`, or the text as it is if it names no project."""
    return link[max(0, link.find("projects/")) :]


def local(link: str) -> str:
    """What follows the project, such as `zones/Z/instances/N`."""
    return re.sub(r"^projects/[^/]+/", "", with_project(link))


def scope_of(link: str) -> str:
    """`zones/Z`, `regions/R` or `global`."""
    return local(link).rsplit("/", 2)[0]


def instance_path(ref: Ref) -> str:
    return f"zones/{ref.zone}/instances/{ref.name}"


def group_path(ref: Ref, *, regional: bool) -> str:
    scope = f"regions/{region_of(ref.zone)}" if regional else f"zones/{ref.zone}"
    return f"{scope}/instanceGroupManagers/{ref.name}"


class Parts(NamedTuple):
    """The paths of what a slice needs beside its group, in the order in which they are removed."""

    template: str
    policy: str


def parts_of(ref: Ref) -> Parts:
    """Ours are named after the slice alone, so they can be found again when it has gone."""
    name = f"{ref.name[:46]}-tpu-tui-{hashlib.sha256(str(ref).encode()).hexdigest()[:8]}"
    return Parts(f"global/instanceTemplates/{name}", f"regions/{region_of(ref.zone)}/resourcePolicies/{name}")


# A VM's settings, which an instance and a template's `properties` spell alike.


# Google puts these on each VM. They describe that VM alone, so a new one must not inherit them.
_GOOGLES_METADATA = {
    *("created-by", "instance-template", "agent-worker-number", "worker-network-endpoints", "tpu-env"),
    *("accelerator-type", "instance-id", "physical-host-id", "ssh-port"),
}
_SET_BY_SERVER = {
    *("id", "kind", "name", "selfLink", "selfLinkWithId", "zone", "status", "statusMessage", "cpuPlatform"),
    *(
        "resourceStatus",
        "startRestricted",
        "fingerprint",
        "labelFingerprint",
        "shieldedInstanceIntegrityPolicy",
    ),
}
_DISK_FIELDS_SET_BY_SERVER = {
    *(
        "kind",
        "index",
        "licenses",
        "guestOsFeatures",
        "architecture",
        "diskSizeGb",
        "interface",
        "savedState",
    ),
    "shieldedInstanceInitialState",
}
# What the server fills in, and would fill in again.
_DEFAULTS: Json = {
    "canIpForward": False,
    "deletionProtection": False,
    "description": "",
    "keyRevocationActionType": "NONE",
    "displayDevice": {"enableDisplay": False},
    "confidentialInstanceConfig": {"enableConfidentialCompute": False},
    "reservationAffinity": {"consumeReservationType": "ANY_RESERVATION"},
    "shieldedInstanceConfig": {
        "enableSecureBoot": False,
        "enableVtpm": True,
        "enableIntegrityMonitoring": True,
    },
    "scheduling": {"preemptible": False, "provisioningModel": "STANDARD", "maxRunDuration": {"nanos": 0}},
    "networkInterfaces": {"stackType": "IPV4_ONLY", "accessConfigs": {"networkTier": "PREMIUM"}},
}
EXTERNAL_ADDRESS = {"name": "external-nat", "type": "ONE_TO_ONE_NAT"}


def first(vm: Json, key: str) -> Json:
    """The first entry of one of its lists, or an empty one."""
    entries: list[Json] = vm.get(key) or [{}]
    return entries[0]


def metadata_of(vm: Json) -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in vm.get("metadata", {}).get("items", ())}


def own_metadata(vm: Json) -> dict[str, str]:
    return {key: value for key, value in metadata_of(vm).items() if key not in _GOOGLES_METADATA}


def as_items(metadata: Mapping[str, str]) -> Json:
    return {"items": [{"key": key, "value": value} for key, value in sorted(metadata.items())]}


def scheduling_of(vm: Json) -> str:
    scheduling = vm.get("scheduling", {})
    models = {"SPOT": "spot", "FLEX_START": FLEX_START, "RESERVATION_BOUND": "reserved"}
    if named := models.get(scheduling.get("provisioningModel")):
        return named
    if scheduling.get("preemptible"):
        return "preemptible"
    return "reserved" if reservation_of(vm) else "on-demand"


def has_time_limit(vm: Json) -> bool:
    return bool({"maxRunDuration", "terminationTime"} & vm.get("scheduling", {}).keys())


def reservation_of(vm: Json) -> str:
    return str(next(iter(vm.get("reservationAffinity", {}).get("values", ())), ""))


def boot_disk(vm: Json) -> Json:
    return next((disk for disk in vm.get("disks", ()) if disk.get("boot")), {})


def data_disks(vm: Json) -> list[Json]:
    return [disk for disk in vm.get("disks", ()) if not disk.get("boot") and disk.get("type") != "SCRATCH"]


def doomed_disks(vm: Json) -> list[str]:
    """The device names of the data disks that Google would delete with this VM."""
    return [disk["deviceName"] for disk in data_disks(vm) if disk.get("autoDelete") and "deviceName" in disk]


def as_asked(read: Json, static_addresses: frozenset[str] = frozenset()) -> Json:
    """A VM as read, less what the server added, in a template's spelling. Fields that we do not know stay."""
    vm = {
        key: copy.deepcopy(value)
        for key, value in read.items()
        if key not in _SET_BY_SERVER and not key.endswith("Timestamp") and not key.startswith("satisfies")
    }
    vm["machineType"] = last(vm["machineType"])
    vm["metadata"] = as_items(own_metadata(read)) if own_metadata(read) else {}
    vm["tags"] = {"items": vm.get("tags", {}).get("items", [])}
    vm["disks"] = [_disk(disk, position) for position, disk in enumerate(vm.get("disks", ()))]
    vm["networkInterfaces"] = [_interface(each, static_addresses) for each in vm.get("networkInterfaces", ())]
    asked: Json = _without(vm, _DEFAULTS)
    return asked


def _disk(read: Json, position: int) -> Json:
    disk = {key: value for key, value in read.items() if key not in _DISK_FIELDS_SET_BY_SERVER}
    if disk.get("deviceName") == f"persistent-disk-{position}":
        del disk["deviceName"]
    if source := disk.get("source"):
        disk["source"] = last(source) if local(source).startswith("zones/") else with_project(source)
    if image := disk.get("initializeParams", {}).get("sourceImage"):
        disk["initializeParams"]["sourceImage"] = with_project(image)
    if source and not disk.get("boot"):
        disk["autoDelete"] = False
    return disk


def _interface(read: Json, static_addresses: frozenset[str]) -> Json:
    interface = {key: value for key, value in read.items() if key not in ("kind", "name", "fingerprint")}
    for key in interface.keys() & {"network", "subnetwork"}:
        interface[key] = with_project(interface[key])
    if last(interface.get("network", "")) == last(interface.get("subnetwork", "")) == "default":
        del interface["subnetwork"]
    if interface.get("networkIP") not in static_addresses:
        interface.pop("networkIP", None)
    for access in interface.get("accessConfigs", ()):
        access.pop("kind", None)
        access.update(EXTERNAL_ADDRESS)
        if access.get("natIP") not in static_addresses:
            access.pop("natIP", None)
    return interface


def _without(value: Any, defaults: Json) -> Any:
    """Less these defaults, and any list or table that is empty."""
    if isinstance(value, list):
        return [_without(item, defaults) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        default = defaults.get(key)
        inner = _without(item, default if isinstance(default, dict) else {})
        if inner not in (default, [], {}):
            kept[key] = inner
    return kept


# What a single host or a slice consists of, from its JSON.


def members_of(raw: Json) -> list[Json]:
    """Its VMs, in worker order."""
    return list(raw.get("members", [raw]))


def is_ours(template_or_policy: Json) -> bool:
    return str(template_or_policy.get("description", "")).startswith(MADE_BY_US)


def paths_of_delete(ref: Ref, raw: Json) -> tuple[str, ...]:
    """What a delete touches, in order: each data disk to keep, as VM#DEVICE; the resource; our parts."""
    kept = [f"{local(vm['selfLink'])}#{disk}" for vm in members_of(raw) for disk in doomed_disks(vm)]
    parts = [raw.get(key, {}) for key in ("template", "policy")]
    paths = [local(part["selfLink"]) for part in parts if is_ours(part)]
    return (*kept, local(raw["selfLink"]), *(path for path in paths if path in parts_of(ref)))
