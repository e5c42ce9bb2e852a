"""What was last deployed to a TPU: the recipe, and a copy of the code as it was then.

Deploys are sent from this copy, so every worker gets the same code even if the folder is being edited.
"""

import json
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Json, Ref, Tpu
from tpu_tui.remote.deploys.blobs import Blobs
from tpu_tui.remote.deploys.recipes import SETUP_SCRIPT, Recipe
from tpu_tui.remote.deploys.tree import Tree
from tpu_tui.remote.worker.files import digest
from tpu_tui.settings import Settings
from tpu_tui.storage import damaged, file_key, read_record, state_dir, write_record

FORMAT = 1
_FOLDER = "deploys"
Listing = dict[str, tuple[str, int]]  # path -> digest and mode


@dataclass(frozen=True)
class StoredDeploy:
    recipe: Recipe
    files: Listing
    before_setup: Listing
    after_setup: Listing

    @property
    def listings(self) -> dict[str, Listing]:
        return {"files": self.files, "before_setup": self.before_setup, "after_setup": self.after_setup}

    @property
    def fingerprint(self) -> str:
        return digest(json.dumps([self.recipe.to_json(), self.listings], sort_keys=True).encode())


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
    files: Listing
    before_setup: Listing
    after_setup: Listing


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

    def files_of(self, recipe_name: str) -> Listing:
        return next((deploy.files for deploy in self.deploys if deploy.recipe.name == recipe_name), {})


class DeployStore:
    """One TPU's deploys, by zone and name so that they outlive a recreate. Every method blocks."""

    def __init__(self, settings: Settings, ref: Ref) -> None:
        self.folder = state_dir() / _FOLDER / _key(settings, ref)
        self.lock_file = self.folder / "lock"
        self.blobs = Blobs(self.folder / "blobs")
        self._attempt = self.folder / "attempt.json"
        self._unfinished = self.folder / "unfinished.json"

    def last(self, recipe_name: str | None = None) -> StoredDeploy | None:
        """Raises if that very record cannot be read, since an older one would bring back the wrong run."""
        entries = self.history(recipe_name).entries
        latest = entries[-1] if entries else None
        if isinstance(latest, TpuTuiError):
            raise latest
        return latest

    def history(self, recipe_name: str | None = None) -> History:
        paths = self.folder.glob(f"recipe-{file_key(recipe_name) if recipe_name else '*'}.json")
        dated = sorted(map(_read, paths), key=lambda pair: pair[0])
        return History([entry for _, entry in dated])

    def capture(self, recipe: Recipe, tree: Tree) -> StoredDeploy:
        files = self.blobs.keep([f"{recipe.source}/{path}" for path in tree.sizes])
        snapshot = StoredDeploy(recipe, dict(zip(tree.sizes, files, strict=True)), {}, {})
        extras = self.blobs.keep([os.path.realpath(file.source) for file in tree.extras.values()])
        for (path, file), (name, mode) in zip(tree.extras.items(), extras, strict=True):
            listing = snapshot.after_setup if file.after_setup else snapshot.before_setup
            listing[path] = (name, stat.S_IFREG | 0o700 if path == SETUP_SCRIPT else mode)
        return snapshot

    def pack(self, digests: Iterable[str]) -> tuple[bytes, list[int]]:
        """The compressed files end to end, and the size of each. `blobs.pack` does not hold them all."""
        pack = self.blobs.pack(digests)
        pack.verify()
        return b"".join(pack.pieces()), pack.sizes

    def remember(self, snapshot: StoredDeploy) -> None:
        record = {"at": time.time(), "recipe": snapshot.recipe.to_json(), **snapshot.listings}
        write_record(self.folder / f"recipe-{file_key(snapshot.recipe.name)}.json", FORMAT, record)
        self._unfinished.unlink(missing_ok=True)
        history = self.history()
        if not history.problems:  # a record that we cannot read may need any blob
            listings = [listing for saved in history.deploys for listing in saved.listings.values()]
            self.blobs.drop_all_but({name for listing in listings for name, _ in listing.values()})

    def remember_failure(self, attempt: FailedDeploy) -> None:
        record = codec.encode(attempt)
        del record["type"]  # this format has no class names
        write_record(self._attempt, FORMAT, record)

    def remember_unfinished(self, recipe: Recipe) -> None:
        write_record(self._unfinished, FORMAT, recipe.to_json())

    def unfinished(self) -> Recipe | None:
        """The recipe of the latest deploy, if that failed or was cancelled."""
        try:
            return Recipe.from_json(read_record(self._unfinished, FORMAT))
        except (OSError, TpuTuiError):
            return None

    def take_failure(self) -> FailedDeploy | None:
        """The last failure, which is then forgotten: the next deploy changes what it describes."""
        attempt = self.last_failure()
        self._attempt.unlink(missing_ok=True)
        return attempt

    def last_failure(self) -> FailedDeploy | None:
        try:
            return codec.read(FailedDeploy, self._attempt, FORMAT)
        except (OSError, TpuTuiError):  # then a retry does every worker again
            return None


def _read(path: Path) -> tuple[float, StoredDeploy | TpuTuiError]:
    """When a deploy was saved, and the deploy or why it cannot be read."""
    try:
        record = codec.read(_Record, path, FORMAT)
        recipe = Recipe.from_json(record.recipe)
    except (OSError, BadInput):
        return path.lstat().st_mtime, damaged(path)
    except TpuTuiError as error:
        return path.lstat().st_mtime, error
    return record.at, StoredDeploy(recipe, record.files, record.before_setup, record.after_setup)


def last_deploy(settings: Settings, ref: Ref, recipe_name: str | None = None) -> Recipe | None:
    """The recipe of the last deploy to this TPU that succeeded."""
    snapshot = DeployStore(settings, ref).last(recipe_name)
    return snapshot.recipe if snapshot else None


def latest_recipe(settings: Settings, ref: Ref) -> Recipe | None:
    """The recipe of the last deploy to this TPU, however it ended."""
    return DeployStore(settings, ref).unfinished() or last_deploy(settings, ref)


def ever_deployed(settings: Settings, tpus: Iterable[Tpu]) -> list[Tpu]:
    stored = {path.name for path in (state_dir() / _FOLDER).glob("*")}
    return [tpu for tpu in tpus if _key(settings, tpu.ref) in stored] if stored else []


def _key(settings: Settings, ref: Ref) -> str:
    return file_key(settings.endpoints.tpu, settings.project, *ref)
