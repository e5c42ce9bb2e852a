"""Recipes, with their variables and secrets."""

import io
import os
import posixpath
import re
import shlex
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from tpu_tui import codec
from tpu_tui.errors import BadInput
from tpu_tui.model import Json
from tpu_tui.remote.worker.files import SETUP_SCRIPT
from tpu_tui.remote.worker.state import FOLDER
from tpu_tui.text import suggestion
from tpu_tui.tomlfile import checked, checked_table, read_text, read_toml

# Which variables are secrets even though nobody said so, and showing text without them.


MASK = "***"
SHORTEST_TELLING = 8  # a shorter value turns up in other text by chance
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)KEY)(_|\d*$)"
    r"|(^|_)(KEY|PASS|PAT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK|DSN)(_|\d*$)|_PWD$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)[^/\s:@$]*:[^/\s@$][^/\s@]*(?=@)")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=('[^']*'|"[^"$]*"|[^\s'"$;&|]+)""")


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))


def masked(command: str, secrets: Iterable[str] = ()) -> str:
    """A command to show, without these values or what it gives to a name such as HF_TOKEN or --api-key."""

    def assignment(match: re.Match[str]) -> str:
        return f"{match[1]}={MASK}" if _SECRET_NAME.search(match[1].replace("-", "_")) else match[0]

    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= SHORTEST_TELLING:
            command = command.replace(value, MASK)
    return _PASSWORD_IN_URL.sub(MASK, _ASSIGNMENT.sub(assignment, command))


# Deploy recipes: the `[recipes.NAME]` tables of tpu-tui.toml.


FILE_NAME = "tpu-tui.toml"
DEFAULT = "default"
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LISTS = ("setup", "env_file", "secrets", "prelude", "plot", "checkpoints")  # one string will do for each
_PLAIN_COMMAND = re.compile(r"[\w ./=,:@%+~$*-]+")
_TYPES: dict[str, Any] = {
    "source": str,
    "dest": str,
    "include": tuple[str, ...],
    "exclude": tuple[str, ...],
    "files": list,
    "env": Any,
    "env_file": Any,
    "secrets": Any,
    "prelude": Any,
    "setup": Any,
    "setup_script": str,
    "run": str,
    "plot": Any,
    "checkpoints": Any,
}
_FILE_TYPES = {"source": str, "dest": str, "after_setup": bool}


@dataclass(frozen=True)
class ExtraFile:
    source: Path
    dest: str  # absolute, under `~/`, or else relative to the recipe's destination
    after_setup: bool = False


@dataclass(frozen=True)
class Recipe:
    name: str = DEFAULT
    source: Path | None = None  # None sends no folder
    dest: str = ""  # under the worker's home; empty means the source folder's name
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    files: tuple[ExtraFile, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    setup: str = ""
    setup_script: Path | None = None
    run: str = ""
    env_file: tuple[Path, ...] = ()
    secrets: tuple[str, ...] = ()  # names, whose values come from `env`, this shell or an env file
    prelude: str = ""
    plot: tuple[str, ...] = ()  # the values to draw from the log
    checkpoints: tuple[str, ...] = ()  # as --checkpoints, which takes its place
    source_is_named: bool = field(default=False, compare=False)  # else it is just where we happened to be

    @property
    def folder(self) -> str:
        """Where code goes and commands start, relative to the worker's home."""
        if not self.dest and not self.source:
            return ""
        written = self.dest or (self.source.name if self.source else "")
        folder = posixpath.normpath(re.sub(r"^(~|\$HOME|\$\{HOME\})(/+|$)", "", written))
        if folder == ".":
            problem = "is the home folder"
        elif folder.startswith(("/", "~")) or ".." in folder.split("/"):
            problem = "is outside the home folder"
        elif folder.split("/")[0] in (FOLDER, ".ssh") or "\0" in folder:
            problem = "cannot hold code"
        else:
            return folder
        raise BadInput(f"The destination {written!r} {problem}.", "Name a folder inside it, like my-project.")

    @property
    def setup_command(self) -> str:
        return f"~/{SETUP_SCRIPT}" if self.setup_script else self.setup

    @property
    def secret_env(self) -> dict[str, str]:
        """The part of `env` that is never shown, and is stored only in a private file."""
        return {
            name: value
            for name, value in self.env.items()
            if name in self.secrets or looks_secret(name, value)
        }

    @property
    def plain_env(self) -> dict[str, str]:
        secret = self.secret_env
        return {name: value for name, value in self.env.items() if name not in secret}

    def after_prelude(self, command: str) -> str:
        """The prelude may fail: before the first setup, there is no environment to activate."""
        return f"eval {shlex.quote(self.prelude)}\n{command}" if self.prelude else command

    def remote_path(self, file: ExtraFile) -> str:
        """Absolute, or relative to the worker's home."""
        inside_home = file.dest.startswith("~/")
        path = file.dest[2:].lstrip("/") if inside_home else posixpath.join(self.folder, file.dest)
        if file.dest.endswith("/"):
            path = posixpath.join(path, file.source.name)
        return posixpath.normpath(path)

    def override(
        self,
        *,
        source: str | Path | None = None,
        dest: str | None = None,
        setup: str | None = None,
        run: str | None = None,
        env: Mapping[str, str] | None = None,
        env_file: Sequence[str] = (),
        secrets: Sequence[str] = (),
    ) -> Self:
        """The recipe with flags or a dialog's fields applied. None changes nothing."""
        recipe = replace(self, env=_variables({**self.env, **(env or {})}, "The environment"))
        if env_file:
            recipe = replace(recipe, env_file=(*self.env_file, *_locals(Path.cwd(), env_file)))
        if secrets:
            recipe = replace(recipe, secrets=_names([*self.secrets, *secrets], "The secrets"))
        if source is not None:
            recipe = replace(recipe, source=_local(Path.cwd(), str(source)), source_is_named=True)
        if dest is not None:
            recipe = replace(recipe, dest=dest.strip())
        if setup is not None and setup != self.setup:
            recipe = replace(recipe, setup=setup, setup_script=None)
        if run is not None:
            recipe = replace(recipe, run=run)
        return recipe

    def to_json(self) -> Json:
        """Without its `secret_env`."""
        stored = asdict(self) | {
            "env": self.plain_env,
            "env_file": [str(path) for path in self.env_file],
            "source": str(self.source or ""),
            "setup_script": str(self.setup_script or ""),
            "files": [asdict(file) | {"source": str(file.source)} for file in self.files],
        }
        del stored["source_is_named"]
        return stored

    @classmethod
    def from_json(cls, stored: Json) -> "Recipe":
        absent = {key: None for key in ("source", "setup_script") if stored.get(key) == ""}
        try:
            return codec.decode(Recipe, stored | absent | {"source_is_named": True})
        except codec.Misshapen as error:
            raise BadInput(f"A saved recipe cannot hold {error}.", "Deploy again from the folder.") from error


def find_file(source: Path | None = None) -> Path | None:
    """The recipe file in `source`, else the nearest at or above the working folder."""
    here = Path.cwd()
    folders = [Path(os.path.expanduser(source)), here] if source else [here]
    # Never above a repository or the home folder, where the file could be someone else's.
    for parent in here.parents:
        if (folders[-1] / ".git").exists() or Path.home() not in folders[-1].parents:
            break
        folders.append(parent)
    return next((folder / FILE_NAME for folder in folders if os.path.isfile(folder / FILE_NAME)), None)


def load_recipes(path: Path | None) -> dict[str, Recipe]:
    if path is None:
        return {}
    tables = checked_table(read_toml(path), {"recipes": dict}, str(path)).get("recipes", {})
    base = path.absolute().parent
    return {name: _recipe(name, table, base, f"{path}: recipes.{name}") for name, table in tables.items()}


def choose_recipe(name: str | None = None, source: Path | None = None) -> Recipe:
    """The named recipe, the only one, or `default`. With no file, one that sends the working folder."""
    path = find_file(source)
    recipes = load_recipes(path)
    if not name and len(recipes) <= 1:
        return next(iter(recipes.values()), Recipe(source=Path.cwd()))
    wanted = (name or DEFAULT).strip()
    in_lower_case = {key.lower(): recipe for key, recipe in recipes.items()}
    if found := recipes.get(wanted) or in_lower_case.get(wanted.lower()):
        return found
    if not recipes:
        raise BadInput(f"There is no recipe {name!r}.", f"Add [recipes.{wanted}] to {path or FILE_NAME}.")
    choices = f"Pass --recipe with one of: {', '.join(recipes)}."
    if name:
        raise BadInput(f"{path} has no recipe {name!r}.", suggestion(name, recipes) + choices)
    raise BadInput(f"{path} has several recipes, and none is named {DEFAULT}.", choices)


def _recipe(name: str, table: Any, base: Path, where: str) -> Recipe:
    values = checked_table(table, _TYPES, where)
    listed = {key: _one_or_more(values.get(key, []), f"{where}: {key}") for key in _LISTS}
    if listed["setup"] and values.get("setup_script"):
        raise BadInput(f"{where} has both setup and setup_script.", "Keep one; it can call the other.")
    values |= {
        "source": _local(base, values.get("source", ".")),
        "source_is_named": "source" in values,
        "dest": values.get("dest", "").strip(),
        "setup_script": _local(base, values.get("setup_script", "")),
        "files": tuple(_extra_file(file, base, f"{where}: files") for file in values.get("files", ())),
        "env": _variables(_env_table(values.get("env", {}), f"{where}: env"), f"{where}: env"),
        "env_file": _locals(base, listed["env_file"]),
        "secrets": _names(listed["secrets"], f"{where}: secrets"),
        "prelude": "\n".join(listed["prelude"]),
        "setup": _all_of(listed["setup"]),
        "plot": tuple(name.strip() for name in listed["plot"]),
        "checkpoints": tuple(listed["checkpoints"]),
    }
    return Recipe(name, **values)


def _extra_file(table: Any, base: Path, where: str) -> ExtraFile:
    values = checked_table(table, _FILE_TYPES, where)
    source, dest = _local(base, values.get("source", "")), values.get("dest", "").strip()
    if not source or not dest:
        raise BadInput(f"{where} needs a source and a dest.", 'Write { source = "a.py", dest = "~/b/a.py" }.')
    return ExtraFile(source, "~/" if dest == "~" else dest, values.get("after_setup", False))


def _local(base: Path, written: str) -> Path | None:
    if "\0" in written:
        raise BadInput(f"{written!r} is not a path.", "Remove the null character.")
    return Path(os.path.abspath(base / os.path.expanduser(written.strip()))) if written.strip() else None


def _locals(base: Path, written: Sequence[str]) -> tuple[Path, ...]:
    return tuple(filter(None, (_local(base, path) for path in written)))


def _one_or_more(value: Any, where: str) -> list[str]:
    items = [value] if isinstance(value, str) else checked(value, tuple[str, ...], where)
    return [item for item in items if item.strip()]


def _all_of(commands: list[str]) -> str:
    """One command that runs these in one shell, and ends at the first to fail."""
    if len(commands) == 1:
        return commands[0]
    return " && ".join(
        command if _PLAIN_COMMAND.fullmatch(command) else f"eval {shlex.quote(command)}"
        for command in commands
    )


def _env_table(table: Any, where: str) -> dict[str, str]:
    """Checked here, since the usual complaint would quote the whole table, secrets and all."""
    hint = 'It must be a table of text, like { key = "value" }.'
    if not isinstance(table, dict):
        raise BadInput(f"{where} is not a table.", hint)
    for name, value in table.items():
        if not isinstance(value, str):
            raise BadInput(f"{where}: {name} is not text in quotes.", hint)
    return table


def _variables(env: dict[str, str], where: str) -> dict[str, str]:
    _names(list(env), where)
    return env


def _names(names: Sequence[str], where: str) -> tuple[str, ...]:
    for name in names:
        if "=" in name:
            hint = "Give only its name, and export the value in this shell or put it in an env file."
            raise BadInput(f"{where}: {name.partition('=')[0]} comes with a value.", hint)
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput(f"{where}: {name!r} cannot name a variable.", "Use letters, digits and _.")
    return tuple(dict.fromkeys(names))


# The variables that a recipe takes from this machine: from env files, and from this shell.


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
