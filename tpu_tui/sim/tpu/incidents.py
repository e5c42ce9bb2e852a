"""What happens to a TPU without a call."""

import copy
from collections.abc import Mapping

from tpu_tui.sim.catalog import shape_of
from tpu_tui.sim.cloud import EVERY_FAMILY, Cloud, Transition
from tpu_tui.sim.faults import error_for
from tpu_tui.sim.records import Json, merged, timestamp
from tpu_tui.sim.tpu import schema
from tpu_tui.sim.tpu.queued_calls import suspend
from tpu_tui.sim.tpu.resources import Node, Queued, Resource

# What happens to a TPU without its owner asking. Callers hold the cloud's lock.


_NOTICE_SECONDS = 10
_REBOOT_SECONDS = 6


def nodes_in(cloud: Cloud, tpu: Node | Queued) -> list[Node]:
    return [tpu] if isinstance(tpu, Node) else cloud.nodes_of(tpu)


def preempt(cloud: Cloud, tpu: Node | Queued, outcome: str, graceful: bool) -> None:
    if isinstance(tpu, Node) and tpu.owner:
        tpu = tpu.owner  # every slice goes
    if graceful:
        cloud.clock.advance(_preempt_after_notice(cloud, tpu, outcome))
    else:
        _take_away(cloud, tpu, outcome)


def reboot(cloud: Cloud, tpu: Node | Queued) -> None:
    """As after maintenance: the same nodes with the same disks, and nothing running on them."""
    ready = [node for node in nodes_in(cloud, tpu) if node.state == "READY"]
    if not ready:
        raise ValueError(f"{tpu.name} is {tpu.state}, and only a running TPU can reboot")
    for node in ready:
        cloud.clock.advance(_restart(cloud, node))


def end_flex_start(cloud: Cloud, tpu: Node | Queued) -> None:
    """It looks just like a preemption, but that the nodes' time is up."""
    queued = tpu.owner if isinstance(tpu, Node) else tpu
    if queued is None or queued.data.get("provisioningModel") != "FLEX_START":
        raise ValueError(f"{tpu.name} is no flex-start")
    for node in cloud.nodes_of(queued):
        cloud.audit.tpu_event("terminate", node.path)
        node.update(
            {"schedulingConfig": node.data["schedulingConfig"] | {"terminationTimestamp": timestamp()}}
        )
    cloud.clock.advance(suspend(cloud, queued, "SERVICE"))


def stockout(cloud: Cloud, zone: str, what: str, over: bool) -> None:
    """`what` is a type, a family or "" for all. An end also ends the narrower stockouts that it covers."""
    if not over:
        cloud.stockouts.add((zone, what))
        return
    for place, each in list(cloud.stockouts):
        if place == zone and what in ("", each, each.rpartition("-")[0]):
            cloud.stockouts.remove((place, each))


def vanish(cloud: Cloud, node: Node) -> None:
    cloud.interrupt(node)
    cloud.remove_node(node)
    if node.owner:
        for _ in suspend(cloud, node.owner, "USER", holds=()):
            pass  # skips each wait


def _preempt_after_notice(cloud: Cloud, tpu: Node | Queued, outcome: str) -> Transition:
    if cloud.workers:
        for node in nodes_in(cloud, tpu):
            cloud.workers.terminate(node)
    yield from cloud.clock.wait(_NOTICE_SECONDS, "preempt")
    if any(_exists(cloud, node) and node.state != "DELETING" for node in nodes_in(cloud, tpu)):
        _take_away(cloud, tpu, outcome)


def _take_away(cloud: Cloud, tpu: Node | Queued, outcome: str) -> None:
    for node in nodes_in(cloud, tpu):
        if node.state != "DELETING":
            cloud.audit.tpu_event("terminate", node.path)
    if isinstance(tpu, Queued):
        cloud.clock.advance(suspend(cloud, tpu, "SERVICE"))
    elif tpu.state != "DELETING":
        cloud.interrupt(tpu, error_for("preempted_during_create", cloud.project, tpu.zone))
        if outcome == "gone":
            cloud.remove_node(tpu)
        else:
            cloud.set_state(tpu, outcome)


def _restart(cloud: Cloud, node: Node) -> Transition:
    cloud.audit.tpu_event("terminate", node.path)
    cloud.set_state(node, "RESTARTING")
    yield from cloud.clock.wait(_REBOOT_SECONDS, "reboot")
    if _exists(cloud, node) and node.state == "RESTARTING":
        cloud.audit.tpu_event("restart", node.path)
        cloud.set_state(node, "READY")


def _exists(cloud: Cloud, node: Node) -> bool:
    return cloud.nodes.get((node.zone, node.name)) is node


# Putting resources in place at once, in any state, with no call to the API. Callers hold the lock.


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
