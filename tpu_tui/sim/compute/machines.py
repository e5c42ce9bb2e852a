"""Machine types, the slices that they form, and the disks and images that they take."""

import math
import re

from tpu_tui.sim.catalog import FAMILIES, Family, Shape

IMAGE_PROJECT = "ubuntu-os-accelerator-images"
ORDINARY = "e2-standard-4"
_TPU7X = Family("tpu7x", "", "", (), 2, 3, 2, 96)
SOLD = {"v6e": FAMILIES["v6e"], "v5p": FAMILIES["v5p"], "tpu7x": _TPU7X}
_READABLE = SOLD | {"v4": FAMILIES["v4"], "v5litepod": FAMILIES["v5litepod"]}  # these two only through GKE
_STEMS = {
    "v6e": "ct6e-standard",
    "v5p": "ct5p-hightpu",
    "tpu7x": "tpu7x-standard",
    "v4": "ct4p-hightpu",
    "v5litepod": "ct5lp-hightpu",
}
_V6E_SLICES = ("2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CHIPS_PER_MEMBER = 4


def offered(families: tuple[str, ...]) -> list[str]:
    names = [ORDINARY]
    for family in families:
        sizes = (1, 4, 8) if family == "v6e" else (4,)
        names += [f"{_STEMS[family]}-{chips}t" for chips in sizes]
    return names


def shape_of_machine(machine_type: str) -> Shape | None:
    """One VM's chips. None for an ordinary VM."""
    for family, stem in _STEMS.items():
        if match := re.fullmatch(rf"{stem}-(\d+)t(-\w+)?", machine_type.rpartition("/")[2]):
            return Shape(_READABLE[family], int(match[1]))
    return None


def shape_of_type(accelerator_type: str) -> Shape:
    name, _, size = accelerator_type.partition("-")
    return Shape(_READABLE[name], int(size) // _READABLE[name].units_per_chip)


def machine_type(family: Family, chips: int = _CHIPS_PER_MEMBER) -> str:
    return f"{_STEMS[family.name]}-{chips}t"


def members_needed(machine: str, topology: str) -> int | None:
    """How many VMs of this type fill the topology. None if they cannot form it."""
    shape = shape_of_machine(machine)
    if shape is None or shape.chips != _CHIPS_PER_MEMBER:
        return None
    axes = [int(axis) for axis in topology.split("x")]
    if shape.family.name == "v6e":
        possible = topology in _V6E_SLICES
    else:
        possible = len(axes) == shape.family.axes and all(axis % 2 == 0 for axis in axes)
    return math.prod(axes) // _CHIPS_PER_MEMBER if possible else None


def disk_types(family: str) -> tuple[str, ...]:
    """The first is the default for a boot disk."""
    if family in ("v6e", "tpu7x"):
        return ("hyperdisk-balanced", "hyperdisk-ml")
    if family in ("v2", "v3", "v4"):
        return ("pd-balanced",)
    return ("pd-balanced", "hyperdisk-ml")


def disk_objection(family: str, disk_type: str, mode: str) -> str | None:
    if disk_type not in disk_types(family):
        return f"{disk_type} disk type cannot be used by {family} machines."
    if disk_type == "hyperdisk-balanced" and mode == "READ_ONLY":
        return "hyperdisk-balanced disks cannot be attached in read-only mode."
    return None


def image_family(family: str) -> str:
    if family == "tpu7x":
        return "ubuntu-accel-2404-amd64-tpu-tpu7x"
    return "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
