"""Reading a TPU's whole spec, and keeping it on disk. Saved specs are never pruned."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from tpu_tui import codec
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Source, Spec
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.fleet.select import NoSuchTpu, fits, select
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Kind, Ref, Tpu, api_of, is_request
from tpu_tui.settings import Settings
from tpu_tui.storage import damaged, file_key, state_dir, unreadable_file, write_record

FORMAT = 2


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
            node_names=tuple(spec.node_names) if is_request(spec.kind) else (),
        )


class SavedSpecs:
    """The latest spec of each kind, zone and name."""

    def __init__(self, settings: Settings, folder: str = "specs") -> None:
        self._settings = settings
        self._folder = state_dir() / folder / file_key(*settings.scope)

    def save(self, spec: Spec, resource_id: str) -> None:
        """Returns only once the spec is synced to disk."""
        shared, own = self._paths(spec.ref, spec.kind)
        first_come = not own.exists() and (not shared.exists() or self._holds(shared, spec.kind))
        path = shared if first_come and api_of(spec.kind) == "tpu" else own
        try:
            write_record(path, FORMAT, codec.encode(Saved(spec, resource_id, time.time())))
        except OSError as error:
            message = f"Could not save the settings of {spec.name} to {path}: {error.strerror}."
            raise TpuTuiError(message, "Nothing was deleted. Free some space, and try again.") from error

    def get(self, ref: Ref, kind: Kind | None = None) -> Saved | None:
        """The newest. A file that cannot be read is an error only if no other will do."""
        kinds = (kind,) if kind else get_args(Kind)
        paths = {path for each in kinds for path in self._paths(ref, each) if path.is_file()}
        found, errors = _read_all(paths)
        newest = next((saved for saved in found if saved.spec.kind in kinds), None)
        if errors and newest is None:
            raise errors[0]
        return newest

    def of(self, tpu: Tpu) -> Spec | None:
        """What was saved of this very resource, and not of a namesake."""
        with suppress(TpuTuiError):
            if (saved := self.get(tpu.ref, tpu.kind)) and saved.id == tpu.id:
                return saved.spec
        return None

    def has(self, ref: Ref, resource_id: str) -> bool:
        return any(self.of(Tpu("", *ref, kind, resource_id)) for kind in get_args(Kind))

    def all(self) -> list[Saved]:
        """Newest first. One damaged file does not hide the others."""
        newest: dict[tuple[Kind, Ref], Saved] = {}
        for saved in _read_all(self._folder.glob("*.json"))[0]:
            newest.setdefault((saved.spec.kind, saved.spec.ref), saved)
        return list(newest.values())

    def unreadable(self) -> list[TpuTuiError]:
        return _read_all(self._folder.glob("*.json"))[1]

    def restorable(self, fleet: Snapshot | None = None) -> list[Saved]:
        """Those in the chosen zones, less any that `fleet` shows to exist."""
        present = {(tpu.kind, tpu.ref) for tpu in fleet.nodes + fleet.queued} if fleet else set()
        zones = self._settings.zones
        near = [saved for saved in self.all() if not zones or saved.spec.zone in zones]
        return [saved for saved in near if (saved.spec.kind, saved.spec.ref) not in present]

    def matching(self, patterns: Sequence[str], kind: str | None = None) -> list[Saved]:
        """Those that the user means, or an error: never a guess."""
        project = self._settings.require_project()
        rows = {each.as_tpu(project): each for each in self.restorable() if kind in (None, each.spec.kind)}
        kinds: dict[Ref, list[str]] = {}
        for row in rows:
            if any(fits(row, pattern) for pattern in patterns):
                kinds.setdefault(row.ref, []).append(row.kind)
        for ref, found in kinds.items():
            if len(found) > 1:
                hint = f"Choose one with {' or '.join(f'--kind {each}' for each in sorted(found))}."
                raise BadInput(f"Several kinds of resource were saved as {ref}.", hint)
        try:
            return [rows[row] for row in select(Snapshot(tuple(rows)), patterns)]
        except NoSuchTpu as error:
            names = ", ".join(str(row.ref) for row in list(rows)[:20]) or "none"
            message = f"No saved settings match {' '.join(patterns)}."
            raise BadInput(message, f"Those saved: {names}.") from error

    def _paths(self, ref: Ref, kind: Kind) -> tuple[Path, Path]:
        """The file that the first kind to use a name gets, as in every release, and this kind's own."""
        return self._folder / f"{file_key(*ref)}.json", self._folder / f"{file_key(kind, *ref)}.json"

    def _holds(self, path: Path, kind: Kind) -> bool:
        return any(saved.spec.kind == kind for saved in _read_all([path])[0])


def asked_specs(settings: Settings) -> SavedSpecs:
    """What our own creates asked for, since the API does not show all of a request again."""
    return SavedSpecs(settings, "asked")


def _read_all(paths: Iterable[Path]) -> tuple[list[Saved], list[TpuTuiError]]:
    found, errors = [], []
    for path in paths:
        try:
            saved = codec.read(Saved, path, FORMAT)
            if not saved.spec.well_formed:
                raise damaged(path)
            found.append(saved)
        except TpuTuiError as error:
            errors.append(error)
        except OSError as error:
            errors.append(unreadable_file(error))
    return sorted(found, key=lambda saved: -saved.time), errors


def live_nodes(cloud: Source, resource: Reading) -> list[Reading]:
    """The node itself, or those that a queued resource owns now."""
    return cloud.members(resource)


def is_dead(resource: Reading, nodes: list[Reading]) -> bool:
    """One living slice keeps a queued resource alive."""
    return resource.tpu.dead or (bool(nodes) and all(node.tpu.dead for node in nodes))


def capture(cloud: Source, resource: Reading, nodes: list[Reading], *, sure: bool = False) -> Spec:
    """A setting that cannot be read is listed as a possible loss or, with `sure`, raised."""
    if not nodes and (earlier := SavedSpecs(cloud.settings).of(resource.tpu)):
        return earlier  # it still has the edits that were made to the nodes
    return cloud.capture(resource, nodes, asked_specs(cloud.settings).of(resource.tpu), sure=sure)
