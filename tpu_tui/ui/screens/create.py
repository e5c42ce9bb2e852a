"""The form for a new TPU."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Checkbox, Collapsible, Input, Select, Static

from tpu_tui.cloud.tpu_api.changes import list_syntax
from tpu_tui.errors import TpuTuiError
from tpu_tui.fleet.select import full_zones
from tpu_tui.model import SCHEDULINGS, split_type
from tpu_tui.ops.planning.create_fields import FIELDS, CreateField
from tpu_tui.ops.planning.create_options import (
    BadCreateOption,
    CreateOptions,
    default_runtime,
    normalized,
    preset,
)
from tpu_tui.ops.planning.new_tpu import draft_create, plan_create
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import Plan
from tpu_tui.text import parse_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.dialogs import Dialog, Tick, buttons, entry, field, page

_MORE = {key: row for key, row in FIELDS.items() if row.label}
_PICKED = ("zone", "accelerator_type", "version", "scheduling")
_NOTHING = [(Content("…"), "")]


class CreateForm(Dialog[Plan]):
    AUTO_FOCUS = "#name"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "yes"), Binding("c", "copy")]
    keys = "tab next · ctrl+s review · esc cancel"

    def __init__(self, planner: Planner, name: str, zone: str) -> None:
        super().__init__("Create a TPU")
        self._planner = planner
        self._settings = planner.session.settings
        self._first_name, self._first_zone = name, zone or self._settings.zone
        self._base = CreateOptions()  # the chosen preset, for values that a one-line field cannot hold
        self._offers: dict[str, list[str]] = {}
        self._chosen_for: tuple[str, str] | None = None
        self._catalog_error: TpuTuiError | None = None
        self._bad_default_zone: BadCreateOption | None = None
        self._bad_preset: BadCreateOption | None = None
        self.draft: Plan | None = None

    def body(self) -> ComposeResult:
        with VerticalScroll(id="fields", can_focus=False):
            yield field("Name", entry(self._first_name, id="name"))
            if self._settings.presets:
                yield field(
                    "Preset",
                    Select(_options(self._settings.presets), prompt="none", id="preset", compact=True),
                )
            for key, label in zip(_PICKED, ("Zone", "Type", "Runtime", "Scheduling"), strict=True):
                yield field(label, Select(_NOTHING, allow_blank=False, id=key, compact=True))
            yield field("Queued", _tick("queued", "wait in Google's queue for capacity"))
            with Collapsible(title="More settings"):
                yield field("Other zones", entry("", "tried in turn, such as euw4a,usc1a", id="other_zones"))
                yield field("Retry every", entry("", "60s, to outlast a stockout", id="retry"))
                yield field("Replace", _tick("replace", "a dead TPU that has this name"))
                for row in _MORE.values():
                    yield field(row.label, _input(row))
        yield Vertical(page(Static(id="preview", classes="code")), buttons("Review"), id="below")

    def on_mount(self) -> None:
        self._offer("scheduling", SCHEDULINGS, self._settings.scheduling)
        self.run_worker(self._load_zones())

    async def _load_zones(self) -> None:
        try:
            known = full_zones(self._first_zone)
        except TpuTuiError as error:
            hint = "Choose one here. To correct the default: tpu-tui config set zone ZONE"
            self._bad_default_zone = BadCreateOption("zone", f"The default zone: {error.message}", hint)
            self._first_zone, known = "", ()
            self._preview()
        self._offer("zone", known[:1], *known[:1])
        self.query_one("#other_zones", Input).value = ",".join(known[1:])
        if zones := await self._ask(self._planner.catalog.zones):
            self._offers["zone"] = zones
            # No other zone stands in for a bad default: the user chooses.
            choices = ["", *zones] if self._bad_default_zone else zones
            self._offer("zone", choices, self._value("zone"))

    @work(group="offers", exclusive=True)
    async def _load_offers(self, zone: str) -> None:
        catalog = self._planner.catalog
        types = await self._ask(lambda: catalog.types(zone))
        versions = await self._ask(lambda: catalog.versions(zone))
        family = self._settings.family or split_type(types[0] if types else "")[0]
        self._offers["version"] = versions
        wanted = self._base.accelerator_type or f"{family}-{self._base.size or 8}"
        self._offer("accelerator_type", types, self._value("accelerator_type"), wanted)
        self._choose_runtime()

    async def _ask(self, call: Callable[[], list[str]]) -> list[str]:
        try:
            self._catalog_error = None
            return await in_thread(call)
        except TpuTuiError as error:
            self._catalog_error = error
            self._preview()
            return []

    def _choose_runtime(self) -> None:
        """A runtime goes with a family, so a choice of the user's stands until the family changes."""
        accelerator = self._value("accelerator_type")
        family = (split_type(accelerator)[0], self._base.version)
        kept = self._value("version") if family == self._chosen_for else ""
        self._chosen_for = family
        preset_fits = split_type(self._base.accelerator_type)[0] in ("", family[0])
        of_preset = self._base.version if preset_fits else ""
        usual = default_runtime(accelerator, self._settings)
        preferred = [version for version in (kept, of_preset, usual) if version]
        self._offer("version", self._offers.get("version", ()), *preferred)

    def _offer(self, key: str, choices: Iterable[str], *preferred: str) -> None:
        select, choices = self.query_one(f"#{key}", Select), list(choices)
        chosen = next((choice for choice in (*preferred, *choices) if choice in choices), "")
        before = select.value
        with select.prevent(Select.Changed):
            select.set_options(_options(choices) or _NOTHING)
            select.value = chosen
        if chosen != before:
            self._picked(key)

    def on_select_changed(self, event: Select.Changed) -> None:
        self._picked(event.select.id or "")

    def _picked(self, key: str) -> None:
        if key == "preset":
            self._apply_preset(self._value("preset"))
        elif key == "zone" and (zone := self._value("zone")):
            self._load_offers(zone)
        elif key == "accelerator_type":
            self._choose_runtime()
        self._preview()

    def _apply_preset(self, name: str) -> None:
        try:
            base = normalized(preset(self._settings, name)) if name else CreateOptions()
            zones = full_zones(base.zone or self._first_zone) or (self._value("zone"),)
        except TpuTuiError as error:
            self._bad_preset = BadCreateOption("preset", error.message, error.hint)
            return
        self._base, self._bad_preset = base, None
        self.query_one("#other_zones", Input).value = ",".join(zones[1:])
        for key in ("queued", *_MORE):
            widget = self.query_one(f"#{key}")
            if isinstance(widget, Checkbox):
                widget.value = getattr(base, key)
            elif isinstance(widget, Input):
                widget.value = _as_text(FIELDS[key], getattr(base, key))
        self._offer("scheduling", SCHEDULINGS, base.scheduling, self._settings.scheduling)
        self._offer("accelerator_type", ())
        self._offer("zone", dict.fromkeys([zones[0], *self._offers.get("zone", ())]), zones[0])
        self._picked("zone")

    def on_input_changed(self) -> None:
        self._preview()

    def on_checkbox_changed(self) -> None:
        self._preview()

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_copy(self) -> None:
        if self.draft:
            self.copy(self.draft.commands())

    def action_yes(self) -> None:
        if self.draft:
            self.run_worker(self._review(*self._request(), self._value("replace")))

    async def _review(self, planner: Planner, name: str, wishes: CreateOptions, replace_dead: bool) -> None:
        confirm = Confirm("Create", lambda: plan_create(planner, name, wishes, replace_dead=replace_dead))
        if plan := await self.app.push_screen_wait(confirm):
            self.finish(plan)

    def _preview(self) -> None:
        self.query(".wrong").remove_class("wrong")
        self.draft = None
        try:
            if problem := self._catalog_error or self._bad_preset:
                raise problem
            if self._bad_default_zone and not self._value("zone"):
                raise self._bad_default_zone
            if all(map(self._value, _PICKED)):
                self.draft = draft_create(*self._request())
            notes = "".join(f"# {note}\n" for note in self.draft.tasks[0].notes) if self.draft else ""
            text = self.paint_shell(
                notes + self.draft.commands() if self.draft else "Choose a zone and a type."
            )
        except TpuTuiError as error:
            text = self.paint_error(error)
            if isinstance(error, BadCreateOption):
                self.query(f"#{error.key}").add_class("wrong")
        self.query_one("#preview", Static).update(text)
        self.query_one("#yes").disabled = self.draft is None

    def _request(self) -> tuple[Planner, str, CreateOptions]:
        values = {key: self._value(key) for key in (*_PICKED, "queued")}
        values |= {key: self._parsed(row) for key, row in _MORE.items()}
        values["zone"] = f"{values['zone']},{self._value('other_zones')}"
        retry = parse_duration(self._value("retry")) if self._value("retry") else None
        self._planner.options = replace(self._planner.options, retry=retry)
        return self._planner, self._value("name"), CreateOptions(**values)

    def _parsed(self, row: CreateField) -> Any:
        value, of_preset = self._value(row.key), getattr(self._base, row.key)
        if row.type is bool:
            return value
        untouched = value == _as_text(row, of_preset).strip()
        return of_preset if untouched else row.parse(value)

    def _value(self, key: str) -> Any:
        value = self.query_one(f"#{key}").value  # type: ignore[attr-defined]
        if value is Select.NULL:
            return ""
        return value.strip() if isinstance(value, str) else value


def _options(choices: Iterable[str]) -> list[tuple[Content, str]]:
    return [(Content(choice or "…"), choice) for choice in choices]


def _tick(key: str, words: str) -> Widget:
    return Tick(words, id=key, compact=True)


def _input(row: CreateField) -> Widget:
    return _tick(row.key, row.example) if row.type is bool else entry("", row.example, id=row.key)


def _as_text(row: CreateField, value: Any) -> str:
    if isinstance(value, dict):
        value = tuple(f"{name}={item}" for name, item in value.items())
    if isinstance(value, tuple):
        value = " ".join(value) if row.repeated else list_syntax(value)
    return "".join(character if character.isprintable() else "⏎" for character in str(value or ""))
