"""From what the user typed to the TPUs that they mean, or an error: never a guess."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tpu_tui.errors import BadInput
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Tpu
from tpu_tui.text import natural_key, suggestion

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


class NoSuchTpu(BadInput):
    pass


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


def split_pattern(pattern: str) -> tuple[str, str]:
    """The zone, empty if there is none, and the rest."""
    zone, slash, name = pattern.rpartition("/")
    return full_zone(zone) if slash and zone != "*" else "", name


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def fits(tpu: Tpu, pattern: str) -> bool:
    """Whether the pattern could mean this TPU, as a name, a glob or an index."""
    zone, name = split_pattern(pattern)
    if zone and tpu.zone != zone:
        return False
    if is_glob(name):
        return fnmatchcase(tpu.name, name)
    index = re.search(r"[0-9]+$", tpu.name)
    return bool(name) and name in (tpu.name, tpu.queued_resource, *tpu.node_names, index and index[0])


def select(snapshot: Snapshot, patterns: Sequence[str]) -> list[Tpu]:
    return list(dict.fromkeys(tpu for pattern in patterns for tpu in _select_one(snapshot, pattern)))


def _select_one(snapshot: Snapshot, pattern: str) -> list[Tpu]:
    name = split_pattern(pattern)[1]
    found = [tpu for tpu in snapshot.tpus if fits(tpu, pattern)]
    found.sort(key=lambda tpu: (natural_key(tpu.name), tpu.zone))
    if not found:
        near = suggestion(name, (tpu.name for tpu in snapshot.tpus))
        raise NoSuchTpu(f"No TPU matches {pattern!r}.", f"{near}See what exists: tpu-tui list")
    if is_glob(name):
        return found
    exact = [tpu for tpu in found if tpu.name == name]
    slices = [tpu for tpu in found if tpu.queued_resource == name]
    if not exact and len({tpu.zone for tpu in slices}) == 1:
        return slices  # a queued resource's name stands for all of its nodes
    found = exact or found
    if len(found) > 1 and len({tpu.ref for tpu in found}) == 1:
        hint = "Choose its row in the app or, if the queued resource is dead, run: tpu-tui sweep"
        raise BadInput(f"{found[0].ref} is both a node and a queued resource.", hint)
    if len(found) > 1:
        names = ", ".join(str(tpu.ref) for tpu in found)
        raise BadInput(f"{pattern!r} fits several TPUs: {names}.", "Name one of them as ZONE/NAME.")
    return found
