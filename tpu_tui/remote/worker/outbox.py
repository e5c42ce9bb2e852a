"""A worker's side of a pull, and who wrote each file."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import suppress
from typing import Any, BinaryIO, Callable, Iterator

from . import files, listing, state, wire
from .listing import ABSENT, is_within

# Who wrote a file. It goes by change times, which `cp -p` and `tar` cannot set back.


# What tools write for themselves, by the end of its path.
_NO_RESULT = re.compile(
    r"/(__pycache__|site-packages|dist-packages|node_modules|[^/]*\.egg-info|[^/]*\.pyc|\.[^/]*[_-]history"
    r"|\.[^/]*cache|\.local/(bin|lib|state|share/(uv|pipx|nano))|\.bash(rc|_logout|_profile)|\.(tpu-tui|git"
    r"|gitconfig|ssh|gnupg|config|profile|viminfo|lesshst|wget-hsts|sudo_as_admin_successful|Xauthority|netrc"
    r"|npm|cargo|rustup|conda|mamba|pyenv|docker|gsutil|ipython|jupyter|keras|triton|vscode-server))$"
)
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_OUTLIVES_THE_WORKER = ("fuse", "gcsfuse", "nfs", "lustre", "cifs")


class Authors:
    def __init__(self, run: str) -> None:
        self._deployed, self._began = files.deployed(), 0
        if run:
            with suppress(FileNotFoundError):  # with no mark, all but a deploy's files may be the run's
                self._began = os.stat(state.path("began", run)).st_mtime_ns

    def of(self, real_path: str, stamp: list[int]) -> str:
        if self._deployed.get(real_path, [])[:2] == stamp[:2]:
            return "deploy"
        return "run" if stamp[2] >= self._began else "other"


def written_by(folder: str, run: str, most: int, seconds: float) -> list[str]:
    """One file or link that the run wrote under each name in `folder`, and then at home."""
    search, found = _Search(run, seconds), []
    home = os.path.realpath(state.at_home(""))
    places = {os.path.realpath(state.at_home(folder)): "", home: "~/"}
    search.seen.update(places)
    for place, shown in places.items():
        names = []
        with suppress(*ABSENT):
            names = sorted(os.listdir(place))
        for name in names:
            try:
                if path := search.first_under(f"{place}/{name}"):
                    found.append(shown + path[len(place) + 1 :] if is_within(path, place) else path)
            except TimeoutError:  # unknown is not nothing
                return [*found, f"perhaps {shown}{name} (too large to look through)"]
            if len(found) == most:
                return found
    return found


class _Search:
    def __init__(self, run: str, seconds: float) -> None:
        self.seen = {"/proc", "/sys", "/dev", *network_mounts()}
        self._authors, self._deadline = Authors(run), time.monotonic() + seconds

    def first_under(self, top: str) -> str:
        pending = [top]
        while pending:
            path = pending.pop()
            if path in self.seen or _NO_RESULT.search(path):
                continue
            if time.monotonic() > self._deadline:
                raise TimeoutError
            with suppress(*ABSENT):
                if self._is_written(path, pending):
                    return path
        return ""

    def _is_written(self, path: str, pending: list[str]) -> bool:
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                self.seen.add(path)
                names = os.listdir(path)
                if _ENVIRONMENT_MARKS.isdisjoint(names):
                    pending += [f"{path}/{name}" for name in names]
                return False
        except PermissionError:  # such as a container's output, which belongs to root
            return True
        if stat.S_ISLNK(status.st_mode):
            real, home = os.path.realpath(path), os.path.realpath(state.at_home(""))
            if os.path.exists(real) and not is_within(real, home) and not is_within(home, real):
                pending.append(real)  # `out` may lead to another disk
        elif not stat.S_ISREG(status.st_mode):
            return False
        return self._authors.of(path, [status.st_size, status.st_mtime_ns, status.st_ctime_ns]) == "run"


def network_mounts() -> list[str]:
    """A bucket can be too large to look through, and others write to it."""
    with suppress(OSError), open("/proc/mounts") as mounts:
        return [row[1] for row in map(str.split, mounts) if row[2].startswith(_OUTLIVES_THE_WORKER)]
    return []


def written_since_pull(dest: str, pulled: dict[str, Any]) -> list[str]:
    """Which of these files of a deploy would undo something that happened here.

    Each has its digest, and where it came from if that was this worker.
    """
    root, deployed, ours = state.at_home(dest), files.manifest(dest), []
    for path, (digest, source) in pulled.items():
        here, sent = f"{root}/{path}", deployed.get(path, [])
        if not os.path.lexists(here):
            if sent or os.path.realpath(here) == source:  # it was removed, as old checkpoints are
                ours.append(path)
        # One that no deploy sent stays the worker's even if it is the same, or a deploy could remove it.
        elif not sent or files.identify(here)[:1] not in ([digest], sent[:1]):
            ours.append(path)
    return ours


# A worker's side of a pull. Its output is frames, gathered so that small files cost little.


Emit = Callable[[bytes], None]
_RECENT_SECONDS = 2  # a write this recent may be unfinished, and the file's times would not show it


class _Output:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._gathered: list[bytes] = []
        self._size = 0
        self._flushed_at = time.monotonic()

    def add(self, message: dict[str, Any], data: bytes = b"") -> None:
        head = wire.head(message, len(data))
        self._gathered += [head, data]
        self._size += len(head) + len(data)
        self.keep_going()

    def keep_going(self) -> None:
        """Also while there is nothing to say, since silence reads as a lost connection."""
        if self._size >= 4 * wire.PIECE or time.monotonic() - self._flushed_at > 0.5:
            self.flush()

    def flush(self) -> None:
        self._emit(b"".join(self._gathered))
        self._gathered, self._size, self._flushed_at = [], 0, time.monotonic()


def list_files(emit: Emit, wanted: list[Any], run: str) -> list[int]:
    """Each item is a name and the paths to try for it. Returns the positions of those that match nothing.

    Each file says who wrote it: the `run`, a deploy, or another.
    """
    output, walk, missing = _Output(emit), listing.Walk(), []
    authors, started, folders = Authors(run), time.time_ns(), []
    output.add({"now": started})
    for position, (name, paths) in enumerate(wanted):
        try:
            found = first_matches(name, paths)
        except OSError as error:
            output.add({"entry": listing.Entry("problem", name, str(error.strerror))})
            continue
        if not found:
            missing.append(position)
        for match, path in found.items():
            output.add({"match": [position, match]})
            for entry in walk.entries(match, path):
                author = authors.of(entry.source, [entry.size, entry.mtime_ns, entry.ctime_ns])
                output.add({"entry": entry._replace(author=author)})
                if entry.kind == "folder":
                    folders.append(entry)
    for folder in folders:
        if listing.may_be_going(folder, started):
            output.add({"doubt": folder.name})
        output.keep_going()
    output.flush()
    return missing


def gone_folders(emit: Emit, folders: list[Any]) -> list[str]:
    """The names of those listed folders that turn out to be removed, renamed or replaced."""
    output, entries = _Output(emit), [listing.Entry(*fields) for fields in folders]
    return [entry.name for entry in entries if listing.goes(entry, output.keep_going)]


def first_matches(name: str, paths: list[str]) -> dict[str, str]:
    refusal = None
    for path in paths:
        try:
            found = listing.matches(state.at_home(path), name)
        except PermissionError as error:
            refusal = error
            continue
        if found:
            return found
    if refusal:
        raise refusal
    return {}


def send_files(emit: Emit, wanted: list[Any]) -> None:
    """Each item is a path, and the digest of the copy that the client has, or nothing.

    For each, in order: its bytes, unless that copy is right, and then a frame that says how it ended.
    """
    output = _Output(emit)
    for path, held in wanted:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                ending = _send(output, file, held)
        except BrokenPipeError:
            raise
        except listing.ABSENT:
            ending = {"end": "changed"}
        except OSError as error:
            ending = {"end": "failed", "reason": error.strerror}
        output.add(ending)
    output.flush()


def _send(output: _Output, file: BinaryIO, held: str) -> dict[str, Any]:
    before = os.fstat(file.fileno())
    if not stat.S_ISREG(before.st_mode):
        return {"end": "changed"}
    recent = time.time() - before.st_ctime < _RECENT_SECONDS

    def measure() -> str:
        return files.digest_of(_pieces(file, before.st_size), lambda piece: output.keep_going())

    if held and measure() == held:
        end, digest = "same", held
    else:
        end = "sent"
        digest = files.digest_of(_pieces(file, before.st_size), lambda piece: output.add({}, piece))
    if (recent and measure() != digest) or _stamp(os.fstat(file.fileno())) != _stamp(before):
        return {"end": "changed"}
    return {
        "end": end,
        "digest": digest,
        "size": before.st_size,
        "mode": stat.S_IMODE(before.st_mode),
        "mtime_ns": before.st_mtime_ns,
    }


def _pieces(file: BinaryIO, size: int) -> Iterator[bytes]:
    """No more than `size` bytes, so that a file that keeps growing cannot hold us."""
    file.seek(0)
    while piece := file.read(min(size, wire.PIECE)):
        size -= len(piece)
        yield piece


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
