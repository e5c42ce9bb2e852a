"""What a single host or a slice consists of, from its JSON."""

from tpu_tui.cloud.compute import vms
from tpu_tui.cloud.compute.links import MADE_BY_US, local, parts_of
from tpu_tui.model import Json, Ref


def members_of(raw: Json) -> list[Json]:
    """Its VMs, in worker order."""
    return list(raw.get("members", [raw]))


def is_ours(template_or_policy: Json) -> bool:
    return str(template_or_policy.get("description", "")).startswith(MADE_BY_US)


def paths_of_delete(ref: Ref, raw: Json) -> tuple[str, ...]:
    """What a delete touches, in order: each data disk to keep, as VM#DEVICE; the resource; our parts."""
    kept = [f"{local(vm['selfLink'])}#{disk}" for vm in members_of(raw) for disk in vms.doomed_disks(vm)]
    parts = [raw.get(key, {}) for key in ("template", "policy")]
    paths = [local(part["selfLink"]) for part in parts if is_ours(part)]
    return (*kept, local(raw["selfLink"]), *(path for path in paths if path in parts_of(ref)))
