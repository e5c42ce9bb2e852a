"""How a push or a pull is going, and what kept files back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tpu_tui.errors import TpuTuiError
from tpu_tui.text import one_line, plural

_MOST_NAMED = 5


@dataclass
class Transfer:
    """Updated in place, over all workers."""

    total: int = 0  # bytes, as far as they are known
    done: int = 0
    copied: int = 0  # files
    copied_bytes: int = 0
    unchanged: int = 0
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if one_line(text) not in self.notes:
            self.notes.append(one_line(text))

    @property
    def share(self) -> float:
        return min(self.done / self.total, 1) if self.total else 0

    @property
    def so_far(self) -> str:
        return f"{self.share:.0%}, {size_text(min(self.done, self.total))} of {size_text(self.total)}"

    def describe(self, where: str) -> str:
        copied = f"{plural(self.copied, 'file')} ({size_text(self.copied_bytes)}) {where}"
        return f"{copied}; {self.unchanged} unchanged." if self.unchanged else f"{copied}."


OnProgress = Callable[[Transfer], None]


def size_text(size: float) -> str:
    for unit, least in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= least:
            return f"{size / least:.1f} {unit}"
    return f"{size:.0f} B"


def left_behind(problems: Mapping[str, str]) -> TpuTuiError:
    """`problems` gives the reason for each name."""
    named = [f"{name}: {reason}" for name, reason in problems.items()][:_MOST_NAMED]
    if len(problems) > _MOST_NAMED:
        named.append(f"and {len(problems) - _MOST_NAMED} more")
    return TpuTuiError(
        f"{one_line('; '.join(named))}.", "Put that right and try again; what arrived is kept."
    )
