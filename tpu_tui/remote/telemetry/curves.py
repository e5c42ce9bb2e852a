"""Numbers that a training run prints, such as its loss."""

import re
from collections.abc import Iterable, Sequence

from tpu_tui.remote.logs.lines import plain

DEFAULT_NAMES = ("loss",)
_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf(?:inity)?)"


def value_in(line: str, name: str) -> float | None:
    """From `loss 2.3`, `loss=2.3`, `"loss": 2.3` or `loss: 2.3e-1`. It can be nan or infinite."""
    found = _pattern(name).search(plain(line))
    return float(found[1]) if found else None


def curves(lines: Sequence[str], names: Iterable[str]) -> dict[str, tuple[float, ...]]:
    """Each name's values, oldest first. A name that no line gives is left out."""
    found = {}
    for name in names:
        values = [value_in(line, name) for line in lines]
        if known := tuple(value for value in values if value is not None):
            found[name] = known
    return found


def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(
        r"(?<![\w/.-])(?<!\bval )(?<!\beval )(?<!\btest )(?<!\bvalid )(?<!\bvalidation )"  # other values
        rf"(?:train(?:ing)?[_/.-])?{re.escape(name)}"
        r"""["']?(?:\s*[:=]\s*|\s+)"""
        r"""(?:["']|[\w.]{1,20}\()?"""  # quoted, or printed as tensor(2.3) or Array(2.3, ...)
        rf"((?>{_NUMBER}))(?!\w|\.[0-9])",
        re.IGNORECASE | re.ASCII,
    )
