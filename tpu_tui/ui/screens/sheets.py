"""Dialogs that only show something: a TPU, a job, Host entries, the keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, Protocol

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Static

from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet import details
from tpu_tui.model import Json, Tpu
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.session import Session
from tpu_tui.text import short_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.dialogs import Dialog, page
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import style_of
from tpu_tui.ui.widgets.columns import JOB_LOOKS, state_span

if TYPE_CHECKING:
    from tpu_tui.ops.workers.workbench import Workbench

_OUTPUT_TAIL = 4000
_FILTER_HELP = {
    "llama 10.1": "Every word must appear",
    "state:preempted": "Also health: zone: type: name:",
    "scheduling:spot": "Also runtime: and kind:",
    "zone:eu,asia": "Either one",
    "team=ml": "A label; label:team for any value",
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
            if found := await in_thread(lambda: self._session.read(self._tpu.kind, self._tpu.ref)):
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


class JobSheet(Dialog[None]):
    """Follows a job as it runs."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,d", "back")]
    keys = "c copy gcloud · esc back"

    def __init__(self, job: Job, latest: Callable[[], Job | None] = lambda: None) -> None:
        super().__init__(f"{job.plan.title} · job {job.id}")
        self._job, self._latest = job, latest

    def body(self) -> ComposeResult:
        yield page(*(Static(classes=classes) for _, classes in self._blocks()))

    def on_mount(self) -> None:
        self._draw()
        self.set_interval(0.5, self._draw)

    def action_copy(self) -> None:
        self.copy(self._job.plan.commands())

    def _draw(self) -> None:
        self._job = self._latest() or self._job
        for widget, (text, _) in zip(self.query(".page Static").results(Static), self._blocks(), strict=True):
            if widget.content != text:
                widget.update(text)
            widget.display = bool(text)

    def _blocks(self) -> Iterator[tuple[Text, str]]:
        """Text and classes. Each is a widget of its own, so that a wrapped command keeps its indent."""
        job = self._job
        for progress in job.tasks:
            yield from self._task_blocks(progress)
        alerts = [f"{alert['text']}\n" for alert in job.alerts[-10:] if job.plan.watches]
        yield self.paint(Span("".join([*alerts, _tail(job)]).rstrip(), "muted")), "caption"

    def _task_blocks(self, progress: Progress) -> Iterator[tuple[Text, str]]:
        tone = JOB_LOOKS[progress.status][1]
        spans = [Span(str(progress.place), "plain bold"), Span(f"  {progress.status}\n", tone)]
        spans += [Span(f"{progress.message}\n", tone)] if progress.message else []
        yield self.paint(*spans, f"{progress.hint}\n" if progress.hint else ""), "caption"
        for number, step in enumerate(progress.task.steps):
            status, seconds = progress.status_of(number), progress.seconds(number)
            took = "" if seconds is None else f"  {short_duration(seconds)}"
            doing = f"  {progress.activity}" if status == "running" and progress.note else ""
            symbol, colour = JOB_LOOKS[status]
            spans = [Span(f"{symbol} ", colour), Span(step.title), Span(took, "muted"), Span(doing, "warn")]
            yield self.paint(*spans), ""
            yield self.paint(Span(self._job.plan.command(step) or "", "muted")), "indented"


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
        blocks = []
        for group, keys in (self._groups | {"Filter": _FILTER_HELP}).items():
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


def _tail(job: Job) -> str:
    try:
        with job.output_file.open("rb") as output:
            output.seek(max(0, job.output_file.stat().st_size - _OUTPUT_TAIL))
            return output.read(_OUTPUT_TAIL).decode(errors="replace")
    except OSError:
        return ""
