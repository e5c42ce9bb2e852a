"""Putting a transfer's files in place."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import os
import posixpath
import stat
import threading
import time
from contextlib import closing, contextmanager, suppress
from typing import Any, Callable, Iterator

from . import state
from .listing import DRAFT_PREFIX, Entry
from .wire import PIECE, Payload, Problem

# Putting a transfer's files in place. It runs on the side that receives, which trusts no name.
#
# Every step goes from an open folder to its child and follows no link, so nothing can lead it outside.


DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_PERMISSIONS = 0o777  # never setuid or setgid


def parts_of(name: str) -> list[str]:
    parts = name.split("/")
    if "\0" in name or any(part in ("", ".", "..") or part.startswith(DRAFT_PREFIX) for part in parts):
        raise Problem("not a name that a file can have inside the destination")
    return parts


class Draft:
    """A file on its way in, under a hidden name. It is locked while its writer lives."""

    def __init__(self, folder: int) -> None:
        self.name = _draft_name()
        descriptor = os.open(self.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        with suppress(OSError):  # some network disks have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        self.descriptor, self._folder = descriptor, os.dup(folder)
        self.size, self._total = 0, hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._total.update(data)
        self.size += len(data)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self.descriptor, rest) :]

    @property
    def digest(self) -> str:
        return self._total.hexdigest()[:32]

    def close(self) -> None:
        """It is discarded, unless it was placed."""
        with suppress(OSError):
            os.unlink(self.name, dir_fd=self._folder)
        os.close(self._folder)
        os.close(self.descriptor)


class Landing:
    """One destination folder. Methods block, and raise OSError or Problem about the name that they got."""

    def __init__(self, root: str) -> None:
        self._root = os.path.abspath(root)
        self._placed: dict[tuple[int, int], str] = {}  # by device and inode
        self._folders: set[str] = set()  # those that we went into
        self._unsynced: set[str] = set()  # those that may have a new name in them
        self._visiting = threading.Lock()  # or one thread could clear away another's newest draft

    def draft(self, name: str) -> Draft:
        with self._parent(name) as (folder, _):
            return Draft(folder)

    def place(self, draft: Draft, name: str, mode: int, mtime_ns: int) -> None:
        _settle(draft.descriptor, mode, mtime_ns)
        with self._parent(name) as (folder, leaf):
            self._replace(folder, draft.name, leaf, name)

    def digest(self, name: str, size: int, on_piece: Callable[[], None] = lambda: None) -> str:
        """That of the file which is there already; nothing unless it could be the one that is coming."""
        with suppress(OSError, Problem), self._existing(name) as descriptor:
            status, total = os.fstat(descriptor), hashlib.sha256()
            # With a second name, which may be outside, its mode and time are not ours to change.
            if stat.S_ISREG(status.st_mode) and status.st_size == size and status.st_nlink == 1:
                while piece := os.read(descriptor, PIECE):
                    total.update(piece)
                    on_piece()
                return total.hexdigest()[:32]
        return ""

    def keep(self, name: str, mode: int, mtime_ns: int) -> None:
        """For a file that is right as it is."""
        with self._existing(name) as descriptor:
            self._refuse_twin(os.fstat(descriptor), name)
            _settle(descriptor, mode, mtime_ns)
            self._placed[_identity(os.fstat(descriptor))] = name

    def status(self, name: str) -> os.stat_result | None:
        with suppress(OSError, Problem), self._parent(name, create=False) as (folder, leaf):
            return os.stat(leaf, dir_fd=folder, follow_symlinks=False)
        return None

    def move(self, name: str, to: str) -> None:
        """A file takes the place of another. A folder needs a free name."""
        with self._parent(name, create=False) as (origin, old), self._parent(to) as (folder, new):
            if not stat.S_ISDIR(os.stat(old, dir_fd=origin, follow_symlinks=False).st_mode):
                self._replace(folder, old, new, to, origin)
                return
            try:
                os.rename(old, new, src_dir_fd=origin, dst_dir_fd=folder)
            except NotADirectoryError as error:
                raise Problem(f"a file or a link is in the way of the folder {to}") from error

    def link(self, name: str, target: str) -> None:
        """`target` is a name in the destination, and must be reachable there without a link."""
        with self._parent(target, create=False) as (folder, leaf):
            if stat.S_ISLNK(os.stat(leaf, dir_fd=folder, follow_symlinks=False).st_mode):
                raise Problem(f"it points to {target}, which is a link here")
        text, draft = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{name}")), _draft_name()
        with self._parent(name) as (folder, leaf):
            os.symlink(text, draft, dir_fd=folder)
            try:
                self._replace(folder, draft, leaf, name)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def folder(self, name: str, mode: int, mtime_ns: int) -> None:
        """Call it after its files, which change its time. We keep our own right to write in it."""
        with self._open(parts_of(name)) as descriptor:
            _settle(descriptor, mode | stat.S_IRWXU, mtime_ns)

    def finish(self, entries: list[Entry]) -> dict[str, str]:
        """Make the folders and links, once the files are in. Returns the reason for each name that failed.

        Folders come first, for links to point to, and last, since each new name changes their time.
        """
        folders, problems = [entry for entry in entries if entry.kind == "folder"], {}
        links = [entry for entry in entries if entry.kind == "link"]
        for entry in [*folders, *links, *reversed(folders)]:
            try:
                if entry.kind == "link":
                    self.link(entry.name, entry.source)
                else:
                    self.folder(entry.name, entry.mode, entry.mtime_ns)
            except (OSError, Problem) as error:
                problems[entry.name] = reason(error)
        self.sync_names()
        return problems

    def forget_folders(self) -> None:
        """For a caller that has removed some."""
        self._folders.clear()

    def sync_names(self) -> None:
        """Make the new names last, from the destination's own down."""
        names = list(self._unsynced)
        self._unsynced.difference_update(names)
        for name in names:
            with suppress(FileNotFoundError), self._open(parts_of(name) if name else [], False) as descriptor:
                _sync(descriptor)
        path = self._root
        while names and path != "/":
            path = os.path.dirname(path)
            with suppress(PermissionError), _closing(os.open(path, _FOLDER)) as descriptor:
                _sync(descriptor)

    def _replace(self, folder: int, draft: str, leaf: str, name: str, origin: int | None = None) -> None:
        old = None
        with suppress(FileNotFoundError):
            old = os.stat(leaf, dir_fd=folder, follow_symlinks=False)
        if old:
            self._refuse_twin(old, name)
            if stat.S_ISDIR(old.st_mode):
                raise Problem("a folder of that name is in the way")
            self._placed.pop(_identity(old), None)  # a later file may get its inode
        os.replace(draft, leaf, src_dir_fd=folder if origin is None else origin, dst_dir_fd=folder)
        self._placed[_identity(os.stat(leaf, dir_fd=folder, follow_symlinks=False))] = name

    def _refuse_twin(self, status: os.stat_result, name: str) -> None:
        """Some disks take two names that differ in case or in accents for one."""
        twin = self._placed.get(_identity(status), name)
        if twin != name:
            raise Problem(f"this disk takes it for the same name as {twin}")

    @contextmanager
    def _existing(self, name: str) -> Iterator[int]:
        with self._parent(name, create=False) as (folder, leaf):
            descriptor = os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with _closing(descriptor):
            yield descriptor

    @contextmanager
    def _parent(self, name: str, create: bool = True) -> Iterator[tuple[int, str]]:
        *parents, leaf = parts_of(name)
        with self._open(parents, create) as descriptor:
            yield descriptor, leaf

    @contextmanager
    def _open(self, parts: list[str], create: bool = True) -> Iterator[int]:
        if create and "" not in self._folders:
            os.makedirs(self._root, exist_ok=True)
        descriptor = os.open(self._root, _FOLDER)
        try:
            self._visit("", descriptor)
            for depth, part in enumerate(parts, 1):
                name = "/".join(parts[:depth])
                if create and name not in self._folders:
                    with suppress(FileExistsError):
                        os.mkdir(part, dir_fd=descriptor)
                parent, descriptor = descriptor, _enter(descriptor, part, name)
                os.close(parent)
                self._visit(name, descriptor)
            yield descriptor
            if create:
                self._unsynced.update("/".join(parts[:depth]) for depth in range(len(parts) + 1))
        finally:
            os.close(descriptor)

    def _visit(self, name: str, folder: int) -> None:
        with self._visiting:
            if name not in self._folders:
                self._folders.add(name)
                _clear_dead_drafts(folder)


def _enter(parent: int, part: str, name: str) -> int:
    try:
        return os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        if error.errno in (errno.ENOTDIR, errno.ELOOP):
            raise Problem(f"a file or a link is in the way of the folder {name}") from error
        raise


def _clear_dead_drafts(folder: int) -> None:
    """Those that a killed transfer left."""
    for name in os.listdir(folder):
        if name.startswith(DRAFT_PREFIX):
            flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            with suppress(OSError), _closing(os.open(name, flags, dir_fd=folder)) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(name, dir_fd=folder)


def _settle(descriptor: int, mode: int, mtime_ns: int) -> None:
    with _unless_unsupported():
        os.fchmod(descriptor, mode & _PERMISSIONS)
    with _unless_unsupported():
        os.utime(descriptor, ns=(mtime_ns, mtime_ns))
    _sync(descriptor)


def _sync(descriptor: int) -> None:
    with _unless_unsupported():
        os.fsync(descriptor)


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    """A mounted bucket or a memory stick has no modes, and cannot sync a folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _draft_name() -> str:
    return DRAFT_PREFIX + os.urandom(6).hex()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def reason(error: OSError | Problem) -> str:
    return str(error.strerror) if isinstance(error, OSError) else str(error)


# A worker's side of a push.


def needed_files(emit: Callable[[bytes], None], places: list[str], offered: list[Any]) -> list[int]:
    """The positions of the files that are not here as offered. Each offer is an entry and its digest."""
    landing, needed, spoke_at = _landing(places), [], time.monotonic()

    def keep_going() -> None:
        """Silence reads as a lost connection."""
        nonlocal spoke_at
        if time.monotonic() - spoke_at > 5:
            emit(b"")
            spoke_at = time.monotonic()

    for position, (fields, digest) in enumerate(offered):
        entry = Entry(*fields)
        with suppress(OSError, Problem):
            if landing.digest(entry.name, entry.size, keep_going) == digest:
                landing.keep(entry.name, entry.mode, entry.mtime_ns)
                continue
        needed.append(position)
    return needed


def take_files(payload: Payload, places: list[str], incoming: list[Any], others: list[Any]) -> dict[str, str]:
    """The payload is the incoming files, end to end. Returns the reason for each name that failed."""
    landing, problems = _landing(places), {}
    for fields, digest in incoming:
        entry = Entry(*fields)
        pieces = payload.take(entry.size)
        try:
            with closing(landing.draft(entry.name)) as draft:
                for piece in pieces:
                    draft.write(piece)
                if draft.digest != digest:
                    raise Problem("it changed while it was sent")
                landing.place(draft, entry.name, entry.mode, entry.mtime_ns)
        except (OSError, Problem) as error:
            problems[entry.name] = reason(error)
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                return problems
            for _ in pieces:  # the next file starts after them
                pass
    return {**problems, **landing.finish([Entry(*fields) for fields in others])}


def _landing(places: list[str]) -> Landing:
    """A second place is for when the first lies in the client's home folder, which we may not have."""
    first = nearest = state.at_home(places[0])
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    return Landing(first if os.access(nearest, os.W_OK) else state.at_home(places[-1]))
