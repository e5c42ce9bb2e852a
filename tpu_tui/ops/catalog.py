"""What each zone offers, asked once."""

from functools import cache
from typing import TYPE_CHECKING

from tpu_tui.cloud.tpu_api.specs import Spec
from tpu_tui.errors import BadInput
from tpu_tui.model import split_type
from tpu_tui.text import suggestion

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Cloud

_RUNTIMES = {"v5p": "v2-alpha-tpuv5", "v5litepod": "v2-alpha-tpuv5-lite", "v6e": "v2-alpha-tpuv6e"}


def usual_runtime(accelerator_type: str) -> str:
    """The runtime that Google recommends for JAX and PyTorch on this type."""
    return _RUNTIMES.get(split_type(accelerator_type)[0], "tpu-ubuntu2204-base")


class Catalog:
    def __init__(self, cloud: "Cloud") -> None:
        self.zones = cache(cloud.zones)
        self.types = cache(cloud.accelerator_types)
        self.versions = cache(cloud.runtime_versions)

    def require_offered(self, spec: Spec) -> None:
        for wanted, offered, command in (
            (spec.accelerator_type, self.types, "types"),
            (spec.runtime_version, self.versions, "versions"),
        ):
            if wanted not in (choices := offered(spec.zone)):
                hint = f"{suggestion(wanted, choices)}See the choices: tpu-tui {command} --zone {spec.zone}"
                raise BadInput(f"{spec.zone} does not offer {wanted}.", hint)
