"""The rules that a create must meet, and the settings that the server adds to it."""

import ipaddress
import re
import time
from datetime import datetime

from tpu_tui.sim.catalog import RUNTIMES, offered, shape_of
from tpu_tui.sim.records import PROJECT_NUMBER, Json, invalid, timestamp

LONGEST_FLEX_START = 7 * 24 * 3600
_FLEX_FAMILIES = ("v5litepod", "v5p", "v6e")
_MODELS = ("STANDARD", "SPOT", "RESERVATION_BOUND", "FLEX_START")
_DEFAULT_SCOPES = (
    "devstorage.read_write",
    "logging.write",
    "service.management",
    "servicecontrol",
    "cloud-platform",
    "pubsub",
)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.~+%-]+", name):
        raise invalid(f"Invalid resource id {name!r}: it must match ^[A-Za-z0-9_.~+%-]+$")


def check_node(spec: Json, zone: str, families: tuple[str, ...]) -> None:
    if ("acceleratorType" in spec) == ("acceleratorConfig" in spec):
        raise invalid("Exactly one of accelerator_type and accelerator_config must be set.")
    if shape_of(spec) not in offered(families):
        asked = spec.get("acceleratorType") or spec["acceleratorConfig"]
        raise invalid(f'Accelerator type "{asked}" is not available in zone "{zone}".')
    if spec.get("runtimeVersion") not in RUNTIMES:
        raise invalid(
            f'Runtime version "{spec.get("runtimeVersion", "")}" is not available in zone "{zone}".'
        )
    if "networkConfig" in spec and "networkConfigs" in spec:
        raise invalid("Only one of network_config and network_configs may be set.")
    scheduling = spec.get("schedulingConfig", {})
    if len(scheduling.keys() & {"preemptible", "reserved", "spot"}) > 1:
        raise invalid("Only one of preemptible, reserved and spot may be set.")
    _check_model(scheduling)
    if "reservationName" in scheduling and scheduling.keys() & {"preemptible", "spot"}:
        raise invalid("A spot or preemptible node cannot use a reservation.")
    if len(spec.get("description", "")) > 512:
        raise invalid("The description is longer than 512 characters.")
    if "cidrBlock" in spec and _prefix_length(spec["cidrBlock"]) != 29:
        raise invalid(f'The CIDR block "{spec["cidrBlock"]}" must be a /29 block.')


def check_queued(spec: Json, name: str, zone: str, families: tuple[str, ...], parents: list[str]) -> None:
    node_specs = spec.get("tpu", {}).get("nodeSpec")
    if not node_specs:
        raise invalid("A queued resource needs a node spec.")
    if "spot" in spec and ("guaranteed" in spec or "reservationName" in spec):
        raise invalid("A spot queued resource can be neither guaranteed nor reserved.")
    _check_model(spec)
    _check_flex_start(spec)
    for node_spec in node_specs:
        if node_spec.get("parent") not in parents:
            raise invalid(f"The parent of a node spec must be {parents[0]}.")
        if "multisliceParams" in node_spec:
            if "nodeId" in node_spec:
                raise invalid("Only one of node_id and multislice_params may be set.")
            if node_spec["multisliceParams"].get("nodeCount", 0) < 2:
                raise invalid("The node count of a multislice request must be greater than 1.")
        check_node(node_spec.get("node", {}), zone, families)
    for node_name in node_specs_by_name(spec, name):
        check_name(node_name)


def label_objection(labels: dict[str, str]) -> str | None:
    if len(labels) > 64:
        return "A resource can have at most 64 labels."
    for key, value in labels.items():
        if not (key[:1].isalpha() and _fits_a_label(key) and _fits_a_label(value)):
            return (
                f"The label '{key}={value}' violates format constraints: at most 63 lowercase letters, "
                "digits, underscores and dashes, and a key starts with a letter."
            )
    return None


def scheduling_of(queued: Json) -> Json:
    """What a request's tier becomes on nodes that are made now."""
    model, reservation = queued.get("provisioningModel"), queued.get("reservationName", "")
    if model == "FLEX_START":
        return {"provisioningModel": model, "terminationTimestamp": timestamp(seconds=_run_seconds(queued))}
    if reservation and not reservation.endswith("/-"):
        return {"reserved": True, "reservationName": reservation}
    if reservation or queued.get("guaranteed", {}).get("reserved"):
        return {"reserved": True}
    return {"spot": True} if "spot" in queued or model == "SPOT" else {}


def node_specs_by_name(queued: Json, name: str) -> dict[str, Json]:
    nodes = {}
    for spec in queued.get("tpu", {}).get("nodeSpec", ()):
        if slices := spec.get("multisliceParams"):
            for index in range(slices["nodeCount"]):
                nodes[f"{slices.get('nodeIdPrefix', name)}-{index}"] = spec["node"] | {"multisliceNode": True}
        else:
            nodes[spec.get("nodeId", name)] = spec["node"]
    return nodes


def validity(queued: Json) -> tuple[float, float]:
    """The times between which a request made now may be granted."""
    policy = queued.get("queueingPolicy", {})
    interval = policy.get("validInterval", {})

    def moment(side: str, edge: str, default: float) -> float:
        if duration := policy.get(f"valid{side}Duration"):
            return time.time() + _seconds(duration)
        text = policy.get(f"valid{side}Time") or interval.get(edge)
        return datetime.fromisoformat(text).timestamp() if text else default

    try:
        return moment("After", "startTime", 0), moment("Until", "endTime", float("inf"))
    except ValueError as error:
        raise invalid(f"Invalid value at 'queued_resource.queueing_policy': {error}") from None


def with_server_defaults(spec: Json, project: str, zone: str) -> Json:
    def full_paths(config: Json) -> Json:
        network = config.get("network", "default")
        subnetwork = config.get("subnetwork", network.rpartition("/")[2])
        region = zone.rpartition("-")[0]
        return config | {
            "network": _under(f"projects/{project}/global/networks", network),
            "subnetwork": _under(f"projects/{project}/regions/{region}/subnetworks", subnetwork),
        }

    node: Json = {"cidrBlock": "127.0.0.0/20", "schedulingConfig": {}, "shieldedInstanceConfig": {}} | spec
    if shape := shape_of(spec):
        node = {"acceleratorType": shape.type, "acceleratorConfig": shape.config} | node
    if "networkConfigs" in spec:
        node["networkConfigs"] = [full_paths(config) for config in spec["networkConfigs"]]
    else:
        node["networkConfig"] = full_paths(spec.get("networkConfig", {}))
    node["serviceAccount"] = {
        "email": f"{PROJECT_NUMBER}-compute@developer.gserviceaccount.com",
        "scope": [f"https://www.googleapis.com/auth/{scope}" for scope in _DEFAULT_SCOPES],
    } | spec.get("serviceAccount", {})
    return node


def _check_model(settings: Json) -> None:
    model = settings.get("provisioningModel")
    if model not in (None, *_MODELS):
        raise invalid(f"Invalid value at 'provisioning_model' (enum), {model!r}")
    if "spot" in settings and model not in (None, "SPOT"):
        raise invalid(f"Spot cannot be combined with the provisioning model {model}.")


def _check_flex_start(queued: Json) -> None:
    if queued.get("provisioningModel") != "FLEX_START":
        if "runDuration" in queued:
            raise invalid("A run duration needs the provisioning model FLEX_START.")
        return
    if "reservationName" in queued or "guaranteed" in queued:
        raise invalid("A flex-start request can be neither guaranteed nor reserved.")
    if not 0 < _run_seconds(queued) <= LONGEST_FLEX_START:
        raise invalid("The run duration must be positive, and at most 7 days.")
    for node_spec in queued["tpu"]["nodeSpec"]:
        shape = shape_of(node_spec.get("node", {}))
        if shape and shape.family.name not in _FLEX_FAMILIES:
            raise invalid(f"Flex-start is not supported for {shape.type}.")


def _run_seconds(queued: Json) -> float:
    limit = queued.get("runDuration", {})
    try:
        if "terminationTime" in limit:
            return datetime.fromisoformat(limit["terminationTime"]).timestamp() - time.time()
        return _seconds(limit.get("maxRunDuration", f"{LONGEST_FLEX_START}s"))
    except ValueError as error:
        raise invalid(f"Invalid value at 'queued_resource.run_duration': {error}") from None


def _seconds(duration: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?s", duration):
        raise ValueError(f"{duration!r} is not a number of seconds that ends in 's'")
    return float(duration[:-1])


def _fits_a_label(text: str) -> bool:
    return text == text.lower() and re.fullmatch(r"[\w-]{0,63}", text) is not None


def _under(parent: str, name: str) -> str:
    return name if "/" in name else f"{parent}/{name}"


def _prefix_length(block: str) -> int | None:
    try:
        return ipaddress.IPv4Network(block).prefixlen
    except ValueError:
        return None
