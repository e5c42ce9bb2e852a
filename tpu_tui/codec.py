"""Frozen dataclasses to JSON and back, led by their annotations. A field's name is part of the format."""

import dataclasses
import types
import typing
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_hints = cache(typing.get_type_hints)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return [encode(item) for item in value] if isinstance(value, tuple) else value


def decode(wanted: type[T], data: Any) -> T:
    """A field that the data lacks takes its default, so records from older releases still open."""
    return typing.cast(T, _decode(wanted, data))


def _decode(wanted: Any, data: Any) -> Any:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if data is None:
        return None
    if origin in (types.UnionType, typing.Union) and isinstance(data, dict):
        return _decode({option.__name__: option for option in arguments}[data["type"]], data)
    if origin is tuple:
        return tuple(_decode(arguments[0], item) for item in data)
    if isinstance(wanted, type) and dataclasses.is_dataclass(wanted):
        hints = _hints(wanted)
        return wanted(**{name: _decode(hints[name], item) for name, item in data.items() if name != "type"})
    return wanted(*data) if hasattr(wanted, "_fields") else data
