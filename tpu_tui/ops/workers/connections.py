"""From a TPU in the cloud to connections to its workers, and to a log that outlasts them."""

import asyncio
import resource
import time
from collections.abc import Callable
from contextlib import suppress

from tpu_tui.clock import awake
from tpu_tui.errors import CloudError, Refused, TpuTuiError
from tpu_tui.model import Kind, Ref, Tpu, Worker, WorkerIdentity
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.curve_feed import CurveFeed
from tpu_tui.remote.follow import Follower, Until
from tpu_tui.remote.logs.buffer import LogBuffer
from tpu_tui.remote.logs.lines import Extent, Piece
from tpu_tui.remote.ssh.keys import AskPassphrase, Keyring
from tpu_tui.remote.ssh.login import Access, WorkerLogin
from tpu_tui.remote.ssh.pod import Pod
from tpu_tui.remote.ssh.routes import handshake_limit
from tpu_tui.remote.status import RunStatus, parse_workers
from tpu_tui.text import exact_duration

# From a TPU in the cloud to connections to its workers.


FRESH_SECONDS = 900  # a VM this young may still be starting its sshd
_OPEN_FILES = 10_240  # the most that macOS grants


class _LazyAccess:
    """Google's libraries load slowly, so they load in the thread that first needs them."""

    def __init__(self, session: Session, kind: Kind) -> None:
        self._session, self._kind = session, kind

    def _access(self) -> Access:
        return self._session.source(self._kind).access()

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]:
        return self._access().identities(tpu)

    def account_user(self) -> str:
        return self._access().account_user()

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        if add:
            tpu.require_unmanaged()
        return self._access().authorize(tpu, user, public_key, add=add)


class Connections:
    def __init__(
        self, session: Session, ask_passphrase: AskPassphrase | None, keyring: Keyring | None = None
    ) -> None:
        self.session, self._settings = session, session.settings
        _allow_more_open_files()
        self.keyring = keyring or Keyring(self._settings, ask_passphrase)
        self._handshakes = asyncio.Semaphore(handshake_limit(self._settings))
        # A stop and start keeps the id but changes the addresses.
        self._pods: dict[tuple[Ref, str, tuple[Worker, ...]], Pod] = {}

    async def of(self, tpu: Tpu, *, quietly: bool = False) -> Pod:
        """Workers connect when they are first used. `quietly` makes no key and asks for no passphrase."""
        _refuse_hopeless(tpu)
        if not tpu.workers:
            raise Refused(f"{tpu.name} has no workers yet.", f"Wait for it: tpu-tui wait {tpu.name}")
        await self.keyring.pairs(quietly=quietly)
        key = (tpu.ref, tpu.id, tpu.workers)
        if key not in self._pods:
            access = _LazyAccess(self.session, tpu.kind)
            login = WorkerLogin(self._settings, tpu, access, self.keyring, self._handshakes, self.reread)
            self._pods[key] = Pod(login)
        return self._pods[key]

    def patience(self, tpu: Tpu) -> float:
        """How long a command should wait for SSH."""
        fresh = tpu.created is not None and time.time() - tpu.created < FRESH_SECONDS
        return self._settings.ssh_wait if fresh else 0

    async def reread(self, tpu: Tpu) -> Tpu | None:
        """The TPU of this name now, or None if it is gone. After a passing failure, `tpu` as it was."""

        def read() -> Tpu | None:
            reading = None
            if tpu.is_request and tpu.node_names:
                reading = self.session.read("node", Ref(tpu.zone, tpu.node_names[0]))
            reading = reading or self.session.read(tpu.kind, tpu.ref)
            return reading.tpu if reading else None

        try:
            if now := await asyncio.to_thread(read):
                return now
            await asyncio.sleep(self._settings.poll_interval)  # one read that lags is not the truth
            return await asyncio.to_thread(read)
        except CloudError as error:
            if not error.transient:
                raise
            return tpu

    async def when_ready(self, tpu: Tpu, on_wait: Callable[[str], None]) -> Tpu:
        if len(tpu.node_names) > 1:
            raise Refused(f"{tpu.name} has several slices.", f"Name them: {', '.join(tpu.node_names)}")
        deadline, pause = awake() + self._settings.wait_timeout, 0.0
        while not (tpu.ready and tpu.workers) or tpu.legacy:
            _refuse_hopeless(tpu)
            if awake() > deadline:
                waited = exact_duration(self._settings.wait_timeout)
                raise TpuTuiError(
                    f"{tpu.name} is still {tpu.condition} after {waited}.",
                    "Deploy again later, or raise the wait_timeout setting.",
                )
            on_wait(f"waiting for {tpu.name}, which is {tpu.condition}")
            await asyncio.sleep(pause)
            pause = self._settings.poll_interval
            if (now := await self.reread(tpu)) is None:
                raise TpuTuiError(f"{tpu.name} vanished before it was ready.", "See why: tpu-tui jobs")
            tpu = now
        return tpu

    async def drop(self, tpu: Tpu) -> None:
        """Close the connections to one TPU."""
        if pod := self._pods.pop((tpu.ref, tpu.id, tpu.workers), None):
            await pod.close()

    async def close(self) -> None:
        pods, self._pods = self._pods, {}
        await asyncio.gather(*(pod.close() for pod in pods.values()))
        await self.keyring.close()


def _allow_more_open_files() -> None:
    """Each worker costs a descriptor, or three through a proxy, and macOS starts with only 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _refuse_hopeless(tpu: Tpu) -> None:
    if tpu.legacy:
        raise Refused(f"{tpu.name} is a TPU Node, which has no VM to log in to.", "Create a TPU VM.")
    if tpu.hopeless:
        can_start = tpu.state == "STOPPED" and not tpu.why_not_power
        verb = "recreate" if tpu.dead else "start" if can_start else "describe"
        raise Refused(f"{tpu.name} is {tpu.state}.", f"Run: tpu-tui {verb} {tpu.name}")


# Reading a TPU's log from its workers, and going on when the TPU comes back as another.


async def read_log(
    pods: Connections, tpu: Tpu, log: LogBuffer, workers: str, until: Until, extent: Extent
) -> RunStatus:
    feed = CurveFeed(pods.session, tpu)

    async def on_piece(worker: int, piece: Piece) -> None:
        await feed.add(worker, piece)
        log.progress = feed.progress

    while True:
        pod = await pods.of(tpu)
        follower = Follower(pod, log, until, extent, on_piece)
        reading = asyncio.ensure_future(follower.follow(parse_workers(workers, len(pod.links))))
        try:
            successor = await _successor(pods, pod, follower, reading, until)
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
            feed.close()
        if successor is None:
            return reading.result()
        log.note(f"{tpu.name} is back")
        tpu = successor


async def _successor(
    pods: Connections, pod: Pod, follower: Follower, reading: asyncio.Future[RunStatus], until: Until
) -> Tpu | None:
    """While workers are out of reach, watch for the TPU to return as another. None once reading ends."""
    while True:
        await asyncio.wait([reading], timeout=pod.settings.poll_interval)
        now: Tpu | None = pod.tpu
        if follower.detached and until != "caught_up":
            with suppress(CloudError):
                now = await pods.reread(pod.tpu)
        moved = now is not None and (now.id, now.workers) != (pod.tpu.id, pod.tpu.workers)
        if until == "forever" and now and moved and now.ready and now.workers:
            return now
        if reading.done():
            return None
        if until == "ended" and (now is None or now.id != pod.tpu.id or now.hopeless):
            fate = "gone" if now is None else "a new TPU" if now.id != pod.tpu.id else now.state
            raise TpuTuiError(
                f"{pod.tpu.name} is {fate}, so its run is lost.", "Deploy again once it is ready."
            )
