"""Taking the values of secrets out of a command's output, before it is stored or sent."""

from __future__ import annotations

import json
import re
from typing import Mapping, Sequence

MASK = b"***"
SHORTEST = 6  # a shorter value turns up by chance, so it is masked only after its name


class Masker:
    """Holds back the end of a piece for as long as it could be the start of a secret."""

    def __init__(self, names: Sequence[str], env: Mapping[str, str]) -> None:
        self._masks: dict[bytes, bytes] = {}
        for name in names:
            value = env.get(name, "")
            for form in _forms(value):
                self._masks[_bytes(form)] = MASK
            if 0 < len(value) < SHORTEST:
                for start in (f"{name}=", f"{name}='", f'{name}="'):
                    self._masks[_bytes(start + value)] = _bytes(start) + MASK
        self._pattern = re.compile(b"|".join(map(re.escape, sorted(self._masks, key=len, reverse=True))))
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """What can be shown so far. An empty piece is the end."""
        if not self._masks:
            return piece
        data, shown, done = self._held + piece, [], 0
        doubt = self._doubt(data, 0) if piece else len(data)
        for match in self._pattern.finditer(data):
            if match.start() >= doubt:
                break
            shown += [data[done : match.start()], self._masks[match[0]]]
            done = match.end()
            if done > doubt:
                doubt = self._doubt(data, done)
        self._held = data[doubt:]
        return b"".join([*shown, data[done:doubt]])

    def whole(self, text: str) -> str:
        return (self.feed(_bytes(text)) + self.feed(b"")).decode(errors="replace")

    def _doubt(self, data: bytes, floor: int) -> int:
        """Where an unfinished secret may begin."""
        earliest = len(data)
        for secret in self._masks:
            at = max(floor, len(data) - len(secret) + 1)
            while (at := data.find(secret[:1], at, earliest)) >= 0:
                if secret.startswith(data[at:]):
                    earliest = at
                at += 1
        return earliest


def _forms(value: str) -> set[str]:
    """As it is, and as `set -x`, `declare`, JSON, Python and a URL write it; also each line of a key file."""
    if len(value) < SHORTEST:
        return set()
    escaped = (value.replace("'", "'\\''"), re.sub(r'([$`"\\])', r"\\\1", value), json.dumps(value)[1:-1])
    in_url = re.sub(rb"[^\w.~-]", lambda match: b"%%%02X" % match[0][0], _bytes(value)).decode()
    lines = (line.strip() for line in value.splitlines() if len(line.strip()) >= SHORTEST)
    return {value, *escaped, repr(value)[1:-1], in_url, *lines}


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
