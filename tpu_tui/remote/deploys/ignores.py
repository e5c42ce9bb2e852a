"""Patterns in git's syntax: a recipe's, and the ignore rules where git cannot be asked."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys import git

if TYPE_CHECKING:  # it is slow to load, and most deploys from a repository have no use for it
    from pathspec import GitIgnoreSpec

# pathspec lets a pattern match through a parent folder, and git does not: `!*/` would bring back every file.
# So both the pattern and the path get an ending that no parent has.
_END = "\0"
# A line without its trailing spaces, unless they are escaped. One that ends in a lone backslash is broken.
_LINE = re.compile(r"((?:\\.|[^\\])*?) *", re.DOTALL)


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool
    base: str  # the folder that it is relative to, ending in a slash


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that hold in one folder, the strongest first. Paths are absolute."""

    rules: tuple[_Rule, ...] = ()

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
        for rule in self.rules:
            if (is_folder or not rule.only_folders) and rule.regex.search(path[len(rule.base) :] + _END):
                return rule.ignores
        return False

    def _with_file(self, file: Path, folder: Path) -> "IgnoreRules":
        if not os.path.isfile(file):
            return self
        lines = file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
        parsed = [_rule(line, os.path.join(folder, "")) for line in reversed(lines)]
        return IgnoreRules((*filter(None, parsed), *self.rules))


def recipe_patterns(lines: Sequence[str]) -> "GitIgnoreSpec | None":
    for line in lines:
        try:
            _spec([line])
        except (ValueError, re.error) as error:
            raise BadInput(f"{line!r} is not a pattern.", "Write it as you would in .gitignore.") from error
    return _spec([re.sub(r"^(!?)\./", r"\1/", line) for line in lines]) if lines else None


def _spec(lines: list[str]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _rule(line: str, base: str) -> _Rule | None:
    """None for a comment, a blank or a broken line, all of which git skips."""
    trimmed = _LINE.fullmatch(line)
    if not trimmed or not trimmed[1].strip("!/"):
        return None
    text = trimmed[1].removesuffix("/")
    if text.endswith("/**"):
        text += "/*"
    try:
        patterns = _spec([text + _END]).patterns
    except (ValueError, re.error):
        return None
    for pattern in patterns:
        if pattern.regex is not None:
            regex = re.compile(pattern.regex.pattern, re.DOTALL)  # a name may hold a newline
            return _Rule(regex, bool(pattern.include), trimmed[1].endswith("/"), base)
    return None
