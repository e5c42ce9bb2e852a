"""A change to the cloud, from which both our API call and its gcloud command are derived."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

from tpu_tui.cloud.blueprint import ReservationHost
from tpu_tui.model import Json, Kind, Ref

_GA_TOPOLOGY_TYPES = ("V2", "V3", "V4")  # the others need `gcloud alpha`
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
    verb: Literal["create", "delete", "start", "stop"]
    kind: Kind
    ref: Ref
    body: Json = field(default_factory=dict)
    force: bool = False
    token: str = field(default="", compare=False)  # the same for every resend of one request

    def gcloud(self, project: str) -> Gcloud:
        group = "tpu-vm" if self.kind == "node" else "queued-resources"
        argv = ["gcloud", "compute", "tpus", group, self.verb, self.ref.name]
        argv += [f"--project={project}", f"--zone={self.ref.zone}"]
        if self.verb == "delete":
            argv += ["--force", "--quiet"] if self.force else ["--quiet"]
        # Each flag takes its field out of this copy, so whatever remains has no flag.
        rest = copy.deepcopy(self.body)
        if self.verb == "create":
            argv += _node_flags(rest, queued=False) if self.kind == "node" else _queued_flags(rest)
        return Gcloud(argv, list(_field_paths(rest)))


def _node_flags(node: Json, *, queued: bool) -> Iterator[str]:
    if node.get("acceleratorConfig", {}).get("type") in _GA_TOPOLOGY_TYPES:
        yield f"--type={node['acceleratorConfig'].pop('type').lower()}"
        yield from _value(node["acceleratorConfig"], "topology", "--topology")
    yield from _value(node, "acceleratorType", "--accelerator-type")
    yield from _value(node, "runtimeVersion", "--runtime-version" if queued else "--version")
    network = node.get("networkConfig", {})
    if not queued:
        scheduling = node.get("schedulingConfig", {})
        yield from (f"--{how}" for how in ("spot", "preemptible", "reserved") if scheduling.pop(how, False))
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


def _queued_flags(request: Json) -> Iterator[str]:
    wanted = request["tpu"]["nodeSpec"][0]
    parent = wanted.pop("parent")
    yield from _value(wanted, "nodeId", "--node-id")
    yield from _value(wanted.get("multisliceParams", {}), "nodeCount", "--node-count")
    yield from _value(wanted.get("multisliceParams", {}), "nodeIdPrefix", "--node-prefix")
    yield from _node_flags(wanted["node"], queued=True)
    yield from (f"--{tier}" for tier in ("spot", "guaranteed") if tier in request)
    yield from _value(request.get("guaranteed", {}), "minDuration", "--min-duration")
    if request.get("reservationName") == f"{parent}/reservations/-":
        del request["reservationName"]
        yield "--reserved"
    elif host := reservation_host_of(request.get("reservationName", "")):
        del request["reservationName"]
        yield f"--reservation-host-{host.kind}={host.id}"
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
