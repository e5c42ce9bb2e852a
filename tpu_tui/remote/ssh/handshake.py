"""One attempt to open an SSH connection, directly or through a proxy command."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import asyncssh

from tpu_tui.remote.failures import HostKeyChanged, LoginRefused, Unreachable
from tpu_tui.remote.ssh.proxy import Proxy
from tpu_tui.remote.ssh.routes import Route
from tpu_tui.text import one_line

CONNECT_SECONDS = 20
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


async def handshake(
    route: Route,
    user: str,
    pairs: Sequence[asyncssh.SSHKeyPair],
    host_keys: Sequence[asyncssh.SSHKey],
    slots: asyncio.Semaphore,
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
