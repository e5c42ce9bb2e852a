"""Dialogs that only show something: a TPU, an event, Host entries, the keys."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, Protocol

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Static

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import details
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.session import Session
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.dialogs import Dialog, page
from tpu_tui.ui.screens.plan_view import Code
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import style_of
from tpu_tui.ui.widgets.looks import state_span

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_THREE_COLUMNS = 160
_FILTER_HELP = {
    "llama 10.1": "Every word must appear",
    "state:preempted": "Also health: zone: type: name:",
    "scheduling:spot": "Also runtime: and kind:",
    "zone:eu,asia": "Either one",
    "team=ml": "A label; label:team for any",
    "run:failed": "Also idle, stalled and watched",
    "idle>1h": "Also duty<5 and cost>=10",
    "!state:ready": "Not",
}


class Describe(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "raw"),
        Binding("c", "copy"),
        Binding("enter,d", "back"),
    ]
    keys = "r raw JSON · c copy · esc back"

    def __init__(self, session: Session, tpu: Tpu) -> None:
        super().__init__(str(tpu.ref))
        self._session, self._tpu = session, tpu
        self._raw: Json = {}
        self._as_json = False
        self._trouble = ""

    def body(self) -> ComposeResult:
        yield page(Static())

    def on_mount(self) -> None:
        self._draw()
        self.run_worker(self._load())

    async def _load(self) -> None:
        try:
            kind, ref = self._tpu.kind, self._tpu.ref
            if found := await in_thread(lambda: self._session.source(kind).read_in_full(kind, ref)):
                self._tpu, self._raw = found
            else:
                self._trouble = "It no longer exists."
        except TpuTuiError as error:
            self._trouble = f"This is from the last listing. {error.message}"
        self._draw()

    def action_raw(self) -> None:
        self._as_json = not self._as_json
        self._draw()

    def action_copy(self) -> None:
        self.copy(details.raw_text(self._raw))

    def _draw(self) -> None:
        spans: list[Span | str] = [Span(f"{self._trouble}\n\n", "warn")] if self._trouble else []
        sections = [] if self._as_json else details.sections(self._tpu, self._raw)
        for title, lines in sections:
            spans.append(Span(f"{title}\n", "accent bold"))
            width = max([15, *(len(label) for label, _ in lines)])
            for label, value in lines:
                spans += [Span(f"  {label:{width}}  ", "muted"), _fact(title, label, value), "\n"]
            spans.append("\n")
        text = self.paint(*spans, details.raw_text(self._raw) if self._as_json else "")
        text.rstrip()
        if self._as_json:
            text.highlight_regex(r'(?m)^ *"[^"]*":', style_of(self.app.current_theme.dark, "muted"))
        self.query_one(Static).update(text)


def _fact(section: str, label: str, value: str) -> Span:
    if label == "State":
        return state_span(value)
    unhealthy = label == "Health" and value.startswith(("UNHEALTHY", "TIMEOUT"))
    return Span(value, "warn" if unhealthy or section == "Symptoms" else "plain")


class Excerpt(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,d", "back")]
    keys = "c copy · esc back"

    def __init__(self, heading: str, text: str) -> None:
        super().__init__(heading, "small")
        self._text = text

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(self._text)))

    def action_copy(self) -> None:
        self.copy(self._text)


class HostEntries(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,H", "back")]
    keys = "c copy · ←↑↓→ scroll · esc back"

    def __init__(self, workbench: "Workbench", tpus: Sequence[Tpu]) -> None:
        super().__init__(f"For ~/.ssh/config · {', '.join(tpu.name for tpu in tpus)}", "widest")
        self._workbench, self._tpus = workbench, tpus
        self._entries = ""

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(Span("Checking each worker's host key…", "muted"))))

    def on_mount(self) -> None:
        self.run_worker(self._load())

    async def _load(self) -> None:
        self._entries, problems = await self._workbench.host_entries(self._tpus)
        entries = self.paint_shell(self._entries.strip())
        entries.highlight_regex(r"(?m)^Host .*", style_of(self.app.current_theme.dark, "accent bold"))
        sheet = self.query_one(".page")
        await sheet.remove_children()
        await sheet.mount_all(Static(self.paint_error(problem), classes="caption") for problem in problems)
        if entries:
            await sheet.mount(Code(entries, wrap=False))

    def action_copy(self) -> None:
        if self._entries:
            self.copy(self._entries)


class KeyHelp(Protocol):
    """What the help needs of an action."""

    @property
    def group(self) -> str: ...

    @property
    def shown_keys(self) -> str: ...

    @property
    def help(self) -> str: ...


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark", "back")]
    keys = "↑↓ scroll · esc back"

    def __init__(self, actions: Iterable[KeyHelp]) -> None:
        super().__init__("Keys", "wide")
        self._groups: dict[str, dict[str, str]] = {}
        for action in actions:
            self._groups.setdefault(action.group, {})[action.shown_keys] = action.help

    def body(self) -> ComposeResult:
        blocks, groups = [], list(self._groups.items())
        for group, keys in [*groups[:3], ("Filter", _FILTER_HELP), *groups[3:]]:
            width = max(9, *map(len, keys))
            lines = [
                s
                for key, text in keys.items()
                for s in (Span(f"\n{key:{width}}  ", "accent bold"), Span(text))
            ]
            blocks.append(self.paint(Span(group, "muted bold"), *lines, "\n\n"))
        starts = [0, 2, 6] if self.app.size.width >= _THREE_COLUMNS else [0, 3]
        self.set_class(len(starts) == 3, "widest")
        columns = [self.paint().join(blocks[start:end]) for start, end in pairwise([*starts, len(blocks)])]
        for column in columns:
            column.rstrip()
        yield page(Container(*map(Static, columns), id="columns"))
