"""Kept connections to a TPU's workers, and the agents on them."""

import asyncio
import inspect
import json
import shlex
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from importlib import resources
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import asyncssh

from tpu_tui.clock import awake, backoff
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Worker, tpu_variables
from tpu_tui.remote.ssh.login import Pin, WorkerLogin
from tpu_tui.remote.ssh.routes import Route
from tpu_tui.remote.status import ConnectionLost, HostKeyChanged, LoginRefused, Unreachable
from tpu_tui.remote.worker import wire
from tpu_tui.text import one_line

# Our end of the channel to a worker's agent (see `worker/`).


IDLE_SECONDS = 600
REPLY_SECONDS = 120
GREETING_SECONDS = 30
WINDOW = 2 << 20  # bytes that a worker may send before it hears from us
WIDE_WINDOW = 8 << 20  # about 100 MB/s at a round trip of 50 ms
_MAX_FRAME = 1 << 28
_LINK_ERRORS = (asyncssh.Error, OSError, EOFError)
OnOutput = Callable[[bytes], Awaitable[None] | None]  # while it is awaited, the worker is held back


def _program() -> tuple[str, bytes]:
    """The boot script, and the modules that it reads. Every agent is sent them, often over a slow uplink."""
    folder = resources.files("tpu_tui.remote.worker")
    files = [file for file in folder.iterdir() if file.name.endswith(".py")]
    modules = {file.name.removesuffix(".py"): file.read_text() for file in files}
    boot = modules.pop("boot")
    packed = zlib.compress(json.dumps(modules).encode())
    return boot, b"%d\n" % len(packed) + packed


_PROGRAM = _program()  # now, since an upgrade may change the files under a job


class Upload(Protocol):
    """Bytes that are too many to hold at once."""

    size: int

    def pieces(self) -> Iterator[bytes]:
        """From the start, each time. It may block."""


def _gathered(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Small files travel together, since each piece costs a turn in a thread. None is empty."""
    gathered = bytearray()
    for piece in pieces:
        gathered += piece
        if len(gathered) >= wire.PIECE:
            yield bytes(gathered)
            gathered.clear()
    if gathered:
        yield bytes(gathered)


class Agent:
    """One process on a worker. It serves one call at a time, and a call costs one round trip."""

    def __init__(self, process: asyncssh.SSHClientProcess[bytes], idle_seconds: int) -> None:
        self._process = process
        self._idle_seconds = idle_seconds
        self._greeted = False
        self._busy = False
        self._last_call = time.monotonic()

    @classmethod
    async def start(
        cls, connection: asyncssh.SSHClientConnection, idle_seconds: int = IDLE_SECONDS, window: int = WINDOW
    ) -> Self:
        boot, modules = _PROGRAM
        loader = f"import sys; exec(sys.stdin.buffer.read({len(boot.encode())}))"
        command = f"exec python3 -I -S -X utf8 -c {shlex.quote(loader)} tpu-tui {idle_seconds} 2>&1"
        try:
            # Bytes, because one bad character closes a text channel; unread stderr would block stdout.
            process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                command, encoding=None, stderr=asyncssh.DEVNULL, window=window
            )
            process.stdin.write(boot.encode() + modules)
        except _LINK_ERRORS as error:
            raise ConnectionLost(f"The worker opened no session: {one_line(str(error))}.") from error
        return cls(process, idle_seconds)

    @property
    def usable(self) -> bool:
        fresh = time.monotonic() - self._last_call < self._idle_seconds * 0.9
        return fresh and not (self._busy or self._process.is_closing() or self._process.stdout.at_eof())

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        payload: bytes | Upload = b"",
        on_output: OnOutput | None = None,
        on_sent: Callable[[int], None] | None = None,
    ) -> Any:
        self._busy = True  # and it stays so if the call is cut short
        await self._send({"call": name, "arguments": arguments}, payload, on_sent or (lambda sent: None))
        # A call that ends processes is silent for as long as it lets them save.
        patience = None if name == "execute" else REPLY_SECONDS + arguments.get("grace", 0)
        while True:
            reply, output = await self._receive(patience)
            if reply:
                break
            if on_output and inspect.isawaitable(taking := on_output(output)):
                await taking
        self._busy, self._last_call = False, time.monotonic()
        if "error" in reply:
            raise TpuTuiError(f"{one_line(reply['error'])}.")
        return reply["result"]

    def close(self) -> None:
        """The agent takes this as the order to end whatever command it is running."""
        self._process.close()

    async def _send(
        self, message: dict[str, Any], payload: bytes | Upload, on_sent: Callable[[int], None]
    ) -> None:
        stream = self._process.stdin
        try:
            if isinstance(payload, bytes):
                stream.write(wire.head(message, len(payload)) + payload)
                if payload:
                    on_sent(len(payload))
                return
            stream.write(wire.head(message, payload.size))
            await self._greeting()  # a stuck login would never read what follows
            pieces, sent = _gathered(payload.pieces()), 0
            while piece := await asyncio.to_thread(next, pieces, b""):
                stream.write(piece)
                await stream.drain()
                sent += len(piece)
                on_sent(sent)
        except _LINK_ERRORS as error:
            if self._greeted:  # else the greeting tells why the agent did not start
                raise ConnectionLost from error

    async def _receive(self, seconds: float | None) -> tuple[dict[str, Any], bytes]:
        stream = self._process.stdout
        try:
            await self._greeting()
            async with asyncio.timeout(seconds):
                message_size, output_size = wire.LENGTHS.unpack(await stream.readexactly(wire.LENGTHS.size))
                if message_size + output_size > _MAX_FRAME:
                    raise ValueError("not a frame")
                frame = await stream.readexactly(message_size + output_size)
            return dict(json.loads(frame[:message_size])), frame[message_size:]
        except TimeoutError as error:
            raise ConnectionLost("The worker stopped answering.") from error
        except (*_LINK_ERRORS, ValueError, TypeError) as error:
            raise ConnectionLost from error

    async def _greeting(self) -> None:
        if self._greeted:
            return
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                await self._read_greeting()
        except TimeoutError as error:
            raise ConnectionLost("The worker's login did not finish; its ~/.bashrc may be stuck.") from error
        except _LINK_ERRORS as error:
            raise ConnectionLost from error
        self._greeted = True

    async def _read_greeting(self) -> None:
        try:
            await self._process.stdout.readuntil(wire.GREETING)
        except asyncio.IncompleteReadError as error:
            if not self._process.stdout.at_eof():  # the channel's window is full
                raise TpuTuiError(
                    "The worker's login prints more than 2 MB.", "Make its ~/.bashrc quiet, and try again."
                ) from error
            await self._process.wait_closed()
            if (code := self._process.exit_status) is None or code < 0:
                raise
            said = one_line(error.partial.decode(errors="replace"))[-200:] or f"exit code {code}"
            raise TpuTuiError(
                f"python3 did not start on the worker: {said}.", "Workers need Python 3.8 or later on PATH."
            ) from error


# Kept connections to the workers of one node.


MAX_CHANNELS = 8  # sshd allows ten sessions on a connection
# The calls that change a worker. Read-only mode may be turned on while a deploy waits or sets up.
_CHANGES = (
    "sync",
    "place",
    "needed_files",
    "take_files",
    "execute",
    "start",
    "stop",
    "free",
    "make_way",
    "clear_after",
    "install_py_spy",
)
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
        """A call with much output."""
        async with self.own_agent() as agent:
            return await agent.call(name, arguments, on_output=on_output)

    @asynccontextmanager
    async def own_agent(self, idle_seconds: int = IDLE_SECONDS) -> AsyncIterator[Agent]:
        """For calls that build on each other. It has a wide window, which no other agent needs."""
        async with self._channels, self.in_use() as connection:
            if len(self._idle) > 1:  # idle agents count against sshd's limit too
                self._idle.pop(0).close()
            with closing(await Agent.start(connection, idle_seconds, WIDE_WINDOW)) as agent:
                yield agent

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
