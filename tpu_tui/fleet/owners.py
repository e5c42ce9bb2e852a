"""How a person is spelled in a label, whose value takes only 63 lower-case letters, digits, _ and -."""

import re
import zlib
from functools import lru_cache

from tpu_tui.text import one_line

OWNER_LABEL = "tpu-tui-owner"
_LONGEST = 63


def owner_label(owner: str) -> str:
    """`ana.b@my-lab.edu` is `ana-b_my--lab-edu`. A name that would not read back ends in a checksum."""
    owner = owner.lower()
    label = owner.replace("-", "--").replace(".", "-").replace("@", "_")
    if re.fullmatch(r"[a-z0-9_-]+", label) and len(label) <= _LONGEST and owner_in(label) == owner:
        return label
    checksum = f"-{zlib.crc32(owner.encode(errors='replace')):08x}"
    return re.sub(r"[^a-z0-9]", "-", owner)[: _LONGEST - len(checksum)] + checksum


@lru_cache(1024)
def owner_in(label: str) -> str:
    """Anyone may have written the label. One that spells no address is given as it is."""
    if not (address := re.fullmatch(r"([a-z0-9_-]+)_([a-z0-9-]+)", label[: _LONGEST + 1])):
        return one_line(label)[:_LONGEST]
    return re.sub("--?", lambda dashes: "." if dashes[0] == "-" else "-", "@".join(address.groups()))
