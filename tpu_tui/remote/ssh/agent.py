"""Our end of the channel to a worker's agent (see `worker/`)."""

import asyncio
import inspect
import json
import shlex
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from importlib import resources
from typing import Any, Protocol, Self

import asyncssh

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.failures import ConnectionLost
from tpu_tui.remote.worker import wire
from tpu_tui.text import one_line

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
