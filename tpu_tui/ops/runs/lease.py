"""A watch's lease on its TPU, which keeps a team's other machines from watching it too."""

import threading
from contextlib import suppress
from typing import Self

from tpu_tui import clock
from tpu_tui.cloud.team_bucket import QUICK_SECONDS
from tpu_tui.errors import CloudError, Reserved
from tpu_tui.model import Ref
from tpu_tui.ops.execution.work import Work
from tpu_tui.reservations.leases import Leases, TpuDeleted

_SHORTEST_GAP, _LONGEST_GAP = 2.0, 30.0  # seconds between renewals
_GAPS_UNTIL_LAPSE = 4


class WatchLease:
    """Without a team's bucket it does nothing. While that cannot be reached, the watch goes on without it."""

    def __init__(self, work: Work) -> None:
        self._work, self._step = work, work.progress.task.watch
        self._id = f"{work.job.id}-{work.number}"
        self._gap = min(max(self._step.interval, _SHORTEST_GAP), _LONGEST_GAP)
        self._places: set[Ref] = set()  # where it may be held, since a recovery can change the zone
        self._tried = 0.0
        self._told = False
        self._renewing, self._over = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        if team := self._team:
            self._renew(team)
            if self._work.job.refresh().tasks[self._work.number].stop:
                self._let_go(team, self._places)
                self._work.pause(0)
        threading.Thread(target=self._keep, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """A bucket that hangs does not hold up the end. The lease then lapses."""
        self._over.set()
        if (team := self._team) and self._renewing.acquire(timeout=QUICK_SECONDS):
            self._let_go(team, self._places)
            self._renewing.release()

    def confirm(self, *, afresh: bool = False) -> None:
        """Raises Stopped if the TPU is no longer this machine's to watch, as it may not be after a sleep."""
        in_doubt = afresh or self._ref not in self._places or abs(clock.now() - self._tried) > 2 * self._gap
        if in_doubt and (team := self._team):
            view = team.view("fresh")
            own = (each for each in view.leases if each.id == self._id and each.alive)
            if not (view.problem or any(each.covers(self._ref) for each in own)):
                self._renew(team)
            self._work.pause(0)

    @property
    def _team(self) -> Leases | None:
        return self._work.session.reservations.team

    @property
    def _ref(self) -> Ref:
        return Ref(self._work.progress.place.zone, self._step.spec.name)

    def _keep(self) -> None:
        """On a thread of its own, since one fetch of results can take hours."""
        while not self._over.wait(self._gap):
            if team := self._team:
                self._renew(team)

    def _renew(self, team: Leases) -> None:
        step, ref, job = self._step, self._ref, self._work.job
        note = f"{job.plan.action} job {job.id}"
        seconds = self._gap * _GAPS_UNTIL_LAPSE
        with self._renewing:
            if self._over.is_set():
                return
            self._places.add(ref)
            try:
                team.watch(ref, self._id, seconds, note, step.spec.node_names, step.takes_over)
                self._let_go(team, self._places - {ref})
            except TpuDeleted as deleted:
                self._stand_down(deleted.message, for_good=True)
            except Reserved as taken:
                self._stand_down(taken.message, for_good=False)
            except CloudError as error:
                if not (error.transient or self._told):
                    self._told = True
                    self._work.alert("failed", f"The team cannot see that {ref.name} is watched. {error}")
            except OSError:
                pass  # the next renewal tries again
            self._tried = clock.now()

    def _let_go(self, team: Leases, places: set[Ref]) -> None:
        for ref in list(places):
            with suppress(CloudError, OSError):  # then it lapses
                team.end_watch(ref, self._id)
                self._places.remove(ref)

    def _stand_down(self, why: str, *, for_good: bool) -> None:
        work = self._work
        with suppress(OSError):
            if not work.progress.stop:
                work.alert("stood_down", f"This machine no longer watches {self._step.spec.name}. {why}")
                because = f"Ended: {why}" if for_good else ""
                work.session.jobs.cancel(work.job, work.progress, because=because, saying=f"Cancelled: {why}")
