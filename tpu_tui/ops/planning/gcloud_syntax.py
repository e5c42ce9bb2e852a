"""Values as gcloud lets people write them: lists, maps, durations, times and sizes."""

import re
from datetime import UTC, datetime, timedelta

from tpu_tui.errors import BadInput
from tpu_tui.text import parse_duration

_DAY = 86400
_YEAR = 365.2422 * _DAY  # as gcloud counts it
_LONGEST = 10 * _YEAR
_UNITS = {"y": _YEAR, "w": 7 * _DAY, "d": _DAY, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_AMOUNT = r"([0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})(ms|[ywdhms])"


class BadCreateOption(BadInput):
    """Names the setting at fault, so that the form can point to it."""

    def __init__(self, key: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.key = key


def parse_list(text: str) -> tuple[str, ...]:
    """gcloud's list syntax: commas, or another separator announced as `^SEPARATOR^`."""
    announced = re.fullmatch(r"\^([^^]+)\^(.*)", text, re.DOTALL)
    separator, rest = announced.groups() if announced else (",", text)
    return tuple(item for item in rest.split(separator) if item)


def parse_map(text: str, key: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in parse_list(text)]
    for name, equals, _ in pairs:
        if not (name.strip() and equals):
            hint = "Write KEY=VALUE,KEY=VALUE. For commas in a value, pick another separator: ^;^a=1,2;b=3"
            raise BadCreateOption(key, f"{name!r} in {key.replace('_', '-')} is not KEY=VALUE.", hint)
    return {name.strip(): value for name, _, value in pairs}


def parse_span(text: str, key: str) -> timedelta:
    """A duration such as `6h`, `1w2d` or ISO 8601's `P1DT6H`."""
    try:
        seconds = _seconds(text)
    except BadInput as error:
        raise BadCreateOption(key, error.message, error.hint) from error
    if not 1 <= seconds <= _LONGEST:
        raise BadCreateOption(key, f"{text!r} is not between a second and ten years.", "Write it like 6h.")
    return timedelta(seconds=round(seconds))


def parse_moment(text: str, key: str) -> datetime:
    """An ISO 8601 time, local unless it has an offset, or `+` and a duration from now."""
    text = text.strip().upper()
    if text.startswith(("+", "P")):
        return datetime.now(UTC) + parse_span(text, key)
    try:
        return datetime.fromisoformat(re.sub(r" ?(UTC|GMT)$", "Z", text)).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        hint = "Write it like 2030-01-31T09:00:00Z. Without the Z it is local time."
        raise BadCreateOption(key, f"{text!r} is not a time.", hint) from error


def parse_gigabytes(text: str, key: str) -> int:
    """A size such as `200`, `200GB` or `1TB`. As in gcloud, a terabyte is 1024 of them."""
    match = re.fullmatch(r"([0-9]{1,9}) ?(?:([GT])(?:I?B)?)?", text.strip().upper())
    if not match:
        raise BadCreateOption(key, f"{text!r} is not a disk size.", "Write it like 200GB or 1TB.")
    return int(match[1]) * (1024 if match[2] == "T" else 1)


def _seconds(text: str) -> float:
    cleaned = text.strip().lower().replace(",", ".")
    if len(cleaned) > 100:
        raise BadInput("That is too long to be a duration.", "Write it like 6h.")
    match = re.fullmatch(rf"\+?(?P<iso>p)?(?P<date>(?:{_AMOUNT})*)t?(?P<time>(?:{_AMOUNT})*)", cleaned)
    if not match or not (match["date"] or match["time"]):
        return parse_duration(text)
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, match["time"]))
    m_is_months = bool(match["iso"])  # until a month or a time of day has been given
    for amount, unit in re.findall(_AMOUNT, match["date"]):
        seconds += float(amount) * (_YEAR / 12 if unit == "m" and m_is_months else _UNITS[unit])
        m_is_months = m_is_months and unit in ("y", "w", "d")
    return seconds
