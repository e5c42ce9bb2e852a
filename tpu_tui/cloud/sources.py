"""Which source each kind of resource comes from. A source loads only when it is first needed."""

from functools import cached_property
from typing import TYPE_CHECKING, assert_never

from tpu_tui.cloud.blueprint import Blueprint
from tpu_tui.cloud.source import Particulars, Source
from tpu_tui.cloud.tpu_api import bodies, describe
from tpu_tui.cloud.tpu_api.specs import Spec
from tpu_tui.loading import bulk_import
from tpu_tui.model import Json, Kind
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
