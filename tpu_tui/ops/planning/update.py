"""Planning an edit of labels, metadata, description and data disks, from a fresh read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tpu_tui.cloud.edit import Edit, Editable, why_not_update
from tpu_tui.cloud.secrecy import HIDDEN, must_be_hidden
from tpu_tui.errors import Refused
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.planner import Planner, claims_of, summary_of
from tpu_tui.ops.planning.subject import Subject, by_owner
from tpu_tui.ops.planning.tpu_values import require_few_labels
from tpu_tui.ops.planning.update_disks import disk_name, type_notes, with_exact_disks
from tpu_tui.ops.records.plan import Plan, Task
from tpu_tui.ops.records.steps import Target, Update
from tpu_tui.text import one_line, plural

_LONGEST_SHOWN = 60


def plan_update(planner: Planner, tpus: Sequence[Tpu], edit: Edit) -> Plan:
    """A TPU that is already as asked gets no task."""
    plan = planner.plan("update", by_owner(tpus), lambda rows: _task(planner, rows, edit))
    return replace(plan, tasks=tuple(task for task in plan.tasks if task.steps))


def _task(planner: Planner, rows: list[Tpu], edit: Edit) -> Task:
    rows[0].require_unmanaged()
    subject = planner.subject(rows)
    _require_editable(planner, subject, edit)
    source, spec = planner.session.source(subject.target.kind), subject.spec
    steps: list[Update] = []
    notes: list[str] = []
    losses: list[str] = []
    for node in subject.nodes:
        tpu, holders = node.tpu, source.editable(node)
        require_few_labels(edit.labels_after(holders[0].labels), "update_labels")
        exact = with_exact_disks(edit, tpu, holders[0])
        left = replace(exact.left_for(holders), attach=exact.attach)  # one may be detached first
        target = Target(tpu.kind, tpu.ref, tpu.id)
        vms = tuple(worker.name for worker in tpu.workers if worker.name)
        for part in _commands(left):
            spec = spec.edited(part)
            steps.append(Update(target, part, spec, subject.target.id, vms=vms))
        notes += differences(left, holders[0])
        notes += [note for disk in left.attach for note in type_notes(planner.session, tpu, disk)]
        losses += [f"Unwritten data on {disk_name(path)}, if it is still mounted." for path in left.detach]
    if edit.attach:
        notes.append("Attaching a disk does not mount it.")
    shown = subject.shown
    return Task(
        shown.ref,
        summary_of(spec, shown.state),
        tuple(steps),
        claims_of([spec]),
        tuple(dict.fromkeys(notes)),
        tuple(dict.fromkeys(losses)),
    )


def _require_editable(planner: Planner, subject: Subject, edit: Edit) -> None:
    owner = subject.resource.tpu
    for tpu in (owner, *(node.tpu for node in subject.nodes)):
        tpu.require_unmanaged()
        if reason := why_not_update(tpu):
            raise Refused(f"Cannot update {tpu.name}: {reason}.", "Update it once it is up.")
    if not subject.nodes:
        raise Refused(f"{owner.name} has no TPU to update yet.", "Update it once it is up.")
    if others := set(edit.parts) - set(planner.session.source(owner.kind).editable_parts):
        what = " or ".join(sorted(others))
        message = f"In Compute Engine, tpu-tui cannot change the {what} of {owner.name}."
        raise Refused(message, "Use: gcloud compute instances")
    if "disks" in edit.parts and any(each.startswith("dataDisks.") for each in subject.spec.unsupported):
        message = f"{owner.name} has a disk on only some of its workers, and this would undo that."
        raise Refused(message, "Use: gcloud alpha compute tpus tpu-vm attach-disk, or detach-disk")


def _commands(edit: Edit) -> list[Edit]:
    """As gcloud needs it: each disk by itself, and the rest together."""
    parts = [
        replace(edit, attach=(), detach=()),
        *(Edit(detach=(source,)) for source in edit.detach),
        *(Edit(attach=(disk,)) for disk in edit.attach),
    ]
    return [part for part in parts if part.parts]


def differences(edit: Edit, now: Editable) -> list[str]:
    """One line for each thing that changes, with no secret and no whole script."""
    old_metadata = {key: shown_value(key, value) for key, value in now.metadata.items()}
    new_metadata = {key: shown_value(key, value) for key, value in edit.metadata.items()}
    lines = [
        *_map_lines("label", now.labels, edit.labels, edit.remove_labels),
        *_map_lines("metadata", old_metadata, new_metadata, edit.remove_metadata),
    ]
    if edit.description is not None:
        lines.append(f'~ description: "{one_line(now.description)}" → "{one_line(edit.description)}"')
    lines += [f"- disk {disk_name(source)}" for source in edit.detach]
    for disk in edit.attach:
        lines.append(f"+ disk {disk_name(disk.source)}, {'read-only' if disk.read_only else 'read-write'}")
    return lines


def shown_value(key: str, value: str) -> str:
    if "\n" in value.strip():
        return f"<{plural(len(value.splitlines()), 'line')}>"
    if must_be_hidden(key, value):
        return HIDDEN
    return one_line(value) if len(value) <= _LONGEST_SHOWN else f"<{len(value)} characters>"


def _map_lines(
    what: str, old: Mapping[str, str], changed: Mapping[str, str], removed: Sequence[str]
) -> Iterator[str]:
    for key, value in changed.items():
        yield f"~ {what} {key}: {old[key]} → {value}" if key in old else f"+ {what} {key}={value}"
    for key in removed:
        yield f"- {what} {key}={old.get(key, '')}"
