"""A new TPU as it was asked for: checked, typed, and in the words of no one API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from tpu_tui.model import Api

Deadline = datetime | timedelta  # a moment, or a time counted from the request


class DataDisk(NamedTuple):
    source: str
    read_only: bool = False


class ReservationHost(NamedTuple):
    """Who shares reserved capacity with the project."""

    kind: Literal["project", "folder", "organization"]
    id: str


@dataclass(frozen=True, kw_only=True)
class Queueing:
    """The terms on which a request waits for capacity."""

    slices: int = 1
    node_name: str = ""  # of the one node, or what each slice's name starts with; by default the request's
    valid_after: Deadline | None = None
    valid_until: Deadline | None = None
    guaranteed: bool = False
    min_duration: timedelta | None = None
    reservation_host: ReservationHost | None = None


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    name: str
    zones: tuple[str, ...]  # tried in turn
    accelerator_type: str
    topology: str = ""  # empty for the type's usual one
    runtime_version: str
    scheduling: str = "on-demand"
    network: str = "default"
    subnetwork: str = ""
    external_ips: bool = True
    address_range: str = ""
    nic_queues: int = 0
    tags: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)
    service_account: str = ""
    scopes: tuple[str, ...] = ()
    data_disks: tuple[DataDisk, ...] = ()
    description: str = ""
    secure_boot: bool = False
    boot_disk_key: str = ""
    queueing: Queueing | None = None  # None asks for the TPU at once
    api: Api = "tpu"
    max_run_duration: timedelta | None = None  # of a flex-start, or of a spot single host in Compute Engine
    reservation: str = ""  # a name or a full path; without it, "reserved" takes any reservation
    reservation_bound: bool = False  # it ends when its reservation does
    boot_disk_gb: int = 0  # 0 for the usual size
