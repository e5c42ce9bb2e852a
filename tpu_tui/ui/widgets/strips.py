"""Lines for widgets that draw themselves."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.segment import Segment
from textual.strip import Strip
from textual.widget import Widget

from tpu_tui.text import printable
from tpu_tui.ui.spans import Paragraph, Span
from tpu_tui.ui.theme import painted


def padded(widget: Widget, strip: Strip) -> Strip:
    """The strip on the widget's background, at its full width."""
    base = widget.visual_style.rich_style  # cached, unlike `widget.rich_style`
    return strip.apply_style(base).crop_extend(0, widget.size.width, base)


def centred(widget: Widget, paragraphs: Sequence[Paragraph]) -> list[Strip]:
    """A message in the middle of a widget that has nothing else to show."""
    console, (width, height) = widget.app.console, widget.size
    spans = ([each] if isinstance(each, Span) else each for each in paragraphs)
    dark = widget.app.current_theme.dark
    texts = (painted(dark, *(Span(printable(text), tone) for text, tone in each)) for each in spans)
    lines = [line for text in texts for line in text.wrap(console, max(10, min(width - 4, 110)))]
    strips = [Strip([Segment(" " * ((width - line.cell_len) // 2)), *line.render(console)]) for line in lines]
    return [Strip([])] * ((height - len(lines)) // 2) + strips


def changed_lines(old: Sequence[Strip], new: Sequence[Strip]) -> list[int]:
    return [y for y, (one, other) in enumerate(zip_longest(old, new)) if one is not other and one != other]
