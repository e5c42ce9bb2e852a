"""The shapes of Compute Engine's replies, as far as we read them."""

from tpu_tui.cloud.shapes import Shape, integer, map_of, timestamp

ERRORS = {"errors": [{"code": str, "message": str}]}
_KEY = {"kmsKeyName": str}
_VM: Shape = {
    "machineType": str,
    "description": str,
    "labels": map_of(str),
    "tags": {"items": [str]},
    "metadata": {"fingerprint": str, "items": [{"key": str, "value": str}]},
    "scheduling": {
        "provisioningModel": str,
        "preemptible": bool,
        "maxRunDuration": {"seconds": integer},
        "terminationTime": timestamp,
    },
    "reservationAffinity": {"values": [str]},
    "serviceAccounts": [{"email": str, "scopes": [str]}],
    "networkInterfaces": [
        {"network": str, "subnetwork": str, "networkIP": str, "accessConfigs": [{"natIP": str}]}
    ],
    "disks": [
        {
            "boot": bool,
            "autoDelete": bool,
            "source": str,
            "deviceName": str,
            "diskEncryptionKey": _KEY,
            "initializeParams": {"sourceImage": str, "diskType": str},
        }
    ],
}
NAMED: Shape = {"name": str, "selfLink": str, "description": str}
_DATED = {**NAMED, "id": integer, "creationTimestamp": timestamp}
INSTANCE: Shape = {
    **_VM,
    **_DATED,
    "status": str,
    "statusMessage": str,
    "lastStartTimestamp": timestamp,
    "lastStopTimestamp": timestamp,
    "labelFingerprint": str,
    "deletionProtection": bool,
    "resourceStatus": {"scheduling": {"terminationTimestamp": timestamp}},
}
GROUP: Shape = {
    **_DATED,
    "targetSize": integer,
    "baseInstanceName": str,
    "instanceTemplate": str,
    "resourcePolicies": {"workloadPolicy": str},
    "distributionPolicy": {"zones": [{"zone": str}]},
    "currentActions": {"deleting": integer},
    "status": {
        "appliedAcceleratorTopologies": [
            {
                "acceleratorTopology": str,
                "state": str,
                "acceleratorTopologyState": str,
                "stateDetails": {"error": ERRORS},
            }
        ],
        "bulkInstanceOperation": {"lastProgressCheck": {"error": ERRORS}},
    },
}
MANAGED: Shape = {"instance": str, "name": str, "currentAction": str}
LOGGED_ERROR: Shape = {"timestamp": timestamp, "error": ERRORS["errors"][0]}
TEMPLATE: Shape = {**NAMED, "properties": _VM}
POLICY: Shape = {**NAMED, "workloadPolicy": {"acceleratorTopology": str}}
DISK: Shape = {**NAMED, "sourceImage": str, "sizeGb": integer, "type": str, "diskEncryptionKey": _KEY}
ADDRESS: Shape = {"address": str}
OPERATION: Shape = {
    **NAMED,
    "status": str,
    "operationType": str,
    "targetId": integer,
    "targetLink": str,
    "insertTime": timestamp,
    "httpErrorStatusCode": integer,
    "error": ERRORS,
}
GUEST_ATTRIBUTES: Shape = {"kind": str, "queryValue": {"items": [{"key": str, "value": str}]}}

# A list leaves out what a row does not show, which is most of an instance.
INSTANCE_FIELDS = (
    "id,name,selfLink,machineType,status,statusMessage,creationTimestamp,labels,metadata/items,scheduling,"
    "reservationAffinity,deletionProtection,networkInterfaces(networkIP,accessConfigs/natIP),"
    "resourceStatus/scheduling,lastStartTimestamp,lastStopTimestamp"
)
