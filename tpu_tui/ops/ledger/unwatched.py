"""Runs that no controller watches: noting what a listing and a sample show of them. Everything blocks."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_tui import clock
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Tpu
from tpu_tui.ops.ledger.index import RunIndex
from tpu_tui.ops.ledger.rows import RunRow
from tpu_tui.ops.records import uptime
from tpu_tui.ops.records.runs import Run, State
from tpu_tui.ops.records.sightings import Sighting, last_sighting, note_sighting
from tpu_tui.ops.session import Session
from tpu_tui.remote.status import verdict
from tpu_tui.remote.telemetry.readings import Activity

ActivityOf = Callable[[Tpu], Activity | None]
_ENDS: dict[str, State] = {
    "finished": "finished",
    "failed": "failed",
    "killed": "killed",
    "replaced": "replaced",
    "ended": "ended",
    "lost": "ended",
}


def note_seen(session: Session, index: RunIndex, fleet: Snapshot, activity_of: ActivityOf) -> None:
    """For whoever has a listing, and samples. It never raises, and may list a zone again to be sure."""
    skew = clock.now() - time.time()  # samples go by this machine's clock
    samples = {tpu: each for tpu in fleet.nodes if (each := activity_of(tpu))}
    idle = {
        tpu: (each.idle_since + skew, each.sampled + skew) for tpu, each in samples.items() if each.idle_since
    }
    uptime.note_idle(session.settings, idle)
    with suppress(OSError, TpuTuiError):
        again: dict[str, Snapshot] = {}
        for run, row in index.unwatched() if fleet.live else ():
            if not (fate := _fate(fleet, row)):
                if seen := _on_workers(session, run, row, tpus_of(fleet, row), activity_of):
                    note_sighting(run, seen)
            elif row.state != "waiting" and uptime.covers(session.settings, fleet, row.zone):
                if row.zone not in again:
                    again[row.zone] = session.fleet([row.zone])
                if _fate(again[row.zone], row) and uptime.covers(session.settings, again[row.zone], row.zone):
                    note_sighting(run, _unseen_end(run, f"its TPU is {fate}"))


def tpus_of(fleet: Snapshot, row: RunRow) -> list[Tpu]:
    """The run's own TPU, or its slices; not a namesake."""
    found = [
        tpu
        for tpu in (*fleet.nodes, *fleet.queued)
        if tpu.zone == row.zone and row.tpu in (tpu.name, tpu.queued_resource)
    ]
    return [tpu for tpu in found if not tpu.is_request] if any(tpu.id == row.tpu_id for tpu in found) else []


def _fate(fleet: Snapshot, row: RunRow) -> str:
    """Empty while a run can be going on its TPU."""
    tpus = tpus_of(fleet, row)
    return next((tpu.state for tpu in tpus if tpu.hopeless), "") if tpus else "gone"


def _on_workers(
    session: Session, run: Run, row: RunRow, tpus: Sequence[Tpu], activity_of: ActivityOf
) -> Sighting | None:
    samples = [each for tpu in tpus if (each := activity_of(tpu))]
    skew, attempts = (
        session.clock.now() - time.time(),
        run.status.attempts,
    )  # samples go by this machine's clock
    sampled = min((each.sampled for each in samples), default=0) + skew
    if len(samples) < len(tpus) or sampled < (attempts[-1].began if attempts else run.spec.created):
        return None
    seen = verdict([each.status for each in samples], [tpu.name for tpu in tpus])
    is_its_own = (seen.tag and seen.tag.run == run.id) or (
        attempts and seen.start == attempts[-1].start != ""
    )
    if not is_its_own or seen.state == "none":
        if row.state == "waiting" or not seen.complete:
            return None
        return _unseen_end(run, "its TPU no longer has it")
    if seen.state == "running":
        return Sighting("running", "", sampled, len(attempts))
    if not (state := _ENDS.get(seen.state)):
        return None
    if not (ends := [each.ended + skew for each in samples if each.ended]):
        return replace(_unseen_end(run, ""), state=state, why=seen.detail)
    # A preemption's notice also ends a run, so an end counts only once it has settled.
    if tpus[0].interruptible and sampled - max(ends) < session.settings.settle_time:
        return Sighting(
            "running", "it has just ended, which a preemption may yet explain", sampled, len(attempts)
        )
    return Sighting(state, seen.detail, max(ends), len(attempts))


def _unseen_end(run: Run, why: str) -> Sighting:
    last = before.time if (before := last_sighting(run)) else 0.0
    return Sighting(
        "ended", f"{why}, and nothing saw how it ended", last, len(run.status.attempts), over_by=clock.now()
    )
