"""The recipes that a dialog offers."""

from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.recipes import DEFAULT, Recipe, find_file, load_recipes
from tpu_tui.remote.deploys.store import latest_recipe
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.flows.host import ActionScreen


async def recipe_choices(
    host: ActionScreen, tpu: Tpu | None, *, last_first: bool = True
) -> dict[str, Recipe]:
    """With the likeliest first. If either the last deploy or this folder cannot be read, the other."""
    latest = None
    try:
        if tpu:
            latest = await in_thread(lambda: latest_recipe(host.state.session.settings, tpu.ref))
    except TpuTuiError as error:
        host.say(str(error), "warning")
    try:
        recipes = await in_thread(_recipes_here)
    except (OSError, TpuTuiError) as error:
        if latest is None:
            raise
        host.say(str(explained(error)), "warning")
        recipes = {}
    recipes = dict(sorted(recipes.items(), key=lambda named: named[0] != DEFAULT))
    if tpu is None or latest is None:
        return recipes
    name = next((name for name, recipe in recipes.items() if recipe == latest), None)
    if last_first:
        return {name or "as last deployed": latest} | recipes
    return recipes | {name or f"as last deployed to {tpu.name}": latest}


def _recipes_here() -> dict[str, Recipe]:
    return load_recipes(find_file()) or {"this folder": Recipe(source=Path.cwd())}
