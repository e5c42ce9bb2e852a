"""Receiving files. A manifest lists those that a deploy put in a folder, and only those are ever removed."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import stat
import zlib
from contextlib import contextmanager, suppress
from typing import Any, Iterator

from . import state
from .wire import Problem

LINK_MODE = stat.S_IFLNK | 0o777


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def fingerprint(files: dict[str, Any]) -> str:
    """One digest for a whole listing of path -> (digest, mode, ...)."""
    return digest(json.dumps(sorted((path, *entry[:2]) for path, entry in files.items())).encode())


def content(path: str) -> tuple[bytes, int]:
    """A file's bytes, or a link's target, and its mode."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return os.fsencode(os.readlink(path)), LINK_MODE
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a plain file", path)
    with open(path, "rb") as file:
        return file.read(), mode


def survey(dest: str, expected: str) -> dict[str, Any]:
    """Which of our files changed here, and the manifest unless it is the one that the client expects."""
    root, files = state.at_home(dest), _manifest(dest)
    drifted = [
        path
        for path, entry in files.items()
        if _stamp(f"{root}/{path}") != entry[2:] and _identify(f"{root}/{path}") != entry[:2]
    ]
    listing = None if fingerprint(files) == expected else {path: entry[:2] for path, entry in files.items()}
    return {"files": listing, "drifted": drifted}


def sync(payload: bytes, dest: str, incoming: list[Any], gone: list[str]) -> list[str]:
    """Apply a difference. Returns the files in `gone` that were kept because they changed here."""
    root, kept = state.at_home(dest), []
    with _staged(payload, incoming) as drafts:
        os.makedirs(root, exist_ok=True)
        if os.path.samefile(root, state.at_home("")):
            raise Problem(f"~/{dest} is a link to the home folder")
        files = _manifest(dest)
        try:
            for path in filter(files.__contains__, gone):
                if _identify(f"{root}/{path}") == files[path][:2]:
                    _remove(root, path)
                elif os.path.lexists(f"{root}/{path}"):
                    kept.append(path)
                del files[path]
            for draft, (path, file_digest, mode, _) in zip(drafts, incoming):
                _install(draft, f"{root}/{path}")
                files[path] = [file_digest, mode, *_stamp(f"{root}/{path}")]
        finally:
            state.write(_manifest_path(dest), {"dest": dest, "files": files})
    return kept


def lacking(files: dict[str, Any]) -> list[str]:
    return [path for path, entry in files.items() if _identify(state.at_home(path)) != entry[:2]]


def place(payload: bytes, incoming: list[Any]) -> None:
    """Write files that no manifest lists: removing a patched library file would break the library."""
    with _staged(payload, incoming) as drafts:
        for draft, entry in zip(drafts, incoming):
            _install(draft, state.at_home(entry[0]))


@contextmanager
def _staged(payload: bytes, incoming: list[Any]) -> Iterator[list[str]]:
    """Unpack everything before anything is replaced, so that a full disk changes nothing."""
    with state.locked("files"):
        staging = state.path("files", "staging")
        shutil.rmtree(staging, ignore_errors=True)
        os.mkdir(staging)
        try:
            drafts, offset = [f"{staging}/{number}" for number in range(len(incoming))], 0
            for draft, (path, file_digest, mode, size) in zip(drafts, incoming):
                try:
                    _unpack(payload[offset : offset + size], file_digest, mode, draft)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, path) from error
                offset += size
            yield drafts
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _unpack(packed: bytes, expected: str, mode: int, draft: str) -> None:
    try:
        data = zlib.decompress(packed)
    except zlib.error:
        data = None
    if data is None or digest(data) != expected:
        raise OSError(errno.EIO, "The saved copy is damaged")
    if stat.S_ISLNK(mode):
        os.symlink(data, draft)
        return
    with open(draft, "wb") as file:
        file.write(data)
    os.chmod(draft, stat.S_IMODE(mode))


def _install(draft: str, target: str) -> None:
    folder = os.path.dirname(target)
    os.makedirs(folder, exist_ok=True)
    try:
        os.replace(draft, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise OSError(error.errno, error.strerror, target) from error
        beside = f"{folder}/.tpu-tui-draft"
        try:
            shutil.copy(draft, beside, follow_symlinks=False)
            os.replace(beside, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(beside)


def _remove(root: str, path: str) -> None:
    os.unlink(f"{root}/{path}")
    with suppress(OSError):  # stops at the first folder that holds anything else
        while path := os.path.dirname(path):
            os.rmdir(f"{root}/{path}")


def _identify(path: str) -> list[Any]:
    try:
        data, mode = content(path)
    except OSError:
        return []
    return [digest(data), mode]


def _stamp(path: str) -> list[int]:
    try:
        status = os.lstat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _manifest_path(dest: str) -> str:
    return state.path("files", f"{digest(os.fsencode(dest))}.json")


def _manifest(dest: str) -> dict[str, Any]:
    return dict(state.read(_manifest_path(dest)).get("files", {}))
