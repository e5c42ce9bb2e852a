"""The ports of a forward, as people write them."""

import re
from typing import NamedTuple

from tpu_tui.errors import BadInput

TENSORBOARD = 6006
_HIGHEST = 65535


class Ports(NamedTuple):
    remote: int
    local: int  # 0 is any that is free


def parse_ports(text: str) -> Ports:
    if match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?::\s*([0-9]{1,5})\s*)?", text):
        ports = Ports(int(match[1]), int(match[2] or match[1]))
        if ports.remote and max(ports) <= _HIGHEST:
            return ports
    raise BadInput(
        f"{text!r} is not a port from 1 to {_HIGHEST}.",
        "Write the worker's port, and yours after a colon if it differs: 6006 or 6006:7007.",
    )
