"""Shell commands as dialogs show them: one flag to a line, and never broken inside a word."""

import re

from rich.cells import cell_len
from rich.text import Text
from textual.containers import HorizontalScroll
from textual.widgets import Static

_INDENT = "    "
_PIECES = re.compile(
    r"""
    (?P<comment>^\#.*)
    | '[^']*' | "(?:\\.|[^"\\])*" | \\[\s\S]    # quoted, so left as it is
    | (?P<gcloud>(?<!\S)gcloud(?=[ ]))
    | (?P<gap>[ ](?='?--[a-z]))
    | (?P<end>[\n;|&])
    """,
    re.VERBOSE | re.MULTILINE,
)
_COMMENTED_COMMAND = re.compile(r"# (\{ )*gcloud (alpha |beta )?compute ")


def flag_to_a_line(script: str) -> str:
    """The same script to a shell, with a new line before each of gcloud's flags."""
    margin: str | None = None  # of the flags, while inside a gcloud command

    def laid_out(piece: re.Match[str]) -> str:
        nonlocal margin
        if piece["comment"] and _COMMENTED_COMMAND.match(piece[0]):
            return "# " + flag_to_a_line(piece[0].removeprefix("# ")).replace("\n", "\n# ")
        if piece["gcloud"]:
            before = script[: piece.start()].rpartition("\n")[2]
            margin = " " * (len(before) - len(before.lstrip(" "))) + _INDENT
        elif piece["end"]:
            margin = None
        elif piece["gap"] and margin is not None:
            return f" \\\n{margin}"
        return piece[0]

    return _PIECES.sub(laid_out, script)


class Code(HorizontalScroll, can_focus=False):
    """It wraps only between words. Where one is wider than the dialog, it scrolls sideways."""

    def __init__(self, text: Text | None = None, *, id: str | None = None, wrap: bool = True) -> None:
        self._lines = Static()
        super().__init__(self._lines, id=id, classes="code")
        self._text, self._wrap = text, wrap

    def on_mount(self) -> None:
        self.show(self._text or Text())

    def show(self, text: Text) -> None:
        self._text = text
        if self._lines.is_attached:
            unbreakable = re.findall(r"(?m)(?:^#? *)?\S+(?: \\$)?" if self._wrap else ".+", text.plain)
            self._lines.styles.min_width = max(map(cell_len, unbreakable), default=0)
            self._lines.update(text)
