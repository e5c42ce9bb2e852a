"""Telling the user what will not be on the workers, and why."""

from collections import Counter
from collections.abc import Collection

from tpu_tui.remote.deploys.tree import Reason, Tree
from tpu_tui.text import one_line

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
