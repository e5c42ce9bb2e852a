"""Which files a recipe sends, and why not the rest."""

import os
import posixpath
import stat
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from tpu_tui.errors import BadInput
from tpu_tui.remote.deploys import git
from tpu_tui.remote.deploys.ignores import IgnoreRules, is_credential, recipe_patterns
from tpu_tui.remote.deploys.recipes import ExtraFile, Recipe, look_up, masked
from tpu_tui.remote.receipts import RESULTS_FOLDER, Results, own_folders
from tpu_tui.remote.worker.files import SETUP_SCRIPT
from tpu_tui.remote.worker.listing import DRAFT_PREFIX, PARTIAL, is_within
from tpu_tui.settings import Settings
from tpu_tui.text import one_line, printable

# Which local files a recipe sends.


_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Reason(Enum):
    """Why a path is not sent."""

    IGNORED = "ignored by git"
    EXCLUDED = "excluded by the recipe"
    NOT_INCLUDED = "not in the recipe's include"
    CREDENTIAL = "looks like a credential"
    ENV_FILE = "an env file, whose variables are sent instead"
    RESULT = "a run's results"
    OWN = "tpu-tui's own"
    BYTECODE = "in __pycache__"
    ENVIRONMENT = "in a virtual environment"
    SPECIAL = "not a file or a link"
    DELETED = "deleted here"
    SPARSE = "outside the sparse checkout"
    EMPTY_SUBMODULE = "a submodule that is not checked out"


@dataclass
class Tree:
    sizes: dict[str, int] = field(default_factory=dict)  # by path in the source
    extras: dict[str, ExtraFile] = field(default_factory=dict)  # by path on the worker
    size: int = 0
    credentials: list[str] = field(default_factory=list)  # left out because they look like secrets
    results: list[str] = field(default_factory=list)  # left out because a run's fetch brought them
    left_out: list[str] = field(default_factory=list)
    withheld: dict[str, Reason] = field(default_factory=dict)  # every path that git tracks and we do not send
    loose_links: dict[str, str] = field(default_factory=dict)  # with their targets, which are not sent
    warnings: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # from env files and this shell


def select(recipe: Recipe, settings: Settings) -> Tree:
    """Raises BadInput for a deploy that must not start."""
    recipe.folder  # noqa: B018 (refuses a bad destination)
    variables = look_up(recipe)
    for command in (recipe.prelude, recipe.setup, recipe.run):
        if "\xa0" in command:  # pasted from a web page; the shell's complaint would look like nonsense
            message = f"The command {masked(command)!r} has a no-break space."
            raise BadInput(message, "Type a plain space there.")
    tree = Tree(extras={recipe.remote_path(file): file for file in recipe.files}, variables=variables)
    if recipe.setup_script:
        tree.extras[SETUP_SCRIPT] = ExtraFile(recipe.setup_script, f"~/{SETUP_SCRIPT}")
    try:
        for file in tree.extras.values():
            if not file.source.is_file():
                raise BadInput(f"{file.source} is not a file.", f"Fix the recipe {recipe.name}.")
            _refuse_own(file.source.resolve())
            tree.size += file.source.stat().st_size
        if recipe.source:
            if not recipe.source.is_dir():
                raise BadInput(f"The source {recipe.source} is not a folder.", "Pass --source with one.")
            _check_source(recipe, recipe.source.resolve())
            _Walk(recipe, recipe.source, tree, settings).run()
    except OSError as error:
        raise unreadable(error) from error
    _check_size(tree, settings)
    return tree


def _check_source(recipe: Recipe, source: Path) -> None:
    if Path.home().resolve().is_relative_to(source) and not recipe.source_is_named and not recipe.include:
        raise BadInput(
            printable(f"A deploy from {source} would send your whole home folder."),
            "Go to your project's folder, or name it with --source.",
        )
    _refuse_own(source)


def _refuse_own(path: Path) -> None:
    if any(is_within(str(path), folder) for folder in own_folders()):
        message = f"{path} is part of tpu-tui's own state or settings, which are never sent."
        raise BadInput(printable(message), "Copy what the workers need to another folder.")


def unreadable(error: OSError) -> BadInput:
    return BadInput(printable(f"Cannot read {error.filename}: {error.strerror}."), "Fix it, or exclude it.")


def is_present(recipe: Recipe, path: str) -> bool:
    """Whether the source still has this file or link, and not merely through a link to another folder."""
    if not recipe.source:
        return False
    place = recipe.source / path
    is_file = os.path.islink(place) or os.path.isfile(place)
    return is_file and not any(os.path.islink(recipe.source / folder) for folder in _folders_above(path))


class _Walk:
    """Inside a repository git says what is ignored, and a folder has no `rules`. Elsewhere it has."""

    def __init__(self, recipe: Recipe, root: Path, tree: Tree, settings: Settings) -> None:
        self._root, self._tree, self._settings = root.resolve(), tree, settings
        self._include = recipe_patterns(recipe.include, "include")
        self._exclude = recipe_patterns(recipe.exclude, "exclude")
        self._own, self._results = own_folders(), Results(self._root)
        self._brought_back = [pattern[1:] for pattern in recipe.exclude if pattern.startswith("!")]
        wanted = [*recipe.include, *self._brought_back]
        self._named = {os.path.normpath(pattern.lstrip("/")) for pattern in wanted}
        self._env_files = {
            os.path.relpath(place, self._root)
            for path in recipe.env_file
            for place in (path.resolve(), path.parent.resolve() / path.name)
        }
        self._listed: defaultdict[str, set[str]] = defaultdict(set)  # by folder, the names that git gave
        self._tracked: dict[str, Reason] = {}  # with the reason to give if it turns out not to be there
        self._refused: dict[str, Reason] = {}
        self._links: list[str] = []

    def run(self) -> None:
        folders = [("", self._rules_at_root())]
        while folders:
            folders += self._visit(*folders.pop())
        # A file that the recipe names exactly goes, whatever would have kept it back.
        for path in sorted(self._named - self._tree.sizes.keys() - self._env_files):
            is_own = any(is_within(f"{self._root}/{path}", folder) for folder in self._own)
            if ".." not in path.split("/") and not is_own and os.path.isfile(self._root / path):
                self._add(path, os.lstat(self._root / path))
        if not self._tree.sizes:
            # Sending nothing would remove everything that earlier deploys sent.
            hint = 'Check include, exclude and .gitignore, or write source = "" to send no folder.'
            raise BadInput(f"There is nothing to send in {self._root}.", hint)
        self._account()

    def _rules_at_root(self) -> IgnoreRules | None:
        top = git.repository_top(self._root)
        if top is None:
            return IgnoreRules.above(self._root, self._root)
        if not self._ask_git(""):
            return IgnoreRules.above(self._root, top)
        if top != self._root and (not self._listed or git.is_ignored(self._root)):
            # It was chosen by name, so the repository's wish to ignore it does not count.
            return IgnoreRules.above(self._root, self._root)
        return None

    def _ask_git(self, folder: str) -> bool:
        try:
            files = git.list_files(self._root / folder)
        except git.NoAnswer as refusal:
            self._tree.warnings.append(
                f"Cannot ask git about {self._root / folder}, so a file there that is ignored is left out "
                f"even if git tracks it. {refusal}"
            )
            return False
        if files.warning:
            self._tree.warnings.append(f"git: {files.warning}")
        self._tracked.pop(folder, None)  # a submodule, whose own files now stand for it
        for paths, reason in [
            (files.tracked, Reason.DELETED),
            (files.submodules, Reason.EMPTY_SUBMODULE),
            (files.sparse, Reason.SPARSE),
        ]:
            self._tracked |= {posixpath.join(folder, path): reason for path in paths}
        for relative in files.tracked | files.addable:
            path = posixpath.join(folder, relative)
            while path:
                path, _, name = path.rpartition("/")
                self._listed[path].add(name)
        return True

    def _visit(self, folder: str, rules: IgnoreRules | None) -> list[tuple[str, IgnoreRules | None]]:
        """Take or refuse what is in a folder. Returns the folders in it to visit."""
        place = self._root / folder
        names = set(os.listdir(place))
        if folder and ".git" in names:
            rules = None if self._ask_git(folder) else IgnoreRules.above(place, place)
        elif names and self._tracked.get(folder) is Reason.EMPTY_SUBMODULE:  # copied in, without its .git
            del self._tracked[folder]
            rules = IgnoreRules.above(place, place)
        if rules:
            rules = rules.inside(place)
        self._results.enter(place)
        inner = []
        # git's names too: on macOS they may differ from the disk's in case or accents.
        for name in sorted(names | self._listed[folder]):
            path = f"{folder}/{name}" if folder else name
            try:
                status = os.lstat(f"{place}/{name}")
            except FileNotFoundError:
                continue
            if name == ".git":
                self._tree.left_out.append(path)
            elif reason := self._refusal(path, status, rules):
                self._tree.left_out.append(path)
                self._refused[path] = reason
            elif stat.S_ISDIR(status.st_mode):
                inner.append((path, rules))
            else:
                self._add(path, status)
        return inner

    def _refusal(self, path: str, status: os.stat_result, rules: IgnoreRules | None) -> Reason | None:
        is_folder = stat.S_ISDIR(status.st_mode)
        name, place = posixpath.basename(path), os.path.join(self._root, path)
        if name == "__pycache__":
            return Reason.BYTECODE
        if place in self._own or name.startswith((PARTIAL, DRAFT_PREFIX)):
            return Reason.OWN
        if name == RESULTS_FOLDER:
            return Reason.RESULT
        if path in self._env_files:
            return Reason.ENV_FILE
        excluded = None  # the recipe decides first, if it has an opinion
        if self._exclude:
            excluded = self._exclude.nearest_verdict(path, is_folder)
        if excluded:
            return Reason.EXCLUDED
        if excluded is None and self._ignored(path, is_folder, rules):
            return Reason.IGNORED
        # To commit a result, or to bring it back with `!`, is to make it part of the code.
        if excluded is None and path not in self._tracked and self._results.holds(place, status):
            return Reason.RESULT
        if is_folder:
            if any(os.path.exists(f"{self._root}/{path}/{mark}") for mark in _ENVIRONMENT_MARKS):
                return Reason.ENVIRONMENT
        elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return Reason.SPECIAL
        elif self._include and not self._include.nearest_verdict(path, False):
            return Reason.NOT_INCLUDED
        return Reason.CREDENTIAL if is_credential(self._root, path, status) else None

    def _ignored(self, path: str, is_folder: bool, rules: IgnoreRules | None) -> bool:
        folder, _, name = path.rpartition("/")
        if name in self._listed[folder]:
            return False
        if rules:
            return rules.ignores(os.path.join(self._root, path), is_folder)
        if is_folder and self._brought_back:  # it may hold only ignored files, which the recipe wants
            return git.is_ignored(self._root / path)
        return True

    def _add(self, path: str, status: os.stat_result) -> None:
        self._tree.sizes[path] = status.st_size
        self._tree.size += status.st_size
        if stat.S_ISLNK(status.st_mode):
            self._links.append(path)
        _check_size(self._tree, self._settings)  # as we go, since the source may be a whole disk

    def _account(self) -> None:
        """Write down what the user might expect on the workers, and will not find."""
        tree = self._tree
        refused = sorted(self._refused.keys() - tree.sizes.keys())
        tree.credentials = [path for path in refused if self._refused[path] is Reason.CREDENTIAL]
        tree.results = [path for path in refused if self._refused[path] is Reason.RESULT]
        tree.results = [path for path in tree.results if posixpath.basename(path) != RESULTS_FOLDER]
        for path in sorted(self._tracked.keys() - tree.sizes.keys()):
            refusals = (self._refused.get(place) for place in (path, *_folders_above(path)))
            tree.withheld[path] = next(filter(None, refusals), self._tracked[path])
        if self._links:
            arriving = {"."}.union(tree.sizes, *map(_folders_above, tree.sizes))
            for path in sorted(self._links):
                target = os.readlink(self._root / path)
                written = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
                reached = os.path.relpath(os.path.realpath(self._root / path), self._root)
                if written.split("/")[0] in ("", "..") or reached not in arriving:
                    tree.loose_links[path] = target


def _folders_above(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path) if character == "/"]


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


# Telling the user what will not be on the workers, and why.


_MOST_NAMES = 20


def notes(tree: Tree) -> list[str]:
    """For a deploy's log, with one line for each reason."""
    lines = [
        f"Left out {path}, which looks like a credential. List it under files to send it."
        for path in tree.credentials
    ]
    withheld = _withheld(tree)
    for reason in Reason:
        if paths := [path for path in withheld if withheld[path] is reason]:
            more = " (--dry-run names each)" if len(paths) > _MOST_NAMES else ""
            lines.append(f"Tracked by git but not sent ({reason.value}): {some_paths(paths)}{more}")
    links = _link_notes(tree)
    if len(links) > _MOST_NAMES:
        links = [f"Links that lead to nothing that is sent: {some_paths(tree.loose_links)}"]
    return [*tree.warnings, *lines, *_result_notes(tree), *links]


def every_note(tree: Tree) -> list[str]:
    """For a preview, with one line for each path but the credentials."""
    lines = [f"Tracked by git but not sent ({why.value}): {path}" for path, why in _withheld(tree).items()]
    return [*tree.warnings, *lines, *_result_notes(tree), *_link_notes(tree)]


def some_paths(paths: Collection[str]) -> str:
    """All of a few paths. Many are counted by folder, as deep as fits."""
    for depth in range(max(path.count("/") for path in paths) + 1, 0, -1):
        groups = Counter(_shortened(path, depth) for path in sorted(paths))
        if len(groups) <= _MOST_NAMES:
            break
    names = [f"{count} in {name}" if name.endswith("/") else name for name, count in groups.items()]
    unnamed = sum(list(groups.values())[_MOST_NAMES:])
    return one_line(", ".join(names[:_MOST_NAMES]) + (f" and {unnamed} more" if unnamed else ""))


def _shortened(path: str, depth: int) -> str:
    parts = path.split("/")
    return path if len(parts) <= depth else "/".join(parts[:depth]) + "/"


def _withheld(tree: Tree) -> dict[str, Reason]:
    credentials = set(tree.credentials)
    return {path: reason for path, reason in tree.withheld.items() if path not in credentials}


def _result_notes(tree: Tree) -> list[str]:
    return [f"Not sent, as they are a run's results: {some_paths(tree.results)}"] if tree.results else []


def _link_notes(tree: Tree) -> list[str]:
    return [
        f"The link {path} leads to {target}, which is not sent, so it may dangle on the workers."
        for path, target in tree.loose_links.items()
    ]
