"""Who may call or log in, and their credentials."""

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tpu_tui.sim.records import Json, Request, TokenRefused, invalid, timestamp
from tpu_tui.sim.storage.verbs import VERBS as STORAGE_VERBS

# The credentials that one simulator hands out as files, and the checks on them when they come back.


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


# Who may call the API, and who may log in to a worker.


OWNER = "owner@example.com"  # whoever holds the simulator's secret
COLLEAGUE = "colleague@example.com"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/"
CLOUD_PLATFORM = f"{_GOOGLE_SCOPE}cloud-platform"


class Grant(NamedTuple):
    account: str
    scopes: Sequence[str] = (CLOUD_PLATFORM,)


class Identity:
    def __init__(self) -> None:
        self.secret = f"simulator-{secrets.token_hex(24)}"  # a token that never expires
        self.issued_tokens: dict[str, Grant] = {}
        self.people: dict[str, str] = {}  # the others' tokens, which never expire either, by account
        self.key_files = KeyFiles()
        self._os_login_keys: dict[str, tuple[str, ...]] = {}  # by POSIX name

    def token_of(self, account: str) -> str:
        return self.people.setdefault(account, f"person-{secrets.token_hex(24)}")

    def issue_token(self, account: str = OWNER, scopes: Sequence[str] = (CLOUD_PLATFORM,)) -> Json:
        token = f"issued-{secrets.token_hex(24)}"
        self.issued_tokens[token] = Grant(account, scopes)
        return {"access_token": token, "expires_in": 3599, "token_type": "Bearer"}

    def exchange(self, form: Json) -> Json:
        """A token for a refresh token, or for a service account's signed request."""
        grant = self._grant_for_form(form)
        if not grant.scopes:
            raise TokenRefused("invalid_scope", "Invalid OAuth scope or ID token audience provided.")
        return self.issue_token(*grant)

    def impersonate(self, account: str, body: Json) -> Json:
        scopes = body.get("scope")
        if not isinstance(scopes, list) or not any(scopes):
            raise invalid("Request contains an invalid argument.")
        token = self.issue_token(account, [str(scope) for scope in scopes])["access_token"]
        whole_seconds = timestamp(hours=1).partition(".")[0]
        return {"accessToken": token, "expireTime": f"{whole_seconds}Z"}

    def accepts(self, authorization: str) -> bool:
        return self._grant_for_header(authorization) is not None

    def has_scope(self, authorization: str, verb: str) -> bool:
        """A scope that is not one of Google's was made up by a test, and stands for cloud-platform."""
        narrow = ["iam"] if verb == "impersonate" else []
        if verb in STORAGE_VERBS:
            reads = verb.startswith(("get_", "list_"))
            narrow = ["devstorage.full_control", "devstorage.read_write", *["devstorage.read_only"] * reads]
        enough = (CLOUD_PLATFORM, *(_GOOGLE_SCOPE + scope for scope in narrow))
        grant = self._grant_for_header(authorization)
        scopes = grant.scopes if grant else ()
        return any(scope in enough or not scope.startswith(_GOOGLE_SCOPE) for scope in scopes)

    def account_of(self, request: Request) -> str | None:
        if request.verb == "token":
            with suppress(TokenRefused):
                return self._grant_for_form(request.body or {}).account
            return None
        grant = self._grant_for_header(request.headers.get("Authorization", ""))
        return grant.account if grant else None

    def _grant_for_header(self, authorization: str) -> Grant | None:
        scheme, _, token = authorization.partition(" ")
        if scheme != "Bearer":
            return None
        if secrets.compare_digest(token.encode(), self.secret.encode()):
            return Grant(OWNER)
        person = next((account for account, theirs in self.people.items() if theirs == token), None)
        return Grant(person) if person else self.issued_tokens.get(token)

    def _grant_for_form(self, form: Json) -> Grant:
        match form.get("grant_type", ""):
            case "refresh_token":
                return Grant(self.key_files.user_of(form.get("refresh_token", "")))
            case "urn:ietf:params:oauth:grant-type:jwt-bearer":
                claims = self.key_files.claims_of(form.get("assertion", ""))
                return Grant(claims["iss"], claims.get("scope", "").split())
            case other:
                raise TokenRefused("unsupported_grant_type", f"Invalid grant_type: {other}")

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
        if node.get("block-project-ssh-keys", "").lower() == "true":
            project = {}
        lines = f"{node.get('ssh-keys', '')}\n{project.get('ssh-keys', '')}".splitlines()
        return [line.removeprefix(f"{user}:") for line in lines if line.startswith(f"{user}:")]


def write_service_account(path: Path, project: str, token_uri: str, keys: KeyFiles | None = None) -> None:
    """Only the simulator that `keys` belongs to accepts the file."""
    email = f"simulator@{project}.iam.gserviceaccount.com"
    write_private(path, (keys or KeyFiles()).service_account(email, project, token_uri))


def logins_of(email: str) -> tuple[str, str]:
    """Their name in `ssh-keys`, and under OS Login."""
    return _posix_name(email.partition("@")[0]), _posix_name(email)


def _posix_name(email: str) -> str:
    return re.sub(r"[^a-z0-9]", "_", email.lower())[:32]
