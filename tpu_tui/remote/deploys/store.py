"""What was last deployed to a TPU: the recipe, and a copy of the code as it was then.

Deploys are sent from this copy, so every worker gets the same code even if the folder is being edited.
"""

import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from tpu_tui import clock, codec
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Json, Ref, Tpu
from tpu_tui.remote.deploys import git
from tpu_tui.remote.deploys.blobs import Blobs
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.secrecy import masked
from tpu_tui.remote.deploys.tree import Tree
from tpu_tui.remote.worker.files import SETUP_SCRIPT, digest
from tpu_tui.settings import Settings
from tpu_tui.storage import damaged, file_key, read_record, state_dir, write_record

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
    facts = {"plot": recipe.pop("plot", ()), "has_secrets": bool(deploy.secret_names)}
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


def read_deploy(path: Path) -> tuple[float, StoredDeploy | TpuTuiError]:
    """When a deploy was saved, and the deploy or why it cannot be read."""
    try:
        record = codec.decode(_Record, read_record(path, FORMAT))
        recipe = Recipe.from_json(record.recipe)
        secrets = _read_secrets(path) if record.has_secrets else _Secrets({}, {})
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
