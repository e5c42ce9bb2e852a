"""How a run's mirror stands: the copy of its --pull paths that is kept here in case its TPU is preempted."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.ops.records.runs import Run
from tpu_tui.storage import write_record
from tpu_tui.text import time_left

FORMAT = 1
MIRROR = "mirror"
_HOUR = 3600


@dataclass(frozen=True)
class Mirror:
    taken: float | None = None  # when the workers were as the copy has them
    saved: float | None = None  # when the run wrote what looks like the copy's newest checkpoint
    size: int = 0  # bytes on this disk
    paused: str = ""  # why no newer copy is made, in a few words
    delivered: float | None = None  # the `taken` of a copy that has been made the run's results
    told: tuple[str, ...] = ()  # the reasons that the user has been given
    downloads: Mapping[str, int] = field(default_factory=dict)  # bytes, by the hour since 1970

    def downloaded_today(self, now: float) -> int:
        return sum(self._recent(now).values())

    def charged(self, size: int, now: float) -> "Mirror":
        recent, hour = self._recent(now), str(int(now // _HOUR))
        return replace(self, downloads=recent | {hour: recent.get(hour, 0) + size})

    def _recent(self, now: float) -> dict[str, int]:
        return {hour: size for hour, size in self.downloads.items() if int(hour) >= now // _HOUR - 24}


def mirror_folder(run: Run) -> Path:
    return run.folder / MIRROR


def read_mirror(run: Run) -> Mirror:
    """It never raises. The copy itself does not depend on this record."""
    with suppress(OSError, TpuTuiError):
        return codec.read(Mirror, run.folder / "mirror.json", FORMAT)
    return Mirror()


def write_mirror(run: Run, mirror: Mirror) -> None:
    write_record(run.folder / "mirror.json", FORMAT, codec.encode(mirror))


def hand_on_mirror(old: Run, new: Run) -> None:
    """A deploy by hand finds the files of the run that it replaces, so a recovery brings it those too."""
    with suppress(OSError):
        mirror_folder(old).rename(mirror_folder(new))
        write_mirror(new, read_mirror(old))
        write_mirror(old, Mirror())


def preemption_cost(run: Run) -> str:
    """A sentence on the work that is lost, if the latest start is the first on a new TPU."""
    started = [attempt for attempt in run.status.attempts if attempt.start]
    if len(started) < 2 or (lost := started[-2]).tpu_id == started[-1].tpu_id or lost.ended is None:
        return ""
    terms, mirror = run.spec.terms, read_mirror(run)
    work, paths = time_left(lost.ended - max(mirror.saved or 0, lost.began)), ", ".join(terms.pull)
    cost = (
        f"It cost about {work} of work"
        if mirror.saved
        else f"It cost {work} of work, unless it saves elsewhere"
    )
    if terms.checkpoints:
        cost = "It cost the work since its last save to the bucket"
    if mirror.taken is not None:
        return f"{cost}: {paths} is back as it was {time_left(lost.ended - mirror.taken)} before."
    if terms.pull:
        return f"{cost}: there was no copy of {paths} yet."
    return f"{cost}." if terms.checkpoints else f"{cost}: with no --pull, nothing is put back."
