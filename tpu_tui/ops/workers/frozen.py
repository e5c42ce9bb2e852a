"""Code that is stored for a TPU before that TPU is there to take it. Everything blocks."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Ref
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.deploys.tree_notes import notes
from tpu_tui.settings import Settings
from tpu_tui.storage import lock_file, lock_waits, try_flock


def freeze(settings: Settings, recipe: Recipe, variables: Mapping[Ref, Mapping[str, str]]) -> list[str]:
    """Store the folder as the last deploy of each TPU, with its own variables. Returns what was left out."""
    recipes = {ref: recipe.override(env=extra) for ref, extra in variables.items()}
    tree = select(recipe, settings)
    with _stores(settings, recipes) as stores:
        first = next(iter(stores.values()))
        snapshot = first.capture(recipe, tree)
        for ref, store in stores.items():
            store.blobs.take(first.blobs, snapshot.digests)
            store.remember(replace(snapshot, recipe=recipes[ref]))
    return notes(tree)


def copy_deploy(settings: Settings, source: Ref, target: Ref) -> None:
    """Give a TPU that comes back in another zone the deploys that it had, with their secrets."""
    if source == target:
        return
    with _stores(settings, [source, target]) as stores:
        old, new = stores[source], stores[target]
        old.last()  # raises if it is damaged, or an older one would take its place
        for snapshot in old.history().deploys:
            new.blobs.take(old.blobs, snapshot.digests)
            new.remember(snapshot)


def is_deploying(settings: Settings, ref: Ref) -> bool:
    """Whether any process of this user's is deploying to that TPU."""
    lock = DeployStore(settings, ref).lock_file
    if not lock.exists():
        return False
    if (descriptor := try_flock(lock, shared=True)) is None:
        return True
    os.close(descriptor)
    return False


def turn_waits(settings: Settings, ref: Ref, lock: int) -> Iterator[float]:
    """Two deploys at once, say yours and babysit's, would leave the workers with a mix of both."""
    refusal = TpuTuiError(f"Another deploy to {ref.name} is still going.", "End it, and try again.")
    return lock_waits(lock, settings.wait_timeout, refusal)


@contextmanager
def explaining_disk_trouble(store: DeployStore) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # that is the output, not the disk
        raise
    except OSError as error:
        raise TpuTuiError(
            f"Cannot keep a copy of the code in {store.folder}: {error.strerror}.",
            "Make room on that disk, and check that you may write there.",
        ) from error


@contextmanager
def _stores(settings: Settings, refs: Iterable[Ref]) -> Iterator[dict[Ref, DeployStore]]:
    """Locked in order, so that two callers cannot each wait for the other."""
    stores = {ref: DeployStore(settings, ref) for ref in sorted(refs)}
    with ExitStack() as stack:
        for ref, store in stores.items():
            stack.enter_context(explaining_disk_trouble(store))
            for pause in turn_waits(settings, ref, stack.enter_context(lock_file(store.lock_file))):
                time.sleep(pause)
        yield stores
