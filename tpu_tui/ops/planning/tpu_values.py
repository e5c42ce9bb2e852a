"""Google's rules for the settings that both a create and an update can give."""

import re
from collections.abc import Mapping

from tpu_tui.cloud.changes import DataDisk
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption, parse_map
from tpu_tui.tomlfile import one_of

MAX_METADATA_VALUE = 256 * 1024  # Compute Engine's limit, in bytes
_MOST_LABELS = 64


def checked_labels(labels: Mapping[str, str], option: str) -> Mapping[str, str]:
    for key, value in labels.items():
        pair = f"{key}={value}"
        if not re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", pair) or pair != pair.lower():
            hint = "Use lower-case letters, digits, _ and -, 63 at most; a key starts with a letter."
            raise BadCreateOption(option, f"{pair!r} cannot be a label.", hint)
    require_few_labels(labels, option)
    return labels


def require_few_labels(labels: Mapping[str, str], option: str) -> None:
    if len(labels) > _MOST_LABELS:
        message = f"That makes {len(labels)} labels, and a TPU can have {_MOST_LABELS}."
        raise BadCreateOption(option, message, "Remove some.")


def checked_metadata(metadata: Mapping[str, str], option: str) -> Mapping[str, str]:
    for key, value in metadata.items():
        if not re.fullmatch(r"[\w-]{1,128}", key, re.ASCII):
            hint = "Use letters, digits, _ and -, 128 at most. For commas in a value, start with ^;^"
            raise BadCreateOption(option, f"{key[:40]!r} cannot be a metadata key.", hint)
        if len(value.encode(errors="replace")) > MAX_METADATA_VALUE:
            raise BadCreateOption(option, f"The value of {key} is over 256 KB.", "Shorten it.")
    return metadata


def checked_description(text: str) -> str:
    if len(text) > 512:
        raise BadCreateOption("description", "The description is over 512 characters.", "Shorten it.")
    return text


def parse_disk(text: str, option: str) -> DataDisk:
    disk = parse_map(text, option)
    if not disk.get("source") or disk.keys() - {"source", "mode"}:
        hint = "Write it as source=...[,mode=...]"
        raise BadCreateOption(option, f"{text!r} does not describe a disk.", hint)
    mode = one_of(disk.get("mode", "read-write"), ("read-write", "read-only"), "A data disk's mode")
    return DataDisk(disk["source"], read_only=mode == "read-only")
