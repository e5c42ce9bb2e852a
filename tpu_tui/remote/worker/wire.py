"""The frames that cross the agent's channel: two lengths, a JSON message, then raw bytes."""

from __future__ import annotations

import json
import struct
from typing import Any, Callable, Iterator

LENGTHS = struct.Struct(">IQ")
# Whatever the login shell prints before this line is not ours.
GREETING = b"\ntpu-tui agent ready\n"
PIECE = 1 << 18  # how much of a file is in memory at once


class Problem(Exception):
    """A failure whose text is written for the user."""


class Payload:
    """A frame's raw bytes, read as they are needed, since they may not fit in memory."""

    def __init__(self, read: Callable[[int], bytes | bytearray], size: int) -> None:
        self._read, self._left = read, size

    def take(self, size: int) -> Iterator[bytes]:
        """The next `size` bytes, in pieces."""
        while size:
            piece = bytes(self._read(min(size, PIECE)))
            size -= len(piece)
            self._left -= len(piece)
            yield piece

    def discard(self) -> None:
        """Skip what a failed call left unread, so that the next frame can be found."""
        for _ in self.take(self._left):
            pass


def head(message: dict[str, Any], payload_size: int) -> bytes:
    text = json.dumps(message, separators=(",", ":")).encode()
    return LENGTHS.pack(len(text), payload_size) + text


def frames(data: bytes) -> Iterator[tuple[dict[str, Any], memoryview]]:
    """The whole frames that lie end to end in `data`."""
    view = memoryview(data)
    while view:
        message_size, payload_size = LENGTHS.unpack_from(view)
        start = LENGTHS.size + message_size
        yield json.loads(bytes(view[LENGTHS.size : start])), view[start : start + payload_size]
        view = view[start + payload_size :]
