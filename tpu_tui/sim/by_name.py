"""Finds a TPU in either API by its name, and has things happen to it. Callers hold the cloud's lock."""

from tpu_tui.sim.cloud import find, require_node
from tpu_tui.sim.compute import incidents as compute_incidents
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import Group, Instance
from tpu_tui.sim.tpu import incidents
from tpu_tui.sim.tpu.resources import Host, Node, Queued

Tpu = Node | Queued | Instance | Group


def target(engine: Engine, name: str, zone: str | None) -> Tpu:
    """The node of that name or, failing that, the queued resource, the group or the instance."""
    cloud = engine.cloud
    found = find(cloud.nodes, name, zone) or find(cloud.queued, name, zone)
    return found or compute_incidents.find(engine, name, zone) or require_node(cloud, name, zone)


def is_running(engine: Engine, tpu: Tpu) -> bool:
    if isinstance(tpu, Instance | Group):
        return any(host.state == "RUNNING" for host in compute_incidents.hosts_of(tpu))
    return any(node.state == "READY" for node in incidents.nodes_in(engine.cloud, tpu))


def worker(engine: Engine, name: str, zone: str | None, number: int) -> tuple[Host, int]:
    """The node or instance that has this worker, and its place there."""
    tpu = target(engine, name, zone)
    if isinstance(tpu, Instance | Group):
        return compute_incidents.hosts_of(tpu)[number], 0
    return require_node(engine.cloud, name, zone), number


def preempt(engine: Engine, tpu: Tpu, outcome: str, graceful: bool) -> None:
    if isinstance(tpu, Instance | Group):
        compute_incidents.preempt(engine, tpu, outcome, graceful)
    else:
        incidents.preempt(engine.cloud, tpu, outcome, graceful)


def reboot(engine: Engine, tpu: Tpu) -> None:
    if isinstance(tpu, Instance | Group):
        compute_incidents.reboot(engine, tpu)
    else:
        incidents.reboot(engine.cloud, tpu)


def end_flex_start(engine: Engine, tpu: Tpu) -> None:
    if isinstance(tpu, Instance | Group):
        compute_incidents.end_flex_start(engine, tpu)
    else:
        incidents.end_flex_start(engine.cloud, tpu)
