"""Kept connections to the workers of one node."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, closing
from typing import Any, NamedTuple, TypeVar

import asyncssh

from tpu_tui.clock import awake, backoff
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Worker, tpu_variables
from tpu_tui.remote.failures import ConnectionLost, HostKeyChanged, LoginRefused, Unreachable
from tpu_tui.remote.ssh.agent import WIDE_WINDOW, Agent, OnOutput, Upload
from tpu_tui.remote.ssh.hostkeys import Pin
from tpu_tui.remote.ssh.login import WorkerLogin
from tpu_tui.remote.ssh.routes import Route

MAX_CHANNELS = 8  # sshd allows ten sessions on a connection
# The calls that change a worker. Read-only mode may be turned on while a deploy waits or sets up.
_CHANGES = ("sync", "place", "needed_files", "take_files", "execute", "start", "stop", "free")
T = TypeVar("T")


class Opened(NamedTuple):
    connection: asyncssh.SSHClientConnection
    route: Route
    pin: Pin


class Link:
    """One connection to one worker, with the idle agents that run on it."""

    def __init__(self, login: WorkerLogin, worker: Worker) -> None:
        self.number = worker.number
        self._login, self._worker = login, worker
        self._opened: Opened | None = None
        self._opened_at = 0.0
        self._opening = asyncio.Lock()
        self._calls: Counter[asyncssh.SSHClientConnection] = Counter()  # those under way
        self._idle: list[Agent] = []
        self._channels = asyncio.Semaphore(MAX_CHANNELS)

    @property
    def login_age(self) -> float:
        return time.monotonic() - self._opened_at if self._opened else 0

    async def connect(self, patience: float = 0, *, quietly: bool = False) -> Opened:
        """The open connection, or a new one. Failed attempts are repeated for `patience` seconds."""
        began, deadline, failures = time.monotonic(), awake() + patience, 0
        while True:
            worker = self._worker
            try:
                async with self._opening:
                    if not self._opened or self._opened.connection.is_closed():
                        self._idle.clear()
                        worker, self._opened_at = self._worker, time.monotonic()
                        self._opened = Opened(*await self._login.open(worker, quietly=quietly))
                    return self._opened
            except LoginRefused:
                key_due = self._login.awaiting_key and not quietly
                if awake() >= deadline and not key_due:
                    raise
            except (Unreachable, HostKeyChanged) as error:  # an old address may be another machine's by now
                self._worker = await self._login.locate(self._worker, since=began)
                if self._worker != worker:
                    continue
                if isinstance(error, HostKeyChanged) or awake() >= deadline:
                    raise
            failures += 1
            await asyncio.sleep(backoff(0.1, failures, 5, spread=True))

    async def relogin(self, patience: float = 0) -> None:
        """Log in afresh, which alone brings a new group or limit. Calls under way end on the old login."""
        async with self._opening:
            old, self._opened = self._opened, None
            while self._idle:
                self._idle.pop().close()
        if old:
            self._close_if_done(old.connection)
        await self.connect(patience)

    async def call(
        self,
        name: str,
        *,
        payload: bytes | Upload = b"",
        on_output: Callable[[bytes], None] | None = None,
        on_sent: Callable[[int], None] | None = None,
        **arguments: Any,
    ) -> Any:
        """Make one call to an agent. It is sent at most once."""
        if name in _CHANGES:
            self._login.read_only.require_off()
        async with self._channels, self.in_use() as connection:
            agent = await self._agent(connection)
            try:
                return await agent.call(name, arguments, payload, on_output, on_sent)
            finally:
                if agent.usable and self._is_current(connection):
                    self._idle.append(agent)
                else:
                    agent.close()

    async def download(self, name: str, on_output: OnOutput, **arguments: Any) -> Any:
        """A call with much output. It gets an agent of its own, whose wide window no other call needs."""
        async with self._channels, self.in_use() as connection:
            if len(self._idle) > 1:  # idle agents count against sshd's limit too
                self._idle.pop(0).close()
            with closing(await Agent.start(connection, window=WIDE_WINDOW)) as agent:
                return await agent.call(name, arguments, on_output=on_output)

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[asyncssh.SSHClientConnection]:
        """The connection, which a new login leaves open until the block ends."""
        connection = (await self.connect(quietly=True)).connection
        self._calls[connection] += 1
        try:
            yield connection
        finally:
            self._calls -= Counter([connection])
            self._close_if_done(connection)

    async def ask(self, name: str, **arguments: Any) -> Any:
        """A call that is safe to repeat, as it must be when a kept connection turns out to be dead."""
        try:
            return await self.call(name, **arguments)
        except ConnectionLost:
            return await self.call(name, **arguments)

    async def close(self) -> None:
        connections = set(self._calls)
        if self._opened:
            connections.add(self._opened.connection)
        for connection in connections:
            connection.close()
            await connection.wait_closed()

    def _is_current(self, connection: asyncssh.SSHClientConnection) -> bool:
        return self._opened is not None and self._opened.connection is connection

    def _close_if_done(self, connection: asyncssh.SSHClientConnection) -> None:
        if not self._calls[connection] and not self._is_current(connection):
            connection.close()

    async def _agent(self, connection: asyncssh.SSHClientConnection) -> Agent:
        while self._idle:
            if (agent := self._idle.pop()).usable:
                return agent
            agent.close()
        return await Agent.start(connection)


class Pod:
    def __init__(self, login: WorkerLogin) -> None:
        self.login, self.tpu, self.settings = login, login.tpu, login.settings
        self.links = [Link(login, worker) for worker in self.tpu.workers]

    async def each(
        self, work: Callable[[Link], Awaitable[T]], numbers: Iterable[int] | None = None
    ) -> tuple[dict[int, T], dict[int, TpuTuiError]]:
        """Do `work` on the workers at once. One failure does not stop the others."""
        links = self.links if numbers is None else [self.links[number] for number in numbers]
        results: dict[int, T] = {}
        errors: dict[int, TpuTuiError] = {}

        async def attempt(link: Link) -> None:
            try:
                results[link.number] = await work(link)
            except TpuTuiError as error:
                errors[link.number] = error

        await together([attempt(link) for link in links])
        return dict(sorted(results.items())), dict(sorted(errors.items()))

    def variables(self, number: int) -> dict[str, str]:
        """What every command is told, unless the worker already sets the name."""
        return {
            "TPU_WORKER_ID": str(number),
            "TPU_WORKER_COUNT": str(len(self.links)),
            **tpu_variables(self.tpu.project, self.tpu.ref),
            "PYTHONUNBUFFERED": "1",  # else Python holds back output that goes to a file
        }

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self.links))


async def together(steps: list[Coroutine[Any, Any, object]]) -> None:
    """The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for step in steps:
                tasks.create_task(step)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
