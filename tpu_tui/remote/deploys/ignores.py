"""What is not sent: ignored files and credentials."""

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys import git
from tpu_tui.text import printable

# Patterns in git's syntax: a recipe's, and the ignore rules where git cannot be asked.
#
# The libraries for this backtrack without end on `*a*a*a...b`, and try each of 40,000 plain names in turn.


MOST_WILDCARDS = 2000  # patterns with one, in one list: each is tried on every file
_LONGEST = 4096
_TOKEN = re.compile(r"\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^]\\])*+\]|\*+|.", re.DOTALL)
_IN_BRACKETS = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_CLASSES = {"digit": "0-9", "lower": "a-z", "upper": "A-Z", "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9"}
_CLASSES |= {"space": r"\s", "blank": r" \t", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~"}
_Verdict = tuple[int, bool]  # a line's number, and whether it selects what it fits; the last line wins


class Patterns:
    """One list of them. Paths are relative to the folder that it is about."""

    def __init__(self, lines: Sequence[str], where: str, *, strict: bool = False) -> None:
        """Unless it is `strict`, it skips a broken line, as git does."""
        self._plain: dict[tuple[str, bool], _Verdict] = {}  # by a name or /path, and whether only for folders
        self._wild: list[tuple[re.Pattern[str], bool, bool, _Verdict]] = []
        for number, line in enumerate(lines):
            try:
                self._add(number, line)
            except (ValueError, KeyError, re.error) as error:
                if strict:
                    hint = "Write it as you would in .gitignore."
                    raise BadInput(f"{line[:200]!r} is not a pattern.", hint) from error
            if len(self._wild) > MOST_WILDCARDS:
                raise BadInput(
                    printable(f"{where} has over {MOST_WILDCARDS} patterns with wildcards."),
                    "Use fewer and wider ones. Plain names and paths have no limit.",
                )

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """None if no line fits that very path."""
        name, kinds = path.rpartition("/")[2], (False, True) if is_folder else (False,)
        plain = [self._plain.get((key, kind), (-1, False)) for key in (name, f"/{path}") for kind in kinds]
        best = max(plain)
        for regex, anchored, only_folders, verdict in reversed(self._wild):
            if verdict < best:
                break
            if only_folders in kinds and regex.fullmatch(f"{path if anchored else name}/"):
                return verdict[1]
        return best[1] if best[0] >= 0 else None

    def nearest_verdict(self, path: str, is_folder: bool) -> bool | None:
        """On the path, or else on the nearest folder above it that has one."""
        while (verdict := self.verdict(path, is_folder)) is None and "/" in path:
            path, is_folder = path.rpartition("/")[0], True
        return verdict

    def _add(self, number: int, line: str) -> None:
        if len(line) > _LONGEST:
            raise ValueError(line)
        tokens = _TOKEN.findall(line.removeprefix("!"))
        while tokens[-1:] == [" "]:
            tokens.pop()
        if only_folders := tokens[-1:] == ["/"]:
            tokens.pop()
        if not tokens or line.startswith("#"):
            return
        if "\\" in tokens:
            raise ValueError(line)
        anchored, verdict = "/" in tokens, (number, not line.startswith("!"))
        tokens = tokens[1:] if tokens[0] == "/" else tokens
        if any(token[0] in "*?[" for token in tokens):
            self._wild.append((_compiled(tokens), anchored, only_folders, verdict))
        else:
            self._plain["/" * anchored + "".join(token[-1] for token in tokens), only_folders] = verdict


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that hold in one folder, the strongest first. Paths are absolute."""

    files: tuple[tuple[str, Patterns], ...] = ()  # each with its folder, ending in a slash

    @classmethod
    def above(cls, folder: Path, top: Path) -> "IgnoreRules":
        """What `folder` inherits if `top` is the top of the project."""
        rules = cls()._with_file(git.global_ignore_file(), top)._with_file(top / ".git/info/exclude", top)
        for parent in reversed(folder.parents):
            if parent.is_relative_to(top):
                rules = rules.inside(parent)
        return rules

    def inside(self, folder: Path) -> "IgnoreRules":
        return self._with_file(folder / ".gitignore", folder)

    def ignores(self, path: str, is_folder: bool) -> bool:
        verdicts = (patterns.verdict(path[len(base) :], is_folder) for base, patterns in self.files)
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def _with_file(self, file: Path, folder: Path) -> "IgnoreRules":
        if not os.path.isfile(file):
            return self
        lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
        return IgnoreRules(((os.path.join(folder, ""), Patterns(lines, str(file))), *self.files))


def recipe_patterns(lines: Sequence[str], key: str) -> Patterns | None:
    anchored = [re.sub(r"^(!?)\./", r"\1/", line) for line in lines]
    return Patterns(anchored, f"The recipe's {key}", strict=True) if lines else None


def _compiled(tokens: list[str]) -> re.Pattern[str]:
    """For a path with a slash after it."""
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token == "/":
            parts.append([])
        else:
            parts[-1].append(token)
    runs = [""]
    for part in parts:
        if is_any_depth := len(part) == 1 and part[0].startswith("**"):
            runs.append("")
            continue
        pieces = [""]
        for token in part:
            pieces[-1:] = [pieces[-1], ""] if token[0] == "*" else [pieces[-1] + _character(token)]
        runs[-1] += _joined(pieces, "[^/]") + "/"
    if is_any_depth:  # all that is inside, but not the folder itself
        runs[-1] = "[^/]+/"
    return re.compile(_joined(runs, "(?:[^/]+/)"))


def _joined(pieces: list[str], gap: str) -> str:
    """With any number of `gap` between them. The first place where a piece fits is the best."""
    first, *others = pieces
    middle = "".join(f"(?>{gap}*?{piece})" for piece in others[:-1])
    return first + middle + "".join(f"{gap}*{last}" for last in others[-1:])


def _character(token: str) -> str:
    if token == "?":
        return "[^/]"
    if token[0] != "[" or len(token) == 1:
        return re.escape(token[-1])
    negated = token[1] in "!^"
    members = "".join(
        _CLASSES[name] if name else "-".join(map(re.escape, low + high))
        for name, low, high in _IN_BRACKETS.findall(token[1 + negated : -1])
    )
    return f"(?!/)[{'^' * negated}{members}]"


# Telling a credential by its name or its format.


_PATH = re.compile(
    r"(^|/)(\.env(\.(?!example$|sample$|template$)[^/]+)?|\.envrc|\.netrc|\.git-credentials|\.pypirc|\.npmrc"
    r"|\.boto|\.ssh|\.aws|\.kube|\.gnupg|\.config/gcloud|\.docker/config\.json|huggingface/token"
    r"|\.(bash|zsh|python|psql|mysql)_history|fish_history|\.pgpass|\.config/gh"
    r"|kaggle\.json|client_secrets?[^/]*\.json|[^/]*\.p12)$"
)
_TEXT = re.compile(
    rb'\A\s*-----BEGIN [A-Z ]*PRIVATE KEY|"type"\s*:\s*"(service_account|authorized_user|external_account)"'
)
_SUFFIXES = ("", ".json", ".pem", ".key")
_MAX_BYTES = 20_000


def is_credential(root: Path, path: str, status: os.stat_result) -> bool:
    if _PATH.search(path):
        return True
    small_file = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_BYTES
    if not small_file or os.path.splitext(path)[1] not in _SUFFIXES:
        return False
    return bool(_TEXT.search((root / path).read_bytes()))
