"""Compute Engine's links. They name a host that we never call, and a project by its id or its number."""

import hashlib
import re
from typing import NamedTuple

from tpu_tui.model import Ref
from tpu_tui.zones import region_of

MADE_BY_US = "Made by tpu-tui"  # how the description of our templates and policies begins


def last(link: str) -> str:
    return link.rpartition("/")[2]


def with_project(link: str) -> str:
    """`projects/P/...`, or the text as it is if it names no project."""
    return link[max(0, link.find("projects/")) :]


def local(link: str) -> str:
    """What follows the project, such as `zones/Z/instances/N`."""
    return re.sub(r"^projects/[^/]+/", "", with_project(link))


def scope_of(link: str) -> str:
    """`zones/Z`, `regions/R` or `global`."""
    return local(link).rsplit("/", 2)[0]


def instance_path(ref: Ref) -> str:
    return f"zones/{ref.zone}/instances/{ref.name}"


def group_path(ref: Ref, *, regional: bool) -> str:
    scope = f"regions/{region_of(ref.zone)}" if regional else f"zones/{ref.zone}"
    return f"{scope}/instanceGroupManagers/{ref.name}"


class Parts(NamedTuple):
    """The paths of what a slice needs beside its group, in the order in which they are removed."""

    template: str
    policy: str


def parts_of(ref: Ref) -> Parts:
    """Ours are named after the slice alone, so they can be found again when it has gone."""
    name = f"{ref.name[:46]}-tpu-tui-{hashlib.sha256(str(ref).encode()).hexdigest()[:8]}"
    return Parts(f"global/instanceTemplates/{name}", f"regions/{region_of(ref.zone)}/resourcePolicies/{name}")
