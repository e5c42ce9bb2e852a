"""Letting an SSH key in, as gcloud does: through the node's metadata, or OS Login where that is on."""

import re
import time
from urllib.parse import quote

from tpu_tui.cloud.tpu_api.client import Cloud, Reading
from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.model import Json, Tpu, WorkerIdentity

_BUSY_ATTEMPTS = 10


class SshAccess:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._cloud.identities(tpu)

    def account_user(self) -> str:
        return re.sub(r"[^a-z0-9]", "_", self._account().partition("@")[0].lower())[:32]

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""
        node, project = self._node(tpu).raw.get("metadata", {}), self._project_metadata()
        if str((project | node).get("enable-oslogin")).strip().lower() == "true":
            return self._through_os_login(user, public_key, add)
        blocked = str(node.get("block-project-ssh-keys")).strip().lower() == "true"
        if add and (blocked or not _admits(project, user, public_key)):
            self._add_to_node(tpu, user, public_key)
        return user

    def _add_to_node(self, tpu: Tpu, user: str, public_key: str) -> None:
        for attempt in reversed(range(_BUSY_ATTEMPTS)):
            # A patch replaces the whole map and has no etag, so it is read afresh each time.
            metadata = self._node(tpu).raw.get("metadata", {})
            if _admits(metadata, user, public_key):
                return
            keys = f"{metadata.get('ssh-keys', '').rstrip()}\n{user}:{public_key} {user}".lstrip("\n")
            body = {"metadata": metadata | {"ssh-keys": keys}}
            try:
                path = self._cloud.node_path(tpu.ref)
                self._cloud.wait(self._cloud.call("PATCH", path, {"updateMask": "metadata"}, body))
                return
            except CloudError as error:
                if error.kind is not Failure.BUSY or not attempt:
                    raise
            time.sleep(self._cloud.settings.poll_interval)

    def _through_os_login(self, user: str, public_key: str, add: bool) -> str:
        http, params = self._cloud.http, {"projectId": self._cloud.project}
        url = f"{self._cloud.settings.endpoints.oslogin}v1/users/{quote(self._account(), safe='@')}"
        profile = http.request("GET", f"{url}/loginProfile", params)
        keys = [entry.get("key", "").split()[:2] for entry in profile.get("sshPublicKeys", {}).values()]
        if add and not (public_key.split()[:2] in keys and profile.get("posixAccounts")):
            reply = http.request("POST", f"{url}:importSshPublicKey", params, {"key": public_key})
            profile = reply.get("loginProfile", {})
        accounts = sorted(profile.get("posixAccounts", []), key=lambda account: not account.get("primary"))
        names = [account["username"] for account in accounts if "username" in account]
        return user if user in names or not names else str(names[0])

    def _project_metadata(self) -> Json:
        url = f"{self._cloud.settings.endpoints.compute}projects/{self._cloud.project}"
        try:
            items = self._cloud.http.request("GET", url).get("commonInstanceMetadata", {}).get("items", [])
        except CloudError as error:
            if error.passing:
                raise
            return {}  # the TPU roles do not include reading the project
        return {item.get("key"): item.get("value", "") for item in items}

    def _node(self, tpu: Tpu) -> Reading:
        reading = self._cloud.node(tpu.ref)
        if not reading or reading.tpu.id != tpu.id:
            raise TpuTuiError(f"{tpu.name} has been deleted or recreated.", "Look again: tpu-tui list")
        return reading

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
