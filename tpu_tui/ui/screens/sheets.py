"""Dialogs that only show something: a TPU, Host entries, the keys."""

from collections.abc import Iterable, Sequence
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
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import style_of
from tpu_tui.ui.widgets.looks import state_span

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_FILTER_HELP = {
    "llama 10.1": "Every word must appear",
    "state:preempted": "Also health: zone: type: name:",
    "scheduling:spot": "Also runtime: and kind:",
    "zone:eu,asia": "Either one",
    "team=ml": "A label; label:team for any value",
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
                shown = state_span(value) if label == "State" else Span(value)
                spans += [Span(f"  {label:{width}}  ", "muted"), shown, "\n"]
            spans.append("\n")
        text = self.paint(*spans, details.raw_text(self._raw) if self._as_json else "")
        text.rstrip()
        self.query_one(Static).update(text)


class HostEntries(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,H", "back")]
    keys = "c copy · esc back"

    def __init__(self, workbench: "Workbench", tpus: Sequence[Tpu]) -> None:
        super().__init__(f"For ~/.ssh/config · {', '.join(tpu.name for tpu in tpus)}", "wide")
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
        self.query_one(Static).update(self.paint("\n\n").join([*map(self.paint_error, problems), entries]))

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
        columns = [self.paint().join(half) for half in (blocks[:3], blocks[3:])]
        for column in columns:
            column.rstrip()
        yield page(Container(*map(Static, columns), id="columns"))
