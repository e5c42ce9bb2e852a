"""An instance's arrival and departure, whoever asks for them."""

from tpu_tui.sim.compute import disks, errors, machines
from tpu_tui.sim.compute.bodies import seconds
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import (
    LINKS,
    Instance,
    Resource,
    fingerprint,
    last_part,
    local_time,
    metadata_block,
    metadata_values,
    region_of,
)
from tpu_tui.sim.records import LOOPBACK, PROJECT_NUMBER, Json, merged

_DEFAULT_ACCOUNT = f"{PROJECT_NUMBER}-compute@developer.gserviceaccount.com"


def add(engine: Engine, zone: str, body: Json, status: str) -> Instance:
    path = f"{engine.root}/zones/{zone}/instances/{body['name']}"
    engine.require_free(path)
    _require_allowed(engine, path, body)
    prepared = disks.prepare(engine, zone, body["name"], body)
    instance = engine.add(Instance(path, _with_server_defaults(engine, zone, body) | {"status": status}))
    disks.attach(engine, instance, body["disks"], prepared)
    return instance


def run(engine: Engine, instance: Instance) -> None:
    """It has capacity at last, so a limited run's time starts now."""
    if duration := seconds(instance.data["scheduling"].get("maxRunDuration")):
        ends = {"terminationTimestamp": local_time(seconds=duration)}
        instance.update({"resourceStatus": {"scheduling": ends}})
    engine.set_status(instance, "RUNNING")


def remove(engine: Engine, instance: Instance, spared: list[Resource] | None = None) -> None:
    if not engine.exists(instance):
        return
    disks.release(engine, instance, spared)
    engine.remove(instance)
    if instance.group:
        instance.group.members.remove(instance)
    if engine.cloud.workers and instance.is_tpu:
        engine.cloud.workers.discard(instance)


def _require_allowed(engine: Engine, path: str, body: Json) -> None:
    external = any(each.get("accessConfigs") for each in body["networkInterfaces"])
    if external and (constraint := "compute.vmExternalIpAccess") in engine.constraints:
        raise errors.against_policy(constraint, f"Add instance {path} to the constraint to use external IP.")
    secure = body.get("shieldedInstanceConfig", {}).get("enableSecureBoot")
    if not secure and (constraint := "compute.requireShieldedVm") in engine.constraints:
        raise errors.against_policy(constraint, "Secure Boot is not enabled.")


def _accelerators(engine: Engine, zone: str, machine: str) -> list[Json] | None:
    """A TPU VM shows its chips here, though nobody asked for them so."""
    if (shape := machines.shape_of_machine(machine)) is None:
        return None
    link = f"{LINKS}{engine.root}/zones/{zone}/acceleratorTypes/{last_part(machine).partition('-')[0]}"
    return [{"acceleratorType": link, "acceleratorCount": shape.chips}]


def _with_server_defaults(engine: Engine, zone: str, body: Json) -> Json:
    scheduling = body.get("scheduling", {})
    spot = scheduling.get("provisioningModel") == "SPOT"
    defaults = {"onHostMaintenance": "MIGRATE", "provisioningModel": "STANDARD"}
    scheduling = defaults | {"automaticRestart": not spot, "preemptible": spot} | scheduling
    if duration := seconds(scheduling.get("maxRunDuration")):
        scheduling["maxRunDuration"] = {"seconds": str(duration), "nanos": 0}
    accounts = [
        account | {"email": _DEFAULT_ACCOUNT} if account.get("email") == "default" else account
        for account in body.get("serviceAccounts", ())
    ]
    interfaces = [_interface(engine, zone, *each) for each in enumerate(body["networkInterfaces"])]
    return merged(
        {"canIpForward": False, "deletionProtection": False} | body,
        {
            "machineType": f"{LINKS}{engine.root}/zones/{zone}/machineTypes/{last_part(body['machineType'])}",
            "guestAccelerators": _accelerators(engine, zone, body["machineType"]),
            "scheduling": scheduling,
            "serviceAccounts": accounts or None,
            "networkInterfaces": interfaces,
            "metadata": metadata_block(metadata_values(body.get("metadata", {}))),
            "tags": body.get("tags", {}) | {"fingerprint": fingerprint()},
            "labels": body.get("labels") or None,
            "labelFingerprint": fingerprint(),
            "fingerprint": fingerprint(),
            "cpuPlatform": "AMD Genoa",
            "startRestricted": False,
            "satisfiesPzi": False,
            "resourceStatus": {"scheduling": {}},
            "params": None,  # never returned
        },
    )


def _interface(engine: Engine, zone: str, index: int, given: Json) -> Json:
    network = given.get("network", "global/networks/default")
    subnetwork = given.get("subnetwork", f"regions/{region_of(zone)}/subnetworks/{last_part(network)}")
    defaults = {"kind": "compute#accessConfig", "type": "ONE_TO_ONE_NAT", "networkTier": "PREMIUM"}
    access = [
        defaults | each | {"natIP": _address(engine, zone, each, "natIP")}
        for each in given.get("accessConfigs", ())
    ]
    return merged(
        {"kind": "compute#networkInterface", "stackType": "IPV4_ONLY"} | given,
        {
            "name": f"nic{index}",
            "network": LINKS + engine.path_of(network),
            "subnetwork": LINKS + engine.path_of(subnetwork),
            "networkIP": _address(engine, zone, given, "networkIP"),
            "accessConfigs": access or None,
            "fingerprint": fingerprint(),
        },
    )


def _address(engine: Engine, zone: str, given: Json, field: str) -> str:
    if field in given and given[field] not in engine.static_addresses(zone):
        why = "The specified IP address was not found: it must be a static address in the region."
        raise errors.invalid(f"resource.networkInterfaces.{field}", given[field], why)
    return str(given.get(field, LOOPBACK))
