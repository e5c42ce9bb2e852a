"""Small conversions between values and the words that people read and type."""

import difflib
import re
import shlex
import time
from collections.abc import Iterable
from functools import lru_cache

from tpu_tui.errors import BadInput

# C0 and C1 controls but tab and newline, line separators, direction overrides and lone surrogates.
_CONTROLS = re.compile("([\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff])")
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([dhms])\s*"


def printable(text: str) -> str:
    """Outside text with nothing left in it that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def shell_word(word: str) -> str:
    """Quote for any POSIX shell, spelling out control characters so that the result is safe to print."""
    parts = _CONTROLS.split(word)
    if len(parts) == 1:
        flag, equals, value = word.partition("=")
        if equals and re.fullmatch(r"--[a-z-]+", flag):
            return f"{flag}={shlex.quote(value)}"
        return shlex.quote(word)
    for position, part in enumerate(parts):
        if position % 2:
            octal = "".join(f"\\{byte:03o}" for byte in part.encode(errors="replace"))
            parts[position] = f"\"$(printf '{octal}')\""
        elif part:
            parts[position] = shlex.quote(part)
    return "".join(parts)


def shell_line(argv: Iterable[str]) -> str:
    return " ".join(map(shell_word, argv))


def shell_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in printable(text).split("\n"))


def parse_duration(text: str) -> float:
    """Seconds from `90`, `45m`, `4h` or `1d12h`."""
    cleaned = text.strip().lower()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", cleaned):
        return float(cleaned)
    if not re.fullmatch(f"(?:{_AMOUNT})+", cleaned):
        raise BadInput(f"{text!r} is not a duration.", "Write it like 90s, 45m, 4h or 1d12h.")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_AMOUNT, cleaned))


def short_duration(seconds: float) -> str:
    """The largest whole unit, as in `12s`, `5m`, `30h` or `3d`."""
    for unit, size, least in (("d", 86400, 2), ("h", 3600, 1), ("m", 60, 1)):
        if seconds >= size * least:
            return f"{int(seconds // size)}{unit}"
    return f"{max(0, int(seconds))}s"


def exact_duration(seconds: float) -> str:
    """For a time that the user chose: `90s` must not read as `1m`."""
    for unit, size in _UNIT_SECONDS.items():
        if seconds >= size and seconds % size == 0:
            return f"{int(seconds // size)}{unit}"
    return f"{seconds:.15g}s"


def time_left(seconds: float) -> str:
    """With two units, or a lock just taken for 4h would read as 3h."""
    if seconds < 3600:
        return short_duration(seconds)
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours}h {minutes}m" if hours < 48 else f"{hours // 24}d {hours % 24}h"


def iso_time(timestamp: float | None) -> str | None:
    if timestamp is None:
        return None
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest valid spelling, or nothing when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f"Did you mean {by_lower[nearest[0]]}? " if nearest else ""


@lru_cache(20_000)
def natural_key(text: str) -> tuple[str | int, ...]:
    """Sorts `box-2` before `box-10`."""
    parts = re.split(r"([0-9]{1,18})", text.lower())
    return tuple(int(part) if position % 2 else part for position, part in enumerate(parts))
