"""`--log-http`, and which values are never shown."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from tpu_tui.storage import private_dir

# Telling which metadata values must not be shown.


HIDDEN = "<hidden>"
_WORDS = (
    "secret|token|passw|passphrase|credential|auth(?!or)|private|apikey|(?<![a-z])(?:pass|pwd|key)(?![a-z])"
)
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
_SECRET_TEXT = re.compile(
    # As a script sets one.
    rf"(?i:{_WORDS})[\w-]{{0,40}}[\"']?(?:[ \t]{{0,4}}[=:][ \t]{{0,4}}| )[\"']?[^\s$\"']{{6}}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY"
    r"|://[^/\s:]{1,100}:[^/\s@]{1,200}@"  # a password in a URL
    r"|\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[a-z]-|AKIA|AIza|ya29\.|eyJ|Bearer )[\w-]{8}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+=]{24,}")


def must_be_hidden(key: str, value: str) -> bool:
    """It errs towards hiding."""
    if not value:
        return False
    random_looking = any(not word.isalpha() and not word.isdigit() for word in _LONG_WORD.findall(value))
    return random_looking or bool(_SECRET_NAME.search(key) or _SECRET_TEXT.search(value))


# `--log-http`: every request and its reply, with no secret in them.
#
# Headers are never written. Of a login's bodies only a few named fields are, and of a body that is no JSON
# object only its size. Secrets are also remembered, word by word, since an error message can quote them.


VARIABLE = "TPU_TUI_LOG_HTTP"  # so that a detached job inherits the choice
_LOG = logging.getLogger("tpu_tui.http")
_WORD = re.compile(r"[\w-]+")
# A node's metadata is a map, while a project's and the guest attributes are lists of key and value.
_SECRET_FIELD = re.compile(r"(?i)^metadata$|^value$|(?<!page)token|secret|password|assertion|private_?key")
_HARMLESS_IN_LOGINS = ("error", "error_description", "grant_type", "scope", "expires_in", "token_type")
_secret_words: set[str] = set()


def start(path: Path | None = None) -> None:
    """Trace to a file, or else to stderr, in this process and the jobs that it starts."""
    os.environ[VARIABLE] = "1"
    if is_on() and path is None:
        return
    handler: logging.Handler = logging.StreamHandler()
    if path:
        private_dir(path.parent)
        path.touch(0o600)
        handler = logging.FileHandler(path, "w", encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    _LOG.handlers = [handler]
    _LOG.propagate = False
    _LOG.setLevel(logging.DEBUG)


def is_inherited() -> bool:
    return os.environ.get(VARIABLE) == "1"


def is_on() -> bool:
    return bool(_LOG.handlers)


def keep_secret(value: str) -> None:
    """From now on, hide its words wherever they are quoted. In a long text, plain short words are let be."""
    if not is_on():
        return
    for word in _WORD.findall(f"{value} {unquote(value)}"):
        telling = len(value) <= 100 or len(word) >= 8 or not word.isalpha()
        if telling and len(word) > 2:
            _secret_words.add(word)


def scrubbed(text: str) -> str:
    return _WORD.sub(lambda word: HIDDEN if word[0] in _secret_words else word[0], text)


def record(
    method: str, url: str, sent: bytes, outcome: str, received: bytes, seconds: float, *, login: bool
) -> None:
    bodies = {">": sent, "<": received}
    # Both bodies give up their secrets before either is written.
    try:
        masked = {mark: _without_secrets(data, login) for mark, data in bodies.items() if data}
        shown = [f"  {mark} {json.dumps(_without_quotes(body))}" for mark, body in masked.items()]
    except RecursionError:
        shown = ["  (nested too deeply to show)"]
    address = without_passwords(url.partition("?")[0] if login else url)
    _LOG.debug("%s", "\n".join([f"{method} {address} {outcome} {seconds * 1000:.0f} ms", *shown]))


def without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _without_secrets(data: bytes, login: bool) -> Any:
    text = data.decode(errors="replace")
    try:
        body = json.loads(text)
    except ValueError:
        body = dict(parse_qsl(text)) if login and "grant_type=" in text else None
    if not isinstance(body, dict):
        return f"{len(data)} bytes, not a JSON object"
    if login:
        return {key: value if key in _HARMLESS_IN_LOGINS else _hidden(value) for key, value in body.items()}
    return _masked(body)


def _masked(value: Any, field: str = "") -> Any:
    if isinstance(value, dict) and str(value.get("@type")).endswith((".OperationMetadata", ".ErrorInfo")):
        return value  # Google's own "metadata", which says what an operation or an error is about
    if _SECRET_FIELD.search(field):
        return _hidden(value)
    if field == "key" and " " in str(value):  # an SSH key, not an attribute's name
        return _hidden(value)
    if isinstance(value, dict):
        return {key: _masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return value


def _hidden(value: Any) -> Any:
    """Keys stay, since which are there is often the question."""
    if isinstance(value, dict):
        return {key: _hidden(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item) for item in value]
    keep_secret(str(value))
    return HIDDEN


def _without_quotes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_quotes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_quotes(item) for item in value]
    return scrubbed(value) if isinstance(value, str) and value != HIDDEN else value
