"""A port on this machine's loopback that leads to one on a worker."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress

import asyncssh

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.ssh.pod import Link
from tpu_tui.remote.status import ConnectionLost

LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 200  # run on the worker itself, a forward can lead back to its own port
_CHUNK = 1 << 16
_LINK_ERRORS = (asyncssh.Error, OSError)


class Tunnel:
    """The listener is our own and each connection asks `reach` for the worker, so it outlasts any link."""

    def __init__(
        self, port: int, reach: Callable[[], Awaitable[Link]], on_news: Callable[[str], None]
    ) -> None:
        self._port, self._reach, self._on_news = port, reach, on_news
        self._connections: set[asyncio.Task[None]] = set()
        self._trouble = ""

    @asynccontextmanager
    async def listening(self, local_port: int) -> AsyncIterator[str]:
        """Gives the URL. Port 0 is any that is free."""
        try:
            server = await asyncio.start_server(self._accept, LOOPBACK, local_port)
        except OSError as error:
            busy = error.errno == errno.EADDRINUSE
            reason = "is already in use" if busy else f"cannot be used: {os.strerror(error.errno or 0)}"
            raise TpuTuiError(
                f"Port {local_port} on this machine {reason}.",
                f"Choose another, as in {self._port}:{self._port % 10_000 + 10_000}, "
                f"or {self._port}:0 for any that is free.",
            ) from error
        try:
            yield f"http://{LOOPBACK}:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            try:
                await self._join(reader, writer)
            except ConnectionLost:  # a kept connection had died, and nothing has been relayed yet
                await self._join(reader, writer)
        except TpuTuiError as error:
            self._report(error.message)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = await self._reach()
        async with link.in_use() as connection:
            try:
                far_reader, far_writer = await connection.open_connection("localhost", self._port)
            except _LINK_ERRORS as error:
                if connection.is_closed() or not isinstance(error, asyncssh.ChannelOpenError):
                    raise ConnectionLost from error
                if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                    raise TpuTuiError(f"The sshd of worker {link.number} forbids forwarding.") from error
                raise TpuTuiError(f"Nothing listens on port {self._port} of worker {link.number}.") from error
            self._report("")
            with closing(far_writer):
                await _relay_both_ways(reader, writer, far_reader, far_writer)

    def _report(self, trouble: str) -> None:
        """Once for each change, since a page that polls would repeat it every second."""
        if trouble != self._trouble:
            self._trouble = trouble
            self._on_news(trouble or f"Port {self._port} answers again.")


async def _relay_both_ways(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    far_reader: asyncssh.SSHReader[bytes],
    far_writer: asyncssh.SSHWriter[bytes],
) -> None:
    """Either side may finish sending and go on listening."""

    async def outward() -> None:
        try:
            await _relay(reader, far_writer)
        except _LINK_ERRORS:
            far_writer.close()

    sending = asyncio.create_task(outward())
    closed = asyncio.create_task(far_writer.wait_closed())
    try:
        with suppress(*_LINK_ERRORS):
            await _relay(far_reader, writer)
            await asyncio.wait([sending, closed], return_when=asyncio.FIRST_COMPLETED)
    finally:
        sending.cancel()
        closed.cancel()


async def _relay(
    reader: asyncio.StreamReader | asyncssh.SSHReader[bytes],
    writer: asyncio.StreamWriter | asyncssh.SSHWriter[bytes],
) -> None:
    while data := await reader.read(_CHUNK):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
