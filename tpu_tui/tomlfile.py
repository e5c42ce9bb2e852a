"""Reading the TOML that people write: settings and recipes."""

import codecs
import os
import re
import reprlib
import sys
import tomllib
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tpu_tui.errors import BadInput
from tpu_tui.text import suggestion

FORMAT = 1
MAX_BYTES = 1_000_000
MAX_KEY_PARTS = 32  # tomllib's time and memory grow with the square of this
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_KEY_PARTS}}}", re.MULTILINE)
_TYPE_WORDS: dict[Any, str] = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple[str, ...]: 'a list of text, like ["a", "b"]',
    dict[str, str]: 'a table of text, like { key = "value" }',
    dict: "a table",
    list: "a list",
}


def is_absent(path: Path) -> bool:
    """A file out of reach is not absent: going on without it could mean another project or login."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:
        return False
    return False


def read_text(path: Path) -> str:
    """The file's text with plain line ends, whatever mark and line ends its editor saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path and its mode.") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is over 1 MB.", "Check that it is the right file.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8.", "Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """The file's table, less its optional `format` version."""
    text = read_text(path)
    if long_key := _LONG_KEY.search(text):
        line = text.count("\n", 0, long_key.start()) + 1
        message = f"{path}, line {line}: a key has over {MAX_KEY_PARTS} dotted parts."
        raise BadInput(message, "Check that it is the right file.")
    try:
        table = tomllib.loads(text)
        repr(table)  # a number too long to print fails here, and not in a message about it
    except (ValueError, RecursionError) as error:
        hint = f"{_lookalike(text, str(error))}Fix the file; it was not changed."
        raise BadInput(f"{path} is not valid TOML: {error}.", hint) from error
    if checked(table.pop("format", FORMAT), int, f"{path}: format") > FORMAT:
        raise BadInput(f"{path} is in a newer format.", "Upgrade tpu-tui to read it.")
    return table


def _lookalike(text: str, error: str) -> str:
    """Names a pasted no-break space or curly quote, which the eye takes for the plain one."""
    if at := re.search(r"line (\d+), column (\d+)\)$", error):
        found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
        if not found.isascii():
            return f"The character there is {unicodedata.name(found, ascii(found))}. "
    return ""


def known_key(key: str, known: Collection[str], where: str) -> str:
    """`key` as `known` spells it: letter case, and `-` for `_`, make no difference."""
    spelled = key.strip().lower().replace("-", "_")
    if spelled not in known:
        hint = suggestion(spelled, known) or f"The keys are: {', '.join(known)}."
        raise BadInput(f"{where}: unknown key {key!r:.200}.", hint.strip())
    return spelled


def checked_table(table: Any, types: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`table` with every key known and every value of the type that `types` gives for it."""
    result: dict[str, Any] = {}
    for written, value in checked(table, dict, where).items():
        key = known_key(written, types, where)
        if key in result:
            raise BadInput(f"{where}: {key} is set twice.", "Keep one of them.")
        result[key] = checked(value, types[key], f"{where}: {key}")
    return result


def checked(value: Any, wanted: Any, where: str) -> Any:
    """`value` as the type `wanted`: one of those in `_TYPE_WORDS`, or `Any`."""
    if wanted is Any or (type(value) is wanted and wanted is not float):
        return value
    if wanted is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return float(value)
    if wanted == tuple[str, ...] and isinstance(value, list) and all(isinstance(v, str) for v in value):
        return tuple(value)
    if wanted == dict[str, str] and isinstance(value, dict) and all(type(v) is str for v in value.values()):
        return value
    shown = reprlib.repr(value) if isinstance(value, dict | list) else repr(value)  # it may be very deep
    raise BadInput(f"{where} cannot be {shown:.200}.", f"It must be {_TYPE_WORDS[wanted]}.")


def one_of(value: str, choices: Collection[str], where: str) -> str:
    spelled = value.strip().lower().replace("_", "-")
    if spelled not in choices:
        hint = f"{suggestion(spelled, choices)}It must be one of: {', '.join(choices)}."
        raise BadInput(f"{where} cannot be {value!r:.200}.", hint)
    return spelled
