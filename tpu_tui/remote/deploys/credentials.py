"""Telling a credential by its name or its format."""

import os
import re
import stat
from pathlib import Path

_PATH = re.compile(
    r"(^|/)(\.env(\.(?!example$|sample$|template$)[^/]+)?|\.envrc|\.netrc|\.git-credentials|\.pypirc|\.npmrc"
    r"|\.boto|\.ssh|\.aws|\.kube|\.gnupg|\.config/gcloud|\.docker/config\.json|huggingface/token"
    r"|\.(bash|zsh|python|psql|mysql)_history|fish_history|\.pgpass|\.config/gh"
    r"|kaggle\.json|client_secrets?[^/]*\.json|[^/]*\.p12)$"
)
_TEXT = re.compile(
    rb'\A\s*-----BEGIN [A-Z ]*PRIVATE KEY|"type"\s*:\s*"(service_account|authorized_user|external_account)"'
)
_SUFFIXES = ("", ".json", ".pem", ".key")
_MAX_BYTES = 20_000


def is_credential(root: Path, path: str, status: os.stat_result) -> bool:
    if _PATH.search(path):
        return True
    small_file = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES
    if not small_file or os.path.splitext(path)[1] not in _SUFFIXES:
        return False
    return bool(_TEXT.search((root / path).read_bytes()))
