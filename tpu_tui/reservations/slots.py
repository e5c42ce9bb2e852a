"""Pool slots: the `~/.tpus/<index>` files, which an older script reads and writes too.

That script takes no mutex and reads every entry of the folder as a PID. So our mutex, drafts and owner
records live in `~/.tpus.d`, and each change looks at the file again after judging its holder.
"""

import hashlib
import os
import re
import time
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from tpu_tui.reservations.files import CAREFULLY, Entry, mutex, names_in, read_entry, read_open
from tpu_tui.reservations.processes import MAX_PID, command_of, host_name, start_time, user_name
from tpu_tui.reservations.reservation import Pool, Reservation, decode, encode, parse_index
from tpu_tui.storage import private_dir, write_atomic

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
