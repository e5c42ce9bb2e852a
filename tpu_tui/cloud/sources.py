"""Which source each kind of resource comes from. A source loads only when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING, assert_never, get_args

from tpu_tui.clock import Clock
from tpu_tui.cloud.audit import AuditLog
from tpu_tui.cloud.changes import Blueprint, Change, Gcloud
from tpu_tui.cloud.compute import commands, machines, vms
from tpu_tui.cloud.compute import replies as compute_describe
from tpu_tui.cloud.compute import specs as compute_bodies
from tpu_tui.cloud.compute.specs import ComputeSpec
from tpu_tui.cloud.shapes import Particulars
from tpu_tui.cloud.source import Source, Spec
from tpu_tui.cloud.storage import Storage
from tpu_tui.cloud.team_bucket import TeamBucket
from tpu_tui.cloud.tpu_api import bodies, replies
from tpu_tui.cloud.tpu_api.commands import gcloud_line
from tpu_tui.errors import CloudError, Failure
from tpu_tui.loading import bulk_import
from tpu_tui.model import Api, Json, Kind, Tpu, api_of, split_type
from tpu_tui.settings import Endpoints, Settings, is_loopback

if TYPE_CHECKING:
    from tpu_tui.cloud.compute.source import Compute
    from tpu_tui.cloud.tpu_api.source import TpuApi

_RUNTIMES = {"v5p": "v2-alpha-tpuv5", "v5litepod": "v2-alpha-tpuv5-lite", "v6e": "v2-alpha-tpuv6e"}


class Sources:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._team_buckets: dict[str, TeamBucket] = {}

    def of(self, kind: Kind) -> Source:
        return self.named(api_of(kind))

    def named(self, api: Api) -> Source:
        match api:
            case "tpu":
                return self.tpu_api
            case "compute":
                return self.compute
            case _:
                assert_never(api)

    @property
    def compute_is_on(self) -> bool:
        return self._is_on("compute")

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in get_args(Kind) if api_of(kind) == "tpu" or self.compute_is_on]

    @cached_property
    def tpu_api(self) -> "TpuApi":
        self._settings.require_project()
        with bulk_import():
            from tpu_tui.cloud.tpu_api.source import TpuApi
        return TpuApi(self._settings, self._clock)

    @cached_property
    def compute(self) -> "Compute":
        self._require_on("compute", "Compute Engine")
        http = self.tpu_api.http
        from tpu_tui.cloud.compute.source import Compute

        return Compute(self._settings, http, self._clock)

    @cached_property
    def audit(self) -> AuditLog:
        self._require_on("logging", "The audit log")
        return AuditLog(self._settings, self.tpu_api.http)

    @cached_property
    def storage(self) -> Storage:
        self._require_on("storage", "Cloud Storage")
        return Storage(self._settings, self.tpu_api.http)

    def team_bucket(self, folder: str) -> TeamBucket:
        self._require_on("storage", "Cloud Storage")
        if folder not in self._team_buckets:
            self._team_buckets[folder] = TeamBucket(folder, self._settings, self.tpu_api.http)
        return self._team_buckets[folder]

    def _is_on(self, service: str) -> bool:
        """Beside a TPU endpoint on this machine, Google's own service is never what is meant."""
        endpoints = self._settings.endpoints
        return getattr(endpoints, service) != getattr(Endpoints(), service) or not is_loopback(endpoints.tpu)

    def _require_on(self, service: str, title: str) -> None:
        if not self._is_on(service):
            message = f"{title} is off, since the TPU endpoint is on this machine and its own is not."
            hint = f"Set CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}."
            raise CloudError(Failure.API_DISABLED, message, hint)


def specs_of(blueprint: Blueprint, project: str) -> list[Spec]:
    """A create request for each of its zones, made with no network and no slow import."""
    match blueprint.api:
        case "tpu":
            return list(bodies.specs_of(blueprint, project))
        case "compute":
            return list(compute_bodies.specs_of(blueprint, project))
        case _:
            assert_never(blueprint.api)


def blueprint_of(spec: Spec) -> Blueprint:
    return compute_bodies.blueprint_of(spec) if isinstance(spec, ComputeSpec) else bodies.blueprint_of(spec)


def usual_api(accelerator_type: str) -> Api:
    return "compute" if split_type(accelerator_type)[0] == "tpu7x" else "tpu"


def recommended_runtime(accelerator_type: str, api: Api) -> str:
    """What Google recommends for JAX and PyTorch on this type. In Compute Engine it is an image family."""
    if api == "compute":
        return machines.require_family(accelerator_type).image
    return _RUNTIMES.get(split_type(accelerator_type)[0], "tpu-ubuntu2204-base")


def gcloud_lines(change: Change, project: str) -> list[Gcloud]:
    """The commands that, run in turn, make this change."""
    return (
        commands.lines(change, project)
        if api_of(change.kind) == "compute"
        else [gcloud_line(change, project)]
    )


def paths_of_delete(tpu: Tpu, raw: Json) -> tuple[str, ...]:
    """What `gcloud_lines` must be told of a delete, beyond a kind and a name."""
    return vms.paths_of_delete(tpu.ref, raw) if tpu.api == "compute" else ()


def particulars(kind: Kind, raw: Json) -> Particulars:
    return compute_describe.particulars(raw) if api_of(kind) == "compute" else replies.particulars(raw)
