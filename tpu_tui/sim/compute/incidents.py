"""What happens in Compute Engine without a call."""

import copy

from tpu_tui.sim.catalog import Shape
from tpu_tui.sim.cloud import Transition
from tpu_tui.sim.compute import errors, groups, instances, machines
from tpu_tui.sim.compute.bodies import seconds
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.group_calls import new_group, new_template
from tpu_tui.sim.compute.instance_calls import interrupt
from tpu_tui.sim.compute.resources import Group, Instance, Resource, local_time, metadata_block, region_of
from tpu_tui.sim.records import Json, merged

# What happens to a TPU in Compute Engine without its owner asking.


_NOTICE_SECONDS = 10
_REBOOT_SECONDS = 6


def find(engine: Engine, name: str, zone: str | None) -> Instance | Group | None:
    every: list[Instance | Group] = [*engine.every(Group), *engine.every(Instance)]
    found = [each for each in every if each.name == name and zone in (None, each.zone)]
    if len({each.zone for each in found}) > 1:
        raise ValueError(f"{name} exists in several zones; say which")
    return found[0] if found else None


def hosts_of(tpu: Instance | Group) -> list[Instance]:
    return [tpu] if isinstance(tpu, Instance) else list(tpu.members)


def preempt(engine: Engine, tpu: Instance | Group, outcome: str, graceful: bool) -> None:
    """Unless `outcome` is TERMINATED or "gone", each VM's termination action decides between them."""
    if isinstance(tpu, Instance) and tpu.group and tpu.group.topology:
        tpu = tpu.group  # the whole slice goes

    def transition(hosts: list[Instance]) -> Transition:
        if graceful:
            if workers := engine.cloud.workers:
                for host in hosts:
                    workers.terminate(host)
            yield from engine.clock.wait(_NOTICE_SECONDS, "preempt")
        for host in hosts:
            if engine.exists(host) and not host.deleting:
                deletes = host.data["scheduling"].get("instanceTerminationAction") == "DELETE"
                vanishes = outcome == "gone" or (deletes and outcome != "TERMINATED")
                _end(engine, host, "preempted", vanishes)

    engine.clock.advance(transition(hosts_of(tpu)))


def halt(engine: Engine, tpu: Instance | Group) -> None:
    """As after `sudo poweroff`: it reads like a preemption, but for the operation."""
    for host in hosts_of(tpu):
        _end(engine, host, "guestTerminate", vanishes=False)


def end_flex_start(engine: Engine, tpu: Instance | Group) -> None:
    """Its time limit is reached, as if it had started that long ago. Any VM can have one."""
    for host in hosts_of(tpu):
        scheduling = host.data["scheduling"]
        host.update({"lastStartTimestamp": local_time(seconds=-seconds(scheduling.get("maxRunDuration")))})
        deletes = scheduling.get("instanceTerminationAction") == "DELETE"
        _end(engine, host, f"deferred{'Delete' if deletes else 'Stop'}", deletes)


def reboot(engine: Engine, tpu: Instance | Group) -> None:
    running = [host for host in hosts_of(tpu) if host.state == "RUNNING"]
    if not running:
        raise ValueError(f"{tpu.name} is {tpu.state}, and only a running TPU can reboot")

    def transition() -> Transition:
        for host in running:
            engine.cloud.audit.compute_event("hostError", host.path, host.id)
            engine.set_status(host, "REPAIRING")
        if isinstance(tpu, Group):
            groups.show(tpu, "REACTIVATING")
        yield from engine.clock.wait(_REBOOT_SECONDS, "reboot")
        for host in running:
            if engine.exists(host) and host.state == "REPAIRING":
                engine.cloud.audit.compute_event("automaticRestart", host.path, host.id)
                engine.set_status(host, "RUNNING")
        if isinstance(tpu, Group) and tpu.state == "REACTIVATING":
            groups.show(tpu, "ACTIVE")

    engine.clock.advance(transition())


def _end(engine: Engine, host: Instance, cause: str, vanishes: bool) -> None:
    interrupt(host)
    engine.begin(host, f"compute.instances.{cause}").end()
    engine.cloud.audit.compute_event(cause, host.path, host.id)
    if vanishes:
        instances.remove(engine, host)
    else:
        engine.set_status(host, "TERMINATED")
    groups.lose_member(engine, host)


# Putting resources in place at once, in any state, with no call to the API.


_DELETES = {"instanceTerminationAction": "DELETE"}
_SCHEDULING: dict[str, Json] = {
    "STANDARD": {},
    "SPOT": {"preemptible": True, "automaticRestart": False, "instanceTerminationAction": "STOP"},
    "FLEX_START": _DELETES | {"maxRunDuration": {"seconds": "14400"}},
    "RESERVATION_BOUND": _DELETES,
}
_MEMBER_STATUS = {"FAILED": "TERMINATED", "REACTIVATING": "REPAIRING", "DEACTIVATING": "STOPPING"}


def properties(machine: str, model: str, fields: Json) -> Json:
    """What gcloud would have sent. Metadata is a plain mapping; scheduling and data disks are added."""
    fields, shape = copy.deepcopy(fields), machines.shape_of_machine(machine)
    image = "projects/debian-cloud/global/images/family/debian-12"
    if shape:
        family = machines.image_family(shape.family.name)
        image = f"projects/{machines.IMAGE_PROJECT}/global/images/family/{family}"
    disks = fields.pop("disks", [])
    if not any(disk.get("boot") for disk in disks):
        disks.insert(0, {"boot": True, "autoDelete": True, "initializeParams": {"sourceImage": image}})
    scheduling = {"onHostMaintenance": "TERMINATE", "provisioningModel": model} | _SCHEDULING[model]
    body: Json = {
        "machineType": machine,
        "disks": disks,
        "scheduling": scheduling | fields.pop("scheduling", {}),
        "metadata": metadata_block(fields.pop("metadata", {})),
        "networkInterfaces": [{"accessConfigs": [{"name": "external-nat"}]}],
        "serviceAccounts": [
            {"email": "default", "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}
        ],
    }
    if shape and shape.chips == 8:
        body["advancedMachineFeatures"] = {"threadsPerCore": 1}
    if model == "RESERVATION_BOUND":
        named = {"key": "compute.googleapis.com/reservation-name", "values": ["reservation-1"]}
        body["reservationAffinity"] = {"consumeReservationType": "SPECIFIC_RESERVATION"} | named
    return merged(body, fields)


def open_zone(engine: Engine, zone: str, machine: str = machines.ORDINARY) -> None:
    """So that what is put there can also be made again."""
    families, shape = engine.zones.get(zone, ()), machines.shape_of_machine(machine)
    if shape and shape.family.name in machines.SOLD and shape.family.name not in families:
        engine.offers[zone] = (*families, shape.family.name)
    elif zone not in engine.zones:
        engine.offers[zone] = ()


def add_instance(engine: Engine, name: str, zone: str, body: Json, status: str) -> Instance:
    open_zone(engine, zone, body["machineType"])
    instance = instances.add(engine, zone, body | {"name": name}, "STAGING")
    _settle(engine, instance, status)
    return instance


def add_group(
    engine: Engine, name: str, zone: str, template: Json, size: int, shape: Shape | None, regional: bool
) -> Group:
    """A slice if it is given a shape. It has no members yet."""
    open_zone(engine, zone, template["machineType"])
    region = f"{engine.root}/regions/{region_of(zone)}"
    template_path = f"{engine.root}/global/instanceTemplates/{name}-template"
    engine.add(new_template(template_path, {"properties": template}))
    body: Json = {"name": name, "instanceTemplate": template_path, "targetSize": size}
    if shape:
        workload = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": shape.config["topology"]}
        policy = Resource(
            f"{region}/resourcePolicies/{name}-policy", {"workloadPolicy": workload, "status": "READY"}
        )
        body["resourcePolicies"] = {"workloadPolicy": engine.add(policy).path}
        body["targetSizePolicy"] = {"mode": "BULK"}
        body["instanceLifecyclePolicy"] = {"defaultActionOnFailure": "DO_NOTHING"}
    if regional:
        body["distributionPolicy"] = {"targetShape": "ANY_SINGLE_ZONE"}
        body["updatePolicy"] = {"instanceRedistributionType": "NONE"}
    parent = region if regional else f"{engine.root}/zones/{zone}"
    return engine.add(new_group(engine, f"{parent}/instanceGroupManagers/{name}", body, zone))


def populate(engine: Engine, group: Group, state: str) -> None:
    if state == "ACTIVATING":
        stockout = errors.ordered("stockout", engine.cloud.project, group.zone)
        engine.clock.advance(groups.fill(engine, group, stockout))
        return
    if state == "INCOMPLETE":
        group.update({"targetSize": 0})
    groups.name_members(engine, group)
    groups.add_missing_members(engine, group, "STAGING")
    for member in group.members:
        _settle(engine, member, _MEMBER_STATUS.get(state, "RUNNING"))
    groups.show(group, state)


def _settle(engine: Engine, instance: Instance, status: str) -> None:
    if status == "RUNNING":
        instances.run(engine, instance)
    else:
        engine.set_status(instance, status)
