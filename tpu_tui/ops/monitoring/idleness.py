"""How long a TPU has been idle, from a sample and from what this or any earlier process saw."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.telemetry.sampling import Sample
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_record

FORMAT = 1
_KEEP_SECONDS = 30 * 86400
_SLACK = 5.0  # between two clocks, and between a run's end and its processes' exit


class Seen(NamedTuple):
    at: float = 0.0
    busy_at: float = 0.0
    idle_since: float | None = None


@dataclass(frozen=True)
class _Stored:
    tpus: dict[str, Seen]


class IdleMemory:
    """Kept in the cache: if it is lost, idle times only start again."""

    def __init__(self, settings: Settings) -> None:
        self._path = cache_dir() / "use" / f"{file_key(*settings.scope)}.json"
        self._seen = self._read()
        self.unsaved = False

    def idle_since(self, tpu: Tpu, sample: Sample) -> float | None:
        if sample.idle is None:
            return None
        key = f"{tpu.ref}/{tpu.id}"
        self._seen[key] = after(self._seen.get(key, Seen()), sample)
        self.unsaved = True
        return self._seen[key].idle_since

    def save(self) -> None:
        """Blocks. Where another process has looked later than we have, its word stands."""
        self.unsaved = False
        merged = self._read()
        for key, seen in list(self._seen.items()):
            if seen.at >= merged.get(key, Seen()).at:
                merged[key] = seen
        recent = {key: seen for key, seen in merged.items() if time.time() - seen.at < _KEEP_SECONDS}
        with suppress(OSError):
            write_record(self._path, FORMAT, {"tpus": recent})

    def _read(self) -> dict[str, Seen]:
        try:
            return codec.read(_Stored, self._path, FORMAT).tpus
        except (OSError, TpuTuiError):
            return {}


def after(before: Seen, sample: Sample) -> Seen:
    """Idle since its run ended, if nothing shows a later use. Else since it was first seen idle."""
    now = sample.activity.sampled
    if not sample.idle:
        return Seen(now, busy_at=now)
    last_use = max(before.busy_at, sample.touched)
    ended = sample.last_end
    if ended is not None and not sample.held and ended + _SLACK >= last_use:
        since = ended
    elif before.idle_since is not None and before.idle_since + _SLACK >= max(last_use, ended or 0):
        since = before.idle_since
    else:
        since = now
    return Seen(now, before.busy_at, min(now, max(since, sample.booted)))
