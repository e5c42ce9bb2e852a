"""Turning a worker's bytes into lines that are safe to show."""

import re

from tpu_tui.text import printable

MAX_LINE = 16_384
CUT_MARK = " … [line cut]"
RESET = "\x1b[0m"
_COLOUR = re.compile(r"(\x1b\[[0-9;:]{0,64}m)")
_ESCAPE = re.compile(
    r"(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x9c]*(?:\x07|\x9c|\x1b\\)?"  # titles, links, clipboard
    r"|(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]?"  # cursor movement and modes
    r"|\x1b[ -/]*[0-~]?"
    r"|[\x00\x07\x08\x0e\x0f]"
)


def clean(raw: bytes) -> str:
    """One line as a terminal would leave it, with colours as its only escapes."""
    raw = _last_drawn(raw)
    text = raw[:MAX_LINE].decode(errors="replace")
    if not text.isprintable():
        parts = _COLOUR.split(text)
        parts[::2] = [printable(_ESCAPE.sub("", part)) if part else "" for part in parts[::2]]
        text = "".join(parts)
    return text + CUT_MARK if len(raw) > MAX_LINE else text


def plain(text: str) -> str:
    """A cleaned line without its colours."""
    return _COLOUR.sub("", text) if "\x1b" in text else text


def mentions(text: str, search: str) -> bool:
    """In any letter case, and across colours."""
    return search.lower() in plain(text).lower()


def split(pending: bytes, chunk: bytes) -> tuple[list[str], bytes]:
    """The lines that `chunk` completes, and what is pending after it, which stays small."""
    block, newline, rest = (pending + chunk).rpartition(b"\n")
    return _clean_block(block) if newline else [], _last_drawn(rest) + (
        b"\r" if rest.endswith(b"\r") else b""
    )


def _clean_block(block: bytes) -> list[str]:
    """Most output needs no cleaning, and checking it in bulk is several times faster."""
    raw, text = block.split(b"\n"), block.decode(errors="replace")
    if max(map(len, raw)) <= MAX_LINE and plain(text).replace("\n", "").isprintable():
        return text.split("\n")
    return list(map(clean, raw))


def _last_drawn(raw: bytes) -> bytes:
    """A carriage return starts the line again, as progress bars intend."""
    return raw.rstrip(b"\r").rpartition(b"\r")[2][: MAX_LINE + 1]
