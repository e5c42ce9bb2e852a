"""What a user asks of a new TPU, by flag, form or preset, and the create request that it becomes."""

import ipaddress
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tpu_tui.cloud.tpu_api.specs import Spec, pruned
from tpu_tui.errors import BadInput
from tpu_tui.fleet.select import full_zones
from tpu_tui.model import INTERRUPTIBLE, SCHEDULINGS, Json, chip_count, counts_cores, split_type
from tpu_tui.ops.catalog import usual_runtime
from tpu_tui.settings import Settings
from tpu_tui.storage import config_file
from tpu_tui.text import parse_duration, suggestion
from tpu_tui.tomlfile import checked_table, one_of

_CONFIG_TYPES = {"v4": "V4", "v5p": "V5P", "v5litepod": "V5LITE_POD", "v6e": "V6E", "v2": "V2", "v3": "V3"}
_ANY_CASE = ("zone", "accelerator_type", "topology", "version", "scheduling")
_MAX_METADATA_FILE = 256 * 1024  # Compute Engine's limit for one value


class BadCreateOption(BadInput):
    """Names the setting at fault, so that the form can point to it."""

    def __init__(self, key: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.key = key


@dataclass(frozen=True)
class CreateOptions:
    """The field names are a preset's keys."""

    zone: str = ""
    accelerator_type: str = ""
    size: int = 0
    topology: str = ""
    version: str = ""
    scheduling: str = ""
    network: str = ""
    subnetwork: str = ""
    internal_ips: bool = False
    range: str = ""
    tags: tuple[str, ...] = ()
    labels: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    metadata_from_file: dict[str, str] = field(default_factory=dict)
    service_account: str = ""
    scopes: tuple[str, ...] = ()
    data_disks: tuple[str, ...] = ()
    description: str = ""
    shielded_secure_boot: bool = False
    boot_disk: str = ""
    queued: bool = False
    node_count: int = 0
    valid_until_duration: str = ""

    def given(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}

    def overlaid(self, top: "CreateOptions") -> "CreateOptions":
        """`top` wins, except that labels and metadata merge."""
        given = top.given()
        maps = {key: getattr(self, key) | value for key, value in given.items() if isinstance(value, dict)}
        base = self
        if top.size or top.accelerator_type:
            family = split_type(self.accelerator_type)[0]
            resized = f"{family}-{top.size}" if family and top.size else ""
            base = replace(self, accelerator_type=resized, size=0, topology="")
        return replace(base, **given | maps)


def preset(settings: Settings, name: str) -> CreateOptions:
    if name not in settings.presets:
        hint = suggestion(name, settings.presets) or "See those that exist: tpu-tui preset list"
        raise BadInput(f"There is no preset {name!r}.", hint.strip())
    types = {each.name: each.type for each in fields(CreateOptions)}
    values = checked_table(settings.presets[name], types, f"{config_file()}: presets.{name}")
    return CreateOptions(**values | {key: values[key].strip().lower() for key in _ANY_CASE if key in values})


def create_options_of(spec: Spec) -> CreateOptions:
    """The settings of an existing TPU, less what is its alone: its SSH keys and address range."""
    node = spec.nodes[0]
    network, account = node.get("networkConfig", {}), node.get("serviceAccount", {})
    key = node.get("bootDiskConfig", {}).get("customerEncryptionKey", {}).get("kmsKeyName")
    return CreateOptions(
        zone=spec.zone,
        accelerator_type=spec.accelerator_type,
        topology=node.get("acceleratorConfig", {}).get("topology", ""),
        version=spec.runtime_version,
        scheduling=spec.scheduling,
        network=network.get("network", ""),
        subnetwork=network.get("subnetwork", ""),
        internal_ips=not network.get("enableExternalIps"),
        tags=tuple(node.get("tags", ())),
        labels=node.get("labels", {}),
        metadata={name: value for name, value in node.get("metadata", {}).items() if name != "ssh-keys"},
        service_account=account.get("email", ""),
        scopes=tuple(account.get("scope", ())),
        data_disks=tuple(
            f"source={disk['sourceDisk']}" + (",mode=read-only" if disk.get("mode") == "READ_ONLY" else "")
            for disk in node.get("dataDisks", ())
        ),
        description=node.get("description", ""),
        shielded_secure_boot="shieldedInstanceConfig" in node,
        boot_disk=f"kms-key={key}" if key else "",
        queued=spec.kind == "queued_resource",
        node_count=len(spec.node_names) if len(spec.node_names) > 1 else 0,
        valid_until_duration=spec.body.get("queueingPolicy", {}).get("validUntilDuration", ""),
    )


def parse_list(text: str) -> tuple[str, ...]:
    """gcloud's list syntax: commas, or another separator announced as `^SEPARATOR^`."""
    announced = re.fullmatch(r"\^([^^]+)\^(.*)", text, re.DOTALL)
    separator, rest = announced.groups() if announced else (",", text)
    return tuple(item for item in rest.split(separator) if item)


def parse_map(text: str, key: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in parse_list(text)]
    for name, equals, _ in pairs:
        if not (name.strip() and equals):
            hint = "Write KEY=VALUE,KEY=VALUE. For commas in a value, pick another separator: ^;^a=1,2;b=3"
            raise BadCreateOption(key, f"{name!r} in {key.replace('_', '-')} is not KEY=VALUE.", hint)
    return {name.strip(): value for name, _, value in pairs}


def build_specs(name: str, wishes: CreateOptions, settings: Settings) -> tuple[list[Spec], list[str]]:
    """A spec for each zone, and notes on the choices made. It needs no network, so a form may call it."""
    if not re.fullmatch(r"[a-z]([a-z0-9_-]{0,61}[a-z0-9])?", name):
        hint = "Start with a lower-case letter; use letters, digits and hyphens, 63 at most."
        raise BadCreateOption("name", f"{name!r} cannot be a TPU's name.", hint)
    if not (zones := full_zones(wishes.zone or settings.zone)):
        raise BadCreateOption(
            "zone", "No zone is chosen.", "Add --zone, or run: tpu-tui config set zone ZONE"
        )
    accelerator = _accelerator_type(wishes, settings)
    scheduling, notes = one_of(wishes.scheduling or settings.scheduling, SCHEDULINGS, "scheduling"), []
    family, size = split_type(accelerator)
    if settings.on_demand_8_core and counts_cores(family) and size == 8 and scheduling in INTERRUPTIBLE:
        notes.append(f"On demand, not {scheduling}, because the on_demand_8_core setting is on.")
        scheduling = "on-demand"
    node = _node(wishes, accelerator, wishes.version or default_runtime(accelerator, settings))
    if wishes.queued:
        parents = {zone: f"projects/{settings.project}/locations/{zone}" for zone in zones}
        bodies = {zone: _queued(name, node, scheduling, wishes, parents[zone]) for zone in zones}
        return [Spec("queued_resource", zone, name, bodies[zone]) for zone in zones], notes
    for key in ("node_count", "valid_until_duration"):
        if getattr(wishes, key):
            raise BadCreateOption(
                key, f"--{key.replace('_', '-')} is only for queued resources.", "Add --queued."
            )
    node |= {} if scheduling == "on-demand" else {"schedulingConfig": {scheduling: True}}
    return [Spec("node", zone, name, node) for zone in zones], notes


def default_runtime(accelerator: str, settings: Settings) -> str:
    """The version setting goes with the family setting: another family's runtime would not boot."""
    applies = settings.version and settings.family in ("", split_type(accelerator)[0])
    return settings.version if applies else usual_runtime(accelerator)


def _accelerator_type(wishes: CreateOptions, settings: Settings) -> str:
    if wishes.accelerator_type:
        accelerator = re.sub("^v5e-", "v5litepod-", wishes.accelerator_type.strip().lower())
        if wishes.size not in (0, split_type(accelerator)[1]):
            raise BadCreateOption(
                "accelerator_type", f"{accelerator} is not of size {wishes.size}.", "Give just one."
            )
        return accelerator
    if wishes.size and settings.family:
        return f"{settings.family}-{wishes.size}"
    hint = "Add --accelerator-type, or add --size after: tpu-tui config set family v4"
    raise BadCreateOption("accelerator_type", "No accelerator type is chosen.", hint)


def _node(wishes: CreateOptions, accelerator: str, version: str) -> Json:
    if len(wishes.description) > 512:
        raise BadCreateOption("description", "The description is over 512 characters.", "Shorten it.")
    for key, value in wishes.labels.items():
        if (
            not re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", pair := f"{key}={value}")
            or pair != pair.lower()
        ):
            hint = "Use lower-case letters, digits, _ and -, 63 at most; a key starts with a letter."
            raise BadCreateOption("labels", f"{pair!r} cannot be a label.", hint)
    boot_disk = _keys(wishes.boot_disk, "boot_disk", "kms-key")
    node = {
        **(_topology(accelerator, wishes.topology) if wishes.topology else {"acceleratorType": accelerator}),
        "runtimeVersion": version,
        # As with gcloud, and unlike the API's own default, a TPU gets external addresses.
        "networkConfig": {
            "network": wishes.network or "default",
            "subnetwork": wishes.subnetwork,
            "enableExternalIps": not wishes.internal_ips,
        },
        "cidrBlock": wishes.range and _address_range(wishes.range),
        "description": wishes.description,
        "tags": list(wishes.tags),
        "labels": wishes.labels,
        "metadata": wishes.metadata | _read_files(wishes.metadata_from_file),
        "serviceAccount": {"email": wishes.service_account, "scope": list(wishes.scopes)},
        "dataDisks": [_data_disk(text) for text in wishes.data_disks],
        "shieldedInstanceConfig": {"enableSecureBoot": wishes.shielded_secure_boot},
        "bootDiskConfig": {"customerEncryptionKey": {"kmsKeyName": boot_disk.get("kms-key")}},
    }
    return dict(pruned(node))


def _queued(name: str, node: Json, scheduling: str, wishes: CreateOptions, parent: str) -> Json:
    if scheduling == "preemptible":
        raise BadCreateOption("scheduling", "A queued resource cannot be preemptible.", "Use --spot.")
    if wishes.node_count < 0:
        raise BadCreateOption(
            "node_count", f"{wishes.node_count} is not a number of slices.", "Give 2 or more."
        )
    naming = (
        {"multisliceParams": {"nodeCount": wishes.node_count}} if wishes.node_count > 1 else {"nodeId": name}
    )
    body: Json = {"tpu": {"nodeSpec": [{"parent": parent, **naming, "node": node}]}}
    if scheduling == "spot":
        body["spot"] = {}
    if scheduling == "reserved":
        body["reservationName"] = f"{parent}/reservations/-"
    if wishes.valid_until_duration:
        body["queueingPolicy"] = {
            "validUntilDuration": f"{int(parse_duration(wishes.valid_until_duration))}s"
        }
    return body


def _topology(accelerator: str, topology: str) -> Json:
    family, chips = split_type(accelerator)[0], chip_count(accelerator)
    shaped = re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}", topology) and family in _CONFIG_TYPES
    if not shaped or math.prod(map(int, topology.split("x"))) != chips:
        hint = f"Write it like 2x2x4, with sides that multiply to {chips}."
        raise BadCreateOption("topology", f"{topology!r} is not a topology of {accelerator}.", hint)
    return {"acceleratorConfig": {"type": _CONFIG_TYPES[family], "topology": topology}}


def _address_range(text: str) -> str:
    try:
        if ipaddress.IPv4Network(text).prefixlen == 29:
            return text
    except ValueError:
        pass
    raise BadCreateOption("range", f"{text!r} is not a /29 address range.", "Write it like 10.1.0.0/29.")


def _keys(text: str, key: str, required: str, *optional: str) -> dict[str, str]:
    values = parse_map(text, key)
    if text and (not values.get(required) or values.keys() - {required, *optional}):
        form = f"{required}=..." + "".join(f"[,{name}=...]" for name in optional)
        raise BadCreateOption(key, f"{text!r} does not describe a disk.", f"Write it as {form}")
    return values


def _data_disk(text: str) -> Json:
    disk = _keys(text or ",", "data_disks", "source", "mode")
    mode = one_of(disk.get("mode", "read-write"), ("read-write", "read-only"), "A data disk's mode")
    return {"sourceDisk": disk["source"], "mode": "READ_ONLY" if mode == "read-only" else ""}


def _read_files(paths: Mapping[str, str]) -> dict[str, str]:
    contents = {}
    for key, name in paths.items():
        path = Path(os.path.expanduser(name))
        try:
            if not path.is_file() or path.stat().st_size > _MAX_METADATA_FILE:
                raise OSError("it must be a file of at most 256 KB")
            contents[key] = path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise BadCreateOption(
                "metadata_from_file", f"Cannot read {name}: {error}.", "Check the path."
            ) from error
    return contents
