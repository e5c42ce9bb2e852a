"""The pool's slots and the lock folder, which others write to too."""

import hashlib
import json
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from tpu_tui.errors import TpuTuiError
from tpu_tui.reservations.reservation import (
    FORMAT,
    MAX_PID,
    Pool,
    Reservation,
    command_of,
    decode,
    encode,
    host_name,
    parse_index,
    start_time,
    user_name,
)
from tpu_tui.storage import file_key, lock_waits, private_dir, write_atomic
from tpu_tui.text import one_line

# Reading and locking in folders that other programs and other users write to.


# Never follow a planted link, and never wait on a planted FIFO.
CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK
MOST_BYTES = 65536
_MUTEX_WAIT = 30.0


class Entry(NamedTuple):
    status: os.stat_result
    data: bytes | None  # None unless it is a plain file that we may read


def read_entry(path: Path) -> Entry | None:
    """None if nothing is there."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return Entry(status, None)
    try:
        descriptor = os.open(path, os.O_RDONLY | CAREFULLY)
        try:
            return read_open(descriptor)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return None
    except OSError:
        return Entry(status, None)


def read_open(descriptor: int) -> Entry:
    return Entry(os.fstat(descriptor), os.pread(descriptor, MOST_BYTES, 0))


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def mutex(path: Path, flags: int) -> Iterator[None]:
    """Hold a `flock`, which the kernel frees if we are killed. A suspended holder is an error, not a hang."""
    descriptor = os.open(path, flags, 0o600)
    try:
        refusal = TpuTuiError(
            f"Another process has kept {path} locked for {_MUTEX_WAIT:.0f} seconds.",
            "Resume or end any suspended tpu-tui, then try again.",
        )
        for pause in lock_waits(descriptor, _MUTEX_WAIT, refusal):
            time.sleep(pause)
        yield
    finally:
        os.close(descriptor)


# Pool slots: the `~/.tpus/<index>` files, which an older script reads and writes too.
#
# That script takes no mutex and reads every entry of the folder as a PID. So our mutex, drafts and owner
# records live in `~/.tpus.d`, and each change looks at the file again after judging its holder.


EMPTY_GRACE = 30.0  # the older script creates its file first and writes the PID afterwards


class Slots:
    """Methods that change anything expect the caller to hold `mutex()`."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._folder = Path.home() / ".tpus"
        self._private = Path.home() / ".tpus.d"  # a sibling, as link() cannot cross file systems

    def mutex(self) -> AbstractContextManager[None]:
        return mutex(private_dir(self._private) / "mutex", os.O_RDWR | os.O_CREAT)

    def path(self, index: int) -> Path:
        return self._folder / str(index)

    def all(self) -> list[Reservation]:
        indexes = sorted(index for index in map(parse_index, names_in(self._folder)) if index is not None)
        return [slot for slot in map(self.get, indexes) if slot]

    def get(self, index: int) -> Reservation | None:
        if (entry := read_entry(self.path(index))) is None:
            return None
        record = read_entry(self._record(index))
        owner = decode(record.data) if record and record.data else None
        if owner and (owner.id, owner.index) == (_identity(entry), index):
            return owner
        return self._without_record(index, entry)

    def holds(self, slot: Reservation) -> bool:
        """Whether the file is still the one that `slot` was read from."""
        entry = None if slot.index is None else read_entry(self.path(slot.index))
        return entry is not None and _identity(entry) == slot.id

    def take(self, index: int, wanted: Reservation, stale: Reservation | None) -> Reservation | None:
        """Fill a free slot, or take over a stale one. None if the older script was quicker."""
        path, content = self.path(index), b"%d\n" % (wanted.pid or 0)
        private_dir(self._folder)
        entry = _overwrite(path, content, stale.id) if stale else self._create(path, content)
        if entry is None:
            return None
        slot = replace(wanted, index=index, id=_identity(entry), slot_file=str(path))
        try:
            write_atomic(self._record(index), encode(slot))
        except OSError:
            self.remove(slot)
            raise
        return slot

    def remove(self, slot: Reservation) -> bool:
        if slot.index is None or not self.holds(slot):
            return False
        self.path(slot.index).unlink(missing_ok=True)
        self._record(slot.index).unlink(missing_ok=True)
        return True

    def remove_drafts(self) -> None:
        for draft in self._private.glob(".draft-*"):
            draft.unlink(missing_ok=True)

    def _record(self, index: int) -> Path:
        return self._private / f"{index}.json"

    def _create(self, path: Path, content: bytes) -> Entry | None:
        draft = self._private / ".draft-slot"
        draft.unlink(missing_ok=True)  # after a kill it may still be linked to a slot
        with suppress(FileExistsError):
            entry = _write_new(draft, content)
            try:
                os.link(draft, path)
            except FileExistsError:
                raise
            except OSError:  # a file system with no hard links
                return _write_new(path, content)
            finally:
                draft.unlink()
            return entry
        return None

    def _without_record(self, index: int, entry: Entry) -> Reservation:
        slot = Reservation(
            name=self._pool.tpu_name(index),
            zone=self._pool.zone,
            index=index,
            user=user_name(entry.status.st_uid),
            host=host_name(),
            since=entry.status.st_mtime,
            id=_identity(entry),
            slot_file=str(self.path(index)),
        )
        if entry.data == b"":
            return replace(slot, note="empty lock file", alive=time.time() - slot.since < EMPTY_GRACE)
        match = re.fullmatch(rb"\s*([0-9]{1,10})\s*", entry.data or b"")
        if not match or not 0 < (pid := int(match[1])) <= MAX_PID:
            return replace(slot, note="unreadable lock file")
        if (started := start_time(pid)) is None:
            return replace(slot, pid=pid, alive=False)
        return replace(slot, pid=pid, started=started, command=command_of(pid))


def _identity(entry: Entry) -> str:
    """An inode number alone will not do: it is given to the next file at once."""
    facts = (entry.status.st_ino, entry.status.st_mtime_ns, entry.data)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _write_new(path: Path, content: bytes) -> Entry:
    with open(path, "xb+", buffering=0) as file:
        file.write(content)
        return read_open(file.fileno())


def _overwrite(path: Path, content: bytes, identity: str) -> Entry | None:
    """In place, because a rename could replace a file that the older script has just made."""
    try:
        descriptor = os.open(path, os.O_RDWR | CAREFULLY)
    except (FileNotFoundError, PermissionError):
        return None
    try:
        before = read_open(descriptor)
        if _identity(before) != identity:
            return None
        # Padded over the old PID, so that the file reads as one number at every moment.
        os.pwrite(descriptor, content.ljust(before.status.st_size, b"\n"), 0)
        os.ftruncate(descriptor, len(content))
        return read_open(descriptor)
    finally:
        os.close(descriptor)


# The lock folder: named locks, and copies of pool reservations for other users to see.
#
# Each reservation is a file of its own with a name that cannot be guessed, so nobody needs to write to
# another user's file. Where the sticky bit forbids removing one, a `.void` file beside it cancels it.


# The name alone says what is locked, so a damaged file or a newer format still protects its TPU.
_CLAIM = re.compile(r"(?P<name>[^@]+)@(?P<zone>[^@]*)@(?P<scope>[^@]+)@(?P<id>[0-9a-f]{16})\.json")
_VOID = re.compile(r"(?P<id>[0-9a-f]{16})\.[0-9a-f]{16}\.void")
_READABLE = 0o644


class LockFolder:
    """Methods that change anything expect the caller to hold `mutex()`."""

    def __init__(self, path: Path, endpoint: str, project: str) -> None:
        self.path = path
        self._endpoint, self._project = endpoint, project
        self._scope = file_key(endpoint, project)

    def mutex(self) -> AbstractContextManager[None]:
        """On the folder itself, which every user can open and nobody can plant."""
        return mutex(private_dir(self.path), os.O_RDONLY | os.O_DIRECTORY)

    def all(self, *, every_project: bool = False) -> list[Reservation]:
        names = names_in(self.path)
        void = {match["id"] for match in map(_VOID.fullmatch, names) if match}
        claims = (
            self._read(match)
            for match in map(_CLAIM.fullmatch, names)
            if match and match["id"] not in void and (every_project or match["scope"] == self._scope)
        )
        return [claim for claim in claims if claim]

    def write(self, claim: Reservation) -> None:
        name = "@".join((quote(claim.name, safe=""), quote(claim.zone, safe=""), self._scope, claim.id))
        write_atomic(self.path / f"{name}.json", encode(claim), _READABLE)

    def remove(self, claim: Reservation) -> None:
        for path in self.path.glob(f"*@{claim.id}.json"):
            try:
                path.unlink(missing_ok=True)
            except (PermissionError, IsADirectoryError):
                record = json.dumps({"format": FORMAT, "voided_by": user_name()}).encode() + b"\n"
                write_atomic(self.path / f"{claim.id}.{secrets.token_hex(8)}.void", record, _READABLE)

    def remove_void(self) -> None:
        """Remove cancelled files, and then what cancelled them, as far as this user may."""
        for match in filter(None, map(_VOID.fullmatch, names_in(self.path))):
            with suppress(OSError):
                for path in self.path.glob(f"*@{match['id']}.json"):
                    path.unlink()
                (self.path / match[0]).unlink()

    def _read(self, match: re.Match[str]) -> Reservation | None:
        entry = read_entry(self.path / match[0])
        if entry is None or not stat.S_ISREG(entry.status.st_mode):
            return None
        claim = decode(entry.data or b"") or Reservation(
            name="",
            project=self._project if match["scope"] == self._scope else "",
            endpoint=self._endpoint,
            user=user_name(entry.status.st_uid),
            since=entry.status.st_mtime,
            note="unreadable lock file",
        )
        name, zone = (one_line(unquote(match[part])) for part in ("name", "zone"))
        return replace(claim, name=name, zone=zone, id=match["id"])
