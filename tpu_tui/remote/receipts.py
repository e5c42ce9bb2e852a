"""What pulls and runs have brought to folders on this machine. Everything blocks.

It is how results are told from code, and one run's from another's. It is kept in the state folder, so that a
destination holds only what was asked for.
"""

import os
import posixpath
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.worker.state import FOLDER
from tpu_tui.storage import cache_dir, config_file, file_key, lock_file, lock_waits, state_dir, write_record

FORMAT = 1
RESULTS_FOLDER = "tpu-tui-results"
_KEPT_SECONDS = 90 * 86400  # after the last copy, if the folder is gone
_KEPT_DIGESTS = 10
Stamp = tuple[str, int, int]  # the end of a path, with a size and a time that an edit would change


class Pulled(NamedTuple):
    digests: tuple[str, ...]  # of earlier pulls too, since a stored deploy may hold one of those
    tpu_id: str
    worker: int
    source: str  # its real path there


@dataclass
class Pulls:
    files: dict[str, Pulled] = field(default_factory=dict)


@dataclass
class Copy:
    """One worker's copy of one path of a run. With no run, it is something of the user's that made way."""

    run: str
    tpu_id: str
    name: str  # such as `out` or `worker-1/out`
    results: frozenset[Stamp] = frozenset()
    code: frozenset[Stamp] = frozenset()  # a deploy's files, which lay among them
    verified_ns: int = 0  # by the worker's clock
    aside: str = ""  # its name while it has made way
    made_way_for: str = ""  # a run


@dataclass
class Fetches:
    copies: list[Copy] = field(default_factory=list)


_Record = TypeVar("_Record", Pulls, Fetches)


def own_folders() -> set[str]:
    """By their real paths. They hold other TPUs' secrets, so nothing sends them."""
    folders = (state_dir(), cache_dir(), config_file().parent, Path.home() / FOLDER)
    return set(map(os.path.realpath, folders))


def stamp(name: str, status: os.stat_result | None) -> Stamp:
    """A link, which needs no status, is known by its name alone."""
    if status is None or stat.S_ISLNK(status.st_mode):
        return name, -1, 0
    return name, status.st_size, status.st_mtime_ns


class Receipts:
    """Those of one destination."""

    def __init__(self, to: Path) -> None:
        self._to = to.resolve()
        self._folder = _shelf() / _key(self._to)
        self.fetch_lock = self._folder / "fetches.lock"

    def read(self, kind: type[_Record]) -> _Record:
        """Without a record, files count as the user's, and those are never overwritten by results."""
        for folder in (self._folder, self._by_inode()):
            with suppress(OSError, TpuTuiError):
                return codec.read(kind, folder / f"{kind.__name__.lower()}.json", FORMAT)
        return kind()

    def write(self, record: Pulls | Fetches) -> None:
        write_record(self._folder / f"{type(record).__name__.lower()}.json", FORMAT, codec.encode(record))
        _link(self._folder / "to", self._to)
        if self._to.is_dir():
            _link(self._by_inode(), self._folder)
        _forget_old()

    def add_pulled(self, files: Mapping[str, Pulled]) -> None:
        with lock_file(self._folder / "pulls.lock") as lock:
            for pause in lock_waits(lock, 600, TpuTuiError(f"Another pull holds on to {self._folder}.")):
                time.sleep(pause)
            earlier = self.read(Pulls).files
            kept = {name: file for name, file in earlier.items() if os.path.lexists(self._to / name)}
            for name, file in files.items():
                digests = dict.fromkeys(file.digests + earlier.get(name, file).digests)
                kept[name] = file._replace(digests=tuple(digests)[:_KEPT_DIGESTS])
            self.write(Pulls(kept))

    def _by_inode(self) -> Path:
        """For a folder that has been moved. Another may have its number by now, but not its files."""
        with suppress(OSError):
            return _shelf() / str(self._to.stat().st_ino)
        return self._folder


class Results:
    """The results that lie in a source folder. Paths are real and absolute."""

    def __init__(self, source: Path) -> None:
        self._known = _known()
        self._stamps: set[Stamp] = set()
        self._set_aside: set[str] = set()
        for folder in source.parents:
            self.enter(folder)

    def enter(self, folder: Path) -> None:
        """Call it for each folder before asking about what is in it."""
        for record in _records(self._known, [folder], Fetches).values():
            for copy in record.copies:
                place = str(folder / (copy.aside or copy.name))
                self._stamps.update((place + end, size, time) for end, size, time in copy.results)
                if copy.aside:
                    self._set_aside.add(place)

    def holds(self, path: str, status: os.stat_result) -> bool:
        return path in self._set_aside or stamp(path, status) in self._stamps


def pulled_among(source: Path, digests: Mapping[str, str]) -> dict[str, Pulled]:
    """Those of these files under `source` whose content a pull brought."""
    if not (known := _known()):
        return {}
    root = source.resolve()
    inner = {above for folder in set(map(posixpath.dirname, digests)) for above in _and_above(folder)}
    found = {}
    for to, record in _records(known, [*root.parents, *(root / name for name in inner)], Pulls).items():
        for name, file in record.files.items():
            path = os.path.join(to, name).removeprefix(os.path.join(root, ""))
            if digests.get(path) in file.digests:
                found[path] = file
    return found


def _and_above(folder: str) -> Iterator[str]:
    parts = folder.split("/")
    return ("/".join(parts[:depth]) for depth in range(len(parts) + 1))


def _records(known: set[str], folders: Iterable[Path], kind: type[_Record]) -> dict[Path, _Record]:
    found = {}
    for to in folders if known else ():
        with suppress(OSError):
            if _key(to) in known or str(to.stat().st_ino) in known:
                found[to] = Receipts(to).read(kind)
    return found


def _shelf() -> Path:
    return state_dir() / "receipts"


def _known() -> set[str]:
    return {path.name for path in _shelf().glob("*")}


def _key(to: Path) -> str:
    return file_key(str(to), to.name)


def _link(path: Path, target: Path) -> None:
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def _forget_old() -> None:
    for path in _shelf().glob("*"):
        with suppress(OSError):
            if time.time() - path.lstat().st_mtime < _KEPT_SECONDS or (path / "to").exists():
                continue
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)
