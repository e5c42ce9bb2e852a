"""The rules that an instance's or a template's body must meet, before any disk is looked at."""

import re
from collections.abc import Iterable

from tpu_tui.sim.compute.errors import ComputeError, invalid
from tpu_tui.sim.compute.machines import shape_of_machine
from tpu_tui.sim.records import Json
from tpu_tui.sim.tpu.specs import LONGEST_FLEX_START, label_objection

_PROPERTIES = (
    *("machineType", "description", "disks", "networkInterfaces", "scheduling", "serviceAccounts", "labels"),
    *("metadata", "tags", "canIpForward", "advancedMachineFeatures", "reservationAffinity", "minCpuPlatform"),
    *("shieldedInstanceConfig", "confidentialInstanceConfig", "guestAccelerators", "resourcePolicies"),
    *("networkPerformanceConfig", "keyRevocationActionType", "privateIpv6GoogleAccess"),
)
_OF_INSTANCES = (
    *("name", "deletionProtection", "params", "hostname", "displayDevice"),
    *("shieldedInstanceIntegrityPolicy", "instanceEncryptionKey"),
)
_SCHEDULING = (
    *("automaticRestart", "onHostMaintenance", "preemptible", "provisioningModel", "maxRunDuration"),
    *("instanceTerminationAction", "terminationTime"),
)
_LONGEST_RUN = 120 * 86400
_MODELS = ("STANDARD", "SPOT", "FLEX_START", "RESERVATION_BOUND")


def check_name(name: object, field: str = "resource.name", longest: int = 63) -> str:
    pattern = f"[a-z](?:[-a-z0-9]{{0,{longest - 2}}}[a-z0-9])?"
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise invalid(field, name, f"Must be a match of regex '{pattern}'")
    return name


def only(body: Json, allowed: Iterable[str], where: str = "resource") -> None:
    """The service may ignore what it sets itself; refusing it exposes a client that sends back a read."""
    _refuse(body, sorted(set(body) - set(allowed)), where)


def check_instance(body: Json) -> None:
    only(body, (*_PROPERTIES, *_OF_INSTANCES))
    check_name(body.get("name"))
    _check_properties(body, "resource")
    wait = seconds(body.get("params", {}).get("requestValidForDuration"))
    if wait and not 90 <= wait <= 7200:
        raise invalid("resource.params.requestValidForDuration", wait, "Must be 0, or 90 to 7200 seconds.")


def check_template(properties: Json) -> None:
    where = "resource.properties"
    only(properties, _PROPERTIES, where)
    _check_properties(properties, where)
    names = [("machineType", properties["machineType"])]
    names += [
        ("diskType", disk.get("initializeParams", {}).get("diskType", "")) for disk in properties["disks"]
    ]
    for field, name in names:
        if "/" in name:
            raise invalid(f"{where}.{field}", name, "Must be a name, not a URL.")


def check_labels(labels: Json) -> None:
    if objection := label_objection(labels):
        raise invalid("labels", "", objection)


def check_metadata(block: Json) -> None:
    keys = [item["key"] for item in block.get("items", ())]
    for key in keys:
        if keys.count(key) > 1 or not re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", key):
            raise invalid("metadata.items.key", key, "Keys must be unique, and match '[a-zA-Z0-9-_]{1,128}'.")


def seconds(duration: Json | None) -> int:
    return int((duration or {}).get("seconds", 0))


def model_of(properties: Json) -> str:
    return str(properties.get("scheduling", {}).get("provisioningModel", "STANDARD"))


def _check_properties(body: Json, where: str) -> None:
    for field in ("machineType", "disks", "networkInterfaces"):
        if not body.get(field):
            raise ComputeError(400, "required", f"Required field '{where}.{field}' not specified")
    for field in ("metadata", "tags"):
        _refuse(body.get(field, {}), ["fingerprint"], f"{where}.{field}")
    for disk in body["disks"]:
        _refuse(disk, ["index", "licenses"], f"{where}.disks")
    for interface in body["networkInterfaces"]:
        _refuse(interface, ["fingerprint"], f"{where}.networkInterfaces")
    if not body["disks"][0].get("boot"):
        raise invalid(f"{where}.disks[0].boot", False, "The first disk must be a boot disk.")
    check_labels(body.get("labels", {}))
    check_metadata(body.get("metadata", {}))
    _check_scheduling(body, f"{where}.scheduling")
    shape = shape_of_machine(body["machineType"])
    if shape:
        _refuse(body, ["guestAccelerators"], where)
    if shape and body.get("scheduling", {}).get("onHostMaintenance") != "TERMINATE":
        raise invalid(
            f"{where}.scheduling.onHostMaintenance", "MIGRATE", "TPUs do not support live migration."
        )
    if shape and shape.chips == 8 and body.get("advancedMachineFeatures", {}).get("threadsPerCore") != 1:
        raise invalid(
            f"{where}.advancedMachineFeatures.threadsPerCore", "", "Must be 1 for this machine type."
        )


def _check_scheduling(body: Json, where: str) -> None:
    scheduling, model = body.get("scheduling", {}), model_of(body)
    only(scheduling, _SCHEDULING, where)
    if model not in _MODELS:
        raise invalid(f"{where}.provisioningModel", model, "Unknown provisioning model.")
    if model == "SPOT" and scheduling.get("automaticRestart"):
        raise invalid(f"{where}.automaticRestart", True, "A Spot VM cannot restart automatically.")
    duration = seconds(scheduling.get("maxRunDuration"))
    if model == "FLEX_START" and not 0 < duration <= LONGEST_FLEX_START:
        raise invalid(f"{where}.maxRunDuration", duration, "Flex-start needs a duration of at most 7 days.")
    action = scheduling.get("instanceTerminationAction", "")
    if duration and not 30 <= duration <= _LONGEST_RUN:
        raise invalid(f"{where}.maxRunDuration", duration, "Must be between 30 seconds and 120 days.")
    if duration and model == "STANDARD" and not action:
        raise invalid(f"{where}.instanceTerminationAction", action, "A VM with a time limit needs one.")
    if model in ("FLEX_START", "RESERVATION_BOUND") and action != "DELETE":
        raise invalid(f"{where}.instanceTerminationAction", action, f"Must be DELETE for {model}.")
    if model == "RESERVATION_BOUND" and not body.get("reservationAffinity", {}).get("values"):
        raise invalid(f"{where}.provisioningModel", model, "A specific reservation must be named.")


def _refuse(body: Json, fields: list[str], where: str) -> None:
    for field in fields:
        if field in body:
            raise invalid(f"{where}.{field}", body[field], "The field is unknown or output only.")
