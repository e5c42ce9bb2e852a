"""Everything needed to create or edit a node."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from tpu_tui.cloud.changes import Change, DataDisk, Edit, Editable, same_disk
from tpu_tui.cloud.tpu_api.alpha import DEFAULT_BOOT_DISK_GB, FLEX_START_MODEL, v2_part
from tpu_tui.cloud.tpu_api.commands import gcloud_line
from tpu_tui.model import (
    FLEX_START,
    INTERRUPTIBLE,
    Json,
    Kind,
    Ref,
    chip_count,
    slice_names,
    type_of_chips,
)

# An edit as a node's JSON. A patch replaces a whole map or list, so it is built on a fresh read.


def editable(node: Json) -> Editable:
    disks = tuple(
        DataDisk(disk.get("sourceDisk", ""), disk.get("mode") == "READ_ONLY")
        for disk in node.get("dataDisks", ())
    )
    return Editable(node.get("labels", {}), node.get("metadata", {}), node.get("description", ""), disks)


def patch_of(node: Json, edit: Edit) -> Json:
    """The fields that the edit touches, with their new values."""
    patch: Json = {}
    if "labels" in edit.parts:
        patch["labels"] = edit.labels_after(node.get("labels", {}))
    if "metadata" in edit.parts:
        patch["metadata"] = edit.metadata_after(node.get("metadata", {}))
    if edit.description is not None:
        patch["description"] = edit.description
    if "disks" in edit.parts:
        replaced = (*edit.detach, *(disk.source for disk in edit.attach))
        kept = [
            disk
            for disk in node.get("dataDisks", ())
            if not any(same_disk(disk.get("sourceDisk", ""), source) for source in replaced)
        ]
        attached = [
            {"sourceDisk": disk.source, "mode": "READ_ONLY" if disk.read_only else "READ_WRITE"}
            for disk in edit.attach
        ]
        patch["dataDisks"] = kept + attached
    return patch


# A spec is everything needed to create a TPU. A node as read is not one: the server adds to it.


# The server sets `health` too, and reports a cidrBlock wider than a create may ask for.
_SET_BY_SERVER = {
    *("name", "id", "state", "health", "healthDescription", "createTime", "networkEndpoints", "apiVersion"),
    *("symptoms", "queuedResource", "multisliceNode", "upcomingMaintenance", "protectionTier", "cidrBlock"),
}
_EDITABLE = ("description", "tags", "labels", "metadata", "dataDisks")


@dataclass(frozen=True)
class Spec:
    kind: Kind
    zone: str
    name: str
    body: Json  # the create request
    unsupported: tuple[str, ...] = ()  # settings of the original that `body` cannot carry
    alpha: bool = False  # only v2alpha1 takes `body`

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.name)

    @property
    def nodes(self) -> list[Json]:
        return [self.body] if self.kind == "node" else [wanted["node"] for wanted in self._wanted]

    @property
    def node_names(self) -> list[str]:
        names = [self.name] if self.kind == "node" else []
        for wanted in self._wanted:
            slices = wanted.get("multisliceParams", {})
            sliced = slice_names(slices.get("nodeIdPrefix") or self.name, slices.get("nodeCount", 0))
            names += sliced or [wanted.get("nodeId") or self.name]
        return names

    @property
    def refs(self) -> tuple[Ref, ...]:
        """Every name that it takes up."""
        return tuple(Ref(self.zone, name) for name in dict.fromkeys((self.name, *self.node_names)))

    @property
    def accelerator_type(self) -> str:
        return accelerator_type_of(self.nodes[0])

    @property
    def runtime_version(self) -> str:
        return str(self.nodes[0].get("runtimeVersion", ""))

    @property
    def labels(self) -> Mapping[str, str]:
        return dict(self.nodes[0].get("labels", {}))

    @property
    def scheduling(self) -> str:
        if self.kind == "node":
            config = self.body.get("schedulingConfig", {})
            return "reserved" if "reservationName" in config else str(next(iter(config), "on-demand"))
        if self.body.get("provisioningModel") == FLEX_START_MODEL:
            return FLEX_START
        return (
            "spot" if "spot" in self.body else "reserved" if "reservationName" in self.body else "on-demand"
        )

    @property
    def interruptible(self) -> bool:
        return self.scheduling in INTERRUPTIBLE

    @property
    def well_formed(self) -> bool:
        """False for a stored body that someone has bent out of shape."""
        try:
            gcloud_line(self.change, "")
            return self.same_as(self) and isinstance(self.accelerator_type, str) and bool(self.refs)
        except (AttributeError, LookupError, TypeError, ValueError):
            return False

    @property
    def change(self) -> Change:
        return Change("create", self.kind, self.ref, self.body, alpha=self.alpha)

    @property
    def _wanted(self) -> list[Json]:
        return list(self.body.get("tpu", {}).get("nodeSpec", []))

    def with_runtime(self, version: str) -> "Spec":
        changed = replace(self, body=copy.deepcopy(self.body))
        for node in changed.nodes:
            node["runtimeVersion"] = version
        return changed

    def edited(self, edit: Edit) -> "Spec":
        changed = replace(self, body=copy.deepcopy(self.body))
        for node in changed.nodes:
            for key, value in patch_of(node, edit).items():
                node[key] = value
                if not value:
                    del node[key]
        return changed

    @property
    def tied_to_zone(self) -> str:
        """What keeps it from being created in another zone; empty if nothing does."""
        for node in self.nodes:
            networks = node.get("networkConfigs") or [node.get("networkConfig", {})]
            subnetworks = {each.get("subnetwork", "").rpartition("/")[2] for each in networks}
            ties = {
                "a data disk": node.get("dataDisks"),
                "a subnetwork": subnetworks - {"", "default"},
                "a disk key": node.get("bootDiskConfig", {}).get("customerEncryptionKey"),
            }
            if found := [tie for tie, present in ties.items() if present]:
                return found[0]
        return "a reservation" if self.scheduling == "reserved" else ""

    def in_zone(self, zone: str) -> "Spec":
        if zone == self.zone:
            return self
        moved = replace(self, zone=zone, body=copy.deepcopy(self.body))
        for wanted in moved._wanted:
            wanted["parent"] = f"{wanted['parent'].rpartition('/')[0]}/{zone}"
        for node in moved.nodes:  # the default subnetwork is read back as one region's
            for network in node.get("networkConfigs") or [node.get("networkConfig", {})]:
                network.pop("subnetwork", None)
        return moved

    def same_as(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return False
        return list(map(_without_ssh_keys, self.nodes)) == list(map(_without_ssh_keys, other.nodes))

    def rebuilds(self, old: object) -> bool:
        """Whether creating this gives back what `old` was read from."""
        if not isinstance(old, Spec) or old.scheduling != self.scheduling:
            return False
        return (self.kind, self.ref) == (old.kind, old.ref) and (self == old or self.describes(old.body))

    def describes(self, raw: Json) -> bool:
        """Whether a resource as read is what this spec asked for, whatever defaults the server filled in."""
        asked = replace(self, body=v2_part(self.body))  # a read shows no more than that
        found = replace(self, body=v2_part(raw if self.kind == "queued_resource" else node_body(raw)))
        if (found.node_names, found.scheduling) != (asked.node_names, asked.scheduling):
            return False
        nodes = list(map(node_body, found.nodes))
        if self.kind == "queued_resource":
            nodes = list(map(_with_hidden, nodes, asked.nodes))
        return all(map(_same_node, asked.nodes, nodes))


def node_body(raw: Json) -> Json:
    """The create request that gives a node the settings of this one. Fields that we do not know stay."""
    body: Json = pruned({key: value for key, value in raw.items() if key not in _SET_BY_SERVER})
    if "acceleratorType" in body and "acceleratorConfig" in body:
        # A create takes one form, and the type alone would lose a custom topology.
        del body["acceleratorType" if _has_custom_topology(body) else "acceleratorConfig"]
    if "networkConfig" in body and "networkConfigs" in body:
        del body["networkConfig" if len(body["networkConfigs"]) > 1 else "networkConfigs"]
    return body


def queued_body(
    raw: Json, parent: str, live_nodes: Sequence[Json], asked: Spec | None = None
) -> tuple[Json, list[str]]:
    """The request that queues this resource again, and the settings that it has no room for."""
    body = copy.deepcopy({key: value for key, value in raw.items() if key not in _SET_BY_SERVER})
    edits, unsupported = _edits(live_nodes)
    requested = body.setdefault("tpu", {}).setdefault("nodeSpec", [{}])
    for wanted in requested:
        node = wanted.get("node", {})
        if len(requested) == 1 and asked:
            node = _with_hidden(node, asked.nodes[0])
        if len(requested) == 1 and live_nodes:
            # What we asked for follows our own edits, so it knows of labels that were removed.
            node = _with_hidden(node | edits, asked.nodes[0] if asked else node)
            if "networkConfig" in node:
                external = live_nodes[0].get("networkConfig", {}).get("enableExternalIps", False)
                node["networkConfig"]["enableExternalIps"] = external
        if "spot" in body or "reservationName" in body:
            node.pop("schedulingConfig", None)
        wanted.update(parent=parent, node=node_body(node))
    if body.get("reservationName", "").endswith("/reservations/-"):
        host = body["reservationName"].partition("/locations/")[0]  # maybe another project, or a folder
        body["reservationName"] = f"{host}/locations/{parent.rpartition('/')[2]}/reservations/-"
    if policy := _still_valid(body.pop("queueingPolicy", {})):
        body["queueingPolicy"] = policy
    return body, unsupported


def alpha_only_settings(alpha: Json) -> Iterator[str]:
    """Settings in a v2alpha1 view that a create through v2 would silently lose."""
    scheduling, disk = alpha.get("schedulingConfig", {}), alpha.get("bootDiskConfig", {})
    model = alpha.get("provisioningModel") or scheduling.get("provisioningModel")
    found = {
        "provisioningModel": model not in ("STANDARD", "SPOT", "PROVISIONING_MODEL_UNSPECIFIED") and model,
        "guaranteed.reserved": alpha.get("guaranteed", {}).get("reserved"),
        "bestEffort": "bestEffort" in alpha,
        "runDuration": alpha.get("runDuration"),
        "autocheckpointEnabled": alpha.get("autocheckpointEnabled"),
        "confidentialInstanceConfig": pruned(alpha.get("confidentialInstanceConfig")),
        "trafficConfig": alpha.get("trafficConfig"),
        "reservationName": scheduling.get("reservationName"),
        "terminationTimestamp": scheduling.get("terminationTimestamp"),
        "dataDisks.workerIds": [ids for d in alpha.get("dataDisks", []) if (ids := d.get("workerIds"))],
    } | {
        f"bootDiskConfig.{key}": value
        for key, value in disk.items()
        if key != "customerEncryptionKey" and (key, str(value)) != ("diskSizeGb", DEFAULT_BOOT_DISK_GB)
    }
    yield from (f"{name} = {value}" for name, value in found.items() if value)
    for wanted in alpha.get("tpu", {}).get("nodeSpec", []):
        yield from alpha_only_settings(wanted.get("node", {}))


def accelerator_type_of(node: Json) -> str:
    config = node.get("acceleratorConfig", {})
    if "acceleratorType" in node or "topology" not in config:
        return str(node.get("acceleratorType", ""))
    family = str(config.get("type", "")).lower().replace("_", "")
    chips = math.prod(int(side) for side in config["topology"].split("x"))
    return type_of_chips(family, chips)


def pruned(value: Any) -> Any:
    """A copy without empty fields, which mean the same as absent ones. An empty label is still a label."""
    if isinstance(value, list):
        return [pruned(item) for item in value]
    if not isinstance(value, dict):
        return value
    inner = {k: dict(v) if k in ("labels", "metadata") else pruned(v) for k, v in value.items()}
    return {key: item for key, item in inner.items() if item}


def _has_custom_topology(node: Json) -> bool:
    """Only the 3D families offer a choice. Their default doubles the shortest side, starting from 2x2x1."""
    sides = node["acceleratorConfig"].get("topology", "").split("x")
    default = [1, 2, 2]
    while math.prod(default) < chip_count(node["acceleratorType"]):
        default = sorted([default[0] * 2, *default[1:]])
    return len(sides) == 3 and sides not in (list(map(str, default)), ["2", "2", "1"])


def _edits(live_nodes: Sequence[Json]) -> tuple[Json, list[str]]:
    """Edits made after creation are on the nodes, not on their request, which has one value for them all."""
    if not live_nodes:
        return {}, []
    edits: Json = {}
    unsupported = []
    for key in _EDITABLE:
        values = [_without_ssh_keys(node).get(key) or None for node in live_nodes]
        if all(value == values[0] for value in values):
            edits[key] = live_nodes[0].get(key) or {}
        else:
            unsupported.append(f"{key}, which differs between the slices")
    return edits, unsupported


def _with_hidden(shown: Json, asked: Json) -> Json:
    """A request's labels and metadata are not always shown again. If some are, the rest were removed."""
    node = dict(shown)
    for key in ("labels", "metadata"):
        wanted = _without_ssh_keys(asked).get(key, {})
        if wanted and wanted.keys().isdisjoint(shown.get(key, {})):
            node[key] = wanted | shown.get(key, {})
    return node


def _still_valid(policy: Json) -> Json:
    """A duration starts afresh. A moment that has passed would only make the new request fail."""
    if durations := {key: value for key, value in policy.items() if key.endswith("Duration")}:
        return durations
    interval = policy.get("validInterval", {})
    times = {"validAfterTime": interval.get("startTime"), "validUntilTime": interval.get("endTime")} | policy
    now = datetime.now(UTC)
    future = {k: v for k, v in times.items() if isinstance(v, str) and datetime.fromisoformat(v) > now}
    return {"validInterval": interval} if interval and len(future) == 2 else future


def _without_ssh_keys(node: Json) -> Json:
    """Whoever logs in adds a key, which does not make it another TPU."""
    return node | {"metadata": {k: v for k, v in node.get("metadata", {}).items() if k != "ssh-keys"}}


def _same_node(asked: Json, found: Json) -> bool:
    def essentials(node: Json) -> list[Any]:
        network = node.get("networkConfig", {})
        return [
            accelerator_type_of(node),
            *(node.get(key) for key in ("runtimeVersion", "description", "labels", "shieldedInstanceConfig")),
            node.get("bootDiskConfig"),
            _without_ssh_keys(node)["metadata"],
            sorted(node.get("tags", [])),
            network.get("enableExternalIps", False),
            network.get("network", "default").rpartition("/")[2],
            [disk.get("sourceDisk", "").rpartition("/")[2] for disk in node.get("dataDisks", [])],
        ]

    account = asked.get("serviceAccount", {}).get("email")
    same_account = not account or account == found.get("serviceAccount", {}).get("email")
    return same_account and essentials(asked) == essentials(found)
