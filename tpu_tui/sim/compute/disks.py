"""Disks: making them, attaching them to a new instance, and what becomes of them when it goes."""

from tpu_tui.sim.compute import errors, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import LINKS, Instance, Resource, last_part
from tpu_tui.sim.records import Json, merged

_SMALLEST_BOOT_GB = 10


def new_disk(
    engine: Engine, zone: str, name: str, disk_type: str, size_gb: int, **fields: object
) -> Resource:
    """Not yet added to the project."""
    parent = f"{engine.root}/zones/{zone}"
    data = {"status": "READY", "sizeGb": str(size_gb), "type": f"{LINKS}{parent}/diskTypes/{disk_type}"}
    return Resource(f"{parent}/disks/{name}", merged(data, fields))


def prepare(engine: Engine, zone: str, name: str, body: Json) -> list[Resource]:
    """The disk behind each entry of a body, checked. Nothing is changed."""
    shape = machines.shape_of_machine(body["machineType"])
    default_type = machines.disk_types(shape.family.name)[0] if shape else "pd-balanced"
    prepared: list[Resource] = []
    for index, entry in enumerate(body["disks"]):
        field, mode = f"resource.disks[{index}]", entry.get("mode", "READ_WRITE")
        if "source" in entry and "initializeParams" in entry:
            raise errors.invalid(
                field, entry["source"], "Cannot specify both 'source' and 'initializeParams'."
            )
        if "source" in entry:
            disk = _existing(engine, zone, entry["source"], mode)
        else:
            disk = _initialized(engine, zone, f"{name}-{index}" if index else name, entry, default_type)
        if any(disk.path == other.path for other in prepared):
            raise errors.invalid(field, disk.name, "The disk is attached twice.")
        objection = shape and machines.disk_objection(shape.family.name, last_part(disk.data["type"]), mode)
        if objection:
            raise errors.invalid(field, disk.name, objection)
        prepared.append(disk)
    return prepared


def attach(engine: Engine, instance: Instance, entries: list[Json], disks: list[Resource]) -> None:
    attached = []
    for index, (entry, disk) in enumerate(zip(entries, disks, strict=True)):
        if not engine.exists(disk):
            engine.add(disk)
        disk.update({"users": [*disk.data.get("users", ()), instance.link]})
        defaults = {"kind": "compute#attachedDisk", "type": "PERSISTENT", "mode": "READ_WRITE", "boot": False}
        defaults |= {"autoDelete": False, "deviceName": f"persistent-disk-{index}", "interface": "NVME"}
        facts = {"source": disk.link, "index": index, "diskSizeGb": disk.data["sizeGb"]}
        facts |= {"initializeParams": None, "licenses": disk.data.get("licenses")}
        attached.append(merged(defaults | entry, facts))
    instance.update({"disks": attached})


def release(engine: Engine, instance: Instance, spared: list[Resource] | None = None) -> None:
    """A disk goes with its instance if it has autoDelete. With `spared`, all but those go."""
    for entry in instance.data.get("disks", ()):
        if disk := engine.resources.get(engine.path_of(entry.get("source", ""))):
            users = [user for user in disk.data.get("users", ()) if user != instance.link]
            disk.update({"users": users or None})
            goes = entry.get("autoDelete") if spared is None else disk not in spared
            if goes and not users:
                engine.remove(disk)


def _existing(engine: Engine, zone: str, source: str, mode: str) -> Resource:
    if "/" not in source:
        raise errors.invalid("resource.disks.source", source, "The URL is malformed.")
    disk = engine.get(source, Resource)
    if disk.collection != "disks" or disk.scope != f"zones/{zone}":
        raise errors.invalid("resource.disks.source", source, "The disk must be in the instance's zone.")
    for user in disk.data.get("users", ()):
        entries = engine.get(user, Instance).data["disks"]
        modes = [mode, *(entry["mode"] for entry in entries if entry["source"] == disk.link)]
        if "READ_WRITE" in modes:
            raise errors.in_use(disk.path, engine.path_of(user))
    return disk


def _initialized(engine: Engine, zone: str, name: str, entry: Json, default_type: str) -> Resource:
    params, field = entry.get("initializeParams", {}), "resource.disks.initializeParams"
    size = int(params.get("diskSizeGb", _SMALLEST_BOOT_GB))
    if "diskType" in params and f"zones/{zone}/diskTypes/" not in params["diskType"]:
        raise errors.invalid(f"{field}.diskType", params["diskType"], "Must be a URL in the instance's zone.")
    fields = {key: params.get(key) for key in ("labels", "provisionedIops", "provisionedThroughput")}
    fields["diskEncryptionKey"] = entry.get("diskEncryptionKey")
    if entry.get("boot"):
        if "sourceImage" not in params:
            raise errors.invalid(f"{field}.sourceImage", "", "A boot disk needs a source.")
        if size < _SMALLEST_BOOT_GB:
            raise errors.invalid(f"{field}.diskSizeGb", size, "The disk cannot be smaller than its image.")
        image = engine.image(params["sourceImage"])
        fields |= {"sourceImage": image.link, "sourceImageId": image.id}
        fields["licenses"] = [image.link.replace("/images/", "/licenses/")]
    disk_type = last_part(params.get("diskType", default_type))
    disk = new_disk(engine, zone, params.get("diskName", name), disk_type, size, **fields)
    engine.require_free(disk.path)
    return disk
