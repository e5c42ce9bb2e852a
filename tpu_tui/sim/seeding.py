"""Putting resources in place at once, in any state, with no call to the API. Callers hold the lock."""

import copy
from collections.abc import Mapping

from tpu_tui.sim import schema
from tpu_tui.sim.catalog import shape_of
from tpu_tui.sim.cloud import EVERY_FAMILY, Cloud
from tpu_tui.sim.faults import error_for
from tpu_tui.sim.records import Json, merged
from tpu_tui.sim.resources import Node, Queued, Resource


def add_node(cloud: Cloud, name: str, zone: str, accelerator_type: str, fields: Json) -> Node:
    _make_room(cloud, cloud.nodes, name, zone)
    node = cloud.add_node(zone, name, node_spec(accelerator_type, fields))
    edit(cloud, node, _beyond_spec(fields))
    return node


def add_queued(cloud: Cloud, name: str, zone: str, spec: Json, state: str | int) -> Queued:
    _make_room(cloud, cloud.queued, name, zone)
    queued = cloud.add_queued(zone, name, spec)
    queued.set_state(
        state,
        "SERVICE" if state in ("SUSPENDING", "SUSPENDED") else None,
        error_for("stockout", cloud.project, zone) if state == "FAILED" else None,
    )
    return queued


def add_nodes_of(cloud: Cloud, queued: Queued, fields: Json) -> None:
    for node in cloud.add_nodes_of(queued):
        edit(cloud, node, {"state": "READY"} | _beyond_spec(fields))


def edit(cloud: Cloud, node: Node, fields: Json) -> None:
    changes = dict.fromkeys(fields) | schema.stored(copy.deepcopy(fields), schema.NODE)
    node.own_endpoints |= "networkEndpoints" in changes
    if "state" in changes:
        cloud.set_state(node, changes["state"])
    node.update(changes)
    cloud.refresh_endpoints(node)


def node_spec(accelerator_type: str, fields: Json) -> Json:
    """What gcloud would have sent, with `fields` on top."""
    spec: Json = {"acceleratorType": accelerator_type}
    shape = shape_of(spec)
    spec["runtimeVersion"] = shape.family.runtime if shape else "tpu-ubuntu2204-base"
    if "networkConfigs" not in fields:
        spec["networkConfig"] = {"network": "default", "enableExternalIps": True}
    return dict(schema.stored(merged(spec, copy.deepcopy(schema.settable(fields))), schema.NODE))


def _make_room(cloud: Cloud, resources: Mapping[tuple[str, str], Resource], name: str, zone: str) -> None:
    if (zone, name) in resources:
        raise ValueError(f"{zone} already has {name}")
    cloud.zones.setdefault(zone, EVERY_FAMILY)


def _beyond_spec(fields: Json) -> Json:
    """What no create could ask for: output-only fields, and the removal of a field."""
    settable = schema.settable(fields)
    return {key: value for key, value in fields.items() if value is None or key not in settable}
