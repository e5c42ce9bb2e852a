"""A managed group's members and status, and the states that it passes through."""

import copy
import secrets

from tpu_tui.sim.cloud import Transition
from tpu_tui.sim.compute import errors, instances
from tpu_tui.sim.compute.bodies import model_of
from tpu_tui.sim.compute.engine import Engine
from tpu_tui.sim.compute.resources import Group, Instance, local_time, metadata_block, metadata_values
from tpu_tui.sim.records import PROJECT_NUMBER, ApiError, Json

_ACTIONS = {"ACTIVATING": "creating", "DEACTIVATING": "deleting"}


def show(group: Group, state: str, waiting: bool = False) -> None:
    """Write the group's status. While it waits, that does not name its topology."""
    size = len(group.member_names)
    status: Json = {"isStable": state not in _ACTIONS, "versionTarget": {"isReached": True}}
    if group.topology:
        applied = {"state": state} if waiting else {"state": state, "acceleratorTopology": group.topology}
        status["appliedAcceleratorTopologies"] = [applied]
        status["bulkInstanceOperation"] = {"inProgress": state == "ACTIVATING"}
        if waiting and group.obstacle and group.obstacle.in_operation()["code"] != "QUOTA_EXCEEDED":
            check = {"error": {"errors": errors_of(group)}, "timestamp": local_time()}
            status["bulkInstanceOperation"]["lastProgressCheck"] = check
    statuses = ["PENDING"] * size if waiting else [str(member.state) for member in group.members]
    status["currentInstanceStatuses"] = {each.lower(): statuses.count(each) for each in statuses}
    actions = {"none": 0, "creating": 0, "deleting": 0} | {_ACTIONS.get(state, "none"): size}
    group.update({"status": status, "currentActions": actions})


def errors_of(group: Group) -> list[Json]:
    """Why it waits."""
    if group.obstacle is None:
        return []
    return [*([errors.TOO_FEW] if group.topology else []), group.obstacle.in_operation()]


def name_members(engine: Engine, group: Group) -> None:
    names: list[str] = []
    while len(names) < group.data["targetSize"]:
        name = f"{group.data['baseInstanceName']}-{secrets.token_hex(2)}"
        if name not in names:
            names.append(name)
    group.member_names = sorted(names) if engine.hide_worker_numbers else names


def add_member(engine: Engine, group: Group, name: str, status: str) -> Instance:
    body = copy.deepcopy(group.template.data["properties"])
    zone = f"zones/{group.zone}"
    for disk in body["disks"]:
        if "/" not in disk.get("source", "/"):
            disk["source"] = f"{zone}/disks/{disk['source']}"
        if disk_type := disk.get("initializeParams", {}).get("diskType"):
            disk["initializeParams"]["diskType"] = f"{zone}/diskTypes/{disk_type}"
    by_number = f"projects/{PROJECT_NUMBER}"
    metadata = metadata_values(body.get("metadata", {})) | {
        "instance-template": group.template.path.replace(engine.root, by_number, 1),
        "created-by": group.path.replace(engine.root, by_number, 1),
    }
    if group.topology and not engine.hide_worker_numbers:
        metadata["agent-worker-number"] = str(group.member_names.index(name))
        metadata["worker-network-endpoints"] = ",".join(group.member_names)
    member = instances.add(
        engine, group.zone, body | {"name": name, "metadata": metadata_block(metadata)}, status
    )
    member.group = group
    group.members.append(member)
    return member


def add_missing_members(engine: Engine, group: Group, status: str) -> None:
    present = {member.name for member in group.members}
    for name in group.member_names:
        if name not in present:
            add_member(engine, group, name, status)


def fill(engine: Engine, group: Group, obstacle: ApiError | None) -> Transition:
    """Wait for capacity, without limit, and then make every member at once."""
    this_round = group.round = group.round + 1
    name_members(engine, group)
    lasting = engine.shortage(group)
    _obstruct(group, obstacle or lasting)
    while group.round == this_round:
        try:
            if engine.waiting_members_exist:
                add_missing_members(engine, group, "PENDING")
            yield from engine.clock.wait(2)
            if group.round == this_round and group.obstacle in (None, lasting):  # an ordered one stays
                now = engine.shortage(group)
                if str(now) != str(group.obstacle):
                    lasting = now
                    _obstruct(group, now)
            if group.round == this_round and not (
                group.obstacle or engine.clock.is_held("queue", group.zone)
            ):
                add_missing_members(engine, group, "PROVISIONING")
                yield from _boot(engine, group)
                return
        except errors.ComputeError as error:  # such as a data disk in use, or an organization's policy
            remove_members(engine, group)
            _obstruct(group, error)
            return


def empty(engine: Engine, group: Group, *holds: str) -> Transition:
    group.round += 1
    group.obstacle = None
    for member in group.members:
        member.deleting = True
        engine.cloud.audit.group_call("delete", member.path, member.id)
        engine.set_status(member, "STOPPING")
    show(group, "DEACTIVATING")
    yield from engine.clock.wait(3, "delete", *holds)
    remove_members(engine, group)
    group.member_names = []
    show(group, "INCOMPLETE")


def remove_members(engine: Engine, group: Group) -> None:
    for member in list(group.members):
        instances.remove(engine, member)


def lose_member(engine: Engine, member: Instance) -> None:
    """One VM has stopped or gone. A slice never heals; independent hosts do, under the same name."""
    group = member.group
    if group is None or group.deleting or group.state == "DEACTIVATING":
        return
    if group.topology:
        group.round += 1
        show(group, "FAILED")
    elif group.data.get("instanceLifecyclePolicy", {}).get("defaultActionOnFailure") != "DO_NOTHING":
        engine.clock.advance(_heal(engine, group, member))


def _obstruct(group: Group, obstacle: ApiError | None) -> None:
    group.obstacle = obstacle
    silent = model_of(group.template.data["properties"]) == "FLEX_START"
    if obstacle and not silent:
        details = {"action": "CREATING", "instance": member_link(group, group.member_names[0])}
        entry = {"timestamp": local_time(), "instanceActionDetails": details}
        group.errors += [entry | {"error": error} for error in errors_of(group)]
    show(group, "ACTIVATING", waiting=True)


def member_link(group: Group, name: str) -> str:
    return f"{group.link.partition(f'/{group.scope}/')[0]}/zones/{group.zone}/instances/{name}"


def _boot(engine: Engine, group: Group) -> Transition:
    this_round = group.round
    for member in group.members:
        engine.cloud.audit.group_call("insert", member.path, member.id)
        engine.set_status(member, "STAGING")
    show(group, "ACTIVATING")
    yield from engine.clock.wait(6, "create", "create_group", "resize_group", zone=group.zone)
    if group.round == this_round:
        for member in group.members:
            instances.run(engine, member)
        show(group, "ACTIVE")


def _heal(engine: Engine, group: Group, member: Instance) -> Transition:
    this_round = group.round
    yield from engine.clock.wait(6, "create", "queue")
    instances.remove(engine, member)
    if group.round == this_round and all(each.name != member.name for each in group.members):
        instances.run(engine, add_member(engine, group, member.name, "STAGING"))
