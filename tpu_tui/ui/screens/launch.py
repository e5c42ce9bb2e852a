"""The forms that say how a run is seen through: for a launch, and for a babysitter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Collapsible, Input, Select, Static

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption
from tpu_tui.ops.planning.launch import Launch, axes_in
from tpu_tui.ops.planning.terms import BABYSIT_TERMS, LAUNCH_TERMS, Term, is_count
from tpu_tui.ops.planning.watch import checked_policy
from tpu_tui.ops.records.plan import Plan, RunPolicy
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.text import one_line, plural
from tpu_tui.ui.screens.deploy import RecipeFields
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, field, page
from tpu_tui.ui.spans import Span

_NEW = -1


class _PolicyForm(Dialog[Plan]):
    """It checks what it can as it is typed, and hands on to the dialog that makes the plan."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "yes")]
    keys = "tab next · ctrl+s review · esc cancel"

    def _next_dialog(self) -> Dialog[Plan]:
        raise NotImplementedError

    def _outlook(self) -> str:
        """What comes next, in a few words. Raises for a field that is wrong."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self._check()

    def on_select_changed(self) -> None:
        self._check()

    def on_input_changed(self) -> None:
        self._check()

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_yes(self) -> None:
        if self._check():
            self.hand_on(self._next_dialog())

    def _check(self) -> bool:
        self.query(".wrong").remove_class("wrong")
        try:
            text, right = self.paint(Span(self._outlook(), "muted")), True
        except TpuTuiError as error:
            text, right = self.paint_error(error, " "), False
            if isinstance(error, BadCreateOption):
                self.query(f"#{error.key}").add_class("wrong")
        self.query_one("#problem", Static).update(text)
        self.query_one("#yes").disabled = not right
        return right

    def _policy(self, terms: Sequence[Term]) -> RunPolicy:
        chosen = {term.key: value for term in terms if (value := self._term(term)) is not None}
        return checked_policy(RunPolicy(**chosen))

    def _term(self, term: Term) -> Any:
        def items(text: str) -> tuple[Any, ...]:
            return tuple(term.parse(item.strip()) for item in text.split(",") if item.strip())

        if term.choices:
            return self.query_one(f"#{term.key}", Select).value
        return self._read(term.key, items if term.repeated else term.parse, None)

    def _read(self, key: str, parse: Callable[[str], Any], empty: Any) -> Any:
        text = "".join(widget.value for widget in self.query(f"#{key}").results(Input)).strip()
        try:
            return parse(text) if text else empty
        except BadInput as error:
            raise BadCreateOption(key, error.message, error.hint) from error


class BabysitForm(_PolicyForm):
    AUTO_FOCUS = "#restarts"

    def __init__(self, heading: str, review: Callable[[RunPolicy], Dialog[Plan]]) -> None:
        super().__init__(heading)
        self._review = review

    def body(self) -> ComposeResult:
        yield page(*map(_row, BABYSIT_TERMS))
        yield _foot("Review")

    def _outlook(self) -> str:
        self._policy(BABYSIT_TERMS)
        return "Left as they are, it never ends a run, deletes a TPU or changes zone."

    def _next_dialog(self) -> Dialog[Plan]:
        return self._review(self._policy(BABYSIT_TERMS))


class LaunchForm(_PolicyForm):
    AUTO_FOCUS = "#run"

    def __init__(
        self,
        tpus: Sequence[Tpu],
        recipes: dict[str, Recipe],
        review: Callable[[Tpu | None, Launch], Dialog[Plan]],
    ) -> None:
        """`review` gets None for a new TPU, and a launch that has yet to be given its TPU's name."""
        super().__init__("Launch a run")
        self._tpus, self._review = tpus, review
        self._fields = RecipeFields(recipes)

    def body(self) -> ComposeResult:
        choices = [(Content("a new one"), _NEW)]
        for number, tpu in enumerate(self._tpus):
            choices.append((Content(one_line(f"{tpu.name}  {tpu.accelerator_type} · {tpu.zone}")), number))
        common = [term for term in reversed(LAUNCH_TERMS) if term.common]  # in the order in which they happen
        more = [
            field("Sweep", entry("", "LR=1e-3,3e-4 or a count: a run for each", id="sweep")),
            field("Parallel", entry("", "the most TPUs for a sweep; else one for each run", id="parallel")),
            *(_row(term) for term in LAUNCH_TERMS if not term.common),
            *self._fields.rows("source", "dest", "setup"),
        ]
        yield page(
            field("TPU", Select(choices, allow_blank=False, id="tpu", compact=True)),
            self._fields.chooser(),
            *self._fields.rows("run", "env"),
            *map(_row, common),
            Collapsible(*more, title="A sweep, restarts, limits and more"),
        )
        yield _foot("Next")

    def _outlook(self) -> str:
        self._fields.follow_choice()
        launch, tpu = self._launch(), self._chosen()
        if not launch.recipe.run.strip():
            raise BadCreateOption("run", "There is no run to launch.", "Give its command.")
        runs = len(self._read("sweep", lambda _: launch.members, {})) or 1
        if launch.parallel and not launch.is_sweep:
            raise BadCreateOption("parallel", "Parallel is for a sweep.", "Fill in Sweep, or leave it empty.")
        count = min(runs, launch.parallel or runs)
        if tpu is None:
            return (
                f"Next you describe the {'TPU' if count == 1 else plural(count, 'TPU')}, and see the price."
            )
        if launch.each or launch.count:
            raise BadCreateOption("sweep", "A sweep makes its own TPUs.", "Choose a new one, above.")
        return f"It replaces any run on {tpu.name}, and brings that TPU back whenever it dies."

    def _next_dialog(self) -> Dialog[Plan]:
        return self._review(self._chosen(), self._launch())

    def _chosen(self) -> Tpu | None:
        number = self.query_one("#tpu", Select).value
        return self._tpus[number] if isinstance(number, int) and number != _NEW else None

    def _launch(self) -> Launch:
        launch = Launch("tpu", self._fields.recipe(), policy=self._policy(LAUNCH_TERMS))
        launch = replace(launch, parallel=self._read("parallel", _parallel, None))
        sweep = self._read("sweep", str, "")
        if is_count(sweep):
            return replace(launch, count=int(sweep))
        return replace(launch, each=self._read("sweep", axes_in, ()))


def _parallel(text: str) -> int:
    if not is_count(text) or not int(text):
        raise BadInput(f"{text!r} is not a number of TPUs.", "Give 1 or more.")
    return int(text)


def _row(term: Term) -> Widget:
    if not term.choices:
        return field(term.label, entry("", term.example, id=term.key))
    choices = [(Content(words), key) for key, words in term.choices.items()]
    return field(term.label, Select(choices, allow_blank=False, id=term.key, compact=True))


def _foot(verb: str) -> Widget:
    return Vertical(Static(id="problem"), buttons(verb), id="below")
