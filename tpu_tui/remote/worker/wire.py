"""The frames that cross the agent's channel: two lengths, a JSON message, then raw bytes."""

from __future__ import annotations

import json
import struct
from typing import Any

LENGTHS = struct.Struct(">IQ")
# Whatever the login shell prints before this line is not ours.
GREETING = b"\ntpu-tui agent ready\n"


class Problem(Exception):
    """A failure whose text is written for the user."""


def head(message: dict[str, Any], payload_size: int) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return LENGTHS.pack(len(text), payload_size) + text
