"""A proxy command as asyncssh's tunnel. We run it ourselves, since asyncssh hides what it says on failing."""

import asyncio
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from tpu_tui.text import one_line


class Proxy(asyncio.Transport):
    """Its stdin and stdout are two pipes: gcloud makes its stdin non-blocking, and its stdout must block."""

    def __init__(self, command: str) -> None:
        super().__init__()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the connection)
        self._pipes: list[asyncio.BaseTransport] = []
        self._process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )

    async def create_connection(
        self, make_connection: Callable[[], asyncio.Protocol], host: str, port: int
    ) -> tuple[Self, asyncio.Protocol]:
        loop = asyncio.get_running_loop()
        self._stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, self._process.stdin)
        self._pipes.append(self._stdin)
        connection = make_connection()
        connection.connection_made(self)
        stdout, _ = await loop.connect_read_pipe(lambda: _Forwarder(connection), self._process.stdout)
        self._pipes.append(stdout)
        return self, connection

    def write(self, data: Any) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def abort(self) -> None:
        """Hangs up, but keeps its last words until `close`."""
        pipes, self._pipes = self._pipes, []
        for pipe in pipes:
            pipe.close()

    def last_words(self) -> str:
        self._errors.seek(0)
        return one_line(self._errors.read(1 << 16).decode(errors="replace"))[-300:]

    def close(self) -> None:
        self.abort()
        if not self._errors.closed:
            self._errors.close()
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGTERM)
            threading.Thread(target=self._process.wait, daemon=True).start()


class _Forwarder(asyncio.Protocol):
    def __init__(self, connection: asyncio.Protocol) -> None:
        self._connection = connection

    def data_received(self, data: bytes) -> None:
        self._connection.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
