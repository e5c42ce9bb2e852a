"""A change to the cloud, from which both our API call and its gcloud command are derived."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

from tpu_tui.cloud.blueprint import ReservationHost
from tpu_tui.cloud.edit import Edit
from tpu_tui.cloud.tpu_api.alpha import nodes_of
from tpu_tui.model import Json, Kind, Ref

_GA_TOPOLOGY_TYPES = ("V2", "V3", "V4")
_ALPHA_TOPOLOGY_TYPES = ("V5LITE_POD", "V6E")  # a V5P topology alone leaves its line commented out, as ever
_QUEUEING_FLAGS = {
    "validUntilDuration": "--valid-until-duration",
    "validUntilTime": "--valid-until-time",
    "validAfterDuration": "--valid-after-duration",
    "validAfterTime": "--valid-after-time",
}


class Gcloud(NamedTuple):
    argv: list[str]
    inexpressible: list[str]  # the request's fields that no gcloud flag can set


@dataclass(frozen=True)
class Change:
    verb: Literal["create", "delete", "start", "stop", "update"]
    kind: Kind
    ref: Ref
    body: Json = field(default_factory=dict)
    force: bool = False
    token: str = field(default="", compare=False)  # the same for every resend of one request
    alpha: bool = False  # a create that only v2alpha1 takes
    edit: Edit = field(default_factory=Edit)  # of an update
    target_id: str = ""  # of the TPU that an update is for

    def gcloud(self, project: str) -> Gcloud:
        group = "tpu-vm" if self.kind == "node" else "queued-resources"
        alpha = _needs_gcloud_alpha(self.body)
        argv = ["gcloud", *(["alpha"] if alpha else []), "compute", "tpus", group, self.verb, self.ref.name]
        argv += [f"--project={project}", f"--zone={self.ref.zone}"]
        if self.verb == "delete":
            argv += ["--force", "--quiet"] if self.force else ["--quiet"]
        if self.verb == "update":
            argv += _update_flags(self.edit)
        # Each flag takes its field out of this copy, so whatever remains has no flag.
        rest = copy.deepcopy(self.body)
        if self.verb == "create" and self.kind == "node":
            argv += _node_flags(rest, queued=False, alpha=alpha)
        elif self.verb == "create":
            argv += _queued_flags(rest, alpha=alpha)
        return Gcloud(argv, list(_field_paths(rest)))


def _needs_gcloud_alpha(body: Json) -> bool:
    terms = body.get("schedulingConfig", body)
    reservation = terms.get("reservationName")
    named = bool(reservation) and not reservation_host_of(reservation)
    types = {node.get("acceleratorConfig", {}).get("type") for node in nodes_of(body)}
    return named or "provisioningModel" in terms or not types.isdisjoint(_ALPHA_TOPOLOGY_TYPES)


def _update_flags(edit: Edit) -> Iterator[str]:
    """One command attaches or detaches one disk at most."""
    yield from _items("--update-labels", (f"{key}={value}" for key, value in edit.labels.items()))
    yield from _items("--remove-labels", edit.remove_labels)
    yield from _items("--update-metadata", (f"{key}={value}" for key, value in edit.metadata.items()))
    yield from _items("--remove-metadata", edit.remove_metadata)
    if edit.description is not None:
        yield f"--description={edit.description}"
    for disk in edit.attach:
        mode = "read-only" if disk.read_only else "read-write"
        yield from _items("--attach-disk", [f"source={disk.source}", f"mode={mode}"])
    yield from (f"--detach-disk={source}" for source in edit.detach)


def _term_flags(terms: Json) -> Iterator[str]:
    """What only `gcloud alpha` can ask of a node's scheduling, or of a request."""
    if model := terms.pop("provisioningModel", ""):
        yield f"--provisioning-model={model.lower().replace('_', '-')}"
    yield from _value(terms.get("runDuration", {}), "maxRunDuration", "--max-run-duration")
    yield from _value(terms, "reservationName", "--reservation")


def _node_flags(node: Json, *, queued: bool, alpha: bool) -> Iterator[str]:
    family = node.get("acceleratorConfig", {}).get("type")
    if family in _GA_TOPOLOGY_TYPES or (family and alpha):
        yield f"--type={node['acceleratorConfig'].pop('type').lower().replace('_', '')}"
        yield from _value(node["acceleratorConfig"], "topology", "--topology")
    yield from _value(node, "acceleratorType", "--accelerator-type")
    yield from _value(node, "runtimeVersion", "--runtime-version" if queued else "--version")
    network = node.get("networkConfig", {})
    if not queued:
        scheduling = node.get("schedulingConfig", {})
        yield from (f"--{how}" for how in ("spot", "preemptible", "reserved") if scheduling.pop(how, False))
        yield from _term_flags(scheduling)
        yield from _value(network, "queueCount", "--queue-count")
    if network.get("network") == "default":
        del network["network"]
    yield from _value(network, "network", "--network")
    yield from _value(network, "subnetwork", "--subnetwork")
    if not network.pop("enableExternalIps", False):
        yield "--internal-ips"
    yield from _value(node, "cidrBlock", "--range")
    yield from _value(node, "description", "--description")
    yield from _items("--tags", node.pop("tags", []))
    for name in ("labels", "metadata"):
        yield from _items(f"--{name}", (f"{key}={value}" for key, value in node.pop(name, {}).items()))
    yield from _value(node.get("serviceAccount", {}), "email", "--service-account")
    yield from _items("--scopes", node.get("serviceAccount", {}).pop("scope", []))
    for disk in node.get("dataDisks", []):
        mode = ["mode=read-only"] if disk.pop("mode", "") == "READ_ONLY" else []
        yield from _items("--data-disk", [f"source={disk.pop('sourceDisk', '')}", *mode])
    if node.get("shieldedInstanceConfig", {}).pop("enableSecureBoot", False):
        yield "--shielded-secure-boot"
    if key := node.get("bootDiskConfig", {}).get("customerEncryptionKey", {}).pop("kmsKeyName", ""):
        yield from _items("--boot-disk", [f"kms-key={key}"])


def _queued_flags(request: Json, *, alpha: bool) -> Iterator[str]:
    wanted = request["tpu"]["nodeSpec"][0]
    parent = wanted.pop("parent")
    yield from _value(wanted, "nodeId", "--node-id")
    yield from _value(wanted.get("multisliceParams", {}), "nodeCount", "--node-count")
    yield from _value(wanted.get("multisliceParams", {}), "nodeIdPrefix", "--node-prefix")
    yield from _node_flags(wanted["node"], queued=True, alpha=alpha)
    if "spot" in request:  # in alpha, --spot alone also asks for the standard model
        yield "--provisioning-model=spot" if alpha else "--spot"
    if "guaranteed" in request:
        yield "--guaranteed"
    yield from _value(request.get("guaranteed", {}), "minDuration", "--min-duration")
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
        yield from _value(interval, "startTime", "--valid-after-time")
        yield from _value(interval, "endTime", "--valid-until-time")
    for key, flag in _QUEUEING_FLAGS.items():
        yield from _value(request.get("queueingPolicy", {}), key, flag)


def reservation_host_of(reservation_name: str) -> ReservationHost | None:
    """Whose reserved capacity is meant. None for the name of one particular reservation."""
    match = re.fullmatch(
        r"(project|folder|organization)s/([^/]+)/locations/[^/]+/reservations/-", reservation_name
    )
    return ReservationHost(cast(Any, match[1]), match[2]) if match else None


def _value(source: Json, key: str, flag: str) -> Iterator[str]:
    if value := source.pop(key, None):
        yield f"{flag}={value}"


def _items(flag: str, items: Iterable[str]) -> Iterator[str]:
    if values := list(items):
        yield f"{flag}={list_syntax(values)}"


def list_syntax(values: Sequence[str]) -> str:
    """gcloud splits on commas even inside quotes, unless `^SEPARATOR^` comes first."""
    text = "".join(values)
    if "," not in text and not text.startswith("^"):
        return ",".join(values)
    # No end of a numbered separator is also its start, so it cannot form across a value's edge.
    candidates = (*";|#~", *(f"<{number}>" for number in range(len(text))))
    separator = next(candidate for candidate in candidates if candidate not in text)
    return f"^{separator}^{separator.join(values)}"


def _field_paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _field_paths(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        yield from dict.fromkeys(found for item in value for found in _field_paths(item, path))
    elif value:
        yield path
