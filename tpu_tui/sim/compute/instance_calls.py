"""The calls that change an instance or a disk."""

import time
from collections.abc import Callable

from tpu_tui.sim.cloud import Transition
from tpu_tui.sim.compute import bodies, disks, errors, groups, instances, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import (
    Instance,
    Operation,
    Resource,
    fingerprint,
    last_part,
    metadata_block,
    metadata_values,
)
from tpu_tui.sim.records import ApiError, Json, Request


def create(engine: Engine, request: Request, path: str) -> Operation:
    body, zone = request.body or {}, request.zone or ""
    bodies.check_instance(body)
    machine = body["machineType"]
    if f"zones/{zone}/machineTypes/" not in machine:
        raise errors.invalid("resource.machineType", machine, "Must be a URL in the instance's zone.")
    require_offered(engine, last_part(machine), zone)
    flex = bodies.model_of(body) == "FLEX_START"
    there_before = [each for each in engine.resources.values() if each.collection == "disks"]
    instance = instances.add(engine, zone, body, "PENDING" if flex else "PROVISIONING")
    instance.creator = request.account
    engine.record("created", instance)
    operation = instance.creation = engine.begin(instance, "insert")
    fault, error = engine.ordered_failure(request)
    patience = bodies.seconds(body.get("params", {}).get("requestValidForDuration")) if flex else 0
    if patience and fault in ("stockout", "quota"):
        instance.lacks_capacity, error = True, None
    elif not flex:
        error = error or engine.shortage(instance)

    def must_wait() -> bool:
        return (
            instance.lacks_capacity or engine.clock.is_held("queue", zone) or bool(engine.shortage(instance))
        )

    def arrive(error: ApiError | None) -> Transition:
        give_up = time.monotonic() + patience
        yield from engine.clock.wait(1)
        while flex and instance.creation and must_wait():
            if time.monotonic() > give_up:
                error = errors.ordered("stockout", engine.cloud.project, zone)
                break
            yield from engine.clock.wait(1)
        if instance.creation and not error:
            engine.set_status(instance, "STAGING")
        yield from engine.clock.wait(5, "create", "create_instance", zone=zone)
        if instance.creation is None:
            return
        instance.creation = None
        if error:
            instances.remove(engine, instance, spared=there_before)
        else:
            instances.run(engine, instance)
        operation.end(error)

    engine.clock.advance(arrive(error))
    return operation


def delete(engine: Engine, request: Request, path: str) -> Operation:
    instance = engine.get(path, Instance)
    if instance.data.get("deletionProtection"):
        raise errors.invalid(
            "resource", path, "Resource cannot be deleted if it's protected against deletion."
        )
    if instance.deleting:
        raise errors.not_ready(path)
    operation, error = engine.begin(instance, "delete"), engine.ordered_failure(request)[1]
    if not error:
        engine.record("deleted", instance)
        engine.record_removal("delete", request, instance)
        interrupt(instance)
        instance.deleting = True
        engine.set_status(instance, "STOPPING")

    def finish() -> None:
        instances.remove(engine, instance)
        groups.lose_member(engine, instance)

    return later(engine, operation, finish, error, 3, "delete", request.verb)


def switch(engine: Engine, request: Request, path: str) -> Operation:
    instance = engine.get(path, Instance)
    action = last_part(request.path)
    if instance.is_tpu:
        raise errors.unsupported(f"The {action} operation is not supported for instances with TPUs.")
    status = {"stop": "TERMINATED", "suspend": "SUSPENDED"}.get(action, "RUNNING")
    return change(engine, request, instance, action, lambda: engine.set_status(instance, status))


def reset(engine: Engine, request: Request, path: str) -> Operation:
    instance = engine.get(path, Instance)
    if instance.group and instance.group.topology:
        raise errors.unsupported("Reset is not supported for instances of a multi-host TPU slice.")
    if instance.state != "RUNNING":
        raise errors.not_ready(path)

    def finish() -> None:
        if instance.state == "RUNNING" and engine.exists(instance):
            engine.set_status(instance, "STAGING")
            engine.set_status(instance, "RUNNING")

    return change(engine, request, instance, "reset", finish)


def set_labels(engine: Engine, request: Request, path: str) -> Operation:
    instance, body = engine.get(path, Instance), request.body or {}
    bodies.only(body, ("labels", "labelFingerprint"))
    bodies.check_labels(body.get("labels", {}))
    if body.get("labelFingerprint") != instance.data["labelFingerprint"]:
        raise errors.stale_fingerprint()
    changes = {"labels": body.get("labels") or None, "labelFingerprint": fingerprint()}
    return _edit(engine, request, instance, changes)


def set_metadata(engine: Engine, request: Request, path: str) -> Operation:
    instance, body = engine.get(path, Instance), request.body or {}
    bodies.only(body, ("kind", "items", "fingerprint"))
    bodies.check_metadata(body)
    if body.get("fingerprint") != instance.data["metadata"]["fingerprint"]:
        raise errors.stale_fingerprint()
    return _edit(engine, request, instance, {"metadata": metadata_block(metadata_values(body))})


def set_deletion_protection(engine: Engine, request: Request, path: str) -> Operation:
    protected = request.query.get("deletionProtection", "true").lower() == "true"
    return _edit(engine, request, engine.get(path, Instance), {"deletionProtection": protected})


def set_disk_auto_delete(engine: Engine, request: Request, path: str) -> Operation:
    instance, device = engine.get(path, Instance), request.query.get("deviceName")
    entries = instance.data["disks"]
    if all(entry["deviceName"] != device for entry in entries):
        raise errors.invalid("deviceName", device, "No attached disk has this device name.")
    setting = {"autoDelete": request.query["autoDelete"].lower() == "true"}
    changed = [entry | setting if entry["deviceName"] == device else entry for entry in entries]
    return _edit(engine, request, instance, {"disks": changed})


def create_disk(engine: Engine, request: Request, path: str) -> Operation:
    body = request.body or {}
    name, disk_type = bodies.check_name(body.get("name")), last_part(body.get("type", "pd-standard"))
    disk = disks.new_disk(engine, request.zone or "", name, disk_type, int(body.get("sizeGb", 500)))
    return insert(engine, request, disk)


def delete_disk(engine: Engine, request: Request, path: str) -> Operation:
    disk = engine.get(path, Resource)
    if users := disk.data.get("users"):
        raise errors.in_use(path, engine.path_of(users[0]))
    return change(engine, request, disk, "delete", lambda: engine.remove(disk))


def require_offered(engine: Engine, machine: str, zone: str) -> None:
    if machine not in machines.offered(engine.zones.get(zone, ())):
        why = f"Machine type with name '{machine}' does not exist in zone '{zone}'."
        raise errors.invalid("resource.machineType", machine, why)


def interrupt(instance: Instance) -> None:
    """Fail the create under way, which something else has overtaken."""
    if instance.creation:
        instance.creation.end(errors.ComputeError(400, "operationCanceledByUser", "Operation was canceled."))
        instance.creation = None


def insert(engine: Engine, request: Request, resource: Resource) -> Operation:
    """Its name is taken at once, and freed again if the operation fails."""
    engine.add(resource)
    error = engine.ordered_failure(request)[1]
    if error:
        engine.remove(resource)
    return later(engine, engine.begin(resource, "insert"), lambda: None, error, 1, request.verb)


def change(
    engine: Engine, request: Request, target: Resource, kind: str, finish: Callable[[], None]
) -> Operation:
    error = engine.ordered_failure(request)[1]
    return later(engine, engine.begin(target, kind), finish, error, 1, request.verb)


def later(
    engine: Engine,
    operation: Operation,
    finish: Callable[[], None],
    error: ApiError | None,
    seconds: float,
    *holds: str,
) -> Operation:
    def transition() -> Transition:
        yield from engine.clock.wait(seconds, *holds)
        if not error:
            finish()
        operation.end(error)

    engine.clock.advance(transition())
    return operation


def _edit(engine: Engine, request: Request, instance: Instance, changes: Json) -> Operation:
    """It takes effect at once, so that of two writers with one fingerprint the second is refused."""
    error = engine.ordered_failure(request)[1]
    if not error:
        instance.earlier = instance.data
        instance.update(changes)
    operation = engine.begin(instance, last_part(request.path))
    return later(engine, operation, lambda: None, error, 1, request.verb)
