"""Letting an SSH key in, as gcloud does: through the node's metadata, or OS Login where that is on."""

from tpu_tui.cloud.ssh_keys import KeyAccess, admits, with_key
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu, WorkerIdentity


class SshAccess(KeyAccess):
    def __init__(self, cloud: Calls) -> None:
        super().__init__(cloud.settings, cloud.http)
        self._cloud = cloud

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._cloud.identities(tpu)

    def _add_key(self, tpu: Tpu, user: str, public_key: str) -> None:
        def shows_key() -> bool:
            node = self._cloud.node(tpu.ref)
            return node is not None and admits(node.raw.get("metadata", {}), user, public_key)

        def write() -> None:
            # A patch replaces the whole map and has no etag, so it is read afresh each time.
            metadata = self._own_metadata(tpu)
            if admits(metadata, user, public_key):
                return
            body = {"metadata": with_key(metadata, user, public_key)}
            path = self._cloud.node_path(tpu.ref)
            self._cloud.finish(self._cloud.call("PATCH", path, {"updateMask": "metadata"}, body), shows_key)

        self._cloud.waits.until_not_busy(write, self._settings.poll_interval)

    def _own_metadata(self, tpu: Tpu) -> dict[str, str]:
        for _look in range(2):  # one read is not the truth
            node = self._cloud.node(tpu.ref)
            if node and node.tpu.id == tpu.id:
                return dict(node.raw.get("metadata", {}))
        raise TpuTuiError(f"{tpu.name} has been deleted or recreated.", "Look again: tpu-tui list")
