"""From what a user asks of an update, by flag or form, to an edit that is checked as far as text allows."""

from dataclasses import dataclass

from tpu_tui.cloud.edit import Edit
from tpu_tui.errors import BadInput
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_list, parse_map
from tpu_tui.ops.planning.tpu_values import checked_description, checked_labels, checked_metadata, parse_disk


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
