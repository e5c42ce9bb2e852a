"""The credentials that one simulator hands out as files, and the checks on them when they come back."""

import functools
import json
import secrets
from pathlib import Path

from tpu_tui.sim.errors import TokenRefused
from tpu_tui.sim.records import Json


class KeyFiles:
    def __init__(self) -> None:
        self._service_accounts: set[str] = set()
        self._users: dict[str, str] = {}  # by refresh token

    def service_account(self, email: str, project: str, token_uri: str) -> Json:
        self._service_accounts.add(email)
        return {
            "type": "service_account",
            "project_id": project,
            "private_key_id": secrets.token_hex(20),
            "private_key": self._key_pair[0],
            "client_email": email,
            "client_id": "100000000000000000001",
            "token_uri": token_uri,
        }

    def user(self, email: str, token_uri: str) -> Json:
        refresh_token = f"refresh-{secrets.token_hex(24)}"
        self._users[refresh_token] = email
        return {
            "type": "authorized_user",
            "account": "",  # as gcloud leaves it
            "client_id": "simulator.apps.example.com",
            "client_secret": "not-checked",
            "refresh_token": refresh_token,
            "token_uri": token_uri,
        }

    def user_of(self, refresh_token: str) -> str:
        if refresh_token not in self._users:
            raise TokenRefused("invalid_grant", "Token has been expired or revoked.")
        return self._users[refresh_token]

    def claims_of(self, assertion: str) -> Json:
        """What a service account's signed request says, if one of our keys signed it."""
        from google.auth import jwt  # slow to import, and most simulators never need it

        forged = TokenRefused("invalid_grant", "Invalid JWT Signature.")
        if not self._service_accounts:
            raise forged
        try:
            claims: Json = jwt.decode(assertion, certs=self._key_pair[1])
        except (ValueError, TypeError):
            raise forged from None
        if claims.get("iss") not in self._service_accounts:
            raise TokenRefused("invalid_grant", "Invalid grant: account not found")
        return claims

    @functools.cached_property
    def _key_pair(self) -> tuple[str, str]:
        import asyncssh  # slow to import too

        key = asyncssh.generate_private_key("ssh-rsa")
        return key.export_private_key("pkcs8-pem").decode(), key.export_public_key("pkcs8-pem").decode()


def write_private(path: Path, credentials: Json) -> Path:
    path.touch(0o600)
    path.write_text(json.dumps(credentials))
    return path
