"""The form for a new TPU, with its price and quota."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Checkbox, Collapsible, Input, Label, Select, Static

from tpu_tui.cloud.changes import list_syntax
from tpu_tui.cloud.sources import recommended_runtime, usual_api
from tpu_tui.errors import TpuTuiError
from tpu_tui.model import FLEX_START, SCHEDULINGS, Api, api_of, split_type
from tpu_tui.ops.costs import price
from tpu_tui.ops.monitoring.quotas import Quotas
from tpu_tui.ops.planning.create_fields import FIELDS, CreateField, CreateOptions
from tpu_tui.ops.planning.create_options import default_runtime, normalized, preset
from tpu_tui.ops.planning.gcloud_syntax import BadCreateOption
from tpu_tui.ops.planning.new_tpu import draft_create, plan_create
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ops.records.plan import Create, Plan
from tpu_tui.settings import full_zones
from tpu_tui.text import parse_duration
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.confirm import Confirm
from tpu_tui.ui.screens.dialogs import Dialog, Tick, buttons, entry, field, labelled, page
from tpu_tui.ui.screens.plan_view import Code, RowFacts, StandingOf, flag_to_a_line
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import painted

# The create form's lines about its choice: the price, the quota left, and the zones that offer the type.


_LINES = {"price": "Price", "quota": "Quota", "offered": "Offered in"}
_MOST_ZONES = 8


class Chosen(NamedTuple):
    api: Api
    accelerator_type: str
    scheduling: str
    zone: str
    slices: int


class Offer(Vertical):
    """A line whose look-up has failed is left out. Nothing here can hold up a create."""

    def __init__(self, planner: Planner, look_up_quotas: Callable[[], Quotas] | None) -> None:
        super().__init__(classes="caption")
        self._planner, self._look_up_quotas = planner, look_up_quotas
        self._quotas: Quotas | None = None
        self._chosen: Chosen | None = None

    def compose(self) -> ComposeResult:
        for key, label in _LINES.items():
            yield labelled(Label(label), Static(id=key))

    def on_mount(self) -> None:
        for key in _LINES:
            self._say(key)
        if self._look_up_quotas:
            self.run_worker(self._load_quotas(self._look_up_quotas))

    def show(self, chosen: Chosen) -> None:
        before, self._chosen = self._chosen, chosen
        self._say("price", *self._price(chosen))
        self._say("quota", *self._quota(chosen))
        if before is None or (before.api, before.accelerator_type) != (chosen.api, chosen.accelerator_type):
            self._say("offered")
            self._load_zones(chosen)

    async def _load_quotas(self, look_up: Callable[[], Quotas]) -> None:
        try:
            self._quotas = await in_thread(look_up)
        except TpuTuiError:
            return
        if self._chosen:
            self.show(self._chosen)

    @work(group="zones", exclusive=True)
    async def _load_zones(self, chosen: Chosen) -> None:
        try:
            zones = await in_thread(
                lambda: self._planner.catalog_of(chosen.api).zones_offering(chosen.accelerator_type)
            )
        except TpuTuiError:
            return
        more = f" and {len(zones) - _MOST_ZONES} more" if len(zones) > _MOST_ZONES else ""
        if zones:
            self._say("offered", Span(", ".join(zones[:_MOST_ZONES]) + more, "muted"))

    def _price(self, chosen: Chosen) -> list[Span]:
        one = price(self._planner.session.settings, chosen.accelerator_type, chosen.scheduling, chosen.zone)
        if one is None:
            return [Span("not known", "warn"), Span("; it is billed while ready", "muted")]
        total = one._replace(per_hour=one.per_hour * chosen.slices)
        return [Span(total.phrase, "plain bold"), Span("" if one.own else ", by list prices", "muted")]

    def _quota(self, chosen: Chosen) -> list[Span]:
        if self._quotas is None or chosen.api != "tpu":
            return []
        if (room := self._quotas.room(chosen.accelerator_type, chosen.scheduling, chosen.zone)) is None:
            return []
        if room.fits(chosen.accelerator_type, chosen.slices):
            return [Span(room.phrase, "good")]
        return [Span(f"{room.phrase}: too few", "warn")]

    def _say(self, key: str, *spans: Span) -> None:
        line = self.query_one(f"#{key}", Static)
        line.update(painted(self.app.current_theme.dark, *spans))
        line.ancestors[0].display = bool(spans)


# The form for a new TPU.


PlanLaunch = Callable[[Planner, str, CreateOptions], Plan]
_MORE = {key: row for key, row in FIELDS.items() if row.label and key != "api"}
_ONLY_WITH = {"max_run_duration": FLEX_START, "reservation": "reserved"}  # shown with that scheduling
_APIS = {"tpu": "Cloud TPU", "compute": "Compute Engine, which has TPU7x"}
_PICKED = ("zone", "accelerator_type", "version", "scheduling")
_ANYWHERE = "# With no other zones, it races wherever the type is offered and has quota. Review shows where."
_NOTHING = [(Content("…"), "")]


class CreateForm(Dialog[Plan]):
    AUTO_FOCUS = "#name"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+s", "yes"), Binding("c", "copy")]
    keys = "tab next · ctrl+s review · esc cancel"

    def __init__(
        self,
        planner: Planner,
        name: str,
        zone: str,
        look_up_quotas: Callable[[], Quotas] | None = None,
        standing: StandingOf = lambda _: RowFacts(),
        plan_launch: PlanLaunch | None = None,
    ) -> None:
        """With `plan_launch`, the TPU is for a launch, and that makes the plan."""
        super().__init__("Launch a run · its TPU" if plan_launch else "Create a TPU")
        self._look_up_quotas, self._standing, self._plan_launch = look_up_quotas, standing, plan_launch
        self._planner = planner
        self._settings = planner.session.settings
        self._first_name, self._first_zone = name, zone or self._settings.zone
        self._base = CreateOptions()  # the chosen preset, for values that a one-line field cannot hold
        self._offers: dict[str, list[str]] = {}
        self._chosen_for: tuple[str, str, Api] | None = None
        self._catalog_error: TpuTuiError | None = None
        self._zones_error: TpuTuiError | None = None
        self._api: Api = "tpu"
        self._bad_default_zone: BadCreateOption | None = None
        self._bad_preset: BadCreateOption | None = None
        self.draft: Plan | None = None

    def body(self) -> ComposeResult:
        with Container(id="halves"):
            yield from self._fields()
            yield page(Code(id="preview"))
        yield buttons("Review")

    def _fields(self) -> ComposeResult:
        with VerticalScroll(id="fields", can_focus=False):
            yield field("Name", entry(self._first_name, id="name"))
            if self._settings.presets:
                yield field(
                    "Preset",
                    Select(_options(self._settings.presets), prompt="none", id="preset", compact=True),
                )
            for key, label in zip(_PICKED, ("Zone", "Type", "Runtime", "Scheduling"), strict=True):
                yield field(label, Select(_NOTHING, allow_blank=False, id=key, compact=True))
            for key in _ONLY_WITH:
                yield field(_MORE[key].label, _input(_MORE[key]))
            yield field("Queued", _tick("queued", "wait in Google's queue"))
            apis = [(Content(words), api) for api, words in _APIS.items()]
            yield field("API", Select(apis, allow_blank=False, id="api", compact=True))
            yield Offer(self._planner, self._look_up_quotas)
            with Collapsible(title="More settings"):
                yield field("Other zones", entry("", "tried in turn, such as euw4a,usc1a", id="other_zones"))
                yield field("Other types", entry("", "tried in order, such as v5p-8,v4-8", id="other_types"))
                yield field("Race", _input(_MORE["race"]))
                yield field("Retry every", entry("", "60s, to outlast a stockout", id="retry"))
                if not self._plan_launch:  # which always does
                    yield field("Replace", _tick("replace", "a dead TPU that has this name"))
                yield from (
                    field(row.label, _input(row))
                    for key, row in _MORE.items()
                    if key not in (*_ONLY_WITH, "race")
                )

    @on(Collapsible.Toggled)  # by its name alone, it would miss the two kinds that are really sent
    def on_collapsible_toggled(self, event: Collapsible.Toggled) -> None:
        self.set_class(not event.collapsible.collapsed, "unfolded")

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
        self._offer_zones()

    @work(group="zones", exclusive=True)
    async def _offer_zones(self) -> None:
        try:
            zones = await in_thread(lambda: self._planner.catalog_of(self._api).zones())
        except TpuTuiError as error:  # it matters only while no zone is chosen
            self._zones_error = error
            self._preview()
            return
        self._offers["zone"], self._zones_error = zones, None
        if zones:
            # No other zone stands in for a bad default: the user chooses.
            choices = ["", *zones] if self._bad_default_zone else zones
            self._offer("zone", choices, self._value("zone"))

    @work(group="offers", exclusive=True)
    async def _load_offers(self, zone: str) -> None:
        self._catalog_error, api = None, self._api
        types = await self._ask(lambda: self._planner.catalog_of(api).types(zone))
        versions = await self._ask(lambda: self._planner.catalog_of(api).versions(zone))
        family = self._settings.family or split_type(types[0] if types else "")[0]
        self._offers["version"] = versions
        wanted = self._base_type or f"{family}-{self._base.size or 8}"
        self._offer("accelerator_type", types, self._value("accelerator_type"), wanted)
        self._choose_runtime()

    async def _ask(self, call: Callable[[], list[str]]) -> list[str]:
        try:
            return await in_thread(call)
        except TpuTuiError as error:
            self._catalog_error = error
            self._preview()
            return []

    @property
    def _base_type(self) -> str:
        return next(iter(self._base.types), "")

    def _choose_runtime(self) -> None:
        """A runtime goes with a family, so a choice of the user's stands until the family changes."""
        accelerator = self._value("accelerator_type")
        family = (split_type(accelerator)[0], self._base.version, self._api)
        kept = self._value("version") if family == self._chosen_for else ""
        self._chosen_for = family
        preset_fits = split_type(self._base_type)[0] in ("", family[0])
        of_preset = self._base.version if preset_fits else ""
        preferred = [version for version in (kept, of_preset, self._usual_runtime(accelerator)) if version]
        self._offer("version", self._offers.get("version", ()), *preferred)

    def _usual_runtime(self, accelerator: str) -> str:
        if accelerator and self._api == "compute":
            return recommended_runtime(accelerator, "compute")
        return default_runtime(accelerator, self._settings)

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
        elif key == "api":
            self._use_api(self._value("api"))
        self._preview()

    def _use_api(self, api: Api) -> None:
        """Each has its own zones, types and runtimes."""
        if api != self._api:
            self._api = self.query_one("#api", Select).value = api
            self._offer_zones()
            self._picked("zone")

    def _apply_preset(self, name: str) -> None:
        try:
            base = normalized(preset(self._settings, name)) if name else CreateOptions()
            zones = full_zones(base.zone or self._first_zone) or (self._value("zone"),)
        except TpuTuiError as error:
            self._bad_preset = BadCreateOption("preset", error.message, error.hint)
            return
        self._base, self._bad_preset = base, None
        self.query_one("#other_zones", Input).value = ",".join(zones[1:])
        self.query_one("#other_types", Input).value = ",".join(base.types[1:])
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
        self._use_api("compute" if "compute" in (base.api, usual_api(self._base_type)) else "tpu")

    def on_input_changed(self) -> None:
        self._preview()

    def on_checkbox_changed(self) -> None:
        self._preview()

    def on_input_submitted(self) -> None:
        self.action_yes()

    def action_copy(self) -> None:
        if self.draft and not self._races_anywhere:
            self.copy(flag_to_a_line(self.draft.commands()))

    def action_yes(self) -> None:
        if not self.draft:
            return
        planner, name, options = self._request()
        request = (planner, name, replace(options, zone="") if self._races_anywhere else options)
        if self._plan_launch:
            verb, make_plan = "Launch", partial(self._plan_launch, *request)
        else:
            verb, make_plan = "Create", partial(plan_create, *request, replace_dead=self._value("replace"))
        self.hand_on(Confirm(verb, make_plan, standing=self._standing))

    def _preview(self) -> None:
        self.query(".wrong").remove_class("wrong")
        self.draft = None
        for key in _ONLY_WITH:
            self.query_one(f"#{key}").ancestors[0].display = self._applies(key)
        try:
            if problem := self._catalog_error or self._bad_preset:
                raise problem
            if not self._value("zone") and (problem := self._zones_error or self._bad_default_zone):
                raise problem
            if all(map(self._value, _PICKED)):
                self.draft = draft_create(*self._request())
            script = _script(self.draft) if self.draft else "Choose a zone and a type."
            text = self.paint_shell(_ANYWHERE if self.draft and self._races_anywhere else script)
        except TpuTuiError as error:
            text = self.paint_error(error)
            if isinstance(error, BadCreateOption):
                self.query(f"#{error.key}").add_class("wrong")
        self.query_one(Code).show(text)
        if self.draft:
            self.query_one(Offer).show(_chosen(self.draft))
        self.query_one("#yes").disabled = self.draft is None

    def _request(self) -> tuple[Planner, str, CreateOptions]:
        values = {key: self._value(key) for key in (*_PICKED, "queued")}
        values |= {key: self._parsed(row) for key, row in _MORE.items() if self._applies(key)}
        values["api"] = "" if self._api == usual_api(values["accelerator_type"]) else self._api
        values["zone"] = f"{values['zone']},{self._value('other_zones')}"
        if others := self._value("other_types"):
            first = values["accelerator_type"]
            values["accelerator_type"] = f"{first},{others}"
            if values["version"] == self._usual_runtime(first):  # the user chose none, so each gets its own
                values["version"] = ""
        retry = parse_duration(self._value("retry")) if self._value("retry") else None
        self._planner.options = replace(self._planner.options, retry=retry)
        return self._planner, self._value("name"), CreateOptions(**values)

    @property
    def _races_anywhere(self) -> bool:
        return bool(self._value("race")) and not self._value("other_zones")

    def _applies(self, key: str) -> bool:
        scheduling = self._value("scheduling")
        limited_spot = (key, scheduling, self._api) == ("max_run_duration", "spot", "compute")
        return key not in _ONLY_WITH or scheduling == _ONLY_WITH[key] or limited_spot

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


def _script(draft: Plan) -> str:
    notes = [note for note in draft.tasks[0].notes if not note.startswith("Cost: ")]  # it has its own line
    return "".join(f"# {note}\n" for note in notes) + flag_to_a_line(draft.commands())


def _chosen(draft: Plan) -> Chosen:
    """From the plan, not the fields, since settings can overrule those."""
    spec = next(step.specs[0] for step in draft.tasks[0].steps if isinstance(step, Create))
    return Chosen(api_of(spec.kind), spec.accelerator_type, spec.scheduling, spec.zone, len(spec.node_names))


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
