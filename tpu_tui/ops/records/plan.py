"""A frozen plan has three readers: the dialog shows it, --dry-run prints it, the runner runs it."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from tpu_tui.cloud.change import Change
from tpu_tui.cloud.gcloud_flags import Gcloud
from tpu_tui.cloud.secrecy import HIDDEN
from tpu_tui.cloud.source import Spec
from tpu_tui.cloud.sources import gcloud_lines
from tpu_tui.model import Key, Ref, Requester, Scope, tpu_variables
from tpu_tui.ops.records.steps import (
    CallOff,
    Create,
    Delete,
    Redeploy,
    RunCommand,
    Save,
    Step,
    Update,
    WaitReady,
    Watch,
    changes_of,
    specs_of,
    unlabelled,
)
from tpu_tui.settings import Endpoints
from tpu_tui.text import plural, shell_comment, shell_line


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

    @property
    def creates(self) -> tuple[Spec, ...]:
        """What it creates: one spec for each zone that it may try."""
        return next((step.specs for step in self.steps if isinstance(step, Create)), ())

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
        what = self.tasks[0].ref.name if len(self.tasks) == 1 else plural(len(self.tasks), "TPU")
        return f"{self.action.capitalize()} {what}"

    @property
    def typed_confirmation(self) -> str:
        """What the user must type: the count to destroy several TPUs, or the name to destroy a living one."""
        destroying = [task for task in self.tasks if task.destroys]
        if len(destroying) > 1:
            return str(len(destroying))
        return destroying[0].ref.name if destroying and destroying[0].destroys == "the living" else ""

    def describe(self) -> str:
        lines = [f"{self.title} in project {self.project}"]
        for task in self.tasks:
            lines += ["", f"{task.ref}  {task.summary}"]
            lines += [f"  {number}. {step.title}" for number, step in enumerate(task.steps, 1)]
            lines += [f"  Note: {note}" for note in task.notes]
            lines += [f"  Lost: {loss}" for loss in task.losses]
            lines += [f"  Overridden: {override}" for override in task.overrides]
        lines += [f"\nSkipped {skip.ref}: {skip.message} {skip.hint}".rstrip() for skip in self.skipped]
        return "\n".join(lines)

    def commands(self) -> str:
        """The same changes for a shell. If gcloud cannot make one of them, none can be pasted by mistake."""
        lines = [line for task in self.tasks for step in task.steps if (line := self.command(step))]
        text = " &&\n".join(lines)
        calls = [call for task in self.tasks for step in task.steps for call in self._calls(step)]
        if missing := ", ".join(dict.fromkeys(name for call in calls for name in call.inexpressible)):
            return shell_comment(
                f"gcloud cannot set {missing}, so these would not rebuild it as it is:\n{text}"
            )
        updates = [step for task in self.tasks for step in task.steps if isinstance(step, Update)]
        if any(step.change.edit != step.edit for step in updates):
            return shell_comment(f"Put the secret in place of {HIDDEN} first:\n{text}")
        return text

    def script(self) -> str:
        return f"#!/bin/sh\nset -e\n{shell_comment(self.describe())}\n\n{self.commands()}".rstrip()

    def command(self, step: Step) -> str:
        if isinstance(step, RunCommand):
            variables = (f"{name}={value}" for name, value in tpu_variables(self.project, step.tpu).items())
            return shell_line(["env", *variables, "sh", "-c", step.command])
        choices = [
            [shell_line(call.argv) for call in gcloud_lines(change, self.project)]
            for change in changes_of(step)
        ]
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
