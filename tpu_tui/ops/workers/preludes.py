"""Giving a command that the user types the prelude of the TPU's last deploy."""

import shlex

from tpu_tui.model import Ref
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.settings import Settings


def with_prelude(settings: Settings, ref: Ref, command: str) -> tuple[str, dict[str, str]]:
    """The command to send, and its variables. The prelude runs as it does for the run. It blocks."""
    deploy = DeployStore(settings, ref).latest()
    if deploy is None or not deploy.recipe.prelude:
        return command, {}
    folder = shlex.quote(f"./{deploy.recipe.folder}")
    from_home = deploy.recipe.after_prelude(f"cd\n{command}")
    return f"[ -d {folder} ] && cd {folder}\n{from_home}", deploy.environment
