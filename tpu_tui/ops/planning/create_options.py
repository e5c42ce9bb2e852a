"""From what a user asks of a new TPU, by flag, form or preset, to a checked blueprint, and back."""

import ipaddress
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, get_args

from tpu_tui.cloud.changes import Blueprint, Queueing
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import blueprint_of, specs_of, usual_api
from tpu_tui.errors import BadInput
from tpu_tui.model import (
    FAMILIES,
    FLEX_START,
    INTERRUPTIBLE,
    SCHEDULINGS,
    Api,
    chip_count,
    counts_cores,
    split_type,
    type_of_chips,
)
from tpu_tui.ops.catalog import usual_runtime
from tpu_tui.ops.planning.create_capacity import (
    at_most_one,
    checked_name,
    is_reservation_bound,
    queueing_of,
    require_schedulable,
    reservation_of,
    run_duration,
    scheduling_of,
)
from tpu_tui.ops.planning.create_fields import FIELDS, CreateOptions
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_gigabytes, parse_map
from tpu_tui.ops.planning.tpu_values import (
    MAX_METADATA_VALUE,
    checked_description,
    checked_labels,
    parse_disk,
)
from tpu_tui.settings import Settings, full_zones
from tpu_tui.storage import config_file
from tpu_tui.text import suggestion
from tpu_tui.tomlfile import checked_table, one_of

_ANY_CASE = ("zone", "accelerator_type", "topology", "version", "scheduling", "api")
_LARGEST_SIZE = 32768  # well above the largest slice sold, v5p-12288
_MOST_NIC_QUEUES = 128


def preset(settings: Settings, name: str) -> CreateOptions:
    if name not in settings.presets:
        hint = suggestion(name, settings.presets) or "See those that exist: tpu-tui preset list"
        raise BadInput(f"There is no preset {name!r}.", hint.strip())
    types = {key: field.type for key, field in FIELDS.items()}
    values = checked_table(settings.presets[name], types, f"{config_file()}: presets.{name}")
    return CreateOptions(**values | {key: values[key].strip().lower() for key in _ANY_CASE if key in values})


def build_specs(name: str, wishes: CreateOptions, settings: Settings) -> tuple[list[Spec], list[str]]:
    """A spec for each type and zone, and notes on the choices made. It needs no network."""
    if wishes.version and len(set(map(usual_runtime, wishes.types))) > 1:
        message = f"No one runtime suits all of {', '.join(wishes.types)}."
        raise BadCreateOption("version", message, "Leave --version out, and each gets its usual one.")
    specs: list[Spec] = []
    notes: list[str] = []
    for accelerator in wishes.types or ("",):
        blueprint, more = build_blueprint(name, replace(wishes, accelerator_type=accelerator), settings)
        specs += specs_of(blueprint, settings.project)
        notes += more
    return specs, list(dict.fromkeys(notes))


def create_options_of(spec: Spec) -> CreateOptions:
    return preset_of(blueprint_of(spec))


def build_blueprint(name: str, asked: CreateOptions, settings: Settings) -> tuple[Blueprint, list[str]]:
    """What was asked for, checked and filled in from the settings, and notes on the choices made."""
    checked_name(name, "name")
    options = normalized(asked)
    if not (zones := full_zones(options.zone or settings.zone)):
        raise BadCreateOption(
            "zone", "No zone is chosen.", "Add --zone, or run: tpu-tui config set zone ZONE"
        )
    accelerator = _accelerator_type(options, settings)
    scheduling = options.scheduling or one_of(settings.scheduling, SCHEDULINGS, "scheduling")
    notes = ["Spot, which has replaced the best-effort tier."] if asked.best_effort else []
    family, size = split_type(accelerator)
    if settings.on_demand_8_core and counts_cores(family) and size == 8 and scheduling in INTERRUPTIBLE:
        notes = [f"On demand, not {scheduling}, because the on_demand_8_core setting is on."]
        scheduling = "on-demand"
    if not 0 <= options.queue_count <= _MOST_NIC_QUEUES:
        message = f"{options.queue_count} is not a number of network queues."
        raise BadCreateOption("queue_count", message, f"Give 1 to {_MOST_NIC_QUEUES}.")
    api = _api(options, accelerator)
    require_schedulable(accelerator, scheduling, api)
    if api == "tpu" and scheduling == FLEX_START:  # only a queued resource can ask for it there
        options = replace(options, queued=True)
    blueprint = Blueprint(
        name=name,
        zones=zones,
        accelerator_type=accelerator,
        topology=_topology(accelerator, options.topology),
        runtime_version=options.version or (default_runtime(accelerator, settings) if api == "tpu" else ""),
        scheduling=scheduling,
        network=options.network or "default",
        subnetwork=options.subnetwork,
        external_ips=not options.internal_ips,  # as with gcloud, and unlike the API's own default
        address_range=_address_range(options.range),
        nic_queues=options.queue_count,
        tags=options.tags,
        labels=checked_labels(options.labels, "labels"),
        metadata=options.metadata | read_files(options.metadata_from_file),
        service_account=options.service_account,
        scopes=options.scopes,
        data_disks=tuple(parse_disk(text, "data_disks") for text in options.data_disks),
        description=checked_description(options.description),
        secure_boot=options.shielded_secure_boot,
        boot_disk_key=_boot_disk_key(options.boot_disk),
        queueing=queueing_of(options, scheduling),
        api=api,
        max_run_duration=run_duration(options, scheduling, api),
        reservation=reservation_of(options, zones),
        reservation_bound=is_reservation_bound(options),
        boot_disk_gb=_boot_disk_gb(options.boot_disk_size),
    )
    return blueprint, notes


def preset_of(blueprint: Blueprint) -> CreateOptions:
    """A TPU's settings, less what is its alone: its names, its address range and its dates."""
    return CreateOptions(
        zone=",".join(blueprint.zones),
        accelerator_type=blueprint.accelerator_type,
        topology=blueprint.topology,
        version=blueprint.runtime_version,
        scheduling=blueprint.scheduling,
        network=blueprint.network,
        subnetwork=blueprint.subnetwork,
        internal_ips=not blueprint.external_ips,
        queue_count=blueprint.nic_queues,
        tags=blueprint.tags,
        labels=dict(blueprint.labels),
        metadata=dict(blueprint.metadata),
        service_account=blueprint.service_account,
        scopes=blueprint.scopes,
        data_disks=tuple(
            f"source={disk.source}" + (",mode=read-only" if disk.read_only else "")
            for disk in blueprint.data_disks
        ),
        description=blueprint.description,
        shielded_secure_boot=blueprint.secure_boot,
        boot_disk=f"kms-key={blueprint.boot_disk_key}" if blueprint.boot_disk_key else "",
        api="" if blueprint.api == usual_api(blueprint.accelerator_type) else blueprint.api,
        max_run_duration=_written(blueprint.max_run_duration) if blueprint.max_run_duration else "",
        reservation=blueprint.reservation,
        provisioning_model="reservation-bound" if blueprint.reservation_bound else "",
        boot_disk_size=f"{blueprint.boot_disk_gb}GB" if blueprint.boot_disk_gb else "",
        **(_queue_options(blueprint.queueing) if blueprint.queueing else {}),
    )


def normalized(options: CreateOptions) -> CreateOptions:
    """The same request, with its type, scheduling and queueing each said in one way."""
    options = replace(options, topology=options.topology.strip().lower())
    accelerator = ",".join(options.types)
    if at_most_one(options, "accelerator_type", "type") == "type":
        accelerator = _type_of_family(options)
    written_size = re.search(r"-([0-9]+)$", accelerator[:100])
    for key, size in (
        ("size", options.size),
        ("accelerator_type", int(written_size[1]) if written_size else 0),
    ):
        if not 0 <= size <= _LARGEST_SIZE:
            raise BadCreateOption(key, f"No TPU is of size {size}.", "See those that exist: tpu-tui types")
    return replace(
        options,
        accelerator_type=accelerator,
        scheduling=scheduling_of(options),
        queued=options.queued or bool(options.queueing_flags),
        type="",
        provisioning_model="reservation-bound" if is_reservation_bound(options) else "",
        flex_start=False,
        best_effort=False,
    )


def default_runtime(accelerator: str, settings: Settings) -> str:
    """The version setting goes with the family setting: another family's runtime would not boot."""
    applies = settings.version and settings.family in ("", split_type(accelerator)[0])
    return settings.version if applies else usual_runtime(accelerator)


def _queue_options(queueing: Queueing) -> dict[str, Any]:
    options: dict[str, Any] = {"queued": True, "guaranteed": queueing.guaranteed}
    if queueing.slices > 1:
        options["node_count"] = queueing.slices
    if host := queueing.reservation_host:
        options[f"reservation_host_{host.kind}"] = host.id
    for key, value in (
        ("valid_after_duration", queueing.valid_after),
        ("valid_until_duration", queueing.valid_until),
        ("min_duration", queueing.min_duration),
    ):
        if isinstance(value, timedelta):
            options[key] = _written(value)
    return options


def _written(duration: timedelta) -> str:
    return f"{duration.total_seconds():.15g}s"


def _api(options: CreateOptions, accelerator: str) -> Api:
    usual = usual_api(accelerator)
    if not options.api:
        return usual
    if one_of(options.api, get_args(Api), "--api") == "compute":
        return "compute"
    if usual != "tpu":
        raise BadCreateOption("api", f"Only Compute Engine has {accelerator}.", "Leave --api out.")
    return "tpu"


def _boot_disk_gb(text: str) -> int:
    if not text:
        return 0
    size = parse_gigabytes(text, "boot_disk_size")
    if not 10 <= size <= 65536:
        raise BadCreateOption("boot_disk_size", f"A boot disk cannot be {text}.", "Give 10GB to 64TB.")
    return size


def _type_of_family(options: CreateOptions) -> str:
    """gcloud's other way to name a type: a family and a topology."""
    spelled = re.sub("[-_]", "", options.type.strip().lower())
    family = "v5litepod" if spelled == "v5e" else spelled
    if family not in FAMILIES:
        hint = f"Give one of {', '.join(FAMILIES)}. A whole type such as v4-32 goes in --accelerator-type."
        raise BadCreateOption("accelerator_type", f"--type cannot be {options.type!r}.", hint)
    if options.size:
        return f"{family}-{options.size}"
    if not (chips := _chips_of(options.topology)):
        message = (
            f"{options.topology!r} is not a topology." if options.topology else "--type needs --topology."
        )
        raise BadCreateOption("topology", message, "Write it like --topology 2x4 or --topology 2x2x4.")
    return type_of_chips(family, chips)


def _accelerator_type(options: CreateOptions, settings: Settings) -> str:
    if accelerator := options.accelerator_type:
        if options.size not in (0, split_type(accelerator)[1]):
            message = f"{accelerator} is not of size {options.size}."
            raise BadCreateOption("accelerator_type", message, "Give just one.")
        return accelerator
    if options.size and settings.family:
        return f"{settings.family}-{options.size}"
    hint = "Add --accelerator-type, or add --size after: tpu-tui config set family v4"
    raise BadCreateOption("accelerator_type", "No accelerator type is chosen.", hint)


def _chips_of(topology: str) -> int:
    """0 if it is no topology."""
    if not re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}", topology):
        return 0
    return math.prod(map(int, topology.split("x")))


def _topology(accelerator: str, topology: str) -> str:
    chips = chip_count(accelerator)
    fits = split_type(accelerator)[0] in FAMILIES and chips > 0 and _chips_of(topology) == chips
    if topology and not fits:
        hint = f"Write it like 2x2x4, with sides that multiply to {chips}."
        raise BadCreateOption("topology", f"{topology!r} is not a topology of {accelerator}.", hint)
    return topology


def _address_range(text: str) -> str:
    try:
        if not text or ipaddress.IPv4Network(text).prefixlen == 29:
            return text
    except ValueError:
        pass
    raise BadCreateOption("range", f"{text!r} is not a /29 address range.", "Write it like 10.1.0.0/29.")


def _boot_disk_key(text: str) -> str:
    disk = parse_map(text, "boot_disk")
    if disk.pop("confidential-compute", "").lower() == "true":
        hint = "Leave it out, or create this one with: gcloud alpha compute tpus"
        raise BadCreateOption("boot_disk", "tpu-tui cannot ask for --boot-disk confidential-compute.", hint)
    if disk and (disk.keys() != {"kms-key"} or not disk["kms-key"]):
        raise BadCreateOption("boot_disk", f"{text!r} does not describe a disk.", "Write it as kms-key=...")
    return disk.get("kms-key", "")


def read_files(paths: Mapping[str, str]) -> dict[str, str]:
    contents = {}
    for key, name in paths.items():
        try:
            path = Path(os.path.expanduser(name))
            if not path.is_file() or path.stat().st_size > MAX_METADATA_VALUE:
                raise OSError("it must be a file of at most 256 KB")
            contents[key] = path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            message = f"Cannot read {name}: {error}."
            raise BadCreateOption("metadata_from_file", message, "Check the path.") from error
    return contents
