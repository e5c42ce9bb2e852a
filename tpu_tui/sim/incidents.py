"""What happens to a TPU without its owner asking. Callers hold the cloud's lock."""

from tpu_tui.sim.clock import Transition
from tpu_tui.sim.cloud import Cloud
from tpu_tui.sim.faults import error_for
from tpu_tui.sim.queued_calls import suspend
from tpu_tui.sim.records import timestamp
from tpu_tui.sim.resources import Node, Queued

_NOTICE_SECONDS = 10
_REBOOT_SECONDS = 6


def nodes_in(cloud: Cloud, tpu: Node | Queued) -> list[Node]:
    return [tpu] if isinstance(tpu, Node) else cloud.nodes_of(tpu)


def preempt(cloud: Cloud, tpu: Node | Queued, outcome: str, graceful: bool) -> None:
    if isinstance(tpu, Node) and tpu.owner:
        tpu = tpu.owner  # every slice goes
    if graceful:
        cloud.clock.advance(_preempt_after_notice(cloud, tpu, outcome))
    else:
        _take_away(cloud, tpu, outcome)


def reboot(cloud: Cloud, tpu: Node | Queued) -> None:
    """As after maintenance: the same nodes with the same disks, and nothing running on them."""
    ready = [node for node in nodes_in(cloud, tpu) if node.state == "READY"]
    if not ready:
        raise ValueError(f"{tpu.name} is {tpu.state}, and only a running TPU can reboot")
    for node in ready:
        cloud.clock.advance(_restart(cloud, node))


def end_flex_start(cloud: Cloud, tpu: Node | Queued) -> None:
    """It looks just like a preemption, but that the nodes' time is up."""
    queued = tpu.owner if isinstance(tpu, Node) else tpu
    if queued is None or queued.data.get("provisioningModel") != "FLEX_START":
        raise ValueError(f"{tpu.name} is no flex-start")
    for node in cloud.nodes_of(queued):
        cloud.audit.tpu_event("terminate", node.path)
        node.update(
            {"schedulingConfig": node.data["schedulingConfig"] | {"terminationTimestamp": timestamp()}}
        )
    cloud.clock.advance(suspend(cloud, queued, "SERVICE"))


def stockout(cloud: Cloud, zone: str, what: str, over: bool) -> None:
    """`what` is a type, a family or "" for all. An end also ends the narrower stockouts that it covers."""
    if not over:
        cloud.stockouts.add((zone, what))
        return
    for place, each in list(cloud.stockouts):
        if place == zone and what in ("", each, each.rpartition("-")[0]):
            cloud.stockouts.remove((place, each))


def vanish(cloud: Cloud, node: Node) -> None:
    cloud.interrupt(node)
    cloud.remove_node(node)
    if node.owner:
        for _ in suspend(cloud, node.owner, "USER", holds=()):
            pass  # skips each wait


def _preempt_after_notice(cloud: Cloud, tpu: Node | Queued, outcome: str) -> Transition:
    if cloud.workers:
        for node in nodes_in(cloud, tpu):
            cloud.workers.terminate(node)
    yield from cloud.clock.wait(_NOTICE_SECONDS, "preempt")
    if any(_exists(cloud, node) and node.state != "DELETING" for node in nodes_in(cloud, tpu)):
        _take_away(cloud, tpu, outcome)


def _take_away(cloud: Cloud, tpu: Node | Queued, outcome: str) -> None:
    for node in nodes_in(cloud, tpu):
        if node.state != "DELETING":
            cloud.audit.tpu_event("terminate", node.path)
    if isinstance(tpu, Queued):
        cloud.clock.advance(suspend(cloud, tpu, "SERVICE"))
    elif tpu.state != "DELETING":
        cloud.interrupt(tpu, error_for("preempted_during_create", cloud.project, tpu.zone))
        if outcome == "gone":
            cloud.remove_node(tpu)
        else:
            cloud.set_state(tpu, outcome)


def _restart(cloud: Cloud, node: Node) -> Transition:
    cloud.audit.tpu_event("terminate", node.path)
    cloud.set_state(node, "RESTARTING")
    yield from cloud.clock.wait(_REBOOT_SECONDS, "reboot")
    if _exists(cloud, node) and node.state == "RESTARTING":
        cloud.audit.tpu_event("restart", node.path)
        cloud.set_state(node, "READY")


def _exists(cloud: Cloud, node: Node) -> bool:
    return cloud.nodes.get((node.zone, node.name)) is node
