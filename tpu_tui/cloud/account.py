"""What this machine and its gcloud know of the login, without Google's libraries."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from tpu_tui.errors import CloudError, Failure, TpuTuiError
from tpu_tui.gcloud_config import GcloudConfig, config_dir
from tpu_tui.settings import Settings
from tpu_tui.text import one_line
from tpu_tui.tomlfile import read_text

# What this machine knows about itself when it is a Compute Engine VM.


_PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")


def on_compute_engine() -> bool:
    """Decided with no network call: off Google Cloud, asking the metadata server stalls for seconds."""
    if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
        return False
    return bool(os.environ.get("GCE_METADATA_HOST")) or _is_google_hardware()


def vm_metadata(path: str) -> str | None:
    """A value such as `instance/name`; None when this is no VM or it has no such value."""
    if not on_compute_engine():
        return None
    import http.client  # slow to import, and most machines never get here

    host = os.environ.get("GCE_METADATA_HOST") or "metadata.google.internal"
    try:
        with closing(http.client.HTTPConnection(host, timeout=3)) as connection:
            connection.request("GET", f"/computeMetadata/v1/{path}", headers={"Metadata-Flavor": "Google"})
            reply = connection.getresponse()
            return reply.read().decode(errors="replace") if reply.status == 200 else None
    except (OSError, UnicodeError, http.client.HTTPException):
        return None


@cache
def _is_google_hardware() -> bool:
    try:
        return _PRODUCT_NAME.read_text().startswith("Google")
    except OSError:
        return False


# Whose login is in use, from files and variables alone: a look-up that can fail would change the answer.


def known_account(settings: Settings) -> str:
    """Empty if none is known. gcloud's account stands in for one that the credentials do not name."""
    try:
        named = _named_by_credentials(GcloudConfig(settings.configuration))
    except (TpuTuiError, OSError, ValueError, RecursionError):
        named = ""
    return one_line(named or settings.account).lower()


def _named_by_credentials(gcloud: GcloudConfig) -> str:
    """In the order in which `Login` chooses among them."""
    if chain := gcloud.value("auth/impersonate_service_account"):
        return chain.rpartition(",")[2]
    if os.environ.get("CLOUDSDK_AUTH_ACCESS_TOKEN") or gcloud.value("auth/access_token_file"):
        return ""
    path = gcloud.value("auth/credential_file_override") or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    login = json.loads(read_text(Path(path or config_dir() / "application_default_credentials.json")))
    if not isinstance(login, dict):
        return ""
    acts_as = re.search(r"/serviceAccounts/([^/:]+):", str(login.get("service_account_impersonation_url")))
    return acts_as[1] if acts_as else str(login.get("client_email") or login.get("account") or "")


# Borrowing gcloud's access token, so that whatever it can log in with, we can.


_PATIENCE = 60
_UNDATED_LIFETIME = timedelta(minutes=10)
_NETWORK_WORDS = ("ConnectionError", "TransportError", "Max retries exceeded", "timed out")


def gcloud_is_installed() -> bool:
    return shutil.which("gcloud") is not None


def gcloud_version(variables: Mapping[str, str]) -> int | None:
    """Such as 528; None if gcloud is not there, or does not say."""
    try:
        said = _run(["version"], variables).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"^Google Cloud (?:SDK|CLI) (\d{1,6})\.", said, re.MULTILINE)
    return int(found[1]) if found else None


def borrow_token(
    configuration: str, variables: Mapping[str, str], hint: str, *, renew: bool
) -> tuple[str, datetime]:
    """A token, and when it expires in naive UTC, as google-auth compares times."""
    freshness = "--force-auth-refresh" if renew else "--min-expiry=10m"
    argv = ["config", "config-helper", "--format=json", freshness, "--quiet"]
    try:
        result = _run([*argv, f"--configuration={configuration}"], variables)
    except subprocess.TimeoutExpired as error:
        message = f"gcloud gave no token within {_PATIENCE} seconds."
        raise CloudError(Failure.OUTAGE, message, "Check the network.") from error
    except OSError as error:
        raise CloudError(Failure.LOGIN, f"Cannot run gcloud: {error.strerror}.", hint) from error
    if result.returncode:
        raise _refusal(result.stderr, hint)
    try:
        credential = json.loads(result.stdout)["credential"]
        token, expiry = credential["access_token"], credential.get("token_expiry")
        until = datetime.fromisoformat(expiry) if expiry else datetime.now(UTC) + _UNDATED_LIFETIME
    except (ValueError, LookupError, TypeError) as error:
        raise CloudError(Failure.LOGIN, "gcloud's answer holds no token.", hint) from error
    return token, until.replace(tzinfo=None)


def _run(argv: list[str], variables: Mapping[str, str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        ["gcloud", *argv],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_PATIENCE,
        env={**os.environ, **variables},
        cwd=_working_folder(),
    )


def _refusal(stderr: str, hint: str) -> CloudError:
    """In gcloud's own words: only it knows whether it wants a login, a password again or a role."""
    said = stderr.partition("ERROR:")[2] or stderr
    words = one_line(said.replace("(gcloud.config.config-helper)", ""))[:1000] or "It gave no reason."
    if any(sign in words for sign in _NETWORK_WORDS):
        return CloudError(Failure.OUTAGE, f"gcloud could not reach Google: {words}", "Check the network.")
    return CloudError(Failure.LOGIN, f"gcloud could not log in: {words}", hint)


def _working_folder() -> str:
    """gcloud does not start in a folder that has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return "/"


def as_login(name: str) -> str:
    """How Google spells an account, or the part before its @, as a login on a worker."""
    return re.sub(r"[^a-z0-9]", "_", name.lower())[:32]
