"""A transfer's paths, ports and progress. It loads no SSH."""

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.remote.worker.listing import has_wildcard
from tpu_tui.text import one_line, plural

# From the paths that people type to places on a worker, and names at home.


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


def checked_destination(paths: Sequence[str], to: str) -> Path:
    """The absolute folder. It changes nothing, and raises BadInput for what would fail hours later."""
    here = Path.cwd()
    wanted = wanted_paths(paths, here.name or "dest")  # where the code goes, unless a recipe says otherwise
    require_writable(typed := Path(to if "\0" in to else os.path.expanduser(to)))
    folder = Path(os.path.abspath(typed))
    if str(typed).startswith("~"):
        raise BadInput(f"There is no home folder {typed.parts[0]}.", "Choose another folder with --to.")
    require_writable(folder)
    if not folder.is_dir():
        return folder
    if not os.access(folder, os.R_OK):
        raise BadInput(f"{folder} is not a folder that you can read.", "Choose another with --to.")
    workers = [folder / name for name in os.listdir(folder) if WORKER_FOLDER.fullmatch(name)]
    names = [path.name for path in wanted if not has_wildcard(path.name)]
    for place in [*workers, *(above / name for above in (folder, *workers) for name in names)]:
        if os.path.islink(place) or os.path.ismount(place):
            problem = "is a link or a mount, which results cannot take the place of"
        elif here.is_relative_to(os.path.realpath(place)):
            problem = "holds the working folder, which would have to make way for the results"
        else:
            require_writable(place if place in workers else folder)
            continue
        raise BadInput(one_line(f"{place} {problem}."), "Choose another folder with --to.")
    return folder


def _name(typed: str, place: str) -> str:
    name = posixpath.basename(posixpath.normpath(place))
    if name in ("", ".."):
        raise BadInput(f"{typed} has no name to arrive under.", "Name a file or a folder inside it.")
    return "home" if name == "." else name


# The ports of a forward, as people write them.


TENSORBOARD = 6006
_HIGHEST = 65535


class Ports(NamedTuple):
    remote: int
    local: int  # 0 is any that is free


def parse_ports(text: str) -> Ports:
    if match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?::\s*([0-9]{1,5})\s*)?", text):
        ports = Ports(int(match[1]), int(match[2] or match[1]))
        if ports.remote and max(ports) <= _HIGHEST:
            return ports
    raise BadInput(
        f"{text!r} is not a port from 1 to {_HIGHEST}.",
        "Write the worker's port, and yours after a colon if it differs: 6006 or 6006:7007.",
    )


# How a push or a pull is going, and what kept files back.


_MOST_NAMED = 5


@dataclass
class Transfer:
    """Updated in place, over all workers."""

    total: int = 0  # bytes, as far as they are known
    done: int = 0
    copied: int = 0  # files
    copied_bytes: int = 0
    unchanged: int = 0
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if one_line(text) not in self.notes:
            self.notes.append(one_line(text))

    @property
    def share(self) -> float:
        return min(self.done / self.total, 1) if self.total else 0

    @property
    def so_far(self) -> str:
        return f"{self.share:.0%}, {size_text(min(self.done, self.total))} of {size_text(self.total)}"

    def describe(self, where: str) -> str:
        copied = f"{plural(self.copied, 'file')} ({size_text(self.copied_bytes)}) {where}"
        return f"{copied}; {self.unchanged} unchanged." if self.unchanged else f"{copied}."


OnProgress = Callable[[Transfer], None]


def size_text(size: float) -> str:
    for unit, least in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= least:
            return f"{size / least:.1f} {unit}"
    return f"{size:.0f} B"


def left_behind(problems: Mapping[str, str]) -> TpuTuiError:
    """`problems` gives the reason for each name."""
    named = [f"{name}: {reason}" for name, reason in problems.items()][:_MOST_NAMED]
    if len(problems) > _MOST_NAMED:
        named.append(f"and {len(problems) - _MOST_NAMED} more")
    return TpuTuiError(
        f"{one_line('; '.join(named))}.", "Put that right and try again; what arrived is kept."
    )
