"""The flags that make a recipe, which `deploy` and `launch` share."""

import os
from pathlib import Path
from typing import Any

import click

from tpu_tui.cli.common import Callback
from tpu_tui.remote.deploys.environment import look_up, not_set, read_env_file
from tpu_tui.remote.deploys.recipes import Recipe, choose_recipe

_OPTIONS = [
    click.option("--recipe", "recipe_name", metavar="NAME", help="A recipe in tpu-tui.toml."),
    click.option("--source", metavar="DIR", help="The local folder to send."),
    click.option("--dest", metavar="DIR", help="Where it goes, under each worker's home."),
    click.option("--setup", metavar="CMD", help="Runs on every worker before the run starts."),
    click.option("--run", metavar="CMD", help="Runs detached on every worker."),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME[=VALUE]",
        help="A variable for both, by default with this shell's value; repeatable.",
    ),
    click.option("--env-file", multiple=True, metavar="FILE", help="A file of variables; repeatable."),
    click.option(
        "--secret",
        multiple=True,
        metavar="NAME",
        help="A variable from this shell that is never shown; repeatable.",
    ),
]


def deploy_flags(callback: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        callback = option(callback)
    return callback


def recipe_from(flags: dict[str, Any]) -> Recipe:
    """Takes its own keys out of `flags`. Raises BadInput if a variable or an env file is missing."""
    fields = {key: flags.pop(key, None) for key in ("source", "dest", "setup", "run")}
    pairs, files, secrets = (list(flags.pop(key, ())) for key in ("env", "env_file", "secret"))
    recipe = choose_recipe(
        flags.pop("recipe_name", None), Path(fields["source"]) if fields["source"] else None
    )

    env: dict[str, str] = {}
    for pipe in [file for file in files if Path(file).is_fifo()]:  # such as <(pass show), which reads once
        files.remove(pipe)
        env |= read_env_file(Path(pipe), env)
    piped = list(env)
    # Their values stay with the recipe, so that the app can deploy it again from another shell.
    names = [pair for pair in pairs if "=" not in pair]
    env |= {name: os.environ[name] for name in (*names, *secrets) if name in os.environ}
    env |= dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    recipe = recipe.override(**fields, env=env, env_file=files, secrets=[*secrets, *piped])
    from_files = look_up(recipe)
    if missing := [name for name in names if name not in env and name not in from_files]:
        raise not_set(missing)
    return recipe
