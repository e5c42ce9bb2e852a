"""A TPU's use and idle time."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import details
from tpu_tui.fleet.select import Use
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.costs import cost
from tpu_tui.remote.telemetry.readings import Activity
from tpu_tui.remote.telemetry.sampling import Sample
from tpu_tui.settings import Settings
from tpu_tui.storage import cache_dir, file_key, write_record

# A TPU's sample, watch and cost together: what is filtered, sorted and printed.


def use_of(settings: Settings, tpu: Tpu, activity: Activity | None, watched: bool) -> Use:
    price = cost(settings, tpu)
    per_hour = price.per_hour if price else None
    if activity is None:
        return Use(watched=watched, cost_per_hour=per_hour)
    return Use(activity.run, activity.stalled, activity.duty, activity.idle_seconds, watched, per_hour)


def status_record(settings: Settings, tpu: Tpu, activity: Activity | None, watched: bool) -> Json:
    """Scripts depend on these keys."""
    use, price = use_of(settings, tpu, activity, watched), cost(settings, tpu)
    seen = activity or Activity(0.0)
    return details.record(tpu) | {
        "run": use.run,
        "run_summary": seen.status.summary if use.run else None,
        "run_seconds": _rounded(seen.run_age),
        "command": seen.command or None,
        "last_line": seen.last_line,
        "stalled": use.stalled,
        "duty": _rounded(use.duty),
        "idle_seconds": _rounded(use.idle_seconds),
        "watched": watched,
        "cost_per_hour": use.cost_per_hour,
        "cost_at_most": price.at_most if price else None,
        "sample_error": seen.error or None,
    }


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


# How long a TPU has been idle, from a sample and from what this or any earlier process saw.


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
