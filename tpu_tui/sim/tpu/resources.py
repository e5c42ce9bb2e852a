"""Nodes, queued resources and operations, as the simulator holds them."""

import copy
import json
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

from tpu_tui.sim.catalog import FAMILIES, Shape, shape_of
from tpu_tui.sim.records import LOOPBACK, ApiError, Json, merged, timestamp
from tpu_tui.sim.tpu import schema

_TYPES = "type.googleapis.com/google"
_ON_THE_WAY = (
    *("CREATING", "STARTING", "STOPPING", "RESTARTING", "DELETING"),
    *("ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING", "SUSPENDING"),
)


class Host(Protocol):
    """What has SSH workers: a node, or an instance of Compute Engine."""

    id: str
    shape: Shape

    @property
    def metadata(self) -> dict[str, str]: ...

    def hostname(self, worker: int) -> str: ...


class Resource:
    """`data` is replaced and never changed in place, so other threads read it without the lock."""

    message: ClassVar[Json]
    message_name: ClassVar[str]

    def __init__(self, zone: str, name: str, data: Json) -> None:
        self.zone, self.name, self.data = zone, name, data
        self.path: str = data["name"]
        self.creator: str | None = None
        # What a lagging read shows: the data before the latest change, or None for "not found".
        # The states that a change passes through are part of that change.
        self.earlier: Json | None = None
        self._encoded: dict[tuple[bool, bool], str] = {}

    @property
    def state(self) -> Any:
        return self.data.get("state")

    def update(self, changes: Json) -> None:
        data, state = self.data, self.state
        self.data = merged(data, changes)
        self._encoded.clear()
        was_settled = state is not None and state not in _ON_THE_WAY
        if self.state != state and (was_settled or self.state == "DELETING"):
            self.earlier = data

    def showing(self, data: Json) -> Self:
        """A copy to answer a read with."""
        twin = copy.copy(self)
        twin.data, twin._encoded = data, {}
        return twin

    def encoded(self, numbers: bool = False, alpha: bool = False) -> str:
        """JSON text, kept until the next change so that a long list is cheap."""
        if (numbers, alpha) not in self._encoded:
            self._encoded[numbers, alpha] = json.dumps(schema.shown(self.data, self.message, numbers, alpha))
        return self._encoded[numbers, alpha]


class Queued(Resource):
    message = schema.QUEUED
    message_name = "QueuedResource"

    @property
    def state(self) -> Any:
        return self.data.get("state", {}).get("state")

    def set_state(
        self, state: str | int, initiator: str | None = None, error: ApiError | None = None
    ) -> None:
        status = {"state": state, "stateInitiator": initiator}
        self.update({"state": merged(status, {"failedData": error and {"error": error.in_operation()}})})


class Node(Resource):
    message = schema.NODE
    message_name = "Node"

    def __init__(self, zone: str, name: str, data: Json, owner: Queued | None) -> None:
        super().__init__(zone, name, data)
        self.owner = owner
        self.id: str = data["id"]
        self.shape = shape_of(data) or Shape(FAMILIES["v4"], 4)
        self.operation: Operation | None = None  # the change under way
        self.own_endpoints = False  # a test has set networkEndpoints itself

    @property
    def interruptible(self) -> bool:
        scheduling = self.data.get("schedulingConfig", {})
        return bool(scheduling.get("spot") or scheduling.get("preemptible"))

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self.data.get("metadata", {}))

    def hostname(self, worker: int) -> str:
        return f"t1v-n-{uuid.uuid5(uuid.NAMESPACE_OID, self.id).hex[:8]}-w-{worker}"

    def endpoints(self, ports: list[int] | None) -> list[Json]:
        networks = self.data.get("networkConfigs") or [self.data.get("networkConfig", {})]
        has_address = self.state != "STOPPED"
        return [
            {"ipAddress": LOOPBACK, "port": port}
            | {
                "accessConfig": {"externalIp": LOOPBACK}
                if has_address and "enableExternalIps" in network
                else {}
            }
            for port in ports or [8470] * self.shape.workers
            for network in networks
        ]


class Operation:
    def __init__(self, target: Resource, verb: str) -> None:
        self.id = f"operation-{uuid.uuid4()}"
        self.target_name = target.name
        self.data: Json = {
            "name": f"{target.path.rsplit('/', 2)[0]}/operations/{self.id}",
            "metadata": {
                "@type": f"{_TYPES}.cloud.common.OperationMetadata",
                "createTime": timestamp(),
                "target": target.path,
                "verb": "update" if verb == "patch" else verb,
                "apiVersion": "v2",
            },
        }
        self.running = self.data  # how it reads until it has ended
        self.stuck = False  # it reads so for ever
        self.alpha = False  # it was begun through v2alpha1
        self.on_end: Callable[[Json | None], None] = lambda error: None

    def succeed(self, result: Resource | None = None) -> None:
        if result is None:
            self._end(response={"@type": f"{_TYPES}.protobuf.Empty"})
        else:
            kind = {"@type": f"{_TYPES}.cloud.tpu.{'v2alpha1' if self.alpha else 'v2'}.{result.message_name}"}
            self._end(response=kind | json.loads(result.encoded(alpha=self.alpha)))

    def fail(self, error: ApiError) -> None:
        self._end(error=error.in_operation())

    def _end(self, **outcome: Json) -> None:
        self.data = self.data | outcome | {"done": True}
        self.data["metadata"] = self.data["metadata"] | {"endTime": timestamp()}
        self.on_end(outcome.get("error"))
