"""From the paths that people type to places on a worker, and names at home."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tpu_tui.errors import BadInput
from tpu_tui.remote.worker.listing import has_wildcard

WORKER_FOLDER = re.compile(r"worker-\d+")
_LONGEST_NAME = 255


@dataclass(frozen=True)
class WantedPath:
    typed: str
    name: str  # what it is called at home, unless it turns out to be a glob
    places: tuple[str, ...]  # to try in order; absolute, or relative to the worker's home

    def allows(self, top: str) -> bool:
        """Whether a worker may answer with this name directly under the destination."""
        if top == self.name:
            return True
        patterns = [part for part in self.typed.split("/") if has_wildcard(part)]
        if "**" in patterns:  # it may stand for no folder at all
            patterns += self.typed.split("**/")[-1].split("/")[:1]
        hidden = top.startswith(".")
        return any(fnmatchcase(top, pattern) and hidden == pattern.startswith(".") for pattern in patterns)


def refuse_url(typed: str, hint: str) -> None:
    """Also `host:/path`, and `gs:/bucket`, which is what a Path makes of a URL."""
    if re.match(r"\s*([\w+.@-]+:/|gs:)", typed):
        raise BadInput(f"{typed!r} is a URL, not a path.", hint)


def remote_path(typed: str, folder: str) -> str:
    """Absolute, or relative to the worker's home. `folder` is where a relative path starts."""
    if not typed.strip() or "\0" in typed:
        raise BadInput(f"{typed!r} is not a path.", "Name a file or a folder, like out or ~/data.")
    refuse_url(typed, "Name a path on the worker. For a bucket, use gcloud storage.")
    if home := re.match(r"(~|\$HOME|\$\{HOME\})(/+|$)", typed):
        return f"./{typed[home.end() :]}"
    return posixpath.join(".", folder, typed)


def under_our_home(typed: str) -> str | None:
    """The shell here turns ~/out into this machine's home folder. This is what was then meant."""
    home = str(Path.home()).rstrip("/")
    if home and f"{typed}/".startswith(f"{home}/"):
        return f".{typed.removeprefix(home)}"
    return None


def places_of(typed: str, folder: str) -> tuple[str, ...]:
    """What a path may mean on a worker, the likelier first."""
    place, meant = remote_path(typed, folder), under_our_home(typed)
    return (place, meant) if meant else (place,)


def wanted_paths(paths: Sequence[str], folder: str = "") -> list[WantedPath]:
    """Raises BadInput for paths that no worker could satisfy."""
    by_name: dict[str, WantedPath] = {}
    found = []
    for typed in dict.fromkeys(paths):
        places = places_of(typed, folder)
        path = WantedPath(typed, _name(typed, places[-1]), places)
        other = path if has_wildcard(typed) else by_name.setdefault(path.name, path)
        if posixpath.normpath(other.places[0]) != posixpath.normpath(places[0]):
            raise BadInput(
                f"{other.typed} and {typed} would both arrive as {path.name}.",
                "Name the folder that holds both, or a glob that fits both.",
            )
        found.append(path)
    return found


def nearest_existing(to: Path) -> Path:
    return next(path for path in (to.absolute(), *to.absolute().parents) if os.path.lexists(path))


def require_writable(to: Path) -> None:
    """Before any work. The folder need not exist yet."""
    refuse_url(str(to), "Name a folder on this machine, and copy on from there.")
    if "\0" in str(to) or any(len(os.fsencode(part)) > _LONGEST_NAME for part in to.parts):
        raise BadInput(f"{str(to)!r} cannot name a folder.", "Choose another with --to.")
    nearest = nearest_existing(to)
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        raise BadInput(f"{nearest} is not a folder that you can write to.", "Choose another with --to.")


def _name(typed: str, place: str) -> str:
    name = posixpath.basename(posixpath.normpath(place))
    if name in ("", ".."):
        raise BadInput(f"{typed} has no name to arrive under.", "Name a file or a folder inside it.")
    return "home" if name == "." else name
