"""An edit as a node's JSON. A patch replaces a whole map or list, so it is built on a fresh read."""

from tpu_tui.cloud.blueprint import DataDisk
from tpu_tui.cloud.edit import Edit, Editable, same_disk
from tpu_tui.model import Json


def editable(node: Json) -> Editable:
    disks = tuple(
        DataDisk(disk.get("sourceDisk", ""), disk.get("mode") == "READ_ONLY")
        for disk in node.get("dataDisks", ())
    )
    return Editable(node.get("labels", {}), node.get("metadata", {}), node.get("description", ""), disks)


def patch_of(node: Json, edit: Edit) -> Json:
    """The fields that the edit touches, with their new values."""
    patch: Json = {}
    if "labels" in edit.parts:
        patch["labels"] = edit.labels_after(node.get("labels", {}))
    if "metadata" in edit.parts:
        patch["metadata"] = edit.metadata_after(node.get("metadata", {}))
    if edit.description is not None:
        patch["description"] = edit.description
    if "disks" in edit.parts:
        replaced = (*edit.detach, *(disk.source for disk in edit.attach))
        kept = [
            disk
            for disk in node.get("dataDisks", ())
            if not any(same_disk(disk.get("sourceDisk", ""), source) for source in replaced)
        ]
        attached = [
            {"sourceDisk": disk.source, "mode": "READ_ONLY" if disk.read_only else "READ_WRITE"}
            for disk in edit.attach
        ]
        patch["dataDisks"] = kept + attached
    return patch
