"""The calls that change a node, and the states that it then passes through."""

import re
from collections.abc import Callable

from tpu_tui.sim.cloud import Cloud, Transition
from tpu_tui.sim.compute.machines import disk_objection
from tpu_tui.sim.faults import error_for
from tpu_tui.sim.records import ApiError, Json, Request, already_exists, invalid
from tpu_tui.sim.tpu import schema, specs
from tpu_tui.sim.tpu.queued_calls import suspend
from tpu_tui.sim.tpu.quotas import use_of_node
from tpu_tui.sim.tpu.resources import Node, Operation

_SECONDS = {"create": 6.0, "delete": 3.0, "start": 4.0, "stop": 3.0, "patch": 1.0}
_MUTABLE = ("description", "tags", "labels", "metadata", "dataDisks", "networkConfig.enableExternalIps")


def create(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    schema.check(request.body, schema.NODE, "node", request.alpha)
    spec = schema.stored(request.body, schema.NODE)
    specs.check_name(name)
    specs.check_node(spec, zone, cloud.zones[zone])
    if spec.get("schedulingConfig", {}).get("provisioningModel") == "FLEX_START":
        raise invalid("Flex-start is available only through a queued resource.")
    if (zone, name) in cloud.nodes:
        raise already_exists(cloud.nodes[zone, name].path)
    cloud.require_quota(zone, use_of_node(spec))
    no_addresses = cloud.address_shortage(zone, [spec])
    node = cloud.add_node(zone, name, spec)
    node.creator = request.account
    cloud.record("created", node)
    fault, error = cloud.ordered_failure(request, node.shape.type)
    if no_addresses and not fault:
        fault, error = "addresses", no_addresses

    def finish() -> None:
        if fault == "preempted_during_create":
            cloud.set_state(node, "PREEMPTED")
        elif fault:
            cloud.remove_node(node)
        else:
            cloud.set_state(node, "READY")

    return _change(cloud, node, "create", finish, error)


def delete(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    node = cloud.node(zone, name)
    if node.state == "DELETING":
        raise error_for("busy", cloud.project, zone)
    cloud.interrupt(node)
    if error := cloud.ordered_failure(request)[1]:
        return _change(cloud, node, "delete", None, error)
    cloud.record("deleted", node)
    cloud.record_removal("delete", request, node)
    cloud.set_state(node, "DELETING")
    if node.owner:
        cloud.clock.advance(suspend(cloud, node.owner, "USER"))
    return _change(cloud, node, "delete", lambda: cloud.remove_node(node), None)


def stop(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    node = cloud.node(zone, name)
    if node.shape.workers > 1:
        raise invalid("Stopping is not supported on pod nodes.")
    if node.interruptible or node.owner:
        raise invalid("Stopping is not supported on spot, preemptible or queued resource nodes.")
    return _switch(cloud, request, node, "READY", "STOPPING", "STOPPED")


def start(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    return _switch(cloud, request, cloud.node(zone, name), "STOPPED", "STARTING", "READY")


def patch(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    node = cloud.node(zone, name)
    body = request.body or {}
    mask = re.sub(r"_(.)", lambda letter: letter[1].upper(), request.query.get("updateMask", ""))
    changes: Json = {}
    for path in mask.split(","):
        if path not in _MUTABLE:
            raise invalid(f"The field {path!r} in update_mask cannot be updated.")
        field, _, inner = path.partition(".")
        value = {inner: body.get(field, {}).get(inner)} if inner else body.get(field)
        schema.check({field: value}, schema.NODE, "node", request.alpha)
        value = node.data.get(field, {}) | value if inner else value
        changes[field] = schema.stored({field: value}, schema.NODE).get(field)
    if objection := specs.label_objection(changes.get("labels") or {}):
        raise invalid(objection)
    _check_disks(cloud, node, changes.get("dataDisks") or [])
    _require_idle(cloud, node)
    if node.state in ("CREATING", "DELETING"):  # a request's nodes have no operation of their own
        raise error_for("busy", cloud.project, zone)

    def finish() -> None:
        node.update(changes)
        cloud.refresh_endpoints(node)

    error = cloud.ordered_failure(request)[1]
    return _change(cloud, node, "patch", None if error else finish, error)


def _check_disks(cloud: Cloud, node: Node, disks: list[Json]) -> None:
    """A disk that the simulator has not been told of is taken to exist, and to be of a fitting type."""
    seen = set()
    for disk in disks:
        source, mode = disk.get("sourceDisk", ""), disk.get("mode", "READ_WRITE")
        path = re.fullmatch(r"projects/[^/]+/zones/([^/]+)/disks/([^/]+)", source)
        if path is None:
            raise invalid(f"The source disk {source!r} must be projects/PROJECT/zones/ZONE/disks/NAME.")
        if path[1] != node.zone:
            raise invalid(f"The disk {source} is not in the node's zone, {node.zone}.")
        if source in seen:
            raise invalid(f"The disk {source} is attached twice.")
        seen.add(source)
        if mode == "READ_WRITE" and node.shape.workers > 1:
            raise invalid("A disk can be attached to a multi-host node only in READ_ONLY mode.")
        disk_type = cloud.disk_type(source)
        if disk_type and (objection := disk_objection(node.shape.family.name, disk_type, mode)):
            raise invalid(objection)


def _require_idle(cloud: Cloud, node: Node) -> None:
    if node.operation:
        raise error_for("busy", cloud.project, node.zone)


def _switch(cloud: Cloud, request: Request, node: Node, before: str, during: str, after: str) -> Operation:
    _require_idle(cloud, node)
    if node.state != before:
        raise ApiError("FAILED_PRECONDITION", f"Cannot {request.verb} a node in state {node.state}.")
    starts = request.verb == "start"
    if starts:
        cloud.require_quota(node.zone, use_of_node(node.data))
    error = cloud.ordered_failure(request, node.shape.type if starts else "")[1]
    if not starts:
        cloud.record_removal("stop", request, node)
    cloud.set_state(node, during)
    return _change(
        cloud, node, request.verb, lambda: cloud.set_state(node, before if error else after), error
    )


def _change(
    cloud: Cloud, node: Node, verb: str, finish: Callable[[], None] | None, error: ApiError | None
) -> Operation:
    operation = node.operation = cloud.begin(node, verb)

    def transition() -> Transition:
        yield from cloud.clock.wait(_SECONDS[verb], verb, zone=node.zone)
        if node.operation is not operation:
            return
        node.operation = None
        if finish:
            finish()
        if error:
            operation.fail(error)
        else:
            operation.succeed(None if verb == "delete" else node)

    cloud.clock.advance(transition())
    return operation
