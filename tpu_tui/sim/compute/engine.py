"""The project's state in Compute Engine, and the changes that take effect at once."""

import re
from dataclasses import replace
from typing import TypeVar

from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.compute import errors, machines
from tpu_tui.sim.compute.resources import Group, Instance, Operation, Resource, local_time, region_of
from tpu_tui.sim.records import ApiError, Event, Json, Removal, Request, merged

R = TypeVar("R", bound=Resource)
_OFF = ("PENDING", "TERMINATED")  # VMs that use no quota


class Engine:
    def __init__(self, cloud: Cloud) -> None:
        self.cloud, self.clock = cloud, cloud.clock
        self.root = f"projects/{cloud.project}"
        self.resources = cloud.in_compute  # by path, as are the next two
        self.departed: dict[str, Resource] = {}
        self.images: dict[str, Resource] = {}
        self.operations: dict[str, Operation] = {}  # by name
        self.by_request_id: dict[str, Operation] = {}
        self.offers: dict[str, tuple[str, ...]] = {"us-central1-c": ("tpu7x",)}
        self.quotas: dict[tuple[str, str], int] = {}  # chips, by region and family; else there is no limit
        self.page_size = 500
        self.constraints: set[str] = set()  # the organization's, such as "compute.vmExternalIpAccess"
        self.stockout_code = errors.EXHAUSTED  # Google has several
        # Google's pages differ on these three.
        self.hide_waiting_topology = False
        self.waiting_members_exist = False
        self.hide_worker_numbers = False
        for family in dict.fromkeys(map(machines.image_family, machines.SOLD)):
            self.publish_image(f"{family}-v20261001", family, machines.IMAGE_PROJECT)
        self.publish_image("debian-12-bookworm-v20261001", "debian-12", "debian-cloud")

    @property
    def zones(self) -> dict[str, tuple[str, ...]]:
        """Unless told otherwise, a zone sells what the Cloud TPU API does there, and TPU7x beside v5p."""
        zones = {}
        for zone, families in self.cloud.zones.items():
            beside = ("tpu7x",) if "v5p" in families else ()
            zones[zone] = (*(family for family in families if family in machines.SOLD), *beside)
        return zones | self.offers

    def path_of(self, link: str) -> str:
        """A link, a path or a path within the project, as a path."""
        path = re.sub(r"^https?://[^/]+/compute/v1/", "", link)
        return path if path.startswith("projects/") else f"{self.root}/{path}"

    def get(self, link: str, kind: type[R]) -> R:
        found = self.resources.get(self.path_of(link))
        if not isinstance(found, kind):
            raise errors.not_found(self.path_of(link))
        return found

    def every(self, kind: type[R]) -> list[R]:
        return [each for each in self.resources.values() if isinstance(each, kind)]

    def exists(self, resource: Resource) -> bool:
        return self.resources.get(resource.path) is resource

    def require_free(self, path: str) -> None:
        if path in self.resources:
            raise errors.already_exists(path)

    def add(self, resource: R) -> R:
        self.require_free(resource.path)
        self.resources[resource.path] = resource
        if namesake := self.departed.pop(resource.path, None):
            resource.earlier = namesake.earlier
        return resource

    def remove(self, resource: Resource) -> None:
        if self.exists(resource):
            del self.resources[resource.path]
            if resource.state not in ("STOPPING", "DEACTIVATING") or resource.earlier is None:
                resource.earlier = resource.data
            self.departed[resource.path] = resource

    def static_addresses(self, zone: str) -> list[str]:
        prefix = f"{self.root}/regions/{region_of(zone)}/addresses/"
        return [each.data["address"] for each in self.resources.values() if each.path.startswith(prefix)]

    def publish_image(self, name: str, family: str | None, project: str) -> Resource:
        fields = merged({"status": "READY", "diskSizeGb": "10"}, {"family": family})
        image = Resource(f"projects/{project}/global/images/{name}", fields)
        self.images[image.path] = image
        return image

    def image(self, link: str) -> Resource:
        """A family stands for its newest image."""
        path = self.path_of(link)
        if family := re.fullmatch(
            r"(projects/[^/]+/)(?:global/images/family|zones/.+/imageFamilyViews)/(.+)", path
        ):
            for image in reversed(self.images.values()):
                if image.path.startswith(family[1]) and image.data.get("family") == family[2]:
                    return image
        if path not in self.images:
            raise errors.not_found(path)
        return self.images[path]

    def set_status(self, instance: Instance, status: str) -> None:
        """A TPU's worker runs exactly while it is RUNNING."""
        changes: Json = {"status": status}
        if status in ("RUNNING", "TERMINATED"):
            changes["lastStartTimestamp" if status == "RUNNING" else "lastStopTimestamp"] = local_time()
        if status == "TERMINATED":
            changes["resourceStatus"] = {"scheduling": {}}  # a halted VM no longer says when it was to end
        instance.update(changes)
        if self.cloud.workers and instance.is_tpu:
            self.cloud.workers.power(instance, on=status == "RUNNING")

    def begin(self, target: Resource, kind: str) -> Operation:
        operation = Operation(target, kind)
        self.operations[operation.name] = operation
        return operation

    def ordered_failure(
        self, request: Request, zone: str | None = None
    ) -> tuple[str | None, ApiError | None]:
        """The fault, if any, that this accepted call's work is to end in."""
        zone = zone or request.zone
        fault = self.cloud.faults.take(replace(request, zone=zone), in_operation=True)
        return fault, self.error_for(fault, zone) if fault else None

    def error_for(self, fault: str, zone: str | None) -> ApiError:
        error = errors.ordered(fault, self.cloud.project, zone)
        if isinstance(error, errors.ComputeError) and error.code == errors.EXHAUSTED:
            error.code = self.stockout_code
        return error

    def shortage(self, tpu: Instance | Group) -> ApiError | None:
        """What it cannot have yet, for lack of quota or in a lasting stockout."""
        body = tpu.data if isinstance(tpu, Instance) else tpu.template.data["properties"]
        if (host := machines.shape_of_machine(body["machineType"])) is None:
            return None
        whole = replace(host, chips=host.chips * tpu.data.get("targetSize", 1))
        region = region_of(tpu.zone)
        if (limit := self.quotas.get((region, host.family.name))) is not None:
            others = (vm for vm in self.every(Instance) if tpu not in (vm, vm.group))
            up = (vm for vm in others if region_of(vm.zone) == region and vm.state not in _OFF)
            if sum(vm.shape.chips for vm in up if vm.shape.family == host.family) + whole.chips > limit:
                return errors.over_quota(limit, region)
        asked = whole if isinstance(tpu, Group) and tpu.topology else host
        return (
            self.error_for("stockout", tpu.zone) if self.cloud.lacks_capacity(tpu.zone, asked.type) else None
        )

    def record_removal(self, verb: str, request: Request, target: Instance | Group) -> None:
        """Call it while the workers still run."""
        if isinstance(target, Group):
            kind, hosts = "slice" if target.topology else "group", target.members
            body, creator = target.template.data["properties"], target.creator
        else:
            kind, hosts, body, creator = "instance", [target], target.data, (target.group or target).creator
        labels = dict((hosts[0].data if hosts else body).get("labels", {}))
        about = (kind, target.zone, target.name, target.id, labels, target.state, creator)
        self.cloud.removals.append(Removal(verb, request.account or "", *about, self.cloud.chips_held(hosts)))

    def record(self, what: str, target: Instance | Group) -> None:
        if isinstance(target, Instance) or target.topology:
            kind = "instance" if isinstance(target, Instance) else "slice"
            self.cloud.events.append(Event(what, kind, target.zone, target.name, target.id, target.state))
