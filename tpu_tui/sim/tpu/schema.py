"""The API's messages: which fields exist, who may set them, and how enums are written."""

from dataclasses import dataclass
from typing import Any

from tpu_tui.sim.records import Json, invalid


class Enum:
    def __init__(self, **numbers: int) -> None:
        self.numbers = numbers
        self.names = {number: name for name, number in numbers.items()}


@dataclass(frozen=True)
class Output:
    """A field that only the server sets."""

    kind: Any


@dataclass(frozen=True)
class Alpha:
    """A field that only v2alpha1 has."""

    kind: Any = str


class Int64:
    """Taken as a number or a string, and shown as a string."""


class StringMap:
    """Labels and metadata."""


# A message is a dict of field kinds, and a repeated field is a list of one kind.
_NETWORK = {
    "network": str,
    "subnetwork": str,
    "enableExternalIps": bool,
    "canIpForward": bool,
    "queueCount": int,
}
_NODE_STATE = Enum(
    CREATING=1, READY=2, RESTARTING=3, REIMAGING=4, DELETING=5, REPAIRING=6, STOPPED=8, STOPPING=9,
    STARTING=10, PREEMPTED=11, TERMINATED=12, HIDING=13, HIDDEN=14, UNHIDING=15, UNKNOWN=16,
)  # fmt: skip
_QUEUED_STATE = Enum(
    CREATING=1, ACCEPTED=2, PROVISIONING=3, FAILED=4, DELETING=5, ACTIVE=6, SUSPENDING=7, SUSPENDED=8,
    WAITING_FOR_RESOURCES=9,
)  # fmt: skip
_SYMPTOM = Enum(
    LOW_MEMORY=1, OUT_OF_MEMORY=2, EXECUTE_TIMED_OUT=3, MESH_BUILD_FAIL=4, HBM_OUT_OF_MEMORY=5,
    PROJECT_ABUSE=6,
)  # fmt: skip
_ACCELERATOR = {"type": Enum(V2=2, V3=4, V4=7, V5LITE_POD=9, V5P=10, V6E=11), "topology": str}
_MODEL = Alpha(str)
_MULTISLICE, _MULTISLICE_IN_ALPHA = "multisliceParams", "multiNodeParams"

ACCELERATOR_TYPE: Json = {"acceleratorConfigs": [_ACCELERATOR]}
GUEST_QUERY: Json = {"queryPath": str, "workerIds": [str]}
NODE: Json = {
    "acceleratorType": str,
    "acceleratorConfig": _ACCELERATOR,
    "runtimeVersion": str,
    "description": str,
    "cidrBlock": str,
    "tags": [str],
    "labels": StringMap,
    "metadata": StringMap,
    "networkConfig": _NETWORK,
    "networkConfigs": [_NETWORK],
    "serviceAccount": {"email": str, "scope": [str]},
    "shieldedInstanceConfig": {"enableSecureBoot": bool},
    "dataDisks": [{"sourceDisk": str, "mode": Enum(READ_WRITE=1, READ_ONLY=2), "workerIds": Alpha([str])}],
    "schedulingConfig": dict.fromkeys(("preemptible", "reserved", "spot"), bool)
    | {
        "provisioningModel": _MODEL,
        "reservationName": Alpha(str),
        "terminationTimestamp": Alpha(Output(str)),
    },
    "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": str}, "enableConfidentialCompute": Alpha(bool)}
    | dict.fromkeys(("sourceImage", "storagePool"), Alpha(str))
    | dict.fromkeys(("diskSizeGb", "provisionedIops", "provisionedThroughput"), Alpha(Int64)),
    "autocheckpointEnabled": Alpha(bool),
    "confidentialInstanceConfig": Alpha({"enableConfidentialCompute": bool}),
    "name": Output(str),
    "id": Output(str),
    "state": Output(_NODE_STATE),
    "health": Output(Enum(HEALTHY=1, TIMEOUT=3, UNHEALTHY_TENSORFLOW=4, UNHEALTHY_MAINTENANCE=5)),
    "healthDescription": Output(str),
    "createTime": Output(str),
    "networkEndpoints": Output([{}]),
    "apiVersion": Output(Enum(V1_ALPHA1=1, V1=2, V2_ALPHA1=3, V2=4)),
    "symptoms": Output([{"symptomType": _SYMPTOM}]),
    "queuedResource": Output(str),
    "multisliceNode": Output(bool),
    "upcomingMaintenance": Output({}),
    "protectionTier": Output(str),
}
_NODE_SPEC = {
    "parent": str,
    "nodeId": str,
    "multisliceParams": {"nodeCount": int, "nodeIdPrefix": str},
    "node": NODE,
}
QUEUED: Json = {
    "tpu": {"nodeSpec": [_NODE_SPEC]},
    "spot": {},
    "guaranteed": {"minDuration": str, "reserved": Alpha(bool)},
    "reservationName": str,
    "queueingPolicy": {"validInterval": {"startTime": str, "endTime": str}}
    | dict.fromkeys(("validUntilDuration", "validUntilTime", "validAfterDuration", "validAfterTime"), str),
    "provisioningModel": _MODEL,
    "runDuration": Alpha({"maxRunDuration": str, "terminationTime": str}),
    "bestEffort": Alpha({}),
    "trafficConfig": Alpha(StringMap),
    "name": Output(str),
    "createTime": Output(str),
    "state": Output({"state": _QUEUED_STATE, "stateInitiator": Enum(USER=1, SERVICE=2)}),
}


def check(value: Any, kind: Any, where: str, alpha: bool = False) -> None:
    """Refuse what a client may not send through v2, or through v2alpha1."""
    kind = kind.kind if isinstance(kind, Alpha) else kind
    if isinstance(kind, Output):
        # The service may ignore these; refusing them exposes a client that sends back what it read.
        raise invalid(f"Field '{where}' is output only.")
    if isinstance(kind, dict) and isinstance(value, dict):
        for key, item in value.items():
            field = kind.get(_v2_name(key) if alpha else key)
            if field is None or (key == _MULTISLICE if alpha else isinstance(field, Alpha)):
                raise invalid(
                    f"Invalid JSON payload received. Unknown name \"{key}\" at '{where}': Cannot find field."
                )
            if item is not None:
                check(item, field, f"{where}.{key}", alpha)
    elif isinstance(kind, list) and isinstance(value, list):
        for item in value:
            check(item, kind[0], where, alpha)
    elif kind is StringMap and isinstance(value, dict):
        check(list(value.values()), [str], where)
    elif isinstance(kind, Enum) and isinstance(value, str | int):
        if not (value in kind.numbers or value in kind.names or _unspecified(value)):
            raise invalid(f"Invalid value at '{where}' (enum), {value!r}")
    elif kind is Int64 and str(value).isdecimal():
        return
    elif type(value) is not kind:
        raise invalid(f"Invalid value at '{where}', {value!r}")


def stored(value: Any, kind: Any) -> Any:
    """A value as the server keeps it: enums as names, and known fields left out at their defaults."""
    kind = _bare(kind)
    if isinstance(kind, dict) and isinstance(value, dict):
        fields = {_v2_name(key): stored(item, kind.get(_v2_name(key))) for key, item in value.items()}
        return {key: item for key, item in fields.items() if not _is_default(item, kind.get(key))}
    if isinstance(kind, list) and isinstance(value, list):
        return [stored(item, kind[0]) for item in value]
    if kind is Int64 and value:
        return str(value)
    return kind.names.get(value, value) if isinstance(kind, Enum) else value


def shown(value: Any, kind: Any, numbers: bool, alpha: bool) -> Any:
    """A stored value as one API version shows it, with enums as numbers if the client asked."""
    kind = _bare(kind)
    if kind and isinstance(kind, dict) and isinstance(value, dict):
        renamed = {_MULTISLICE: _MULTISLICE_IN_ALPHA} if alpha else {}
        return {
            renamed.get(key, key): shown(item, kind.get(key), numbers, alpha)
            for key, item in value.items()
            if alpha or not isinstance(kind.get(key), Alpha)
        }
    if isinstance(kind, list) and isinstance(value, list):
        return [shown(item, kind[0], numbers, alpha) for item in value]
    return kind.numbers.get(value, value) if numbers and isinstance(kind, Enum) else value


def settable(node: Json) -> Json:
    return {key: value for key, value in node.items() if not isinstance(NODE.get(key), Output)}


def _v2_name(key: str) -> str:
    return _MULTISLICE if key == _MULTISLICE_IN_ALPHA else key


def _bare(kind: Any) -> Any:
    return _bare(kind.kind) if isinstance(kind, Output | Alpha) else kind


def _unspecified(value: Any) -> bool:
    return not value or str(value).endswith("_UNSPECIFIED")


def _is_default(value: Any, kind: Any) -> bool:
    kind = kind.kind if isinstance(kind, Alpha) else kind
    if value is None or kind is None or isinstance(kind, dict | Output):
        return value is None
    return _unspecified(value) if isinstance(kind, Enum) else not value
