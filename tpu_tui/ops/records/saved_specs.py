"""Reading a TPU's whole spec, and keeping it on disk. Saved specs are never pruned."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_tui import codec
from tpu_tui.cloud.tpu_api.specs import Spec, alpha_only_settings, node_body, queued_body
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, read_record, state_dir, write_record

if TYPE_CHECKING:
    from tpu_tui.cloud.tpu_api.client import Cloud, Reading

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    spec: Spec
    id: str  # of the resource that it was read from
    time: float

    def as_tpu(self, project: str) -> Tpu:
        spec = self.spec
        return Tpu(
            project,
            spec.zone,
            spec.name,
            spec.kind,
            self.id,
            state="DELETED",
            accelerator_type=spec.accelerator_type,
            runtime_version=spec.runtime_version,
            scheduling=spec.scheduling,
            node_names=tuple(spec.node_names) if spec.kind == "queued_resource" else (),
        )


class SavedSpecs:
    def __init__(self, settings: Settings) -> None:
        self._folder = state_dir() / "specs" / file_key(settings.endpoints.tpu, settings.project)

    def save(self, spec: Spec, resource_id: str) -> None:
        """Returns only once the spec is synced to disk."""
        path = self._path(spec.ref)
        try:
            write_record(path, FORMAT, codec.encode(Saved(spec, resource_id, time.time())))
        except OSError as error:
            message = f"Could not save the settings of {spec.name} to {path}: {error.strerror}."
            raise TpuTuiError(message, "Nothing was deleted. Free some space, and try again.") from error

    def get(self, ref: Ref) -> Saved | None:
        path = self._path(ref)
        return codec.decode(Saved, read_record(path, FORMAT)) if path.is_file() else None

    def has(self, ref: Ref, resource_id: str) -> bool:
        with suppress(OSError, TpuTuiError):
            return (saved := self.get(ref)) is not None and saved.id == resource_id
        return False

    def all(self) -> list[Saved]:
        """Newest first. One damaged file does not hide the others."""
        found = []
        for path in self._folder.glob("*.json"):
            with suppress(OSError, TpuTuiError):
                found.append(codec.decode(Saved, read_record(path, FORMAT)))
        return sorted(found, key=lambda saved: -saved.time)

    def _path(self, ref: Ref) -> Path:
        return self._folder / f"{file_key(*ref)}.json"


def live_nodes(cloud: "Cloud", resource: "Reading") -> list["Reading"]:
    """The node itself, or those that a queued resource owns now."""
    tpu = resource.tpu
    if tpu.kind == "node":
        return [resource]
    readings = (cloud.node(Ref(tpu.zone, name)) for name in tpu.node_names)
    return [node for node in readings if node and node.tpu.queued_resource == tpu.name]


def is_dead(resource: "Reading", nodes: list["Reading"]) -> bool:
    """One living slice keeps a queued resource alive."""
    return resource.tpu.dead or (bool(nodes) and all(node.tpu.dead for node in nodes))


def capture(cloud: "Cloud", resource: "Reading", nodes: list["Reading"], *, sure: bool = False) -> Spec:
    """If the v2alpha1 view is refused, that is listed as a possible loss or, with `sure`, raised."""
    tpu = resource.tpu
    if tpu.kind == "node":
        body, unsupported = node_body(resource.raw), list[str]()
    else:
        earlier = SavedSpecs(cloud.settings).get(tpu.ref)
        if not nodes and earlier and earlier.id == tpu.id:
            return earlier.spec  # it still has the edits that were made to the nodes
        parent = f"projects/{cloud.project}/locations/{tpu.zone}"
        body, unsupported = queued_body(resource.raw, parent, [node.raw for node in nodes])
    try:
        unsupported += alpha_only_settings(cloud.alpha_view(tpu.kind, tpu.ref))
    except CloudError as error:
        vanished = error.kind is Failure.NOT_FOUND and cloud.read(tpu.kind, tpu.ref) is None
        if error.passing or (sure and not vanished):
            raise
        if not vanished:
            unsupported.append(f"any setting that only v2alpha1 shows ({error.message})")
    return Spec(tpu.kind, tpu.zone, tpu.name, body, tuple(unsupported))
