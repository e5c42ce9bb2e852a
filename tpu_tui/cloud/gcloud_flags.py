"""Writing a request's fields as gcloud flags. A flag takes its field out, so what remains has no flag."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tpu_tui.model import Json


class Gcloud(NamedTuple):
    argv: list[str]
    inexpressible: list[str]  # the request's fields that no gcloud flag can set


def value_flag(source: Json, key: str, flag: str) -> Iterator[str]:
    if value := source.pop(key, None):
        yield f"{flag}={value}"


def list_flag(flag: str, items: Iterable[str]) -> Iterator[str]:
    if values := list(items):
        yield f"{flag}={list_syntax(values)}"


def list_syntax(values: Sequence[str]) -> str:
    """gcloud splits on commas even inside quotes, unless `^SEPARATOR^` comes first."""
    text = "".join(values)
    if "," not in text and not text.startswith("^"):
        return ",".join(values)
    # No end of a numbered separator is also its start, so it cannot form across a value's edge.
    candidates = (*";|#~", *(f"<{number}>" for number in range(len(text))))
    separator = next(candidate for candidate in candidates if candidate not in text)
    return f"^{separator}^{separator.join(values)}"


def field_paths(value: Any, path: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from field_paths(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        yield from dict.fromkeys(found for item in value for found in field_paths(item, path))
    elif value:
        yield path
