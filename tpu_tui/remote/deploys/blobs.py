"""The contents of all deployed files, each once: compressed, and named by its digest. Everything blocks."""

import fcntl
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from isal import isal_zlib

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.tree import unreadable
from tpu_tui.remote.worker.files import content, digest_of, inflate, read_pieces
from tpu_tui.storage import lock_file, private_dir, state_dir

_THREADS = 4
_FILES_PER_TASK = 32


class Blobs:
    def __init__(self) -> None:
        self.folder = state_dir() / "code"
        self.lock_file = state_dir() / "code.lock"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Nothing is pruned meanwhile, so there is time to write the record that names new blobs."""
        with lock_file(self.lock_file) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def keep(self, paths: Sequence[str], *, mostly_kept: bool) -> list[tuple[str, int]]:
        """Copy in the files that are new. Returns the digest and mode of each."""
        private_dir(self.folder)

        def keep_all(batch: Sequence[str]) -> list[tuple[str, int]]:
            return [self._keep(path, mostly_kept) for path in batch]

        batches = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
            return [entry for entries in threads.map(keep_all, batches) for entry in entries]

    def take(self, folder: Path) -> None:
        """Those in another folder, with no second copy on a disk that has hard links."""
        private_dir(self.folder)
        for name in filter(str.isalnum, os.listdir(folder)):
            try:
                os.link(folder / name, self.folder / name)
            except FileExistsError:
                continue
            except OSError:
                draft = self.folder / f"draft-{secrets.token_hex(6)}"
                os.replace(shutil.copyfile(folder / name, draft), self.folder / name)

    def pack(self, digests: Iterable[str]) -> "Pack":
        return Pack([f"{self.folder}/{name}" for name in digests])

    def sizes(self) -> dict[str, int]:
        return {entry.name: entry.stat().st_size for entry in os.scandir(private_dir(self.folder))}

    def _keep(self, path: str, mostly_kept: bool) -> tuple[str, int]:
        try:
            if mostly_kept:  # then reading a few files twice costs less than compressing them all
                pieces, mode = content(path)
                if os.path.exists(f"{self.folder}/{(name := digest_of(pieces))}"):
                    return name, mode
            pieces, mode = content(path)
            return self._write(pieces), mode
        except OSError as error:
            if error.filename == path:
                raise unreadable(error) from error
            raise

    def _write(self, pieces: Iterable[bytes]) -> str:
        draft, packer = f"{self.folder}/draft-{secrets.token_hex(6)}", isal_zlib.compressobj(1)
        try:
            with open(draft, "wb") as file:
                name = digest_of(pieces, lambda piece: file.write(packer.compress(piece)))
                file.write(packer.flush())
            os.replace(draft, f"{self.folder}/{name}")
        except OSError:
            Path(draft).unlink(missing_ok=True)
            raise
        return name


class Pack:
    """Some blobs end to end, as they are sent. It can be read any number of times."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        try:
            self.sizes = [os.path.getsize(path) for path in paths]
        except OSError as error:
            raise _damaged() from error
        self.size = sum(self.sizes)

    def pieces(self) -> Iterator[bytes]:
        try:
            for path in self._paths:
                yield from read_pieces(path)
        except OSError as error:
            raise _damaged() from error

    def verify(self) -> None:
        """Blobs are not synced one by one, so a power cut can tear them. Torn ones are dropped."""
        torn = [path for path in self._paths if not _is_whole(path)]
        for path in torn:
            with suppress(OSError):
                os.unlink(path)
        if torn:
            raise _damaged()


def _is_whole(path: str) -> bool:
    try:
        return digest_of(inflate(read_pieces(path))) == os.path.basename(path)
    except (OSError, zlib.error):
        return False


def _damaged() -> TpuTuiError:
    return TpuTuiError("The saved copy of the code is damaged.", "Deploy again from the folder.")
