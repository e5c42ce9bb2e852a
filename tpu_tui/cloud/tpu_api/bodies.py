"""The Cloud TPU API's create requests, from a blueprint and back. It needs no network and no slow import."""

from datetime import UTC, datetime, timedelta

from tpu_tui.cloud.changes import Blueprint, Deadline, Queueing
from tpu_tui.cloud.tpu_api import alpha, specs
from tpu_tui.cloud.tpu_api.commands import reservation_host_of
from tpu_tui.cloud.tpu_api.specs import Spec, pruned
from tpu_tui.model import FLEX_START, Json, split_type


def specs_of(blueprint: Blueprint, project: str) -> list[Spec]:
    """One for each zone."""
    return [_spec(blueprint, project, zone) for zone in blueprint.zones]


def blueprint_of(spec: Spec) -> Blueprint:
    """What a spec asks for, less the SSH keys that logins have added."""
    node = spec.nodes[0]
    network, account = node.get("networkConfig", {}), node.get("serviceAccount", {})
    terms = node.get("schedulingConfig", {}) if spec.kind == "node" else spec.body
    reservation = terms.get("reservationName", "")
    return Blueprint(
        name=spec.name,
        zones=(spec.zone,),
        accelerator_type=spec.accelerator_type,
        topology=node.get("acceleratorConfig", {}).get("topology", ""),
        runtime_version=spec.runtime_version,
        scheduling=spec.scheduling,
        network=network.get("network", ""),
        subnetwork=network.get("subnetwork", ""),
        external_ips=bool(network.get("enableExternalIps")),
        address_range=node.get("cidrBlock", ""),
        nic_queues=network.get("queueCount", 0),
        tags=tuple(node.get("tags", ())),
        labels=node.get("labels", {}),
        metadata={key: value for key, value in node.get("metadata", {}).items() if key != "ssh-keys"},
        service_account=account.get("email", ""),
        scopes=tuple(account.get("scope", ())),
        data_disks=specs.editable(node).disks,
        description=node.get("description", ""),
        secure_boot=node.get("shieldedInstanceConfig", {}).get("enableSecureBoot", False),
        boot_disk_key=node.get("bootDiskConfig", {}).get("customerEncryptionKey", {}).get("kmsKeyName", ""),
        queueing=_queueing_of(spec) if spec.kind == "queued_resource" else None,
        max_run_duration=_duration_of(spec.body.get("runDuration", {}).get("maxRunDuration")),
        reservation="" if reservation.endswith("/-") else reservation,
        reservation_bound=terms.get("provisioningModel") == alpha.RESERVATION_BOUND_MODEL,
        boot_disk_gb=int(node.get("bootDiskConfig", {}).get("diskSizeGb", 0)),
    )


def _spec(blueprint: Blueprint, project: str, zone: str) -> Spec:
    if blueprint.queueing:
        request = _request(blueprint, blueprint.queueing, project, zone)
        return Spec("queued_resource", zone, blueprint.name, request, alpha=alpha.needs_alpha(request))
    node = _node(blueprint)
    if blueprint.scheduling != "on-demand":
        node["schedulingConfig"] = {blueprint.scheduling: True}
    if blueprint.reservation:
        node["schedulingConfig"] |= _reservation(blueprint, project, zone)
    return Spec("node", zone, blueprint.name, node, alpha=alpha.needs_alpha(node))


def _reservation(blueprint: Blueprint, project: str, zone: str) -> Json:
    name = blueprint.reservation
    path = name if "/" in name else f"projects/{project}/locations/{zone}/reservations/{name}"
    bound = {"provisioningModel": alpha.RESERVATION_BOUND_MODEL} if blueprint.reservation_bound else {}
    return {"reservationName": path} | bound


def _node(blueprint: Blueprint) -> Json:
    node = {
        **_accelerator(blueprint),
        "runtimeVersion": blueprint.runtime_version,
        "networkConfig": {
            "network": blueprint.network,
            "subnetwork": blueprint.subnetwork,
            "enableExternalIps": blueprint.external_ips,
            "queueCount": blueprint.nic_queues,
        },
        "cidrBlock": blueprint.address_range,
        "description": blueprint.description,
        "tags": list(blueprint.tags),
        "labels": blueprint.labels,
        "metadata": blueprint.metadata,
        "serviceAccount": {"email": blueprint.service_account, "scope": list(blueprint.scopes)},
        "dataDisks": [
            {"sourceDisk": disk.source, "mode": "READ_ONLY" if disk.read_only else ""}
            for disk in blueprint.data_disks
        ],
        "shieldedInstanceConfig": {"enableSecureBoot": blueprint.secure_boot},
        "bootDiskConfig": {
            "customerEncryptionKey": {"kmsKeyName": blueprint.boot_disk_key},
            "diskSizeGb": str(blueprint.boot_disk_gb or ""),
        },
    }
    return dict(pruned(node))


def _accelerator(blueprint: Blueprint) -> Json:
    if not blueprint.topology:
        return {"acceleratorType": blueprint.accelerator_type}
    family = split_type(blueprint.accelerator_type)[0]
    name = "V5LITE_POD" if family == "v5litepod" else family.upper()
    return {"acceleratorConfig": {"type": name, "topology": blueprint.topology}}


def _request(blueprint: Blueprint, queueing: Queueing, project: str, zone: str) -> Json:
    wanted: Json = {"parent": f"projects/{project}/locations/{zone}"}
    if queueing.slices > 1:
        wanted["multisliceParams"] = pruned(
            {"nodeCount": queueing.slices, "nodeIdPrefix": queueing.node_name}
        )
    else:
        wanted["nodeId"] = queueing.node_name or blueprint.name
    body: Json = {"tpu": {"nodeSpec": [wanted | {"node": _node(blueprint)}]}}
    if blueprint.scheduling == "spot":
        body["spot"] = {}
    if blueprint.scheduling == FLEX_START:
        body["provisioningModel"] = alpha.FLEX_START_MODEL
    if blueprint.max_run_duration:
        body["runDuration"] = {"maxRunDuration": _seconds(blueprint.max_run_duration)}
    if blueprint.reservation:
        body |= _reservation(blueprint, project, zone)
    elif blueprint.scheduling == "reserved":
        kind, host = queueing.reservation_host or ("project", project)
        body["reservationName"] = f"{kind}s/{host}/locations/{zone}/reservations/-"
    if queueing.guaranteed:
        body["guaranteed"] = {"minDuration": _seconds(queueing.min_duration)} if queueing.min_duration else {}
    if policy := _policy(queueing.valid_after, queueing.valid_until):
        body["queueingPolicy"] = policy
    return body


def _policy(after: Deadline | None, until: Deadline | None) -> Json:
    """The API takes one constraint, so a start with an end becomes an interval."""
    if after and until:
        now = datetime.now(UTC)
        start, end = (now + each if isinstance(each, timedelta) else each for each in (after, until))
        return {"validInterval": {"startTime": _timestamp(start), "endTime": _timestamp(end)}}
    edge, deadline = ("validAfter", after) if after else ("validUntil", until)
    if isinstance(deadline, timedelta):
        return {f"{edge}Duration": _seconds(deadline)}
    return {f"{edge}Time": _timestamp(deadline)} if deadline else {}


def _queueing_of(spec: Spec) -> Queueing:
    wanted, policy = spec.body["tpu"]["nodeSpec"][0], spec.body.get("queueingPolicy", {})
    node_name = wanted.get("nodeId") or wanted.get("multisliceParams", {}).get("nodeIdPrefix", "")
    host = reservation_host_of(spec.body.get("reservationName", ""))
    is_own = host == reservation_host_of(f"{wanted.get('parent')}/reservations/-")
    return Queueing(
        slices=len(spec.node_names),
        node_name="" if node_name == spec.name else node_name,
        valid_after=_deadline_of(policy, "validAfter", "startTime"),
        valid_until=_deadline_of(policy, "validUntil", "endTime"),
        guaranteed="guaranteed" in spec.body,
        min_duration=_duration_of(spec.body.get("guaranteed", {}).get("minDuration")),
        reservation_host=None if is_own else host,
    )


def _deadline_of(policy: Json, edge: str, interval_edge: str) -> Deadline | None:
    moment = policy.get(f"{edge}Time") or policy.get("validInterval", {}).get(interval_edge)
    return datetime.fromisoformat(moment) if moment else _duration_of(policy.get(f"{edge}Duration"))


def _duration_of(seconds: str | None) -> timedelta | None:
    return timedelta(seconds=float(seconds.removesuffix("s"))) if seconds else None


def _seconds(duration: timedelta) -> str:
    return f"{round(duration.total_seconds(), 3):.15g}s"


def _timestamp(moment: datetime) -> str:
    """To the millisecond, which is as fine as gcloud goes."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
