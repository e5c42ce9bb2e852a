"""A launch that is asked for on one machine and carried out on another. Everything blocks.

The other machine makes the plan, with its own login. The code follows once the plan is confirmed.
"""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_tui import codec
from tpu_tui.errors import Refused, TpuTuiError
from tpu_tui.model import Json, Ref
from tpu_tui.ops.hosting.channel import Channel
from tpu_tui.ops.planning.create_options import read_files
from tpu_tui.ops.planning.launch import Launch, plan_launch, start_launch
from tpu_tui.ops.planning.planner import Options, Planner
from tpu_tui.ops.records.journal import Job
from tpu_tui.ops.session import Session
from tpu_tui.ops.workers.frozen import storing_code
from tpu_tui.remote.deploys.preview import recipe_lines
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.store import Blobs, DeployStore, Pack, StoredDeploy
from tpu_tui.remote.deploys.tree import select
from tpu_tui.remote.transfer.paths import places_of
from tpu_tui.remote.worker.wire import PIECE
from tpu_tui.settings import Settings
from tpu_tui.storage import private_dir, state_dir
from tpu_tui.text import shell_word

# They shape the TPU, so they come from the machine on which the command was typed, if they are set there.
_SHAPING = ("zone", "family", "version", "scheduling", "on_demand_8_core")


@dataclass(frozen=True)
class Request:
    launch: Launch  # its recipe names no file, since those are not on the other machine, and has no secret
    about_code: tuple[str, ...]
    options: Options
    settings: Json
    team_bucket: str = ""


@dataclass(frozen=True)
class _Code:
    """Its blobs follow, end to end."""

    deploy: StoredDeploy
    blob_sizes: dict[str, int]


def request_for(planner: Planner, launch: Launch) -> Request:
    """Raises BadInput for code that could not be sent."""
    settings, policy = planner.session.settings, launch.policy
    if policy.pull and policy.to:
        policy = replace(policy, to=places_of(policy.to, "")[-1])
    # The files are on this machine, so the other gets what they hold.
    metadata = launch.tpu.metadata | read_files(launch.tpu.metadata_from_file)
    tpu, recipe = replace(launch.tpu, metadata=metadata, metadata_from_file={}), launch.recipe
    bare = Recipe(recipe.name, dest=recipe.folder, run=recipe.run, secrets=recipe.secrets)
    bare = replace(bare, env=recipe.plain_env, checkpoints=recipe.checkpoints)  # for what it says of buckets
    return Request(
        replace(launch, recipe=bare.override(env=dict.fromkeys(bare.secrets, "")), tpu=tpu, policy=policy),
        tuple(recipe_lines(settings, recipe)),
        planner.options,
        {key: getattr(settings, key) for key in _SHAPING if key in settings.origins},
        settings.team_bucket,
    )


def send_code(settings: Settings, recipe: Recipe, channel: Channel) -> None:
    with storing_code():
        store = DeployStore(settings, Ref("", ""))
        frozen = store.capture(recipe, select(recipe, settings))
        digests = sorted(frozen.digests)
        pack = store.blobs.pack(digests)
        channel.send(codec.encode(_Code(frozen, dict(zip(digests, pack.sizes, strict=True)))))
        for piece in pack.pieces():
            channel.write(piece)


class ReceivedLaunch:
    """The other machine's part."""

    def __init__(self, settings: Settings, channel: Channel) -> None:
        self._channel = channel
        request = codec.decode(Request, channel.receive())
        if request.team_bucket not in ("", settings.team_bucket):
            message = f"The host does not see the team's locks, which are in {request.team_bucket}."
            raise Refused(message, f"Run there: tpu-tui team setup {shell_word(request.team_bucket)}")
        self.session = Session(replace(settings, **request.settings))
        policy = request.launch.policy
        if policy.to:
            policy = replace(policy, to=str(Path.home() / policy.to))
        self._launch = replace(request.launch, policy=policy, home=str(Path.home()))
        self.plan = plan_launch(Planner(self.session, request.options), self._launch, request.about_code)
        folders = [task.watch.policy.to for task in self.plan.tasks]
        folders += [os.path.dirname(folders[0])] if self._launch.lanes else []
        self.results = os.path.commonpath(folders) if policy.pull else ""

    def start(self) -> Job:
        """Waits for the code. Raises EOFError, with nothing changed, if the user backs out."""
        code = codec.decode(_Code, self._channel.receive())
        with storing_code(), tempfile.TemporaryDirectory(dir=private_dir(state_dir())) as arrivals:
            self._take_blobs(code, Path(arrivals))
            Pack([f"{arrivals}/{name}" for name in code.blob_sizes]).verify()
            Blobs().take(Path(arrivals))
            return start_launch(self.session, self.plan, self._launch, code.deploy)

    def _take_blobs(self, code: _Code, folder: Path) -> None:
        for digest, size in code.blob_sizes.items():
            if not digest.isalnum():
                raise TpuTuiError("The code was damaged on the way.", "Try again.")
            with (folder / digest).open("wb") as blob:
                for start in range(0, size, PIECE):
                    blob.write(self._channel.read(min(PIECE, size - start)))
