"""The ways in for an SSH key that both APIs share: `ssh-keys` in metadata, and OS Login."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from tpu_tui.cloud.account import as_login
from tpu_tui.cloud.failures import unless_refused
from tpu_tui.cloud.http import Http
from tpu_tui.cloud.shapes import Shape, parse
from tpu_tui.cloud.tpu_api import replies
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json, Tpu
from tpu_tui.settings import Settings, region_of


class KeyAccess(ABC):
    """Each API says how its TPUs' own metadata is read and added to."""

    def __init__(self, settings: Settings, http: Http) -> None:
        self._settings, self._http = settings, http

    def account_user(self) -> str:
        return as_login(self._account().partition("@")[0])

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""
        own, project = self._own_metadata(tpu), self._project_metadata()
        if is_on(project | own, "enable-oslogin"):
            region = region_of(tpu.zone) if tpu.api == "compute" else ""
            return self._through_os_login(user, public_key, add=add, region=region)
        if add and (is_on(own, "block-project-ssh-keys") or not admits(project, user, public_key)):
            self._add_key(tpu, user, public_key)
        return user

    @abstractmethod
    def _own_metadata(self, tpu: Tpu) -> dict[str, str]: ...

    @abstractmethod
    def _add_key(self, tpu: Tpu, user: str, public_key: str) -> None: ...

    def _project_metadata(self) -> dict[str, str]:
        url = f"{self._settings.endpoints.compute}projects/{self._settings.project}"
        with unless_refused():  # the TPU roles do not include reading the project
            project = self._ask(replies.PROJECT, "GET", url)
            return {item.key: item.value for item in project.common_instance_metadata.items}
        return {}

    def _through_os_login(self, user: str, public_key: str, *, add: bool, region: str) -> str:
        params = {"projectId": self._settings.project}
        url = f"{self._settings.endpoints.oslogin}v1/users/{quote(self._account(), safe='@')}"
        profile = self._ask(replies.LOGIN_PROFILE, "GET", f"{url}/loginProfile", params)
        keys = [entry.key.split()[:2] for entry in profile.ssh_public_keys.values()]
        if add and not (public_key.split()[:2] in keys and profile.posix_accounts):
            params |= {"regions": region} if region else {}
            body = {"key": public_key}
            profile = self._ask(
                replies.IMPORTED_KEY, "POST", f"{url}:importSshPublicKey", params, body
            ).login_profile
        accounts = sorted(profile.posix_accounts, key=lambda account: not account.primary)
        names = [account.username for account in accounts if account.username]
        return user if user in names or not names else str(names[0])

    def _ask(
        self, shape: Shape, method: str, url: str, params: Json | None = None, body: Json | None = None
    ) -> Any:
        with self._http.translating():
            return parse(self._http.request(method, url, params, body), shape)

    def _account(self) -> str:
        if not (account := self._http.account()):
            raise TpuTuiError(
                "Logging in to this TPU needs your account's address, which these credentials do not give.",
                "Run: gcloud config set account YOUR_EMAIL",
            )
        return account


def is_on(metadata: Mapping[str, str], key: str) -> bool:
    return str(metadata.get(key)).strip().lower() == "true"


def admits(metadata: Mapping[str, str], user: str, public_key: str) -> bool:
    wanted = f"{user}:{public_key}".split()[:2]
    # The console adds keys that expire within minutes, so those do not count.
    lines = [line for line in metadata.get("ssh-keys", "").splitlines() if "expireOn" not in line]
    return any(line.split()[:2] == wanted for line in lines)


def with_key(metadata: dict[str, str], user: str, public_key: str) -> dict[str, str]:
    if admits(metadata, user, public_key):
        return metadata
    keys = f"{metadata.get('ssh-keys', '').rstrip()}\n{user}:{public_key} {user}".lstrip("\n")
    return metadata | {"ssh-keys": keys}
