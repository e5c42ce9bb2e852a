"""Finding and reading the copies of runs' logs: `logs/<scope>/<name>/<zone>/<run>/<worker>/`."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.remote.logs.pieces import Extent, Piece
from tpu_tui.remote.logs.segments import Segments
from tpu_tui.remote.worker.logs import CHUNK, tail_start
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, state_dir

FORMAT = 1
SETUP = "setup"  # begins the id of a copy that is of a failed setup, and of no run
RUN_FILE, END_FILE = "run.json", "end.json"


@dataclass(frozen=True)
class CopiedRun:
    ref: Ref
    tpu_id: str
    request: str  # the queued resource that it was a node of, if any
    run_id: str
    workers: int
    began: float  # by this machine's clock, as is the next
    first_copied: float  # for a run that was over by then, when it began
    timed: bool


@dataclass(frozen=True)
class CopiedEnd:
    state: str
    code: int | None = None
    at: float | None = None
    cause: str = ""
    went_wrong: float | None = None
    used_chips: bool = False
    helper: bool = False


@dataclass(frozen=True)
class RunCopy:
    folder: Path
    run: CopiedRun

    @property
    def name(self) -> str:
        """In the form of a run's folder on a worker."""
        return f"{self.folder.name.partition('-')[0]}-{self.run.run_id}"

    def segments(self, worker: int) -> Segments:
        return Segments(self.folder / str(worker))

    def has(self, worker: int) -> bool:
        return self.segments(worker).folder.is_dir()

    def ending(self, worker: int) -> CopiedEnd:
        """The state is unknown if copying stopped before the run did."""
        with suppress(FileNotFoundError, TpuTuiError):
            return codec.read(CopiedEnd, self.segments(worker).folder / END_FILE, FORMAT)
        return CopiedEnd("unknown")

    def start_of(self, worker: int, extent: Extent) -> int:
        if extent.lines is None:
            return 0
        segments = self.segments(worker)
        spans = segments.spans() or [(0, 0)]
        held_from, size = spans[0][0], spans[-1][1]
        for (_, end), (start, _) in pairwise(spans):
            if start > end:
                held_from = start
        start = tail_start(segments.read_exactly, size, extent.lines, min(extent.size, size - held_from))
        return 0 if start == spans[0][0] else start  # from 0, a reader is told what was dropped

    def read(self, worker: int, offset: int) -> Piece:
        ending = self.ending(worker)  # first, so that a run that is reported as over has no output to come
        segments = self.segments(worker)
        start, data, marks = segments.read(offset, CHUNK)
        if start > offset:  # what is left of a line that was cut would mislead
            cut = data.find(b"\n") + 1
            start, data = start + cut, data[cut:]
            marks = [mark for mark in marks if mark[0] > start]
        return Piece(
            self.name,
            start,
            data,
            marks,
            max((end for _, end in segments.spans()), default=0),
            ending.state,
            ending.code,
            ending.at,
            timed=self.run.timed,
            dropped=start - offset,
            report=vars(ending),
        )


def all_scopes_folder() -> Path:
    return state_dir() / "logs"


def tpu_folder(settings: Settings, ref: Ref) -> Path:
    return all_scopes_folder() / file_key(*settings.scope) / file_key(ref.name) / file_key(ref.zone)


def run_copies(settings: Settings, name: str | None = None) -> list[RunCopy]:
    """The copies for this name, or for every name, in any zone. Oldest first."""
    scope = all_scopes_folder() / file_key(*settings.scope)
    return copies_under(scope, f"{'*' if name is None else file_key(name)}/*/*")


def copies_under(folder: Path, pattern: str = "*") -> list[RunCopy]:
    """A copy that is damaged, or that a newer tpu-tui wrote, is passed over and left alone."""
    found = []
    for path in folder.glob(f"{pattern}/{RUN_FILE}"):
        with suppress(FileNotFoundError, TpuTuiError):
            found.append(RunCopy(path.parent, codec.read(CopiedRun, path, FORMAT)))
    return sorted(found, key=lambda copy: copy.run.began)
