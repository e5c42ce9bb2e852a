"""Dataclasses to JSON and back, led by their annotations. Class and field names are part of the format."""

import dataclasses
import enum
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tpu_tui.storage import damaged, read_record
from tpu_tui.text import one_line

T = TypeVar("T")
_Decoder = Callable[[Any], Any]
_LARGEST = 10**11  # as a time, still a year that datetime can show


class Misshapen(ValueError):
    """JSON that is not what the annotations call for."""


def harmless(value: Any) -> Any:
    """For JSON that other people wrote: text is made safe to print, and numbers must be in range."""
    if isinstance(value, Mapping):
        return {one_line(key): harmless(item) for key, item in value.items()}
    if isinstance(value, list):
        return [harmless(item) for item in value]
    if isinstance(value, int | float) and not 0 <= value < _LARGEST:
        raise Misshapen(value)
    return one_line(value) if isinstance(value, str) else value


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(map(encode, value))
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def decode(wanted: type[T], data: Any) -> T:
    """Raises Misshapen. A missing field takes its default, so that older records open; None stays None."""
    return typing.cast(T, None if data is None else _decoder(typing.cast(Any, wanted))(data))


def check(wanted: Any, data: Any) -> None:
    """Raises Misshapen unless `data` is what `wanted` calls for."""
    _decoder(wanted)(data)


def read(wanted: type[T], path: Path, version: int) -> T:
    """A file that `write_record` wrote. One that is cut, newer or misshapen raises an error that names it."""
    try:
        return decode(wanted, read_record(path, version))
    except Misshapen as error:
        raise damaged(path) from error


@cache
def _decoder(wanted: Any) -> _Decoder:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if wanted is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        return _one_of(arguments)
    if origin is typing.Literal:
        return lambda data: _require(data, data in arguments)
    if origin is tuple and ... not in arguments:
        return _row(lambda *items: items, arguments, len(arguments))
    if origin in (tuple, list, frozenset):
        item = _decoder(arguments[0])
        return lambda data: origin(map(item, _require(data, type(data) is list)))
    if origin in (dict, Mapping):
        value = _decoder(arguments[1])
        return lambda data: {k: value(v) for k, v in _require(data, type(data) is dict).items()}
    if dataclasses.is_dataclass(wanted):
        return _record(wanted)
    if hasattr(wanted, "_fields"):
        required = len(wanted._fields) - len(wanted._field_defaults)
        return _row(wanted, tuple(typing.get_type_hints(wanted).values()), required)
    if issubclass(wanted, enum.Enum):
        return lambda data: wanted(_require(data, data in [member.value for member in wanted]))
    if wanted is Path:
        return lambda data: Path(_require(data, type(data) is str))
    accepted = (int, float) if wanted is float else (wanted,)
    return lambda data: _require(data, type(data) in accepted)


def _one_of(options: tuple[Any, ...]) -> _Decoder:
    records = {each.__name__: each for each in options if hasattr(each, "__dataclass_fields__")}

    def decode_choice(data: Any) -> Any:
        if type(data) is dict and (named := records.get(str(data.get("type")))):
            return _decoder(named)(data)
        for option in options:
            if len(records) == 1 or option not in records.values():  # several are told apart only by name
                try:
                    return _decoder(option)(data)
                except Misshapen:
                    continue
        raise Misshapen(f"{data!r:.100}")

    return decode_choice


def _record(record: Any) -> _Decoder:
    hints = typing.get_type_hints(record)
    fields = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(record)}

    def decode_record(data: Any) -> Any:
        _require(data, type(data) is dict and data.keys() - fields.keys() <= {"type"})
        values = {name: fields[name](item) for name, item in data.items() if name in fields}
        try:
            return record(**values)
        except TypeError as error:  # a field that has no default is missing
            raise Misshapen(str(error)) from error

    return decode_record


def _row(build: Callable[..., Any], kinds: tuple[Any, ...], required: int) -> _Decoder:
    columns = [_decoder(kind) for kind in kinds]

    def decode_row(data: Any) -> Any:
        _require(data, type(data) is list and required <= len(data) <= len(columns))
        return build(*(column(item) for column, item in zip(columns, data, strict=False)))

    return decode_row


def _require(data: Any, holds: bool) -> Any:
    if not holds:
        raise Misshapen(f"{data!r:.100}")
    return data
