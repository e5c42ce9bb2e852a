"""One attempt to connect, directly or through a proxy command."""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

import asyncssh

from tpu_tui.remote.ssh.routes import Route
from tpu_tui.remote.status import HostKeyChanged, LoginRefused, Unreachable
from tpu_tui.text import one_line

# A proxy command as asyncssh's tunnel. We run it ourselves, since asyncssh hides what it says on failing.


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


# One attempt to open an SSH connection, directly or through a proxy command.


CONNECT_SECONDS = 20
_SHARED_SLOTS: dict[int, threading.Semaphore] = {}
KEEPALIVE_SECONDS = 5.0
KEEPALIVE_MISSES = 3
_FIRST_USE_ALGORITHMS = "ssh-ed25519,ecdsa-sha2-nistp256,rsa-sha2-512,rsa-sha2-256"


class _Client(asyncssh.SSHClient):
    def __init__(self, first_use: bool) -> None:
        self._first_use = first_use
        self.proxy: Proxy | None = None

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        """Unknown and changed keys both arrive here, and only the caller knows which this is."""
        return self._first_use

    def connection_lost(self, exc: Exception | None) -> None:
        if self.proxy:
            self.proxy.close()


class HandshakeLimit:
    """A limit on handshakes that holds for the whole process: a job has an event loop for each TPU."""

    def __init__(self, own: asyncio.Semaphore, limit: int) -> None:
        self._own = own  # this loop's, so that only other loops are ever polled for
        self._shared = _SHARED_SLOTS.setdefault(limit, threading.Semaphore(limit))

    async def acquire(self) -> None:
        await self._own.acquire()
        try:
            while not self._shared.acquire(blocking=False):
                await asyncio.sleep(0.02)
        except BaseException:
            self._own.release()
            raise

    def release(self) -> None:
        self._shared.release()
        self._own.release()


async def handshake(
    route: Route,
    user: str,
    pairs: Sequence[asyncssh.SSHKeyPair],
    host_keys: Sequence[asyncssh.SSHKey],
    slots: HandshakeLimit,
) -> asyncssh.SSHClientConnection:
    """With no `host_keys` any key is accepted, and the caller must pin it."""
    client, proxy = _Client(first_use=not host_keys), None
    wire: socket.socket | Proxy
    try:
        with ExitStack() as unless_connected:
            if not route.proxy:  # before taking a slot, so that a dead pod does not hold up the others
                family = socket.AF_INET6 if ":" in route.host else socket.AF_INET
                wire = unless_connected.enter_context(socket.socket(family))
                wire.setblocking(False)
                async with asyncio.timeout(CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(wire, (route.host, route.port))
            await slots.acquire()
            unless_connected.pop_all()  # asyncssh closes it from here on
        try:
            if route.proxy:
                wire = proxy = Proxy(route.proxy)
            # Not asyncssh's own timeout: on Python 3.11 that can swallow our being cancelled.
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await _negotiate(wire, route, client, user, pairs, host_keys)
        finally:
            slots.release()
        client.proxy, proxy = proxy, None
        return connection
    except asyncssh.PermissionDenied as error:
        raise LoginRefused(f"The worker refused the key for {user}.") from error
    except (asyncssh.Error, OSError) as error:
        other_type = isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in error.reason
        if isinstance(error, asyncssh.HostKeyNotVerifiable) or (other_type and host_keys):
            raise HostKeyChanged("The worker's host key is not the expected one.") from error
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise Unreachable(
                "Cannot connect: this process may open no more files.",
                "Raise the hard limit (ulimit -Hn), or name fewer TPUs.",
            ) from error
        reason = (proxy and proxy.last_words()) or _reason(error)
        raise Unreachable(f"Cannot connect: {reason.rstrip('.')}.", route.hint) from error
    finally:
        if proxy:
            proxy.close()


async def _negotiate(
    wire: socket.socket | Proxy,
    route: Route,
    client: _Client,
    user: str,
    pairs: Sequence[asyncssh.SSHKeyPair],
    host_keys: Sequence[asyncssh.SSHKey],
) -> asyncssh.SSHClientConnection:
    # asyncssh's annotation asks for an SSH channel, but any transport serves.
    tunnel: Any = wire if isinstance(wire, Proxy) else None
    return await asyncssh.connect(
        route.host,
        route.port,
        sock=wire if isinstance(wire, socket.socket) else None,
        tunnel=tunnel,
        username=user,
        client_factory=lambda: client,
        config=None,  # asyncssh rejects many valid ~/.ssh/config files
        client_keys=list(pairs),
        agent_path=None,
        preferred_auth="publickey",
        gss_host=None,
        known_hosts=(list(host_keys), [], []),
        x509_trusted_certs=None,
        server_host_key_algs=() if host_keys else _FIRST_USE_ALGORITHMS,
        kex_algs="^curve25519-sha256",
        encryption_algs="^aes128-gcm@openssh.com",  # cheaper in asyncssh than ChaCha20
        keepalive_interval=KEEPALIVE_SECONDS,
        keepalive_count_max=KEEPALIVE_MISSES,
    )


def _reason(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return f"no answer in {CONNECT_SECONDS} seconds"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return one_line(str(error))
