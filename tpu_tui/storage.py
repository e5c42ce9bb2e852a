"""Where our files live, and how they reach the disk whole."""

import fcntl
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from tpu_tui.clock import backoff
from tpu_tui.errors import TpuTuiError

APP = "tpu-tui"


def config_file() -> Path:
    return platformdirs.user_config_path(APP) / "config.toml"


def state_dir() -> Path:
    """Journals, saved specs and host keys: things that cannot be fetched again."""
    return platformdirs.user_state_path(APP)


def cache_dir() -> Path:
    return platformdirs.user_cache_path(APP)


def private_dir(path: Path) -> Path:
    """Create a folder, and any missing parents, for this user alone."""
    if not path.is_dir():
        private_dir(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_to_disk(path.parent)
    return path


def file_key(*parts: str) -> str:
    """A safe file name that is unique to `parts` and readable by the last of them."""
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', parts[-1])[:64]}-{digest}"


def write_atomic(path: Path, data: bytes, mode: int = 0o600) -> None:
    """After a crash at any point, `path` holds either its old content or all of `data`."""
    descriptor, draft = tempfile.mkstemp(dir=private_dir(path.parent), prefix=".draft-")
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    sync_to_disk(path.parent)


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    write_atomic(path, json.dumps({"format": version, **record}, indent=1).encode() + b"\n")


def read_record(path: Path, version: int) -> dict[str, Any]:
    """Read what `write_record` wrote. A missing file raises FileNotFoundError."""
    try:
        record = json.loads(path.read_bytes())
        newer = record.pop("format") > version
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(path) from error
    if newer:
        raise TpuTuiError(f"{path} was written by a newer tpu-tui.", "Upgrade tpu-tui to read it.")
    return dict(record)


def damaged(path: Path) -> TpuTuiError:
    return TpuTuiError(f"{path} is damaged.", "Repair it, or move it away.")


def unreadable_file(error: OSError) -> TpuTuiError:
    return TpuTuiError(f"Cannot read {error.filename}: {error.strerror}.", "Repair it, or move it away.")


@contextmanager
def lock_file(path: Path) -> Iterator[int]:
    """A descriptor to lock. Leaving the block frees the lock, unless a child has inherited it."""
    descriptor = _open_lock(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def lock_waits(descriptor: int, patience: float, refusal: TpuTuiError) -> Iterator[float]:
    """Takes the lock. While another has it, yields the seconds for the caller to sleep, in its own way.

    The patience is for one holder. Each stamps the file, or newcomers could starve a long waiter.
    """
    holder, deadline, failures = -1, 0.0, 0
    while not _flock(descriptor, fcntl.LOCK_EX):
        if (stamp := os.fstat(descriptor).st_mtime_ns) != holder:
            holder, deadline, failures = stamp, time.monotonic() + patience, 0
        if time.monotonic() > deadline:
            raise refusal
        failures += 1
        yield backoff(0.002, failures, 0.1, spread=True)
    with suppress(OSError):
        os.utime(descriptor)


def try_flock(path: Path, *, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed or its process dies; None if the lock is taken."""
    descriptor = _open_lock(path)
    if _flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
        return descriptor
    os.close(descriptor)
    return None


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    if (probe := try_flock(path, shared=True)) is not None:
        os.close(probe)
    return probe is None


def _open_lock(path: Path) -> int:
    private_dir(path.parent)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _flock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
