"""Nodes and queued resources as our values, from the library's protobufs or from JSON read in their image."""

from collections.abc import Mapping
from typing import Any

from tpu_tui.cloud.shapes import WrongShape, parse
from tpu_tui.cloud.tpu_api import replies
from tpu_tui.model import Json, Kind, Tpu, Worker, slice_names
from tpu_tui.text import printable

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
    node = queued.tpu.node_spec[0].node if node_names else parse({}, replies.NODE, may_be_empty=True)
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
    return from_message(kind, parse(raw, replies.RESOURCES[kind], may_be_empty=True), project)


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
