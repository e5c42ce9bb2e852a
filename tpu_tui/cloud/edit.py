"""A change to a TPU that exists, in the words of no one API. It says what differs, not what the whole is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_tui.cloud.blueprint import DataDisk
from tpu_tui.model import Phase, Tpu


class Editable(NamedTuple):
    """What can be edited, as it is now."""

    labels: Mapping[str, str]
    metadata: Mapping[str, str]
    description: str = ""
    disks: tuple[DataDisk, ...] = ()

    def disk(self, source: str) -> DataDisk | None:
        return next((disk for disk in self.disks if same_disk(disk.source, source)), None)


@dataclass(frozen=True)
class Edit:
    labels: Mapping[str, str] = field(default_factory=dict)
    remove_labels: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    remove_metadata: tuple[str, ...] = ()
    description: str | None = None
    attach: tuple[DataDisk, ...] = ()
    detach: tuple[str, ...] = ()

    @property
    def parts(self) -> list[str]:
        """The names of what it touches."""
        touched = {
            "labels": self.labels or self.remove_labels,
            "metadata": self.metadata or self.remove_metadata,
            "description": self.description is not None,
            "disks": self.attach or self.detach,
        }
        return [part for part, is_touched in touched.items() if is_touched]

    def labels_after(self, old: Mapping[str, str]) -> dict[str, str]:
        return _changed(old, self.labels, self.remove_labels)

    def metadata_after(self, old: Mapping[str, str]) -> dict[str, str]:
        return _changed(old, self.metadata, self.remove_metadata)

    def left_for(self, holders: Sequence[Editable]) -> "Edit":
        """As much of it as any of these has yet to get."""

        def differing(wanted: Mapping[str, str], maps: list[Mapping[str, str]]) -> dict[str, str]:
            return {key: value for key, value in wanted.items() if any(m.get(key) != value for m in maps)}

        labels, metadata = [each.labels for each in holders], [each.metadata for each in holders]
        described = all(each.description == self.description for each in holders)
        return Edit(
            differing(self.labels, labels),
            tuple(key for key in self.remove_labels if any(key in each for each in labels)),
            differing(self.metadata, metadata),
            tuple(key for key in self.remove_metadata if any(key in each for each in metadata)),
            None if described else self.description,
            tuple(disk for disk in self.attach if not all(each.disk(disk.source) for each in holders)),
            tuple(source for source in self.detach if any(each.disk(source) for each in holders)),
        )


def same_disk(one: str, other: str) -> bool:
    """A path names its project by id or by number, and one TPU's disks are all in its zone."""
    return one.rpartition("/")[2] == other.rpartition("/")[2]


def _changed(old: Mapping[str, str], new: Mapping[str, str], removed: Sequence[str]) -> dict[str, str]:
    return {key: value for key, value in {**old, **new}.items() if key not in removed}


def why_not_update(tpu: Tpu) -> str:
    """Empty if Google would take an edit of it, now or once it has settled."""
    if tpu.managed_by:
        return "GKE manages it"
    if tpu.phase in (Phase.QUEUED, Phase.GOING, Phase.DEAD):
        return f"it is {tpu.state}"
    return ""
