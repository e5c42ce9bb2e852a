"""What was last seen of a run that no controller watches.

It is kept beside the run's status, not in it: a watch that is resumed goes on from its own record, and a
later sighting puts right a wrong one.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records.runs import Run, State
from tpu_tui.storage import write_record

FORMAT = 1
_RENEWED_AFTER = 60.0  # seconds


@dataclass(frozen=True)
class Sighting:
    state: State
    why: str
    time: float  # when it was seen running, or when it ended; if nobody saw that, when it last ran
    attempts: int  # how many the run had then. With more, a controller has moved it on since
    over_by: float | None = None  # for an end that nobody saw: when it was found to be over


def last_sighting(run: Run) -> Sighting | None:
    with suppress(OSError, TpuTuiError):
        seen = codec.read(Sighting, run.folder / "seen.json", FORMAT)
        if seen.attempts == len(run.status.attempts):
            return seen
    return None


def note_sighting(run: Run, seen: Sighting) -> None:
    """It never raises."""
    before = last_sighting(run)
    if before and before == replace(seen, time=before.time) and abs(seen.time - before.time) < _RENEWED_AFTER:
        return
    with suppress(OSError):
        write_record(run.folder / "seen.json", FORMAT, codec.encode(seen))
