"""The user's SSH key: loaded once, from the file or the agent, and made if it is missing."""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import asyncssh

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.read_only import ReadOnlyMode
from tpu_tui.settings import Settings
from tpu_tui.storage import write_atomic

# Given a prompt, returns the passphrase, or None if the user declines.
AskPassphrase = Callable[[str], Awaitable[str | None]]
_ATTEMPTS = 3


class Keyring:
    def __init__(self, settings: Settings, ask_passphrase: AskPassphrase | None) -> None:
        self.path = Path(os.path.expanduser(settings.ssh_key)).absolute()
        self._read_only = ReadOnlyMode(settings)
        self._ask = ask_passphrase
        self._pairs: list[asyncssh.SSHKeyPair] = []
        self._agent: asyncssh.SSHAgentClient | None = None
        self._loading = asyncio.Lock()

    async def pairs(self, *, quietly: bool) -> list[asyncssh.SSHKeyPair]:
        """The key, with its certificate if it has one. `quietly` neither makes a key nor asks anything."""
        async with self._loading:
            if not self._pairs:
                try:
                    self._pairs = await self._load(quietly)
                except (OSError, ValueError) as error:
                    raise BadInput(
                        f"Cannot use the SSH key {self.path}: {getattr(error, 'strerror', error)}.",
                        "Point the ssh_key setting at a private key.",
                    ) from error
            return self._pairs

    async def public_line(self) -> str:
        data = (await self.pairs(quietly=True))[-1].key_public_data
        return asyncssh.public_key.decode_ssh_public_key(data).export_public_key().decode().strip()

    async def close(self) -> None:
        if self._agent:
            self._agent.close()
            await self._agent.wait_closed()

    async def _load(self, quietly: bool) -> list[asyncssh.SSHKeyPair]:
        if not self.path.exists():
            if pairs := await self._from_agent():
                return pairs
            if quietly or self._read_only.is_on():
                raise TpuTuiError(f"There is no SSH key at {self.path}.", "A deploy or a shell makes one.")
            await asyncio.to_thread(self._generate)
        if pairs := await asyncio.to_thread(self._from_file, None) or await self._from_agent():
            return pairs
        prompt = f"Passphrase for {self.path}"
        for _ in range(_ATTEMPTS):
            if quietly or not self._ask or (passphrase := await self._ask(prompt)) is None:
                break
            with suppress(asyncssh.KeyEncryptionError, asyncssh.KeyImportError):
                return await asyncio.to_thread(self._from_file, passphrase)
            prompt = f"Wrong passphrase. Try again for {self.path}"
        raise TpuTuiError(f"The SSH key {self.path} needs its passphrase.", f"Run: ssh-add {self.path}")

    def _from_file(self, passphrase: str | None) -> list[asyncssh.SSHKeyPair]:
        """Nothing if the key is encrypted. Validating an RSA key of our own would only cost time."""
        return list(
            asyncssh.load_keypairs(
                [str(self.path)], passphrase, ignore_encrypted=True, unsafe_skip_rsa_key_validation=True
            )
        )

    async def _from_agent(self) -> list[asyncssh.SSHKeyPair]:
        """Only the matching key: offering the others ends in "Too many authentication failures"."""
        if not os.environ.get("SSH_AUTH_SOCK"):
            return []
        for source in (f"{self.path}.pub", self.path):
            with suppress(OSError, ValueError, asyncssh.Error):
                wanted = asyncssh.read_public_key(source).public_data
                self._agent = self._agent or asyncssh.SSHAgentClient(os.environ["SSH_AUTH_SOCK"])
                return list(await self._agent.get_keys([wanted]))
        return []

    def _generate(self) -> None:
        # The type and size that gcloud makes, since it shares this file.
        key = asyncssh.generate_private_key("ssh-rsa", key_size=3072)
        draft = self.path.with_name(f".{self.path.name}.{secrets.token_hex(6)}")
        write_atomic(draft, key.export_private_key())
        try:
            with suppress(FileExistsError):  # another job got there first, and its key stands
                os.link(draft, self.path)
                write_atomic(Path(f"{self.path}.pub"), key.export_public_key(), 0o644)
        finally:
            draft.unlink()


def require_unattended_key(settings: Settings) -> None:
    """A job has nobody to ask for a passphrase, so its TPU would be billed and never used. It blocks."""

    async def load() -> None:
        keyring = Keyring(settings, None)
        try:
            await keyring.pairs(quietly=False)
        finally:
            await keyring.close()

    asyncio.run(load())
