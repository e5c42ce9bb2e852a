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
from tpu_tui.ops.planning.create_options import (
    BadCreateOption,
    CreateOptions,
    default_runtime,
    parse_list,
    parse_map,
    preset,
)
from tpu_tui.ops.planning.new_tpu import draft_create, plan_create
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import Plan
from tpu_tui.text import parse_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.dialogs import Dialog, Tick, buttons, entry, field, page

# Each setting's label, and an example; a checkbox has none.
_RARE: dict[str, tuple[str, str | None]] = {
    "other_zones": ("Other zones", "tried in turn, such as euw4a,usc1a"),
    "retry": ("Retry every", "60s, to outlast a stockout"),
    "replace": ("Replace", None),
    "node_count": ("Slices", "2 or more; needs Queued"),
    "valid_until_duration": ("Valid for", "6h; needs Queued"),
    "topology": ("Topology", "2x2x4"),
    "description": ("Description", ""),
    "labels": ("Labels", "team=ml,env=dev"),
    "tags": ("Tags", "a,b"),
    "metadata": ("Metadata", "key=value,..."),
    "metadata_from_file": ("Metadata files", "startup-script=./startup.sh"),
    "network": ("Network", "default"),
    "subnetwork": ("Subnetwork", ""),
    "range": ("Range", "10.1.0.0/29"),
    "internal_ips": ("Internal IPs", None),
    "service_account": ("Service account", "an email address"),
    "scopes": ("Scopes", "a,b"),
    "data_disks": ("Data disks", "source=PATH,mode=read-only; a space between disks"),
    "boot_disk": ("Boot disk", "kms-key=KEY"),
    "shielded_secure_boot": ("Secure Boot", None),
}
_CHECKBOX_WORDS = {
    "queued": "wait in Google's queue for capacity",
    "replace": "a dead TPU that has this name",
    "internal_ips": "no external addresses",
    "shielded_secure_boot": "Shielded VM",
}
_PICKED = ("zone", "accelerator_type", "version", "scheduling")
_NOTHING = [(Content("…"), "")]
_MAPS = ("labels", "metadata", "metadata_from_file")


class CreateForm(Dialog[Plan]):
    AUTO_FOCUS = "#name"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "yes"), Binding("c", "copy")]
    keys = "tab next · ctrl+s review · esc cancel"

    def __init__(self, planner: Planner, name: str, zone: str) -> None:
        super().__init__("Create a TPU")
        self._planner = planner
        self._settings = planner.session.settings
        self._first_name, self._first_zone = name, zone
        self._base = CreateOptions()  # the chosen preset, for values that a one-line field cannot hold
        self._offers: dict[str, list[str]] = {}
        self._chosen_for: tuple[str, str] | None = None
        self._catalog_error: TpuTuiError | None = None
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
            yield field("Queued", _input("queued", None))
            with Collapsible(title="More settings"):
                yield from (field(label, _input(key, hint)) for key, (label, hint) in _RARE.items())
        yield Vertical(page(Static(id="preview", classes="code")), buttons("Review"), id="below")

    def on_mount(self) -> None:
        self._offer("scheduling", SCHEDULINGS, self._settings.scheduling)
        self.run_worker(self._load_zones())

    async def _load_zones(self) -> None:
        known = full_zones(self._first_zone)
        self._offer("zone", known[:1], *known[:1])
        self.query_one("#other_zones", Input).value = ",".join(known[1:])
        if zones := await self._ask(self._planner.catalog.zones):
            self._offers["zone"] = zones
            self._offer("zone", zones, self._value("zone"))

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
        same_family = split_type(self._base.accelerator_type)[0] in ("", family[0])
        usual = default_runtime(accelerator, self._settings)
        self._offer("version", self._offers.get("version", ()), kept, self._base.version * same_family, usual)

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
            self._base = base = preset(self._settings, name) if name else CreateOptions()
            zones = full_zones(base.zone or self._first_zone) or (self._value("zone"),)
        except TpuTuiError as error:
            self.notify(str(error), severity="error", markup=False)
            return
        for key in ("queued", *_RARE):
            widget = self.query_one(f"#{key}")
            if isinstance(widget, Checkbox):
                widget.value = getattr(base, key, False)
            elif isinstance(widget, Input):
                widget.value = (
                    ",".join(zones[1:]) if key == "other_zones" else _as_text(key, getattr(base, key, ""))
                )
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
            if self._catalog_error:
                raise self._catalog_error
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
        values = {key: self._parsed(key) for key in (*_PICKED, "queued", *_RARE) if hasattr(self._base, key)}
        values["zone"] = f"{values['zone']},{self._value('other_zones')}"
        retry = parse_duration(self._value("retry")) if self._value("retry") else None
        self._planner.options = replace(self._planner.options, retry=retry)
        return self._planner, self._value("name"), CreateOptions(**values)

    def _parsed(self, key: str) -> Any:
        value, stored = self._value(key), getattr(self._base, key)
        if key in _RARE and isinstance(value, str) and value == _as_text(key, stored).strip():
            return stored
        if key in _MAPS:
            return parse_map(value, key)
        if key == "node_count":
            if value and not (value.isascii() and value.isdigit() and len(value) < 4):
                raise BadCreateOption(key, f"{value!r} is not a number of slices.", "Give 2 or more.")
            return int(value or 0)
        return (
            parse_list(value)
            if key in ("tags", "scopes")
            else tuple(value.split())
            if key == "data_disks"
            else value
        )

    def _value(self, key: str) -> Any:
        value = self.query_one(f"#{key}").value  # type: ignore[attr-defined]
        return "" if value is Select.NULL else value.strip() if isinstance(value, str) else value


def _options(choices: Iterable[str]) -> list[tuple[Content, str]]:
    return [(Content(choice), choice) for choice in choices]


def _input(key: str, hint: str | None) -> Widget:
    return Tick(_CHECKBOX_WORDS[key], id=key, compact=True) if hint is None else entry("", hint, id=key)


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, dict):
        value = tuple(f"{name}={item}" for name, item in value.items())
    if isinstance(value, tuple):
        value = " ".join(value) if key == "data_disks" else list_syntax(value)
    return "".join(character if character.isprintable() else "⏎" for character in str(value or ""))
