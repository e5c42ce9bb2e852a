"""The dialog that shows a plan. It keeps the targets that it opened with, however the table moves."""

from collections.abc import Callable, Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, Label, Static

from tpu_tui.ops.records.plan import Plan
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.screens.commands import Code, flag_to_a_line
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, page
from tpu_tui.ui.screens.plan_view import Line, RowFacts, StandingOf, bulk_lines, single_lines, target_table
from tpu_tui.ui.spans import Span

_FRAME_WIDTH = 104  # as in the stylesheet
_FRAME_EDGES = 7  # its border, its padding and a scrollbar


class Confirm(Dialog[Plan]):
    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "yes"),
        Binding("c", "copy"),
        Binding("n", "back"),
        Binding("m", "more"),
    ]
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
            self.query_one("#frame").border_subtitle = Dialog.keys
            return
        await sheet.remove_children()
        if plan.typed_confirmation:
            self.add_class("danger")
        await sheet.mount_all(self._sections(plan))
        self.query_one("#frame").border_title = Content(f"{self.heading} · {plan.project}")
        if typed := plan.typed_confirmation:
            self.query_one("#ask", Label).update(self.paint("Press y, then type ", Span(typed, "bad bold")))
            self.query_one("#typed").display = True
        self.query_one("#yes").disabled = not plan.tasks
        self.plan = plan

    def _sections(self, plan: Plan) -> Iterator[Widget]:
        tasks, standings = plan.tasks, [self._standing(task) for task in plan.tasks]
        if len(tasks) > 1:  # so that no target can hide below the fold
            names = ", ".join(task.ref.name for task in tasks)
            yield Static(self.paint(Span(f"{len(tasks)} TPUs: ", "warn bold"), names), classes="block")
        skips = [Line(Span("Skipped", "warn bold"), [Span(f"{s.ref}: {s.message}")]) for s in plan.skipped]
        yield from self.line_widgets(skips)
        if len(tasks) > 1:
            width = min(self.app.size.width, _FRAME_WIDTH) - _FRAME_EDGES
            yield Static(self.paint(*target_table(tasks, standings, width)), classes="caption targets")
            yield from self.line_widgets(list(bulk_lines(tasks, standings)))
        elif tasks:
            yield from self.line_widgets(list(single_lines(tasks[0], standings[0])))
        if commands := flag_to_a_line(plan.commands()):
            yield Static(self.paint(Span("The same with gcloud", "muted")), classes="caption")
            yield Code(self.paint_shell(commands))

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
            self.copy(flag_to_a_line(self.plan.commands()))

    def action_more(self) -> None:
        if self._more:
            self.hand_on(self._more())

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.add_class("wrong")
        self.action_yes()

    def on_input_changed(self, event: Input.Changed) -> None:
        event.input.remove_class("wrong")
