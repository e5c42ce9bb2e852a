"""The shape of each reply: every field that we read, or copy into a new TPU."""

import re
from typing import Any

from tpu_tui.cloud.shapes import Shape, WrongShape, enum, integer, map_of, timestamp


def _duration(value: Any) -> str:
    if value is not None and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]{1,9})?s", str(value)):
        raise WrongShape("is not a duration")
    return str(value or "")


_STATUS = {"code": integer, "message": str, "details": [dict]}
_NETWORK = {
    "network": str,
    "subnetwork": str,
    "enableExternalIps": bool,
    "canIpForward": bool,
    "queueCount": integer,
}
_SLICES = {"nodeCount": integer, "nodeIdPrefix": str}

NODE: Shape = {
    "name": str,
    "id": integer,
    "description": str,
    "state": enum,
    "health": enum,
    "healthDescription": str,
    "apiVersion": enum,
    "createTime": timestamp,
    "acceleratorType": str,
    "acceleratorConfig": {"type": enum, "topology": str},
    "runtimeVersion": str,
    "schedulingConfig": {"spot": bool, "preemptible": bool, "reserved": bool},
    "networkConfig": _NETWORK,
    "networkConfigs": [_NETWORK],
    "networkEndpoints": [{"ipAddress": str, "port": integer, "accessConfig": {"externalIp": str}}],
    "cidrBlock": str,
    "serviceAccount": {"email": str, "scope": [str]},
    "labels": map_of(str),
    "metadata": map_of(str),
    "tags": [str],
    "dataDisks": [{"sourceDisk": str, "mode": enum}],
    "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": str}},
    "shieldedInstanceConfig": {"enableSecureBoot": bool},
    "symptoms": [{"symptomType": enum, "details": str, "workerId": str}],
    "upcomingMaintenance": dict,
    "queuedResource": str,
    "multisliceNode": bool,
}
QUEUED_RESOURCE: Shape = {
    "name": str,
    "createTime": timestamp,
    "state": {"state": enum, "stateInitiator": enum, "failedData": {"error": _STATUS}},
    "tpu": {"nodeSpec": [{"parent": str, "nodeId": str, "multisliceParams": _SLICES, "node": NODE}]},
    "spot": dict,
    "guaranteed": dict,
    "reservationName": str,
    "queueingPolicy": {
        "validUntilDuration": str,
        "validUntilTime": str,
        "validAfterDuration": str,
        "validAfterTime": str,
        "validInterval": {"startTime": str, "endTime": str},
    },
}
RESOURCES = {"node": NODE, "queued_resource": QUEUED_RESOURCE}
_ALPHA_NODE: Shape = {
    **NODE,
    "schedulingConfig": NODE["schedulingConfig"]
    | {"provisioningModel": enum, "reservationName": str, "terminationTimestamp": timestamp},
    "bootDiskConfig": NODE["bootDiskConfig"] | {"diskSizeGb": integer},
}
_ALPHA_QUEUED_RESOURCE: Shape = {
    **QUEUED_RESOURCE,
    "tpu": {"nodeSpec": [{"nodeId": str, "multisliceParams": _SLICES, "node": _ALPHA_NODE}]},
    "provisioningModel": enum,
    "runDuration": {"maxRunDuration": _duration, "terminationTime": timestamp},
}
ALPHA_RESOURCES = {"node": _ALPHA_NODE, "queued_resource": _ALPHA_QUEUED_RESOURCE}
DISK: Shape = {"name": str, "type": str}
OPERATION: Shape = {
    "name": str,
    "done": bool,
    "error": _STATUS,
    "metadata": {"target": str},
    "response": {"name": str, "id": integer},
}
GUEST_ATTRIBUTES: Shape = {
    "guestAttributes": [{"queryValue": {"items": [{"namespace": str, "key": str, "value": str}]}}]
}
PROJECT: Shape = {"name": str, "commonInstanceMetadata": {"items": [{"key": str, "value": str}]}}
LOGIN_PROFILE: Shape = {
    "name": str,
    "posixAccounts": [{"username": str, "primary": bool}],
    "sshPublicKeys": map_of({"key": str}),
}
IMPORTED_KEY: Shape = {"loginProfile": LOGIN_PROFILE}


def page(collection: str, entry: Shape | None = None) -> Shape:
    return {collection: [entry or {"name": str}], "nextPageToken": str, "unreachable": [str]}
