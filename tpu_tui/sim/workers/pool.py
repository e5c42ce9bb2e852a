"""The SSH workers, on one event loop. Callers hold the cloud's lock; the loop never takes it."""

import asyncio
import resource
import shutil
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

import asyncssh

from tpu_tui.sim.tpu.resources import Host
from tpu_tui.sim.workers import machine
from tpu_tui.sim.workers.machine import (
    Machine,
    chips_held,
    end_processes,
    install_python,
    terminate_processes,
)
from tpu_tui.sim.workers.sshd import Sshd

_OPEN_FILES = 4096


class Workers:
    def __init__(
        self, root: Path, public_keys: Callable[[Host, str], list[str]], disk_mb: int | None
    ) -> None:
        self._root, self._disk_mb = root, disk_mb
        self.guests: set[str] = set()  # the logins that have homes of their own
        if disk_mb:  # so that a refusal comes now, and not in the middle of a create
            (root / "workers").mkdir(exist_ok=True)
            machine.mount(root / "workers", 1)
            machine.unmount(root / "workers")
        self._public_keys = public_keys
        self._servers: dict[Host, list[Sshd]] = {}
        key, key_file = asyncssh.generate_private_key("ssh-ed25519"), root / "throwaway_key"
        key_file.touch(0o600)
        key.write_private_key(key_file)
        key.write_public_key(f"{key_file}.pub")
        self._throwaway = key.export_public_key().decode()
        self.settings = {
            "TPU_TUI_SSH_PORT": "{api_port}",
            "TPU_TUI_SSH_KEY": str(key_file),
            "TPU_TUI_WORKER_DEVICES": "~/dev/accel[0-9]*",
            "TPU_TUI_LIBTPU_LOCKFILE": "~/tmp/libtpu_lockfile",
        }
        install_python(root / "bin")
        _allow_more_open_files()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sim-ssh", daemon=True)
        self._thread.start()

    def of(self, node: Host) -> list[Sshd]:
        """The node's workers, whose homes and host keys last as long as it does."""
        if node not in self._servers:
            self._servers[node] = [
                Sshd(
                    self._machine(node, index),
                    lambda user: [self._throwaway, *self._public_keys(node, user)],
                    lambda: node.metadata.get("startup-script", ""),
                )
                for index in range(node.shape.workers)
            ]
        return self._servers[node]

    def chips_held(self, nodes: Iterable[Host]) -> bool:
        return chips_held([server.machine for node in nodes for server in self._servers.get(node, ())])

    def ports(self, node: Host) -> list[int]:
        return [server.port for server in self._servers.get(node, ())]

    def power(self, node: Host, *, on: bool) -> None:
        if on:
            self._on_loop(server.start() for server in self.of(node) if not server.listener)
        else:
            self._stop([server for server in self._servers.get(node, ()) if server.listener])

    def terminate(self, node: Host) -> None:
        """The notice of a preemption: every process gets SIGTERM, and SSH stays up."""
        terminate_processes([server.machine for server in self._servers.get(node, ())])

    def discard(self, node: Host) -> None:
        self.power(node, on=False)
        for server in self._servers.pop(node, ()):
            machine.unmount(server.machine.disk)
        shutil.rmtree(self._homes(node), ignore_errors=True)

    def drop_connections(self) -> None:
        self._on_loop(server.drop_connections() for server in self._all())

    def close(self) -> None:
        self._stop(self._all())
        for server in self._all():
            machine.unmount(server.machine.disk)
        self._on_loop([_cancel_leftovers()])
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _all(self) -> list[Sshd]:
        return [server for servers in self._servers.values() for server in servers]

    def _machine(self, node: Host, index: int) -> Machine:
        disk = self._homes(node) / str(index)
        disk.mkdir(parents=True)
        if self._disk_mb:
            machine.mount(disk, self._disk_mb)
        return Machine(disk, self._root / "bin", node.hostname(index), node.shape, self.guests)

    def _homes(self, node: Host) -> Path:
        return self._root / "workers" / node.id

    def _stop(self, servers: list[Sshd]) -> None:
        """Connections go first: a lost VM reports no exit status."""
        self._on_loop(server.stop() for server in servers)
        end_processes([server.machine for server in servers])

    def _on_loop(self, steps: Iterable[Awaitable[None]]) -> None:
        async def in_turn(steps: list[Awaitable[None]]) -> None:
            for step in steps:
                await step

        asyncio.run_coroutine_threadsafe(in_turn(list(steps)), self._loop).result()


async def _cancel_leftovers() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _allow_more_open_files() -> None:
    """macOS allows 256 by default, which one busy pod uses up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, hard))
