"""Text with a tone, which needs no terminal. The theme decides what each tone looks like."""

from typing import NamedTuple

_WORKER_TONES = ("accent", "good", "violet", "warn", "teal")


class Span(NamedTuple):
    """Outside text stays in `text`, where nothing reads it as markup."""

    text: str
    tone: str = "plain"  # a colour of the theme, optionally followed by " bold"


def worker_tone(worker: int) -> str:
    return _WORKER_TONES[worker % len(_WORKER_TONES)]
