"""Plans, and the steps that they are made of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, assert_never

from tpu_tui.cloud.changes import Change, Edit, Gcloud
from tpu_tui.cloud.shapes import Reading
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import gcloud_lines
from tpu_tui.cloud.trace import HIDDEN, must_be_hidden
from tpu_tui.errors import Refused
from tpu_tui.fleet.owners import OWNER_LABEL, owner_label
from tpu_tui.model import Key, Kind, Ref, Requester, Scope, is_request, tpu_variables
from tpu_tui.settings import Endpoints
from tpu_tui.text import exact_duration, plural, shell_comment, shell_line

# The steps that plans are made of. Their class and field names are part of the journal's format.


RUN_LABEL = "tpu-tui-run"
UNSEEN = "*"  # in place of a start's id, where a plan could not read the workers
_NO_RACE_IN_SHELL = "gcloud cannot race. These send the same requests, but would keep every TPU that comes:"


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
    specs: tuple[Spec, ...]  # one for each type and zone, tried in turn
    retry: float | None = None
    retry_randomness: float = 1.0  # each wait is multiplied by a random number between 1 and this
    race: bool = False  # the zones are asked at once, by a job with a `Contend` for each
    activity = "creating"

    @property
    def title(self) -> str:
        spec, zones = self.specs[0], dict.fromkeys(each.zone for each in self.specs)
        types = dict.fromkeys(each.accelerator_type for each in self.specs)
        what = f"{spec.name}, as {' or else '.join(types)}," if len(types) > 1 else spec.name
        where = f"{', '.join(zones)} at once" if self.race else ", else ".join(zones)
        retry = f", retrying every {exact_duration(self.retry)}" if self.retry else ""
        keep = "; keep the first that is ready" if self.race else ""
        return f"{'Queue' if is_request(spec.kind) else 'Create'} {what} in {where}{retry}{keep}"


@dataclass(frozen=True)
class Contend:
    """One zone's part in a race."""

    create: Create
    activity = "racing"

    @property
    def title(self) -> str:
        return f"{self.create.title}, unless the race is over"


@dataclass(frozen=True)
class Withdraw:
    activity = "withdrawing"
    title = "Withdraw it, unless it has won"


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
    race: bool = False  # a recovery asks in all its zones at once
    checkpoints: tuple[str, ...] = ()  # gs:// folders, one for each region
    checkpoint_locations: tuple[str, ...] = ()  # where the plan found each one's bucket
    cross_region: bool = False
    stall_timeout: float | None = None
    idle_timeout: float | None = None
    max_cost: float | None = None  # dollars; for a sweep, in all

    @property
    def may_end_runs(self) -> bool:
        limits = (self.max_time, self.stall_timeout, self.max_cost)
        return bool(self.restarts) or any(each is not None for each in limits) or self.when_done != "keep"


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
    queue: tuple[str, ...] = ()  # the runs that take turns on this TPU and its like; `run` is then a stand-in
    takes_over: tuple[str, ...] = ()  # the ids of other machines' watches, which the user has overridden
    activity = "watching"

    @property
    def title(self) -> str:
        return f"Look every {exact_duration(self.interval)}, and bring it back whenever it is dead"


@dataclass(frozen=True)
class CallOff:
    specs: tuple[Spec, ...]  # what other jobs are trying to create
    activity = "calling it off"
    title = "End the jobs that would bring it up, and delete whatever they have made"


Step = (
    Check | Save | Delete | Create | Power | WaitReady | RunCommand | Redeploy | Watch | CallOff | Update
    | Contend | Withdraw
)  # fmt: skip


def changes_of(step: Step) -> list[Change]:
    """What a step may send to the cloud. Several are alternatives."""
    match step:
        case Create():
            return [spec.change for spec in step.specs]
        case Delete() | Power() | Update():
            return [step.change]
        case Check() | Save() | WaitReady() | RunCommand() | Redeploy() | Watch() | CallOff():
            return []
        case Contend() | Withdraw():  # the race's `Create` stands for these
            return []
        case _:
            assert_never(step)


def specs_of(step: Step) -> tuple[Spec, ...]:
    match step:
        case Create() | CallOff():
            return step.specs
        case Contend():
            return step.create.specs
        case Check() | Save() | Watch() | Update():
            return (step.spec,)
        case Delete() | Power() | WaitReady() | RunCommand() | Redeploy() | Withdraw():
            return ()
        case _:
            assert_never(step)


def which(specs: Sequence[Spec], spec: Spec) -> str:
    """What tells one of a create's specs from the others."""
    several_types = any(other.accelerator_type != spec.accelerator_type for other in specs)
    return f"{spec.accelerator_type} in {spec.zone}" if several_types else spec.zone


def with_labels(step: Step, run_id: str, owner: str) -> Step:
    """What it creates is marked as the run's."""
    if not isinstance(step, Create):
        return step
    edit = Edit(labels={RUN_LABEL: run_id, OWNER_LABEL: owner_label(owner)})
    return replace(step, specs=tuple(spec.edited(edit) for spec in step.specs))


def unlabelled(spec: Spec) -> Spec:
    return spec.edited(Edit(remove_labels=(RUN_LABEL, OWNER_LABEL)))


# A frozen plan has three readers: the dialog shows it, --dry-run prints it, the runner runs it.


@dataclass(frozen=True)
class Task:
    """The steps for one TPU. Tasks run side by side, and one's failure does not stop the others."""

    ref: Ref
    summary: str
    steps: tuple[Step, ...]
    claims: tuple[Ref, ...]  # every name that it works on
    notes: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()  # guards that the user chose to override
    undo: str = ""
    owner: str = ""  # of the TPU that is there, in words

    @property
    def watch(self) -> Watch:
        """Of a launch or a babysitter."""
        last = self.steps[-1]
        assert isinstance(last, Watch)
        return last

    @property
    def lines(self) -> list[str]:
        return [
            *([f"Owner: {self.owner}"] if self.owner else []),
            *(f"{number}. {step.title}" for number, step in enumerate(self.steps, 1)),
            *(f"Note: {note}" for note in self.notes),
            *(f"Lost: {loss}" for loss in self.losses),
            *(f"Overridden: {override}" for override in self.overrides),
        ]

    @property
    def creates(self) -> tuple[Spec, ...]:
        """What it creates: one spec for each type and zone that it may try."""
        return next((specs_of(step) for step in self.steps if isinstance(step, Create | Contend)), ())

    @property
    def races(self) -> bool:
        """Now, or in a recovery."""
        return any(
            (isinstance(step, Create) and step.race) or (isinstance(step, Watch) and step.policy.race)
            for step in self.steps
        )

    @property
    def destroys(self) -> Literal["", "the dead", "the living"]:
        """What it deletes of TPUs that were there before it."""
        for step in self.steps:
            deletes_later = isinstance(step, Watch) and step.policy.when_done == "delete" and not self.creates
            if deletes_later or isinstance(step, CallOff):
                return "the living"
            if isinstance(step, Delete):
                return "the dead" if step.only_if_dead else "the living"
        return ""

    def from_step(self, number: int) -> "Task":
        """What is left of it. Past a delete, the old TPU has no state to show and nothing more to lose."""
        rest = replace(self, steps=self.steps[number:])
        if not any(isinstance(step, Delete) for step in self.steps[:number]):
            return rest
        may_lose_more = any(isinstance(step, Delete | Watch) for step in rest.steps)
        stateless = re.sub(r" · [A-Z_]+$", "", self.summary)
        return replace(rest, summary=stateless, losses=self.losses if may_lose_more else ())

    def endangered(self, change: Change) -> tuple[Ref, ...]:
        """The names whose holders would lose by this change. Bringing back what is dead harms no one."""
        if change.verb in ("create", "start"):
            return ()
        saved = [step.spec for step in self.steps if isinstance(step, Save)]
        old = next((spec for spec in saved if (spec.kind, spec.ref) == (change.kind, change.ref)), None)
        if old is None:
            return (change.ref,)
        deletes = [step for step in self.steps if isinstance(step, Delete) and step.target.ref == old.ref]
        dead = change.verb == "delete" and bool(deletes) and all(step.only_if_dead for step in deletes)
        rebuilt = any(new.rebuilds(old) or unlabelled(new).rebuilds(unlabelled(old)) for new in self.creates)
        return () if dead and rebuilt else old.refs


@dataclass(frozen=True)
class Skipped:
    ref: Ref
    message: str
    hint: str


@dataclass(frozen=True)
class SweepRow:
    name: str
    variables: tuple[tuple[str, str], ...]  # as people may see them
    tpu: str  # empty if it takes the first that is free


@dataclass(frozen=True)
class Plan:
    action: str
    project: str
    endpoints: Endpoints  # a job can only ever reach the API that it was planned against
    requester: Requester
    tasks: tuple[Task, ...]
    skipped: tuple[Skipped, ...] = ()
    configuration: str = "default"
    folder: str = "/"  # where commands run
    parent: str = ""  # the watching job that this one works for, with nobody there to confirm it
    run: str = ""  # the run that it then works for
    sweep: tuple[SweepRow, ...] = ()
    totals: tuple[str, ...] = ()  # notes on a sweep as a whole
    race_of: str = ""  # of a race: the job that the user started, and that gets the winner

    @property
    def scope(self) -> Scope:
        return Scope(self.endpoints.tpu, self.project)

    @property
    def watches(self) -> bool:
        """Whether it is a babysitter, which makes its changes through jobs of their own."""
        return self.action in ("babysit", "launch")

    def keys(self, task: Task) -> set[Key]:
        """The resources that a task is about. Its claims are only names, which several can ask for."""
        changed = {(change.kind, change.ref) for step in task.steps for change in changes_of(step)}
        specified = {(spec.kind, spec.ref) for step in task.steps for spec in specs_of(step)}
        moved = {
            (step.spec.kind, Ref(zone, step.spec.name))
            for step in task.steps
            if isinstance(step, Watch)
            for zone in step.policy.fallback_zones
        }
        found = changed | specified | moved
        if not found:  # it only waits for, or deploys to, a TPU that was already there
            waits = [step for step in task.steps if isinstance(step, WaitReady)]
            found = {("queued_resource", Ref(task.ref.zone, step.queue)) for step in waits if step.queue}
            found = found or {(step.kind, ref) for step in waits for ref in step.nodes}
            found = found or {(step.kind, step.tpu) for step in task.steps if isinstance(step, Redeploy)}
        return {Key(self.scope, kind, ref) for kind, ref in found}

    @property
    def title(self) -> str:
        if self.race_of:
            return f"Race for {self.tasks[0].ref.name}"
        what = self.tasks[0].ref.name if len(self.tasks) == 1 else plural(len(self.tasks), "TPU")
        runs = f"{len(self.sweep)} runs on " if len(self.sweep) > len(self.tasks) else ""
        return f"{self.action.capitalize()} {runs}{what}"

    @property
    def typed_confirmation(self) -> str:
        """What the user must type: the count to destroy several TPUs, or the name to destroy a living one."""
        destroying = [task for task in self.tasks if task.destroys]
        if len(destroying) > 1:
            return str(len(destroying))
        return destroying[0].ref.name if destroying and destroying[0].destroys == "the living" else ""

    def describe(self) -> str:
        lines = [f"{self.title} in project {self.project}"]
        if self.sweep:
            lines += ["", *self._sweep_table(), "", *self._said_once(), "", *self.totals]
        for task in () if self.sweep else self.tasks:
            lines += ["", f"{task.ref}  {task.summary}", *(f"  {line}" for line in task.lines)]
        lines += [f"\nSkipped {skip.ref}: {skip.message} {skip.hint}".rstrip() for skip in self.skipped]
        return "\n".join(lines)

    def _sweep_table(self) -> list[str]:
        variables = list(dict.fromkeys(name for row in self.sweep for name, _ in row.variables))
        places = {task.ref.name: f"{task.ref}  {task.summary}" for task in self.tasks}
        rows = [["RUN", *variables, "TPU"]] + [
            [row.name, *(dict(row.variables).get(name, "") for name in variables), places.get(row.tpu, "any")]
            for row in self.sweep
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        shared = [places[name] for name in places if all(row.tpu != name for row in self.sweep)]
        return [*table, *(["", *shared] if shared else [])]

    def _said_once(self) -> list[str]:
        """What the tasks share, and then whose the rest is."""
        whose: dict[str, list[str]] = {}
        for task in self.tasks:
            for line in task.lines:
                general = re.sub(rf"(?<![\w-]){re.escape(task.ref.name)}(?!\w)", "NAME", line)
                whose.setdefault(general.replace(task.watch.run, "ID"), []).append(task.ref.name)
        return ["For each TPU:"] + [
            f"  {line}" if len(names) >= len(self.tasks) else f"  {line} ({', '.join(names)})"
            for line, names in whose.items()
        ]

    def commands(self) -> str:
        """The same changes for a shell. If gcloud cannot make one of them, none can be pasted by mistake."""
        lines = [line for task in self.tasks for step in task.steps if (line := self._line(step))]
        text = " &&\n".join(lines)
        calls = [call for task in self.tasks for step in task.steps for call in self._calls(step)]
        if missing := ", ".join(dict.fromkeys(name for call in calls for name in call.inexpressible)):
            return shell_comment(
                f"gcloud cannot set {missing}, so these would not rebuild it as it is:\n{text}"
            )
        if any(isinstance(step, Create) and step.race for task in self.tasks for step in task.steps):
            return shell_comment(f"{_NO_RACE_IN_SHELL}\n{text}")
        updates = [step for task in self.tasks for step in task.steps if isinstance(step, Update)]
        if any(step.change.edit != step.edit for step in updates):
            return shell_comment(f"Put the secret in place of {HIDDEN} first:\n{text}")
        return text

    def script(self) -> str:
        return f"#!/bin/sh\nset -e\n{shell_comment(self.describe())}\n\n{self.commands()}".rstrip()

    def command(self, step: Step) -> str:
        is_race = isinstance(step, Create) and step.race
        return shell_comment(f"{_NO_RACE_IN_SHELL}\n{self._line(step)}") if is_race else self._line(step)

    def _line(self, step: Step) -> str:
        if isinstance(step, RunCommand):
            variables = (f"{name}={value}" for name, value in tpu_variables(self.project, step.tpu).items())
            return shell_line(["env", *variables, "sh", "-c", step.command])
        choices = [
            [shell_line(call.argv) for call in gcloud_lines(change, self.project)]
            for change in changes_of(step)
        ]
        if isinstance(step, Create) and step.race:
            by_zone: dict[str, list[str]] = {}
            for spec, lines in zip(step.specs, choices, strict=True):
                by_zone.setdefault(spec.zone, []).append(_grouped(lines, "&&"))
            return "\n".join(f"{_grouped(types, '||')} &" for types in by_zone.values()) + "\nwait"
        if len(choices) > 1:
            return _grouped([_grouped(lines, "&&") for lines in choices], "||")
        return " &&\n".join(line for lines in choices for line in lines)

    def _calls(self, step: Step) -> list[Gcloud]:
        return [call for change in changes_of(step) for call in gcloud_lines(change, self.project)]


def _grouped(commands: list[str], operator: str) -> str:
    return "{ " + f" {operator}\n".join(commands) + "; }" if len(commands) > 1 else commands[0]


def own_command(verb: str, ref: Ref, project: str) -> str:
    """A tpu-tui command that means the same whatever the settings are by then."""
    return shell_line(["tpu-tui", verb, str(ref), f"--project={project}"])


def restore_command(spec: Spec, project: str) -> str:
    """It names the kind, since a node and a queued resource of one name can both have saved settings."""
    return f"{own_command('restore', spec.ref, project)} --kind={spec.kind}"
