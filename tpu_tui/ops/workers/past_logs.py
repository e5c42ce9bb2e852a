"""The logs that are not simply a TPU's latest: the run before, and the copies of those out of reach."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.fleet.select import NoSuchTpu, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Phase, Ref, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.failures import combined
from tpu_tui.remote.follow import KeptLog, list_logs
from tpu_tui.remote.logs import merge
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import RunCopy, run_copies
from tpu_tui.remote.logs.pieces import WHOLE, Extent, run_id
from tpu_tui.remote.logs.replay import replay
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import RunStatus, WorkerRun, parse_workers
from tpu_tui.settings import Settings

GONE = "gone"  # the state of a TPU that only its copies speak of


def copied_tpus(settings: Settings, zone: str = "") -> list[Tpu]:
    """Each name that has copies, where it was last, the most recent first."""
    latest: dict[str, Tpu] = {}
    for copy in reversed(run_copies(settings)):
        ref = copy.run.ref
        if zone in ("", ref.zone) and ref.name not in latest:
            latest[ref.name] = Tpu(
                settings.project, ref.zone, ref.name, state=GONE, queued_resource=copy.run.request
            )
    return list(latest.values())


def find_logged(session: Session, pattern: str) -> list[Tpu]:
    """The TPUs meant or, if there are none or the cloud cannot say, those whose copies fit."""
    try:
        return session.find([pattern])
    except (NoSuchTpu, CloudError) as error:
        known = copied_tpus(session.settings, split_pattern(pattern)[0])
        if isinstance(error, CloudError):
            known = [replace(tpu, state="out of reach", detail=error.message) for tpu in known]
        try:
            return select(Snapshot(tuple(known), ()), [pattern])
        except BadInput:
            raise error from None


def copies_of(session: Session, tpu: Tpu) -> list[RunCopy]:
    """Oldest first, with those from zones that it has left. A namesake's are not among them. It blocks."""
    copies = run_copies(session.settings, tpu.name)
    zones = {tpu.zone}
    for zone in {copy.run.ref.zone for copy in copies} - zones:
        with suppress(CloudError):
            there = session.read(tpu.kind, Ref(zone, tpu.name))
            if there is None or there.tpu.phase in (Phase.DEAD, Phase.GOING):
                zones.add(zone)
    copies = [copy for copy in copies if copy.run.ref.zone in zones]
    while tpu.state == GONE and copies and copies[-1].run.ref != tpu.ref:  # the user named an earlier zone
        copies.pop()
    return copies


async def read_copy(
    copy: RunCopy, log: LogBuffer, why: str = "", workers: str = "all", extent: Extent = WHOLE
) -> RunStatus:
    numbers = parse_workers(workers, copy.run.workers)
    began = time.strftime("%a %d %b %H:%M", time.localtime(copy.run.began))
    log.note(
        f"This is a copy kept on this machine, of a run begun {began} in {copy.run.ref.zone}. {why}".strip()
    )
    turn_ends = time.monotonic() + merge.TURN_SECONDS
    for _ in replay([copy], log, numbers, extent):
        if time.monotonic() > turn_ends:
            await asyncio.sleep(0)
            turn_ends = time.monotonic() + merge.TURN_SECONDS
    for worker in numbers:
        merge.finish(log, worker)
    endings = {worker: copy.ending(worker) for worker in numbers}
    return RunStatus(
        tuple(
            WorkerRun(worker, end.state, end.code, used_chips=end.used_chips, helper=end.helper)
            for worker, end in endings.items()
        )
    )


class RunLogs:
    """One TPU's logs, from its workers where they can be had, else from the copies."""

    def __init__(self, session: Session, bench: Workbench, tpu: Tpu, workers: str = "all") -> None:
        self.copy: RunCopy | None = None  # the one that was read, if one was
        self._session, self._bench, self._tpu, self._workers = session, bench, tpu, workers

    async def latest(self, log: LogBuffer, extent: Extent = WHOLE, *, follow: bool = False) -> RunStatus:
        bench, tpu = self._bench, self._tpu
        try:
            if follow:
                status = await bench.follow(tpu, log, workers=self._workers, forever=False, extent=extent)
            else:
                status = await bench.logs(tpu, log, workers=self._workers, extent=extent)
        except BadInput:
            raise
        except TpuTuiError as error:
            reached = any(position.run for position in log.positions.values())
            if reached or not (copies := await self._copies()):
                raise
            return await self._read(copies[-1], log, extent, self._why(error))
        if status.summary:
            return status
        if copies := await self._copies():
            return await self._read(copies[-1], log, extent, f"{tpu.name} has had no run since.")
        raise TpuTuiError(f"{tpu.name} has had no run.", f"Start one: tpu-tui deploy {tpu.name} --run CMD")

    async def previous(self, log: LogBuffer, extent: Extent = WHOLE) -> RunStatus:
        """The run before the one that `latest` reads."""
        tpu, trouble = self._tpu, None
        kept: Sequence[str] = ()
        try:
            kept = await self._kept_runs()
        except TpuTuiError as error:
            trouble = error
        if len(kept) > 1:
            return await self._bench.logs(
                tpu, log, workers=self._workers, extent=replace(extent, run_id=kept[-2])
            )
        copies = await self._copies()
        if kept:
            earlier = [copy for copy in copies if (copy.run.tpu_id, copy.run.run_id) != (tpu.id, kept[0])]
        else:
            earlier = copies[:-1]
        if earlier:
            return await self._read(earlier[-1], log, extent, self._why(trouble) if trouble else "")
        if trouble and not copies:
            raise trouble
        raise TpuTuiError(
            f"No run before the latest is kept for {tpu.name}.",
            "Logs outlive a TPU only if launch or babysit was watching it.",
        )

    async def _kept_runs(self) -> Sequence[str]:
        """The ids of the runs that any worker holds, oldest first."""

        async def on(link: Link) -> list[KeptLog]:
            await link.connect()
            return await list_logs(link)

        listings, errors = await (await self._bench.pod(self._tpu)).each(on)
        if not listings:
            raise combined(f"Cannot read the log on {self._tpu.name}", errors)
        ages: dict[str, float] = {}
        for listing in listings.values():
            for kept in listing:
                ages.setdefault(run_id(kept.run), kept.age)
        return sorted(ages, key=ages.__getitem__, reverse=True)

    async def _copies(self) -> list[RunCopy]:
        return await asyncio.to_thread(copies_of, self._session, self._tpu)

    async def _read(self, copy: RunCopy, log: LogBuffer, extent: Extent, why: str) -> RunStatus:
        self.copy = copy
        log.positions.clear()
        return await read_copy(copy, log, why, self._workers, extent)

    def _why(self, error: TpuTuiError) -> str:
        tpu = self._tpu
        if tpu.phase is Phase.READY:
            return error.message
        return f"{tpu.name} is {tpu.state}. {tpu.detail}"
