"""The calls that change a queued resource, and the states that it then passes through."""

import time

from tpu_tui.sim.catalog import shape_of
from tpu_tui.sim.cloud import Cloud, Transition
from tpu_tui.sim.faults import CAPACITY
from tpu_tui.sim.records import ApiError, Request, already_exists
from tpu_tui.sim.tpu import schema, specs
from tpu_tui.sim.tpu.quotas import REQUESTS, use_of_request
from tpu_tui.sim.tpu.resources import Operation, Queued

_DELETABLE = ("ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED")
_SUSPENDING_AT_LEAST = 0.3  # seconds at any pace, so that a client that polls does meet that state


def create(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    schema.check(request.body, schema.QUEUED, "queued_resource", request.alpha)
    spec = schema.stored(request.body, schema.QUEUED)
    specs.check_name(name)
    parents = [cloud.location(zone), cloud.location(zone, by_number=True)]
    specs.check_queued(spec, name, zone, cloud.zones[zone], parents)
    valid_after, valid_until = specs.validity(spec)
    if (zone, name) in cloud.queued:
        raise already_exists(cloud.queued[zone, name].path)
    if taken := _name_clash(cloud, zone, list(specs.node_specs_by_name(spec, name))):
        raise taken
    if not cloud.quotas.allows(REQUESTS, zone, 1 + sum(each.zone == zone for each in cloud.queued.values())):
        limit = f"Limit: {cloud.quotas.most(REQUESTS, zone)} in zone {zone}."
        raise ApiError(
            "RESOURCE_EXHAUSTED", f"Quota limit 'QueuedResourcePerProjectPerZone' has been exceeded. {limit}"
        )
    cloud.require_quota(zone, use_of_request(spec, name))
    queued = cloud.add_queued(zone, name, spec)
    queued.creator = request.account
    queued.set_state("ACCEPTED")
    cloud.record("created", queued)
    operation = cloud.begin(queued, "create")
    fault, error = cloud.ordered_failure(request)
    refusal = None if fault in CAPACITY else error  # a lack of capacity shows only later, as FAILED

    def accept() -> Transition:
        yield from cloud.clock.wait(1, "create_queued")
        if refusal:
            cloud.remove_queued(queued)
            operation.fail(refusal)
        else:
            operation.succeed(queued)

    cloud.clock.advance(accept())
    if not refusal:
        provision = _provision(cloud, queued, error, suspends=fault == "stockout_suspending")
        cloud.clock.advance(_grant(cloud, queued, valid_after, valid_until, provision))
    return operation


def delete(cloud: Cloud, request: Request, zone: str, name: str) -> Operation:
    queued = cloud.queued_resource(zone, name)
    forced = request.query.get("force") in ("true", "True")
    if queued.state in _DELETABLE or (forced and queued.state == "ACTIVE"):
        error = cloud.ordered_failure(request)[1]
    else:
        error = ApiError(
            "FAILED_PRECONDITION",
            f"DeleteQueuedResource is not supported when state is {queued.state} "
            f"(must be one of [{' '.join(_DELETABLE)}]).",
        )
    operation = cloud.begin(queued, "delete")

    def transition() -> Transition:
        if error:
            yield from cloud.clock.wait(1)
            operation.fail(error)
            return
        cloud.record("deleted", queued)
        cloud.record_removal("delete", request, queued)
        queued.set_state("DELETING")
        _begin_deleting_nodes(cloud, queued)
        yield from cloud.clock.wait(3, "delete_queued", zone=zone)
        cloud.remove_queued(queued)
        operation.succeed()

    cloud.clock.advance(transition())
    return operation


def suspend(cloud: Cloud, queued: Queued, initiator: str, holds: tuple[str, ...] = ("delete",)) -> Transition:
    """Losing one node ends the whole request, every slice included."""
    queued.set_state("SUSPENDING", initiator)
    _begin_deleting_nodes(cloud, queued)
    yield from cloud.clock.wait(3, *holds)
    for node in cloud.nodes_of(queued):
        cloud.remove_node(node)
    queued.set_state("SUSPENDED", initiator)


def _grant(cloud: Cloud, queued: Queued, after: float, until: float, provision: Transition) -> Transition:
    """Each wait is followed by a look at the state, which a delete or a preemption may have changed."""
    yield from cloud.clock.wait(1)
    if queued.state != "ACCEPTED":
        return
    queued.set_state("WAITING_FOR_RESOURCES")
    yield from cloud.clock.wait(4)
    while queued.state == "WAITING_FOR_RESOURCES":
        if time.time() > until:
            expired = ApiError("DEADLINE_EXCEEDED", "The request expired before capacity became available.")
            queued.set_state("FAILED", error=expired)
        elif (
            cloud.clock.is_held("queue", queued.zone) or time.time() < after or _lacks_capacity(cloud, queued)
        ):
            yield from cloud.clock.wait(1)
        else:
            yield from provision


def _lacks_capacity(cloud: Cloud, queued: Queued) -> bool:
    shape = shape_of(queued.data["tpu"]["nodeSpec"][0]["node"])
    return shape is not None and cloud.lacks_capacity(queued.zone, shape.type)


def _provision(cloud: Cloud, queued: Queued, error: ApiError | None, suspends: bool) -> Transition:
    wanted = specs.node_specs_by_name(queued.data, queued.name)
    error = error or _name_clash(cloud, queued.zone, list(wanted))
    error = error or cloud.address_shortage(queued.zone, wanted.values())
    queued.set_state("PROVISIONING")
    nodes = [] if error else cloud.add_nodes_of(queued)
    yield from cloud.clock.wait(6, "create", "create_queued", zone=queued.zone)
    if queued.state == "PROVISIONING" and suspends:
        queued.set_state("SUSPENDING", "SERVICE")
        yield _SUSPENDING_AT_LEAST
        yield from cloud.clock.wait(10, "suspending")
        queued.set_state("FAILED", error=error)
    elif queued.state == "PROVISIONING":
        for node in nodes:
            cloud.set_state(node, "READY")
        queued.set_state("FAILED" if error else "ACTIVE", error=error)


def _name_clash(cloud: Cloud, zone: str, names: list[str]) -> ApiError | None:
    taken = [cloud.nodes[zone, name] for name in names if (zone, name) in cloud.nodes]
    return already_exists(taken[0].path) if taken else None


def _begin_deleting_nodes(cloud: Cloud, queued: Queued) -> None:
    for node in cloud.nodes_of(queued):
        cloud.interrupt(node)
        cloud.set_state(node, "DELETING")
