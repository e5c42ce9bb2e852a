"""Whose host key to trust, and whom to log in as."""

import asyncio
import getpass
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import asyncssh

from tpu_tui import codec
from tpu_tui.errors import BadInput, CloudError, TpuTuiError
from tpu_tui.model import Tpu, Worker, WorkerIdentity
from tpu_tui.read_only import ReadOnlyMode
from tpu_tui.remote.ssh.handshake import HandshakeLimit, handshake
from tpu_tui.remote.ssh.keys import Keyring
from tpu_tui.remote.ssh.routes import Route, handshake_limit, route_to
from tpu_tui.remote.status import HostKeyChanged, LoginRefused
from tpu_tui.settings import Settings
from tpu_tui.storage import damaged, file_key, state_dir, write_atomic, write_record

# Host keys, pinned by node id and worker: a recreated TPU is a new host, whatever its address.


FORMAT = 1


@dataclass(frozen=True)
class Pin:
    key: str  # an OpenSSH public key line
    user: str = ""  # the login that last worked, which saves OS Login users a refused attempt


class Pins:
    def __init__(self, settings: Settings, tpu: Tpu) -> None:
        self._node_id = tpu.id
        # A slice's group can be emptied and filled again, so a VM with an id of its own goes by that.
        self._vm_ids = {worker.number: worker.id for worker in tpu.workers if worker.id}
        key = file_key(settings.endpoints.tpu, tpu.project, tpu.zone, tpu.id, tpu.name)
        self._folder = state_dir() / "hostkeys" / key

    def path(self, worker: int) -> Path:
        return self._folder / f"{self._vm_ids.get(worker, worker)}.json"

    def alias(self, worker: int) -> str:
        vm_id = self._vm_ids.get(worker)
        return f"compute.{vm_id}" if vm_id else f"tpu.{self._node_id}-{worker}"

    def get(self, worker: int) -> Pin | None:
        try:
            return codec.read(Pin, self.path(worker), FORMAT)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise TpuTuiError(
                f"Cannot read {self.path(worker)}: {error.strerror}.", "Repair it, or move it away."
            ) from error

    def put(self, worker: int, pin: Pin) -> None:
        try:
            write_record(self.path(worker), FORMAT, asdict(pin))
        except OSError as error:
            raise self._unwritable(error) from error

    def known_hosts(self, worker: int, pin: Pin) -> Path:
        """The pin as a file that OpenSSH reads."""
        path = self._folder / f"{worker}.known_hosts"
        try:
            write_atomic(path, f"{self.alias(worker)} {pin.key}\n".encode())
        except OSError as error:
            raise self._unwritable(error) from error
        return path

    def _unwritable(self, error: OSError) -> TpuTuiError:
        return TpuTuiError(
            f"Cannot save a host key in {self._folder}: {error.strerror}.", "Make it writable."
        )


# Logging in to the workers of one node: whose key to trust, as whom, and what to do if refused.


# A key that was just added takes a while to reach the workers.
KEY_ARRIVAL_SECONDS = 60
_REREAD_SECONDS = 3
_NO_KEY_ADDED = "No key is added in read-only mode or in the background. A deploy or a shell adds it."
_PLAIN_USER = re.compile(r"\w[\w.@-]*", re.ASCII)


class Access(Protocol):
    """What logging in needs from the cloud. Every method blocks."""

    def identities(self, tpu: Tpu) -> list[WorkerIdentity]: ...

    def account_user(self) -> str:
        """A login made from the account's address, for people whose local one will not do."""

    def authorize(self, tpu: Tpu, user: str, public_key: str, *, add: bool) -> str:
        """The login to use. With `add`, the key is added for it unless it is there."""


class WorkerLogin:
    def __init__(
        self,
        settings: Settings,
        tpu: Tpu,
        access: Access,
        keyring: Keyring,
        handshakes: asyncio.Semaphore,
        reread: Callable[[Tpu], Awaitable[Tpu | None]] | None = None,
    ) -> None:
        self.settings, self.tpu, self.keyring = settings, tpu, keyring
        self.pins, self.read_only = Pins(settings, tpu), ReadOnlyMode(settings)
        self._access, self._handshakes = access, HandshakeLimit(handshakes, handshake_limit(settings))
        self._reread, self._workers, self._located_at = reread, tpu.workers, -float("inf")
        self._user = ""
        self._identities: list[WorkerIdentity] = []
        self._identities_at = self._authorized_at = self._added_at = -float("inf")
        self._denial: tuple[float, TpuTuiError] | None = None
        self._cloud_call = asyncio.Lock()

    @property
    def awaiting_key(self) -> bool:
        return time.monotonic() - self._added_at < min(KEY_ARRIVAL_SECONDS, self.settings.ssh_wait)

    async def open(self, worker: Worker, *, quietly: bool) -> tuple[asyncssh.SSHClientConnection, Route, Pin]:
        """Try to log in, and only if refused see to the key. `quietly` adds nothing."""
        began = time.monotonic()
        pin = await asyncio.to_thread(self.pins.get, worker.number)
        user = self._user or self.settings.ssh_user or (pin and pin.user) or await self._usual_user()
        try:
            return await self._verified(worker, user, pin, began)
        except LoginRefused as refusal:
            add = await self._authorize(not quietly, began)
            if not add and self._user == user and not self.awaiting_key:
                raise LoginRefused(refusal.message, _NO_KEY_ADDED) from refusal
        try:
            return await self._verified(worker, self._user, pin, began)
        except LoginRefused as error:
            hint = "Check the ssh_user and ssh_key settings, and that the worker's disk is not full."
            raise LoginRefused(error.message, hint if add else _NO_KEY_ADDED) from error

    async def locate(self, worker: Worker, since: float) -> Worker:
        """The worker as the cloud lists it now. One read serves the pod, and a namesake is not followed."""
        since = max(since, time.monotonic() - _REREAD_SECONDS)
        async with self._cloud_call:
            if self._reread and self._located_at < since:
                with suppress(TpuTuiError):  # then the failure to connect is the news
                    now = await self._reread(self.tpu)
                    # `reread` gives the same object back when the cloud did not answer.
                    if now and now is not self.tpu and now.id == self.tpu.id:
                        self._workers = now.workers
                self._located_at = time.monotonic()
        return self._workers[worker.number] if worker.number < len(self._workers) else worker

    async def _verified(
        self, worker: Worker, user: str, pin: Pin | None, began: float
    ) -> tuple[asyncssh.SSHClientConnection, Route, Pin]:
        if not _PLAIN_USER.fullmatch(user):
            raise BadInput(f"{user!r} is not a login name.", "Set ssh_user to one.")
        identity = await self._identity(worker, since=0)
        if not identity.host_keys and not pin:  # a booting worker publishes late
            identity = await self._identity(worker, since=began - _REREAD_SECONDS)
        try:
            return await self._connect(worker, user, identity, pin)
        except HostKeyChanged:
            identity = await self._identity(worker, since=began)
        try:
            return await self._connect(worker, user, identity, pin)
        except HostKeyChanged as error:
            if identity.host_keys:
                source, step = "that it published", "Restart or recreate the TPU if you changed its key"
            else:
                source, step = "seen before", f"If you changed it, remove {self.pins.path(worker.number)}"
            raise HostKeyChanged(
                f"The host key is not the one {source}, so this may not be your TPU.", f"{step}."
            ) from error

    async def _connect(
        self, worker: Worker, user: str, identity: WorkerIdentity, pin: Pin | None
    ) -> tuple[asyncssh.SSHClientConnection, Route, Pin]:
        route = route_to(self.settings, self.tpu, worker, identity.hostname)
        trusted = _parsed(identity.host_keys) or _parsed([pin.key] if pin else [])
        if pin and not trusted:
            raise damaged(self.pins.path(worker.number))
        pairs = await self.keyring.pairs(quietly=True)
        connection = await handshake(route, user, pairs, trusted, self._handshakes)
        try:
            if (key := connection.get_server_host_key()) is None:
                raise HostKeyChanged("The worker showed no host key.")
            seen = Pin(" ".join(key.export_public_key().decode().split()[:2]), user)
            if seen != pin:
                await asyncio.to_thread(self.pins.put, worker.number, seen)
        except BaseException:
            connection.abort()
            raise
        return connection, route, seen

    async def _identity(self, worker: Worker, since: float) -> WorkerIdentity:
        """One read of the guest attributes serves every worker that asked before it ended."""
        async with self._cloud_call:
            if self._identities_at < since:
                with suppress(CloudError):  # then the pins decide
                    self._identities = await asyncio.to_thread(self._access.identities, self.tpu)
                self._identities_at = time.monotonic()
        known = worker.number < len(self._identities)
        return self._identities[worker.number] if known else WorkerIdentity()

    async def _authorize(self, add: bool, began: float) -> bool:
        """Once for the whole pod, and not again while the key may be on its way. True if it may add."""
        async with self._cloud_call:
            add = add and not self.read_only.is_on()
            last = self._added_at if add else self._authorized_at
            if time.monotonic() - last < KEY_ARRIVAL_SECONDS:
                return add
            if self._denial and self._denial[0] > began:
                raise self._denial[1]
            user, key = await self._usual_user(), await self.keyring.public_line()
            try:
                self._user = await asyncio.to_thread(self._access.authorize, self.tpu, user, key, add=add)
            except TpuTuiError as error:
                self._denial = (time.monotonic(), error)
                raise
            self._authorized_at = time.monotonic()
            if add:
                self._added_at = self._authorized_at
            return add

    async def _usual_user(self) -> str:
        if self.settings.ssh_user:
            return self.settings.ssh_user
        with suppress(KeyError, OSError):
            if _PLAIN_USER.fullmatch(local := getpass.getuser()):
                return local
        return await asyncio.to_thread(self._access.account_user)


def _parsed(lines: Iterable[str]) -> list[asyncssh.SSHKey]:
    keys = []
    for line in lines:
        with suppress(ValueError):
            keys.append(asyncssh.import_public_key(line))
    return keys
