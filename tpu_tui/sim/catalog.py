"""Accelerator families, their shapes, and what each zone offers."""

import math
from dataclasses import dataclass

from tpu_tui.sim.records import Json


@dataclass(frozen=True)
class Family:
    name: str
    enum: str
    runtime: str
    sizes: tuple[int, ...]
    units_per_chip: int  # what the number in a type counts: 2 for cores, 1 for chips
    axes: int
    devices_per_chip: int  # cores that have memory of their own
    device_gib: int


_BASE = "tpu-ubuntu2204-base"
_CORES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_CHIPS = (1, 4, 8, 16, 32, 64, 128, 256)
FAMILIES = {
    family.name: family
    for family in (
        Family("v2", "V2", _BASE, (8, 32, 128, 256, 512), 2, 2, 2, 8),
        Family("v3", "V3", _BASE, (8, 32, 64, 128, 256, 512, 1024, 2048), 2, 2, 2, 16),
        Family("v4", "V4", _BASE, _CORES, 2, 3, 1, 32),
        Family("v5litepod", "V5LITE_POD", "v2-alpha-tpuv5-lite", _CHIPS, 1, 2, 1, 16),
        Family("v5p", "V5P", "v2-alpha-tpuv5", _CORES, 2, 3, 1, 95),
        Family("v6e", "V6E", "v2-alpha-tpuv6e", _CHIPS, 1, 2, 1, 32),
    )
}
DEFAULT_ZONES = {
    "asia-northeast1-b": ("v6e",),
    "europe-west4-a": ("v2", "v3", "v6e"),
    "europe-west4-b": ("v5litepod", "v5p"),
    "us-central1-a": ("v2", "v3", "v5litepod"),
    "us-central2-b": ("v4",),
    "us-east1-d": ("v3", "v6e"),
    "us-east5-a": ("v5p",),
    "us-west4-a": ("v5litepod",),
}
RUNTIMES = sorted(
    {family.runtime for family in FAMILIES.values()}
    | {"tpu-vm-base", "tpu-vm-v4-base", "tpu-vm-pt-2.0", "tpu-vm-tf-2.18.0-pjrt", "tpu-vm-tf-2.18.0-pod-pjrt"}
)


@dataclass(frozen=True)
class Shape:
    family: Family
    chips: int

    @property
    def type(self) -> str:
        return f"{self.family.name}-{self.chips * self.family.units_per_chip}"

    @property
    def workers(self) -> int:
        one_host = self.family.units_per_chip == 1 and self.chips <= 8
        return 1 if one_host else max(1, self.chips // 4)

    @property
    def chips_per_worker(self) -> int:
        return self.chips // self.workers

    @property
    def config(self) -> Json:
        """The default topology, which doubles one axis at a time."""
        axes = [1] * self.family.axes
        while math.prod(axes) < self.chips:
            axes[0] *= 2
            axes.sort()
        if axes == [1, 2, 2]:
            axes.reverse()
        return {"type": self.family.enum, "topology": "x".join(map(str, axes))}


def shape_of(node: Json) -> Shape | None:
    """What a node's type, or else its topology, amounts to. None if that is no known hardware."""
    name, _, size = node.get("acceleratorType", "").partition("-")
    if name:
        known = name in FAMILIES and size.isdecimal()
        return Shape(FAMILIES[name], int(size) // FAMILIES[name].units_per_chip) if known else None
    config = node.get("acceleratorConfig", {})
    axes = config.get("topology", "").split("x")
    for family in FAMILIES.values():
        if family.enum == config.get("type") and len(axes) == family.axes and all(map(str.isdecimal, axes)):
            return Shape(family, math.prod(map(int, axes)))
    return None


def offered(families: tuple[str, ...]) -> list[Shape]:
    return [
        Shape(family, size // family.units_per_chip)
        for family in map(FAMILIES.__getitem__, families)
        for size in family.sizes
    ]
