"""Which source each kind of resource comes from. A source loads only when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from tpu_tui.cloud.blueprint import Blueprint
from tpu_tui.cloud.source import Particulars, Source, Spec
from tpu_tui.cloud.tpu_api import bodies, describe
from tpu_tui.cloud.tpu_api.changes import Change, Gcloud
from tpu_tui.loading import bulk_import
from tpu_tui.model import Api, Json, Kind, split_type
from tpu_tui.settings import Settings

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.source import TpuApi


class Sources:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def of(self, kind: Kind) -> Source:
        match kind:
            case "node" | "queued_resource":
                return self.tpu_api
            case _:
                assert_never(kind)

    @cached_property
    def tpu_api(self) -> "TpuApi":
        self._settings.require_project()
        with bulk_import():
            from tpu_tui.cloud.tpu_api.source import TpuApi
        return TpuApi(self._settings)


def specs_of(blueprint: Blueprint, project: str) -> list[Spec]:
    """A create request for each of its zones, made with no network and no slow import."""
    return bodies.specs_of(blueprint, project)


def usual_api(accelerator_type: str) -> Api:
    return "compute" if split_type(accelerator_type)[0] == "tpu7x" else "tpu"


def gcloud_lines(change: Change, project: str) -> list[Gcloud]:
    """The commands that, run in turn, make this change."""
    return [change.gcloud(project)]


def blueprint_of(spec: Spec) -> Blueprint:
    match spec.kind:
        case "node" | "queued_resource":
            return bodies.blueprint_of(spec)
        case _:
            assert_never(spec.kind)


def particulars(kind: Kind, raw: Json) -> Particulars:
    match kind:
        case "node" | "queued_resource":
            return describe.particulars(raw)
        case _:
            assert_never(kind)
