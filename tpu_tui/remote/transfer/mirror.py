"""A copy of some paths of every worker, as they all were at one moment, and putting it back.

Files are kept by their digest, so one that is renamed, or that many workers have, is downloaded once. The
list of contents is replaced in one step, once all that it names is on this disk.
"""

import asyncio
import itertools
import math
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.ssh.pod import Agent, Link, together
from tpu_tui.remote.transfer.fetch import ResultsPull
from tpu_tui.remote.transfer.paths import WantedPath, left_behind
from tpu_tui.remote.transfer.pull import NONSENSE, WORKERS_AT_ONCE, WorkerFiles, finish_in_thread
from tpu_tui.remote.transfer.push import FilesToPush, Push
from tpu_tui.remote.transfer.staging import Arrival, Staging, folders_above
from tpu_tui.remote.worker.files import read_pieces
from tpu_tui.remote.worker.landing import Draft, Landing, parts_of
from tpu_tui.remote.worker.listing import Entry
from tpu_tui.remote.worker.snapshot import HOME, Item
from tpu_tui.remote.worker.wire import Problem
from tpu_tui.storage import lock_file, lock_waits, private_dir, write_record
from tpu_tui.text import one_line

FORMAT = 1
_HOLDS = 30  # tries at a moment that all workers share
_SHARE_OF_LARGEST = 4
_TURN_SECONDS = 3600  # for which a worker holds its files while others are downloaded


@dataclass(frozen=True)
class WorkerCopy:
    tpu: str  # its name
    worker: int
    taken_ns: int  # by the worker's clock
    items: tuple[Item, ...]


@dataclass(frozen=True)
class Contents:
    run: str
    attempt: int
    taken: float
    paths: tuple[WantedPath, ...]
    workers: tuple[WorkerCopy, ...]  # slice by slice

    @property
    def sizes(self) -> dict[str, int]:
        """By digest."""
        return {item.digest: item.size for each in self.workers for item in each.items if item.digest}


class Store:
    """Methods block, unless they are async. Whoever changes it, or reads its files, has its `turn`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        with lock_file(self.folder.with_suffix(".lock")) as lock:
            for pause in lock_waits(lock, math.inf, TpuTuiError("")):
                await asyncio.sleep(pause)
            yield

    def read(self) -> Contents | None:
        try:
            return codec.read(Contents, self.folder / "contents.json", FORMAT)
        except FileNotFoundError:
            return None

    def write(self, contents: Contents) -> None:
        write_record(self.folder / "contents.json", FORMAT, codec.encode(contents))
        self.keep_only(contents.sizes)

    def keep_only(self, digests: Iterable[str]) -> None:
        for name in self.digests().difference(digests):
            (self.files / name).unlink()

    def drop_unfinished(self) -> None:
        self.keep_only(contents.sizes if (contents := self.read()) else ())

    def digests(self) -> set[str]:
        return set(os.listdir(private_dir(self.files)))

    def fill(self, draft: Draft, digest: str) -> None:
        """With a file of ours. One that is damaged goes, so that the next copy brings it again."""
        for piece in read_pieces(str(self.files / digest)):
            draft.write(piece)
        if draft.digest != digest:
            (self.files / digest).unlink()
            raise TpuTuiError(f"{self.files / digest} is damaged.")


# Taking a copy.


class Download(NamedTuple):
    item: Item
    base: Item | None  # an earlier copy that it begins with

    @property
    def start(self) -> int:
        return self.base.size if self.base else 0


@dataclass
class Source:
    """One worker, from one copy to the next."""

    tpu: str
    link: Link
    logs: list[str] = field(default_factory=list)  # the files that were found to do nothing but grow


class _Holder:
    """One worker's part in one copy."""

    def __init__(
        self, source: Source, agent: Agent, earlier: Sequence[Item], paths: Sequence[WantedPath]
    ) -> None:
        self.source, self._agent, self._paths = source, agent, paths
        self.earlier = earlier
        self.kept: list[Item] = []
        self.new: list[Item] = []
        self.bases: dict[str, Item] = {}
        self.downloads: list[Download] = []
        self.start, self.state, self.taken_ns, self.is_still = "", "", 0, True

    async def hold(self, run: str, patience: float) -> None:
        wanted = [(path.name, path.places) for path in self._paths]
        known = [item.stamp for item in self.earlier if item.stamp]
        reply = await self._call(
            "hold", wanted=wanted, run=run, known=known, patience=patience, logs=self.source.logs
        )
        gone = {"", *reply["gone"]}
        self.kept = [item for item in self.earlier if item.stamp not in gone]
        self.new = [self._checked(codec.decode(Item, fields)) for fields in reply["items"]]
        self.start, self.state, self.taken_ns = reply["start"], reply["state"], int(reply["now_ns"])
        self.source.logs = reply["logs"]

    async def check(self) -> None:
        self.is_still = await self._call("still_holds")

    async def measure(self) -> None:
        sizes = {item.name: item.size for item in self.new if item.kind == "file"}
        if not sizes:
            return
        bases = {old.name: old for old in self.earlier if old.digest and old.size < sizes.get(old.name, 0)}
        found = await self._call(
            "measure_held", bases={name: (old.size, old.digest) for name, old in bases.items()}
        )
        self.bases = {name: old for name, old in bases.items() if found[name][1]}
        self.new = [
            item._replace(digest=f"{int(found[item.name][0], 16):032x}") if item.name in sizes else item
            for item in self.new
        ]

    async def download(self, store: Store, landing: Landing, on_bytes: Callable[[int], None]) -> None:
        receiver = _Receiver(store, landing, self.downloads)

        async def take(output: bytes) -> None:
            on_bytes(len(output))
            await finish_in_thread(lambda: receiver.take(output))

        with closing(receiver):
            wanted = [(each.item.name, each.start) for each in self.downloads]
            await self._agent.call("send_held", {"wanted": wanted}, on_output=take)
        if not receiver.complete:
            raise ValueError("files were left out")

    def _checked(self, item: Item) -> Item:
        """A name may one day be a path here, in a folder of the user's."""
        for name in (item.name.removesuffix("/."), *([item.target] if item.kind == "link" else [])):
            if not any(path.allows(parts_of(name)[0]) for path in self._paths):
                raise Problem("it was not asked for")
        return item._replace(digest="")

    async def _call(self, name: str, **arguments: Any) -> Any:
        return await self._agent.call(name, arguments)


class _Receiver:
    """Cuts a stream into the files that were asked for. It blocks."""

    def __init__(self, store: Store, landing: Landing, downloads: Sequence[Download]) -> None:
        self._store, self._landing, self._awaited = store, landing, deque(downloads)
        self._draft: Draft | None = None

    @property
    def complete(self) -> bool:
        return not self._awaited

    def take(self, output: bytes) -> None:
        rest = memoryview(output)
        while self._awaited:
            item, base = self._awaited[0]
            if self._draft is None:
                self._draft = self._landing.draft(item.digest)
                if base:
                    self._store.fill(self._draft, base.digest)
            lacking = item.size - self._draft.size
            self._draft.write(rest[:lacking])
            if len(rest) < lacking:
                return
            if self._draft.digest != item.digest:
                raise TpuTuiError(f"{one_line(item.name)} was overwritten before it could be copied.")
            self._landing.place(self._draft, item.digest, 0o600, item.mtime_ns)
            self.close()
            self._awaited.popleft()
            rest = rest[lacking:]

    def close(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()


class Snapshot:
    """What the workers are holding. Use `measure`, then `download`; `workers` is then whole in the store."""

    def __init__(self, store: Store, holders: Sequence[_Holder]) -> None:
        self._store, self._holders = store, holders

    @property
    def least_download(self) -> int:
        """Known before any file is read."""
        return max(
            sum(item.size for item in (*each.kept, *each.new) if item.kind == "file")
            - sum(item.size for item in each.earlier if item.kind == "file")
            for each in self._holders
        )

    @property
    def latest_starts(self) -> list[tuple[str, str]]:
        """Each worker's, with the state that it was in once the files were held."""
        return [(each.start, each.state) for each in self._holders]

    @property
    def seconds_since_save(self) -> float | None:
        """A save is told by its size: it is no log, and has one of the largest files that the run wrote."""
        files = [
            (item.size, (each.taken_ns - item.mtime_ns) / 1e9)
            for each in self._holders
            for item in (*each.kept, *each.new)
            if item.digest
            and item.by_run
            and item.name not in each.bases
            and item.name not in each.source.logs
        ]
        largest = max((size for size, _ in files), default=0)
        return min((max(age, 0) for size, age in files if size >= largest / _SHARE_OF_LARGEST), default=None)

    @property
    def workers(self) -> tuple[WorkerCopy, ...]:
        return tuple(
            WorkerCopy(each.source.tpu, each.source.link.number, each.taken_ns, tuple(_in_order(each)))
            for each in self._holders
        )

    async def measure(self, in_use: Iterable[str]) -> list[Download]:
        """What is lacking here. What a copy that was cut off has left stays only if it is still of use."""
        await together([each.measure() for each in self._holders])
        needed = {item.digest for each in self._holders for item in each.new}
        await finish_in_thread(lambda: self._store.keep_only(needed.union(in_use)))
        here = await asyncio.to_thread(self._store.digests)
        coming = {"", *here}
        for each in self._holders:
            for item in each.new:
                if item.digest not in coming:
                    base = each.bases.get(item.name)
                    each.downloads.append(Download(item, base if base and base.digest in here else None))
                    coming.add(item.digest)
        return [download for each in self._holders for download in each.downloads]

    async def download(self, on_bytes: Callable[[int], None]) -> None:
        turns, landing = asyncio.Semaphore(WORKERS_AT_ONCE), Landing(str(self._store.files))

        async def download(holder: _Holder) -> None:
            async with turns:
                await holder.download(self._store, landing, on_bytes)

        await together([download(each) for each in self._holders if each.downloads])
        await finish_in_thread(landing.sync_names)


def _in_order(holder: _Holder) -> list[Item]:
    return sorted((*holder.kept, *holder.new), key=lambda item: item.name)


@asynccontextmanager
async def snapshot(
    store: Store,
    earlier: Contents | None,
    sources: Sequence[Source],
    paths: Sequence[WantedPath],
    *,
    run: str,
    patience: float,
) -> AsyncIterator[Snapshot]:
    """All workers hold their files, and then all find them unchanged: so they share a moment."""
    here = {"", *await asyncio.to_thread(store.digests)}
    copies = itertools.chain(
        (each.items for each in earlier.workers) if earlier else (), itertools.repeat(())
    )
    async with AsyncExitStack() as stack:
        agents: dict[Link, Agent] = {}

        async def begin(link: Link) -> None:
            agents[link] = await stack.enter_async_context(link.own_agent(_TURN_SECONDS))

        await together([begin(source.link) for source in sources])
        holders = [
            _Holder(source, agents[source.link], [item for item in items if item.digest in here], paths)
            for source, items in zip(sources, copies, strict=False)
        ]
        try:
            await _hold_together(holders, run, patience)
            yield Snapshot(store, holders)
        except (Problem, *NONSENSE) as error:
            raise TpuTuiError("A worker's answer made no sense.") from error


async def _hold_together(holders: Sequence[_Holder], run: str, patience: float) -> None:
    for _ in range(_HOLDS):
        await together([each.hold(run, patience) for each in holders])
        if len(holders) > 1:
            await together([each.check() for each in holders])
        if all(each.is_still for each in holders):
            return
    raise TpuTuiError("The workers are never all between saves at once.")


# Using a copy.


async def put_back(
    store: Store, contents: Contents, copy: WorkerCopy, link: Link, run: str, born: float
) -> None:
    """To a worker of a TPU that was created at `born`. It can be cut off and repeated."""
    items = [item for item in copy.items if item.place]
    spared = await link.ask(
        "make_way",
        wanted=[(path.name, path.places) for path in contents.paths],
        items=items,
        taken_ns=max(each.taken_ns for each in contents.workers),
        born=born,
        own_code=contents.run == run,
    )
    by_place = {item.place: item for item in items}
    for place in (HOME, *spared):
        by_place.pop(place, None)
    for by_run in (False, True):
        if by_run:
            await link.ask("mark_put_back", run=run)
        for root, parcel in _parcels(store, by_place.values(), by_run).items():
            await Push(parcel, [root], lambda progress: None).send_to(link, 0)


def _parcels(store: Store, items: Iterable[Item], by_run: bool) -> dict[str, FilesToPush]:
    """Folders go with the last files, which would change their times."""
    parcels: dict[str, FilesToPush] = {}
    for item in items:
        root = HOME if item.place.startswith(HOME) else "/"
        name, source = item.place.removeprefix(root), str(store.files / item.digest)
        entry = Entry(item.kind, name, source, item.mode, item.size, item.mtime_ns)
        if item.kind == "file" and item.by_run == by_run:
            parcels.setdefault(root, FilesToPush()).files.append((entry, item.digest))
        elif item.kind == "folder" and by_run:
            parcels.setdefault(root, FilesToPush()).others.append(entry)
    return parcels


def publish(store: Store, copy: WorkerCopy, job: ResultsPull) -> WorkerFiles:
    """As a fetch from that worker would have. It blocks."""
    listing = WorkerFiles(copy.worker, f"worker-{copy.worker}/" if copy.worker else "")
    files = {item.name: item for item in copy.items if item.kind == "file"}
    for item in copy.items:
        if item.kind in ("file", "folder", "link"):
            listing.entries[item.name] = Entry(
                item.kind, item.name, item.target, item.mode, item.size, item.mtime_ns
            )
        if item.kind == "file" and item.by_run:
            listing.written.update([item.name, *folders_above(item.name)])
    job.prepare(listing)
    staging, arrived = Staging(job.to, listing.prefix, job.hidden), {}
    staging.expect(listing.entries)
    for name, item in files.items():
        with closing(staging.landing.draft(staging.waiting(name))) as draft:
            store.fill(draft, item.digest)
            staging.landing.place(draft, staging.waiting(name), item.mode, item.mtime_ns)
        arrived[name] = Arrival(listing.entries[name], digest=item.digest, waits=True)
    with job.publishing(listing, arrived):
        problems = staging.publish(listing.entries, arrived)
    # A link may lead to a deploy's file, which is no part of the copy.
    if lost := {name: why for name, why in problems.items() if listing.entries[name].kind != "link"}:
        raise left_behind(lost)
    return listing
