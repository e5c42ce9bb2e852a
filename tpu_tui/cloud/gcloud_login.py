"""Borrowing gcloud's access token, so that whatever it can log in with, we can."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from tpu_tui.errors import CloudError, Failure
from tpu_tui.text import one_line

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
