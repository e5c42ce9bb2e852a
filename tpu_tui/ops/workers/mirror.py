"""A run's mirror: copying its --pull paths while it goes, putting them back, and what becomes of the copy."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.records.mirror import Mirror, mirror_folder, read_mirror, write_mirror
from tpu_tui.ops.records.runs import Run
from tpu_tui.ops.session import Session
from tpu_tui.remote.ssh.pod import Link, Pod
from tpu_tui.remote.status import ConnectionLost, Unreachable, WorkerRun
from tpu_tui.remote.transfer.fetch import ResultsPull
from tpu_tui.remote.transfer.mirror import Contents, Source, Store, WorkerCopy, publish, put_back, snapshot
from tpu_tui.remote.transfer.paths import size_text, wanted_paths
from tpu_tui.remote.transfer.pull import finish_in_thread
from tpu_tui.remote.worker.landing import DISK_FULL
from tpu_tui.text import one_line, time_left

_SHORTEST_PATIENCE = 2.0
_TRIES_IN_INTERVAL = 5  # after a failure
_FAILURES = 3  # in a row, before the user is told
_LONG_TROUBLE = 900  # seconds of lost connections, after which the user is told too
_SPARE_BYTES = 10**9  # of this disk, or a twentieth of a small one: journals and logs need room too
_GLANCE = 0.25
_OVER_LIMIT, _NO_ROOM, _FAILING = "over max_mirror_gb", "too little room here", "copies keep failing"
_BUCKET = "Large checkpoints belong in a bucket: see --checkpoints."


class _NotRunning(TpuTuiError):
    pass


class _Pause(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class Mirrorer:
    """Of the run's latest start. `tell` may block."""

    def __init__(self, session: Session, run: Run, pods: Sequence[Pod], tell: Callable[[str], None]) -> None:
        self._settings, self._clock, self._run, self._tell = session.settings, session.clock, run, tell
        self._start, self._attempt = run.status.starts[-1], len(run.status.attempts)
        self._paths = tuple(wanted_paths(run.spec.terms.pull, run.spec.folder))
        self._sources = [Source(pod.tpu.name, link) for pod in _in_order(pods) for link in pod.links]
        self._store, self._record, self._failures = Store(mirror_folder(run)), read_mirror(run), 0
        self._worked_at = self._clock.awake()

    async def keep_up(self, is_wanted: Callable[[], bool]) -> None:
        """A cancel ends it sooner, unless that is lost among the errors of a dying TPU."""
        interval, attempts = self._settings.mirror_interval, self._run.status.attempts
        first = attempts[0].began if attempts else self._clock.now()
        due = self._record.taken + interval if self._record.taken else first + interval / 2
        while is_wanted():
            while (left := due - self._clock.now()) > 0:
                await asyncio.sleep(min(left, _GLANCE))
            began = self._clock.now()
            due = began + interval if await self.copy() else self._clock.now() + interval / _TRIES_IN_INTERVAL

    async def copy(self) -> bool:
        """False if it is worth another try soon. Whatever goes wrong, the last good copy stays."""
        try:
            async with self._store.turn():
                await self._copy()
            self._failures, self._worked_at = 0, self._clock.awake()
        except _Pause as pause:
            self._failures, self._worked_at = 0, self._clock.awake()
            await self._pause(pause.reason, pause.detail)
        except (_NotRunning, ConnectionLost, Unreachable) as error:  # most often, a preemption has begun
            if self._clock.awake() - self._worked_at > self._settings.mirror_interval + _LONG_TROUBLE:
                await self._pause(_FAILING, one_line(error.message))
            return False
        except (TpuTuiError, OSError) as error:
            self._failures += 1
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                await self._pause(_NO_ROOM, f"The disk of {self._store.folder} is full. {_BUCKET}")
            elif self._failures >= _FAILURES:
                await self._pause(_FAILING, one_line(str(getattr(error, "message", error))))
            return self._failures >= _FAILURES
        return True

    async def copy_now(self) -> None:
        """Also of a run that has stopped, before its TPU is given up. Raises TpuTuiError."""
        try:
            async with self._store.turn():
                await self._copy(going=False)
        except _Pause as pause:
            raise TpuTuiError(f"Its files cannot be copied: {pause.reason}.", pause.detail) from pause
        except OSError as error:
            raise TpuTuiError(f"Cannot write in {self._store.folder}: {error.strerror}.") from error

    async def _copy(self, *, going: bool = True) -> None:
        store, run = self._store, self._run
        patience = max(self._settings.mirror_interval / 2, _SHORTEST_PATIENCE)
        earlier = await asyncio.to_thread(store.read)
        in_use = earlier.sizes if earlier else {}
        async with snapshot(
            store, earlier, self._sources, self._paths, run=run.id, patience=patience
        ) as held:
            taken = self._clock.now()
            # The files of a program that was cut off may be torn, and those of another are not the run's.
            states = {state if start == self._start else "none" for start, state in held.latest_starts}
            if "none" in states or (going and states - {"finished"} != {"running"}):
                raise _NotRunning("The run is not on every worker.")
            if held.least_download > self._limit:  # it is not worth reading
                raise self._over_limit(held.least_download)
            downloads = await held.measure(in_use)
            size, unspent = sum(each.item.size - each.start for each in downloads), 0
            self._require_allowed(size, room=sum(each.item.size for each in downloads))

            def count(arrived: int) -> None:
                nonlocal unspent
                unspent -= arrived

            if unspent := size:  # beforehand, or a process that keeps being killed would never be charged
                await self._note(self._record.charged(size, taken))
            try:
                await held.download(count)
            finally:
                if unspent > 0:
                    await self._note(self._record.charged(-unspent, taken))
        contents = Contents(run.id, self._attempt, taken, self._paths, held.workers)
        await finish_in_thread(lambda: store.write(contents))
        saved = None if (age := held.seconds_since_save) is None else taken - age
        size = sum(contents.sizes.values())
        await self._note(replace(self._record, taken=taken, saved=saved, size=size, paused=""))

    @property
    def _limit(self) -> float:
        return self._settings.max_mirror_gb * 1e9

    def _require_allowed(self, size: int, room: int) -> None:
        if size and self._record.downloaded_today(self._clock.now()) + size > self._limit:
            raise self._over_limit(size)
        disk = shutil.disk_usage(self._store.folder)
        if room and disk.total and room > disk.free - min(_SPARE_BYTES, disk.total / 20):
            free = f"{self._store.folder}, which has {size_text(disk.free)} free"
            raise _Pause(_NO_ROOM, f"The next needs {size_text(room)} in {free}. {_BUCKET}")

    def _over_limit(self, size: int) -> _Pause:
        spent = size_text(self._record.downloaded_today(self._clock.now()))
        return _Pause(
            _OVER_LIMIT,
            f"The next is {size_text(size)}, after {spent} in the last day, and max_mirror_gb is "
            f"{self._settings.max_mirror_gb:g}. {_BUCKET}",
        )

    async def _pause(self, reason: str, detail: str) -> None:
        record = self._record
        if reason == _NO_ROOM:
            with suppress(OSError, TpuTuiError):
                async with self._store.turn():
                    await finish_in_thread(self._store.drop_unfinished)
        await self._note(replace(record, paused=reason, told=tuple(dict.fromkeys((*record.told, reason)))))
        if reason not in record.told:
            outlook = "There is no copy, so a preemption would lose it all."
            if record.taken is not None:
                outlook = f"The last copy stays, and is {time_left(self._clock.now() - record.taken)} old."
            paths = ", ".join(self._run.spec.terms.pull)
            text = f"Copying {paths} from {self._run.spec.name} has paused. {outlook} {detail}"
            await asyncio.to_thread(self._tell, text)

    async def _note(self, record: Mirror) -> None:
        self._record = record
        with suppress(OSError):  # this process still knows it
            await finish_in_thread(lambda: write_mirror(self._run, record))


class Mirroring:
    """A controller's one Mirrorer, which follows its runs and their starts."""

    def __init__(
        self, session: Session, pod_of: Callable[[Tpu], Awaitable[Pod]], tell: Callable[[str], None]
    ) -> None:
        self._session, self._pod_of, self._tell = session, pod_of, tell
        self._task: asyncio.Task[None] | None = None
        self._subject: object = None

    async def follow(self, run: Run, members: Sequence[Tpu]) -> None:
        """With no members, it stops."""
        subject = (run.id, run.status.starts, [tpu.id for tpu in members])
        if subject != self._subject or (self._task and self._task.done()):
            await self.stop()
        if members and not self._task:
            mirrorer = await self._mirrorer(run, members)
            self._subject = subject
            self._task = asyncio.create_task(mirrorer.keep_up(lambda: self._subject is subject))

    async def copy_now(self, run: Run, members: Sequence[Tpu]) -> None:
        await self.stop()
        await (await self._mirrorer(run, members)).copy_now()

    async def stop(self) -> None:
        """Once it returns, the copy is free for others."""
        if task := self._task:
            if self._subject is not None:
                self._subject = None
                task.cancel()
            await asyncio.wait([task])
            self._task = None
            if not task.cancelled():
                task.result()  # it has ended by raising

    async def _mirrorer(self, run: Run, members: Sequence[Tpu]) -> Mirrorer:
        return Mirrorer(self._session, run, [await self._pod_of(tpu) for tpu in members], self._tell)


def _in_order(pods: Sequence[Pod]) -> list[Pod]:
    """Slices keep their order under any name."""
    return sorted(pods, key=lambda pod: pod.tpu.name)


class PutBack:
    """For one deploy of a run, to all of its slices."""

    def __init__(self, run: Run, pods: Sequence[Pod]) -> None:
        self._run, self._store = run, Store(mirror_folder(run))
        self._links = {link: pod.tpu for pod in _in_order(pods) for link in pod.links}
        self._contents: Contents | None = None

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[bool]:
        """Whether there is a copy. No other takes its place meanwhile."""
        if not self._store.folder.exists():
            yield False
            return
        async with self._store.turn():
            self._contents = await asyncio.to_thread(self._store.read)
            yield self._contents is not None

    async def to(self, found: Sequence[WorkerRun], link: Link) -> None:
        """`found` is what the TPU's workers had before this deploy."""
        contents, run = self._contents, self._run
        assert contents is not None
        if self._is_further_on(next(worker for worker in found if worker.worker == link.number), contents):
            return
        try:
            if len(contents.workers) != len(self._links):
                raise TpuTuiError(f"It is of {len(contents.workers)} workers, not {len(self._links)}.")
            copy = contents.workers[list(self._links).index(link)]
            await put_back(self._store, contents, copy, link, run.id, self._links[link].created or 0)
        except (ConnectionLost, Unreachable):
            raise
        except TpuTuiError as error:
            hint = f"To start without it, move {self._store.folder} away."
            raise TpuTuiError(f"The run's copy could not be put back. {error.message}", hint) from error

    def _is_further_on(self, had: WorkerRun, contents: Contents) -> bool:
        """As it is after a restart or a reboot. Between the runs of a sweep, a worker's files are cleared."""
        run, tag = self._run, had.tag
        if run.spec.parallel and not run.status.starts:
            return False
        return had.run in run.status.starts or bool(
            tag and tag.run == run.id and tag.attempt >= contents.attempt
        )


async def settle(run: Run, now: float, *, final: bool) -> None:
    """Once a watch is over: the copy becomes the results, unless the real ones are home. It never raises.

    Unless that is `final`, it also stays for a run that may yet go on. The run's remarks say what was done.
    """
    store, status = Store(mirror_folder(run)), run.status
    had_no_files = status.owed == "deploy" or bool(status.owed and not status.starts)
    is_home = status.fetched and not had_no_files
    remarks: list[str] = []
    try:
        async with store.turn():
            contents, record = await asyncio.to_thread(store.read), read_mirror(run)
            if contents and contents.taken != record.delivered:
                remarks = await _deliver(run, store, contents, now, is_home=is_home)
                if remarks:
                    record = replace(record, delivered=contents.taken)
                    status = replace(status, brought=status.brought or _written(contents))
            if final or (is_home and status.outcome not in ("", "given_up")):
                await finish_in_thread(lambda: shutil.rmtree(store.folder, ignore_errors=True))
                record = replace(record, taken=None, saved=None, size=0)
            with suppress(OSError):
                write_mirror(run, replace(record, paused=""))
    except (TpuTuiError, OSError) as error:
        why = one_line(str(getattr(error, "message", error)))
        remarks.append(f"Its last copy stays in {store.folder}, and is not among the results: {why}")
    with suppress(OSError):
        run.update(replace(status, remarks=tuple(dict.fromkeys((*status.remarks, *remarks)))))


async def _deliver(run: Run, store: Store, contents: Contents, now: float, *, is_home: bool) -> list[str]:
    terms, remarks = run.spec.terms, []
    slices = list(dict.fromkeys(copy.tpu for copy in contents.workers))
    for name in slices:
        to = Path(terms.to, name if len(slices) > 1 else "")
        copies = [copy for copy in contents.workers if copy.tpu == name]
        wrote = any(item.by_run and item.kind == "file" for copy in copies for item in copy.items)
        if not wrote or (is_home and (len(slices) == 1 or to.exists())):  # a fetch passes over a dead slice
            continue
        # Under no TPU's id, so that it is never mixed with a real fetch, or with another copy.
        job = ResultsPull(contents.paths, to, f"copy of {contents.taken}", run.id, only_new=False)
        async with job.turn():
            with job.explaining():
                await finish_in_thread(partial(_publish_all, store, copies, job))
        age, whose = time_left(now - contents.taken), f" of {name}" if len(slices) > 1 else ""
        remarks += [f"The results{whose} are its last copy, which was {age} old.", *job.notes]
    return remarks


def _written(contents: Contents) -> tuple[str, ...]:
    items = (item for copy in contents.workers for item in copy.items)
    tops = {item.name.partition("/")[0] for item in items if item.by_run and item.kind == "file"}
    return tuple(path.typed for path in contents.paths if any(map(path.allows, tops)))


def _publish_all(store: Store, copies: Sequence[WorkerCopy], job: ResultsPull) -> None:
    job.clear_the_rest([publish(store, copy, job) for copy in copies])
