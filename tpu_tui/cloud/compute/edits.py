"""Changing a VM's labels or metadata. Each write replaces the whole set, and carries its fingerprint."""

from collections.abc import Callable

from tpu_tui.cloud.compute import replies, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.links import instance_path
from tpu_tui.cloud.edit import Edit
from tpu_tui.errors import Gone
from tpu_tui.model import Json, Ref, Tpu, Worker

Rewrite = Callable[[dict[str, str]], dict[str, str]]


def read_vm(client: Client, tpu: Tpu, worker: Worker) -> Json:
    """This very VM, and not a later one with its name."""
    for _look in range(2):  # one read is not the truth
        vm = client.surely(instance_path(Ref(tpu.zone, worker.name)), replies.INSTANCE)
        if vm and str(vm.get("id")) == worker.id:
            return vm
    raise Gone(tpu.ref)


def apply_edit(client: Client, tpu: Tpu, edit: Edit) -> str:
    """Edit every VM, and return the last operation; nothing if all were as asked."""

    def edit_vm(worker: Worker) -> str:
        labelled = edit_labels(client, tpu, worker, edit.labels_after)
        return edit_metadata(client, tpu, worker, edit.metadata_after) or labelled

    return next(filter(None, reversed(side_by_side(edit_vm, tpu.workers))), "")


def edit_metadata(client: Client, tpu: Tpu, worker: Worker, edit: Rewrite) -> str:
    def request(vm: Json) -> Json | None:
        old = vms.metadata_of(vm)
        fingerprint = vm.get("metadata", {}).get("fingerprint", "")
        return None if edit(old) == old else {"fingerprint": fingerprint, **vms.as_items(edit(old))}

    return _write(client, tpu, worker, "setMetadata", request)


def edit_labels(client: Client, tpu: Tpu, worker: Worker, edit: Rewrite) -> str:
    def request(vm: Json) -> Json | None:
        old = vm.get("labels", {})
        return (
            None
            if edit(old) == old
            else {"labelFingerprint": vm.get("labelFingerprint", ""), "labels": edit(old)}
        )

    return _write(client, tpu, worker, "setLabels", request)


def _write(
    client: Client, tpu: Tpu, worker: Worker, method: str, request: Callable[[Json], Json | None]
) -> str:
    """The finished operation, if one was needed. `request` gives None for a VM that needs no change."""
    tpu.require_unmanaged()
    path = f"{instance_path(Ref(tpu.zone, worker.name))}/{method}"

    def write() -> str:
        if (body := request(read_vm(client, tpu, worker))) is None:
            return ""
        operation = client.send("POST", path, body=body)
        client.finish(operation, lambda: request(read_vm(client, tpu, worker)) is None)
        return operation

    return client.waits.until_not_busy(write, client.waits.pause)
