"""Making, editing and removing TPUs, and letting a key in."""

from collections.abc import Callable
from contextlib import suppress

from tpu_tui.cloud.changes import Change, Edit
from tpu_tui.cloud.compute import inserts, replies, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.inserts import Insert
from tpu_tui.cloud.compute.reader import Reader
from tpu_tui.cloud.compute.vms import instance_path, is_ours, last, local, members_of, parts_of
from tpu_tui.cloud.failures import failure, unless_refused
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.ssh_keys import KeyAccess, with_key
from tpu_tui.errors import CloudError, Failure, Gone
from tpu_tui.model import Json, Ref, Tpu, Worker, WorkerIdentity
from tpu_tui.text import printable

# Making and removing TPUs. Each part of a slice is looked for first, so a repeat doubles nothing.


_TRIES = 4


class Writer:
    def __init__(self, client: Client, reader: Reader) -> None:
        self._client, self._reader = client, reader

    def create(self, change: Change) -> str:
        ref, body, project = change.ref, change.body, self._client.project
        if change.kind == "instance":
            return self._insert(inserts.instance(ref, body, project), change.token)
        try:
            self._ensure(inserts.policy(ref, body), change.token)
            self._ensure(inserts.template(ref, body), change.token)
            return self._insert(inserts.group(ref, body, project), change.token)
        except CloudError as refusal:
            if not refusal.transient:
                with suppress(CloudError):
                    self.tidy(ref)
            raise

    def delete(self, reading: Reading, token: str) -> str:
        reading.tpu.require_deletable()
        side_by_side(self._keep_data_disks, members_of(reading.raw))
        return self._client.send("DELETE", local(reading.raw["selfLink"]), token)

    def tidy(self, ref: Ref) -> None:
        """A part that some group uses stays: Google refuses to delete it."""
        present = [path for path in parts_of(ref) if is_ours(self._client.surely(path, replies.NAMED) or {})]
        if present and not (self._reader.group(ref) and self._reader.group(ref)):
            for path in present:
                self._remove(path)

    def _insert(self, insert: Insert, token: str) -> str:
        return self._client.send("POST", insert.path.rpartition("/")[0], token, body=insert.body)

    def _ensure(self, part: Insert, token: str) -> None:
        def as_wanted() -> bool:
            found = self._client.get(part.path, replies.NAMED) or {}
            return bool(found.get("description") == part.body["description"])

        for tries in self._client.waits.tries(_TRIES):
            try:
                found = self._client.get(part.path, replies.NAMED)
                if found and found.get("description") == part.body["description"]:
                    return
                # One of ours with other settings is left from a slice that was deleted in some other way.
                if found and not (is_ours(found) and self._remove(part.path)):
                    raise failure(Failure.EXISTS, f"{last(part.path)} is in use.", self._client.project)
                # Once a reply has come, the same token could only replay it.
                self._client.finish(self._insert(part, token if tries == 1 else ""), as_wanted)
                if as_wanted():
                    return
            except CloudError as error:
                if error.transient or tries == _TRIES:
                    raise
        raise failure(Failure.OUTAGE, f"{last(part.path)} was made, and is not there.", self._client.project)

    def _remove(self, path: str) -> bool:
        """False if it is in use."""

        def gone() -> bool:
            return self._client.get(path, replies.NAMED) is None

        for tries in self._client.waits.tries(_TRIES):
            try:
                self._client.finish(self._client.send("DELETE", path), gone)
                return True
            except CloudError as error:
                if error.kind is Failure.NOT_FOUND and gone():
                    return True
                if error.transient or (tries == _TRIES and error.kind is not Failure.WRONG_STATE):
                    raise
        return False

    def _keep_data_disks(self, vm: Json) -> None:
        path = local(vm["selfLink"])
        for device in vms.doomed_disks(vm):

            def kept(device: str = device) -> bool:
                return device not in vms.doomed_disks(self._client.get(path, replies.INSTANCE) or vm)

            params = {"autoDelete": "false", "deviceName": device}
            self._client.finish(self._client.send("POST", f"{path}/setDiskAutoDelete", params=params), kept)


# Changing a VM's labels or metadata. Each write replaces the whole set, and carries its fingerprint.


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


# Letting an SSH key in: through each VM's own metadata, or OS Login. Never through the project's.


class SshAccess(KeyAccess):
    def __init__(self, client: Client) -> None:
        super().__init__(client.settings, client.http)
        self._client = client

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return side_by_side(
            lambda worker: WorkerIdentity(worker.name, self._host_keys(tpu, worker)), tpu.workers
        )

    def _own_metadata(self, tpu: Tpu) -> dict[str, str]:
        return vms.metadata_of(read_vm(self._client, tpu, tpu.workers[0]))

    def _add_key(self, tpu: Tpu, user: str, public_key: str) -> None:
        def add_to(worker: Worker) -> None:
            edit_metadata(self._client, tpu, worker, lambda metadata: with_key(metadata, user, public_key))

        side_by_side(add_to, tpu.workers)

    def _host_keys(self, tpu: Tpu, worker: Worker) -> tuple[str, ...]:
        path = f"{instance_path(Ref(tpu.zone, worker.name))}/getGuestAttributes"
        reply = {}
        with unless_refused():  # guest attributes are off, or it has yet to publish
            reply = self._client.call("GET", path, {"queryPath": "hostkeys/"})
        items = self._client.checked(reply, replies.GUEST_ATTRIBUTES, may_be_empty=True).query_value.items
        return tuple(printable(f"{item.key} {item.value}") for item in items)
