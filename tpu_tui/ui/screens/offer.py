"""The create form's lines about its choice: the price, the quota left, and the zones that offer the type."""

from collections.abc import Callable
from typing import NamedTuple

from textual import work
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Label, Static

from tpu_tui.errors import TpuTuiError
from tpu_tui.model import Api
from tpu_tui.ops.costs import price
from tpu_tui.ops.monitoring.quotas import Quotas
from tpu_tui.ops.planning.planner import Planner
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.screens.dialogs import labelled
from tpu_tui.ui.spans import Span
from tpu_tui.ui.theme import painted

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
