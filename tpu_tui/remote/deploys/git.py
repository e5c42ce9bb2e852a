"""What git says about a folder. It only reads."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tpu_tui.text import one_line

_SUBMODULE_MODE = "160000"


class NoAnswer(Exception):
    """git is missing, or refuses. The text says why, in git's own words."""


@dataclass
class GitFiles:
    """Paths under a folder, relative to it. A repository inside it is one path."""

    tracked: set[str] = field(default_factory=set)
    addable: set[str] = field(default_factory=set)
    submodules: set[str] = field(default_factory=set)
    sparse: set[str] = field(default_factory=set)  # tracked, but not checked out on purpose
    warning: str = ""


def repository_top(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.lexists(top / ".git")), None)


def list_files(folder: Path) -> GitFiles:
    answer = _git(folder, "ls-files", "-z", "-t", "--stage", "--cached", "--others", "--exclude-standard")
    said = one_line(answer.stderr.decode(errors="replace"))
    if answer.returncode:
        raise NoAnswer(said or f"git exited with code {answer.returncode}")
    files = GitFiles(warning=said if "could not open directory" in said else "")
    for line in os.fsdecode(answer.stdout).split("\0")[:-1]:
        tag, _, rest = line.partition(" ")
        if tag == "?":
            files.addable.add(rest.removesuffix("/"))
            continue
        stage, _, path = rest.partition("\t")
        files.tracked.add(path)
        if stage.startswith(_SUBMODULE_MODE):
            files.submodules.add(path)
        if tag == "S":
            files.sparse.add(path)
    return files


def revision(folder: Path | None) -> tuple[str, bool]:
    """The commit that is checked out, if any, and whether the folder differs from it."""
    if folder and repository_top(folder):
        with suppress(NoAnswer):
            answer = _git(folder, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", ".")
            lines = os.fsdecode(answer.stdout).splitlines()
            if lines and (commit := lines[0].removeprefix("# branch.oid ")).isalnum():
                return commit, not all(line.startswith("#") for line in lines)
    return "", False


def is_ignored(folder: Path) -> bool:
    """Whether a rule ignores the folder itself, not merely all that is in it."""
    return _git(folder.parent, "check-ignore", "--quiet", "--no-index", f"./{folder.name}").returncode == 0


def global_ignore_file() -> Path:
    try:
        named = _git(Path("/"), "config", "--null", "--path", "core.excludesFile").stdout.rstrip(b"\0")
    except NoAnswer:
        named = b""
    if named:
        return Path(os.fsdecode(named))
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "git/ignore"


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # In a hook or a rebase, GIT_DIR and its like would point git at some other repository or index.
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
    }
    try:
        return subprocess.run(
            ["git", "-C", folder, "-c", "core.fsmonitor=", *arguments],
            env=env | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise NoAnswer(f"git did not start: {error.strerror}") from error
