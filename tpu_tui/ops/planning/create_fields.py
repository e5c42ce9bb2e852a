"""Every setting of a new TPU, once. Flags, preset keys and the form's fields all follow from these rows."""

import re

# ruff: noqa: RUF009 (`_row` returns a dataclass field, not a shared default)
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from tpu_tui.model import FLEX_START, split_type
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_list, parse_map

T = TypeVar("T")

# Ways to say one thing. Saying it in one way overrides a preset that says it in another.
_ALTERNATIVES = (
    (("scheduling",), ("provisioning_model",), ("best_effort",), ("flex_start",)),
    (("node_id",), ("node_count", "node_prefix")),
    (("valid_until_duration",), ("valid_until_time",)),
    (("valid_after_duration",), ("valid_after_time",)),
    (
        ("reservation",),
        ("reservation_host_project",),
        ("reservation_host_folder",),
        ("reservation_host_organization",),
    ),
)
# What goes with one scheduling, and so gives way when another is chosen over a preset.
_OF_SCHEDULING = ("scheduling", "provisioning_model", "flex_start", "max_run_duration", "reservation")
PROVISIONING_MODELS = {
    "standard": "on-demand",
    "spot": "spot",
    "flex-start": FLEX_START,
    "reservation-bound": "reserved",
}


class CreateField(NamedTuple):
    key: str  # in CreateOptions and in a preset
    type: Any
    help: str  # empty if it has no flag of its own
    shape: str = ""  # what stands for the value in --help
    label: str = ""  # under the form's "More settings"; empty if the form asks for it in another way
    example: str = ""  # in the form's empty field, or beside its checkbox
    spelled: str = ""  # the flag, where that is not the key
    repeated: bool = False  # a list with one flag for each item
    queues: bool = False  # only a queued resource has it, so it asks for one

    @property
    def flag(self) -> str:
        return self.spelled or f"--{self.key.replace('_', '-')}"

    def parse(self, text: str) -> Any:
        """The value of one line of text."""
        if self.type == dict[str, str]:
            return parse_map(text, self.key)
        if self.type == tuple[str, ...]:
            return tuple(text.split()) if self.repeated else parse_list(text)
        if self.type is int:
            if text and not (text.isascii() and text.isdigit() and len(text) < 10):
                raise BadCreateOption(self.key, f"{text!r} is not a count.", "Give a small whole number.")
            return int(text or 0)
        return text


def _row(default: T, help: str, shape: str = "", form: tuple[str, str] = ("", ""), **more: Any) -> T:
    """`form` is the label and the example."""
    row = {"help": help, "shape": shape, "label": form[0], "example": form[1], **more}
    if isinstance(default, dict):
        return field(default_factory=type(default), metadata=row)
    return field(default=default, metadata=row)


@dataclass(frozen=True)
class CreateOptions:
    """What the user wrote, not yet checked. An empty value was not given. New rows go last."""

    zone: str = _row("", "")
    accelerator_type: str = _row("", "Such as v4-32. Several are tried in order.", "TYPE,...")
    size: int = _row(0, "The family setting at this size.", "N")
    topology: str = _row("", "The layout of the chips.", "AxBxC", ("Topology", "2x2x4"))
    version: str = _row("", "By default, the usual one for the type.", "RUNTIME")
    scheduling: str = _row("", "")
    network: str = _row("", "The VPC network.", "NAME", ("Network", "default"))
    subnetwork: str = _row("", "The subnetwork.", "NAME", ("Subnetwork", ""))
    internal_ips: bool = _row(False, "No external addresses.", form=("Internal IPs", "no external addresses"))
    range: str = _row("", "A /29 range for its addresses.", "CIDR", ("Range", "10.1.0.0/29"))
    tags: tuple[str, ...] = _row((), "Network tags.", "A,B", ("Tags", "a,b"))
    labels: dict[str, str] = _row({}, "Labels.", "K=V,...", ("Labels", "team=ml,env=dev"))
    metadata: dict[str, str] = _row(
        {}, "Metadata. Start with ^;^ to split on ; instead.", "K=V,...", ("Metadata", "key=value,...")
    )
    metadata_from_file: dict[str, str] = _row(
        {}, "Metadata read from files.", "K=FILE,...", ("Metadata files", "startup-script=./startup.sh")
    )
    service_account: str = _row(
        "", "The account that its VMs run as.", "EMAIL", ("Service account", "an email address")
    )
    scopes: tuple[str, ...] = _row((), "That account's scopes.", "A,B", ("Scopes", "a,b"))
    data_disks: tuple[str, ...] = _row(
        (),
        "Repeatable.",
        "source=D[,mode=M]",
        ("Data disks", "source=PATH,mode=read-only source=…"),
        spelled="--data-disk",
        repeated=True,
    )
    description: str = _row("", "A description.", "TEXT", ("Description", ""))
    shielded_secure_boot: bool = _row(False, "Turn on Secure Boot.", form=("Secure Boot", "Shielded VM"))
    boot_disk: str = _row(
        "", "Encrypt the boot disk with this key.", "kms-key=KEY", ("Boot disk", "kms-key=KEY")
    )
    queued: bool = _row(False, "Wait in Google's queue for capacity.")
    node_count: int = _row(0, "With --queued: this many slices.", "N", ("Slices", "2 to 256; needs Queued"))
    valid_until_duration: str = _row(
        "", "Queue, and give up after this long.", "6h", ("Valid for", "6h"), queues=True
    )
    valid_until_time: str = _row(
        "", "Queue, and give up at this time.", "TIME", ("Valid until", "2030-01-31T09:00Z"), queues=True
    )
    valid_after_duration: str = _row(
        "", "Queue, and start no sooner than this.", "6h", ("Start after", "6h"), queues=True
    )
    valid_after_time: str = _row(
        "",
        "Queue, and start no sooner than this time.",
        "TIME",
        ("Start at", "2030-01-31T09:00Z"),
        queues=True,
    )
    node_id: str = _row(
        "", "Queue, and give the node this name.", "NAME", ("Node name", "that of the request"), queues=True
    )
    node_prefix: str = _row(
        "",
        "Queue, and name the slices PREFIX-0, PREFIX-1...",
        "PREFIX",
        ("Slice prefix", "the request's name"),
        queues=True,
    )
    guaranteed: bool = _row(
        False, "Queue in the guaranteed tier.", form=("Guaranteed", "queue in that tier"), queues=True
    )
    min_duration: str = _row(
        "",
        "Queue in the guaranteed tier, for at least this long.",
        "6h",
        ("At least", "6h, guaranteed"),
        queues=True,
    )
    reservation_host_project: str = _row(
        "",
        "Queue for a reservation that this project shares.",
        "ID",
        ("Host project", "that shares a reservation"),
        queues=True,
    )
    reservation_host_folder: str = _row(
        "", "The same, for a folder.", "ID", ("Host folder", "that shares a reservation"), queues=True
    )
    reservation_host_organization: str = _row(
        "", "The same, for an organization.", "ID", ("Host org", "that shares a reservation"), queues=True
    )
    queue_count: int = _row(0, "Queues of each network interface.", "N", ("NIC queues", ""))
    type: str = _row("", "A family such as v6e, with --topology, in place of --accelerator-type.", "FAMILY")
    provisioning_model: str = _row("", "standard, spot, flex-start or reservation-bound.", "MODEL")
    best_effort: bool = _row(False, "The older name for --queued --spot.", queues=True)
    flex_start: bool = _row(False, "Wait for capacity, then run undisturbed for up to 7 days.")
    max_run_duration: str = _row(
        "",
        "How long a flex-start, or a spot single host in Compute Engine, runs.",
        "4h",
        ("Run for", "4h"),
    )
    reservation: str = _row("", "Use this reservation.", "NAME", ("Reservation", "its name or full path"))
    boot_disk_size: str = _row("", "The size of each boot disk.", "200GB", ("Boot disk size", "200GB"))
    api: str = _row(
        "",
        "tpu or compute. By default tpu, unless only Compute Engine has the type.",
        "API",
        ("API", "tpu or compute"),
    )
    race: bool = _row(
        False,
        "Ask in all zones at once, and keep the first TPU that is ready.",
        form=("Race", "ask in all zones at once"),
    )

    @property
    def types(self) -> tuple[str, ...]:
        """Those that `accelerator_type` lists, each in the API's spelling."""
        written = (each.strip().lower() for each in self.accelerator_type.split(","))
        return tuple(dict.fromkeys(re.sub("^v5e-", "v5litepod-", each) for each in written if each))

    def given(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name))}

    def overlaid(self, top: "CreateOptions") -> "CreateOptions":
        """`top` wins, except that labels and metadata merge."""
        given = top.given()
        kept: dict[str, Any] = self.given() | {"queued": self.queued or self.best_effort}
        if top.size or top.accelerator_type or top.type:
            families = [split_type(each)[0] for each in self.types or (self.type,) if each]
            kept |= {"accelerator_type": "", "size": 0, "topology": "", "type": ""}
            if top.size and not top.type:
                kept["accelerator_type"] = ",".join(f"{family}-{top.size}" for family in families)
        for ways in _ALTERNATIVES:
            unused = [way for way in ways if not given.keys() & way]
            if len(unused) < len(ways):
                kept = {key: value for key, value in kept.items() if not any(key in way for way in unused)}
        if (chosen := top._scheduling_named) and chosen != self._scheduling_named:
            kept = {key: value for key, value in kept.items() if key not in _OF_SCHEDULING}
        maps = {key: getattr(self, key) | value for key, value in given.items() if isinstance(value, dict)}
        return CreateOptions(**kept | given | maps)

    @property
    def _scheduling_named(self) -> str:
        if self.flex_start:
            return FLEX_START
        if self.reservation:
            return "reserved"
        if self.best_effort:
            return "spot"
        model = self.provisioning_model.strip().lower().replace("_", "-")
        return self.scheduling or PROVISIONING_MODELS.get(model, "")

    @property
    def queueing_flags(self) -> list[str]:
        """Those given that only a queued resource has."""
        return [FIELDS[key].flag for key in self.given() if FIELDS[key].queues]


FIELDS = {row.name: CreateField(row.name, row.type, **row.metadata) for row in fields(CreateOptions)}
