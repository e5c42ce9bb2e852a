"""Giving a command that the user types the prelude of the TPU's last deploy."""

import shlex
from dataclasses import replace

from tpu_tui.model import Ref
from tpu_tui.remote.deploys.recipes import Recipe, masked
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.settings import Settings


def with_prelude(settings: Settings, ref: Ref, command: str) -> tuple[str, dict[str, str]]:
    """The command to send, and its variables. The prelude runs as it does for the run. It blocks."""
    deploy = DeployStore(settings, ref).latest()
    if deploy is None or not deploy.recipe.prelude:
        return command, {}
    return _after_prelude(deploy.recipe, command), deploy.environment


def shown_with_prelude(settings: Settings, ref: Ref, command: str) -> str:
    """The same as one command to print, which has no secret of the deploy in it."""
    deploy = DeployStore(settings, ref).latest()
    if deploy is None or not deploy.recipe.prelude:
        return command
    recipe = replace(deploy.recipe, prelude=masked(deploy.recipe.prelude, deploy.recipe.secret_env.values()))
    exports = [f"export {name}={shlex.quote(value)}" for name, value in recipe.plain_env.items()]
    return "\n".join([*exports, _after_prelude(recipe, command)])


def _after_prelude(recipe: Recipe, command: str) -> str:
    folder = shlex.quote(f"./{recipe.folder}")
    from_home = recipe.after_prelude(f"cd\n{command}")
    return f"[ -d {folder} ] && cd {folder}\n{from_home}"
