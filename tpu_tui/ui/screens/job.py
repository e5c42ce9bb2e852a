"""The sheet that follows a job as it runs."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Static

from tpu_tui.ops.monitoring.recap import BAD_EVENTS, clock_time
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.steps import Watch
from tpu_tui.text import exact_duration, short_duration
from tpu_tui.ui.screens.commands import Code, flag_to_a_line
from tpu_tui.ui.screens.dialogs import Dialog, page
from tpu_tui.ui.screens.plan_view import Line, remark_line
from tpu_tui.ui.spans import Span
from tpu_tui.ui.widgets.looks import JOB_LOOKS

_OUTPUT_TAIL = 4000
_EVENTS_SHOWN = 10


class JobSheet(Dialog[None]):
    """Follows a job as it runs."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("enter,d", "back")]
    keys = "c copy gcloud · ↑↓ scroll · esc back"

    def __init__(self, job: Job, latest: Callable[[], Job | None] = lambda: None) -> None:
        super().__init__(f"{job.plan.title} · job {job.id}")
        self._job, self._latest = job, latest
        self._commands = flag_to_a_line(job.plan.commands())

    def body(self) -> ComposeResult:
        with page():
            for _ in self._job.tasks:
                yield Static(classes="task caption")
            yield Static(id="events", classes="caption")
            if terms := list(self._terms()):
                yield Vertical(*self.line_widgets(terms), classes="caption")
            if self._commands:
                yield Static(self.paint(Span("The same with gcloud", "muted")), classes="caption")
                yield Code(self.paint_shell(self._commands))

    def on_mount(self) -> None:
        self._draw()
        self.set_interval(0.5, self._draw)

    def action_copy(self) -> None:
        self.copy(self._commands)

    def _draw(self) -> None:
        job = self._job = self._latest() or self._job
        blocks = [*map(_task_spans, job.tasks), _event_spans(job)]
        for widget, spans in zip(self.query(".task, #events").results(Static), blocks, strict=True):
            text = self.paint(*spans)
            text.rstrip()
            if widget.content != text:
                widget.update(text)
            widget.display = bool(text)

    def _terms(self) -> Iterator[Line]:
        """What a job that lasts was told to do. Its tasks differ only in their sweep's values."""
        if self._job.plan.watches and (tasks := self._job.plan.tasks):
            for note in tasks[0].notes:
                if all(note in task.notes for task in tasks):
                    yield remark_line("cost" if note.startswith("Cost: ") else "note", note)


def _task_spans(progress: Progress) -> Iterator[Span]:
    tone = JOB_LOOKS[progress.status][1]
    yield from (Span(str(progress.place), "plain bold"), Span(f"  {progress.status}", tone))
    yield Span("".join(f" · {words}" for words in _tally(progress)) + "\n", "muted")
    if progress.message:
        yield Span(f"{progress.message}\n", tone)
    if progress.hint:
        yield Span(f"{progress.hint}\n")
    for number, step in enumerate(progress.task.steps):
        status, seconds = progress.status_of(number), progress.seconds(number)
        symbol, colour = JOB_LOOKS[status]
        yield from (Span(f"{symbol} ", colour), Span(step.title))
        if seconds is not None:
            yield Span(f"  {short_duration(seconds)}", "muted")
        if status == "running" and progress.note:
            yield Span(f"  {progress.activity}", "warn")
        yield Span("\n")


def _tally(progress: Progress) -> Iterator[str]:
    """How much of its allowance a watch has used."""
    watch = progress.task.steps[-1]
    if not isinstance(watch, Watch):
        return
    run = progress.facts.get("run") or {}
    if run.get("seen") and progress.unfinished:
        yield f"its run: {run['seen']}"
    yield f"recoveries: {progress.recoveries}"
    if watch.policy.restarts:
        yield f"restarts: {run.get('restarts', 0)} of {watch.policy.restarts}"
    if watch.policy.max_time is not None:
        yield f"max time: {exact_duration(watch.policy.max_time)}"


def _event_spans(job: Job) -> Iterator[Span]:
    if job.plan.watches:
        for alert in job.alerts[-_EVENTS_SHOWN:]:
            yield Span(f"{clock_time(alert['time'])}  ", "muted")
            yield Span(f"{alert['text']}\n", "warn" if alert["what"] in BAD_EVENTS else "plain")
    yield Span(_tail(job), "muted")


def _tail(job: Job) -> str:
    try:
        with job.output_file.open("rb") as output:
            output.seek(max(0, job.output_file.stat().st_size - _OUTPUT_TAIL))
            return output.read(_OUTPUT_TAIL).decode(errors="replace")
    except OSError:
        return ""
