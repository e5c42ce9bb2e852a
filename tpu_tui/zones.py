"""How zones are spelled."""

import re
from collections.abc import Iterable

from tpu_tui.errors import BadInput

_CONTINENTS = {
    "us": "us",
    "eu": "europe",
    "as": "asia",
    "au": "australia",
    "me": "me",
    "af": "africa",
    "na": "northamerica",
    "sa": "southamerica",
}
_DIRECTIONS = {"n": "north", "s": "south", "e": "east", "w": "west", "c": "central"}


def full_zone(zone: str) -> str:
    """`euw4a` is `europe-west4-a`."""
    zone = zone.strip().lower()
    short = re.fullmatch(r"([a-z]{2})([nsewc]{1,2})([0-9]+)([a-z])", zone)
    if short and short[1] in _CONTINENTS:
        direction = "".join(_DIRECTIONS[letter] for letter in short[2])
        return f"{_CONTINENTS[short[1]]}-{direction}{short[3]}-{short[4]}"
    if not re.fullmatch(r"[a-z]+(-[a-z0-9]+){2,}", zone):
        raise BadInput(
            f"{zone!r} is not a zone.", "Write it like europe-west4-a or euw4a. See: tpu-tui zones"
        )
    return zone


def full_zones(zones: str | Iterable[str]) -> tuple[str, ...]:
    listed = zones.split(",") if isinstance(zones, str) else zones
    return tuple(dict.fromkeys(full_zone(zone) for zone in listed if zone.strip()))


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]
