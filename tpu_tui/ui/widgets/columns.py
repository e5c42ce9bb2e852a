"""The fleet table's columns."""

import re
from collections.abc import Callable

from tpu_tui.fleet.details import address, age
from tpu_tui.model import FLEX_START, Phase, Tpu
from tpu_tui.text import natural_key
from tpu_tui.ui.spans import Span
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.widgets.charts import block
from tpu_tui.ui.widgets.doing import doing, idle_span, joined
from tpu_tui.ui.widgets.looks import health_span, state_span
from tpu_tui.ui.widgets.table import Column

BY_SAMPLES = ("USE", "ACTIVITY")  # a new sample can change their order
_RUN_ORDER = ("failed", "lost", "ended", "running", "killed", "replaced", "finished")
_PROGRESS_BAR = re.compile(r"\|?[\u2500-\u259f]{2,} *\|?")  # it would push the numbers out of sight
_NOTHING = Span("")
_UNKNOWN = Span("?", "muted")


def fleet_columns(state: FleetState, dropped: Callable[[str], bool] = lambda _: False) -> list[Column[Tpu]]:
    """`dropped` says whether a column, by its title, has had to give way."""

    def scheduling(tpu: Tpu) -> Span:
        return Span(tpu.scheduling, "teal" if tpu.interruptible or tpu.scheduling == FLEX_START else "muted")

    def use_order(tpu: Tpu) -> float | None:
        """The longest idle, then the least busy."""
        sample = state.activity_of(tpu)
        if sample and (idle := sample.idle_seconds) is not None:
            return -1 - idle
        return sample.duty if sample else None

    def cost_order(tpu: Tpu) -> float | None:
        return price.per_hour if (price := state.cost_of(tpu)) else None

    def activity_cell(tpu: Tpu) -> list[Span]:
        terse, sample = dropped("USE"), state.activity_of(tpu)
        spans = joined([*doing(state, tpu, terse=terse), *_strays(state, tpu)])
        if sample and sample.last_line and not (terse or state.change_of(tpu)):
            words = _PROGRESS_BAR.sub(" ", sample.last_line[:300]).split()
            spans.append(Span(f" │ {' '.join(words)}", "muted"))
        return spans

    def activity_order(tpu: Tpu) -> tuple[int, str] | None:
        """Failed runs first."""
        sample = state.activity_of(tpu)
        if sample and sample.run in _RUN_ORDER:
            return _RUN_ORDER.index(sample.run), "" if sample.stalled else sample.status.summary
        return (len(_RUN_ORDER), text) if (text := activity(state, tpu).text) else None

    return [
        Column("NAME", lambda t: Span(t.name, "plain bold"), 0, most=32, key=lambda t: natural_key(t.name)),
        Column("ZONE", lambda t: Span(t.zone, "muted"), 5),
        Column("TYPE", lambda t: Span(t.accelerator_type), 3, key=lambda t: natural_key(t.accelerator_type)),
        Column("STATE", lambda t: listed_state(state, t), 0, least=11, key=lambda t: t.state),
        Column("HEALTH", health_span, 1, least=9),
        Column("SCHED", scheduling, 6),
        Column("VMS", lambda t: Span(str(t.worker_count or "")), 9, right=True, key=lambda t: t.worker_count),
        Column("RUNTIME", lambda t: Span(t.runtime_version, "muted"), 11, most=24),
        Column("AGE", lambda t: Span(age(t), "muted"), 8, right=True, key=lambda t: -(t.created or 0)),
        Column("IP", lambda t: Span(address(t), "muted"), 10, key=lambda t: natural_key(address(t))),
        Column("~$/H", lambda t: cost_span(state, t), 4, right=True, key=cost_order),
        Column("USE", lambda t: _use(state, t), 2, least=8, key=use_order),
        Column("LOCK", lambda t: lock_span(state, t), 7, most=16, shrinks=True),
        Column("ACTIVITY", activity_cell, 0, least=12, most=72, fills=True, key=activity_order),
    ]


def activity(state: FleetState, tpu: Tpu) -> Span:
    """A job comes first, then the run, then whatever the cloud has to say."""
    parts = [*doing(state, tpu), *_strays(state, tpu)]
    tone = next((part.tone for part in reversed(parts) if part.tone != "muted"), "muted")
    return Span(" · ".join(part.text for part in parts), tone)


def listed_state(state: FleetState, tpu: Tpu) -> Span:
    span = state_span(tpu.state)
    return Span(f"{span.text}?", "muted") if state.snapshot.is_stale(tpu) else span


def lock_span(state: FleetState, tpu: Tpu) -> Span:
    if (held := state.holder(tpu)) is None:
        return _NOTHING
    return Span(f"◆ {held.user}", "violet") if held.alive else Span(f"◇ {held.user} (dead)", "muted")


def cost_span(state: FleetState, tpu: Tpu) -> Span:
    if (price := state.cost_of(tpu)) is None:
        return _UNKNOWN
    if price.per_hour:
        return Span(price.short)
    return Span(price.short, "muted") if price.own else _NOTHING


def _strays(state: FleetState, tpu: Tpu) -> list[Span]:
    if not (sample := state.activity_of(tpu)) or not sample.strays or state.change_of(tpu):
        return []
    first = sample.strays[0]
    return [Span(f"held by {first.user}'s {first.command[:30]}; free ends it", "warn")]


def _use(state: FleetState, tpu: Tpu) -> Span | list[Span]:
    if tpu.phase is not Phase.READY or tpu.is_request:
        return _NOTHING
    sample = state.activity_of(tpu)
    if idle := idle_span(sample):
        return idle
    if sample is None or sample.duty is None:
        return _UNKNOWN
    return [Span(block(sample.duty), "bad" if sample.stalled else "good"), Span(f" {sample.duty:.0f}%")]
