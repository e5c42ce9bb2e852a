"""The calls that make and remove a slice's three parts: template, workload policy and group."""

import re

from tpu_tui.sim.cloud import Transition
from tpu_tui.sim.compute import bodies, errors, groups, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.instance_calls import change, insert, later, require_offered
from tpu_tui.sim.compute.resources import (
    LINKS,
    Group,
    Operation,
    Resource,
    fingerprint,
    last_part,
    metadata_block,
    metadata_values,
    region_of,
)
from tpu_tui.sim.faults import CAPACITY
from tpu_tui.sim.records import Json, Request

_GROUP_FIELDS = (
    *("name", "description", "zone", "region", "baseInstanceName", "instanceTemplate", "targetSize"),
    *(
        "targetSizePolicy",
        "resourcePolicies",
        "instanceLifecyclePolicy",
        "distributionPolicy",
        "updatePolicy",
    ),
)
# With these the call succeeds and the group waits. Any other fault fails its operation.
_OBSTACLES = (*CAPACITY, "quota", "quota_zero", "quota_region", "quota_region_zero")


def new_template(path: str, body: Json) -> Resource:
    properties = body["properties"]
    properties = properties | {"metadata": metadata_block(metadata_values(properties.get("metadata", {})))}
    if duration := bodies.seconds(properties.get("scheduling", {}).get("maxRunDuration")):
        properties["scheduling"] = properties["scheduling"] | {"maxRunDuration": {"seconds": str(duration)}}
    return Resource(path, {"description": ""} | body | {"properties": properties})


def new_group(engine: Engine, path: str, body: Json, zone: str) -> Group:
    template, policy = _template_and_policy(engine, body)
    fields = {"baseInstanceName": body["name"][:58], "fingerprint": fingerprint()} | body
    fields["instanceTemplate"] = template.link
    fields["versions"] = [{"instanceTemplate": template.link}]
    fields["instanceGroup"] = LINKS + path.replace("/instanceGroupManagers/", "/instanceGroups/")
    if policy:
        fields["resourcePolicies"] = {"workloadPolicy": policy.link}
    if "/regions/" in path:
        links = [{"zone": f"{LINKS}{engine.root}/zones/{each}"} for each in _zones_for(engine, path, body)]
        fields["distributionPolicy"] = body.get("distributionPolicy", {}) | {"zones": links}
    return Group(path, fields, zone, template, policy)


def create_template(engine: Engine, request: Request, path: str) -> Operation:
    body = request.body or {}
    bodies.only(body, ("name", "description", "properties", "region"))
    bodies.check_name(body.get("name"))
    bodies.check_template(body.get("properties", {}))
    for disk in body["properties"]["disks"]:
        if image := disk.get("initializeParams", {}).get("sourceImage"):
            engine.image(image)
    return insert(engine, request, new_template(path, body))


def create_policy(engine: Engine, request: Request, path: str) -> Operation:
    body = request.body or {}
    bodies.only(body, ("name", "description", "workloadPolicy", "region"))
    bodies.check_name(body.get("name"))
    policy = body.get("workloadPolicy", {})
    if policy.get("type") not in ("HIGH_THROUGHPUT", "HIGH_AVAILABILITY"):
        raise errors.invalid("resource.workloadPolicy.type", policy.get("type"), "Unknown type.")
    topology = policy.get("acceleratorTopology", "1x1")
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", topology):
        raise errors.invalid("resource.workloadPolicy.acceleratorTopology", topology, "Malformed topology.")
    return insert(engine, request, Resource(path, body | {"status": "READY"}))


def delete_part(engine: Engine, request: Request, path: str) -> Operation:
    part = engine.get(path, Resource)
    for group in engine.every(Group):
        if part in (group.template, group.policy):
            raise errors.in_use(path, group.path)
    if part.deleting:
        raise errors.not_ready(path)
    operation, error = engine.begin(part, "delete"), engine.ordered_failure(request)[1]
    part.deleting = not error
    return later(engine, operation, lambda: engine.remove(part), error, 1, request.verb)


def create(engine: Engine, request: Request, path: str) -> Operation:
    body = request.body or {}
    bodies.only(body, _GROUP_FIELDS)
    bodies.check_name(body.get("name"))
    bodies.check_name(body.get("baseInstanceName", "base"), "resource.baseInstanceName", 58)
    if type(body.get("targetSize")) is not int or body["targetSize"] < 0:
        raise errors.invalid("resource.targetSize", body.get("targetSize"), "Must be a number of instances.")
    engine.require_free(path)
    machine = _template_and_policy(engine, body)[0].data["properties"]["machineType"]
    zones = [request.zone] if request.zone else _zones_for(engine, path, body)
    able = [zone for zone in zones if machine in machines.offered(engine.zones.get(zone, ()))]
    zone = (able or zones)[-1]
    require_offered(engine, machine, zone)
    group = new_group(engine, path, body, zone)
    for part in filter(None, (group.template, group.policy)):
        if part.scope not in ("global", f"regions/{region_of(zone)}"):
            raise errors.invalid("resource", part.path, "Must be in the same region as the group.")
    if group.topology:
        _check_slice(group)
    engine.add(group).creator = request.account
    operation = _grow(engine, request, group, "compute.instanceGroupManagers.insert", undo=True)
    engine.record("created", group)
    return operation


def resize(engine: Engine, request: Request, path: str) -> Operation:
    group, size = engine.get(path, Group), int(request.query["size"])
    kind = "compute.instanceGroupManagers.resize"
    if group.topology:
        _check_size(group, size)
    if group.deleting or (size and group.member_names and not group.data["targetSize"]):
        raise errors.not_ready(path)
    if size == group.data["targetSize"]:
        return change(engine, request, group, kind, lambda: None)
    if size and group.data["targetSize"]:
        raise errors.unsupported("The simulator resizes a group only from or to zero.")
    if size:
        group.update({"targetSize": size})
        return _grow(engine, request, group, kind, undo=False)
    error = engine.ordered_failure(request, group.zone)[1]
    if not error:
        engine.record_removal("stop", request, group)
        group.update({"targetSize": 0})
        engine.clock.advance(groups.empty(engine, group, request.verb))
    return later(engine, engine.begin(group, kind), lambda: None, error, 0)


def delete(engine: Engine, request: Request, path: str) -> Operation:
    group = engine.get(path, Group)
    if group.deleting:
        raise errors.not_ready(path)
    operation = engine.begin(group, "compute.instanceGroupManagers.delete")
    if error := engine.ordered_failure(request, group.zone)[1]:
        return later(engine, operation, lambda: None, error, 1, request.verb)
    engine.record("deleted", group)
    engine.record_removal("delete", request, group)
    group.deleting = True

    def transition() -> Transition:
        yield from groups.empty(engine, group, request.verb)
        earlier = group.earlier
        engine.remove(group)
        group.earlier = earlier or group.earlier
        operation.end()

    engine.clock.advance(transition())
    return operation


def update(engine: Engine, request: Request, path: str) -> Operation:
    engine.get(path, Group)
    raise errors.unsupported("This operation is not supported for a group with an accelerator topology.")


def _grow(engine: Engine, request: Request, group: Group, kind: str, undo: bool) -> Operation:
    """The operation's DONE means only that the work was scheduled."""
    fault, error = engine.ordered_failure(request, group.zone)
    failure = None if fault in _OBSTACLES else error
    if failure and undo:
        engine.remove(group)
    if failure or not group.data["targetSize"]:
        group.update({"targetSize": 0})
        groups.show(group, "INCOMPLETE")
    else:
        engine.clock.advance(groups.fill(engine, group, error))
    return later(engine, engine.begin(group, kind), lambda: None, failure, 0)


def _template_and_policy(engine: Engine, body: Json) -> tuple[Resource, Resource | None]:
    def part(link: str, collection: str, field: str) -> Resource:
        if f"/{collection}/" not in link:
            raise errors.invalid(f"resource.{field}", link, "The URL is malformed.")
        found = engine.get(link, Resource)
        if found.deleting:
            raise errors.not_ready(found.path)
        return found

    template = part(body.get("instanceTemplate", ""), "instanceTemplates", "instanceTemplate")
    policy = body.get("resourcePolicies", {}).get("workloadPolicy")
    return template, part(policy, "resourcePolicies", "resourcePolicies.workloadPolicy") if policy else None


def _zones_for(engine: Engine, path: str, body: Json) -> list[str]:
    """Where a regional group may go."""
    region = path.split("/")[3]
    in_region = sorted(zone for zone in engine.zones if region_of(zone) == region)
    named = [last_part(each["zone"]) for each in body.get("distributionPolicy", {}).get("zones", ())]
    if not set(named) <= set(in_region):
        raise errors.invalid("resource.distributionPolicy.zones", named, f"Must be zones of {region}.")
    return named or in_region


def _check_size(group: Group, size: int) -> None:
    machine = group.template.data["properties"]["machineType"]
    needed = machines.members_needed(machine, group.topology or "")
    if needed is None:
        raise errors.invalid(
            "resource.resourcePolicies", group.topology, f"{machine} cannot form this topology."
        )
    if size not in (0, needed):
        raise errors.invalid("resource.targetSize", size, f"Must be 0 or {needed} for {group.topology}.")


def _check_slice(group: Group) -> None:
    _check_size(group, group.data["targetSize"])
    required = [
        ("targetSizePolicy", "mode", "BULK"),
        ("instanceLifecyclePolicy", "defaultActionOnFailure", "DO_NOTHING"),
    ]
    if group.scope.startswith("regions/"):
        required.append(("distributionPolicy", "targetShape", "ANY_SINGLE_ZONE"))
        required.append(("updatePolicy", "instanceRedistributionType", "NONE"))
    for block, field, value in required:
        if (given := group.data.get(block, {}).get(field, "")) != value:
            raise errors.invalid(f"resource.{block}.{field}", given, f"Must be {value} for a TPU slice.")
    properties = group.template.data["properties"]
    action = properties["scheduling"].get("instanceTerminationAction")
    if bodies.model_of(properties) == "SPOT" and action != "STOP":
        why = "Spot VMs in a managed instance group need the termination action STOP."
        raise errors.invalid("resource.instanceTemplate", group.template.name, why)
    if any("source" in disk and disk.get("mode") != "READ_ONLY" for disk in properties["disks"]):
        why = "A disk that several instances share must be read-only."
        raise errors.invalid("resource.instanceTemplate", group.template.name, why)
