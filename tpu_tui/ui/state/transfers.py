"""The pushes, pulls and forwards that the app has under way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.keys import FeedKey


@dataclass
class Ongoing:
    text: str
    stop: Callable[[], object]


@dataclass
class Transfers:
    copies: dict[FeedKey, Ongoing] = field(default_factory=dict)
    forwards: dict[str, Ongoing] = field(default_factory=dict)  # by URL

    def describe(self, keys: Iterable[FeedKey]) -> str:
        """For a question about stopping these copies."""
        lines = [f"{key.tpu.ref.name}: {self.copies[key].text}" for key in keys]
        return "\n".join([*lines, "", "Files that have arrived stay, and no half file is left."])

    @property
    def summaries(self) -> dict[FeedKey, Span]:
        """For the TPUs' rows."""
        return {key: Span(f"▸ {copy.text}", "accent") for key, copy in self.copies.items()}
