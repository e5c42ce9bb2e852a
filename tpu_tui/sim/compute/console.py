"""Compute Engine as tests and the demo drive it: `Simulator.compute`. Any thread may call it."""

import copy
from typing import Any

from tpu_tui.sim.compute import disks, groups, incidents, machines
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import Group, Instance, Resource, region_of
from tpu_tui.sim.records import Json

DEFAULT_ZONE = "us-east1-d"


class Console(Engine):
    """Extra fields are a create's, but `metadata` is a plain mapping and `disks` needs no boot disk."""

    def add_instance(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v6e-4",
        status: str = "RUNNING",
        model: str = "STANDARD",
        **fields: Any,
    ) -> Json:
        shape = machines.shape_of_type(type)
        body = incidents.properties(machines.machine_type(shape.family, shape.chips), model, fields)
        with self.clock.lock:
            return copy.deepcopy(incidents.add_instance(self, name, zone, body, status).data)

    def add_vm(self, name: str, zone: str = DEFAULT_ZONE, **fields: Any) -> Json:
        """An ordinary one, with no TPU."""
        body = incidents.properties(machines.ORDINARY, "STANDARD", fields)
        with self.clock.lock:
            return copy.deepcopy(incidents.add_instance(self, name, zone, body, "RUNNING").data)

    def add_slice(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v6e-16",
        state: str = "ACTIVE",
        model: str = "STANDARD",
        regional: bool = False,
        **fields: Any,
    ) -> Json:
        """With NAME-template and NAME-policy. An ACTIVATING one waits for `grant`."""
        shape = machines.shape_of_type(type)
        template = incidents.properties(machines.machine_type(shape.family), model, fields)
        with self.clock.lock:
            group = incidents.add_group(self, name, zone, template, shape.chips // 4, shape, regional)
            incidents.populate(self, group, state)
            return copy.deepcopy(group.data)

    def add_hosts(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v6e-4",
        count: int = 2,
        model: str = "STANDARD",
        **fields: Any,
    ) -> Json:
        """A group of independent single hosts, which heals."""
        shape = machines.shape_of_type(type)
        template = incidents.properties(machines.machine_type(shape.family, shape.chips), model, fields)
        with self.clock.lock:
            group = incidents.add_group(self, name, zone, template, count, None, regional=False)
            incidents.populate(self, group, "ACTIVE")
            return copy.deepcopy(group.data)

    def add_gke(
        self,
        name: str,
        zone: str = DEFAULT_ZONE,
        type: str = "v6e-4",
        cluster: str = "cluster-1",
        pool: str = "tpu-pool",
        **fields: Any,
    ) -> Json:
        """A node of a cluster, or a slice of them if the type needs several hosts."""
        owner = {"goog-gke-node": "", "goog-k8s-cluster-name": cluster, "goog-k8s-node-pool-name": pool}
        fields["labels"] = fields.get("labels", {}) | owner
        if machines.shape_of_type(type).workers > 1:
            return self.add_slice(name, zone, type, **fields)
        return self.add_instance(name, zone, type, **fields)

    def add_disk(
        self, name: str, zone: str = DEFAULT_ZONE, type: str = "hyperdisk-balanced", size_gb: int = 100
    ) -> Json:
        with self.clock.lock:
            incidents.open_zone(self, zone)
            return copy.deepcopy(self.add(disks.new_disk(self, zone, name, type, size_gb)).data)

    def add_address(self, name: str, zone: str = DEFAULT_ZONE, type: str = "EXTERNAL") -> Json:
        """A static address in the zone's region. It is a loopback address on which no worker listens."""
        with self.clock.lock:
            address = f"127.0.1.{len(self.static_addresses(zone)) + 1}"
            path = f"{self.root}/regions/{region_of(zone)}/addresses/{name}"
            fields = {"address": address, "addressType": type, "status": "RESERVED"}
            return copy.deepcopy(self.add(Resource(path, fields)).data)

    def add_image(self, name: str, family: str | None = None, project: str | None = None) -> Json:
        """It becomes the newest of its family."""
        with self.clock.lock:
            return copy.deepcopy(self.publish_image(name, family, project or self.cloud.project).data)

    def remove_image(self, name: str) -> None:
        with self.clock.lock:
            self.images = {path: image for path, image in self.images.items() if image.name != name}

    def offer(self, zone: str, *families: str) -> None:
        """Open a zone, with just these families."""
        if unknown := set(families) - set(machines.SOLD):
            raise ValueError(f"unknown families {sorted(unknown)}")
        with self.clock.lock:
            self.offers[zone] = families

    def set_quota(self, family: str, chips: int, region: str) -> None:
        """Such as 16 chips of "v6e". It is a pool apart from the Cloud TPU API's."""
        with self.clock.lock:
            self.quotas[region, family] = chips

    def instance(self, name: str, zone: str | None = None) -> Json | None:
        with self.clock.lock:
            found = incidents.find(self, name, zone)
            return copy.deepcopy(found.data) if isinstance(found, Instance) else None

    def group(self, name: str, zone: str | None = None) -> Json | None:
        with self.clock.lock:
            found = incidents.find(self, name, zone)
            return copy.deepcopy(found.data) if isinstance(found, Group) else None

    def members(self, name: str, zone: str | None = None) -> list[Json]:
        """In worker order."""
        with self.clock.lock:
            return [copy.deepcopy(host.data) for host in incidents.hosts_of(self._require(name, zone))]

    def instances(self) -> list[Json]:
        return self._all("instances")

    def groups(self) -> list[Json]:
        return self._all("instanceGroupManagers")

    def disks(self) -> list[Json]:
        return self._all("disks")

    def templates(self) -> list[Json]:
        return self._all("instanceTemplates")

    def policies(self) -> list[Json]:
        return self._all("resourcePolicies")

    def update_instance(self, name: str, zone: str | None = None, **api_fields: Any) -> None:
        """Fields as the API shows them; None removes one. A group's name stands for all its members."""
        with self.clock.lock:
            for host in incidents.hosts_of(self._require(name, zone)):
                if "status" in api_fields:
                    self.set_status(host, api_fields["status"])
                host.update(copy.deepcopy(api_fields))

    def update_group(self, name: str, zone: str | None = None, **api_fields: Any) -> None:
        with self.clock.lock:
            self._require_group(name, zone).update(copy.deepcopy(api_fields))

    def set_slice_state(self, name: str, state: str, zone: str | None = None) -> None:
        """Its VMs stay as they are: a slice can be FAILED with all of them RUNNING."""
        with self.clock.lock:
            groups.show(self._require_group(name, zone), state)

    def halt(self, name: str, zone: str | None = None) -> None:
        """Shut down from inside: TERMINATED, and not preempted."""
        with self.clock.lock:
            incidents.halt(self, self._require(name, zone))

    def grant(self, name: str, zone: str | None = None) -> None:
        """Capacity arrives for a slice or a flex-start VM that an ordered stockout keeps waiting."""
        with self.clock.lock:
            tpu = self._require(name, zone)
            if isinstance(tpu, Group):
                tpu.obstacle = None
            else:
                tpu.lacks_capacity = False

    def _all(self, collection: str) -> list[Json]:
        with self.clock.lock:
            return [
                copy.deepcopy(each.data) for each in self.resources.values() if each.collection == collection
            ]

    def _require(self, name: str, zone: str | None) -> Instance | Group:
        if (found := incidents.find(self, name, zone)) is None:
            raise KeyError(f"no instance or group is named {name}")
        return found

    def _require_group(self, name: str, zone: str | None) -> Group:
        if not isinstance(found := self._require(name, zone), Group):
            raise KeyError(f"no group is named {name}")
        return found
