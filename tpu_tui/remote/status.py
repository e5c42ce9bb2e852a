"""The state of a pod's run, and what can go wrong with a worker."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from tpu_tui.errors import BadInput, TpuTuiError

# What can go wrong with one worker, and how to report it for many.


class Unreachable(TpuTuiError):
    """No connection could be made. Nothing ran, so trying again is safe."""


class LoginRefused(Unreachable):
    """The worker answered, but did not accept our key."""


class HostKeyChanged(TpuTuiError):
    """The worker's key is not the one that it published or that we pinned."""


class ConnectionLost(TpuTuiError):
    """The link dropped during a call, so its outcome is unknown."""

    def __init__(self, message: str = "The connection was lost.") -> None:
        super().__init__(message, "Check the TPU's state, and try again.")


def name_workers(numbers: Iterable[int]) -> str:
    """`worker 3`, or `workers 0-2,5` in the form that --worker takes."""
    ordered = sorted(numbers)
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    listed = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"worker {listed}" if len(ordered) == 1 else f"workers {listed}"


def combined(what: str, errors: Mapping[int, TpuTuiError]) -> TpuTuiError:
    """One error that names each cause once, with the workers that it hit."""
    causes: dict[str, list[int]] = {}
    for number, error in sorted(errors.items()):
        causes.setdefault(error.message, []).append(number)
    lines = [f"  {name_workers(numbers)}: {cause}" for cause, numbers in causes.items()]
    hints = dict.fromkeys(error.hint for error in errors.values() if error.hint)
    return TpuTuiError("\n".join([f"{what}:", *lines]), "\n".join(list(hints)[:3]))


# The state of a pod's detached run, the one verdict on it, and the choice of workers.


# "ended" has no exit code, or no evidence of success; "lost" was cut short by a reboot; "replaced" was
# stopped by a deploy that has not started its own run; "unknown" could not be read.
State = Literal["running", "failed", "lost", "ended", "killed", "replaced", "finished", "unknown", "none"]
STATES = ("running", "failed", "lost", "ended", "killed", "replaced", "finished", "unknown", "none")
# The first of these that any worker is in is the run's. One worker's loss makes the others fail.
_TELLING: tuple[State, ...] = (
    "replaced",
    "none",
    "lost",
    "failed",
    "running",
    "unknown",
    "killed",
    "ended",
    "finished",
)


@dataclass(frozen=True)
class Tag:
    """Which run a start belongs to."""

    run: str
    attempt: int
    owner: str


@dataclass(frozen=True)
class Holder:
    """A process that has a worker's chips open."""

    worker: int
    pid: int
    started: str  # with the PID, identifies the process
    user: str
    command: str

    def words(self, tpu: str = "") -> str:
        return f"{tpu} worker {self.worker}, PID {self.pid}, owner {self.user}: {self.command}".lstrip()


@dataclass(frozen=True)
class WorkerRun:
    worker: int
    state: str
    code: int | None = None
    silent: float | None = None  # seconds since its last output
    error: str = ""
    run: str = ""  # the id that all workers of one start share
    # By this machine's clock, so two readings differ by a little.
    started: float | None = field(default=None, compare=False)
    ended: float | None = field(default=None, compare=False)
    command: str = ""
    rebooted: bool = False  # the worker has booted since the run began, even if the run had ended by then
    tag: Tag | None = None
    alive: bool = False  # something of this start lives, even if its end is recorded
    holders: tuple[Holder, ...] = ()
    strays: tuple[Holder, ...] = ()  # the holders that are not this start's
    cause: str = ""  # one line, such as the exception
    cut: bool = False  # a stop had to KILL something that was still at work
    disk_full: bool = False
    used_chips: bool = False  # something of this start was seen to hold them
    helper: bool = False  # all that is left here has long been idle, and holds no chips
    went_wrong: float | None = None  # when it raised or else failed, by the workers' clock
    no_chips: bool = False  # it failed because they could not be opened
    logins: int = field(default=0, compare=False)  # people's SSH sessions


@dataclass(frozen=True)
class RunStatus:
    workers: tuple[WorkerRun, ...]

    @property
    def counts(self) -> Counter[str]:
        """Workers by state; a state that none is in counts 0."""
        return Counter(worker.state for worker in _with_their_driver(self.workers, self.workers))

    @property
    def summary(self) -> str:
        """Such as "running 7/8, failed 1"; empty if no worker has ever had a run."""
        counts = self.counts
        present = [state for state in STATES if counts[state] and state != "none"]
        parts = [f"{state} {counts[state]}" for state in present]
        return ", ".join([f"{parts[0]}/{len(self.workers)}", *parts[1:]]) if parts else ""

    @property
    def ended(self) -> bool:
        return bool(self.workers) and self.counts.keys() <= {"finished", "failed", "ended", "killed"}

    @property
    def silent(self) -> float | None:
        """Seconds since any worker last wrote."""
        return min((worker.silent for worker in self.workers if worker.silent is not None), default=None)


@dataclass(frozen=True)
class Verdict:
    """`none` with a `start` means that some worker has come back with an empty disk."""

    state: State
    start: str = ""  # the newest that any worker has
    tag: Tag | None = None
    detail: str = ""  # for failed, ended, lost and unknown
    alive: bool = False
    complete: bool = False  # every worker answered
    held_by: tuple[str, ...] = ()
    strays: tuple[str, ...] = ()
    cut: bool = False
    disk_full: bool = False
    used_chips: bool = False  # if not, a finished run may yet turn out to have launched its work elsewhere
    no_chips: bool = False
    logged_in: bool = False
    silent: float = field(default=0, compare=False)  # seconds since any worker that answers last wrote
    worker: int | None = None  # the one that `detail` is about


class _Placed(NamedTuple):
    run: WorkerRun
    tpu: str  # empty unless there are several

    @property
    def where(self) -> str:
        return f"worker {self.run.worker}" + (f" of {self.tpu}" if self.tpu else "")


def verdict(statuses: Sequence[RunStatus], names: Sequence[str] = ()) -> Verdict:
    """What the workers of one TPU, or of all the slices called `names`, amount to."""
    labels = names if len(names) > 1 else [""] * len(statuses)
    workers = [
        _Placed(run, label) for status, label in zip(statuses, labels, strict=True) for run in status.workers
    ]
    runs = [each.run for each in workers]
    newest = _newest(runs)
    judged = []
    for status, label in zip(statuses, labels, strict=True):
        latest = _newest(status.workers)  # of this slice, since each may have had a deploy of its own
        for run in _with_their_driver(status.workers, runs):
            outdated = latest and run.run not in ("", latest.run)
            judged.append(_Placed(replace(run, state="replaced") if outdated else run, label))
    present = {each.run.state for each in judged}
    if present == {"none", "unknown"}:
        present = {"unknown"}
    state: State = next((each for each in _TELLING if each in present), "unknown")
    blamed = _blamed(judged, state)
    return Verdict(
        state,
        start=newest.run if newest else "",
        tag=newest.tag if newest else None,
        detail=_detail(blamed) if blamed else "",
        alive=any(run.alive or run.state == "running" for run in runs),
        complete=bool(runs) and "unknown" not in present,
        held_by=tuple(holder.words(tpu) for run, tpu in workers for holder in run.holders),
        strays=tuple(holder.words(tpu) for run, tpu in workers for holder in run.strays),
        cut=any(run.cut for run in runs),
        disk_full=any(run.disk_full for run in runs),
        used_chips=any(run.used_chips for run in runs),
        no_chips=any(run.no_chips and run.run == newest.run for run in runs) if newest else False,
        logged_in=any(run.logins for run in runs),
        silent=min((run.silent or 0 for run in runs if run.state != "unknown"), default=0),
        worker=blamed.run.worker if blamed else None,
    )


def _newest(runs: Sequence[WorkerRun]) -> WorkerRun | None:
    return max((run for run in runs if run.run), key=lambda run: run.started or 0, default=None)


def _with_their_driver(runs: Sequence[WorkerRun], everyone: Sequence[WorkerRun]) -> list[WorkerRun]:
    """Once what used the chips has finished on some worker, idle helpers have nothing to wait for."""
    driven = {run.run for run in everyone if run.state == "finished" and run.used_chips}
    return [replace(run, state="finished") if run.helper and run.run in driven else run for run in runs]


def _blamed(workers: list[_Placed], state: str) -> _Placed | None:
    if state not in ("failed", "ended", "lost", "unknown"):
        return None
    # A JAX host that raises waits for the others, which abort and so are the first to exit.
    suspects = [
        each
        for each in workers
        if each.run.state == state or (state == "failed" and each.run.went_wrong is not None)
    ]
    return min(suspects, key=lambda each: each.run.went_wrong or math.inf, default=None)


def _detail(blamed: _Placed) -> str:
    run = blamed.run
    if run.state == "unknown":
        return f"{blamed.where} cannot be read: {run.error}"
    return f"{blamed.where} {how_it_ended(run.state, run.code, run.cause)}"


def how_it_ended(state: str, code: int | None, cause: str) -> str:
    """Such as "exited with code 1: ValueError: bad shape"."""
    if state == "lost":
        return "was shut down or rebooted under the run"
    words = {"failed": f"exited with code {code}", "ended": "ended with no sign of success"}
    return words.get(state, "raised an exception") + (f": {cause}" if cause else "")


def parse_workers(text: str, count: int) -> list[int]:
    """gcloud's --worker syntax: `all`, `3`, `1,4` or `1-3`."""
    if text.strip().lower() == "all":
        return list(range(count))
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match or (low := int(match[1])) > (high := int(match[2] or match[1])):
            raise BadInput(f"{text!r} does not name workers.", "Write it like all, 0, 1,4 or 1-3.")
        if high >= count:
            raise BadInput(f"There is no worker {high}.", f"This TPU's workers are 0 to {count - 1}.")
        numbers.update(range(low, high + 1))
    return sorted(numbers)
