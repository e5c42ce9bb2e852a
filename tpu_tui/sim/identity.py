"""Who may call the API, and who may log in to a worker."""

import functools
import hashlib
import json
import re
import secrets
from pathlib import Path

from tpu_tui.sim.errors import invalid
from tpu_tui.sim.records import Json

FIXED_TOKEN = "simulator-token"


class Identity:
    def __init__(self) -> None:
        self.issued_tokens: set[str] = set()
        self._os_login_keys: dict[str, tuple[str, ...]] = {}  # by POSIX name

    def issue_token(self) -> Json:
        token = f"issued-{secrets.token_hex(12)}"
        self.issued_tokens.add(token)
        return {"access_token": token, "expires_in": 3599, "token_type": "Bearer"}

    def accepts(self, authorization: str) -> bool:
        scheme, _, token = authorization.partition(" ")
        return scheme == "Bearer" and (token == FIXED_TOKEN or token in self.issued_tokens)

    def login_profile(self, email: str) -> Json:
        user = _posix_name(email)
        account = {"primary": True, "username": user, "homeDirectory": f"/home/{user}"}
        keys = {hashlib.sha256(key.encode()).hexdigest(): key for key in self._os_login_keys.get(user, ())}
        listed = {digest: {"key": key, "fingerprint": digest} for digest, key in keys.items()}
        profile: Json = {"name": email, "posixAccounts": [account | {"operatingSystemType": "LINUX"}]}
        return profile | ({"sshPublicKeys": listed} if listed else {})

    def import_key(self, email: str, body: Json) -> Json:
        if not isinstance(body.get("key"), str):
            raise invalid("The request has no SSH public key.")
        user = _posix_name(email)
        self._os_login_keys[user] = (*self._os_login_keys.get(user, ()), body["key"])
        return {"loginProfile": self.login_profile(email)}

    def public_keys(self, user: str, node: dict[str, str], project: dict[str, str]) -> list[str]:
        """The keys that admit `user`, given the node's and the project's metadata."""
        if (project | node).get("enable-oslogin", "").lower() == "true":  # metadata keys are then ignored
            return list(self._os_login_keys.get(user, ()))
        lines = f"{node.get('ssh-keys', '')}\n{project.get('ssh-keys', '')}".splitlines()
        return [line.removeprefix(f"{user}:") for line in lines if line.startswith(f"{user}:")]


def write_service_account(path: Path, project: str, token_uri: str) -> None:
    account = {
        "type": "service_account",
        "project_id": project,
        "private_key_id": secrets.token_hex(20),
        "private_key": _throwaway_rsa_key(),
        "client_email": f"simulator@{project}.iam.gserviceaccount.com",
        "client_id": "100000000000000000001",
        "token_uri": token_uri,
    }
    path.touch(0o600)
    path.write_text(json.dumps(account))


@functools.cache
def _throwaway_rsa_key() -> str:
    import asyncssh  # slow to import, and most simulators never need it

    return asyncssh.generate_private_key("ssh-rsa").export_private_key("pkcs8-pem").decode()


def _posix_name(email: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", email.lower())[:32]
