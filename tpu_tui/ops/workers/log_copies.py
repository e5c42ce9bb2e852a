"""Copying runs' logs home, and reading those that are not simply a TPU's latest."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.fleet.select import NoSuchTpu, select, split_pattern
from tpu_tui.fleet.snapshot import Snapshot
from tpu_tui.model import Phase, Ref, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.curve_feed import CurveFeed
from tpu_tui.ops.workers.workbench import Workbench
from tpu_tui.remote.follow import (
    LONGEST_PAUSE,
    STRAGGLER_SECONDS,
    WAIT_SECONDS,
    KeptLog,
    LogStream,
    list_logs,
)
from tpu_tui.remote.logs import merge
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.copies import CopyWriter, RunCopy, replay, run_copies
from tpu_tui.remote.logs.lines import WHOLE, Extent, Piece, Position, run_id
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import ConnectionLost, RunStatus, WorkerRun, combined, parse_workers
from tpu_tui.settings import Settings

# Copying runs' logs home, so that they outlive their TPU, and reading them as they arrive.


_DROPS = 3  # lost connections in a row, with nothing copied between them, that end a last copy


async def copy_logs(
    bench: Workbench, tpu: Tpu, *, follow: bool, on_news: Callable[[], None] = lambda: None
) -> None:
    """Copy what the workers hold, from where the copies end.

    With `follow` it goes on until it is cancelled, and tries again after any failure. Without, it returns
    once everything is on this machine's disk, and raises TpuTuiError if something is not.
    `on_news` hears at once of a connection that drops, and of a run that ends.
    """
    while follow:
        with suppress(TpuTuiError):
            await _Copier(bench.session, await bench.pod(tpu)).follow(on_news)
        await asyncio.sleep(LONGEST_PAUSE)
    await _Copier(bench.session, await bench.pod(tpu)).finish()


class CopyReader:
    """The runs on a TPU, in whichever zone it has been, that were first copied after `since`."""

    def __init__(self, settings: Settings, ref: Ref, since: float) -> None:
        self._settings, self._ref, self._since = settings, ref, since

    def read(self, log: LogBuffer) -> None:
        """Feed `log` what it has not had yet. It blocks."""
        copies = run_copies(self._settings, self._ref.name)
        if recent := [copy for copy in copies if copy.run.first_copied >= self._since and not copy.is_setup]:
            for _ in replay(recent, log, range(max(copy.run.workers for copy in recent))):
                pass

    def finish(self, log: LogBuffer) -> None:
        """The rest, with the lines that never got their end."""
        self.read(log)
        for worker in sorted(log.positions):
            merge.finish(log, worker)


class _Copier:
    def __init__(self, session: Session, pod: Pod) -> None:
        self._curves = CurveFeed(session, pod.tpu)
        self._pod, self._writer = pod, CopyWriter(pod.settings, pod.tpu)
        self._writing = asyncio.Lock()
        self._backlogs: dict[int, int] = {}
        self._all_listed = asyncio.Event()

    async def follow(self, on_news: Callable[[], None]) -> None:
        await asyncio.to_thread(self._writer.forget_old_tpus)
        with closing(self._curves):
            await self._pod.each(lambda link: self._follow(link, on_news))

    async def finish(self) -> None:
        await asyncio.to_thread(self._writer.forget_old_tpus)
        with closing(self._curves):
            _, errors = await self._pod.each(self._finish)
        await asyncio.to_thread(self._writer.sync)
        if errors:
            raise combined(f"Cannot copy the log of {self._pod.tpu.name}", errors)

    async def _finish(self, link: Link) -> None:
        stream = LogStream(link)
        await stream.persist(
            lambda: self._catch_up(stream),
            lambda error: isinstance(error, ConnectionLost) and stream.failures < _DROPS,
        )

    async def _follow(self, link: Link, on_news: Callable[[], None]) -> None:
        def goes_on(error: TpuTuiError) -> bool:
            if stream.failures == 1:
                on_news()
            return True

        stream = LogStream(link)
        while True:
            await stream.persist(lambda: self._keep_up(stream, on_news), goes_on)

    async def _keep_up(self, stream: LogStream, on_news: Callable[[], None]) -> None:
        """Returns once it has fallen so far behind that some of the log may have to be skipped."""
        position, wait = await self._catch_up(stream), 0
        stream.failures, ended = 0, ""
        while True:
            piece = await stream.read(position, wait)
            if piece.state != "running" and piece.run != ended:
                ended = piece.run
                on_news()
            await self._add(stream, piece)
            if piece.size - piece.end > self._even_share:
                return
            position, wait = piece.after(position), WAIT_SECONDS if piece.last else 0

    async def _catch_up(self, stream: LogStream) -> Position:
        position = Position()
        for run, offset, size in await self._missing(stream.link):
            while True:
                asked = Position(run, offset)
                piece = await stream.read(asked)
                if piece.run != run:  # the worker has just removed it
                    break
                await self._add(stream, piece)
                position, offset = piece.after(asked), piece.end
                if piece.last or offset >= size:
                    break
        return position

    async def _missing(self, link: Link) -> list[tuple[str, int, int]]:
        """Each run to copy, oldest first, with a start and an end. What would not be kept is left out."""
        missing = []
        for kept in reversed(await list_logs(link)):
            async with self._writing:
                copied = await asyncio.to_thread(self._writer.copied, link.number, kept.run)
            missing.append((kept, copied))
            if copied is not None:  # runs are copied in order, so the earlier ones are done
                break
        backlog = sum(max(0, kept.size - (copied or 0)) for kept, copied in missing)
        room = await self._room(link.number, backlog)
        wanted = []
        for kept, copied in missing:
            start = max(copied or 0, kept.size - room)
            if room or copied is not None:
                wanted.append((kept.run, start, kept.size))
            room -= max(0, kept.size - start)
        return wanted[::-1]

    @property
    def _even_share(self) -> int:
        return self._writer.kept_size // len(self._pod.links)

    async def _room(self, worker: int, backlog: int) -> int:
        """How many bytes the worker may bring. Often one worker prints nearly everything."""
        self._backlogs[worker] = backlog
        if len(self._backlogs) == len(self._pod.links):
            self._all_listed.set()
        if backlog < self._even_share:
            return self._even_share
        with suppress(TimeoutError):
            async with asyncio.timeout(STRAGGLER_SECONDS):
                await self._all_listed.wait()
        return _fair_share(self._writer.kept_size, self._backlogs.values())

    async def _add(self, stream: LogStream, piece: Piece) -> None:
        if piece.run:
            async with self._writing:
                await asyncio.to_thread(self._keep, stream.worker, piece)
        if piece.data:
            stream.failures = 0

    def _keep(self, worker: int, piece: Piece) -> None:
        self._curves.take(worker, piece, self._writer.add(worker, piece))


def _fair_share(room: int, needs: Collection[int]) -> int:
    """The most that any one may have, when those that need less leave the rest to the others."""
    for served, need in enumerate(sorted(needs)):
        share = room // (len(needs) - served)
        if need >= share:
            return share
        room -= need
    return max(needs) + room


# The logs that are not simply a TPU's latest: the run before, and the copies of those out of reach.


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
    return await replay_copy(copy, log, numbers, extent)


async def replay_copy(copy: RunCopy, log: LogBuffer, numbers: Sequence[int], extent: Extent) -> RunStatus:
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
