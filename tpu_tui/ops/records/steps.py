"""The steps that plans are made of. Their class and field names are part of the journal's format."""

import re
from dataclasses import dataclass, replace
from typing import Literal, assert_never

from tpu_tui.cloud.change import Change
from tpu_tui.cloud.edit import Edit
from tpu_tui.cloud.reading import Reading
from tpu_tui.cloud.secrecy import HIDDEN, must_be_hidden
from tpu_tui.cloud.source import Spec
from tpu_tui.errors import Refused
from tpu_tui.model import Kind, Ref, is_request
from tpu_tui.text import exact_duration

RUN_LABEL, OWNER_LABEL = "tpu-tui-run", "tpu-tui-owner"
UNSEEN = "*"  # in place of a start's id, where a plan could not read the workers


@dataclass(frozen=True)
class Target:
    """One particular node or queued resource: not a later one with the same name."""

    kind: Kind
    ref: Ref
    id: str

    def is_shown_by(self, found: Reading | None) -> bool:
        return found is not None and found.tpu.id == self.id


def require_same(target: Target, found: Reading) -> None:
    if not target.is_shown_by(found):
        message = f"{target.ref} is no longer the TPU that was planned for: another has taken its name."
        raise Refused(message, "It was not touched. Look at it with: tpu-tui list")


@dataclass(frozen=True)
class Check:
    spec: Spec
    activity = "checking"

    @property
    def title(self) -> str:
        return (
            f"Check that {self.spec.zone} offers {self.spec.accelerator_type} and {self.spec.runtime_version}"
        )


@dataclass(frozen=True)
class Save:
    target: Target
    spec: Spec  # as it was when planned
    must_be_unchanged: bool = False  # a later step builds from `spec`, and would undo any edit made since
    activity = "saving"
    title = "Save its settings, so that it can be restored"


@dataclass(frozen=True)
class Delete:
    target: Target
    only_if_dead: bool = False
    protected: tuple[Ref, ...] = ()  # the names that stay guarded when the task overrides a guard
    final: bool = False  # the user wants it gone, so babysitting ends
    force: bool = False  # a queued resource that has nodes, or may get them, needs this
    only_if_unhealthy: bool = False
    also: tuple[str, ...] = ()  # the paths of what goes with it, or is set aside first
    activity = "deleting"

    @property
    def change(self) -> Change:
        body = {"also": list(self.also)} if self.also else {}
        return Change("delete", self.target.kind, self.target.ref, body, force=self.force)

    @property
    def title(self) -> str:
        queued = is_request(self.target.kind)
        return f"Delete {'the queued resource ' if queued else ''}{self.target.ref.name}"


@dataclass(frozen=True)
class Create:
    specs: tuple[Spec, ...]  # one for each zone, tried in turn
    retry: float | None = None
    retry_randomness: float = 1.0  # each wait is multiplied by a random number between 1 and this
    activity = "creating"

    @property
    def title(self) -> str:
        spec = self.specs[0]
        zones = ", else ".join(each.zone for each in self.specs)
        retry = f", retrying every {exact_duration(self.retry)}" if self.retry else ""
        return f"{'Queue' if is_request(spec.kind) else 'Create'} {spec.name} in {zones}{retry}"


@dataclass(frozen=True)
class Power:
    target: Target
    on: bool
    protected: tuple[Ref, ...] = ()

    @property
    def change(self) -> Change:
        return Change("start" if self.on else "stop", self.target.kind, self.target.ref)

    @property
    def activity(self) -> str:
        return "starting" if self.on else "stopping"

    @property
    def title(self) -> str:
        return f"{self.change.verb.capitalize()} {self.target.ref.name}"


@dataclass(frozen=True)
class Update:
    target: Target
    edit: Edit
    spec: Spec  # of the TPU or its request, once this edit is made
    owner_id: str  # of what `spec` was read from
    protected: tuple[Ref, ...] = ()
    vms: tuple[str, ...] = ()  # where each VM is a resource of its own, and so needs its own gcloud command
    activity = "updating"

    @property
    def change(self) -> Change:
        """As it is shown."""
        metadata = {k: HIDDEN if must_be_hidden(k, v) else v for k, v in self.edit.metadata.items()}
        return self.change_for(replace(self.edit, metadata=metadata))

    def change_for(self, edit: Edit) -> Change:
        body = {"vms": list(self.vms)} if self.vms else {}
        return Change("update", self.target.kind, self.target.ref, body, edit=edit, target_id=self.target.id)

    @property
    def title(self) -> str:
        name = self.target.ref.name
        if self.edit.attach:
            return f"Attach {self.edit.attach[0].source.rpartition('/')[2]} to {name}"
        if self.edit.detach:
            return f"Detach {self.edit.detach[0].rpartition('/')[2]} from {name}"
        *others, last = self.edit.parts
        return f"Update the {', '.join(others)}{' and ' if others else ''}{last} of {name}"


@dataclass(frozen=True)
class WaitReady:
    nodes: tuple[Ref, ...]
    queue: str = ""  # a queued resource that may not have been given these nodes yet
    kind: Kind = "node"
    activity = "waiting"
    title = "Wait until it is ready"


@dataclass(frozen=True)
class RunCommand:
    command: str
    tpu: Ref
    activity = "running a command"

    @property
    def title(self) -> str:
        return f"Run on this machine: {self.command}"


@dataclass(frozen=True)
class Redeploy:
    tpu: Ref
    recipe: str = ""
    start_only: bool = False
    kind: Kind = "node"  # needed where no other step of the task says it
    run: str = ""  # whose frozen code to send; else the TPU's last deploy goes, as a new run
    activity = "deploying"

    @property
    def title(self) -> str:
        if self.start_only:
            return "Stop what is left of the run, and start it again"
        return "Deploy the saved copy of the code, and start the run"


@dataclass(frozen=True)
class RunPolicy:
    """What a babysitter may do beyond bringing the TPU back where it was."""

    restarts: int = 0
    when_done: Literal["keep", "stop", "delete"] = "keep"
    max_time: float | None = None
    pull: tuple[str, ...] = ()
    to: str = ""  # the local folder for `pull`
    fallback_zones: tuple[str, ...] = ()

    @property
    def may_end_runs(self) -> bool:
        return bool(self.restarts) or self.max_time is not None or self.when_done != "keep"


@dataclass(frozen=True)
class Watch:
    target: Target
    spec: Spec
    interval: float
    commands: tuple[str, ...] = ()
    deploy: str | None = None  # a recipe's name; empty for the last deploy, None for no deploy
    policy: RunPolicy = RunPolicy()
    run: str = ""  # the id of the run that it begins with; plans of formats 1 and 2 have none
    replaces: tuple[str, ...] = ()  # the starts that the plan found on the workers, or UNSEEN
    force: bool = False  # some are another person's, and the user has overridden that
    activity = "watching"

    @property
    def title(self) -> str:
        return f"Look every {exact_duration(self.interval)}, and bring it back whenever it is dead"


@dataclass(frozen=True)
class CallOff:
    specs: tuple[Spec, ...]  # what other jobs are trying to create, one for each zone
    activity = "calling it off"
    title = "End the jobs that would bring it up, and delete whatever they have made"


Step = Check | Save | Delete | Create | Power | WaitReady | RunCommand | Redeploy | Watch | CallOff | Update


def changes_of(step: Step) -> list[Change]:
    """What a step may send to the cloud. Several are alternatives."""
    match step:
        case Create():
            return [spec.change for spec in step.specs]
        case Delete() | Power() | Update():
            return [step.change]
        case Check() | Save() | WaitReady() | RunCommand() | Redeploy() | Watch() | CallOff():
            return []
        case _:
            assert_never(step)


def specs_of(step: Step) -> tuple[Spec, ...]:
    match step:
        case Create() | CallOff():
            return step.specs
        case Check() | Save() | Watch() | Update():
            return (step.spec,)
        case Delete() | Power() | WaitReady() | RunCommand() | Redeploy():
            return ()
        case _:
            assert_never(step)


def with_labels(step: Step, run_id: str, owner: str) -> Step:
    """What it creates is marked as the run's."""
    if not isinstance(step, Create):
        return step
    edit = Edit(labels={RUN_LABEL: run_id, OWNER_LABEL: owner_label(owner)})
    return replace(step, specs=tuple(spec.edited(edit) for spec in step.specs))


def unlabelled(spec: Spec) -> Spec:
    return spec.edited(Edit(remove_labels=(RUN_LABEL, OWNER_LABEL)))


def owner_label(owner: str) -> str:
    """A label's value takes only lower-case letters, digits, _ and -."""
    return re.sub(r"[^a-z0-9_-]", "-", owner.lower().replace("@", "_"))[:63]
