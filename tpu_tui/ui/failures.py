"""What the user is told about any exception. One that we did not expect is a bug, and is logged."""

import os
import time
import traceback
from contextlib import suppress
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.storage import cache_dir, private_dir, state_dir

_LOG_BYTES = 1_000_000


def explained(error: Exception) -> TpuTuiError:
    if isinstance(error, TpuTuiError):
        return error
    if isinstance(error, OSError):
        return _local_trouble(error)
    path = _log(error)
    where = f"The details are in {path}" if path else "No log could be written."
    return TpuTuiError(
        f"This is a bug in tpu-tui: {type(error).__name__}: {str(error)[:200]}",
        f"The app goes on. Please report it. {where}",
    )


def bug_logs() -> list[Path]:
    """The first that can be written is used."""
    return [folder / "bugs.log" for folder in (state_dir(), cache_dir())]


def _local_trouble(error: OSError) -> TpuTuiError:
    if error.filename:
        return TpuTuiError(f"{error.filename}: {error.strerror}.", "Put that right, and try again.")
    try:
        os.getcwd()
    except FileNotFoundError:
        return TpuTuiError("The folder that tpu-tui was started in is gone.", "Start it in another.")
    return TpuTuiError(f"{error.strerror or error}.", "Put that right, and try again.")


def _log(error: Exception) -> Path | None:
    """With no local variables in it, since they could hold secrets."""
    entry = f"{time.strftime('%Y-%m-%d %H:%M:%S')}\n{''.join(traceback.format_exception(error))}\n"
    for path in bug_logs():
        with suppress(OSError):
            private_dir(path.parent)
            if path.exists() and path.stat().st_size > _LOG_BYTES:
                path.replace(path.with_suffix(".old"))
            with path.open("a", errors="replace") as log:
                log.write(entry)
            return path
    return None
