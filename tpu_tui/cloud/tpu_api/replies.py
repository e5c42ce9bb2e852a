"""The API's replies: their shapes, and what they say in our words."""

import re
from collections.abc import Mapping
from typing import Any

from tpu_tui.cloud.shapes import Particulars, Shape, WrongShape, enum, integer, map_of, parse, timestamp
from tpu_tui.cloud.tpu_api.alpha import nodes_of
from tpu_tui.model import Json, Kind, Tpu, Worker, slice_names
from tpu_tui.text import exact_duration, printable

# The shape of each reply: every field that we read, or copy into a new TPU.


def _duration(value: Any) -> str:
    if value is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,9})?s", str(value)):
        raise WrongShape("is not a duration")
    return str(value or "")


_STATUS = {"code": integer, "message": str, "details": [dict]}
_NETWORK = {
    "network": str,
    "subnetwork": str,
    "enableExternalIps": bool,
    "canIpForward": bool,
    "queueCount": integer,
}
_SLICES = {"nodeCount": integer, "nodeIdPrefix": str}

NODE: Shape = {
    "name": str,
    "id": integer,
    "description": str,
    "state": enum,
    "health": enum,
    "healthDescription": str,
    "apiVersion": enum,
    "createTime": timestamp,
    "acceleratorType": str,
    "acceleratorConfig": {"type": enum, "topology": str},
    "runtimeVersion": str,
    "schedulingConfig": {"spot": bool, "preemptible": bool, "reserved": bool},
    "networkConfig": _NETWORK,
    "networkConfigs": [_NETWORK],
    "networkEndpoints": [{"ipAddress": str, "port": integer, "accessConfig": {"externalIp": str}}],
    "cidrBlock": str,
    "serviceAccount": {"email": str, "scope": [str]},
    "labels": map_of(str),
    "metadata": map_of(str),
    "tags": [str],
    "dataDisks": [{"sourceDisk": str, "mode": enum}],
    "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": str}},
    "shieldedInstanceConfig": {"enableSecureBoot": bool},
    "symptoms": [{"symptomType": enum, "details": str, "workerId": str}],
    "upcomingMaintenance": dict,
    "queuedResource": str,
    "multisliceNode": bool,
}
QUEUED_RESOURCE: Shape = {
    "name": str,
    "createTime": timestamp,
    "state": {"state": enum, "stateInitiator": enum, "failedData": {"error": _STATUS}},
    "tpu": {"nodeSpec": [{"parent": str, "nodeId": str, "multisliceParams": _SLICES, "node": NODE}]},
    "spot": dict,
    "guaranteed": dict,
    "reservationName": str,
    "queueingPolicy": {
        "validUntilDuration": str,
        "validUntilTime": str,
        "validAfterDuration": str,
        "validAfterTime": str,
        "validInterval": {"startTime": str, "endTime": str},
    },
}
RESOURCES = {"node": NODE, "queued_resource": QUEUED_RESOURCE}
_ALPHA_NODE: Shape = {
    **NODE,
    "schedulingConfig": NODE["schedulingConfig"]
    | {"provisioningModel": enum, "reservationName": str, "terminationTimestamp": timestamp},
    "bootDiskConfig": NODE["bootDiskConfig"] | {"diskSizeGb": integer},
}
_ALPHA_QUEUED_RESOURCE: Shape = {
    **QUEUED_RESOURCE,
    "tpu": {"nodeSpec": [{"nodeId": str, "multisliceParams": _SLICES, "node": _ALPHA_NODE}]},
    "provisioningModel": enum,
    "runDuration": {"maxRunDuration": _duration, "terminationTime": timestamp},
}
ALPHA_RESOURCES = {"node": _ALPHA_NODE, "queued_resource": _ALPHA_QUEUED_RESOURCE}
DISK: Shape = {"name": str, "type": str}
OPERATION: Shape = {
    "name": str,
    "done": bool,
    "error": _STATUS,
    "metadata": {"target": str},
    "response": {"name": str, "id": integer},
}
GUEST_ATTRIBUTES: Shape = {
    "guestAttributes": [{"queryValue": {"items": [{"namespace": str, "key": str, "value": str}]}}]
}
PROJECT: Shape = {"name": str, "commonInstanceMetadata": {"items": [{"key": str, "value": str}]}}
LOGIN_PROFILE: Shape = {
    "name": str,
    "posixAccounts": [{"username": str, "primary": bool}],
    "sshPublicKeys": map_of({"key": str}),
}
IMPORTED_KEY: Shape = {"loginProfile": LOGIN_PROFILE}


def page(collection: str, entry: Shape | None = None) -> Shape:
    return {collection: [entry or {"name": str}], "nextPageToken": str, "unreachable": [str]}


# Nodes and queued resources as our values, from the library's protobufs or from JSON read in their image.


# The library gives numbers and plain JSON gives names. A test holds these tables against the library.
NODE_STATES = {
    1: "CREATING", 2: "READY", 3: "RESTARTING", 4: "REIMAGING", 5: "DELETING", 6: "REPAIRING", 8: "STOPPED",
    9: "STOPPING", 10: "STARTING", 11: "PREEMPTED", 12: "TERMINATED", 13: "HIDING", 14: "HIDDEN",
    15: "UNHIDING", 16: "UNKNOWN",
}  # fmt: skip
QUEUE_STATES = {
    1: "CREATING", 2: "ACCEPTED", 3: "PROVISIONING", 4: "FAILED", 5: "DELETING", 6: "ACTIVE", 7: "SUSPENDING",
    8: "SUSPENDED", 9: "WAITING_FOR_RESOURCES",
}  # fmt: skip
HEALTHS = {1: "HEALTHY", 3: "TIMEOUT", 4: "UNHEALTHY_TENSORFLOW", 5: "UNHEALTHY_MAINTENANCE"}
API_VERSIONS = {1: "V1_ALPHA1", 2: "V1", 3: "V2_ALPHA1", 4: "V2"}
INITIATORS = {1: "USER", 2: "SERVICE"}
_MOST_SLICES = 100_000


def from_node(node: Any, project: str) -> Tpu:
    zone, name = _zone_and_name(node.name)
    scheduling = node.scheduling_config
    # With several network interfaces, each worker has that many endpoints in a row.
    endpoints = node.network_endpoints[:: max(1, len(node.network_configs))]
    return Tpu(
        project=project,
        zone=zone,
        name=name,
        id=str(node.id) if node.id else _birth(node),
        state=_word(node.state, NODE_STATES, "STATE") or "UNKNOWN",
        health=_word(node.health, HEALTHS, "HEALTH") or None,
        detail=printable(node.health_description),
        accelerator_type=printable(node.accelerator_type),
        runtime_version=printable(node.runtime_version),
        scheduling=_scheduling(scheduling.spot, scheduling.preemptible, scheduling.reserved),
        workers=tuple(
            Worker(number, printable(end.ip_address), printable(end.access_config.external_ip), end.port)
            for number, end in enumerate(endpoints)
        ),
        created=node.create_time.seconds or None,
        labels=_labels(node),
        queued_resource=_zone_and_name(node.queued_resource)[1],
        legacy=_word(node.api_version, API_VERSIONS, "VERSION") in ("V1_ALPHA1", "V1"),
    )


def from_queued(queued: Any, project: str) -> Tpu:
    zone, name = _zone_and_name(queued.name)
    node_names: list[str] = []
    for wanted in queued.tpu.node_spec:
        slices = wanted.multislice_params
        if slices.node_count > _MOST_SLICES:
            raise WrongShape("nodeCount is beyond belief")
        if slices.node_count > 0:
            node_names += slice_names(slices.node_id_prefix or name, slices.node_count)
        else:
            node_names.append(wanted.node_id or name)
    node = queued.tpu.node_spec[0].node if node_names else parse({}, NODE, may_be_empty=True)
    state = queued.state
    return Tpu(
        project=project,
        zone=zone,
        name=name,
        kind="queued_resource",
        id=_birth(queued),
        state=_word(state.state, QUEUE_STATES, "STATE") or "UNKNOWN",
        detail=printable(state.failed_data.error.message),
        accelerator_type=printable(node.accelerator_type),
        runtime_version=printable(node.runtime_version),
        scheduling=_scheduling(queued.HasField("spot"), False, bool(queued.reservation_name)),
        created=queued.create_time.seconds or None,
        labels=_labels(node),
        node_names=tuple(map(printable, node_names)),
        reservation=reservation_name(queued.reservation_name),
        ended_by_user=_word(state.state_initiator, INITIATORS, "INITIATOR") == "USER",
    )


def from_json(kind: Kind, raw: Json, project: str) -> Tpu:
    return from_message(kind, parse(raw, RESOURCES[kind], may_be_empty=True), project)


def from_message(kind: Kind, message: Any, project: str) -> Tpu:
    return from_node(message, project) if kind == "node" else from_queued(message, project)


def reservation_name(path: str) -> str:
    """Empty for the path that means any reservation."""
    name = printable(path.rpartition("/")[2])
    return "" if name == "-" else name


def _word(value: int | str, names: Mapping[int, str], prefix: str) -> str:
    """An enum's name, also for a value that is newer than we are. Empty if it is unspecified."""
    if isinstance(value, str):
        return "" if value.endswith("_UNSPECIFIED") else printable(value)
    if not value:
        return ""
    return names.get(value) or f"{prefix}_{value}"


def _zone_and_name(path: str) -> tuple[str, str]:
    """Paths name the project by id or by number, so only these two parts identify a resource."""
    parts = printable(path).split("/")
    return parts[3] if len(parts) > 4 else "", parts[-1]


def _birth(resource: Any) -> str:
    return f"{resource.create_time.seconds}.{resource.create_time.nanos:09}"


def _labels(node: Any) -> dict[str, str]:
    return {printable(key): printable(value) for key, value in sorted(node.labels.items())}


def _scheduling(spot: bool, preemptible: bool, reserved: bool) -> str:
    if spot:
        return "spot"
    if preemptible:
        return "preemptible"
    return "reserved" if reserved else "on-demand"


# A node's or queued resource's JSON in plain words.


def particulars(raw: Json) -> Particulars:
    size = next(iter(nodes_of(raw)), {}).get("bootDiskConfig", {}).get("diskSizeGb")
    seconds = raw.get("runDuration", {}).get("maxRunDuration")
    settings = {
        "Topology": raw.get("acceleratorConfig", {}).get("topology", ""),
        "Boot disk": f"{size} GB" if size else "",
        "Runs for": exact_duration(float(seconds.removesuffix("s"))) if seconds else "",
        "Description": raw.get("description", ""),
        "Network": raw.get("networkConfig", {}).get("network", ""),
        "Service account": raw.get("serviceAccount", {}).get("email", ""),
        "Tags": ", ".join(raw.get("tags", ())),
        "Metadata keys": ", ".join(raw.get("metadata", ())),
    }
    symptoms = [
        (f"Worker {each.get('workerId', '?')}", f"{each.get('symptomType', '')}  {each.get('details', '')}")
        for each in raw.get("symptoms", ())
    ]
    disks = [(disk.get("mode", "READ_WRITE"), disk.get("sourceDisk")) for disk in raw.get("dataDisks", ())]
    maintenance = _maintenance(raw.get("upcomingMaintenance", {}))
    return Particulars(
        settings, {"Symptoms": symptoms, "Upcoming maintenance": maintenance, "Data disks": disks}
    )


def _maintenance(upcoming: Json) -> list[tuple[str, str]]:
    """The API's fields in plain words, with times to the second."""
    lines = []
    for key, value in upcoming.items():
        label = re.sub("[A-Z]", r" \g<0>", key.removeprefix("maintenance").removesuffix("Time")).strip()
        text = ("yes" if value else "no") if isinstance(value, bool) else str(value)
        lines.append((label.capitalize(), re.sub(r"\.[0-9]+Z$", "Z", text)))
    return lines
