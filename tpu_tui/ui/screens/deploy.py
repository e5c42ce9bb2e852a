"""The deploy dialog, and a recipe's fields."""

import asyncio
import os
import re
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from rich.highlighter import Highlighter
from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Collapsible, Input, Label, Select, Static

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.preview import preview
from tpu_tui.remote.deploys.recipes import MASK, Recipe, looks_secret, masked, not_set
from tpu_tui.remote.deploys.store import Changes, changed_files
from tpu_tui.remote.status import RunStatus
from tpu_tui.settings import Settings
from tpu_tui.text import one_line, plural, printable, short_duration
from tpu_tui.ui.background import explained, in_thread
from tpu_tui.ui.screens.dialogs import Dialog, buttons, entry, field, labelled, page
from tpu_tui.ui.screens.plan_view import Code, flag_to_a_line
from tpu_tui.ui.spans import Span

# The fields that edit a recipe, which the deploy and launch dialogs share. No secret is ever drawn.


_FIELDS = {
    "source": ("Source", "a folder on this machine"),
    "dest": ("Destination", "under ~ on each worker; by default the folder's name"),
    "setup": ("Setup", "runs on every worker first"),
    "run": ("Run", "starts on every worker, detached"),
    "env": ("Environment", "LR=3e-4 HF_TOKEN; a name alone has this shell's value"),
}
# Its quotes may still be open, since it is being typed.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=((?:'[^']*'?|"[^"]*"?|\\.|[^\s'"])+)""")


class RecipeFields:
    def __init__(self, recipes: dict[str, Recipe]) -> None:
        self._recipes = recipes
        self._recipe = next(iter(recipes.values()))
        options = [(Content(printable(label)), label) for label in recipes]
        self._select = Select(options, allow_blank=False, id="recipe", compact=True)
        self._masker = _Masker(self._recipe)
        self._inputs: dict[str, Input] = {}
        for key, (_, hint) in _FIELDS.items():
            self._inputs[key] = entry(self._text(key), hint, id=key)
            self._inputs[key].highlighter = self._masker

    def chooser(self) -> Widget:
        return field("Recipe", self._select)

    def rows(self, *keys: str) -> list[Widget]:
        return [field(_FIELDS[key][0], self._inputs[key]) for key in keys or _FIELDS]

    def follow_choice(self) -> None:
        """Fill the fields from the chosen recipe, if that is another."""
        if (chosen := self._recipes[str(self._select.value)]) is not self._recipe:
            self._recipe = self._masker.recipe = chosen
            for key, widget in self._inputs.items():
                widget.value = self._text(key)

    def recipe(self) -> Recipe:
        """Raises BadInput. What has not been edited is kept exactly, though one line cannot show it so."""
        edits: dict[str, Any] = {
            key: widget.value for key, widget in self._inputs.items() if widget.value != self._text(key)
        }
        if "env" not in edits:
            return self._recipe.override(**edits)
        edits["env"] = self._variables(edits["env"])
        return replace(self._recipe, env={}).override(**edits)

    def _variables(self, text: str) -> dict[str, str]:
        shown = self._shown_env()
        return {
            name: self._recipe.env[name] if value == shown.get(name) else value
            for name, value in variables_in(text).items()
        }

    def _shown_env(self) -> dict[str, str]:
        plain = self._recipe.plain_env
        return {name: _on_one_line(plain[name]) if name in plain else MASK for name in self._recipe.env}

    def _text(self, key: str) -> str:
        if key == "env":
            pairs = self._shown_env().items()
            return " ".join(
                f"{name}={value if value == MASK else shlex.quote(value)}" for name, value in pairs
            )
        value = getattr(self._recipe, key) or ""
        if isinstance(value, Path) and value.is_relative_to(Path.home()):
            value = "~" / value.relative_to(Path.home())
        return _on_one_line(str(value).strip())


def variables_in(text: str) -> dict[str, str]:
    """A name alone has this shell's value. Raises BadInput."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput("The environment has an open quote.", "Write it like A=1 B='two words'.") from error
    variables = {}
    for name, has_value, value in (word.partition("=") for word in words):
        if not has_value and name not in os.environ:
            raise not_set([name])
        variables[name] = value if has_value else os.environ[name]
    return variables


def variables_entry(text: str) -> Input:
    """For variables that belong to no recipe here."""
    typed = entry(text, _FIELDS["env"][1])
    typed.highlighter = _Masker(Recipe(source=Path()))
    return typed


class _Masker(Highlighter):
    """Draws a dot for each character of a secret value, so that the cursor stays in its place."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def highlight(self, text: Text) -> None:
        def hidden(match: re.Match[str]) -> str:
            name, value = match.groups()
            secret = name in self.recipe.secrets or looks_secret(name.replace("-", "_"), value)
            return f"{name}={'•' * len(value)}" if secret else match[0]

        text.plain = _ASSIGNMENT.sub(hidden, text.plain)


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", "; ")


# The deploy dialog. It opens on the last deploy, so repeating one is a single `y`.


_MOST_NAMED = 6


class DeployDialog(Dialog[Recipe]):
    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("y", "yes"), Binding("c", "copy"), Binding("s", "fold")]
    keys = "y deploy · tab edit · s script · c copy it · esc cancel"

    def __init__(
        self,
        settings: Settings,
        tpus: Sequence[Tpu],
        recipes: dict[str, Recipe],
        read_run: Callable[[Tpu], Awaitable[RunStatus]] | None = None,
    ) -> None:
        super().__init__(f"Deploy to {', '.join(tpu.name for tpu in tpus)}")
        self._settings, self._tpus, self._read_run = settings, tpus, read_run
        self._fields = RecipeFields(recipes)
        self._script = ""
        self._checked: Recipe | None = None
        self._compared: object = None  # what the line of changes was worked out for

    def body(self) -> ComposeResult:
        stops = self.paint(Span("any run that is going; looking…" if self._read_run else "any run", "muted"))
        yield page(
            labelled(Label("Stops"), Static(stops, id="stops")),
            labelled(Label("Sends"), Static(id="size")),
            labelled(Label("Changed"), Static(id="changes")),
            labelled(Label("Starts"), Static(id="starts")),
            self._fields.chooser().add_class("caption"),
            *self._fields.rows(),
            Collapsible(Code(id="preview"), title="The same with gcloud compute tpus tpu-vm ssh"),
        )
        yield buttons("Deploy")

    def on_mount(self) -> None:
        if self._read_run:
            self.run_worker(self._look_at_runs(self._read_run), group="runs")

    def on_select_changed(self, event: Select.Changed) -> None:
        self._fields.follow_choice()
        self.on_input_changed()

    def on_input_changed(self) -> None:
        self._check(accept=False)

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_yes(self) -> None:
        with suppress(TpuTuiError):  # the check says what is wrong
            if (recipe := self._fields.recipe()) == self._checked:
                self.finish(recipe)  # at once, so that the next key reaches the main screen
                return
        self._check(accept=True)

    def action_copy(self) -> None:
        self.copy(self._script)

    def action_fold(self) -> None:
        script = self.query_one(Collapsible)
        script.collapsed = not script.collapsed

    @work(exclusive=True)
    async def _check(self, *, accept: bool) -> None:
        if (recipe := await self._measure()) and accept:
            self.finish(recipe)

    async def _measure(self) -> Recipe | None:
        try:
            recipe = self._fields.recipe()
            found = await in_thread(lambda: preview(self._settings, self._tpus, recipe))
        except Exception as error:
            self._script, self._compared, self._checked = "", None, None
            self.workers.cancel_group(self, "changes")
            self.query_one("#size", Static).update(self.paint_error(explained(error)))
            self.query_one(Code).show(self.paint())
            self._say("changes")
            self._say("starts")
            return None
        self._script, self._checked = flag_to_a_line(found.script), recipe
        self.query_one(Code).show(self.paint_shell(self._script.strip()))
        workers = plural(sum(tpu.worker_count for tpu in self._tpus), "worker")
        after = Span(f" to {workers}; only differences are sent", "muted")
        self._say("size", Span(found.summary, "plain bold"), after)
        run = one_line(masked(recipe.run, recipe.secret_env.values()))
        self._say("starts", Span(run, "good") if run else Span("nothing: there is no run command", "warn"))
        if (place := (recipe.name, recipe.source, recipe.dest)) != self._compared:
            self._compared = place
            self._compare(recipe)
        return recipe

    @work(group="changes", exclusive=True)
    async def _compare(self, recipe: Recipe) -> None:
        refs = [tpu.ref for tpu in self._tpus]
        try:
            changes = await in_thread(lambda: changed_files(self._settings, refs, recipe))
        except (OSError, TpuTuiError) as error:
            self._say("changes", Span(f"not known. {explained(error).message}", "muted"))
        else:
            self._say("changes", *_change_spans(changes))

    async def _look_at_runs(self, read_run: Callable[[Tpu], Awaitable[RunStatus]]) -> None:
        statuses = await asyncio.gather(*map(read_run, self._tpus))
        self._say("stops", *_stop_spans(list(zip(self._tpus, statuses, strict=True))))

    def _say(self, line: str, *spans: Span) -> None:
        self.query_one(f"#{line}", Static).update(self.paint(*spans))


def _stop_spans(statuses: Sequence[tuple[Tpu, RunStatus]]) -> list[Span]:
    lines: list[list[Span]] = []
    for tpu, status in statuses:
        if alive := next((worker for worker in status.workers if worker.state == "running"), None):
            age = f" for {short_duration(time.time() - alive.started)}" if alive.started else ""
            command = f": {one_line(masked(alive.command))}" if alive.command else ""
            by = f", begun by {alive.tag.owner}" if alive.tag else ""
            lines.append(
                [Span(f"the run on {tpu.name}", "warn bold"), Span(f", {status.summary}{age}{by}{command}")]
            )
    if unread := [tpu.name for tpu, status in statuses if status.counts["unknown"]]:
        lines.append([Span(f"any run on {', '.join(unread)}, which could not be read yet", "warn")])
    spans = [span for line in lines for span in (*line, Span("\n"))]
    return spans[:-1] or [Span("nothing: no run is going", "muted")]


def _change_spans(changes: Changes | None) -> list[Span]:
    if changes is None:
        return [Span("not known: this recipe has not been deployed there before", "muted")]
    looks = (("~", "warn"), ("+", "good"), ("-", "bad"))
    spans = [
        Span(f"{sign}{one_line(path)}  ", tone)
        for (sign, tone), paths in zip(looks, changes, strict=True)
        for path in paths
    ]
    if len(spans) > _MOST_NAMED:
        return [*spans[:_MOST_NAMED], Span(f"and {len(spans) - _MOST_NAMED} more", "muted")]
    return spans or [Span("no file, since the last deploy", "muted")]
