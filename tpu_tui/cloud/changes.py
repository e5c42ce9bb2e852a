"""What is asked of the cloud, in the words of no one API."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from tpu_tui.model import Api, Json, Kind, Phase, Ref, Tpu

# A new TPU as it was asked for: checked, typed, and in the words of no one API.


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


# A change to a TPU that exists, in the words of no one API. It says what differs, not what the whole is.


class Editable(NamedTuple):
    """What can be edited, as it is now."""

    labels: Mapping[str, str]
    metadata: Mapping[str, str]
    description: str = ""
    disks: tuple[DataDisk, ...] = ()

    def disk(self, source: str) -> DataDisk | None:
        return next((disk for disk in self.disks if same_disk(disk.source, source)), None)


@dataclass(frozen=True)
class Edit:
    labels: Mapping[str, str] = field(default_factory=dict)
    remove_labels: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    remove_metadata: tuple[str, ...] = ()
    description: str | None = None
    attach: tuple[DataDisk, ...] = ()
    detach: tuple[str, ...] = ()

    @property
    def parts(self) -> list[str]:
        """The names of what it touches."""
        touched = {
            "labels": self.labels or self.remove_labels,
            "metadata": self.metadata or self.remove_metadata,
            "description": self.description is not None,
            "disks": self.attach or self.detach,
        }
        return [part for part, is_touched in touched.items() if is_touched]

    def labels_after(self, old: Mapping[str, str]) -> dict[str, str]:
        return _changed(old, self.labels, self.remove_labels)

    def metadata_after(self, old: Mapping[str, str]) -> dict[str, str]:
        return _changed(old, self.metadata, self.remove_metadata)

    def left_for(self, holders: Sequence[Editable]) -> "Edit":
        """As much of it as any of these has yet to get."""

        def differing(wanted: Mapping[str, str], maps: list[Mapping[str, str]]) -> dict[str, str]:
            return {key: value for key, value in wanted.items() if any(m.get(key) != value for m in maps)}

        labels, metadata = [each.labels for each in holders], [each.metadata for each in holders]
        described = all(each.description == self.description for each in holders)
        return Edit(
            differing(self.labels, labels),
            tuple(key for key in self.remove_labels if any(key in each for each in labels)),
            differing(self.metadata, metadata),
            tuple(key for key in self.remove_metadata if any(key in each for each in metadata)),
            None if described else self.description,
            tuple(disk for disk in self.attach if not all(each.disk(disk.source) for each in holders)),
            tuple(source for source in self.detach if any(each.disk(source) for each in holders)),
        )


def same_disk(one: str, other: str) -> bool:
    """A path names its project by id or by number, and one TPU's disks are all in its zone."""
    return one.rpartition("/")[2] == other.rpartition("/")[2]


def _changed(old: Mapping[str, str], new: Mapping[str, str], removed: Sequence[str]) -> dict[str, str]:
    return {key: value for key, value in {**old, **new}.items() if key not in removed}


def why_not_update(tpu: Tpu) -> str:
    """Empty if Google would take an edit of it, now or once it has settled."""
    if tpu.managed_by:
        return "GKE manages it"
    if tpu.phase in (Phase.QUEUED, Phase.GOING, Phase.DEAD):
        return f"it is {tpu.state}"
    return ""


# A change to the cloud, from which both our API call and its gcloud command are derived.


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
    target_id: str = field(default="", compare=False)  # of the TPU that an update or a delete is for


# Writing a request's fields as gcloud flags. A flag takes its field out, so what remains has no flag.


class Gcloud(NamedTuple):
    argv: list[str]
    inexpressible: list[str]  # the request's fields that no gcloud flag can set


def value_flag(source: Json, key: str, flag: str) -> Iterator[str]:
    if value := source.pop(key, None):
        yield f"{flag}={value}"


def list_flag(flag: str, items: Iterable[str]) -> Iterator[str]:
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


def field_paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from field_paths(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        yield from dict.fromkeys(found for item in value for found in field_paths(item, path))
    elif value:
        yield path
