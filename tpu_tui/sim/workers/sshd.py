"""One worker's SSH server."""

import asyncio
import os
import signal
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from typing import Any

import asyncssh

from tpu_tui.sim.records import LOOPBACK
from tpu_tui.sim.workers.machine import SHELL, Machine
from tpu_tui.sim.workers.metrics import MetricsService

# Joins one SSH channel to a real process, as sshd does.


Channel = asyncssh.SSHServerProcess[bytes]
_CHUNK = 65536
# A new interpreter makes the terminal the controlling one, because preexec_fn is unsafe beside threads.
_ON_TERMINAL = (
    "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGPIPE, signal.SIG_DFL); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


async def serve(machine: Machine, channel: Channel) -> None:
    """If the client leaves first, the process keeps running and only loses its pipes or terminal."""
    if channel.subsystem or channel.channel.is_closing():
        channel.exit(1)
        return
    machine.log_in(channel.get_extra_info("username"))
    with ExitStack() as files:
        start = _start_on_terminal if channel.term_type is not None else _start_on_pipes
        process, stdin, outputs = start(machine, channel, files)
        feeding = asyncio.ensure_future(_feed(channel, process, stdin))
        finishing = asyncio.ensure_future(_finish(channel, _exit_status(process), outputs))
        closed = asyncio.ensure_future(channel.wait_closed())
        try:
            await asyncio.wait([finishing, closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (feeding, finishing, closed):
                task.cancel()
            await asyncio.gather(feeding, finishing, closed, return_exceptions=True)


Started = tuple["subprocess.Popen[bytes]", FileIO, list[FileIO]]


def _start_on_pipes(machine: Machine, channel: Channel, files: ExitStack) -> Started:
    stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
    ours = [_own(files, stdin[1], "w"), _own(files, stdout[0], "r"), _own(files, stderr[0], "r")]
    return _spawn(machine, channel, [], {}, [stdin[0], stdout[1], stderr[1]]), ours[0], ours[1:]


def _start_on_terminal(machine: Machine, channel: Channel, files: ExitStack) -> Started:
    master, terminal = os.openpty()
    keyboard, screen = _own(files, os.dup(master), "w"), _own(files, master, "r")
    termios.tcsetwinsize(terminal, (channel.term_size[1], channel.term_size[0]))
    env = {"TERM": channel.term_type or "dumb", "PS1": f"$USER@{machine.hostname}:\\w$ "}
    prefix = [sys.executable, "-I", "-S", "-c", _ON_TERMINAL]
    return _spawn(machine, channel, prefix, env, [terminal] * 3), keyboard, [screen]


def _own(files: ExitStack, descriptor: int, mode: str) -> FileIO:
    os.set_blocking(descriptor, False)
    return files.enter_context(FileIO(descriptor, mode))


def _spawn(
    machine: Machine, channel: Channel, prefix: list[str], env: dict[str, str], stdio: list[int]
) -> "subprocess.Popen[bytes]":
    interactive = ["--norc"] if SHELL.endswith("bash") else []  # keeps this computer's own prompt out
    user = channel.get_extra_info("username")
    ends = (*channel.get_extra_info("peername")[:2], *channel.get_extra_info("sockname")[:2])
    try:
        return subprocess.Popen(
            [*prefix, SHELL, *(interactive if channel.command is None else ["-c", channel.command])],
            cwd=machine.home_of(user),
            env=machine.environment(user) | env | {"SSH_CONNECTION": " ".join(map(str, ends))},
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            start_new_session=not prefix,
        )
    finally:
        for descriptor in set(stdio):
            os.close(descriptor)


def _exit_status(process: "subprocess.Popen[bytes]") -> Future[int]:
    """Waits on a thread, which also reaps a process that outlives its channel."""
    status: Future[int] = Future()
    status.set_running_or_notify_cancel()
    threading.Thread(target=lambda: status.set_result(process.wait()), daemon=True).start()
    return status


async def _feed(channel: Channel, process: "subprocess.Popen[bytes]", stdin: FileIO) -> None:
    loop = asyncio.get_running_loop()
    while not channel.stdin.at_eof():
        try:
            data = await channel.stdin.read(_CHUNK)
            while data:
                await _ready(loop.add_writer, loop.remove_writer, stdin)
                data = data[stdin.write(data) or 0 :]
        except asyncssh.TerminalSizeChanged as size:
            termios.tcsetwinsize(stdin, (size.height, size.width))
        except asyncssh.SignalReceived as received:
            with suppress(KeyError):
                process.send_signal(signal.Signals[f"SIG{received.signal}"])
        except (BrokenPipeError, asyncssh.BreakReceived):
            pass  # input that the process does not want is dropped
    stdin.close()


async def _finish(channel: Channel, status: Future[int], outputs: list[FileIO]) -> None:
    await asyncio.gather(*map(_relay, outputs, (channel.stdout, channel.stderr)))
    code = await asyncio.wrap_future(status)
    if code < 0:
        channel.exit_with_signal(signal.Signals(-code).name.removeprefix("SIG"))
    else:
        channel.exit(code)


async def _relay(output: FileIO, writer: asyncssh.SSHWriter[bytes]) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError, asyncssh.Error):  # a terminal ends with EIO, and the client may have gone
        while True:
            await _ready(loop.add_reader, loop.remove_reader, output)
            if (data := output.read(_CHUNK)) == b"":
                return
            writer.write(data or b"")
            await writer.drain()


async def _ready(watch: Callable[..., object], unwatch: Callable[[int], object], file: FileIO) -> None:
    ready, descriptor = asyncio.Event(), file.fileno()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


# One worker's SSH server. Its coroutines run on the workers' event loop.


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
            process_factory=partial(serve, self.machine),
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
