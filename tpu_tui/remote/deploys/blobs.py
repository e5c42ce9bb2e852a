"""The contents of deployed files: each compressed with zlib, and named by its digest. Everything blocks."""

import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from isal import isal_zlib

from tpu_tui.errors import TpuTuiError
from tpu_tui.remote.deploys.tree import unreadable
from tpu_tui.remote.worker.files import content, digest_of, inflate, read_pieces
from tpu_tui.remote.worker.wire import PIECE
from tpu_tui.storage import private_dir

_THREADS = 4
_FILES_PER_TASK = 32


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, paths: Sequence[str]) -> list[tuple[str, int]]:
        """Copy in the files that are new. Returns the digest and mode of each."""
        present = set(os.listdir(private_dir(self._folder)))

        def keep_all(batch: Sequence[str]) -> list[tuple[str, int]]:
            return [self._keep(path, present) for path in batch]

        batches = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
            return [entry for entries in threads.map(keep_all, batches) for entry in entries]

    def take(self, other: "Blobs", digests: set[str]) -> None:
        """From another TPU's, with no second copy on a disk that has hard links."""
        for name in digests - set(os.listdir(private_dir(self._folder))):
            try:
                os.link(other._folder / name, self._folder / name)
            except FileNotFoundError as error:
                raise _damaged() from error
            except OSError:
                draft = self._folder / f"draft-{secrets.token_hex(6)}"
                os.replace(shutil.copyfile(other._folder / name, draft), self._folder / name)

    def pack(self, digests: Iterable[str]) -> "Pack":
        return Pack([f"{self._folder}/{name}" for name in digests])

    def drop_all_but(self, needed: set[str]) -> None:
        with suppress(FileNotFoundError):
            for name in set(os.listdir(self._folder)) - needed:
                (self._folder / name).unlink()

    def _keep(self, path: str, present: set[str]) -> tuple[str, int]:
        try:
            if present:
                pieces, mode = content(path)
                if (name := digest_of(pieces)) in present:
                    return name, mode
            pieces, mode = content(path)
            return self._write(pieces), mode
        except OSError as error:
            if error.filename == path:
                raise unreadable(error) from error
            raise

    def _write(self, pieces: Iterable[bytes]) -> str:
        draft, packer = f"{self._folder}/draft-{secrets.token_hex(6)}", isal_zlib.compressobj(1)
        try:
            with open(draft, "wb") as file:
                name = digest_of(pieces, lambda piece: file.write(packer.compress(piece)))
                file.write(packer.flush())
            os.replace(draft, f"{self._folder}/{name}")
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
        gathered = bytearray()
        try:
            for path in self._paths:
                for piece in read_pieces(path):
                    gathered += piece
                    if len(gathered) >= PIECE:
                        yield bytes(gathered)
                        gathered.clear()
        except OSError as error:
            raise _damaged() from error
        if gathered:
            yield bytes(gathered)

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
