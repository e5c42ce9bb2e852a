"""The library's messages as our values. Reads the bare protobufs: their wrappers are 20 times slower."""

from dataclasses import replace
from typing import Any

from google.cloud import tpu_v2
from google.protobuf import json_format

from tpu_tui.model import Json, Kind, Tpu, Worker, slice_names
from tpu_tui.text import printable


def _names(enum: Any) -> dict[int, str]:
    return {member.value: member.name for member in enum} | {0: "UNKNOWN"}


_NODE_STATES = _names(tpu_v2.Node.State)
_QUEUE_STATES = _names(tpu_v2.QueuedResourceState.State)
_HEALTHS = _names(tpu_v2.Node.Health)
_LEGACY_VERSIONS = (tpu_v2.Node.ApiVersion.V1_ALPHA1, tpu_v2.Node.ApiVersion.V1)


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
        state=_NODE_STATES.get(node.state) or f"STATE_{node.state}",
        health=_HEALTHS.get(node.health, f"HEALTH_{node.health}") if node.health else None,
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
        legacy=node.api_version in _LEGACY_VERSIONS,
    )


def from_queued(queued: Any, project: str) -> Tpu:
    zone, name = _zone_and_name(queued.name)
    node_names: list[str] = []
    for wanted in queued.tpu.node_spec:
        slices = wanted.multislice_params
        node_names += slice_names(slices.node_id_prefix or name, slices.node_count) or [
            wanted.node_id or name
        ]
    node = queued.tpu.node_spec[0].node if node_names else tpu_v2.Node.pb()()
    state = queued.state
    return Tpu(
        project=project,
        zone=zone,
        name=name,
        kind="queued_resource",
        id=_birth(queued),
        state=_QUEUE_STATES.get(state.state) or f"STATE_{state.state}",
        detail=printable(state.failed_data.error.message),
        accelerator_type=printable(node.accelerator_type),
        runtime_version=printable(node.runtime_version),
        scheduling=_scheduling(queued.HasField("spot"), False, bool(queued.reservation_name)),
        created=queued.create_time.seconds or None,
        labels=_labels(node),
        node_names=tuple(map(printable, node_names)),
        ended_by_user=state.state_initiator == tpu_v2.QueuedResourceState.StateInitiator.USER,
    )


def from_json(kind: Kind, raw: Json, project: str) -> Tpu:
    """The same values from a plain JSON read, which spells out states that the library does not know."""
    if kind == "node":
        tpu = from_node(json_format.ParseDict(raw, tpu_v2.Node.pb()(), True), project)
        state, health = raw.get("state"), raw.get("health")
        if tpu.health is None and health and health != "HEALTH_UNSPECIFIED":
            tpu = replace(tpu, health=printable(health))
    else:
        status = dict(raw.get("state", {}))
        if error := status.get("failedData", {}).get("error"):
            # The error's details are of types that the parser has never heard of.
            status["failedData"] = {"error": {"message": error.get("message", "")}}
        message = json_format.ParseDict(raw | {"state": status}, tpu_v2.QueuedResource.pb()(), True)
        tpu, state = from_queued(message, project), status.get("state")
    unknown = tpu.state == "UNKNOWN" and isinstance(state, str) and state != "STATE_UNSPECIFIED"
    return replace(tpu, state=printable(str(state))) if unknown else tpu


def _zone_and_name(path: str) -> tuple[str, str]:
    """Paths name the project by id or by number, so only these two parts identify a resource."""
    parts = printable(path).split("/")
    return parts[3] if len(parts) > 4 else "", parts[-1]


def _birth(resource: Any) -> str:
    return f"{resource.create_time.seconds}.{resource.create_time.nanos:09}"


def _labels(node: Any) -> dict[str, str]:
    return {printable(key): printable(value) for key, value in sorted(node.labels.items())}


def _scheduling(spot: bool, preemptible: bool, reserved: bool) -> str:
    return "spot" if spot else "preemptible" if preemptible else "reserved" if reserved else "on-demand"
