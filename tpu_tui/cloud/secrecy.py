"""Telling which metadata values must not be shown."""

import re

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
