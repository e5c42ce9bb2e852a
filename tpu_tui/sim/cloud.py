"""The project's state, and the clock that moves it."""

import heapq
import itertools
import secrets
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from tpu_tui.sim.audit import AuditLog
from tpu_tui.sim.catalog import DEFAULT_ZONES, FAMILIES, shape_of
from tpu_tui.sim.compute.resources import Resource as ComputeResource
from tpu_tui.sim.faults import Faults, error_for
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Event, Json, Removal, Request, not_found, timestamp
from tpu_tui.sim.tpu.quotas import ADDRESSES, Quotas, Use, use_of_node, use_of_request
from tpu_tui.sim.tpu.resources import Host, Node, Operation, Queued, Resource
from tpu_tui.sim.tpu.specs import node_specs_by_name, scheduling_of, with_server_defaults

if TYPE_CHECKING:
    from tpu_tui.sim.workers.pool import Workers

# Runs transitions: generators that yield how long to wait before their next step.


Transition = Iterator[float]
_TICK = 0.005


class Clock:
    """Each step runs under `lock`, the one lock of the whole simulated cloud."""

    def __init__(self, pace: float) -> None:
        self.lock = threading.Condition()
        self.holds: list[str] = []  # a verb, and then its zone if it is held in only one
        self._pace = pace
        self._due: list[tuple[float, int, Transition]] = []
        self._order = itertools.count()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="sim-clock", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self.lock:
            self._stopped = True
            self.lock.notify()
        self._thread.join()

    def advance(self, transition: Transition) -> None:
        """Take a step now, and schedule the next."""
        if (seconds := next(transition, None)) is not None:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), transition))
            self.lock.notify()

    def wait(self, seconds: float, *verbs: str, zone: str = "") -> Transition:
        """Wait for `seconds` at full pace, and then for as long as one of the verbs is held."""
        yield _TICK + seconds * self._pace
        while any(self.is_held(verb, zone) for verb in verbs):
            yield _TICK

    def is_held(self, verb: str, zone: str) -> bool:
        return verb in self.holds or f"{verb} {zone}" in self.holds

    def _run(self) -> None:
        with self.lock:
            while not self._stopped:
                delay = self._due[0][0] - time.monotonic() if self._due else None
                if delay is None or delay > 0:
                    self.lock.wait(delay)
                    continue
                try:
                    self.advance(heapq.heappop(self._due)[2])
                except Exception:  # one broken transition must not freeze all others
                    traceback.print_exc()


# The project's state, and the changes that take effect at once. Callers hold the clock's lock.


EVERY_FAMILY = tuple(FAMILIES)
_OFF = ("STOPPED", "STOPPING", "PREEMPTED", "TERMINATED")  # nodes that use no quota


class Cloud:
    def __init__(self, project: str, pace: float, zones: list[str] | None) -> None:
        self.project = project
        self.zones: dict[str, tuple[str, ...]] = (
            dict(DEFAULT_ZONES) if zones is None else dict.fromkeys(zones, EVERY_FAMILY)
        )
        self.clock = Clock(pace)
        self.faults = Faults()
        self.audit = AuditLog(project)
        self.nodes: dict[tuple[str, str], Node] = {}
        self.queued: dict[tuple[str, str], Queued] = {}
        self._departed: dict[str, Resource] = {}  # by path
        self.operations: dict[str, Operation] = {}
        self.events: list[Event] = []
        self.removals: list[Removal] = []
        self.stockouts: set[tuple[str, str]] = set()  # a zone, and a type, a family or "" for all
        self.quotas = Quotas()
        self.workers: Workers | None = None
        self.in_compute: dict[str, ComputeResource] = {}  # by path

    def location(self, zone: str, *, by_number: bool = False) -> str:
        return f"projects/{PROJECT_NUMBER if by_number else self.project}/locations/{zone}"

    def node(self, zone: str, name: str) -> Node:
        if (zone, name) not in self.nodes:
            raise not_found(f"{self.location(zone)}/nodes/{name}")
        return self.nodes[zone, name]

    def queued_resource(self, zone: str, name: str) -> Queued:
        if (zone, name) not in self.queued:
            raise not_found(f"{self.location(zone)}/queuedResources/{name}")
        return self.queued[zone, name]

    def disk_type(self, path: str) -> str | None:
        disk = self.in_compute.get(path)
        return str(disk.data["type"]).rpartition("/")[2] if disk else None

    def earlier(self, collection: str) -> dict[tuple[str, str], Resource]:
        """The nodes or queuedResources, each as it was before its latest change."""
        return {
            (each.zone, each.name): each.showing(each.earlier)
            for each in (*self._departed.values(), *self.nodes.values(), *self.queued.values())
            if each.earlier and each.path.split("/")[-2] == collection
        }

    def nodes_of(self, queued: Queued) -> list[Node]:
        return [node for node in self.nodes.values() if node.owner is queued]

    def add_node(self, zone: str, name: str, spec: Json, owner: Queued | None = None) -> Node:
        data = {
            "name": f"{self.location(zone)}/nodes/{name}",
            "id": str(10**18 + secrets.randbelow(8 * 10**18)),
            "createTime": timestamp(),
            "apiVersion": "V2",
        } | with_server_defaults(spec, self.project, zone)
        node = self.nodes[zone, name] = Node(zone, name, data | {"state": "CREATING"}, owner)
        self._arrive(node)
        return node

    def add_queued(self, zone: str, name: str, spec: Json) -> Queued:
        parent = self.location(zone, by_number=True)
        owner = {"queuedResource": f"{parent}/queuedResources/{name}"}
        specs = [each | {"parent": parent, "node": each["node"] | owner} for each in spec["tpu"]["nodeSpec"]]
        data = {"name": f"{self.location(zone)}/queuedResources/{name}", "createTime": timestamp()}
        queued = self.queued[zone, name] = Queued(zone, name, data | spec | {"tpu": {"nodeSpec": specs}})
        self._arrive(queued)
        return queued

    def add_nodes_of(self, queued: Queued) -> list[Node]:
        tier = scheduling_of(queued.data)
        return [
            self.add_node(
                queued.zone,
                name,
                spec | {"schedulingConfig": spec.get("schedulingConfig", {}) | tier},
                queued,
            )
            for name, spec in node_specs_by_name(queued.data, queued.name).items()
        ]

    def set_state(self, node: Node, state: str | int | None) -> None:
        """Workers run exactly while their node is READY."""
        node.update({"state": state, "health": "HEALTHY" if state == "READY" else None})
        if self.workers:
            self.workers.power(node, on=state == "READY")
        self.refresh_endpoints(node)

    def refresh_endpoints(self, node: Node) -> None:
        if not node.own_endpoints:
            endpoints = node.endpoints(self.workers.ports(node) if self.workers else None)
            node.update({"networkEndpoints": None if node.state == "CREATING" else endpoints})

    def remove_node(self, node: Node) -> None:
        if self.nodes.get((node.zone, node.name)) is node:
            del self.nodes[node.zone, node.name]
            self._depart(node)
            if self.workers:
                self.workers.discard(node)

    def remove_queued(self, queued: Queued) -> None:
        for node in self.nodes_of(queued):
            self.remove_node(node)
        if self.queued.get((queued.zone, queued.name)) is queued:
            del self.queued[queued.zone, queued.name]
            self._depart(queued)

    def _arrive(self, resource: Resource) -> None:
        if namesake := self._departed.pop(resource.path, None):
            resource.earlier = namesake.earlier

    def _depart(self, resource: Resource) -> None:
        if resource.state != "DELETING":
            resource.earlier = resource.data
        self._departed[resource.path] = resource

    def interrupt(self, node: Node, error: ApiError | None = None) -> None:
        """Fail the change under way, which something else has overtaken."""
        if node.operation:
            node.operation.fail(error or ApiError("ABORTED", "The operation was cancelled by a later one."))
            node.operation = None

    def begin(self, target: Resource, verb: str) -> Operation:
        operation = Operation(target, verb)
        self.operations[operation.id] = operation
        return operation

    def ordered_failure(self, request: Request, needs: str = "") -> tuple[str | None, ApiError | None]:
        """The fault, if any, that this accepted call's operation is to end in. `needs` is a type."""
        fault = self.faults.take(request, in_operation=True)
        if fault is None and needs and self.lacks_capacity(request.zone or "", needs):
            fault = "stockout"
        return fault, error_for(fault, self.project, request.zone, request.verb) if fault else None

    def lacks_capacity(self, zone: str, accelerator_type: str) -> bool:
        return any(
            (zone, what) in self.stockouts
            for what in ("", accelerator_type.rpartition("-")[0], accelerator_type)
        )

    def require_quota(self, zone: str, wanted: Use | None) -> None:
        """A request uses quota in every state, and stands for its nodes."""
        nodes = (node for node in self.nodes.values() if not node.owner and node.state not in _OFF)
        uses = [(node.zone, use_of_node(node.data)) for node in nodes]
        uses += [(each.zone, use_of_request(each.data, each.name)) for each in self.queued.values()]
        self.quotas.require(zone, wanted, uses)

    def address_shortage(self, zone: str, wanted: Iterable[Json]) -> ApiError | None:
        """Each host of these nodes takes an external address, from its region's limit."""

        def addresses(node: Json) -> int:
            shape = shape_of(node)
            return shape.workers if shape and node.get("networkConfig", {}).get("enableExternalIps") else 0

        region = zone.rpartition("-")[0]
        there = (node for node in self.nodes.values() if node.zone.startswith(f"{region}-"))
        used = sum(addresses(node.data) for node in there if node.state not in _OFF)
        if self.quotas.allows(ADDRESSES, region, used + sum(map(addresses, wanted))):
            return None
        return error_for("addresses", self.project, zone)

    def chips_held(self, hosts: Iterable[Host]) -> bool:
        return self.workers is not None and self.workers.chips_held(hosts)

    def record_removal(self, verb: str, request: Request, target: Node | Queued) -> None:
        """One for each node that goes with it. Call it while their workers still run."""
        queued = target if isinstance(target, Queued) else target.owner
        nodes = self.nodes_of(queued) if queued else [target]
        for each in nodes or [target]:
            is_node = isinstance(each, Node)
            spec = each.data if is_node else each.data["tpu"]["nodeSpec"][0]["node"]
            removal = Removal(
                verb,
                request.account or "",
                "node" if is_node else "queued_resource",
                each.zone,
                each.name,
                each.data.get("id" if is_node else "createTime", ""),
                dict(spec.get("labels", {})),
                each.state,
                (queued or each).creator,
                busy=isinstance(each, Node) and self.chips_held([each]),
            )
            self.removals.append(removal)

    def record(self, what: str, target: Node | Queued) -> None:
        kind, identity = (
            ("node", target.data.get("id", ""))
            if isinstance(target, Node)
            else ("queued_resource", target.data.get("createTime", ""))
        )
        self.events.append(Event(what, kind, target.zone, target.name, identity, target.state))


# Finding a resource by a name whose zone may be left out.


R = TypeVar("R", bound=Resource)


def find(resources: Mapping[tuple[str, str], R], name: str, zone: str | None) -> R | None:
    if zone:
        return resources.get((zone, name))
    found = [resource for resource in resources.values() if resource.name == name]
    if len(found) > 1:
        raise ValueError(f"{name} exists in several zones; say which")
    return found[0] if found else None


def require_node(cloud: Cloud, name: str, zone: str | None) -> Node:
    if (node := find(cloud.nodes, name, zone)) is None:
        raise KeyError(f"no node is named {name}")
    return node
