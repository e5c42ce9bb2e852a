"""Who wrote a file. It goes by change times, which `cp -p` and `tar` cannot set back."""

from __future__ import annotations

import os
import re
import stat
import time
from contextlib import suppress
from typing import Any

from . import files, state
from .listing import ABSENT, is_within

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
        self.seen = {"/proc", "/sys", "/dev", *_network_mounts()}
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


def _network_mounts() -> list[str]:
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
