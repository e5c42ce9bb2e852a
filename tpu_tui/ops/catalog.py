"""What each zone offers, asked once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from tpu_tui.cloud.source import Source, Spec
from tpu_tui.cloud.sources import recommended_runtime, usual_api
from tpu_tui.errors import BadInput, CloudError
from tpu_tui.model import api_of, split_type
from tpu_tui.text import suggestion

_Choices = Callable[[str], list[str]]
_PARALLEL_ZONES = 16


def usual_runtime(accelerator_type: str) -> str:
    return recommended_runtime(accelerator_type, usual_api(accelerator_type))


class NotOffered(BadInput):
    pass


class Catalog:
    def __init__(self, cloud: Source) -> None:
        self._cloud = cloud
        self.zones = cache(cloud.zones)
        self.types = cache(cloud.accelerator_types)
        self.versions = cache(cloud.runtime_versions)

    def require_offered(self, spec: Spec) -> None:
        zone, wanted, runtime = spec.zone, spec.accelerator_type, spec.runtime_version
        where = f"--zone {zone}" + (" --api compute" if api_of(spec.kind) == "compute" else "")
        if (types := self._lacking(zone, wanted, self.types, self._cloud.accelerator_types)) is not None:
            alike = [each for each in types if split_type(each)[0] == split_type(wanted)[0]]
            hint = f"{suggestion(wanted, alike)}See the choices: tpu-tui types {where}"
            raise NotOffered(f"{zone} does not offer {wanted}.", hint)
        if (known := self._lacking(zone, runtime, self.versions, self._cloud.runtime_versions)) is not None:
            hint = f"{suggestion(runtime, known)}See the choices: tpu-tui versions {where}"
            raise BadInput(f"{zone} does not offer {runtime}.", hint)

    def zones_offering(self, accelerator_type: str) -> list[str]:
        """Of the zones that answer. This costs a call for each zone."""

        def offers(zone: str) -> bool:
            return accelerator_type in _unless_refused(lambda: self.types(zone))

        zones = _unless_refused(self.zones)
        with ThreadPoolExecutor(_PARALLEL_ZONES) as pool:
            return [zone for zone, found in zip(zones, pool.map(offers, zones), strict=True) if found]

    def _lacking(self, zone: str, name: str, cached: _Choices, fresh: _Choices) -> list[str] | None:
        """The choices, if `name` is not one. They are asked for again, since one reply is not the truth."""
        if name in cached(zone) or self._cloud.offers_unlisted(zone, name):
            return None
        choices = fresh(zone)
        return None if name in choices else choices


def _unless_refused(ask: Callable[[], list[str]]) -> list[str]:
    with suppress(CloudError):
        return ask()
    return []
