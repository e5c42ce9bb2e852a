"""Letting an SSH key in, as gcloud does: through the node's metadata, or OS Login where that is on."""

import re
import time
from typing import Any
from urllib.parse import quote

from tpu_tui.cloud.shapes import Shape, parse
from tpu_tui.cloud.tpu_api import replies
from tpu_tui.cloud.tpu_api.calls import Calls
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Tpu, WorkerIdentity

_BUSY_ATTEMPTS = 10


class SshAccess:
    def __init__(self, cloud: Calls) -> None:
        self._cloud = cloud

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._cloud.identities(tpu)

    def account_user(self) -> str:
        return re.sub(r"[^a-z0-9]", "_", self._account().partition("@")[0].lower())[:32]

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""
        node, project = self._node_metadata(tpu), self._project_metadata()
        if str((project | node).get("enable-oslogin")).strip().lower() == "true":
            return self._through_os_login(user, public_key, add)
        blocked = str(node.get("block-project-ssh-keys")).strip().lower() == "true"
        if add and (blocked or not _admits(project, user, public_key)):
            self._add_to_node(tpu, user, public_key)
        return user

    def _add_to_node(self, tpu: Tpu, user: str, public_key: str) -> None:
        def shows_key() -> bool:
            node = self._cloud.node(tpu.ref)
            return node is not None and _admits(node.raw.get("metadata", {}), user, public_key)

        for attempt in range(1, _BUSY_ATTEMPTS + 1):
            # A patch replaces the whole map and has no etag, so it is read afresh each time.
            metadata = self._node_metadata(tpu)
            if _admits(metadata, user, public_key):
                return
            keys = f"{metadata.get('ssh-keys', '').rstrip()}\n{user}:{public_key} {user}".lstrip("\n")
            body = {"metadata": metadata | {"ssh-keys": keys}}
            try:
                path = self._cloud.node_path(tpu.ref)
                self._cloud.wait(self._cloud.call("PATCH", path, {"updateMask": "metadata"}, body), shows_key)
                return
            except CloudError as error:
                if error.kind is not Failure.BUSY or attempt == _BUSY_ATTEMPTS:
                    raise
            time.sleep(self._cloud.settings.poll_interval)

    def _through_os_login(self, user: str, public_key: str, add: bool) -> str:
        params = {"projectId": self._cloud.project}
        url = f"{self._cloud.settings.endpoints.oslogin}v1/users/{quote(self._account(), safe='@')}"
        profile = self._ask(replies.LOGIN_PROFILE, "GET", f"{url}/loginProfile", params)
        keys = [entry.key.split()[:2] for entry in profile.ssh_public_keys.values()]
        if add and not (public_key.split()[:2] in keys and profile.posix_accounts):
            reply = self._ask(
                replies.IMPORTED_KEY, "POST", f"{url}:importSshPublicKey", params, {"key": public_key}
            )
            profile = reply.login_profile
        accounts = sorted(profile.posix_accounts, key=lambda account: not account.primary)
        names = [account.username for account in accounts if account.username]
        return user if user in names or not names else str(names[0])

    def _project_metadata(self) -> Json:
        url = f"{self._cloud.settings.endpoints.compute}projects/{self._cloud.project}"
        try:
            project = self._ask(replies.PROJECT, "GET", url)
        except CloudError as error:
            if error.passing:
                raise
            return {}  # the TPU roles do not include reading the project
        return {item.key: item.value for item in project.common_instance_metadata.items}

    def _node_metadata(self, tpu: Tpu) -> Json:
        for _look in range(2):  # one read is not the truth
            node = self._cloud.node(tpu.ref)
            if node and node.tpu.id == tpu.id:
                return dict(node.raw.get("metadata", {}))
        raise TpuTuiError(f"{tpu.name} has been deleted or recreated.", "Look again: tpu-tui list")

    def _ask(
        self, shape: Shape, method: str, url: str, params: Json | None = None, body: Json | None = None
    ) -> Any:
        with self._cloud.http.translating():
            return parse(self._cloud.http.request(method, url, params, body), shape)

    def _account(self) -> str:
        if not (account := self._cloud.account()):
            raise TpuTuiError(
                "Logging in to this TPU needs your account's address, which these credentials do not give.",
                "Run: gcloud config set account YOUR_EMAIL",
            )
        return account


def _admits(metadata: Json, user: str, public_key: str) -> bool:
    wanted = f"{user}:{public_key}".split()[:2]
    # The console adds keys that expire within minutes, so those do not count.
    lines = [line for line in metadata.get("ssh-keys", "").splitlines() if "expireOn" not in line]
    return any(line.split()[:2] == wanted for line in lines)
