"""One worker's SSH server. Its coroutines run on the workers' event loop."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import asyncssh

from tpu_tui.sim import session
from tpu_tui.sim.machine import Machine
from tpu_tui.sim.metrics import MetricsService
from tpu_tui.sim.records import LOOPBACK

_METRICS_PORT = 8431


def key_text(key: asyncssh.SSHKey) -> str:
    """The base64 part of the public key."""
    return key.export_public_key().decode().split()[1]


class Sshd:
    def __init__(
        self,
        machine: Machine,
        public_keys: Callable[[str], list[str]],
        startup_script: Callable[[], str] = str,
    ) -> None:
        self.machine = machine
        self._startup_script = startup_script
        self.public_keys = public_keys
        self.connections: set[asyncssh.SSHServerConnection] = set()
        self.listener: asyncssh.SSHAcceptor | None = None
        self.port = 8470  # what the API reports until it has listened
        self._metrics: MetricsService | None = None
        self.rotate_host_key(publish=True)

    def rotate_host_key(self, publish: bool) -> None:
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        if publish:
            self.published_key = key_text(self._host_key)
        if self.listener:
            self.listener.update(server_host_keys=[self._host_key])

    async def start(self) -> None:
        self.machine.boot(self._startup_script())
        self.listener = await asyncssh.listen(
            LOOPBACK,
            0,
            server_factory=partial(_Connection, self),
            server_host_keys=[self._host_key],
            process_factory=partial(session.serve, self.machine),
            encoding=None,
            line_editor=False,
            agent_forwarding=False,
            gss_host=None,
        )
        self.port = self.listener.get_port()

    async def stop(self) -> None:
        if self.listener:
            self.listener.close()
        if self._metrics:
            self._metrics.stop()
        self.listener = self._metrics = None
        await self.drop_connections()

    async def drop_connections(self) -> None:
        connections = list(self.connections)
        for connection in connections:
            connection.abort()
        for connection in connections:
            await connection.wait_closed()

    async def forward_to_metrics(self, connection: asyncssh.SSHServerConnection) -> asyncssh.SSHForwarder:
        if not (await asyncio.to_thread(self.machine.chips_in_use) and self.listener):
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "Connection refused")
        self._metrics = self._metrics or MetricsService(self.machine)
        return await connection.forward_unix_connection(self._metrics.socket)

    async def forward(self, connection: asyncssh.SSHServerConnection, port: int) -> asyncssh.SSHForwarder:
        if port == _METRICS_PORT:
            return await self.forward_to_metrics(connection)
        if not await asyncio.to_thread(self.machine.listens_on, port):
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, "Connection refused")
        return await connection.forward_connection(LOOPBACK, port)


class _Connection(asyncssh.SSHServer):
    def __init__(self, sshd: Sshd) -> None:
        self._sshd = sshd

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._sshd.connections.add(conn)
        if self._sshd.listener is None:  # accepted just as the worker went down
            conn.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sshd.connections.discard(self._connection)

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        offered = key_text(key)
        return any(line.split()[1:2] == [offered] for line in self._sshd.public_keys(username))

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        return dest_host in ("localhost", LOOPBACK) and self._sshd.forward(self._connection, dest_port)
