"""What a plan refuses, and says, about the buckets that a run uses."""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import blueprint_of
from tpu_tui.cloud.storage import MULTI_REGIONS, serves
from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.fleet.poller import in_background
from tpu_tui.ops.records.plan import RunPolicy, Task, Watch
from tpu_tui.ops.records.runs import Runs
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.checkpoints import (
    CHECKPOINTS_VARIABLE,
    Folder,
    folder_for,
    folders_of,
    outside,
    settled_folder,
    too_far,
)
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.settings import BUCKET

_WRITING_SCOPES = {
    "cloud-platform",
    "devstorage.read_write",
    "devstorage.full_control",
    "storage-rw",
    "storage-full",
}
_MENTION = re.compile(rf"gs://({BUCKET})(?![\w.${{*-])")  # not one that the shell has yet to complete
_MOST_MENTIONED = 16
_PATIENCE = 10  # seconds


def allows_zone(policy: RunPolicy, zone: str) -> bool:
    """For choosing among zones that the user did not name. The policy's buckets have been `located`."""
    return not policy.checkpoints or policy.cross_region or not outside(folders_of(policy), [zone])


class BucketNotes:
    """For the tasks of one plan, which asks about each bucket once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._asked: dict[str, Future[str | None]] = {}
        self._lock = threading.Lock()  # tasks are planned side by side

    def on_launch(self, task: Task, recipe: Recipe, envs: Sequence[Mapping[str, str]]) -> Task:
        """Raises if the run could not write its checkpoints, or only across regions.

        `envs` holds the plain variables of each run of the launch. Every task gets the same words.
        """
        watch, zones, notes = task.watch, _zones(task.watch), []
        if folders := folders_of(watch.policy):
            _require_writing_scope(watch.spec)
            if CHECKPOINTS_VARIABLE in envs[0]:
                notes.append(f"Its own {CHECKPOINTS_VARIABLE} takes the place of a path under --checkpoints.")
            elif len(envs) > 1 or watch.queue:
                notes += _path_notes(watch.policy, zones, "NAME", "ID")
            else:
                notes += _path_notes(watch.policy, zones, watch.spec.name, watch.run)
            instead = "Choose a zone there, give a bucket for each region, or add --cross-region."
            notes += _traffic_notes(folders, zones, watch.policy, instead)
        values = dict.fromkeys(value for env in envs for value in env.values())
        notes += self._mentions([recipe.setup, recipe.prelude, recipe.run, *values], zones)
        return replace(task, notes=(*task.notes, *notes))

    def on_babysit(self, task: Task) -> Task:
        """The run that it takes on keeps its path. Raises if a recovery could take it to another region."""
        watch, runs = task.watch, Runs(self._session.settings)
        if not runs.has(watch.run):
            return task
        run, notes = runs.get(watch.run), []
        if folder := settled_folder(run):
            instead = "Leave that out of --fallback-zones, or add --cross-region."
            notes = _traffic_notes([folder], _zones(watch)[1:], watch.policy, instead)
        notes += self._mentions([run.spec.command, *run.spec.env.values()], _zones(watch))
        return replace(task, notes=(*task.notes, *notes))

    def _mentions(self, texts: Iterable[str], zones: Sequence[str]) -> list[str]:
        """Nothing is said of a bucket that cannot be read, or not soon."""
        named = dict.fromkeys(found for text in texts for found in _MENTION.findall(text))
        buckets, notes = list(named)[:_MOST_MENTIONED], []
        with self._lock, suppress(TpuTuiError):  # Cloud Storage may be off
            new = {
                bucket: in_background(partial(self._session.storage.location, bucket))
                for bucket in buckets
                if bucket not in self._asked
            }
            wait(new.values(), _PATIENCE)
            self._asked |= new
        for bucket in buckets:
            if not (answer := self._asked.get(bucket)) or not answer.done() or answer.exception():
                continue
            if (location := answer.result()) is None:
                notes.append(f"The run names gs://{bucket}, which does not exist.")
            elif far := [zone for zone in zones if not serves(location, zone)]:
                where = Folder(f"gs://{bucket}", location).words
                notes.append(f"{where}, and the run names it. Its traffic with {', '.join(far)} is billed.")
        return notes


def _zones(watch: Watch) -> list[str]:
    """Its own first."""
    return list(dict.fromkeys((watch.spec.zone, *watch.policy.fallback_zones)))


def _require_writing_scope(spec: Spec) -> None:
    blueprint = blueprint_of(spec)
    scopes = {scope.rpartition("/")[2] for scope in blueprint.scopes}
    if scopes & _WRITING_SCOPES or (not scopes and blueprint.api == "tpu"):  # there, none means every API
        return
    raise Refused(
        f"{spec.name} could not write checkpoints: its scopes are {', '.join(sorted(scopes)) or 'none'}.",
        "Launch on a new TPU, with no --scopes or with https://www.googleapis.com/auth/devstorage.read_write.",
    )


def _path_notes(policy: RunPolicy, zones: Sequence[str], name: str, run_id: str) -> list[str]:
    starting_in: dict[Folder, list[str]] = {}
    for zone in zones:
        starting_in.setdefault(folder_for(policy, zone), []).append(zone)
    paths = [
        folder.of_run(name, run_id)
        + (f" if it starts in {' or '.join(there)}" if len(starting_in) > 1 else "")
        for folder, there in starting_in.items()
    ]
    notes = [
        f"Every attempt gets {CHECKPOINTS_VARIABLE}={', or '.join(paths)}. tpu-tui deletes nothing there.",
        "The TPU's service account needs roles/storage.objectUser on the bucket, which is not checked.",
    ]
    if len(starting_in) > 1 and policy.cross_region:
        notes.append("A recovery in another region keeps that path, and its traffic is billed.")
    elif len(starting_in) > 1:
        notes.append("Once the run has started, recoveries stay in the region of that bucket.")
    for folder in starting_in:
        if folder.location in MULTI_REGIONS:
            notes.append(f"{folder.words}, so even its traffic with a TPU there may be billed.")
    return notes


def _traffic_notes(folders: list[Folder], zones: Sequence[str], policy: RunPolicy, instead: str) -> list[str]:
    if not (far := outside(folders, zones)):
        return []
    if not policy.cross_region:
        raise too_far(folders, far, instead)
    return [f"{folders[0].words}. Traffic between regions is billed, as it may be from {', '.join(far)}."]
