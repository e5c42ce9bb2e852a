"""From a TPU's usual type name to Compute Engine's machines, topologies and images, and back."""

import math
import re
from typing import NamedTuple

from tpu_tui.errors import BadInput
from tpu_tui.model import chip_count, split_type, type_of_chips

IMAGE_PROJECT = "ubuntu-os-accelerator-images"
NAME_FILTER = 'name eq "(ct[0-9]|tpu).*"'
_SLICE_HOST_CHIPS = 4
_MOST_CHIPS = 9216
_MACHINE = re.compile(r"(?:ct(?P<generation>[0-9][a-z0-9]*)|(?P<family>tpu[a-z0-9]*))-.*")
_GENERATIONS = {"3": "v3", "3p": "v3", "4p": "v4", "5l": "v5litepod", "5lp": "v5litepod"}


class Family(NamedTuple):
    machine: str  # less its count of chips
    image: str
    disk_type: str
    hosts: tuple[int, ...]  # the chips that one VM alone can have
    topologies: tuple[str, ...]  # of its usual slices

    @property
    def is_3d(self) -> bool:
        return self.topologies[0].count("x") == 2


_UBUNTU_22 = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_CUBES = ("2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16")
_SQUARES = ("2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
FAMILIES = {
    "v5p": Family("ct5p-hightpu", _UBUNTU_22, "pd-balanced", (4,), _CUBES),
    "v6e": Family("ct6e-standard", _UBUNTU_22, "hyperdisk-balanced", (1, 4, 8), _SQUARES),
    "tpu7x": Family(
        "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x", "hyperdisk-balanced", (4,), _CUBES
    ),
}


class Layout(NamedTuple):
    machine_type: str
    topology: str = ""  # empty for a single host


def is_tpu(machine_type: str) -> bool:
    return _MACHINE.fullmatch(machine_type) is not None


def chips_in(topology: str) -> int:
    """0 if it is no topology."""
    if not re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}", topology):
        return 0
    return math.prod(map(int, topology.split("x")))


def chips_on(machine_type: str) -> int:
    count = re.search(r"-([0-9]{1,3})t(-|$)", machine_type)
    return int(count[1]) if count else _SLICE_HOST_CHIPS


def family_of(machine_type: str) -> str:
    named = _MACHINE.fullmatch(machine_type)
    if named is None:
        raise ValueError(f"{machine_type} has no TPU")
    return named["family"] or _GENERATIONS.get(named["generation"], f"v{named['generation']}")


def type_name(machine_type: str, chips: int = 0) -> str:
    """Such as `v6e-16`. Without `chips`, it is that of one VM."""
    return type_of_chips(family_of(machine_type), chips or chips_on(machine_type))


def types_made_of(machine_types: set[str]) -> list[str]:
    names = []
    for family in FAMILIES.values():
        names += [
            type_name(each) for n in family.hosts if (each := f"{family.machine}-{n}t") in machine_types
        ]
        if (host := f"{family.machine}-{_SLICE_HOST_CHIPS}t") in machine_types:
            names += [type_name(host, chips_in(topology)) for topology in family.topologies]
    return list(dict.fromkeys(names))


def require_family(accelerator_type: str) -> Family:
    if family := FAMILIES.get(split_type(accelerator_type)[0]):
        return family
    message = f"Compute Engine creates {', '.join(FAMILIES)} TPUs, and not {accelerator_type}."
    raise BadInput(message, "Leave out --api compute.")


def layout_of(accelerator_type: str, topology: str) -> Layout:
    """A size that fits one VM is a single host, unless it is given a slice's topology."""
    family, chips = require_family(accelerator_type), chip_count(accelerator_type)
    host = f"{family.machine}-{_SLICE_HOST_CHIPS}t"
    if type_name(host, chips) == accelerator_type:
        if chips in family.hosts and topology not in family.topologies:
            return Layout(f"{family.machine}-{chips}t")
        usual = [each for each in family.topologies if chips_in(each) == chips]
        if not topology and usual:
            return Layout(host, usual[0])
        if topology in usual or (family.is_3d and _is_even_block(topology)):
            return Layout(host, topology)
    sizes = ", ".join(types_made_of({f"{family.machine}-{count}t" for count in family.hosts}))
    others = " Other sizes need a --topology with three even sides." if family.is_3d else ""
    shape = f" of topology {topology}" if topology else ""
    raise BadInput(f"Compute Engine has no {accelerator_type}{shape}.", f"It has {sizes}.{others}")


def type_of(machine_type: str, topology: str) -> str:
    """The type that `layout_of` turns back into this machine."""
    if not is_tpu(machine_type):
        raise BadInput(f"{machine_type!r} is not a TPU's machine type.", "Write it like ct6e-standard-4t.")
    name = type_name(machine_type, chips_in(topology))
    if family_of(machine_type) not in FAMILIES:
        raise BadInput(f"tpu-tui creates {name} in the Cloud TPU API.", f"Write --accelerator-type {name}.")
    if (usual := layout_of(name, topology).machine_type) != machine_type:
        raise BadInput(f"A {name} of that shape is made of {usual}.", f"Write --machine-type {usual}.")
    return name


def image_path(runtime: str) -> str:
    """A runtime is one of Google's image families, one of their dated images, or the path of any other."""
    if "/" in runtime:
        return runtime[max(0, runtime.find("projects/")) :]
    family = "" if re.search(r"-v[0-9]{8}[a-z]?$", runtime) else "family/"
    return f"projects/{IMAGE_PROJECT}/global/images/{family}{runtime}"


def runtime_of(image: str) -> str:
    name = image.rpartition("/")[2]
    return name if image_path(name) == image else image


def _is_even_block(topology: str) -> bool:
    sides = topology.split("x")
    return 0 < chips_in(topology) <= _MOST_CHIPS and len(sides) == 3 and all(int(n) % 2 == 0 for n in sides)
