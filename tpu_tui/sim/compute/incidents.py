"""What happens to a TPU in Compute Engine without its owner asking."""

from tpu_tui.sim.clock import Transition
from tpu_tui.sim.compute import groups, instances
from tpu_tui.sim.compute.bodies import seconds
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.instance_calls import interrupt
from tpu_tui.sim.compute.resources import Group, Instance, local_time

_NOTICE_SECONDS = 10
_REBOOT_SECONDS = 6


def find(engine: Engine, name: str, zone: str | None) -> Instance | Group | None:
    every: list[Instance | Group] = [*engine.every(Group), *engine.every(Instance)]
    found = [each for each in every if each.name == name and zone in (None, each.zone)]
    if len({each.zone for each in found}) > 1:
        raise ValueError(f"{name} exists in several zones; say which")
    return found[0] if found else None


def hosts_of(tpu: Instance | Group) -> list[Instance]:
    return [tpu] if isinstance(tpu, Instance) else list(tpu.members)


def preempt(engine: Engine, tpu: Instance | Group, outcome: str, graceful: bool) -> None:
    """Unless `outcome` is TERMINATED or "gone", each VM's termination action decides between them."""
    if isinstance(tpu, Instance) and tpu.group and tpu.group.topology:
        tpu = tpu.group  # the whole slice goes

    def transition(hosts: list[Instance]) -> Transition:
        if graceful:
            if workers := engine.cloud.workers:
                for host in hosts:
                    workers.terminate(host)
            yield from engine.clock.wait(_NOTICE_SECONDS, "preempt")
        for host in hosts:
            if engine.exists(host) and not host.deleting:
                deletes = host.data["scheduling"].get("instanceTerminationAction") == "DELETE"
                vanishes = outcome == "gone" or (deletes and outcome != "TERMINATED")
                _end(engine, host, "preempted", vanishes)

    engine.clock.advance(transition(hosts_of(tpu)))


def halt(engine: Engine, tpu: Instance | Group) -> None:
    """As after `sudo poweroff`: it reads like a preemption, but for the operation."""
    for host in hosts_of(tpu):
        _end(engine, host, "guestTerminate", vanishes=False)


def end_flex_start(engine: Engine, tpu: Instance | Group) -> None:
    """Its time limit is reached, as if it had started that long ago. Any VM can have one."""
    for host in hosts_of(tpu):
        scheduling = host.data["scheduling"]
        host.update({"lastStartTimestamp": local_time(seconds=-seconds(scheduling.get("maxRunDuration")))})
        deletes = scheduling.get("instanceTerminationAction") == "DELETE"
        _end(engine, host, f"deferred{'Delete' if deletes else 'Stop'}", deletes)


def reboot(engine: Engine, tpu: Instance | Group) -> None:
    running = [host for host in hosts_of(tpu) if host.state == "RUNNING"]
    if not running:
        raise ValueError(f"{tpu.name} is {tpu.state}, and only a running TPU can reboot")

    def transition() -> Transition:
        for host in running:
            engine.cloud.audit.compute_event("hostError", host.path, host.id)
            engine.set_status(host, "REPAIRING")
        if isinstance(tpu, Group):
            groups.show(tpu, "REACTIVATING")
        yield from engine.clock.wait(_REBOOT_SECONDS, "reboot")
        for host in running:
            if engine.exists(host) and host.state == "REPAIRING":
                engine.cloud.audit.compute_event("automaticRestart", host.path, host.id)
                engine.set_status(host, "RUNNING")
        if isinstance(tpu, Group) and tpu.state == "REACTIVATING":
            groups.show(tpu, "ACTIVE")

    engine.clock.advance(transition())


def _end(engine: Engine, host: Instance, cause: str, vanishes: bool) -> None:
    interrupt(host)
    engine.begin(host, f"compute.instances.{cause}").end()
    engine.cloud.audit.compute_event(cause, host.path, host.id)
    if vanishes:
        instances.remove(engine, host)
    else:
        engine.set_status(host, "TERMINATED")
    groups.lose_member(engine, host)
