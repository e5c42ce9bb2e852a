"""Receiving files. A manifest lists those that a deploy put in a folder, and only those are ever removed."""

from __future__ import annotations

import errno
import fcntl
import glob
import hashlib
import json
import os
import re
import shutil
import stat
import zlib
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, Sequence

from . import state
from .startup import startup
from .wire import PIECE, Payload, Problem

LINK_MODE = stat.S_IFLNK | 0o777
SETUP_SCRIPT = f"{state.FOLDER}/setup-script"
_BYTECODE = "__pycache__"


def digest(data: bytes) -> str:
    return digest_of([data])


def digest_of(pieces: Iterable[bytes], also: Callable[[bytes], object] | None = None) -> str:
    """Each piece is `also` handed on, so that what is copied is what was measured."""
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
        if also:
            also(piece)
    return total.hexdigest()[:32]


def fingerprint(files: dict[str, Any]) -> str:
    """One digest for a whole listing of path -> (digest, mode, ...)."""
    return digest(json.dumps(sorted((path, *entry[:2]) for path, entry in files.items())).encode())


def content(path: str) -> tuple[Iterable[bytes], int]:
    """A file's bytes in pieces, or a link's target, and its mode."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return [os.fsencode(os.readlink(path))], LINK_MODE
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "Not a plain file", path)
    return read_pieces(path), mode


def read_pieces(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while piece := file.read(PIECE):
            yield piece


def inflate(packed: Iterable[bytes]) -> Iterator[bytes]:
    """Raises zlib.error. The pieces stay small, though a little input can hold a gigabyte of zeros."""
    stream = zlib.decompressobj()
    for data in packed:
        while data and not stream.eof:
            yield stream.decompress(data, PIECE)
            data = stream.unconsumed_tail
    yield stream.flush()


def survey(dest: str, expected: str) -> dict[str, Any]:
    """Which of our files changed here, and the manifest unless it is the one that the client expects."""
    root, files = state.at_home(dest), manifest(dest)
    drifted = [
        path
        for path, entry in files.items()
        if stamp(f"{root}/{path}") != entry[2:] and identify(f"{root}/{path}") != entry[:2]
    ]
    listing = None if fingerprint(files) == expected else {path: entry[:2] for path, entry in files.items()}
    return {"files": listing, "drifted": drifted, "startup": startup()}


def sync(
    payload: Payload, dest: str, incoming: list[Any], gone: list[str], disowned: Sequence[str] = ()
) -> list[str]:
    """Apply a difference. Returns the files in `gone` that were kept because they changed here.

    Those `disowned` stay as they are, and leave the manifest.
    """
    root, kept = state.at_home(dest), []
    with _staged(payload, incoming) as drafts:
        os.makedirs(root, exist_ok=True)
        if os.path.samefile(root, state.at_home("")):
            raise Problem(f"~/{dest} is a link to the home folder")
        files = manifest(dest)
        try:
            for path in disowned:
                files.pop(path, None)
            for path in gone:
                if path not in files:  # this call is a repeat
                    continue
                if identify(f"{root}/{path}") == files[path][:2]:
                    _remove(root, path)
                elif os.path.lexists(f"{root}/{path}"):
                    kept.append(path)
                del files[path]
            for draft, (path, file_digest, mode, _) in zip(drafts, incoming):
                _install(draft, f"{root}/{path}")
                files[path] = [file_digest, mode, *stamp(f"{root}/{path}")]
        finally:
            state.write(_manifest_path(dest), {"dest": dest, "files": files})
    return kept


def lacking(files: dict[str, Any]) -> list[str]:
    return [path for path, entry in files.items() if identify(state.at_home(path)) != entry[:2]]


def place(payload: Payload, incoming: list[Any]) -> None:
    """Write files that no manifest lists: removing a patched library file would break the library."""
    with _staged(payload, incoming) as drafts:
        for draft, entry in zip(drafts, incoming):
            if entry[0] == SETUP_SCRIPT:
                _convert_from_windows(draft)
            _install(draft, state.at_home(entry[0]))


def _convert_from_windows(script: str) -> None:
    """A shell takes a carriage return for part of a word, and a byte order mark hides the `#!`."""
    with open(script, "r+b") as file:
        text = file.read()
        if b"\0" not in text:  # else it is a program, or carries an archive
            file.seek(0)
            file.write(re.sub(rb"\A\xef\xbb\xbf|\r(?=\n|\Z)", b"", text))
            file.truncate()


@contextmanager
def _staged(payload: Payload, incoming: list[Any]) -> Iterator[list[str]]:
    """Unpack everything before anything is replaced, so that a full disk changes nothing."""
    with _staging_folder() as staging:
        drafts = [f"{staging}/{number}" for number in range(len(incoming))]
        for draft, (path, file_digest, mode, size) in zip(drafts, incoming):
            try:
                _unpack(payload.take(size), file_digest, mode, draft)
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from error
        # Not while receiving: after a silent drop we would keep the next upload out for minutes.
        with state.locked("files"):
            yield drafts


@contextmanager
def _staging_folder() -> Iterator[str]:
    """A folder of our own, locked while we live. Those of agents that died are cleared away."""
    staging = state.path("files", f"staging-{os.urandom(6).hex()}")
    with ExitStack() as held:
        with state.locked("files"):
            for name in os.listdir(state.path("files")):
                if name.startswith("staging"):
                    with suppress(OSError), _claimed(state.path("files", name)):
                        shutil.rmtree(state.path("files", name))
            os.mkdir(staging)
            held.enter_context(_claimed(staging))
        held.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging


@contextmanager
def _claimed(staging: str) -> Iterator[None]:
    with open(f"{staging}/lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _unpack(packed: Iterable[bytes], expected: str, mode: int, draft: str) -> None:
    try:
        with open(draft, "wb") as file:
            found = digest_of(inflate(packed), file.write)
    except zlib.error:
        found = ""
    if found != expected:
        raise OSError(errno.EIO, "The saved copy is damaged")
    if stat.S_ISLNK(mode):
        target = b"".join(read_pieces(draft))
        os.unlink(draft)
        os.symlink(target, draft)
    else:
        os.chmod(draft, stat.S_IMODE(mode))


def _install(draft: str, target: str) -> None:
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        os.makedirs(folder)
    if _is_folder(target) and not _remove_if_spent(target):
        raise Problem(f"{target} is a folder that holds files of the worker's own; move it away")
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
            folder = f"{root}/{path}"
            # Bytecode alone would keep the folder, which Python would import as an empty package.
            if _holds_only_bytecode(folder):
                shutil.rmtree(f"{folder}/{_BYTECODE}")
            os.rmdir(folder)


def _holds_only_bytecode(folder: str) -> bool:
    with os.scandir(folder) as entries:
        return [entry.name for entry in islice(entries, 2)] == [_BYTECODE]


def _remove_if_spent(folder: str) -> bool:
    """Remove a folder if there is nothing in it, at any depth, but bytecode."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != _BYTECODE]
        if names or not all(_is_folder(f"{parent}/{name}") for name in folders):
            return False
    shutil.rmtree(folder)
    return True


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def identify(path: str) -> list[Any]:
    try:
        pieces, mode = content(path)
        return [digest_of(pieces), mode]
    except OSError:
        return []


def stamp(path: str) -> list[int]:
    try:
        status = os.lstat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def deployed() -> dict[str, list[int]]:
    """The size and times that each file of any deploy had when it was put here, by its real path."""
    stamps = {}
    for file in glob.glob(f"{glob.escape(state.path('files'))}/*.json"):
        record = state.read(file)
        root = os.path.realpath(state.at_home(record.get("dest", "")))
        stamps.update({f"{root}/{path}": entry[2:] for path, entry in record.get("files", {}).items()})
    return stamps


def _manifest_path(dest: str) -> str:
    return state.path("files", f"{digest(os.fsencode(dest))}.json")


def manifest(dest: str) -> dict[str, Any]:
    return dict(state.read(_manifest_path(dest)).get("files", {}))
