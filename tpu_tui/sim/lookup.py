"""Finding a resource by a name whose zone may be left out."""

from collections.abc import Mapping
from typing import TypeVar

from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.resources import Node, Resource

R = TypeVar("R", bound=Resource)


def find(resources: Mapping[tuple[str, str], R], name: str, zone: str | None) -> R | None:
    if zone:
        return resources.get((zone, name))
    found = [resource for resource in resources.values() if resource.name == name]
    if len(found) > 1:
        raise ValueError(f"{name} exists in several zones; say which")
    return found[0] if found else None


def require_node(cloud: Cloud, name: str, zone: str | None) -> Node:
    if (node := find(cloud.nodes, name, zone)) is None:
        raise KeyError(f"no node is named {name}")
    return node
