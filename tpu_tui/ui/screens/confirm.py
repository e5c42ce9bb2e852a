"""The dialog that shows a plan. It keeps the targets that it opened with, however the table moves."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, Label, Static

from tpu_tui.ops.records.plan import Plan, Task
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, page
from tpu_tui.ui.spans import Span


class Confirm(Dialog[Plan]):
    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes"), Binding("c", "copy"), Binding("n", "back")]
    keys = "y confirm · c copy gcloud · esc cancel"

    def __init__(self, verb: str, make_plan: Callable[[], Plan], *, danger: bool = False) -> None:
        super().__init__(verb, "danger" if danger else "")
        self.plan: Plan | None = None
        self._make_plan = make_plan
        self._danger = danger

    def body(self) -> ComposeResult:
        yield page(Static(self.paint(Span("Reading the current state…", "muted"))))
        yield buttons(self.heading, Label(id="ask"), entry(id="typed"), danger=self._danger)

    def on_mount(self) -> None:
        self.query_one("#typed").display = False
        self.query_one("#yes").disabled = True
        self.run_worker(self._load())

    async def _load(self) -> None:
        sheet = self.query_one(".page")
        try:
            plan = await in_thread(self._make_plan)
        except Exception as error:
            sheet.query_one(Static).update(self.paint_error(explained(error), "\n\n"))
            return
        await sheet.remove_children()
        await sheet.mount_all(self._sections(plan))
        self.query_one("#frame").border_title = Content(f"{self.heading} · {plan.project}")
        if typed := plan.typed_confirmation:
            self.query_one("#ask", Label).update(self.paint("Press y, then type ", Span(typed, "bad bold")))
            self.query_one("#typed").display = True
        self.query_one("#yes").disabled = not plan.tasks
        self.plan = plan

    def _sections(self, plan: Plan) -> Iterator[Widget]:
        if len(plan.tasks) > 1:  # so that no target can hide below the fold
            names = ", ".join(task.ref.name for task in plan.tasks)
            yield Static(self.paint(Span(f"{len(plan.tasks)} TPUs: ", "warn bold"), names), classes="block")
        for skip in plan.skipped:
            yield _labelled(
                self.paint(Span("Skipped", "warn bold")), self.paint(f"{skip.ref}: {skip.message}")
            )
        for task in plan.tasks:
            yield from self._task_lines(task)
        if commands := plan.commands():
            yield Static(self.paint(Span("The same with gcloud", "muted")), classes="caption")
            yield Static(self.paint_shell(commands), classes="code")

    def _task_lines(self, task: Task) -> Iterator[Widget]:
        name = Span(task.ref.name, "plain bold")
        yield Static(
            self.paint(name, Span(f"  {task.ref.zone} · {task.summary}", "muted")), classes="caption"
        )
        for number, step in enumerate(task.steps, 1):
            yield _labelled(self.paint(Span(f"{number:>4}", "accent")), self.paint(step.title))
        for label, tone, lines in (
            ("Held", "bad bold", task.overrides),
            ("Lost", "bad bold", task.losses),
            ("Note", "muted bold", task.notes),
        ):
            for line in lines:
                text = Span(line, "muted" if label == "Note" else "plain")
                yield _labelled(self.paint(Span(label, tone)), self.paint(text))

    def action_yes(self) -> None:
        if self.plan is None or not self.plan.tasks:
            return
        typed = self.query_one("#typed", Input)
        if typed.value.strip() == self.plan.typed_confirmation:
            self.finish(self.plan)
        else:
            self.set_focus(typed)

    def action_copy(self) -> None:
        if self.plan:
            self.copy(self.plan.commands())

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.add_class("wrong")
        self.action_yes()

    def on_input_changed(self, event: Input.Changed) -> None:
        event.input.remove_class("wrong")


def _labelled(label: Text, text: Text) -> Horizontal:
    return Horizontal(Label(label), Static(text), classes="labelled")
