"""Which local files a recipe sends."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys.recipes import SETUP_SCRIPT, ExtraFile, Recipe
from tpu_tui.settings import Settings
from tpu_tui.text import printable

_NEVER = frozenset({".git", "__pycache__"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_CREDENTIAL_PATH = re.compile(
    r"(^|/)(\.env(\.(?!example$|sample$|template$)[^/]+)?|\.envrc|\.netrc|\.git-credentials|\.pypirc|\.npmrc"
    r"|\.boto|\.ssh|\.aws|\.kube|\.gnupg|\.config/gcloud|\.docker/config\.json|huggingface/token"
    r"|kaggle\.json|client_secrets?[^/]*\.json|[^/]*\.p12)$"
)
_CREDENTIAL_TEXT = re.compile(
    rb'\A\s*-----BEGIN [A-Z ]*PRIVATE KEY|"type"\s*:\s*"(service_account|authorized_user|external_account)"'
)
_CREDENTIAL_SUFFIXES = ("", ".json", ".pem", ".key")
_CREDENTIAL_MAX_BYTES = 20_000
# A .gitignore's rules, with how to turn a path in the source into one relative to that file.
_Rules = tuple[GitIgnoreSpec, str, int]


@dataclass
class Tree:
    sizes: dict[str, int] = field(default_factory=dict)  # by path in the source
    extras: dict[str, ExtraFile] = field(default_factory=dict)  # by path on the worker
    size: int = 0
    credentials: list[str] = field(default_factory=list)  # left out because they look like secrets
    left_out: list[str] = field(default_factory=list)


def select(recipe: Recipe, settings: Settings) -> Tree:
    """Raises BadInput for a deploy that must not start."""
    recipe.folder  # noqa: B018 (refuses a bad destination)
    for command in (recipe.setup, recipe.run):
        if "\xa0" in command:  # pasted from a web page; the shell's complaint would look like nonsense
            raise BadInput(f"The command {command!r} has a no-break space.", "Type a plain space there.")
    tree = Tree(extras={recipe.remote_path(file): file for file in recipe.files})
    if recipe.setup_script:
        tree.extras[SETUP_SCRIPT] = ExtraFile(recipe.setup_script, f"~/{SETUP_SCRIPT}")
    try:
        for file in tree.extras.values():
            if not file.source.is_file():
                raise BadInput(f"{file.source} is not a file.", f"Fix the recipe {recipe.name}.")
            tree.size += file.source.stat().st_size
        if recipe.source:
            if not recipe.source.is_dir():
                raise BadInput(f"The source {recipe.source} is not a folder.", "Pass --source with one.")
            _Walk(recipe, recipe.source, tree, settings).run()
    except OSError as error:
        raise unreadable(error) from error
    _check_size(tree, settings)
    return tree


def unreadable(error: OSError) -> BadInput:
    return BadInput(printable(f"Cannot read {error.filename}: {error.strerror}."), "Fix it, or exclude it.")


class _Walk:
    def __init__(self, recipe: Recipe, root: Path, tree: Tree, settings: Settings) -> None:
        self._root, self._tree, self._settings = root, tree, settings
        self._include = _patterns(recipe.include) if recipe.include else None
        self._exclude = _patterns(recipe.exclude)
        wanted = [*recipe.include, *(pattern[1:] for pattern in recipe.exclude if pattern.startswith("!"))]
        self._named = {os.path.normpath(pattern.lstrip("/")) for pattern in wanted}

    def run(self) -> None:
        folders = [("", _inherited_rules(self._root))]
        while folders:
            prefix, rules = folders.pop()
            if spec := _ignore_file(self._root / prefix / ".gitignore"):
                rules = [(spec, "", len(prefix)), *rules]
            for entry in sorted(os.scandir(self._root / prefix), key=lambda entry: entry.name):
                path = prefix + entry.name
                if not self._wanted(entry, path, rules):
                    self._tree.left_out.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    folders.append((f"{path}/", rules))
                else:
                    self._add(path, entry.stat(follow_symlinks=False))
        # A file that the recipe names exactly goes, whatever would have kept it back.
        for path in sorted(self._named - self._tree.sizes.keys()):
            if ".." not in path.split("/") and os.path.isfile(self._root / path):
                self._add(path, os.lstat(self._root / path))
        self._tree.credentials = sorted(set(self._tree.credentials) - self._tree.sizes.keys())
        if not self._tree.sizes:
            # Sending nothing would remove everything that earlier deploys sent.
            hint = 'Check include, exclude and .gitignore, or write source = "" to send no folder.'
            raise BadInput(f"There is nothing to send in {self._root}.", hint)

    def _wanted(self, entry: os.DirEntry[str], path: str, rules: list[_Rules]) -> bool:
        is_folder = entry.is_dir(follow_symlinks=False)
        if entry.name in _NEVER or self._ignored(f"{path}/" if is_folder else path, rules):
            return False
        if is_folder:
            if any(os.path.exists(f"{entry.path}/{mark}") for mark in _ENVIRONMENT_MARKS):
                return False
        elif not (entry.is_symlink() or entry.is_file()) or (
            self._include and not self._include.match_file(path)
        ):
            return False
        if _CREDENTIAL_PATH.search(path) or _holds_credential(entry):
            self._tree.credentials.append(path)
            return False
        return True

    def _ignored(self, path: str, rules: list[_Rules]) -> bool:
        """The recipe decides first, then the nearest .gitignore that has an opinion."""
        for spec, above, below in [(self._exclude, "", 0), *rules]:
            if (ignored := spec.check_file(above + path[below:]).include) is not None:
                return ignored
        return False

    def _add(self, path: str, status: os.stat_result) -> None:
        self._tree.sizes[path] = status.st_size
        self._tree.size += status.st_size
        _check_size(self._tree, self._settings)  # as we go, since the source may be a whole disk


def _holds_credential(entry: os.DirEntry[str]) -> bool:
    if os.path.splitext(entry.name)[1] not in _CREDENTIAL_SUFFIXES:
        return False
    status = entry.stat(follow_symlinks=False)
    small_file = stat.S_ISREG(status.st_mode) and status.st_size <= _CREDENTIAL_MAX_BYTES
    return small_file and bool(_CREDENTIAL_TEXT.search(Path(entry.path).read_bytes()))


def _check_size(tree: Tree, settings: Settings) -> None:
    if tree.size > settings.max_deploy_mb * 1e6:
        parts: Counter[str] = Counter()
        for path, size in tree.sizes.items():
            parts[path.split("/")[0]] += size
        largest = "".join(
            f" {printable(name)} is the largest part found." for name, _ in parts.most_common(1)
        )
        raise BadInput(
            f"The deploy is over {settings.max_deploy_mb:g} MB.{largest}",
            "Exclude what the workers do not need, or raise the max_deploy_mb setting.",
        )


def _inherited_rules(root: Path) -> list[_Rules]:
    """The rules of the repository around the source, less any that would ignore the source itself."""
    folders = [root, *root.parents]
    top = next((folder for folder in folders if (folder / ".git").exists()), None)
    if top is None:
        return []
    files = [(folder, folder / ".gitignore") for folder in folders[1 : folders.index(top) + 1]]
    rules = []
    for folder, file in [*files, (top, top / ".git/info/exclude")]:
        above = "" if folder == root else f"{root.relative_to(folder)}/"
        if (spec := _ignore_file(file)) and not (above and spec.match_file(above)):
            rules.append((spec, above, 0))
    return rules


def _ignore_file(path: Path) -> GitIgnoreSpec | None:
    if not path.is_file():
        return None
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n")
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))  # git skips a broken line too


def _patterns(lines: Iterable[str]) -> GitIgnoreSpec:
    for line in lines:
        if not _is_pattern(line):
            raise BadInput(f"{line!r} is not a pattern.", "Write it as you would in .gitignore.")
    return GitIgnoreSpec.from_lines(re.sub(r"^(!?)\./", r"\1/", line) for line in lines)


def _is_pattern(line: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
