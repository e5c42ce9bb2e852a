"""Putting a sweep's folder back as its setup left it, so that no run sees what the last one wrote."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from . import listing, processes, state

SET_ASIDE = "tpu-tui-set-aside"
_SHARED = {"__pycache__", ".git", state.FOLDER, SET_ASIDE}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def note_contents(run: str, folder: str) -> None:
    """Before the run's first start here."""
    if state.read(state.path("before.json")).get("run") != run:
        root = os.path.realpath(state.at_home(folder))
        paths = [entry.path for entry in _under(root, None)] if folder else []
        state.write(state.path("before.json"), {"run": run, "paths": paths})


def clear_after(
    run: str, folder: str, wanted: list[Any], own_setup: bool, pulled_may_go: bool, rest_may_go: bool
) -> bool:
    """Remove what the run added, or set it aside. Whether the folder is then as it was before the run."""
    from . import outbox  # which no start should wait for

    before, authors = state.read(state.path("before.json")), outbox.Authors(run)
    intact, shared = before.get("run") == run, outbox.network_mounts()  # others write there too
    known, root = set(before["paths"] if intact else ()), os.path.realpath(state.at_home(folder))

    def author(path: str) -> str:
        status = os.lstat(path)
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return "" if stat.S_ISDIR(status.st_mode) else authors.of(path, stamp)

    def is_the_runs(path: str) -> bool:
        return author(path) == "run"

    results = [path for name, places in wanted for path in outbox.first_matches(name, places).values()]
    for top, paths in _with_their_links(results, shared):
        has_setups_files = own_setup and top != root and top in map(os.path.realpath, results)
        for path in [each for each in paths if has_setups_files and author(each) == "other"]:
            _take_away(path, run, False)  # its setup's, as far as can be told
            paths.remove(path)
        for path in filter(is_the_runs, paths):
            _take_away(path, run, pulled_may_go)
            while path in known and listing.is_within(os.path.dirname(path), top):  # put back from its copy
                known.remove(path)
                path = os.path.dirname(path)
        for path in reversed(paths):
            with suppress(OSError):  # only what is now empty
                if path not in known and path != top:
                    os.rmdir(path)
    if any(listing.is_within(root, each) for each in shared):
        return False
    if intact and folder:
        goes_with_the_tpu = _disk(root) == _disk(state.at_home(""))
        for entry in _under(root, known):
            if entry.path not in known or is_the_runs(entry.path):
                _take_away(entry.path, run, rest_may_go and goes_with_the_tpu)
    elif folder and os.path.exists(state.path("began", os.path.basename(run))):  # then times must tell
        entries = list(_under(root, None)) if os.path.isdir(root) else []
        for path in filter(is_the_runs, [entry.path for entry in entries]):
            _take_away(path, run, False)
            with suppress(OSError):  # an empty step folder would pass for a checkpoint
                while (path := os.path.dirname(path)) != root:
                    os.rmdir(path)
    return intact and all(map(os.path.lexists, known))


def _with_their_links(tops: list[str], shared: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each real path, with itself and all under it. A fetch follows links, so what they lead to comes too."""
    pending, seen = [os.path.realpath(top) for top in tops], list(shared)
    while pending:
        top = pending.pop()
        if os.path.exists(top) and not any(listing.is_within(top, each) for each in seen):
            seen.append(top)
            paths = [top, *(entry.path for entry in _under(top, None))] if os.path.isdir(top) else [top]
            targets = map(os.path.realpath, filter(os.path.islink, paths))
            pending += [target for target in targets if not listing.is_within(top, target)]
            yield top, paths


def _disk(path: str) -> int:
    return os.lstat(path).st_dev


def _under(folder: str, descend: set[str] | None) -> Iterator[os.DirEntry[str]]:
    """Each folder before its contents. Environments are shared, and another disk is not this folder's."""
    with os.scandir(folder) as found:
        entries = list(found)
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder and (
            entry.name in _SHARED
            or os.path.ismount(entry.path)
            or any(os.path.exists(f"{entry.path}/{mark}") for mark in _ENVIRONMENT_MARKS)
        ):
            continue
        yield entry
        if is_folder and (descend is None or entry.path in descend):
            with suppress(PermissionError):
                yield from _under(entry.path, descend)


def _take_away(path: str, run: str, may_go: bool) -> None:
    """It is set aside on its own disk, which may outlive the TPU."""
    top = home = os.path.realpath(state.at_home(""))
    if _disk(os.path.dirname(path)) != _disk(home):
        top = os.path.dirname(path)
        while not os.path.ismount(top) and os.access(os.path.dirname(top), os.W_OK):
            top = os.path.dirname(top)
    inside = os.path.relpath(path, top if listing.is_within(path, top) else "/")
    place = os.path.join(top, SET_ASIDE, os.path.basename(run), inside)
    try:
        if not may_go:
            os.makedirs(os.path.dirname(place), exist_ok=True)
            shutil.move(path, place)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)
    except PermissionError:  # such as a container's output, which belongs to root
        processes.output(
            "sudo", "-n", *(["rm", "-rf", "--", path] if may_go else ["mv", "-T", "--", path, place])
        )
        if os.path.lexists(path):
            raise
