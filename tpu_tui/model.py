"""The frozen values that every layer shares."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any, Literal, NamedTuple, assert_never

from tpu_tui import clock
from tpu_tui.errors import Refused

Json = dict[str, Any]
Kind = Literal["node", "queued_resource", "instance", "slice"]
Api = Literal["tpu", "compute"]

KIND_WORDS = {
    "node": "node",
    "queued_resource": "queued resource",
    "instance": "single host",
    "slice": "slice",
}
FLEX_START = "flex-start"
SCHEDULINGS = ("on-demand", "spot", "preemptible", "reserved", FLEX_START)
INTERRUPTIBLE = ("spot", "preemptible")
FAMILIES = ("v2", "v3", "v4", "v5litepod", "v5p", "v6e", "tpu7x")


def is_request(kind: Kind) -> bool:
    """Whether this kind asks for TPUs, which then have rows of their own, rather than being one."""
    match kind:
        case "node" | "instance" | "slice":
            return False
        case "queued_resource":
            return True
        case _:
            assert_never(kind)


def member_kind(kind: Kind) -> Kind:
    """The kind of the TPUs that stand behind a resource: a request's nodes, or else itself."""
    return "node" if is_request(kind) else kind


def api_of(kind: Kind) -> Api:
    match kind:
        case "node" | "queued_resource":
            return "tpu"
        case "instance" | "slice":
            return "compute"
        case _:
            assert_never(kind)


class Phase(Enum):
    """What a state means. Decisions rest on this; a state's own word is for people and scripts to read."""

    QUEUED = "waiting for capacity"
    COMING = "on its way to ready"
    READY = "up"
    STOPPED = "off, with its disk"
    GOING = "being removed"
    DEAD = "only a recreate brings it back"
    UNKNOWN = "unknown"


# Every source reports its states in these words, whatever its own API calls them.
_STATES = {
    Phase.QUEUED: ("ACCEPTED", "WAITING_FOR_RESOURCES"),
    Phase.COMING: (
        "CREATING",
        "PROVISIONING",
        "STARTING",
        "RESTARTING",
        "REIMAGING",
        "REPAIRING",
        "UNHIDING",
    ),
    Phase.READY: ("READY", "ACTIVE"),
    Phase.STOPPED: ("STOPPED", "STOPPING"),
    Phase.GOING: ("DELETING", "SUSPENDING", "HIDING", "HIDDEN"),
    Phase.DEAD: ("PREEMPTED", "TERMINATED", "SUSPENDED", "FAILED"),
}
_PHASES = {state: phase for phase, states in _STATES.items() for state in states}
DEAD_STATES = frozenset(_STATES[Phase.DEAD])
QUEUE_STATES = frozenset(_STATES[Phase.QUEUED])
COMING_STATES = QUEUE_STATES | {"CREATING", "PROVISIONING"}
FINAL_STATES = DEAD_STATES.union(_STATES[Phase.STOPPED], _STATES[Phase.GOING])


class Ref(NamedTuple):
    """Where a TPU lives in a project. A recreate keeps this and changes `Tpu.id`."""

    zone: str
    name: str

    def __str__(self) -> str:
        return f"{self.zone}/{self.name}"


class Scope(NamedTuple):
    """One project at one endpoint. The same name in another scope is another TPU."""

    endpoint: str
    project: str


class Key(NamedTuple):
    """What a record is about. A node and a queued resource can have the same zone and name."""

    scope: Scope
    kind: Kind
    ref: Ref


class Worker(NamedTuple):
    """One VM of a TPU. An address that it lacks is an empty string."""

    number: int
    internal_ip: str = ""
    external_ip: str = ""
    port: int = 0
    name: str = ""  # these two only where the VM is a resource of its own
    id: str = ""


class WorkerIdentity(NamedTuple):
    """What a worker publishes in its guest attributes; either part may be missing."""

    hostname: str = ""
    host_keys: tuple[str, ...] = ()  # OpenSSH public key lines


@dataclass(frozen=True, slots=True)
class Tpu:
    """A TPU, or a request for some, as one successful read showed it."""

    project: str
    zone: str
    name: str
    kind: Kind = "node"
    id: str = ""  # `Node.id`; a queued resource has none, so its creation time stands in
    state: str = "UNKNOWN"
    health: str | None = None
    detail: str = ""  # a node's health description, or why a queued resource failed
    accelerator_type: str = ""
    runtime_version: str = ""
    scheduling: str = "on-demand"
    workers: tuple[Worker, ...] = ()
    created: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    queued_resource: str = ""  # a node's owner, by short name
    node_names: tuple[str, ...] = ()  # the nodes that a queued resource asks for
    ended_by_user: bool = False  # a queued resource that a person, not the service, suspended
    legacy: bool = False  # a TPU Node, which has no VM to log in to
    managed_by: str = ""  # "gke" for one that we only show
    cluster: str = ""  # the GKE cluster that owns it
    ends: float | None = None  # when its time limit is reached
    out_of_time: bool = False  # Google's own times show that it was ended by that limit
    running_chips: int = 0  # in Compute Engine, which bills each running VM whatever the state of the whole
    reservation: str = ""  # the named capacity that it uses
    protection: str = ""  # why it may not be deleted, and what to do about that

    @property
    def ref(self) -> Ref:
        return Ref(self.zone, self.name)

    @property
    def refs(self) -> tuple[Ref, ...]:
        """With the nodes that a queued resource asks for, so that a lock covers them once they exist."""
        return tuple(Ref(self.zone, name) for name in dict.fromkeys((self.name, *self.node_names)))

    @property
    def api(self) -> Api:
        return api_of(self.kind)

    @property
    def is_request(self) -> bool:
        return is_request(self.kind)

    @property
    def phase(self) -> Phase:
        return _PHASES.get(self.state, Phase.UNKNOWN)

    @property
    def dead(self) -> bool:
        """STOPPED is not dead: it holds a disk."""
        return self.phase is Phase.DEAD

    @property
    def being_created(self) -> bool:
        """It has never been up, unlike one that is restarting or under repair."""
        return self.state in COMING_STATES

    @property
    def hopeless(self) -> bool:
        """Whether it will not become ready unless someone acts."""
        return self.phase in (Phase.STOPPED, Phase.GOING, Phase.DEAD)

    @property
    def preempted(self) -> bool:
        """A preemption can also end as TERMINATED, or as a queued resource that the service suspended."""
        taken = self.state in ("TERMINATED", "SUSPENDED") and self.interruptible and not self.ended_by_user
        return (self.state == "PREEMPTED" or taken) and not self.expired

    @property
    def expired(self) -> bool:
        """It has run its time, and is over. This also holds for the last reading of one that has gone."""
        if self.out_of_time or (self.ends is not None and self.ends <= clock.now()):
            return True
        ended_by_service = self.state in ("SUSPENDING", "SUSPENDED") and not self.ended_by_user
        return self.scheduling == FLEX_START and ended_by_service

    @property
    def unhealthy(self) -> bool:
        return self.health not in (None, "HEALTHY")

    @property
    def unwell(self) -> bool:
        """Unhealthy, or UNKNOWN, which is the API's word for a repair that failed."""
        return self.unhealthy or self.state == "UNKNOWN"

    @property
    def ready(self) -> bool:
        """Health can be absent for good, so only a bad report counts against a READY node."""
        return self.state == "READY" and not self.unhealthy

    @property
    def condition(self) -> str:
        """Its state or, where only bad health keeps it from being ready, that."""
        return str(self.health) if self.state == "READY" and self.unhealthy else self.state

    @property
    def interruptible(self) -> bool:
        return self.scheduling in INTERRUPTIBLE

    @property
    def why_not_power(self) -> str:
        """Why it can be neither started nor stopped; empty if it can."""
        if self.api == "compute":
            return "Compute Engine cannot stop or start a TPU, only delete or recreate it"
        if self.interruptible:
            return f"{self.scheduling} TPUs cannot be restarted, only recreated"
        if self.is_request or self.queued_resource:
            return "a queued resource's TPUs cannot be stopped"
        if self.state != "STOPPED" and self.worker_count > 1:
            return "only single-host TPUs can be stopped"
        return "" if self.state in ("READY", "STOPPED") else f"it is {self.state}"

    def require_unmanaged(self) -> None:
        """The gate for every change, to the TPU or on its workers."""
        if self.managed_by:
            cluster = f"the GKE cluster {self.cluster}" if self.cluster else "GKE"
            message = f"{self.name} belongs to {cluster}, so tpu-tui changes nothing on it."
            raise Refused(message, "Use kubectl, or: gcloud container node-pools")

    def require_deletable(self) -> None:
        self.require_unmanaged()
        if self.protection:
            reason, _, remedy = self.protection.partition("\n")
            raise Refused(f"{self.name} cannot be deleted: {reason}", remedy)

    @property
    def chips(self) -> int:
        return chip_count(self.accelerator_type)

    @property
    def billed_share(self) -> float:
        """Nothing is billed unless it is READY, or has running VMs."""
        if self.running_chips and self.chips:
            return self.running_chips / self.chips
        return float(bool(self.running_chips) or (self.phase is Phase.READY and not self.is_request))

    @property
    def worker_count(self) -> int:
        """The VMs that the API lists or, before there are any, those that the type implies."""
        if self.workers or self.kind == "instance":
            return len(self.workers) or 1
        family, size = split_type(self.accelerator_type)
        one_host = family in ("v5litepod", "v6e") and size == 8 and self.kind != "slice"
        return (1 if one_host else math.ceil(self.chips / 4)) * max(1, len(self.node_names))


@dataclass(frozen=True, slots=True)
class Group:
    """Several TPUs as one target: a request's slices, a glob's matches or the marked rows."""

    members: tuple[Tpu, ...]

    @property
    def title(self) -> str:
        return self.members[0].name if len(self.members) == 1 else f"{len(self.members)} TPUs"

    @property
    def workers(self) -> list[tuple[Tpu, int]]:
        return [(member, index) for member in self.members for index in range(member.worker_count)]

    def label(self, member: Tpu) -> str:
        """What tells a member from the others: nothing if it is alone, and its zone too among namesakes."""
        if len(self.members) == 1:
            return ""
        alone = [each.name for each in self.members].count(member.name) == 1
        return member.name if alone else str(member.ref)


@dataclass(frozen=True, slots=True)
class Requester:
    """Who asked for a change. A detached runner cannot tell, so the plan records it."""

    user: str
    host: str
    ancestors: tuple[tuple[int, float], ...] = ()  # PID and start time, from the caller upwards


def tpu_variables(project: str, tpu: Ref) -> dict[str, str]:
    """How every command that we start is told which TPU it is about."""
    return {"TPU_NAME": tpu.name, "TPU_ZONE": tpu.zone, "TPU_PROJECT": project}


def slice_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}-{number}" for number in range(count)]


@cache
def split_type(accelerator_type: str) -> tuple[str, int]:
    """`v4-32` is ("v4", 32); a name of any other shape has size 0."""
    match = re.fullmatch(r"(.+)-([0-9]{1,9})", accelerator_type)
    return (match[1], int(match[2])) if match else (accelerator_type, 0)


def counts_cores(family: str) -> bool:
    """Whether the size in a type's name counts cores, two to a chip, rather than chips."""
    return family in ("v2", "v3", "v4", "v5p", "tpu7x")


def type_of_chips(family: str, chips: int) -> str:
    return f"{family}-{chips * 2 if counts_cores(family) else chips}"


def chip_count(accelerator_type: str) -> int:
    family, size = split_type(accelerator_type)
    return size // 2 if counts_cores(family) else size
