"""The deploy dialog. It opens on the last deploy, so repeating one is a single `y`."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Collapsible, Label, Select, Static

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Tpu
from tpu_tui.remote.deploys.changes import Changes, changed_files
from tpu_tui.remote.deploys.preview import preview
from tpu_tui.remote.deploys.recipes import Recipe
from tpu_tui.remote.deploys.secrecy import masked
from tpu_tui.remote.status import RunStatus
from tpu_tui.settings import Settings
from tpu_tui.text import one_line, plural, short_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.failures import explained
from tpu_tui.ui.screens.commands import Code, flag_to_a_line
from tpu_tui.ui.screens.dialogs import Dialog, buttons, labelled, page
from tpu_tui.ui.screens.recipe_fields import RecipeFields
from tpu_tui.ui.spans import Span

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
