"""Which disks Google lets a TPU attach and detach. gcloud checks almost none of this."""

import re
from dataclasses import replace

from tpu_tui.cloud.blueprint import DataDisk
from tpu_tui.cloud.edit import Edit, Editable, same_disk
from tpu_tui.errors import BadInput, CloudError, Failure
from tpu_tui.model import Tpu, split_type
from tpu_tui.ops.session import Session

_PATH = re.compile(
    r"(?:(?:https://[\w.]+/compute/\w+/)?projects/(?P<project>[\w.:-]+)/zones/(?P<zone>[\w-]+)/disks/)?"
    r"(?P<name>[a-z][a-z0-9-]{0,62})"
)
_TYPES_TAKEN = {"v2": "pd-balanced", "v3": "pd-balanced", "v4": "pd-balanced", "v6e": "hyperdisk"}


def with_exact_disks(edit: Edit, tpu: Tpu, now: Editable) -> Edit:
    """The edit with each disk under its full path. It raises for one that cannot be attached or detached."""
    detach = tuple(dict.fromkeys(_attached_path(source, tpu, now) for source in edit.detach))
    present = [disk.source for disk in now.disks if disk.source not in detach]
    attach = []
    for disk in edit.attach:
        path = _full_path(disk.source, tpu)
        if any(same_disk(path, other) for other in present):
            hint = "To change its mode, detach it in the same command."
            raise BadInput(f"{tpu.name} would have {disk_name(path)} attached twice.", hint)
        if tpu.worker_count > 1 and not disk.read_only:
            message = f"{tpu.name} has {tpu.worker_count} workers, so it can only attach a disk read-only."
            raise BadInput(message, "Add mode=read-only.")
        present.append(path)
        attach.append(disk._replace(source=path))
    return replace(edit, attach=tuple(attach), detach=detach)


def type_notes(session: Session, tpu: Tpu, disk: DataDisk) -> list[str]:
    """It raises for a disk of a type that does not fit. One that cannot be read is left to Google."""
    name, family = disk_name(disk.source), split_type(tpu.accelerator_type)[0]
    try:
        disk_type = session.cloud.disk_type(disk.source)
    except CloudError as error:
        return [f"Compute Engine shows no disk named {name}."] if error.kind is Failure.NOT_FOUND else []
    taken = _TYPES_TAKEN.get(family, "")
    if disk_type and not disk_type.startswith(taken):
        message = f"{name} is a {disk_type} disk, and {family} takes only {taken}."
        raise BadInput(message, f"Make a {taken} disk from a snapshot of it.")
    if disk_type == "hyperdisk-balanced" and disk.read_only:
        message = f"{name} is a hyperdisk-balanced disk, which cannot be attached read-only."
        raise BadInput(message, "Use a hyperdisk-ml disk, or attach it read-write to a single host.")
    return []


def disk_name(path: str) -> str:
    return path.rpartition("/")[2]


def _full_path(source: str, tpu: Tpu) -> str:
    if not (match := _PATH.fullmatch(source.strip())):
        hint = "Give its name, or projects/PROJECT/zones/ZONE/disks/NAME."
        raise BadInput(f"{source!r} does not name a disk.", hint)
    if match["zone"] not in (None, tpu.zone):
        message = f"The disk {match['name']} is in {match['zone']}, and {tpu.name} is in {tpu.zone}."
        raise BadInput(message, "A TPU can only attach a disk of its own zone.")
    return f"projects/{match['project'] or tpu.project}/zones/{tpu.zone}/disks/{match['name']}"


def _attached_path(source: str, tpu: Tpu, now: Editable) -> str:
    """As it is stored, which is what gcloud needs."""
    exact = any(disk.source == source for disk in now.disks)
    if found := now.disk(source if exact else _full_path(source, tpu)):
        return found.source
    names = ", ".join(disk_name(disk.source) for disk in now.disks)
    hint = f"Its disks: {names}." if names else "It has no data disk."
    raise BadInput(f"{disk_name(source)} is not attached to {tpu.name}.", hint)
