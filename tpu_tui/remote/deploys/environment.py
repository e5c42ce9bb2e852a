"""The variables that a recipe takes from this machine: from env files, and from this shell."""

import io
import os
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys.recipes import VARIABLE_NAME, Recipe
from tpu_tui.remote.deploys.secrecy import SHORTEST_TELLING
from tpu_tui.tomlfile import read_text

MAX_VALUE_BYTES = 100_000  # Linux starts no program that has a variable of 128 KiB
MAX_TOTAL_BYTES = 1_000_000  # nor one whose variables and arguments come to 2 MiB
_SEND_AS_FILE = "Send it as a file, under the recipe's files."
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")


def look_up(recipe: Recipe) -> dict[str, str]:
    """What its `env_file` and `secrets` add to its `env`. Raises BadInput if any of that is missing."""
    found: dict[str, str] = {}
    for path in recipe.env_file:
        found |= read_env_file(path, found)
    found |= {name: os.environ[name] for name in recipe.secrets if name in os.environ}
    everything = {**found, **recipe.env}
    if missing := [name for name in recipe.secrets if name not in everything]:
        raise not_set(missing)
    for name, value in everything.items():
        if "\0" in value or len(value.encode(errors="replace")) > MAX_VALUE_BYTES:
            message = f"The value of {name} has a null character, or is over 100 kB."
            raise BadInput(message, _SEND_AS_FILE)
    for name in recipe.secrets:
        _refuse_in_commands(recipe, name, everything[name])
    return {name: value for name, value in found.items() if name not in recipe.env}


def not_set(names: list[str], where: str = "") -> BadInput:
    verb = "is" if len(names) == 1 else "are"
    return BadInput(
        f"{where}{', '.join(names)} {verb} not set in this shell.",
        f"Run `export {names[0]}=...` first, or put it in an env file and pass --env-file.",
    )


def read_env_file(path: Path, earlier: Mapping[str, str]) -> dict[str, str]:
    """Its errors name a line and never quote it. `earlier` is what the files before it have set."""
    values: dict[str, str] = {}
    known, total = ChainMap(values, dict(earlier), dict(os.environ)), sum(map(len, earlier.values()))
    for entry in parse_stream(io.StringIO(read_text(path))):
        text = entry.original.string
        line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        where = f"{path}, line {line}: "
        if entry.key is None and not entry.error:
            continue
        if entry.key is None or not VARIABLE_NAME.fullmatch(entry.key):
            hint = "Check its quotes, and use letters, digits and _ in the name."
            raise BadInput(f"{where}this is not NAME=VALUE.", hint)
        if entry.value is None:
            if entry.key not in os.environ:
                hint = "Write it as NAME=VALUE, or export that name first."
                raise BadInput(f"{where}there is no value here, and none in this shell.", hint)
            values[entry.key] = os.environ[entry.key]
        elif _SINGLE_QUOTED.match(text):
            values[entry.key] = entry.value
        else:
            values[entry.key] = _expanded(entry.value, known, where)
        if (total := total + len(entry.key) + len(values[entry.key])) > MAX_TOTAL_BYTES:
            raise BadInput(f"{where}the variables up to here come to over 1 MB.", _SEND_AS_FILE)
    return values


def _expanded(value: str, known: Mapping[str, str], where: str) -> str:
    parts = list(parse_variables(value))
    for part in parts:
        if isinstance(part, Variable) and part.default is None and part.name not in known:
            raise not_set([part.name], where)
    pieces = [part.resolve(known) for part in parts]
    if sum(map(len, pieces)) > MAX_VALUE_BYTES:  # before it is built, as each line can double the last
        raise BadInput(f"{where}this value is over 100 kB.", _SEND_AS_FILE)
    return "".join(pieces)


def _refuse_in_commands(recipe: Recipe, name: str, value: str) -> None:
    """It gets there when the user's shell expands "$NAME", and would then be on a worker's command line."""
    commands = {"prelude": recipe.prelude, "setup": recipe.setup, "run command": recipe.run}
    for what, command in commands.items():
        if len(value) >= SHORTEST_TELLING and value in command:
            raise BadInput(
                f"The {what} holds the value of the secret {name}.",
                f"Write ${name} there, with single quotes around the command so that this shell leaves it.",
            )
