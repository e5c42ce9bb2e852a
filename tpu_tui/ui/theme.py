"""Colours, and drawing with them."""

from collections.abc import Sequence
from functools import cache
from itertools import zip_longest

from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.constants import COLOR_SYSTEM
from textual.strip import Strip
from textual.theme import Theme
from textual.widget import Widget

from tpu_tui.text import printable
from tpu_tui.ui.spans import Paragraph, Span

# Colours. Text names a tone, and the theme decides what that looks like.


_COLOURS = {
    "dark": {
        "background": "#11141a",
        "surface": "#191d26",
        "field": "#272d3a",
        "cursor": "#2a3a58",
        "border": "#5c6578",
        "plain": "#d3d8e2",
        "muted": "#8791a5",
        "accent": "#6cb0ff",
        "good": "#5fd787",
        "warn": "#f0c05a",
        "bad": "#ff7373",
        "violet": "#c49bff",
        "teal": "#4fd6d0",
    },
    "light": {
        "background": "#fcfcfd",
        "surface": "#f1f3f7",
        "field": "#dfe4ec",
        "cursor": "#d3e3fb",
        "border": "#a3acbb",
        "plain": "#1f2530",
        "muted": "#5f6979",
        "accent": "#0b57c2",
        "good": "#0f7a36",
        "warn": "#8f5c00",
        "bad": "#c21f2b",
        "violet": "#7a35c7",
        "teal": "#087680",
    },
}
# SSH does not pass COLORTERM on, so most users have 256 colours, where a tinted grey turns navy or teal.
_WITH_FEWER = {
    ("dark", "256"): {
        "background": "#121212",
        "surface": "#1c1c1c",
        "field": "#303030",
        "cursor": "#3a3a3a",
        "plain": "#d7d7d7",
    },
    ("light", "256"): {"surface": "#eeeeee", "field": "#dadada", "cursor": "#d7d7ff", "plain": "#262626"},
    ("dark", "standard"): {"field": "#0000aa", "cursor": "#0000aa", "violet": "#ff55ff"},
    ("light", "standard"): {
        "field": "#aaaaaa",
        "cursor": "#aaaaaa",
        "border": "#555555",
        "accent": "#0000aa",
        "violet": "#aa00aa",
    },
}


def theme_name(mode: str) -> str:
    return f"tpu-{mode}"


@cache
def _colours(mode: str) -> dict[str, str]:
    depth = Console(force_terminal=True).color_system if COLOR_SYSTEM == "auto" else COLOR_SYSTEM
    return _COLOURS[mode] | _WITH_FEWER.get((mode, str(depth)), {})


def themes() -> list[Theme]:
    return [_theme(mode) for mode in _COLOURS]


def _theme(mode: str) -> Theme:
    c = _colours(mode)
    return Theme(
        name=theme_name(mode),
        dark=mode == "dark",
        primary=c["accent"],
        accent=c["accent"],
        foreground=c["plain"],
        background=c["background"],
        surface=c["surface"],
        panel=c["field"],
        success=c["good"],
        warning=c["warn"],
        error=c["bad"],
        variables={
            "border-blurred": c["border"],
            "text-muted": c["muted"],
            "block-cursor-background": c["accent"],
            "block-cursor-foreground": c["background"],
            "scrollbar": c["border"],
            "scrollbar-background": c["surface"],
        },
    )


@cache
def style_of(dark: bool, tone: str, on: str = "") -> Style:
    colours = _colours("dark" if dark else "light")
    name, _, weight = tone.partition(" ")
    return Style(color=colours[name], bgcolor=colours.get(on), bold=weight == "bold")


def painted(dark: bool, *spans: Span | str) -> Text:
    parts = (span if isinstance(span, Span) else Span(span) for span in spans)
    return Text.assemble(*((part.text, style_of(dark, part.tone)) for part in parts))


# Lines for widgets that draw themselves.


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
