"""Bringing back the run of TPUs that work as one, such as the slices of a request."""

from tpu_tui.model import Group
from tpu_tui.ops.workers.deployer import Part
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.deploys.progress import DeployResult
from tpu_tui.remote.logs.buffer import LogBuffer


async def redeploy_group(
    bench: Workbench, group: Group, recipe_name: str | None, *, log: LogBuffer, start_only: bool = False
) -> list[DeployResult]:
    """Each member gets its last deploy, and all start or none. `start_only` skips the sync and the setup."""
    parts = [Part(member, log) for member in group.members]
    return await bench.redeploy_together(parts, recipe_name, start_only=start_only)
