"""Confirming a plan, and following its job."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from tpu_tui.ops.monitoring.noticer import clock_time
from tpu_tui.ops.records.journal import Job, Progress
from tpu_tui.ops.records.plan import Plan, Watch
from tpu_tui.text import exact_duration, plural, short_duration
from tpu_tui.ui.background import explained, in_thread
from tpu_tui.ui.screens.dialogs import FRAME_EDGES, FRAME_WIDTH, Agreement, Dialog, page
from tpu_tui.ui.screens.plan_view import (
    Code,
    Line,
    RowFacts,
    StandingOf,
    bulk_lines,
    flag_to_a_line,
    remark_line,
    single_lines,
    sweep_table,
    target_table,
    total_lines,
)
from tpu_tui.ui.spans import Span
from tpu_tui.ui.widgets.looks import JOB_LOOKS, event_span

# The dialog that shows a plan. It keeps the targets that it opened with, however the table moves.


class Confirm(Agreement[Plan]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("c", "copy"), Binding("m", "more")]
    keys = "y confirm · c copy gcloud · esc cancel"

    def __init__(
        self,
        verb: str,
        make_plan: Callable[[], Plan],
        *,
        danger: bool = False,
        standing: StandingOf = lambda _: RowFacts(),
        more: Callable[[], Dialog[Plan]] | None = None,
    ) -> None:
        """`more` makes a form whose plan takes the place of this one."""
        super().__init__(verb, "danger" if danger else "")
        self.plan: Plan | None = None
        self._make_plan = make_plan
        self._danger, self._standing, self._more = danger, standing, more
        if more:
            self.keys = "y confirm · m more choices · esc cancel"

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(Span("Reading the current state…", "muted"))))
        yield self.choices(self.heading, danger=self._danger)

    def on_mount(self) -> None:
        self.query_one("#yes").disabled = True
        self.run_worker(self._load())

    async def _load(self) -> None:
        sheet = self.query_one(".page")
        try:
            plan = await in_thread(self._make_plan)
        except Exception as error:
            sheet.query_one(Static).update(self.paint_error(explained(error), "\n\n"))
            self.query_one("#frame").border_subtitle = Dialog.keys
            return
        await sheet.remove_children()
        if plan.typed_confirmation:
            self.add_class("danger")
        await sheet.mount_all(self._sections(plan))
        self.query_one("#frame").border_title = Content(f"{self.heading} · {plan.project}")
        self.require(plan.typed_confirmation)
        self.query_one("#yes").disabled = not plan.tasks
        self.plan = plan

    def _sections(self, plan: Plan) -> Iterator[Widget]:
        tasks, standings = plan.tasks, [self._standing(task) for task in plan.tasks]
        several = len(tasks) > 1 or bool(plan.sweep)
        if several:  # so that no target can hide below the fold
            runs = f"{plural(len(plan.sweep), 'run')} on " if plan.sweep else ""
            count = Span(f"{runs}{plural(len(tasks), 'TPU')}: ", "warn bold")
            yield Static(self.paint(count, ", ".join(task.ref.name for task in tasks)), classes="block")
        skips = [Line(Span("Skipped", "warn bold"), [Span(f"{s.ref}: {s.message}")]) for s in plan.skipped]
        yield from self.line_widgets([*skips, *total_lines(plan)])
        width = min(self.app.size.width, FRAME_WIDTH) - FRAME_EDGES
        if plan.sweep:
            yield Static(self.paint(*sweep_table(plan, width)), classes="caption targets")
        if several:
            if not plan.sweep or any(standing.state for standing in standings):
                yield Static(self.paint(*target_table(tasks, standings, width)), classes="caption targets")
            yield from self.line_widgets(list(bulk_lines(tasks, () if plan.sweep else standings)))
        elif tasks:
            yield from self.line_widgets(list(single_lines(tasks[0], standings[0])))
        if commands := flag_to_a_line(plan.commands()):
            yield Static(self.paint(Span("The same with gcloud", "muted")), classes="caption")
            yield Code(self.paint_shell(commands))

    def action_yes(self) -> None:
        if self.plan and self.plan.tasks:
            self.agree(self.plan)

    def action_copy(self) -> None:
        if self.plan:
            self.copy(flag_to_a_line(self.plan.commands()))

    def action_more(self) -> None:
        if self._more:
            self.hand_on(self._more())


# The sheet that follows a job as it runs.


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
            tone = event_span(alert["what"], alert["text"]).tone
            yield Span(f"{alert['text']}\n", tone if tone in ("warn", "bad") else "plain")
    yield Span(_tail(job), "muted")


def _tail(job: Job) -> str:
    try:
        with job.output_file.open("rb") as output:
            output.seek(max(0, job.output_file.stat().st_size - _OUTPUT_TAIL))
            return output.read(_OUTPUT_TAIL).decode(errors="replace")
    except OSError:
        return ""
