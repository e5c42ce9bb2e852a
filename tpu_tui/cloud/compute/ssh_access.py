"""Letting an SSH key in: through each VM's own metadata, or OS Login. Never through the project's."""

from tpu_tui.cloud.compute import replies, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.edits import edit_metadata, read_vm
from tpu_tui.cloud.compute.links import instance_path
from tpu_tui.cloud.failures import unless_refused
from tpu_tui.cloud.ssh_keys import KeyAccess, with_key
from tpu_tui.model import Ref, Tpu, Worker, WorkerIdentity
from tpu_tui.text import printable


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
