"""Whose login is in use, from files and variables alone: a look-up that can fail would change the answer."""

import json
import os
import re
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.gcloud_config import GcloudConfig, config_dir
from tpu_tui.settings import Settings
from tpu_tui.text import one_line
from tpu_tui.tomlfile import read_text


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
