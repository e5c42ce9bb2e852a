"""Compute Engine's resources, as the simulator holds them."""

import base64
import secrets
import threading
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from http.client import responses

from tpu_tui.sim.catalog import FAMILIES, Shape
from tpu_tui.sim.compute.machines import shape_of_machine
from tpu_tui.sim.records import ApiError, Json, merged

LINKS = "https://www.googleapis.com/compute/v1/"
PORT_KEY = "ssh-port"  # an instance has no field for it, so reads show it as metadata
_PACIFIC = timezone(timedelta(hours=-8))
_ON_THE_WAY = ("PENDING", "PROVISIONING", "STAGING", "STOPPING", "ACTIVATING", "DEACTIVATING")
_KINDS = {"resourcePolicies": "resourcePolicy", "addresses": "address"}


def local_time(**offset: float) -> str:
    """Now, or `timedelta(**offset)` from now, as Compute Engine writes it."""
    return (datetime.now(_PACIFIC) + timedelta(**offset)).isoformat(timespec="milliseconds")


def fingerprint() -> str:
    return base64.urlsafe_b64encode(secrets.token_bytes(8)).decode()


def last_part(link: str) -> str:
    return link.rpartition("/")[2]


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def metadata_block(values: dict[str, str]) -> Json:
    items = [{"key": key, "value": value} for key, value in values.items() if key != PORT_KEY]
    return merged({"kind": "compute#metadata", "fingerprint": fingerprint()}, {"items": items or None})


def metadata_values(block: Json) -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in block.get("items", ())}


class Resource:
    """`data` is replaced and never changed in place, so other threads read it without the lock."""

    def __init__(self, path: str, fields: Json) -> None:
        """`path` is projects/P/SCOPE/COLLECTION/NAME, with a scope of zones/Z, regions/R or global."""
        self.path, self.link = path, LINKS + path
        parent, self.collection, self.name = path.rsplit("/", 2)
        self.scope = parent.split("/", 2)[2]
        self.id = str(10**18 + secrets.randbelow(8 * 10**18))
        self.data: Json = {
            "kind": f"compute#{_KINDS.get(self.collection, self.collection.removesuffix('s'))}",
            "id": self.id,
            "creationTimestamp": local_time(),
        } | fields
        self.data |= {"name": self.name, "selfLink": self.link}
        if self.scope != "global":
            self.data["zone" if self.scope.startswith("zones/") else "region"] = LINKS + parent
        self.earlier: Json | None = None  # what a lagging read shows; None is "not found"
        self.deleting = False
        self.creator: str | None = None

    @property
    def state(self) -> str | None:
        return self.data.get("status")

    def update(self, changes: Json) -> None:
        data, state = self.data, self.state
        self.data = merged(data, changes)
        if self.state != state and state not in (None, *_ON_THE_WAY):
            self.earlier = data


class Instance(Resource):
    def __init__(self, path: str, fields: Json) -> None:
        super().__init__(path, fields)
        self.zone = last_part(self.scope)
        shape = shape_of_machine(fields["machineType"])
        self.is_tpu = shape is not None
        self.shape = shape or Shape(FAMILIES["v4"], 0)
        self.group: Group | None = None
        self.creation: Operation | None = None  # while it is under way
        self.lacks_capacity = False

    @property
    def metadata(self) -> dict[str, str]:
        return metadata_values(self.data.get("metadata", {}))

    def hostname(self, worker: int) -> str:
        return self.name


class Group(Resource):
    """A slice if it has a topology, and otherwise independent hosts."""

    def __init__(
        self, path: str, fields: Json, zone: str, template: Resource, policy: Resource | None
    ) -> None:
        super().__init__(path, fields)
        self.zone, self.template, self.policy = zone, template, policy
        self.topology: str | None = (
            policy.data["workloadPolicy"].get("acceleratorTopology") if policy else None
        )
        self.member_names: list[str] = []  # in worker order; waiting members may not exist yet
        self.members: list[Instance] = []
        self.obstacle: ApiError | None = None  # why it waits
        self.errors: list[Json] = []
        self.round = 0  # a resize or a delete starts a new one, which ends the transitions of the last

    @property
    def state(self) -> str | None:
        topologies = self.data.get("status", {}).get("appliedAcceleratorTopologies")
        return topologies[0]["state"] if topologies else None


class Operation(Resource):
    def __init__(self, target: Resource, kind: str) -> None:
        parent, now = target.path.rsplit("/", 2)[0], local_time()
        fields = {"operationType": kind, "targetLink": target.link, "targetId": target.id}
        fields |= {"status": "RUNNING", "insertTime": now, "startTime": now}
        super().__init__(f"{parent}/operations/operation-{secrets.token_hex(12)}", fields)
        self.data = merged(self.data, {"creationTimestamp": None, "progress": 0})
        self.target_name = target.name
        self.stuck = False  # it reads as running for ever
        self.ended = threading.Event()
        self.on_end: Callable[[Json | None], None] | None = None  # given its error

    def end(self, error: ApiError | None = None) -> None:
        if self.ended.is_set():
            return
        outcome: Json = {"status": "DONE", "progress": 100, "endTime": local_time()}
        if error:
            outcome["error"] = {"errors": [error.in_operation()]}
            outcome["httpErrorStatusCode"] = error.http_code
            outcome["httpErrorMessage"] = responses[error.http_code].upper()
        self.update(outcome)
        if self.on_end:
            self.on_end(error.in_operation() if error else None)
        self.ended.set()
