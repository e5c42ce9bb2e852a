"""Letting an SSH key in: through each VM's own metadata, or OS Login. Never through the project's."""

from tpu_tui.cloud.compute import replies, vms
from tpu_tui.cloud.compute.client import Client, side_by_side
from tpu_tui.cloud.compute.edits import edit_metadata, read_vm
from tpu_tui.cloud.compute.links import instance_path
from tpu_tui.cloud.ssh_keys import Logins, admits, is_on, with_key
from tpu_tui.errors import CloudError
from tpu_tui.model import Ref, Tpu, Worker, WorkerIdentity
from tpu_tui.text import printable
from tpu_tui.zones import region_of


class SshAccess:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._logins = Logins(client.settings, client.http)

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return side_by_side(
            lambda worker: WorkerIdentity(worker.name, self._host_keys(tpu, worker)), tpu.workers
        )

    def account_user(self) -> str:
        return self._logins.account_user()

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""
        own = vms.metadata_of(read_vm(self._client, tpu, tpu.workers[0]))
        project = self._logins.project_metadata()
        if is_on(project | own, "enable-oslogin"):
            return self._logins.through_os_login(user, public_key, add=add, region=region_of(tpu.zone))

        def add_key(worker: Worker) -> None:
            edit_metadata(self._client, tpu, worker, lambda metadata: with_key(metadata, user, public_key))

        if add and (is_on(own, "block-project-ssh-keys") or not admits(project, user, public_key)):
            side_by_side(add_key, tpu.workers)
        return user

    def _host_keys(self, tpu: Tpu, worker: Worker) -> tuple[str, ...]:
        path = f"{instance_path(Ref(tpu.zone, worker.name))}/getGuestAttributes"
        try:
            reply = self._client.call("GET", path, {"queryPath": "hostkeys/"})
        except CloudError as error:
            if error.passing:
                raise
            return ()  # guest attributes are off, or it has yet to publish
        items = self._client.checked(reply, replies.GUEST_ATTRIBUTES, may_be_empty=True).query_value.items
        return tuple(printable(f"{item.key} {item.value}") for item in items)
