"""A launch that is asked for on one machine and carried out on another. Everything blocks.

The other machine makes the plan, with its own login. The code follows once the plan is confirmed.
"""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Json, Ref
from tpu_tui.ops.hosting.channel import Channel
from tpu_tui.ops.planning.create_fields import CreateOptions
from tpu_tui.ops.planning.create_options import _read_files
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.records.plan import Plan
from tpu_tui.ops.records.steps import RunPolicy, Watch
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.frozen import storing_code
from tpu_tui.remote.deploys.blobs import Blobs, Pack
from tpu_tui.remote.deploys.preview import recipe_lines
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import DeployStore, Listing, StoredDeploy
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.transfer.paths import places_of
from tpu_tui.remote.worker.wire import PIECE
from tpu_tui.settings import Settings
from tpu_tui.storage import private_dir, state_dir

# They shape the TPU, so they come from the machine on which the command was typed, if they are set there.
_SHAPING = ("zone", "family", "version", "scheduling", "on_demand_8_core")


@dataclass(frozen=True)
class Request:
    name: str
    recipe: Json
    folder: str  # on the workers
    about_code: tuple[str, ...]
    tpu: CreateOptions
    policy: RunPolicy
    interval: float | None
    each: tuple[str, ...]
    count: int | None
    options: Options
    settings: Json


@dataclass(frozen=True)
class _Code:
    """Its blobs follow, end to end."""

    files: Listing
    before_setup: Listing
    after_setup: Listing
    env: dict[str, str]
    variables: dict[str, str]
    blob_sizes: dict[str, int]
    commit: str = ""
    dirty: bool = False


def request_for(planner: Planner, launch: Launch) -> Request:
    """Raises BadInput for code that could not be sent."""
    settings, policy = planner.session.settings, launch.policy
    if policy.pull and policy.to:
        policy = replace(policy, to=places_of(policy.to, "")[-1])
    # The files are on this machine, so the other gets what they hold.
    metadata = launch.tpu.metadata | _read_files(launch.tpu.metadata_from_file)
    return Request(
        launch.name,
        launch.recipe.to_json(),
        launch.recipe.folder,
        tuple(recipe_lines(settings, launch.recipe)),
        replace(launch.tpu, metadata=metadata, metadata_from_file={}),
        policy,
        launch.interval,
        launch.each,
        launch.count,
        planner.options,
        {key: getattr(settings, key) for key in _SHAPING if key in settings.origins},
    )


def send_code(settings: Settings, recipe: Recipe, channel: Channel) -> None:
    with storing_code():
        store = DeployStore(settings, Ref("", ""))
        frozen = store.capture(recipe, select(recipe, settings))
        digests = sorted(frozen.digests)
        pack = store.blobs.pack(digests)
        listings = (frozen.files, frozen.before_setup, frozen.after_setup)
        sizes = dict(zip(digests, pack.sizes, strict=True))
        channel.send(
            codec.encode(
                _Code(*listings, dict(recipe.env), dict(frozen.variables), sizes, frozen.commit, frozen.dirty)
            )
        )
        for piece in pack.pieces():
            channel.write(piece)


class Reception:
    """The other machine's part."""

    def __init__(self, settings: Settings, channel: Channel) -> None:
        self._channel = channel
        request = codec.decode(Request, channel.receive())
        self._recipe = Recipe.from_json(request.recipe)
        self.session = Session(replace(settings, **request.settings))
        policy = request.policy
        if policy.to:
            policy = replace(policy, to=str(Path.home() / policy.to))
        # The recipe's files are not on this machine, so the planner gets one that names none.
        bare = Recipe(
            self._recipe.name, dest=request.folder, run=self._recipe.run, secrets=self._recipe.secrets
        )
        bare = bare.override(env=dict.fromkeys(bare.secrets, ""))
        self._launch = Launch(
            request.name,
            bare,
            request.tpu,
            policy,
            request.interval,
            request.each,
            request.count,
            str(Path.home()),
        )
        plan = plan_launch(Planner(self.session, request.options), self._launch)
        self.plan = _with_notes(plan, recipe_lines(settings, bare), request.about_code)
        folders = [step.policy.to for task in plan.tasks for step in task.steps if isinstance(step, Watch)]
        self.results = os.path.commonpath(folders) if policy.pull else ""

    def start(self) -> Job:
        """Waits for the code. Raises EOFError, with nothing changed, if the user backs out."""
        code = codec.decode(_Code, self._channel.receive())
        with storing_code(), tempfile.TemporaryDirectory(dir=private_dir(state_dir())) as arrivals:
            self._take_blobs(code, Path(arrivals))
            Pack([f"{arrivals}/{name}" for name in code.blob_sizes]).verify()
            Blobs().take(Path(arrivals))
            listings = (code.files, code.before_setup, code.after_setup)
            snapshot = StoredDeploy(
                self._recipe.override(env=code.env), *listings, code.variables, code.commit, code.dirty
            )
            return start_launch(self.session, self.plan, self._launch, snapshot)

    def _take_blobs(self, code: _Code, folder: Path) -> None:
        for digest, size in code.blob_sizes.items():
            if not digest.isalnum():
                raise TpuTuiError("The code was damaged on the way.", "Try again.")
            with (folder / digest).open("wb") as blob:
                for start in range(0, size, PIECE):
                    blob.write(self._channel.read(min(PIECE, size - start)))


def _with_notes(plan: Plan, instead_of: list[str], notes: tuple[str, ...]) -> Plan:
    tasks = [
        replace(task, notes=(*notes, *(note for note in task.notes if note not in instead_of)))
        for task in plan.tasks
    ]
    return replace(plan, tasks=tuple(tasks))
