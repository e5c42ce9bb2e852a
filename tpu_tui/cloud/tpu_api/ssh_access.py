"""Letting an SSH key in, as gcloud does: through the node's metadata, or OS Login where that is on."""

import time

from tpu_tui.cloud.ssh_keys import Logins, admits, is_on, with_key
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Tpu, WorkerIdentity

_BUSY_ATTEMPTS = 10


class SshAccess:
    def __init__(self, cloud: Calls) -> None:
        self._cloud = cloud
        self._logins = Logins(cloud.settings, cloud.http)

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._cloud.identities(tpu)

    def account_user(self) -> str:
        return self._logins.account_user()

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""
        node, project = self._node_metadata(tpu), self._logins.project_metadata()
        if is_on(project | node, "enable-oslogin"):
            return self._logins.through_os_login(user, public_key, add=add)
        blocked = is_on(node, "block-project-ssh-keys")
        if add and (blocked or not admits(project, user, public_key)):
            self._add_to_node(tpu, user, public_key)
        return user

    def _add_to_node(self, tpu: Tpu, user: str, public_key: str) -> None:
        def shows_key() -> bool:
            node = self._cloud.node(tpu.ref)
            return node is not None and admits(node.raw.get("metadata", {}), user, public_key)

        for attempt in range(1, _BUSY_ATTEMPTS + 1):
            # A patch replaces the whole map and has no etag, so it is read afresh each time.
            metadata = self._node_metadata(tpu)
            if admits(metadata, user, public_key):
                return
            body = {"metadata": with_key(metadata, user, public_key)}
            try:
                path = self._cloud.node_path(tpu.ref)
                self._cloud.wait(self._cloud.call("PATCH", path, {"updateMask": "metadata"}, body), shows_key)
                return
            except CloudError as error:
                if error.kind is not Failure.BUSY or attempt == _BUSY_ATTEMPTS:
                    raise
            time.sleep(self._cloud.settings.poll_interval)

    def _node_metadata(self, tpu: Tpu) -> Json:
        for _look in range(2):  # one read is not the truth
            node = self._cloud.node(tpu.ref)
            if node and node.tpu.id == tpu.id:
                return dict(node.raw.get("metadata", {}))
        raise TpuTuiError(f"{tpu.name} has been deleted or recreated.", "Look again: tpu-tui list")
