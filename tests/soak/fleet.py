"""The simulator's TPUs of every kind, as a soak's judge needs them."""

from typing import NamedTuple

from tests.support import compute
from tests.support.scenes import settings_of

COMPUTE_VERBS = (
    *("get_instance", "create_instance", "delete_instance", "get_group", "create_group", "delete_group"),
    *("create_template", "delete_template", "create_policy", "delete_policy", "compute_operation"),
)
_WORDS = {"RUNNING": "READY", "ACTIVE": "READY", "STAGING": "CREATING", "ACTIVATING": "CREATING"}


class Held(NamedTuple):
    name: str
    zone: str
    state: str


def tpus(sim):
    found = [(node["name"], node["name"].split("/")[3], node["state"]) for node in sim.nodes()]
    for vm in sim.compute.instances():
        if not any(item["key"] == "created-by" for item in vm["metadata"].get("items", ())):
            found.append((vm["name"], vm["zone"], vm["status"]))
    for group in sim.compute.groups():
        found.append(
            (group["name"], group["zone"], group["status"]["appliedAcceleratorTopologies"][0]["state"])
        )
    return [
        Held(name.split("/")[-1], zone.split("/")[-1], _WORDS.get(state, state))
        for name, zone, state in found
    ]


def settings(sim, name):
    return settings_of(node) if (node := sim.node(name)) else compute.settings_of(sim, name)


def strays(sim):
    """Disks, templates and policies that nothing uses."""
    groups = len(sim.compute.groups())
    parts = len(sim.compute.templates()) + len(sim.compute.policies())
    return len(sim.compute.disks()) - len(sim.compute.instances()) + parts - 2 * groups
