"""Which variables are secrets even though nobody said so, and showing text without them."""

import re
from collections.abc import Iterable

MASK = "***"
SHORTEST_TELLING = 8  # a shorter value turns up in other text by chance
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY)(_|\d*$)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK|DSN)(_|\d*$)|_PWD$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s:@$]*:[^/\s@$][^/\s@]*(?=@)")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=('[^']*'|"[^"$]*"|[^\s'"$;&|]+)""")


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))


def masked(command: str, secrets: Iterable[str] = ()) -> str:
    """A command to show, without these values or what it gives to a name such as HF_TOKEN or --api-key."""

    def assignment(match: re.Match[str]) -> str:
        return f"{match[1]}={MASK}" if _SECRET_NAME.search(match[1].replace("-", "_")) else match[0]

    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= SHORTEST_TELLING:
            command = command.replace(value, MASK)
    return _PASSWORD_IN_URL.sub(MASK, _ASSIGNMENT.sub(assignment, command))
