"""Putting resources in place at once, in any state, with no call to the API."""

import copy

from tpu_tui.sim.catalog import Shape
from tpu_tui.sim.compute import errors, groups, instances, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.group_calls import new_group, new_template
from tpu_tui.sim.compute.resources import Group, Instance, Resource, metadata_block, region_of
from tpu_tui.sim.records import Json, merged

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
