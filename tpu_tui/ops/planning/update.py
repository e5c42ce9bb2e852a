"""Planning an edit of a TPU."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tpu_tui.cloud.changes import DataDisk, Edit, Editable, same_disk, why_not_update
from tpu_tui.cloud.trace import HIDDEN, must_be_hidden
from tpu_tui.errors import BadInput, CloudError, Failure, Refused
from tpu_tui.model import Tpu, split_type
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_list, parse_map
from tpu_tui.ops.planning.planner import Planner, Subject, by_resource, claims_of, summary_of
from tpu_tui.ops.planning.tpu_values import (
    checked_description,
    checked_labels,
    checked_metadata,
    parse_disk,
    require_few_labels,
)
from tpu_tui.ops.records.plan import Plan, Target, Task, Update
from tpu_tui.ops.session import Session
from tpu_tui.text import one_line, plural

# From what a user asks of an update, by flag or form, to an edit that is checked as far as text allows.


@dataclass(frozen=True)
class UpdateOptions:
    """In gcloud's syntax, and under its names."""

    update_labels: tuple[str, ...] = ()
    remove_labels: tuple[str, ...] = ()
    update_metadata: tuple[str, ...] = ()
    remove_metadata: tuple[str, ...] = ()
    description: str | None = None
    attach_disk: tuple[str, ...] = ()
    detach_disk: tuple[str, ...] = ()


def edit_of(options: UpdateOptions) -> Edit:
    labels = checked_labels(_merged(options.update_labels, "update_labels"), "update_labels")
    metadata = checked_metadata(_merged(options.update_metadata, "update_metadata"), "update_metadata")
    if options.description is not None:
        checked_description(options.description)
    edit = Edit(
        labels=labels,
        remove_labels=_keys(options.remove_labels, "remove_labels"),
        metadata=metadata,
        remove_metadata=_keys(options.remove_metadata, "remove_metadata"),
        description=options.description,
        attach=tuple(parse_disk(text, "attach_disk") for text in options.attach_disk),
        detach=tuple(dict.fromkeys(source.strip() for source in options.detach_disk)),
    )
    for key, changed, removed in (
        ("remove_labels", labels, edit.remove_labels),
        ("remove_metadata", metadata, edit.remove_metadata),
    ):
        if both := [name for name in removed if name in changed]:
            raise BadCreateOption(key, f"{both[0]!r} is both set and removed.", "Keep one of them.")
    if not edit.parts:
        raise BadInput("Nothing to change is given.", "Add a flag such as --update-labels team=ml.")
    return edit


def _merged(texts: tuple[str, ...], key: str) -> dict[str, str]:
    return {name: value for text in texts for name, value in parse_map(text, key).items()}


def _keys(texts: tuple[str, ...], option: str) -> tuple[str, ...]:
    keys = tuple(dict.fromkeys(key.strip() for text in texts for key in parse_list(text) if key.strip()))
    if any("=" in key for key in keys):
        raise BadCreateOption(option, "What is to be removed is named by its key alone.", "Leave out =VALUE.")
    return keys


# Which disks Google lets a TPU attach and detach. gcloud checks almost none of this.


_PATH = re.compile(
    r"(?:(?:https://[\w.]+/compute/\w+/)?projects/(?P<project>[\w.:-]+)/zones/(?P<zone>[\w-]+)/disks/)?"
    r"(?P<name>[a-z][a-z0-9-]{0,62})"
)
_TYPES_TAKEN = {"v2": "pd-balanced", "v3": "pd-balanced", "v4": "pd-balanced", "v6e": "hyperdisk"}


def with_exact_disks(edit: Edit, tpu: Tpu, now: Editable) -> Edit:
    """The edit with each disk under its full path. It raises for one that cannot be attached or detached."""
    detach = tuple(dict.fromkeys(_attached_path(source, tpu, now) for source in edit.detach))
    present = [disk.source for disk in now.disks if disk.source not in detach]
    attach = []
    for disk in edit.attach:
        path = _full_path(disk.source, tpu)
        if any(same_disk(path, other) for other in present):
            hint = "To change its mode, detach it in the same command."
            raise BadInput(f"{tpu.name} would have {disk_name(path)} attached twice.", hint)
        if tpu.worker_count > 1 and not disk.read_only:
            message = f"{tpu.name} has {tpu.worker_count} workers, so it can only attach a disk read-only."
            raise BadInput(message, "Add mode=read-only.")
        present.append(path)
        attach.append(disk._replace(source=path))
    return replace(edit, attach=tuple(attach), detach=detach)


def type_notes(session: Session, tpu: Tpu, disk: DataDisk) -> list[str]:
    """It raises for a disk of a type that does not fit. One that cannot be read is left to Google."""
    name, family = disk_name(disk.source), split_type(tpu.accelerator_type)[0]
    try:
        disk_type = session.cloud.disk_type(disk.source)
    except CloudError as error:
        return [f"Compute Engine shows no disk named {name}."] if error.kind is Failure.NOT_FOUND else []
    taken = _TYPES_TAKEN.get(family, "")
    if disk_type and not disk_type.startswith(taken):
        message = f"{name} is a {disk_type} disk, and {family} takes only {taken}."
        raise BadInput(message, f"Make a {taken} disk from a snapshot of it.")
    if disk_type == "hyperdisk-balanced" and disk.read_only:
        message = f"{name} is a hyperdisk-balanced disk, which cannot be attached read-only."
        raise BadInput(message, "Use a hyperdisk-ml disk, or attach it read-write to a single host.")
    return []


def disk_name(path: str) -> str:
    return path.rpartition("/")[2]


def _full_path(source: str, tpu: Tpu) -> str:
    if not (match := _PATH.fullmatch(source.strip())):
        hint = "Give its name, or projects/PROJECT/zones/ZONE/disks/NAME."
        raise BadInput(f"{source!r} does not name a disk.", hint)
    if match["zone"] not in (None, tpu.zone):
        message = f"The disk {match['name']} is in {match['zone']}, and {tpu.name} is in {tpu.zone}."
        raise BadInput(message, "A TPU can only attach a disk of its own zone.")
    return f"projects/{match['project'] or tpu.project}/zones/{tpu.zone}/disks/{match['name']}"


def _attached_path(source: str, tpu: Tpu, now: Editable) -> str:
    """As it is stored, which is what gcloud needs."""
    exact = any(disk.source == source for disk in now.disks)
    if found := now.disk(source if exact else _full_path(source, tpu)):
        return found.source
    names = ", ".join(disk_name(disk.source) for disk in now.disks)
    hint = f"Its disks: {names}." if names else "It has no data disk."
    raise BadInput(f"{disk_name(source)} is not attached to {tpu.name}.", hint)


# Planning an edit of labels, metadata, description and data disks, from a fresh read.


_LONGEST_SHOWN = 60


def plan_update(planner: Planner, tpus: Sequence[Tpu], edit: Edit) -> Plan:
    """A TPU that is already as asked gets no task."""
    plan = planner.plan("update", by_resource(tpus), lambda rows: _task(planner, rows, edit))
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
