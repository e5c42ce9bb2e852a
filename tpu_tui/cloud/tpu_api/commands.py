"""The gcloud command that makes a change."""

import copy
import re
from collections.abc import Iterator
from typing import Any, cast

from tpu_tui.cloud.changes import Change, Edit, Gcloud, ReservationHost, field_paths, list_flag, value_flag
from tpu_tui.cloud.tpu_api.alpha import nodes_of
from tpu_tui.model import Json

_GA_TOPOLOGY_TYPES = ("V2", "V3", "V4")
_ALPHA_TOPOLOGY_TYPES = ("V5LITE_POD", "V6E")  # a V5P topology alone leaves its line commented out, as ever
_QUEUEING_FLAGS = {
    "validUntilDuration": "--valid-until-duration",
    "validUntilTime": "--valid-until-time",
    "validAfterDuration": "--valid-after-duration",
    "validAfterTime": "--valid-after-time",
}


def gcloud_line(change: Change, project: str) -> Gcloud:
    group = "tpu-vm" if change.kind == "node" else "queued-resources"
    alpha = _needs_gcloud_alpha(change.body)
    argv = ["gcloud", *(["alpha"] if alpha else []), "compute", "tpus", group, change.verb, change.ref.name]
    argv += [f"--project={project}", f"--zone={change.ref.zone}"]
    if change.verb == "delete":
        argv += ["--force", "--quiet"] if change.force else ["--quiet"]
    if change.verb == "update":
        argv += _update_flags(change.edit)
    # Each flag takes its field out of this copy, so whatever remains has no flag.
    rest = copy.deepcopy(change.body)
    if change.verb == "create" and change.kind == "node":
        argv += _node_flags(rest, queued=False, alpha=alpha)
    elif change.verb == "create":
        argv += _queued_flags(rest, alpha=alpha)
    return Gcloud(argv, list(field_paths(rest)))


def _needs_gcloud_alpha(body: Json) -> bool:
    terms = body.get("schedulingConfig", body)
    reservation = terms.get("reservationName")
    named = bool(reservation) and not reservation_host_of(reservation)
    types = {node.get("acceleratorConfig", {}).get("type") for node in nodes_of(body)}
    return named or "provisioningModel" in terms or not types.isdisjoint(_ALPHA_TOPOLOGY_TYPES)


def _update_flags(edit: Edit) -> Iterator[str]:
    """One command attaches or detaches one disk at most."""
    yield from list_flag("--update-labels", (f"{key}={value}" for key, value in edit.labels.items()))
    yield from list_flag("--remove-labels", edit.remove_labels)
    yield from list_flag("--update-metadata", (f"{key}={value}" for key, value in edit.metadata.items()))
    yield from list_flag("--remove-metadata", edit.remove_metadata)
    if edit.description is not None:
        yield f"--description={edit.description}"
    for disk in edit.attach:
        mode = "read-only" if disk.read_only else "read-write"
        yield from list_flag("--attach-disk", [f"source={disk.source}", f"mode={mode}"])
    yield from (f"--detach-disk={source}" for source in edit.detach)


def _term_flags(terms: Json) -> Iterator[str]:
    """What only `gcloud alpha` can ask of a node's scheduling, or of a request."""
    if model := terms.pop("provisioningModel", ""):
        yield f"--provisioning-model={model.lower().replace('_', '-')}"
    yield from value_flag(terms.get("runDuration", {}), "maxRunDuration", "--max-run-duration")
    yield from value_flag(terms, "reservationName", "--reservation")


def _node_flags(node: Json, *, queued: bool, alpha: bool) -> Iterator[str]:
    family = node.get("acceleratorConfig", {}).get("type")
    if family in _GA_TOPOLOGY_TYPES or (family and alpha):
        yield f"--type={node['acceleratorConfig'].pop('type').lower().replace('_', '')}"
        yield from value_flag(node["acceleratorConfig"], "topology", "--topology")
    yield from value_flag(node, "acceleratorType", "--accelerator-type")
    yield from value_flag(node, "runtimeVersion", "--runtime-version" if queued else "--version")
    network = node.get("networkConfig", {})
    if not queued:
        scheduling = node.get("schedulingConfig", {})
        yield from (f"--{how}" for how in ("spot", "preemptible", "reserved") if scheduling.pop(how, False))
        yield from _term_flags(scheduling)
        yield from value_flag(network, "queueCount", "--queue-count")
    if network.get("network") == "default":
        del network["network"]
    yield from value_flag(network, "network", "--network")
    yield from value_flag(network, "subnetwork", "--subnetwork")
    if not network.pop("enableExternalIps", False):
        yield "--internal-ips"
    yield from value_flag(node, "cidrBlock", "--range")
    yield from value_flag(node, "description", "--description")
    yield from list_flag("--tags", node.pop("tags", []))
    for name in ("labels", "metadata"):
        yield from list_flag(f"--{name}", (f"{key}={value}" for key, value in node.pop(name, {}).items()))
    yield from value_flag(node.get("serviceAccount", {}), "email", "--service-account")
    yield from list_flag("--scopes", node.get("serviceAccount", {}).pop("scope", []))
    for disk in node.get("dataDisks", []):
        mode = ["mode=read-only"] if disk.pop("mode", "") == "READ_ONLY" else []
        yield from list_flag("--data-disk", [f"source={disk.pop('sourceDisk', '')}", *mode])
    if node.get("shieldedInstanceConfig", {}).pop("enableSecureBoot", False):
        yield "--shielded-secure-boot"
    if key := node.get("bootDiskConfig", {}).get("customerEncryptionKey", {}).pop("kmsKeyName", ""):
        yield from list_flag("--boot-disk", [f"kms-key={key}"])


def _queued_flags(request: Json, *, alpha: bool) -> Iterator[str]:
    wanted = request["tpu"]["nodeSpec"][0]
    parent = wanted.pop("parent")
    yield from value_flag(wanted, "nodeId", "--node-id")
    yield from value_flag(wanted.get("multisliceParams", {}), "nodeCount", "--node-count")
    yield from value_flag(wanted.get("multisliceParams", {}), "nodeIdPrefix", "--node-prefix")
    yield from _node_flags(wanted["node"], queued=True, alpha=alpha)
    if "spot" in request:  # in alpha, --spot alone also asks for the standard model
        yield "--provisioning-model=spot" if alpha else "--spot"
    if "guaranteed" in request:
        yield "--guaranteed"
    yield from value_flag(request.get("guaranteed", {}), "minDuration", "--min-duration")
    # In alpha, --reserved sets another field, so there the project is named as the host.
    if request.get("reservationName") == f"{parent}/reservations/-" and not alpha:
        del request["reservationName"]
        yield "--reserved"
    elif host := reservation_host_of(request.get("reservationName", "")):
        del request["reservationName"]
        yield f"--reservation-host-{host.kind}={host.id}"
    yield from _term_flags(request)
    interval = request.get("queueingPolicy", {}).get("validInterval", {})
    if interval.get("startTime") and interval.get("endTime"):  # gcloud makes an interval only of both
        yield from value_flag(interval, "startTime", "--valid-after-time")
        yield from value_flag(interval, "endTime", "--valid-until-time")
    for key, flag in _QUEUEING_FLAGS.items():
        yield from value_flag(request.get("queueingPolicy", {}), key, flag)


def reservation_host_of(reservation_name: str) -> ReservationHost | None:
    """Whose reserved capacity is meant. None for the name of one particular reservation."""
    match = re.fullmatch(
        r"(project|folder|organization)s/([^/]+)/locations/[^/]+/reservations/-", reservation_name
    )
    return ReservationHost(cast(Any, match[1]), match[2]) if match else None
