"""What was deployed, its contents, and what has changed since."""

import fcntl
import json
import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from isal import isal_zlib

from tpu_tui import clock, codec
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Json, Ref, Tpu
from tpu_tui.remote.deploys import git
from tpu_tui.remote.deploys.recipes import Recipe, masked
from tpu_tui.remote.deploys.tree import Tree, select, unreadable
from tpu_tui.remote.worker.files import SETUP_SCRIPT, content, digest, digest_of, inflate, read_pieces
from tpu_tui.settings import Settings
from tpu_tui.storage import damaged, file_key, lock_file, private_dir, read_record, state_dir, write_record

# The contents of all deployed files, each once: compressed, and named by its digest. Everything blocks.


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

    def read(self, digest: str, most: int) -> bytes:
        """Its beginning."""
        with (self.folder / digest).open("rb") as blob:
            return isal_zlib.decompressobj().decompress(blob.read(most), most)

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


# What was last deployed to a TPU: the recipe, and a copy of the code as it was then.
#
# Deploys are sent from this copy, so every worker gets the same code even if the folder is being edited.


FORMAT = 3  # 2 added the prelude and secrets; before 3, each TPU had a folder of blobs of its own
_SIDE_FORMAT = 1  # of the secrets, and of a failure
_FOLDER = "deploys"
DELETED = "deleted"  # a file whose time says when the TPU was
Manifest = dict[str, tuple[str, int]]  # path -> digest and mode


@dataclass(frozen=True)
class StoredDeploy:
    recipe: Recipe
    files: Manifest
    before_setup: Manifest
    after_setup: Manifest
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)  # from env files and the shell
    commit: str = ""
    dirty: bool = False
    run: str = ""  # the id of the run that it was deployed as

    @property
    def secret_names(self) -> list[str]:
        return [*self.variables, *self.recipe.secret_env]

    @property
    def environment(self) -> dict[str, str]:
        return {**self.variables, **self.recipe.env}

    @property
    def shown_run(self) -> str:
        return masked(self.recipe.run, self.recipe.secret_env.values())

    @property
    def digests(self) -> set[str]:
        return {name for listing in self.listings.values() for name, _ in listing.values()}

    @property
    def listings(self) -> dict[str, Manifest]:
        return {"files": self.files, "before_setup": self.before_setup, "after_setup": self.after_setup}

    @property
    def fingerprint(self) -> str:
        parts: list[object] = [self.recipe.to_json(), self.listings]
        if secrets := {**self.variables, **self.recipe.secret_env}:
            parts.append(secrets)
        return digest(json.dumps(parts, sort_keys=True).encode())


@dataclass(frozen=True)
class FailedDeploy:
    """What a retry needs to know of a deploy that failed."""

    node_id: str
    fingerprint: str
    set_up: frozenset[int]


@dataclass(frozen=True)
class _Record:
    """A StoredDeploy as it is on disk."""

    at: float
    recipe: Json
    files: Manifest
    before_setup: Manifest
    after_setup: Manifest
    plot: tuple[str, ...] = ()
    has_secrets: bool = False
    secret_names: tuple[str, ...] = ()
    commit: str = ""
    dirty: bool = False
    run: str = ""


@dataclass(frozen=True)
class _Secrets:
    """What a record leaves out. It is in a file of the same name, in a private folder."""

    env: Mapping[str, str]
    variables: Mapping[str, str]


@dataclass(frozen=True)
class History:
    """The last deploy of each recipe, oldest first. One that cannot be read is the error that names it."""

    entries: list[StoredDeploy | TpuTuiError]

    @property
    def deploys(self) -> list[StoredDeploy]:
        return [entry for entry in self.entries if isinstance(entry, StoredDeploy)]

    @property
    def problems(self) -> list[TpuTuiError]:
        return [entry for entry in self.entries if isinstance(entry, TpuTuiError)]

    def files_of(self, recipe_name: str) -> Manifest:
        return next((deploy.files for deploy in self.deploys if deploy.recipe.name == recipe_name), {})


class DeployStore:
    """One TPU's deploys, by zone and name so that they outlive a recreate. Every method blocks."""

    def __init__(self, settings: Settings, ref: Ref) -> None:
        self.folder = state_dir() / _FOLDER / _key(settings, ref)
        self.lock_file = self.folder / "lock"
        self._old_blobs = self.folder / "blobs"
        self._attempt = self.folder / "attempt.json"
        self._unfinished = self.folder / "unfinished.json"

    @cached_property
    def blobs(self) -> Blobs:
        self.take_in_old_blobs()
        return Blobs()

    def take_in_old_blobs(self) -> None:
        if self._old_blobs.is_dir():
            Blobs().take(self._old_blobs)

    def last(self, recipe_name: str | None = None) -> StoredDeploy | None:
        """Raises if that very record cannot be read, since an older one would bring back the wrong run."""
        entries = self.history(recipe_name).entries
        latest = entries[-1] if entries else None
        if isinstance(latest, TpuTuiError):
            raise latest
        return latest

    def history(self, recipe_name: str | None = None) -> History:
        paths = self.folder.glob(f"recipe-{file_key(recipe_name) if recipe_name else '*'}.json")
        dated = sorted(map(read_deploy, paths), key=lambda pair: pair[0])
        return History([entry for _, entry in dated])

    def capture(self, recipe: Recipe, tree: Tree) -> StoredDeploy:
        keep = partial(self.blobs.keep, mostly_kept=any(self.folder.glob("recipe-*.json")))
        with ThreadPoolExecutor(1) as thread:
            revision = thread.submit(git.revision, recipe.source)
            files = keep([f"{recipe.source}/{path}" for path in tree.sizes])
        listing = dict(zip(tree.sizes, files, strict=True))
        snapshot = StoredDeploy(recipe, listing, {}, {}, tree.variables, *revision.result())
        extras = keep([os.path.realpath(file.source) for file in tree.extras.values()])
        for (path, file), (name, mode) in zip(tree.extras.items(), extras, strict=True):
            listing = snapshot.after_setup if file.after_setup else snapshot.before_setup
            listing[path] = (name, stat.S_IFREG | 0o700 if path == SETUP_SCRIPT else mode)
        return snapshot

    def remember(self, snapshot: StoredDeploy) -> None:
        write_deploy(self.folder / f"recipe-{file_key(snapshot.recipe.name)}.json", snapshot)
        remove_deploy(self._unfinished)
        (self.folder / DELETED).unlink(missing_ok=True)
        self.take_in_old_blobs()
        shutil.rmtree(self._old_blobs, ignore_errors=True)

    def forget(self, runs: Collection[str]) -> None:
        """Remove what these runs deployed, with its secrets."""
        for path in (*self.folder.glob("recipe-*.json"), *self.folder.glob(self._unfinished.name)):
            if isinstance(deploy := read_deploy(path)[1], StoredDeploy) and deploy.run in runs:
                remove_deploy(path)

    def mark_deleted(self) -> None:
        """From now, only a restore could need these deploys, so they are kept for a limited time."""
        with suppress(OSError):  # nothing was ever deployed there
            (self.folder / DELETED).touch(0o600)

    def remember_failure(self, attempt: FailedDeploy) -> None:
        record = codec.encode(attempt)
        del record["type"]  # this format has no class names
        write_record(self._attempt, _SIDE_FORMAT, record)

    def remember_unfinished(self, recipe: Recipe, variables: Mapping[str, str], run: str = "") -> None:
        write_deploy(self._unfinished, StoredDeploy(recipe, {}, {}, {}, variables, run=run))

    def unfinished(self) -> Recipe | None:
        """The recipe of the latest deploy, if that failed or was cancelled."""
        deploy = self._unfinished_deploy()
        return deploy.recipe if deploy else None

    def latest(self) -> StoredDeploy | None:
        """The last deploy, however it ended. One that failed or was cancelled lists no files."""
        return self._unfinished_deploy() or self.last()

    def _unfinished_deploy(self) -> StoredDeploy | None:
        with suppress(OSError):
            if isinstance(deploy := read_deploy(self._unfinished)[1], StoredDeploy):
                return deploy
        return None

    def take_failure(self) -> FailedDeploy | None:
        """The last failure, which is then forgotten: the next deploy changes what it describes."""
        attempt = self.last_failure()
        self._attempt.unlink(missing_ok=True)
        return attempt

    def last_failure(self) -> FailedDeploy | None:
        try:
            return codec.read(FailedDeploy, self._attempt, _SIDE_FORMAT)
        except (OSError, TpuTuiError):  # then a retry does every worker again
            return None


def secrets_file(record: Path) -> Path:
    return record.parent / "secrets" / record.name


def write_deploy(path: Path, deploy: StoredDeploy) -> None:
    recipe = deploy.recipe.to_json()
    secrets = _Secrets(deploy.recipe.secret_env, deploy.variables)
    if deploy.secret_names:
        write_record(secrets_file(path), _SIDE_FORMAT, asdict(secrets))
    names = deploy.secret_names
    facts = {"plot": recipe.pop("plot", ()), "has_secrets": bool(names), "secret_names": names}
    origin = {"commit": deploy.commit, "dirty": deploy.dirty, "run": deploy.run}
    write_record(path, FORMAT, {"at": clock.now(), "recipe": recipe, **deploy.listings, **facts, **origin})
    if not deploy.secret_names:
        secrets_file(path).unlink(missing_ok=True)


def remove_deploy(path: Path) -> None:
    path.unlink(missing_ok=True)
    secrets_file(path).unlink(missing_ok=True)


def digests_in(path: Path) -> set[str]:
    """The blobs that a record names, which can be told without its secrets."""
    record = codec.read(_Record, path, FORMAT)
    return {
        name for each in (record.files, record.before_setup, record.after_setup) for name, _ in each.values()
    }


def secret_names_in(path: Path) -> tuple[str, ...]:
    """They outlast their values."""
    return codec.read(_Record, path, FORMAT).secret_names


def read_deploy(path: Path, *, with_secrets: bool = True) -> tuple[float, StoredDeploy | TpuTuiError]:
    """When a deploy was saved, and the deploy or why it cannot be read."""
    try:
        record = codec.decode(_Record, read_record(path, FORMAT))
        recipe = Recipe.from_json(record.recipe)
        secrets = _read_secrets(path) if record.has_secrets and with_secrets else _Secrets({}, {})
    except codec.Misshapen:
        message = f"{path} is damaged, or was written by a newer tpu-tui."
        return path.lstat().st_mtime, TpuTuiError(message, "Upgrade tpu-tui, or move the file away.")
    except (OSError, BadInput):
        return path.lstat().st_mtime, damaged(path)
    except TpuTuiError as error:
        return path.lstat().st_mtime, error
    recipe = replace(recipe, env={**recipe.env, **secrets.env}, plot=record.plot)
    listings = (record.files, record.before_setup, record.after_setup)
    return record.at, StoredDeploy(
        recipe, *listings, secrets.variables, record.commit, record.dirty, record.run
    )


def _read_secrets(record: Path) -> _Secrets:
    try:
        return codec.read(_Secrets, secrets_file(record), _SIDE_FORMAT)
    except OSError as error:
        message = f"Cannot read a deploy's secrets in {error.filename}: {error.strerror}."
        raise TpuTuiError(message, "Deploy again from the folder.") from error


def last_deploy(settings: Settings, ref: Ref) -> Recipe | None:
    """The recipe of the last deploy to this TPU that succeeded."""
    snapshot = DeployStore(settings, ref).last()
    return snapshot.recipe if snapshot else None


def latest_recipe(settings: Settings, ref: Ref) -> Recipe | None:
    """The recipe of the last deploy to this TPU, however it ended."""
    latest = DeployStore(settings, ref).latest()
    return latest.recipe if latest else None


def store_folders() -> list[Path]:
    """Those of every TPU, in every project."""
    return list((state_dir() / _FOLDER).glob("*"))


def ever_deployed(settings: Settings, tpus: Iterable[Tpu]) -> list[Tpu]:
    stored = {path.name for path in store_folders()}
    if not stored:
        return []
    return [tpu for tpu in tpus if _key(settings, tpu.ref) in stored]


def _key(settings: Settings, ref: Ref) -> str:
    return file_key(settings.endpoints.tpu, settings.project, *ref)


# Which files differ from those last deployed to a TPU, by the copy that is kept on this machine.


class Changes(NamedTuple):
    edited: list[str]
    added: list[str]
    removed: list[str]


def changed_files(settings: Settings, refs: Iterable[Ref], recipe: Recipe) -> Changes | None:
    """What differs on any of these TPUs. None if one has not had this recipe there. It reads every file."""
    earlier = [DeployStore(settings, ref).last(recipe.name) for ref in refs]
    listings = [deploy.files for deploy in earlier if deploy and deploy.recipe.folder == recipe.folder]
    if len(listings) < len(earlier):
        return None
    now: Manifest = {}
    for path in select(recipe, settings).sizes:
        pieces, mode = content(f"{recipe.source}/{path}")
        now[path] = (digest_of(pieces), mode)
    added = {path for listing in listings for path in now.keys() - listing.keys()}
    removed = {path for listing in listings for path in listing.keys() - now.keys()}
    edited = {path for listing in listings for path in now.keys() - added if listing[path] != now[path]}
    return Changes(sorted(edited), sorted(added), sorted(removed))
