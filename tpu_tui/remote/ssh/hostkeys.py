"""Host keys, pinned by node id and worker: a recreated TPU is a new host, whatever its address."""

from dataclasses import asdict, dataclass
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, state_dir, write_atomic, write_record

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
