"""What each TPU is doing: its latest sample, or a newer reading of its run."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tpu_tui.model import Tpu
from tpu_tui.remote.status import RunStatus
from tpu_tui.remote.telemetry.activity import FAILED_STATES, Activity

_DUTIES_KEPT = 30

_Key = tuple[str, str, str]


class Samples:
    def __init__(self) -> None:
        self.taken = 0  # rises with every reading
        self.turns = 0  # rises only with those that change what the header counts
        self._latest: dict[_Key, Activity] = {}
        self._duties: dict[_Key, deque[float | None]] = {}

    def of(self, tpu: Tpu) -> Activity | None:
        return self._latest.get(_key(tpu))

    def duties(self, tpu: Tpu) -> Sequence[float | None]:
        """Oldest first."""
        return self._duties.get(_key(tpu), ())

    def add(self, tpu: Tpu, activity: Activity) -> None:
        self._duties.setdefault(_key(tpu), deque(maxlen=_DUTIES_KEPT)).append(activity.duty)
        before = self.of(tpu)
        if before and not activity.curves and activity.run_id == before.run_id:
            activity = replace(activity, curves=before.curves)  # rows out of view are sampled without them
        self._put(tpu, activity)

    def add_run(self, tpu: Tpu, status: RunStatus) -> bool:
        """Whether it is news, and so replaces the sample. A run that we deployed is read more often."""
        known = self.of(tpu)
        if known and _outline(known.status) == _outline(status):
            return False
        run = _from_status(status)
        if known and known.run_id == run.run_id:
            run = replace(known, status=status, ended=run.ended, stalled=False, idle_since=None)
        self._put(tpu, run)
        return True

    def keep_only(self, tpus: Sequence[Tpu]) -> None:
        for key in self._latest.keys() - set(map(_key, tpus)):
            del self._latest[key]
            self._duties.pop(key, None)
            self.taken += 1
            self.turns += 1

    def _put(self, tpu: Tpu, activity: Activity) -> None:
        self.taken += 1
        if _counted(self.of(tpu)) != _counted(activity):
            self.turns += 1
        self._latest[_key(tpu)] = activity


def _key(tpu: Tpu) -> _Key:
    return tpu.zone, tpu.name, tpu.id


def _outline(status: RunStatus) -> list[tuple[str, str]]:
    return [(worker.state, worker.run) for worker in status.workers]


def _counted(activity: Activity | None) -> tuple[bool, bool, bool]:
    if activity is None:
        return False, False, False
    return activity.failed, activity.stalled, activity.idle_since is not None


def _from_status(status: RunStatus) -> Activity:
    workers = status.workers
    failures = [worker.ended for worker in workers if worker.ended and worker.state in FAILED_STATES]
    ends = [worker.ended for worker in workers if worker.ended]
    return Activity(
        time.time(),
        status,
        run_id=next((worker.run for worker in workers if worker.run), ""),
        command=next((worker.command for worker in workers if worker.command), ""),
        started=min((worker.started for worker in workers if worker.started), default=None),
        ended=min(failures) if failures else max(ends, default=None),
        error=next((worker.error for worker in workers if worker.error), ""),
    )
