"""The deploy dialog. It opens on the last deploy, so repeating one is a single `y`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.widgets import Input, Select, Static

from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.preview import preview
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.settings import Settings
from tpu_tui.text import plural, printable
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, field, page
from tpu_tui.ui.spans import Span

_FIELDS = {
    "source": ("Source", "a folder on this machine"),
    "dest": ("Destination", "under ~ on each worker; by default the folder's name"),
    "setup": ("Setup", "runs on every worker first"),
    "run": ("Run", "starts on every worker, detached"),
}


class DeployDialog(Dialog[Recipe]):
    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes"), Binding("c", "copy")]
    keys = "y deploy · tab edit · c copy gcloud · esc cancel"

    def __init__(self, settings: Settings, tpus: Sequence[Tpu], recipes: dict[str, Recipe]) -> None:
        super().__init__(f"Deploy to {', '.join(tpu.name for tpu in tpus)}")
        self._settings, self._tpus, self._recipes = settings, tpus, recipes
        self._recipe = next(iter(recipes.values()))
        self._script = ""

    def body(self) -> ComposeResult:
        options = [(Content(printable(label)), label) for label in self._recipes]
        with Vertical(id="above"):
            yield field("Recipe", Select(options, allow_blank=False, compact=True))
            for key, (label, hint) in _FIELDS.items():
                yield field(label, entry(self._text(key), hint, id=key))
            yield Static(id="size", classes="caption")
        yield page(Static(id="preview", classes="code"))
        yield buttons("Deploy")

    def on_select_changed(self, event: Select.Changed) -> None:
        if (chosen := self._recipes[str(event.value)]) is not self._recipe:
            self._recipe = chosen
            for key in _FIELDS:
                self.query_one(f"#{key}", Input).value = self._text(key)
        self.on_input_changed()

    def on_input_changed(self) -> None:
        self._check(accept=False)

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_yes(self) -> None:
        self._check(accept=True)

    def action_copy(self) -> None:
        self.copy(self._script)

    @work(exclusive=True)
    async def _check(self, *, accept: bool) -> None:
        if (recipe := await self._measure()) and accept:
            self.finish(recipe)

    async def _measure(self) -> Recipe | None:
        size, script = self.query_one("#size", Static), self.query_one("#preview", Static)
        typed = {key: self.query_one(f"#{key}", Input).value for key in _FIELDS}
        edits: dict[str, Any] = {key: text for key, text in typed.items() if text != self._text(key)}
        try:
            recipe = self._recipe.override(**edits)
            found = await in_thread(lambda: preview(self._settings, self._tpus, recipe))
        except Exception as error:
            self._script = ""
            size.update("")
            script.update(self.paint_error(explained(error)))
            return None
        self._script = found.script
        workers = plural(sum(tpu.worker_count for tpu in self._tpus), "worker")
        after = Span(f" to {workers}; only differences are sent. With gcloud:", "muted")
        size.update(self.paint(Span(found.summary, "plain bold"), after))
        script.update(self.paint_shell(found.script.strip()))
        return recipe

    def _text(self, key: str) -> str:
        """A script of several lines is shown on one, and is kept as it was unless it is edited."""
        value = getattr(self._recipe, key) or ""
        if isinstance(value, Path) and value.is_relative_to(Path.home()):
            value = "~" / value.relative_to(Path.home())
        return printable(str(value)).strip().replace("\n", "; ")
