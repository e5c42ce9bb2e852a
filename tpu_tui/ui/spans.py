"""Text with a tone, which needs no terminal. The theme decides what each tone looks like."""

from collections.abc import Iterable
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from tpu_tui.text import one_line

_WORKER_TONES = ("accent", "good", "violet", "warn", "teal")


class Span(NamedTuple):
    """Outside text stays in `text`, where nothing reads it as markup."""

    text: str
    tone: str = "plain"  # a colour of the theme, optionally followed by " bold"


Paragraph = Span | list[Span]


def with_keys(text: str) -> list[Span]:
    """A hint of our own, whose `keys` look as they do in the footer. A lone letter would read as a slip."""
    return [Span(part, "accent bold" if n % 2 else "muted") for n, part in enumerate(text.split("`"))]


def worker_tone(worker: int) -> str:
    return _WORKER_TONES[worker % len(_WORKER_TONES)]


def fitted(spans: Iterable[Span], width: int, *, right: bool = False) -> list[Span]:
    """Safe to draw, and cut or padded to just this width."""
    kept = []
    for text, tone in spans:
        if not text.isprintable():
            text = " " * text.startswith(" ") + one_line(text)
        if (needed := cell_len(text)) > width:
            text, needed = set_cell_size(text, width - 1) + "…" if width else "", width
        kept.append(Span(text, tone))
        width -= needed
    return [Span(" " * width), *kept] if right else [*kept, Span(" " * width)]
