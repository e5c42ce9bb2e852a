"""From what the user typed to the TPUs that they mean, or an error: never a guess."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tpu_tui.errors import BadInput
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import KIND_WORDS, Tpu
from tpu_tui.text import natural_key, suggestion
from tpu_tui.zones import full_zone

LONGEST_PATTERN = 256  # a zone and a name fit twice over, and a long glob is slow to compile


class NoSuchTpu(BadInput):
    pass


def split_pattern(pattern: str) -> tuple[str, str]:
    """The zone, empty if there is none, and the rest."""
    if len(pattern) > LONGEST_PATTERN:
        message = f"The name or glob {pattern[:20]!r}... is over {LONGEST_PATTERN} characters."
        raise BadInput(message, "Give each TPU as an argument of its own.")
    if path := re.fullmatch(r"(?:.*/)?projects/([^/]+)/(?:locations|zones)/([^/]+)/[^/]+/([^/]+)", pattern):
        hint = f"Write it as: {path[2]}/{path[3]} --project={path[1]}"
        raise BadInput(f"{pattern!r} is a resource's full name.", hint)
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
        sweep = " or, if the queued resource is dead, run: tpu-tui sweep"
        hint = f"Choose its row in the app{sweep if any(tpu.is_request for tpu in found) else '.'}"
        kinds = " and a ".join(KIND_WORDS[tpu.kind] for tpu in found)
        raise BadInput(f"{found[0].ref} is both a {kinds}.", hint)
    if len(found) > 1:
        names = ", ".join(str(tpu.ref) for tpu in found)
        raise BadInput(f"{pattern!r} fits several TPUs: {names}.", "Name one of them as ZONE/NAME.")
    return found
