"""Which files differ from those last deployed to a TPU, by the copy that is kept on this machine."""

from collections.abc import Iterable
from typing import NamedTuple

from tpu_tui.model import Ref
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, Manifest
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.worker.files import content, digest_of
from tpu_tui.settings import Settings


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
