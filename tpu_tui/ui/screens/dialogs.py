"""The frame that all dialogs share, and the small ones."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Generic, TypeVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Checkbox, Input, Label, OptionList, Static

from tpu_tui.errors import TpuTuiError
from tpu_tui.text import one_line, printable
from tpu_tui.ui.background import explained
from tpu_tui.ui.boundary import GuardedDialog
from tpu_tui.ui.screens.plan_view import Code, Line
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import painted, style_of

T = TypeVar("T")
_SHELL_TONES = (
    (r"(?<=\s)--[a-z-]+=", "muted"),
    (r"gcloud (alpha |beta )?compute (tpus |instance-groups )?\S+ \S+", "teal"),
    (r"(?m)\\$", "border"),
    (r"(?m)^#.*", "muted"),
)
_SCROLLS = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -10, "pagedown": 10, "g": -100_000, "G": 100_000}
FRAME_WIDTH = 104  # as in the stylesheet
FRAME_EDGES = 7  # its border, its padding and a scrollbar
_ALIGNED_CHOICES = 28  # a longer name pushes only its own remark along
_SIDEWAYS = {"left": -20, "right": 20}


class Dialog(GuardedDialog, ModalScreen[T | None], Generic[T]):
    """Dismissed with its result, or with None if the user backs out."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "back")]
    keys = "esc back"

    def __init__(self, heading: str, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.heading = heading
        self._opened_at = time.monotonic()  # the clock of Textual's events

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        with Vertical(id="frame") as frame:
            frame.border_title = Content(one_line(self.heading))
            frame.border_subtitle = self.keys
            yield from self.body()

    def action_yes(self) -> None:
        raise NotImplementedError  # by a dialog that has `buttons`

    def on_button_pressed(self, event: Button.Pressed) -> None:
        if event.button.id == "yes":
            self.action_yes()
        else:
            self.action_back()

    def action_back(self) -> None:
        self.finish(None)

    def finish(self, result: T | None) -> None:
        self.dismiss(result)

    def hand_on(self, dialog: "Dialog[T]") -> None:
        """The result of that dialog is this one's. Backing out of it comes back here."""

        def answered(result: T | None) -> None:
            if result:
                self.finish(result)

        if self.is_active:  # and not covered already, by a repeated key
            self.app.push_screen(dialog, answered)

    def line_widgets(self, lines: Sequence[Line]) -> Iterator[Widget]:
        width = max((len(line.label.text) for line in lines if line.label is not None), default=0)
        for before, (label, spans) in zip([None, *(line.label for line in lines)], lines, strict=False):
            if label is None:
                yield Static(self.paint(*spans), classes="caption")
            else:
                word = "" if label == before and label.text.isalpha() else label.text  # "Note" is said once
                padded = Label(self.paint(Span(word.ljust(width), label.tone)))
                yield labelled(padded, Static(self.paint(*spans)))

    def paint(self, *spans: Span | str) -> Text:
        safe = (Span(printable(s)) if isinstance(s, str) else Span(printable(s.text), s.tone) for s in spans)
        return painted(self.app.current_theme.dark, *safe)

    def paint_shell(self, script: str) -> Text:
        text, dark = self.paint(script), self.app.current_theme.dark
        for pattern, tone in _SHELL_TONES:
            text.highlight_regex(pattern, style_of(dark, tone))
        return text

    def paint_error(self, error: TpuTuiError, separator: str = "\n") -> Text:
        return self.paint(Span(f"✗ {error.message}", "bad"), separator if error.hint else "", error.hint)

    def copy(self, text: str) -> None:
        self.app.copy_to_clipboard(text)
        self.notify("Copied. If your terminal ignores that, select the text with the mouse.")

    def on_key(self, event: events.Key) -> None:
        if event.time < self._opened_at and event.key != "escape" and self.query("#yes"):
            event.stop()  # nobody agrees to what they have not seen
        elif not isinstance(self.focused, Input):
            self._scroll(event)

    def _scroll(self, event: events.Key) -> None:
        """A long dialog scrolls even while a button has the focus."""
        if event.key in _SCROLLS:
            for page in self.query(".page"):
                page.scroll_relative(y=_SCROLLS[event.key], animate=False)
        elif event.key in _SIDEWAYS:
            for code in self.query(Code):
                code.scroll_relative(x=_SIDEWAYS[event.key], animate=False)


def page(*children: Widget) -> VerticalScroll:
    return VerticalScroll(*children, classes="page", can_focus=False)


def buttons(yes: str, *before: Widget, danger: bool = False, no: str = "Cancel") -> Horizontal:
    return Horizontal(
        *before,
        Button(no, id="cancel", compact=True),
        Button(yes, id="yes", compact=True, classes="danger" if danger else ""),
        id="buttons",
    )


def field(label: str, widget: Widget, label_width: int | None = None) -> Horizontal:
    caption = Label(label)
    caption.styles.width = label_width
    return Horizontal(caption, widget, classes="field")


def labelled(label: Label, text: Static) -> Horizontal:
    return Horizontal(label, text, classes="labelled")


class Notice(Dialog[None]):
    """An error that stays until it has been read."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "back")]

    def __init__(self, error: TpuTuiError) -> None:
        super().__init__("Not done", "small danger")
        self.error = error

    def body(self) -> ComposeResult:
        yield page(Static(self.paint_error(self.error, "\n\n")))


class Agreement(Dialog[T]):
    """Opens on Cancel, so that a repeated Enter never confirms. A grave one has a word typed first."""

    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes"), Binding("n", "back")]
    _word = ""

    def choices(self, yes: str, *, danger: bool, no: str = "Cancel") -> Horizontal:
        typed = entry(id="typed")
        typed.display = False
        return buttons(yes, Label(id="ask"), typed, danger=danger, no=no)

    def require(self, word: str) -> None:
        if word:
            self._word = word
            self.query_one("#ask", Label).update(self.paint("Press y, then type ", Span(word, "bad bold")))
            self.query_one("#typed").display = True

    def agree(self, result: T) -> None:
        typed = self.query_one("#typed", Input)
        if typed.value.strip() == self._word:
            self.finish(result)
        else:
            self.set_focus(typed)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.add_class("wrong")
        self.action_yes()

    def on_input_changed(self, event: Input.Changed) -> None:
        event.input.remove_class("wrong")


class Question(Agreement[bool]):
    def __init__(
        self, heading: str, text: str, yes: str, danger: bool = True, no: str = "Cancel", typed: str = ""
    ) -> None:
        super().__init__(heading, ("" if typed else "small") + " danger" * danger)
        self._text, self._yes, self._no, self._danger, self._typed = text, yes, no, danger, typed
        self.keys = f"y confirm · esc {no.lower()}"

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(self._text)))
        yield self.choices(self._yes, danger=self._danger, no=self._no)

    def on_mount(self) -> None:
        self.require(self._typed)

    def action_yes(self) -> None:
        self.agree(True)


class Prompt(Dialog[T]):
    """A few lines of text. `parse` turns them into the result, or raises to keep the dialog open."""

    keys = "enter accept · esc cancel"

    def __init__(self, heading: str, fields: dict[str, Input], parse: Callable[..., T]) -> None:
        super().__init__(heading, "small")
        self._fields, self._parse = fields, parse

    def body(self) -> ComposeResult:
        for label, entry in self._fields.items():
            yield field(label, entry, label_width=max(map(len, self._fields)) + 2)
        yield Static(id="problem")

    def on_input_submitted(self) -> None:
        try:
            self.finish(self._parse(*(entry.value for entry in self._fields.values())))
        except Exception as error:
            self.query_one("#problem", Static).update(self.paint_error(explained(error)))
            self.add_class("refused")


def entry(value: str = "", hint: str = "", *, id: str | None = None, password: bool = False) -> Input:
    return Input(value, hint, password=password, id=id, compact=True)


class Tick(Checkbox):
    """Textual's own shows on and off by colour alone."""

    def render(self) -> Content:
        box = ("[✓]", "bold $success") if self.value else ("[ ]", "$text-muted")
        return Content.assemble(box, " ", self.label)


class Choice(Dialog[T]):
    keys = "enter choose · esc cancel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("j", "step(1)"), Binding("k", "step(-1)")]

    def __init__(self, heading: str, options: Iterable[tuple[Sequence[Span], T]], first: int = 0) -> None:
        super().__init__(heading, "small")
        self._options, self._first = list(options), first

    def body(self) -> ComposeResult:
        leading = (spans[0].text for spans, _ in self._options if len(spans) > 1)
        width = min(max(map(len, leading), default=0), _ALIGNED_CHOICES)
        texts = (
            Content.assemble(
                *(
                    (one_line(text).ljust(0 if n else width) + "  ", "dim" if tone == "muted" else "")
                    for n, (text, tone) in enumerate(spans)
                )
            )
            for spans, _ in self._options
        )
        choices = OptionList(*texts, compact=True)
        choices.highlighted = self._first
        yield choices

    def action_step(self, lines: int) -> None:
        choices = self.query_one(OptionList)
        if lines > 0:
            choices.action_cursor_down()
        else:
            choices.action_cursor_up()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.finish(self._options[event.option_index][1])
