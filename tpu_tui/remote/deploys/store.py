"""What was last deployed to a TPU: the recipe, and a copy of the code as it was then.

Deploys are sent from this copy, so every worker gets the same code even if the folder is being edited.
"""

import json
import os
import shutil
import stat
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref, Tpu
from tpu_tui.remote.deploys.recipes import SETUP_SCRIPT, Recipe
from tpu_tui.remote.deploys.tree import Tree, unreadable
from tpu_tui.remote.worker.files import content, digest
from tpu_tui.settings import Settings
from tpu_tui.storage import file_key, private_dir, read_record, state_dir, write_record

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


class DeployStore:
    """One TPU's deploys, by zone and name so that they outlive a recreate. Every method blocks."""

    def __init__(self, settings: Settings, ref: Ref) -> None:
        self.folder = state_dir() / _FOLDER / _key(settings, ref)
        self.lock_file = self.folder / "lock"
        self._blobs = self.folder / "blobs"
        self._attempt = self.folder / "attempt.json"

    def last(self, recipe_name: str | None = None) -> StoredDeploy | None:
        saved = [item for item in self._saved() if not recipe_name or item[1].recipe.name == recipe_name]
        return max(saved, key=lambda item: item[0])[1] if saved else None

    def capture(self, recipe: Recipe, tree: Tree) -> StoredDeploy:
        present = set(os.listdir(private_dir(self._blobs)))

        def keep(path: str) -> tuple[str, int]:
            try:
                data, mode = content(path)
            except OSError as error:
                raise unreadable(error) from error
            if (name := digest(data)) not in present:
                (self._blobs / "draft").write_bytes(zlib.compress(data, 1))
                os.replace(self._blobs / "draft", self._blobs / name)
                present.add(name)
            return name, mode

        snapshot = StoredDeploy(
            recipe, {path: keep(f"{recipe.source}/{path}") for path in tree.sizes}, {}, {}
        )
        for path, file in tree.extras.items():
            name, mode = keep(os.path.realpath(file.source))
            listing = snapshot.after_setup if file.after_setup else snapshot.before_setup
            listing[path] = (name, stat.S_IFREG | 0o700 if path == SETUP_SCRIPT else mode)
        return snapshot

    def pack(self, digests: Iterable[str]) -> tuple[bytes, list[int]]:
        """The compressed files end to end, and the size of each."""
        blobs = []
        for name in digests:
            try:
                blobs.append(blob := (self._blobs / name).read_bytes())
                sound = digest(zlib.decompress(blob)) == name
            except (OSError, zlib.error):
                sound = False
            if not sound:  # copies are not synced one by one, so a power cut can tear them
                shutil.rmtree(self._blobs, ignore_errors=True)
                raise TpuTuiError("The saved copy of the code is damaged.", "Deploy again from the folder.")
        return b"".join(blobs), [len(blob) for blob in blobs]

    def remember(self, snapshot: StoredDeploy) -> None:
        record = {"at": time.time(), "recipe": snapshot.recipe.to_json(), **snapshot.listings}
        write_record(self.folder / f"recipe-{file_key(snapshot.recipe.name)}.json", FORMAT, record)
        with suppress(TpuTuiError, FileNotFoundError):  # a record that we cannot read may need any of them
            listings = [listing for _, saved in self._saved() for listing in saved.listings.values()]
            needed = {name for listing in listings for name, _ in listing.values()}
            for name in set(os.listdir(self._blobs)) - needed:
                (self._blobs / name).unlink()

    def remember_failure(self, attempt: FailedDeploy) -> None:
        write_record(self._attempt, FORMAT, vars(attempt) | {"set_up": sorted(attempt.set_up)})

    def take_failure(self) -> FailedDeploy | None:
        """The last failure, which is then forgotten: the next deploy changes what it describes."""
        attempt = self.last_failure()
        self._attempt.unlink(missing_ok=True)
        return attempt

    def last_failure(self) -> FailedDeploy | None:
        try:
            record = read_record(self._attempt, FORMAT)
            return FailedDeploy(record["node_id"], record["fingerprint"], frozenset(record["set_up"]))
        except (OSError, KeyError, TypeError):
            return None

    def _saved(self) -> list[tuple[float, StoredDeploy]]:
        saved = []
        for path in self.folder.glob("recipe-*.json"):
            try:
                record = read_record(path, FORMAT)
                listings = [
                    {file: (name, mode) for file, (name, mode) in record[key].items()}
                    for key in ("files", "before_setup", "after_setup")
                ]
                saved.append(
                    (float(record["at"]), StoredDeploy(Recipe.from_json(record["recipe"]), *listings))
                )
            except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
                raise TpuTuiError(f"{path} is damaged.", "Repair it, or move it away.") from error
        return saved


def last_deploy(settings: Settings, ref: Ref, recipe_name: str | None = None) -> Recipe | None:
    """The recipe of the last deploy to this TPU that succeeded."""
    snapshot = DeployStore(settings, ref).last(recipe_name)
    return snapshot.recipe if snapshot else None


def ever_deployed(settings: Settings, tpus: Iterable[Tpu]) -> list[Tpu]:
    stored = {path.name for path in (state_dir() / _FOLDER).glob("*")}
    return [tpu for tpu in tpus if _key(settings, tpu.ref) in stored] if stored else []


def _key(settings: Settings, ref: Ref) -> str:
    return file_key(settings.endpoints.tpu, settings.project, *ref)
