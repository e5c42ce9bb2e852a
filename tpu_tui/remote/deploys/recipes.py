"""Deploy recipes: the `[recipes.NAME]` tables of tpu-tui.toml."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tpu_tui import codec
from tpu_tui.errors import BadInput
from tpu_tui.model import Json
from tpu_tui.remote.worker.state import FOLDER
from tpu_tui.text import suggestion
from tpu_tui.tomlfile import checked_table, read_toml

FILE_NAME = "tpu-tui.toml"
DEFAULT = "default"
SETUP_SCRIPT = f"{FOLDER}/setup-script"
_TYPES: dict[str, Any] = {
    "source": str,
    "dest": str,
    "include": tuple[str, ...],
    "exclude": tuple[str, ...],
    "files": list,
    "env": dict[str, str],
    "setup": str,
    "setup_script": str,
    "run": str,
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
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    setup: str = ""
    setup_script: Path | None = None
    run: str = ""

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
    ) -> Self:
        """The recipe with flags or a dialog's fields applied. None changes nothing."""
        recipe = replace(self, env=_variables({**self.env, **(env or {})}, "The environment"))
        if source is not None:
            recipe = replace(recipe, source=_local(Path.cwd(), str(source)))
        if dest is not None:
            recipe = replace(recipe, dest=dest.strip())
        if setup is not None and setup != self.setup:
            recipe = replace(recipe, setup=setup, setup_script=None)
        if run is not None:
            recipe = replace(recipe, run=run)
        return recipe

    def to_json(self) -> Json:
        return asdict(self) | {
            "source": str(self.source or ""),
            "setup_script": str(self.setup_script or ""),
            "files": [asdict(file) | {"source": str(file.source)} for file in self.files],
        }

    @classmethod
    def from_json(cls, stored: Json) -> "Recipe":
        absent = {key: None for key in ("source", "setup_script") if stored.get(key) == ""}
        try:
            return codec.decode(Recipe, stored | absent)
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
    if values.get("setup") and values.get("setup_script"):
        raise BadInput(f"{where} has both setup and setup_script.", "Keep one; it can call the other.")
    values |= {
        "source": _local(base, values.get("source", ".")),
        "dest": values.get("dest", "").strip(),
        "setup_script": _local(base, values.get("setup_script", "")),
        "files": tuple(_extra_file(file, base, f"{where}: files") for file in values.get("files", ())),
        "env": _variables(values.get("env", {}), f"{where}: env"),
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


def _variables(env: dict[str, str], where: str) -> dict[str, str]:
    for name in env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise BadInput(f"{where}: {name!r} cannot name a variable.", "Use letters, digits and _.")
    return env
