"""Checking a reply against its shape, and what one read showed."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from tpu_tui.model import Json, Tpu

# Checking a JSON reply against the shape that is due, and reading it as a protobuf message reads.
#
# A shape is `str`, `bool`, a function such as `integer`, `[shape]` for a list, or a dict of fields.
# As in protobuf, an absent field reads as empty, and fields that the shape does not name are let through.


Shape = Mapping[str, Any]


class WrongShape(Exception):
    """A reply that is no answer to what was asked. Its text never quotes a value, which could be secret."""


class Message(SimpleNamespace):
    """Checked fields, under their snake_case names."""

    def HasField(self, name: str) -> bool:
        return name in self.given_fields


def parse(reply: Json, shape: Shape, *, may_be_empty: bool = False) -> Message:
    recognised = any(reply.get(field) is not None for field in shape)
    if not recognised and (reply or not may_be_empty):
        raise WrongShape("it has none of the fields that are due")
    return _message(reply, shape)


def integer(value: Any) -> int:
    """64-bit numbers come as text."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        return int(value)
    return int(_read_plain(value, int))


def enum(value: Any) -> int | str:
    """A name or a number, whichever was sent."""
    return value if isinstance(value, str) else int(_read_plain(value, int))


def timestamp(value: Any) -> Message:
    if value is None:
        return Message(seconds=0, nanos=0)
    parts = re.fullmatch(r"(.{19})(?:\.([0-9]{1,9}))?(Z|[+-][0-9:]{5})", _read_plain(value, str))
    if not parts:
        raise WrongShape("is not a time")
    try:
        seconds = int(datetime.fromisoformat(parts[1] + parts[3]).timestamp())
    except ValueError as error:
        raise WrongShape("is not a time") from error
    return Message(seconds=seconds, nanos=int((parts[2] or "").ljust(9, "0")))


def map_of(shape: Any) -> Callable[[Any], Json]:
    def read_map(value: Any) -> Json:
        entries = _read_plain(value, dict)
        if None in entries.values():
            raise WrongShape("holds a null")
        return {key: _read(item, shape) for key, item in entries.items()}

    return read_map


def _read(value: Any, shape: Any) -> Any:
    if isinstance(shape, dict):
        return _message(_read_plain(value, dict), shape)
    if isinstance(shape, list):
        items = _read_plain(value, list)
        if None in items:
            raise WrongShape("holds a null")
        return [_read(item, shape[0]) for item in items]
    if isinstance(shape, type):
        return _read_plain(value, shape)
    return shape(value)


def _read_plain(value: Any, kind: type) -> Any:
    if value is None:
        return kind()
    if type(value) is not kind:
        raise WrongShape("is of the wrong type")
    return value


def _message(data: Json, shape: Shape) -> Message:
    fields = {}
    for name, field_shape in shape.items():
        if name in data and data[name] is None:
            del data[name]  # null means absent, also to those who read the JSON itself
        try:
            fields[snake_case(name)] = _read(data.get(name), field_shape)
        except WrongShape as error:
            raise WrongShape(f"{name} {error}") from None
    return Message(given_fields={snake_case(name) for name in shape if name in data}, **fields)


@cache
def snake_case(name: str) -> str:
    return re.sub("([A-Z])", r"_\1", name).lower()


# One resource as one read showed it.


class Reading(NamedTuple):
    tpu: Tpu
    raw: Json  # the API's own JSON, with every field


class Particulars(NamedTuple):
    """What only a full read shows of a TPU, as labels and values."""

    settings: dict[str, str]
    sections: dict[str, list[tuple[str, str]]]
