"""Finding the TPUs among a project's VMs and groups."""

from collections.abc import Callable
from functools import cache

from tpu_tui.cloud.compute import replies, rows
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.links import group_path, instance_path, last, local, scope_of, with_project
from tpu_tui.cloud.failures import unless_refused
from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.shapes import Shape
from tpu_tui.model import Json, Ref, Tpu

PREEMPTION = "compute.instances.preempted"
EXPIRY = "compute.instances.deferredDelete"
_ONE_TRY_SECONDS = 5


class Reader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._fixed: dict[tuple[str, str], Json] = {}  # templates and policies never change under a group
        self._preempted: set[str] = set()

    def survey(self) -> tuple[list[Tpu], set[str]]:
        """Two requests, and more only for a slice that has no VMs, or a spot TPU that has halted."""
        wanted = [("instances", replies.INSTANCE_FIELDS), ("instanceGroupManagers", "")]
        (instances, unknown), (listed, more) = side_by_side(lambda ask: self._client.everywhere(*ask), wanted)
        unknown |= more
        groups = {local(group["selfLink"]): group for group in self._whole(listed, replies.GROUP)}
        made_by: dict[str, list[Json]] = {path: [] for path in groups}
        for instance in self._tpus_among(instances):
            made_by.setdefault(rows.group_of(instance), []).append(instance)
        preempted = self._evidence()

        def rows_of(path: str) -> list[Tpu]:
            made = made_by[path]
            if path and last(scope_of(path)) in unknown:
                unknown.update(map(rows.zone_of, made))
                return []
            # The two lists are not of one moment, so a group that is missing is asked for.
            group = groups.get(path) or (self._client.get(path, replies.GROUP) if path else None)
            members = self._members(group, made) if group else []
            hosts = [
                rows.from_instance(vm, self._client.project, preempted) for vm in made if vm not in members
            ]
            if group and self._is_slice(group):
                return [*hosts, *filter(None, [self._slice(group, members, preempted)])]
            return [
                *hosts,
                *(rows.from_instance(vm, self._client.project, preempted, group) for vm in members),
            ]

        return [tpu for found in side_by_side(rows_of, made_by) for tpu in found], unknown

    def instance(self, ref: Ref) -> Reading | None:
        """An ordinary VM is not one, and nor is a VM of a slice."""
        raw = self._client.get(instance_path(ref), replies.INSTANCE)
        if raw is None or not self._tpus_among([raw]):
            return None
        path = rows.group_of(raw)
        group = self._client.surely(path, replies.GROUP) if path else None
        if group and local(raw["selfLink"]) not in self.managed(group):
            group = None
        if group and self._is_slice(group):
            return None
        return Reading(rows.from_instance(raw, self._client.project, self._evidence(), group), raw)

    def slice(self, ref: Ref) -> Reading | None:
        """Its JSON is the group's, with its `template`, its `policy` and its `members` in worker order."""
        group = self.group(ref)
        if group is None or not self._is_slice(group):
            return None
        members = self._members(group, self._made_by(group))
        if (tpu := self._slice(group, members, self._evidence())) is None:
            return None
        return Reading(
            tpu,
            group | {"template": self._template(group), "policy": self._policy(group), "members": members},
        )

    def group(self, ref: Ref) -> Json | None:
        """A regional group is found from any zone of its region: while it waits, it has none of its own."""
        zonal = self._client.get(group_path(ref, regional=False), replies.GROUP)
        found = zonal or self._client.get(group_path(ref, regional=True), replies.GROUP)
        return self._whole([found], replies.GROUP)[0] if found else None

    def managed(self, group: Json) -> dict[str, Json]:
        """The authority on a group's members, by path."""
        path = f"{local(group['selfLink'])}/listManagedInstances"
        entries = self._client.items(path, key="managedInstances", method="POST")
        return {local(self._client.checked(entry, replies.MANAGED).instance): entry for entry in entries}

    def latest_errors(self, group: Json) -> list[Json]:
        """Those of its last try for VMs. The log goes back for days."""
        entries = self._client.items(f"{local(group['selfLink'])}/listErrors")
        times = [self._client.checked(entry, replies.LOGGED_ERROR).timestamp.seconds for entry in entries]
        since = max(times, default=0) - _ONE_TRY_SECONDS
        return [entry.get("error", {}) for entry, time in zip(entries, times, strict=True) if time >= since]

    def operations(self, zone: str, field: str, value: str) -> list[Json]:
        found = self._client.items(f"zones/{zone}/operations", {"filter": f'{field} eq "{value}"'})
        for operation in found:
            self._client.checked(operation, replies.OPERATION)
        return [operation for operation in found if str(operation.get(field)) == value]

    def _is_slice(self, group: Json) -> bool:
        """Its status may not say so yet."""
        return rows.applied_topology(group) is not None or bool(self._topology(group))

    def _topology(self, group: Json) -> str:
        applied = (rows.applied_topology(group) or {}).get("acceleratorTopology")
        return str(applied or self._policy(group).get("workloadPolicy", {}).get("acceleratorTopology", ""))

    def _slice(self, group: Json, members: list[Json], preempted: rows.WasPreempted) -> Tpu | None:
        model = members[0] if members else self._template(group).get("properties", {})
        if not rows.is_tpu(model):  # GPUs have topologies too
            return None
        tpu = rows.from_group(group, members, model, self._topology(group), self._client.project, preempted)
        if tpu.state == "FAILED" and tpu.ends and self._is_expiring(group, tpu):
            return rows.spent(tpu)
        return tpu

    def _is_expiring(self, group: Json, tpu: Tpu) -> bool:
        """Its VMs reach their time limit one by one, and the first to go fails the slice."""
        prefix = f"{group.get('baseInstanceName', tpu.name)}-"
        return any(
            last(operation.get("targetLink", "")).startswith(prefix)
            and (rows.seconds(operation.get("insertTime")) or 0) >= (tpu.created or 0)
            for operation in self._on_record(tpu.zone, EXPIRY)
        )

    def _on_record(self, zone: str, operation_type: str) -> list[Json]:
        """A login that may not list operations still sees its TPUs."""
        with unless_refused():
            return self.operations(zone, "operationType", operation_type)
        return []

    def _made_by(self, group: Json) -> list[Json]:
        path = local(group["selfLink"])
        zonal = path.startswith("zones/")
        zones = {scope_of(path)} if zonal else {scope_of(each) for each in self.managed(group) if each}
        listed = [vm for zone in sorted(zones) for vm in self._client.items(f"{zone}/instances")]
        return [vm for vm in self._tpus_among(listed) if rows.group_of(vm) == path]

    def _members(self, group: Json, made: list[Json]) -> list[Json]:
        """A VM still names the group that it has left, so a surplus, or one that is older, is checked."""
        born = rows.seconds(group.get("creationTimestamp")) or 0
        older = any((rows.seconds(vm.get("creationTimestamp")) or born) < born for vm in made)
        if older or len(made) > int(group.get("targetSize", 0)):
            managed = self.managed(group)
            made = [vm for vm in made if local(vm["selfLink"]) in managed]
        return rows.in_worker_order(made)

    def _template(self, group: Json) -> Json:
        return self._part(group, group.get("instanceTemplate", ""), replies.TEMPLATE)

    def _policy(self, group: Json) -> Json:
        return self._part(group, group.get("resourcePolicies", {}).get("workloadPolicy", ""), replies.POLICY)

    def _part(self, group: Json, link: str, shape: Shape) -> Json:
        key = (str(group["id"]), link)
        if link and key not in self._fixed:
            if (part := self._client.surely(with_project(link), shape)) is None:
                raise self._client.unreadable(f"{last(link)} is in use, and is said not to exist")
            self._fixed[key] = part
        return self._fixed.get(key, {})

    def _evidence(self) -> Callable[[Json], bool]:
        """Only an operation tells a preemption from a shutdown. Each zone is asked at most once."""

        @cache
        def ask(zone: str) -> None:
            self._preempted.update(str(each.get("targetId")) for each in self._on_record(zone, PREEMPTION))

        def preempted(vm: Json) -> bool:
            if str(vm["id"]) not in self._preempted:
                ask(rows.zone_of(vm))
            return str(vm["id"]) in self._preempted

        return preempted

    def _tpus_among(self, instances: list[Json]) -> list[Json]:
        if not all(isinstance(vm.get("machineType"), str) for vm in instances):
            raise self._client.unreadable("an instance has no machine type")
        return self._whole(list(filter(rows.is_tpu, instances)), replies.INSTANCE)

    def _whole(self, resources: list[Json], shape: Shape) -> list[Json]:
        for resource in resources:
            checked = self._client.checked(resource, shape)
            if not (checked.name and checked.id and last(checked.self_link) == checked.name):
                raise self._client.unreadable("an entry has no name or no id")
            if not all(item.get("key") for item in resource.get("metadata", {}).get("items", ())):
                raise self._client.unreadable("a metadata entry has no key")
        return list({resource["selfLink"]: resource for resource in resources}.values())
